"""The view of group EC: what the training cohort's model of Eq. 1 leaves of a person's matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.connectivity.views import Views
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.pieces import empty_table, evenly_spaced
from bids_ecgcn.parallel.compute import Compute

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
SUBJECTS = 128  # So many settle the group's mean weights
GAP = 1e-3
VALUES_AT_ONCE = 2**17  # They stay in cache
TINY = 1e-20


@dataclass(frozen=True, eq=False)
class GroupModel:
    mean: Array  # (region, region): the mean Gram matrix
    weights: Array  # (source, target): the mean solution of Eq. 1

    @classmethod
    def fit(cls, views: Views, basis: Array, alpha: float, fewest: int, compute: Compute) -> Self:
        """Regions that under `fewest` of the subjects have count as uncorrelated."""
        gram = gram_matrices(views.logs(basis[evenly_spaced(len(basis), SUBJECTS)]))
        gram[:, (~np.isnan(gram)).sum(axis=0) < fewest] = np.nan
        mean = mean_of_present(gram)
        gram[np.isnan(gram)] = 0
        solution = group_sem.solve(gram, alpha, GAP, Compute(compute.workers))
        return cls(mean, solution.weights.mean(axis=0))

    def __call__(self, views: Views, compute: Compute) -> Array:
        """(subject, pair): (I - W)' (G - mean) (I - W), with NaN for a missing region's pairs.

        If the group's weights W held for a person, their regions' own inputs would covary by this
        much more than the group's do.
        """
        pairs = Edges(len(self.mean), directed=False)
        inputs = np.eye(len(self.mean), dtype=np.float32) - self.weights
        result = empty_table(len(views.log_edges), pairs.count)
        size = max(1, VALUES_AT_ONCE // self.mean.size)

        def fill(start: int) -> None:
            departures = gram_matrices(views.logs(slice(start, start + size)))
            departures -= self.mean
            missing = np.isnan(departures)
            departures[missing] = 0
            departures = inputs.T @ departures @ inputs
            departures[missing] = np.nan
            result[start : start + size] = pairs.vectorize(departures)

        compute.map(fill, range(0, len(result), size))
        return result


def gram_matrices(logs: Array) -> Array:
    """What stands for correlation in Eq. 1: a unit diagonal, then halfway to the identity."""
    factors = np.maximum(np.einsum("nii->ni", logs), TINY) ** -0.5
    gram = logs * ((1 - SHRINKAGE) * factors)[:, :, None]
    gram *= factors[:, None, :]
    np.einsum("nii->ni", gram)[:] = 1
    return gram
