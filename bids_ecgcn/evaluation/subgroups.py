"""How well a model's scores do by sex, age band, site and motion, and where they fall short.

Each subgroup gets the metrics and intervals of `metrics.py`. It is then compared with the
inverse-variance weighted mean of the other subgroups by a z-test, on a variance-stabilising scale:
the arcsine for an AUC or a rate, and Fisher's z for r. Bonferroni's correction covers the table.

Each site is also tested for leaning: for predictions that favour one group, or that are too high or
too low throughout. Holm's correction covers the sites.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.metrics import LEVEL, Estimate, estimates
from bids_ecgcn.evaluation.verdict import holm

NUMBERS = ("age", "mean_fd")
ORDER = ("sex", "age", "site", "mean_fd")
MOST_BANDS = 3
PEOPLE_PER_BAND = 20
# For a subgroup to be tested against the others
FEWEST_OF_A_GROUP = 5
FEWEST_PEOPLE = 10
ALPHA = 0.05
RATES = ("sensitivity", "specificity")  # A threshold can suit one subgroup and not another
UNITS = {"mean_fd": " mm"}
COLUMNS = ["column", "value", "people", "metric", "mean", "ci_low", "ci_high"]
GAP_COLUMNS = ["column", "value", "metric", "others", "p_gap"]

# Of the predictions, beyond a group's fair share. With two groups, 0.2 is a gap of 0.4 between
# sensitivity and specificity.
FAR_IN_SHARE = 0.2
FAR_IN_SDS = 0.5  # Of a number, over all sites
FEWEST_AT_A_SITE = 5

Subgroups = Mapping[str, tuple[Mapping[str, Estimate], Target]]  # The metrics and people of each
Gaps = dict[str, tuple[float, float]]  # For each subgroup, the others' figure and p


def subgroups(
    scores: Array, target: Target, phenotypes: pd.DataFrame, families: Array, inflation: float = 1.0
) -> pd.DataFrame:
    """subgroups.tsv without its `model`: a row for each subgroup and each metric that it can give.

    Everything has a row per person. `inflation` widens the intervals' variance; leave it at 1 for
    a fixed model. Gaps need none: the luck that shared training data bring is common to all
    subgroups. The chance of any `clear_gap` in the whole table, where there is none, is about 5%.
    """
    rows = []
    compared = {}
    for name, values in divisions(phenotypes).items():
        testable = {}
        for value in values.cat.categories:
            members = np.flatnonzero(values == value)
            own = target[members]
            found = estimates(scores[members], own, families[members], inflation)
            for metric, each in found.items():
                rows.append((name, value, own.headcount, metric, each.mean, each.low, each.high))
            if _large_enough(own) and np.isfinite(found[target.headline].sd):
                testable[value] = (found, own)
        if len(testable) > 1:
            compared[name, target.headline] = _headline_gaps(testable, target, inflation)
            if isinstance(target, TwoGroups):
                for rate in RATES:
                    compared[name, rate] = _rate_gaps(testable, rate, inflation)
    gaps = []
    for (name, metric), by_value in compared.items():
        for value, (others, p) in by_value.items():
            gaps.append((name, value, metric, others, min(p * len(compared), 1.0)))
    tests = pd.DataFrame(gaps, columns=GAP_COLUMNS)
    table = pd.DataFrame(rows, columns=COLUMNS).merge(tests, how="left")
    table = table.astype({"others": float, "p_gap": float})
    return table.assign(clear_gap=table["p_gap"] < ALPHA)


def divisions(phenotypes: pd.DataFrame) -> dict[str, pd.Series]:
    """Each person's subgroup, by the columns that have two or more. No outcome sets a cut."""
    found = {}
    for name in ORDER:
        if name not in phenotypes:
            continue
        values = phenotypes[name]
        parts = _bands(values) if name in NUMBERS else values.astype("str").astype("category")
        if parts.nunique() > 1:
            found[name] = parts.cat.remove_unused_categories()
    return found


def by_site(scores: Array, target: Target, sites: pd.Series) -> pd.DataFrame:
    """sites.tsv without its `model`. Everything has a row per person."""
    rows = []
    leanings = []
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


