"""The page and the methods text of each kind of study, through the command line."""

import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.report.methods import commands
from bids_ecgcn.report.results import read_results
from tests.cohorts import SOURCE, TARGET, people, planted, write_parcellated, write_people
from tests.report.pages import ODD, Page, result, svg_texts
from tests.trees import Tree

pytestmark = pytest.mark.slow

QUICK = ("--nprocs", 1, "--folds", 4, "--repeats", 1, "--epochs", 20, "--lasso-alpha", 0.02)
RIDGE = ("--models", "pearson+ridge")
BOTH = (*RIDGE, "ecgcn")
CLASSES = ("01", "1e3", ODD)


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    """One connection grows with `dose`, and the other columns follow from that."""
    root, rng = tmp_path_factory.mktemp("targets"), np.random.default_rng(0)
    series, _ = planted(48, effect=0)
    table = people(48).assign(dose=rng.permutation(48) / 40, site=["a", "b"] * 24)
    for each, dose in zip(series, table["dose"], strict=True):
        each[:, TARGET] += dose * each[:, SOURCE]
    table["stage"] = pd.qcut(table["dose"], 3, CLASSES)
    table["group"] = np.where(table["dose"] > table["dose"].median(), "patient", "control")
    table["mean_fd"] = rng.uniform(0.05, 0.3, 48)
    write_parcellated(root / "in", series, table)
    assert cli(root / "in", root / "out", "participant", "--nprocs", 1, "--no-reports") == 0
    return root, table


@pytest.fixture
def analyse(study, cli):
    def run(*options, **columns):
        root, table = study
        file = write_people(root / "people.tsv", table.assign(**columns))
        options = (*QUICK, "--overwrite", "--participants-file", file, *options)
        assert cli(root / "in", root / "out", "group", *options) == 0
        return root / "out", checked(root / "out")

    return run


def checked(out):
    """The page, once it is known to repeat the verdicts wherever it gives them."""
    page, verdicts = Page(out / "group_main.html"), result(out, "verdicts")
    shown = [(row["Verdict"], row["Why"]) for row in page.rows("verdicts")]
    assert shown == list(zip(verdicts["verdict"], verdicts["statement"], strict=True))
    verdict, statement = shown[0]
    unchecked = ", but confounds were not checked" if "not checked" in statement else ""
    assert f"{verdict.capitalize()}{unchecked} {statement}" in page.text("answer")
    assert f"\u201c{verdict}\u201d. {statement}" in page.text("methods")
    drawn = [text.replace("significant", "shown") for text in figure(out, "models")]
    drawn = [text for text in drawn if text in ("shown", "not shown", "confounded")]
    assert drawn == verdicts["verdict"].tolist()
    assert not {"nan", "None", "None."} & set(page.text().replace("None of", "").split())
    return page


def figure(out, name):
    return svg_texts(out / "group" / "main" / "figures" / f"{name}.svg")


def test_a_number(analyse, study):
    out, page = analyse("--outcome", "dose", *BOTH, "cpm", "--permutations", 2)
    r, table = result(out, "verdicts")["r"].iloc[0], study[1]
    assert page.text("answer").startswith(
        f"pearson+ridge predicted dose better than chance. Its r is {r:.2f} "
    )
    first = page.rows("metrics")[0]
    assert list(first) == ["Model", "r", "R²", "Mean absolute error"]
    assert f"absolute error was {first['Mean absolute error'].split()[0]}," in page.text("answer")
    (age,) = [row for row in page.rows("demographics") if row["Variable"] == "Age (years)"]
    expected = f"r(46) = {stats.pearsonr(table['age'], table['dose']).statistic:.2f}"
    assert age["Test"].replace("\N{MINUS SIGN}", "-") == expected
    assert "Predicted dose" in figure(out, "predicted")
    assert "r within the site" in figure(out, "sites")
    assert "Rises with dose" in figure(out, "circle_pearson+ridge")
    assert "Shen X" in page.text("methods")
    assert not any(word in page.text() for word in ("AUC", "McNemar", "diagnoses", "logistic"))


def test_several_groups_whose_names_look_like_numbers_or_markup(analyse, study):
    out, page = analyse("--label-column", "stage", "--classes", *CLASSES, *BOTH)
    assert f"told 01, 1e3 and {ODD} apart" in page.text("answer") and page.find("odd") is None
    ages = study[1].query("stage == '1e3'")["age"]
    assert page.rows("demographics")[0]["1e3 (n = 16)"] == f"{ages.mean():.1f} ± {ages.std():.1f}"
    for name in ("roc", "motion", "population_graph"):
        texts = figure(out, name)
        assert all(any(text.startswith(each) for text in texts) for each in CLASSES)
    held_out = read_table(out / "group/main/predictions.tsv", ["truth", "predicted"])[:48]
    counts = [
        str(((held_out["truth"] == true) & (held_out["predicted"] == guess)).sum())
        for true in CLASSES
        for guess in CLASSES
    ]
    assert figure(out, "confusion")[-9:] == counts
    scores = {row["Participant"]: row["Score"] for row in page.rows("quality")}
    for row in held_out.to_dict("records"):
        assert scores[row["participant_id"]] == f"{row['score_' + row['truth']]:.2f}"


def test_names_that_all_look_like_numbers(analyse, study):
    stage = study[1]["stage"].cat.rename_categories(["1", "2", "3"])
    out, page = analyse("--label-column", "stage", "--classes", 1, 2, 3, *RIDGE, stage=stage)
    assert sum(map(int, figure(out, "confusion")[-9:])) == 48
    assert "n/a" not in {row["Score"] for row in page.rows("quality")}


