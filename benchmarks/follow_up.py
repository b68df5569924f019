"""How often --outcome-session and --correlate give a finding where there is none.

    python -m benchmarks.follow_up [--studies 100] [--designs NAME ...]

Each study has 100 people of `abide`, in 20 of its regions, and made-up scores. Their true severity
is the first principal component of their connectivity.

- `state`: the score regresses to the mean, and is measured without error.
- `trait`: the same, but it is measured with error at both visits.
- `ignored`: as `state`, but the baseline is not allowed for. This one should give findings.
- `planted`: as `trait`, but the score also falls with the second component. So should this one.
- `symptom`: the diagnosis is predicted, and a symptom differs only by group and site.
"""

import argparse
import logging
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.timing import shared_tool
from bids_ecgcn import GroupSettings
from bids_ecgcn.analyses.connections import difference_tables
from bids_ecgcn.analyses.correlations import correlation_tables
from bids_ecgcn.analyses.study import Analysis, Study
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Cohort, FollowUp
from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.models.registry import models_named
from bids_ecgcn.parallel.compute import Compute

PEOPLE = 100
REGIONS = 20
MODEL = "pearson+ridge"
DESIGNS = ("state", "trait", "ignored", "planted", "symptom")


def sample(data, rng):
    """Some people's table and series, and the first two components of their connectivity."""
    table = data.participants.sample(PEOPLE, random_state=rng).set_index("participant_id")
    regions = rng.choice(len(data.regions), REGIONS, replace=False)
    series = [pool([data.scans[person][:, regions]]) for person in table.index]
    pairs = [pd.DataFrame(each).corr().to_numpy()[np.triu_indices(REGIONS, 1)] for each in series]
    centred = np.nan_to_num(pairs - np.nanmean(pairs, axis=0))
    components = stats.zscore(np.linalg.svd(centred, full_matrices=False).U[:, :2])
    return table, series, components.T


def analysed(series, table, target, follow_up=None, **options):
    atlases = Cohort.of(series, table).atlases
    cohort = replace(Cohort.from_arrays(atlases, table, np.arange(PEOPLE)), follow_up=follow_up)
    settings = GroupSettings(folds=5, repeats=1, **options)
    study = Study.of(cohort, target, models_named([MODEL]), settings, Compute(1))
    return study, Analysis.run(study, permutations=0)


def of_change(data, design, rng):
    table, series, (severity, recovery) = sample(data, rng)
    errors = rng.normal(size=(2, PEOPLE))
    before = severity + 0.6 * errors[0] * (design in ("trait", "planted"))
    after = 0.5 * severity + 0.6 * errors[1] - recovery * (design == "planted")
    table = table[["age", "sex", "mean_fd"]].assign(baseline_value=before)
    follow_up = FollowUp("score", "change", ("pre", "post"), None, {})
    ignored = ["baseline_value"] if design == "ignored" else []
    target = Number(after - before, "change")
    study, analysis = analysed(series, table, target, follow_up, not_confounds=ignored)
    tables = difference_tables(study)
    return {
        "shown": analysis.verdicts[MODEL].shown,
        "connection by q": (tables["edges"]["q"] <= 0.05).any(),
        "connection by p_fwe": (tables["edges"]["p_fwe"] <= 0.05).any(),
        "component": (tables["components"]["p_fwe"] <= 0.05).any(),
    }


def of_symptom(data, rng):
    table, series, (severity, _) = sample(data, rng)
    case = (severity + rng.normal(size=PEOPLE) > 0).astype(int)
    sites = table["site"].factorize()[0]
    by_site = rng.normal(size=sites.max() + 1)[sites]
    symptom = 3 * case + by_site + (1 + case) * rng.exponential(size=PEOPLE)
    table = table[["age", "sex", "site", "mean_fd"]].assign(symptom=symptom)
    study, analysis = analysed(series, table, TwoGroups(case), correlate="symptom")
    scores = analysis.evaluations[0].subject_scores
    tables = correlation_tables(scores, study.correlates, study.confounds, study.cohort)
    return {
        "over everyone": stats.pearsonr(scores, study.correlates["symptom"]).pvalue < 0.05,
        "correlation by q": (tables["correlations"]["q"] < 0.05).any(),
    }


def main(options):
    logging.disable()
    data = shared_tool("cohorts").load("abide")
    for design in options.designs:
        rows = []
        for rng in map(np.random.default_rng, range(options.studies)):
            rows.append(
                of_symptom(data, rng) if design == "symptom" else of_change(data, design, rng)
            )
        print(design, pd.DataFrame(rows).sum().to_dict(), f"of {len(rows)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    main(parser.parse_args())
