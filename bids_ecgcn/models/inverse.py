"""Kernel ridge regression at one penalty, with the error that each subject has when left out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import SINGLE_FROM_SUBJECTS

# Single precision takes half the time, and then keeps at least three digits.
SINGLE_UP_TO_CONDITION = 2e4
TINY = 1e-9


class Solver(ABC):
    """The inverse of a regularised kernel, less its free directions; or one for each column."""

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
    def freed(self, directions: Array, variance: float) -> Self:
        """The same for the kernel plus variance x directions @ directions.T."""

    def errors(self, duals: Array, families: Sequence[Array]) -> Array:
        """Each subject's error in the fit without them, and without their family."""
        errors = duals / np.maximum(self.diagonal(), TINY)
        for members in families:
            block = self.block(members) + TINY * np.eye(len(members))
            errors[members] = np.linalg.solve(block, duals[members].T[..., None])[..., 0].T
        return errors


@dataclass(frozen=True, eq=False)
class Inverse(Solver):
    """root @ root.T - removed @ removed.T"""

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
        return cls(root, np.empty((len(root), 0))).freed(np.ones((len(root), 1)), np.inf)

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

    def freed(self, directions: Array, variance: float) -> Self:
        """By Woodbury's identity."""
        images = self @ directions
        root = np.linalg.cholesky(directions.T @ images + np.eye(directions.shape[1]) / variance)
        return replace(self, removed=np.hstack([self.removed, np.linalg.solve(root, images.T).T]))


def families_of(groups: Array) -> list[Array]:
    """The members of each group that has several."""
    return [each for each in pd.Series(groups).groupby(groups).indices.values() if len(each) > 1]
