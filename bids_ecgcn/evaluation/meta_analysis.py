"""Random-effects meta-analysis of many effects at once, each from a few cohorts.

The variance between cohorts is Paule and Mandel's (1982), and I² is Higgins and Thompson's (2002).
The estimates are those of statsmodels' `combine_effects`, which takes one effect at a time.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array

PLACE = ["measure", "source", "target"]
MOST_STEPS = 100
TOLERANCE = 1e-9  # Of Cochran's Q
LEAST_P = 1e-300


def random_effects(effects: Array, errors: Array) -> pd.DataFrame:
    """`effect`, `se` and `i2` for each column of (cohort, effect) arrays. NaN is skipped."""
    known = np.isfinite(effects) & (errors > 0)
    effects = np.where(known, effects, 0).astype(float)
    variances = np.where(known, errors, np.inf).astype(float) ** 2
    freedom = known.sum(axis=0) - 1
    between = np.zeros(effects.shape[1])
    cochran = []
    # Q is convex and falls as the variance grows, so Newton's method from 0 never overshoots.
    for _ in range(MOST_STEPS):
        weights = 1 / (variances + between)
        mean = np.average(effects, axis=0, weights=weights)
        squares = weights * (effects - mean) ** 2
        cochran.append(squares.sum(axis=0))
        excess = cochran[-1] - freedom
        rising = excess > TOLERANCE
        if not rising.any():
            break
        between[rising] += excess[rising] / (weights * squares).sum(axis=0)[rising]
    i2 = 1 - freedom / np.maximum(cochran[0], np.maximum(freedom, TOLERANCE))
    return pd.DataFrame({"effect": mean, "se": weights.sum(axis=0) ** -0.5, "i2": i2})


def pool_tests(tables: Sequence[pd.DataFrame], sizes: Sequence[int]) -> pd.DataFrame:
    """Pool the rows that two or more cohorts' tables have, in order of p.

    Each table has the columns of `PLACE`, `effect`, `se` and `p`. A small cohort's standard errors
    are themselves uncertain, which the pooled z ignores. So p is the larger of that z's and of
    Stouffer's weighted combination of the cohorts' own p values, which allow for it.
    """
    indexed = [table[table["se"] > 0].set_index(PLACE) for table in tables]
    places = indexed[0].index.append([each.index for each in indexed[1:]])
    places = places[places.duplicated()].unique()
    columns = [each.reindex(places)[["effect", "se", "p"]].to_numpy(float) for each in indexed]
    effects, errors, own_p = np.array(columns).transpose(2, 0, 1)
    pooled = random_effects(effects, errors)
    weights = np.sqrt(sizes)[:, None] * np.isfinite(effects)
    own_z = np.sign(effects) * stats.norm.isf(own_p.clip(LEAST_P) / 2)
    stouffer = np.nansum(weights * own_z, axis=0) / np.linalg.norm(weights, axis=0)
    z = np.minimum(pooled["effect"].abs() / pooled["se"], np.sign(pooled["effect"]) * stouffer)
    p = 2 * stats.norm.sf(z.clip(0))
    pooled.insert(2, "p", p)
    pooled.insert(3, "q", stats.false_discovery_control(p) if len(p) else p)
    table = places.to_frame(index=False).join(pooled).assign(cohorts=(weights > 0).sum(axis=0))
    return table.sort_values("p", kind="stable", ignore_index=True)
