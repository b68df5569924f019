import subprocess
import sys

import pytest

import bids_ecgcn
from bids_ecgcn import GroupSettings, InputError, __version__
from bids_ecgcn.cli import app
from bids_ecgcn.settings import CommonSettings


@pytest.fixture
def settings_of(cli, monkeypatch):
    def parse(*args):
        seen = []
        monkeypatch.setattr(app, "run_level", lambda *given: seen.append(given[2]))
        assert cli(*args) == 0
        return seen[0]

    return parse


@pytest.mark.parametrize(
    "args",
    [
        ["--participant-label", "01", "sub-02", "--nprocs", "1"],
        ["--participant_label=01", "02", "--n_cpus=1"],
        ["--participant-label", "sub-01", "--nprocs", "1", "--participant-label", "02", "01"],
    ],
)
def test_spellings_of_options(settings_of, args):
    settings = settings_of("in", "out", "participant", *args)
    assert (settings.participant_label, settings.nprocs) == (("01", "02"), 1)


def test_the_other_levels_options_are_named_and_ignored(settings_of, capsys):
    assert settings_of("in", "out", "group", "--atlas", "Yeo17") == GroupSettings()
    assert "--atlas" in capsys.readouterr().err


@pytest.mark.parametrize(
    "bad", [{"dropout": 1}, {"sigma": "nan"}, {"folds": 2.5}, {"dry_run": "no"}]
)
def test_settings_are_checked_in_python_too(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        GroupSettings(**bad)


@pytest.mark.parametrize(
    "call",
    [
        lambda settings: bids_ecgcn.run_participant("in", "out", settings),
        lambda settings: bids_ecgcn.run_group("in", "out", settings),
        lambda settings: bids_ecgcn.cross_validate([], [], settings=settings),
        lambda settings: bids_ecgcn.Identifier(settings=settings).fit([], []),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"folds": 5}, CommonSettings()])
def test_settings_of_another_kind_are_refused(call, settings):
    with pytest.raises(InputError, match=f"Settings, not a {type(settings).__name__}"):
        call(settings)


def test_version(cli, capsys):
    assert cli("--version") == 0
    assert __version__ in capsys.readouterr().out


@pytest.mark.parametrize("args", [["--help"], ["in", "out", "group", "--folds", "1"]])
def test_help_and_usage_errors_load_no_numerical_library(args):
    code = "import sys; from bids_ecgcn.cli.app import main; main(sys.argv[1:])"
    command = [sys.executable, "-X", "importtime", "-c", code, *args]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "click" in imports and "numpy" not in imports


def test_a_short_option_ends_a_list():
    words = ["in", "out", "group", "--models", "cpm", "-w", "work"]
    given = app.app.make_context("bids-ecgcn", words).params
    assert given["models"] == ("cpm",) and given["work_dir"] == "work"
