"""Confidence intervals of a model's metrics; calibration; and the paper's post hoc power.

- In cross-validation a metric is a mean over folds, and its interval comes from Nadeau and
  Bengio's (2003) corrected resampled t.
- For one fixed set of scores it comes from each person's influence on the metric (the
  infinitesimal jackknife; for the AUC, DeLong et al. 1988). Relatives move together, so the
  influences go into a cluster-robust sandwich variance over families.

A few folds or people can agree by luck. So no interval of a rate is narrower than Wilson's score
interval for so many people, and none of a correlation is narrower than Fisher's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.folds import Fold

LEVEL = 0.95
# Of a variance over people. Two people in different folds each train the other's model, so every
# pair counts twice.
CROSS_VALIDATION_INFLATION = 2
CALIBRATION_BINS = 10
NEWTON_STEPS = 25
FEWEST_SITES = 5  # Left out in turn, for their spread to give an interval
RANGES = {"r": (-1, 1), "r2": (-np.inf, 1), "mae": (0, np.inf), "brier": (0, 2)}  # Else 0 to 1


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval, and a two-sided p-value against zero."""

    mean: float = np.nan
    sd: float = np.nan  # Over folds; without folds, the standard error
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


def estimate(values: pd.Series, folds: Sequence[Fold]) -> Estimate:
    """Nadeau and Bengio's corrected t of (fold,) values, which allows for shared training data.

    Repeats bring no new subjects, so the degrees of freedom are those of one repeat.
    """
    defined = values.dropna()
    if len(defined) < 2:
        return Estimate(defined.mean())
    mean = defined.mean()
    sd = defined.std()
    error = sd * np.sqrt(1 / len(defined) + _test_to_training_ratio(folds))
    freedom = max(len(defined) / folds[-1].repeat - 1, 1)
    if error > 1e-12:
        p = 2 * stats.t.sf(abs(mean) / error, freedom)
    else:  # Folds that all agree exactly give no measure of error, and get a sign test
        p = 1.0 if mean == 0 else 0.5**freedom
    return Estimate(mean, sd, *_t_interval(mean, error, freedom), p)


def summarise(by_fold: pd.DataFrame, folds: Sequence[Fold], target: Target) -> dict[str, Estimate]:
    """Each metric's mean and interval, from a (fold, metric) table.

    A few left-out sites give no measure of how sites vary. The interval is then that of the people
    at these sites alone.
    """
    inflation = (1 + len(folds) * _test_to_training_ratio(folds)) / folds[-1].repeat
    few_sites = folds[0].left_out is not None and len(folds) < FEWEST_SITES
    if few_sites:  # Each site counts alike in the mean, so a small one adds to its variance.
        sizes = np.array([len(fold.test) for fold in folds])
        inflation = CROSS_VALIDATION_INFLATION * sizes.mean() / stats.hmean(sizes)
    information = target.information()
    by_metric = {}
    for metric in map(str, by_fold):
        found = estimate(by_fold[metric], folds)
        if few_sites and metric in information and by_fold[metric].notna().all():
            found = replace(found, low=found.mean, high=found.mean)
        by_metric[metric] = _bounded(found, metric, information, inflation)
    return by_metric


def estimates(
    scores: Array, target: Target, families: Array, inflation: float = 1.0
) -> dict[str, Estimate]:
    """Each metric that one set of scores can give, with its interval from the people's influences.

    `inflation` multiplies the variance: 1 suits a model that was trained on other people.
    """
    values = {name: value for name, value in target.metrics(scores).items() if np.isfinite(value)}
    clusters = pd.factorize(families)[0]
    count = clusters.max() + 1
    if count < 2:
        return {name: Estimate(value) for name, value in values.items()}
    influence = influences(scores, target)
    with np.errstate(divide="ignore"):  # A group may be absent
        information = target.information()
    by_metric = {}
    for metric, value in values.items():
        variance = sandwich_variance(influence[metric], clusters) * count / (count - 1)
        error = np.sqrt(inflation * variance)
        found = Estimate(value, error, *_t_interval(value, error, count - 1))
        by_metric[metric] = _bounded(found, metric, information, inflation)
    return by_metric


