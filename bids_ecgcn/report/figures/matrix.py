"""A region-by-region matrix, in the order of the networks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.report.figures.drawing import canvas, inches
from bids_ecgcn.report.style import DIVERGING, INK, MUTED, RULE, Layout, spread

MAX_NAMED = 30  # Regions or networks on an axis
STRIP = 0.025  # The width of the networks' colours, as a share of the matrix's
_LEADER = "_leader"  # Marks a line from a network to its name


def cells(rows: pd.DataFrame, column: str, layout: Layout, mirrored: bool) -> Array:
    """(source, target) in the order of `layout`, with NaN where `rows` have no value."""
    names = pd.Index(layout.names)
    sources = names.get_indexer(rows["source"])
    targets = names.get_indexer(rows["target"])
    grid = np.full((len(names), len(names)), np.nan)
    grid[sources, targets] = rows[column]
    if mirrored:
        grid[targets, sources] = rows[column]
    return grid


def colour_limit(values: pd.Series) -> float:
    """The end of the colour scale. The few strongest connections would leave all others pale."""
    return float(values.abs().quantile(0.99)) or 1.0


def matrix(
    grid: Array, layout: Layout, label: str, limits: tuple[float, float], ax: Axes | None
) -> Figure:
    """A scale from 0 is for values without a sign."""
    figure, axes = canvas(height=3.5, ax=ax)
    signed = limits[0] < 0
    shades = LinearSegmentedColormap.from_list("matrix", DIVERGING if signed else DIVERGING[3:])
    image = axes.imshow(grid, shades.with_extremes(bad=RULE), interpolation="none")
    image.set_clim(*limits)
    axes.tick_params(length=0, labelsize=6)
    axes.spines[:].set(visible=True, color=MUTED, linewidth=0.4)
    axes.set_xticks([])
    if 0 < len(layout.bands) <= MAX_NAMED:
        _mark_networks(axes, layout)
    elif len(grid) <= MAX_NAMED:
        labels = formats.region_labels(layout.names, 22)
        axes.set_yticks(range(len(grid)), list(labels.values()), parse_math=False)
        axes.tick_params(labelsize=min(6, 64 * inches(axes) / len(grid)))
    elif layout.bands:
        axes.set(yticks=[], ylabel="Regions, by network")
    else:
        numbers = np.unique(np.linspace(1, len(grid), 5).round().astype(int))
        axes.set_yticks(numbers - 1, numbers.astype(str))
        axes.set_ylabel("Region, in the atlas's order")
    bar_axes = axes.inset_axes((0.1, -0.09, 0.8, 0.035))
    extend = "both" if signed else "max"
    bar = figure.colorbar(image, bar_axes, orientation="horizontal", extend=extend)
    bar.set_label(label, size=7)
    bar.outline.set_visible(False)
    bar_axes.locator_params(nbins=4)
    bar_axes.tick_params(labelsize=6.5, length=2)
    return figure


def _mark_networks(axes: Axes, layout: Layout) -> None:
    """A strip of colour beside and under each network, a line after it, and its name."""
    size = len(layout.regions)
    strip = STRIP * size
    for band in layout.bands:
        start = band.start - 0.5
        beside = Rectangle((-0.5 - strip, start), strip, band.size)
        under = Rectangle((start, size - 0.5), band.size, strip)
        for patch in (beside, under):
            patch.set(facecolor=band.colour, linewidth=0, clip_on=False, in_layout=False)
            axes.add_artist(patch)
        if band.start:
            axes.axhline(start, color=INK, linewidth=0.25, alpha=0.6)
            axes.axvline(start, color=INK, linewidth=0.25, alpha=0.6)
    points = 72 * inches(axes)
    font = min(6.5, 0.85 * points / len(layout.bands))
    gap = min(1.15 * font / points, 1 / len(layout.bands)) * size
    middles = np.array([band.start + (band.size - 1) / 2 for band in layout.bands])
    places = spread(middles, gap, gap / 2 - 0.5, size - 0.5 - gap / 2)
    labels = formats.short_labels([band.name for band in layout.bands], 16)
    axes.set_yticks(places, list(labels.values()), parse_math=False)
    axes.tick_params(axis="y", labelsize=font, pad=STRIP * points + 8)
    for band, middle, place in zip(layout.bands, middles, places, strict=True):
        ends = [-0.5 - strip, -0.5 - strip - 6 * size / points]
        line: dict[str, Any] = {
            "color": band.colour,
            "lw": 0.6,
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(ends, [middle, place], scalex=False, scaley=False, label=_LEADER, **line)


def remove_names(axes: Axes) -> None:
    """For a panel whose neighbour on the left has them."""
    axes.set(yticks=[], ylabel="")
    for line in list(axes.lines):
        if line.get_label() == _LEADER:
            line.remove()
