import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_matrix
from tests.trees import Tree

NAME = "sub-01_task-rest_atlas-A_stat-mean"
VALUES = np.random.default_rng(0).normal(5, size=(80, 4))
SCRUBBED = "NumberOfVolumesDiscardedByMotionScrubbing"


def measures(tree):
    return {path.name.split("meas-")[1].split("_")[0] for path in tree.out.rglob("*relmat.tsv")}


def test_series_pass_unchanged_with_no_repetition_time(tree):
    tree.add_series(NAME, VALUES)
    assert_allclose(tree.series(dummy_scans=10), VALUES, rtol=1e-6)
    outputs = tree.load()
    assert (outputs.atlas.name, outputs.atlas.names) == ("A", list("abcd"))
    assert outputs.scans["sub-01"][0].repetition_time is None
    assert measures(tree) == {"pearson", "partial", "sem", "granger", "orientation"}
    pearson = read_matrix(next(tree.out.rglob("*pearson_relmat.tsv")))
    assert_allclose(pearson, np.corrcoef(VALUES.T), atol=1e-6)


@pytest.mark.parametrize("filler", [0, 3.5, np.nan])
def test_a_subject_with_a_constant_region_stays(tree, filler):
    tree.add_series(NAME, np.where([0, 1, 0, 0], filler, VALUES))
    assert_allclose(tree.series(), np.where([0, 1, 0, 0], np.nan, VALUES), rtol=1e-6)
    assert tree.facts()["MissingRegions"] == ["b"]


@pytest.mark.parametrize("mode", ["censored", "interpolated"])
def test_xcpd_outliers_become_gaps_in_their_places(tree, mode):
    outlier = np.isin(np.arange(80), [0, 10, 11, 79])
    tree.add_series(NAME, VALUES[~outlier] if mode == "censored" else VALUES)
    for suffix, column in (("outliers", outlier * 1), ("motion", outlier * 1.0)):
        table = pd.DataFrame({"framewise_displacement": column})
        table.to_csv(tree.path(f"sub-01_task-rest_{suffix}.tsv"), sep="\t", index=False)
    tree.path("sub-01_task-rest_desc-denoised_bold.json").write_text('{"RepetitionTime": 2}')
    assert_allclose(tree.series(), np.where(outlier[:, None], np.nan, VALUES), rtol=1e-6)
    (scan,) = tree.load().scans["sub-01"]
    assert (scan.gaps_known, scan.mean_fd, scan.repetition_time) == (True, 0.05, 2)
    tree.add_series(NAME, VALUES[:70])
    assert "70 rows" in tree.failure()


def test_unknown_censoring_refuses_only_the_lagged_measure(tmp_path):
    tree = Tree(tmp_path, description={"GeneratedBy": [{"Name": "XCP-D"}]})
    tree.add_series(NAME, VALUES)
    tree.run()
    assert measures(tree) == {"pearson", "partial", "sem", "orientation"}
    assert "granger" in tree.facts()["SkippedMeasures"]
    assert not tree.load().scans["sub-01"][0].gaps_known


def test_giga_connectome_columns_count_only_when_the_atlas_is_whole(tree):
    for subject, width, scrubbed in (("01", 4, 0), ("02", 4, 7), ("03", 3, 0)):
        name = f"sub-{subject}_task-rest_seg-MIST4_desc-denoiseSimple"
        tree.add_series(name, VALUES[:, :width], range(width))
        sidecar = (
            f'{{"SamplingFrequency": 0.5, "ConfoundRegressors": [], "{SCRUBBED}": {scrubbed}}}'
        )
        tree.path(f"sub-{subject}_task-rest_desc-denoiseSimple_timeseries.json").write_text(sidecar)
    assert len(tree.run().done) == 3
    outputs = tree.load()
    assert [scans[0].gaps_known for scans in outputs.scans.values()] == [True, False]
    assert "numbered by position" in outputs.left_out["sub-03"]


def test_joined_runs_are_not_counted_twice(tree):
    for entities in ("", "_dir-AP_run-1", "_dir-PA_run-2"):
        tree.add_series(f"sub-01_task-rest{entities}_atlas-A", VALUES)
    summary = tree.run()
    assert (len(summary.done), list(summary.excluded)) == (2, ["sub-01_task-rest"])


