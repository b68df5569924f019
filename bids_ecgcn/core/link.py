"""From a model's decision values to scores: probabilities, or numbers in the outcome's units."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from bids_ecgcn.core.data import Array

Curve = Literal["logistic", "softmax", "identity"]
MIN_SLOPE = 0.01
NEWTON_STEPS, LONGEST_STEP, SETTLED = 100, 1.0, 1e-5
DAMPING = 1e-6  # Among several groups, one number added to all intercepts changes nothing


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
        if curve != "identity":
            return cls.fit_each(curve, decisions[None], truth[None])[0]
        spread = decisions.std() or 1.0
        slope = np.mean((decisions - decisions.mean()) * truth) / spread
        slope = max(slope, MIN_SLOPE * truth.std()) / spread
        return cls(curve, float(slope), (truth - slope * decisions).mean(axis=0))

    @classmethod
    def fit_each(cls, curve: Curve, decisions: Array, truths: Array) -> list[Self]:
        """The same for many (fit, subject, column) decisions about groups."""
        spreads = decisions.std(axis=(1, 2), dtype=float)
        spreads[spreads == 0] = 1
        lines = _platt(decisions / spreads[:, None, None], truths)
        pairs = zip(lines, spreads, strict=True)
        return [cls(curve, float(line[0] / spread), line[1:]) for line, spread in pairs]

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


def _platt(decisions: Array, truths: Array) -> Array:
    """Each fit's slope and intercepts of the log odds. Smoothed labels keep them finite."""
    columns = truths.shape[2]
    if columns == 1:  # Controls are a second group, whose log odds stay at zero
        decisions = np.concat([decisions, 0 * decisions], axis=2)
        truths = np.concat([truths, 1 - truths], axis=2)
    sizes = truths @ truths.sum(axis=1)[..., None]
    smoothed = (truths * sizes + 1) / (sizes + truths.shape[2])
    # Subjects go last, so that sums over the few groups are quick.
    decisions, smoothed = (np.ascontiguousarray(each.mT, float) for each in (decisions, smoothed))
    lines = _newton(decisions, smoothed, columns, free_slope=True)
    flat = lines[:, 0] < MIN_SLOPE
    if flat.any():
        lines[flat] = _newton(decisions[flat], smoothed[flat], columns, free_slope=False)
    return lines


def _newton(decisions: Array, labels: Array, columns: int, free_slope: bool) -> Array:
    """Minimise the cross-entropy of (fit, group, subject) decisions, from the flattest line."""
    lines, own = np.zeros((len(decisions), 1 + columns)), np.arange(1, 1 + columns)
    lines[:, 0] = MIN_SLOPE
    for _ in range(NEWTON_STEPS):
        logits = lines[:, :1, None] * decisions
        logits[:, :columns] += lines[:, 1:, None]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        errors, weighted = chances - labels, chances * decisions
        gradient = np.column_stack(
            [(errors * decisions).sum(axis=(1, 2)), errors[:, :columns].sum(axis=2)]
        )
        # The curvature is a covariance, over the groups that each subject might be in.
        means = np.concat([weighted.sum(axis=1, keepdims=True), chances[:, :columns]], axis=1)
        curvature = -means @ means.mT
        curvature[:, 0, 0] += (weighted * decisions).sum(axis=(1, 2))
        curvature[:, own, own] += chances[:, :columns].sum(axis=2)
        curvature[:, 0, 1:] += weighted[:, :columns].sum(axis=2)
        curvature[:, 1:, 0] = curvature[:, 0, 1:]
        if not free_slope:
            curvature[:, 0] = curvature[:, :, 0] = gradient[:, 0] = 0
        step = np.linalg.solve(curvature + DAMPING * np.eye(1 + columns), gradient[..., None])
        longest = np.abs(step).max(axis=1)
        lines -= step[..., 0] * LONGEST_STEP / np.maximum(longest, LONGEST_STEP)
        if longest.max() < SETTLED:
            break
    return lines
