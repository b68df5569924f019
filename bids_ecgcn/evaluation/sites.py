"""Performance within each site, and the sites at which the threshold is far off."""

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.comparisons import holm
from bids_ecgcn.evaluation.metrics import LEVEL

# Of the predictions, beyond a group's fair share. With two groups, 0.2 is a gap of 0.4 between
# sensitivity and specificity.
FAR_IN_SHARE = 0.2
FAR_IN_SDS = 0.5  # Of a number, over all sites
FEWEST = 5


def by_site(scores: Array, target: Target, sites: pd.Series) -> pd.DataFrame:
    """sites.tsv without its `model`. Everything has a row per person."""
    rows, leanings = [], []
    for site, members in sites.groupby(sites).indices.items():
        own = target[members]
        rows.append({"site": site, **_counts(own), **own.metrics(scores[members])})
        if isinstance(own, Groups):
            leanings.append(_favoured_group(scores[members], own))
        else:
            leanings.append(_offset(scores[members] - own.values, target.values.std()))
    clear = holm(np.array([p for _, p in leanings])) < 1 - LEVEL
    leans_to = pd.Series([side for side, _ in leanings], dtype="str").where(clear)
    return pd.DataFrame(rows).assign(leans_to=leans_to)


def _counts(target: Target) -> dict[str, int]:
    if isinstance(target, TwoGroups):
        return {"cases": target.sizes[1], "controls": target.sizes[0]}
    return {"people": target.headcount}


def _favoured_group(scores: Array, target: Groups) -> tuple[str | None, float]:
    """The group that is predicted far too often, if any, and the p-value of that.

    Every true group counts alike, so a site is not blamed for having many cases.
    """
    count, present = len(target.names), target.sizes > 0
    predicted = np.eye(count)[target.predicted(scores)]
    shares = pd.DataFrame(predicted).groupby(target.values).mean().mean().to_numpy()
    if not present.all():  # A good model does put everyone in the groups that are there
        shares = np.where(present, 0, shares)
    excess = shares.max() - 1 / count
    error = np.sqrt((count - 1) * np.sum(1 / target.sizes[present])) / count / present.sum()
    side = target.names[shares.argmax()] if excess >= FAR_IN_SHARE else None
    return side, float(min(count * stats.norm.sf(excess / error), 1))


def _offset(errors: Array, spread: float) -> tuple[str | None, float]:
    """The same for predictions of a number that are too high or too low."""
    if len(errors) < FEWEST or not np.ptp(errors):
        return None, np.nan
    side = "high" if errors.mean() > 0 else "low"
    far = abs(errors.mean()) >= FAR_IN_SDS * spread
    return side if far else None, float(stats.ttest_1samp(errors, 0).pvalue)
