"""What every model is given and gives back. Held-out labels have no way in."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from bids_ecgcn.core.data import Array, Block, Edges
from bids_ecgcn.core.pieces import largest
from bids_ecgcn.core.target import TARGETS, Target
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.sizes import Memory, Sizes

Result = TypeVar("Result")
EDGES_PER_SUBJECT = 10


@dataclass(frozen=True, eq=False)
class Split:
    """One training task."""

    train: Array  # Indices of the training subjects
    target: Target  # Their outcomes, and nobody else's
    seed: int
    explain: bool = True  # False for permutations, which need scores alone
    # Many people whom neither this split nor some others test. A model may take from them, once
    # for all those splits, what a sample settles without labels.
    common: Array | None = None

    def held_out(self, subjects: int) -> Array:
        return np.setdiff1d(np.arange(subjects), self.train)


@dataclass(frozen=True, eq=False)
class Explanation:
    """Eq. 6 for one fit: the gradient of a subject's own score by their own connections.

    Each connection is in units of its SD over the training subjects.
    """

    edges: Edges
    features: Array  # Which of the edges' features the model used
    mean_magnitude: Array  # (feature,), over all subjects
    mean_square: Array  # (feature,)
    strongest: Array  # (held-out subject, rank): the features of each one's largest gradients
    held_out: Array  # (held-out subject, rank): those gradients, with their signs
    lasso: Array | None = None  # (feature,): the coefficients that selected them
    # (held-out subject, block, column of the target): what each of `Model.blocks` adds
    parts: Array | None = None

    @classmethod
    def of(
        cls,
        gradients: Iterable[Array],
        edges: Edges,
        features: Array,
        split: Split,
        lasso: Array | None = None,
    ) -> Self:
        """Summarise (subject, feature) gradients, which come for some subjects at a time."""
        (magnitude, square), done = np.zeros((2, len(features))), 0
        strongest, signed = [], []
        for some in gradients:
            magnitude += np.abs(some).sum(axis=0)
            square += np.einsum("nf,nf->f", some, some)
            held_out = some[~np.isin(done + np.arange(len(some)), split.train)]
            strongest.append(largest(np.abs(held_out), EDGES_PER_SUBJECT))
            signed.append(np.take_along_axis(held_out, strongest[-1], axis=1))
            done += len(some)
        each = features[np.concat(strongest)], np.concat(signed, dtype=np.float32)
        return cls(edges, features, magnitude / done, square / done, *each, lasso)


@dataclass(frozen=True, eq=False)
class Fit:
    """The outcome of one split."""

    scores: Array  # Everyone's, as the target defines them; only held-out ones are judged
    chosen: Mapping[str, float] = field(default_factory=dict)  # What was settled while training
    notes: tuple[str, ...] = ()  # Anything unusual, as a sentence for the report
    explanation: Explanation | None = None
    losses: Array | None = None  # (epoch,): the training loss of a network
    train_seconds: float = np.nan  # For all epochs, without features and selection
    test_seconds: float = np.nan
    graph: Array | None = None  # `Graph.strongest_edges`; kept for the first split only


@dataclass(frozen=True, eq=False)
class State:
    """Something fitted, in the form in which it is saved."""

    values: Mapping[str, Any]  # As JSON takes them
    arrays: Mapping[str, Array]


class Fitted(Protocol):
    """A trained model. It holds no training subject's series."""

    def predict(self, inputs: Inputs) -> Array:
        """Anyone's scores. Each depends on that person's data alone."""


class Model(ABC):
    """A way to learn a target. Implementing `fit` is enough; `fit_many` can then save time."""

    targets: ClassVar[tuple[type[Target], ...]] = TARGETS  # Those that it can learn
    uses_imaging: ClassVar[bool] = True
    takes_features: ClassVar[bool] = False  # The user's own measures
    adjusts: ClassVar[bool] = True  # For --harmonize and --covariates
    has_fixed_graph_network: ClassVar[bool] = False  # One that the GCN's options do not reach
    is_network: ClassVar[bool] = False  # It runs on torch
    permutes_cheaply: ClassVar[bool] = False  # A thousand permutations cost about one more run

    @property
    def explains(self) -> str | None:
        """The measure whose edges its explanations refer to."""
        return None

    @property
    def uses_ec(self) -> bool:
        """If any model does, the cohort's group EC and its directions are written."""
        return self.explains == "ec"

    @property
    def transductive(self) -> bool:
        """Whether held-out subjects' data, without labels, take part in training."""
        return False

    @property
    def lagged(self) -> bool:
        """Whether it needs to know which volumes are neighbours in time."""
        return False

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The passages of the methods text that describe it."""

    @property
    def methods(self) -> str:
        """Sentences for any part that has no such passage."""
        return ""

    def blocks(self, inputs: Inputs) -> list[Block]:
        """What its explanations refer to, over the whole cohort."""
        own = inputs.cohort.features if self.takes_features else None
        return [*([inputs.block(self.explains)] if self.explains else []), *([own] if own else [])]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        return Memory(2 * sizes.series)

    @abstractmethod
    def fit(self, inputs: Inputs, split: Split) -> Fitted:
        """Train on the split's subjects. A transductive model has only `fit_many`."""

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        """Train once per split, and score everyone. No split may affect another's outcome."""
        return [Fit(self.fit(inputs, split).predict(inputs)) for split in splits]

    def held_out_scores(self, inputs: Inputs, splits: Sequence[Split]) -> list[Array]:
        """For a permutation test: many splits of few training sets, which need no explanation.

        Scores of a single column need not be calibrated, as that changes no AUC and no r.
        """
        pairs = zip(self.fit_many(inputs, splits), splits, strict=True)
        return [np.delete(fit.scores, split.train, axis=0) for fit, split in pairs]


def map_training_sets(
    inputs: Inputs,
    splits: Sequence[Split],
    work: Callable[[Sequence[Split]], list[Result]],
    description: str,
    divisible: bool = True,
) -> list[Result]:
    """A result per split. Splits that differ only in labels go to one call, to share its work.

    If those are `divisible`, a cluster gets them in several calls.
    """
    alike = defaultdict(list)
    for position, split in enumerate(splits):
        alike[split.train.tobytes()].append(position)
    groups = list(alike.values())
    groups = inputs.compute.divided(groups) if divisible else groups
    tasks = [[splits[position] for position in group] for group in groups]
    results = inputs.compute.map(work, tasks, description, portable=True)
    placed = dict(zip(chain(*groups), chain(*results), strict=True))
    return [placed[position] for position in range(len(splits))]
