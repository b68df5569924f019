"""The figures of one page, and the helpers that give them one look.

To add a figure:

1. Write a function in this package that takes tables, draws on a `canvas` and returns the figure.
2. Call it in the page's section, as `gallery.add("name", figures.function(...))`.
3. Place it in that section's template, with its caption:
   `{% call parts.figure(pictures.get("name"), "Title") %}The caption.{% endcall %}`.

It is then on the page, and in `group/<name>/figures` as SVG, PDF and PNG.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, cast
from urllib.parse import quote

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Transform, offset_copy

from bids_ecgcn.core import formats
from bids_ecgcn.report.figures.export import COLUMN, export, styled
from bids_ecgcn.report.page import data_uri
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.report.style import MUTED
from bids_ecgcn.store.manifest import add_files, remove_others

PAGE = 7.2  # A journal's page width, in inches
MAX_SITES = 40  # Rows of a figure; the largest sites get them
MANY_PEOPLE = 2000
PIXELS_PER_INCH = 124  # On the page
GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (4, 3)), "zorder": 1}


@dataclass(frozen=True)
class Picture:
    """A figure as the page shows it."""

    image: str  # An SVG, as a data URI
    narrow: str  # Another for narrow screens, or empty
    link: str  # To its file
    width: int
    height: int
    wide: bool


@dataclass(frozen=True)
class Gallery:
    results: WrittenResults
    pictures: dict[str, Picture] = field(default_factory=dict)  # For the templates, by name
    files: dict[str, bytes] = field(default_factory=dict)

    def add(self, name: str, figure: Figure, caveat: str = "") -> None:
        """`caveat` is written into the figure, so that it stays with a copy of it."""
        if self.results.simulated:
            caveat = f"Simulated data. {caveat}".strip()
        if caveat:
            figure.suptitle(caveat, x=0.995, ha="right", fontsize=6.5, color="#8a5a00")
        width, height = figure.get_size_inches()  # The export may change it.
        exported = export(figure)
        for ending, content in exported.by_ending.items():
            self.files[f"figures/{name}.{ending}"] = content
        self.pictures[name] = Picture(
            image=data_uri(exported.by_ending["svg"], "svg+xml"),
            narrow=data_uri(exported.narrow, "svg+xml") if exported.narrow else "",
            link=quote(f"group/{self.results.name}/figures/{name}.svg"),
            width=round(width * PIXELS_PER_INCH),
            height=round(height * PIXELS_PER_INCH),
            wide=width > COLUMN,
        )


@contextmanager
def open_gallery(results: WrittenResults) -> Iterator[Gallery]:
    """Draw inside this block. At its end, the new figures' files replace those of the last page."""
    gallery = Gallery(results)
    with styled():
        yield gallery
    add_files(results.folder, gallery.files)
    remove_others(results.folder, "figures", gallery.files)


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
