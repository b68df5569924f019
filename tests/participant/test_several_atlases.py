"""Several atlases in one call or one folder, and the subcortex."""

import nibabel as nb
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.readers.images import VolumeSeries
from tests.trees import LABELS, SPACE, Tree, contents, means, save

RAW = {"denoise": "none", "min_seconds": 0}
TR = '{"RepetitionTime": 2}'
VALUES = np.random.default_rng(0).normal(size=(80, 4))


@pytest.fixture
def tree(tmp_path):
    """With a second atlas, which splits the first one's slabs another way and is a slab wider."""
    tree = Tree(tmp_path)
    tree.halves = np.broadcast_to([1, 1, 2, 2], LABELS.shape) * (np.arange(10) > 0)[:, None, None]
    tree.other = tmp_path / f"atlas-Halves_{SPACE}_dseg.nii"
    save(tree.other, tree.halves.astype("i2"))
    tree.other.with_suffix(".tsv").write_text("index\tname\n1\tlow\n2\thigh\n")
    return tree


@pytest.fixture
def real(shared, monkeypatch):
    monkeypatch.setenv("BIDS_ECGCN_ATLASES", str(folder := shared / "data/atlases"))
    return folder


def names(outputs):
    return [each.atlas.name for each in (outputs, *outputs.other_atlases)]


def test_one_reading_gives_each_atlas_the_outputs_that_it_gets_alone(tree, cli, monkeypatch):
    tree.add()
    readings, blocks = [], VolumeSeries._blocks
    monkeypatch.setattr(VolumeSeries, "_blocks", lambda self: readings.append(1) or blocks(self))
    options = ("--atlas", tree.atlas, "--nprocs", 1, "--atlas", tree.other)
    assert cli(tree.root, tree.out, "participant", *options) == 0
    assert len(readings) == 1 and names(tree.load()) == ["Toy", "Halves"]
    assert "task-rest_atlas-Halves" in (tree.out / "sub-01.html").read_text()
    together, tree.out = contents(tree.out / "sub-01/func"), tree.base / "apart"
    for atlas in (tree.other, tree.atlas):
        assert tree.run(atlas=atlas).done == ["sub-01_task-rest"]
    assert contents(tree.out / "sub-01/func") == together
    assert names(tree.load()) == ["Halves", "Toy"]
    assert tree.run(atlas=[tree.atlas, tree.other]).reused == 2
    assert names(tree.load()) == ["Toy", "Halves"]


def test_an_added_atlas_takes_the_folders_settings_and_can_be_dropped(tree):
    for n in (1, 2):
        tree.add(f"sub-0{n}_task-rest", seed=n)
    tree.run(gsr=True)
    with pytest.raises(InputError, match="--gsr is on, not off"):
        tree.run(atlas=tree.other)
    tree.run(atlas=tree.other, gsr=True, participant_label=["01"])
    outputs = tree.load()
    assert list(outputs.scans) == list(outputs.other_atlases[0].scans) == ["sub-01"]
    assert outputs.causes == {"sub-02": "No series of atlas Halves"}
    assert tree.run(gsr=True, overwrite=True).reused == 2
    assert (names(tree.load()), len(tree.load().scans)) == (["Toy"], 2)
    assert tree.run(atlas=tree.other, gsr=True).reused == 1


def test_parcellated_atlases_count_only_for_runs_that_are_usable_in_all(tree):
    for run in ("01_task-rest_run-1", "01_task-rest_run-2", "02_task-rest"):
        tree.add_series(f"sub-{run}_atlas-A", VALUES)
        tree.add_series(f"sub-{run}_atlas-B", VALUES[:, :3] * [2, *["run-1" in run] * 2], "xyz")
    with pytest.raises(InputError, match="with --atlas, not C"):
        tree.run(atlas=["B", "C"])
    assert "sub-02_task-rest_atlas-B" in tree.run(atlas=["B", "A"]).excluded
    outputs = tree.load()
    (other,) = outputs.other_atlases
    assert (outputs.atlas.names, other.atlas.names) == (list("xyz"), list("abcd"))
    assert [s.name for s in other.scans["sub-01"]] == [s.name for s in outputs.scans["sub-01"]]
    assert_allclose(np.stack([scan.series for scan in other.scans["sub-01"]]), [VALUES], 1e-6)
    assert "(atlas B) excluded: 1 of 3 regions" in outputs.left_out["sub-02"]
    before = contents(tree.out)
    assert tree.run().reused == 6 and contents(tree.out) == before
    tree.out = tree.base / "new"
    with pytest.raises(InputError, match="A, B; name one of these"):
        tree.run()


