"""Figures of how well the models did: in all, in subgroups, and at identification."""

import math
from collections.abc import Mapping
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import with_interval
from bids_ecgcn.report.figures.drawing import (
    GUIDE,
    MAX_SITES,
    PAGE,
    UNIT_SQUARE,
    as_pixels,
    canvas,
    key_below,
    key_under,
    label_rows,
    legend,
    right_of,
)
from bids_ecgcn.report.results import row_ids, site_sizes
from bids_ecgcn.report.style import CASE, CONTROL, INK, MUTED, RULE, SERIES, group_colours

Colours = Mapping[str, str]  # The models to draw

MAX_NAMED = 40  # People on an axis
_IN_FIGURES: Mapping[str, str] = {
    Finding.SHOWN: "significant",
    Finding.NOT_SHOWN: "not significant",
    Finding.CONFOUNDED: "confounded",
}


def forest(
    verdicts: pd.DataFrame, colours: Colours, kind: type[Target], ax: Axes | None = None
) -> Figure:
    """A forest plot of the models. A point is filled only where the verdict is `shown`."""
    figure, axes = canvas(PAGE, 0.8 + 0.3 * len(verdicts), ax)
    rows = np.arange(len(verdicts))
    means = verdicts[kind.headline]
    shades = [colours.get(name, MUTED) for name in verdicts["model"]]
    faces = np.where(verdicts["verdict"] == Finding.SHOWN, shades, "white").tolist()
    axes.hlines(rows, verdicts["ci_low"], verdicts["ci_high"], shades, linewidth=1.6)
    axes.scatter(means, rows, 26, faces, edgecolors=shades, zorder=3, clip_on=False)
    axes.axvline(kind.chance_level, **GUIDE)
    label_rows(axes, verdicts["model"].tolist())
    for row, (mean, each) in enumerate(zip(means, verdicts.itertuples(), strict=True)):
        found = formats.RoundedEstimate.of(mean, each.ci_low, each.ci_high, kind.chance_level)
        beside: dict[str, Any] = {"size": 7.5, "transform": right_of(axes)}
        axes.text(1, row, f"{found.mean} ({found.interval})", va="bottom", **beside)
        axes.text(1, row + 0.05, _IN_FIGURES[str(each.verdict)], va="top", color=MUTED, **beside)
    _interval_axis(axes, kind, [*verdicts["ci_low"], *means])
    return figure


def _interval_axis(axes: Axes, kind: type[Target], values: list[float]) -> None:
    """A forest plot's axis, from below chance and all `values` up to 1."""
    lowest = np.nanmin([kind.chance_level - 0.08, *values])
    axes.set(xlim=(lowest - 0.02, 1), xlabel=f"{kind.headline_title} (95% interval)")


def predicted_against_true(
    predictions: pd.DataFrame,
    outcome: str,
    colour: str,
    unit: str | None,
    r: str,
    ax: Axes | None = None,
) -> Figure:
    """With the line of least squares, which the key labels with the text `r`."""
    figure, axes = canvas(height=3.3, ax=ax)
    people = predictions.groupby(row_ids(predictions))[["truth", "score"]].mean()
    size = np.clip(45 / np.sqrt(len(people)), 2, 5)
    axes.plot(people["truth"], people["score"], "o", color=colour, alpha=0.6, ms=size, mew=0)
    as_pixels(axes, len(people))
    ends = [people.min(axis=None), people.max(axis=None)]
    axes.plot(ends, ends, **GUIDE)
    span = np.array([people["truth"].min(), people["truth"].max()])
    slope, intercept = np.polyfit(people["truth"], people["score"], 1)
    line = axes.plot(span, intercept + slope * span, color=INK, linewidth=1.1, label=r)
    name = formats.with_unit(formats.shortened(outcome, 56), unit)
    axes.set(xlabel=fill(f"True {name}", 42), ylabel=fill(f"Predicted {name}", 42))
    key_under(axes, line, 1)
    return figure


def calibration(bins: pd.DataFrame, colours: Colours, ax: Axes | None = None) -> Figure:
    """A reliability diagram, from the rows of calibration.tsv."""
    figure, axes = canvas(height=3.3, ax=ax)
    axes.plot([0, 1], [0, 1], **GUIDE)
    for rank, (model, colour) in enumerate(colours.items()):
        own = bins[bins["model"] == model]
        x = own["mean_score"]
        y = own["share_of_cases"]
        sizes = own["predictions"]
        axes.plot(x, y, color=colour, linewidth=0.6, alpha=0.6)
        axes.scatter(
            x, y, 3 + 110 * sizes / sizes.sum(), colour, lw=0, zorder=20 - rank, clip_on=False
        )
    axes.set(xlabel="Score", ylabel="Share who are cases", **UNIT_SQUARE)
    _key(axes, colours)
    return figure


