"""One subject's LASSO for every target at once, by an active-set method.

A band-passed run has fewer degrees of freedom than a fine atlas has regions. ADMM crawls on such
a matrix, while each target has few sources, which can be found one by one (Lee et al. 2007).
"""

import numpy as np

from bids_ecgcn.core.data import Array

# Each step solves for all of a target's sources. With a higher rank, ADMM is the faster.
MAX_RANK, REGIONS_PER_RANK = 70, 3
STEPS_PER_RANK = 4
RANK_TOLERANCE = 1e-10
SLACK = 1e-9  # Of the penalty, so that the twin of a source is not taken too
RIDGE = 1e-12  # Keeps a system solvable when a new source is a sum of the others


def low_rank_lasso(gram: Array, penalties: Array) -> Array | None:
    """(source, target) weights, or None where the matrix does not suit the method."""
    sizes, vectors = np.linalg.eigh(gram)
    real = sizes > RANK_TOLERANCE * sizes[-1]
    if real.sum() > min(MAX_RANK, len(gram) / REGIONS_PER_RANK):
        return None
    factor, weights = vectors[:, real] * np.sqrt(sizes[real]), np.zeros(gram.shape)
    # Each open target has a row of slots, and a slot with sign 0 is free.
    targets = np.flatnonzero(penalties > 0)
    sources = np.zeros((len(targets), 1), int)
    signs, values = np.zeros(sources.shape), np.zeros(sources.shape)
    settled = np.ones(len(targets), bool)  # The best weights for the present sources
    for _ in range(STEPS_PER_RANK * real.sum()):
        residuals = factor[targets] - (values[:, None] @ factor[sources])[:, 0]
        pull, rows = residuals @ factor.T, np.arange(len(targets))
        pull[rows, targets] = 0
        # A source that is in use pulls by its penalty, and rounding would have it taken again.
        pull[rows[:, None], np.where(signs != 0, sources, targets[:, None])] = 0
        best = np.abs(pull).argmax(axis=1)
        strongest = pull[rows, best]
        done = settled & (np.abs(strongest) <= penalties[targets] * (1 + SLACK))
        np.add.at(weights, (sources[done], targets[done, None]), values[done])
        if done.all():
            return weights
        if signs[settled].all(axis=1).any():
            if signs.shape[1] > real.sum():
                return None
            sources, signs, values = (np.pad(e, ((0, 0), (0, 1))) for e in (sources, signs, values))
        free = np.abs(signs[settled]).argmin(axis=1)
        sources[settled, free], signs[settled, free] = best[settled], np.sign(strongest[settled])
        targets, sources, signs, values = (e[~done] for e in (targets, sources, signs, values))
        settled = _advance(gram, penalties, targets, sources, signs, values)
    return None


def _advance(
    gram: Array, penalties: Array, targets: Array, sources: Array, signs: Array, values: Array
) -> Array:
    """Move `values` towards the best for their `signs`, and free the first that reaches zero.

    Returns which targets went all the way.
    """
    used = signs != 0
    system = gram.take(sources[:, :, None] * len(gram) + sources[:, None])
    system *= used[:, :, None] & used[:, None]
    np.einsum("tii->ti", system)[:] += np.where(used, RIDGE, 1)
    wanted = used * gram[targets[:, None], sources] - penalties[targets, None] * signs
    goal = np.linalg.solve(system, wanted[..., None])[..., 0]
    crossing = goal * signs < 0
    shares = np.divide(values, values - goal, out=np.ones(values.shape), where=crossing)
    share = shares.min(axis=1, keepdims=True)
    values += share * (goal - values)
    freed = crossing & (shares == share)
    values[freed] = signs[freed] = 0
    return np.logical_not(crossing.any(axis=1))
