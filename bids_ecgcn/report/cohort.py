"""The sections on the people: who was left out, Table 1, motion, and the population graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.formats import count, fixed, percent
from bids_ecgcn.core.target import SeveralGroups, TwoGroups
from bids_ecgcn.models.adjustment import CHANGES, MIN_MEMBERS
from bids_ecgcn.report import legends
from bids_ecgcn.report.answer import least_digits
from bids_ecgcn.report.figures import cohort as figures
from bids_ecgcn.report.figures.flow import flow_diagram
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.flow import Flow
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import OutcomeResults, PredictionResults, WrittenResults, row_ids

MAX_LEVELS = 8  # Of a variable in Table 1; more go into a table of their own
INDENT = "    "  # Before the levels of a variable
# A test that has no symbol here is printed by its name.
_SYMBOLS = {
    "Student's t": "t",
    "Pearson's chi-square": "χ²",
    "Pearson's r": "r",
    "One-way ANOVA": "F",
}


@dataclass(frozen=True)
class CohortSection:
    everyone: int  # In the participants table or on disk
    people: int  # Those analysed
    exclusions: Table
    table_one: Table
    by_person: str
    levels: dict[Any, Table]  # By variable, for those with too many levels for Table 1
    quality: Table
    strategies: Table
    median_r: float  # The median size of QC-FC


@dataclass(frozen=True)
class GraphSection:
    model: str
    shared: Table  # What linked people have in common


def cohort_section(results: OutcomeResults, gallery: Gallery) -> CohortSection:
    tests = results.table("demographics").iloc[1:]
    levels = tests.groupby("variable")["level"].transform("count")
    crowded = tests["level"].notna() & (levels > MAX_LEVELS)
    gallery.add("flow", flow_diagram(Flow.of(results).stages), legend=legends.flow())
    _add_motion_figures(results, gallery)
    motion = results.optional("motion").reindex(columns=["r"])
    return CohortSection(
        everyone=results.table("cohort")["participant_id"].nunique(),
        people=results.included["participant_id"].nunique(),
        exclusions=exclusions(results),
        table_one=table_one(results, tests[~crowded]),
        by_person=by_person(results),
        levels={
            name: table_one(results, rows) for name, rows in tests[crowded].groupby("variable")
        },
        quality=_quality_table(results),
        strategies=_strategies_table(results),
        median_r=motion["r"].abs().median(),
    )


def exclusions(results: WrittenResults) -> Table:
    """A row for each cause of being left out, the commonest first."""
    cohort = results.table("cohort")
    left_out = cohort[~cohort["included"]]
    labels = _labels(results) if isinstance(results, OutcomeResults) and results.models else []
    causes = left_out.get("cause", left_out["reason"])  # The first release wrote no cause
    rows: list[dict[str, Any]] = []
    for cause, people in left_out.groupby(causes):
        row = {f"label{n}": (people["label"] == label).sum() for n, label in enumerate(labels)}
        rows.append(
            row | {"cause": cause, "count": len(people), "who": listing(row_ids(people), 4)}
        )
    columns = [
        Column("cause", "Left out because", style="prose"),
        Column("count", "Sessions" if "session_id" in cohort else "People", count),
        *(Column(f"label{n}", label, count) for n, label in enumerate(labels)),
        Column("who", "Who", style="prose"),
    ]
    return table(pd.DataFrame(sorted(rows, key=lambda row: -row["count"])), columns)


def table_one(results: OutcomeResults, tests: pd.DataFrame) -> Table:
    """Some rows of demographics.tsv, with a column for each group."""
    sizes = results.table("demographics").iloc[0]
    return side_by_side(tests, sides_of(results), sizes, results.record.column_units)


def sides_of(results: OutcomeResults) -> dict[str, str]:
    """The heading for each prefix of the columns of demographics.tsv."""
    groups = results.groups
    if results.kind is TwoGroups:
        return {"case": groups[1], "control": groups[0]}
    return groups or {"all": "All"}


def by_person(results: OutcomeResults) -> str:
    """How the table counts people with several sessions. Empty where there are none."""
    if results.period:
        return f"All but the changes are of session {results.settings.change[0]}."
    if not results.record.by_session:
        return ""
    if results.numeric:
        return "Each person counts once, with the mean of their sessions."
    return "Each person counts once in each of their groups, and is then tested only by a paired t."


def side_by_side(
    tests: pd.DataFrame, sides: dict[str, str], sizes: pd.Series, units: Mapping[str, str]
) -> Table:
    """Rows like those of demographics.tsv, as a paper's Table 1.

    `sides` has the heading for each prefix of columns. `sizes` is the row that counts everyone.
    """
    records = tests.to_dict("records")
    is_variable = tests["level"].isna()
    names = tests["variable"].map(partial(formats.variable_heading, units=units))
    names = names.where(is_variable, INDENT + tests["level"].astype("str"))
    rows = pd.DataFrame([_test_cells(row) for row in records], tests.index)
    columns = [Column("name", "Variable", style="pre")]
    small = tests[[f"{side}_mean" for side in sides]].abs().max(axis=1) < 1
    for n, (side, name) in enumerate(sides.items()):
        size = sizes[f"{side}_n"]
        known = tests[f"{side}_n"].groupby([tests["variable"], is_variable]).transform("sum")
        # A saved model's table hides small counts, which its variable's own row still includes.
        known = np.fmax(known, tests[f"{side}_n"].groupby(tests["variable"]).transform("max"))
        unknown = (size - known).where(is_variable & (known < size) & tests[f"{side}_n"].notna())
        rows[f"side{n}"] = [
            _summary(row, side, total, 3 if is_small else 1)
            for row, total, is_small in zip(records, known, small, strict=True)
        ]
        rows[f"unknown{n}"] = unknown.map("{:.0f} unknown".format, na_action="ignore")
        title = f"{name} (n\N{NBSP}=\N{NBSP}{count(size)})"
        columns.append(Column(f"side{n}", title, style="right", below=f"unknown{n}"))
    columns.append(Column("test", "Test", style="right", below="remark"))
    columns.append(Column("p", "p", formats.p_value, missing=""))
    return table(rows.assign(name=names, p=tests["p"]), columns)


def graph_section(results: PredictionResults, gallery: Gallery) -> GraphSection | None:
    """The population graph of the first model that has one, in the first fold.

    Features that were chosen by the training set's outcomes pull that set apart even when the
    outcomes are random. So only held-out people's outcomes are shown, and only where the model
    found something.
    """
    if results.optional("graph").empty:
        return None
    model = results.table("graph")["model"].iloc[0]
    people = results.included
    own = results.table("graph", model)
    ids = pd.Index(row_ids(people))
    ends = np.column_stack([ids.get_indexer(row_ids(own)), ids.get_indexer(own["neighbour"])])
    links = np.unique(np.sort(ends, axis=1), axis=0)
    first_fold = results.table("predictions", model).query("repeat == 1 and fold == 1")
    held_out = ids.isin(row_ids(first_fold))
    rows = []
    if model in results.record.explainable:
        shown = people.assign(truth=people["truth"].where(held_out))
        figure = figures.population_graph(
            shown, links, results.groups, results.with_unit(results.outcome)
        )
        gallery.add("population_graph", figure)
        if results.groups:
            of_held_out = ends[held_out[ends[:, 0]]]
            rows.append(_shared("Group (links of the held-out)", people["truth"], of_held_out))
    shared = {"participant_id": "Person"} if results.record.by_session else {}
    for key, title in (shared | {"sex": "Sex", "site": "Site"}).items():
        if key in people and people[key].nunique() > 1:
            rows.append(_shared(title, people[key], links))
    columns = [
        Column("name", "The same"),
        Column("links", "Linked pairs", percent),
        Column("any", f"Any two {results.units}", percent),
    ]
    return GraphSection(model=model, shared=table(pd.DataFrame(rows), columns))


def _labels(results: OutcomeResults) -> list[str]:
    """The groups' labels, as the participants table has them. A group may pool several."""
    people = results.included
    return [
        label
        for truth in results.groups
        for label in sorted(people.loc[people["truth"] == truth, "label"].unique())
    ]


