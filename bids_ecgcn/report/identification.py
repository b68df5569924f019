"""The page of an identification: accuracy by the length of a clip, and the suspect scans."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count, percent
from bids_ecgcn.core.tables import read_matrix
from bids_ecgcn.models.identifiers import METHODS
from bids_ecgcn.report.cohort import exclusions
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import IdentificationResults
from bids_ecgcn.report.style import SERIES

ENOUGH = 0.9  # An accuracy


@dataclass(frozen=True)
class IdentificationPage:
    """The values of templates/identify.html."""

    title: str
    method: str  # The primary model, with its k
    right: int  # The whole test scans that it gave to the right person
    scans: int
    chance: float
    tested: list[Any]  # Its rows of identification.tsv that have clips
    enough: Any  # The first of those from which on the accuracy is `ENOUGH`, or None
    level: float  # `ENOUGH`
    accuracy: Table
    suspects: Table
    matches: Table
    exclusions: Table
    people: Table


def content(results: IdentificationResults, gallery: Gallery) -> IdentificationPage:
    curves = _with_method(results.table("identification"))
    matches = _with_method(results.table("matches"))
    colours = dict(zip(curves["method"].unique(), cycle(SERIES)))
    method = curves["method"].iloc[0]
    own = matches[matches["method"] == method]
    tested = curves[(curves["method"] == method) & (curves["clips"] > 0)]
    gallery.add("accuracy", figures.accuracy(curves, colours))
    counts = read_matrix(results.folder / "confusion.tsv")
    gallery.add("confusion", figures.identity_confusion(counts))
    gallery.add("margins", figures.margins(own, METHODS[results.primary].margin_unit))
    losses = results.optional("training")
    if len(losses):
        gallery.add("training", figures.identifier_training(_with_method(losses), colours))
    return IdentificationPage(
        title="Identifying individuals",
        method=method,
        right=(own["looks_like"] == own["participant_id"]).sum(),
        scans=len(own),
        chance=curves["chance"].iloc[0],
        tested=list(tested.itertuples()),
        enough=_enough(tested),
        level=ENOUGH,
        accuracy=_accuracy_table(curves),
        suspects=_scans_table(results, results.table("suspects")),
        matches=_scans_table(results, own),
        exclusions=exclusions(results),
        people=_people_table(results),
    )


def _enough(tested: pd.DataFrame) -> Any:
    """The row of the shortest clips that, like all longer ones, reach `ENOUGH`."""
    longest_first = tested.sort_values("frames", ascending=False)
    reached = longest_first[(longest_first["accuracy"] >= ENOUGH).cummin()]
    return next(reached.tail(1).itertuples(), None)


def _with_method(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `method`: the model's name, with the k of a network's graph."""
    sizes = ["" if pd.isna(k) else f" (k = {k:.0f})" for k in rows["k"]]
    return rows.assign(method=rows["model"] + sizes)


def _accuracy_table(curves: pd.DataFrame) -> Table:
    """A row for each clip length and a column for each method."""
    wide = curves.groupby("frames")[["clips", "people"]].max()
    columns = [Column(key, key.capitalize(), count) for key in ("frames", "clips", "people")]
    for method, rows in curves.set_index("frames").groupby("method", sort=False):
        bounds = zip(100 * rows["ci_low"], 100 * rows["ci_high"], strict=True)
        intervals = pd.Series([formats.interval(*each, 1) for each in bounds], rows.index)
        wide[method] = rows["accuracy"]
        wide[f"{method} interval"] = intervals.where(rows["accuracy"].notna())
        columns.append(Column(method, method, lambda v: percent(v, 1), below=f"{method} interval"))
    return table(wide.reset_index(), columns)


def _scans_table(results: IdentificationResults, rows: pd.DataFrame) -> Table:
    pages = results.subject_pages
    owners = {row.scan: pages.get(row.participant_id, "") for row in rows.itertuples()}
    columns = [
        Column("scan", "Test scan", links=owners),
        Column("looks_like", "Looks like", links=pages),
        Column("own_rank", "Own rank", count, "The rank of the labelled person; 1 is best."),
        Column("margin", "Margin", formats.significant),
        Column("volumes", "Volumes", count),
        Column("mean_fd", "Mean FD (mm)", formats.fixed),
        Column("mutual", "Mutual"),
        Column("training_confirmed", "Training confirmed"),
    ]
    return table(rows, columns)


def _people_table(results: IdentificationResults) -> Table:
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("included", "Included"),
        Column("split", "Tested across"),
        Column("training_volumes", "Training volumes", count),
        Column("test_volumes", "Test volumes", count),
        Column("training_scans", "Trained on", style="prose"),
        Column("reason", "Reason", style="prose"),
    ]
    return table(results.table("cohort"), columns)
