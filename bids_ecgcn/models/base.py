"""What every classifier is given and gives back. Held-out labels have no way in."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol, Self, TypeVar

import numpy as np
from scipy.stats import rankdata
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.models.inputs import Features, Inputs

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Split:
    """One training task."""

    train: Array  # Indices of the training subjects
    labels: Array  # Their labels: 1 for a case, 0 for a control
    seed: int
    explain: bool = True  # False for permutations, which need scores alone

    def held_out(self, subjects: int) -> Array:
        return np.setdiff1d(np.arange(subjects), self.train)


@dataclass(frozen=True, eq=False)
class Explanation:
    """Eq. 6 for one fit: the gradient of a subject's own score by their own features.

    Each feature is in units of its SD over the training subjects.
    """

    edges: Edges
    features: Array  # Which of the edges' features the model used
    mean_magnitude: Array  # (feature,), over all subjects
    mean_square: Array  # (feature,)
    held_out: Array  # (held-out subject, feature): the signed gradients
    lasso: Array | None = None  # (feature,): the coefficients that selected them

    @classmethod
    def of(
        cls,
        gradients: Array,
        edges: Edges,
        features: Array,
        split: Split,
        lasso: Array | None = None,
    ) -> Self:
        """Summarise (subject, feature) gradients."""
        magnitude, square = np.abs(gradients).mean(axis=0), np.square(gradients).mean(axis=0)
        held_out = gradients[split.held_out(len(gradients))].astype(np.float32)
        return cls(edges, features, magnitude, square, held_out, lasso)


@dataclass(frozen=True, eq=False)
class Fit:
    """The outcome of one split."""

    scores: Array  # (subject,): the probability of being a case; only held-out ones are judged
    chosen: Mapping[str, float] = field(default_factory=dict)  # What was settled while training
    notes: tuple[str, ...] = ()  # Anything unusual, as a sentence for the report
    explanation: Explanation | None = None
    losses: Array | None = None  # (epoch,): the training loss of a network
    train_seconds: float = np.nan  # For all epochs, without features and selection
    test_seconds: float = np.nan
    graph: Array | None = None  # `Graph.strongest_edges`; kept for the first split only


class Classifier(Protocol):
    @property
    def measure(self) -> str | None:
        """The connectivity whose edges the explanations refer to."""

    @property
    def transductive(self) -> bool:
        """Whether held-out subjects' data, without labels, take part in training."""

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        """Train once per split. No split's outcome may depend on the other splits."""


def map_training_sets(
    inputs: Inputs,
    measure: str,
    splits: Sequence[Split],
    work: Callable[[Features, Sequence[Split]], list[Result]],
    description: str,
) -> list[Result]:
    """Call `work` once per training set, with its features and splits; a result per split."""
    features_for = inputs.features(measure)
    groups = inputs.compute.divided(by_training_set(splits))
    results = inputs.compute.map(
        lambda members: work(features_for(members[0].train), members),
        [[splits[position] for position in group] for group in groups],
        description,
        portable=True,
    )
    placed = dict(zip(chain(*groups), chain(*results), strict=True))
    return [placed[position] for position in range(len(splits))]


def by_training_set(splits: Sequence[Split]) -> list[list[int]]:
    """Positions of the splits that differ only in labels, and so can share label-free work."""
    positions = defaultdict(list)
    for position, split in enumerate(splits):
        positions[split.train.tobytes()].append(position)
    return list(positions.values())


def stratified_folds(labels: Array, groups: Array, folds: int, seed: int) -> Array:
    """Each subject's fold, balanced in labels, with each group in one fold."""
    grouped = len(np.unique(groups)) < len(groups)
    kind = StratifiedGroupKFold if grouped else StratifiedKFold
    splitter = kind(folds, shuffle=True, random_state=seed)
    result = np.empty(len(labels), int)
    for fold, (_, test) in enumerate(splitter.split(labels, labels, groups if grouped else None)):
        result[test] = fold
    return result


def inner_folds(inputs: Inputs, split: Split) -> list[tuple[Array, Array]]:
    """(fit, check) positions within the training set. Empty if a class is too small to divide."""
    groups = inputs.groups[split.train]
    smaller = min(len(np.unique(groups[split.labels == label])) for label in (0, 1))
    if (folds := min(inputs.settings.inner_folds, smaller)) < 2:
        return []
    fold = stratified_folds(split.labels, groups, folds, split.seed)
    pairs = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(folds)]
    return [(fit, check) for fit, check in pairs if len(check) and np.ptp(split.labels[fit])]


def auc(scores: Array, labels: Array) -> Array:
    """The area under the ROC curve of (subject, ...) scores, with ties counting a half."""
    cases = labels.sum()
    ranks = rankdata(scores, axis=0)[labels == 1].sum(axis=0)
    return (ranks - cases * (cases + 1) / 2) / (cases * (len(labels) - cases))


def best_by_auc(scores: Sequence[Array], labels: Sequence[Array], default: int = 0) -> int:
    """The first candidate with the best mean AUC, from each fold's (subject, candidate) scores."""
    areas = [auc(*fold) for fold in zip(scores, labels, strict=True) if np.ptp(fold[1])]
    return int(np.argmax(np.mean(areas, axis=0).round(9))) if areas else default


def prevalence_fit(subjects: int, split: Split, note: str) -> Fit:
    """The result when there is nothing to learn from: everyone gets the share of cases."""
    return Fit(np.full(subjects, split.labels.mean()), notes=(note,))
