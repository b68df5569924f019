"""ROC curves, with a band of their uncertainty."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.report.figures.drawing import GUIDE, UNIT_SQUARE, canvas, key_under
from bids_ecgcn.report.results import row_ids

# Midpoints, so that none falls on the step of a small fold's curve.
FALSE_POSITIVE_RATES = (np.arange(400) + 0.5) / 400
RESAMPLES = 300


class Curve(NamedTuple):
    name: str
    auc: str  # As it is written in the key
    colour: str
    sensitivity: Array  # At `FALSE_POSITIVE_RATES`


def mean_roc(predictions: pd.DataFrame) -> Array:
    """The folds' mean sensitivity at `FALSE_POSITIVE_RATES`, so its area is their mean AUC."""
    found = []
    for _, fold in predictions.groupby(["repeat", "fold"]):
        truth = fold["truth"].to_numpy()
        if np.ptp(truth):
            found.append(_sensitivity(_ranks(fold), truth, 1 - truth))
    return np.mean(found, axis=0) if found else np.full(len(FALSE_POSITIVE_RATES), np.nan)


def standard_errors(predictions: pd.DataFrame) -> Array:
    """Of the sensitivity at `FALSE_POSITIVE_RATES`, by a bootstrap of people's mean scores.

    A person's sessions are resampled together.
    """
    kept = {"participant_id": "first", "truth": "first", "score": "mean"}
    rows = predictions.groupby(row_ids(predictions).to_numpy()).agg(kept)
    person, people = pd.factorize(rows["participant_id"])
    ranks = _ranks(rows)
    truth = rows["truth"].to_numpy()
    chances = np.full(len(people), 1 / len(people))
    found = []
    for times in np.random.default_rng(0).multinomial(len(people), chances, RESAMPLES):
        cases = times[person] * truth
        controls = times[person] * (1 - truth)
        if cases.any() and controls.any():
            found.append(_sensitivity(ranks, cases, controls))
    return np.std(found, axis=0)


def curves(drawn: Sequence[Curve], errors: Array | None, ax: Axes | None = None) -> Figure:
    """`errors` are the standard errors of the first curve, which then gets a band."""
    figure, axes = canvas(height=3.1 + 0.14 * len(drawn), ax=ax)
    axes.plot([0, 1], [0, 1], **GUIDE)
    if errors is not None:
        low, high = np.clip(drawn[0].sensitivity + np.outer([-1.96, 1.96], errors), 0, 1)
        axes.fill_between(FALSE_POSITIVE_RATES, low, high, color=drawn[0].colour, alpha=0.18, lw=0)
    names = formats.short_labels([curve.name for curve in drawn], 28)
    handles = []
    for rank, curve in enumerate(drawn):
        points = [0, *FALSE_POSITIVE_RATES, 1], [0, *curve.sensitivity, 1]
        axes.plot(*points, color=curve.colour, zorder=99 - rank)
        label = f"{names[curve.name]}: AUC {curve.auc}"
        handles.append(Line2D([], [], color=curve.colour, label=label))
    axes.set(xlabel=f"1 {formats.MINUS} specificity", ylabel="Sensitivity", **UNIT_SQUARE)
    key_under(axes, handles, 1)
    return figure


def _ranks(rows: pd.DataFrame) -> Array:
    """0 for the highest score. Ties share a rank."""
    return np.unique(-rows["score"].to_numpy(), return_inverse=True)[1]


def _sensitivity(ranks: Array, cases: Array, controls: Array) -> Array:
    """One curve. `cases` and `controls` say how many of each a row counts as."""
    false = np.bincount(ranks, controls).cumsum() / controls.sum()
    true = np.bincount(ranks, cases).cumsum() / cases.sum()
    return np.interp(FALSE_POSITIVE_RATES, np.append(0, false), np.append(0, true))
