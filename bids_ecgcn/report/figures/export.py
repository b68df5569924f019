"""One style for all figures, and a finished figure as the bytes of its files.

Helper processes import this, so it loads no more than matplotlib.

Small copies of the figures' fonts.

Each PDF file embeds the glyphs that it uses. Cutting them out of a whole font takes longer than
drawing the figure, so the usual letters are cut out once, and kept in matplotlib's cache.
"""

import hashlib
import io
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from fontTools import subset
from matplotlib import get_cachedir
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from bids_ecgcn.report.style import INK, MUTED, RULE

COLUMN = 3.5  # A journal's column width, in inches
NARROWEST_AXES = 0.5  # Beside long labels, on a phone
PRINT_DPI = 300
SCREEN_DPI = 200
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
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")

LETTERS = {*map(chr, range(32, 127)), *"\n\xa0\xb1\xb2\u2013\u2026\u2212\u2264\u2265"}


class Files(NamedTuple):
    by_ending: dict[str, bytes]
    narrow: bytes  # An SVG for narrow screens, or empty


@contextmanager
def styled() -> Iterator[None]:
    """Figures are to be drawn inside this block, where the user's matplotlibrc has no effect."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph need not be in ours.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        yield


def export(figure: Figure) -> Files:
    with styled():
        use_small_fonts(figure)
        _lay_out(figure)
        figure.savefig(
            pdf := io.BytesIO(), format="pdf", dpi=PRINT_DPI, metadata={"CreationDate": None}
        )
        files = {"svg": _svg(figure), "pdf": pdf.getvalue(), "png": _png(figure)}
        narrow = b""
        # A wide chart is laid out again for phones; a drawing of fixed shape only shrinks.
        if figure.get_figwidth() > COLUMN and figure.axes[0].get_aspect() == "auto":
            labels = figure.get_figwidth() * (1 - sum(a.get_position().width for a in figure.axes))
            figure.set_figwidth(max(COLUMN, labels + NARROWEST_AXES))
            _lay_out(figure)
            narrow = _svg(figure)
    return Files(files, narrow)


def _lay_out(figure: Figure) -> None:
    """Once, and not for each format."""
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    # The layout's last digits vary from run to run, and an SVG file's ids are hashes of them.
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(4)))
        axes.set_in_layout(True)


def _svg(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", dpi=SCREEN_DPI, metadata={"Date": None})
    return _NOT_XML.sub(b" ", buffer.getvalue())


def _png(figure: Figure) -> bytes:
    quickly = {"compress_level": 2}
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=PRINT_DPI, pil_kwargs=quickly)
    return buffer.getvalue()


def use_small_fonts(figure: Figure) -> None:
    """Text with any other letter keeps its whole font. Ticks that have no text yet get digits."""
    for text in figure.findobj(Text):
        if set(text.get_text()) <= LETTERS:
            text.get_fontproperties().set_file(_small(text.get_fontweight()))


@cache
def _small(weight: int | str) -> Path:
    whole = findfont(FontProperties(weight=weight))
    letters = "".join(sorted(LETTERS))
    key = hashlib.sha256(Path(whole).read_bytes() + letters.encode()).hexdigest()[:16]
    path = Path(get_cachedir()) / f"bids_ecgcn-{key}.ttf"
    if not path.exists():
        options = subset.Options(font_number=0, layout_features=[], hinting=False)
        options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH", "kern", "meta"]
        cutter = subset.Subsetter(options)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        cutter.populate(text=letters)
        with subset.load_font(whole, options) as font:
            cutter.subset(font)
            font.save(partial)
        partial.replace(path)  # Other processes never see half of it
    return path
