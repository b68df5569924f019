"""The section on connections, which has two parts.

The differences are tests of each connection against the outcome (edges.tsv), in which no model
plays a part. The relevance is what each model's scores depend on (relevance.tsv).
"""

from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.target import OneGroup, TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import extremes_in_words
from bids_ecgcn.report.figures.connections import EdgeKey, circle, glass_brain, networks
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import OutcomeResults, PredictionResults
from bids_ecgcn.report.style import Layout

MAX_DRAWN = 20  # Connections in a figure
MAX_NETWORKS = 30  # In the figure of pairs of networks
MAX_DIFFERENCES = 100  # Rows in a table of tests
MAX_LISTED = 200  # Rows in the table of relevance of the first model, or the paper's
MAX_LISTED_OF_OTHERS = 20
_ARROWS = {1: "\N{RIGHTWARDS ARROW}", -1: "\N{LEFTWARDS ARROW}", 0: "\N{EN DASH}"}
_MEASURE_TITLES = {"pearson": "Pearson correlation", "ec": "Effective connectivity"}
_OTHER_INPUTS = {
    "relevance_regions": "Regions",
    "relevance_atlases": "Connections of the other atlases",
    "relevance_features": "Your own measures",
}
_PLAIN = "Of the groups' means, in the view's own units, without the covariates of the test."
_EFFECTS = [
    Column("group_difference", "Plain difference", formats.effect, _PLAIN),
    Column("cohens_d", "Cohen's d", formats.signed),
    Column("eta_squared", "\N{GREEK SMALL LETTER ETA}\N{SUPERSCRIPT TWO}", formats.fixed),
    Column("correlation", "Correlation", formats.signed),
]
_PATTERN = [
    Column("pattern", "Pattern", formats.signed, below="pattern_group"),
    Column("q", "q", formats.p_value, "False discovery rate.", missing=""),
]
_GRADIENTS = [
    Column("relevance", "Relevance", lambda value: formats.fixed(value, 3)),
    Column("selection_frequency", "Folds", formats.percent, "The share of folds that used it."),
    Column("lasso_coefficient", "LASSO coefficient", lambda value: formats.signed(value, 3)),
]


@dataclass(frozen=True)
class MeasureDifferences:
    """The tests of one measure's connections."""

    measure: str
    title: str
    directed: bool
    tested: int
    passed: int  # At a false discovery rate of 5%
    positive: int  # Of those that passed
    family_wise: int  # Those that pass at a family-wise p of 0.05
    drawn: int
    cut: bool  # Whether more passed than were drawn
    table: Table
    pairs: int  # Of networks
    pairs_table: Table
    components: list[Any]  # The rows of components.tsv that pass
    mean: Any  # The row of mean_connectivity.tsv, or None


@dataclass(frozen=True)
class DifferencesSection:
    caveat: str  # Why they are not to be interpreted, or empty
    contrast: str  # What the connections that pass do
    signs: list[str]
    measures: list[MeasureDifferences]
    extremes: str  # A warning about extreme outcomes, or empty
    not_given: list[str]  # The verdict's confounds that these tests do not allow for


@dataclass(frozen=True)
class OtherInputs:
    """One kind of discriminant input that is not a connection of the first atlas."""

    title: str
    file: str
    table: Table


@dataclass(frozen=True)
class ModelRelevance:
    """The connections that one model used."""

    model: str
    of_paper: bool  # Whether it is the method of Jun et al
    caveat: str  # Why they are not to be interpreted, or empty
    statement: str  # Of the model's verdict
    directed: bool
    used: int
    discriminant: int
    table: Table
    rest: Table  # The next connections, which are not discriminant
    drawn: int
    agreement: Any  # The row of relevance_agreement.tsv, or None
    shares: list[str]
    others: list[OtherInputs]


