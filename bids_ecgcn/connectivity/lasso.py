"""The LASSO of every region on all others, for one subject, solved exactly by active sets.

Given a target's sources and their signs, its weights solve a small linear system. As a rule, a few
steps of ADMM guess nearly all sources, and a few rounds of the primal-dual active set method find
the rest (Hintermüller et al. 2002). But a band-passed run has fewer degrees of freedom than a fine
atlas has regions. Guesses fail on such a matrix, so there the sources are found one by one, by
feature-sign search (Lee et al. 2007).

`gram` is the (region, region) correlation matrix, and `penalties` has each target's lambda.
"""

from contextlib import suppress

import numpy as np

from bids_ecgcn.core.data import Array

# Each step solves for all of a target's sources. With a higher rank, a guess is the faster.
MAX_RANK = 70
REGIONS_PER_RANK = 3
STEPS_PER_RANK = 4
RANK_TOLERANCE = 1e-10
SLACK = 1e-9  # Of the penalty, so that the twin of a source is not taken too
RIDGE = 1e-12  # Keeps a system solvable when a new source is a sum of the others
GUESSING_STEPS = (16, 64, 256, 1024)  # A target that does not settle gets the next, better guess.
EXCHANGES_PER_GUESS = 4
TARGETS_AT_ONCE = 32


def exact_lasso(gram: Array, penalties: Array) -> Array | None:
    """(source, target) weights, or None where neither method finds them."""
    corner = int(_highest_rank(gram)) + 1  # Its rank is cheap, and is at most that of the whole.
    if not _is_nonzero(np.linalg.eigvalsh(gram[:corner, :corner])).all():
        weights = low_rank_lasso(gram, penalties)
        if weights is not None:
            return weights
    with suppress(np.linalg.LinAlgError):
        return _primal_dual_active_set(gram, penalties)
    return None


def _highest_rank(gram: Array) -> float:
    return min(MAX_RANK, len(gram) / REGIONS_PER_RANK)


def _is_nonzero(eigenvalues: Array) -> Array:
    return eigenvalues > RANK_TOLERANCE * eigenvalues[-1]


def _primal_dual_active_set(gram: Array, penalties: Array) -> Array | None:
    """Each round drops the sources whose sign turns, and adds those that violate optimality."""
    weights = np.zeros(gram.shape)
    targets = np.flatnonzero(penalties > 0)
    if not len(targets):
        return weights
    guess = _AdmmGuess(gram, penalties)
    for steps in GUESSING_STEPS:
        signs = guess.signs(targets, steps)
        for _ in range(EXCHANGES_PER_GUESS):
            values = _weights_for(gram, penalties, targets, signs)
            weights[:, targets] = values.T
            covariance = gram[targets] - values @ gram
            covariance[np.arange(len(targets)), targets] = 0
            wrong = values * signs < 0
            wanted = (signs == 0) & (np.abs(covariance) > penalties[targets, None] * (1 + SLACK))
            signs[wrong] = 0
            signs[wanted] = np.sign(covariance[wanted])
            unsettled = (wrong | wanted).any(axis=1)
            if not unsettled.any():
                return weights
            targets = targets[unsettled]
            signs = signs[unsettled]
    return None