def difference(first: Array, second: Array, target: Target, families: Array) -> Estimate:
    """The headline metric of the `first` scores less that of the `second`, of the same people.

    For the AUC of unrelated people, this is the paired test of DeLong et al. (1988).
    """
    clusters = pd.factorize(families)[0]
    count = clusters.max() + 1
    ours, theirs = (influences(each, target)[target.headline] for each in (first, second))
    variance = sandwich_variance(ours - theirs, clusters) * count / max(count - 1, 1)
    mean = target.metrics(first)[target.headline] - target.metrics(second)[target.headline]
    return t_test(mean, np.sqrt(variance), count - 1)


def t_test(mean: float, error: float, freedom: float) -> Estimate:
    """A figure without any error, as of two models that rank everyone alike, gets no test."""
    if not error > 1e-12:
        return Estimate(mean)
    p = 2 * stats.t.sf(abs(mean) / error, freedom)
    return Estimate(mean, error, *_t_interval(mean, error, freedom), p)


def influences(scores: Array, target: Target) -> dict[str, Array]:
    """(subject,) for each metric: how far it would move if that person counted twice."""
    if isinstance(target, Groups):
        return _influences_in_groups(scores, target)
    errors = scores - target.values
    found = {"mae": _influence_on_mean(np.abs(errors))}
    if target.learnable:
        truth = stats.zscore(target.values)
        guess = stats.zscore(scores) if np.ptp(scores) else np.zeros(len(scores))
        r = np.mean(truth * guess)
        found["r"] = _influence_on_mean(truth * guess - r * (truth**2 + guess**2) / 2)
        squares = errors**2 / target.values.var()
        found["r2"] = _influence_on_mean(squares.mean() * truth**2 - squares)
    return found


def weighted_auc(members: Array, scores: Array, weights: Array) -> float:
    """The AUC of `members` (1) against the others (0). A pair weighs the product of its weights."""
    ranks = np.unique(scores, return_inverse=True)[1]
    inside = np.bincount(ranks, weights * members)
    outside = np.bincount(ranks, weights * (1 - members))
    pairs = inside.sum() * outside.sum()
    beaten = outside.cumsum() - outside / 2  # A tie counts half.
    return float(inside @ beaten / pairs) if pairs else np.nan


def sandwich_variance(influence: Array, clusters: Array) -> float:
    """The cluster-robust variance (CR0) of a sum of (subject,) terms, in clusters from 0."""
    return np.square(np.bincount(clusters, influence)).sum()


def wilson(share: float, count: float) -> tuple[float, float]:
    """Wilson's score interval of a binomial proportion."""
    weight = stats.norm.ppf((1 + LEVEL) / 2) ** 2 / count
    centre = share + weight / 2
    margin = np.sqrt(weight * (share * (1 - share) + weight / 4))
    return (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)