def differences_section(results: PredictionResults, gallery: Gallery) -> DifferencesSection:
    """The tests of connections, for each measure that could be tested."""
    record = results.record
    measures = results.table("edges")["measure"].unique()
    return DifferencesSection(
        caveat=confounded(results),
        contrast=contrast(results),
        signs=[sign[0].lower() + sign[1:] for sign in signs(results)],
        measures=[_differences(results, gallery, measure) for measure in measures],
        extremes=extremes_in_words(results.optional("extreme_outcomes"), results.outcome),
        not_given=[name for name in record.confounds if name not in record.edges_given],
    )


def relevance_section(results: PredictionResults, gallery: Gallery) -> list[ModelRelevance]:
    """An entry for each model that has a relevance."""
    models = results.table("relevance")["model"].unique()
    return [_relevance(results, gallery, model, model == models[0]) for model in models]


def with_arrows(edges: pd.DataFrame, orientation: pd.DataFrame) -> pd.DataFrame:
    """Add `arrow`: 1 where orientation supports source to target, -1 for the reverse, else 0.

    The order of source and target in `edges` is no evidence, and plays no part.
    """
    oriented = orientation[orientation["oriented"]] if len(orientation) else orientation
    supported = {(each.source, each.target) for each in oriented.itertuples()}
    pairs = zip(edges["source"], edges["target"], strict=True)
    return edges.assign(arrow=[(pair in supported) - (pair[::-1] in supported) for pair in pairs])


def one_per_pair(edges: pd.DataFrame) -> pd.DataFrame:
    """Of two rows that join the same regions, the first."""
    ends = np.sort(edges[["source", "target"]].to_numpy(), axis=1)
    return edges[~pd.DataFrame(ends).duplicated().to_numpy()]


def signs(results: OutcomeResults) -> list[str]:
    """What a positive and a negative effect mean. Among several groups, effects have no sign."""
    if results.kind is OneGroup:
        return [f"{way} in {results.settings.change[1]}" for way in ("Higher", "Lower")]
    if results.period and (results.numeric or results.kind is TwoGroups):
        where = f"with higher {results.outcome}" if results.numeric else f"in {results.record.case}"
        return [f"More {way} change {where}" for way in ("positive", "negative")]
    if results.kind is TwoGroups:
        return [f"{way} in {results.record.case}" for way in ("Higher", "Lower")]
    if results.numeric:
        return [f"{way} with {results.outcome}" for way in ("Rises", "Falls")]
    return []


def contrast(results: OutcomeResults, past: bool = False) -> str:
    """What connections that pass do, in words that fit the design."""
    groups = formats.joined(results.groups.values())
    change = "changed" if past else "change"
    if results.kind is OneGroup:
        return f"{change} {results.period}"
    if results.period and results.numeric:
        return f"{change} in step with {results.outcome}"
    if results.period:
        return f"{change} differently in {groups}"
    paired = isinstance(results, PredictionResults) and results.record.within_people
    if results.numeric:
        return f"{'went' if past else 'go'} with {results.outcome}{' within people' * paired}"
    differ = "differed" if past else "differ"
    return f"{differ} within people between {groups}" if paired else f"{differ} between the groups"


def passing(tests: pd.DataFrame) -> pd.DataFrame:
    """The rows that pass at a false discovery rate of 5%."""
    return tests[tests["q"] <= SIGNIFICANT]


def count_family_wise(tests: pd.DataFrame) -> int:
    """How many rows pass at a family-wise p of 0.05."""
    return (tests["p_fwe"] <= SIGNIFICANT).sum()


def effect_columns(results: PredictionResults) -> list[Column]:
    """For a table of tests of connections or of pairs of networks."""
    unit = results.record.unit
    effect = "Change" if results.kind is OneGroup else "Difference"
    if results.numeric:
        effect = formats.with_unit("Slope", unit and f"1/{unit}")
    groups = results.groups.values() if results.period and results.models else ()
    return [
        *(Column(f"change_{name}", f"Change in {name}", formats.effect) for name in groups),
        Column("effect", effect, formats.effect),
        Column("robust_t", "t", formats.fixed, "Allows for unequal noise and for families."),
        Column("q", "q", formats.p_value, "The false discovery rate."),
        Column("p_fwe", "Family-wise p", formats.p_value),
    ]


