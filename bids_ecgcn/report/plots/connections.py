"""Plots of the tests of connections, and of the connections that a model used."""

import math
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.target import OneGroup, SeveralGroups
from bids_ecgcn.inputs.atlases import mni
from bids_ecgcn.report import edges as chosen
from bids_ecgcn.report.brain_map import Parcels, parcels_of
from bids_ecgcn.report.edges import MAX_DRAWN
from bids_ecgcn.report.figures import connections as figures
from bids_ecgcn.report.figures import matrix, values
from bids_ecgcn.report.figures.cortex import cortex
from bids_ecgcn.report.figures.drawing import PAGE
from bids_ecgcn.report.results import OutcomeResults
from bids_ecgcn.report.style import Layout

MAX_VALUES = 6  # Connections whose values are drawn
NO_COORDINATES = "The regions have no coordinates. Give --regions a table with x, y and z"


def plot_connections(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = MAX_DRAWN,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
    model: str | None = None,
) -> Figure:
    """The connections that pass their test, on a circle of the regions.

    With `model`, they are that model's discriminant connections, and `threshold` and `measure`
    play no part. Colour is the sign of the effect, and width its strength.
    """
    edges, key = _drawn(results, top, threshold, measure, model)
    return figures.circle(edges, _layout(results), key, ax)


def plot_glass_brain(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = MAX_DRAWN,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
    model: str | None = None,
) -> Figure:
    """The connections of `plot_connections`, seen from the side, from behind and from above."""
    edges, key = _drawn(results, top, threshold, measure, model)
    if not are_placed(results, edges):
        raise InputError(f"{NO_COORDINATES}.")
    return figures.glass_brain(edges, _layout(results), key, ax)


def plot_component(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = None,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
) -> Figure:
    """The components of the network-based statistic whose family-wise p is at most `threshold`."""
    _check(top, threshold)
    _tests(results, measure)
    edges = chosen.component_edges(results, measure, threshold)
    if edges.empty:
        raise InputError(f"No component has a family-wise p of at most {threshold:g}.")
    edges = chosen.strongest(chosen.one_per_pair(edges), top)
    # The test is of the whole set, so no connection is drawn as stronger than another.
    edges = edges.assign(strength=1.0, pale=False, arrow=0)
    return figures.circle(edges, _layout(results), figures.EdgeKey(chosen.signs(results), ""), ax)


def plot_networks(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
) -> Figure:
    """The t of the mean connection between each two networks. A dot marks those that pass."""
    _check(None, threshold)
    _tests(results, measure)
    pairs = chosen.measure_rows(results, "networks", measure)
    if pairs.empty:
        raise InputError("No networks were tested. Analyse with --regions that have a network.")
    directed = MEASURES[measure].directed
    return figures.networks(pairs, _layout(results), directed, chosen.signs(results), threshold, ax)


def plot_matrix(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = None,
    threshold: float = SIGNIFICANT,
    group: str | None = None,
) -> Figure:
    """Pearson connectivity, region by region and ordered by network.

    By default it has a panel for each group's mean, and one for the tested effect. That one has
    all connections below the diagonal, and those that pass above it. An `ax` takes one panel: the
    mean of `group`, or else the effect. For a number, the only group is "all".
    """
    _check(top, threshold)
    tests = _tests(results, "pearson")
    layout = _layout(results)
    if group is not None:
        return _mean_matrix(results, layout, str(group), ax)
    groups = _groups_with_means(results)
    if ax or not groups:
        return _effect_matrix(results, layout, tests, top, threshold, ax)
    columns = 3 if len(groups) in (2, 4, 5) else 2
    rows = math.ceil((len(groups) + 1) / columns)
    figure = Figure((PAGE, rows * (0.85 + 6.7 / columns)), layout="constrained")
    panels = [figure.add_subplot(rows, columns, n + 1) for n in range(len(groups) + 1)]
    for axes, name in zip(panels, groups, strict=False):
        _mean_matrix(results, layout, name, axes)
        axes.set_title("Everyone" if results.numeric else formats.shortened(name))
    _effect_matrix(results, layout, tests, top, threshold, panels[-1])
    panels[-1].set_title("Slope" if results.numeric else "Difference")
    for number, axes in enumerate(panels):
        if number % columns:
            matrix.remove_names(axes)
    return figure


