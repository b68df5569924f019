"""How often the verdict is `shown` where there is nothing to show, and where there is.

    python -m benchmarks.nulls [--studies 8] [--subsets 30] [--models NAME ...]

A null study gives labels to real controls of `abide`. They follow one confound, either exactly
(full) or with noise (partial), and where the confound is one of acquisition, the scans are altered
to have it. The subsets are 200 people of `abide` with their true diagnoses.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.people import Candidates
from bids_ecgcn.analyses.prediction.study import Sample, Study
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Atlas, AtlasSeries
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.registry import models_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

ACQUISITION = ("volumes", "repetition_time", "runs", "missing_regions")
CONFOUNDS = (*ACQUISITION, "site", "mean_fd", "age", "sex")
SIZES = (60, 90, 120)
PARTIAL = 2.0  # Log odds of being a case for each SD of the confound


def verdicts(series, table, labels, recorded, models, seed):
    """Each model's verdict, with the default folds."""
    atlas = Atlas.of("HO", [str(region) for region in range(series[0].shape[1])])
    runs, everyone = [[each] for each in series], np.arange(len(series))
    people = Candidates(
        (AtlasSeries(atlas, series),), table, TwoGroups(labels), recorded, runs, everyone
    )
    settings = GroupSettings(random_seed=seed)
    study = Study.of(Sample.of(people, settings, Compute.local()), models, settings)
    return Analysis.run(study, None, seed).verdicts


def altered(scan, confound, amount):
    """A scan with `amount` (0 to 1) of a confound of acquisition, and what it then records."""
    half, much = len(scan) // 2, amount > 0.5
    if confound == "volumes":
        return pool([scan[: round(len(scan) * (1 - 0.45 * amount))]]), {}
    if confound == "repetition_time":
        return pool([scan[::2][:half] if much else scan[:half]]), {confound: 4.0 if much else 2.0}
    if confound == "runs":
        return pool([scan[:half], scan[half:]] if much else [scan[:half]]), {confound: 1.0 + much}
    scan = scan.copy()
    scan[:, : round(8 * amount)] = np.nan
    return pool([scan]), {}


def null_study(data, controls, confound, full, rng):
    size = rng.choice(SIZES)
    if confound in ACQUISITION:  # Sites of one scan length, so that the alteration shows
        controls = controls[[170 <= len(data.scans[each]) <= 200 for each in controls.index]]
    # Few are female, so they are drawn more often.
    weights = 1 / controls.groupby("sex")["sex"].transform("size") if confound == "sex" else None
    table = controls.loc[
        rng.choice(
            controls.index, size, False, None if weights is None else weights / weights.sum()
        )
    ]
    series, recorded = [pool([data.scans[each]]) for each in table.index], [{}] * size
    amounts = rng.random(size)
    if confound in ("site", "sex"):
        levels = rng.permutation(table[confound].unique())
        amounts = table[confound].map({level: n for n, level in enumerate(levels)}).to_numpy(float)
    elif confound in ("mean_fd", "age"):
        amounts = table[confound].to_numpy()
    elif confound in ACQUISITION:
        amounts = amounts if confound in ("volumes", "missing_regions") else amounts.round()
        scans = (data.scans[each] for each in table.index)
        series, recorded = zip(*map(altered, scans, [confound] * size, amounts), strict=True)
    ranks = stats.zscore(stats.rankdata(amounts))
    labels = ranks > 0 if full else PARTIAL * ranks > rng.logistic(size=size)
    return list(series), table, labels.astype(int), pd.DataFrame(recorded, table.index)


def main(options):
    data, models = shared_tool("cohorts").load("abide"), models_named(options.models)
    everyone = data.participants.set_index("participant_id")
    controls, rows = everyone[everyone["group"] == "control"], []
    designs = [(name, full) for name in CONFOUNDS for full in (True, False)] + [("none", False)]
    for number, (confound, full) in enumerate(designs):
        for seed in range(options.studies):
            study = null_study(
                data, controls, confound, full, np.random.default_rng([number, seed])
            )
            for name, verdict in verdicts(*study, models, seed).items():
                rows.append((name, "full" if full else "partial", confound, verdict))
    for seed in range(options.subsets):
        table = everyone.sample(200, random_state=seed)
        series = [pool([data.scans[each]]) for each in table.index]
        labels = (table["group"] != "control").to_numpy(int)
        for name, verdict in verdicts(series, table, labels, table[[]], models, seed).items():
            rows.append((name, "true", "200 of abide", verdict))

    table = pd.DataFrame(rows, columns=["model", "strength", "confound", "verdict"])
    found = table.pop("verdict")
    table["auc"] = [each.headline.mean for each in found]
    table["interval above 0.5"] = [each.headline.low > 0.5 for each in found]
    for finding in ("shown", "confounded"):
        table[finding] = [each.finding == finding for each in found]
    for keys in (["model", "strength", "confound"], ["model", "strength"]):
        grouped = table.groupby(keys)
        print(grouped.mean(numeric_only=True).assign(studies=grouped.size()).round(2).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=8, help="of each confound and strength")
    parser.add_argument("--subsets", type=int, default=30)
    parser.add_argument("--models", nargs="+", default=["ecgcn-plus"])
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        main(parser.parse_args())
