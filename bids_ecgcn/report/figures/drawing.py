"""The style of all figures, and the helpers that draw their common parts."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, cast

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Transform, offset_copy

from bids_ecgcn.core import formats
from bids_ecgcn.report.style import INK, MUTED, RULE

COLUMN = 3.5  # A journal's column width, in inches
PAGE = 7.2  # Its page width
MAX_SITES = 40  # Rows of a figure; the largest sites get them
MANY_PEOPLE = 2000  # With more, their points are rasterised
# A dashed line of reference, such as chance
GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (4, 3)), "zorder": 1}
_STYLE: dict[str, Any] = {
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
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph need not be in ours.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        yield


def canvas(width: float = COLUMN, height: float = 2.8) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()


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
    axes.set_yticks(range(len(names)), [formats.shortened(n) if shorten else n for n in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def right_of(axes: Axes) -> Transform:
    """A transform for text to the right of a row, at x = 1, that clears a point on the edge."""
    return offset_copy(axes.get_yaxis_transform(), cast(Figure, axes.figure), x=0.1)


def key_below(labels: Sequence[str]) -> dict[str, Any]:
    """Options for a legend under the figure, in as many columns as fit the narrow width."""
    fits = len(labels) <= 4 and sum(len(label) + 5 for label in labels) < 60
    return {"loc": "outside lower center", "ncols": len(labels) if fits else 2, "columnspacing": 1}
