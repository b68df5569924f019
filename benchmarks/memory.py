"""The group level's estimate of its memory beside the measured peak, for each model and target.

    python -m benchmarks.memory [PEOPLExREGIONS ...]

Each runs alone, with one worker and four folds. Networks train for an epoch or two, which takes as
much memory as more would.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scale import prepare

MODELS = (
    *("ecgcn-plus", "ecgcn", "tangent+ridge", "pearson+ridge", "pearson+gcn", "granger+lasso+mlp"),
    *("pearson+brainnetcnn", "lstm-dg", "cgcn"),
)
CASES = (
    *(["--models", name] for name in MODELS),
    ["--models", "ecgcn-plus", "--harmonize", "site", "--covariates", "age"],
    ["--models", "ecgcn-plus", "--label-column", "site", "--classes", "a", "b", "c"],
    ["--models", "ecgcn-plus", "cpm", "--outcome", "age"],
)
BRIEFLY = {
    "gcn": ["--epochs", 2],
    "mlp": ["--epochs", 2],
    "brainnetcnn": ["--brainnetcnn-epochs", 1],
    "lstm-dg": ["--lstm-epochs", 1],
    "cgcn": ["--cgcn-epochs", 1],
}
RUN = """
import atexit, resource
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
from bids_ecgcn.cli.app import main
main()
"""


def check(folder, options):
    brief = BRIEFLY.get(options[1].replace("ecgcn", "gcn").rpartition("+")[2], [])
    arguments = [folder / "in", folder / "out", "group", "--nprocs", 1, "--no-reports", *options]
    arguments += ["--folds", 4, "--repeats", 1, *brief]
    command = [sys.executable, "-c", RUN, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    estimate = int(re.search(r"in about ([\d,]+) MB", done.stderr)[1].replace(",", ""))
    peak = int(done.stdout.split()[-1])
    print(f"{estimate:6,} MB for {peak:6,}: {estimate / peak:.2f}x", *options, flush=True)


if __name__ == "__main__":
    for size in sys.argv[1:] or ["150x250", "2400x30"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(size)
            prepare(Path(scratch), *map(int, size.split("x")), volumes=60)
            for case in CASES:
                check(Path(scratch), case)