def plot_brain(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = None,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
    atlas: str | Path | None = None,
) -> Figure:
    """How many of each region's connections pass, on the cortex, with a row for each sign.

    The regions' shapes come from the output folder's label image, or from `atlas`, which is as
    `--atlas` takes it. Without either, a region is a sphere around its centre.
    """
    counts = chosen.degrees(_passing(results, top, threshold, measure))
    parcels = _parcels(results, atlas)
    counts = counts.reindex(parcels.names, fill_value=0)
    titles = chosen.signs(results) or ["Differs between the groups"]
    maps = {}
    warm = []
    for title, sign in zip(titles, counts, strict=False):
        if counts[sign].any():
            maps[formats.shortened(title, 60)] = counts[sign].to_numpy()
            warm.append(sign == "positive")
    return cortex(parcels.rows, maps, warm, ax)


def brain_image(
    results: OutcomeResults,
    sign: Literal["positive", "negative"] = "positive",
    *,
    top: int | None = None,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
    atlas: str | Path | None = None,
) -> Any:
    """One row of `plot_brain` as a NIfTI image in MNI space, which also has the subcortex."""
    if sign not in ("positive", "negative"):
        raise InputError(f"sign takes 'positive' or 'negative', not {sign!r}.")
    counts = chosen.degrees(_passing(results, top, threshold, measure))
    return mni.as_image(_parcels(results, atlas).painted(counts[sign]))


def plot_values(
    results: OutcomeResults,
    *,
    ax: Axes | None = None,
    top: int | None = MAX_VALUES,
    threshold: float = SIGNIFICANT,
    measure: str = "pearson",
) -> Figure:
    """People's values of the strongest connections, less what the confounds explain.

    Groups get box plots. A number gets a scatter plot for each connection, of which an `ax` takes
    only the first. The values of six connections of each sign are known.
    """
    _check(top, threshold)
    passed = _passing(results, None, threshold, measure)
    known = chosen.measure_rows(results, "edge_values", measure)
    if known.empty:
        raise InputError("This analysis did not keep people's values of its connections.")
    known = known.dropna(subset="value_adjusted")
    kept = passed.merge(known[["source", "target"]].drop_duplicates())
    by_edge = known.groupby(["source", "target"])
    labels = formats.region_labels(results.table("regions")["name"])
    drawn = {
        (labels[edge.source], labels[edge.target]): by_edge.get_group((edge.source, edge.target))
        for edge in chosen.strongest(chosen.one_per_pair(kept), top).itertuples()
    }
    label = _scale(results, measure) + (", adjusted" if results.record.confounds else "")
    label = label[0].upper() + label[1:]
    if results.numeric:
        outcome = results.with_unit(results.outcome, formats.shortened(results.outcome))
        return values.against_number(drawn, outcome, label, ax)
    return values.by_group(drawn, results.groups, label, ax)


def are_placed(results: OutcomeResults, edges: pd.DataFrame) -> bool:
    """Whether both ends of all these connections have coordinates."""
    placed = _layout(results).regions.dropna(subset=["x", "y", "z"])["name"]
    return bool(edges[["source", "target"]].isin(set(placed)).all(axis=None))


def _layout(results: OutcomeResults) -> Layout:
    return Layout.of(results.table("regions"))


def _parcels(results: OutcomeResults, atlas: str | Path | None) -> Parcels:
    parcels = Parcels.of_atlas(results, atlas) if atlas else parcels_of(results)
    if parcels is None:
        raise InputError(f"{NO_COORDINATES}, or name their atlas, as in atlas='Schaefer200'.")
    return parcels


def _check(top: Any, threshold: Any) -> None:
    if top is not None and not (isinstance(top, Integral) and int(top) > 0):
        raise InputError(f"top takes a whole number from 1, or None for all, and not {top!r}.")
    if not (isinstance(threshold, Real) and 0 < float(threshold) <= 1):
        raise InputError(f"threshold is a level such as 0.05, or 1 for all, and not {threshold!r}.")


def _tests(results: OutcomeResults, measure: str) -> pd.DataFrame:
    """One measure's rows of edges.tsv."""
    if results.optional("edges").empty:
        why = chosen.confounded(results)
        raise InputError(f"This analysis tested no connections{why and f', because {why}'}.")
    rows = chosen.measure_rows(results, "edges", measure)
    if rows.empty:
        tested = listing(results.table("edges")["measure"].unique())
        raise InputError(f"The connections were tested in {tested}, and not in {measure}.")
    return rows


