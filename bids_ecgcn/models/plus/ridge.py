"""Ridge regression on a sum of views, with a linear convolution over the population graph.

With M the subjects' centred memberships of sites and ages, the graph is
A = M (M'M + I / FREE)^-1 M'. So Ax is the mean of x over a person's neighbours. The weights are
fitted to x - Ax, which takes from each person what their neighbours share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.kernel import others_mean
from bids_ecgcn.models.plus.ec import evenly_spaced

# Each view's share of the similarity between two people, before the labels are seen.
PRIOR: Mapping[str, float] = {
    **dict.fromkeys(("slow", "fast", "covariance", "pearson", "ec", "amplitude"), 1.0),
    "autocorrelation": 1 / 3,
}
OWN_MEASURES = 0.5  # Their variance, beside 1 for all the views
NOISE = 0.5
PRIOR_SD, LARGEST_STEP = 1.0, 1.5  # Of the logarithm of a view's weight
FREE = 100  # The prior variance of what neighbours share: next to no penalty
ADAPTING_SUBJECTS = 2000  # Beyond so many, a kernel for each view would take most of the memory
TINY = 1e-9


@dataclass(frozen=True, eq=False)
class Solution:
    """A decision is the sum of features @ weights, plus memberships @ shifts, plus the offset."""

    weights: list[Array]  # For each block, (feature, column of the target)
    shifts: Array  # (membership, column)
    offset: Array  # (column,)
    decisions: Array  # (training subject, column), from the fits without each one's group
    chosen: dict[str, float]


@dataclass(frozen=True, eq=False)
class _Inverse:
    """dense - removed @ removed.T: a regularised kernel's inverse, less its free directions."""

    dense: Array | None  # None for the identity
    removed: Array  # (subject, direction)

    @classmethod
    def of(cls, kernel: Array, noise: float) -> Self:
        """With a free intercept."""
        system = kernel.astype(float)
        system[np.diag_indices(len(system))] += noise
        dense = linalg.inv(system.T, overwrite_a=True, check_finite=False, assume_a="pos")
        return cls(dense, np.empty((len(dense), 0))).freed(np.ones((len(dense), 1)), np.inf)

    def __matmul__(self, columns: Array) -> Array:
        whole = columns if self.dense is None else self.dense @ columns
        return whole - self.removed @ (self.removed.T @ columns)

    def freed(self, columns: Array, variance: float) -> Self:
        """The same for the kernel plus variance x columns @ columns.T, by Woodbury's identity."""
        images = self @ columns
        root = np.linalg.cholesky(columns.T @ images + np.eye(columns.shape[1]) / variance)
        return replace(self, removed=np.hstack([self.removed, np.linalg.solve(root, images.T).T]))

    def left_out(self, truth: Array, families: Sequence[Array]) -> Array:
        """Each subject's error in the fit without them, and without their family."""
        duals, own = self @ truth, 1 if self.dense is None else self.dense.diagonal()
        errors = duals / np.maximum(own - np.square(self.removed).sum(axis=1), TINY)[:, None]
        for each in families:
            block = np.eye(len(each)) if self.dense is None else self.dense[np.ix_(each, each)]
            block = block - self.removed[each] @ self.removed[each].T
            errors[each] = np.linalg.lstsq(block, duals[each], TINY)[0]
        return errors


