"""ecgcn-plus as a `Model`: its training on a split, and its permutations."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bids_ecgcn.core.cache import CACHE_MB, checksum
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.core.target import Groups, Link, Target
from bids_ecgcn.models.adjustment import Term, centred_memberships, usable
from bids_ecgcn.models.base import (
    Explanation,
    Fit,
    Inputs,
    Memory,
    Model,
    Result,
    Sizes,
    Split,
    map_training_sets,
)
from bids_ecgcn.models.plus.encoder import EC_SUBJECTS, PRIOR, ViewKernels, as_blocks
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS, NOISE, RidgeSolution, ViewRidge
from bids_ecgcn.parallel.compute import Compute

NEIGHBOURS_BY = ("site", "age")  # Unless --phenotypes says otherwise
GRAPH_SDS = 2  # Numbers further from their mean are no less alike
COLUMNS_AT_ONCE = 250  # Of permuted outcomes


@dataclass(frozen=True)
class Plus(Model):
    """Turning `graph` or `ec` off gives the ablations."""

    graph: bool = True
    ec: bool = True

    takes_features = has_fixed_graph_network = permutes_cheaply = True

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
        views = self.view_kernels(inputs, np.arange(len(inputs)), inputs.compute)
        pairs = zip(views.encoder.parts, views.values, strict=True)
        return [
            block
            for part, values in pairs
            for block in as_blocks(part.view, part.atlas, values, inputs.cohort)
        ]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        table = sum(sizes.table(atlas=n) for n in range(len(sizes.regions)))
        square = sizes.square
        sample = min(sizes.subjects, EC_SUBJECTS)
        group_ec = 3 * sizes.stack * sample / sizes.subjects if self.ec else 0
        views = len(PRIOR) * square + table
        earlier = min(CACHE_MB, sizes.folds * views)
        adapting = square * min(1, ADAPTING_SUBJECTS / sizes.subjects) ** 2
        kernels = 2.5 * square + (len(PRIOR) + 6) * adapting
        if sizes.permutations or (sizes.permutations is None and adapting == square):
            kernels += 2 * len(PRIOR) * square
        worker = max(sizes.solver(sample), table / 2, kernels)
        return Memory(worker, earlier + max(group_ec, views), {"views": 4 * table})

    def fit(self, inputs: Inputs, split: Split) -> FittedPlus:
        def work(shared: TrainingSet, splits: Sequence[Split]) -> list[FittedPlus]:
            return [shared.fitted(*shared.train(split.target))]

        return self._map(inputs, [split], work)[0]

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        return self._map(inputs, splits, lambda each, own: list(map(each.outcome, own)))

    def held_out_scores(self, inputs: Inputs, splits: Sequence[Split]) -> list[Array]:
        return self._map(inputs, splits, TrainingSet.held_out_scores)

    def view_kernels(self, inputs: Inputs, basis: Array, compute: Compute) -> ViewKernels:
        key = ("view kernels", self.ec, checksum(basis), inputs.checksum)
        return inputs.cache.get(key, lambda: ViewKernels.of(inputs, basis, self.ec, compute))

    def _map(
        self,
        inputs: Inputs,
        splits: Sequence[Split],
        work: Callable[["TrainingSet", Sequence[Split]], list[Result]],
    ) -> list[Result]:
        """A result per split. Kernels that training sets share are made first, by all workers."""
        for people in inputs.by_atlas:
            people.views(inputs.cohort.gaps_known)

        def on_one_set(own: Sequence[Split]) -> list[Result]:
            started = time.perf_counter()
            views = self.view_kernels(inputs, basis_of(own[0], inputs), Compute())
            return work(TrainingSet(views, inputs, own[0].train, self.graph, started), own)

        by_basis: dict[bytes, list[Split]] = defaultdict(list)
        for split in splits:
            alone = split.basis is None and len(splits) > 1
            by_basis[b"" if alone else basis_of(split, inputs).tobytes()].append(split)
        results: dict[Split, Result] = {}
        for shared, own in by_basis.items():
            if shared:
                self.view_kernels(inputs, basis_of(own[0], inputs), inputs.compute)
            found = map_training_sets(inputs, own, on_one_set, "Fitting ecgcn-plus", False)
            results |= zip(own, found, strict=True)
        return [results[split] for split in splits]


def basis_of(split: Split, inputs: Inputs) -> Array:
    """Whom the label-free statistics come from. Adjustments and own measures need everyone."""
    if split.basis is None or inputs.settings.adjusted_for or inputs.cohort.features:
        return split.train
    return split.basis


class TrainingSet:
    """One set of training subjects, which all permutations of their labels share."""

    def __init__(
        self, views: ViewKernels, inputs: Inputs, train: Array, graph: bool, started: float
    ) -> None:
        self.views = views
        self.inputs = inputs
        self.started = started
        known = views.phenotypes.iloc[train]
        names = inputs.neighbours_by if graph else ()
        self.graph = usable(Term.of(known[name], GRAPH_SDS, logged=name == "age") for name in names)
        memberships = centred_memberships(self.graph, views.phenotypes)
        self.ridge = ViewRidge(views.kernels, train, memberships, inputs.groups)

    def train(self, target: Target) -> tuple[RidgeSolution, Link]:
        truth = target.columns
        solution = self.ridge.fit(truth)
        if isinstance(target, Groups):
            return solution, target.calibrate(self.ridge.left_out(truth, solution))
        return solution, Link("identity", 1.0, truth.mean(axis=0))

    def fitted(self, solution: RidgeSolution, link: Link) -> FittedPlus:
        """The same model as weights on features, which can score anyone."""
        ridge = self.ridge
        weights = self.views.weights(ridge.placed(solution.duals), solution.factors[:, 0])
        link = replace(link, intercept=link.intercept - link.slope * ridge.training_mean(solution))
        encoder = replace(self.views.encoder, graph=self.graph)
        return FittedPlus(encoder, weights, solution.shifts, link)

    def outcome(self, split: Split) -> Fit:
        solution, link = self.train(split.target)
        trained = time.perf_counter()
        decisions = self.ridge.decisions(solution, slice(None))
        fit = Fit(
            link(decisions - self.ridge.training_mean(solution)),
            self._chosen(solution.factors[:, 0]),
            train_seconds=trained - self.started,
            test_seconds=time.perf_counter() - trained,
        )
        if not split.explain:
            return fit
        fitted = self.fitted(solution, link)
        gradients = fitted.gradients(self.inputs, decisions)
        edges = fitted.edges(self.inputs)
        explanation = Explanation.of(gradients, edges, np.arange(edges.count), split)
        parts = self._by_block(fitted, split.held_out(len(self.inputs)))
        return replace(fit, explanation=replace(explanation, parts=parts))

    def held_out_scores(self, splits: Sequence[Split]) -> list[Array]:
        """The views' weights, the ridge and the graph are all fitted anew for each outcome."""
        ridge = self.ridge
        target = splits[0].target
        scores = []
        held_out = splits[0].held_out(len(self.inputs))
        columns = target.columns.shape[1]
        size = max(1, COLUMNS_AT_ONCE // columns)
        for start in range(0, len(splits), size):
            truths = np.stack([split.target.columns for split in splits[start : start + size]], 1)
            side_by_side = truths.reshape(len(truths), -1)
            solution = ridge.fit_each(side_by_side, columns)
            decisions = ridge.decisions(solution, held_out) - ridge.training_mean(solution)
            decisions = decisions.reshape(len(held_out), -1, columns).swapaxes(0, 1)
            if columns == 1:
                scores += list(decisions[..., 0])
                continue
            unseen = ridge.left_out(side_by_side, solution).reshape(truths.shape)
            links = Link.fit_each(target.curve, unseen.swapaxes(0, 1), truths.swapaxes(0, 1))
            scores += [link(each) for link, each in zip(links, decisions, strict=True)]
        return scores

    def _by_block(self, fitted: FittedPlus, subjects: Array) -> Array:
        """(subject, block, column): what each of `Plus.blocks` adds to their decisions."""
        views = self.views
        cohort = self.inputs.cohort
        added = []
        for part, values, weights in zip(
            views.encoder.parts, views.values, fitted.weights, strict=True
        ):
            slopes = as_blocks(part.view, part.atlas, weights.T, cohort)
            by_piece = []
            for some in pieces(len(subjects), values.shape[1]):
                rows = subjects[some]
                features = part.features(values[rows], views.phenotypes.iloc[rows])
                pairs = zip(as_blocks(part.view, part.atlas, features, cohort), slopes, strict=True)
                by_piece.append(np.stack([one.values @ two.values.T for one, two in pairs], axis=1))
            added.append(np.concat(by_piece))
        return np.concat(added, axis=1)

    def _chosen(self, factors: Array) -> dict[str, float]:
        similarity = factors[:-1] * self.views.similarities
        shares = zip(self.views.views, similarity / (similarity.sum() or 1), strict=True)
        by_view = {f"{view}_share": share for view, share in shares}
        graph = {"graph_memberships": self.ridge.training_memberships.shape[1]}
        return {"ridge_penalty": NOISE * factors[-1], **by_view, **graph}
