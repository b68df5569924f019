"""The trust in a borrowed model, and ecgcn-plus with it as an offset."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logit

from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus import borrowing
from bids_ecgcn.models.plus.borrowing import Borrowing, Loan, Trust
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.store.saved_model import read_predictor
from tests.cohorts import inputs_of
from tests.studies import brains

TRAIN = np.arange(30)


def cohort(count, seed, kind=TwoGroups):
    ill = np.arange(count) % 2
    series = brains(count, volumes=100, seed=seed)
    for each, size in zip(series, 0.12 * ill, strict=True):
        each[:, 1:8:2] += size * each[:, 0:8:2]
    ages = np.random.default_rng(seed).uniform(20, 60, count)
    inputs = replace(inputs_of(series, pd.DataFrame({"age": ages})), neighbours_by=("age",))
    return inputs, kind(ill if kind is TwoGroups else ill.astype(float))


@pytest.fixture(scope="module", params=[TwoGroups, Number])
def study(request):
    theirs, target = cohort(200, 1, request.param)
    fitted = Plus(hidden=False).fit(theirs, Split(np.arange(200), target, 0))
    inputs, target = cohort(90, 2, request.param)
    loan = Loan(fitted, "theirs", request.param is TwoGroups, 1, True, np.zeros((1, 66)))
    return replace(inputs, borrowed=(loan,)), target


@pytest.mark.parametrize("r", [-0.3, 0.05, 0.4])
def test_the_weight_is_the_posterior_mean_that_numerical_integration_gives(r):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(50, 1))
    decisions = r * truth + 0.5 * rng.normal(size=(50, 1))
    trust = Trust.fit([Loan(None, "", False, 1, True, None)], decisions, truth[:, :0], truth, 50)
    seen = stats.pearsonr(decisions[:, 0], truth[:, 0]).statistic
    likelihood = stats.norm(seen, np.sqrt((1 - seen**2) / 48)).pdf
    grid = np.linspace(-2, 3, 5001)
    prior = stats.norm(decisions.std() / truth.std(), borrowing.SAME_TARGET_SD).pdf(grid)
    slab = borrowing.TRUSTED * prior * likelihood(grid) * (grid[1] - grid[0])
    total = slab.sum() + (1 - borrowing.TRUSTED) * likelihood(0)
    assert trust.probability.item() == pytest.approx(slab.sum() / total, rel=1e-6)
    assert trust.correlations.item() == pytest.approx(slab @ grid / total, rel=1e-6)


def held_out(model, inputs, target):
    return model.fit_many(inputs, [Split(TRAIN, target[TRAIN], 0, False)])[0].scores[30:]


def test_a_good_model_helps_and_two_copies_of_it_count_once(study):
    inputs, target = study
    model = Plus(hidden=False)
    both = held_out(model, inputs, target)
    alone = held_out(replace(model, borrows=False), inputs, target)
    assert target[np.arange(30, 90)].performance(both) > 0.03 + target[
        np.arange(30, 90)
    ].performance(alone)
    np.testing.assert_array_equal(alone, held_out(model, replace(inputs, borrowed=()), target))
    twice = held_out(model, replace(inputs, borrowed=inputs.borrowed * 2), target)
    np.testing.assert_allclose(twice, both, atol=1e-4)


def test_each_permutation_learns_its_own_trust(study):
    inputs, target = study
    rng = np.random.default_rng(0)
    labels = [target.values[TRAIN], *(rng.permutation(target.values[TRAIN]) for _ in range(4))]
    splits = [Split(TRAIN, replace(target, values=each), 0, False) for each in labels]
    model = Plus(hidden=False)
    quick = model.held_out_scores(inputs, splits)
    for scores, fit in zip(quick, model.fit_many(inputs, splits), strict=True):
        assert stats.spearmanr(scores, fit.scores[30:]).statistic > 0.97


def test_the_saved_form_scores_and_explains_as_the_folds_do(study):
    inputs, target = study
    split = Split(TRAIN, target[TRAIN], 0)
    (fit,) = Plus().fit_many(inputs, [split])
    fitted = read_predictor(Plus().fit(inputs, split).state())
    assert isinstance(fitted, Borrowing)
    new = replace(inputs, borrowed=())
    scores, gradients, _ = fitted.explain(new)
    np.testing.assert_allclose(scores, fit.scores, atol=1e-4)
    np.testing.assert_allclose(np.abs(gradients).mean(0), fit.explanation.mean_magnitude, rtol=2e-3)


def test_contributions_and_gradients_are_those_of_the_sum(study):
    """With the study's own weights at zero, the model is the borrowed one, rescaled."""
    inputs, target = study
    fitted = Plus(hidden=False).fit(inputs, Split(TRAIN, target[TRAIN], 0))
    silent = replace(fitted.own, weights=[0 * each for each in fitted.own.weights])
    ageless = replace(
        inputs, cohort=replace(inputs.cohort, phenotypes=inputs.cohort.phenotypes[[]])
    )
    ours = replace(fitted, own=silent).explain(ageless)
    theirs = inputs.borrowed[0].predictor.explain(ageless)
    logistic = isinstance(target, TwoGroups)
    slope = stats.linregress(*(logit(s[0]) if logistic else s[0] for s in (theirs, ours))).slope
    steeper = ours[0] * (1 - ours[0]) / theirs[0] / (1 - theirs[0]) if logistic else np.ones(90)
    np.testing.assert_allclose(ours[1], slope * steeper[:, None] * theirs[1], rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(ours[2], slope * theirs[2], rtol=1e-3, atol=1e-7)
