"""From a model's decision values to scores: probabilities, or numbers in the outcome's units."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from bids_ecgcn.core.data import Array

Curve = Literal["logistic", "softmax", "identity"]
MIN_SLOPE = 0.01


@dataclass(frozen=True, eq=False)
class Link:
    """A curve of slope x decision + intercept. Decisions are (subject, column of the target)."""

    curve: Curve
    slope: float
    intercept: Array  # (column,)

    @classmethod
    def fit(cls, curve: Curve, decisions: Array, truth: Array) -> Self:
        """Calibrate out-of-sample decisions against `Target.columns`; for groups, as Platt did.

        The slope stays positive, so a model that looks useless is flattened but never turned round.
        """
        spread = decisions.std() or 1.0
        if curve == "identity":
            slope = np.mean((decisions - decisions.mean()) * truth) / spread
            slope = max(slope, MIN_SLOPE * truth.std()) / spread
            return cls(curve, float(slope), (truth - slope * decisions).mean(axis=0))
        slope, *intercept = _platt(decisions / spread, truth)
        return cls(curve, float(slope / spread), np.array(intercept))

    def __call__(self, decisions: Array) -> Array:
        """(subject,) scores, or for several groups (subject, group) probabilities."""
        values = self.slope * decisions + self.intercept
        if self.curve == "softmax":
            return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))
        return sigmoid(values[:, 0]) if self.curve == "logistic" else values[:, 0]

    def steepness(self, decisions: Array) -> Array:
        """(subject, column): the gradient of each person's score by their decisions.

        Among several groups, the score is the probability of the person's likeliest group.
        """
        scores = self(decisions)
        if self.curve == "softmax":
            likeliest = np.eye(scores.shape[1])[scores.argmax(axis=1)]
            return self.slope * scores.max(axis=1, keepdims=True) * (likeliest - scores)
        if self.curve == "logistic":
            return self.slope * (scores * (1 - scores))[:, None]
        return np.full(decisions.shape, self.slope)


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def _platt(decisions: Array, truth: Array) -> Array:
    """The slope and the intercepts of the log odds. Smoothed labels keep them finite."""
    from scipy.optimize import minimize  # Scoring new people must start without scipy

    columns = truth.shape[1]
    if columns == 1:  # Controls are a second group, whose log odds stay at zero
        decisions, truth = np.pad(decisions, ((0, 0), (0, 1))), np.hstack([truth, 1 - truth])
    sizes = (truth @ truth.sum(axis=0))[:, None]
    smoothed = (truth * sizes + 1) / (sizes + truth.shape[1])

    def loss(line: Array) -> tuple[float, Array]:
        logits = line[0] * decisions
        logits[:, :columns] += line[1:]
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        errors = np.exp(logs) - smoothed
        gradient = [np.vdot(errors, decisions), *errors.sum(axis=0)[:columns]]
        return -np.vdot(smoothed, logs), np.array(gradient)

    bounds = [(MIN_SLOPE, None), *[(None, None)] * columns]
    return minimize(loss, np.eye(columns + 1)[0], jac=True, method="L-BFGS-B", bounds=bounds).x
