"""The ridge regression of ecgcn-plus: a Gaussian process on a weighted sum of kernels.

    y = f + M b + noise,   f ~ N(0, sum_v theta_v K_v),   b ~ N(0, FREE I),   noise ~ N(0, lambda I)

The K_v are the views' kernels, and the intercept is free. M holds the subjects' centred memberships
of sites and ages, whose effects b are hardly penalised. That is a linear convolution over the
population graph A = M (M'M + I / FREE)^-1 M', where Ax is the mean of x over a person's neighbours:
the weights are fitted to x - Ax.

The theta_v and lambda have log-normal hyperpriors, and take one Newton step up the marginal
likelihood of the training labels (Rasmussen and Williams 2006, section 5.4).

Each permutation of the labels has its own theta_v. In the eigenbasis of the kernels' plain sum, all
those mixtures are nearly diagonal. So preconditioned conjugate gradients solve them in a few steps,
and all permutations take each step in one matrix product.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import evenly_spaced, pieces
from bids_ecgcn.models.kernel import Inverse, Solver, families_of, others_mean

TOLERANCE = 0.1  # Of the residual, relative to the first
MOST_STEPS = 100
TINY = 1e-30

NOISE = 0.5  # The prior median of lambda
PRIOR_SD = 1.0  # Of the logarithms of lambda and the theta_v
LARGEST_STEP = 1.5
FREE = 100  # The prior variance of what neighbours share: next to no penalty
ADAPTING_SUBJECTS = 2000  # The views' weights are estimated on a sample of this size


@dataclass(frozen=True, eq=False)
class Eigenbasis:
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
class ConjugateGradients(Solver):
    """Solves a different mixture of the kernels for each column of outcomes.

    The preconditioner is the mixture's diagonal in the eigenbasis, plus the random effects. It also
    stands in for the inverse in the leave-one-out errors.
    """

    axes: Eigenbasis
    factors: Array  # (view, column)
    noise: Array  # (column,)
    free: Array  # (axis, direction)
    variance: float = 1.0  # Along those

    @classmethod
    def of(cls, axes: Eigenbasis, factors: Array, noise: Array) -> Self:
        none = np.empty((axes.vectors.shape[1], 0), np.float32)
        return cls(axes, factors.astype(np.float32), noise.astype(np.float32), none)

    def with_random_effects(self, directions: Array, variance: float) -> Self:
        free = self.axes.vectors.T @ directions.astype(np.float32)
        return replace(self, free=free, variance=variance)

    def __matmul__(self, truth: Array) -> Array:
        residual = self.axes.vectors.T @ truth.astype(np.float32)
        solution = np.zeros_like(residual)
        direction = self._preconditioned(residual)
        first = size = np.einsum("ac,ac->c", residual, direction)
        for _ in range(MOST_STEPS):
            image = self._times(direction)
            step = size / (np.einsum("ac,ac->c", direction, image) + TINY)
            solution += step * direction
            residual -= step * image
            preconditioned = self._preconditioned(residual)
            before = size
            size = np.einsum("ac,ac->c", residual, preconditioned)
            if (size <= TOLERANCE**2 * first).all():
                break
            direction = preconditioned + size / (before + TINY) * direction
        # This last correction costs nothing, and settles the free directions.
        return self.axes.vectors @ (solution + preconditioned)

    def diagonal(self) -> Array:
        vectors = self.axes.vectors
        return np.square(vectors) @ self._gains - np.square(self._removed).sum(axis=2).T

    def block(self, members: Array) -> Array:
        own = self.axes.vectors[members]
        removed = self._removed[:, members]
        return np.tensordot(self._gains, own[:, None] * own, (0, 2)) - removed @ removed.mT

    def _times(self, duals: Array) -> Array:
        image = self.noise * duals + self.free @ (self.variance * (self.free.T @ duals))
        for kernel, factor in zip(self.axes.kernels, self.factors, strict=True):
            image += kernel @ (factor * duals)
        return image

    def _preconditioned(self, residual: Array) -> Array:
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


@dataclass(frozen=True, eq=False)
class RidgeSolution:
    """Of one outcome, or of several side by side. A column belongs to one of them."""

    factors: Array  # (view, column), and last the factor on the noise
    duals: Array  # (training subject, column)
    shifts: Array  # (membership, column)
    errors: Array  # (training subject, column), when left out of a fit without the graph
    filtered: Solver


class ViewRidge:
    """All the work on one training set that needs no labels."""

    def __init__(self, kernels: Array, train: Array, memberships: Array, groups: Array) -> None:
        """`kernels` are (view, subject, subject). All but `train` are of everyone."""
        self.kernels = kernels
        self.train = train
        self.memberships = memberships
        self.groups = pd.factorize(groups[train])[0]
        self.families = families_of(self.groups)
        self.training_memberships = memberships[train]
        self.some = evenly_spaced(len(train), ADAPTING_SUBJECTS)
        self.adapting = _submatrix(kernels, train[self.some])
        prior = Inverse.of(self.adapting.sum(axis=0), NOISE)
        self.prior = prior.block(np.arange(len(self.some)))[0].astype(np.float32)
        self.traces = np.append(np.tensordot(self.adapting, self.prior), NOISE * self.prior.trace())

    def fit(self, truth: Array) -> RidgeSolution:
        """Fit the training subjects' (subject, column) outcomes, which are `Target.columns`."""
        truth = truth - truth.mean(axis=0)
        factors = self._hyperparameters(truth[self.some], truth.shape[1])
        mixed = np.tensordot(factors[:-1, 0].astype(np.float32), self.kernels, 1)
        plain = Inverse.of(_submatrix(mixed, self.train), NOISE * factors[-1, 0])
        return self._solved(truth, factors, plain)

    def fit_each(self, truths: Array, columns: int) -> RidgeSolution:
        """The same to about 1% for many outcomes of `columns` columns, side by side."""
        truths = truths - truths.mean(axis=0)
        factors = self._hyperparameters(
            truths[self.some], columns, len(self.some) == len(self.train)
        )
        plain = ConjugateGradients.of(self._axes, factors[:-1], NOISE * factors[-1])
        return self._solved(truths, factors, plain)

    def left_out(self, truth: Array, solution: RidgeSolution) -> Array:
        """(training subject, column) decisions, from the fits without each one's group."""
        truth = truth - truth.mean(axis=0)
        errors = solution.errors
        high_pass = Inverse.identity(len(truth)).with_random_effects(
            self.training_memberships, FREE
        )
        neighbours = errors - high_pass.errors(high_pass @ errors, self.families)
        own = solution.filtered.errors(solution.duals, self.families)
        return truth - own - neighbours - others_mean(truth, self.groups)

    def decisions(self, solution: RidgeSolution, subjects: Array | slice) -> Array:
        """Anyone's (subject, column) decisions, of which the `training_mean` is yet to be taken."""
        return self._decided(solution, self.kernels[:, subjects], self.memberships[subjects])

    def training_mean(self, solution: RidgeSolution) -> Array:
        return self._decided(
            solution, self._means[:, None], self.training_memberships.mean(axis=0)[None]
        )[0]

    def placed(self, duals: Array) -> Array:
        """Everyone's duals, which are 0 outside the training set."""
        placed = np.zeros((len(self.memberships), duals.shape[1]), np.float32)
        placed[self.train] = duals
        return placed

    def _decided(self, solution: RidgeSolution, products: Array, memberships: Array) -> Array:
        by_view = products @ self.placed(solution.duals)
        return (by_view * solution.factors[:-1, None]).sum(axis=0) + memberships @ solution.shifts

    def _solved(self, truth: Array, factors: Array, plain: Solver) -> RidgeSolution:
        memberships = self.training_memberships
        filtered = plain.with_random_effects(memberships, FREE)
        duals = filtered @ truth
        # The fit also learns the neighbours' mean outcome, which is no finding of imaging. Keep of
        # it only what imaging predicts, by taking away their mean error without the graph.
        errors = plain.errors(plain @ truth if memberships.size else duals, self.families)
        errors = errors + others_mean(truth, self.groups)
        precision = memberships.T @ memberships + np.eye(memberships.shape[1]) / FREE
        shifts = FREE * memberships.T @ duals - np.linalg.solve(precision, memberships.T @ errors)
        return RidgeSolution(factors, duals, shifts, errors, filtered)

    def _hyperparameters(self, truths: Array, columns: int, along_axes: bool = False) -> Array:
        """Factors on the views and, last, on the noise: one Newton step up their log posterior.

        The likelihood is the marginal one, so the labels can move a view's weight without overfit.
        `along_axes`, the prior's inverse is diagonal, which halves the work.
        """
        subjects = len(truths)
        count = truths.shape[1] // columns
        independent = max(columns - 1, 1)
        freedom = independent * (subjects - 1)

        def by_outcome(values: Array) -> Array:
            """(..., subject, column) to (outcome, ..., subject and its own columns)."""
            split = values.reshape(*values.shape[:-1], count, columns)
            return np.moveaxis(split, -2, 0).reshape(count, *values.shape[:-2], -1)

        # The scale of an outcome drops out, and must not be lost to single precision.
        scales = np.repeat(np.abs(by_outcome(truths)).max(axis=1), columns)
        truths = (truths / np.where(scales > 0, scales, 1)).astype(np.float32)
        kernels = self.adapting
        solve = partial(np.matmul, self.prior)
        if along_axes:
            kernels = self._axes.kernels
            truths = self._axes.vectors.T @ truths
            solve = partial(np.multiply, 1 / (np.einsum("vii->i", kernels)[:, None] + NOISE))
        duals = solve(truths)
        images = np.concat([kernels @ duals, [np.float32(NOISE) * duals]])
        truths, duals, again = map(by_outcome, (truths, duals, solve(images)))
        images = by_outcome(images)
        variance = np.maximum(np.vecdot(truths, duals) / freedom, 1e-30)[:, None].astype(float)
        data_fit = np.vecdot(images, duals[:, None]) / variance
        curvature = images @ again.mT / variance[..., None]
        curvature = (curvature - data_fit[:, :, None] * data_fit[:, None] / freedom) / 2
        curvature += np.eye(data_fit.shape[1]) / PRIOR_SD**2
        slope = (data_fit - independent * self.traces) / 2
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        return np.repeat(np.exp(step.clip(-LARGEST_STEP, LARGEST_STEP)).T, columns, axis=1)

    @cached_property
    def _means(self) -> Array:
        """(view, subject): everyone's product with the training mean."""
        shares = np.bincount(self.train, minlength=len(self.memberships)) / len(self.train)
        return self.kernels @ shares.astype(np.float32)

    @cached_property
    def _axes(self) -> Eigenbasis:
        everyone = len(self.some) == len(self.train)
        return Eigenbasis.of(self.adapting if everyone else _submatrix(self.kernels, self.train))


def _submatrix(kernels: Array, subjects: Array) -> Array:
    """The rows and columns of some subjects, without a larger copy on the direction."""
    result = np.empty((*kernels.shape[:-2], len(subjects), len(subjects)), kernels.dtype)
    for some in pieces(len(subjects), kernels[..., 0].size):
        result[..., some, :] = kernels.take(subjects[some], axis=-2).take(subjects, axis=-1)
    return result
