"""--change: each person's change between two sessions."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from bids_ecgcn.cli.app import main
from bids_ecgcn.core.data import Atlas, AtlasSeries, Cohort, Visit
from bids_ecgcn.inputs.phenotypes.dates import days_between
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.linear import Ridge
from bids_ecgcn.models.plus.encoder import raw_views
from tests.report.test_schema import undescribed
from tests.studies import Study, brains, ids

PEOPLE = 32  # The last four lack a visit
PAIRED = PEOPLE - 4
ARMS = np.array(["placebo", "drug"] * (PAIRED // 2) + ["drug", "drug", "drug", "placebo"])
CHANGE = ("--change", "pre", "ses-post")
BY_ARM = (*CHANGE, "--label-column", "arm", "--control", "placebo")
QUICK = ("--nprocs", 1, "--no-reports")


def command(*words):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, words)))
    return stopped.value.code


class Trial(Study):
    """The drug joins r0 and r1, and time joins r2 and r3. The arms always differ in r4 and r5."""

    def scan(self):
        rng = np.random.default_rng(0)
        self.series = {}
        rows = []
        for seed, session in enumerate(["pre", "post"]):
            runs = brains(PEOPLE, regions=8, seed=seed, individual=0.3)
            for number, (person, arm, run) in enumerate(zip(ids(PEOPLE), ARMS, runs, strict=True)):
                run[:, 5] += (arm == "drug") * run[:, 4]
                run[:, 3] += seed * run[:, 2]
                run[:, 1] += 2 * seed * (arm == "drug") * run[:, 0]
                lacks = "pre" if number == PEOPLE - 1 else "post"
                if number < PAIRED or session != lacks:
                    self.add(f"{person}_ses-{session}", run)
                    self.series[person, session] = run.round(5)
                day = pd.Timestamp("2024-01-01") + pd.Timedelta(days=seed * rng.integers(50, 70))
                row = {"participant_id": person, "session_id": session, "arm": arm}
                row |= {"mean_fd": rng.uniform(0.05, 0.2) + 0.03 * seed, "scan_date": day.date()}
                rows.append(row | {"rating": 30 - 20 * seed + number % 7, "dose": number % 11})
        self.table = pd.DataFrame(rows)
        self.state(self.table)
        return self.extract()

    def state(self, table):
        table.to_csv(self.tree.root / "participants.tsv", sep="\t", index=False, na_rep="n/a")

    def run(self, *args):
        return command(self.tree.root, self.tree.out, "group", "--overwrite", *args)

    def long(self, source, target):
        """A row for each scan of those who have both, with one connection's Fisher's z as `z`."""
        rows = self.table[self.table["participant_id"].isin(ids(PAIRED))]
        runs = [self.series[key] for key in zip(rows.participant_id, rows.session_id, strict=True)]
        return rows.assign(z=[np.arctanh(np.corrcoef(run.T)[source, target]) for run in runs])

    def changes(self, source, target):
        rows = self.long(source, target).set_index(["session_id", "participant_id"])
        moved = rows.loc["post", ["z", "mean_fd"]] - rows.loc["pre", ["z", "mean_fd"]]
        days = [(day - pd.Timestamp("2024-01-01").date()).days for day in rows.scan_date["post"]]
        return rows.loc["pre"].assign(z=moved["z"], moved=moved["mean_fd"], days=days)

    def edge(self, source, target):
        edges = self.read("edges").set_index(["measure", "source", "target"])
        return edges.loc["pearson", f"r{source}", f"r{target}"]

    def words(self):
        """The page, the methods text and the manuscript."""
        page = (self.tree.out / "group_main.html").read_text()
        page = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", "", page)
        texts = [page, *((self.folder / f).read_text() for f in ("methods.md", "manuscript.md"))]
        return [" ".join(text.split()) for text in texts]


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("trial"), command).scan()


@pytest.fixture
def trial(scanned):
    scanned.state(scanned.table)
    return scanned


def test_a_planted_interaction_is_found_and_worded_as_one(trial):
    models = ("--models", "multiview+ridge", "tangent+ridge", "ec+ridge", "--permutations", 0)
    assert trial.run(*BY_ARM, *models, "--folds", 4, "--repeats", 1, "--nprocs", 1) == 0
    assert trial.read("verdicts")["verdict"].tolist() == ["shown"] * 3
    assert trial.edge(0, 1)["q"] < 0.001
    assert trial.edge(2, 3)["q"] > 0.05  # Everyone changes alike there
    assert trial.edge(4, 5)["q"] > 0.05  # The arms differ there, but do not change
    used = set(trial.read("confounds").query("used")["column"])
    assert {"mean_fd", "mean_fd_change", "days_between_visits"} <= used
    assert len(trial.read("predictions")) == 3 * PAIRED
    assert undescribed(trial.folder.glob("*.tsv")) == [
        "edges.tsv: change_placebo",
        "edges.tsv: change_drug",
    ]
    assert len(list(trial.folder.glob("connectivity/sub-000_ses-*.tsv"))) == 2

    p = stats.fisher_exact([[3, 14], [1, 14]]).pvalue
    missed = (
        "4 of 32 people lacked a usable scan (3 in post, 1 in pre): 3 of 17 in drug and 1 of 15"
    )
    page, methods, manuscript = trial.words()
    for text in (page, methods, manuscript):
        assert f"{missed} in placebo (Fisher's exact test, p = {p:.3f})" in text.replace(
            "&#39;", "'"
        )
        assert not re.search("differ(s|ed)? between the groups", text)
    assert "changed differently in drug and placebo" in manuscript
    assert "--change pre post" in methods and "group-by-time interaction" in methods

    saved = trial.record("model/model.json")
    assert not saved["CanScore"] and "--change" in saved["Reason"]


def test_the_interaction_is_that_of_a_model_of_both_visits(trial):
    plain = (
        "--not-confounds",
        "mean_fd",
        "mean_fd_change",
        "days_between_visits",
        "rating",
        "dose",
    )
    trial.verdict(*BY_ARM, *plain, "--permutations", 0)
    long = trial.long(0, 1).eval("treated = (arm == 'drug') * (session_id == 'post') * 1.0")
    fit = smf.ols("z ~ participant_id + session_id + treated", long).fit()
    found = trial.edge(0, 1)
    assert_allclose(
        found[["effect", "t"]].astype(float), [fit.params.treated, fit.tvalues.treated], 1e-4
    )
    by_arm = trial.changes(0, 1).groupby("arm")["z"].mean()
    assert_allclose(found[["change_drug", "change_placebo"]].astype(float), by_arm, atol=1e-5)


def test_a_number_is_tested_given_the_confounds_of_change(trial):
    trial.state(trial.table.drop(columns=["rating", "arm"]))
    trial.verdict(*CHANGE, "--outcome", "dose", "--permutations", 0)
    fit = smf.ols("z ~ dose + mean_fd + moved + days", trial.changes(2, 3)).fit()
    found = trial.edge(2, 3)
    assert_allclose(found[["effect", "t"]].astype(float), [fit.params.dose, fit.tvalues.dose], 1e-3)


def test_without_a_label_or_a_table_it_is_the_paired_t(trial):
    (trial.tree.root / "participants.tsv").unlink()
    assert trial.run(*CHANGE, *QUICK) == 0
    for ends in [(2, 3), (6, 7)]:
        z = trial.long(*ends).pivot(index="participant_id", columns="session_id", values="z")
        paired = stats.ttest_rel(z["post"], z["pre"])
        found = trial.edge(*ends)
        assert_allclose(found[["t", "robust_t"]].astype(float), paired.statistic, 1e-4)
    assert found["p"] == pytest.approx(paired.pvalue, abs=0.01)
    assert trial.edge(2, 3)["p_fwe"] < 0.01


def test_without_a_label_the_change_is_that_of_someone_who_moved_as_before(trial):
    assert trial.run(*CHANGE, "--label-column", "none", "--nprocs", 1) == 0
    fit = smf.ols("z ~ moved", trial.changes(2, 3)).fit(cov_type="HC2")
    found = trial.edge(2, 3)[["effect", "robust_t"]].astype(float)
    assert_allclose(found, [fit.params.Intercept, fit.tvalues.Intercept], 1e-4)
    page, methods, manuscript = trial.words()
    assert "connections changed from pre to post" in page
    assert "changed from pre to post" in manuscript and "28 people" in manuscript
    assert "the intercept was tested" in methods
    assert "the groups" not in page + manuscript


def test_a_new_scanner_for_everyone_or_for_one_arm_confounds_the_study(trial):
    table = trial.table
    trial.state(table.assign(scanner=np.where(table.session_id == "post", "new", "old")))
    assert trial.run(*CHANGE, *QUICK) == 0
    assert trial.record()["Resolved"]["ConfoundedBy"] == ["scanner_change"]
    moved = (table.session_id == "post") & (table.arm == "drug")
    trial.state(table.assign(scanner=np.where(moved, "new", "old")))
    verdict = trial.verdict(*BY_ARM, "--permutations", 0)
    assert (verdict["verdict"], verdict["confounded_by"]) == ("confounded", "scanner_change")


def test_include_judges_people_at_the_first_visit_and_motion_at_both(trial):
    assert trial.run(*CHANGE, *QUICK, "--include", "rating > 30", "mean_fd < 0.21") == 0
    rows = trial.long(0, 1).groupby("participant_id")
    expected = (rows["rating"].first() > 30) & (rows["mean_fd"].max() < 0.21)
    cohort = trial.read("cohort").set_index("participant_id")
    assert cohort["included"][ids(PAIRED)].tolist() == expected.tolist()
    assert cohort["cause"].str.endswith("(session post)").any()


@pytest.mark.parametrize(
    "args, message",
    [
        (("--change", "pre"), "two different sessions"),
        (("--change", "pre", "later"), "No run has ses-later (found: post, pre); check --change"),
        ((*BY_ARM, "--models", "lstm-dg"), "lstm-dg cannot take --change"),
        ((*BY_ARM, "--borrow", "other"), "--borrow cannot go with --change"),
        ((*BY_ARM, "--model", "other"), "--change cannot apply"),
        ((*CHANGE, "--analysis", "identify"), "does not use --change"),
        ((*BY_ARM, "--session-label", "pre"), "--session-label leaves out"),
        ((*CHANGE, "--outcome", "rating"), "differs between the sessions"),
        ((*CHANGE, "--robustness"), "trains no model, so --robustness"),
    ],
)
def test_what_cannot_work_is_refused(trial, capsys, args, message):
    assert trial.run(*args, *QUICK) != 0
    assert message in " ".join(capsys.readouterr().err.split())


def changes_of(first, second):
    atlas = Atlas.of("Test", list("abcdef"))
    return Inputs(Cohort((AtlasSeries(atlas, first, second),), pd.DataFrame(index=ids(len(first)))))


@given(st.integers(0, 1000))
def test_every_feature_changes_its_sign_when_the_visits_are_swapped(seed):
    first, second = (brains(6, 60, 6, seed + visit) for visit in (0, 1))
    second[0][:, 2] = np.nan
    found = []
    for inputs in (changes_of(first, second), changes_of(second, first)):
        _, views = raw_views(inputs, np.arange(5), inputs.compute)
        tangents = Ridge("tangent").features(inputs)(np.arange(5)).values
        found.append([tangents, inputs.block("partial").values, *(each.values for each in views)])
    for forwards, backwards in zip(*found, strict=True):
        assert len(forwards) == 6 and np.nanmax(np.abs(forwards)) > 0.01
        assert_allclose(forwards, -backwards, atol=5e-3)


def test_no_visit_of_a_held_out_person_shapes_a_reference():
    first, second, other = (brains(8, 60, 6, seed) for seed in range(3))
    found = []
    for later in (second, [*second[:7], other[7] @ np.tri(6)]):
        inputs = changes_of(first, later)
        _, views = raw_views(inputs, np.arange(7), inputs.compute)
        tangents = Ridge("tangent").features(inputs)(np.arange(7)).values
        found.append(np.hstack([tangents, *(each.values for each in views)]))
    assert_allclose(found[0][:7], found[1][:7], atol=5e-3)
    assert not np.allclose(found[0][7], found[1][7], atol=0.1)


def test_the_days_between_come_from_dates_or_acq_time_or_ages(tmp_path):
    visits = [Visit(person, session) for session in "ab" for person in ("sub-1", "sub-2")]

    def between(**columns):
        return days_between(tmp_path, pd.DataFrame(columns, range(4), dtype="str"), visits)

    assert np.isnan(between(age=["30", "40", "30", "41"])).all()
    assert_allclose(between(age=["30", "40", "30.5", "42"]), [182.6, 730.5])
    for person in ("sub-1", "sub-2"):
        (tmp_path / person / "ses-b").mkdir(parents=True)
        sessions = "session_id\tacq_time\nses-a\t1925-01-01T09:00:00\nses-b\tn/a\n"
        (tmp_path / person / f"{person}_sessions.tsv").write_text(sessions)
    scans = "filename\tacq_time\nfunc/x.nii.gz\t1925-02-01T10:30:00\n"
    (tmp_path / "sub-1/ses-b/sub-1_ses-b_scans.tsv").write_text(scans)
    assert_allclose(between(), [31, np.nan])
    dates = ["01/02/2024", "20/02/2024", "01/03/2024", "25/02/2024"]
    assert_allclose(between(ScanDate=dates), [29, 5])