def _summary(row: dict[str, Any], side: str, known: int, digits: int) -> str:
    """One group's count of a level, or its mean and SD of a number."""
    if pd.isna(row[f"{side}_n"]):
        return f"< {MIN_MEMBERS}" if known and pd.notna(row["level"]) else ""
    if pd.notna(row["level"]):
        return f"{count(row[f'{side}_n'])} ({percent(row[f'{side}_n'] / (known or 1))})"
    mean = row[f"{side}_mean"]
    sd = row[f"{side}_sd"]
    if pd.isna(mean):
        return ""
    return f"{fixed(mean, digits)} ± {fixed(sd, digits)}" if sd > 1e-9 else formats.plain(mean)


def _test_cells(row: dict[str, Any]) -> dict[str, Any]:
    if pd.isna(row["test"]):
        return {}
    symbol = _SYMBOLS.get(row["test"], row["test"])
    welch = f"Welch: t = {fixed(row['welch_t'])}, {formats.p_equals(row['welch_p'])}"
    remark = welch if pd.notna(row["welch_t"]) else row["note"]
    freedom = count(row["df"])
    if symbol == "F" and pd.notna(remark):  # Its note begins with the residual degrees of freedom.
        freedom += f", {remark.split()[0]}"
        remark = None
    return {"test": f"{symbol}({freedom}) = {fixed(row['statistic'])}", "remark": remark}


