"""The record of a study: analyses.tsv, the index, and the count in each report."""

import hashlib
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from bids_ecgcn.report import index
from bids_ecgcn.store.history import enter
from tests.report.browser import PROBLEMS
from tests.report.pages import ODD, Page
from tests.studies import Study, brains

SMALL = ("--nprocs", 1, "--folds", 2, "--repeats", 1, "--models", "pearson+ridge", "demographics")
OF_THREE = "number 1 of the 3 analyses of this question"


def analyses(out):
    return pd.read_csv(out / "analyses.tsv", sep="\t")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def month(tmp_path_factory, cli):
    """A planned analysis, two more seeds under one name, and another question."""
    study = Study(tmp_path_factory.mktemp("month"), cli).extract(brains(12, 70, 4))
    root, out = study.tree.root, study.tree.out
    assert cli(root, out, "participant", "--reports-only", "--participant-label", "000") == 0
    study.describe(group=["HC", ODD] * 6, score=range(12))
    (root / "participants.tsv").rename(study.base / "clinic.tsv")
    plan = study.base / "plan.toml"
    plan.write_text("participants-file = 'clinic.tsv'\ncontrol = 'HC'\nfolds = 3")
    assert cli(root, out, "group", "--config", plan, *SMALL) == 0
    for more in (
        ("--name", "seeds", "--random-seed", 1),
        ("--name", "seeds", "--random-seed", 2, "--control", "hc"),
        ("--name", "score", "--outcome", "score"),
    ):
        assert cli(root, out, "group", "--config", study.folder, "--no-reports", *more) == 0
    return study


@pytest.fixture
def copy(month, tmp_path):
    study = Study(tmp_path, month.cli)
    shutil.copytree(month.base, tmp_path, dirs_exist_ok=True)
    return study


def again(study, *args):
    settings = ("--config", study.folder / "settings.json", "--no-reports", "--nprocs", 1)
    return study.cli(study.tree.root, study.tree.out, "group", *settings, *args)


def test_every_analysis_has_a_row_and_a_replaced_one_stays(month):
    rows = analyses(month.tree.out)
    assert list(rows)[:6] == ["name", "date", "question", "people", "verdict", "replaced"]
    assert rows["name"].tolist() == ["main", "seeds", "seeds", "score"]
    assert rows["replaced"].tolist() == [False, True, False, False]
    assert rows["question"].tolist() == [f"{ODD} versus HC (group)"] * 3 + ["Predicting score"]
    verdict = month.read("verdicts").iloc[0]
    assert rows.loc[0, ["people", "verdict", "value"]].tolist() == [
        12,
        *verdict[["verdict", "auc"]],
    ]


def test_settings_have_the_date_and_the_checksums_and_no_path(month):
    stored = month.record()
    assert datetime.now(UTC) - datetime.fromisoformat(stored["Date"]) < timedelta(hours=1)
    plan = sha256(month.base / "plan.toml")
    assert stored["Checksums"] == {
        "participants_file": {"clinic.tsv": sha256(month.base / "clinic.tsv")},
        "config": {"plan.toml": plan},
    }
    methods = (month.folder / "methods.md").read_text()
    assert f"(SHA-256 {plan}), except for --models, --folds and --repeats." in methods
    for path in month.tree.out.rglob("*.*"):
        assert path.is_dir() or month.base.name.encode() not in path.read_bytes()


def test_the_first_report_learns_of_the_later_seeds(month):
    page = Page(month.tree.out / "group_main.html")
    assert OF_THREE in page.text("tries") and OF_THREE in page.text("methods")
    for name in ("methods.md", "manuscript.html", "manuscript.md", "manuscript.tex"):
        assert OF_THREE in (month.folder / name).read_text()
    assert "the only analysis" in (month.tree.out / "group/score/methods.md").read_text()
    assert not list(month.tree.out.rglob("*.yours-*"))


def test_a_replaced_analysis_runs_again_from_its_record_and_counts_once(copy):
    out = copy.tree.out
    replaced = analyses(out).iloc[1]
    assert again(copy, "--name", "x", "--random-seed", 1) == 0
    record = ("--config", out / replaced["settings"], "--name", "x", "--no-reports")
    assert copy.cli(copy.tree.root, out, "group", *record) == 0
    assert analyses(out)["value"].tolist()[-2:] == [replaced["value"]] * 2
    assert "number 2 of the 3 analyses" in (out / "group/x/methods.md").read_text()


def test_a_table_that_changed_is_not_taken_unasked(copy, capsys):
    table = copy.base / "clinic.tsv"
    table.write_text(table.read_text().replace("\t11", "\t12"))
    assert again(copy, "--dry-run") == 2
    assert "clinic.tsv, and none with the same content" in capsys.readouterr().err
    assert again(copy, "--dry-run", "--participants-file", table) == 0
    assert "Changed since the analysis of settings.json: clinic.tsv" in capsys.readouterr().err


