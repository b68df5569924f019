"""Connections on a circle (Figure 3 of Jun et al. 2020), in the brain, and by pair of networks.

`edges` has a row per pair of regions, the strongest first, with `source`, `target`, `strength`,
`pale`, `effect`, and `arrow`: 1 towards the target, -1 towards the source, or 0.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection, PathCollection
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, PathPatch, Wedge
from matplotlib.path import Path

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.report.figures.drawing import PAGE, canvas, inches, key_under, nilearn_file
from bids_ecgcn.report.style import (
    CASE,
    CONTROL,
    DIVERGING,
    INK,
    MUTED,
    RULE,
    Layout,
    NetworkBand,
    spread,
)

RING = 0.045  # Its thickness, as a share of the radius
LABEL_GAP = 4.0  # Degrees
NETWORK_GAP = 1.2
WIDTHS = (0.7, 3.2)  # In points, of the weakest and the strongest line drawn
PALE = 0.4
LETTER = 0.0078  # Its width in inches, for each point of the font
MAX_NAMED = 50  # Regions around a circle
MANY_LINES = 60  # More are thinner
MOST_LINES = 500  # More are rasterised, and have no arrows

# Each drawing's axes, the sides at its left and right, and its scale and shift into MNI mm.
VIEWS = {
    "side": (["y", "z"], "PA", (0.38, 0.38), (-108, -70)),
    "back": (["x", "z"], "LR", (0.39, 0.39), (-73, -73)),
    "top": (["x", "y"], "LR", (0.36, 0.37), (-71, -107)),
}
_CODES = {2: Path.LINETO, 3: Path.CURVE3, 4: Path.CURVE4}  # By the points of a stroke


@dataclass(frozen=True)
class EdgeKey:
    """What the lines mean."""

    signs: Sequence[str]  # Of a positive and a negative effect; empty if effects have no sign
    strength: str  # Empty if all lines are alike
    pale: str = ""


def circle(edges: pd.DataFrame, layout: Layout, key: EdgeKey, ax: Axes | None = None) -> Figure:
    """Where not all ends can be named, the regions with the most connections are."""
    regions = _around(layout)
    by_degree = pd.concat([edges["source"], edges["target"]]).value_counts().index
    labels = formats.region_labels(layout.names)
    longest = max(len(labels[name]) for name in by_degree[:MAX_NAMED])
    side = min(3.3 + 0.09 * longest + min(len(by_degree), MAX_NAMED) / 40, 6.0)
    figure, axes = canvas(np.clip(side + 1.2 * bool(layout.bands), 5.4, PAGE), side + 0.5, ax)
    side = inches(ax) if ax else side
    font = np.clip(1.6 * side, 5, 6.5)
    # In inches. The longest name has room on every side.
    radius = max(side / 2 - LETTER * font * longest, side / 5) / 1.17
    reach = side / 2 / radius
    gap = max(LABEL_GAP, np.degrees(1.1 * font / 72 / (1.15 * radius)))
    named = regions[regions.index.isin(by_degree[: min(MAX_NAMED, int(320 / gap))])]
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set_axis_off()
    _ring(axes, regions)
    angles = named["angle"].to_numpy()
    places = spread(angles, gap, 90 + gap / 2, 450 - gap / 2)
    _label(axes, [labels[name] for name in named.index], angles, places, font)
    points = dict(zip(regions.index, 0.99 * _point(regions["angle"].to_numpy()).T, strict=True))

    def chord(start: str, end: str) -> Path:
        one = points[start]
        other = points[end]
        bend = (one + other) / 2 * 0.7 * (1 - np.linalg.norm(one - other) / 2) ** 2
        return Path([one, bend, other], [Path.MOVETO, Path.CURVE3, Path.CURVE3])

    draw_edges(axes, edges, key, chord)
    if set(regions["hemisphere"].dropna()) == {"L", "R"}:
        for x, end in ((0, "left"), (1, "right")):
            name = end.capitalize()
            axes.text(x, 1, name, color=MUTED, ha=end, va="top", transform=axes.transAxes)
    network_key(axes, layout.bands, side)
    edge_key(axes, edges, key, side)
    return figure


def draw_edges(
    axes: Axes, edges: pd.DataFrame, key: EdgeKey, route: Callable[[str, str], Path]
) -> None:
    """Width shows strength, and colour the sign of the effect. The strongest lie on top."""
    edges = edges.iloc[::-1]
    colours = np.where(edges["effect"] > 0, CASE, CONTROL) if key.signs else [INK] * len(edges)
    alphas = np.where(edges["pale"], PALE, 0.9)
    widths = _widths(edges["strength"], edges, key)
    if len(edges) > MANY_LINES and (len(edges) > MOST_LINES or not edges["arrow"].any()):
        # The rarer sign lies on top, where it can still be seen.
        order = np.argsort(-pd.Series(colours).map(Counter(colours)).to_numpy(), kind="stable")
        paths = [route(*ends) for ends in edges[["source", "target"]].to_numpy()[order]]
        shades = to_rgba_array(np.array(colours)[order], 0.75 * alphas[order])
        lines = PathCollection(paths, facecolors="none", edgecolors=shades, lw=widths[order])
        lines.set(transform=axes.transData, zorder=3, rasterized=len(edges) > MOST_LINES)
        axes.add_collection(lines, autolim=False)
        return
    for edge, colour, alpha, width in zip(edges.itertuples(), colours, alphas, widths, strict=True):
        ends = (edge.target, edge.source) if edge.arrow < 0 else (edge.source, edge.target)
        patch = FancyArrowPatch(
            path=route(*ends),
            arrowstyle="-|>" if edge.arrow else "-",
            mutation_scale=9,
            linewidth=width,
            color=colour,
            alpha=alpha,
            zorder=3,
        )
        patch.set_in_layout(False)
        axes.add_artist(patch)


def _widths(strengths: Any, edges: pd.DataFrame, key: EdgeKey) -> Array:
    """Over the range that is drawn: the few that pass are too alike for a scale from zero."""
    ends = WIDTHS if key.strength else (1.2, 1.2)
    widths = np.interp(strengths, [edges["strength"].min(), edges["strength"].max()], ends)
    return widths * np.clip(np.sqrt(MANY_LINES / 2 / len(edges)), 0.2, 1)


def edge_key(axes: Axes, edges: pd.DataFrame, key: EdgeKey, width: float) -> None:
    """A legend of the lines' colours, widths and marks, under a drawing of `width` in inches."""
    colours = zip(formats.short_labels(key.signs, 32).values(), (CASE, CONTROL), strict=False)
    lines = [Line2D([], [], color=colour, lw=2, label=sign) for sign, colour in colours]
    ends = [edges["strength"].max(), edges["strength"].min()] if key.strength else []
    for each in dict.fromkeys(ends):
        label = f"{key.strength} = {formats.significant(each)}"
        lines.append(Line2D([], [], color=INK, lw=float(_widths(each, edges, key)), label=label))
    if edges["pale"].any():
        lines.append(Line2D([], [], color=INK, lw=2, alpha=PALE, label=key.pale))
    if edges["arrow"].any() and len(edges) <= MOST_LINES:
        lines.append(Line2D([], [], color=INK, marker=">", label="Direction, by skewness"))
    if lines:
        key_under(axes, lines, max(2, (len(lines) + 1) // 2) if width > 3.6 else 2, points=0)


def network_key(axes: Axes, bands: Sequence[NetworkBand], height: float) -> None:
    """A legend to the right of a drawing of that `height` in inches."""
    if 0 < len(bands) <= 30:
        labels = formats.short_labels([band.name for band in bands], 16)
        squares = [Line2D([], [], color=band.colour, marker="s", ls="", ms=4.5) for band in bands]
        font = np.clip(72 * height / len(bands) / 1.45, 4.5, 7)
        tight: dict[str, Any] = {"handletextpad": 0.1, "labelspacing": 0.3, "borderaxespad": 0}
        place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        key = Legend(axes, squares, list(labels.values()), fontsize=font, **tight, **place)
        axes.add_artist(key).set_clip_on(False)


def networks(
    pairs: pd.DataFrame,
    layout: Layout,
    directed: bool,
    signs: Sequence[str],
    level: float = formats.SIGNIFICANT,
    ax: Axes | None = None,
) -> Figure:
    """The t of each pair's mean connection, from the rows of networks.tsv."""
    known = {*pairs["source"], *pairs["target"]}
    names = pd.Index([band.name for band in layout.bands if band.name in known])
    if not directed:
        pairs = pd.concat([pairs, pairs.rename(columns={"source": "target", "target": "source"})])
    rows = names.get_indexer(pairs["source"])
    columns = names.get_indexer(pairs["target"])
    grid = np.full((len(names), len(names)), np.nan)
    grid[rows, columns] = pairs["robust_t"]
    figure, axes = canvas(height=3.6, ax=ax)
    most = np.nanmax(np.abs(grid))
    shades = LinearSegmentedColormap.from_list("t", DIVERGING[1:-1] if signs else DIVERGING[3:-1])
    scale = {"vmin": -most if signs else 0, "vmax": most, "cmap": shades.with_extremes(bad=RULE)}
    mesh = axes.pcolormesh(grid, ec="white", lw=0.2, **scale)
    passed = pairs["q"].to_numpy() <= level
    sure = pairs["p_fwe"].to_numpy() <= level
    size = min(22, 2400 / len(names) ** 2)
    for marked, fill, label in ((passed, "none", "q"), (passed & sure, INK, "Also family-wise p")):
        x = columns[marked] + 0.5
        y = rows[marked] + 0.5
        axes.scatter(x, y, size, fc=fill, ec=INK, lw=0.6, label=f"{label} \u2264 {level:g}")
    ticks = np.arange(len(names)) + 0.5
    labels = list(formats.short_labels(names, 14).values())
    axes.set_xticks(ticks, labels, rotation=90, rotation_mode="anchor", ha="right", va="center")
    axes.set_yticks(ticks, labels)
    font = min(7, 110 / len(names))
    axes.tick_params(length=0, labelsize=font)
    under = 72 * LETTER * font * max(map(len, labels)) + (20 if directed else 6)
    key_under(axes, axes.collections[-2:], 2, under, handletextpad=0)
    axes.set(ylim=(len(names), 0), frame_on=False)
    if directed:
        axes.set(xlabel="Target network", ylabel="Source network")
    title = f"t (above 0: {formats.shortened(signs[0], 32)})" if signs else "Root of F"
    axes.figure.colorbar(mesh, ax=axes, label=title, aspect=30).outline.set_visible(False)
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


def _point(degrees: float | Array) -> Array:
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])


