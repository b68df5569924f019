"""One subject's whole job in a tree of 5,000 subjects, against the same job in a tree of 5.

    python -m benchmarks.discovery

The run is tiny, so nearly all the time is start-up and discovery.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import timed
from bids_ecgcn.inputs.bids.discovery import find_dataset, find_subject
from bids_ecgcn.inputs.bids.selection import Selection, subject_folders
from tests.trees import Tree

SIZES, REPEATS = (5, 5000), 7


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


def discover(tree):
    dataset = find_dataset(tree.root)
    return [find_subject(dataset, n, Selection()) for n in subject_folders(dataset.root, ["01"])]


def main():
    with tempfile.TemporaryDirectory() as folder:
        trees = [grow(Path(folder) / str(size), size) for size in SIZES]
        for name, work in (("Whole job", job), ("Discovery alone", discover)):
            rounds = [[timed(partial(work, tree))[0] for tree in trees] for _ in range(REPEATS)]
            small, large = map(min, zip(*rounds, strict=True))
            print(
                f"{name}: {large:.3g} s among {SIZES[1]:,} subjects; "
                f"{small:.3g} s among {SIZES[0]}; {large / small:.2f}x."
            )


if __name__ == "__main__":
    main()