def confounded(results: PredictionResults) -> str:
    """Why no connection may be interpreted. Empty if they may be."""
    culprits = formats.variables(results.record.confounded_by)
    return f"the study is confounded by {culprits}" if culprits else ""


def _figure_caveat(results: PredictionResults) -> str:
    """The warning to write into a figure of connections."""
    why = confounded(results)
    return fill(f"Not interpretable: {why}.", 54) if why else ""


def _add_edge_figures(
    results: PredictionResults, gallery: Gallery, name: str, edges: pd.DataFrame, key: EdgeKey
) -> None:
    """Draw the edges on a circle and, if their regions have coordinates, in a glass brain."""
    if edges.empty:
        return
    layout = Layout.of(results.table("regions"))
    warning = _figure_caveat(results)
    gallery.add(f"circle_{name}", circle(edges, layout, key), warning)
    placed = layout.regions.dropna(subset=["x", "y", "z"])["name"]
    if edges[["source", "target"]].isin(set(placed)).all(axis=None):
        gallery.add(f"glass_brain_{name}", glass_brain(edges, layout, key), warning)


def _edge_table(results: PredictionResults, edges: pd.DataFrame, columns: list[Column]) -> Table:
    """The two ends with their networks and any arrow, and then `columns`."""
    network = results.table("regions").set_index("name").reindex(columns=["network"])["network"]
    rows = edges.assign(
        way=edges["arrow"].map(_ARROWS),
        source_network=edges["source"].map(network),
        target_network=edges["target"].map(network),
    )
    ends = [
        Column("source", "Source", below="source_network"),
        Column("way", "Direction", style="middle"),
        Column("target", "Target", below="target_network"),
    ]
    return table(formats.with_short_regions(rows), [*ends, *columns])


def _differences(results: PredictionResults, gallery: Gallery, measure: str) -> MeasureDifferences:
    rows = _measure_rows(results, "edges", measure)
    passed = passing(rows)
    edges = with_arrows(passed.head(MAX_DIFFERENCES), results.optional("orientation"))
    edges = edges.assign(strength=edges["robust_t"].abs(), pale=edges["p_fwe"] > SIGNIFICANT)
    drawn = one_per_pair(edges).head(MAX_DRAWN)
    key = EdgeKey(signs(results), "|t|", "Pale: passes q, but not family-wise p")
    _add_edge_figures(results, gallery, f"differences_{measure}", drawn, key)
    pairs = _measure_rows(results, "networks", measure)
    directed = MEASURES[measure].directed
    layout = Layout.of(results.table("regions"))
    if len(passing(pairs)) and 1 < len(layout.bands) <= MAX_NETWORKS:
        figure = networks(pairs, layout, directed, signs(results))
        gallery.add(f"networks_{measure}", figure, _figure_caveat(results))
    components = _measure_rows(results, "components", measure)
    ends = [Column("source", "Network"), Column("target", "With network")]
    return MeasureDifferences(
        measure=measure,
        title=_MEASURE_TITLES[measure],
        directed=directed,
        tested=len(rows),
        passed=len(passed),
        positive=(passed["effect"] > 0).sum(),
        family_wise=count_family_wise(rows),
        drawn=len(drawn),
        cut=len(one_per_pair(passed)) > len(drawn),
        table=_edge_table(results, edges, effect_columns(results)),
        pairs=len(pairs),
        pairs_table=table(passing(pairs), [*ends, *effect_columns(results)]),
        components=[each for each in components.itertuples() if each.p_fwe <= SIGNIFICANT],
        mean=next(_measure_rows(results, "mean_connectivity", measure).itertuples(), None),
    )


def _measure_rows(results: PredictionResults, name: str, measure: str) -> pd.DataFrame:
    rows = results.optional(name)
    return rows[rows["measure"] == measure] if "measure" in rows else rows


