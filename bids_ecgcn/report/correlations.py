"""The section on `--correlate`, and the same for the manuscript."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, RoundedEstimate, count
from bids_ecgcn.core.target import SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import correlation_in_words
from bids_ecgcn.report import legends
from bids_ecgcn.report.figures.correlations import scatter
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import OutcomeResults
from bids_ecgcn.report.style import group_colours

MAX_FIGURES = 8
MAX_IN_WORDS = 6  # With more correlations, only those that pass get a sentence


@dataclass(frozen=True)
class CorrelationsSection:
    sentences: list[str]
    table: Table
    note: str
    figures: list[str]


def correlations_section(results: OutcomeResults, gallery: Gallery) -> CorrelationsSection | None:
    rows = results.optional("correlations")
    if rows.empty:
        return None
    points = results.table("correlation_points")
    names = dict.fromkeys([*results.groups.values(), *rows["group"]])
    colours = group_colours(names)
    score = results.with_unit(results.outcome, "Prediction") if results.numeric else "Score"
    figures = []
    for number, name in enumerate(rows.dropna(subset="r")["column"].unique()[:MAX_FIGURES], 1):
        tested = rows[rows["column"] == name].dropna(subset="r")
        label = results.with_unit(name, formats.shortened(name))
        figure = scatter(points[points["column"] == name], tested, colours, label, score)
        gallery.add(f"correlation_{number}", figure, legend=legends.correlation(results, name))
        figures.append(f"correlation_{number}")
    return CorrelationsSection(
        list(sentences(results)), correlations_table(results), note(results), figures
    )


def sentences(results: OutcomeResults) -> Iterator[str]:
    """What was found. Nothing without `--correlate`."""
    rows = results.optional("correlations")
    if rows.empty:
        return
    tested = rows.dropna(subset="p")
    passed = tested[tested["q"] < SIGNIFICANT]
    if len(tested):
        yield (
            f"Of {formats.counted(len(tested), 'correlation')} with the score of "
            f"{results.primary}, {count(len(passed)) if len(passed) else 'none'} passed at a false "
            "discovery rate of 5%."
        )
    yield from filter(None, [_visit(results)])
    said = rows if len(rows) <= MAX_IN_WORDS else passed.nsmallest(MAX_IN_WORDS, "p")
    yield from map(correlation_in_words, said.itertuples())
    verdicts = results.optional("verdicts", results.primary)
    if len(passed) and len(verdicts) and results.verdict["verdict"] != Finding.SHOWN:
        yield f"There was no evidence that the score itself reflected {results.outcome}."


def note(results: OutcomeResults) -> str:
    """What the table's figures are."""
    score = "prediction" if results.numeric else "score"
    if results.kind is TwoGroups:
        score = f"score (the probability of {results.record.case})"
    elif results.kind is SeveralGroups:
        score = "score (the probability of the person's own group)"
    held_out = "" if results.external else "held-out "
    given = results.correlations_given
    allowed = f", given {formats.variables(given)}" if given else ""
    return (
        f"r is Pearson's correlation with the {held_out}{score} within the group{allowed}. "
        f"q is the false discovery rate over the whole table. {_visit(results)}"
    ).rstrip()


def _visit(results: OutcomeResults) -> str:
    """Where a table has several visits, which one's values were correlated."""
    if results.settings.change:
        return f"The values are those of session {results.settings.change[0]}, and no change."
    return "The values are those at the scan." if results.settings.outcome_session else ""


def correlations_table(results: OutcomeResults) -> Table:
    rows = results.table("correlations")
    rounded = [RoundedEstimate.of(row.r, row.ci_low, row.ci_high, 0) for row in rows.itertuples()]
    rows = rows.join(pd.DataFrame(rounded)).assign(column=rows["column"].map(results.with_unit))
    columns = [
        Column("column", "Variable"),
        Column("group", "Group"),
        Column("people", "People", count),
        Column("r", "r", written="mean"),
        Column("interval", "95% interval", style="right"),
        Column("p", "p", formats.p_value),
        Column("q", "q", formats.p_value),
    ]
    return table(rows, columns)
