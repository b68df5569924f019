"""A user's own pipeline or scores get the verdict, and a fitted model can be read and saved."""

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from bids_ecgcn import (
    AnalysisWarning,
    Connectivity,
    ConnectomeClassifier,
    ConnectomeRegressor,
    GroupSettings,
    InputError,
    cross_validate,
    load_model,
    verdict,
)
from tests.cohorts import SOURCE, TARGET, people, planted

SERIES, LABELS = planted(36, 6, volumes=80)
SERIES = [each * (1 + n % 5) + 100 for n, each in enumerate(SERIES)]
SMALL = GroupSettings(folds=3, repeats=1, nprocs=1)


def nilearns(last):
    return make_pipeline(ConnectivityMeasure(vectorize=True, standardize=False), last)


def spreads(series):
    return np.array([each.std(axis=0) for each in series])


PIPELINES = {
    "ConnectivityMeasure+LogisticRegression": nilearns(LogisticRegression()),
    "FunctionTransformer+LogisticRegression": make_pipeline(
        FunctionTransformer(spreads), StandardScaler(), LogisticRegression()
    ),
    "Connectivity+LogisticRegression": make_pipeline(
        Connectivity("pearson", vectorize=True), LogisticRegression()
    ),
    "GridSearchCV": GridSearchCV(
        nilearns(LogisticRegression()), {"connectivitymeasure__kind": ["correlation"]}, cv=2
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_scores_as_it_does_by_hand_on_the_same_folds(name):
    pipeline = PIPELINES[name]
    found = cross_validate(SERIES, LABELS, models=[pipeline], settings=SMALL).predictions
    assert set(found["model"]) == {name}
    for _, fold in found.groupby("fold"):
        test = fold["participant_id"].to_numpy(int)
        train = np.setdiff1d(range(36), test)
        pipeline.fit([SERIES[n] for n in train], LABELS[train])
        expected = pipeline.predict_proba([SERIES[n] for n in test])[:, 1]
        np.testing.assert_allclose(fold["score"], expected, atol=1e-6)


def test_a_pipeline_takes_gaps_decisions_and_numbers():
    ragged = [each.copy() for each in SERIES]
    ragged[0][:9], ragged[1][:, 5] = np.nan, np.nan
    pipeline = make_pipeline(ConnectivityMeasure(kind="correlation", vectorize=True), Ridge())
    number = LABELS + np.linspace(0, 0.1, 36)
    assert cross_validate(ragged, number, models=pipeline, settings=SMALL).verdicts["r"][0] > 0.8
    pipeline.steps[-1] = ("ridge", RidgeClassifier())
    model = ConnectomeClassifier(pipeline).fit(ragged[:30], LABELS[:30])
    assert model.score(ragged[30:], LABELS[30:]) == 1


def test_a_pipeline_of_features_still_gets_tangents():
    pipeline = make_pipeline(FunctionTransformer(np.tanh), StandardScaler(), LogisticRegression())
    found = cross_validate(SERIES, LABELS, models=pipeline, settings=SMALL)
    assert found.verdicts["model"].tolist() == ["tangent+LogisticRegression"]


def confounded(seed, signal=0.0, count=300):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(20, 70, count), "site": rng.choice([1, 2, 3], count)})
    nuisance = (table["age"] - 45) / 15 + (table["site"] == 2)
    labels = (rng.random(count) < expit(nuisance)).astype(int)
    return 30 * (nuisance + rng.normal(size=count) + signal * labels), labels, table


def test_scores_that_know_only_the_confounds_are_not_shown():
    studies = [confounded(seed) for seed in range(20)]
    assert sum(verdict(*each).verdict == "shown" for each in studies) <= 1
    assert all(verdict(*each[:2]).verdict == "shown" for each in studies[:3])
    scores, labels, table = confounded(0, signal=1)
    found = verdict(scores, labels, table)
    assert found.verdict == "shown" and found.auc == pytest.approx(roc_auc_score(labels, scores))
    fixed = verdict(scores, labels, table, cross_validated=False)
    assert found.ci_low < fixed.ci_low and found.p_adjusted > fixed.p_adjusted
    assert verdict(scores, labels, table.assign(site=labels)).verdict == "confounded"


def test_scores_follow_the_sorted_labels_and_relatives_count_once():
    scores, labels, table = confounded(0, signal=1)
    names = np.where(labels, "autism", "control")
    expected = verdict(scores, labels, table)
    assert verdict(scores, names, table).auc == expected.auc
    assert verdict(np.c_[scores, -scores], names, table).auc == expected.auc
    with pytest.warns(AnalysisWarning, match="lower in autism"):
        assert verdict(-scores, names, table).verdict == "not shown"
    thrice = pd.concat([table.assign(participant_id=range(300))] * 3, ignore_index=True)
    repeated = verdict(np.tile(scores, 3), np.tile(labels, 3), thrice)
    assert repeated.ci_low == pytest.approx(expected.ci_low, abs=0.02)
    assert (
        repeated.p_adjusted
        > verdict(np.tile(scores, 3), np.tile(labels, 3), thrice[[*table]]).p_adjusted
    )
    assert verdict(scores + 0.5, table["age"]).r > 0.5


@pytest.mark.parametrize(
    ("scores", "message"),
    [([0.1] * 5, "Expected 5 labels"), (["a"] * 36, "must be numbers"), ([np.nan] * 36, "missing")],
)
def test_unusable_scores_are_refused(scores, message):
    with pytest.raises(InputError, match=message):
        verdict(scores, LABELS)


@pytest.mark.parametrize("names", [("control", "patient"), ("control", "autism"), (False, True)])
def test_a_fitted_model_has_decisions_and_a_pattern_and_is_saved_whole(names, tmp_path):
    labels = np.array(names)[LABELS]
    table = people(36)
    model = ConnectomeClassifier(n_jobs=1).fit(SERIES, labels, table)
    decisions = model.decision_function(SERIES, table)
    shares = model.predict_proba(SERIES, table)[:, 1]
    np.testing.assert_allclose(expit(decisions), shares, atol=1e-9)
    edge = [np.corrcoef(each[:, SOURCE], each[:, TARGET])[0, 1] for each in SERIES]
    expected = np.corrcoef(edge, shares)[0, 1]
    assert model.pattern_.iloc[SOURCE, TARGET] == pytest.approx(expected, abs=1e-3)

    model.save(tmp_path / "one")
    load_model(tmp_path / "one").save(tmp_path / "two")
    loaded = load_model(tmp_path / "two")
    np.testing.assert_array_equal(loaded.predict(SERIES, table), model.predict(SERIES, table))
    np.testing.assert_allclose(loaded.decision_function(SERIES, table), decisions, atol=1e-6)
    pd.testing.assert_frame_equal(loaded.pattern_, model.pattern_)


def test_saving_replaces_no_other_model_and_the_commands_refuse_it(tmp_path, cli, capsys):
    number = LABELS + np.linspace(0, 1, 36)
    model = ConnectomeRegressor("multiview+ridge").fit(SERIES, number)
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        load_model(tmp_path / "model").predict(SERIES), model.predict(SERIES)
    )
    with pytest.raises(InputError, match="holds another model"):
        model.fit(SERIES, -number).save(tmp_path / "model")
    with pytest.raises(InputError, match=r"joblib\.dump"):
        ConnectomeRegressor("pearson+ridge").fit(SERIES, number).save(tmp_path / "other")
    assert cli(tmp_path, tmp_path / "out", "group", "--model", tmp_path / "model") == 2
    assert "fitted in Python" in capsys.readouterr().err
