"""ecgcn-plus, its ablations and cpm beside nilearn's tangent + tuned ridge, on the same folds.

    python -m benchmarks.accuracy [TASK ...] [--seed 0] [--cache DIR]

Nothing is fitted on a fold's test subjects. The cache keeps the peer's features in each fold.

nilearn's geometric mean takes most of the peer's time. So this package's solver works on nilearn's
covariances, and `--check` compares the first fold's features with nilearn's own.
"""

import argparse
import logging
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn.connectome import ConnectivityMeasure, sym_matrix_to_vec
from sklearn.linear_model import RidgeCV
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn.analyses.study import Study
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.connectivity.tangent import embed_at_mean
from bids_ecgcn.core.data import Atlas, AtlasSeries, Cohort
from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.folds import plan_folds
from bids_ecgcn.models.plus.encoder import PRIOR
from bids_ecgcn.models.plus.ridge import ViewRidge
from bids_ecgcn.models.plus.training import Plus, TrainingSet, basis_of
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

# A task is COHORT[+COHORT...][:COLUMN][@COLUMN whose values are left out in turn].
DIAGNOSES = ("mdd", "abide", "psychosis", "adhd")
TASKS = (
    *DIAGNOSES,
    *("abide-aal", "adhd-ho", "adhd-cc200", "abide@site", "eyes:session", "abide:sex"),
    *("abide:age", "abide:fiq", "adhd:age", "adhd:fiq", "pain:pain_sensitivity"),
    *("abide+abide-aal", "adhd+adhd-ho+adhd-cc200"),
)
DESIGNS = {"ecgcn-plus": (), "no graph": ("graph",)} | {f"no {view}": (view,) for view in PRIOR}
RIVALS = {f"no {one} or {other}": (one, other) for one, other in combinations(PRIOR, 2)}


def load(task, seed):
    """The study as `group` would have it, its folds, and each atlas's series as they come."""
    task, _, left_out = task.partition("@")
    names, _, column = task.partition(":")
    cohorts = [shared_tool("cohorts").load(name) for name in names.split("+")]
    ids = sorted(set.intersection(*(set(each.scans) for each in cohorts)))
    people = [each.partition("_")[0] for each in ids]
    table = cohorts[0].participants.set_index("participant_id").loc[people].set_axis(ids)
    column = column or "group"
    table = table.assign(session=[each.partition("_")[2] for each in ids]).dropna(subset=column)
    ids, values = table.index, table[column]
    if pd.api.types.is_numeric_dtype(values):
        target = Number(values.to_numpy(float), column)
    else:
        control = "control" if column == "group" else values.iloc[0]
        target = TwoGroups((values != control).to_numpy(int), column)
    atlases = tuple(
        AtlasSeries(Atlas.of(str(n), each.regions), [pool([each.scans[row]]) for row in ids])
        for n, each in enumerate(cohorts)
    )
    settings = GroupSettings(repeats=1 if len(ids) > 300 else 3)
    cohort = Cohort.from_arrays(atlases, table, np.asarray(ids.str.partition("_").codes[0]))
    study = Study.of(cohort, target, {"ecgcn-plus": Plus()}, settings, Compute())
    sites = study.cohort.table[left_out] if left_out else None
    folds = plan_folds(study.target, study.cohort.families, sites, settings, seed)
    return study, folds, [[each.scans[row] for row in study.cohort.ids] for each in cohorts]


def reduced(features):
    """No more columns than subjects, with the same products."""
    if features.shape[1] <= len(features):
        return features
    kernel = (features @ features.T).astype(float)
    jitter = 1e-5 * kernel.diagonal().mean() + 1e-30
    return np.linalg.cholesky(kernel + jitter * np.eye(len(kernel))).astype(np.float32)


def peer_features(series, folds, check):
    covariances = ConnectivityMeasure(kind="covariance").fit_transform(series)
    covariances = Correlations(covariances, covariances.any(axis=1), np.zeros(len(covariances)))
    start = embed_at_mean(covariances)
    for fold in folds:
        features = sym_matrix_to_vec(embed_at_mean(covariances, fold.train, start).tangents)
        if check and fold is folds[0]:
            own = ConnectivityMeasure(kind="tangent", vectorize=True)
            own = own.fit([series[n] for n in fold.train]).transform(series)
            print(
                f"The peer's features differ from nilearn's by {np.abs(features - own).max():.1g}."
            )
        yield features


