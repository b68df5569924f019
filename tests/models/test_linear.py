import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.svm import SVC

from bids_ecgcn.models.base import Split
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, KernelRidge, calibrate
from bids_ecgcn.models.linear import Linear
from bids_ecgcn.models.selection import select
from tests.cohorts import inputs_of, planted

TRAIN = np.arange(30)


@pytest.fixture(scope="module")
def cohort():
    series, labels = planted(40, 12, effect=0.2)
    return series, Split(TRAIN, labels[TRAIN], 0)


def logit(p):
    return np.log(p / (1 - p))


@pytest.mark.parametrize("svm", [False, True])
def test_same_direction_as_scikit_learn(cohort, svm):
    series, split = cohort
    inputs = inputs_of(series)
    (fit,) = Linear("pearson", svm=svm).fit(inputs, [split])
    x = inputs.features("pearson")(TRAIN).values.astype(float)
    x /= np.sqrt((x[TRAIN] ** 2).sum(axis=1).mean())
    peer = (
        SVC(kernel="linear", C=fit.chosen["svm_cost"])
        if svm
        else Ridge(fit.chosen["ridge_penalty"])
    )
    decisions = x @ peer.fit(x[TRAIN], split.labels).coef_.ravel()
    assert np.corrcoef(logit(fit.scores), decisions)[0, 1] > 0.9999


def test_leave_one_out_equals_refitting():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(15, 40)) / 6, np.arange(15) % 2
    x -= x.mean(axis=0)
    best, _, decisions = KernelRidge.of(x @ x.T).leave_one_out(labels)
    refitted = cross_val_predict(Ridge(RIDGE_PENALTIES[best]), x, labels, cv=LeaveOneOut())
    np.testing.assert_allclose(decisions + (labels.sum() - labels) / 14, refitted, atol=1e-4)


def test_relevance_equals_finite_differences(cohort):
    series, split = cohort
    inputs, model = inputs_of(series), Linear("pearson", lasso=True)
    (fit,) = model.fit(inputs, [split])
    inputs.values("pearson")[33, fit.explanation.features[0]] += 1e-3
    change = model.fit(inputs, [split])[0].scores[33] - fit.scores[33]
    spread = inputs.values("pearson")[TRAIN, fit.explanation.features[0]].std()
    assert fit.explanation.held_out[3, 0] == pytest.approx(change / 1e-3 * spread, rel=0.01)


def test_a_fixed_penalty_is_scikit_learns(cohort):
    series, split = cohort
    inputs = inputs_of(series, lasso_alpha=0.003)
    selection = select(inputs, inputs.features("pearson")(TRAIN), split)
    x = inputs.values("pearson").astype(float)
    expected = Lasso(0.003, tol=1e-9, max_iter=10**5).fit(x[TRAIN], split.labels).coef_
    np.testing.assert_array_equal(selection.columns, np.flatnonzero(expected))
    np.testing.assert_allclose(selection.coefficients, expected[selection.columns], atol=0.01)
    fit, _, columns = selection.inner[0]
    inner = Lasso(0.003, tol=1e-9, max_iter=10**5).fit(x[fit], split.labels[fit]).coef_
    np.testing.assert_array_equal(columns, np.flatnonzero(inner))


def test_calibration_recovers_a_slope_and_never_turns_a_model_round():
    rng = np.random.default_rng(0)
    decisions = rng.normal(size=5000)
    labels = (rng.logistic(size=5000) < 2 * decisions - 1).astype(int)
    assert calibrate(decisions, labels) == pytest.approx((2, -1), abs=0.15)
    assert 0 < calibrate(-decisions, labels)[0] < 0.02


def test_selection_among_many_more_edges_than_candidates_is_optimal():
    series, labels = planted(60, 40, effect=0.2)
    inputs = inputs_of(series, lasso_alpha=0.002)
    features = inputs.features("pearson")(TRAIN)
    selection = select(inputs, features, Split(TRAIN, labels[TRAIN], 0))
    peer = Lasso(0.002, tol=1e-9, max_iter=10**6).fit(
        features.values[TRAIN].astype(float), labels[TRAIN]
    )
    weights = np.zeros(780)
    weights[selection.columns] = selection.coefficients
    assert len(selection.columns) > 20
    np.testing.assert_allclose(weights, peer.coef_, atol=0.02)
