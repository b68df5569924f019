import json
import os
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from bids_ecgcn import GroupSettings, ParticipantSettings
from bids_ecgcn.cli import app
from bids_ecgcn.cli.manual import descriptor
from bids_ecgcn.settings.option import is_list
from tests.cohorts import people, planted, write_parcellated

FOLDER = Path(__file__).parents[2] / "boutiques"
BIN = Path(sys.executable).parent


@pytest.fixture
def bosh(tmp_path):
    """Call bosh, with JSON files in place of dictionaries."""

    def run(*args):
        words = list(args)
        for position, arg in enumerate(args):
            if isinstance(arg, dict):
                words[position] = tmp_path / f"{position}.json"
                words[position].write_text(json.dumps(arg))
        home = {"HOME": str(tmp_path), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(
            [BIN / "bosh", *words],
            cwd=tmp_path,
            env=os.environ | home,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def parsed(bosh, cli, monkeypatch):
    """What the app makes of the command line that Boutiques builds for an invocation."""

    def parse(invocation):
        done = bosh("exec", "simulate", descriptor(), "-i", invocation)
        assert done.returncode == 0, done.stdout + done.stderr
        program, *args = shlex.split(done.stdout.splitlines()[1])
        seen = []
        monkeypatch.setattr(app, "run_level", lambda *given: seen.extend(given))
        assert program == "bids-ecgcn" and cli(*args) == 0
        return seen

    return parse


def test_the_committed_descriptor_is_current():
    committed = json.loads((FOLDER / "descriptor.json").read_text())
    assert committed == descriptor(), "An option has changed; run make descriptor."


def test_bosh_accepts_it(bosh):
    assert bosh("validate", descriptor()).stdout.strip() == "OK"


def test_it_has_every_option_of_the_command():
    flags = {each.get("command-line-flag") for each in descriptor()["inputs"]} - {None}
    options = {each.opts[0] for each in app.app.params if each.opts[0].startswith("--")}
    assert flags == options - {"--version", "--help-all"}


def test_the_example(parsed):
    invocation = json.loads((FOLDER / "invocation.json").read_text())
    wanted = ParticipantSettings(participant_label=("01", "02"), band_pass=(0.01, 0.08), nprocs=2)
    assert parsed(invocation)[2] == wanted


def test_text_stays_text_and_a_preset_is_not_overridden(parsed):
    given = {"case": ["it's a $(case)"], "models": ["ecgcn", "ec+svm"], "no_reports": True}
    places = {"bids_dir": "my data", "output_dir": "my results", "analysis_level": "group"}
    input_dir, output_dir, settings = parsed(places | given | {"preset": "paper"})
    assert (input_dir.name, output_dir.name) == ("my data", "my results")
    assert settings == GroupSettings.paper(**given)


@pytest.mark.parametrize("level", app.LEVELS)
def test_every_default_passes_through(parsed, level):
    kind, types = app.LEVELS[level], {each["id"]: each["type"] for each in descriptor()["inputs"]}
    texts = {name for name, own in types.items() if own == "String"}
    given = {
        each.name: str(each.default) if each.name in texts and not is_list(each) else each.default
        for each in fields(kind)
        if each.default not in (None, ())
    }
    places = {"bids_dir": "in", "output_dir": "out", "analysis_level": level}
    assert len(given) > 10 and parsed(places | given)[2] == kind()


def test_bosh_runs_the_app(bosh, tmp_path):
    write_parcellated(tmp_path / "in", planted(2)[0], people(2))
    invocation = {"bids_dir": "in", "output_dir": "out", "analysis_level": "participant"}
    invocation |= {"participant_label": ["sub-001"], "no_reports": True}
    done = bosh("exec", "launch", "--skip-data-collection", descriptor(False), invocation)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.parent.name for path in tmp_path.glob("out/*/*_status.json")] == ["sub-001"]
