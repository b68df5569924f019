"""Models of one measure's edges, and of the user's own measures beside them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array, Block, Edges
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.base import (
    Fit,
    Fitted,
    Inputs,
    Memory,
    Model,
    Sizes,
    Split,
    map_training_sets,
)

Rule = Callable[[Array], Array]  # From `Features.values` to scores
Learnt = tuple[Fit, Rule | None]  # There is a rule for an inductive model, if `Split.explain`
KERNELS = 4  # A linear model's (subject, subject) arrays
NOTHING_SELECTED = "No connection was selected, so everyone got the training set's mean."


@dataclass(frozen=True, eq=False)
class Coding:
    """The preprocessing that was fitted on a training set: from anyone's data to features."""

    measure: str | None  # None for the user's own measures alone
    reference: Array | None
    own_factors: Array | None  # (own measure,)
    adjustment: Adjustment | None
    columns: Array  # Of the edges, followed by the own measures: those that vary
    mean: Array  # (column,)

    def __call__(self, inputs: Inputs) -> Array:
        block = _no_edges(inputs)
        if self.measure:
            matrices = MEASURES[self.measure].matrices(inputs.connectomes, self.reference)
            block = inputs.block_of(self.measure, matrices)
        values = _joined(block.values, inputs.cohort.features, self.own_factors)
        if self.adjustment:
            values = self.adjustment(values, inputs.cohort.phenotypes)
        return self.centred(values)

    def centred(self, values: Array) -> Array:
        centred = np.empty((len(values), len(self.columns)), np.float32)
        whole = values.shape[1] == len(self.columns)
        for rows in pieces(len(values), values.shape[1]):
            some = values[rows] if whole else values[rows].take(self.columns, axis=1)
            np.subtract(some, self.mean, out=centred[rows])
            centred[rows][np.isnan(centred[rows])] = 0
        return centred


@dataclass(frozen=True, eq=False)
class Features:
    """What varies among the training subjects, centred on their mean.

    The edges of a region that a subject lacks are zero: that is, the training mean.
    """

    values: Array  # (subject, column), float32
    columns: Array  # Each column's feature in `edges`; the user's own measures come after those
    edges: Edges
    coding: Coding


@dataclass(frozen=True)
class FeatureModel(Model):
    """A model named MEASURE[+lasso]+CLASSIFIER. A subclass implements `learn`."""

    measure: str | None  # None for the user's own measures alone
    lasso: bool = False

    part: ClassVar[str]  # Its own passage of the methods text
    takes_features = True

    @property
    def explains(self) -> str | None:
        return self.measure

    @property
    def transductive(self) -> bool:
        return self.measure is not None and MEASURES[self.measure].transductive

    @property
    def lagged(self) -> bool:
        return self.measure is not None and MEASURES[self.measure].lagged

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.measure or "features", *(["lasso"] if self.lasso else []), self.part)

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        if self.measure is None:
            return Memory(KERNELS * sizes.square)
        measure = MEASURES[self.measure]
        stack = sizes.stack
        table = sizes.table(measure.directed)
        features = stack if measure.directed else stack / 2
        worker = 2 * features + (0 if self.lasso else KERNELS * sizes.square)
        if measure.has_reference:  # Each training set has its own matrices, from those of everyone.
            return Memory(max(worker, 2.5 * stack), 2 * stack, {"tangent": 2 * stack})
        if measure.transductive:
            solving = sizes.group_ec
            return Memory(max(worker, solving.worker), solving.shared + table, solving.kept)
        return Memory(worker, table)

    @abstractmethod
    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        """Train for splits that have the same training subjects."""

    def fit(self, inputs: Inputs, split: Split) -> Fitted:
        features = self.features(inputs)(split.train)
        ((_, rule),) = self.learn(inputs, features, [replace(split, explain=True)])
        assert rule is not None
        return FittedOnFeatures(features.coding, rule)

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        features_for = self.features(inputs)

        def work(splits: Sequence[Split]) -> list[Fit]:
            features = features_for(splits[0].train)
            return [fit for fit, _ in self.learn(inputs, features, splits)]

        return map_training_sets(inputs, splits, work, f"Fitting {self.part}")

    def features(self, inputs: Inputs) -> Callable[[Array], Features]:
        """A function from training indices to everyone's features. Workers may call it."""
        measure = self.measure
        if measure is None or not MEASURES[measure].has_reference:
            block = inputs.block(measure) if measure else _no_edges(inputs)
            return lambda train: self._coded(inputs, block, None, train)
        MEASURES[measure].matrices(inputs.connectomes)  # Every training set starts from these

        def at_training_reference(train: Array) -> Features:
            matrices, reference = MEASURES[measure].fit(inputs.connectomes, inputs.visits_of(train))
            block = inputs.block_of(measure, matrices)
            del matrices
            return self._coded(inputs, block, reference, train)

        return at_training_reference

    def _coded(
        self, inputs: Inputs, block: Block, reference: Array | None, train: Array
    ) -> Features:
        own = inputs.cohort.features if self.takes_features else None
        phenotypes = inputs.cohort.phenotypes
        factors = self._own_factors(block.values[train], own.values[train]) if own else None
        values = _joined(block.values, own, factors)
        adjustment = None
        if inputs.settings.adjusted_for:
            adjustment = Adjustment.fit(values[train], phenotypes.iloc[train], inputs.settings)
            values = adjustment(values, phenotypes)
        training = values[train]
        columns = np.flatnonzero(np.fmax.reduce(training) > np.fmin.reduce(training))
        mean = mean_of_present(training)[columns]
        del training
        coding = Coding(self.measure, reference, factors, adjustment, columns, mean)
        return Features(coding.centred(values), columns, block.edges, coding)

    def _own_factors(self, edges: Array, own: Array) -> Array:
        """Give the own measures one variance, so that together they weigh as much as the edges.

        LASSO takes features one by one, so there each weighs as much as the most varied edge.
        """
        of_edges, of_own = (pd.DataFrame(each).var(ddof=0).fillna(0) for each in (edges, own))
        wanted = of_edges.max() if self.lasso else of_edges.sum() / len(of_own)
        wanted = wanted if wanted > 0 else 1.0
        return np.sqrt(wanted / of_own.where(of_own > 0, np.inf)).to_numpy(np.float32)


@dataclass(frozen=True, eq=False)
class FittedOnFeatures:
    coding: Coding
    rule: Rule

    def predict(self, inputs: Inputs) -> Array:
        return self.rule(self.coding(inputs))


@dataclass(frozen=True, eq=False)
class Constant:
    """The rule of a model that had nothing to learn from."""

    score: Array  # One subject's

    def __call__(self, values: Array) -> Array:
        return np.repeat(self.score, len(values), axis=0)


def nothing_selected(subjects: int, split: Split) -> Learnt:
    fit = Fit(split.target.guess(subjects), {"features": 0}, (NOTHING_SELECTED,))
    return fit, Constant(split.target.guess(1))


def _no_edges(inputs: Inputs) -> Block:
    return Block("none", np.empty((len(inputs), 0), np.float32))


def _joined(edges: Array, own: Block | None, factors: Array | None) -> Array:
    return edges if own is None or factors is None else np.hstack([edges, own.values * factors])
