"""Intervals for the metrics of one set of scores, from how much each person moves them.

For the AUC this is DeLong's method. A family's members are summed first, since they move together.
"""

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.metrics import LEVEL, RANGES, Estimate, fisher, wilson


def estimates(
    scores: Array, target: Target, families: Array, inflation: float = 1.0
) -> dict[str, Estimate]:
    """Each metric that these people can give, with its standard error as `sd`.

    `inflation` multiplies the variance: 1 suits a model that was trained on other people.
    """
    values = {name: value for name, value in target.metrics(scores).items() if np.isfinite(value)}
    units, moves = pd.factorize(families)[0], influences(scores, target)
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
        low, high = value - margin, value + margin
        if name in information:  # A few people can agree by luck
            narrowest = fisher if name == "r" else wilson
            least, most = narrowest(value, information[name] / inflation)
            low, high = min(low, least), max(high, most)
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
    right, by_column = target.predicted(scores) == target.values, scores.reshape(len(target), -1)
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
    ranks, moves = stats.rankdata(scores), np.zeros(len(scores))
    for side, sign in ((inside, 1), (~inside, -1)):
        others_below = ranks[side] - stats.rankdata(scores[side])
        moves[side] = sign * _of_mean(others_below / (~side).sum())
    return moves


def _of_mean(values: Array) -> Array:
    return (values - values.mean()) / len(values)