def _bands(values: pd.Series) -> pd.Series:
    """Thirds, or halves of a small cohort, cut at the very numbers that their names give."""
    count = int(np.clip(values.count() // PEOPLE_PER_BAND, 2, MOST_BANDS))
    quantiles = values.quantile(np.arange(1, count) / count).dropna()
    cuts = sorted({float(f"{each:.3g}" if each >= 1 else f"{each:.2g}") for each in quantiles})
    if cuts and not (values < cuts[0]).any():  # Many share the least value
        above = values[values > cuts[0]]
        cuts = sorted({*cuts[1:], *above.nsmallest(1)})
    if not cuts:
        return pd.Series(np.nan, values.index).astype("category")
    unit = UNITS.get(str(values.name), "")
    names = [f"under {cuts[0]:g}{unit}"]
    names += [f"{low:g} to {high:g}{unit}" for low, high in pairwise(cuts)]
    names += [f"{cuts[-1]:g}{unit} and over"]
    return pd.cut(values, [-np.inf, *cuts, np.inf], right=False, labels=names)


def _large_enough(target: Target) -> bool:
    if isinstance(target, Groups) and target.sizes.min() < FEWEST_OF_A_GROUP:
        return False
    return len(target) >= FEWEST_PEOPLE and target.learnable


def _stabilised(found: Estimate, target: Target, inflation: float) -> tuple[float, float]:
    """The AUC or r, and its variance, on the variance-stabilising scale (by the delta method)."""
    if isinstance(target, Groups):
        value = 2 * np.arcsin(np.sqrt(found.mean))
        slope = np.sqrt(found.mean * (1 - found.mean))
    else:
        value = np.arctanh(np.clip(found.mean, -0.999999, 0.999999))
        slope = 1 - found.mean**2
    observed = (found.sd / slope) ** 2 / inflation if slope > 1e-6 else 0.0
    return value, max(observed, 1 / target.information()[target.headline])


def _headline_gaps(testable: Subgroups, target: Target, inflation: float) -> Gaps:
    """Each AUC or r is taken within its subgroup, so that shares of cases play no part."""
    stabilised = [
        _stabilised(found[target.headline], own, inflation) for found, own in testable.values()
    ]
    others, p = _against_the_rest(*np.array(stabilised).T)
    others = np.sin(others / 2) ** 2 if isinstance(target, Groups) else np.tanh(others)
    return dict(zip(testable, zip(others, p, strict=True), strict=True))


def _rate_gaps(testable: Subgroups, rate: str, inflation: float) -> Gaps:
    """On Anscombe's arcsine scale, which holds for a few people and for a rate of 0 or 1."""
    shares = np.array([found[rate].mean for found, _ in testable.values()])
    errors = np.array([found[rate].sd for found, _ in testable.values()])
    sizes = np.array([own.information()[rate] for _, own in testable.values()])
    right = shares * sizes
    stabilised = 2 * np.arcsin(np.sqrt((right + 3 / 8) / (sizes + 3 / 4)))
    # Relatives who are right or wrong together count as fewer people.
    binomial = np.maximum(shares * (1 - shares) / sizes, 1e-12)
    variances = np.maximum(errors**2 / inflation / binomial, 1) / (sizes + 1 / 2)
    others = (right.sum() - right) / (sizes.sum() - sizes)
    p = _against_the_rest(stabilised, variances)[1]
    return dict(zip(testable, zip(others, p, strict=True), strict=True))


def _against_the_rest(values: Array, variances: Array) -> tuple[Array, Array]:
    """For each subgroup, the others' weighted mean, and p after Bonferroni within the column."""
    weights = 1 / variances
    rest = weights.sum() - weights
    others = (weights @ values - weights * values) / rest
    p = 2 * stats.norm.sf(np.abs(values - others) / np.sqrt(variances + 1 / rest))
    return others, p * (len(values) if len(values) > 2 else 1)


def _counts(target: Target) -> dict[str, int]:
    if isinstance(target, TwoGroups):
        return {"cases": target.sizes[1], "controls": target.sizes[0]}
    return {"people": target.headcount}


def _favoured_group(scores: Array, target: Groups) -> tuple[str | None, float]:
    """The group that is predicted far too often, if any, and the p-value of that.

    Every true group counts alike, so a site is not blamed for having many cases.
    """
    count = len(target.names)
    present = target.sizes > 0
    predicted = np.eye(count)[target.predicted(scores)]
    shares = pd.DataFrame(predicted).groupby(target.values).mean().mean().to_numpy()
    if not present.all():  # A good model does put everyone in the groups that are there
        shares = np.where(present, 0, shares)
    excess = shares.max() - 1 / count
    error = np.sqrt((count - 1) * np.sum(1 / target.sizes[present])) / count / present.sum()
    side = target.names[shares.argmax()] if excess >= FAR_IN_SHARE else None
    return side, float(min(count * stats.norm.sf(excess / error), 1))


def _offset(errors: Array, spread: float) -> tuple[str | None, float]:
    """Whether predictions of a number are far too "high" or "low", and the t-test's p-value."""
    if len(errors) < FEWEST_AT_A_SITE or not np.ptp(errors):
        return None, np.nan
    side = "high" if errors.mean() > 0 else "low"
    far = abs(errors.mean()) >= FAR_IN_SDS * spread
    return side if far else None, float(stats.ttest_1samp(errors, 0).pvalue)
