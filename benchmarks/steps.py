"""The smaller steps, each beside the usual way to do it, on one core.

Peers do the same job, not always by the same method; the tests compare the values.
"""

import tempfile
import warnings
from pathlib import Path

import nibabel as nb
import numpy as np
import pandas as pd
from nilearn.connectome import ConnectivityMeasure
from nilearn.signal import clean
from sklearn.linear_model import Lasso, LassoCV, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.timing import real_cohort, report, timed
from bids_ecgcn import Connectivity, sparse_sem
from bids_ecgcn.core import tables
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.readers.bold import open_bold
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, SVM_COSTS
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.models.selection import SHARES, select
from bids_ecgcn.participant.plan import Plan
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.signal.denoise import design
from tests.cohorts import inputs_of
from tests.trees import Tree

RNG = np.random.default_rng(0)


def compare(work, ours, peer_name, peer, repeats=3):
    report(work, timed(ours, repeats)[0], peer_name, timed(peer, repeats)[0])


def surfaces(folder, volumes=300):
    atlas, kept = load_atlas("Yeo114"), np.ones(volumes, bool)

    def ours(tree):
        (run,) = Plan.of(tree.root, tree.out, ParticipantSettings()).jobs[0].runs
        return lambda: open_bold(run).means([atlas], kept)

    def means(values, rows):
        return [values[:, rows == row].mean(axis=1) for row in np.unique(rows[rows >= 0])]

    tree, paths = Tree(folder / "gifti"), {}
    for side in "LR":
        values = RNG.normal(1000, 10, (volumes, 10242)).astype("f4")
        paths[side] = tree.path(f"sub-01_task-rest_hemi-{side}_space-fsaverage5_bold.func.gii")
        nb.save(nb.GiftiImage(darrays=[*map(nb.gifti.GiftiDataArray, values)]), paths[side])
    rows = {side: atlas.on_surface("fsaverage5", side, 10242).rows for side in "LR"}
    compare(
        "GIFTI to regional means",
        ours(tree),
        "nibabel",
        lambda: [means(np.array(nb.load(paths[s]).agg_data()), rows[s]) for s in "LR"],
    )
    tree, axis = Tree(folder / "cifti"), nb.cifti2.BrainModelAxis.from_surface
    left, right = (axis(np.arange(32492), 32492, f"cortex_{side}") for side in ("left", "right"))
    values = RNG.normal(1000, 10, (volumes, 2 * 32492)).astype("f4")
    path = tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii")
    nb.save(nb.Cifti2Image(values, (nb.cifti2.SeriesAxis(0, 2, volumes), left + right)), path)
    both = np.concat([atlas.on_surface("fsLR", side, 32492).rows for side in "LR"])
    compare(
        "CIFTI to regional means",
        ours(tree),
        "nibabel",
        lambda: means(nb.load(path).get_fdata(dtype="f4"), both),
    )


def denoising(volumes):
    series, confounds = RNG.normal(size=(volumes, 114)), RNG.normal(size=(volumes, 24))
    kept, band = RNG.random(volumes) > 0.05, {"high_pass": 0.01, "low_pass": 0.1, "t_r": 0.8}
    compare(
        f"Denoising, {volumes} volumes",
        lambda: design(kept, confounds, 0.8, (0.01, 0.1)).clean(series),
        "nilearn",
        lambda: clean(series, confounds=confounds, sample_mask=np.flatnonzero(kept), **band),
    )


def files(folder):
    series, names = RNG.normal(size=(300, 114)), [f"r{n}" for n in range(114)]
    path, frame = folder / "series.tsv", pd.DataFrame(series, columns=names)
    compare(
        "Writing a series",
        lambda: tables.write_series(path, series, names, {}),
        "pandas",
        lambda: frame.to_csv(path, sep="\t", index=False, float_format=tables.NUMBER),
    )
    compare("Reading it", lambda: tables.read_series(path), "pandas", lambda: pd.read_table(path))


def measures(series):
    for kind, theirs in (("pearson", "correlation"), ("partial", "partial correlation")):
        compare(
            f"{kind}, {len(series)} subjects",
            lambda kind=kind: Connectivity(kind).fit_transform(series),
            "nilearn",
            lambda theirs=theirs: ConnectivityMeasure(kind=theirs).fit_transform(series),
        )

    def lasso(own):
        for target, y in enumerate(own.T):
            others = np.delete(own, target, axis=1)
            Lasso(0.1 * np.abs(y @ others).max() / len(y), tol=1e-5).fit(others, y)

    compare("One SEM", lambda: sparse_sem(series[0]), "scikit-learn", lambda: lasso(series[0]))


def classifiers(series, labels):
    inputs, train = inputs_of(series), np.flatnonzero(np.arange(len(series)) % 10)
    split = Split(train, TwoGroups(labels[train]), 0)
    features = model_named("pearson+ridge").features(inputs)(train)
    x = features.values[train] / np.linalg.norm(features.values[train], axis=1).mean()
    peers = {
        "pearson+ridge": RidgeClassifierCV(RIDGE_PENALTIES),
        "pearson+svm": GridSearchCV(SVC(kernel="linear"), {"C": SVM_COSTS}, scoring="roc_auc"),
    }
    for name, peer in peers.items() if len(series) < 500 else list(peers.items())[:1]:
        compare(
            f"{name} with relevance, a fold of {len(series)}",
            lambda name=name: model_named(name).fit_many(inputs, [split]),
            "scikit-learn",
            lambda peer=peer: peer.fit(x, split.target.values),
            repeats=1,
        )
    alphas = SHARES * np.abs((split.target.values - split.target.values.mean()) @ x).max() / len(x)
    compare(
        f"LASSO selection, a fold of {len(series)}",
        lambda: select(inputs, features, split),
        "scikit-learn",
        lambda: LassoCV(alphas=alphas, tol=1e-3).fit(x, split.target.values),
        repeats=1,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1), tempfile.TemporaryDirectory() as scratch:
        surfaces(Path(scratch))
        denoising(400)
        denoising(4800)
        files(Path(scratch))
        measures(real_cohort(73)[0])
        classifiers(*real_cohort(73)[:2])
        classifiers(*real_cohort(871)[:2])
