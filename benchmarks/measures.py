"""The Python API's measures and estimators, each beside a script, in CPU time on one core.

nilearn's geometric mean is stopped where ours stops, and not at its own, tighter tolerance. Peers
that loop are timed on one fold, or on 1,000 pairs of one person, and scaled up.
"""

import warnings
from functools import partial
from unittest import mock

import numpy as np
from nilearn.connectome import ConnectivityMeasure, connectivity_matrices
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from benchmarks.timing import compare, real_cohort
from bids_ecgcn import Connectivity, ConnectomeClassifier, GroupSettings
from bids_ecgcn.connectivity.measures import MEASURES, Connectomes
from bids_ecgcn.core.data import Cohort, Edges
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.kernel import RIDGE_PENALTIES
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute

PAIRS = 1000


def differ(ours, theirs):
    return f"Values differ by at most {np.abs(ours - theirs).max():.1g}."


def measure(kind, series):
    return Connectivity(kind, n_jobs=1).fit_transform(series)


def as_loose_as(tangents):
    """Have nilearn stop at the gradient that these tangent matrices leave, in its own norm."""
    gradient, mean = tangents.mean(axis=0, dtype=float), connectivity_matrices._geometric_mean
    tolerance = np.linalg.norm(gradient) / gradient.size
    return mock.patch.object(
        connectivity_matrices,
        "_geometric_mean",
        lambda matrices, **options: mean(matrices, **options | {"tol": tolerance}),
    )


def nilearn(kind, series):
    return ConnectivityMeasure(kind=kind).fit_transform(series)


def granger_loop(series, pairs):
    """Least squares for each pair. The fit without a source is made once for each target."""
    past, now, ones = series[:-1], series[1:], np.ones(len(series) - 1)

    def residual(target, *sources):
        design = np.column_stack([ones, past[:, [target, *sources]]])
        return np.linalg.lstsq(design, now[:, target])[1][0]

    alone = {target: residual(target) for target in set(pairs[:, 1])}
    return np.log([alone[target] / residual(target, source) for source, target in pairs])


def granger(series, race):
    pairs = np.array(Edges(series[0].shape[1], True).cells).T
    sample = pairs[np.argsort(pairs[:, 1], kind="stable")[:PAIRS]]
    race(
        "Granger",
        partial(measure, "granger", series),
        "lstsq",
        partial(granger_loop, series[0], sample),
        scale=len(series) * len(pairs) / PAIRS,
        note=lambda ours, theirs: differ(ours[0][*sample.T], theirs),
    )


def tangent_folds(series, labels, phenotypes, race):
    groups, edges = np.arange(len(series)), Edges(series[0].shape[1], False)
    folds = repeated_folds(TwoGroups(labels), groups, 10, 1, 0)
    train, test = folds[-1].train, folds[-1].test

    def ours():
        inputs = Inputs(Cohort.of(series, phenotypes), GroupSettings(), Compute(), groups)
        features = model_named("tangent+ridge").features(inputs)
        return [features(fold.train).values for fold in folds][-1][np.concat([train, test])]

    def peer():
        own = ConnectivityMeasure(kind="tangent")
        training = own.fit_transform([series[n] for n in train])
        return edges.vectorize(np.concat([training, own.transform([series[n] for n in test])]))

    with as_loose_as(MEASURES["tangent"].fit(Connectomes(series), train)[0][train]):
        race("Tangent features of 10 folds", ours, "nilearn", peer, scale=10, note=differ)


def estimators(series, labels, race):
    """Fit nine tenths, and score the rest."""
    cut = len(series) * 9 // 10

    def scores(estimator):
        return estimator.fit(series[:cut], labels[:cut]).predict(series[cut:])

    tangent = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    peer = partial(scores, make_pipeline(tangent, RidgeClassifierCV(RIDGE_PENALTIES)))
    for model in ("tangent+ridge", "ecgcn-plus"):
        ours = partial(scores, ConnectomeClassifier(model, GroupSettings(nprocs=1)))
        race(f"ConnectomeClassifier({model})", ours, "nilearn's tangent + ridge", peer)


def main(subjects):
    series, labels, phenotypes = real_cohort(subjects)
    # The two treat a constant region differently, so keep the regions that everyone has.
    complete = np.all([each.any(axis=0) for each in series], axis=0)
    series = [np.ascontiguousarray(each[:, complete]) for each in series]
    print(f"{subjects} people, {complete.sum()} regions")
    race = partial(compare, repeats=3 if subjects < 100 else 1)
    peers = {
        "pearson": ("numpy", lambda: np.array([np.corrcoef(each.T) for each in series])),
        "partial": ("nilearn", partial(nilearn, "partial correlation", series)),
        "tangent": ("nilearn", partial(nilearn, "tangent", series)),
    }
    with as_loose_as(measure("tangent", series)):
        for kind, peer in peers.items():
            race(kind, partial(measure, kind, series), *peer, note=differ)
        estimators(series, labels, race)
    granger(series, race)
    tangent_folds(series, labels, phenotypes, race)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main(73)
        main(871)
