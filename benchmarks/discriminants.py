"""The default model's discriminant connections in `abide`: errors, power and replication.

    python -m benchmarks.discriminants [errors] [halves]

To share the work that needs no labels, each cohort of real controls serves ten studies, with
independent labels: five have no effect, and five have one planted, each in regions of its own.
"""

import sys
import time
from functools import cache

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.edges import COVARIATES, REGIONS, coupled
from benchmarks.timing import shared_tool
from bids_ecgcn.analyses.connections import Explainer
from bids_ecgcn.connectivity.series import pool, standardise
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.verdict import judge
from bids_ecgcn.inputs.phenotypes.encoder import series_facts
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.plus.graph import NEIGHBOURS_BY
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.settings import GroupSettings

FOLDS, NULLS = 5, 5
COHORTS = {100: 8, 200: 7, 400: 5}  # By their size
# The shape of the links' regions, and the share of their variance that cases have in common.
PLANTED = [*[("10 edges", (10, 2), 0.2)] * 4, ("435 edges", (1, 30), 0.1)]


@cache
def abide():
    cohort = shared_tool("cohorts").load("abide")
    return cohort.scans, cohort.participants.set_index("participant_id")


def explained(series, table, labellings):
    """For each labelling, the verdict and the rows of relevance.tsv."""
    series, place = [pool([each]) for each in series], np.arange(len(table)) % FOLDS
    known = table[COVARIATES].assign(**series_facts(series))
    inputs, model = Inputs(Cohort.of(series, known), neighbours_by=NEIGHBOURS_BY), Plus()
    folds = [
        Fold(1, n + 1, np.flatnonzero(place != n), np.flatnonzero(place == n), 0)
        for n in range(FOLDS)
    ]
    targets = [TwoGroups(labels) for labels in labellings]
    fits = iter(model.fit_many(inputs, [fold.split(each) for each in targets for fold in folds]))
    for target in targets:
        evaluation = Evaluation("", model, folds, [next(fits) for _ in folds], target)
        verdict = judge(evaluation, Confounds(target, known, inputs.groups))
        design = Design.of(target.values, known[COVARIATES])
        yield verdict, Explainer(evaluation, verdict, inputs, design, GroupSettings()).connections()


def planted_cohort(size, rng):
    """Controls get a signal of the same size in each region apart, so only the links differ."""
    scans, everyone = abide()
    table = everyone.query("group == 'control'").sample(size, random_state=rng)
    halves = np.repeat([0, 1], size // 2).reshape(-1, FOLDS)  # A column for each fold
    labellings = [rng.permuted(halves, axis=0).ravel() for _ in range(len(PLANTED) + NULLS)]
    free, truths = iter(rng.permutation(REGIONS)), []
    series = [standardise(scans[person]) for person in table.index]
    for (name, shape, share), labels in zip(PLANTED, labellings, strict=False):
        links = np.fromiter(free, int, np.prod(shape)).reshape(shape)
        for n, label in enumerate(labels):
            series[n] = coupled(series[n], links if label else links.reshape(-1, 1), share, rng)
        truth = np.zeros((REGIONS, REGIONS), bool)
        truth[links[:, :, None], links[:, None, :]] = True
        truths.append((name, truth))
    truths += [("nothing", np.zeros((REGIONS, REGIONS), bool))] * NULLS
    amplitudes = [np.nanstd(np.nan_to_num(scans[person]), axis=0) for person in table.index]
    return list(map(np.multiply, series, amplitudes)), table, labellings, truths


def errors():
    rng, rows = np.random.default_rng(0), []
    for size in np.repeat(list(COHORTS), list(COHORTS.values())):
        *cohort, truths = planted_cohort(size, rng)
        for (name, truth), (verdict, edges) in zip(truths, explained(*cohort), strict=True):
            true = truth[edges["source"].astype(int), edges["target"].astype(int)]
            found, passed = edges["discriminant"], edges["q"] <= 0.05
            figures = {
                "shown": verdict.shown,
                "any": found.any(),
                "any by q alone": passed.any(),
                "FDR": np.sum(found & ~true) / max(found.sum(), 1),
                "found": found[true].mean(),
                "found by q alone": passed[true].mean(),
            }
            rows.append({"planted": name, "people": size, **figures})
    table = pd.DataFrame(rows)
    for keys in (["planted", "people"], ["planted"]):
        studies = table.groupby(keys)
        summary = studies.mean().assign(FDR_error=studies["FDR"].sem(), studies=studies.size())
        print(summary.round(3).to_string())


def halves(splits=4):
    """Each half is a study of its own, with its own verdict."""
    (scans, everyone), kept, correlations = abide(), [], []
    for seed in range(splits):
        shuffled, found = everyone.sample(frac=1, random_state=seed), []
        for table in (shuffled.iloc[::2], shuffled.iloc[1::2]):
            labels = (table["group"] == "autism").to_numpy(int)
            ((_, edges),) = explained([scans[person] for person in table.index], table, [labels])
            found.append(edges)
        both = found[0].merge(found[1], on=["source", "target"])
        agrees = both["pattern_x"] * both["pattern_y"] > 0
        kept += [*agrees[both["discriminant_x"]], *agrees[both["discriminant_y"]]]
        correlations.append([both[f"{n}_x"].corr(both[f"{n}_y"]) for n in ("pattern", "relevance")])
    pattern, relevance = np.mean(correlations, axis=0)
    print(
        f"Between halves, the pattern correlates {pattern:.2f} and relevance {relevance:.2f}; "
        f"{len(kept) / splits / 2:.0f} edges are discriminant in a half, and "
        f"{np.mean(kept):.1%} keep their sign in the other."
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        for part in (errors, halves):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
    print(f"{time.process_time():.0f} s of CPU time.")
