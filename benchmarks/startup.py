"""Calls that do no work, beside `python -c "import click"`."""

import subprocess
import sys
from functools import partial

from benchmarks.timing import APP, timed


def seconds(*command):
    return timed(partial(subprocess.run, command, capture_output=True), 10)[0]


if __name__ == "__main__":
    floor = seconds(sys.executable, "-c", "import click")
    for args in (["--help"], ["--version"], ["in", "out", "group", "--folds", "1"]):
        extra = seconds(APP, *args) - floor
        print(f"{' '.join(args)}: {extra:.3f} s more than importing click ({floor:.3f} s)")
