"""Ridge regressions on many mixtures of a few kernels, without an inverse for each.

Every permutation of the labels weighs the views its own way. Along the eigenvectors of the even
mixture all those mixtures are nearly diagonal, so a few steps of conjugate gradients solve them,
and all permutations take each step in one matrix product.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.inverse import Solver

TOLERANCE = 0.1  # Of the residual, relative to the first
MOST_STEPS = 100
TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Axes:
    """The eigenvectors of the kernels' sum. The constant one is left out, to free the intercept."""

    vectors: Array  # (subject, axis)
    kernels: Array  # (view, axis, axis)

    @classmethod
    def of(cls, kernels: Array) -> Self:
        total = kernels.sum(axis=0)
        means = total.mean(axis=0)
        # Centring gives the constant an eigenvalue of 0. Lowering that to -1 puts it first.
        total += means.mean() - 1 / len(total) - means - means[:, None]
        vectors = linalg.eigh(total, overwrite_a=True, check_finite=False, driver="evd")[1][:, 1:]
        return cls(vectors, vectors.T @ kernels @ vectors)


@dataclass(frozen=True, eq=False)
class Mixtures(Solver):
    """A system for each column. Leaving out takes it to be diagonal, but for free directions."""

    axes: Axes
    factors: Array  # (view, column)
    noise: Array  # (column,)
    free: Array  # (axis, direction)
    variance: float = 1.0  # Along those

    @classmethod
    def of(cls, axes: Axes, factors: Array, noise: Array) -> Self:
        none = np.empty((axes.vectors.shape[1], 0), np.float32)
        return cls(axes, factors.astype(np.float32), noise.astype(np.float32), none)

    def freed(self, directions: Array, variance: float) -> Self:
        free = self.axes.vectors.T @ directions.astype(np.float32)
        return replace(self, free=free, variance=variance)

    def __matmul__(self, truth: Array) -> Array:
        residual = self.axes.vectors.T @ truth.astype(np.float32)
        solution, way = np.zeros_like(residual), self._roughly_solved(residual)
        first = size = np.einsum("ac,ac->c", residual, way)
        for _ in range(MOST_STEPS):
            image = self._times(way)
            step = size / (np.einsum("ac,ac->c", way, image) + TINY)
            solution += step * way
            residual -= step * image
            rest, before = self._roughly_solved(residual), size
            size = np.einsum("ac,ac->c", residual, rest)
            if (size <= TOLERANCE**2 * first).all():
                break
            way = rest + size / (before + TINY) * way
        # This last correction costs nothing, and settles the free directions.
        return self.axes.vectors @ (solution + rest)

    def diagonal(self) -> Array:
        vectors = self.axes.vectors
        return np.square(vectors) @ self._gains - np.square(self._removed).sum(axis=2).T

    def block(self, members: Array) -> Array:
        own, removed = self.axes.vectors[members], self._removed[:, members]
        return np.tensordot(self._gains, own[:, None] * own, (0, 2)) - removed @ removed.mT

    def _times(self, duals: Array) -> Array:
        image = self.noise * duals + self.free @ (self.variance * (self.free.T @ duals))
        for kernel, factor in zip(self.axes.kernels, self.factors, strict=True):
            image += kernel @ (factor * duals)
        return image

    def _roughly_solved(self, residual: Array) -> Array:
        along = self.free.T @ (self._gains * residual)
        shares = self._roots.mT @ (self._roots @ along.T[..., None])
        return self._gains * (residual - self.free @ shares[..., 0].T)

    @cached_property
    def _gains(self) -> Array:
        """(axis, column): the inverse of each system's diagonal."""
        return 1 / (np.einsum("vii->iv", self.axes.kernels) @ self.factors + self.noise)

    @cached_property
    def _roots(self) -> Array:
        """(column, direction, direction): roots of the inverse in Woodbury's identity."""
        free = self.free.astype(float)
        inner = np.tensordot(self._gains, free[:, :, None] * free[:, None], (0, 0))
        inner += np.eye(free.shape[1]) / self.variance
        return np.linalg.inv(np.linalg.cholesky(inner)).astype(np.float32)

    @cached_property
    def _removed(self) -> Array:
        """(column, subject, direction), as in an `Inverse`."""
        images = np.tensordot(self._gains.T[:, None] * self.free.T, self.axes.vectors, (2, 1))
        return (self._roots @ images).mT
