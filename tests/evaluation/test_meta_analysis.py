import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

from bids_ecgcn.evaluation.meta_analysis import pool_tests, random_effects


@pytest.mark.parametrize("cohorts", [2, 3, 12])
def test_the_estimates_are_those_of_statsmodels(cohorts):
    rng = np.random.default_rng(cohorts)
    errors = rng.uniform(0.02, 0.2, (cohorts + 1, 40))
    effects = rng.normal(0.1, errors + rng.uniform(0, 0.2, 40))
    effects[0, ::2] = np.nan
    for own, error, found in zip(
        effects.T, errors.T, random_effects(effects, errors).itertuples(), strict=True
    ):
        known = np.isfinite(own)
        expected = combine_effects(own[known], error[known] ** 2)
        assert found.effect == pytest.approx(expected.mean_effect_re, rel=1e-4)
        assert found.se == pytest.approx(expected.sd_eff_w_re, rel=1e-4)
        assert found.i2 == pytest.approx(max(expected.i2, 0))


def t_tests(rng, people, effect, count):
    cases, controls = rng.normal(size=(2, people // 2, count))
    test = stats.ttest_ind(cases + effect, controls)
    difference = effect + cases.mean(axis=0) - controls.mean(axis=0)
    columns = {"effect": difference, "se": difference / test.statistic, "p": test.pvalue}
    return pd.DataFrame({"measure": "pearson", "source": np.arange(count), "target": 0, **columns})


@pytest.mark.parametrize("sizes", [(10, 10), (10, 12, 60), (10,) * 8])
def test_small_cohorts_hold_the_error_rate_far_into_the_tail(sizes):
    rng = np.random.default_rng(0)
    pooled = pool_tests([t_tests(rng, n, 0, 50_000) for n in sizes], sizes)
    assert 0.02 < np.mean(pooled["p"] < 0.05) < 0.052
    assert np.mean(pooled["p"] < 0.001) < 0.0013


def test_rows_are_matched_by_name_and_need_two_cohorts():
    rng = np.random.default_rng(0)
    one, two, three = (t_tests(rng, 40, 1, 10) for _ in range(3))
    pooled = pool_tests([one, two[:8][::-1], three[:5]], [40] * 3).sort_values("source")
    assert pooled["cohorts"].tolist() == [3] * 5 + [2] * 3
    assert (pooled["q"] < 0.05).all()
    expected = combine_effects(*np.array([[x.effect[6], x.se[6] ** 2] for x in (one, two)]).T)
    assert pooled["effect"].iloc[6] == pytest.approx(expected.mean_effect_re, rel=1e-4)
