"""ecgcn-plus as a model: everything is fitted on the training subjects of each split."""

import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.link import Link
from bids_ecgcn.core.target import Groups
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.base import (
    MB,
    Explanation,
    Fit,
    Memory,
    Model,
    Sizes,
    Split,
    map_training_sets,
)
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus import ec
from bids_ecgcn.models.plus.ec import GroupModel
from bids_ecgcn.models.plus.fitted import Encoder, FittedPlus, Part, as_blocks
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS, PRIOR, ViewRidge
from bids_ecgcn.models.terms import MIN_MEMBERS, Term, centred_memberships, usable

NEIGHBOURS_BY = ("site", "age")  # Unless --phenotypes says otherwise
GRAPH_SDS = 2  # Numbers further from their mean are no less alike


@dataclass(frozen=True)
class Plus(Model):
    """Turning `graph` or `ec` off gives the ablations."""

    graph: bool = True
    ec: bool = True

    takes_features = has_fixed_graph_network = True

    @property
    def explains(self) -> str:
        return "pearson"

    @property
    def uses_ec(self) -> bool:
        return self.ec

    @property
    def parts(self) -> tuple[str, ...]:
        lacking = {"plus-nograph": not self.graph, "plus-noec": not self.ec}
        return ("plus", *(part for part, applies in lacking.items() if applies))

    def blocks(self, inputs: Inputs) -> list[Block]:
        group_models = self.group_models(inputs, np.arange(len(inputs)))
        views = Encoder(inputs.cohort.gaps_known, group_models, (), ()).raw(inputs)
        return [block for each in views for block in as_blocks(*each, inputs.cohort)]

    def group_models(self, inputs: Inputs, train: Array) -> tuple[GroupModel, ...]:
        alpha, fewest = inputs.settings.ec_alpha, min(MIN_MEMBERS, len(train))
        return tuple(
            GroupModel.fit(each.views(inputs.cohort.gaps_known)["logs"], train, alpha, fewest)
            for each in (inputs.by_atlas if self.ec else ())
        )

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        stacks = 4 * sizes.subjects * sum(regions**2 for regions in sizes.regions) / MB
        adapting = sizes.square * min(1, ADAPTING_SUBJECTS / sizes.subjects) ** 2
        solver = 12 * sizes.stack * min(1, ec.SUBJECTS / sizes.subjects)
        kernels = 2 * sizes.square + (len(PRIOR) / 2 + 3) * adapting
        # Five views of half a matrix are centred for training, and then for everyone.
        worker = max(solver, 3.5 * stacks + kernels, 5 * stacks)
        return Memory(worker, 3 * stacks, sizes.repeats * sizes.stack / 2)

    def fit(self, inputs: Inputs, split: Split) -> FittedPlus:
        self.prepare(inputs)
        (fitted,) = inputs.compute.map(
            lambda split: TrainingSet(self, inputs, split.train).train(split)[0], [split]
        )
        return fitted

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        self.prepare(inputs)

        def work(splits: Sequence[Split]) -> list[Fit]:
            shared = TrainingSet(self, inputs, splits[0].whole)
            return [shared.narrowed(split.train).outcome(split) for split in splits]

        return map_training_sets(inputs, splits, work, "Fitting ecgcn-plus", whole=True)

    def prepare(self, inputs: Inputs) -> None:
        """Every training set starts from the views, so all workers make them first."""
        for people in inputs.by_atlas:
            people.views(inputs.cohort.gaps_known)


