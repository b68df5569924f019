"""Plots of the held-out scores."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.formats import MISSING, fixed, variables
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.metrics import CROSS_VALIDATION_INFLATION
from bids_ecgcn.report.answer import estimates
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures import roc
from bids_ecgcn.report.results import OutcomeResults, PredictionResults
from bids_ecgcn.report.style import SERIES, group_colours
from bids_ecgcn.settings.model import LINEAR_PATHS

MAX_CURVES = 4  # Models in one figure
Models = str | Sequence[str] | None


def plot_roc(results: OutcomeResults, *, ax: Axes | None = None, models: Models = None) -> Figure:
    """ROC curves, averaged over folds, with each AUC and a 95% band around the first curve.

    `models` names those to draw; by default the primary one and up to three others. Among several
    groups, the first model gets a curve for each group against the rest.
    """
    _check_groups(results)
    colours = model_colours(results, models)
    inflation = 1 if results.external else CROSS_VALIDATION_INFLATION
    first = held_out(results, next(iter(colours)))
    curves = []
    if results.kind is TwoGroups:
        for model, colour in colours.items():
            curve = roc.mean_roc(held_out(results, model))
            curves.append(roc.Curve(model, _headline(results, model), colour, curve))
        return roc.curves(curves, roc.standard_errors(first) * np.sqrt(inflation), ax)
    for name, colour in group_colours(results.groups).items():
        own = first.assign(truth=first["truth"].eq(name).astype(int), score=first[f"score_{name}"])
        curve = roc.mean_roc(own)
        curves.append(roc.Curve(name, fixed(curve.mean()), colour, curve))
    return roc.curves(curves, None, ax)


def plot_scores(
    results: OutcomeResults, *, ax: Axes | None = None, model: str | None = None
) -> Figure:
    """One model's held-out scores, by default the primary one's.

    Two groups get a histogram each. A number gets the predictions against the true values, with r
    and the line of least squares. Several groups get the confusion matrix.
    """
    name, colour = next(iter(model_colours(results, model).items()))
    own = held_out(results, name)
    if results.numeric:
        r = f"r = {_headline(results, name)}"
        unit = results.record.unit
        return figures.predicted_against_true(own, results.outcome, colour, unit, r, ax)
    if results.kind is not TwoGroups:
        return plot_confusion(results, ax=ax, model=name)
    label = "Score" if results.external else "Mean held-out score"
    return figures.scores(own, results.groups, results.units, label, ax)


def plot_confusion(
    results: OutcomeResults, *, ax: Axes | None = None, model: str | None = None
) -> Figure:
    """How many of each group one model put in each, averaged over repeats."""
    _check_groups(results)
    name = next(iter(model_colours(results, model)))
    return figures.confusion(held_out(results, name), results.groups, ax)


def plot_calibration(
    results: OutcomeResults, *, ax: Axes | None = None, models: Models = None
) -> Figure:
    """The share of cases at each score, for two groups."""
    colours = model_colours(results, models)
    if results.kind is not TwoGroups:
        raise InputError("Calibration is drawn for two groups. Use plot_scores.")
    return figures.calibration(results.table("calibration"), colours, ax)


def plot_models(results: OutcomeResults, *, ax: Axes | None = None) -> Figure:
    """A forest plot of every model's AUC or r, with its interval and its verdict."""
    colours = model_colours(results)
    return figures.forest(results.table("verdicts"), colours, results.kind, ax)


def caveat(results: OutcomeResults, model: str | None = None) -> str:
    """What to write into a figure of scores, which is copied without the page's verdict."""
    if results.record.confounded_by:
        return f"Confounded by {variables(results.record.confounded_by)}."
    verdict = results.table("verdicts", model or results.primary).iloc[0]
    if verdict["beats_chance"]:
        return ""
    return f"Verdict on {verdict['model']}: {verdict['verdict']}."


def model_colours(results: OutcomeResults, models: Models = None) -> dict[str, str]:
    """The models to draw; by default the primary one, the baselines, and the first others.

    Those keep their colours whichever are asked for, so that the panels of a figure agree.
    """
    if results.optional("verdicts").empty:
        raise InputError("This analysis tested no model, so it has no scores to draw.")
    usual = [results.primary]
    if isinstance(results, PredictionResults):
        first = [*usual, results.record.linear_baseline, *results.models_with("demographics")]
        last = LINEAR_PATHS.get(results.primary)  # Its curve would lie under the primary one.
        ranked = sorted(results.models, key=lambda name: (name not in first, name == last))
        chosen = ranked[:MAX_CURVES]
        usual = [name for name in results.models if name in chosen]
    colours = dict(zip(usual, SERIES, strict=False))
    if not models:
        return colours
    names = [models] if isinstance(models, str) else list(models)
    scored = results.table("predictions")["model"].unique().tolist()
    unknown = [name for name in names if name not in scored]
    if unknown:
        raise InputError(f"There are no scores of {listing(unknown)}, but of {listing(scored)}.")
    spare = cycle(SERIES[len(usual) :])
    return {name: colours.get(name) or next(spare) for name in names}


def held_out(results: OutcomeResults, model: str) -> pd.DataFrame:
    """A model's rows of predictions.tsv. A saved model also scores people who have no outcome."""
    rows = results.table("predictions", model).dropna(subset="truth")
    return rows.astype({"truth": int}) if results.kind is TwoGroups else rows


def _headline(results: OutcomeResults, model: str) -> str:
    """The AUC or r with its interval, as the page gives it."""
    found = estimates(results, model)[results.metric]
    return found.mean if found.interval == MISSING else f"{found.mean} ({found.interval})"


def _check_groups(results: OutcomeResults) -> None:
    if results.numeric:
        raise InputError(f"{results.outcome} is a number, so there are no groups. Use plot_scores.")
