"""Which connections the tables and the figures show, and the words for their effects."""

from textwrap import fill

import numpy as np
import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.target import OneGroup, TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report.results import OutcomeResults, PredictionResults

MAX_DRAWN = 20  # Connections in a figure
MEASURE_TITLES = {"pearson": "Pearson correlation", "ec": "Effective connectivity"}


def measure_rows(results: OutcomeResults, name: str, measure: str) -> pd.DataFrame:
    rows = results.optional(name)
    return rows[rows["measure"] == measure] if "measure" in rows else rows


def strongest(edges: pd.DataFrame, top: int | None) -> pd.DataFrame:
    """The first `top` rows, shared evenly between the signs of `effect` as far as each has any.

    The order is kept. By strength alone, the rarer sign would often not be shown at all.
    """
    edges = edges.reset_index(drop=True)
    ranks = edges.groupby(edges["effect"] > 0).cumcount()
    return edges.loc[ranks.sort_values(kind="stable").index[:top].sort_values()]


def top_discriminant(results: OutcomeResults, model: str, top: int | None) -> pd.DataFrame:
    """A model's discriminant connections, with the `strength` and `effect` that are drawn."""
    rows = results.table("relevance", model)
    rows = one_per_pair(rows[rows["discriminant"]])
    if results.paper_rule:
        effect = rows.get("correlation" if results.numeric else "group_difference", 0)
        return rows.assign(strength=rows["relevance"], effect=effect).iloc[:top]
    # A discriminant connection's test has the sign of its pattern.
    return strongest(rows.assign(strength=rows["pattern"].abs(), effect=rows["pattern"]), top)


def component_edges(
    results: OutcomeResults, measure: str, level: float = SIGNIFICANT
) -> pd.DataFrame:
    """The rows of edges.tsv in the components whose family-wise p is at most `level`."""
    components = measure_rows(results, "components", measure)
    edges = measure_rows(results, "edges", measure)
    if components.empty:
        return edges.head(0)
    return edges[edges["component"].isin(components["component"][components["p_fwe"] <= level])]


def degrees(edges: pd.DataFrame) -> pd.DataFrame:
    """How many of the connections with a `positive` and a `negative` effect end in each region."""
    ends = edges.melt("effect", ["source", "target"], value_name="name")
    signed = ends.assign(positive=ends["effect"] > 0, negative=ends["effect"] <= 0)
    return signed.groupby("name")[["positive", "negative"]].sum()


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


def passing(tests: pd.DataFrame, level: float = SIGNIFICANT) -> pd.DataFrame:
    """The rows that pass at a false discovery rate of `level`."""
    return tests[tests["q"] <= level]


def count_family_wise(tests: pd.DataFrame) -> int:
    """How many rows pass at a family-wise p of 0.05."""
    return (tests["p_fwe"] <= SIGNIFICANT).sum()


def confounded(results: OutcomeResults) -> str:
    """Why no connection may be interpreted. Empty if they may be."""
    culprits = formats.variables(results.record.confounded_by)
    return f"the study is confounded by {culprits}" if culprits else ""


def relevance_caveat(results: PredictionResults, model: str) -> str:
    """Why a model's connections are not to be interpreted. Empty if they may be."""
    if model in results.record.explainable:
        return ""
    finding = results.table("verdicts", model)["verdict"].iloc[0]
    if finding == Finding.CONFOUNDED:
        return confounded(results)
    if finding == Finding.SHOWN:
        return "connectivity was not shown to add to your own measures"
    return f"the verdict on {model} is \u201c{finding}\u201d"


def figure_caveat(results: PredictionResults, model: str | None = None) -> str:
    """The warning to write into a figure of the tests of connections, or of a model's."""
    why = relevance_caveat(results, model) if model else confounded(results)
    return fill(f"Not interpretable: {why}.", 54) if why else ""
