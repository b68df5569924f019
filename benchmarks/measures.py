"""Tangent features for 10 folds beside nilearn, and Granger causality beside statsmodels.

On one core. The peers are timed on one fold, and on 200 pairs, and scaled up.
"""

import numpy as np
from nilearn.connectome import ConnectivityMeasure
from statsmodels.tsa.stattools import grangercausalitytests
from threadpoolctl import threadpool_limits

from benchmarks.timing import real_cohort, report, timed
from bids_ecgcn import GroupSettings, granger
from bids_ecgcn.core.data import Cohort, Edges
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute


def tangent(subjects):
    series, labels, phenotypes = real_cohort(subjects)
    # The two treat a constant region differently, so keep the regions that everyone has.
    complete = np.all([each.any(axis=0) for each in series], axis=0)
    series, groups = [each[:, complete] for each in series], np.arange(subjects)
    folds = repeated_folds(TwoGroups(labels), groups, 10, 1, 0)

    def ours():
        inputs = Inputs(Cohort.of(series, phenotypes), GroupSettings(), Compute(), groups)
        features = model_named("tangent+ridge").features(inputs)
        return [features(fold.train).values for fold in folds][-1]

    def peer():
        measure = ConnectivityMeasure(kind="tangent")
        training = measure.fit_transform([series[n] for n in folds[-1].train])
        return np.concat([training, measure.transform([series[n] for n in folds[-1].test])])

    (seconds, values), (peer_seconds, expected) = timed(ours), timed(peer)
    order = np.concat([folds[-1].train, folds[-1].test])
    error = np.abs(values[order] - Edges(complete.sum(), False).vectorize(expected)).max()
    work = f"Tangent, {subjects} subjects x {complete.sum()} regions"
    report(work, seconds, "nilearn", 10 * peer_seconds, f"Features differ by at most {error:.1g}.")


def granger_causality():
    series = real_cohort(1)[0][0]
    pairs = np.array(Edges(series.shape[1], True).cells).T
    sample = pairs[np.linspace(0, len(pairs) - 1, 200).astype(int)]
    seconds, matrix = timed(lambda: granger(series), 20)
    peer, tests = timed(lambda: [grangercausalitytests(series[:, p[::-1]], [1]) for p in sample])
    expected = [np.log(test[1][1][0].ssr / test[1][1][1].ssr) for test in tests]
    note = f"Values differ by at most {np.abs(matrix[*sample.T] - expected).max():.1g}."
    report("Granger, all pairs", seconds, "statsmodels", peer * len(pairs) / len(sample), note)


if __name__ == "__main__":
    with threadpool_limits(1):
        granger_causality()
        tangent(73)
        tangent(871)
