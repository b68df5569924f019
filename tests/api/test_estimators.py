"""The classifier and the regressor, as scikit-learn's users use them."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeClassifier

from bids_ecgcn import (
    AnalysisWarning,
    Connectivity,
    ConnectomeClassifier,
    ConnectomeRegressor,
    GroupSettings,
    InputError,
)
from tests.cohorts import people, planted

SERIES, LABELS = planted(30, 6, volumes=60)
TABLE = people(30).assign(age=20.0 + 9 * LABELS + np.arange(30), site=list("abb") * 10)
EPOCHS = GroupSettings(
    epochs=30, brainnetcnn_epochs=1, lstm_epochs=1, cgcn_epochs=1, clip_frames=20, lstm_window=20
)
QUICK = {"n_jobs": 1, "settings": EPOCHS}


def graded(strengths, seed=0):
    series = np.random.default_rng(seed).normal(size=(len(strengths), 150, 5))
    series[:, :, 1] += np.reshape(strengths, (-1, 1)) * series[:, :, 0]
    return series


@pytest.mark.parametrize(
    "model",
    [
        *("ecgcn-plus", "tangent+ridge", "granger+lasso+svm", "pearson+mlp", "demographics"),
        *("pearson+brainnetcnn", "lstm-dg", "cgcn", LogisticRegression(), SVC()),
    ],
    ids=str,
)
def test_an_inductive_model_keeps_no_series_and_scores_each_person_alone(model):
    long = planted(16, 6, volumes=240)[0]
    short, fitted = (
        ConnectomeClassifier(model, **QUICK).fit(each, LABELS[:16], TABLE[:16])
        for each in ([series[:60] for series in long], long)
    )
    kept = pickle.dumps(fitted)
    assert len(kept) - len(pickle.dumps(short)) < 16 * 180 * 6 * 4 / 10
    scores = pickle.loads(kept).predict_proba(SERIES[16:], TABLE[16:])
    np.testing.assert_array_equal(scores, fitted.predict_proba(SERIES[16:], TABLE[16:]))
    np.testing.assert_allclose(fitted.predict_proba(SERIES[-1:], TABLE[-1:]), scores[-1:], 0, 1e-5)


def test_a_transductive_model_pickles_with_its_training_set():
    fitted = ConnectomeClassifier("ecgcn", **QUICK).fit(SERIES[:20], LABELS[:20], TABLE[:20])
    scores = pickle.loads(pickle.dumps(fitted)).predict_proba(SERIES[20:], TABLE[20:])
    np.testing.assert_array_equal(scores, fitted.predict_proba(SERIES[20:], TABLE[20:]))
    assert roc_auc_score(LABELS[20:], scores[:, 1]) > 0.9


@pytest.mark.parametrize(
    "model",
    [
        "pearson+ridge",
        "ecgcn",
        LogisticRegression(max_iter=200),
        SVC(decision_function_shape="ovo"),
    ],
    ids=str,
)
def test_three_classes(model):
    codes = np.arange(45) % 3
    series, names = graded(codes - 1), np.array(["c", "a", "b"])[codes]
    fitted = ConnectomeClassifier(model, **QUICK).fit(series[:36], names[:36])
    assert fitted.classes_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(fitted.predict_proba(series[36:]).sum(axis=1), 1, atol=1e-6)
    assert fitted.score(series[36:], names[36:]) > 0.85


@pytest.mark.parametrize("model", ["tangent+ridge", "ecgcn", "cpm", Ridge(0.01)], ids=str)
def test_a_number_is_predicted_in_its_units(model):
    strengths = np.random.default_rng(1).uniform(-1, 1, 50)
    series, iq = graded(strengths), 100 + 15 * strengths
    fitted = ConnectomeRegressor(model, **QUICK).fit(series[:38], iq[:38])
    assert fitted.score(series[38:], iq[38:]) > 0.5


@pytest.mark.parametrize("measure", ["pearson", "tangent"])
def test_an_estimator_gives_what_a_pipeline_would(measure):
    steps = Connectivity(measure, vectorize=True), StandardScaler(with_std=False)
    for wrapper, estimator, method in (
        (ConnectomeClassifier, LogisticRegression(tol=1e-8), "predict_proba"),
        (ConnectomeRegressor, Ridge(), "predict"),
    ):
        ours, theirs = (
            getattr(each.fit(SERIES[:20], LABELS[:20]), method)(SERIES[20:])
            for each in (wrapper(estimator, measure=measure), make_pipeline(*steps, estimator))
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_random_state_seeds_an_estimator_that_has_none():
    series, labels = planted(40, 6, effect=0)

    def scores(seed):
        fitted = ConnectomeClassifier(ExtraTreeClassifier(), random_state=seed, n_jobs=-1)
        return fitted.fit(series[:20], labels[:20]).predict(series[20:]).tolist()

    assert scores(1) == scores(1) != scores(2)


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (ConnectomeClassifier(), {"ec_alpha": [0.1, 0.3]}),
        (ConnectomeClassifier(LogisticRegression()), {"model__C": [0.01, 100]}),
        (ConnectomeClassifier(RidgeClassifier()), {"measure": ["pearson", "granger"]}),
    ],
)
def test_parameters_take_effect_in_a_grid_search(estimator, grid):
    search = GridSearchCV(estimator, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    first, second = search.fit(SERIES, LABELS).cv_results_["mean_test_score"]
    assert first != second


def test_parameters_and_settings_combine_unless_they_conflict():
    settings = GroupSettings(ec_alpha=0.2, random_seed=4, folds=3)
    estimator = ConnectomeClassifier("pearson+ridge", settings, ec_alpha=0.2, inner_folds=7)
    found = estimator.fit(SERIES, LABELS).settings_
    assert (found.ec_alpha, found.random_seed, found.inner_folds) == (0.2, 4, 7)
    for conflict in ({"ec_alpha": GroupSettings.ec_alpha}, {"random_state": 0}):
        with pytest.raises(InputError, match="in one place"):
            ConnectomeClassifier("pearson+ridge", settings, **conflict).fit(SERIES, LABELS)
    with pytest.warns(AnalysisWarning, match="settings.models does not choose"):
        ConnectomeClassifier("pearson+ridge", GroupSettings(models="ecgcn")).fit(SERIES, LABELS)
    with pytest.warns(AnalysisWarning, match="Not used by these models: `epochs`"):
        ConnectomeClassifier("pearson+ridge", epochs=5).fit(SERIES, LABELS)
    with pytest.raises(InputError, match="`hidden` would not change ecgcn-plus"):
        ConnectomeClassifier(hidden=5).fit(SERIES, LABELS)
    with pytest.raises(TypeError, match="no parameter alpha"):
        ConnectomeClassifier(alpha=1)


def test_phenotypes_pass_through_cross_validation():
    estimator, folds = ConnectomeClassifier("demographics"), KFold(3, shuffle=True, random_state=0)
    expected, accuracies, series = np.empty((30, 2)), [], np.array(SERIES)
    for train, test in folds.split(series):
        estimator.fit(series[train], LABELS[train], TABLE.iloc[train])
        expected[test] = estimator.predict_proba(series[test], TABLE.iloc[test])
        accuracies.append(np.mean(expected[test].argmax(axis=1) == LABELS[test]))
    assert expected.std() > 0.1
    frame = TABLE.assign(series=SERIES)
    found = cross_val_predict(estimator, frame, LABELS, cv=folds, method="predict_proba")
    np.testing.assert_array_equal(found, expected)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_score(estimator, SERIES, LABELS, cv=folds, params={"phenotypes": TABLE})
        search = GridSearchCV(estimator, {"inner_folds": [2]}, cv=folds)
        search.fit(SERIES, LABELS, phenotypes=TABLE)
    assert routed.tolist() == accuracies
    assert search.best_score_ == pytest.approx(np.mean(accuracies))


def test_new_people_are_read_in_the_training_sets_terms():
    fitted = ConnectomeClassifier("pearson+ridge", harmonize="site").fit(SERIES, LABELS, TABLE)
    scores, new = fitted.predict_proba(SERIES[:1], TABLE[:1]), TABLE[:1]
    np.testing.assert_array_equal(fitted.predict_proba(SERIES[:1], new.assign(site="A")), scores)
    with pytest.warns(AnalysisWarning, match="nobody whose site is z"):
        assert fitted.predict_proba(SERIES[:1], new.assign(site="z"))[0, 0] != scores[0, 0]


def test_the_outcome_among_the_phenotypes_is_withheld():
    frame = TABLE.assign(series=SERIES)
    fitted = ConnectomeRegressor("demographics").fit(frame, TABLE["age"].to_numpy("float32"))
    np.testing.assert_array_equal(fitted.predict(frame), fitted.predict(frame.assign(age=99)))


@pytest.mark.parametrize("model", ["pearson+ridge", "pearson+gcn", LogisticRegression()], ids=str)
def test_own_features_are_learnt_from(model):
    series, labels = planted(40, 6, effect=0)
    thickness = labels + np.random.default_rng(0).normal(0, 0.6, 40)
    frame = pd.DataFrame({"series": series, "thickness": thickness})
    fitted = ConnectomeClassifier(model, features=["thickness"], **QUICK)
    fitted.fit(frame[:28], labels[:28])
    assert roc_auc_score(labels[28:], fitted.predict_proba(frame[28:])[:, 1]) > 0.8
    with pytest.raises(InputError, match="lacks thickness"):
        fitted.predict(series[28:])


def test_atlases_are_matched_by_name():
    both = [{"fine": each, "coarse": each[:, :4] + each[:, 2:]} for each in SERIES]
    fitted = ConnectomeClassifier().fit(both[:20], LABELS[:20])
    scores = fitted.predict_proba(both[20:])
    assert roc_auc_score(LABELS[20:], scores[:, 1]) > 0.9
    turned = [dict(reversed(each.items())) for each in both[20:]]
    np.testing.assert_array_equal(fitted.predict_proba(turned), scores)
    with pytest.raises(InputError, match="no series in fine, coarse"):
        fitted.predict(SERIES)


def test_groups_keep_relatives_out_of_each_others_tuning():
    """Relatives look alike and share a label, which says nothing of anybody else."""
    rng = np.random.default_rng(0)
    mixing = np.repeat(rng.normal(size=(20, 10, 10)), 2, axis=0)
    series, family = rng.normal(size=(40, 100, 10)) @ mixing, np.arange(40) // 2
    new = rng.normal(size=(20, 100, 10)) @ rng.normal(size=(20, 10, 10))
    apart, together = (
        ConnectomeClassifier("pearson+ridge").fit(series, family % 2, groups=each)
        for each in (None, family)
    )
    assert together.predict_proba(new)[:, 1].std() < apart.predict_proba(new)[:, 1].std() / 2


def test_an_estimator_is_built_around_a_fitted_model():
    trained = ConnectomeClassifier(harmonize="site").fit(SERIES, LABELS, TABLE)
    schema = replace(trained.schema_, regions={"Test": list("ABCDEF")})
    built = ConnectomeClassifier._from_fitted(trained.fitted_, ["HC", "AD"], schema)
    scores = trained.predict_proba(SERIES, TABLE)
    np.testing.assert_array_equal(built.predict_proba(SERIES, TABLE), scores[:, ::-1])
    assert (built.predict(SERIES, TABLE) == "AD").tolist() == (scores[:, 1] > 0.5).tolist()
    with pytest.warns(AnalysisWarning, match="lacks age, sex, site"):
        assert roc_auc_score(LABELS, built.predict_proba(SERIES)[:, 0]) > 0.9
    with pytest.raises(InputError, match="same order"):
        built.predict([pd.DataFrame(SERIES[0], columns=list("BACDEF"))], TABLE[:1])
