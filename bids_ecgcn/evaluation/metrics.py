"""Intervals of the metrics, over folds or over people; calibration; and power.

Intervals for the metrics of one set of scores, from how much each person moves them.

For the AUC this is DeLong's method. A family's members are summed first, since they move together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.confounds import CROSS_VALIDATION_INFLATION
from bids_ecgcn.evaluation.folds import Fold

LEVEL = 0.95
CALIBRATION_BINS = 10
NEWTON_STEPS = 25
FEWEST_SITES = 5  # Left out in turn, for their spread to give an interval
RANGES = {"r": (-1, 1), "r2": (-np.inf, 1), "mae": (0, np.inf), "brier": (0, 2)}  # Else 0 to 1


@dataclass(frozen=True)
class Estimate:
    """A mean over folds, with a 95% interval and a two-sided p-value against zero."""

    mean: float = np.nan
    sd: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


def estimate(values: pd.Series, folds: Sequence[Fold]) -> Estimate:
    """Nadeau and Bengio's (2003) corrected t, which allows for the folds' shared training data.

    Repeats bring no new subjects, so the degrees of freedom are those of one repeat.
    """
    defined = values.dropna()
    if len(defined) < 2:
        return Estimate(defined.mean())
    mean = defined.mean()
    sd = defined.std()
    error = sd * np.sqrt(1 / len(defined) + _overlap(folds))
    freedom = max(len(defined) / folds[-1].repeat - 1, 1)
    margin = stats.t.ppf((1 + LEVEL) / 2, freedom) * error
    # Folds that all agree exactly give no measure of error: then no more than a sign test is due.
    agreeing = 1.0 if mean == 0 else 0.5**freedom
    p = 2 * stats.t.sf(abs(mean) / error, freedom) if error > 1e-12 else agreeing
    return Estimate(mean, sd, mean - margin, mean + margin, p)


def _overlap(folds: Sequence[Fold]) -> float:
    return sum(len(fold.test) for fold in folds) / sum(len(fold.train) for fold in folds)


def summarise(by_fold: pd.DataFrame, folds: Sequence[Fold], target: Target) -> dict[str, Estimate]:
    """Each metric's mean and interval.

    A few left-out sites give no measure of how sites vary. The interval is then that of the people
    at these sites alone.
    """
    inflation = (1 + len(folds) * _overlap(folds)) / folds[-1].repeat
    few_sites = folds[0].left_out is not None and len(folds) < FEWEST_SITES
    if few_sites:  # Each site counts alike in the mean, so a small one adds to its variance.
        sizes = np.array([len(fold.test) for fold in folds])
        inflation = CROSS_VALIDATION_INFLATION * sizes.mean() / stats.hmean(sizes)
    information = target.information()
    estimates = {}
    for metric in map(str, by_fold):
        found = estimate(by_fold[metric], folds)
        ends = np.array([found.low, found.high])
        if metric in information:
            # Folds can agree by luck; no interval is narrower than the number of subjects allows.
            narrowest = fisher if metric == "r" else wilson
            least, most = narrowest(found.mean, information[metric] / inflation)
            ends = np.array([np.minimum(found.low, least), np.maximum(found.high, most)])
            if few_sites and by_fold[metric].notna().all():
                ends = np.array([least, most])
        low, high = ends.clip(*RANGES.get(metric, (0, 1)))
        estimates[metric] = replace(found, low=low, high=high)
    return estimates


def fisher(r: float, count: float) -> tuple[float, float]:
    margin = stats.norm.ppf((1 + LEVEL) / 2) / np.sqrt(count)
    centre = np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))
    return np.tanh(centre - margin), np.tanh(centre + margin)


def wilson(share: float, count: float) -> tuple[float, float]:
    weight = stats.norm.ppf((1 + LEVEL) / 2) ** 2 / count
    margin = np.sqrt(weight * (share * (1 - share) + weight / 4))
    return (share + weight / 2 - margin) / (1 + weight), (share + weight / 2 + margin) / (
        1 + weight
    )


def calibration(scores: Array, labels: Array) -> pd.DataFrame:
    """The share of cases among the predictions in each tenth of the score's range."""
    bins = np.minimum(scores * CALIBRATION_BINS // 1, CALIBRATION_BINS - 1) / CALIBRATION_BINS
    table = pd.DataFrame({"bin_start": bins, "score": scores, "truth": labels})
    return table.groupby("bin_start", as_index=False).agg(
        predictions=("score", "size"),
        mean_score=("score", "mean"),
        share_of_cases=("truth", "mean"),
    )


def calibration_slope(scores: Array, target: Target, families: Array) -> Estimate:
    """Of the outcome on the log odds, or on the predicted number: 1 if the scores are calibrated.

    Its interval comes from the sandwich over families. Groups that a score separates have none.
    """
    truth = target.values
    binary = isinstance(target, TwoGroups)
    values = logit(scores.astype(float).clip(1e-9, 1 - 1e-9)) if binary else scores.astype(float)
    units = pd.factorize(families)[0]
    if not np.ptp(values) or units.max() < 2 or (binary and target.performance(scores) in (0, 1)):
        return Estimate()
    design = np.column_stack([np.ones(len(values)), stats.zscore(values)])
    line = np.zeros(2)
    for _ in range(NEWTON_STEPS):
        fitted = expit(design @ line) if binary else design @ line
        weights = fitted * (1 - fitted) if binary else 1.0
        moves = design * (truth - fitted)[:, None] @ np.linalg.pinv(design.T * weights @ design)
        line = line + moves.sum(axis=0)
    slope = line[1] / values.std()
    count = units.max() + 1
    error = np.linalg.norm(np.bincount(units, moves[:, 1])) / values.std()
    error *= np.sqrt(count / (count - 2))
    margin = stats.t.ppf((1 + LEVEL) / 2, count - 2) * error
    return Estimate(slope, error, slope - margin, slope + margin)


def power(sensitivity: float, sd: float, folds: float, cases: int) -> dict[str, float]:
    """The paper's post hoc power: an exact one-sided binomial test at 0.05 of the sensitivity
    against the lower end of its naive interval. It describes a result and cannot support it."""
    margin = 1.96 * sd / np.sqrt(folds)
    null = np.clip(sensitivity - margin, 0, 1)
    largest_accepted = stats.binom.isf(0.05, cases, null)
    return {
        "cases": cases,
        "sensitivity": sensitivity,
        "margin": margin,
        "power": stats.binom.sf(largest_accepted, cases, sensitivity),
    }


def estimates(
    scores: Array, target: Target, families: Array, inflation: float = 1.0
) -> dict[str, Estimate]:
    """Each metric that these people can give, with its standard error as `sd`.

    `inflation` multiplies the variance: 1 suits a model that was trained on other people.
    """
    values = {name: value for name, value in target.metrics(scores).items() if np.isfinite(value)}
    units = pd.factorize(families)[0]
    moves = influences(scores, target)
    count = units.max() + 1
    if count < 2:
        return {name: Estimate(value) for name, value in values.items()}
    with np.errstate(divide="ignore"):  # A group may be absent
        information = target.information()
    found = {}
    for name, value in values.items():
        variance = np.square(np.bincount(units, moves[name])).sum() * count / (count - 1)
        error = np.sqrt(inflation * variance)
        margin = stats.t.ppf((1 + LEVEL) / 2, count - 1) * error
        low = value - margin
        high = value + margin
        if name in information:  # A few people can agree by luck
            narrowest = fisher if name == "r" else wilson
            least, most = narrowest(value, information[name] / inflation)
            low = min(low, least)
            high = max(high, most)
        low, high = np.clip([low, high], *RANGES.get(name, (0, 1)))
        found[name] = Estimate(value, error, low, high)
    return found


def influences(scores: Array, target: Target) -> dict[str, Array]:
    """(subject,) for each metric: how far it would move if that person counted twice."""
    if isinstance(target, Groups):
        return _of_groups(scores, target)
    errors = scores - target.values
    moves = {"mae": _of_mean(np.abs(errors))}
    if target.learnable:
        truth = stats.zscore(target.values)
        guess = stats.zscore(scores) if np.ptp(scores) else np.zeros(len(scores))
        moves["r"] = _of_mean(truth * guess - np.mean(truth * guess) * (truth**2 + guess**2) / 2)
        squares = errors**2 / target.values.var()
        moves["r2"] = _of_mean(squares.mean() * truth**2 - squares)
    return moves


def _of_groups(scores: Array, target: Groups) -> dict[str, Array]:
    right = target.predicted(scores) == target.values
    by_column = scores.reshape(len(target), -1)
    recalls = np.zeros((len(target.names), len(target)))
    for group in np.flatnonzero(target.sizes):
        recalls[group, target.values == group] = _of_mean(right[target.values == group])
    moves = {
        "accuracy": _of_mean(right),
        "balanced_accuracy": recalls.mean(axis=0),
        "brier": _of_mean(np.square(by_column - target.columns).sum(axis=1)),
    }
    if isinstance(target, TwoGroups):
        moves |= {"specificity": recalls[0], "sensitivity": recalls[1]}
    columns = zip(by_column.T, target.columns.T.astype(bool), strict=True)
    if aucs := [_of_auc(own, inside) for own, inside in columns if 0 < inside.sum() < len(inside)]:
        moves["auc"] = np.mean(aucs, axis=0)
    return moves


def _of_auc(scores: Array, inside: Array) -> Array:
    ranks = stats.rankdata(scores)
    moves = np.zeros(len(scores))
    for side, sign in ((inside, 1), (~inside, -1)):
        others_below = ranks[side] - stats.rankdata(scores[side])
        moves[side] = sign * _of_mean(others_below / (~side).sum())
    return moves


def _of_mean(values: Array) -> Array:
    return (values - values.mean()) / len(values)
