"""One subject's whole job in a tree of 5,000 subjects, against the same job in a tree of 5.

    python -m benchmarks.discovery

The run is tiny, so nearly all the CPU time is start-up and discovery.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import compare
from tests.trees import Tree

SIZES, REPEATS = (5, 5000), 3


def grow(base, subjects):
    """A real first subject. The others have its file names, in the input and in the output."""
    tree = Tree(base)
    names = [path.name for path in tree.add().bold.parent.iterdir()]
    for number in range(1, subjects):
        subject = f"sub-x{number}"
        for name in names:
            tree.path(name.replace("sub-01", subject)).touch()
        (tree.root / f"{subject}.html").touch()
        (tree.out / subject / "func").mkdir(parents=True)
    return tree


def job(tree):
    shutil.rmtree(tree.out / "sub-01", ignore_errors=True)
    command = [sys.executable, "-c", "from bids_ecgcn.cli.app import main; main()"]
    command += [tree.root, tree.out, "participant", "--participant-label", "01", "--no-reports"]
    subprocess.run([*command, "--atlas", tree.atlas], check=True, capture_output=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        small, large = (partial(job, grow(Path(folder) / str(size), size)) for size in SIZES)
        compare(f"A job among {SIZES[1]:,} subjects", large, f"among {SIZES[0]}", small, REPEATS)


if __name__ == "__main__":
    main()
