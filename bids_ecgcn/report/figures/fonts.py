"""Small copies of the figures' fonts.

Each PDF file embeds the glyphs that it uses. Cutting them out of a whole font takes longer than
drawing the figure, so the usual letters are cut out once, and kept in matplotlib's cache.
"""

import hashlib
import uuid
from functools import cache
from pathlib import Path

from fontTools import subset
from matplotlib import get_cachedir
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.text import Text

LETTERS = {*map(chr, range(32, 127)), *"\n\xa0\xb1\xb2\u2013\u2026\u2212\u2264\u2265"}


def use_small_fonts(figure: Figure) -> None:
    """Text with any other letter keeps its whole font. Ticks that have no text yet get digits."""
    for text in figure.findobj(Text):
        if set(text.get_text()) <= LETTERS:
            text.get_fontproperties().set_file(_small(text.get_fontweight()))


@cache
def _small(weight: int | str) -> Path:
    whole, letters = findfont(FontProperties(weight=weight)), "".join(sorted(LETTERS))
    key = hashlib.sha256(Path(whole).read_bytes() + letters.encode()).hexdigest()[:16]
    path = Path(get_cachedir()) / f"bids_ecgcn-{key}.ttf"
    if not path.exists():
        options = subset.Options(font_number=0, layout_features=[], hinting=False)
        options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH", "kern", "meta"]
        cutter, partial = subset.Subsetter(options), path.with_suffix(f".{uuid.uuid4().hex}")
        cutter.populate(text=letters)
        with subset.load_font(whole, options) as font:
            cutter.subset(font)
            font.save(partial)
        partial.replace(path)  # Other processes never see half of it
    return path
