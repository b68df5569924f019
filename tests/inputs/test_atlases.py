import gzip
import pickle
import subprocess
import sys

import nibabel as nb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from nibabel.processing import resample_from_to
from scipy.optimize import linear_sum_assignment

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.atlases.parcellation import NLIN6, NLIN2009, correction

AFFINE = from_matvec(2 * np.eye(3), [-10, -12, -8])
TABLE = "index\tname\n40\tforty\n0\tBackground\n3\tthree\n7\tNA\n"
YEO = "data/atlases/Yeo2011_17Networks_N1000.split_components.FSL_MNI152_2mm"
CBIG = "data/schaefer-nlin6asym/Schaefer2018_{}Parcels_17Networks_order_FSLMNI152_2mm.nii.gz"
ENTITIES = "res-02_atlas-Schaefer2018_desc-{}Parcels17Networks_dseg.nii.gz"
TEMPLATEFLOW = f"data/templateflow/tpl-{NLIN2009}/tpl-{NLIN2009}_{ENTITIES}"


def blocks():
    labels = np.zeros((10, 12, 8), np.int16)
    labels[1:5, 2:10, 1:7], labels[5:9, 2:10, 1:7], labels[9, 11, 7] = 40, 3, 7
    return labels


def save(folder, labels=None, table=TABLE, stem="mine", affine=AFFINE):
    labels = blocks() if labels is None else labels
    nb.save(nb.Nifti1Image(labels, affine), folder / f"{stem}.nii.gz")
    (folder / f"{stem}.tsv").write_text(table)
    return str(folder / f"{stem}.nii.gz")


@pytest.fixture
def real(shared, monkeypatch):
    monkeypatch.setenv("BIDS_ECGCN_ATLASES", str(shared / "data/atlases"))
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(shared / "data/templateflow"))
    monkeypatch.setenv("BIDS_ECGCN_OFFLINE", "1")
    return shared


@pytest.mark.parametrize(
    "labels",
    [
        blocks(),
        blocks()[..., None],
        blocks().astype(np.float32) * 0.99999,
        np.where(blocks() > 0, blocks(), np.nan),
    ],
)
def test_names_are_joined_on_the_integer_label(tmp_path, labels):
    atlas = pickle.loads(pickle.dumps(load_atlas(save(tmp_path, labels))))
    assert atlas.atlas.names == ["three", "NA", "forty"]
    assert atlas.atlas.regions.loc[1, ["index", "x", "y", "z"]].tolist() == [7, 8, 10, 6]
    found = atlas.on_grid(NLIN6, (10, 12, 8), AFFINE)
    np.testing.assert_array_equal(np.array([3, 7, 40, 0])[found.rows], blocks())
    assert found.expected.tolist() == [192, 1, 192]


def test_very_large_labels(tmp_path):
    labels = np.where(blocks() == 40, 8_000_000, blocks().astype(np.int32))
    atlas = load_atlas(save(tmp_path, labels, TABLE.replace("40", "8000000")))
    rows = atlas.on_grid(NLIN6, labels.shape, AFFINE).rows
    np.testing.assert_array_equal(np.array([3, 7, 8_000_000, 0])[rows], labels)