def test_several_atlases_or_strategies_need_a_choice(tree):
    tree.add_series("sub-01_task-rest_seg-A_desc-x", VALUES)
    tree.add_series("sub-01_task-rest_seg-A_desc-y", VALUES)
    tree.add_series("sub-01_task-rest_seg-B", 2 * VALUES)
    with pytest.raises(InputError, match="A, B; name one of these with --atlas"):
        tree.run()
    with pytest.raises(InputError, match="--bids-filter-file"):
        tree.run(atlas="A")
    assert_allclose(tree.series(atlas="B"), 2 * VALUES, rtol=1e-6)


def test_regions_are_matched_by_name_across_subjects(tree):
    tree.add_series(NAME, VALUES)
    tree.add_series(NAME.replace("01", "02"), VALUES[:, ::-1], "dcba")
    tree.run()
    assert_allclose(tree.load().scans["sub-02"][0].series, VALUES, rtol=1e-6)
    tree.add_series(NAME.replace("01", "02"), VALUES, "abcz")
    tree.run()
    with pytest.raises(InputError, match=r"different regions.* d, z"):
        tree.load()


@pytest.mark.parametrize(
    "saved",
    [{"lineterminator": "\r\n"}, {"encoding": "utf-8-sig"}, {"index": True}, {"quoting": 1}],
)
def test_tables_as_people_save_them(tree, saved):
    path = tree.add_series(NAME, VALUES)
    pd.DataFrame(VALUES, columns=list("abcd")).to_csv(path, sep="\t", **{"index": False} | saved)
    assert_allclose(tree.series(), VALUES, rtol=1e-6)
    assert tree.load().atlas.names == list("abcd")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"header": list("abca")}, "a twice"),
        ({"decimal": ","}, "decimal point"),
        ({"sep": ";", "decimal": ","}, "decimal point"),
    ],
)
def test_ambiguous_tables_name_the_cause(tree, saved, cause):
    path = tree.add_series(NAME, VALUES)
    table = pd.DataFrame(VALUES, columns=list("abcd"))
    table.to_csv(path, **{"sep": "\t", "index": False} | saved)
    assert cause in tree.failure()


def test_region_names_stay_text(tree):
    names = ["=cmd()", "<script>alert(1)</script>", "NA", "007"]
    tree.add_series(NAME, VALUES, names)
    assert not tree.run(no_reports=False).failed
    assert tree.load().atlas.names == names
    for path in tree.out.rglob("*.tsv"):
        assert not [cell for cell in path.read_text().split() if cell.startswith("=")]
    assert "<script>alert" not in (tree.out / "sub-01.html").read_text()


def test_our_own_outputs_are_an_input(tree):
    tree.add()
    first = tree.series(dummy_scans=3)
    tree.root, tree.out = tree.out, tree.base / "again"
    assert_allclose(tree.series(), first)
    (scan,) = tree.load().scans["sub-01"]
    assert (scan.repetition_time, scan.mean_fd) == (2, pytest.approx(0.1))


def test_zeroed_volumes_and_stray_gaps_drop_their_volumes(tree):
    values, expected = VALUES.copy(), VALUES.copy()
    values[5], values[9, 1], values[40:, 3] = 0, np.nan, np.nan
    expected[[5, 9]] = expected[:, 3] = np.nan
    tree.add_series(NAME, values)
    assert_allclose(tree.series(), expected, rtol=1e-6)


def test_a_joined_series_that_keeps_its_direction_counts_once(tree):
    for entities in ("dir-AP", "dir-AP_run-1", "dir-AP_run-2", "dir-PA"):
        tree.add_series(f"sub-01_task-rest_{entities}_atlas-A", VALUES)
    excluded = tree.run().excluded
    assert list(excluded) == ["sub-01_task-rest_dir-AP"]
    assert "--min-seconds" in excluded["sub-01_task-rest_dir-AP"]


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize("times", [np.arange(80) * 0.72, np.delete(np.arange(83), [5, 6, 40])])
def test_a_time_column_of_any_name_is_no_region(tree, place, times):
    header = np.insert(np.array(list("abcd"), object), place, "time_s")
    tree.add_series(NAME, np.insert(VALUES, place, times, axis=1), header)
    assert_allclose(tree.series(), VALUES, rtol=1e-6)


def test_a_row_of_mostly_zeros_is_a_dropped_volume(tree):
    values = VALUES.copy()
    values[9, :3] = 0
    tree.add_series(NAME, values)
    assert np.flatnonzero(np.isnan(tree.series()).all(axis=1)).tolist() == [9]
