import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_ecgcn.core.tables import read_matrix
from bids_ecgcn.inputs.readers.arrays import read_numbers
from bids_ecgcn.inputs.readers.confounds import ConfoundRegressors
from tests.trees import BASIC, MOTION, confounds, means, voxels

FD = "framewise_displacement"


def test_another_runs_confounds_are_never_taken(tree):
    tree.add()
    tree.add("sub-01_task-rest_run-2").confounds.unlink()
    tree.add("sub-01_task-rest_run-3", table=confounds(99))
    summary = tree.run()
    assert summary.done == ["sub-01_task-rest"]
    assert (
        "run-2_desc-confounds_timeseries.tsv is missing" in summary.failed["sub-01_task-rest_run-2"]
    )
    assert "99 rows, but the image has 100" in summary.failed["sub-01_task-rest_run-3"]


@pytest.mark.parametrize("fault", ["absent", "empty", "hole"])
def test_a_missing_confound_fails_by_name(tree, fault):
    table = confounds()
    table.loc[50 if fault == "hole" else slice(None), "csf"] = np.nan
    tree.add(table=table.drop(columns="csf") if fault == "absent" else table)
    assert "csf is" in tree.failure()
    assert tree.run(denoise="24p").done


@pytest.mark.parametrize(
    ("strategy", "gsr", "count"),
    [("basic", False, 8), ("basic", True, 9), ("24p", True, 25), ("36p", True, 36)],
)
def test_residuals_are_orthogonal_to_the_columns_recorded(tree, strategy, gsr, count):
    table = confounds(200)
    tree.add(data=voxels(200) + 30 * table["csf"].to_numpy("f4"), table=table)
    series = tree.series(denoise=strategy, gsr=gsr)
    steps = table.diff().fillna(0).add_suffix("_derivative1")
    full = table.join(
        [steps, table.pow(2).add_suffix("_power2"), steps.pow(2).add_suffix("_power2")]
    )
    used = tree.facts()["ConfoundColumns"]
    assert len(set(used)) == count
    assert_allclose(series.T @ full[used].assign(intercept=1).to_numpy(), 0, atol=1e-3)


@pytest.mark.parametrize("naming", ["old", "new"])
def test_compcor_under_old_and_new_names(tree, naming):
    table, rng = confounds(), np.random.default_rng(5)
    masks = ["combined"] * 2 + ["CSF"] * 3 + ["WM"] * 7
    old = [f"a_comp_cor_{n:02}" for n in range(12)]
    new = [
        f"{p}_comp_cor_{n:02}" for p, count in (("a", 2), ("c", 3), ("w", 7)) for n in range(count)
    ]
    names = old if naming == "old" else new
    table[names] = rng.normal(size=(100, 12))
    sidecar = tree.add(table=table).confounds.with_suffix(".json")
    sidecar.write_text(json.dumps({n: {"Mask": m} for n, m in zip(names, masks, strict=True)}))
    tree.run(denoise="acompcor")
    assert tree.facts()["ConfoundColumns"][12:] == names[5:10] + names[2:5]
    sidecar.unlink()
    tree.out = tree.base / "anew"
    assert bool(tree.run(denoise="acompcor").failed) == (naming == "old")


def test_every_strategy_reads_every_real_version(shared):
    paths = sorted((shared / "data/fmriprep").rglob("*confounds*.tsv"))
    assert len(paths) >= 5
    for path in paths:
        volumes = len(read_numbers(path)[1])
        table = ConfoundRegressors.read(path, volumes, path.with_suffix(".json"))
        for strategy in ("basic", "24p", "36p", "acompcor"):
            names = table.names(strategy, gsr=False, high_pass=0.01)
            assert table.matrix(names, np.ones(volumes, bool)).std(axis=0).all()
        recomputed = ConfoundRegressors(
            "", {name: table.columns[name] for name in MOTION}
        ).displacement()
        assert_allclose(recomputed, table.displacement(), atol=1e-4)