@given(st.integers(0, 10**6))
def test_any_grid_agrees_with_nibabel(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    path = save(tmp_path_factory.mktemp("atlas"), np.pad(blocks(), 1))
    sizes = rng.uniform(1, 4, 3) * rng.choice([-1, 1], 3)
    matrix = euler2mat(*rng.uniform(-3, 3, 3)) * sizes
    affine = from_matvec(matrix, -matrix @ [4, 5, 3] + rng.uniform(-4, 4, 3))
    rows = load_atlas(path).on_grid(NLIN6, (9, 10, 7), affine).rows
    expected = resample_from_to(nb.load(path), ((9, 10, 7), affine), order=0).get_fdata()
    assert (np.array([3, 7, 40, 0])[rows] != expected).sum() <= 1  # A near tie


def test_flipped_axes_get_the_same_labels_even_at_ties(tmp_path):
    atlas, affine = load_atlas(save(tmp_path)), from_matvec(2 * np.eye(3), [-9, -11, -7])
    flipped = affine @ from_matvec(np.diag([-1, 1, 1]), [9, 0, 0])
    first, second = (atlas.on_grid(NLIN6, (10, 12, 8), a).rows for a in (affine, flipped))
    np.testing.assert_array_equal(first, second[::-1])


def test_a_region_cut_by_the_field_of_view_or_lost_on_a_coarse_grid_keeps_its_row(tmp_path):
    atlas = load_atlas(save(tmp_path))
    for shape, affine, coverage in [
        ((6, 12, 8), AFFINE, [0.25, 0, 1]),
        ((5, 6, 4), AFFINE @ np.diag([2, 2, 2, 1]), [1, 0, 1]),
        ((5, 6, 4), from_matvec(np.eye(3), [500, 0, 0]), [0, 0, 0]),
    ]:
        found = atlas.on_grid(NLIN6, shape, affine)
        sizes = np.bincount(found.rows[found.rows >= 0], minlength=3)
        assert (sizes / found.expected).tolist() == coverage


def test_the_fingerprint_follows_labels_and_names_alone(tmp_path):
    def fingerprint(*args, **kwargs):
        return load_atlas(save(tmp_path, *args, **kwargs)).fingerprint

    changed = blocks()
    changed[2, 3, 3] = 3
    assert fingerprint() == fingerprint(blocks().astype(np.float32), stem="other")
    others = [fingerprint(changed), fingerprint(table=TABLE.replace("forty", "fourty"))]
    assert (
        len({fingerprint(), fingerprint(affine=2 * AFFINE - np.diag([0, 0, 0, 1])), *others}) == 4
    )


def test_a_spreadsheet_table_with_repeated_names(tmp_path):
    table = "My atlas\nID;Label;Hemi;Network\n3,0;Insula;left;Sal\n40;Insula;R;sal\n7;=cmd();;\n"
    atlas = load_atlas(save(tmp_path, table=table, stem=f"tpl-{NLIN6}_atlas-Mine_res-2_dseg"))
    assert (atlas.atlas.name, atlas.space) == ("Mine", NLIN6)
    assert atlas.atlas.names == ["Insula_L", "=cmd()", "Insula_R"]
    assert atlas.atlas.regions["network"].dropna().tolist() == ["Sal", "Sal"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": TABLE.replace("40\tforty\n", "")}, "does not list: 40"),
        ({"table": TABLE + "3\tagain\n"}, "label 3 more than once"),
        ({"table": TABLE.replace("three", "")}, "row 4: the region has no name"),
        ({"table": TABLE.replace("3\t", "3.5\t")}, "row 4: the index '3.5'"),
        ({"table": TABLE.replace("name", "colour")}, "needs the columns index and name"),
        ({"labels": blocks() / 2}, "whole-number labels"),
        ({"labels": np.where(blocks() == 7, np.inf, blocks())}, "whole-number labels"),
        ({"labels": blocks() * 0}, "no labels"),
        ({"labels": np.stack([blocks()] * 2, axis=-1)}, "not a 3D label image"),
        ({"affine": None}, "where it lies in space"),
    ],
)
def test_an_unusable_atlas_is_refused_with_the_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_atlas(save(tmp_path, **options))


def test_damaged_absurd_and_absent_files(tmp_path):
    path = tmp_path / "mine.nii.gz"
    save(tmp_path)
    with pytest.raises(InputError, match="takes over"):
        load_atlas(str(path)).on_grid(NLIN6, (9, 9, 9), np.diag([0.002, 0.002, 0.002, 1]))
    (tmp_path / "mine.tsv").unlink()
    with pytest.raises(InputError, match=r"needs the table mine\.tsv"):
        load_atlas(str(path))
    header = nb.load(path).header
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="not a whole NIfTI"):
        load_atlas(str(path))
    header.set_data_shape((30000,) * 3)
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(InputError, match="the limit is"):
        load_atlas(str(path))
    with pytest.raises(InputError, match="neither a file nor one of Yeo114"):
        load_atlas("Schaefer750")


@pytest.mark.parametrize("space", ["T1w", None, "MNIPediatricAsym"])
def test_a_space_where_the_atlas_does_not_fit_is_refused(space):
    with pytest.raises(InputError, match="space"):
        correction(NLIN6, space)


def test_the_two_directions_of_the_correction_undo_each_other():
    points = np.random.default_rng(0).uniform(-60, 60, (3, 500))
    moved = correction(NLIN6, NLIN2009)[0](points)
    assert 1 < np.linalg.norm(moved - points, axis=0).mean() < 3
    np.testing.assert_allclose(correction(NLIN2009, NLIN6)[0](moved), points, atol=0.25)


def dice(rows, image, size):
    """Each parcel's Dice with the one that it overlaps, and that one's row."""
    shared = np.zeros((size + 1, size + 1))
    np.add.at(shared, (rows + 1, image.get_fdata().astype(int)), 1)
    scores = (2 * shared / (shared.sum(axis=1)[:, None] + shared.sum(axis=0)))[1:, 1:]
    ours, theirs = linear_sum_assignment(scores, maximize=True)
    return scores[ours, theirs].mean(), theirs


