"""One style for all figures, each saved for manuscripts and returned for the page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any
from urllib.parse import quote

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from bids_ecgcn.report import formats
from bids_ecgcn.report.page import data_uri
from bids_ecgcn.report.palette import INK, MUTED, RULE
from bids_ecgcn.report.results import Results
from bids_ecgcn.store.written import add_file

COLUMN, PAGE = 3.5, 7.2  # A journal's widths, in inches
MAX_SITES = 40  # Rows of a figure; the largest sites get them
PIXELS_PER_INCH = 124  # On the page
GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (4, 3)), "zorder": 1}
_STYLE: dict[str, Any] = {
    "font.size": 8,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",  # Text stays text
    "pdf.fonttype": 3,  # Embedding TrueType takes five times as long as all the rest of a PDF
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
_FOR_PRINT: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 300, "pil_kwargs": {"compress_level": 1}},
}
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


@dataclass(frozen=True)
class Picture:
    image: str
    narrow: str  # Another for narrow screens, or empty
    link: str
    width: int
    height: int
    wide: bool


@dataclass(frozen=True)
class Gallery:
    results: Results

    def add(self, name: str, figure: Figure, caveat: str = "") -> Picture:
        """Save `figures/<name>` in every format. What a reader must not miss is written into it."""
        caveats = ["Simulated data." * self.results.record["Simulated"], caveat]
        if stamp := " ".join(filter(None, caveats)):
            figure.suptitle(stamp, x=0.995, ha="right", fontsize=6.5, color="#8a5a00")
        content = _svg(figure)
        path = add_file(self.results.folder, f"figures/{name}.svg", content)
        for ending, options in _FOR_PRINT.items():
            figure.savefig(buffer := io.BytesIO(), format=ending, **options)
            add_file(self.results.folder, f"figures/{name}.{ending}", buffer.getvalue())
        (width, height), narrow = figure.get_size_inches(), ""
        # A wide chart is laid out again for phones; a drawing of fixed shape only shrinks.
        if width > COLUMN and figure.axes[0].get_aspect() == "auto":
            figure.set_figwidth(COLUMN)
            narrow = data_uri(_svg(figure), "svg+xml")
        return Picture(
            data_uri(content, "svg+xml"),
            narrow,
            quote(path.relative_to(self.results.output_dir).as_posix()),
            round(width * PIXELS_PER_INCH),
            round(height * PIXELS_PER_INCH),
            width > COLUMN,
        )


def _svg(figure: Figure) -> bytes:
    # The layout's last digits vary from run to run, and the file's ids are hashes of them.
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(4)))
        axes.set_in_layout(True)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _NOT_XML.sub(b" ", buffer.getvalue())


@contextmanager
def open_gallery(results: Results) -> Iterator[Gallery]:
    """Figures are to be drawn inside this block, where the user's matplotlibrc has no effect."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph need not be in ours.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        yield Gallery(results)


def canvas(width: float = COLUMN, height: float = 2.8) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()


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


def key_below(labels: Sequence[str]) -> dict[str, Any]:
    """Options for a legend under the figure, in as many columns as fit the narrow width."""
    fits = len(labels) <= 4 and sum(len(label) + 5 for label in labels) < 60
    return {"loc": "outside lower center", "ncols": len(labels) if fits else 2, "columnspacing": 1}
