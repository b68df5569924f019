"""Sensitivity analysis (Eq. 6), pooled over folds: the paper's Tables 5 and A2."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array, Atlas, Edges
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.models.base import Explanation

EDGES_PER_SUBJECT = 10


def explanations(evaluation: Evaluation) -> list[Explanation]:
    return [fit.explanation for fit in evaluation.fits if fit.explanation]


def edge_relevance(
    evaluation: Evaluation, values: Array, atlas: Atlas, norm: str, threshold: float
) -> pd.DataFrame:
    """A row per edge that any fold used, most relevant first.

    Relevance is pooled over subjects, scaled so that a fold's top edge has 1, and then pooled over
    folds, with zero where a fold did not select the edge. Unscaled, the least confident fold would
    outweigh all others: a saturated softmax has gradients many orders of magnitude smaller.
    `values` are the (subject, feature) connectivities, for the group difference.
    """
    found, folds, exponent = explanations(evaluation), len(evaluation.fits), int(norm[1])
    scaled, unscaled, selected, outstanding, lasso = np.zeros((5, values.shape[1]))
    for each in found:
        own = (each.mean_magnitude if norm == "l1" else each.mean_square).astype(float)
        unscaled[each.features] += own / folds
        scaled[each.features] += own / (own.max() or 1) / folds
        selected[each.features] += 1
        outstanding[each.features] += _outstanding(own ** (1 / exponent), threshold)
        lasso[each.features] += np.nan if each.lasso is None else each.lasso
    used = np.flatnonzero(selected)
    relevance = scaled[used] ** (1 / exponent)
    difference, effect = _group_difference(values[:, used], evaluation.labels)
    table = name_edges(atlas, found[0].edges, used).assign(
        relevance=relevance,
        discriminant=_outstanding(relevance, threshold),
        selection_frequency=selected[used] / folds,
        discriminant_frequency=outstanding[used] / folds,
        gradient_size=unscaled[used] ** (1 / exponent),
        lasso_coefficient=lasso[used] / selected[used],
        group_difference=difference,
        cohens_d=effect,
        measure=evaluation.model.measure,
        directed=found[0].edges.directed,
        **_networks(atlas, found[0].edges, used),
    )
    return table.sort_values("relevance", ascending=False, kind="stable", ignore_index=True)


def network_relevance(edges: pd.DataFrame) -> pd.DataFrame:
    """`edge_relevance` summed by pair of networks; unordered pairs for an undirected measure."""
    ends = ["source_network", "target_network"]
    edges = edges.dropna(subset=ends)
    if not edges["directed"].all():
        edges = edges.assign(**dict(zip(ends, np.sort(edges[ends].to_numpy()).T, strict=True)))
    summed = edges.groupby(ends, as_index=False).agg(
        relevance=("relevance", "sum"),
        mean_relevance=("relevance", "mean"),
        edges=("relevance", "size"),
        discriminant_edges=("discriminant", "sum"),
    )
    return summed.sort_values("relevance", ascending=False, kind="stable", ignore_index=True)


def subject_relevance(evaluation: Evaluation, ids: Sequence[str], atlas: Atlas) -> pd.DataFrame:
    """Each subject's most relevant edges, from the first repeat's fold that held them out."""
    parts = []
    for fold, fit in zip(evaluation.folds, evaluation.fits, strict=True):
        if fold.repeat > 1 or (each := fit.explanation) is None:
            continue
        gradients = each.held_out[
            np.isin(fold.split(evaluation.labels).held_out(len(ids)), fold.test)
        ]
        top = np.argsort(-np.abs(gradients), axis=1, kind="stable")[:, :EDGES_PER_SUBJECT]
        signed = np.take_along_axis(gradients, top, axis=1).ravel()
        part = name_edges(atlas, each.edges, each.features[top.ravel()])
        part.insert(0, "participant_id", np.repeat(np.array(ids, object)[fold.test], top.shape[1]))
        parts.append(part.assign(relevance=np.abs(signed), gradient=signed))
    return (
        pd.concat(parts).sort_values("participant_id", kind="stable") if parts else pd.DataFrame()
    )


def name_edges(atlas: Atlas, edges: Edges, features: Array) -> pd.DataFrame:
    names, (sources, targets) = np.array(atlas.names, object), edges.cells
    return pd.DataFrame({"source": names[sources[features]], "target": names[targets[features]]})


def _networks(atlas: Atlas, edges: Edges, features: Array) -> dict[str, Array]:
    regions = atlas.regions.reindex(columns=["index", "network"])
    return {
        f"{end}_{column}": regions[column].to_numpy()[cells[features]]
        for column in ("network", "index")
        for end, cells in zip(("source", "target"), edges.cells, strict=True)
    }


def _outstanding(relevance: Array, threshold: float) -> Array:
    return relevance > relevance.mean() + threshold * relevance.std()


def _group_difference(values: Array, labels: Array) -> tuple[Array, Array]:
    """Cases' mean minus controls', as it is and in pooled standard deviations."""
    groups = [values[labels == label] for label in (1, 0)]
    means = [mean_of_present(group) for group in groups]
    counts = [np.isfinite(group).sum(axis=0) for group in groups]
    squares = sum(np.nansum((g - mean) ** 2, axis=0) for g, mean in zip(groups, means, strict=True))
    difference = np.where(np.minimum(*counts) > 0, means[0] - means[1], np.nan)
    spread = np.sqrt(squares / np.maximum(sum(counts) - 2, 1))
    return difference, difference / np.where(spread > 0, spread, np.nan)
