"""Figures of an identification. Tables have a `method` column: the model's name with its k."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.gallery import GUIDE, PAGE, canvas, key_below, legend
from bids_ecgcn.report.palette import CASE, CONTROL, MUTED

Colours = Mapping[str, str]
MAX_NAMED = 40


def accuracy(curves: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(PAGE, 3.1 + 0.07 * len(colours))
    draw_accuracy(axes, curves, colours)
    figure.legend(**key_below(axes.get_legend_handles_labels()[1]))
    return figure


def draw_accuracy(axes: Axes, curves: pd.DataFrame, colours: Colours) -> None:
    for number, (method, colour) in enumerate(colours.items()):
        own = curves[curves["method"] == method]
        if number == 0 or len(colours) <= 3:
            low, high = 100 * own["ci_low"], 100 * own["ci_high"]
            axes.fill_between(own["frames"], low, high, color=colour, alpha=0.15, linewidth=0)
        marker = "osD^v"[number % 5]
        axes.plot(own["frames"], 100 * own["accuracy"], marker=marker, color=colour, label=method)
    axes.axhline(100 * curves["chance"].iloc[0], label="chance", **GUIDE)
    axes.set(xscale="log", xlabel="Frames in a clip", ylabel="Accuracy (%)", ylim=(0, 102))
    ticks: list[int] = []
    for frames in sorted(set(curves["frames"]), reverse=True):
        ticks += [frames] if not ticks or ticks[-1] > 1.45 * frames else []
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")


def confusion(counts: pd.DataFrame) -> Figure:
    """A square wherever a person's test scan was given to someone."""
    figure, axes = canvas(height=3.5)
    people, (true, named) = len(counts), np.nonzero(counts.to_numpy())
    for right, colour in ((True, CONTROL), (False, CASE)):
        own = (true == named) == right
        size = np.clip(165 / people, 2, 14)
        axes.plot(named[own], true[own], "s", color=colour, markersize=size, markeredgewidth=0)
    ticks = range(0, people, -(-people // MAX_NAMED))
    names = [formats.shortened(counts.index[tick].removeprefix("sub-"), 12) for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90, rotation_mode="anchor", ha="right", va="center")
    axes.set_yticks(ticks, names)
    axes.tick_params(length=1.5, labelsize=np.clip(190 / len(ticks), 4.5, 7.5))
    axes.set(xlim=(-0.6, people - 0.4), ylim=(people - 0.4, -0.6))
    axes.set(xlabel="Identified as", ylabel="Labelled as")
    legend(figure, [("Right", CONTROL), ("Wrong", CASE)], "s", loc="outside lower center", ncols=2)
    return figure


def margins(matches: pd.DataFrame, unit: str) -> Figure:
    figure, axes = canvas(height=3.5)
    values = np.sort(matches["margin"].dropna())
    ranks = np.arange(len(values)) + 1
    axes.scatter(ranks, values, 20, np.where(values > 0, CONTROL, CASE).tolist(), linewidths=0)
    axes.axhline(0, **GUIDE)
    axes.set(xlabel="Test scans, by margin", ylabel=f"Margin ({unit})")
    return figure


def training(losses: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(PAGE, 2.6 + 0.07 * len(colours))
    for method, own in losses.groupby("method", sort=False):
        colour = colours[method]
        axes.plot(own["epoch"], own["loss"], color=colour, label=method, marker=".", markersize=3)
        axes.plot(own["epoch"], own["held_back"], color=colour, linestyle="--", linewidth=0.9)
    axes.plot([], [], color=MUTED, linestyle="--", linewidth=0.9, label="held-back volumes")
    axes.margins(y=0.1)
    axes.set(xlabel="Epoch", ylabel="Cross-entropy", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(**key_below(axes.get_legend_handles_labels()[1]))
    return figure
