"""What the benchmarks share: the clock, the report line and the real cohorts."""

import importlib
import os
import resource
import sys
import time
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"
APP = Path(sys.executable).with_name("bids-ecgcn")


def timed(work, repeats=1, clock=time.perf_counter):
    """The best time of `work()` in seconds, and its last result."""
    best = float("inf")
    for _ in range(repeats):
        start = clock()
        result = work()
        best = min(best, clock() - start)
    return best, result


def report(work, ours, peer_name, peer, note=""):
    print(f"{work}: {ours:.3g} s; {peer_name}: {peer:.3g} s; {peer / ours:.2f}x. {note}".strip())


def cpu_clock():
    """CPU seconds of this process, and of those that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def chosen_clock():
    """CPU time, with this process and its children on one core. `--wall` takes all and the wall."""
    if "--wall" in sys.argv:
        sys.argv.remove("--wall")
        return time.perf_counter
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return cpu_clock


def compare(work, ours, peer_name, peer, repeats=1, clock=cpu_clock, scale=1, note=None):
    """Time both in turn, equally often, and report the best of each.

    A peer that does a sample of the work has its time multiplied by `scale`. `note` is given the
    two results.
    """
    rounds = [[timed(each, clock=clock) for each in (ours, peer)] for _ in range(repeats)]
    own, other = (min(seconds for seconds, _ in tries) for tries in zip(*rounds, strict=True))
    results = (result for _, result in rounds[-1])
    report(work, own, peer_name, other * scale, note(*results) if note else "")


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