def fill_cache(folder, study, folds, raw, check):
    """The peer's features in each fold, with its training subjects first."""
    peers = zip(*(peer_features(series, folds, check) for series in raw), strict=True)
    folder.mkdir(parents=True, exist_ok=True)
    for number, (fold, peer) in enumerate(zip(folds, peers, strict=True)):
        order = np.concat([fold.train, np.setdiff1d(np.arange(len(study.target)), fold.train)])
        np.savez(folder / f"{number}.npz", order=order, peer=reduced(np.hstack(peer)[order]))


def performances(cached, study, fold, designs):
    """Calibration changes no AUC or r within a fold, so it is left out."""
    train, test = slice(len(fold.train)), np.argsort(cached["order"])[fold.test]
    assert np.array_equal(cached["order"][train], fold.train), "The cache is of other folds."
    inputs, split, tested = study.inputs, fold.split(study.target), study.target[fold.test]
    truth, features = split.target.columns, cached["peer"]
    peer = RidgeCV(np.logspace(-1, 4, 11)).fit(features[train].astype(float), truth[:, 0])
    found = {"peer": tested.performance(peer.predict(features[test]))}
    basis = basis_of(split, inputs)
    space = Plus().view_kernels(inputs, basis, inputs.compute)
    memberships = TrainingSet(space, inputs, fold.train, True, 0).ridge.memberships
    for name, without in designs.items():
        kernels = space.kernels[[view not in without for view in space.views]]
        kernels /= np.einsum("vii->i", kernels)[basis].mean()
        graph = memberships[:, :0] if "graph" in without else memberships
        ridge = ViewRidge(kernels, fold.train, graph, inputs.groups)
        found[name] = tested.performance(ridge.decisions(ridge.fit(truth), fold.test))
    return found


def measure(task, options):
    study, folds, raw = load(task, options.seed)
    folder = options.cache / f"{task}-{options.seed}"
    if not (folder / f"{len(folds) - 1}.npz").exists():
        fill_cache(folder, study, folds, raw, options.check)
    designs = DESIGNS | RIVALS if task in DIAGNOSES else DESIGNS
    rows = [
        performances(np.load(folder / f"{n}.npz"), study, f, designs) for n, f in enumerate(folds)
    ]
    found = pd.DataFrame(rows).mean()
    if isinstance(study.target, Number):
        cpm = evaluate("cpm", model_named("cpm"), study.inputs, folds, study.target)
        found["cpm"] = cpm.headline.mean
    print(f"{task}: {found['ecgcn-plus']:.3f}, peer {found['peer']:.3f}", flush=True)
    return pd.concat([pd.Series({"people": len(study.target)}), found])


def summarise(table):
    shown = table.reindex(columns=["people", "peer", "cpm", "ecgcn-plus"])
    shown["gain"] = table["ecgcn-plus"] - table["peer"]
    ablations = table[list(DESIGNS)[1:]].sub(table["ecgcn-plus"], axis=0)
    print(shown.join(ablations).round(3).to_string())
    if set(DIAGNOSES) <= set(table.index):
        gains = table.loc[list(DIAGNOSES), [*DESIGNS, *RIVALS]].sub(table["peer"], axis=0).dropna()
        print(f"The mean gain over the four diagnoses is {gains['ecgcn-plus'].mean():+.3f}.")
        unseen = [gains.loc[each, gains.drop(each).mean().idxmax()] for each in DIAGNOSES]
        print(
            f"The best of {gains.shape[1]} designs gains {gains.mean().max():+.3f}. Chosen on "
            f"three cohorts, it gains {np.round(unseen, 3)} on the fourth: {np.mean(unseen):+.3f}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "ecgcn-kernels")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        summarise(pd.DataFrame({task: measure(task, arguments) for task in arguments.tasks}).T)
