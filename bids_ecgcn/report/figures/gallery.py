"""The figures of one page, and their files.

To add a figure, draw it on a `drawing.canvas`, in a function that takes tables, and give it to the
gallery where the page's section is gathered. For example, report/cohort.py has

    gallery.add("motion_distance", figures.motion_by_distance(edges))

That writes `group/<name>/figures/motion_distance` as SVG, PDF and PNG. Its caption, like all of the
page's prose, is in the section's template, and the figure appears where the caption stands:

    {% call parts.figure(pictures.get("motion_distance"), "Title") %}The caption.{% endcall %}

A figure that a paper would use is drawn in report/plots, which `bids_ecgcn.plotting` shares. It is
added with its `Legend` from report/legends.py, and placed by `parts.picture(pictures.get(name))`.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from bids_ecgcn.report.figures.drawing import COLUMN, styled, write_caveat
from bids_ecgcn.report.page import data_uri
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.store.manifest import add_files, remove_others

PIXELS_PER_INCH = 124  # On the page
NARROWEST_AXES = 0.5  # In inches, beside long labels on a phone
# The options of `savefig` for each file. Without dates, the same results give the same bytes.
_FORMATS: dict[str, dict[str, Any]] = {
    "pdf": {"dpi": 300, "metadata": {"CreationDate": None}},
    "svg": {"dpi": 200, "metadata": {"Date": None}},
    "png": {"dpi": 300},
}
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Legend(NamedTuple):
    """What a paper prints under a figure, as plain text."""

    title: str  # Without a full stop
    text: str


@dataclass(frozen=True)
class Picture:
    """A figure as the page shows it."""

    image: str  # An SVG, as a data URI
    narrow: str  # Another for narrow screens, or empty
    link: str  # To its file
    width: int
    height: int
    wide: bool
    legend: Legend | None = None  # None where the caption is in the page's template


@dataclass(frozen=True)
class Gallery:
    folder: str  # From the page to the folder that has `figures`, ending in a slash; or empty
    simulated: bool
    pictures: dict[str, Picture] = field(default_factory=dict)  # For the templates, by name
    files: dict[str, bytes] = field(default_factory=dict)

    def add(
        self, name: str, figure: Figure, caveat: str = "", legend: Legend | None = None
    ) -> None:
        """`caveat` is written into the figure, so that it stays with a copy of it."""
        write_caveat(figure, caveat, self.simulated)
        width, height = figure.get_size_inches()  # `_narrow_image` changes it.
        exported = export(figure)
        for ending, content in exported.items():
            self.files[f"figures/{name}.{ending}"] = content
        self.pictures[name] = Picture(
            image=data_uri(exported["svg"], "svg+xml"),
            narrow=_narrow_image(figure),
            link=quote(f"{self.folder}figures/{name}.svg"),
            width=round(width * PIXELS_PER_INCH),
            height=round(height * PIXELS_PER_INCH),
            wide=width > COLUMN,
            legend=legend,
        )

    def add_file(self, name: str, content: bytes) -> str:
        """Put another file beside the figures. Returns the page's link to it."""
        self.files[f"figures/{name}"] = content
        return quote(f"{self.folder}figures/{name}")


@contextmanager
def open_gallery(results: WrittenResults) -> Iterator[Gallery]:
    """Draw inside this block. At its end, the new figures' files replace those of the last page."""
    gallery = Gallery(f"group/{results.name}/", results.simulated)
    with styled():
        yield gallery
    add_files(results.folder, gallery.files)
    remove_others(results.folder, "figures", gallery.files)


def export(figure: Figure) -> dict[str, bytes]:
    """The figure's files, by their ending."""
    with styled():
        _lay_out(figure)
        return {ending: _saved(figure, ending) for ending in _FORMATS}


def _narrow_image(figure: Figure) -> str:
    """Lay a wide chart out again for phones. Empty for a drawing of fixed shape, which shrinks."""
    if figure.get_figwidth() <= COLUMN or figure.axes[0].get_aspect() != "auto":
        return ""
    labels = figure.get_figwidth() * (1 - sum(axes.get_position().width for axes in figure.axes))
    figure.set_figwidth(max(COLUMN, labels + NARROWEST_AXES))
    _lay_out(figure)
    return data_uri(_saved(figure, "svg"), "svg+xml")


def _lay_out(figure: Figure) -> None:
    """Fix the layout, so that it is the same in every format."""
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    # The layout's last digits vary from run to run, and an SVG file's ids are hashes of them.
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(4)))
        axes.set_in_layout(True)


def _saved(figure: Figure, ending: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending, **_FORMATS[ending])
    return _NOT_XML.sub(b" ", buffer.getvalue()) if ending == "svg" else buffer.getvalue()