@pytest.mark.parametrize("how", ["flagged", "unflagged", "given"])
def test_a_bright_start_is_dropped_before_filtering(tree, how):
    data, table = voxels(), confounds()
    tree.add(data=data[..., 2:], table=table[2:])
    expected = tree.series()
    data[..., :2] *= 1.5
    if how == "flagged":
        data = voxels()
        table[["non_steady_state_outlier00", "non_steady_state_outlier_01"]] = np.eye(100, 2)
    tree.add(data=data, table=table)
    series = tree.series(dummy_scans=2 if how == "given" else "auto", overwrite=True)
    assert np.isnan(series[:2]).all()
    assert_allclose(series[2:], expected, atol=1e-5)


@pytest.mark.parametrize("junk", [np.nan, 1e30, 0])
@pytest.mark.parametrize("strategy", ["basic", "24p"])
def test_censored_values_have_no_effect(tree, junk, strategy):
    censored = [0, 30, 31, 68, 69, 99]
    data, table = voxels(), confounds()
    data[1, 0] = 0  # Constant, except for the junk
    table.loc[censored, FD] = 0.9
    tree.add(data=data, table=table)
    expected = tree.series(denoise=strategy, min_dof=5)
    assert np.flatnonzero(np.isnan(expected).any(axis=1)).tolist() == censored
    data[..., censored], table.loc[censored, BASIC] = junk, junk
    tree.add(data=data, table=table)
    assert_array_equal(tree.series(denoise=strategy, min_dof=5), expected)


def test_granger_pairs_only_adjacent_volumes(tree):
    table = confounds()
    table.loc[[20, 21, 50], FD] = 0.9
    tree.add(table=table)
    series = tree.series().astype(float)
    pairs = np.isfinite(series[:-1, 0] + series[1:, 0])
    past, now = np.column_stack([np.ones(99), series[:-1]])[pairs], series[1:][pairs]
    own, both = (np.linalg.lstsq(past[:, used], now[:, 1])[1][0] for used in ([0, 2], [0, 1, 2]))
    matrix = read_matrix(next(tree.out.rglob("*granger_relmat.tsv")))
    assert matrix.loc["a", "b"] == pytest.approx(np.log(own / both), abs=1e-5)


def test_too_many_regressors_exclude_the_run_with_the_count(tree):
    tree.add()
    summary = tree.run(denoise="36p")
    assert not summary.failed
    assert "36 degrees of freedom" in summary.excluded["sub-01_task-rest"]
    assert "36 regressors leave 0" in summary.excluded["sub-01_task-rest"]
    assert not list(tree.out.glob("sub-*/func/*.tsv"))


@pytest.mark.parametrize(
    ("fd", "options", "reason"),
    [
        (0.51, {}, "5 of 100 volumes are kept: 10 s"),
        (0.51, {"min_seconds": 0}, "degrees of freedom in the 5 kept"),
        (0.9, {"fd_threshold": 0}, "0.868 mm, above --max-mean-fd 0.5"),
        (0.1, {"dummy_scans": 200, "min_seconds": 0}, "0 of 100 volumes"),
    ],
)
def test_quality_rules_give_their_figures(tree, fd, options, reason):
    table = confounds()
    table.loc[5:, FD] = fd
    tree.add(table=table)
    assert reason in tree.run(**options).excluded["sub-01_task-rest"]


def test_none_keeps_raw_means_of_all_volumes(tree):
    table = confounds()
    table.loc[40, FD], table["non_steady_state_outlier00"] = 3, np.eye(100)[0]
    run = tree.add(table=table)
    assert_allclose(tree.series(denoise="none", dummy_scans=10), means(run.data), rtol=1e-6)


def test_a_constant_confound_is_not_recorded_as_used(tree):
    tree.add(table=confounds().assign(csf=0))
    tree.run()
    assert (tree.facts()["ConfoundColumns"], tree.facts()["ConstantConfounds"]) == (
        BASIC[:-1],
        ["csf"],
    )


def test_a_band_above_the_nyquist_frequency_is_named(tree):
    tree.add()
    (reason,) = tree.run(band_pass=(0.3, 0.5)).excluded.values()
    assert "Nyquist frequency, 0.25 Hz" in reason


def test_censoring_that_leaves_no_neighbours_gives_no_granger_matrix(tree):
    table = confounds(200).assign(framewise_displacement=[0.0, 0.6] * 100)
    tree.add(data=voxels(200), table=table)
    assert tree.run().done and "neighbours" in tree.facts()["SkippedMeasures"]["granger"]
    assert not list(tree.out.rglob("*granger*"))
