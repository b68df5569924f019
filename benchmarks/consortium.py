"""`combine`: its accuracy on held-out sites, its error rate on null labels, and its cost.

    python -m benchmarks.consortium accuracy [COHORT ...]
    python -m benchmarks.consortium nulls
    python -m benchmarks.consortium cost

The design was settled on `abide`, before any result on the other cohorts was seen.
"""

import argparse
import logging
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.accuracy import load
from benchmarks.timing import shared_tool
from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
from bids_ecgcn.connectivity.correlation import fisher_z
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.evaluation.edge_tests import find_differences
from bids_ecgcn.evaluation.meta_analysis import pool_tests
from bids_ecgcn.models.base import Inputs, Split
from bids_ecgcn.models.plus.combination import added, linear_path, link_of_sum
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.store.saved_model import RECORD, read_model, write_model

COHORTS = ("abide", "abide-aal", "adhd200")
NULL_DRAWS = 10
SITES = 50


def accuracy(name):
    """Leave each site out of a model of the pooled scans, and of the sum of the sites' own."""
    study, folds, _ = load(f"{name}@site", 0)
    target = study.target
    cohort = study.cohort
    folds = [fold for fold in folds if target[fold.test].learnable]
    pooled = Plus().fit_many(study.inputs, [fold.split(target, explain=False) for fold in folds])
    sites = []
    for rows in (fold.test for fold in folds):
        own = Cohort.of([cohort.series[n] for n in rows], cohort.phenotypes.iloc[rows])
        inputs = Inputs(own, neighbours_by=("age",))
        # The hidden layer is trained last, and is no part of the sum.
        fitted = Plus(hidden=False).fit(inputs, Split(np.arange(len(rows)), target[rows], 0))
        sites.append((inputs, linear_path(fitted), len(rows), fitted.link.slope))
    found = []
    for n, (fold, fit) in enumerate(zip(folds, pooled, strict=True)):
        _, paths, sizes, slopes = zip(*sites[:n], *sites[n + 1 :], strict=True)
        mean = target[fold.train].columns.mean(axis=0)
        # A site's own AUC changes the calibration only above 0.69, and never the order.
        link = link_of_sum(target.curve, mean, sizes, slopes, [0.5] * len(sizes))
        scores = {"pooled": fit.scores[fold.test]}
        scores["combined"] = added(paths, sizes, link).predict(sites[n][0])
        metrics = {model: target[fold.test].metrics(each) for model, each in scores.items()}
        found.append(pd.DataFrame(metrics).loc[["auc", "brier"]].stack())
    table = pd.DataFrame(found)
    gains = table["auc", "combined"] - table["auc", "pooled"]
    print(f"{name}, {len(table)} sites:", table.mean().round(3).to_dict())
    print(f"  AUC of combined less pooled: {gains.mean():+.3f} (SE {gains.sem():.3f})", flush=True)


def nulls():
    """Shuffle the labels within each site of `abide`, and pool random sets of sites."""
    study, folds, _ = load("abide@site", 0)
    block = study.inputs.block("pearson")
    values = fisher_z(block.values)
    rng = np.random.default_rng(0)
    found = []
    for _ in range(NULL_DRAWS):
        tables = []
        for fold in folds:
            labels = rng.permutation(study.target.values[fold.test]).astype(float)
            people = study.cohort.phenotypes.iloc[fold.test][["age"]]
            design = Design.of(labels[:, None], people, np.arange(len(labels)))
            tests = find_differences(values[fold.test], block.edges, design, permutations=1).edges
            table = tests.table("pearson", block.atlas.names)
            tables.append(table.assign(se=table["effect"] / table["robust_t"]))
        for count in (2, 3, len(folds)):
            order = rng.permutation(len(folds))
            for some in order[: len(folds) // count * count].reshape(-1, count):
                pooled = pool_tests([tables[n] for n in some], [len(folds[n].test) for n in some])
                rates = {"p < 0.05": np.mean(pooled["p"] < 0.05), "any q": pooled["q"].min() < 0.05}
                found.append({"cohorts": count, **rates})
    print(pd.DataFrame(found).groupby("cohorts").agg(["mean", "size"]).round(3))


def cost():
    """Copies of one real model, with other means so that they pass for other cohorts."""
    tool = shared_tool("cohorts")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        tool.write(tool.load("adhd200", 40, "NYU"), root / "in")
        quiet = {"no_reports": True, "nprocs": 1}
        run_participant(root / "in", root / "out", ParticipantSettings(**quiet))
        quick = GroupSettings(models=["ecgcn-plus"], folds=3, repeats=1, permutations=0, **quiet)
        run_group(root / "in", root / "out", quick)
        model = read_model(root / "out/group/main")
        about = read_json(model.folder / RECORD)
        typical = model.parts.typical
        folders = [root / f"site{n}" for n in range(SITES)]
        for folder in folders:
            pattern = typical.pattern + rng.normal(0, 0.1, len(typical.pattern)).astype(np.float32)
            parts = replace(model.parts, typical=replace(typical, pattern=pattern))
            write_model(folder, about, parts, model.findings)
        started = time.perf_counter()
        program = [sys.executable, "-c", "from bids_ecgcn.cli.tools import main; main()"]
        subprocess.run([*program, "combine", root / "all", *folders], check=True)
        seconds = time.perf_counter() - started
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        one, all_ = (
            sum(path.stat().st_size for path in each.iterdir()) / 1e6
            for each in (folders[0], root / "all/model")
        )
        print(f"{SITES} sites of {len(model.training.names)} regions, {one:.0f} MB each:")
        print(f"{seconds:.0f} s ({used.ru_utime + used.ru_stime:.0f} s of CPU),", end=" ")
        print(f"{used.ru_maxrss / 1e3:.0f} MB of memory, and a model of {all_:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "nulls", "cost"])
    parser.add_argument("cohorts", nargs="*", default=COHORTS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        if arguments.what == "accuracy":
            for each in arguments.cohorts:
                accuracy(each)
        else:
            {"nulls": nulls, "cost": cost}[arguments.what]()
