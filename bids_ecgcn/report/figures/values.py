"""People's values of single connections: by group, or against a number.

`values` has a table for each connection, under its two ends, with `truth` and `value_adjusted`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bids_ecgcn.core import formats
from bids_ecgcn.report.figures.drawing import GUIDE, as_pixels, canvas, key_under, label_rows
from bids_ecgcn.report.style import CASE, CONTROL, INK, group_colours

Values = Mapping[tuple[str, str], pd.DataFrame]
WIDTH = 5.4  # Inches
DASH = "\N{EN DASH}"


def by_group(values: Values, groups: Mapping[Any, str], label: str, ax: Axes | None) -> Figure:
    """A row for each connection, with each group's points under its box plot."""
    figure, axes = canvas(WIDTH, 0.8 + 0.22 * len(groups) * len(values), ax)
    colours = group_colours(groups)
    step = 0.8 / len(groups)
    rng = np.random.default_rng(0)
    points = sum(map(len, values.values()))
    boxes = {}
    for number, (truth, colour) in enumerate(colours.items()):
        x = []
        y = []
        for row, people in enumerate(values.values()):
            own = people.loc[people["truth"] == truth, "value_adjusted"].to_numpy()
            place = row + (number - (len(groups) - 1) / 2) * step
            boxes[place] = own
            x.append(own)
            y.append(place + rng.uniform(-0.36, 0.36, len(own)) * step)
        size = np.clip(30 / np.sqrt(points / len(values)), 1.4, 3.2)
        axes.plot(np.concat(x), np.concat(y), "o", color=colour, alpha=0.5, ms=size, mew=0)
    as_pixels(axes, points)
    thin = {"color": INK, "linewidth": 0.6}
    axes.boxplot(
        list(boxes.values()),
        positions=list(boxes),
        widths=0.72 * step,
        orientation="horizontal",
        manage_ticks=False,
        showfliers=False,
        showcaps=False,
        boxprops=thin,
        whiskerprops=thin,
        medianprops={"color": INK, "linewidth": 1.3, "solid_capstyle": "butt"},
    )
    label_rows(axes, [f"{one} {DASH}\n{other}" for one, other in values], shorten=False)
    axes.tick_params(axis="y", labelsize=6.5)
    axes.grid(False)
    if axes.get_xlim()[0] < 0 < axes.get_xlim()[1]:
        axes.axvline(0, **GUIDE)
    axes.set_xlabel(label)
    names = formats.short_labels(groups.values())
    handles = [
        Line2D([], [], color=colour, marker="o", linestyle="", label=names[groups[truth]])
        for truth, colour in colours.items()
    ]
    key_under(axes, handles, min(len(handles), 3))
    return figure


def against_number(values: Values, outcome: str, label: str, ax: Axes | None) -> Figure:
    """A scatter plot for each connection, with its line of least squares. `ax` takes the first."""
    if ax or len(values) == 1:
        figure, axes = canvas(ax=ax)
        panels = [axes]
    else:
        rows = math.ceil(len(values) / 2)
        figure = Figure((WIDTH, 2.1 * rows), layout="constrained")
        panels = [figure.add_subplot(rows, 2, n + 1) for n in range(len(values))]
    for axes, (ends, people) in zip(panels, values.items(), strict=False):
        x = people["truth"]
        y = people["value_adjusted"]
        slope, intercept = np.polyfit(x, y, 1)
        colour = CASE if slope > 0 else CONTROL
        size = np.clip(35 / np.sqrt(len(people)), 1.5, 4)
        axes.plot(x, y, "o", color=colour, alpha=0.5, ms=size, mew=0)
        as_pixels(axes, len(people) * len(panels))
        span = np.array([x.min(), x.max()])
        axes.plot(span, intercept + slope * span, color=INK, linewidth=1)
        axes.set_title(f" {DASH}\n".join(ends), size=7, weight="normal")
        axes.set(xlabel=outcome, ylabel=label)
    return figure
