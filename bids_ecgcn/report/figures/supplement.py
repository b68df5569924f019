"""Figures of the primary model in subgroups, and under other choices."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.core.target import Target
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.gallery import GUIDE, PAGE, canvas, label_rows, right_of
from bids_ecgcn.report.palette import CASE, MUTED, RULE, SERIES
from bids_ecgcn.report.supplement import with_interval


def forest(
    rows: pd.DataFrame, kind: type[Target], overall: float, chance: float | None = None
) -> Figure:
    """`rows` have a `label`, `people`, the estimate, a `block` that rules part, and `marked`.

    With `chance`, an interval gets the decimals that show on which side of it it ends.
    """
    labels = [f"{formats.shortened(row.label, 36)} ({row.people})" for row in rows.itertuples()]
    figure, axes = canvas(PAGE, 0.65 + 0.2 * len(rows))
    places, shades = np.arange(len(rows)), np.where(rows["marked"], CASE, SERIES[0]).tolist()
    axes.hlines(places, rows["ci_low"], rows["ci_high"], shades, linewidth=1.4)
    for marked, marker, colour in ((False, "o", SERIES[0]), (True, "D", CASE)):
        own = rows["marked"].to_numpy() == marked
        axes.plot(rows["mean"][own], places[own], marker, color=colour, ms=4.5, clip_on=False)
    axes.axvline(kind.chance_level, **GUIDE)
    axes.axvline(overall, color=MUTED, linewidth=0.7, zorder=1)
    label_rows(axes, labels, shorten=False)
    for start in np.flatnonzero(rows["block"].ne(rows["block"].shift()))[1:]:
        axes.axhline(start - 0.5, color=RULE, linewidth=0.6)
    beside = right_of(axes)
    for place, row in enumerate(rows.itertuples()):
        text = with_interval(row, chance)
        axes.text(1, place, text, va="center", size=7.5, transform=beside)
    lowest = np.nanmin([kind.chance_level - 0.08, *rows["ci_low"], *rows["mean"]])
    axes.set(xlim=(lowest - 0.02, 1), xlabel=f"{kind.headline_title} (95% interval)")
    return figure


def learning_curve(rows: pd.DataFrame, kind: type[Target], units: str) -> Figure:
    figure, axes = canvas(height=2.4)
    sizes = rows["trained_on"]
    axes.fill_between(sizes, rows["ci_low"], rows["ci_high"], color=SERIES[0], alpha=0.18, lw=0)
    axes.plot(sizes, rows["mean"], "o-", color=SERIES[0])
    axes.axhline(kind.chance_level, **GUIDE)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel=f"{units.capitalize()} trained on", ylabel=kind.headline_title, xlim=(0, None))
    return figure
