"""Schaefer's parcels under their corrected names, and what was stored under the old ones."""

import json
import shutil

import nibabel as nb
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine

from bids_ecgcn.inputs.atlases import NAMES, builtin, files, load_atlas
from bids_ecgcn.inputs.atlases.parcellation import NLIN6, NLIN2009, LabelVolume
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store import migrate
from bids_ecgcn.store.scans import load_outputs
from tests.cohorts import people, write_people
from tests.trees import Tree, save

STEM = "Schaefer2018_{}Parcels_17Networks_order"
# As commit 3d50002 computes them, so that its results and models still count as of this atlas
RELEASED = {100: "cc03fe71a9ee3736", 200: "531320ac7372ee11", 400: "0e014ca6786757e8"}


@pytest.fixture
def cbig(shared, monkeypatch):
    monkeypatch.setenv("BIDS_ECGCN_ATLASES", str(shared / "data/schaefer-nlin6asym"))
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(shared / "data/templateflow"))
    return shared / "data/schaefer-nlin6asym"


def cbigs_names(cbig, size):
    return pd.read_csv(cbig / f"{STEM.format(size)}.txt", sep="\t", header=None)[1].tolist()


@pytest.mark.parametrize(("size", "changed"), [(100, 31), (400, 148)])
def test_names_are_cbigs_and_the_parcels_are_the_same_in_both_spaces(cbig, size, changed):
    atlas = load_atlas(f"schaefer-{size}")
    assert atlas.atlas.names == cbigs_names(cbig, size)
    assert atlas.fingerprint == RELEASED[size]
    assert sum(old != new for old, new in atlas.renamed().items()) == changed
    assert {"LimbicA", "LimbicB"} < set(atlas.atlas.regions["network"])
    for space, file in ((NLIN6, builtin._cbig_image), (NLIN2009, builtin._former_image)):
        image = nb.load(file(size).fetch())
        rows = atlas.on_grid(space, image.shape, image.affine).rows
        np.testing.assert_array_equal(rows + 1, image.get_fdata())


def test_the_parcel_that_was_called_spl_is_temporo_occipital(cbig):
    atlas, image = load_atlas("Schaefer100"), nb.load(builtin._former_image(100).fetch())
    voxel = apply_affine(np.linalg.inv(image.affine), [-48, -57, -13]).round().astype(int)
    row = atlas.on_grid(NLIN2009, image.shape, image.affine).rows[tuple(voxel)]
    assert atlas.atlas.names[row] == "17Networks_LH_DorsAttnA_TempOcc_1"


def test_parcels_that_were_renumbered_are_matched_by_their_place(cbig):
    atlas = load_atlas("Schaefer100")
    own, swap = atlas._former_volume, np.r_[0, 2, 3, 1, 4:101].astype("u1")
    atlas._former_volume = LabelVolume(swap[own.labels], own.affine)
    rows = atlas.on_grid(NLIN2009, own.labels.shape, own.affine).rows
    np.testing.assert_array_equal(rows + 1, own.labels)
    assert atlas.renamed()[atlas._former["name"][0]] == atlas.atlas.names[2]


def test_all_ten_sizes_have_pinned_files():
    for size in range(100, 1001, 100):
        assert f"Schaefer{size}" in NAMES
        archives = {file.archive for file in builtin.Schaefer.files(size)}
        assert (files.Archive.TEMPLATEFLOW in archives) == (size not in (700, 900))


def test_surfaces_are_read_by_name_and_by_hemisphere(cbig, tmp_path, monkeypatch):
    atlas, rng = load_atlas("Schaefer100"), np.random.default_rng(0)
    codes, dense = rng.integers(0, 51, 10242), rng.integers(1, 51, (2, 32492)) + np.c_[[0, 50]]
    colours = np.c_[np.arange(1, 52), np.zeros((51, 3), int)]
    nb.freesurfer.write_annot(tmp_path / "a", codes, colours, ["Wall", *atlas.atlas.names[50:]])
    sides = [
        nb.cifti2.BrainModelAxis.from_mask(np.ones(32492), f"cortex_{side}")
        for side in ("left", "right")
    ]
    axes = nb.cifti2.ScalarAxis(["parcels"]), sides[0] + sides[1]
    nb.save(nb.Cifti2Image(dense.reshape(1, -1).astype("f4"), axes), tmp_path / "d.nii")
    made = {"annot": tmp_path / "a", "nii": tmp_path / "d.nii"}
    monkeypatch.setattr(files.AtlasFile, "fetch", lambda f: made[f.name.rpartition(".")[2]])
    found = atlas.on_surface("fsaverage5", "R", 10242).rows
    np.testing.assert_array_equal(found, np.where(codes > 0, codes + 49, -1))
    np.testing.assert_array_equal(atlas.on_surface("fsLR", "R", 32492).rows + 1, dense[1])


