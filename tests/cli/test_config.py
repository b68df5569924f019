"""--config and the two kinds of help. No analysis runs here."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn import GroupSettings, ParticipantSettings
from bids_ecgcn.cli import app
from bids_ecgcn.cli.config import Config
from bids_ecgcn.cli.slurm import Plan
from bids_ecgcn.store.group import recorded

ROOT = Path(__file__).parents[2]


@pytest.fixture
def parse(cli, monkeypatch, tmp_path):
    """The settings, and the record of the file, that a call comes to. Else its exit code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans").mkdir()

    def run(text, level="group", *args):
        content = text if isinstance(text, bytes) else text.encode()
        Path("plans/plan.toml").write_bytes(content)
        seen = []
        monkeypatch.setattr(app, "run_level", lambda *given: seen.extend(given[2:]))
        code = cli("in", "out", level, "--config", "plans/plan.toml", *args)
        return code or seen

    return run


def test_the_manuals_plan_serves_both_levels(parse, capsys):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/record.md").read_text(), re.DOTALL)
    table = Path("plans/tables/clinic.xlsx")
    expected = ParticipantSettings(participants_file=table, denoise="36p", max_mean_fd=0.3)
    assert parse(text, "participant") == [expected]
    settings, record = parse(text)
    groups = {"case": "MDD", "control": "HC", "include": "age >= 18"}
    assert settings == GroupSettings(
        participants_file=table, name="planned", robustness=True, **groups
    )
    assert record.changed == [] and not capsys.readouterr().err


def test_the_command_line_wins_and_what_it_changed_is_known(parse):
    text = 'case = [1, 2]\nfolds = 5\nsigma = 2\ncovariates = ["age", "sex"]\npreset = "paper"'
    typed = ["--folds", 10, "--covariates", "iq", "--sigma", "2.0", "--repeats", 1]
    settings, record = parse(text, "group", *typed)
    assert settings == GroupSettings.paper(case=["1", "2"], sigma=2, covariates="iq")
    assert sorted(record.changed) == ["covariates", "folds"]
    settings, record = parse(text, "group", "--outcome", "age")
    assert (settings.case, sorted(record.changed)) == ((), ["case", "outcome"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it_and_in_any_spelling(parse, encoding):
    text = 'Random_Seed = "3"\r\n--harmonise = "Größe"\r\n'
    assert parse(text.encode(encoding))[0] == GroupSettings(random_seed=3, harmonize="Größe")


def test_only_paths_start_from_the_plans_folder(parse):
    Path("plans/own.nii").touch()
    text = 'atlas = ["Yeo17", "own.nii+TianS1"]\n[group]\nfeatures = "volumes.csv"'
    assert parse(text, "participant")[0].atlas == ("Yeo17", "plans/own.nii+TianS1")
    assert parse(text)[0].features == ("plans/volumes.csv",)
    settings, _ = parse('features = "iq"\nborrow = ["/a/model", "~/b"]')
    assert (settings.features, settings.borrow) == (("iq",), (Path("/a/model"), Path.home() / "b"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[group]\ncovariate = 'age'", "Did you mean covariates?"),
        ("[groups]\nfolds = 3", "not [groups]"),
        ("[participant]\nfolds = 3", "folds is no option of the participant level"),
        ("[group]\nfolds = 1", "--folds takes a whole number of at least 2"),
        ("folds = [3, 4]", "takes one value"),
        ("random-seed = 1\nrandom_seed = 2", "twice"),
        ("gsr = 'false'", "true or false"),
        ("case = MDD", "line 1"),
        ('participants-file = "data\\table.tsv"', "Write a path with /"),
        ("output-dir = 'out'", "only on the command line"),
        ("preset = 'Paper 2'", "takes paper"),
        ('{"FormatVersion": 2, "Group": {}}', "not whole"),
        ('{"FormatVersion": 99, "Group": {}}', "upgrade"),
        ('{"FormatVersion": 2, ', "not valid JSON"),
        ("case = 'é'".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_mistake_anywhere_is_named_at_the_first_level(parse, capsys, text, cause):
    assert parse(text, "participant") == 2
    message = capsys.readouterr().err
    assert cause in message and "plan.toml" in message


words = st.text("abé '\"\\#=1", min_size=1, max_size=5)


@given(
    folds=st.integers(2, 50),
    dropout=st.floats(0, 0.99),
    sigma=st.one_of(st.just("mean"), st.floats(1e-9, 1e20)),
    case=st.lists(words, max_size=3),
    robustness=st.booleans(),
)
def test_both_kinds_of_file_give_back_the_settings(**options):
    settings = GroupSettings(**options)
    record = {"FormatVersion": 2, "Group": json.loads(json.dumps(recorded(settings)))}
    for content in (options, record):
        read = Config(Path("file"), "", content).options("group", {}, Path(), Path())
        assert GroupSettings(**read) == settings


@pytest.mark.parametrize("version", [1, 2])
def test_the_settings_of_earlier_releases(parse, tmp_path, capsys, version):
    shutil.unpack_archive(ROOT / f"tests/released/format-{version}.zip", tmp_path)
    text = (tmp_path / "series/out/group/main/settings.json").read_text()
    old = {"permutations": 0} if version == 1 else {}
    assert parse(text)[0] == GroupSettings(models="pearson+ridge", folds=2, repeats=1, **old)
    assert parse(text, "participant") == [ParticipantSettings(atlas="Test", task_id="rest")]

    text = text.replace('"participants_file": null', '"participants_file": "clinic.csv"')
    Path("plans/clinic.csv").touch()  # With no checksum, nothing shows that it is the same.
    assert parse(text) == 2 and "Give --participants-file" in capsys.readouterr().err
    Path("clinic.csv").touch()
    assert parse(text)[0].participants_file == Path("clinic.csv")


def test_a_slurm_job_reads_the_plan_and_keeps_what_was_typed(parse):
    text = "folds = 5\nrandom-seed = 3"
    plan = Plan(Path("plans/plan.toml"), {"folds": "10", "atlas": "Yeo17", "robustness": True})
    wanted = GroupSettings(random_seed=3, robustness=True)
    settings, record = parse(text, "group", *plan.arguments(wanted))
    assert settings == wanted and sorted(record.changed) == ["folds", "robustness"]


def test_help_fits_two_screens_and_help_all_has_every_option(cli, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert cli("--help") == 0
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 80
    assert "--case" in short and "--help-all" in short and "--lstm-epochs" not in short
    assert cli("--help-all") == 0
    listed = re.findall(r"^  (?:-\w, )*(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(p.opts[0] for p in app.app.params if p.opts[0][0] == "-")
