"""--correlate, and the units of numbers."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from bids_ecgcn.evaluation.partial_correlation import PartialCorrelation
from bids_ecgcn.report.correlations import correlations_section
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.results import read_results
from tests.studies import Study, brains

PEOPLE = 60
RIDGE = ("--models", "pearson+ridge", "--permutations", 0)


def correlated(table, families=None):
    people = np.arange(len(table))
    pairs = table[["x", "y"]].to_numpy()
    families = people if families is None else families
    return PartialCorrelation.of(pairs, table[["age", "site"]], people, families).estimate


def confounded(rng, count=80):
    """Age and site drive both variables, and one site has four times the spread."""
    table = pd.DataFrame({"age": rng.normal(size=count), "site": rng.choice(list("abcd"), count)})
    loud = table["site"] == "a"
    for name in "xy":
        table[name] = table["age"] + 2 * loud + rng.normal(size=count) * (1 + 3 * loud)
    return table


def test_the_partial_correlation_is_that_of_statsmodels():
    rng = np.random.default_rng(0)
    table = confounded(rng, 400)
    table["x"] = table["age"] + rng.normal(size=400)
    table["y"] = table["age"] + 0.12 * table["x"] + rng.normal(size=400)
    fit = smf.ols("y ~ x + age + site", table).fit()
    t = fit.tvalues["x"]
    found = correlated(table)
    assert found.mean == pytest.approx(t / np.sqrt(t**2 + fit.df_resid))
    assert stats.norm.isf(found.p / 2) == pytest.approx(t, rel=0.1)
    assert (found.low > 0) == (found.p < 0.05)


@pytest.mark.parametrize("copies", [1, 3])
def test_confounds_unequal_spread_and_relatives_give_few_findings(copies):
    rng = np.random.default_rng(1)
    families = np.repeat(np.arange(80), copies)
    p = [correlated(confounded(rng).iloc[families], families).p for _ in range(200)]
    assert np.mean(np.array(p) < 0.05) <= 0.075  # 5%, and the error of 200 studies


def test_nothing_is_left_of_a_column_that_the_confounds_explain():
    table = confounded(np.random.default_rng(2))
    assert np.isnan(correlated(table.assign(x=2 * table["age"])).mean)
    assert np.isnan(correlated(table.assign(x=0.0)).mean)
    assert np.isnan(correlated(table.head(6)).p)


def new_clinic(folder, cli, seed):
    """Patients' coupling follows their `severity`. Their `label_only` is just higher."""
    rng = np.random.default_rng(seed)
    patient = np.arange(PEOPLE) % 2
    severity = patient * rng.uniform(0.2, 1.2, PEOPLE)
    series = brains(PEOPLE, regions=8, seed=seed)
    for each, coupling in zip(series, severity, strict=True):
        each[:, 4] += coupling * each[:, 1]
    study = Study(folder, cli).extract(series)
    study.describe(
        group=np.where(patient, "patient", "control"),
        age=rng.uniform(20, 60, PEOPLE).round(1),
        severity=np.where(patient, severity * 30, np.nan).round(2),
        label_only=(8 * patient + rng.normal(size=PEOPLE)).round(2),
    )
    sidecar = {"Severity": {"Units": "points"}, "age": {"Units": "n/a"}}
    (study.tree.root / "participants.json").write_text(json.dumps(sidecar))
    return study


@pytest.fixture(scope="module")
def clinic(tmp_path_factory, cli):
    return new_clinic(tmp_path_factory.mktemp("clinic"), cli, 0)


def test_only_what_follows_the_score_within_a_group_is_found(clinic):
    columns = ("severity", "label_only", "age")
    assert clinic.group(*RIDGE, "--correlate", *columns, "--not-confounds", "severity") == 0
    table = clinic.read("correlations")
    assert list(table) == ["column", "group", "people", "r", "ci_low", "ci_high", "p", "q"]
    assert table.loc[table["q"] < 0.05, ["column", "group"]].to_numpy().tolist() == [
        ["severity", "patient"]
    ]
    table = table.set_index(["column", "group"])
    assert table.at[("severity", "control"), "people"] == 0
    people = pd.read_csv(clinic.tree.root / "participants.tsv", sep="\t")
    people = people.merge(clinic.read("predictions"))
    assert people["score"].corr(people["label_only"]) > 0.5
    patients = people.query("group == 'patient'")
    for name, formula in {"severity": "severity + age", "age": "age"}.items():
        fit = smf.ols(f"score ~ {formula}", patients).fit()
        r = fit.tvalues[name] / np.sqrt(fit.tvalues[name] ** 2 + fit.df_resid)
        assert table.at[(name, "patient"), "r"] == pytest.approx(r, abs=1e-4)

    results = read_results(clinic.tree.out, "main")
    gallery = Gallery("", False)
    correlations_section(results, gallery)
    assert b"severity (points), adjusted" in gallery.files["figures/correlation_1.svg"]
    write_manuscript(results, Gallery("", False))
    manuscript = (clinic.folder / "manuscript.md").read_text()
    assert "In patient (30 people), the score rose with severity" in manuscript
    assert "separately within control and patient" in (clinic.folder / "methods.md").read_text()


@pytest.mark.parametrize(("outcome", "unit"), [("severity", "points"), ("age", "years")])
def test_a_number_has_its_unit(clinic, outcome, unit):
    assert clinic.group(*RIDGE, "--outcome", outcome, "--correlate", "label_only") == 0
    write_manuscript(read_results(clinic.tree.out, "main"), Gallery("", False))
    manuscript = (clinic.folder / "manuscript.md").read_text()
    assert f"Mean absolute error ({unit})" in manuscript
    assert f"{outcome} ({unit})" in manuscript.lower()
    assert f" {unit}, SD" in (clinic.folder / "methods.md").read_text()
    groups = {"severity": ["all"], "age": ["control", "patient"]}
    assert clinic.read("correlations")["group"].tolist() == groups[outcome]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--correlate", "srs"], "has no column 'srs'"),
        (["--correlate", "group"], "takes numbers"),
        (["--correlate", "Age", "--outcome", "age"], "circular"),
        (["--correlate", "age", "--features", "age"], "circular"),
    ],
)
def test_a_column_that_cannot_be_correlated_is_refused_before_training(
    clinic, capsys, options, message
):
    assert clinic.group(*RIDGE, "--dry-run", *options) != 0
    assert message in capsys.readouterr().err


def test_a_saved_model_is_correlated_even_among_patients_alone(clinic, tmp_path, cli):
    assert clinic.group("--models", "multiview+ridge", "--permutations", 0) == 0
    new = new_clinic(tmp_path, cli, 1)
    test = (new.tree.root, new.tree.out, "group", "--model", clinic.folder / "model")
    options = ("--no-reports", "--nprocs", 1, "--correlate", "severity")
    assert cli(*test, *options) == 0
    both = new.read("correlations").set_index("group").loc["patient"]
    assert cli(*test, *options, "--include", "group == patient") == 0
    alone = new.read("correlations").set_index("group").loc["patient"]
    assert both["q"] < 0.05
    assert alone["r"] == pytest.approx(both["r"])
    assert "partial correlation, given age" in (new.folder / "methods.md").read_text()
