import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.svm import SVC

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, KernelRidge, left_out_decisions
from bids_ecgcn.models.linear import Ridge as OurRidge
from bids_ecgcn.models.linear import Svm
from bids_ecgcn.models.selection import select
from tests.cohorts import inputs_of, planted, split_of

TRAIN = np.arange(30)


@pytest.fixture(scope="module")
def cohort():
    series, labels = planted(40, 12, effect=0.2)
    return series, split_of(TRAIN, labels[TRAIN], 0)


def logit(p):
    return np.log(p / (1 - p))


@pytest.mark.parametrize("svm", [False, True])
def test_same_direction_as_scikit_learn(cohort, svm):
    series, split = cohort
    inputs = inputs_of(series)
    (fit,) = (Svm if svm else OurRidge)("pearson").fit_many(inputs, [split])
    x = OurRidge("pearson").features(inputs)(TRAIN).values.astype(float)
    x /= np.sqrt((x[TRAIN] ** 2).sum(axis=1).mean())
    peer = (
        SVC(kernel="linear", C=fit.chosen["svm_cost"])
        if svm
        else Ridge(fit.chosen["ridge_penalty"])
    )
    decisions = x @ peer.fit(x[TRAIN], split.target.values).coef_.ravel()
    assert np.corrcoef(logit(fit.scores), decisions)[0, 1] > 0.9999


@pytest.mark.parametrize("family", [1, 3])
def test_leaving_out_equals_refitting(family):
    rng = np.random.default_rng(0)
    x, truth, groups = (
        rng.normal(size=(15, 40)) / 6,
        rng.normal(size=(15, 2)),
        np.arange(15) // family,
    )
    x -= x.mean(axis=0)
    ridge = KernelRidge.of(x @ x.T, groups)
    errors = ridge.errors(ridge.duals(truth))[4]
    peer = Ridge(RIDGE_PENALTIES[4])
    refitted = cross_val_predict(peer, x, truth, groups=groups, cv=LeaveOneGroupOut())
    others = np.array([truth[groups != group].mean(axis=0) for group in groups])
    decisions = left_out_decisions(truth, errors, groups)
    np.testing.assert_allclose(decisions + others, refitted, atol=1e-4)


def test_relevance_equals_finite_differences(cohort):
    series, split = cohort
    inputs, model = inputs_of(series), OurRidge("pearson", lasso=True)
    (fit,) = model.fit_many(inputs, [split])
    edge = fit.explanation.strongest[3, 0]
    inputs.block("pearson").values.setflags(write=True)
    inputs.block("pearson").values[33, edge] += 1e-3
    change = model.fit_many(inputs, [split])[0].scores[33] - fit.scores[33]
    spread = inputs.block("pearson").values[TRAIN, edge].std()
    assert fit.explanation.held_out[3, 0] == pytest.approx(change / 1e-3 * spread, rel=0.01)


def test_a_fixed_penalty_is_scikit_learns(cohort):
    series, split = cohort
    inputs = inputs_of(series, lasso_alpha=0.003)
    selection = select(inputs, OurRidge("pearson").features(inputs)(TRAIN), split)
    x = inputs.block("pearson").values.astype(float)
    expected = Lasso(0.003, tol=1e-9, max_iter=10**5).fit(x[TRAIN], split.target.values).coef_
    np.testing.assert_array_equal(selection.columns, np.flatnonzero(expected))
    np.testing.assert_allclose(selection.coefficients, expected[selection.columns], atol=0.01)
    fit, _, columns = selection.inner[0]
    inner = Lasso(0.003, tol=1e-9, max_iter=10**5).fit(x[fit], split.target.values[fit]).coef_
    np.testing.assert_array_equal(columns, np.flatnonzero(inner))


def test_calibration_recovers_a_slope_and_never_turns_a_model_round():
    rng = np.random.default_rng(0)
    decisions = rng.normal(size=5000)
    labels = (rng.logistic(size=5000) < 2 * decisions - 1).astype(int)
    link = TwoGroups(labels).calibrate(decisions[:, None])
    assert (link.slope, *link.intercept) == pytest.approx((2, -1), abs=0.15)
    assert 0 < TwoGroups(labels).calibrate(-decisions[:, None]).slope < 0.02


def test_selection_among_many_more_edges_than_candidates_is_optimal():
    series, labels = planted(60, 40, effect=0.2)
    inputs = inputs_of(series, lasso_alpha=0.002)
    features = OurRidge("pearson").features(inputs)(TRAIN)
    selection = select(inputs, features, split_of(TRAIN, labels[TRAIN], 0))
    peer = Lasso(0.002, tol=1e-9, max_iter=10**6).fit(
        features.values[TRAIN].astype(float), labels[TRAIN]
    )
    weights = np.zeros(780)
    weights[selection.columns] = selection.coefficients
    assert len(selection.columns) > 20
    np.testing.assert_allclose(weights, peer.coef_, atol=0.02)
