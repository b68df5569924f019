"""--outcome-session: a later visit's value, or a number's change."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.results import read_results
from tests.report.test_schema import undescribed
from tests.studies import Study, brains, ids

PEOPLE = 64  # The last four, of whom three had the drug, miss the follow-up
FOLLOWED = PEOPLE - 4
RIDGE = ("--models", "pearson+ridge", "--permutations", 0)
CHANGE = ("--outcome-session", "pre", "Week 8")


class Trial(Study):
    """r0-r1 shows the `true` severity, and r2-r3 how much `recovery` there will be.

    `state` regresses to the mean from what the scan shows. So does `trait`, which is measured with
    error. `hamd` also falls by the recovery.
    """

    def scan(self, sessions=("pre",), seed=0):
        rng = np.random.default_rng(seed)
        true, recovery, error, later_error = rng.normal(size=(4, PEOPLE))
        self.series = {}
        for number, session in enumerate(sessions):
            runs = brains(PEOPLE, regions=6, seed=seed + number)
            for person, run, ill, better in zip(ids(PEOPLE), runs, true, recovery, strict=True):
                run[:, :4] = rng.normal(size=(len(run), 4))
                run[:, 1] += 0.3 * ill * run[:, 0]
                run[:, 3] += 0.3 * better * run[:, 2] * (session == sessions[-1])
                self.add(f"{person}_ses-{session}" if session else person, run)
                self.series[person, session] = run
        arms = ["placebo", "drug"] * (FOLLOWED // 2) + ["drug", "drug", "drug", "placebo"]
        people = pd.DataFrame({"participant_id": ids(PEOPLE), "arm": arms})
        first = people.assign(session_id="pre", visit_date="2024-01-01", state=true, hamd=true)
        first["trait"] = true + 0.6 * error
        days = pd.to_timedelta(rng.integers(50, 70, PEOPLE), "D")
        later = people.assign(
            session_id="week8",
            visit_date=(pd.Timestamp("2024-01-01") + days).date,
            state=0.3 * later_error,
            trait=0.6 * true + 0.2 * later_error,
            hamd=0.5 * true - recovery + 0.3 * later_error,
            responder=np.where(recovery > 0, "yes", "no"),
        )
        self.table = pd.concat([first, later.head(FOLLOWED)]).round(3)
        self.state(self.table)
        (self.tree.root / "participants.json").write_text(json.dumps({"hamd": {"Units": "points"}}))
        return self.extract()

    def state(self, table):
        table.to_csv(self.tree.root / "participants.tsv", sep="\t", index=False, na_rep="n/a")

    def wide(self, name):
        return self.table.pivot(index="participant_id", columns="session_id", values=name).dropna()

    def z(self, session, source, target):
        runs = [self.series[person, session] for person in ids(FOLLOWED)]
        return np.arctanh([np.corrcoef(run[:, source], run[:, target])[0, 1] for run in runs])

    def edges(self):
        return self.read("edges").set_index(["source", "target"])

    def text(self, name):
        write_manuscript(read_results(self.tree.out, "main"), Gallery("", False))
        return (self.folder / f"{name}.md").read_text()


@pytest.fixture(scope="module")
def trial(tmp_path_factory, cli):
    return Trial(tmp_path_factory.mktemp("trial"), cli).scan()


def test_a_change_is_predicted_given_its_baseline_the_arm_and_the_time(trial):
    assert trial.verdict("--outcome", "hamd", *CHANGE)["verdict"] == "shown"
    people = trial.read("cohort").query("included")
    hamd = trial.wide("hamd")
    assert people["truth"].to_numpy() == pytest.approx(hamd["week8"] - hamd["pre"])
    assert people["baseline_value"].to_numpy() == pytest.approx(hamd["pre"])
    assert people["days_between_visits"].between(50, 70).all()
    used = set(trial.read("confounds").query("used")["column"])
    assert used == {"baseline_value", "days_between_visits", "arm"}
    assert trial.record()["Resolved"]["Demographics"] == ["baseline_value", "days_between_visits"]

    people = people.assign(z=trial.z("pre", 2, 3))
    formula = "z ~ truth + arm + days_between_visits"
    adjusted = smf.ols(f"{formula} + baseline_value", people).fit(cov_type="HC2")
    edges = trial.edges()
    assert edges.at[("r2", "r3"), "effect"] == pytest.approx(adjusted.params["truth"], rel=1e-3)
    assert edges.at[("r2", "r3"), "robust_t"] == pytest.approx(adjusted.tvalues["truth"], rel=1e-3)
    assert edges.index[edges["q"] < 0.05].tolist() == [("r2", "r3")]

    lost = "4 of 64 people lacked a value of hamd (4 in Week 8): 3 of 33 in drug and 1 of 31"
    assert lost in trial.text("manuscript")
    assert lost in trial.text("methods")
    assert "change in hamd from pre to Week 8 (points)" in trial.text("manuscript")
    assert undescribed(trial.folder.glob("co*.tsv")) == []


def test_regression_to_the_mean_is_a_finding_only_if_the_baseline_is_ignored(trial):
    others = ("--not-confounds", "hamd", "trait")
    assert trial.verdict("--outcome", "state", *CHANGE, *others)["verdict"] != "shown"
    assert trial.edges()["q"].min() > 0.05
    assert trial.verdict("--outcome", "state", *CHANGE, *others, "state")["verdict"] == "shown"
    assert trial.edges().at[("r0", "r1"), "q"] < 0.05
    assert "The baseline state was not allowed for" in trial.text("manuscript")


def test_a_baseline_that_is_measured_with_error_makes_no_finding(trial):
    options = ("--outcome", "trait", *CHANGE, "--not-confounds", "hamd", "state")
    assert trial.verdict(*options)["verdict"] == "not shown"
    edge = trial.edges().loc[("r0", "r1")]
    assert edge["robust_t"] > 4  # Given the baseline alone, it would pass.
    assert min(edge["q"], edge["p_fwe"]) > 0.05


def test_a_label_that_was_only_recorded_later_is_not_its_own_baseline(trial):
    options = ("--label-column", "responder", "--case", "yes", "--outcome-session", "week8")
    assert trial.verdict(*options)["verdict"] == "shown"
    assert trial.record()["Resolved"]["LabelColumn"] == "responder at week8"
    assert trial.read("cohort")["cause"].value_counts().to_dict() == {"no responder at week8": 4}


def test_the_scans_own_value_is_not_taken_silently(trial, capsys):
    assert trial.group(*RIDGE, "--outcome", "hamd") == 0
    assert "give --outcome-session" in capsys.readouterr().err
    assert "says nothing of its later values" in trial.text("manuscript")
    later = (trial.tree.root, trial.tree.out, "group", "--outcome", "hamd", *CHANGE, "--dry-run")
    assert trial.cli(*later) != 0  # It is another question, which may not replace this one.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--outcome", "hamd", "--outcome-session", "post"], "list the visits pre, week8"),
        (["--label-column", "responder", "--outcome-session", "pre"], "Nobody has a responder at"),
        (["--label-column", "responder", *CHANGE], "name the number with --outcome"),
        (["--outcome", "responder", "--outcome-session", "week8"], "takes a column of numbers"),
        (["--outcome", "hamd", "--outcome-session", "pre", "ses-pre"], "two different"),
        (["--outcome", "hamd", "--outcome-session", "week8", "pre"], "pre came before week8"),
    ],
)
def test_visits_that_cannot_serve_are_refused(trial, capsys, options, message):
    assert trial.group(*RIDGE, "--dry-run", *options) != 0
    assert message in capsys.readouterr().err


def test_a_saved_model_is_tested_where_the_scans_have_no_sessions(trial, tmp_path, cli):
    later = ("--outcome", "hamd", "--outcome-session", "week8")
    assert trial.group("--models", "multiview+ridge", "demographics", *RIDGE[2:], *later) == 0
    new = Trial(tmp_path, cli).scan(sessions=("",), seed=5)
    test = (new.tree.root, new.tree.out, "group", "--model", trial.folder / "model")
    assert cli(*test, "--no-reports", "--nprocs", 1, *later) == 0
    people = new.read("cohort").query("included")
    assert people[["baseline_value", "truth"]].to_numpy() == pytest.approx(new.wide("hamd").values)
    assert new.read("verdicts").at[0, "verdict"] == "shown"
    assert (
        new.read("metrics").query("model == 'demographics' and metric == 'r'")["mean"].item() > 0.2
    )
    assert "3 of 33 in drug" in (new.folder / "methods.md").read_text()


def test_the_change_in_connectivity_is_set_against_the_change_in_a_score(tmp_path, cli, capsys):
    trial = Trial(tmp_path, cli).scan(sessions=("pre", "week8"))
    assert trial.group(*RIDGE, "--outcome", "hamd", "--outcome-session", "week8") != 0
    assert "--session-label pre" in capsys.readouterr().err
    # By default only the baseline is read, and that does not show the recovery here.
    assert trial.group(*RIDGE, "--outcome", "hamd", *CHANGE) == 0
    assert trial.edges()["q"].min() > 0.05

    verdict = trial.verdict("--outcome", "hamd", *CHANGE, "--change", "pre", "week8")
    assert verdict["verdict"] == "shown"
    people = trial.read("cohort").query("included")
    people = people.assign(z=trial.z("week8", 2, 3) - trial.z("pre", 2, 3))
    fit = smf.ols("z ~ truth + arm + days_between_visits + baseline_value", people).fit()
    assert trial.edges().at[("r2", "r3"), "effect"] == pytest.approx(fit.params["truth"], rel=0.01)
    assert "4 of 64 people lacked a value of hamd" in trial.text("methods")
