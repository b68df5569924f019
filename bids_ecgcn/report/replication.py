"""The discovery cohort beside the new one, in words and tables, for the page and the manuscript."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, RoundedEstimate, count, fixed, p_value
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import legends
from bids_ecgcn.report.answer import Card
from bids_ecgcn.report.cohort import side_by_side, sides_of
from bids_ecgcn.report.figures import replication as figures
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import ValidationResults

MAX_ROWS = 200  # Of the page's tables of findings
MEASURE_TITLES = {"pearson": "Pearson", "ec": "effective"}


@dataclass(frozen=True)
class ReplicationSection:
    obstacle: str  # See `obstacle`
    summary: Table
    connections: Table
    networks: Table


def replication_section(results: ValidationResults, gallery: Gallery) -> ReplicationSection | None:
    summary = results.optional("replication_summary")
    if summary.empty:
        return None
    rows = results.table("replication")
    first = rows[rows["measure"] == rows["measure"].iloc[0]]
    what = "Slope" if results.numeric else "Difference"
    caveat = "Not interpretable." if obstacle(results) else ""
    gallery.add("replication", figures.effects(first, what), caveat, legends.replication(results))
    columns = [
        Column("what", "Tested"),
        Column("compared", "Compared", count),
        Column("r", "Correlation of the maps", fixed),
        Column("p", "p", p_value, missing=""),
        Column("findings", "Findings in discovery", count),
        Column("same_sign", "With the same sign", count),
        Column("replicated", "Replicated", count),
    ]
    names = [_what(row) for row in summary.itertuples()]
    return ReplicationSection(
        obstacle=obstacle(results),
        summary=table(summary.assign(what=[x[0].upper() + x[1:] for x in names]), columns),
        connections=findings_table(results, "replication", MAX_ROWS),
        networks=findings_table(results, "replication_networks", MAX_ROWS),
    )


def obstacle(results: ValidationResults) -> str:
    """Why no finding can count as replicated. Empty if they can."""
    record = results.record
    if record.confounded_by:
        why = f"this cohort is confounded by {formats.variables(record.confounded_by)}"
    elif record.saved_model.get("Verdict") == Finding.CONFOUNDED:
        why = "the discovery cohort was confounded"
    elif record.too_good or record.recalled:
        why = "these may be people of the discovery cohort"
    else:
        return ""
    return f"No connection counts as replicated, because {why}."


def findings_table(results: ValidationResults, name: str, most: int) -> Table:
    """The findings in replication.tsv or replication_networks.tsv, the clearest here first."""
    rows = results.optional(name)
    if rows.empty:
        return table(rows, [])
    rows = rows.dropna(subset="q").sort_values(["q", "p"], kind="stable")
    rows = formats.with_short_regions(rows).assign(measure=rows["measure"].map(MEASURE_TITLES))
    columns = [
        Column("measure", "Measure"),
        Column("source", "Source"),
        Column("target", "Target"),
        Column("effect_discovery", "Discovery", formats.effect),
        Column("effect", "Replication", formats.effect),
        Column("q", "q", p_value, "The false discovery rate over the findings."),
        Column("replicated", "Replicated"),
    ]
    return table(rows, columns, most)


def sentences(results: ValidationResults, tested: str) -> Iterator[str]:
    """For each measure, how the findings among `connections` or among `networks` fared."""
    for row in results.table("replication_summary").itertuples():
        if row.tested != tested:
            continue
        if row.findings:
            yield (
                f"Of the {_what(row)}, {count(row.findings)} passed at a false discovery rate of "
                f"5% in discovery; {count(row.same_sign)} had the same sign in the replication "
                f"cohort, and {count(row.replicated)} replicated."
            )
        else:
            yield f"Of the {_what(row)}, none passed at a false discovery rate of 5% in discovery."
        if pd.notna(row.r):
            p = f" ({formats.p_equals(row.p)})" if pd.notna(row.p) else ""
            yield (
                f"Over all {count(row.compared)}, the two cohorts' effects correlated at "
                f"r\N{NBSP}=\N{NBSP}{fixed(row.r)}{p}."
            )


def card(results: ValidationResults) -> Card:
    """On the first measure's connections. The section has the others."""
    question = "Do its connections replicate?"
    if obstacle(results):
        return Card(question, "Cannot be told", obstacle(results), "no")
    row = results.table("replication_summary").iloc[0]
    detail = " ".join(list(sentences(results, "connections"))[: 1 + pd.notna(row["r"])])
    if row["replicated"]:
        share = f"{count(row['replicated'])} of {count(row['findings'])}"
        return Card(
            question, share, detail, "yes" if 2 * row["replicated"] >= row["findings"] else ""
        )
    if row["r"] > 0 and row["p"] < SIGNIFICANT:
        detail += " That is of their pattern; their overall level may differ, even in sign."
        return Card(question, "Only as a whole map", detail, "unclear")
    return Card(question, "Not shown", detail, "unclear")


