"""What the page of an identification shows."""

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
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.report.style import SERIES


def content(results: WrittenResults, gallery: Gallery) -> dict[str, Any]:
    curves, matches = (_named(results.table(name)) for name in ("identification", "matches"))
    colours = dict(zip(curves["method"].unique(), cycle(SERIES)))
    primary = next(iter(colours))
    own = matches[matches["method"] == primary]
    tested = curves[(curves["method"] == primary) & (curves["clips"] > 0)]
    pictures = {
        "accuracy": figures.accuracy(curves, colours),
        "confusion": figures.identity_confusion(read_matrix(results.folder / "confusion.tsv")),
        "margins": figures.margins(own, METHODS[results.models[0]].margin_unit),
    }
    if len(losses := results.optional("training")):
        pictures["training"] = figures.identifier_training(_named(losses), colours)
    return {
        "title": "Identifying individuals",
        "primary": primary,
        "right": int((own["looks_like"] == own["participant_id"]).sum()),
        "scans": len(own),
        "chance": curves["chance"].iloc[0],
        "tested": tested.to_dict("records"),
        "pictures": {name: gallery.add(name, figure) for name, figure in pictures.items()},
        "accuracy": _accuracy(curves),
        "suspects": _scans(results, results.table("suspects")),
        "matches": _scans(results, own),
        "exclusions": exclusions(results),
        "people": _people(results),
    }


def _named(rows: pd.DataFrame) -> pd.DataFrame:
    sizes = ["" if pd.isna(k) else f" (k = {k:.0f})" for k in rows["k"]]
    return rows.assign(method=rows["model"] + sizes)


def _accuracy(curves: pd.DataFrame) -> Table:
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


def _scans(results: WrittenResults, rows: pd.DataFrame) -> Table:
    pages = results.subject_pages
    owners = {
        r.scan: pages[r.participant_id] for r in rows.itertuples() if r.participant_id in pages
    }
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


def _people(results: WrittenResults) -> Table:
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
