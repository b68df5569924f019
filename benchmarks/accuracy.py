"""ecgcn-plus and its ablations beside nilearn's tangent + ridge, on the same folds.

    python -m benchmarks.accuracy [mdd] [abide] [abide-sites] [--seed 0] [--repeats N] [--nilearn]

nilearn's geometric mean takes most of its time. So it computes each design's first fold, and the
others use this package's solver on the same covariances, once that has been seen to agree.
`--nilearn` leaves every fold to nilearn.
"""

import argparse
import time

import numpy as np
from nilearn.connectome import ConnectivityMeasure, sym_matrix_to_vec
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.metrics import brier_score_loss, roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.connectivity.tangent import embed_at_mean
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.folds import plan_folds
from bids_ecgcn.models.graph import DEFAULT_TERMS
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

DESIGNS = {
    "mdd": ("mdd", {"repeats": 3}),
    "abide": ("abide", {"repeats": 1}),
    "abide-sites": ("abide", {"fold_column": "site"}),
}
MODELS = ("ecgcn-plus", "ecgcn-plus-nograph", "ecgcn-plus-noec")
ADJUSTED = {
    "--harmonize site": {"harmonize": "site"},
    "--covariates age sex mean_fd": {"covariates": ("age", "sex", "mean_fd")},
}
PEERS = {
    "nilearn, tuned ridge": lambda: RidgeClassifierCV(np.logspace(-1, 4, 11)),
    "nilearn, default ridge": RidgeClassifier,
}


def nilearn_features(series, fold):
    measure = ConnectivityMeasure(kind="tangent", vectorize=True)
    return measure.fit([series[n] for n in fold.train]).transform(series)


def peer_features(series, folds, always_nilearn):
    if always_nilearn:
        yield from (nilearn_features(series, fold) for fold in folds)
        return
    covariances = ConnectivityMeasure(kind="covariance").fit_transform(series)
    covariances = Correlations(covariances, covariances.any(axis=1), np.zeros(len(covariances)))
    start = embed_at_mean(covariances)
    for fold in folds:
        features = sym_matrix_to_vec(embed_at_mean(covariances, fold.train, start).tangents)
        if fold is folds[0]:
            difference = np.abs(features - nilearn_features(series, fold)).max()
            print(f"  The peer's features differ from nilearn's by at most {difference:.1g}.")
            assert difference < 1e-2
        yield features.astype(float)


def peer_scores(series, labels, folds, always_nilearn):
    """Each peer's held-out scores by fold. It sees the series as they come."""
    scores = {name: [] for name in PEERS}
    for fold, features in zip(folds, peer_features(series, folds, always_nilearn), strict=True):
        train, test = features[fold.train], features[fold.test]
        for name, build in PEERS.items():
            scores[name].append(build().fit(train, labels[fold.train]).decision_function(test))
    return scores


def our_scores(name, cohort, labels, folds, settings):
    terms = tuple(term for term in DEFAULT_TERMS if term in cohort.phenotypes)
    inputs = Inputs(cohort, settings, Compute(), np.arange(len(cohort)), terms)
    fits = model_named(name).fit_many(inputs, [fold.split(TwoGroups(labels)) for fold in folds])
    return [fit.scores[fold.test] for fit, fold in zip(fits, folds, strict=True)]


def show(name, scores, truths, seconds=None):
    """The mean AUC over folds, and for our timed models the Brier score."""
    pairs = [pair for pair in zip(truths, scores, strict=True) if np.ptp(pair[0])]
    line = f"  {name:44} AUC {np.mean([roc_auc_score(*pair) for pair in pairs]):.3f}"
    if seconds:
        line += f"  Brier {brier_score_loss(np.concat(truths), np.concat(scores)):.3f}"
        line += f"  {seconds / len(scores):.2g} CPU s a fold"
    print(line, flush=True)


def compare(design, options):
    name, chosen = DESIGNS[design]
    chosen = chosen | {"random_seed": options.seed}
    if options.repeats and "repeats" in chosen:
        chosen["repeats"] = options.repeats
    data = shared_tool("cohorts").load(name)
    table = data.participants.set_index("participant_id").sort_index()  # As `group` has them
    series, labels = [data.scans[n] for n in table.index], (table["group"] != "control")
    labels = labels.to_numpy(int)
    cohort = Cohort.of([pool([each]) for each in series], table.drop(columns="group"))
    sites = table["site"] if "fold_column" in chosen else None
    folds = plan_folds(labels, np.arange(len(labels)), sites, GroupSettings(**chosen))
    truths = [labels[fold.test] for fold in folds]
    print(f"{design}: {len(labels)} subjects, {len(folds)} folds")
    runs = {model: (model, {}) for model in MODELS}
    if design == "abide":
        runs |= {f"{MODELS[0]} {flags}": (MODELS[0], extra) for flags, extra in ADJUSTED.items()}
    for title, (model, extra) in runs.items():
        start = time.process_time()
        scores = our_scores(model, cohort, labels, folds, GroupSettings(**chosen, **extra))
        show(title, scores, truths, time.process_time() - start)
    for title, scores in peer_scores(series, labels, folds, options.nilearn).items():
        show(title, scores, truths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--nilearn", action="store_true")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for each in arguments.designs:
            compare(each, arguments)
