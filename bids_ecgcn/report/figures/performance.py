"""Figures of how well the classifiers did."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.core.data import Array
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.gallery import (
    GUIDE,
    MAX_SITES,
    PAGE,
    canvas,
    key_below,
    label_rows,
    legend,
)
from bids_ecgcn.report.palette import CASE, CONTROL, INK, MUTED, RULE

Colours = Mapping[str, str]  # The models to draw

# Midpoints, so that none falls on the step of a small fold's curve.
FALSE_POSITIVE_RATES = (np.arange(400) + 0.5) / 400
_UNIT_SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}


def forest(verdicts: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(PAGE, 0.7 + 0.24 * len(verdicts))
    rows, shades = (
        np.arange(len(verdicts)),
        [colours.get(name, MUTED) for name in verdicts["model"]],
    )
    axes.hlines(rows, verdicts["ci_low"], verdicts["ci_high"], shades, linewidth=1.6)
    axes.scatter(verdicts["auc"], rows, 26, shades, zorder=3, clip_on=False)
    axes.axvline(0.5, **GUIDE)
    label_rows(axes, verdicts["model"].tolist())
    for row, each in enumerate(verdicts.itertuples()):
        text = f"{formats.fixed(each.auc)} ({formats.interval(each.ci_low, each.ci_high)})"
        axes.text(1.025, row, text, va="center", size=7.5, transform=axes.get_yaxis_transform())
    lowest = np.nanmin([0.42, *verdicts["ci_low"], *verdicts["auc"]])
    axes.set(xlim=(max(lowest - 0.02, 0), 1), xlabel="AUC (95% interval)")
    return figure


def mean_roc(predictions: pd.DataFrame) -> Array:
    """The folds' mean sensitivity at `FALSE_POSITIVE_RATES`, so its area is their mean AUC."""
    curves = []
    for _, fold in predictions.groupby(["repeat", "fold"]):
        truth = fold["truth"].to_numpy()
        if np.ptp(truth):
            _, rank = np.unique(-fold["score"].to_numpy(), return_inverse=True)
            false, true = (np.bincount(rank, w).cumsum() / w.sum() for w in (1 - truth, truth))
            curves.append(np.interp(FALSE_POSITIVE_RATES, [0, *false], [0, *true]))
    return np.mean(curves, axis=0) if curves else np.full(len(FALSE_POSITIVE_RATES), np.nan)


def roc(predictions: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(height=3)
    axes.plot([0, 1], [0, 1], **GUIDE)
    for rank, (model, colour) in enumerate(colours.items()):
        curve = mean_roc(predictions[predictions["model"] == model])
        axes.plot([0, *FALSE_POSITIVE_RATES, 1], [0, *curve, 1], color=colour, zorder=20 - rank)
    axes.set(xlabel=f"1 {formats.MINUS} specificity", ylabel="Sensitivity", **_UNIT_SQUARE)
    _key(figure, colours)
    return figure


def calibration(bins: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(height=3)
    axes.plot([0, 1], [0, 1], **GUIDE)
    for rank, (model, colour) in enumerate(colours.items()):
        own = bins[bins["model"] == model]
        x, y, sizes = own["mean_score"], own["share_of_cases"], own["predictions"]
        axes.plot(x, y, color=colour, linewidth=0.6, alpha=0.6)
        axes.scatter(
            x, y, 3 + 110 * sizes / sizes.sum(), colour, lw=0, zorder=20 - rank, clip_on=False
        )
    axes.set(xlabel="Score", ylabel="Share who are cases", **_UNIT_SQUARE)
    _key(figure, colours)
    return figure


def confusion(predictions: pd.DataFrame, groups: Mapping[int, str]) -> Figure:
    """People per repeat, shaded by their share of the row."""
    figure, axes = canvas(height=2.4)
    cells = 2 * (1 - predictions["truth"]) + 1 - predictions["predicted"]
    counts = np.bincount(cells, minlength=4).reshape(2, 2) / predictions["repeat"].nunique()
    shares = counts / counts.sum(axis=1, keepdims=True)
    axes.pcolormesh(shares, cmap="Blues", vmin=-0.1, vmax=1.1, edgecolors="white")
    for (row, column), share in np.ndenumerate(shares):
        text = f"{round(counts[row, column], 1):g} ({formats.percent(share)})"
        colour = "white" if share > 0.62 else INK
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=9, color=colour)
    names = [formats.shortened(groups[truth], 16) for truth in (1, 0)]
    axes.set_xticks([0.5, 1.5], names)
    axes.set_yticks([0.5, 1.5], names)
    axes.set(xlabel="Predicted", ylabel="True", ylim=(2, 0), frame_on=False)
    axes.tick_params(length=0)
    return figure


def scores(predictions: pd.DataFrame, groups: Mapping[int, str]) -> Figure:
    figure, axes = canvas(height=2.4)
    people = predictions.groupby("participant_id")[["truth", "score"]].mean()
    for truth, colour in ((1, CASE), (0, CONTROL)):
        counts, edges = np.histogram(people.loc[people["truth"] == truth, "score"], 20, (0, 1))
        axes.stairs(counts, edges, fill=True, color=colour, alpha=0.2)
        axes.stairs(counts, edges, color=colour, linewidth=1.1)
    axes.axvline(0.5, **GUIDE)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel="Mean held-out score", ylabel="People")
    _key(figure, {groups[1]: CASE, groups[0]: CONTROL})
    return figure


def sites(results: pd.DataFrame, colours: Colours) -> Figure:
    sizes = results.groupby("site")[["cases", "controls"]].first().sum(axis=1)
    sizes = sizes.sort_values(ascending=False, kind="stable").head(MAX_SITES)
    figure, axes = canvas(PAGE, 1.2 + 0.17 * len(sizes))
    shifts = (np.arange(len(colours)) - (len(colours) - 1) / 2) * 0.18
    for marker, shift, (model, colour) in zip("osD^", shifts, colours.items(), strict=False):
        areas = results[results["model"] == model].set_index("site")["auc"][sizes.index]
        axes.plot(
            areas, np.arange(len(sizes)) + shift, marker, color=colour, label=model, clip_on=False
        )
    axes.axvline(0.5, **GUIDE)
    label_rows(axes, [f"{formats.shortened(site, 18)} ({n})" for site, n in sizes.items()])
    axes.grid(axis="y")
    axes.set(xlim=(0, 1), xlabel="AUC within the site", ylabel="Site (people)")
    figure.legend(**key_below(list(colours)))
    return figure


def permutations(null: pd.DataFrame, colour: str) -> Figure:
    figure, axes = canvas(height=2.4)
    observed = null["permutation"] == 0
    bins = int(np.clip(np.sqrt(len(null)) * 1.5, 8, 40))
    axes.hist(null.loc[~observed, "auc"].dropna(), bins, histtype="stepfilled", color=RULE)
    axes.axvline(null.loc[observed, "auc"].iloc[0], color=colour)
    axes.set(xlabel="AUC", ylabel="Permutations")
    _key(figure, {"Permuted labels": RULE, "True labels": colour})
    return figure


def training(losses: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(height=2.4)
    for model, colour in colours.items():
        own = losses[losses["model"] == model]
        own = own.iloc[:: -(-len(own) // 400)]
        axes.fill_between(own["epoch"], own["low"], own["high"], color=colour, alpha=0.18, lw=0)
        axes.plot(own["epoch"], own["loss"], color=colour, marker="o" if len(own) == 1 else "")
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    _key(figure, colours)
    return figure


def _key(figure: Figure, colours: Colours) -> None:
    legend(figure, list(colours.items()), **key_below(list(colours)))
