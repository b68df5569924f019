"""The connections that the models relied on (Figure 3 and Tables 5 and A2 of Jun et al. 2020)."""

from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures import connections as figures
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.figures.glass_brain import glass_brain
from bids_ecgcn.report.layout import Layout
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

MAX_DRAWN, MAX_LISTED, MAX_LISTED_OF_OTHERS = 30, 200, 20
MIN_DRAWN = 6  # Among few connections, hardly any can stand out from their mean
MAX_NETWORKS = 30
_ARROWS = {1: "\N{RIGHTWARDS ARROW}", -1: "\N{LEFTWARDS ARROW}", 0: "\N{EN DASH}"}


def section(results: Results, gallery: Gallery) -> list[dict[str, Any]]:
    """An entry for each model with relevance. The first, and the paper's, get figures."""
    layout = Layout.of(results.table("regions"))
    verdicts = results.table("verdicts").set_index("model")
    entries: list[dict[str, Any]] = []
    for model, rows in results.table("relevance").groupby("model", sort=False):
        full = not entries or model in results.models_with("ec", "lasso", "gcn")
        edges = with_arrows(rows.head(MAX_LISTED), results.optional("orientation"))
        discriminant, rest = edges[edges["discriminant"]], edges[~edges["discriminant"]]
        most = MAX_LISTED if full else MAX_LISTED_OF_OTHERS
        entry = {
            "model": model,
            "caveat": _caveat(results, verdicts.loc[model]),
            "statement": verdicts.at[model, "statement"],
            "directed": rows["directed"].iloc[0],
            "used": len(rows),
            "discriminant": int(rows["discriminant"].sum()),
            "table": _table(results, discriminant, most),
            "rest": _table(results, rest, max(most - len(discriminant), 0)),
            "drawn": _to_draw(edges),
        }
        entry["pictures"] = _pictures(results, gallery, layout, entry) if full else {}
        entries.append(entry)
    return entries


def _caveat(results: Results, own: pd.Series) -> str:
    """Why a model's connections are not to be interpreted. Empty if they may be."""
    if own.name in results.resolved["Explainable"]:
        return ""
    if own["verdict"] == Finding.CONFOUNDED:
        return f"the study is confounded by {formats.variables(results.resolved['ConfoundedBy'])}"
    if own["verdict"] == Finding.SHOWN:
        return "connectivity was not shown to add to your own measures"
    return f"the verdict on {own.name} is \u201c{own['verdict']}\u201d"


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


def _to_draw(edges: pd.DataFrame) -> pd.DataFrame:
    pairs = one_per_pair(edges)
    return pairs.head(np.clip(pairs["discriminant"].sum(), MIN_DRAWN, MAX_DRAWN))


def _pictures(
    results: Results, gallery: Gallery, layout: Layout, entry: dict[str, Any]
) -> dict[str, Picture]:
    model, (edges, signs) = entry["model"], _signed(results, entry["drawn"])
    drawn = {"circle": figures.circle(edges, layout, signs)}
    placed = layout.regions.dropna(subset=["x", "y", "z"])["name"]
    if edges[["source", "target"]].isin(set(placed)).all(axis=None):
        drawn["glass_brain"] = glass_brain(edges, layout, signs)
    pairs = results.optional("relevance_networks", model)
    if len(pairs) and 1 < len(layout.bands) <= MAX_NETWORKS:
        drawn["networks"] = figures.networks(pairs, layout, entry["directed"])
    caveat = fill(f"Not interpretable: {entry['caveat']}.", 54) if entry["caveat"] else ""
    return {name: gallery.add(f"{name}_{model}", each, caveat) for name, each in drawn.items()}


def _signed(results: Results, edges: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Add the `effect` whose sign colours a connection, and say what the two signs mean."""
    if results.kind is TwoGroups:
        signs = [f"{way} in {results.resolved['Case']}" for way in ("Higher", "Lower")]
        return edges.assign(effect=edges["group_difference"]), signs
    if results.numeric:
        signs = [f"{way} with {results.resolved['LabelColumn']}" for way in ("Rises", "Falls")]
        return edges.assign(effect=edges["correlation"]), signs
    return edges.assign(effect=0), []


def _table(results: Results, edges: pd.DataFrame, most: int) -> Table:
    edges = edges.head(most)
    columns = [
        Column("source", "Source", below="source_network"),
        Column("way", "Direction", style="middle"),
        Column("target", "Target", below="target_network"),
        Column("relevance", "Relevance", lambda value: formats.fixed(value, 3)),
        Column("selection_frequency", "Folds", formats.percent, "The share of folds that used it."),
        Column("lasso_coefficient", "LASSO coefficient", lambda value: formats.signed(value, 3)),
        Column("group_difference", "Group difference", lambda value: formats.signed(value, 3)),
        Column("cohens_d", "Cohen's d", formats.signed),
        Column("eta_squared", "\N{GREEK SMALL LETTER ETA}\N{SUPERSCRIPT TWO}", formats.fixed),
        Column("correlation", "Correlation", formats.signed),
    ]
    names = {end: edges[end].map(formats.region) for end in ("source", "target")}
    return table(edges.assign(way=edges["arrow"].map(_ARROWS), **names), columns)
