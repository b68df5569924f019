"""Steps that a user waits on, each beside the usual way to do it, in CPU time on one core.

The classifiers' peers have our inner folds, grids and tolerances, and the SVM's a precomputed
kernel. The tests compare the values.
"""

import tempfile
import warnings
from pathlib import Path

import nibabel as nb
import numpy as np
from sklearn.linear_model import LassoCV, RidgeClassifierCV, lasso_path
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.timing import SHARED, compare, real_cohort, shared_tool
from bids_ecgcn import sparse_sem
from bids_ecgcn.connectivity.series import compact
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.readers.images import open_bold
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, SVM_COSTS
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.models.selection import MAX_ITERATIONS, PATH_TOLERANCE, SHARES, inner_folds, select
from bids_ecgcn.participant.plan import ParticipantPlan
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE
from tests.cohorts import inputs_of
from tests.trees import Tree

RNG = np.random.default_rng(0)


def means(values, rows):
    return [values[:, rows == row].mean(axis=1) for row in np.unique(rows[rows >= 0])]


def surface(kind, tree, atlas, volumes, peer):
    (run,) = ParticipantPlan.of(tree.root, tree.out, ParticipantSettings()).jobs[0].runs
    kept = RNG.random(volumes) > 0.05
    work = f"{kind} to regional means, {volumes} volumes"
    compare(work, lambda: open_bold(run).means([atlas], kept), "nibabel", peer, 3)


def gifti(folder, atlas, volumes):
    tree, paths = Tree(folder / f"gifti{volumes}"), {}
    for side in "LR":
        values = RNG.normal(1000, 10, (volumes, 10242)).astype("f4")
        paths[side] = tree.path(f"sub-01_task-rest_hemi-{side}_space-fsaverage5_bold.func.gii")
        nb.save(nb.GiftiImage(darrays=[*map(nb.gifti.GiftiDataArray, values)]), paths[side])
    rows = {side: atlas.on_surface("fsaverage5", side, 10242).rows for side in "LR"}

    def peer():
        return [means(np.array(nb.load(paths[side]).agg_data()), rows[side]) for side in "LR"]

    surface("GIFTI", tree, atlas, volumes, peer)


def cifti(folder, atlas, volumes):
    """On fMRIPrep's 91,282 grayordinates."""
    tree = Tree(folder / f"cifti{volumes}")
    brain = nb.load(SHARED / "data/atlases/Tian_Subcortex_S1_3T_32k.dscalar.nii").header.get_axis(1)
    rows = np.full(len(brain), -1)
    for side in ("LEFT", "RIGHT"):
        own = brain.name == f"CIFTI_STRUCTURE_CORTEX_{side}"
        rows[own] = atlas.on_surface("fsLR", side[0], 32492).rows[brain.vertex[own]]
    values = 1000 + RNG.random((len(brain), volumes), "f4").T
    path = tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii")
    nb.save(nb.Cifti2Image(values, (nb.cifti2.SeriesAxis(0, 2, volumes), brain)), path)
    surface("CIFTI", tree, atlas, volumes, lambda: means(nb.load(path).get_fdata(dtype="f4"), rows))


def sem(cohort):
    series = compact(next(iter(shared_tool("cohorts").load(cohort, 1).scans.values())))[0]
    series = series[:, series.any(axis=0)]

    def lasso():
        """scikit-learn's gap is relative to twice our objective at zero."""
        gram, weights = series.T @ series, np.zeros((series.shape[1],) * 2)
        for target, y in enumerate(series.T):
            others = np.arange(len(gram)) != target
            products, among = gram[others, target], gram[np.ix_(others, others)]
            options = {"precompute": among, "Xy": products, "tol": EC_TOLERANCE / 2}
            alphas = [EC_ALPHA * np.abs(products).max() / len(y)]
            path = lasso_path(series[:, others], y, alphas=alphas, max_iter=10**5, **options)
            weights[others, target] = path[1][:, 0]
        return weights

    def note(ours, theirs):
        return f"Weights differ by at most {np.abs(ours[0] - theirs).max():.1g}."

    work = f"One SEM of {series.shape[1]} regions"
    compare(work, lambda: sparse_sem(series), "scikit-learn", lasso, 3, note=note)


def classifiers(subjects):
    series, labels, _ = real_cohort(subjects)
    inputs, train = inputs_of(series), np.flatnonzero(np.arange(subjects) % 10)
    split, y = Split(train, TwoGroups(labels[train]), 0), labels[train]
    features, folds = (
        model_named("pearson+ridge").features(inputs)(train),
        inner_folds(inputs, split),
    )
    x = features.values[train] - features.values[train].mean(axis=0)
    x /= np.linalg.norm(x, axis=1).mean()
    search = GridSearchCV(SVC(kernel="precomputed"), {"C": SVM_COSTS}, scoring="roc_auc", cv=folds)
    alphas = SHARES * np.abs((y - y.mean()) @ x).max() / len(x)
    lasso = LassoCV(alphas=alphas, tol=PATH_TOLERANCE, max_iter=MAX_ITERATIONS, cv=folds)
    contenders = {
        "Ridge with relevance": (
            lambda: model_named("pearson+ridge").fit_many(inputs, [split]),
            lambda: RidgeClassifierCV(RIDGE_PENALTIES).fit(x, y),
        ),
        "Nested SVM with relevance": (
            lambda: model_named("pearson+svm").fit_many(inputs, [split]),
            lambda: search.fit(x @ x.T, y),
        ),
        "LASSO selection": (lambda: select(inputs, features, split), lambda: lasso.fit(x, y)),
    }
    for name, (ours, peer) in contenders.items():
        tries = 3 if subjects < 100 else 1
        compare(f"{name}, a fold of {subjects}", ours, "scikit-learn", peer, tries)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1), tempfile.TemporaryDirectory() as scratch:
        sem("abide")
        sem("psychosis")
        for volumes in (300, 1200):
            gifti(Path(scratch), load_atlas("Yeo114"), volumes)
            cifti(Path(scratch), load_atlas("Yeo114"), volumes)
        classifiers(73)
        classifiers(871)