def own_metric(results: ValidationResults, metric: str) -> Any:
    """The saved model's row of its own study's metrics. None if it does not hold that."""
    rows = results.optional("discovery_metrics", results.primary)
    return next((row for row in rows.itertuples() if row.metric == metric), None)


def discovery_in_words(results: ValidationResults) -> Iterator[str]:
    """The manuscript's paragraph on the model's own study."""
    saved = results.record.saved_model
    size_of = saved.get("Groups", {})
    sizes = [f"{size_of[name]} {name}" for name in _own_sides(results).values() if size_of]
    who = formats.joined(sizes) or f"with {saved['LabelColumn']} as the outcome"
    yield f"The discovery cohort comprised {saved['People']} people ({who}; Table 1)."
    own = own_metric(results, results.metric)
    if own:
        found = RoundedEstimate.of(own.mean, own.ci_low, own.ci_high, results.kind.chance_level)
        yield (
            f"There, the cross-validated {results.metric_title} of {results.primary} was "
            f"{found.mean} (95% confidence interval {found.interval}; Table 2)."
        )
    yield saved["Statement"]


def _own_sides(results: ValidationResults) -> dict[str, str]:
    """As `sides_of`, with the labels that the discovery cohort had."""
    saved = results.record.saved_model
    if results.kind is TwoGroups:
        return {"case": saved["Case"], "control": saved["Control"]}
    return sides_of(results)


def joint_table_one(results: ValidationResults) -> Table:
    """Table 1 of both cohorts, without what is the same for everyone in both."""
    keys = ["variable", "level"]
    cohorts = [results.table(name) for name in ("discovery_demographics", "demographics")]
    both = pd.concat([each.iloc[1:] for each in cohorts])
    means = both.filter(regex="_mean$").groupby(both["variable"])
    spread = means.max().max(axis=1) - means.min().min(axis=1)
    spread += both.filter(regex="_sd$").groupby(both["variable"]).max().max(axis=1)
    levels = both.groupby("variable")["level"].nunique()
    varying = levels.index[(spread > 1e-9) | (levels > 1)]
    rows = both.loc[both["variable"].isin(varying), keys].drop_duplicates()
    rows = rows.sort_values("variable", key=lambda x: pd.Series(pd.factorize(x)[0]), kind="stable")

    sides = {"Discovery": _own_sides(results), "Replication": sides_of(results)}
    halves = []
    for (title, names), cohort in zip(sides.items(), cohorts, strict=True):
        tests = _absent_as_zero(rows.merge(cohort, "left", on=keys), list(names))
        headings = {side: f"{title}: {name}" for side, name in names.items()}
        units = results.record.column_units
        halves.append(side_by_side(tests.assign(test=None), headings, cohort.iloc[0], units))
    left, right = halves
    joined = [[*one, *two[1:]] for one, two in zip(left.rows, right.rows, strict=True)]
    return Table([*left.columns, *right.columns[1:]], joined, len(joined))


def _absent_as_zero(tests: pd.DataFrame, sides: list[str]) -> pd.DataFrame:
    """Where the other categories already count everyone, a missing count is 0, and not hidden."""
    is_level = tests["level"].notna()
    for name in (f"{side}_n" for side in sides):
        counted = tests[name].where(is_level).groupby(tests["variable"]).transform("sum")
        everyone = tests[name].mask(is_level).groupby(tests["variable"]).transform("max")
        tests[name] = tests[name].mask(tests[name].isna() & (counted == everyone), 0)
    return tests


def _what(row: Any) -> str:
    measure = MEASURE_TITLES[row.measure]
    if row.tested == "connections":
        return f"{measure} connections"
    return f"pairs of networks in {measure} connectivity"
