import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.evaluation.screening import Screened, _association, _coded, _kernel_test, screen

NOTHING = pd.DataFrame(index=range(120))
TARGET = TwoGroups(np.arange(120) % 2)


def test_the_kernel_test_agrees_with_drawn_sign_flips():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(80, 30)) / np.arange(1, 31)
    kernel = features @ features.T
    np.fill_diagonal(kernel, 0)
    column = rng.normal(size=80) + 0.3 * features[:, 0]
    flipped = rng.choice([-1, 1], (100_000, 80)) * column
    drawn = np.mean(np.vecdot(flipped @ kernel, flipped) >= column @ kernel @ column)
    assert drawn < 0.05
    assert _kernel_test(kernel, column[:, None]) == pytest.approx(drawn, rel=0.35)


def test_the_association_of_two_categories_is_pearsons_chi_square():
    column = pd.Series(np.random.default_rng(0).choice(list("abcd"), 120))
    peer = stats.chi2_contingency(pd.crosstab(column, TARGET.values), correction=False)
    assert _association(_coded(column), TARGET) == pytest.approx(peer.pvalue)


def test_a_score_that_sites_scale_differently_is_no_confound_once_the_site_is_found():
    taken = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        site = rng.permutation(np.arange(120) % 15)
        views = {"pearson": rng.normal(size=(15, 300))[site] + rng.normal(size=(120, 300))}
        score = pd.Series(2 * TARGET.values + rng.normal(size=15)[site] + rng.normal(size=120))
        assert screen([score], TARGET, NOTHING, views) == [Screened.CONFOUND]
        columns = [score, pd.Series(site.astype(str))]
        taken += screen(columns, TARGET, NOTHING, views)[0] is Screened.CONFOUND
    assert taken <= 3


@given(st.integers(0, 999), st.floats(0.01, 100), st.booleans())
def test_neither_units_nor_the_order_of_people_matter(seed, scale, numeric):
    rng = np.random.default_rng(seed)
    column = pd.Series(rng.normal(size=120))
    outcome = column.to_numpy() + 2 * rng.normal(size=120)
    target = Number(outcome) if numeric else TwoGroups((outcome > 0).astype(int))
    features = rng.normal(size=(120, 50)) + 0.2 * np.outer(column, rng.normal(size=50))
    order = rng.permutation(120)
    plain = screen([column], target, NOTHING, {"pearson": features})
    other = screen(
        [scale * column[order] + 7], target[order], NOTHING, {"pearson": features[order]}
    )
    assert plain == other
