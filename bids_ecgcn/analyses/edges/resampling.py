"""The null distribution of the largest statistic, and of the largest connected set of edges.

This is the sign-flipping score test of Hemerik et al. (2020): each permutation gives every family's
score a random sign. Everybody keeps their own site, covariates, noise level and missing regions.
Exchanging residuals between people would keep neither of the last two, and finds differences that
are not there when a small group is the noisier one.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from bids_ecgcn.analyses.edges.linear import ROUNDING, Scores
from bids_ecgcn.core.data import Array

PERMUTATIONS_PER_STEP = 500


@dataclass(frozen=True, eq=False)
class Null:
    largest: Array  # (permutation,)
    passing: sparse.csr_array  # (permutation, column): which statistics have a p under the level


def draw_signs(permutations: int, families: int, seed: int) -> Array:
    """(permutation, family) of 1 and -1."""
    return (
        2 * np.random.default_rng(seed).integers(2, size=(permutations, families), dtype="i1") - 1
    )


def critical_values(by_family: Array, level: float) -> Array:
    """(column,): the statistic that a share `level` of all flips exceed, from `Scores.by_family`.

    A flipped statistic is bounded, so the quantile of chi-squared is too high for few families.
    This is the quantile of the scaled beta distribution with the flips' exact mean and variance
    (Pitman 1937).
    """
    tested = len(by_family)
    fourth_powers = np.sum(np.sum(by_family.astype(float) ** 2, axis=0) ** 2, axis=0)
    # A column that was not tested has scores of 0, and any threshold will do.
    bound = tested * (tested + 2) / np.where(fourth_powers > 0, fourth_powers, 1) - 2
    rest = np.maximum(bound - tested, ROUNDING)
    return bound * special.betainccinv(tested / 2, rest / 2, level)


def resample(scores: Scores, signs: Array, level: float) -> Null:
    threshold = critical_values(scores.by_family, level)
    largest, passing = [], []
    for start in range(0, len(signs), PERMUTATIONS_PER_STEP):
        step = signs[start : start + PERMUTATIONS_PER_STEP].astype(np.float32)
        statistics = np.sum((step @ scores.by_family) ** 2, axis=0)
        largest.append(statistics.max(axis=1, initial=0))
        passing.append(sparse.csr_array(statistics > threshold))
    return Null(np.concat(largest), sparse.vstack(passing))


def exceeded(observed: Array, null: Array) -> Array:
    """The share of permutations, the data's own among them, that reach each observed value."""
    below = np.searchsorted(np.sort(null), observed * (1 - 1e-5))  # Ties, up to float32's rounding
    return (1 + len(null) - below) / (1 + len(null))


def components(sources: Array, targets: Array) -> Array:
    """A number for each edge, shared by those that are connected, whatever their direction."""
    size = max(sources.max(initial=0), targets.max(initial=0)) + 1
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1][sources]


def largest_components(passing: sparse.csr_array, sources: Array, targets: Array) -> Array:
    """The number of edges in each permutation's largest component."""
    permutations, edges = passing.nonzero()
    # One graph holds them all, with separate nodes for each permutation.
    offsets = permutations * (max(sources.max(), targets.max()) + 1)
    found = components(offsets + sources[edges], offsets + targets[edges])
    largest = np.zeros(passing.shape[0], int)
    np.maximum.at(largest, permutations, np.bincount(found)[found])
    return largest
