"""Identification by a Gaussian model of each person's frames, shrunk towards the group's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri
from scipy.special import log_softmax

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Enrolment, Trained

OWN_WEIGHTS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
IDENTITY_SHARES = (0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # Of the prior; the rest is the group
START = (3, 3)
TEMPERATURES = 2.0 ** np.arange(-4, 6.5, 0.5)
# Two numbers are settled well enough by this many people, and held-back frames of each.
TUNING_PEOPLE, TUNING_FRAMES = 50, 50


@dataclass(frozen=True, eq=False)
class Gaussians:
    """Zero-mean Gaussians. A score is a mean log-likelihood per frame, up to a constant."""

    precisions: Array  # (person, region, region)
    log_determinants: Array  # (person,): of the covariances

    @classmethod
    def of(cls, own: Array, volumes: Array, prior: Array, strength: float) -> "Gaussians":
        """From (person, region, region) covariances. `prior` counts as `strength` volumes.

        So a person with a short run leans more on the prior than one with a long run.
        """
        result = cls(np.empty_like(own), np.empty(len(own)))
        for person, weight in enumerate(volumes / (volumes + strength)):
            factor, _ = dpotrf(weight * own[person] + (1 - weight) * prior)
            result.log_determinants[person] = 2 * np.log(factor.diagonal()).sum()
            upper, _ = dpotri(factor)
            result.precisions[person] = upper + np.triu(upper, 1).T
        return result

    def frames(self, values: Array) -> Array:
        """(frame, region) to (frame, person)."""
        distances = [np.einsum("tr,tr->t", values @ each, values) for each in self.precisions]
        return -0.5 * (np.transpose(distances) + self.log_determinants)

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        totals = np.pad(self.frames(scan.values).cumsum(axis=0), ((1, 0), (0, 0)))
        return [(totals[scan.tiled(n) + n] - totals[scan.tiled(n)]) / n for n in lengths]

    def whole(self, scan: Stretches) -> Array:
        distances = np.tensordot(self.precisions, _covariance(scan.values))
        return -0.5 * (distances + self.log_determinants)


def enrol(enrolment: Enrolment) -> Trained:
    """Choose the shrinkage on held-back volumes, then fit to the whole training session."""
    strength, identity = _shrinkage(*enrolment.divided())
    own, volumes = _covariances(enrolment)
    weight = float(np.median(volumes / (volumes + strength)))
    chosen = {
        "own_weight": weight,
        "group_weight": (1 - weight) * (1 - identity),
        "identity_weight": (1 - weight) * identity,
        "prior_volumes": strength,
    }
    return Trained(Gaussians.of(own, volumes, _prior(own, identity), strength), chosen)


def _shrinkage(early: Enrolment, late: Enrolment) -> tuple[float, float]:
    """The prior's strength and its share of the identity that best name held-back frames."""
    own, volumes = _covariances(early)
    people, rows = _spread(np.arange(len(own)), TUNING_PEOPLE), late.rows()
    held_back = [_spread(rows[person], TUNING_FRAMES) for person in people]
    truth = np.repeat(np.arange(len(people)), [len(each) for each in held_back])
    values = late.runs.values[np.concatenate(held_back)]
    strengths = [float(np.median(volumes)) * (1 - weight) / weight for weight in OWN_WEIGHTS]

    @cache
    def loss(point: tuple[int, int]) -> float:
        prior = _prior(own, IDENTITY_SHARES[point[1]])
        scores = Gaussians.of(own[people], volumes[people], prior, strengths[point[0]]).frames(
            values
        )
        # At the best temperature, so that only the order and margins count, not the confidence.
        posteriors = (log_softmax(scores / each, axis=1) for each in TEMPERATURES)
        return min(-each[np.arange(len(truth)), truth].mean() for each in posteriors)

    best = _descend(loss, START, (len(strengths), len(IDENTITY_SHARES)))
    return strengths[best[0]], IDENTITY_SHARES[best[1]]


def _descend(
    loss: Callable[[tuple[int, int]], float], point: tuple[int, int], shape: tuple[int, int]
) -> tuple[int, int]:
    """Step to the best neighbour on a grid until none is better."""
    while True:
        i, j = point
        near = [point, (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
        best = min((p for p in near if 0 <= p[0] < shape[0] and 0 <= p[1] < shape[1]), key=loss)
        if best == point:
            return point
        point = best


def _covariances(enrolment: Enrolment) -> tuple[Array, Array]:
    rows, values = enrolment.rows(), enrolment.runs.values
    own = np.empty((len(rows), values.shape[1], values.shape[1]), np.float32)
    for person, each in enumerate(rows):
        own[person] = _covariance(values[each])
    return own, np.array([len(each) for each in rows])


def _covariance(values: Array) -> Array:
    return values.T @ values / len(values)


def _prior(own: Array, identity: float) -> Array:
    return (1 - identity) * own.mean(axis=0, dtype=float) + identity * np.eye(own.shape[1])


def _spread(items: Array, most: int) -> Array:
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]
