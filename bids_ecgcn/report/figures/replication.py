"""The figure of a replication: each connection's effect in one cohort against the other's."""

import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.report.figures.drawing import GUIDE, as_pixels, canvas, key_below, legend
from bids_ecgcn.report.style import INK, RULE, SERIES


def effects(rows: pd.DataFrame, what: str) -> Figure:
    """`rows` are one measure's of replication.tsv, and `what` names their effect."""
    figure, axes = canvas(height=3.4)
    is_finding = rows["q"].notna()
    kinds = [
        ("No finding", rows[~is_finding], RULE, "."),
        ("Not replicated", rows[is_finding & ~rows["replicated"]], INK, "x"),
        ("Replicated", rows[rows["replicated"]], SERIES[5], "o"),
    ]
    for _, own, colour, marker in kinds:
        axes.plot(own["effect_discovery"], own["effect"], marker, color=colour, markersize=2.5)
    as_pixels(axes, len(rows))
    axes.axhline(0, color=INK, linewidth=0.4)
    axes.axvline(0, color=INK, linewidth=0.4)
    axes.axline((0, 0), slope=1, **GUIDE).set_zorder(3)
    axes.set(xlabel=f"{what} in discovery", ylabel=f"{what} in this cohort")
    labels = [label for label, *_ in kinds]
    entries = [(label, colour) for label, _, colour, _ in kinds]
    legend(figure, entries, "".join(marker for *_, marker in kinds), **key_below(labels))
    return figure