def test_a_confounded_study_is_green_nowhere(analyse, study):
    wards = study[1]["group"].map({"patient": "x", "control": "y"})
    out, page = analyse(*BOTH, "tangent+ridge", site=wards)
    assert result(out, "verdicts")["ci_low"].iloc[0] > 0.5
    assert page.text("answer").startswith("This study is confounded by site,")
    classes = [each.get("class", "").split() for each in page.root.iter()]
    assert not any({"yes", "shown"} & set(each) for each in classes)
    assert "confounded by site" in " ".join(figure(out, "roc")).lower()
    assert "No connection could be tested: the study is confounded" in page.text("connections")
    assert not list(out.glob("group/main/figures/circle*"))
    assert "score test" not in page.text("methods")  # It was never run


@pytest.mark.parametrize(("noise", "card"), [(100, "Yes"), (0.02, "Not established")])
def test_a_card_says_whether_connectivity_adds_to_the_features(analyse, study, noise, card):
    root, table = study
    thickness = table["dose"] + noise * np.random.default_rng(5).normal(size=48)
    file = write_people(root / "own measures.tsv", thickness.to_frame("thickness"))
    out, page = analyse("--outcome", "dose", *RIDGE, "--features", file, "--not-confounds", "group")
    assert f"add to your measures? {card}" in page.text("answer")
    assert ("Not interpretable" in page.text("connections")) == (card != "Yes")
    assert "1 further measure (thickness)" in page.text("methods")
    assert str(root) not in (out / "group/main/settings.json").read_text() + page.source


def test_the_command_repeats_a_pooled_study_with_features(analyse, study, cli, monkeypatch):
    root, table = study
    file = write_people(root / "thickness.tsv", people(48, seed=3)[["age"]].add_prefix("x"))
    pooled = ("--label-column", "stage", "--case", *CLASSES[1:], "--control", "01")
    family = np.arange(48) // 2
    lost = table["mean_fd"].mask(table["dose"] == table["dose"].max(), 0.9)
    out, page = analyse(*pooled, *RIDGE, "--features", file, family_id=family, mean_fd=lost)
    assert "same family_id were never split" in page.text("methods")
    assert [page.rows("exclusions")[0][label] for label in CLASSES] == ["0", "0", "1"]
    before, words = (
        result(out, "predictions"),
        shlex.split(commands(read_results(out, "main"))[1]),
    )
    monkeypatch.chdir(root)
    assert cli("in", "out", *words[3:], "--nprocs", 1, "--no-reports") == 0
    pd.testing.assert_frame_equal(result(out, "predictions"), before)


def test_motion_that_is_left_in_the_edges_is_in_the_answer(cli, tmp_path, analyse):
    series, labels = planted(30)
    table = people(30).assign(group=np.where(labels, "patient", "control"))
    table["mean_fd"] = np.linspace(0.05, 0.4, 30)
    common = np.random.default_rng(1).normal(size=(30, 120, 1))
    series = [x + 3 * fd * c for x, fd, c in zip(series, table["mean_fd"], common, strict=True)]
    folders = write_parcellated(tmp_path / "in", series, table), tmp_path / "out"
    assert cli(*folders, "participant", "--nprocs", 1, "--no-reports") == 0
    assert cli(*folders, "group", *QUICK, *RIDGE) == 0
    assert "Motion is left in the data" in checked(folders[1]).text("answer")
    assert "Motion is left in the data" not in analyse(*RIDGE)[1].text("answer")


def test_sessions_scored_apart_or_pooled(cli, tmp_path):
    tree, (series, _) = Tree(tmp_path), planted(24, effect=0)
    for n, values in enumerate(series):
        values[:, TARGET] += n % 2 * values[:, SOURCE]
        name = f"sub-{n // 2:02}_ses-{['open', 'closed'][n % 2]}_task-rest_atlas-Toy"
        tree.add_series(name, values, "abcdefgh")
    table = pd.DataFrame({"group": ["patient", "control"] * 6}, [f"sub-{n:02}" for n in range(12)])
    write_people(tree.root / "participants.tsv", table)
    tree.run()
    (tree.out / "sub-03.html").touch()
    by_session = ("--label-column", "session", "--case", "closed", "--control", "open")
    assert cli(tree.root, tree.out, "group", *QUICK, *BOTH, *by_session) == 0
    page = checked(tree.out)
    assert "24 scans of 12 people" in page.text() and "All 12 people" in page.text("cohort")
    assert "24 sessions (scans) was scored on its own" in page.text("methods")
    assert [each.get("href") for each in page.find("quality").iter("a")] == ["sub-03.html"] * 2
    written = result(tree.out, "predictions")[:24].set_index(["participant_id", "session_id"])
    for row in page.rows("quality"):
        assert row["Score"] == f"{written['score'][row['Participant'], row['Session']]:.2f}"
    assert "Scans" in figure(tree.out, "scores")

    pooled = ("--session-label", "open", "closed", "--no-reports", "--overwrite")
    assert cli(tree.root, tree.out, "group", *QUICK, *RIDGE, *pooled) == 0
    assert not read_json(tree.out / "group/main/settings.json")["Resolved"]["BySession"]
    text = (tree.out / "group/main/methods.md").read_text()
    assert "pooled, across sessions for the 12 people" in text and "on its own" not in text
