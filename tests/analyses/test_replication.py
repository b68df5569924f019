"""`group --model` as a replication: the saved findings and baselines, in a second cohort."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from bids_ecgcn.analyses import baselines, prediction
from bids_ecgcn.analyses.replication import _map_p
from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.evaluation.metrics import difference
from bids_ecgcn.models.base import Split
from bids_ecgcn.store.baselines import Baselines
from bids_ecgcn.store.saved_model import read_model
from tests.analyses.test_external import page_of, validate
from tests.report.test_schema import undescribed
from tests.studies import Study, brains, ids

COUNT = 60
STAGE = np.arange(COUNT) % 3
NAMES = np.array(["control", "mild", "severe"])
REGIONS = [f"7Networks_LH_{name}_{n}" for name in ("Vis", "Cont", "Default") for n in (1, 2, 3)][:8]
PLANTED = REGIONS[1], REGIONS[4]
BASELINES = ["multiview+ridge", "tangent+ridge", "demographics"]
COLUMNS = ["measure", "source", "target", "effect_discovery", "effect", "p", "q", "replicated"]


def scans(seed):
    """The stage ties region 4 to region 1."""
    series = brains(COUNT, volumes=100, regions=8, seed=seed)
    for each, stage in zip(series, STAGE, strict=True):
        each[:, 4] += 0.4 * stage * each[:, 1]
    return series


def extracted(study, series, order):
    for name, each in zip(ids(COUNT), series, strict=True):
        study.tree.add_series(
            f"{name}_task-rest_atlas-Test", each[:, order], REGIONS[order], {"RepetitionTime": 2}
        )
    return study.extract()


def table(seed, stage=STAGE):
    rng = np.random.default_rng(seed)
    return {
        "group": np.where(stage > 0, "patient", "control"),
        "stage": NAMES[stage],
        "severity": 10 * stage + rng.normal(size=COUNT),
        "age": rng.uniform(20, 60, COUNT).round(1) + 3 * stage,
        "sex": rng.choice(["F", "M"], COUNT),
    }


@pytest.fixture(scope="module")
def discovery(tmp_path_factory, cli):
    study = extracted(Study(tmp_path_factory.mktemp("discovery"), cli), scans(0), slice(None))
    study.describe(**table(0), site=["village"] * 3 + ["north"] * (COUNT - 3))
    analyses = {
        "main": "ecgcn-plus ec+ridge " + " ".join(BASELINES),
        "stage": "multiview+ridge demographics --label-column stage --classes " + " ".join(NAMES),
        "severity": "multiview+ridge cpm pearson+lasso+ridge demographics --outcome severity "
        "--covariates age",
    }
    for name, args in analyses.items():
        call = ["--name", name, "--permutations", 0, "--not-confounds", "group", "stage"]
        assert study.group(*call, "--models", *args.split()) == 0
    return study


@pytest.fixture(scope="module")
def new(tmp_path_factory, cli):
    """Its regions are in the reverse order."""
    study = Study(tmp_path_factory.mktemp("replication"), cli)
    return extracted(study, scans(1), slice(None, None, -1))


def replicate(discovery, new, name="main", stage=STAGE, page=False, **columns):
    new.describe(**table(1, stage) | columns)
    model = discovery.folder.with_name(name) / "model"
    assert validate(new, model, "--not-confounds", "group", "stage", page=page) == 0
    return new.read("replication").set_index(COLUMNS[:3])


def planted_effect(column, term):
    """In the new cohort, by statsmodels."""
    people = pd.DataFrame(table(1))
    people["z"] = [np.arctanh(np.corrcoef(each.T)[1, 4]) for each in scans(1)]
    return smf.ols(f"z ~ {column} + age + sex", people).fit().params[term]


def test_the_model_holds_its_findings_but_no_small_group(discovery):
    findings = read_model(discovery.folder).findings
    edges = discovery.read("edges")
    shared = [*COLUMNS[:3], "effect", "p", "q"]
    pd.testing.assert_frame_equal(findings.edges[shared], edges[shared], atol=1e-6)
    assert np.allclose(edges["effect"] / findings.edges["se"], edges["robust_t"], atol=1e-3)
    assert "village" in discovery.read("demographics")["level"].tolist()
    assert "village" not in json.dumps(discovery.record("model/model.json"))
    assert not findings.demographics.filter(like="_n").isin([1, 2, 3, 4]).any(axis=None)


def test_a_planted_connection_replicates(discovery, new):
    found = replicate(discovery, new, page=True)
    assert list(new.read("replication")) == COLUMNS and not undescribed(new.folder.glob("*.tsv"))
    assert found.loc[[("pearson", *PLANTED), ("ec", *PLANTED)], "replicated"].all()
    pearson = found.loc["pearson"]
    untouched = [pair for pair in pearson.index if REGIONS[4] not in pair]
    assert not pearson.loc[untouched, "replicated"].any()
    # Both cohorts have the same true effect, so it must come out on the same scale.
    planted = found.loc[("ec", *PLANTED)]
    assert planted["effect"] == pytest.approx(planted["effect_discovery"], rel=0.4)

    oracle = planted_effect("group", "group[T.patient]")
    assert pearson.loc[PLANTED, "effect"] == pytest.approx(oracle, abs=0.01)
    edges = discovery.read("edges").set_index(COLUMNS[:3]).loc["pearson"]
    findings = pearson.loc[edges.index[edges["q"] <= 0.05]]
    assert len(findings) == pearson["q"].count() < len(pearson)
    assert np.allclose(findings["q"], multipletests(findings["p"], method="fdr_bh")[1], atol=1e-6)
    summary = new.read("replication_summary").iloc[0]
    assert summary["r"] == pytest.approx(pearson["effect"].corr(edges["effect"]), abs=1e-5)
    assert summary["p"] < 0.001 and summary["replicated"] == pearson["replicated"].sum()

    networks = new.read("replication_networks").set_index(COLUMNS[:3]).loc["pearson"]
    between = [(source, target) for source in REGIONS[:3] for target in REGIONS[3:6]]
    assert networks.loc[("Vis", "Cont"), "replicated"]
    assert not networks.loc[("Vis", "Default"), "replicated"]
    mean = pearson.loc[between, "effect"].mean()
    assert networks.loc[("Vis", "Cont"), "effect"] == pytest.approx(mean, abs=1e-5)

    page = page_of(new)
    assert (
        "manuscript.html" in page
        and "Its threshold holds here" in page
        and 'id="lacking"' not in page
    )
    own = discovery.read("metrics").query("metric == 'sensitivity'")["mean"].iloc[0]
    assert f"against {own:.2f} (" in page
    text = (new.folder / "manuscript.md").read_text()
    assert "Discovery: patient" in text and "Replication: patient" in text
    ages = [np.mean(table(seed)["age"][STAGE > 0]) for seed in (0, 1)]
    row = next(line for line in text.splitlines() if line.startswith("| Age"))
    assert row.index(f"{ages[0]:.1f} ±") < row.rindex(f"{ages[1]:.1f} ±")


def test_baselines_are_compared_with_the_model(discovery, new):
    replicate(discovery, new)
    compared = new.read("comparisons").set_index("model")
    assert list(compared.index) == BASELINES  # ec+ridge is transductive.
    scores = new.read("baselines").groupby("model")
    aucs = scores.apply(lambda rows: roc_auc_score(rows["truth"], rows["score"]))
    metrics = new.read("metrics").query("metric == 'auc'").set_index("model")["mean"]
    assert np.allclose(metrics[BASELINES], aucs[BASELINES], atol=1e-6)
    assert np.allclose(compared["auc_difference"], metrics["ecgcn-plus"] - aucs[BASELINES])
    assert aucs["tangent+ridge"] > 0.85 > aucs["demographics"]
    assert new.read("verdicts")["beats_demographics"].item()


@pytest.mark.parametrize("name", ["main", "stage", "severity"])
def test_saved_baselines_score_as_they_did_before_saving(
    discovery, tmp_path, cli, monkeypatch, name
):
    studies = []
    monkeypatch.setattr(
        prediction, "baselines_of", lambda s: studies.append(s) or baselines.baselines_of(s)
    )
    args = {
        "main": "tangent+ridge --covariates age --harmonize sex",
        "stage": "pearson+ridge --label-column stage --classes control mild severe",
        "severity": "cpm --outcome severity",
    }[name].split()
    discovery.describe(**table(0))
    call = ["--name", "again", "--permutations", 0, "--models", "multiview+ridge", "demographics"]
    assert discovery.group(*call, *args) == 0
    saved = Baselines.from_state(read_model(discovery.folder.with_name("again")).baselines)
    (study,) = studies
    assert list(saved.fitted) == ["demographics", args[0]]
    split = Split(np.arange(COUNT), study.target, study.seed)
    for model, fitted in saved.fitted.items():
        expected = study.models[model].fit_many(study.inputs, [split])[0].scores
        assert np.allclose(fitted.predict(study.inputs), expected, atol=1e-3), model


@pytest.mark.parametrize("stage", [np.random.default_rng(3).permutation(STAGE), 2 - STAGE])
def test_a_null_or_reversed_effect_does_not_replicate(discovery, new, stage):
    found = replicate(discovery, new, stage=stage)
    assert found["q"].count() and not found["replicated"].any()


def test_nothing_replicates_in_a_confounded_cohort(discovery, new):
    found = replicate(discovery, new, site=np.where(STAGE > 0, "clinic", "campus"), page=True)
    assert not found["replicated"].any()
    assert "because this cohort is confounded by site" in page_of(new)


@pytest.mark.parametrize("name", ["stage", "severity"])
def test_other_targets_replicate(discovery, new, name):
    planted = replicate(discovery, new, name, page=True).loc[("pearson", *PLANTED)]
    assert planted["replicated"]
    term = "stage[T.severe]" if name == "stage" else name
    # The app may also allow for a curve in age.
    assert planted["effect"] == pytest.approx(planted_effect(name, term), rel=0.1)
    assert "demographics" in new.read("comparisons")["model"].tolist()
    assert "Characteristics of both cohorts" in (new.folder / "manuscript.md").read_text()
    assert not replicate(discovery, new, name, 2 - STAGE)["replicated"].any()


def test_the_paired_test_is_delongs():
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.arange(300) % 3 == 0)
    shared = rng.normal(size=300)
    scores = stats.norm.cdf([x * truth + shared + rng.normal(size=300) for x in (1.2, 0.8)])
    wins = np.subtract(*(scores[:, truth, None] > scores[:, None, ~truth]).astype(float))
    variance = wins.mean(1).var(ddof=1) / truth.sum() + wins.mean(0).var(ddof=1) / (~truth).sum()
    found = difference(*scores, TwoGroups(truth.astype(int)), np.arange(300))
    assert found.mean == pytest.approx(wins.mean())
    assert found.sd == pytest.approx(np.sqrt(variance), rel=0.01)
    # Entering everyone twice, as a family, adds no information.
    twice = TwoGroups(np.tile(truth, 2).astype(int))
    assert difference(*np.tile(scores, 2), twice, np.arange(600) % 300).p == pytest.approx(found.p)


def test_the_paired_test_of_r_agrees_with_a_bootstrap():
    rng = np.random.default_rng(0)
    truth, shared, first, second = rng.normal(size=(4, 300))
    scores = np.array([truth + shared + first, 0.6 * truth + shared + second])
    resampled = [
        np.corrcoef(truth[x], scores[:, x])[0, 1:] for x in rng.integers(300, size=(999, 300))
    ]
    found = difference(*scores, Number(truth, "x", ()), np.arange(300))
    assert found.sd == pytest.approx(np.diff(resampled).std(), rel=0.1)


def test_the_maps_p_holds_its_rate_when_connections_move_together():
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, 100))
    design = Design.of(np.arange(40) % 2)
    p = []
    for _ in range(300):
        first, second = rng.normal(size=(2, 40, 3)) @ loadings + rng.normal(size=(2, 40, 100))
        discovered = first[1::2].mean(axis=0) - first[::2].mean(axis=0)
        p.append(_map_p(second, discovered - discovered.mean(), design))
    assert 0.02 < np.mean(np.less(p, 0.05)) < 0.09