def _relevance(
    results: PredictionResults, gallery: Gallery, model: str, is_first: bool
) -> ModelRelevance:
    """Only the first model and the paper's get long tables, and figures if they have no caveat."""
    rows = results.table("relevance", model)
    verdict = results.table("verdicts", model).iloc[0]
    caveat = _relevance_caveat(results, model, verdict["verdict"])
    of_paper = model in results.models_with("ec", "lasso", "gcn")
    in_full = is_first or of_paper
    most = MAX_LISTED if in_full else MAX_LISTED_OF_OTHERS
    orientation = results.optional("orientation")
    discriminant = with_arrows(rows[rows["discriminant"]].head(most), orientation)
    rest = with_arrows(rows[~rows["discriminant"]].head(most - len(discriminant)), orientation)
    drawn = one_per_pair(discriminant).head(MAX_DRAWN if in_full and not caveat else 0)
    _add_relevance_figures(results, gallery, model, drawn)
    columns = _relevance_columns(results, rows)
    return ModelRelevance(
        model=model,
        of_paper=of_paper,
        caveat=caveat,
        statement=verdict["statement"],
        directed=rows["directed"].iloc[0],
        used=len(rows),
        discriminant=rows["discriminant"].sum(),
        table=_edge_table(results, discriminant, columns),
        rest=_edge_table(results, rest, columns),
        drawn=len(drawn),
        agreement=next(results.optional("relevance_agreement", model).itertuples(), None),
        shares=_shares(results.optional("relevance_shares", model)),
        others=_other_inputs(results, model),
    )


def _relevance_caveat(results: PredictionResults, model: str, finding: str) -> str:
    """Why a model's connections are not to be interpreted. Empty if they may be."""
    if model in results.record.explainable:
        return ""
    if finding == Finding.CONFOUNDED:
        return confounded(results)
    if finding == Finding.SHOWN:
        return "connectivity was not shown to add to your own measures"
    return f"the verdict on {model} is \u201c{finding}\u201d"


def _relevance_columns(results: PredictionResults, rows: pd.DataFrame) -> list[Column]:
    if results.paper_rule:
        return [*_GRADIENTS, *_EFFECTS]
    measure = [Column("measure", "View")] if rows["measure"].nunique() > 1 else []
    selected = (rows["selection_frequency"] < 1).any()
    return [*measure, *_PATTERN, *_EFFECTS, *_GRADIENTS[: 2 if selected else 1]]


def _add_relevance_figures(
    results: PredictionResults, gallery: Gallery, model: str, edges: pd.DataFrame
) -> None:
    if results.paper_rule:
        title = "Relevance"
        strength = edges["relevance"]
        effect = edges.get("correlation" if results.numeric else "group_difference", 0)
    else:
        title = "|Pattern|"
        strength = edges["pattern"].abs()
        effect = edges["pattern"]  # A discriminant connection's test has this sign too.
    drawn = edges.assign(strength=strength, effect=effect, pale=False)
    _add_edge_figures(results, gallery, model, drawn, EdgeKey(signs(results), title))


def _shares(rows: pd.DataFrame) -> list[str]:
    """The share of the scores' variance from each atlas's connections and regions, in words."""
    if rows.empty or rows["share"].isna().all():
        return []
    summed = rows.fillna({"atlas": ""}).groupby(["atlas", "describes"], sort=False)["share"].sum()
    named = rows["atlas"].nunique() > 1
    shares = []
    for (atlas, what), share in summed.items():
        source = f"{what} of {atlas}" if named else what
        shares.append(f"{formats.percent(share)} from {source if atlas else 'your own measures'}")
    return shares


def _other_inputs(results: PredictionResults, model: str) -> list[OtherInputs]:
    names = [Column(key, key.capitalize()) for key in ("feature", "region", "source", "target")]
    columns = [*names, Column("measure", "View"), *_PATTERN, *_EFFECTS]
    if len(results.record.atlases) > 1:
        columns.insert(0, Column("atlas", "Atlas"))
    found = []
    for name, title in _OTHER_INPUTS.items():
        rows = results.optional(name, model)
        if len(rows):
            passed = table(rows[rows["discriminant"]], columns, MAX_LISTED_OF_OTHERS)
            found.append(OtherInputs(title=title, file=f"{name}.tsv", table=passed))
    return found
