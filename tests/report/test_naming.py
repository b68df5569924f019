"""`--reports-only --regions` names the regions as an analysis with that table would have."""

import numpy as np
import pandas as pd

from bids_ecgcn import load_results
from tests.cohorts import people, planted, write_parcellated
from tests.report.pages import Page


def test_regions_are_named_without_training_again(tmp_path, cli, monkeypatch):
    series, labels = planted(24, 6, 80)
    table = people(24).assign(group=np.where(labels, "patient", "control"))
    folders = write_parcellated(tmp_path / "in", series, table, list("123456")), tmp_path / "out"
    regions = pd.DataFrame({"name": list("fedcba"), "network": list("VVVMMM")})
    regions.to_csv(tmp_path / "names.tsv", sep="\t", index=False)
    named = ("--regions", tmp_path / "names.tsv")
    small = ("--models", "pearson+ridge", "--folds", 3, "--repeats", 1, "--nprocs", 1)
    assert cli(*folders, "participant", "--no-reports", "--nprocs", 1) == 0
    assert cli(*folders, "group", *small) == 0
    assert "--regions" in Page(tmp_path / "out/group_main.html").text("connections")
    assert cli(*folders, "group", *small, *named, "--name", "named", "--no-reports") == 0

    monkeypatch.delattr("bids_ecgcn.analyses.study.Analysis.run")
    assert cli(*folders, "group", "--reports-only", *named) == 0
    after, expected = (load_results(tmp_path / "out", name).tables for name in ("main", "named"))
    for name in ("edges", "relevance", "regions"):
        pd.testing.assert_frame_equal(after[name], expected[name], check_dtype=False)
    assert after["edges"].loc[0, ["source", "target"]].tolist() == ["e", "b"]
