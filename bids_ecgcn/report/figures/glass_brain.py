"""Connections inside nilearn's outline of the brain.

Its drawings are read as data: importing nilearn.plotting takes longer than the whole page.
"""

from importlib.util import find_spec
from pathlib import Path as FilePath

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from bids_ecgcn.core.tables import read_json
from bids_ecgcn.report.figures.connections import Key, draw_edges, edge_key, network_key
from bids_ecgcn.report.figures.gallery import PAGE
from bids_ecgcn.report.layout import Layout
from bids_ecgcn.report.palette import MUTED

# Each drawing's axes, the sides at its left and right, and its scale and shift into MNI mm.
VIEWS = {
    "side": (["y", "z"], "PA", (0.38, 0.38), (-108, -70)),
    "back": (["x", "z"], "LR", (0.39, 0.39), (-73, -73)),
    "top": (["x", "y"], "LR", (0.36, 0.37), (-71, -107)),
}
_CODES = {2: Path.LINETO, 3: Path.CURVE3, 4: Path.CURVE4}  # By the points of a stroke


def glass_brain(edges: pd.DataFrame, layout: Layout, key: Key) -> Figure:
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
    """One view's drawing, in mm."""
    package = find_spec("nilearn")
    assert package is not None and package.origin is not None
    folder = FilePath(package.origin).parent / "plotting" / "glass_brain_files"
    drawing = read_json(folder / f"brain_schematics_{view}.json")
    strokes = [item["pts"] for path in drawing["paths"] for item in path["items"]]
    codes = [c for pts in strokes for c in (Path.MOVETO, *[_CODES[len(pts)]] * (len(pts) - 1))]
    _, _, scale, shift = VIEWS[view]
    return Path(np.concat(strokes) * scale + shift, codes)


def _view(axes: Axes, view: str, edges: pd.DataFrame, regions: pd.DataFrame, key: Key) -> None:
    coordinates, sides, _, _ = VIEWS[view]
    drawing, places = outline(view), regions[coordinates]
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
