import gzip
import json

import nibabel as nb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.signal.means import regional_sums
from bids_ecgcn.store.runs import read_status
from tests.trees import AFFINE, LABELS, confounds, means, save, voxels


def coverage(tree):
    record = read_status(tree.out, "sub-01").runs[0]
    return json.loads(record.data_path(tree.out).with_suffix(".json").read_text())["RegionCoverage"]


def test_masked_nan_and_constant_voxels_never_enter_a_mean(tree):
    data, use = voxels(), np.ones(LABELS.shape, bool)
    data[1, 0], data[3, 0], data[3, 1], data[5, 0, :, 40] = np.nan, 0, 77, np.nan
    use[1, 0] = use[3, :2] = use[5, 0] = use[7, 0] = False
    run = tree.add(data=data)
    mask = np.ones(LABELS.shape, "u1")
    mask[7, 0] = 0
    save(run.mask, mask)
    assert_allclose(tree.series(denoise="none"), means(data, use), rtol=1e-6)
    assert coverage(tree) == {"a": 0.875, "b": 0.75, "c": 0.875, "d": 0.875}


@given(seed=st.integers(0, 999), size=st.integers(1, 12), bad=st.sampled_from([np.nan, 0, 5, 1e30]))
def test_streamed_sums_equal_those_of_the_whole_array(seed, size, bad):
    rng = np.random.default_rng(seed)
    data, rows, kept = rng.normal(size=(12, 40)), rng.integers(-1, 4, 40), np.arange(12) % 5 > 0
    data[:, rng.random(40) < 0.2] = bad
    data[rng.random(data.shape) < 0.003] = np.nan
    usable = np.isfinite(data[kept]).all(axis=0) & (np.ptp(data[kept], axis=0) > 0)
    blocks = [data[start : start + size] for start in range(0, 12, size)]
    ((sums, counts, *_),) = regional_sums(lambda: blocks, [(rows, 5)], kept)
    for region in range(5):
        members = data[kept][:, usable & (rows == region)]
        assert_allclose(sums[kept, region], members.sum(axis=1), atol=1e-9)
        assert counts[region] == members.shape[1]


def test_a_region_outside_the_field_of_view_keeps_its_column(tree):
    data = voxels()
    tree.add(data=data[:6])
    series = tree.series(denoise="none", min_coverage=0.6)
    assert_allclose(series[:, :2], means(data)[:, :2], rtol=1e-6)
    assert np.isnan(series[:, 2:]).all()
    assert coverage(tree) == {"a": 1, "b": 1, "c": 0.5, "d": 0}
    assert np.isfinite(tree.series(min_coverage=0.5, overwrite=True)[:, 2]).all()


def test_each_run_gets_the_atlas_on_its_own_grid(tree):
    data = voxels()
    fine, coarse = np.diag([2.0, 4, 4, 1]), np.diag([16.0, 4, 4, 1])
    fine[0, 3], coarse[0, 3] = -1, 4
    tree.add("sub-01_task-rest_run-1", data.repeat(2, axis=0), affine=fine)
    tree.add("sub-01_task-rest_run-2", data[1::4], affine=coarse)
    tree.run(denoise="none")
    first, second = (scan.series for scan in tree.load().scans["sub-01"])
    assert_allclose(first, means(data), rtol=1e-6)
    assert_allclose(second[:, 2], data[5].mean(axis=(0, 1), dtype=float), rtol=1e-6)
    assert np.isnan(second[:, [1, 3]]).all()


def test_atlas_names_are_joined_on_the_label(tree):
    run = tree.add()
    save(tree.atlas, np.array([0, 40, 7, 19, 3], "f4")[LABELS][..., None])
    rows = "index\tname\n19\tc\n0\tBackground\n40\ta\n3\td\n7\tb\n"
    tree.atlas.with_suffix(".tsv").write_text(rows)
    assert_allclose(tree.series(denoise="none"), means(run.data)[:, [3, 1, 2, 0]], rtol=1e-6)
    assert tree.load().atlas.names == ["d", "b", "c", "a"]


@pytest.mark.parametrize(
    "form", ["int16", "scaled", "big-endian", "float64", "nifti2", "plain", "flipped", "transposed"]
)
def test_every_storage_gives_the_same_means(tree, form):
    data = voxels().round()
    run = tree.add(data=data)
    if form in ("int16", "float64"):
        save(run.bold, data.astype(form))
    elif form == "scaled":
        image = nb.Nifti1Image((4 * (data - 900)).astype("i2"), AFFINE)
        image.header.set_slope_inter(0.25, 900)
        nb.save(image, run.bold)
    elif form == "big-endian":
        nb.save(nb.Nifti1Image(data, AFFINE, nb.Nifti1Header(endianness=">")), run.bold)
    elif form == "nifti2":
        save(run.bold, data, kind=nb.Nifti2Image)
    elif form == "plain":
        run.bold.unlink()
        save(run.bold.with_suffix(""), data)
    else:
        turn = [[0, -1], [1, 1], [2, 1]] if form == "flipped" else [[2, -1], [0, 1], [1, 1]]
        nb.save(nb.Nifti1Image(data, AFFINE).as_reoriented(np.array(turn)), run.bold)
    assert_allclose(tree.series(denoise="none"), means(data), rtol=1e-6)