def test_a_call_without_atlas_keeps_to_those_of_the_folder(tree, real):
    rng = np.random.default_rng(0)
    for name in ("sub-01", "sub-02"):
        for side in "LR":
            values = rng.normal(1000, 10, (6, 10242)).astype("f4")
            path = tree.path(f"{name}_task-rest_hemi-{side}_space-fsaverage5_bold.func.gii")
            nb.save(nb.GiftiImage(darrays=[*map(nb.gifti.GiftiDataArray, values)]), path)
            path.with_name(path.name.replace("func.gii", "json")).write_text(TR)
    tree.run(atlas="Yeo17", participant_label=["01"], **RAW)
    assert tree.run(**RAW).reused == 1
    assert (names(tree.load()), len(tree.load().scans)) == (["Yeo17"], 2)
    tree.run(atlas="Yeo114", **RAW)
    assert names(tree.load()) == ["Yeo17", "Yeo114"]


def test_a_call_without_atlas_asks_for_the_file_of_the_folders_own(tree):
    tree.add()
    tree.run()
    before = contents(tree.out)
    with pytest.raises(InputError, match="your own atlas Toy"):
        tree.run(atlas=())
    assert contents(tree.out) == before


def test_a_join_gives_shared_voxels_to_its_first_part(tree):
    data = tree.add().data
    series = tree.series(atlas=f"{tree.atlas}+{tree.other}", **RAW)
    rest = [data[(tree.halves == n) & (LABELS == 0)].mean(0, dtype=float) for n in (1, 2)]
    assert_allclose(series, np.column_stack([means(data), *rest]), 1e-6)
    assert (tree.load().atlas.name, tree.load().atlas.names[3:]) == (
        "Toy+Halves",
        ["d", "low", "high"],
    )
    with pytest.raises(InputError, match="both have a, b, c"):
        load_atlas(f"{tree.atlas}+{tree.atlas}")


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(
    ("space", "ending"), [("MNI152NLin6Asym", ".nii"), ("MNI152NLin2009cAsym", "_2009cAsym.nii.gz")]
)
def test_tian_has_its_own_volume_in_each_space(real, scale, space, ending):
    image, atlas = (
        nb.load(real / f"Tian_Subcortex_S{scale}_3T{ending}"),
        load_atlas(f"TianS{scale}"),
    )
    labels = atlas.on_grid(space, image.shape, image.affine)
    np.testing.assert_array_equal(labels.rows + 1, image.get_fdata())
    regions = atlas.atlas.regions
    assert ((regions["x"] > 0) == (regions["hemisphere"] == "R")).all() and len(
        regions
    ) == 16 * scale


def test_cifti_gives_the_cortex_and_the_authors_own_subcortical_labels(tree, real):
    theirs, yeo = nb.load(real / "Tian_Subcortex_S1_3T_32k.dscalar.nii"), load_atlas("Yeo114")
    brain, labels = theirs.header.get_axis(1), theirs.get_fdata()[0].astype(int)
    rows = np.where(labels > 0, labels + 113, -1)
    for side, structure in (("L", "LEFT"), ("R", "RIGHT")):
        own = brain.name == f"CIFTI_STRUCTURE_CORTEX_{structure}"
        rows[own] = yeo.on_surface("fsLR", side, 32492).rows[brain.vertex[own]]
    signal = np.random.default_rng(0).normal(1000, 10, size=(6, 131)).astype("f4")
    image = nb.Cifti2Image(signal[:, rows], (nb.cifti2.SeriesAxis(0, 0.8, 6), brain))
    nb.save(image, tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii"))
    assert_allclose(tree.series(atlas=["Yeo114+TianS1", "TianS1"], **RAW), signal[:, :130], 1e-6)
    assert_allclose(
        tree.load().other_atlases[0].scans["sub-01"][0].series, signal[:, 114:130], 1e-6
    )


def test_fsaverage_has_no_subcortex(tree, real):
    for side in "LR":
        tree.path(f"sub-01_task-rest_hemi-{side}_space-fsaverage5_bold.func.gii").write_text(
            "unread"
        )
    with pytest.raises(InputError, match=r"Yeo114\+TianS1 has no labels for fsaverage5"):
        tree.run(atlas="Yeo114+TianS1")
