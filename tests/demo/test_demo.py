import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.stats import skew

from bids_ecgcn.cli.tools import main
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_series
from bids_ecgcn.demo import simulate


def tools(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_rerun_gives_the_same_bytes_and_another_seed_does_not(tmp_path):
    simulate(tmp_path, subjects=2, volumes=20)
    first = contents(tmp_path)
    simulate(tmp_path, subjects=2, volumes=20)
    assert contents(tmp_path) == first
    simulate(tmp_path, subjects=2, volumes=20, seed=1)
    assert contents(tmp_path) != first
    assert json.loads((tmp_path / "dataset_description.json").read_text())["Simulated"] is True


def test_a_folder_that_is_not_the_demos_is_left_alone(tmp_path):
    (tmp_path / "participants.tsv").write_text("real")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not the demo's"):
        simulate(tmp_path, subjects=1)
    assert tools("demo", tmp_path) == 2
    assert contents(tmp_path) == before


def test_the_planted_weights_are_in_the_signals_and_run_from_source_to_target(tmp_path):
    study = simulate(tmp_path, subjects=20, voxel=16)
    names = pd.read_csv(study.atlas.replace(".nii.gz", ".tsv"), sep="\t")["name"]
    series = [pd.DataFrame(values, columns=names) for values in study.series.values()]
    groups = {"control": pd.concat(series[::2]), "patient": pd.concat(series[1::2])}
    assert skew(groups["control"]).min() > 0.5
    for _, edge in study.planted.iterrows():
        weak, strong = (groups[name] for name in sorted(groups, key=edge.get))
        x, y = strong[edge["source"]], strong[edge["target"]]
        assert x.corr(y) > weak[edge["source"]].corr(weak[edge["target"]]) + 0.2
        assert (x**2 * y - x * y**2).mean() > 0


@pytest.mark.parametrize("atlas", [None, "Yeo114"])
def test_the_participant_level_recovers_the_painted_signals(
    tmp_path, cli, atlas, request, monkeypatch
):
    if atlas:
        monkeypatch.setenv(
            "BIDS_ECGCN_ATLASES", str(request.getfixturevalue("shared") / "data/atlases")
        )
    study = simulate(tmp_path / "in", subjects=1, voxel=6, atlas=atlas)
    assert (
        cli(study.root, tmp_path / "out", "participant", "--atlas", study.atlas, "--no-reports")
        == 0
    )
    series, _ = read_series(next((tmp_path / "out").rglob("*denoised_timeseries.tsv")))
    assert 2 < np.isnan(series).all(axis=1).sum() < 40  # Dummy volumes, and some censored ones
    found = pd.DataFrame(series).corrwith(pd.DataFrame(study.series["sub-01"]))
    assert found.median() > 0.75


def test_help_imports_nothing_heavy():
    code = "import sys, bids_ecgcn.cli.tools; assert not {'numpy', 'pandas'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_the_demo_runs_offline_and_the_planted_connections_come_out_on_top(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("BIDS_ECGCN_OFFLINE", "1")
    assert tools("demo", tmp_path) == 0
    report = tmp_path / "bids_ecgcn/group_main.html"
    assert capsys.readouterr().out.splitlines()[-1] == f"Report: {report}"
    assert "simulated" in report.read_text(encoding="utf-8").lower()

    ends, results = ["source", "target"], tmp_path / "bids_ecgcn/group/main"
    planted = pd.read_csv(tmp_path / "fmriprep/sourcedata/planted.tsv", sep="\t")[ends]
    relevance = pd.read_csv(results / "relevance.tsv", sep="\t")
    for model, edges in relevance.groupby("model"):
        # A regression weight shows a connection both ways round.
        ranked = edges.sort_values("relevance", ascending=False)[ends].apply(frozenset, axis=1)
        top = set(ranked.drop_duplicates()[: len(planted)])
        assert top == set(planted.apply(frozenset, axis=1)), model
    directions = planted.merge(pd.read_csv(results / "orientation.tsv", sep="\t"))
    assert (directions["oriented"] & (directions["evidence"] > 0)).tolist() == [True] * len(planted)