@pytest.mark.parametrize("kind", ["colours", "centroids"])
def test_cbigs_own_tables_serve_a_custom_atlas(cbig, tmp_path, kind):
    stem, names = STEM.format(100), cbigs_names(cbig, 100)
    image = shutil.copy(cbig / f"{stem}_FSLMNI152_2mm.nii.gz", tmp_path)
    if kind == "colours":
        shutil.copy(cbig / f"{stem}.txt", tmp_path)
    else:
        table = pd.DataFrame(
            {"ROI Label": range(1, 101), "ROI Name": names, "R": 0, "A": 0, "S": 0}
        )
        table.to_csv(tmp_path / f"{stem}_FSLMNI152_2mm.Centroid_RAS.csv", index=False)
    custom = load_atlas(image)
    assert custom.space == NLIN6
    pd.testing.assert_frame_equal(custom.atlas.regions, load_atlas("Schaefer100").atlas.regions)


def test_outputs_and_a_model_with_the_old_names_open_and_score(cbig, tmp_path, cli):
    """TemplateFlow's files as a custom atlas of this name give what the built-in one used to."""
    tree, former = Tree(tmp_path), tmp_path / f"tpl-{NLIN2009}_atlas-Schaefer100_dseg.nii.gz"
    shutil.copy(builtin._former_image(100).fetch(), former)
    shutil.copy(builtin._former_table(100).fetch(), str(former).replace("nii.gz", "tsv"))
    grid, rng = nb.load(former).slicer[::4, ::4, ::4], np.random.default_rng(0)
    table = people(8).assign(group=["patient", "control"] * 4)
    for subject in table.index:
        data = (1000 + rng.normal(size=(101, 64)))[np.asarray(grid.dataobj, int)].astype("f4")
        written = tree.add(f"{subject}_task-rest", data[:2], space=f"space-{NLIN2009}")
        save(written.bold.with_suffix(""), data, grid.affine)
        written.bold.unlink()
        save(written.mask, np.ones(grid.shape, "u1"), grid.affine)
    write_people(tree.root / "participants.tsv", table)
    tree.run(atlas=former)
    quiet, model = ("--nprocs", 1, "--no-reports"), tree.out / "group/main/model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrate, "_schaefer_names", lambda size: {})
        old = load_outputs(tree.out, CommonSettings())
        small = ("--models", "ecgcn-plus", "--folds", 2, "--repeats", 1)
        assert cli(tree.root, tree.out, "group", *small, *quiet) == 0
        one = ("participant", "--model", model, "--participant-label", "000", *quiet)
        assert cli(tree.root, tree.out, *one, "--atlas", former) == 0
    assert json.loads((model / "model.json").read_text())["Regions"] == old.atlas.names
    before = pd.read_csv(tree.out / "sub-000/sub-000_prediction.tsv", sep="\t")["score"]

    opened = load_outputs(tree.out, CommonSettings())
    assert opened.atlas.names == cbigs_names(cbig, 100) != old.atlas.names
    np.testing.assert_array_equal(opened.scans["sub-001"][0].series, old.scans["sub-001"][0].series)
    for out in (tree.out, tmp_path / "new"):
        assert cli(tree.root, out, *one, "--atlas", "Schaefer100") == 0
        after = pd.read_csv(out / "sub-000/sub-000_prediction.tsv", sep="\t")["score"]
        np.testing.assert_allclose(after, before, atol=1e-5)
        edges = pd.read_csv(out / "sub-000/sub-000_relevance.tsv", sep="\t")
        assert set(edges["source"]) <= set(opened.atlas.names)
    assert len(load_outputs(tree.out, CommonSettings()).scans) == 8

    tree.run(
        atlas="Schaefer100",
        denoise=["basic", "basic+gsr"],
        participant_label="000",
        no_reports=False,
    )
    page = (tree.out / "sub-000.html").read_text()
    assert "LimbicA_TempPole" in page and "_Limbic_" not in page
    assert tree.load(denoise="basic+gsr").atlas.names == opened.atlas.names
