"""Intervals over folds, calibration and power."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Target, TwoGroups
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
    mean, sd = defined.mean(), defined.std()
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
    truth, binary = target.values, isinstance(target, TwoGroups)
    values = logit(scores.astype(float).clip(1e-9, 1 - 1e-9)) if binary else scores.astype(float)
    units = pd.factorize(families)[0]
    if not np.ptp(values) or units.max() < 2 or (binary and target.skill(scores) in (0, 1)):
        return Estimate()
    design, line = np.column_stack([np.ones(len(values)), stats.zscore(values)]), np.zeros(2)
    for _ in range(NEWTON_STEPS):
        fitted = expit(design @ line) if binary else design @ line
        weights = fitted * (1 - fitted) if binary else 1.0
        moves = design * (truth - fitted)[:, None] @ np.linalg.pinv(design.T * weights @ design)
        line = line + moves.sum(axis=0)
    slope, count = line[1] / values.std(), units.max() + 1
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