def _ring(axes: Axes, regions: pd.DataFrame) -> None:
    """An arc for each stretch of one network."""
    arcs = regions.groupby((regions["arc"] != regions["arc"].shift()).cumsum())
    half = regions["half"].iloc[0]
    ends = zip(arcs["angle"].min() - half, arcs["angle"].max() + half, strict=True)
    wedges = [Wedge((0, 0), 1 + RING, low, high, width=RING) for low, high in ends]
    ring = PatchCollection(wedges, facecolor=arcs["colour"].first().tolist(), linewidth=0)
    axes.add_collection(ring, autolim=False)


def _label(axes: Axes, names: Sequence[str], angles: Array, places: Array, font: float) -> None:
    """Write each name outwards at its place, with a line back to its region's angle."""
    lines = []
    for name, angle, place in zip(names, angles, places, strict=True):
        start = _point(angle)
        end = _point(place)
        lines.append([start, 1.065 * start, 1.12 * end, 1.135 * end])
        x, y = 1.15 * end
        turn: dict[str, Any] = {"rotation": place + 180 if x < 0 else place, "va": "center"}
        turn |= {"ha": "right" if x < 0 else "left", "rotation_mode": "anchor"}
        axes.text(x, y, name, size=font, in_layout=False, **turn)
    axes.add_collection(LineCollection(lines, colors=INK, linewidths=0.4), autolim=False)


