"""Linear models in their dual form: with far more edges than subjects, the cheap one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

# Both grids are for a kernel whose diagonal averages 1.
RIDGE_PENALTIES = np.logspace(2, -3, 11)
SVM_COSTS = np.logspace(-5, 4, 10)
ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class KernelRidge:
    """Ridge regression with a free intercept, factorised once for any target and penalty."""

    vectors: Array  # (subject, component)
    gains: Array  # (penalty, component)
    groups: Array  # (subject,), numbered from 0: those who are left out together
    leverage: Array  # (penalty, subject): the diagonal of the regularised inverse
    families: list[tuple[Array, Array]]  # Members, and the inverse of their block of it

    @classmethod
    def of(cls, kernel: Array, groups: Array | None = None) -> Self:
        # A huge constant feature is an unpenalised intercept.
        values, vectors = np.linalg.eigh(np.add(kernel, 1e6 / len(kernel), dtype=float))
        gains = 1 / (np.maximum(values, 0) + RIDGE_PENALTIES[:, None])
        groups = np.arange(len(kernel)) if groups is None else pd.factorize(groups)[0]
        families = []
        for group in np.flatnonzero(np.bincount(groups) > 1):
            members = np.flatnonzero(groups == group)
            own = vectors[members]
            families.append((members, np.linalg.inv((own * gains[:, None]) @ own.T)))
        return cls(vectors, gains, groups, gains @ (vectors**2).T, families)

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

    def decisions(self, truth: Array, errors: Array) -> Array:
        """(subject, column) decision values from the fits without each subject's group."""
        decisions = truth - errors - others_mean(truth, self.groups)
        # With too few subjects to leave any out, calibration must not magnify rounding errors.
        return decisions if decisions.std() > ROUNDING * truth.std() else np.zeros_like(decisions)


def others_mean(truth: Array, groups: Array) -> Array:
    """(subject, column) means outside each subject's group, for groups numbered from 0.

    It falls as a subject's own outcome rises, which in a left-out prediction looks like a signal.
    """
    own = np.column_stack([np.bincount(groups, column) for column in truth.T])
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
