"""No option is settled in silence, and too little memory gives one line."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bids_ecgcn import GroupSettings, InputError, ParticipantSettings
from bids_ecgcn.cli import app
from bids_ecgcn.group import check_analysis, run_group
from bids_ecgcn.participant.level import run_participant

QUICK = ("--models", "pearson+ridge", "--folds", 2, "--repeats", 1, "--no-reports")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The first release's outputs, of parcellated series and of images, with default settings."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", folder)
    return folder


@pytest.fixture
def call(cli, stored, monkeypatch, capsys):
    """The settings that a level would run with, or the refusal."""

    def run(level, options, data="images"):
        seen = []
        monkeypatch.setattr(app, "run_level", lambda *given: seen.append(given[2]))
        monkeypatch.chdir(stored)
        code = cli(f"{data}/in", f"{data}/out", level, *options.split())
        assert code == (0 if seen else 2)
        return seen[0] if seen else capsys.readouterr().err

    return run


def test_a_list_adds_up_and_a_value_may_be_repeated(call):
    settings = call("group", "--covariates a b --folds 3 --covariates=c --folds=3")
    assert (settings.covariates, settings.folds) == (("a", "b", "c"), 3)


def test_a_later_value_wins_and_says_so(call, capsys):
    assert call("group", "--folds 3 --folds=4").folds == 4
    assert capsys.readouterr().err.count("the last one counts") == 1


@pytest.mark.parametrize(
    ("level", "options", "message"),
    [
        ("group", "--harmonize site --harmonise scanner", "--harmonize takes one value"),
        ("group", "--denoise 36p", "were made with basic, not with 36p"),
        ("group", "--atlas Yeo17", "not with Yeo17"),
        ("group", "--max-mean-fd 0.2", "were made with 0.5, not with 0.2"),
        ("group", "--band-pass 0.01 0.08", "not with 0.01 0.08"),
        ("group", "--space fsLR", "not with fsLR"),
        ("group", "--gsr", "--gsr applies at the participant level"),
        ("participant", "--denoise none --fd-threshold 0.2", "--fd-threshold cannot apply"),
        ("participant", "--model model --harmonize site", "--harmonize cannot change the saved"),
        ("participant", "--models ./model", "use --model DIR"),
    ],
)
def test_an_option_that_would_not_apply_is_refused(call, level, options, message):
    assert message in call(level, options)


def test_parcellated_input_is_not_denoised_here(call, stored):
    with pytest.raises(InputError, match="--denoise, --gsr cannot apply to parcellated"):
        settings = ParticipantSettings(denoise="36p", gsr=True)
        run_participant(stored / "series/in", stored / "new", settings)
    assert "made without it" in call("group", "--denoise 36p", "series")
    assert call("group", "--atlas test --denoise none --overwrite", "series") == GroupSettings(
        denoise="none", overwrite=True
    )


def test_one_set_of_options_serves_both_levels(call, stored):
    (atlas,) = stored.glob("images/atlas-*.nii")
    options = f"--atlas {atlas} --denoise basic --max-mean-fd .50 --band-pass .01 .1 --folds 3"
    assert call("group", options) == GroupSettings(folds=3, denoise="basic")
    assert call("participant", options).max_mean_fd == 0.5
    assert call("participant", "--denoise none --fd-threshold 0").fd_threshold == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"analysis": "identify", "covariates": "age"}, "identify does not use --covariates"),
        ({"analysis": "identify", "participants_file": "x"}, "not use --participants-file"),
        ({"train_session": "1"}, "classify does not use --train-session"),
        ({"models": "cgcn", "harmonize": "site"}, "cgcn is given no connectivity"),
        ({"models": "ecgcn-plus", "hidden": 64}, "--hidden would not change ecgcn-plus"),
        ({"models": "pearson+svm", "grid_search": True}, "--grid-search would not change"),
        ({"reports_only": True, "folds": 3}, "was not made with this --folds"),
    ],
)
def test_an_analysis_refuses_what_it_would_ignore(stored, options, message):
    with pytest.raises(InputError, match=message):
        run_group(stored / "series/in", stored / "series/out", GroupSettings(**options))


def test_options_of_a_model_that_is_plainly_absent_are_named(caplog):
    check_analysis(GroupSettings(hidden=64, lasso_alpha=0.1, lstm_window=20))
    check_analysis(GroupSettings.paper(models="ecgcn-plus"))
    check_analysis(GroupSettings(analysis="identify", neighbours=5))
    unused = [f"Not used by these models: {name}." for name in ("--lstm-window", "--neighbours")]
    assert caplog.messages == unused


def test_reports_only_takes_the_options_that_made_the_analysis(cli, stored):
    folders = stored / "series/in", stored / "series/out"
    assert cli(*folders, "group", *QUICK, "--name", "again") == 0
    assert (
        cli(*folders, "group", *QUICK[:-1], "--name", "again", "--reports-only", "--dry-run") == 0
    )


def test_the_named_id_column_reaches_the_group_level(cli, stored):
    folders, table = (stored / "series/in", stored / "series/out"), stored / "other.tsv"
    table.write_text((folders[0] / "participants.tsv").read_text().replace("participant_id", "eid"))
    options = ("--participants-file", table, "--name", "other", "--dry-run")
    assert cli(*folders, "group", *QUICK, *options) == 2
    assert cli(*folders, "group", *QUICK, *options, "--id-column", "eid") == 0


def limited(stored, megabytes, *options):
    limit = (megabytes * 2**20,) * 2
    done = subprocess.run(
        [sys.executable, "-c", "from bids_ecgcn.cli.app import main; main()"]
        + [str(each) for each in (stored / "series/in", stored / "series/out", "group", *options)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit),
        env=os.environ | {"PYTHONPATH": str(Path(app.__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_too_little_memory_gives_one_line(stored):
    needs_torch = ("--models", "ecgcn", "--folds", 2, "--inner-folds", 2, "--nprocs", 1)
    assert "Out of memory" in limited(stored, 600, "--name", "small", *needs_torch)
    table = stored / "wide.tsv"
    table.write_text("participant_id" + "\tab" * 20_999 + ("\nsub-1" + "\t12" * 20_999) * 1000)
    assert "over 20,000,000 cells" in limited(stored, 1500, *QUICK, "--participants-file", table)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: 8 bytes")]
)
def test_memory_may_run_out_anywhere(cli, monkeypatch, capsys, error):
    def fail(*_):
        raise ValueError("a library's own words") from error

    monkeypatch.setattr(app, "run_level", fail)
    assert cli("in", "out", "participant") == 2
    assert capsys.readouterr().err.startswith("Error: Out of memory.")