def glass_brain(
    edges: pd.DataFrame, layout: Layout, key: EdgeKey, ax: Axes | None = None
) -> Figure:
    """Three views, side by side in one pair of axes."""
    figure, axes = canvas(PAGE, 2.9, ax)
    regions = layout.regions.set_index("name")
    shown = regions[regions.index.isin([*edges["source"], *edges["target"]])]
    left = 0.0
    for view in VIEWS:
        left += _view(axes, view, edges, shown, key, left) + 12
    axes.margins(0.01)
    axes.set_aspect("equal")
    axes.set_axis_off()
    width = axes.bbox.width / figure.dpi
    height = axes.bbox.height / figure.dpi
    network_key(axes, [band for band in layout.bands if band.name in set(shown["network"])], height)
    edge_key(axes, edges, key, width)
    return figure


def outline(view: str) -> Path:
    """One view of nilearn's glass brain, in mm."""
    drawing = read_json(nilearn_file(f"plotting/glass_brain_files/brain_schematics_{view}.json"))
    strokes = [item["pts"] for path in drawing["paths"] for item in path["items"]]
    codes = [c for pts in strokes for c in (Path.MOVETO, *[_CODES[len(pts)]] * (len(pts) - 1))]
    _, _, scale, shift = VIEWS[view]
    return Path(np.concat(strokes) * scale + shift, codes)


def _view(
    axes: Axes, view: str, edges: pd.DataFrame, regions: pd.DataFrame, key: EdgeKey, left: float
) -> float:
    """Draw one view from `left` on, centred on a height of 0. Returns its width."""
    coordinates, sides, _, _ = VIEWS[view]
    drawing = outline(view)
    low = np.min(drawing.vertices, axis=0)
    width, height = np.ptp(drawing.vertices, axis=0)
    shift = np.array([left, -height / 2]) - low
    drawing = Path(drawing.vertices + shift, drawing.codes)
    places = regions[coordinates] + shift
    axes.add_artist(PathPatch(drawing, fill=False, edgecolor="#b4bcc5", lw=0.5, in_layout=False))
    axes.update_datalim(drawing.vertices)
    x, y = places.to_numpy().T
    axes.scatter(x, y, 16, regions["colour"].tolist(), ec="white", lw=0.4, zorder=4)

    def line(start: str, end: str) -> Path:
        one, other = places.loc[[start, end]].to_numpy()
        # Stop short of the node, which would hide an arrowhead.
        other = other - (other - one) * 2 / max(float(np.linalg.norm(other - one)), 7) + 1e-3
        return Path([one, (one + other) / 2, other], [Path.MOVETO, Path.CURVE3, Path.CURVE3])

    draw_edges(axes, edges, key, line)
    for across, side in zip((0.07, 0.93), sides, strict=True):
        axes.text(left + across * width, 70, side, color=MUTED, ha="center", va="center")
    return width
