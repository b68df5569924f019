"""`group --analysis identify` through the command line."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn.core.tables import read_matrix
from tests.retest import scanner
from tests.trees import contents

NETWORKS = ["--models", "cgcn", "cgcn-random", "convrnn", "likelihood", "--identify-epochs", 1]


def two_sessions(people=5):
    run = scanner(people)
    return {(n, ses): run(n) for n in range(people) for ses in (1, 2)}


@pytest.fixture
def study(tmp_path_factory, cli):
    """Write series by (person, session), run the participant level, and return the group level."""

    def prepare(scans):
        root = tmp_path_factory.mktemp("retest")
        for (person, session), values in scans.items():
            stem = f"sub-{person}/ses-{session}/func/sub-{person}_ses-{session}_task-rest"
            path = root / "in" / f"{stem}_atlas-Test_timeseries.tsv"
            path.parent.mkdir(parents=True)
            table = pd.DataFrame(values).add_prefix("r")
            table.to_csv(path, sep="\t", index=False, na_rep="n/a")
            path.with_suffix(".json").write_text(json.dumps({"SamplingFrequency": 0.5}))
        description = {"Name": "test", "BIDSVersion": "1.9.0", "DatasetType": "derivative"}
        description["GeneratedBy"] = [{"Name": "test"}]
        (root / "in" / "dataset_description.json").write_text(json.dumps(description))
        assert cli(root / "in", root / "out", "participant", "--no-reports", "--nprocs", 1) == 0

        def run(*args):
            level = ["group", "--analysis", "identify", "--no-reports"]
            return cli(root / "in", root / "out", *level, *args)

        run.out, run.folder = root / "out", root / "out" / "group" / "main"
        run.read = lambda name: pd.read_csv(run.folder / f"{name}.tsv", sep="\t")
        run.resolved = lambda: json.loads((run.folder / "settings.json").read_text())["Resolved"]
        return run

    return prepare


def test_two_swapped_sessions_are_flagged_and_nothing_else(study):
    scans = two_sessions()
    scans[1, 2], scans[3, 2] = scans[3, 2], scans[1, 2]
    group = study(scans)
    assert group("--models", "fingerprint") == 0
    suspects = group.read("suspects").set_index("scan")
    assert suspects["looks_like"].to_dict() == {
        "sub-1_ses-2_task-rest": "sub-3",
        "sub-3_ses-2_task-rest": "sub-1",
    }
    assert suspects["mutual"].all() and (suspects["model"] == "likelihood").all()
    counts = read_matrix(group.folder / "confusion.tsv").to_numpy()
    np.testing.assert_array_equal(counts, np.eye(5)[[0, 3, 2, 1, 4]])


def test_a_third_session_shows_which_scan_is_wrong(study):
    run = scanner(4)
    scans = {(n, ses): run(n) for n in range(4) for ses in (1, 2, 3)}
    scans[0, 3] = run(2)
    group = study(scans)
    assert group() == 0
    columns = ["scan", "looks_like", "mutual", "training_confirmed"]
    found = group.read("suspects")[columns].to_numpy().tolist()
    assert found == [["sub-0_ses-3_task-rest", "sub-2", False, True]]


def test_a_scan_that_someone_else_wins_narrowly_is_no_suspect(study):
    run = scanner(5)
    scans = {(n, ses): run(n, 400) for n in range(5) for ses in (1, 2)}
    scans[1, 1] = np.vstack([run(0, 340), run(1, 60)])[np.random.default_rng(0).permutation(400)]
    scans[1, 2] = run(0, 400)  # Persons 0 and 1 are nearly alike
    group = study(scans)
    assert group() == 0
    assert group.resolved()["Mismatches"] == 1 and group.read("suspects").empty


def test_people_who_cannot_be_told_apart_are_not_accused(study):
    run = scanner(1)
    group = study({(n, ses): run(0) for n in range(8) for ses in (1, 2)})
    assert group() == 0
    assert group.resolved()["Mismatches"] >= 5 and group.read("suspects").empty
    assert "none is singled out" in group.resolved()["Notes"][0]


def test_a_session_whose_labels_all_slipped_by_one_is_caught(study):
    scans = two_sessions()
    group = study(scans | {(n, 2): scans[(n + 1) % 5, 2] for n in range(5)})
    assert group() == 0
    assert len(group.read("suspects")) == 5


@pytest.mark.slow
def test_a_killed_training_goes_on_to_the_same_result(study, capsys):
    group, options = study(two_sessions()), ["--models", "cgcn", "--nprocs", "1"]
    level = ["group", "--analysis", "identify", "--no-reports", *options]
    command = [
        Path(sys.executable).with_name("bids-ecgcn"),
        group.out.with_name("in"),
        group.out,
        *level,
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(group.out.glob(".work/network-*")):
            time.sleep(0.005)
        process.kill()
    assert not group.folder.exists()
    assert group(*options) == 0
    assert "goes on after epoch" in capsys.readouterr().err
    assert [path.name for path in group.folder.parent.iterdir()] == ["main"]
    resumed = contents(group.folder)
    shutil.rmtree(group.out / ".work")
    assert group(*options) == 0
    assert "goes on" not in capsys.readouterr().err
    assert contents(group.folder) == resumed
    assert 4 < len(group.read("training")) < 100 and not group.resolved()["Models"][0]["Notes"]


def test_a_ragged_cohort(study):
    scans = two_sessions()
    del scans[4, 2]
    scans[0, 2][[50, 100]] = np.nan
    scans[1, 2] = scans[1, 2][:90]
    scans[2, 1][:, 5] = np.nan
    group = study(scans)
    assert group("--frames", 60, 1, 10, 500) == 0
    table = group.read("identification").set_index(["model", "frames"])
    likelihood = table.loc["likelihood"]
    assert likelihood["clips"].to_dict() == {1: 148 + 90 + 300, 10: 13 + 9 + 30, 60: 5, 500: 0}
    assert likelihood["people"].tolist() == [4, 4, 3, 0]
    assert 0.5 < likelihood["accuracy"][1] < likelihood["accuracy"][60] == 1
    assert table["accuracy"].isna().tolist() == [False] * 3 + [True] * 2 + [False] * 2 + [True]
    cells = group.read("confusions").query("participant_id == named")
    right = cells.groupby(["model", "frames"])["clips"].sum()
    assert (right / table["clips"]).dropna().to_dict() == pytest.approx(
        table["accuracy"].dropna().to_dict()
    )
    assert group.read("suspects").empty
    assert group.read("cohort")["included"].tolist() == [True] * 4 + [False]
    assert group.resolved()["UnusedRegions"] == ["r5"]
    assert "no clip of 500 frames" in group.resolved()["Notes"][-1]


def test_the_test_session_does_not_steer_training(study):
    scans, stranger = two_sessions(3), scanner(3, seed=1)
    one = study(scans)
    other = study(scans | {(n, 2): stranger(n, 130) for n in range(3)})
    for group in (one, other):
        assert group(*NETWORKS, "--k", 2, 20, "--frames", 10) == 0
    pd.testing.assert_frame_equal(one.read("training"), other.read("training"))
    assert one.resolved()["Models"] == other.resolved()["Models"]
    assert one.read("identification")["k"].fillna(0).tolist() == [2, 7, 2, 7, 0, 0]
    losses = one.read("training").groupby(["k", "model"])["loss"].sum()
    # With every other region a neighbour, the two graphs are one.
    assert losses[2].nunique() == 2 and losses[7].nunique() == 1
    before = contents(one.folder)
    assert one(*NETWORKS, "--k", 2, 20, "--frames", 10, "--nprocs", 1) == 0
    assert contents(one.folder) == before


def test_refusals_and_a_dry_run_write_nothing(study, capsys):
    group = study(two_sessions(2))
    before = contents(group.out)
    for args, code, message in [
        (["--dry-run"], 0, "Would train on sub-1_ses-1_task-rest, and test on sub-1_ses-2"),
        (["--session-label", 1], 2, "needs repeated scans"),
        (["--participant-label", 1], 2, "only sub-1 has"),
        (["--models", "ecgcn"], 2, "not an identification model"),
        (["--frames", 151], 2, "has 150 volumes"),
    ]:
        assert group(*args) == code
        assert message in capsys.readouterr().err
    assert contents(group.out) == before


def test_unknown_gaps_suit_only_the_models_that_ignore_order(study, capsys):
    group = study(two_sessions(2))
    status = group.out / "sub-0" / "sub-0_ses-1_status.json"
    status.write_text(status.read_text().replace('CensoringKnown": true', 'CensoringKnown": false'))
    assert group("--models", "convrnn") == 2
    assert "which volumes are neighbours" in capsys.readouterr().err
    assert group() == 0
    assert "consecutive rows" in group.resolved()["Notes"][0]
    assert list(group.resolved()["Models"][0]["Chosen"]) == ["own_weight"]


def test_copies_between_people_are_named(study):
    scans = two_sessions()
    group = study(scans | {(0, 2): scans[1, 2]})
    assert group() == 0
    assert "sub-0_ses-2_task-rest, sub-1_ses-2_task-rest hold" in group.resolved()["Notes"][0]
    before = contents(group.folder)
    assert group("--models", "fingerprint", "--frames", 1) == 2
    assert contents(group.folder) == before
