"""Figures of the people: their motion, and the graph that joins them."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.report.figures.drawing import (
    COLUMN,
    GUIDE,
    MAX_SITES,
    PAGE,
    as_pixels,
    canvas,
    key_below,
    label_rows,
    legend,
)
from bids_ecgcn.report.style import CONTROL, INK, RULE, group_colours

MARKERS = "^osDv"
TRAINED_ON = "#9aa5b1"
DISTANCE_BINS = 12
LAYOUT_STEPS = 80
MOST_REPELLING = 300  # Nodes in a step of the layout


class _Group(NamedTuple):
    members: pd.Series  # True or false, by person
    colour: str
    marker: str


def _groups(people: pd.DataFrame, groups: Mapping[Any, str]) -> list[_Group]:
    """Each group's members and style. Where a number is predicted, everyone is in one group."""
    styles = zip(group_colours(groups).items(), cycle(MARKERS))
    found = [_Group(people["truth"] == truth, colour, marker) for (truth, colour), marker in styles]
    return found or [_Group(people["truth"].notna(), CONTROL, "o")]


def motion_by_site(
    people: pd.DataFrame, groups: Mapping[Any, str], title: str = "Mean framewise displacement (mm)"
) -> Figure:
    """A row for everyone and, where there are several, for each site."""
    rows = [("Everyone", people)]
    if "site" in people and people["site"].nunique() > 1:
        largest = people["site"].value_counts().index[:MAX_SITES]
        rows += [(site, members) for site, members in people.groupby("site") if site in largest]
    drawn = _groups(people, groups)
    jitter = np.random.default_rng(0)
    row_height = 0.105 * max(len(drawn), 2)
    lane = 0.8 / len(drawn)
    figure, axes = canvas(PAGE, 1 + row_height * len(rows) + 0.4 * (len(rows) < 4))
    for n, (members, colour, marker) in enumerate(drawn):
        values = [own.loc[members, "mean_fd"].dropna() for _, own in rows]
        places = np.arange(len(rows)) - 0.4 + (n + 0.5) * lane
        heights = np.repeat(places, [len(each) for each in values])
        heights += jitter.uniform(-lane / 4, lane / 4, len(heights))
        size = 4 if len(people) < 200 else 2.8
        axes.plot(np.concat(values), heights, marker, color=colour, alpha=0.65, ms=size, mew=0)
        medians = [each.median() for each in values]
        axes.vlines(medians, places - lane / 2, places + lane / 2, INK, zorder=3)
    as_pixels(axes, len(people))
    label_rows(axes, [name for name, _ in rows])
    axes.set_xlabel(title)
    moved = people["mean_fd"]
    if moved.min() > 0 and moved.max() > 10 * moved.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
    _key(figure, groups)
    return figure


def motion_correlations(edges: pd.DataFrame) -> Figure:
    """QC-FC, beside what unrelated motion would give with this many people."""
    figure, axes = canvas(height=2.3)
    values = edges["r"].dropna()
    people = max(edges["n"].median(), 5)
    reach = min(max(values.abs().max(), 3.5 / np.sqrt(people)), 1)
    axes.hist(
        values, 41, range=(-reach, reach), density=True, histtype="stepfilled", color="#9cc3e0"
    )
    grid = np.linspace(-reach, reach, 200)
    null = (1 - grid**2) ** ((people - 4) / 2)
    axes.plot(grid, null / np.trapezoid(null, grid), color=INK, linewidth=0.9)
    axes.set(xlabel="Correlation of a connection with mean FD", ylabel="Density")
    axes.margins(y=0.25)
    legend(axes, [("Observed", "#9cc3e0"), ("If unrelated", INK)], loc="upper left")
    return figure


def motion_by_distance(edges: pd.DataFrame) -> Figure:
    figure, axes = canvas(height=2.3)
    known = edges.dropna(subset=["r", "distance"])
    ranks = known["distance"].rank(method="first")
    bins = known.groupby(ranks * DISTANCE_BINS // (len(known) + 1))
    distance = bins["distance"].median()
    r = bins["r"]
    axes.fill_between(distance, r.quantile(0.25), r.quantile(0.75), color="#cfe2f0", linewidth=0)
    axes.plot(distance, r.median(), "o-", color=CONTROL)
    axes.axhline(0, **GUIDE)
    axes.set(xlabel="Distance between regions (mm)", ylabel="Correlation with mean FD")
    return figure


def population_graph(
    people: pd.DataFrame, links: Array, groups: Mapping[Any, str], outcome: str
) -> Figure:
    """`links` holds (link, 2) positions in `people`. Whoever has no `truth` is grey."""
    figure, axes = canvas(COLUMN, 3.4)
    places = force_layout(len(people), links)
    # One line with gaps, as thousands of lines would make a slow and large file.
    gaps = np.full((len(links), 1, 2), np.nan)
    width = np.clip(6 / np.sqrt(len(people)), 0.15, 0.6)
    axes.plot(*np.hstack([places[links], gaps]).reshape(-1, 2).T, color=RULE, linewidth=width)
    size = np.clip(55 / np.sqrt(len(people)), 1, 5)
    trained_on = people["truth"].isna()
    axes.plot(*places[trained_on].T, "o", color=TRAINED_ON, markersize=0.7 * size, mew=0)
    size *= 1.4
    if groups:
        for members, colour, marker in _groups(people, groups):
            axes.plot(*places[members].T, marker, color=colour, markersize=size, markeredgewidth=0)
    else:
        x, y = places.T
        points = axes.scatter(x, y, size**2, people["truth"], cmap="viridis", lw=0, zorder=3)
        figure.colorbar(points, label=formats.shortened(outcome), location="bottom", shrink=0.6)
    as_pixels(axes, len(people))
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()
    axes.set_title("Held out in colour; trained on in grey", fontsize=7)
    _key(figure, groups)
    return figure


def _key(figure: Figure, groups: Mapping[Any, str]) -> None:
    entries = [(groups[truth], colour) for truth, colour in group_colours(groups).items()]
    if entries:
        legend(figure, entries, MARKERS, **key_below(list(groups.values())))


def force_layout(nodes: int, links: Array) -> Array:
    """(node, 2) places by the force-directed method of Fruchterman and Reingold (1991).

    Gravity keeps unconnected parts in view. In a large graph, the repulsion is estimated from a
    new sample of the nodes at each step.
    """
    rng = np.random.default_rng(0)
    sampled = min(nodes, MOST_REPELLING)
    places = rng.uniform(-0.5, 0.5, (nodes, 2)).astype(np.float32)
    ideal = np.float32(nodes**-0.5)
    one, other = np.vstack([links, links[:, ::-1]]).T
    for limit in np.geomspace(0.2, 0.004, LAYOUT_STEPS, dtype=np.float32):
        squares = (places**2).sum(axis=1)
        pushing = rng.choice(nodes, sampled, replace=False)
        push = places @ (-2 * places[pushing].T)
        push += squares[pushing] + 1e-5
        push += squares[:, None]
        np.divide(np.float32(1 / sampled), push, out=push)  # The ideal length squared, scaled up
        push[pushing, np.arange(sampled)] = 0
        force = places * (push.sum(axis=1, keepdims=True) - 2) - push @ places[pushing]
        apart = places[other] - places[one]
        pull = apart * np.linalg.norm(apart, axis=1, keepdims=True) / (4 * ideal)
        force += np.column_stack([np.bincount(one, each, nodes) for each in pull.T])
        size = np.linalg.norm(force, axis=1, keepdims=True)
        places += force * (limit / np.maximum(size, limit))
    return places
