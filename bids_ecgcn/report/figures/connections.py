"""Connections on a circle (Figure 3 of Jun et al. 2020), and summed by network.

`edges` has a row per pair of regions, the most relevant first, with `source`, `target`,
`relevance`, `discriminant`, `effect`, and `arrow`: 1 towards the target, -1 towards the source, or
0. `signs` says what a positive and a negative effect mean, and is empty if effects have no sign.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Wedge
from matplotlib.path import Path

from bids_ecgcn.core.data import Array
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.gallery import PAGE, canvas, legend
from bids_ecgcn.report.layout import Layout, spread
from bids_ecgcn.report.palette import CASE, CONTROL, INK, MUTED, RULE

RING = 0.045  # Its thickness, as a share of the radius
LABEL_GAP = 4.0  # Degrees
NETWORK_GAP = 1.2


def circle(edges: pd.DataFrame, layout: Layout, signs: Sequence[str]) -> Figure:
    regions = _around(layout)
    named = regions[regions.index.isin([*edges["source"], *edges["target"]])]
    labels = {name: formats.shortened(formats.region(name)) for name in named.index}
    # Room for the longest name on every side.
    reach = 1.2 + 0.033 * max(map(len, labels.values()))
    height = min(2.7 * reach + 0.4 + len(named) / 40, 6.4)
    figure, axes = canvas(min(height + 1.1 * bool(layout.bands), PAGE), height)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set_axis_off()
    stretch = (regions["arc"] != regions["arc"].shift()).cumsum()
    for _, arc in regions.groupby(stretch):
        low, high = (arc["angle"] - arc["half"]).min(), (arc["angle"] + arc["half"]).max()
        axes.add_patch(Wedge((0, 0), 1 + RING, low, high, width=RING, fc=arc["colour"].iloc[0]))
    places = spread(named["angle"].to_numpy(), LABEL_GAP, 90 + LABEL_GAP / 2, 450 - LABEL_GAP / 2)
    for (name, angle), place in zip(named["angle"].items(), places, strict=True):
        _label(axes, labels[name], angle, place)

    def chord(start: str, end: str) -> Path:
        one, other = (0.99 * _point(regions.at[name, "angle"]) for name in (start, end))
        bend = (one + other) / 2 * 0.7 * (1 - np.linalg.norm(one - other) / 2) ** 2
        return Path([one, bend, other], [Path.MOVETO, Path.CURVE3, Path.CURVE3])

    draw_edges(axes, edges, chord)
    if set(regions["hemisphere"].dropna()) == {"L", "R"}:
        for x, side in ((0, "left"), (1, "right")):
            name = f"{side.capitalize()} hemisphere"
            axes.text(x, 1, name, color=MUTED, ha=side, va="top", transform=axes.transAxes)
    edge_key(figure, edges, signs)
    if 0 < len(layout.bands) <= 30:
        entries = [(formats.shortened(band.name, 16), band.colour) for band in layout.bands]
        legend(figure, entries, "s", loc="outside right center", handletextpad=0.2)
    return figure


def draw_edges(
    axes: Axes, edges: pd.DataFrame, route: Callable[[str, str], Path], scale: float = 1
) -> None:
    """Width shows relevance, and colour the sign of the effect."""
    strongest = edges["relevance"].max() or 1
    for edge in edges.iloc[::-1].itertuples():
        ends = (edge.target, edge.source) if edge.arrow < 0 else (edge.source, edge.target)
        change = edge.effect
        patch = FancyArrowPatch(
            path=route(*ends),
            arrowstyle="-|>" if edge.arrow else "-",
            mutation_scale=11 * scale,
            linewidth=0.3 + scale * (0.3 + 1.8 * edge.relevance / strongest),
            color=CASE if change > 0 else CONTROL if change < 0 else MUTED,
            alpha=0.9 if edge.discriminant else 0.45,
            zorder=3,
        )
        patch.set_in_layout(False)
        axes.add_artist(patch)


def edge_key(figure: Figure, edges: pd.DataFrame, signs: Sequence[str]) -> None:
    entries = list(zip(signs, (CASE, CONTROL), strict=False))
    entries += [] if edges["discriminant"].all() else [("Pale: not discriminant", RULE)]
    if entries:
        legend(figure, entries, loc="outside lower center", ncols=3)


def networks(pairs: pd.DataFrame, layout: Layout, directed: bool) -> Figure:
    names = [band.name for band in layout.bands]
    ends = {"index": "source_network", "columns": "target_network"}
    grid = pairs.pivot(**ends, values="relevance").reindex(index=names, columns=names)
    if not directed:
        grid = grid.fillna(grid.T)
    figure, axes = canvas(height=3.2)
    total = pairs["relevance"].sum() or 1
    shades = LinearSegmentedColormap.from_list("relevance", ["#eef1f4", "#8c8ac4", "#332288"])
    mesh = axes.pcolormesh(100 * grid.fillna(0) / total, cmap=shades, vmin=0, ec="white", lw=0.2)
    places, labels = np.arange(len(names)) + 0.5, [formats.shortened(name, 14) for name in names]
    axes.set_xticks(places, labels, rotation=90, rotation_mode="anchor", ha="right", va="center")
    axes.set_yticks(places, labels)
    axes.tick_params(length=0, labelsize=min(7, 110 / len(names)))
    axes.set(ylim=(len(names), 0), frame_on=False)
    axes.set_xlabel("Target network" if directed else "Network")
    axes.set_ylabel("Source network" if directed else "Network")
    figure.colorbar(mesh, label="Share of all relevance (%)", aspect=30).outline.set_visible(False)
    return figure


def _around(layout: Layout) -> pd.DataFrame:
    """Regions by name, anticlockwise from the top: down the left side and up the right one."""
    regions = layout.regions
    right = regions["hemisphere"] == "R"
    regions = pd.concat([regions[~right], regions[right].iloc[::-1]])
    arc = regions.groupby(["hemisphere", "network"], dropna=False, sort=False).ngroup()
    arc = arc if layout.bands else pd.Series(0, regions.index)
    breaks = (arc != arc.shift()).cumsum()
    gap = min(NETWORK_GAP, 60 / breaks.max())
    width = (360 - gap * breaks.max()) / len(regions)
    angle = 90 + (np.arange(len(regions)) + 0.5) * width + (breaks - 0.5) * gap
    colour = regions["colour"] if layout.bands else RULE
    return regions.assign(arc=arc, angle=angle, half=width / 2, colour=colour).set_index("name")


def _point(degrees: float) -> Array:
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])


def _label(axes: Axes, text: str, angle: float, place: float) -> None:
    """Write a name outwards at `place`, with a line back to its region's `angle`."""
    radii, angles = (1, 1.065, 1.12, 1.135), (angle, angle, place, place)
    line = np.array([radius * _point(each) for radius, each in zip(radii, angles, strict=True)])
    axes.plot(*line.T, color=INK, linewidth=0.4, in_layout=False)
    x, y = 1.15 * _point(place)
    turn = {"rotation": place + 180 * (x < 0), "ha": "right" if x < 0 else "left"}
    axes.text(x, y, text, size=6.5, va="center", rotation_mode="anchor", in_layout=False, **turn)
