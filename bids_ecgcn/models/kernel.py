"""Kernel ridge regression: with far more edges than subjects, the dual form is the smaller one.

The duals are a = (K + lambda I)^-1 y. A subject's error in the fit without them is a_i divided by
the inverse's diagonal (Allen's PRESS), so leave-one-out validation costs no further fit. A family
is left out together by the inverse's block for its members.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import SINGLE_FROM_SUBJECTS, evenly_spaced

# Single precision takes half the time, and then keeps at least three digits.
SINGLE_UP_TO_CONDITION = 2e4
TINY = 1e-9

# Both grids are for a kernel whose diagonal averages 1.
RIDGE_PENALTIES = np.logspace(2, -3, 11)
SVM_COSTS = np.logspace(-5, 4, 10)
ROUNDING = 1e-4
MOST_FACTORISED = 2000  # For more subjects, a few inverses cost less than the eigenvectors


class Solver(ABC):
    """(K + lambda I)^-1 with a free intercept. Each column of outcomes may have its own K."""

    @abstractmethod
    def __matmul__(self, truth: Array) -> Array:
        """The duals of (subject, column) outcomes."""

    @abstractmethod
    def diagonal(self) -> Array:
        """(subject, column), or (subject, 1) if all columns have one inverse."""

    @abstractmethod
    def block(self, members: Array) -> Array:
        """(column, member, member), or (1, member, member)."""

    @abstractmethod
    def with_random_effects(self, directions: Array, variance: float) -> Self:
        """The solver for K + variance x DD', where D are (subject, direction) regressors."""

    def errors(self, duals: Array, families: Sequence[Array]) -> Array:
        """Each subject's error in the fit without them, and without their family."""
        errors = duals / np.maximum(self.diagonal(), TINY)
        for members in families:
            block = self.block(members) + TINY * np.eye(len(members))
            errors[members] = np.linalg.solve(block, duals[members].T[..., None])[..., 0].T
        return errors


@dataclass(frozen=True, eq=False)
class Inverse(Solver):
    """One inverse, as root @ root.T - removed @ removed.T: Cholesky, then low-rank updates."""

    root: Array | None  # None for the identity
    removed: Array  # (subject, direction)

    @classmethod
    def of(cls, kernel: Array, noise: float) -> Self:
        """With a free intercept."""
        large = len(kernel) > SINGLE_FROM_SUBJECTS
        single = large and np.linalg.norm(kernel) < SINGLE_UP_TO_CONDITION * noise
        system = kernel.astype(np.float32 if single else float)
        system[np.diag_indices(len(system))] += noise
        factor = linalg.cholesky(system.T, overwrite_a=True, check_finite=False)
        root, _ = linalg.get_lapack_funcs("trtri", [factor])(factor, overwrite_c=True)
        return cls(root, np.empty((len(root), 0))).with_random_effects(
            np.ones((len(root), 1)), np.inf
        )

    @classmethod
    def identity(cls, subjects: int) -> Self:
        return cls(None, np.empty((subjects, 0)))

    def __matmul__(self, truth: Array) -> Array:
        root = self.root
        whole = truth if root is None else root @ (root.T @ truth.astype(root.dtype))
        return whole - self.removed @ (self.removed.T @ truth)

    def diagonal(self) -> Array:
        own = 1 if self.root is None else np.einsum("ij,ij->i", self.root, self.root)
        return (own - np.square(self.removed).sum(axis=1))[:, None]

    def block(self, members: Array) -> Array:
        root = np.eye(len(members)) if self.root is None else self.root[members]
        return (root @ root.T - self.removed[members] @ self.removed[members].T)[None]

    def with_random_effects(self, directions: Array, variance: float) -> Self:
        """By Woodbury's identity."""
        images = self @ directions
        root = np.linalg.cholesky(directions.T @ images + np.eye(directions.shape[1]) / variance)
        return replace(self, removed=np.hstack([self.removed, np.linalg.solve(root, images.T).T]))


def families_of(groups: Array) -> list[Array]:
    """The members of each group that has several."""
    return [each for each in pd.Series(groups).groupby(groups).indices.values() if len(each) > 1]