class ViewRidge:
    """All the work that needs no labels, which permutations of them share."""

    def __init__(
        self,
        blocks: Sequence[Array],
        views: Sequence[str],
        memberships: Array,
        groups: Array,
        products: Sequence[Array] = (),
    ) -> None:
        """`blocks` are the training subjects' centred features, and `views` names each one's.

        `products` are the blocks' kernels, where those are at hand.
        """
        self.blocks, self.memberships = blocks, memberships
        self.groups = pd.factorize(groups)[0]
        shared = np.flatnonzero(np.bincount(self.groups) > 1)
        self.families = [np.flatnonzero(self.groups == group) for group in shared]
        self.views = list(dict.fromkeys(views))
        self.owners = np.array([self.views.index(view) for view in views], int)
        self.some = evenly_spaced(len(groups), ADAPTING_SUBJECTS)
        self.kernels = np.zeros((len(self.views), len(self.some), len(self.some)), np.float32)
        self.scales = np.zeros(len(blocks))
        for number, (block, view) in enumerate(zip(blocks, views, strict=True)):
            block = block[self.some] if len(self.some) < len(block) else block
            kernel = products[number] if products else block @ block.T
            self.scales[number] = _prior_scale(kernel, view)
            self.kernels[self.owners[number]] += np.float32(self.scales[number]) * kernel
        of_scans = np.array([view in PRIOR for view in self.views])
        variance = np.einsum("vii->", self.kernels[of_scans], dtype=float) / len(self.some) or 1.0
        self.kernels[of_scans] /= variance
        self.scales[of_scans[self.owners]] /= variance
        self.prior = _Inverse.of(self.kernels.sum(axis=0), NOISE)
        dense, removed = np.asarray(self.prior.dense), self.prior.removed
        explicit = (dense - removed @ removed.T).astype(np.float32)
        self.traces = np.append(np.tensordot(self.kernels, explicit), NOISE * explicit.trace())

    def fit(self, truth: Array) -> Solution:
        """From `Target.columns`."""
        truth, around = truth - truth.mean(axis=0), self.memberships
        factors = self._adapted(truth[self.some])
        scales = self.scales * factors[self.owners]
        plain = _Inverse.of(self._mixed(factors[:-1], scales), NOISE * factors[-1])
        filtered = plain.freed(around, FREE)
        duals = filtered @ truth

        # The fit also learns the neighbours' mean outcome, which is no finding of imaging. Keep of
        # it only what imaging predicts, by taking away their mean error without the graph.
        others = others_mean(truth, self.groups)
        errors = plain.left_out(truth, self.families) + others
        precision = around.T @ around + np.eye(around.shape[1]) / FREE
        shifts = FREE * around.T @ duals - np.linalg.solve(precision, around.T @ errors)
        high_pass = _Inverse(None, np.empty((len(truth), 0))).freed(around, FREE)
        neighbours = errors - high_pass.left_out(errors, self.families)
        decisions = truth - filtered.left_out(truth, self.families) - neighbours - others

        single = duals.astype(np.float32)
        weights = [np.float32(s) * (b.T @ single) for b, s in zip(self.blocks, scales, strict=True)]
        offset = -(around @ shifts).mean(axis=0)
        return Solution(weights, shifts, offset, decisions, self._chosen(factors))

    def _adapted(self, truth: Array) -> Array:
        """Factors on the views and, last, on the noise: one Newton step up their log posterior.

        The likelihood is the marginal one, so the labels can move a view's weight without overfit.
        """
        duals, columns = self.prior @ truth, max(truth.shape[1] - 1, 1)
        freedom = columns * (len(truth) - 1)
        variance = max(np.vdot(truth, duals) / freedom, np.finfo(float).tiny)
        images = np.concat([self.kernels @ duals.astype(np.float32), [NOISE * duals]])
        seen = np.tensordot(images, duals) / variance
        curvature = np.tensordot(images, self.prior @ images, ((1, 2), (1, 2))) / variance
        curvature = (curvature - np.outer(seen, seen) / freedom) / 2
        curvature += np.eye(len(seen)) / PRIOR_SD**2
        step = np.linalg.solve(curvature, (seen - columns * self.traces) / 2)
        return np.exp(step.clip(-LARGEST_STEP, LARGEST_STEP))

    def _mixed(self, factors: Array, scales: Array) -> Array:
        if len(self.some) == len(self.groups):
            return np.tensordot(factors.astype(np.float32), self.kernels, 1)
        total = np.zeros((len(self.groups),) * 2, np.float32)
        for block, scale in zip(self.blocks, scales, strict=True):
            kernel = block @ block.T
            kernel *= scale
            total += kernel
        return total

    def _chosen(self, factors: Array) -> dict[str, float]:
        similarity = factors[:-1] * [_similarity(kernel) for kernel in self.kernels]
        shares = similarity / (similarity.sum() or 1)
        by_view = {f"{view}_share": share for view, share in zip(self.views, shares, strict=True)}
        graph = {"graph_memberships": self.memberships.shape[1]}
        return {"ridge_penalty": NOISE * factors[-1], **by_view, **graph}


def _prior_scale(kernel: Array, view: str) -> float:
    """Views are made alike in what people share. Their variance is mostly noise of each scan."""
    if view not in PRIOR:
        return OWN_MEASURES / (kernel.diagonal().mean() or np.inf)
    similarity = _similarity(kernel)
    return PRIOR[view] / similarity if similarity > TINY else 0.0


def _similarity(kernel: Array) -> float:
    """The root mean square product of two different people."""
    own = np.square(kernel.diagonal(), dtype=float).sum()
    total = np.vecdot(kernel, kernel).sum(dtype=float)
    return np.sqrt(max(total - own, 0) / len(kernel) / max(len(kernel) - 1, 1))
