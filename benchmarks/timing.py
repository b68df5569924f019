"""What the benchmarks share: the clock, the report line and the real cohorts."""

import importlib
import sys
import time
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"
APP = Path(sys.executable).with_name("bids-ecgcn")


def timed(work, repeats=1):
    """The best wall time of `work()` in seconds, and its last result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - start)
    return best, result


def report(work, ours, peer_name, peer, note=""):
    print(f"{work}: {ours:.3g} s; {peer_name}: {peer:.3g} s; {peer / ours:.2f}x. {note}".strip())


def shared_tool(name):
    """Import `cohorts` or `paint_fmriprep` from the real data beside the checkout."""
    if not SHARED.is_dir():
        sys.exit("This benchmark needs the real data in ../shared.")
    sys.path.insert(0, str(SHARED / "tools"))
    return importlib.import_module(name)


def real_cohort(subjects):
    """Z-scored series, labels and phenotypes: up to 194 from `mdd` (116 regions), else `abide`."""
    import numpy as np

    from bids_ecgcn.connectivity.series import compact

    cohort = shared_tool("cohorts").load("mdd" if subjects <= 194 else "abide", subjects)
    series = [compact(scan[:, :116])[0] for scan in cohort.scans.values()]
    labels = np.array(cohort.participants["group"] != "control", int)
    return series, labels, cohort.participants.drop(columns="group")
