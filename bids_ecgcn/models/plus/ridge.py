"""The linear path of ecgcn-plus: ridge regression on a weighted sum of kernels, over a graph.

    y_i = x_i'w + sum_l N_il (x_i - m_l)'w_l + M_i b + intercept + noise

x holds all views, and M and N code the population graph (`graph`). The effects b of sites and ages
are hardly penalised, so the weights are fitted to x - Ax: what sets a person apart from their
neighbours. Each neighbourhood l, with its mean m_l, has its own departure w_l from everyone's w.
As a Gaussian process, that is a kernel

    sum_v theta_v K_v + theta_L L,    L_ij = sum_l N_il N_jl K^l_ij,

where K^l is the views' plain sum, centred on neighbourhood l. So a neighbour's data count for more
than a stranger's, as in multi-task learning (Evgeniou and Pontil 2004).

The weights theta and the noise lambda have log-normal hyperpriors, and take one Newton step up the
marginal likelihood of the training labels (Rasmussen and Williams 2006, section 5.4).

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
from bids_ecgcn.core.pieces import evenly_spaced
from bids_ecgcn.models.kernel import Inverse, Solver, families_of, others_mean
from bids_ecgcn.models.plus.graph import FREE, neighbour_means

TOLERANCE = 0.1  # Of the residual, relative to the first
MOST_STEPS = 100
TINY = 1e-30

NOISE = 0.5  # The prior median of lambda
PRIOR_SD = 1.0  # Of the logarithms of lambda and the theta_v
LOCAL_VARIANCE = 0.5  # The prior median of L's mean diagonal, beside 1 for all the views
LARGEST_STEP = 1.5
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

    factors: Array  # (factor, column): on each view, then on L, and last on the noise
    duals: Array  # (training subject, column)
    shifts: Array  # (membership, column)
    errors: Array  # (training subject, column), when left out of a fit without the graph
    filtered: Solver


class ViewRidge:
    """All the work on one training set that needs no labels."""

    def __init__(
        self, kernels: Array, train: Array, memberships: Array, neighbourhoods: Array, groups: Array
    ) -> None:
        """`kernels` are (view, subject, subject). All but `train` are of everyone."""
        self.kernels = kernels
        self.train = train
        self.memberships = memberships
        self.neighbourhoods = neighbourhoods.astype(np.float32)
        self.groups = pd.factorize(groups[train])[0]
        self.families = families_of(self.groups)
        members = self.neighbourhoods[train]
        # (subject, neighbourhood): the training subjects' shares in each one's mean
        self.shares = self.placed(members / members.sum(axis=0))
        self.local = _local_kernel(kernels.sum(axis=0), self.neighbourhoods, self.shares)
        self.local_scale = LOCAL_VARIANCE / (self.local.diagonal()[train].mean() or np.inf)
        self.local *= self.local_scale
        self.some = evenly_spaced(len(train), ADAPTING_SUBJECTS)
        self.adapting = self._among(train[self.some], train[self.some])
        prior = Inverse.of(self.adapting.sum(axis=0), NOISE)
        self.prior = prior.block(np.arange(len(self.some)))[0].astype(np.float32)
        self.traces = np.append(np.tensordot(self.adapting, self.prior), NOISE * self.prior.trace())

    def fit(self, truth: Array) -> RidgeSolution:
        """Fit the training subjects' (subject, column) outcomes, which are `Target.columns`."""
        truth = truth - truth.mean(axis=0)
        factors = self._hyperparameters(truth[self.some], truth.shape[1])
        noise = NOISE * factors[-1, 0]
        kernel = _submatrix(self.mixed(factors), self.train, self.train)
        plain = with_local = Inverse.of(kernel, noise)
        if self.shares.size:
            kernel += np.float32(factors[-2, 0]) * _submatrix(self.local, self.train, self.train)
            with_local = Inverse.of(kernel, noise)
        return self._solved(truth, factors, plain, with_local)

    def fit_each(self, truths: Array, columns: int) -> RidgeSolution:
        """The same to about 1% for many outcomes of `columns` columns, side by side."""
        truths = truths - truths.mean(axis=0)
        everyone = len(self.some) == len(self.train)
        factors = self._hyperparameters(truths[self.some], columns, along_axes=everyone)
        noise = NOISE * factors[-1]
        without_local = np.vstack([factors[:-2], np.zeros_like(noise)])
        plain = ConjugateGradients.of(self._axes, without_local, noise)
        with_local = ConjugateGradients.of(self._axes, factors[:-1], noise)
        return self._solved(truths, factors, plain, with_local)

    def mixed(self, factors: Array) -> Array:
        """Everyone's (subject, subject) sum of theta_v K_v, for one outcome."""
        return np.tensordot(factors[:-2, 0].astype(np.float32), self.kernels, 1)

    def left_out(self, truth: Array, solution: RidgeSolution) -> Array:
        """(training subject, column) decisions, from the fits without each one's family.

        They follow `_solved`: the outcome less the whole fit's leave-out error, less the mean of
        the neighbours' `errors`, and less the intercept, which is the other people's mean outcome.
        """
        truth = truth - truth.mean(axis=0)
        errors = solution.errors
        memberships = self.memberships[self.train]
        high_pass = Inverse.identity(len(truth)).with_random_effects(memberships, FREE)
        neighbours = errors - high_pass.errors(high_pass @ errors, self.families)
        own = solution.filtered.errors(solution.duals, self.families)
        return truth - own - neighbours - others_mean(truth, self.groups)

    def decisions(self, solution: RidgeSolution, subjects: Array) -> Array:
        """Anyone's (subject, column) decisions, with a mean of 0 over the training subjects."""
        products = self._among(subjects, self.train)
        products[:-1] -= self._mean_products[:, None, self.train]  # L and M are centred already.
        by_view = products @ solution.duals.astype(np.float32)
        from_scans = (by_view * solution.factors[:-1, None]).sum(axis=0)
        return from_scans + self.memberships[subjects] @ solution.shifts

    def expanded(self, solution: RidgeSolution) -> tuple[Array, Array]:
        """One outcome's solution for everyone's weights w, and then for each neighbourhood's w_l.

        Returns (subject, projection) duals D and (view, projection) factors F. The weights on a
        view's features are X_v'D times its row of F.
        """
        duals = self.placed(solution.duals)
        local = self.neighbourhoods[:, :, None] * duals[:, None]
        local -= self.shares[:, :, None] * local.sum(axis=0)
        local = local.reshape(len(duals), -1)
        on_local = self.local_scale * solution.factors[-2, 0]
        on_local = np.full((len(self.kernels), local.shape[1]), on_local)
        return np.hstack([duals, local]), np.hstack([solution.factors[:-2], on_local])

    def centres(self, projections: Array) -> Array:
        """(projection,): the mean of each `expanded` projection, over all or its neighbourhood."""
        by_set = projections.reshape(len(projections), 1 + self.shares.shape[1], -1)
        local = np.einsum("sl,slc->lc", self.shares, by_set[:, 1:])
        return np.append(by_set[self.train, 0].mean(axis=0), local)

    def placed(self, values: Array) -> Array:
        """The training subjects' rows among everyone's, of which the others are 0."""
        placed = np.zeros((len(self.memberships), values.shape[1]), np.float32)
        placed[self.train] = values
        return placed

    def _among(self, rows: Array, columns: Array) -> Array:
        """(kernel, row, column): each view's, and last L."""
        return np.stack([_submatrix(each, rows, columns) for each in (*self.kernels, self.local)])

    def _solved(
        self, truth: Array, factors: Array, plain: Solver, with_local: Solver
    ) -> RidgeSolution:
        """`plain` solves for the views' kernels alone, and `with_local` for those and L.

        With a the duals, the effects of sites and ages are b = FREE M'a. These hold the neighbours'
        mean outcome, which is no finding of imaging. So the shifts are b less the neighbours' mean
        of e, the leave-out errors of the plain fit. That leaves what imaging predicts of b.
        """
        memberships = self.memberships[self.train]
        filtered = with_local.with_random_effects(memberships, FREE)
        duals = filtered @ truth
        errors = plain.errors(plain @ truth if memberships.size else duals, self.families)
        errors = errors + others_mean(truth, self.groups)
        shifts = FREE * memberships.T @ duals - neighbour_means(memberships, errors)
        return RidgeSolution(factors, duals, shifts, errors, filtered)

    def _hyperparameters(self, truths: Array, columns: int, along_axes: bool = False) -> Array:
        """Factors on the views and, last, on the noise: one Newton step up their log posterior.

        The likelihood is the marginal one, so the labels can move a view's weight without overfit.
        With C the sum of all kernels and the noise at their priors, a = C^-1 y, and s the outcome's
        variance, the slope for a kernel K is (a'Ka / s - tr(K C^-1)) / 2. The curvature for K and J
        is the average information, a'K C^-1 J a / 2s (Gilmour et al. 1995), plus the hyperprior's.
        `along_axes`, C^-1 is diagonal, which halves the work.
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
        images = np.concat([kernels @ duals, [np.float32(NOISE) * duals]])  # Each Ka
        truths, duals, solved_images = map(by_outcome, (truths, duals, solve(images)))
        images = by_outcome(images)
        variance = np.maximum(np.vecdot(truths, duals) / freedom, 1e-30)[:, None].astype(float)
        data_fit = np.vecdot(images, duals[:, None]) / variance
        curvature = images @ solved_images.mT / variance[..., None]
        curvature = (curvature - data_fit[:, :, None] * data_fit[:, None] / freedom) / 2
        curvature += np.eye(data_fit.shape[1]) / PRIOR_SD**2
        slope = (data_fit - independent * self.traces) / 2
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        return np.repeat(np.exp(step.clip(-LARGEST_STEP, LARGEST_STEP)).T, columns, axis=1)

    @cached_property
    def _mean_products(self) -> Array:
        """(view, subject): everyone's product with the training mean."""
        return self.kernels @ self.placed(np.full((len(self.train), 1), 1 / len(self.train)))[:, 0]

    @cached_property
    def _axes(self) -> Eigenbasis:
        if len(self.some) == len(self.train):
            return Eigenbasis.of(self.adapting)
        return Eigenbasis.of(self._among(self.train, self.train))


def _local_kernel(kernel: Array, neighbourhoods: Array, shares: Array) -> Array:
    """L, made in place from the views' (subject, subject) sum."""
    # Centring on a mean m takes x_i'm + m'x_j - m'm from each product x_i'x_j.
    with_means = kernel @ shares
    centring = neighbourhoods * (with_means - (with_means * shares).sum(axis=0) / 2)
    kernel *= neighbourhoods @ neighbourhoods.T
    kernel -= np.hstack([centring, neighbourhoods]) @ np.hstack([neighbourhoods, centring]).T
    return kernel


def _submatrix(kernel: Array, rows: Array, columns: Array) -> Array:
    return kernel.take(rows, axis=0).take(columns, axis=1)
