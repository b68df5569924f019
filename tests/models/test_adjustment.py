import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

from bids_ecgcn.models.adjustment import Adjustment, Term
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.settings.model import AdjustmentSettings
from tests.cohorts import inputs_of, people, planted, split_of

BY_SITE = AdjustmentSettings(harmonize="site")


def test_covariates_are_removed_as_by_least_squares():
    table = people(50)
    values = np.random.default_rng(0).normal(size=(50, 3)) + table[["age"]].to_numpy() / 9
    fitted = Adjustment.fit(values, table, AdjustmentSettings(covariates=("age", "sex")))
    for feature, found in zip(values.T, fitted(values, table).T, strict=True):
        expected = smf.ols("y ~ age + sex", table.assign(y=feature)).fit().resid
        np.testing.assert_allclose(found, expected, atol=1e-5)


def two_sites(subjects, seed):
    effects = np.random.default_rng(99).normal(size=200)
    second = np.arange(subjects)[:, None] % 2
    noise = np.random.default_rng(seed).normal(size=(subjects, 200))
    table = pd.DataFrame({"site": np.where(second[:, 0], "B", "A")})
    return (noise * (1 + second) + effects * second).astype(np.float32), table


def test_combat_aligns_the_sites_of_people_that_it_has_not_seen():
    values, table = two_sites(2000, 1)
    adjusted = Adjustment.fit(*two_sites(400, 0), BY_SITE)(values, table)
    first, second = adjusted[::2], adjusted[1::2]
    assert np.abs(first.mean(axis=0) - second.mean(axis=0)).mean() < 0.2
    assert first.std() == pytest.approx(second.std(), rel=0.03)


@pytest.mark.parametrize("site", ["C", None])
def test_an_unknown_site_is_only_centred_and_missing_stays_missing(site):
    values, table = two_sites(40, 0)
    new = np.where(np.arange(200) == 3, np.nan, values[:1])
    found = Adjustment.fit(values, table, BY_SITE)(new, pd.DataFrame({"site": [site]}))
    np.testing.assert_allclose(found, new - values.mean(axis=0), atol=1e-5)


def test_a_term_forgets_rare_categories_and_does_not_extrapolate():
    assert Term.of(pd.Series([*"aaaaabbbbbcccc"], name="x")).levels == ("a", "b")
    assert Term.of(pd.Series([0.0] * 20 + [1.0] * 4, name="x")) is None
    term = Term.of(pd.Series([0.0, 20] * 5, name="x"), sds=2)
    found = term(pd.DataFrame({"x": [0, 99, np.nan]}))
    np.testing.assert_allclose(found, [[0.75, 0.25], [0, 1], [0.5, 0.5]])


@pytest.mark.parametrize("name", ["ecgcn-plus", "tangent+ridge", "pearson+svm"])
@pytest.mark.parametrize("settings", [{"harmonize": "site"}, {"covariates": ("site",)}])
@pytest.mark.slow
def test_a_model_can_no_longer_read_the_diagnosis_off_the_site(name, settings):
    series, site = planted(240, 6, effect=1)
    labels = site ^ (np.arange(240) % 8 == 0)
    table, split = (
        pd.DataFrame({"site": site.astype(str)}),
        split_of(np.arange(120), labels[:120], 0),
    )
    before, after = (
        model_named(name).fit_many(inputs_of(series, table, **each), [split])[0].scores[120:]
        for each in ({}, settings)
    )
    assert roc_auc_score(labels[120:], before) > 0.8
    assert roc_auc_score(labels[120:], after) < 0.65