def _passing(
    results: OutcomeResults, top: int | None, threshold: float, measure: str
) -> pd.DataFrame:
    _check(top, threshold)
    tests = _tests(results, measure)
    passed = chosen.passing(tests, threshold)
    if passed.empty:
        raise InputError(
            f"No connection has a q of at most {threshold:g}; the smallest is "
            f"{tests['q'].min():.3g}. To see the strongest anyway, give threshold=1 and a top."
        )
    return chosen.strongest(passed, top)


def _drawn(
    results: OutcomeResults, top: int | None, threshold: float, measure: str, model: str | None
) -> tuple[pd.DataFrame, figures.EdgeKey]:
    """The lines of a circle or a glass brain, and what they mean."""
    _check(top, threshold)
    signs = chosen.signs(results)
    if model is None:
        edges = _passing(results, None, threshold, measure)
        edges = chosen.strongest(chosen.one_per_pair(edges), top)
        edges = edges.assign(strength=edges["robust_t"].abs(), pale=edges["p_fwe"] > SIGNIFICANT)
        key = figures.EdgeKey(signs, "Robust |t|", "Pale: family-wise p > 0.05")
        if edges["q"].max() > SIGNIFICANT:
            edges["pale"] = edges["q"] > SIGNIFICANT
            key = figures.EdgeKey(signs, "Robust |t|", "Pale: q > 0.05")
    else:
        edges = chosen.top_discriminant(results, _explained(results, model), top)
        if edges.empty:
            raise InputError(f"None of the connections that {model} used is discriminant.")
        edges = edges.assign(pale=False)
        key = figures.EdgeKey(signs, "Relevance" if results.paper_rule else "|Pattern|")
    return chosen.with_arrows(edges, results.optional("orientation")), key


def _explained(results: OutcomeResults, model: str) -> str:
    known = list(dict.fromkeys(results.optional("relevance").get("model", ())))
    if model not in known:
        others = f" These have: {listing(known)}." if known else ""
        raise InputError(f"The model {model} has no relevance.{others}")
    return model


def _scale(results: OutcomeResults, measure: str) -> str:
    name = "Fisher's z" if measure == "pearson" else "effective connectivity"
    return f"change in {name}" if results.period else name


def _groups_with_means(results: OutcomeResults) -> list[str]:
    """Cases first. Results of earlier releases have none."""
    if not results.has("group_means"):
        return []
    return list(results.groups.values()) or ["all"]


def _mean_matrix(results: OutcomeResults, layout: Layout, group: str, ax: Axes | None) -> Figure:
    groups = _groups_with_means(results)
    if group not in groups:
        known = f"they are {listing(groups)}" if groups else "this analysis kept no means"
        raise InputError(f"There is no mean of a group {group}; {known}.")
    means = results.table("group_means")
    most = matrix.colour_limit(means["mean"])  # One scale for all groups
    grid = matrix.cells(means[means["group"] == group], "mean", layout, mirrored=True)
    return matrix.matrix(grid, layout, f"Mean {_scale(results, 'pearson')}", (-most, most), ax)


def _effect_matrix(
    results: OutcomeResults,
    layout: Layout,
    tests: pd.DataFrame,
    top: int | None,
    threshold: float,
    ax: Axes | None,
) -> Figure:
    every = matrix.cells(tests, "effect", layout, mirrored=True)
    passed = chosen.strongest(chosen.passing(tests, threshold), top)
    kept = ~np.isnan(matrix.cells(passed, "effect", layout, mirrored=True))
    below = np.tri(len(every), dtype=bool)
    grid = np.where(below | kept | np.isnan(every), every, 0)
    most = matrix.colour_limit(tests["effect"])
    limits = (0 if results.kind is SeveralGroups else -most, most)
    return matrix.matrix(grid, layout, _effect_label(results), limits, ax)


def _effect_label(results: OutcomeResults) -> str:
    if results.numeric:
        unit = results.record.unit or f"unit of {results.outcome}"
        return f"Fisher's z / {formats.shortened(unit)}"
    if results.kind is OneGroup:
        return "Change in Fisher's z"
    if results.kind is SeveralGroups:
        return f"Highest {formats.MINUS} lowest group"
    return f" {formats.MINUS} ".join(formats.short_labels(results.groups.values(), 18).values())
