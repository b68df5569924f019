"""The page of the quality check: the figures' spread, a sheet of runs to mark, and everyone.

The small pictures are drawn from the participant outputs, as those of a subject's page are. The
marking is in templates/quality.js.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.correlation import pearson
from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.pieces import evenly_spaced
from bids_ecgcn.report import panels
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import QualityResults
from bids_ecgcn.report.style import DIVERGING, Layout
from bids_ecgcn.signal.figures import FIGURES
from bids_ecgcn.store.derivatives import listed_atlas
from bids_ecgcn.store.runs import RunRecord, read_status
from bids_ecgcn.store.schema import sections
from bids_ecgcn.store.usable import with_strategy

MOST_PICTURED = 2000  # Runs. Each adds 10 to 15 kB.
OVERLAY_HEIGHT = 84
MATRIX_PIXELS = 60**2
CARPET_REGIONS = 32
CARPET_PIXELS = 32 * 320
BINS = 40
QUICK_REASONS = ("motion", "registration", "coverage", "artefact", "duplicate")  # Keys 1 to 5


@dataclass(frozen=True)
class Histogram:
    title: str
    ends: tuple[str, str]
    median: str
    everyone: str  # An SVG path, in a box of `BINS` by 100
    flagged: str


@dataclass(frozen=True)
class RunCard:
    """One run on the sheet."""

    person: str
    run: str
    page: str
    flags: list[str]
    reason: str
    ranks: dict[str, int]  # By figure: its place when the worst come first
    pictures: dict[str, str]


@dataclass(frozen=True)
class QualityPage:
    """The values of templates/quality.html."""

    title: str
    flags: list[tuple[str, int]]
    histograms: list[Histogram]
    unknown: list[str]  # The figures that the input does not give
    fragile: str
    orders: dict[str, str]  # The figures that the sheet can be sorted by
    cards: list[RunCard]
    most_pictured: int
    everyone: Table
    unusable: int
    marking: dict[str, Any]  # For the script


def content(results: QualityResults, gallery: Gallery) -> QualityPage:
    rows = results.table("quality").astype({"flags": "str", "reason": "str"})
    usable = rows[rows["usable"]]
    known = [name for name in FIGURES if usable[name].notna().any()]
    varying = [name for name in known if usable[name].nunique() > 1]
    words = usable["flags"].fillna("").str.split()
    return QualityPage(
        title="Quality control",
        flags=Counter(word for own in words for word in own).most_common(),
        histograms=[_histogram(name, usable[name], words) for name in varying],
        unknown=[figure.title for name, figure in FIGURES.items() if name not in known],
        fragile=listing(map(formats.region, results.record.fragile_regions), 20),
        orders={name: FIGURES[name].title for name in varying},
        cards=_cards(results, usable, varying),
        most_pictured=MOST_PICTURED,
        everyone=_everyone(results, rows),
        unusable=len(rows) - len(usable),
        marking={
            "quick": QUICK_REASONS,
            "given": {each.run or each.participant_id: each.reason for each in results.excluded},
            "names": sorted({*rows["participant_id"], *rows["run"].dropna()}),
        },
    )


def _histogram(name: str, values: pd.Series, words: pd.Series) -> Histogram:
    figure = FIGURES[name]
    flagged = values[[figure.flag in own for own in words]]
    counts, edges = np.histogram(values.dropna(), BINS)

    def path(heights: Array) -> str:
        # By the square root, a single run still shows beside thousands.
        tops = 100 - 100 * np.sqrt(heights / counts.max())
        return "M0 100" + "".join(f"V{top:.0f}h1" for top in tops) + "V100z"

    return Histogram(
        title=figure.title,
        ends=(figure.written(edges[0]), figure.written(edges[-1])),
        median=figure.written(values.median()),
        everyone=path(counts),
        flagged=path(np.histogram(flagged, edges)[0]),
    )


def _cards(results: QualityResults, usable: pd.DataFrame, figures: list[str]) -> list[RunCard]:
    badness = usable[figures] * [-FIGURES[name].bad_side for name in figures]
    ranks = badness.rank(method="first", na_option="bottom").astype(int).to_dict("index")
    shown = usable.head(MOST_PICTURED)
    records = _records(results, shown["participant_id"].unique().tolist())
    atlas = listed_atlas(results.output_dir, results.record.atlas)
    layout = Layout.of(atlas.regions) if atlas else None
    cards = []
    for place, row in enumerate(usable.fillna({"flags": "", "reason": ""}).itertuples()):
        pictures = {}
        if place < MOST_PICTURED and row.run in records:
            with suppress(OSError, InputError):
                pictures = _pictures(results, records[row.run], layout)
        page = results.subject_pages.get(row.participant_id, "")
        own = ranks.get(row.Index, {})
        cards.append(
            RunCard(row.participant_id, row.run, page, row.flags.split(), row.reason, own, pictures)
        )
    return cards


def _records(results: QualityResults, subjects: list[str]) -> dict[str, RunRecord]:
    """By name, the runs under the atlas and the strategy that were checked."""
    statuses = {subject: read_status(results.output_dir, subject) for subject in subjects}
    runs = with_strategy(statuses, results.settings.denoise).values()
    return {run.name: run for own in runs for run in own.runs if run.atlas == results.record.atlas}


def _pictures(results: QualityResults, record: RunRecord, layout: Layout | None) -> dict[str, str]:
    output_dir = results.output_dir
    if not record.is_intact(record.data_path(output_dir)):
        return {}
    values, names = record.read_data(output_dir)
    precomputed = bool(record.quality.input_matrix)
    if layout and set(layout.names) == set(names):
        values = take_regions(values, pd.Index(names).get_indexer(layout.names), precomputed)
    matrix = values if precomputed else pearson(values)
    pictures = {"matrix": panels.heat_map(matrix, 1, DIVERGING, panels.ABSENT, MATRIX_PIXELS)}
    if not precomputed:
        some = values[:, evenly_spaced(len(names), CARPET_REGIONS)]
        kept = np.any(np.isfinite(values), axis=1)
        pictures["carpet"] = panels.carpet(some, kept, None, CARPET_PIXELS)
    overlay = panels.thumbnail(record.read_quality(output_dir), OVERLAY_HEIGHT)
    return pictures | ({"overlay": overlay} if overlay else {})


def _everyone(results: QualityResults, rows: pd.DataFrame) -> Table:
    meanings = sections()["quality"]
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("label", "Run"),
        Column("flags", "Flags"),
        *(Column(name, f.title, f.written, meanings[name]) for name, f in FIGURES.items()),
        Column("reason", "Reason", style="prose"),
    ]
    labels = rows["run"].str.partition("_")[2]
    shown = rows.assign(
        label=labels if labels.nunique() > 1 else None,
        flags=rows["flags"].where(rows["usable"], "left out"),
    )
    return table(shown, columns)
