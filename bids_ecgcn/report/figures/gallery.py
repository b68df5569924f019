"""The figures of one page, each saved for manuscripts, and what figures have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, cast
from urllib.parse import quote

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Transform, offset_copy

from bids_ecgcn.core import formats
from bids_ecgcn.parallel.compute import Background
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


@dataclass
class Picture:
    link: str
    width: int
    height: int
    wide: bool
    image: str = ""  # This and the next are set when the gallery closes
    narrow: str = ""  # Another for narrow screens, or empty


@dataclass(frozen=True)
class Gallery:
    results: WrittenResults
    exports: Background
    pictures: list[tuple[str, Picture]] = field(default_factory=list)

    def add(self, name: str, figure: Figure, caveat: str = "") -> Picture:
        """Save `figures/<name>` in every format. What a reader must not miss is written into it."""
        caveats = ["Simulated data." * self.results.record["Simulated"], caveat]
        if stamp := " ".join(filter(None, caveats)):
            figure.suptitle(stamp, x=0.995, ha="right", fontsize=6.5, color="#8a5a00")
        path = self.results.folder.relative_to(self.results.output_dir) / "figures" / f"{name}.svg"
        width, height = (round(inches * PIXELS_PER_INCH) for inches in figure.get_size_inches())
        picture = Picture(quote(path.as_posix()), width, height, figure.get_figwidth() > COLUMN)
        self.pictures.append((name, picture))
        self.exports.add(partial(export, figure))
        return picture

    def close(self) -> None:
        files: dict[str, bytes] = {}
        for (name, picture), made in zip(self.pictures, self.exports.results(), strict=True):
            files |= {f"figures/{name}.{end}": content for end, content in made.by_ending.items()}
            picture.image = data_uri(made.by_ending["svg"], "svg+xml")
            picture.narrow = data_uri(made.narrow, "svg+xml") if made.narrow else ""
        add_files(self.results.folder, files)
        remove_others(self.results.folder, "figures", files)


@contextmanager
def open_gallery(results: WrittenResults, exports: Background) -> Iterator[Gallery]:
    """Figures are to be made inside this block. Their pictures and files are whole after it."""
    with styled():
        gallery = Gallery(results, exports)
        yield gallery
        gallery.close()


def canvas(width: float = COLUMN, height: float = 2.8) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()


def as_pixels(axes: Axes, people: int) -> None:
    """What has been drawn so far, if it is of so many people that a vector file would be huge."""
    for artist in (*axes.lines, *axes.collections):
        artist.set_rasterized(people > MANY_PEOPLE)


def legend(
    owner: Axes | Figure, entries: Sequence[tuple[str, str]], markers: str = "", **options: Any
) -> None:
    """A key of (label, colour) lines, or of `markers` in turn."""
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
    """Places text at x = 1 beside a row, clear of a point that lies on the edge."""
    return offset_copy(axes.get_yaxis_transform(), cast(Figure, axes.figure), x=0.1)


def key_below(labels: Sequence[str]) -> dict[str, Any]:
    """Options for a legend under the figure, in as many columns as fit the narrow width."""
    fits = len(labels) <= 4 and sum(len(label) + 5 for label in labels) < 60
    return {"loc": "outside lower center", "ncols": len(labels) if fits else 2, "columnspacing": 1}
