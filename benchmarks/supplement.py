"""What the supplement costs on `abide`, in CPU time, and how often it names a false gap.

    cost    the primary model's own run, and the same with --robustness
    gaps    studies in which the model works alike for everyone, with `abide`'s phenotypes

Name the ones to run; the default is both. `cost DIR` reuses a folder with `in` and `out`.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.group import prepare
from benchmarks.timing import APP, shared_tool
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.subgroups import subgroups

STUDIES = 100


def cpu_seconds(root, *args):
    primary = ["--models", "ecgcn-plus", "--no-reports", "--nprocs", "1", "--name", "cost"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [APP, root / "in", root / "out", "group", *primary, *args]
    subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def cost(root):
    if not (root / "out").is_dir():
        prepare(root, "abide")
    alone, whole = cpu_seconds(root), cpu_seconds(root, "--robustness")
    table = pd.read_table(root / "out/group/cost/robustness.tsv").query("metric == 'auc'")
    print(table[["variant", "people", "mean", "ci_low", "ci_high"]].round(3).to_string(index=False))
    print(f"Primary model: {alone:.1f} s; with --robustness: {whole:.1f} s; {whole / alone:.2f}x")


def gaps():
    people, rng = shared_tool("cohorts").load("abide").participants, np.random.default_rng(0)
    for size in (100, len(people)):
        named = 0
        for _ in range(STUDIES):
            some = people.sample(size, random_state=rng)
            labels = np.array(some["group"] != "control", int)
            scores = expit(labels - 0.5 + rng.normal(size=size))  # An AUC of 0.76
            named += subgroups(scores, TwoGroups(labels), some, np.arange(size))["clear_gap"].any()
        print(f"{size} people: a gap was named in {named} of {STUDIES} studies without one")


if __name__ == "__main__":
    asked = sys.argv[1:] or ["cost", "gaps"]
    if "cost" in asked:
        with tempfile.TemporaryDirectory() as scratch:
            cost(Path(next((each for each in asked if each not in ("cost", "gaps")), scratch)))
    if "gaps" in asked:
        gaps()
