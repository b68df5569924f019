"""How often --change gives a finding with made-up arms, and how often it finds a planted one.

    python -m benchmarks.change [--studies 50] [--model multiview+ridge] [--repeats 1]
    python -m benchmarks.change --time

A study takes everyone of `retest` or `eyes`, in 40 of their regions, and draws two arms. Each scan
gets a mean FD, and an artefact of that size which the regions share. The scenarios are:

    nothing changes   Each person's two scans are in a random order.
    all change alike  They are in their true order, and six connections grow in everyone.
    one arm moves     As the first, but one arm's mean FD is half as large again at follow-up.
    planted           As the second, but the connections grow in one arm only.

Each is also tested without a label, where the first and the third have nothing to find.
"""

import argparse
import logging
import subprocess
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.timing import APP, cpu_clock, report, shared_tool, timed
from bids_ecgcn import GroupSettings
from bids_ecgcn.analyses.connections import design_of, measure_tables
from bids_ecgcn.analyses.study import Analysis, Study
from bids_ecgcn.core.data import Atlas, AtlasSeries, Cohort
from bids_ecgcn.core.target import OneGroup, TwoGroups
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.models.registry import models_named
from bids_ecgcn.parallel.compute import Compute

SCENARIOS = ("nothing changes", "all change alike", "one arm moves", "planted")
REGIONS = 40
ARTEFACT = 3  # Its SD, in the signal's, for each mm of mean FD
GROWTH = 0.5  # The weight that a planted connection gains


def trial(visits, scenario, rng):
    """A cohort of changes and its arms, from (person, visit, volume, region) series."""
    people = len(visits)
    whole = np.flatnonzero((visits.std(axis=2) > 0).all(axis=(0, 1)))
    series = stats.zscore(visits[..., rng.choice(whole, REGIONS, replace=False)], axis=2)
    arms = rng.permutation(people) % 2
    if scenario in ("nothing changes", "one arm moves"):
        series = np.array([rng.permutation(own) for own in series])
    else:
        grows = arms if scenario == "planted" else np.ones(people)
        series[:, 1, :, 1:12:2] += GROWTH * grows[:, None, None] * series[:, 1, :, 0:12:2]
    motion = rng.lognormal(np.log(0.12), 0.3, (people, 1)) * rng.lognormal(0, 0.25, (people, 2))
    if scenario == "one arm moves":
        motion[arms == 1, 1] *= 1.5
    artefact = rng.normal(size=(*series.shape[:3], 1)) * rng.uniform(0.3, 1, REGIONS)
    series = (series + ARTEFACT * motion[..., None, None] * artefact).astype(np.float32)
    atlas = Atlas.of("Some", [str(region) for region in range(REGIONS)])
    table = pd.DataFrame(index=[f"sub-{number}" for number in range(people)])
    atlases = (AtlasSeries(atlas, list(series[:, 0]), list(series[:, 1])),)
    recorded = table.assign(mean_fd=motion[:, 0], mean_fd_change=motion[:, 1] - motion[:, 0])
    cohort = Cohort.from_arrays(atlases, table, np.arange(people))
    return replace(cohort, recorded=recorded), TwoGroups(arms)


def findings(cohort, arms, model, settings):
    """What a reader could take for a finding. Permutations could only overrule a verdict."""
    seed = settings.random_seed
    study = Study.of(cohort, arms, models_named([model]), settings, Compute())
    verdict = Analysis.run(study, permutations=0).verdicts[model]
    edges = measure_tables(study.inputs, "pearson", design_of(study), arms, seed)["edges"]
    design = Design.of_mean(cohort.recorded[["mean_fd_change"]], cohort.families)
    everyone = OneGroup(np.zeros(len(arms), int))
    unlabelled = measure_tables(study.inputs, "pearson", design, everyone, seed)["edges"]
    connection = (edges["q"] <= 0.05).any() and not verdict.confounded_by
    return {
        "confounded": bool(verdict.confounded_by),
        "verdict": verdict.shown,
        "connection": connection,
        "either": verdict.shown or connection,
        "without a label": (unlabelled["q"] <= 0.05).any(),
    }


def error_rates(options):
    """Counts of studies. An interrupted run prints those that it finished."""
    cohorts = {}
    for name in ("retest", "eyes"):
        scans = np.array(list(shared_tool("cohorts").load(name).scans.values()))
        cohorts[name] = scans.reshape(-1, 2, *scans.shape[1:])
    seeds = range(options.first_seed, options.first_seed + options.studies)
    rows = []
    with suppress(KeyboardInterrupt):
        for seed, scenario, name in product(seeds, SCENARIOS, cohorts):
            if scenario == "planted" and seed % 4:  # Fewer are enough to show the power.
                continue
            rng = np.random.default_rng([seed, SCENARIOS.index(scenario)])
            settings = GroupSettings(random_seed=seed, repeats=options.repeats, nprocs=1)
            found = findings(*trial(cohorts[name], scenario, rng), options.model, settings)
            rows.append({"scenario": scenario, "cohort": name, "studies": 1, **found})
    print(pd.DataFrame(rows).groupby(["scenario", "cohort"], sort=False).sum().to_string())


def timing(name):
    """The command with its default models, beside the same on the first session alone."""
    cohorts = shared_tool("cohorts")
    data = cohorts.load(name)
    arms = np.resize(["control", "drug"], len(data.participants))
    sessions = sorted({scan.partition("_ses-")[2] for scan in data.scans})
    with TemporaryDirectory() as folder:
        root = Path(folder)
        cohorts.write(replace(data, participants=data.participants.assign(group=arms)), root / "in")

        def run(*words):
            call = [APP, root / "in", root / "out", *words, "--nprocs", "1", "--no-reports"]
            return timed(
                lambda: subprocess.run(call, check=True, capture_output=True), 1, cpu_clock
            )

        run("participant")
        ours, _ = run("group", "--change", *sessions)
        one, _ = run("group", "--session-label", sessions[0], "--name", "one")
        report(f"--change of {name}", ours, "one session", one)
        ours, _ = run("group", "--change", *sessions, "--label-column", "none", "--name", "none")
        print(f"The same without a label: {ours:.3g} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=50, help="of each scenario and cohort")
    parser.add_argument("--model", default="multiview+ridge")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--time", nargs="*", metavar="COHORT")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.time is None:
        error_rates(options)
    else:
        for cohort in options.time or ("eyes", "retest"):
            timing(cohort)
