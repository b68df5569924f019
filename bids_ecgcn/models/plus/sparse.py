"""The screened score, which finds an effect that lies in only a few connections.

A ridge spreads its weight over thousands of edges, so it cannot see five. Sure independence
screening (Fan and Lv 2008) takes each edge's t statistic, and keeps the strongest, soft-thresholded
near the universal threshold sqrt(2 log p) of Donoho and Johnstone (1994). Their weighted sum is the
score. It joins the ridge only if, cross-validated within the training set, it adds to the ridge's
leave-one-out decisions. The best of p chance features survives those inner folds too, so the z of
that gain must also pass that threshold, and the score is shrunk by how narrowly it does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import largest
from bids_ecgcn.models.plus.encoder import ViewKernels
from bids_ecgcn.models.plus.graph import high_pass, neighbour_means
from bids_ecgcn.models.plus.ridge import ViewRidge

SCREENED_VIEWS = ("pearson", "tangent")
MOST_FEATURES = 20
BELOW_UNIVERSAL = 0.3  # The threshold lies this far below the universal one
INNER_FOLDS = 5
LEAST_Z = 3  # With few features, the threshold is lower
FEWEST_SUBJECTS = 20
TINY = 1e-12


@dataclass(frozen=True, eq=False)
class ScreenedScore:
    """The joint decision is `ridge_share` times the ridge's, plus this score's `decisions`."""

    ridge_share: float
    weights: Mapping[int, Array]  # By the position of a part: (feature, column), mostly zeros
    shifts: Array  # (membership, column), which take away the neighbours' mean
    decisions: Array  # Everyone's (subject, column), before those shifts
    left_out: Array  # (training subject, column), from the inner folds

    @classmethod
    def fit(cls, views: ViewKernels, ridge: ViewRidge, truth: Array, unseen: Array) -> Self | None:
        """From the training outcomes and the ridge's `unseen` decisions. None unless it adds."""
        train = ridge.train
        memberships = ridge.memberships[train]
        if len(train) < FEWEST_SUBJECTS:
            return None
        parts = [n for n, part in enumerate(views.encoder.parts) if part.view in SCREENED_VIEWS]
        outcome = high_pass(memberships, truth)
        inner_fold = ridge.groups % INNER_FOLDS
        # A row for each inner training set, and a last one for the whole training set
        samples = inner_fold != np.arange(INNER_FOLDS + 1)[:, None]
        by_part = [_t_statistics(views, part, train, samples, outcome) for part in parts]
        weights = _strongest(*np.concat(by_part, axis=-1))
        if not weights[-1].any():
            return None

        ends = np.cumsum([each.shape[-1] for each in by_part])
        weights_by_part = dict(zip(parts, np.split(weights, ends[:-1], axis=-1), strict=True))
        scores = np.zeros((len(ridge.memberships), *weights.shape[:2]))
        for part, own in weights_by_part.items():
            used = np.flatnonzero(own.any(axis=(0, 1)))
            scores += np.tensordot(views.features(part, used), own[..., used], (1, 2))
        left_out = high_pass(memberships, scores[train, inner_fold])
        unseen = high_pass(memberships, unseen)
        share, z = _regression(outcome, unseen, left_out)
        needed = max(_threshold(weights.shape[-1]), LEAST_Z)
        if not z > needed:
            return None
        share *= 1 - (needed / z) ** 2  # The non-negative garrote (Breiman 1995)
        rest = (outcome - share * left_out).ravel()
        (ridge_share,) = np.linalg.lstsq(unseen.reshape(-1, 1), rest)[0]

        decisions = share * scores[:, -1]
        return cls(
            float(np.clip(ridge_share, 0, 1)),
            {part: share * own[-1].T for part, own in weights_by_part.items()},
            -neighbour_means(memberships, decisions[train]),
            decisions,
            share * left_out,
        )


def _t_statistics(
    views: ViewKernels, part: int, train: Array, samples: Array, outcome: Array
) -> Array:
    """(2, sample, column, feature): each feature's t statistic as a z, and its SD.

    `samples` is (sample, training subject), and says who is in each.
    """
    sizes = samples.sum(axis=1)[:, None, None]
    members = samples[:, None].astype(np.float32)
    centred = members * (outcome.T - (members * outcome.T).sum(axis=2, keepdims=True) / sizes)
    centred /= np.linalg.norm(centred, axis=2, keepdims=True) + TINY
    both = np.concat([members, centred], axis=1, dtype=np.float32)
    found = []
    for features in views.features_in_pieces(part, train):
        sums = np.tensordot(both, features, 1)
        squares = np.tensordot(members, np.square(features), 1)
        spread = np.sqrt(np.maximum(squares - sums[:, :1] ** 2 / sizes, 0))
        spread[spread**2 <= 1e-4 * squares] = np.inf  # All that is left of these is rounding
        r = sums[:, 1:] / spread
        # The normal deviate of the t statistic's p, by the approximation of Wallace (1959)
        z = np.sqrt(-np.maximum(sizes - 2.5, 0) * np.log(np.maximum(1 - r**2, TINY)))
        found.append(np.broadcast_arrays(np.sign(r) * z, spread / np.sqrt(sizes)))
    return np.concat(found, axis=-1)


def _strongest(t: Array, deviations: Array) -> Array:
    """(sample, column, feature) weights on the features. On their z-scores they have length 1."""
    threshold = _threshold(t.shape[-1])
    rows = t.reshape(-1, t.shape[-1])
    top = largest(np.abs(rows), MOST_FEATURES)
    strongest = np.take_along_axis(rows, top, axis=1)
    shrunk = np.sign(strongest) * np.maximum(np.abs(strongest) - threshold, 0)
    weights = np.zeros(rows.shape)
    np.put_along_axis(weights, top, shrunk, axis=1)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True) + TINY
    return weights.reshape(t.shape) / deviations


def _threshold(features: int) -> float:
    return np.sqrt(2 * np.log(features)) - BELOW_UNIVERSAL


def _regression(outcome: Array, ridge: Array, score: Array) -> tuple[float, float]:
    """Least squares of the outcome on both predictions: the score's weight, and its z."""
    design = np.column_stack([ridge.ravel(), score.ravel()])
    covariance = np.linalg.pinv(design.T @ design)
    weights = covariance @ design.T @ outcome.ravel()
    independent_columns = max(outcome.shape[1] - 1, 1)  # The indicators of groups sum to 1.
    variance = np.square(outcome.ravel() - design @ weights).sum()
    variance /= len(outcome) * independent_columns - 3
    error = np.sqrt(variance * covariance[1, 1])
    return weights[1], weights[1] / error if error else 0.0