def confusion(
    predictions: pd.DataFrame, groups: Mapping[Any, str], ax: Axes | None = None
) -> Figure:
    """People per repeat, shaded by their share of the row."""
    many = len(groups) > 2
    figure, axes = canvas(height=3 if many else 2.4, ax=ax)
    cells = pd.crosstab(predictions["truth"], predictions["predicted"])
    cells = cells.reindex(index=list(groups), columns=list(groups), fill_value=0)
    counts = cells.to_numpy() / predictions["repeat"].nunique()
    shares = counts / counts.sum(axis=1, keepdims=True)
    axes.pcolormesh(shares, cmap="Blues", vmin=-0.1, vmax=1.1, edgecolors="white")
    size = min(9, 50 / len(groups))
    for (row, column), share in np.ndenumerate(shares):
        text = f"{round(counts[row, column], 1):g}"
        colour = "white" if share > 0.62 else INK
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=size, color=colour)
    places = np.arange(len(groups)) + 0.5
    names = list(formats.short_labels(groups.values(), 16).values())
    crowded = many and len(groups) * max(map(len, names)) > 36
    slanted: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(places, names, **(slanted if crowded else {}))
    axes.set_yticks(places, names)
    axes.set(xlabel="Predicted", ylabel="True", ylim=(len(groups), 0), frame_on=False)
    axes.tick_params(length=0)
    return figure


def scores(
    predictions: pd.DataFrame,
    groups: Mapping[Any, str],
    units: str,
    label: str,
    ax: Axes | None = None,
) -> Figure:
    """A histogram of the scores in each of two groups."""
    figure, axes = canvas(height=2.4, ax=ax)
    people = predictions.groupby(row_ids(predictions))[["truth", "score"]].mean()
    colours = group_colours(groups)
    for truth, colour in colours.items():
        counts, edges = np.histogram(people.loc[people["truth"] == truth, "score"], 20, (0, 1))
        axes.stairs(counts, edges, fill=True, color=colour, alpha=0.2)
        axes.stairs(counts, edges, color=colour, linewidth=1.1)
    axes.axvline(0.5, **GUIDE)
    axes.locator_params("y", integer=True)
    axes.set(xlabel=label, ylabel=units.capitalize())
    _key(axes, {groups[truth]: colour for truth, colour in colours.items()})
    return figure


def sites(results: pd.DataFrame, colours: Colours, kind: type[Target], units: str) -> Figure:
    """Each model's headline metric within each site, from the rows of sites.tsv."""
    sizes = site_sizes(results.groupby("site").first()).head(MAX_SITES)
    figure, axes = canvas(PAGE, 1.2 + 0.17 * len(sizes))
    shifts = (np.arange(len(colours)) - (len(colours) - 1) / 2) * 0.18
    for marker, shift, (model, colour) in zip("osD^", shifts, colours.items(), strict=False):
        own = results[results["model"] == model].set_index("site").loc[sizes.index]
        places = np.arange(len(sizes)) + shift
        axes.plot(own[kind.headline], places, marker, color=colour, label=model, clip_on=False)
    axes.axvline(kind.chance_level, **GUIDE)
    label_rows(axes, [f"{formats.shortened(site, 18)} ({n})" for site, n in sizes.items()])
    axes.grid(axis="y")
    axes.set_xlim(2 * kind.chance_level - 1, 1)  # Chance in the middle
    axes.set(xlabel=f"{kind.headline_title} within the site", ylabel=f"Site ({units})")
    figure.legend(**key_below(list(colours)))
    return figure


def permutations(null: pd.DataFrame, colour: str, kind: type[Target]) -> Figure:
    """The null distribution of the headline metric, beside its observed value."""
    figure, axes = canvas(height=2.4)
    observed = null["permutation"] == 0
    permuted = null.loc[~observed, kind.headline].dropna().to_numpy()
    axes.hist(permuted, even_bins(permuted).tolist(), histtype="stepfilled", color=RULE)
    axes.axvline(kind.chance_level, **GUIDE)
    axes.axvline(null.loc[observed, kind.headline].iloc[0], color=colour)
    axes.locator_params("y", integer=True)
    axes.set(xlabel=kind.headline_title, ylabel="Reruns")
    _key(axes, {"Shuffled": RULE, "As observed": colour})
    return figure


def even_bins(values: Array) -> Array:
    """Bin edges that hold equally many possible values, as a small study's AUC is discrete."""
    steps = np.diff(np.sort(values))
    steps = steps[steps > 1e-5]  # Smaller ones are rounding.
    step = steps.min() if len(steps) else 0.02
    wanted = np.ptp(values) / np.clip(np.sqrt(len(values)), 8, 30)
    width = step * max(np.ceil(wanted / step), 1)
    return np.arange(values.min() - step / 2, values.max() + width, width)


