"""Ridge on two kernels, averaged over their mixtures and its penalties by leave-out error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from scipy.special import softmax

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, KernelRidge

EC_SHARES = (0.2, 0.4, 0.6)
MANY_SUBJECTS = 2000  # Beyond this, factorising a kernel takes most of the time and memory
ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class Average:
    duals: Array  # (view, subject): a decision is the sum over views of kernel @ duals, less offset
    offset: float
    decisions: Array  # (subject,): each from fits without that subject's group
    chosen: dict[str, float]


class RidgeAverage:
    """Factorised once for any labels.

    Leave-out errors of neighbouring candidates differ mostly by chance, so each is weighted by its
    likelihood where picking the best would add that chance to the model.
    """

    def __init__(self, kernels: Sequence[Array], groups: Array) -> None:
        shares = EC_SHARES if len(groups) <= MANY_SUBJECTS else [np.median(EC_SHARES)]
        self.mixtures = np.array([[1 - s, s] for s in shares] if len(kernels) > 1 else [[1.0]])
        self.means = np.array([kernel.mean(axis=0, dtype=float) for kernel in kernels])
        self.ridges = [KernelRidge.of(_mixed(kernels, row)) for row in self.mixtures]
        self.groups = pd.factorize(groups)[0]
        shared = np.flatnonzero(np.bincount(self.groups) > 1)
        self.together = [np.flatnonzero(self.groups == group) for group in shared]
        self.blocks = [
            [_block_inverse(ridge, members) for members in self.together] for ridge in self.ridges
        ]

    def fit(self, labels: Array) -> Average:
        duals = np.array([ridge.duals(labels) for ridge in self.ridges])
        errors = duals / np.array([ridge.leverage for ridge in self.ridges])
        for mixture, blocks in enumerate(self.blocks):
            for members, inverse in zip(self.together, blocks, strict=True):
                errors[mixture, members] = np.einsum("pij,jp->ip", inverse, duals[mixture, members])
        squares = np.square(errors).mean(axis=1) + np.finfo(float).tiny
        weights = softmax(-(self.groups.max() + 1) / 2 * np.log(squares))
        by_view = np.einsum("mv,msp,mp->vs", self.mixtures, duals, weights)
        # The others' mean falls as a subject's own label rises, which would look like a signal.
        cases, sizes = np.bincount(self.groups, labels), np.bincount(self.groups)
        others = ((labels.sum() - cases) / np.maximum(len(labels) - sizes, 1))[self.groups]
        decisions = labels - np.einsum("msp,mp->s", errors, weights) - others
        # With too few subjects to leave any out, calibration must not magnify rounding errors.
        decisions *= decisions.std() > ROUNDING
        chosen = {
            "ridge_penalty": float(np.exp(weights.sum(axis=0) @ np.log(RIDGE_PENALTIES))),
            "ec_share": float(1 - weights.sum(axis=1) @ self.mixtures[:, 0]),
        }
        return Average(by_view, float(np.vdot(self.means, by_view)), decisions, chosen)


def _mixed(kernels: Sequence[Array], shares: Array) -> Array:
    return reduce(np.add, map(np.multiply, kernels, shares.tolist()))


def _block_inverse(ridge: KernelRidge, members: Array) -> Array:
    """(penalty, member, member): turns a group's duals into its errors when it is left out."""
    vectors = ridge.vectors[members]
    return np.linalg.inv([(vectors * gains) @ vectors.T for gains in ridge.gains.T])
