"""Scores of one fold, and intervals over folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import THRESHOLD, Array
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.models.base import auc

LEVEL = 0.95
CALIBRATION_BINS = 10


def score_fold(scores: Array, labels: Array) -> dict[str, float]:
    right = (scores > THRESHOLD) == labels
    specificity, sensitivity = (
        right[labels == label].mean() if (labels == label).any() else np.nan for label in (0, 1)
    )
    return {
        "accuracy": right.mean(),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "balanced_accuracy": (sensitivity + specificity) / 2,
        "auc": float(auc(scores, labels)) if np.ptp(labels) else np.nan,
        "brier": np.mean((scores - labels) ** 2),
    }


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


def summarise(by_fold: pd.DataFrame, folds: Sequence[Fold], labels: Array) -> pd.DataFrame:
    """A row per metric. `chance` is what the best constant guess gives."""
    cases, share = labels.sum(), labels.mean()
    controls = len(labels) - cases
    # How many coin tosses would give each metric its variance at chance.
    counts = {"accuracy": len(labels), "sensitivity": cases, "specificity": controls}
    counts["balanced_accuracy"] = 4 * cases * controls / len(labels)
    counts["auc"] = 3 * cases * controls / (len(labels) + 1)
    inflation = (1 + len(folds) * _overlap(folds)) / folds[-1].repeat
    chance = {"balanced_accuracy": 0.5, "auc": 0.5, "brier": share * (1 - share)}
    chance["accuracy"] = max(share, 1 - share)
    rows = []
    for metric, values in by_fold.items():
        each = estimate(values, folds)
        low, high = each.low, each.high
        if metric in counts:
            # Folds can agree by luck; no interval is narrower than the number of subjects allows.
            least, most = wilson(each.mean, counts[metric] / inflation)
            low, high = np.minimum(low, least), np.maximum(high, most)
        rows.append((metric, each.mean, each.sd, *np.clip([low, high], 0, 1), chance.get(metric)))
    table = pd.DataFrame(rows, columns=["metric", "mean", "sd", "ci_low", "ci_high", "chance"])
    return table.assign(pooled=table["metric"].map(_pooled(by_fold, folds, labels)))


def _pooled(by_fold: pd.DataFrame, folds: Sequence[Fold], labels: Array) -> pd.Series:
    controls, cases = np.array([np.bincount(labels[fold.test], minlength=2) for fold in folds]).T
    people = {"sensitivity": cases, "specificity": controls, "auc": cases * controls}
    weights = pd.DataFrame({name: people.get(name, cases + controls) for name in by_fold})
    pooled = (by_fold * weights).sum() / weights.sum()
    pooled["balanced_accuracy"] = pooled.reindex(["sensitivity", "specificity"]).mean()
    return pooled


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
