"""The style of all figures, and the helpers that draw their common parts."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import Transform, offset_copy

from bids_ecgcn.core import formats
from bids_ecgcn.report.style import INK, MUTED, RULE

COLUMN = 3.5  # A journal's column width, in inches
PAGE = 7.2  # Its page width
MAX_SITES = 40  # Rows of a figure; the largest sites get them
MANY_PEOPLE = 2000  # With more, their points are rasterised
UNIT_SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
# A dashed line of reference, such as chance
GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (4, 3)), "zorder": 1}
STYLE: dict[str, Any] = {
    "font.size": 8,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",  # Text stays text
    "pdf.fonttype": 42,  # TrueType; journals refuse Type 3
    "svg.hashsalt": "bids_ecgcn",  # The same results give the same file
    "text.parse_math": False,  # A $ in a user's label is a $
    "text.hinting": "no_hinting",  # Text is as wide in the layout as in print, so none is cut off
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": RULE,
    "grid.linewidth": 0.4,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.handlelength": 1.4,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    **{f"{axis}tick.color": MUTED for axis in "xy"},
    **{f"{axis}tick.labelcolor": INK for axis in "xy"},
    **{f"{axis}tick.labelsize": 7.5 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
}


@contextmanager
def styled() -> Iterator[None]:
    """Figures are to be drawn inside this block, where the user's matplotlibrc has no effect."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph need not be in ours.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        yield


def canvas(
    width: float = COLUMN, height: float = 2.8, ax: Axes | None = None
) -> tuple[Figure, Axes]:
    """A new figure of that size in inches, or else the user's own axes and their figure."""
    if ax is not None:
        return figure_of(ax), ax
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()


def figure_of(axes: Axes) -> Figure:
    """The whole figure, also of axes in a subfigure."""
    return cast(Figure, axes.figure.figure)


def inches(axes: Axes) -> float:
    """The shorter side, before the layout."""
    return min(axes.bbox.size) / figure_of(axes).dpi


def nilearn_file(name: str) -> Path:
    """One of nilearn's data files. Importing nilearn.plotting takes longer than the whole page."""
    package = find_spec("nilearn")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent / name


def write_caveat(owner: Axes | Figure, caveat: str, simulated: bool) -> None:
    """Write it into the figure or the panel, so that it stays with a copy."""
    if simulated:
        caveat = f"Simulated data. {caveat}".strip()
    font: dict[str, Any] = {"fontsize": 6.5, "color": "#8a5a00", "fontweight": "normal"}
    if caveat and isinstance(owner, Figure):
        owner.suptitle(caveat, x=0.995, ha="right", **font)
    elif caveat and isinstance(owner, Axes):
        owner.set_title(caveat, loc="right", **font)


def key_under(
    axes: Axes, handles: Sequence[Artist], columns: int, points: float = 26, **options: Any
) -> Legend:
    """A legend of labelled `handles`, so many `points` under the axes, to clear their x label.

    It belongs to the axes, and so moves with them in a user's own figure.
    """
    place = offset_copy(axes.transAxes, figure_of(axes), y=-points, units="points")
    anchor: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": place}
    labels = [str(handle.get_label()) for handle in handles]
    return axes.legend(
        handles, labels, loc="upper center", ncols=columns, columnspacing=1, **anchor, **options
    )


def as_pixels(axes: Axes, people: int) -> None:
    """Rasterise what has been drawn so far, if so many people would make a vector file huge."""
    for artist in (*axes.lines, *axes.collections):
        artist.set_rasterized(people > MANY_PEOPLE)


def legend(
    owner: Axes | Figure, entries: Sequence[tuple[str, str]], markers: str = "", **options: Any
) -> None:
    """A legend of (label, colour) entries, as lines or else as each of `markers` in turn."""
    handles = [
        Line2D(
            [], [], color=colour, marker=marker, linestyle="" if markers else "-", markersize=4.5
        )
        for (_, colour), marker in zip(entries, cycle(markers or [""]))
    ]
    owner.legend(handles, [formats.shortened(label, 40) for label, _ in entries], **options)


def label_rows(axes: Axes, names: Sequence[str], shorten: bool = True) -> None:
    """Name the rows 0, 1, ... from the top down."""
    labels = formats.short_labels(names)
    shown = [labels[name] if shorten else name for name in names]
    axes.set_yticks(range(len(names)), shown, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def right_of(axes: Axes) -> Transform:
    """A transform for text to the right of a row, at x = 1, that clears a point on the edge."""
    return offset_copy(axes.get_yaxis_transform(), figure_of(axes), x=0.1)


def key_below(labels: Sequence[str]) -> dict[str, Any]:
    """Options for a legend under the figure, in as many columns as fit the narrow width."""
    fits = len(labels) <= 4 and sum(len(label) + 5 for label in labels) < 60
    return {"loc": "outside lower center", "ncols": len(labels) if fits else 2, "columnspacing": 1}
