import nibabel as nb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.signal.means import sums_of_whole
from tests.trees import confounds

RAW = {"atlas": "Yeo114", "denoise": "none", "min_seconds": 0}
SIGNAL = np.random.default_rng(0).normal(1000, 10, size=(12, 115)).astype("f4")


@pytest.fixture
def yeo(shared, monkeypatch):
    monkeypatch.setenv("BIDS_ECGCN_ATLASES", str(shared / "data/atlases"))
    return load_atlas("Yeo114")


@pytest.mark.parametrize("name", ["hemi-{}_space-fsaverage5_bold", "space-fsaverage5_hemi-{}"])
def test_gifti_hemispheres_fill_their_own_regions(tree, yeo, name):
    tree.add_confounds("sub-01_task-rest", confounds(12))
    for side in "LR":
        data = SIGNAL[:, yeo.on_surface("fsaverage5", side, 10242).rows]
        data[:, ::50] = 0
        arrays = [nb.gifti.GiftiDataArray(volume, "NIFTI_INTENT_TIME_SERIES") for volume in data]
        path = tree.path(f"sub-01_task-rest_{name.format(side)}.func.gii")
        nb.save(nb.GiftiImage(darrays=arrays), path)
        tree.path(path.name.replace("func.gii", "json")).write_text('{"RepetitionTime": 2}')
    assert_allclose(tree.series(**RAW), SIGNAL[:, :114], rtol=1e-6)
    assert tree.facts()["RepetitionTime"] == 2
    path.write_bytes(path.read_bytes()[:-5000])
    assert "truncated" in tree.failure(**RAW)


def test_cifti_grayordinates_are_placed_by_their_vertices(tree, yeo, monkeypatch):
    monkeypatch.setattr("bids_ecgcn.inputs.readers.images.BLOCK_BYTES", 100_000)
    axis = nb.cifti2.BrainModelAxis
    brain = axis.from_mask(np.ones((2, 2, 2)), "thalamus_left", np.eye(4))
    rows = [np.full(8, -1)]
    for side, structure in (("R", "cortex_right"), ("L", "cortex_left")):
        vertices = np.flatnonzero(np.arange(32492) % 11)
        brain += axis.from_surface(vertices, 32492, structure)
        rows.append(yeo.on_surface("fsLR", side, 32492).rows[vertices])
    image = nb.Cifti2Image(
        SIGNAL[:, np.concatenate(rows)], (nb.cifti2.SeriesAxis(0, 0.8, 12), brain)
    )
    nb.save(image, tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii"))
    assert_allclose(tree.series(**RAW), SIGNAL[:, :114], rtol=1e-6)
    assert tree.facts()["RepetitionTime"] == 0.8
    path = tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii")
    whole = path.read_bytes()
    for size in (300, 5000, len(whole) - 100_000):
        path.write_bytes(whole[:size])
        assert "truncated" in tree.failure(**RAW)


@given(st.integers(0, 1000), st.sampled_from([0, 0.01, 0.2]))
def test_sums_by_vertex_leave_out_what_is_constant_or_not_finite(seed, share):
    rng = np.random.default_rng(seed)
    values, rows = rng.normal(size=(60, 9)).astype("f4").T, rng.integers(-1, 12, 60)
    kept = rng.permutation(9) > 1
    odd = rng.random(values.shape) < share
    values[odd] = rng.choice([0, np.nan, np.inf], odd.sum())
    values[:, rng.random(60) < share] = 3
    values[:6, rng.random(60) < share] = 5
    sums, finite = sums_of_whole(values, rows, 12, kept), np.isfinite(values)
    usable = finite[kept].all(axis=0) & (values[kept] != values[kept][0]).any(axis=0)
    members = (rows[:, None] == np.arange(12))[usable]
    assert_allclose(sums.totals[kept], values[kept][:, usable].astype(float) @ members, atol=1e-9)
    assert sums.counts.tolist() == members.sum(axis=0).tolist()
    assert sums.filled.tolist() == (finite & (values != 0) & (rows >= 0)).sum(axis=1).tolist()
