"""ecgcn-plus as a model: the kernels of its views, and its training on one split."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.cache import CACHE_MB, checksum
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import FEWEST_COLUMNS, evenly_spaced, pieces
from bids_ecgcn.core.target import Groups, Link, Target
from bids_ecgcn.models.adjustment import MIN_MEMBERS, Term, centred_memberships, usable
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
from bids_ecgcn.models.plus import fitted as ec
from bids_ecgcn.models.plus.fitted import Encoder, FittedPlus, GroupModel, Part, as_blocks
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS, NOISE, RidgeSolution, ViewRidge
from bids_ecgcn.parallel.compute import Compute

# Each view's share of the similarity between two people, before the labels are seen.
PRIOR: Mapping[str, float] = {
    **dict.fromkeys(("slow", "fast", "covariance", "pearson", "ec", "amplitude"), 1.0),
    "autocorrelation": 1 / 3,
}
OWN_MEASURES = 0.5  # Their variance, beside 1 for all the views
TINY = 1e-9

NEIGHBOURS_BY = ("site", "age")  # Unless --phenotypes says otherwise
GRAPH_SDS = 2  # Numbers further from their mean are no less alike
COLUMNS_AT_ONCE = 250  # Of permuted outcomes


@dataclass(frozen=True, eq=False)
class ViewKernels:
    encoder: Encoder  # Without a graph
    values: Sequence[Array]  # For each of its parts, everyone's (subject, feature)
    phenotypes: pd.DataFrame
    views: Sequence[str]
    scales: Array  # (part,): the factor on its products in its view's kernel
    kernels: Array  # (view, subject, subject), summed over the atlases
    similarities: Array  # (view,): of two different people

    @classmethod
    def of(cls, inputs: Inputs, basis: Array, with_ec: bool, compute: Compute) -> Self:
        """Means, scales, adjustments and group EC all come from the `basis` subjects."""
        ordered = inputs.cohort.gaps_known
        phenotypes = inputs.cohort.phenotypes
        alpha = inputs.settings.ec_alpha
        fewest = min(MIN_MEMBERS, len(basis))
        group_models = tuple(
            GroupModel.fit(each.views(ordered), basis, alpha, fewest, compute)
            for each in (inputs.by_atlas if with_ec else ())
        )
        encoder = Encoder(ordered, group_models, (), ())
        raw = list(encoder.raw(inputs, compute))
        parts = compute.map(lambda each: Part.fit(*each, inputs, basis), raw)
        values = [each for *_, each in raw]
        views = list(dict.fromkeys(view for view, *_ in raw))
        some = basis[evenly_spaced(len(basis), ADAPTING_SUBJECTS)]
        kernels = np.zeros((len(views), len(inputs), len(inputs)), np.float32)
        scales = np.zeros(len(parts))

        def fill(view: str) -> None:
            for n in (n for n, part in enumerate(parts) if part.view == view):
                kernel = _products(parts[n], values[n], phenotypes)
                scales[n] = _prior_scale(kernel[np.ix_(some, some)], view)
                kernel *= scales[n]
                kernels[views.index(view)] += kernel

        compute.map(fill, views)
        of_scans = [n for n, view in enumerate(views) if view in PRIOR]
        variance = np.einsum("vii->vi", kernels)[of_scans][:, some].sum(dtype=float)
        factor = len(some) / variance if variance else 1.0
        for n in of_scans:
            kernels[n] *= factor
        scales[[part.view in PRIOR for part in parts]] *= factor
        similarities = np.array([_similarity(each[np.ix_(some, some)]) for each in kernels])
        encoder = replace(encoder, parts=tuple(parts))
        return cls(encoder, values, phenotypes, views, scales, kernels, similarities)

    def weights(self, duals: Array, factors: Array) -> list[Array]:
        """Each part's (feature, column) weights, from everyone's duals and the views' factors."""
        weights = []
        single = duals.astype(np.float32)
        for part, values, scale in zip(self.encoder.parts, self.values, self.scales, strict=True):
            features = _features(part, values, self.phenotypes, FEWEST_COLUMNS)
            factor = np.float32(scale * factors[self.views.index(part.view)])
            weights.append(factor * np.concat([each.T @ single for each in features]))
        return weights


def _features(part: Part, values: Array, phenotypes: pd.DataFrame, fewest: int) -> Iterator[Array]:
    """Everyone's centred features, some columns at a time."""
    for some in pieces(values.shape[1], len(values), fewest):
        yield part[some].features(values[:, some], phenotypes)


