"""The scatter plot of `--correlate`."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.core import formats
from bids_ecgcn.report.figures.drawing import as_pixels, canvas, key_below, legend

MARKERS = "os^Dv"


def scatter(
    points: pd.DataFrame, rows: pd.DataFrame, colours: Mapping[str, str], column: str, score: str
) -> Figure:
    """A partial regression plot of one column, with a line for each group and none through all.

    `points` are its rows of correlation_points.tsv, and `rows` those of correlations.tsv.
    """
    figure, axes = canvas(height=3.1)
    size = np.clip(45 / np.sqrt(len(points)), 2.5, 5)
    entries = []
    for group, r, marker in zip(rows["group"], rows["r"], cycle(MARKERS)):
        own = points[points["group"] == group]
        x = own["value_adjusted"]
        y = own["score_adjusted"]
        axes.plot(x, y, marker, color=colours[group], alpha=0.5, ms=size, mew=0)
        ends = np.array([x.min(), x.max()])
        line = y.mean() + r * y.std() / x.std() * (ends - x.mean())
        axes.plot(ends, line, color=colours[group], zorder=3)
        entries.append((f"{formats.shortened(group, 20)}: r = {formats.fixed(r)}", colours[group]))
    as_pixels(axes, len(points))
    axes.set(xlabel=f"{column}, adjusted", ylabel=f"{score}, adjusted")
    legend(figure, entries, MARKERS, **key_below([label for label, _ in entries]))
    return figure
