import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.confounds import Confounds, divides


def confounds(target, groups=None, **table):
    groups = np.arange(len(target)) if groups is None else groups
    return Confounds(target, pd.DataFrame(table, range(len(target))), groups)


def test_without_confounds_it_is_the_rank_sum_test():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    scores = rng.normal(size=400) + 0.25 * labels
    found = confounds(TwoGroups(labels)).test(scores, inflation=1)
    peer = stats.mannwhitneyu(scores[labels == 1], scores[labels == 0], alternative="greater")
    assert found.performance == pytest.approx(peer.statistic / labels.sum() / (1 - labels).sum())
    assert stats.norm.isf(found.p) == pytest.approx(stats.norm.isf(peer.pvalue), abs=0.03)


def test_with_a_strong_confound_it_agrees_with_logistic_regression():
    rng = np.random.default_rng(1)
    site = rng.integers(3, size=1500)
    labels = (rng.logistic(size=1500) < 2 * (site - 1)).astype(int)
    scores = stats.rankdata(rng.normal(size=1500) + site + 0.2 * labels)
    found = confounds(TwoGroups(labels), site=site.astype(str)).test(scores, inflation=1)
    peer = sm.Logit(labels, np.column_stack([scores / 1500, np.eye(3)[site]])).fit(disp=0)
    assert stats.norm.isf(found.p) == pytest.approx(peer.tvalues[0], abs=0.25)


@pytest.mark.parametrize("shape", ["line", "bend", "crossed", "families"])
@pytest.mark.parametrize("kind", [TwoGroups, SeveralGroups, Number])
def test_a_score_that_knows_only_the_confounds_is_seldom_significant(kind, shape):
    significant = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        age, sex, groups = rng.normal(size=120), rng.choice([-1, 1], 120), np.arange(120)
        cause = {"line": age, "bend": age**2 - 1, "crossed": age * sex, "families": 0 * age}[shape]
        latent, scores = 1.5 * cause + rng.normal(size=120), cause + 0.3 * rng.normal(size=120)
        if shape == "families":
            groups = np.arange(120) // 6
            latent, scores = latent[groups], scores[groups]
        if kind is Number:
            target = Number(latent)
        elif kind is TwoGroups:
            target = TwoGroups((latent > 0).astype(int))
        else:
            target = SeveralGroups(pd.qcut(latent, 3, labels=False), names=tuple("abc"))
            scores = np.column_stack([-scores, -np.abs(scores), scores])
        significant += confounds(target, groups, age=age, sex=sex).test(scores).p < 0.05
    assert significant <= 2


def test_two_variables_can_confound_together():
    rng = np.random.default_rng(0)
    age, motion, other = rng.normal(size=(3, 200))
    target = TwoGroups((age + motion > 0).astype(int))
    assert not confounds(target, age=age, other=other).culprits
    found = confounds(target, age=age, motion=motion, other=other).culprits
    assert sorted(found) == ["age", "motion"]


def test_a_number_that_is_one_for_each_site_is_confounded():
    site = np.arange(60) % 5
    assert confounds(Number(site**2.0), site=site.astype(str)).culprits == ["site"]


@given(st.integers(0, 999))
def test_unrelated_variables_confound_nothing(seed):
    rng = np.random.default_rng(seed)
    target = TwoGroups(np.arange(40) % 2)
    table = {name: rng.normal(size=40) for name in ("age", "motion", "volumes")}
    assert not confounds(target, site=rng.choice(list("abcd"), 40), **table).culprits


def test_a_variable_divides_by_its_values_or_by_who_has_one():
    target = TwoGroups(np.arange(12) % 2)
    ill = pd.Series(target.values == 1)
    assert divides(ill * 10.0 + np.arange(12) / 2, target)
    assert divides(pd.Series(1.0, ill.index).where(ill), target)
    assert not divides(pd.Series(np.arange(12.0)), target)
    assert not divides(pd.Series([1.0, 2.0, *[np.nan] * 10]), target)
