"""Ridge on two kernels, averaged over their mixtures and its penalties by leave-out error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.special import softmax

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.kernel import RIDGE_PENALTIES, KernelRidge

EC_SHARES = (0.2, 0.4, 0.6)
MANY_SUBJECTS = 2000  # Beyond this, factorising a kernel takes most of the time and memory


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
        self.ridges = [KernelRidge.of(_mixed(kernels, row), groups) for row in self.mixtures]

    def fit(self, labels: Array) -> Average:
        truth, first = labels[:, None].astype(float), self.ridges[0]
        solved = [ridge.duals(truth) for ridge in self.ridges]
        errors = np.array([r.errors(d) for r, d in zip(self.ridges, solved, strict=True)])
        duals, errors = np.array(solved)[..., 0].mT, errors[..., 0].mT
        squares = np.square(errors).mean(axis=1) + np.finfo(float).tiny
        weights = softmax(-(first.groups.max() + 1) / 2 * np.log(squares))
        by_view = np.einsum("mv,msp,mp->vs", self.mixtures, duals, weights)
        decisions = first.decisions(truth, np.einsum("msp,mp->s", errors, weights)[:, None])[:, 0]
        chosen = {
            "ridge_penalty": float(np.exp(weights.sum(axis=0) @ np.log(RIDGE_PENALTIES))),
            "ec_share": float(1 - weights.sum(axis=1) @ self.mixtures[:, 0]),
        }
        return Average(by_view, float(np.vdot(self.means, by_view)), decisions, chosen)


def _mixed(kernels: Sequence[Array], shares: Array) -> Array:
    return reduce(np.add, map(np.multiply, kernels, shares.tolist()))