def test_the_users_own_files_are_kept(copy):
    out = copy.tree.out
    (out / "index.html").write_text("<title>Our lab</title>")
    (out / "analyses.tsv").write_text("our notes")
    edited = (copy.folder / "manuscript.md").read_text() + "Our discussion"
    (copy.folder / "manuscript.md").write_text(edited)
    assert again(copy, "--name", "x", "--random-seed", 9) == 0
    index.update_index(out)
    assert (out / "index.html").read_text() == "<title>Our lab</title>"
    assert (copy.folder / "manuscript.md").read_text() == edited
    assert [path.read_text() for path in out.rglob("*.yours-*")] == ["our notes"]
    assert len(analyses(out)) == 5
    for name in ("group_main.html", "sub-000.html"):
        assert 'href="index_bids_ecgcn.html"' in (out / name).read_text()

    second = out / "index_bids_ecgcn.html"
    second.write_text(second.read_text().replace("Subjects", "Our people"))
    index.update_index(out)
    assert "Our people" in next(out.glob("index_bids_ecgcn.yours-*")).read_text()


def test_folders_that_were_deleted_renamed_copied_or_damaged(copy):
    group = copy.tree.out / "group"
    shutil.rmtree(group / "score")
    (group / "seeds").rename(group / "best")
    shutil.copytree(group / "main", group / "backup")
    (group / "broken").mkdir()
    (group / "broken/settings.json").write_text("[")
    index.update_index(copy.tree.out)
    rows = analyses(copy.tree.out)
    assert rows["name"].tolist() == ["main", "seeds", "best", "score"]
    assert rows["replaced"].tolist() == [False, True, False, True]


@pytest.mark.parametrize("step", ["write_analyses", "save_index"])
def test_a_slow_job_does_not_undo_one_that_ended_meanwhile(copy, monkeypatch, step):
    out = copy.tree.out
    (out / "group/score").rename(copy.base / "score")
    next(out.glob("history/score_*")).unlink()
    write = getattr(index, step)

    def overtaken(*args):
        monkeypatch.setattr(index, step, write)
        (copy.base / "score").rename(out / "group/score")
        enter(out, "score")
        index.update_index(out)
        write(*args)

    monkeypatch.setattr(index, step, overtaken)
    index.update_index(out)
    assert analyses(out)["name"].tolist()[-1] == "score"
    assert "Predicting score" in (out / "index.html").read_text()
    assert not list(out.glob("*.yours-*"))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_releases_analysis_is_on_record_when_it_is_replaced(tmp_path, cli, version):
    shutil.unpack_archive(Path(__file__).parents[1] / f"released/format-{version}.zip", tmp_path)
    out = tmp_path / "series/out"
    old = pd.read_csv(out / "group/main/verdicts.tsv", sep="\t")["auc"][0]
    settings = ("--config", out / "group/main", "--no-reports", "--nprocs", 1)
    assert cli(tmp_path / "series/in", out, "group", *settings) == 0
    assert not (out / "index.html").exists()
    rows = analyses(out)
    assert rows["replaced"].tolist() == [True, False] and rows["people"].tolist() == [8, 8]
    assert rows["value"][0] == old and rows["question"].nunique() == 1
    index.update_index(out)
    assert f"release 0.{version}.0" in Page(out / "index.html").text()
    assert "/analyses.*" in (out / ".bidsignore").read_text()


def test_without_demographics_there_is_no_such_model_and_table_1_counts_people(month, copy, capsys):
    assert month.read("verdicts")["model"].tolist() == ["pearson+ridge"]
    rows = Page(month.folder / "manuscript.html").rows("table-1")
    assert [list(row.values()) for row in rows] == [
        ["People", "6", "6"],
        ["TR (s)", "2", "2"],
        ["Usable volumes", "70", "70"],
    ]
    assert again(copy, "--models", "demographics") == 2
    assert "cannot be the primary model" in capsys.readouterr().err


def test_the_index_in_a_browser(browser, month):
    out = month.tree.out
    for width in (360, 1280):
        browser.open(out / "index.html", width)
        assert browser.run("document.documentElement.scrollWidth <= innerWidth")
        assert browser.seen(*PROBLEMS) == []
    assert browser.run("document.querySelector('h2').textContent") == f"{ODD} versus HC (group)"
    first = "document.getElementById('analyses-1')"
    options = [
        each.split("From")[0].split() for each in browser.column("Options that differ", table=first)
    ]
    assert options[1] == ["--random-seed", "1", "--control", "HC"]
    results = browser.column("Result", click=True, table=first)
    assert results == sorted(results) and len(results) == 3
    for link in browser.run("[...document.links].map(each => each.getAttribute('href'))"):
        assert link[0] == "#" or (out / link).exists()
    for page in ("group_main.html", "sub-000.html"):
        browser.go(f"document.querySelector('a[href=\"{page}\"]').click()")
        assert browser.run("location.href") == (out / page).as_uri()
        browser.go("[...document.links].find(each => /All analyses/.test(each.text)).click()")
        assert browser.run("location.href") == (out / "index.html").as_uri()