def calibration(scores: Array, labels: Array) -> pd.DataFrame:
    """A reliability diagram: the share of cases among the scores in each tenth of their range."""
    bins = np.minimum(scores * CALIBRATION_BINS // 1, CALIBRATION_BINS - 1) / CALIBRATION_BINS
    table = pd.DataFrame({"bin_start": bins, "score": scores, "truth": labels})
    return table.groupby("bin_start", as_index=False).agg(
        predictions=("score", "size"),
        mean_score=("score", "mean"),
        share_of_cases=("truth", "mean"),
    )


def calibration_slope(scores: Array, target: Target, families: Array) -> Estimate:
    """The slope of the outcome on the log odds, or on the predicted number (Cox 1958).

    It is 1 if the scores are calibrated. Its interval comes from the sandwich over families. Groups
    that a score separates have no finite slope.
    """
    binary = isinstance(target, TwoGroups)
    values = scores.astype(float)
    if binary:
        values = logit(values.clip(1e-9, 1 - 1e-9))
    clusters = pd.factorize(families)[0]
    count = clusters.max() + 1
    if not np.ptp(values) or count < 3 or (binary and target.performance(scores) in (0, 1)):
        return Estimate()
    design = np.column_stack([np.ones(len(values)), stats.zscore(values)])
    coefficients = np.zeros(2)
    for _ in range(NEWTON_STEPS):  # A step of Newton's method is the sum of the influences
        fitted = expit(design @ coefficients) if binary else design @ coefficients
        weights = fitted * (1 - fitted) if binary else 1.0
        hessian = design.T * weights @ design
        influence = design * (target.values - fitted)[:, None] @ np.linalg.pinv(hessian)
        coefficients += influence.sum(axis=0)
    slope = coefficients[1] / values.std()
    variance = sandwich_variance(influence[:, 1], clusters) * count / (count - 2)
    error = np.sqrt(variance) / values.std()
    return Estimate(slope, error, *_t_interval(slope, error, count - 2))


def power(sensitivity: float, sd: float, folds: float, cases: int) -> dict[str, float]:
    """The paper's post hoc power, which describes a result and cannot support it.

    It is that of an exact one-sided binomial test at 0.05, of the sensitivity against the lower end
    of its naive interval over folds.
    """
    margin = 1.96 * sd / np.sqrt(folds)
    null = np.clip(sensitivity - margin, 0, 1)
    largest_accepted = stats.binom.isf(0.05, cases, null)
    return {
        "cases": cases,
        "sensitivity": sensitivity,
        "margin": margin,
        "power": stats.binom.sf(largest_accepted, cases, sensitivity),
    }


def _test_to_training_ratio(folds: Sequence[Fold]) -> float:
    return sum(len(fold.test) for fold in folds) / sum(len(fold.train) for fold in folds)


def _t_interval(mean: float, error: float, freedom: float) -> tuple[float, float]:
    margin = stats.t.ppf((1 + LEVEL) / 2, freedom) * error
    return mean - margin, mean + margin


def _fisher(r: float, count: float) -> tuple[float, float]:
    """The interval of a correlation from Fisher's z, whose variance is 1 / `count`."""
    margin = stats.norm.ppf((1 + LEVEL) / 2) / np.sqrt(count)
    centre = np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))
    return np.tanh(centre - margin), np.tanh(centre + margin)


def _bounded(
    found: Estimate, metric: str, information: Mapping[str, float], inflation: float
) -> Estimate:
    """The interval made as wide as `Target.information` requires, and cut to the metric's range."""
    low = found.low
    high = found.high
    if metric in information:
        narrowest = _fisher if metric == "r" else wilson
        least, most = narrowest(found.mean, information[metric] / inflation)
        low = np.minimum(low, least)
        high = np.maximum(high, most)
    low, high = np.clip([low, high], *RANGES.get(metric, (0, 1)))
    return replace(found, low=low, high=high)


def _influences_in_groups(scores: Array, target: Groups) -> dict[str, Array]:
    right = target.predicted(scores) == target.values
    by_column = scores.reshape(len(target), -1)
    recalls = np.zeros((len(target.names), len(target)))
    for group in np.flatnonzero(target.sizes):
        members = target.values == group
        recalls[group, members] = _influence_on_mean(right[members])
    found = {
        "accuracy": _influence_on_mean(right),
        "balanced_accuracy": recalls.mean(axis=0),
        "brier": _influence_on_mean(np.square(by_column - target.columns).sum(axis=1)),
    }
    if isinstance(target, TwoGroups):
        found["specificity"], found["sensitivity"] = recalls
    aucs = [
        _influence_on_auc(own, members)
        for own, members in zip(by_column.T, target.columns.T.astype(bool), strict=True)
        if 0 < members.sum() < len(members)
    ]
    if aucs:
        found["auc"] = np.mean(aucs, axis=0)
    return found


def _influence_on_auc(scores: Array, members: Array) -> Array:
    """From DeLong's placement values: the share of the other group that scores below a person."""
    ranks = stats.rankdata(scores)
    influence = np.zeros(len(scores))
    for side, sign in ((members, 1), (~members, -1)):
        others_below = ranks[side] - stats.rankdata(scores[side])
        influence[side] = sign * _influence_on_mean(others_below / (~side).sum())
    return influence


def _influence_on_mean(values: Array) -> Array:
    return (values - values.mean()) / len(values)
