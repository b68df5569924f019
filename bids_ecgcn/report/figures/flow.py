"""A flow diagram: a box for each stage, and beside each arrow those who were lost."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

from bids_ecgcn.core import formats
from bids_ecgcn.report.figures.drawing import COLUMN, canvas
from bids_ecgcn.report.style import INK, MUTED

LINE = 0.135  # Inches
GAP = 0.17
STEM = 0.75  # From the left, where the stages' boxes are centred
SIDE = 1.25  # Where the boxes of losses begin


def flow_diagram(stages: Sequence[tuple[str, list[str]]]) -> Figure:
    """Each stage has its text, and the lines of those who were lost before the next."""
    figure, axes = canvas()
    box = {"boxstyle": "square,pad=0.45", "facecolor": "white", "edgecolor": INK, "lw": 0.6}
    arrow: dict[str, Any] = {"arrowstyle": "-|>", "color": INK, "lw": 0.7, "shrinkA": 0}
    depth = GAP / 2
    for number, (text, losses) in enumerate(stages, 1):
        text = "\n".join(fill(formats.shortened(line, 40), 22) for line in text.splitlines())
        axes.text(STEM, depth, text, ha="center", va="top", bbox=box)
        depth += LINE * (text.count("\n") + 1)
        if number == len(stages):
            break
        lines = [fill(formats.shortened(line, 110), 40, subsequent_indent="  ") for line in losses]
        lost = "\n".join(["Left out", *lines])
        room = 2 * GAP + LINE * (lost.count("\n") + 1) * bool(losses)
        if losses:
            middle = depth + room / 2
            axes.text(SIDE, middle, lost, size=7, va="center", bbox=box | {"edgecolor": MUTED})
            axes.annotate("", (SIDE - 0.03, middle), (STEM, middle), arrowprops=arrow)
        axes.annotate("", (STEM, depth + room - 0.04), (STEM, depth), arrowprops=arrow, zorder=1)
        depth += room
    figure.set_size_inches(COLUMN, depth + 2 * GAP)
    axes.set(xlim=(0, COLUMN), ylim=(depth + GAP / 2, 0))
    axes.set_axis_off()
    return figure
