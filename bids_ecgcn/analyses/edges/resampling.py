"""The null distribution of the largest statistic, and of the largest connected set of edges.

Each permutation gives every family's residuals a random sign (Winkler et al. 2014; Hemerik et al.
2020). Everybody keeps their own site, covariates, noise level and missing regions. Exchanging
residuals between people would keep neither of the last two, and finds differences that are not
there when a small group is the noisier one.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bids_ecgcn.analyses.edges.linear import Scores
from bids_ecgcn.core.data import Array

PERMUTATIONS_PER_STEP = 500


@dataclass(frozen=True, eq=False)
class Null:
    largest: Array  # (permutation,)
    passing: sparse.csr_array  # (permutation, column): which statistics exceed the threshold


def draw_signs(permutations: int, families: int, seed: int) -> Array:
    """(permutation, family) of 1 and -1."""
    return (
        2 * np.random.default_rng(seed).integers(2, size=(permutations, families), dtype="i1") - 1
    )


def resample(scores: Scores, signs: Array, threshold: float) -> Null:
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
