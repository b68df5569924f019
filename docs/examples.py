"""Run the worked examples. `python -m docs.examples` writes their output and figures anew.

A `console` block holds commands, each after `$ `, and what they print. A `python` block that prints
is followed by a `text` block. A picture's title is the file, among the results, that it shows.
"""

import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

DOCS = Path(__file__).resolve().parent
# Each page goes on in the folder that those before it left.
NAMES = "example-diagnosis", "example-outcome", "example-external", "example-python", "python"
NAMES += ("trials",)
PAGES = [DOCS / f"{name}.md" for name in NAMES]

BLOCK = re.compile(
    r"^```console\n(?P<session>(?:(?!```).*\n)*)```$"
    r"|^```python\n(?P<code>(?:(?!```).*\n)*)```$(?:\n\n```text\n(?:(?!```).*\n)*```$)?",
    re.MULTILINE,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
PICTURE = re.compile(r'!\[[^]]*\]\((\S+) "(\S+)"\)')
OF_THIS_MACHINE = re.compile(
    r"^(Local workers: .*|[\w +-]+: \d+ of \d+( folds, .* left)?)\n", re.MULTILINE
)
WINDOW = "1100,810"  # Pixels of a page's top


def shell(command: str) -> str:
    """What a terminal shows. One worker is enough, and leaves the cores to other tests."""
    own = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LOKY_MAX_CPU_COUNT": "1",
    }
    call = ["bash", "-o", "pipefail", "-c", f"exec 2>&1\n{command}"]
    done = subprocess.run(call, capture_output=True, text=True, env=os.environ | own)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}")
    return OF_THIS_MACHINE.sub("", done.stdout)


def rerun(text: str, names: dict[str, object]) -> str:
    """A page, with what its examples print in the current folder, and with Python's `names`."""

    def block(found: re.Match[str]) -> str:
        if found["session"] is not None:
            steps = (f"$ {each}\n{shell(each)}" for each in COMMAND.findall(found["session"]))
            return f"```console\n{''.join(steps)}```"
        with redirect_stdout(io.StringIO()) as printed:
            exec(found["code"], names)
        output = f"\n\n```text\n{printed.getvalue()}```" if printed.getvalue() else ""
        return f"```python\n{found['code']}```{output}"

    return BLOCK.sub(block, text)


def pictures(text: str) -> Iterator[tuple[Path, Path]]:
    """Each picture of a page, and the result that it shows."""
    return ((DOCS / picture, Path(result)) for picture, result in PICTURE.findall(text))


def photograph(page: Path, picture: Path) -> None:
    flags = ["--headless", "--hide-scrollbars", "--disable-background-networking"]
    flags += [f"--window-size={WINDOW}", f"--screenshot={picture}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    subprocess.run(["chromium", *flags, page.resolve().as_uri()], check=True, capture_output=True)
    Image.open(picture).save(picture, optimize=True)


def main() -> None:
    names: dict[str, object] = {}
    with TemporaryDirectory() as folder, chdir(folder):
        for page in PAGES:
            text = rerun(page.read_text("utf-8"), names)
            page.write_text(text, "utf-8")
            for picture, result in pictures(text):
                (photograph if result.suffix == ".html" else shutil.copyfile)(result, picture)
            print(f"Wrote {page}. Check that its words still fit its output.")


if __name__ == "__main__":
    main()