def _weights_for(gram: Array, penalties: Array, targets: Array, signs: Array) -> Array:
    """(target, source). Targets with about as many sources are solved together."""
    values = np.zeros(signs.shape)
    by_size = np.argsort(np.count_nonzero(signs, axis=1))
    for rows in np.array_split(by_size, -(-len(targets) // TARGETS_AT_ONCE)):
        used = signs[rows] != 0
        sources = np.argsort(~used, axis=1, kind="stable")[:, : used[-1].sum()]
        slots = rows[:, None], sources
        values[slots] = _best_weights(gram, penalties, targets[rows], sources, signs[slots])
    return values


class _AdmmGuess:
    """Some steps of over-relaxed ADMM, in single precision."""

    RELAXATION = 1.8

    def __init__(self, gram: Array, penalties: Array) -> None:
        rho = 5 * np.median(penalties[penalties > 0]) ** 0.8
        inverse = np.linalg.inv(gram + rho * np.eye(len(gram)))
        self.step = (self.RELAXATION * rho * inverse).astype(np.float32)
        self.thresholds = (penalties / rho).astype(np.float32)

    def signs(self, targets: Array, steps: int) -> Array:
        """(target, source)"""
        own = (np.arange(len(targets)), targets)
        own_rows = self.step[targets]
        state = np.zeros_like(own_rows)
        weights = np.zeros_like(own_rows)
        upper = state + self.thresholds[targets, None]
        for _ in range(steps):
            moved = (2 * weights - state) @ self.step
            # Each target enters with the weight -1, which leaves its residual to be minimised.
            moved -= ((self.RELAXATION + moved[own]) / own_rows[own])[:, None] * own_rows
            state += moved - self.RELAXATION * weights
            state[own] = 0
            weights = state - np.minimum(np.maximum(state, -upper), upper)
        return np.sign(weights).astype(float)


def low_rank_lasso(gram: Array, penalties: Array) -> Array | None:
    """(source, target) weights by feature-sign search, or None if the rank is too high for it."""
    sizes, vectors = np.linalg.eigh(gram)
    nonzero = _is_nonzero(sizes)
    if nonzero.sum() > _highest_rank(gram):
        return None
    factor = vectors[:, nonzero] * np.sqrt(sizes[nonzero])
    weights = np.zeros(gram.shape)
    # Each open target has a row of slots, and a slot with sign 0 is free.
    targets = np.flatnonzero(penalties > 0)
    sources = np.zeros((len(targets), 1), int)
    signs = np.zeros(sources.shape)
    values = np.zeros(sources.shape)
    settled = np.ones(len(targets), bool)  # The best weights for the present sources
    for _ in range(STEPS_PER_RANK * nonzero.sum()):
        residuals = factor[targets] - (values[:, None] @ factor[sources])[:, 0]
        covariance = residuals @ factor.T
        rows = np.arange(len(targets))
        covariance[rows, targets] = 0
        # An active source lies exactly on the bound, so rounding could have it taken again.
        covariance[rows[:, None], np.where(signs != 0, sources, targets[:, None])] = 0
        best = np.abs(covariance).argmax(axis=1)
        strongest = covariance[rows, best]
        done = settled & (np.abs(strongest) <= penalties[targets] * (1 + SLACK))
        np.add.at(weights, (sources[done], targets[done, None]), values[done])
        if done.all():
            return weights
        if signs[settled].all(axis=1).any():
            if signs.shape[1] > nonzero.sum():
                return None
            sources, signs, values = (np.pad(e, ((0, 0), (0, 1))) for e in (sources, signs, values))
        free = np.abs(signs[settled]).argmin(axis=1)
        sources[settled, free] = best[settled]
        signs[settled, free] = np.sign(strongest[settled])
        targets, sources, signs, values = (e[~done] for e in (targets, sources, signs, values))
        settled = _advance(gram, penalties, targets, sources, signs, values)
    return None


def _advance(
    gram: Array, penalties: Array, targets: Array, sources: Array, signs: Array, values: Array
) -> Array:
    """Move `values` towards the best for their `signs`, and free the first that reaches zero.

    Returns which targets went all the way.
    """
    goal = _best_weights(gram, penalties, targets, sources, signs)
    crossing = goal * signs < 0
    shares = np.divide(values, values - goal, out=np.ones(values.shape), where=crossing)
    share = shares.min(axis=1, keepdims=True)
    values += share * (goal - values)
    freed = crossing & (shares == share)
    values[freed] = signs[freed] = 0
    return np.logical_not(crossing.any(axis=1))


def _best_weights(
    gram: Array, penalties: Array, targets: Array, sources: Array, signs: Array
) -> Array:
    """Of each target's row of `sources`, if they keep their `signs`. Those of sign 0 get none."""
    used = signs != 0
    system = gram.take(sources[:, :, None] * len(gram) + sources[:, None])
    system *= used[:, :, None] & used[:, None]
    np.einsum("tii->ti", system)[:] += np.where(used, RIDGE, 1)
    wanted = used * gram[targets[:, None], sources] - penalties[targets, None] * signs
    return np.linalg.solve(system, wanted[..., None])[..., 0]
