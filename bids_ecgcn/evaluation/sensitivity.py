"""Sensitivity analysis (Eq. 6), pooled over folds: the paper's Tables 5 and A2."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.models.base import Explanation
from bids_ecgcn.settings.group import RelevanceSettings


def explanations(evaluation: Evaluation) -> list[Explanation]:
    return [fit.explanation for fit in evaluation.fits if fit.explanation]


def edge_relevance(
    evaluation: Evaluation, block: Block, settings: RelevanceSettings
) -> pd.DataFrame:
    """A row per edge that any fold used, most relevant first, and indexed by its place in `block`.

    Relevance is pooled over subjects, scaled so that a fold's top edge has 1, and then pooled over
    folds, with zero where a fold did not select the edge. Unscaled, the least confident fold would
    outweigh all others: a saturated softmax has gradients many orders of magnitude smaller.
    `discriminant` follows the paper's rule.
    """
    found, folds = explanations(evaluation), len(evaluation.fits)
    norm, threshold = settings.relevance_norm, settings.relevance_threshold
    exponent = 1 if norm == "l1" else 2
    scaled, unscaled, selected, outstanding, lasso = np.zeros((5, block.values.shape[1]))
    for each in found:
        own = (each.mean_magnitude if norm == "l1" else each.mean_square).astype(float)
        unscaled[each.features] += own / folds
        scaled[each.features] += own / (own.max() or 1) / folds
        selected[each.features] += 1
        outstanding[each.features] += _outstanding(own ** (1 / exponent), threshold)
        lasso[each.features] += np.nan if each.lasso is None else each.lasso
    used = np.flatnonzero(selected)
    relevance = scaled[used] ** (1 / exponent)
    table = block.ends(used).assign(
        relevance=relevance,
        discriminant=_outstanding(relevance, threshold),
        selection_frequency=selected[used] / folds,
        discriminant_frequency=outstanding[used] / folds,
        gradient_size=unscaled[used] ** (1 / exponent),
        lasso_coefficient=lasso[used] / selected[used],
        directed=block.edges.directed,
        **_networks(block, used),
    )
    return table.set_axis(used).sort_values("relevance", ascending=False, kind="stable")


def network_relevance(edges: pd.DataFrame) -> pd.DataFrame:
    """Relevance by pair of networks; unordered pairs for an undirected measure."""
    ends = ["source_network", "target_network"]
    edges = edges.dropna(subset=ends)
    if not edges["directed"].all():
        edges = edges.assign(**dict(zip(ends, np.sort(edges[ends].to_numpy()).T, strict=True)))
    summed = edges.groupby(ends, as_index=False).agg(
        relevance=("relevance", "sum"),
        mean_relevance=("relevance", "mean"),
        edges=("relevance", "size"),
        discriminant_edges=("discriminant", "sum"),
        mean_pattern=("pattern", "mean"),
    )
    return summed.sort_values("mean_relevance", ascending=False, kind="stable", ignore_index=True)


def subject_relevance(evaluation: Evaluation, block: Block, ids: Sequence[str]) -> pd.DataFrame:
    """Each subject's most relevant edges, from the first repeat's fold that held them out."""
    parts = []
    for fold, fit in zip(evaluation.folds, evaluation.fits, strict=True):
        if fold.repeat > 1 or (each := fit.explanation) is None:
            continue
        held_out = np.setdiff1d(np.arange(len(ids)), fold.train)
        tested = np.isin(held_out, fold.test)
        top, signed = each.strongest[tested], each.held_out[tested].ravel()
        part = block.ends(top.ravel())
        part.insert(0, "participant_id", np.repeat(np.array(ids, object)[fold.test], top.shape[1]))
        parts.append(part.assign(relevance=np.abs(signed), gradient=signed))
    return (
        pd.concat(parts).sort_values("participant_id", kind="stable") if parts else pd.DataFrame()
    )


def held_out_parts(evaluation: Evaluation) -> Array | None:
    """Everyone's `Explanation.parts`, from the first repeat's fold that held them out."""
    found = explanations(evaluation)[0].parts
    if found is None:
        return None
    parts = np.zeros((len(evaluation.target), *found.shape[1:]))
    for fold, fit in zip(evaluation.folds, evaluation.fits, strict=True):
        if fold.repeat == 1 and fit.explanation and fit.explanation.parts is not None:
            held_out = np.setdiff1d(np.arange(len(parts)), fold.train)
            parts[np.intersect1d(held_out, fold.test)] = fit.explanation.parts[
                np.isin(held_out, fold.test)
            ]
    return parts


def _networks(block: Block, features: Array) -> dict[str, Array]:
    assert block.atlas is not None
    regions = block.atlas.regions.reindex(columns=["index", "network"])
    return {
        f"{end}_{column}": regions[column].to_numpy()[cells[features]]
        for column in ("network", "index")
        for end, cells in zip(("source", "target"), block.edges.cells, strict=True)
    }


def _outstanding(relevance: Array, threshold: float) -> Array:
    return relevance > relevance.mean() + threshold * relevance.std()