@dataclass(frozen=True, eq=False)
class KernelRidge:
    """Ridge regression with a free intercept, factorised once for any target and penalty."""

    vectors: Array  # (subject, component)
    gains: Array  # (penalty, component)
    leverage: Array  # (penalty, subject): the diagonal of the regularised inverse
    families: list[tuple[Array, Array]]  # Members, and the inverse of their block of it

    @classmethod
    def of(cls, kernel: Array, groups: Array | None = None) -> Self:
        # A huge constant feature is an unpenalised intercept.
        values, vectors = np.linalg.eigh(np.add(kernel, 1e6 / len(kernel), dtype=float))
        gains = 1 / (np.maximum(values, 0) + RIDGE_PENALTIES[:, None])
        families = []
        for members in () if groups is None else families_of(groups):
            own = vectors[members]
            families.append((members, np.linalg.inv((own * gains[:, None]) @ own.T)))
        return cls(vectors, gains, gains @ (vectors**2).T, families)

    def duals(self, truth: Array) -> Array:
        """(penalty, subject, column) weights: a direction is their sum over subjects' features."""
        components = self.vectors.T @ (truth - truth.mean(axis=0))
        scaled = self.gains.T[:, :, None] * components[:, None]
        return np.tensordot(self.vectors, scaled, 1).swapaxes(0, 1)

    def errors(self, duals: Array) -> Array:
        """Each subject's error in the fit without their group, in the shape of `duals`."""
        errors = duals / self.leverage[..., None]
        for members, inverse in self.families:
            errors[:, members] = inverse @ duals[:, members]
        return errors

    def best(self, truth: Array) -> tuple[int, Array, Array]:
        """The position of the penalty with the least such error, its duals and its errors."""
        duals = self.duals(truth)
        errors = self.errors(duals)
        best = int(np.square(errors).sum(axis=(1, 2)).argmin())
        return best, duals[best], errors[best]


def best_by_descent(kernel: Array, groups: Array, truth: Array) -> tuple[int, Array, Array]:
    """`KernelRidge.best` for many subjects: a local search, from the best penalty of a sample."""
    some = evenly_spaced(len(kernel), MOST_FACTORISED)
    families = families_of(groups)
    best = KernelRidge.of(kernel[np.ix_(some, some)], groups[some]).best(truth[some])[0]

    @cache
    def fit(position: int) -> tuple[Array, Array]:
        inverse = Inverse.of(kernel, RIDGE_PENALTIES[position])
        duals = inverse @ (truth - truth.mean(axis=0))
        return duals, inverse.errors(duals, families)

    while True:
        near = range(max(best - 1, 0), min(best + 2, len(RIDGE_PENALTIES)))
        lowest = min(near, key=lambda position: np.square(fit(position)[1]).sum())
        if lowest == best:
            return best, *fit(best)
        best = lowest


def left_out_decisions(truth: Array, errors: Array, groups: Array) -> Array:
    """(subject, column) decision values from the fits without each subject's group."""
    decisions = truth - errors - others_mean(truth, groups)
    # With too few subjects to leave any out, calibration must not magnify rounding errors.
    return decisions if decisions.std() > ROUNDING * truth.std() else np.zeros_like(decisions)


def others_mean(truth: Array, groups: Array) -> Array:
    """(subject, column) means outside each subject's group, for groups numbered from 0.

    It falls as a subject's own outcome rises, which in a left-out prediction looks like a signal.
    """
    own = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ truth
    others = np.maximum(len(truth) - np.bincount(groups), 1)[:, None]
    return ((truth.sum(axis=0) - own) / others)[groups]


def svm_duals(kernel: Array, truth: Array, costs: Array = SVM_COSTS) -> Array:
    """(cost, subject, 1) weights of a linear SVM for two groups."""
    from sklearn.svm import SVC

    duals = np.zeros((len(costs), len(truth), 1))
    for position, cost in enumerate(costs):
        machine = SVC(C=cost, kernel="precomputed").fit(kernel, truth[:, 0])
        duals[position, machine.support_] = machine.dual_coef_.T
        if np.abs(machine.dual_coef_).max() < cost * (1 - 1e-9):
            # No subject is inside the margin, so every higher cost gives this same machine.
            duals[position:] = duals[position]
            break
    return duals