def _add_motion_figures(results: OutcomeResults, gallery: Gallery) -> None:
    people = results.included
    if CHANGES["mean_fd"] in people:
        changes = people.assign(mean_fd=people[CHANGES["mean_fd"]])
        title = formats.variable_heading(CHANGES["mean_fd"])
        gallery.add("motion", figures.motion_by_site(changes, results.groups, title))
    elif "mean_fd" in people and people["mean_fd"].notna().any():
        gallery.add("motion", figures.motion_by_site(people, results.groups))
    edges = results.optional("motion")
    if len(edges) and edges["r"].notna().any():
        gallery.add("motion_connectivity", figures.motion_correlations(edges))
        if len(edges.dropna(subset=["r", "distance"])) > 2 * figures.DISTANCE_BINS:
            gallery.add("motion_distance", figures.motion_by_distance(edges))


def _strategies_table(results: OutcomeResults) -> Table:
    columns = [
        Column("strategy", "Strategy"),
        Column("analysed", "Analysed"),
        Column("people", "People who pass", count),
        Column("regressors", "Regressors", count),
        Column("dof_lost", "Freedom lost", count),
        Column("dof_left", "Freedom left", count),
        Column("qcfc_median", "Median |QC-FC|", lambda value: fixed(value, 3)),
        Column("qcfc_significant", "QC-FC p < 0.05", percent),
        Column("distance_dependence", "With distance", fixed),
    ]
    return table(results.optional("strategies"), columns)


def _quality_table(results: OutcomeResults) -> Table:
    cohort = results.table("cohort")
    twins = "Same scan or person as " + cohort["identical_to"].astype("str")
    rows = cohort.assign(
        score=row_ids(cohort).map(_mean_scores(results)),
        note=cohort["reason"].astype("str").fillna(twins),
    )
    outcome = [Column("label", "Group"), Column("score", "Score", fixed)]
    if not results.models:
        outcome = []
    elif results.numeric:
        rows["label"] = pd.to_numeric(rows["label"])
        number = partial(fixed, digits=least_digits("mae", results.metrics.at["mae", "chance"]))
        title = results.with_unit(results.outcome)
        outcome = [Column("label", title, number), Column("score", "Predicted", number)]
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("session_id", "Session"),
        Column("included", "Included"),
        *outcome,
        Column("site", "Site"),
        Column("mean_fd", "Mean FD (mm)", lambda value: fixed(value, 3)),
        Column(CHANGES["mean_fd"], "Its change", lambda value: formats.signed(value, 3)),
        Column("runs", "Runs", count),
        Column("volumes", "Volumes kept", count),
        Column("missing_regions", "Missing regions", count),
        Column("note", "Note", style="prose"),
    ]
    return table(rows, columns)


def _mean_scores(results: OutcomeResults) -> pd.Series:
    """The primary model's mean score for each row; of several groups, that of the true one."""
    if not results.models:
        return pd.Series(dtype=float)
    held_out = results.table("predictions", results.primary)
    scores = held_out["score"]
    if results.kind is SeveralGroups:
        for name in results.groups:
            scores = scores.mask(held_out["truth"] == name, held_out[f"score_{name}"])
    return scores.groupby(row_ids(held_out)).mean()


def _shared(name: str, values: pd.Series, links: Array) -> dict[str, Any]:
    """How often linked rows have the same value, and how often any two do. `links` is (link, 2)."""
    one, other = values.factorize()[0][links].T
    sizes = values.value_counts()
    expected = (sizes * (sizes - 1)).sum() / (len(values) * (len(values) - 1))
    return {"name": name, "links": np.mean((one == other) & (one >= 0)), "any": expected}