@pytest.mark.parametrize("header", [0, 1, 1000])
def test_the_sidecars_repetition_time_wins(tree, header):
    tree.add()
    expected = tree.series()
    run = tree.add(tr=header)
    assert_allclose(tree.series(), expected)
    assert tree.load().scans["sub-01"][0].repetition_time == 2
    run.sidecar.unlink()
    tree.out = tree.base / "anew"
    assert "RepetitionTime" in tree.failure()


def test_a_plausible_header_is_a_logged_fallback(tree, caplog):
    tree.add(tr=2.5).sidecar.unlink()
    tree.run()
    assert (tree.facts()["RepetitionTime"], tree.facts()["RepetitionTimeSource"]) == (2.5, "header")
    assert "TR taken from the image header" in caplog.text


@pytest.mark.parametrize(
    ("sidecar", "cause"),
    [
        ('{"RepetitionTime": 2000}', "seconds"),
        ('{"VolumeTiming": [0, 3]}', "evenly"),
        ("{", "JSON"),
    ],
)
def test_an_unusable_sidecar_fails_the_run(tree, sidecar, cause):
    tree.add().sidecar.write_text(sidecar)
    assert cause in tree.failure()


@pytest.mark.parametrize("damage", ["half", "trailer", "checksum", "short", "text"])
def test_a_damaged_image_fails_alone(tree, damage):
    bold = tree.add().bold
    tree.add("sub-02_task-rest")
    whole = bold.read_bytes()
    damaged = {
        "half": whole[: len(whole) // 2],
        "trailer": whole[:-4],
        "checksum": whole[:-8] + bytes(4) + whole[-4:],
        "short": gzip.compress(gzip.decompress(whole)[:-100]),
        "text": b"<html>Not found</html>",
    }
    bold.write_bytes(damaged[damage])
    reason = tree.failure()
    assert reason.startswith(f"{bold.name} is truncated or damaged")
    assert str(tree.base) not in reason
    assert list(tree.load().scans) == ["sub-02"]


@pytest.mark.parametrize("role", ["bold", "mask", "confounds", "sidecar"])
def test_an_unfetched_link_names_the_remedy(tree, role):
    path = getattr(tree.add(), role)
    path.unlink()
    path.symlink_to("../../.git/annex/objects/Xx/MD5E-s1--0.nii.gz")
    assert path.name in tree.failure()
    assert "datalad get" in tree.failure()


def test_dropping_annexed_content_keeps_finished_results(tree):
    bold = tree.add().bold
    content = tree.root / ".git/annex/objects/MD5E-s1--0.nii.gz"
    content.parent.mkdir(parents=True)
    bold.rename(content)
    bold.symlink_to("../../.git/annex/objects/MD5E-s1--0.nii.gz")
    assert tree.run().done
    content.unlink()
    assert tree.run().reused == 1


def test_a_minimal_folder_names_the_cause(tree):
    save(tree.path("sub-01_task-rest_desc-coreg_boldref.nii.gz"), LABELS)
    with pytest.raises(InputError, match=r"--level minimal.*--level full"):
        tree.run()
    assert not tree.out.exists()


@pytest.mark.parametrize("shape", [(30000, 30000, 30000, 100), (10, 4, 4, 32000)])
def test_an_absurd_size_is_refused_from_the_header(tree, shape):
    bold = tree.add().bold
    header = nb.load(bold).header
    header.set_data_shape(shape)
    header["vox_offset"] = 352
    bold.write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    assert "the limit is" in tree.failure()


def test_a_missing_or_foreign_mask_fails_the_run(tree):
    mask = tree.add().mask
    save(mask, np.ones((5, 4, 4), "u1"))
    assert "not on the grid" in tree.failure()
    mask.unlink()
    assert "desc-brain_mask" in tree.failure()


@pytest.mark.parametrize("form", ["zero", "nan", "part", "scaled"])
@pytest.mark.parametrize("denoise", ["basic", "none"])
def test_an_empty_volume_is_dropped_and_counted(tree, form, denoise):
    table = confounds()
    table.loc[50, "framewise_displacement"] = 2
    data = tree.add(table=table).data
    expected = tree.series(denoise=denoise)
    expected[50] = np.nan
    data[: 4 if form == "part" else None, ..., 50] = np.nan if form == "nan" else 0
    run = tree.add(data=data)
    if form == "scaled":
        nb.save(nb.Nifti1Image(data, AFFINE, dtype="i2"), run.bold)
    assert_allclose(tree.series(denoise=denoise), expected, atol=0.02)
    assert (tree.facts()["EmptyVolumes"], tree.facts()["KeptVolumes"]) == (1, 99)
