"""Connections as the page draws and lists them, whether they come from a test or from a model."""

from textwrap import fill

import numpy as np
import pandas as pd

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.connections import Key, circle
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.figures.glass_brain import glass_brain
from bids_ecgcn.report.layout import Layout
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

MAX_DRAWN = 20
_ARROWS = {1: "\N{RIGHTWARDS ARROW}", -1: "\N{LEFTWARDS ARROW}", 0: "\N{EN DASH}"}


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


def signs(results: Results) -> list[str]:
    """What a positive and a negative effect mean. Among several groups, effects have no sign."""
    if results.kind is TwoGroups:
        return [f"{way} in {results.resolved['Case']}" for way in ("Higher", "Lower")]
    if results.numeric:
        return [f"{way} with {results.resolved['LabelColumn']}" for way in ("Rises", "Falls")]
    return []


def stamp(caveat: str) -> str:
    return fill(f"Not interpretable: {caveat}.", 54) if caveat else ""


def pictures(
    gallery: Gallery, name: str, edges: pd.DataFrame, key: Key, caveat: str
) -> dict[str, Picture]:
    """On a circle and, where their regions' places are known, in the brain. None of no edges."""
    if edges.empty:
        return {}
    layout = Layout.of(gallery.results.table("regions"))
    drawn = {"circle": circle(edges, layout, key)}
    placed = layout.regions.dropna(subset=["x", "y", "z"])["name"]
    if edges[["source", "target"]].isin(set(placed)).all(axis=None):
        drawn["glass_brain"] = glass_brain(edges, layout, key)
    return {kind: gallery.add(f"{kind}_{name}", drawn[kind], stamp(caveat)) for kind in drawn}


def listed(results: Results, edges: pd.DataFrame, columns: list[Column]) -> Table:
    """The two ends with their networks and any arrow, and then `columns`."""
    regions = results.table("regions").set_index("name").reindex(columns=["network"])
    shown = {"way": edges["arrow"].map(_ARROWS)}
    for end in ("source", "target"):
        shown[f"{end}_network"] = edges[end].map(regions["network"])
        shown[end] = edges[end].map(formats.region)
    ends = [
        Column("source", "Source", below="source_network"),
        Column("way", "Direction", style="middle"),
        Column("target", "Target", below="target_network"),
    ]
    return table(edges.assign(**shown), [*ends, *columns])


def thousandths(value: float) -> str:
    """With more decimals where three would show nothing."""
    return formats.signed(value, formats.decimals([value], 0, 3))
