"""The connections in the manuscript: how many stand out, and a short table of the strongest."""

from collections.abc import Iterator

import pandas as pd

from bids_ecgcn.analyses.prediction.report import differences, links
from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import SIGNIFICANT, count
from bids_ecgcn.report.manuscript import Captioned
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, table

MAX_LISTED = 10
_TITLES = {"pearson": "Pearson", "ec": "effective"}


def sentences(results: Results, table_number: int | None) -> Iterator[str]:
    resolved = results.resolved
    if resolved["ConfoundedBy"]:
        culprits = formats.variables(resolved["ConfoundedBy"])
        yield f"No connections are reported, because the study is confounded by {culprits}."
        return
    counts = [
        f"{count(len(_passed(rows)))} of {count(len(rows))} {_TITLES[str(measure)]} connections "
        f"({count((rows['p_fwe'] <= SIGNIFICANT).sum())} at a family-wise p of 0.05)"
        for measure, rows in results.table("edges").groupby("measure", sort=False)
    ]
    if counts:
        yield f"At a false discovery rate of 5%, {formats.joined(counts)} {_differed(results)}."
    if table_number:
        yield f"Table {table_number} lists the strongest."
    primary = results.models[0]
    if primary in resolved["Explainable"] and len(used := results.table("relevance", primary)):
        rule = "their correlation with its score stood out, and passed a test at an FDR of 5%"
        if results.settings["discriminant_rule"] == "paper":
            rule = "their relevance stood out, which is no statistical test"
        found = int(used["discriminant"].sum())
        start = f"Of the {count(len(used))} connections that {primary} used"
        yield (
            f"{start}, {count(found)} {'was' if found == 1 else 'were'} discriminant ({rule})."
            if found
            else f"{start}, none was discriminant."
        )


def listed(results: Results) -> Captioned | None:
    """Of the first measure in which any connection passes."""
    passed = _passed(results.table("edges"))
    if passed.empty or results.resolved["ConfoundedBy"]:
        return None
    measure = passed["measure"].iloc[0]
    rows = passed[passed["measure"] == measure].nsmallest(MAX_LISTED, "p")
    rows = rows.assign(**{end: rows[end].map(formats.region) for end in ("source", "target")})
    ends = [Column("source", "Region"), Column("target", "With region")]
    note = "q is the false discovery rate. Effects that pass a threshold are overestimated."
    if signs := links.signs(results):
        note = f"Above 0: {signs[0][0].lower()}{signs[0][1:]}. {note}"
    if measure == "pearson":
        note = f"Effects are in Fisher's z. {note}"
    else:
        ends = [Column("source", "Predicting region"), Column("target", "Predicted region")]
    if given := results.resolved["EdgesGiven"]:
        note = f"The tests allow for {formats.variables(given)}. {note}"
    title = f"The {_TITLES[measure]} connections that most clearly {_differed(results)}."
    return Captioned(title, note, table(rows, [*ends, *differences.columns(results)]))


def _passed(edges: pd.DataFrame) -> pd.DataFrame:
    return edges[edges["q"] <= SIGNIFICANT]


def _differed(results: Results) -> str:
    outcome = results.resolved["LabelColumn"]
    return f"went with {outcome}" if results.numeric else "differed between the groups"
