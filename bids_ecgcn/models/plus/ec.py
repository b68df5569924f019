"""The view of group EC: what the training cohort's model of Eq. 1 leaves of a person's matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array, Edges

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
SUBJECTS = 128  # So many settle the group's mean weights
GAP = 1e-3
SUBJECTS_AT_ONCE = 8
TINY = 1e-20


@dataclass(frozen=True, eq=False)
class GroupModel:
    mean: Array  # (region, region): the mean Gram matrix
    weights: Array  # (source, target): the mean solution of Eq. 1

    @classmethod
    def fit(cls, logs: Array, train: Array, alpha: float, fewest: int) -> Self:
        """Regions that under `fewest` of the subjects have count as uncorrelated."""
        gram = gram_matrices(logs[train[evenly_spaced(len(train), SUBJECTS)]])
        gram[:, (~np.isnan(gram)).sum(axis=0) < fewest] = np.nan
        weights = group_sem.solve(np.nan_to_num(gram).astype(float), alpha, GAP).weights
        return cls(mean_of_present(gram), weights.mean(axis=0))

    def __call__(self, logs: Array) -> Array:
        """(subject, pair): (I - W)' (G - mean) (I - W), with NaN for a missing region's pairs.

        If the group's weights W held for a person, their regions' own inputs would covary by this
        much more than the group's do.
        """
        pairs = Edges(logs.shape[1], directed=False)
        inputs = np.eye(len(self.mean), dtype=np.float32) - self.weights
        result = np.empty((len(logs), len(pairs.cells[0])), np.float32)
        for start in range(0, len(logs), SUBJECTS_AT_ONCE):
            some = slice(start, start + SUBJECTS_AT_ONCE)
            departures = gram_matrices(logs[some]) - self.mean
            missing = np.isnan(departures)
            departures[missing] = 0
            departures = inputs.T @ departures @ inputs
            departures[missing] = np.nan
            result[some] = pairs.vectorize(departures)
        return result


def gram_matrices(logs: Array) -> Array:
    """What stands for correlation in Eq. 1: a unit diagonal, then halfway to the identity."""
    factors = np.maximum(np.einsum("nii->ni", logs), TINY) ** -0.5
    gram = (1 - SHRINKAGE) * logs * factors[:, :, None] * factors[:, None, :]
    np.einsum("nii->ni", gram)[:] = 1
    return gram


def evenly_spaced(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
