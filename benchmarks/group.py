"""Whole studies, by the wall clock, on all cores.

    python -m benchmarks.group [--reuse] [COHORT[:PEOPLE] ...]

From a cohort's series files to the report, with the command line and with `cross_validate`. The
peer is nilearn's tangent space with a ridge that tunes its penalty, on the same folds, with a
process for each core. It is given the series in memory, and writes nothing. For 1,000 permutations
it fits its tangent space once a fold, and all shuffled labels as one multi-target `RidgeCV`.

`--reuse` compares later analyses with the first, which fills the work folder. It gives CPU time
with one worker, and no reports.
"""

import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import make_pipeline

import bids_ecgcn
from benchmarks.timing import APP, cpu_clock, report, shared_tool, timed

PENALTIES = np.logspace(-1, 4, 11)
PEER = "nilearn's tangent + ridge"


def tangent_ridge():
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    return make_pipeline(measure, RidgeClassifierCV(PENALTIES))


def run(root, level, *args, reuse=False, clock=time.perf_counter):
    if not reuse:
        shutil.rmtree(root / "out/.work", ignore_errors=True)
    command = [APP, root / "in", root / "out", level, *args]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True), clock=clock)[0]


def prepare(root, name, subjects=None):
    """The cohort, and the seconds of its participant level."""
    cohorts = shared_tool("cohorts")
    cohorts.write(cohort := cohorts.load(name, subjects and int(subjects)), root / "in")
    return cohort, run(root, "participant", "--no-reports")


def peer_fold(train, test, truth, permute):
    """The seconds of its fit, and of the permutations."""

    def plain():
        measure, ridge = tangent_ridge()
        features = measure.fit_transform(train), measure.transform(test)
        ridge.fit(features[0], truth).decision_function(features[1])
        return features

    seconds, (known, new) = timed(plain)
    if not permute:
        return seconds, 0
    shuffled = np.random.default_rng(0).permuted(np.tile(truth, (1000, 1)), axis=1).T
    ridge = RidgeCV(PENALTIES, alpha_per_target=True)
    return seconds, timed(lambda: ridge.fit(known, shuffled).predict(new))[0]


def peer(cohort, predictions):
    """Its seconds without and with permutations. Threaded BLAS would make it many times slower."""
    tasks = []
    for (repeat, fold), test in predictions.groupby(["repeat", "fold"]):
        train = predictions[(predictions["repeat"] == repeat) & (predictions["fold"] != fold)]
        series = [[cohort.scans[each] for each in part["participant_id"]] for part in (train, test)]
        tasks.append(delayed(peer_fold)(*series, train["truth"].to_numpy(), repeat == 1))
    seconds, parts = timed(lambda: Parallel(-1)(tasks))
    return seconds * np.sum(parts, axis=0)[0] / np.sum(parts), seconds


def study(root, name, subjects=None):
    cohort, participant = prepare(root, name, subjects)
    print(f"{name}, {len(cohort.scans)} people")
    group = run(root, "group")
    alone = ["--models", "ecgcn-plus", "--no-reports"]
    again = ["--name", "plain", "--permutations", "0", "--random-seed", "1"]
    plain = run(root, "group", *alone, *again, reuse=True)
    permuted = run(root, "group", *alone, "--name", "permuted")
    table = cohort.participants.set_index("participant_id").loc[list(cohort.scans)]
    settings = bids_ecgcn.GroupSettings(models=("ecgcn-plus",), permutations=0)
    arguments = list(cohort.scans.values()), table["group"], table.drop(columns="group")
    with warnings.catch_warnings(action="ignore"):
        in_python = timed(lambda: bids_ecgcn.cross_validate(*arguments, settings=settings))[0]
    predictions = pd.read_table(root / "out/group/plain/predictions.tsv")
    without, with_permutations = peer(cohort, predictions)
    note = f"The participant level took {participant:.1f} s."
    report("Both levels, with the defaults", participant + group, PEER, without, note)
    report("A second analysis, of the default model alone", plain, PEER, without)
    report("That model in Python", in_python, PEER, without)
    report("That model with 1,000 permutations", permuted, PEER, with_permutations)


def reuse(root, name, subjects=None):
    cohort, _ = prepare(root, name, subjects)
    print(f"{name}, {len(cohort.scans)} people")

    def analyse(name, *args):
        options = ["--name", name, "--no-reports", "--nprocs", "1", *args]
        return run(root, "group", *options, reuse=True, clock=cpu_clock)

    first = analyse("first")
    later = {
        "Another outcome": ["--label-column", "sex", "--case", "F", "--control", "M"],
        "Another option of the paper's model": ["--dropout", "0.5"],
        "The same again": [],
    }
    for number, (title, args) in enumerate(later.items()):
        report(title, analyse(f"later{number}", *args), "the first analysis", first)


if __name__ == "__main__":
    compare = reuse if "--reuse" in sys.argv else study
    for each in [word for word in sys.argv[1:] if word != "--reuse"] or ["abide", "mdd:73"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), *each.split(":"))
