"""The section on connections, which has two parts.

The differences are tests of each connection against the outcome (edges.tsv), in which no model
plays a part. The relevance is what each model's scores depend on (relevance.tsv).
"""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.target import OneGroup
from bids_ecgcn.evaluation.wording import extremes_in_words
from bids_ecgcn.inputs.atlases import mni
from bids_ecgcn.report import legends
from bids_ecgcn.report.brain_map import parcels_of
from bids_ecgcn.report.edges import (
    MAX_DRAWN,
    MEASURE_TITLES,
    component_edges,
    confounded,
    contrast,
    count_family_wise,
    degrees,
    figure_caveat,
    measure_rows,
    one_per_pair,
    passing,
    relevance_caveat,
    signs,
    strongest,
    top_discriminant,
    with_arrows,
)
from bids_ecgcn.report.figures.gallery import Gallery, Legend
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.plots import connections as plots
from bids_ecgcn.report.results import PredictionResults
from bids_ecgcn.report.style import Layout

MAX_NETWORKS = 30  # In the figure of pairs of networks
MAX_DIFFERENCES = 100  # Rows in a table of tests
MAX_LISTED = 200  # Rows in the table of relevance of the first model, or the paper's
MAX_LISTED_OF_OTHERS = 20
_ARROWS = {1: "\N{RIGHTWARDS ARROW}", -1: "\N{LEFTWARDS ARROW}", 0: "\N{EN DASH}"}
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
    images: dict[str, str]  # Links to the NIfTI files of the map, by sign
    table: Table
    pairs: int  # Of networks
    pairs_table: Table
    components: list[Any]  # The rows of components.tsv that pass
    component_regions: Table
    component_edges: Table
    mean: Any  # The row of mean_connectivity.tsv, or None


@dataclass(frozen=True)
class DifferencesSection:
    caveat: str  # Why they are not to be interpreted, or empty
    contrast: str  # What the connections that pass do
    signs: list[str]
    measures: list[MeasureDifferences]
    extremes: str  # A warning about extreme outcomes, or empty
    not_given: list[str]  # The verdict's confounds that these tests do not allow for
    lacking: list[str]  # What the table of regions does not have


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
        lacking=_lacking(results),
    )


def relevance_section(results: PredictionResults, gallery: Gallery) -> list[ModelRelevance]:
    """An entry for each model that has a relevance."""
    models = results.table("relevance")["model"].unique()
    return [_relevance(results, gallery, model, model == models[0]) for model in models]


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


def _add_edge_figures(
    results: PredictionResults,
    gallery: Gallery,
    name: str,
    edges: pd.DataFrame,
    legend: Legend,
    **which: Any,
) -> None:
    """Draw the edges on a circle and, if their regions have coordinates, in a glass brain."""
    warning = figure_caveat(results)
    gallery.add(f"circle_{name}", plots.plot_connections(results, **which), warning, legend)
    if plots.are_placed(results, edges):
        figure = plots.plot_glass_brain(results, **which)
        gallery.add(f"glass_brain_{name}", figure, warning, legends.glass_brain(legend))


def _add_test_figures(results: PredictionResults, gallery: Gallery, measure: str) -> None:
    """Only what passes is drawn. A paper needs one component and one set of values."""
    warning = figure_caveat(results)
    bands = Layout.of(results.table("regions")).bands
    passed = passing(measure_rows(results, "edges", measure))
    pairs = passing(measure_rows(results, "networks", measure))
    component = component_edges(results, measure)
    if measure == "pearson" and (len(passed) or len(pairs) or len(component)):
        legend = legends.matrix(results, bool(bands))
        gallery.add("matrix_pearson", plots.plot_matrix(results), warning, legend)
    if len(passed):
        legend = legends.differences(results, measure, passed)
        drawn = strongest(one_per_pair(passed), MAX_DRAWN)
        _add_edge_figures(
            results, gallery, f"differences_{measure}", drawn, legend, measure=measure
        )
    if len(passed) and results.has("edge_values") and not _has(gallery, "values_"):
        figure = plots.plot_values(results, measure=measure)
        gallery.add(f"values_{measure}", figure, warning, legends.values(results, measure))
    if len(component) and not _has(gallery, "component_"):
        figure = plots.plot_component(results, measure=measure)
        gallery.add(f"component_{measure}", figure, warning, legends.component(results, measure))
    if len(pairs) and 1 < len(bands) <= MAX_NETWORKS:
        figure = plots.plot_networks(results, measure=measure)
        gallery.add(f"networks_{measure}", figure, warning, legends.networks(measure))