def training(losses: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(height=2.4)
    for model, colour in colours.items():
        own = losses[losses["model"] == model]
        own = own.iloc[:: math.ceil(len(own) / 400)]  # At most 400 points
        axes.fill_between(own["epoch"], own["low"], own["high"], color=colour, alpha=0.18, lw=0)
        axes.plot(own["epoch"], own["loss"], color=colour, marker="o" if len(own) == 1 else "")
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    _key(axes, colours)
    return figure


def _key(axes: Axes, colours: Colours) -> None:
    labels = formats.short_labels(colours, 26)
    handles = [Line2D([], [], color=colours[name], label=labels[name]) for name in colours]
    key_under(axes, handles, len(labels) if sum(len(n) + 5 for n in colours) < 50 else 2)


def variants_forest(
    rows: pd.DataFrame, kind: type[Target], overall: float, chance: float | None = None
) -> Figure:
    """A forest plot of subgroups, or of the variants of `--robustness`.

    `rows` have `label`, `people`, `mean`, `ci_low`, `ci_high`, `block` and `marked`. A rule is
    drawn between blocks, and a marked row gets a diamond.

    With `chance`, an interval gets the decimals that show on which side of it it ends.
    """
    labels = [f"{formats.shortened(row.label, 36)} ({row.people})" for row in rows.itertuples()]
    figure, axes = canvas(PAGE, 0.65 + 0.2 * len(rows))
    places = np.arange(len(rows))
    shades = np.where(rows["marked"], CASE, SERIES[0]).tolist()
    axes.hlines(places, rows["ci_low"], rows["ci_high"], shades, linewidth=1.4)
    for marked, marker, colour in ((False, "o", SERIES[0]), (True, "D", CASE)):
        own = rows["marked"].to_numpy() == marked
        axes.plot(rows["mean"][own], places[own], marker, color=colour, ms=4.5, clip_on=False)
    axes.axvline(kind.chance_level, **GUIDE)
    axes.axvline(overall, color=MUTED, linewidth=0.7, zorder=1)
    label_rows(axes, labels, shorten=False)
    for start in np.flatnonzero(rows["block"].ne(rows["block"].shift()))[1:]:
        axes.axhline(start - 0.5, color=RULE, linewidth=0.6)
    beside = right_of(axes)
    for place, row in enumerate(rows.itertuples()):
        text = with_interval(row, chance)
        axes.text(1, place, text, va="center", size=7.5, transform=beside)
    _interval_axis(axes, kind, [*rows["ci_low"], *rows["mean"]])
    return figure


def learning_curve(rows: pd.DataFrame, kind: type[Target], units: str) -> Figure:
    figure, axes = canvas(height=2.4)
    rows = rows.sort_values("trained_on")
    sizes = rows["trained_on"]
    axes.fill_between(sizes, rows["ci_low"], rows["ci_high"], color=SERIES[0], alpha=0.18, lw=0)
    axes.plot(sizes, rows["mean"], "o-", color=SERIES[0])
    axes.axhline(kind.chance_level, **GUIDE)
    axes.locator_params("x", integer=True)
    axes.set(xlabel=f"{units.capitalize()} trained on", ylabel=kind.headline_title, xlim=(0, None))
    return figure


def accuracy(curves: pd.DataFrame, colours: Colours) -> Figure:
    figure, axes = canvas(PAGE, 3.1 + 0.07 * len(colours))
    draw_accuracy(axes, curves, colours)
    figure.legend(**key_below(axes.get_legend_handles_labels()[1]))
    return figure


def draw_accuracy(axes: Axes, curves: pd.DataFrame, colours: Colours) -> None:
    """The accuracy of identification by the length of a clip."""
    for number, (method, colour) in enumerate(colours.items()):
        own = curves[curves["method"] == method]
        if number == 0 or len(colours) <= 3:
            low = 100 * own["ci_low"]
            high = 100 * own["ci_high"]
            axes.fill_between(own["frames"], low, high, color=colour, alpha=0.15, linewidth=0)
        marker = "osD^v"[number % 5]
        axes.plot(own["frames"], 100 * own["accuracy"], marker=marker, color=colour, label=method)
    axes.axhline(100 * curves["chance"].iloc[0], label="chance", **GUIDE)
    axes.set(xscale="log", xlabel="Frames in a clip", ylabel="Accuracy (%)", ylim=(0, 102))
    ticks: list[int] = []
    for frames in sorted(set(curves["frames"]), reverse=True):
        if not ticks or ticks[-1] > 1.45 * frames:  # Closer labels would overlap.
            ticks.append(frames)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")


def identity_confusion(counts: pd.DataFrame) -> Figure:
    """A square wherever a person's test scan was given to someone."""
    figure, axes = canvas(height=3.5)
    people = len(counts)
    true, named = np.nonzero(counts.to_numpy())
    for right, colour in ((True, CONTROL), (False, CASE)):
        own = (true == named) == right
        size = np.clip(165 / people, 2, 14)
        axes.plot(named[own], true[own], "s", color=colour, markersize=size, markeredgewidth=0)
    ticks = range(0, people, math.ceil(people / MAX_NAMED))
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


def identifier_training(losses: pd.DataFrame, colours: Colours) -> Figure:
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