def _products(part: Part, values: Array, phenotypes: pd.DataFrame) -> Array:
    total = np.zeros((len(values), len(values)), np.float32)
    # Narrower pieces would spend their time on adding to the total.
    for features in _features(part, values, phenotypes, max(len(values), 2048)):
        total += features @ features.T
    return total


def _prior_scale(kernel: Array, view: str) -> float:
    """Views are made alike in what people share. Their variance is mostly noise of each scan."""
    if view not in PRIOR:
        return OWN_MEASURES / (kernel.diagonal().mean() or np.inf)
    similarity = _similarity(kernel)
    return PRIOR[view] / similarity if similarity > TINY else 0.0


def _similarity(kernel: Array) -> float:
    """The root mean square product of two different people."""
    own = np.square(kernel.diagonal(), dtype=float).sum()
    total = np.vecdot(kernel, kernel).sum(dtype=float)
    return np.sqrt(max(total - own, 0) / len(kernel) / max(len(kernel) - 1, 1))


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
        space = self.view_kernels(inputs, np.arange(len(inputs)), inputs.compute)
        pairs = zip(space.encoder.parts, space.values, strict=True)
        return [
            block
            for part, values in pairs
            for block in as_blocks(part.view, part.atlas, values, inputs.cohort)
        ]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        table = sum(sizes.table(atlas=n) for n in range(len(sizes.regions)))
        square = sizes.square
        sample = min(sizes.subjects, ec.SUBJECTS)
        group_ec = 3 * sizes.stack * sample / sizes.subjects if self.ec else 0
        space = len(PRIOR) * square + table
        earlier = min(CACHE_MB, sizes.folds * space)
        adapting = square * min(1, ADAPTING_SUBJECTS / sizes.subjects) ** 2
        kernels = 2.5 * square + (len(PRIOR) + 6) * adapting
        if sizes.permutations or (sizes.permutations is None and adapting == square):
            kernels += 2 * len(PRIOR) * square
        worker = max(sizes.solver(sample), table / 2, kernels)
        return Memory(worker, earlier + max(group_ec, space), {"views": 4 * table})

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
            space = self.view_kernels(inputs, basis_of(own[0], inputs), Compute())
            return work(TrainingSet(space, inputs, own[0].train, self.graph, started), own)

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
    """The work that needs no labels, which all permutations of them share."""

    def __init__(
        self, space: ViewKernels, inputs: Inputs, train: Array, graph: bool, started: float
    ) -> None:
        self.space = space
        self.inputs = inputs
        self.started = started
        known = space.phenotypes.iloc[train]
        names = inputs.neighbours_by if graph else ()
        self.graph = usable(Term.of(known[name], GRAPH_SDS, logged=name == "age") for name in names)
        memberships = centred_memberships(self.graph, space.phenotypes)
        self.ridge = ViewRidge(space.kernels, train, memberships, inputs.groups)

    def train(self, target: Target) -> tuple[RidgeSolution, Link]:
        truth = target.columns
        solution = self.ridge.fit(truth)
        if isinstance(target, Groups):
            return solution, target.calibrate(self.ridge.left_out(truth, solution))
        return solution, Link("identity", 1.0, truth.mean(axis=0))

    def fitted(self, solution: RidgeSolution, link: Link) -> FittedPlus:
        """The same model as weights on features, which can score anyone."""
        ridge = self.ridge
        weights = self.space.weights(ridge.placed(solution.duals), solution.factors[:, 0])
        link = replace(link, intercept=link.intercept - link.slope * ridge.training_mean(solution))
        encoder = replace(self.space.encoder, graph=self.graph)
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
        space = self.space
        cohort = self.inputs.cohort
        added = []
        for part, values, weights in zip(
            space.encoder.parts, space.values, fitted.weights, strict=True
        ):
            slopes = as_blocks(part.view, part.atlas, weights.T, cohort)
            by_piece = []
            for some in pieces(len(subjects), values.shape[1]):
                rows = subjects[some]
                features = part.features(values[rows], space.phenotypes.iloc[rows])
                pairs = zip(as_blocks(part.view, part.atlas, features, cohort), slopes, strict=True)
                by_piece.append(np.stack([one.values @ two.values.T for one, two in pairs], axis=1))
            added.append(np.concat(by_piece))
        return np.concat(added, axis=1)

    def _chosen(self, factors: Array) -> dict[str, float]:
        similarity = factors[:-1] * self.space.similarities
        shares = zip(self.space.views, similarity / (similarity.sum() or 1), strict=True)
        by_view = {f"{view}_share": share for view, share in shares}
        graph = {"graph_memberships": self.ridge.around.shape[1]}
        return {"ridge_penalty": NOISE * factors[-1], **by_view, **graph}
