"""Linear classifiers in their dual form: with far more edges than subjects, the cheap one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from sklearn.svm import SVC

from bids_ecgcn.core.data import Array

# Both grids are for a kernel whose diagonal averages 1.
RIDGE_PENALTIES = np.logspace(2, -3, 11)
SVM_COSTS = np.logspace(-5, 4, 10)
MIN_SLOPE = 0.01


@dataclass(frozen=True, eq=False)
class KernelRidge:
    """Ridge regression with a free intercept, factorised once for any labels and penalty."""

    vectors: Array  # (subject, component)
    gains: Array  # (component, penalty)
    leverage: Array  # (subject, penalty): the diagonal of the regularised inverse

    @classmethod
    def of(cls, kernel: Array) -> Self:
        # A huge constant feature is an unpenalised intercept.
        values, vectors = np.linalg.eigh(np.add(kernel, 1e6 / len(kernel), dtype=float))
        gains = 1 / (np.maximum(values, 0)[:, None] + RIDGE_PENALTIES)
        return cls(vectors, gains, vectors**2 @ gains)

    def duals(self, labels: Array) -> Array:
        """(subject, penalty) weights: the direction is their sum over the subjects' features."""
        return self.vectors @ (self.gains * ((labels - labels.mean()) @ self.vectors)[:, None])

    def leave_one_out(self, labels: Array) -> tuple[int, Array, Array]:
        """The penalty with the least leave-one-out error, its duals, and its decision values."""
        duals = self.duals(labels)
        errors = duals / self.leverage
        best = int(np.argmin(np.square(errors).sum(axis=0)))
        mean_of_others = (labels.sum() - labels) / (len(labels) - 1)
        return best, duals[:, best], labels - errors[:, best] - mean_of_others


def ridge_duals(kernel: Array, labels: Array) -> Array:
    return KernelRidge.of(kernel).duals(labels)


def svm_duals(kernel: Array, labels: Array, costs: Array = SVM_COSTS) -> Array:
    """(subject, cost) weights of a linear SVM."""
    duals = np.zeros((len(labels), len(costs)))
    for position, cost in enumerate(costs):
        machine = SVC(C=cost, kernel="precomputed").fit(kernel, labels)
        duals[machine.support_, position] = machine.dual_coef_[0]
        if np.abs(machine.dual_coef_).max() < cost * (1 - 1e-9):
            # No subject is inside the margin, so every higher cost gives this same machine.
            duals[:, position:] = duals[:, position, None]
            break
    return duals


def calibrate(decisions: Array, labels: Array) -> tuple[float, float]:
    """Platt scaling of out-of-sample decision values: a slope and an intercept of the log odds.

    The slope stays positive, so a model that looks useless is flattened but never turned round.
    """
    spread = decisions.std() or 1.0
    design = np.column_stack([decisions / spread, np.ones(len(labels))])
    cases = labels.sum()
    targets = np.where(labels == 1, (cases + 1) / (cases + 2), 1 / (len(labels) - cases + 2))

    def loss(line: Array) -> tuple[float, Array]:
        logits = design @ line
        value = -(targets @ log_expit(logits) + (1 - targets) @ log_expit(-logits))
        return value, (expit(logits) - targets) @ design

    bounds = [(MIN_SLOPE, None), (None, None)]
    slope, intercept = minimize(loss, [1.0, 0.0], jac=True, method="L-BFGS-B", bounds=bounds).x
    return slope / spread, intercept