def test_the_correction_raises_dice_on_the_unused_schaefer_200_pair(real, tmp_path):
    source, target = nb.load(real / CBIG.format(200)), nb.load(real / TEMPLATEFLOW.format(200))
    table = "index\tname\n" + "".join(f"{n}\tparcel{n}\n" for n in range(1, 201))
    atlas = load_atlas(save(tmp_path, source.get_fdata(), table, f"space-{NLIN6}", source.affine))
    plain, corrected = (atlas.on_grid(s, target.shape, target.affine) for s in (NLIN6, NLIN2009))
    assert dice(plain.rows, target, 200)[0] < 0.83
    assert dice(corrected.rows, target, 200)[0] >= 0.855
    assert f"{NLIN6} to {NLIN2009}" in corrected.quality["template_correction"]


def test_yeo114_equals_cbigs_2_mm_volume_and_centroids(real):
    atlas, image = load_atlas("Yeo114"), nb.load(real / f"{YEO}.nii.gz")
    rows = atlas.on_grid(NLIN6, image.shape, image.affine).rows
    np.testing.assert_array_equal(rows + 1, image.get_fdata())
    theirs, regions = pd.read_csv(real / f"{YEO}.Centroid_RAS.csv")[1:], atlas.atlas.regions
    assert atlas.atlas.names == theirs["Label Name"].tolist()
    assert (
        np.median(np.abs(regions[["x", "y", "z"]].to_numpy() - theirs[["R", "A", "S"]].to_numpy()))
        < 1.5
    )
    assert ((regions["x"] < 0) == (regions["hemisphere"] == "L")).all()


@pytest.mark.parametrize("side", "LR")
def test_yeo_surfaces(real, side):
    parts, networks = load_atlas("Yeo114"), load_atlas("Yeo17")
    own = (parts.atlas.regions["hemisphere"] == side).tolist()
    number = np.r_[[networks.atlas.names.index(n) for n in parts.atlas.regions["network"]], -1]
    for mesh in (("fsLR", side, 32492), ("fsaverage5", side, 10242)):
        found = parts.on_surface(*mesh)
        assert (found.expected > 0).tolist() == own
        inside = found.rows >= 0
        assert (number[found.rows] == networks.on_surface(*mesh).rows)[inside].mean() > 0.999
    fine = parts.on_surface("fsaverage6", side, 40962)
    np.testing.assert_array_equal(fine.rows, np.pad(found.rows, (0, 30720), constant_values=-1))
    with pytest.raises(InputError, match="59292 vertices"):
        parts.on_surface("fsLR", side, 59292)
    assert 0.6 < (found.rows >= 0).sum() / (networks.on_surface(*mesh).rows >= 0).sum() < 0.7
    assert "leaves out the regions' borders" in found.quality["surface_labels"]


def test_yeo17_volume_is_the_114_regions_merged(real):
    parts, networks = load_atlas("Yeo114"), load_atlas("Yeo17")
    grid = (NLIN2009, (46, 55, 46), from_matvec(4 * np.eye(3), [-90, -126, -72]))
    expected = np.array([*parts.atlas.regions["network"], ""])[parts.on_grid(*grid).rows]
    found = np.array([*networks.atlas.names, ""])[networks.on_grid(*grid).rows]
    np.testing.assert_array_equal(found, expected)


def test_loading_imports_nothing_heavy(real):
    code = (
        "import sys; from bids_ecgcn.inputs.atlases import load_atlas; load_atlas('Yeo114');"
        "assert not {'nilearn', 'pooch', 'templateflow', 'scipy.optimize'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_templateflows_image_takes_the_table_without_its_desc_and_the_roots_credit(tmp_path):
    (folder := tmp_path / f"tpl-{NLIN6}").mkdir()
    image = save(folder, stem=f"tpl-{NLIN6}_res-02_atlas-HO_desc-th25_dseg")
    next(folder.glob("*.tsv")).rename(folder / f"tpl-{NLIN6}_atlas-HO_dseg.tsv")
    (tmp_path / "dataset_description.json").write_text("{}")
    (tmp_path / "atlas-HO_description.json").write_text('{"Name": "Harvard", "License": "CC"}')
    atlas = load_atlas(image)
    assert atlas.atlas.names == ["three", "NA", "forty"]
    assert atlas.description == {"Name": "Harvard", "License": "CC"}


def test_a_row_number_is_not_taken_for_the_label(tmp_path):
    labels = np.arange(4, dtype="i2").reshape(4, 1, 1)
    table = "id\tlabel\tname\n1\t{}\tC\n2\t{}\tA\n3\t{}\tB\n"
    with pytest.raises(InputError, match="id, label could each hold"):
        load_atlas(save(tmp_path, labels, table.format(3, 1, 2)))
    assert load_atlas(save(tmp_path, 2 * labels, table.format(6, 2, 4))).atlas.names == list("ABC")
