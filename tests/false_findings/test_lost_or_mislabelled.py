"""Nothing that a user made is lost, and nothing says what is not so."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn import GroupSettings, InputError, run_group
from bids_ecgcn.core.tables import sweep, write_bytes
from tests.cohorts import planted
from tests.studies import QUICK, Study, brains, ids

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")

PEOPLE = 36
RIDGE = ("--models", "pearson+ridge")
PAIR = ("--case", "MDD", "--control", "control")
KILLED_WRITING = """
import os, pathlib, sys
from bids_ecgcn.core.tables import write_bytes
sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
write_bytes(pathlib.Path(sys.argv[1]), b"half")
"""


@pytest.fixture(scope="module")
def analysed(tmp_path_factory, cli):
    """Nothing to find. The last three moved too much, and only the very last is from NYU."""
    study, rng = Study(tmp_path_factory.mktemp("null"), cli), np.random.default_rng(0)
    study.extract(brains(PEOPLE)).describe(
        group=["control", "MDD"] * 15 + ["bipolar"] * 3 + ["MDD"] * 3,
        age=rng.uniform(20, 40, PEOPLE).round(1),
        site=["NYU"] * 16 + ["UCLA"] * 19 + ["NYU"],
        mean_fd=[*rng.uniform(0.05, 0.2, PEOPLE - 3).round(3), 1.43, 1.43, 1.43],
    )
    assert study.group(*RIDGE, *PAIR) == 0
    return study


@pytest.fixture
def study(analysed, new_study):
    shutil.copytree(analysed.base, new_study.base, dirs_exist_ok=True)
    return new_study


def without_overwrite(study, *args):
    return study.cli(study.tree.root, study.tree.out, "group", *args)


def pages(study, level, *args):
    assert study.cli(study.tree.root, study.tree.out, level, "--reports-only", *args) == 0


def words(path):
    return " ".join(re.sub(r"<[^>]*>", " ", path.read_text(encoding="utf-8")).split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "args",
    [
        "--outcome age",
        "--case bipolar --control control",
        "--case MDD bipolar --control control",
        "--classes MDD bipolar control",
        "--label-column site --case NYU --control UCLA",
        "--analysis identify",
        "--model elsewhere",
    ],
)
def test_another_question_is_refused_before_any_training(study, capsys, args):
    before = contents(study.tree.out)
    assert without_overwrite(study, *args.split()) == 2
    message = capsys.readouterr().err
    assert "its own --name" in message and "--overwrite" in message and "folds x" not in message
    assert contents(study.tree.out) == before


def test_the_same_question_needs_no_flag_however_it_is_spelt(study):
    spelt = ("--label-column", "Group", "--case", "mdd", "--control", "CONTROL")
    assert without_overwrite(study, *QUICK, *RIDGE, *spelt, "--random-seed", 1) == 0
    assert study.record()["Group"]["random_seed"] == 1


def test_overwrite_replaces_it_from_python_too_and_is_not_remembered(study):
    options = {"outcome": "age", "models": RIDGE[1], "folds": 3, "repeats": 1, "no_reports": True}
    with pytest.raises(InputError, match=r"holds an analysis of group \(control, MDD\)"):
        run_group(study.tree.root, study.tree.out, GroupSettings(**options))
    run_group(study.tree.root, study.tree.out, GroupSettings(**options, overwrite=True))
    assert study.record()["Resolved"]["LabelColumn"] == "age"
    assert "overwrite" not in (study.folder / "methods.md").read_text()
    assert without_overwrite(study, *PAIR) == 2


def test_a_validation_is_replaced_only_by_one_of_the_same_groups(study, tmp_path, capsys):
    other = Study(tmp_path / "other", study.cli).extract(brains(24, seed=1))
    other.describe(group=["control", "MDD"] * 12)
    assert other.group("--models", "ecgcn-plus", "--permutations", 0) == 0
    test = ("--model", other.folder / "model", "--name", "test", "--no-reports", "--nprocs", 1)
    assert without_overwrite(study, *test, *PAIR) == 0
    assert without_overwrite(study, *test, *PAIR) == 0
    assert without_overwrite(study, *test, "--case", "bipolar", "--control", "control") == 2
    assert "holds an analysis of group (control, MDD)" in capsys.readouterr().err
    assert without_overwrite(study, "--name", "test", *PAIR) == 2
    assert "holds a test of a saved --model" in capsys.readouterr().err


def test_slurm_refuses_another_question_before_the_queue(study, capsys):
    from bids_ecgcn.cli.tools import main

    command = ["slurm", str(study.tree.root), str(study.tree.out), "--outcome", "age"]
    for more, code in (([], 2), (["--overwrite"], 0)):
        with pytest.raises(SystemExit) as stop:
            main([*command, *more, "--scripts", str(study.base / "jobs")])
        assert stop.value.code == code
    assert "holds an analysis of group" in capsys.readouterr().err
    assert "--overwrite" in (study.base / "jobs/group.sh").read_text()


def test_an_edited_group_page_is_kept_and_an_unedited_one_is_not(study):
    page = study.tree.out / "group_main.html"
    pages(study, "group")
    written = page.read_bytes()
    assert study.group(*RIDGE, *PAIR) == 0
    assert not list(study.tree.out.glob("group_main*"))
    edits = [written.replace(b"Cohort", b"Our cohort"), written.replace(b"<title>", b"<title>My ")]
    page.write_bytes(edits[0])
    assert study.group(*RIDGE, *PAIR) == 0
    page.write_bytes(edits[1])
    pages(study, "group")
    assert {path.read_bytes() for path in study.tree.out.glob("group_main.yours-*")} == {*edits}


def test_what_a_killed_job_was_writing_is_removed(study):
    out = study.tree.out
    command = [sys.executable, "-c", KILLED_WRITING, out / "sub-000.html"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    (left,) = out.glob(".*.partial")
    shutil.copy(left, out / "sub-000/func")
    assert not study.tree.run().failed
    assert not list(out.rglob("*.partial"))
    for folder in (out, study.folder, study.folder / "model"):
        (folder / left.name).write_text("half")
    (out / ".draft.partial").write_text("mine")
    assert study.group(*RIDGE, *PAIR, "--name", "other") == 0
    assert [path.name for path in out.rglob("*.partial")] == [".draft.partial"]


def test_what_a_running_job_is_writing_stays(tmp_path, monkeypatch):
    rename, found = Path.replace, []

    def sweep_first(partial, target):
        sweep(tmp_path.iterdir())
        found.append(partial.exists())
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", sweep_first)
    write_bytes(tmp_path / "result.tsv", b"whole")
    assert found == [True] and (tmp_path / "result.tsv").read_bytes() == b"whole"


def test_the_papers_preset_puts_the_papers_model_first(new_study):
    series, labels = planted(40, effect=1.5)
    new_study.extract(series).describe(group=np.array(["control", "MDD"])[labels])
    assert (
        new_study.group("--preset", "paper", "--permutations", 0, "--relevance-threshold", 0) == 0
    )
    assert new_study.read("verdicts")["model"][0] == "ecgcn"
    pages(new_study, "group")
    own, *others = words(new_study.tree.out / "group_main.html").split("What ecgcn-plus used")
    assert "Table 5" in own and "Table A2" in own
    assert others and not re.search("Table 5|Table A2|Figure 3", " ".join(others))
    assert GroupSettings.paper(analysis="identify").models == ()


def test_exclusions_are_counted_among_the_chosen_people(study):
    assert study.group(*RIDGE, *PAIR, "--include", "site == NYU") == 0
    assert study.read("cohort")["cause"].value_counts().to_dict() == {
        'Excluded by --include "site == NYU"': 19,
        "Excluded by --max-mean-fd 0.5": 1,
    }


def test_a_bad_cell_of_someone_without_scans_does_not_stop_include(study):
    with (study.tree.root / "participants.tsv").open("a") as table:
        table.write("sub-900\tMDD\tforty\tNYU\t0.1\nsub-901\tMDD\t70\tNYU\t0.1\n")
    assert study.group(*RIDGE, *PAIR, "--include", "age < 50") == 0
    causes = study.read("cohort")["cause"].tail(2).tolist()
    assert causes == ["no participant outputs", 'Excluded by --include "age < 50"']


def test_a_study_with_nothing_to_find_has_no_figure_of_a_finding(study):
    options = ("--preset", "paper", "--models", "ecgcn", "--lasso-alpha", 0.0001)
    assert study.group(*PAIR, *options) == 0
    assert study.read("relevance")["discriminant"].any() and len(study.read("graph"))
    pages(study, "group")
    figures = {path.stem: words(path) for path in (study.folder / "figures").glob("*.svg")}
    of_labels = {name: text for name, text in figures.items() if not re.match("motion|flow", name)}
    assert "roc" in of_labels
    assert not [name for name in figures if re.match("population|circle|glass|networks", name)]
    assert all("Verdict on ecgcn: not shown." in text for text in of_labels.values())


def test_a_persons_page_gives_the_reason_of_the_analysis(study):
    def top(subject):
        return words(study.tree.out / f"{subject}.html")

    pages(study, "participant", "--participant-label", "000", "035", "--nprocs", 1)
    assert "1.43 mm" in top("sub-035") and "passed the quality" not in top("sub-035")
    assert "passed the quality rules" in top("sub-000")
    table = study.tree.root / "participants.tsv"
    people = pd.read_csv(table, sep="\t")
    people.assign(mean_fd=people["mean_fd"].to_numpy()[::-1]).to_csv(table, sep="\t", index=False)
    assert study.group(*RIDGE, *PAIR) == 0
    assert "1.43 mm" in top("sub-000") and "passed the quality" not in top("sub-000")
    assert "passed the quality rules" in top("sub-035") and "1.43 mm" not in top("sub-035")


def test_people_with_two_sessions_are_counted_once(new_study, capsys):
    rng = np.random.default_rng(0)
    visits = pd.MultiIndex.from_product(
        [ids(37), ["ses-1", "ses-2"]], names=["participant_id", "session_id"]
    ).to_frame(index=False)
    for (person, session), series in zip(visits.to_numpy(), brains(74), strict=True):
        new_study.add(f"{person}_{session}", series)
    visits["pain"] = rng.normal(size=74).round(2)
    visits["sex"] = ["F"] * 30 + ["M"] * 44
    visits.to_csv(new_study.tree.root / "participants.tsv", sep="\t", index=False)
    new_study.extract()
    assert new_study.group("--outcome", "pain", "--models", "ecgcn-plus", "--permutations", 0) == 0
    pages(new_study, "group")
    texts = [capsys.readouterr().err, words(new_study.tree.out / "group_main.html")]
    texts += [words(new_study.folder / name) for name in ("methods.md", "manuscript.md")]
    assert all("37 people" in text and "74 people" not in text for text in texts)
    saved = new_study.record("model/model.json")
    assert (saved["People"], saved["Scans"]) == (37, 74)
    table = new_study.read("demographics")
    assert table["all_n"][0] == 37
    assert table.dropna(subset="level").set_index("level")["all_n"].to_dict() == {"F": 15, "M": 22}
    spread = visits.groupby("participant_id")["pain"].mean().std()
    assert table["all_sd"][1] == pytest.approx(spread)
