"""Download one file with TemplateFlow's client: `python templateflow_get.py URL PATH FOLDER`.

This is a program of its own, because importing the client fixes its home for the whole process,
and writes to it. TEMPLATEFLOW_HOME must name an empty scratch folder.
"""

import os
import shutil
import sys
from pathlib import Path


def main(url: str, upstream: str, folder: str) -> None:
    from templateflow import TemplateFlowClient

    # The import has unpacked the archive's index: tables whole, and images as empty files. A
    # home with that one entry spares the client from reading the thousands of others.
    target = Path(folder, upstream)
    target.parent.mkdir(parents=True)
    shutil.copy(Path(os.environ["TEMPLATEFLOW_HOME"], upstream), target)
    client = TemplateFlowClient(folder, s3_root=url)
    client.get(target.parent.name.removeprefix("tpl-"), raise_empty=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
