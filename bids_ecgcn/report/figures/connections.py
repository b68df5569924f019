"""Connections on a circle (Figure 3 of Jun et al. 2020), in the brain, and by pair of networks.

`edges` has a row per pair of regions, the strongest first, with `source`, `target`, `strength`,
`pale`, `effect`, and `arrow`: 1 towards the target, -1 towards the source, or 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, PathPatch, Wedge
from matplotlib.path import Path

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.report.figures.drawing import PAGE, canvas, legend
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
    strength: str
    pale: str = ""


def circle(edges: pd.DataFrame, layout: Layout, key: EdgeKey) -> Figure:
    regions = _around(layout)
    named = regions[regions.index.isin([*edges["source"], *edges["target"]])]
    labels = {name: formats.shortened(formats.region(name)) for name in named.index}
    # Room for the longest name on every side.
    reach = 1.2 + 0.033 * max(map(len, labels.values()))
    height = min(2.7 * reach + 0.6 + len(named) / 40, 6.6)
    figure, axes = canvas(float(np.clip(height + 1.1 * bool(layout.bands), 5.4, PAGE)), height)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set_axis_off()
    _ring(axes, regions)
    places = spread(named["angle"].to_numpy(), LABEL_GAP, 90 + LABEL_GAP / 2, 450 - LABEL_GAP / 2)
    _label(axes, list(labels.values()), named["angle"].to_numpy(), places)

    def chord(start: str, end: str) -> Path:
        one = 0.99 * _point(regions.at[start, "angle"])
        other = 0.99 * _point(regions.at[end, "angle"])
        bend = (one + other) / 2 * 0.7 * (1 - np.linalg.norm(one - other) / 2) ** 2
        return Path([one, bend, other], [Path.MOVETO, Path.CURVE3, Path.CURVE3])

    draw_edges(axes, edges, key, chord)
    if set(regions["hemisphere"].dropna()) == {"L", "R"}:
        for x, side in ((0, "left"), (1, "right")):
            name = f"{side.capitalize()} hemisphere"
            axes.text(x, 1, name, color=MUTED, ha=side, va="top", transform=axes.transAxes)
    edge_key(figure, edges, key)
    network_key(figure, layout.bands)
    return figure


def draw_edges(
    axes: Axes, edges: pd.DataFrame, key: EdgeKey, route: Callable[[str, str], Path]
) -> None:
    """Width shows strength, and colour the sign of the effect. The strongest lie on top."""
    for edge in edges.iloc[::-1].itertuples():
        ends = (edge.target, edge.source) if edge.arrow < 0 else (edge.source, edge.target)
        patch = FancyArrowPatch(
            path=route(*ends),
            arrowstyle="-|>" if edge.arrow else "-",
            mutation_scale=9,
            linewidth=_width(edge.strength, edges),
            color=(CASE if edge.effect > 0 else CONTROL) if key.signs else INK,
            alpha=PALE if edge.pale else 0.9,
            zorder=3,
        )
        patch.set_in_layout(False)
        axes.add_artist(patch)


def _width(strength: float, edges: pd.DataFrame) -> float:
    """Over the range that is drawn: the few that pass are too alike for a scale from zero."""
    return float(np.interp(strength, [edges["strength"].min(), edges["strength"].max()], WIDTHS))


def edge_key(figure: Figure, edges: pd.DataFrame, key: EdgeKey) -> None:
    """A legend of the lines' colours, widths and marks, in two rows."""
    colours = zip(key.signs, (CASE, CONTROL), strict=False)
    lines = [Line2D([], [], color=c, lw=2, label=formats.shortened(s, 32)) for s, c in colours]
    for each in dict.fromkeys([edges["strength"].max(), edges["strength"].min()]):
        label = f"{key.strength} = {formats.significant(each)}"
        lines.append(Line2D([], [], color=INK, lw=_width(each, edges), label=label))
    if edges["pale"].any():
        lines.append(Line2D([], [], color=INK, lw=2, alpha=PALE, label=key.pale))
    if edges["arrow"].any():
        lines.append(Line2D([], [], color=INK, marker=">", label="Direction, by skewness"))
    figure.legend(handles=lines, loc="outside lower center", ncols=(len(lines) + 1) // 2)


def network_key(figure: Figure, bands: Sequence[NetworkBand]) -> None:
    if 0 < len(bands) <= 30:
        entries = [(formats.shortened(band.name, 16), band.colour) for band in bands]
        legend(figure, entries, "s", loc="outside right center", handletextpad=0.2)


def networks(pairs: pd.DataFrame, layout: Layout, directed: bool, signs: Sequence[str]) -> Figure:
    """The t of each pair's mean connection, from the rows of networks.tsv."""
    known = {*pairs["source"], *pairs["target"]}
    names = pd.Index([band.name for band in layout.bands if band.name in known])
    if not directed:
        pairs = pd.concat([pairs, pairs.rename(columns={"source": "target", "target": "source"})])
    rows = names.get_indexer(pairs["source"])
    columns = names.get_indexer(pairs["target"])
    grid = np.full((len(names), len(names)), np.nan)
    grid[rows, columns] = pairs["robust_t"]
    figure, axes = canvas(height=3.6)
    most = np.nanmax(np.abs(grid))
    shades = LinearSegmentedColormap.from_list("t", DIVERGING[1:-1] if signs else DIVERGING[3:-1])
    scale = {"vmin": -most if signs else 0, "vmax": most, "cmap": shades.with_extremes(bad=RULE)}
    mesh = axes.pcolormesh(grid, ec="white", lw=0.2, **scale)
    passed = pairs["q"].to_numpy() <= formats.SIGNIFICANT
    sure = pairs["p_fwe"].to_numpy() <= formats.SIGNIFICANT
    size = min(22, 2400 / len(names) ** 2)
    for marked, fill, label in ((passed, "none", "q"), (passed & sure, INK, "Also family-wise p")):
        x = columns[marked] + 0.5
        y = rows[marked] + 0.5
        axes.scatter(x, y, size, fc=fill, ec=INK, lw=0.6, label=f"{label} \u2264 0.05")
    figure.legend(loc="outside lower center", ncols=2, handletextpad=0)
    ticks = np.arange(len(names)) + 0.5
    labels = [formats.shortened(name, 14) for name in names]
    axes.set_xticks(ticks, labels, rotation=90, rotation_mode="anchor", ha="right", va="center")
    axes.set_yticks(ticks, labels)
    axes.tick_params(length=0, labelsize=min(7, 110 / len(names)))
    axes.set(ylim=(len(names), 0), frame_on=False)
    if directed:
        axes.set(xlabel="Target network", ylabel="Source network")
    title = f"t (above 0: {formats.shortened(signs[0], 32)})" if signs else "Root of F"
    figure.colorbar(mesh, label=title, aspect=30).outline.set_visible(False)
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


def _ring(axes: Axes, regions: pd.DataFrame) -> None:
    """An arc for each stretch of one network."""
    arcs = regions.groupby((regions["arc"] != regions["arc"].shift()).cumsum())
    half = regions["half"].iloc[0]
    ends = zip(arcs["angle"].min() - half, arcs["angle"].max() + half, strict=True)
    wedges = [Wedge((0, 0), 1 + RING, low, high, width=RING) for low, high in ends]
    ring = PatchCollection(wedges, facecolor=arcs["colour"].first().tolist(), linewidth=0)
    axes.add_collection(ring, autolim=False)


def _label(axes: Axes, names: Sequence[str], angles: Array, places: Array) -> None:
    """Write each name outwards at its place, with a line back to its region's angle."""
    lines = []
    for name, angle, place in zip(names, angles, places, strict=True):
        start = _point(angle)
        end = _point(place)
        lines.append([start, 1.065 * start, 1.12 * end, 1.135 * end])
        x, y = 1.15 * end
        turn: dict[str, Any] = {"rotation": place + 180 if x < 0 else place, "va": "center"}
        turn |= {"ha": "right" if x < 0 else "left", "rotation_mode": "anchor"}
        axes.text(x, y, name, size=6.5, in_layout=False, **turn)
    axes.add_collection(LineCollection(lines, colors=INK, linewidths=0.4), autolim=False)


def glass_brain(edges: pd.DataFrame, layout: Layout, key: EdgeKey) -> Figure:
    figure = Figure((PAGE, 2.9), layout="constrained")
    regions = layout.regions.set_index("name")
    shown = regions[regions.index.isin([*edges["source"], *edges["target"]])]
    panels = figure.subplots(1, 3, width_ratios=[185, 150, 145])
    for axes, view in zip(panels, VIEWS, strict=True):
        _view(axes, view, edges, shown, key)
    edge_key(figure, edges, key)
    network_key(figure, [band for band in layout.bands if band.name in set(shown["network"])])
    return figure


def outline(view: str) -> Path:
    """One view of nilearn's glass brain, in mm.

    Its file is read as data, because importing nilearn.plotting takes longer than the whole page.
    """
    package = find_spec("nilearn")
    assert package is not None and package.origin is not None
    folder = FilePath(package.origin).parent / "plotting" / "glass_brain_files"
    drawing = read_json(folder / f"brain_schematics_{view}.json")
    strokes = [item["pts"] for path in drawing["paths"] for item in path["items"]]
    codes = [c for pts in strokes for c in (Path.MOVETO, *[_CODES[len(pts)]] * (len(pts) - 1))]
    _, _, scale, shift = VIEWS[view]
    return Path(np.concat(strokes) * scale + shift, codes)


def _view(axes: Axes, view: str, edges: pd.DataFrame, regions: pd.DataFrame, key: EdgeKey) -> None:
    coordinates, sides, _, _ = VIEWS[view]
    drawing = outline(view)
    places = regions[coordinates]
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
    for x, side in zip((0.03, 0.97), sides, strict=True):
        axes.text(x, 0.95, side, color=MUTED, ha="center", va="center", transform=axes.transAxes)
    axes.margins(0.01)
    axes.set_aspect("equal")
    axes.set_axis_off()