class TrainingSet:
    """The work that needs no labels, which all permutations of them share."""

    def __init__(self, model: Plus, inputs: Inputs, train: Array) -> None:
        self.inputs, self.started = inputs, time.perf_counter()
        phenotypes, ordered = inputs.cohort.phenotypes, inputs.cohort.gaps_known
        known, fewest = phenotypes.iloc[train], min(MIN_MEMBERS, len(train))
        group_models = model.group_models(inputs, train)
        self.neighbours_by = inputs.neighbours_by if model.graph else ()
        encoder, parts = Encoder(ordered, group_models, (), self._graph(train)), []

        # Training subjects come first, so that their features need no copy.
        self.order = np.concat([train, np.setdiff1d(np.arange(len(inputs)), train)])
        self.phenotypes, self.features = phenotypes.iloc[self.order], []
        for view, atlas, values in encoder.raw(inputs):
            values = values[self.order]
            training = values[: len(train)]
            values[:, len(train) - np.isnan(training).sum(axis=0) < fewest] = np.nan
            adjustment = Adjustment.fit(training, known, inputs.settings)
            part = Part(view, atlas, adjustment, np.ones(values.shape[1], np.float32))
            centred = part.features(values, self.phenotypes)
            squares = np.einsum("nf,nf->f", centred[: len(train)], centred[: len(train)])
            parts.append(replace(part, deviations=np.sqrt(squares / len(train))))
            self.features.append(parts[-1].scaled(centred))
        self.encoder = replace(encoder, parts=tuple(parts))
        self.size = len(train)

    def _graph(self, train: Array) -> tuple[Term, ...]:
        known, names = self.inputs.cohort.phenotypes.iloc[train], self.neighbours_by
        return usable(Term.of(known[name], GRAPH_SDS, logged=name == "age") for name in names)

    @cached_property
    def ridge(self) -> ViewRidge:
        return self._ridge()

    def _ridge(self, products: Sequence[Array] = ()) -> ViewRidge:
        return ViewRidge(
            [each[: self.size] for each in self.features],
            [part.view for part in self.encoder.parts],
            centred_memberships(self.encoder.graph, self.phenotypes.iloc[: self.size]),
            self.inputs.groups[self.order[: self.size]],
            products,
        )

    @cached_property
    def _products(self) -> list[Array]:
        """Each part's kernel of the training subjects, unless they are too many to keep those."""
        blocks = [each[: self.size] for each in self.features if self.size <= ADAPTING_SUBJECTS]
        return [block @ block.T for block in blocks]

    def narrowed(self, train: Array) -> Self:
        """For some of the training subjects. Features and kernels are only centred anew.

        Its `outcome` has everyone's scores; its encoder is not one to score new people with.
        """
        if len(train) == self.size:
            return self
        part = copy(self)
        part.order, part.size = np.concat([train, np.setdiff1d(self.order, train)]), len(train)
        rows = np.argsort(self.order)[part.order]
        part.phenotypes = self.phenotypes.iloc[rows]
        part.encoder = replace(self.encoder, graph=self._graph(train))
        part.features = [each[rows] for each in self.features]
        for each in part.features:
            each -= each[: part.size].mean(axis=0)
        own = np.ix_(rows[: part.size], rows[: part.size])
        part.ridge = part._ridge([_centred(each[own]) for each in self._products])
        return part

    def train(self, split: Split) -> tuple[FittedPlus, dict[str, float]]:
        """The model, and what it settled on."""
        truth = split.target.columns
        solution = self.ridge.fit(truth)
        link = Link("identity", 1.0, truth.mean(axis=0))
        if isinstance(split.target, Groups):
            link = split.target.calibrate(solution.decisions)
        link = replace(link, intercept=link.intercept + link.slope * solution.offset)
        return FittedPlus(self.encoder, solution.weights, solution.shifts, link), solution.chosen

    def outcome(self, split: Split) -> Fit:
        fitted, chosen = self.train(split)
        trained = time.perf_counter()
        decisions = fitted.decisions(self.features, self.phenotypes)[np.argsort(self.order)]
        fit = Fit(fitted.link(decisions), chosen, train_seconds=trained - self.started)
        fit = replace(fit, test_seconds=time.perf_counter() - trained)
        if not split.explain:
            return fit
        gradients, edges = fitted.gradients(self.inputs, decisions), fitted.edges(self.inputs)
        explanation = Explanation.of(gradients, edges, np.arange(gradients.shape[1]), split)
        held_out = [each[len(split.train) :] for each in self.features]
        parts = fitted.by_block(held_out, self.inputs.cohort)
        return replace(fit, explanation=replace(explanation, parts=parts))


def _centred(kernel: Array) -> Array:
    means = kernel.mean(axis=0)
    return kernel - means - means[:, None] + means.mean()