def _add_brain_map(
    results: PredictionResults, gallery: Gallery, measure: str, passed: pd.DataFrame
) -> dict[str, str]:
    """Of the first measure in which any connection passes. Returns links to its NIfTI files."""
    parcels = parcels_of(results) if len(passed) and not _has(gallery, "brain_") else None
    if parcels is None:
        return {}
    legend = legends.brain(results, measure, parcels.as_spheres)
    figure = plots.plot_brain(results, measure=measure)
    gallery.add(f"brain_{measure}", figure, figure_caveat(results), legend)
    links = {}
    for sign, counts in degrees(passed).items():
        if counts.any():
            image = mni.as_image(parcels.painted(counts))
            links[str(sign)] = gallery.add_file(
                f"brain_{measure}_{sign}.nii.gz", mni.as_file(image)
            )
    return links


def _has(gallery: Gallery, start: str) -> bool:
    return any(name.startswith(start) for name in gallery.pictures)


def _component_regions(results: PredictionResults, edges: pd.DataFrame) -> Table:
    """The regions of the components, the best connected first."""
    counts = degrees(edges)
    rows = results.table("regions").join(counts.assign(all=counts.sum(axis=1)), "name", "inner")
    rows = rows.assign(name=rows["name"].map(formats.region))
    by_sign = zip(counts, signs(results), strict=False)
    columns = [
        Column("name", "Region", below="network"),
        Column("all", "Connections", formats.count),
        *(Column(str(key), title, formats.count) for key, title in by_sign),
    ]
    return table(rows.sort_values("all", ascending=False, kind="stable"), columns)


def _lacking(results: PredictionResults) -> list[str]:
    known = results.table("regions").dropna(axis=1, how="all")
    needs = {"network": "networks", "x": "coordinates"}
    return [name for column, name in needs.items() if column not in known]


def _differences(results: PredictionResults, gallery: Gallery, measure: str) -> MeasureDifferences:
    _add_test_figures(results, gallery, measure)
    rows = measure_rows(results, "edges", measure)
    passed = passing(rows)
    orientation = results.optional("orientation")
    edges = with_arrows(strongest(passed, MAX_DIFFERENCES), orientation)
    component = component_edges(results, measure)
    listed = with_arrows(strongest(component, MAX_DIFFERENCES), orientation)
    listed_table = _edge_table(results, listed, effect_columns(results))
    pairs = measure_rows(results, "networks", measure)
    directed = MEASURES[measure].directed
    components = measure_rows(results, "components", measure)
    ends = [Column("source", "Network"), Column("target", "With network")]
    return MeasureDifferences(
        measure=measure,
        title=MEASURE_TITLES[measure],
        directed=directed,
        tested=len(rows),
        passed=len(passed),
        positive=(passed["effect"] > 0).sum(),
        family_wise=count_family_wise(rows),
        images=_add_brain_map(results, gallery, measure, passed),
        table=_edge_table(results, edges, effect_columns(results)),
        pairs=len(pairs),
        pairs_table=table(passing(pairs), [*ends, *effect_columns(results)]),
        components=[each for each in components.itertuples() if each.p_fwe <= SIGNIFICANT],
        component_regions=_component_regions(results, component),
        component_edges=replace(listed_table, total=len(component)),
        mean=next(measure_rows(results, "mean_connectivity", measure).itertuples(), None),
    )


def _relevance(
    results: PredictionResults, gallery: Gallery, model: str, is_first: bool
) -> ModelRelevance:
    """Only the first model and the paper's get long tables, and figures if they have no caveat."""
    rows = results.table("relevance", model)
    verdict = results.table("verdicts", model).iloc[0]
    caveat = relevance_caveat(results, model)
    of_paper = model in results.models_with("ec", "lasso", "gcn")
    in_full = is_first or of_paper
    most = MAX_LISTED if in_full else MAX_LISTED_OF_OTHERS
    orientation = results.optional("orientation")
    found = rows[rows["discriminant"]]
    if not results.paper_rule:
        found = strongest(found.assign(effect=found["pattern"]), most)
    discriminant = with_arrows(found.head(most), orientation)
    rest = with_arrows(rows[~rows["discriminant"]].head(most - len(discriminant)), orientation)
    if in_full and not caveat and len(discriminant):
        legend = legends.discriminant(results, model, of_paper)
        drawn = top_discriminant(results, model, MAX_DRAWN)
        _add_edge_figures(results, gallery, model, drawn, legend, model=model)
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
        agreement=next(results.optional("relevance_agreement", model).itertuples(), None),
        shares=_shares(results.optional("relevance_shares", model)),
        others=_other_inputs(results, model),
    )


def _relevance_columns(results: PredictionResults, rows: pd.DataFrame) -> list[Column]:
    if results.paper_rule:
        return [*_GRADIENTS, *_EFFECTS]
    measure = [Column("measure", "View")] if rows["measure"].nunique() > 1 else []
    selected = (rows["selection_frequency"] < 1).any()
    return [*measure, *_PATTERN, *_EFFECTS, *_GRADIENTS[: 2 if selected else 1]]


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
