"""ecgcn-plus as a model: nothing is fitted on the people whom a split tests."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.link import Link
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.models.base import Explanation, Fit, Model, Result, Split, map_training_sets
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus import ec
from bids_ecgcn.models.plus.fitted import FittedPlus, as_blocks
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS, NOISE, Solution, ViewRidge
from bids_ecgcn.models.plus.space import PRIOR, Space
from bids_ecgcn.models.sizes import MB, Memory, Sizes
from bids_ecgcn.models.terms import Term, centred_memberships, usable
from bids_ecgcn.parallel.compute import Compute

NEIGHBOURS_BY = ("site", "age")  # Unless --phenotypes says otherwise
GRAPH_SDS = 2  # Numbers further from their mean are no less alike
COLUMNS_AT_ONCE = 250  # Of permuted outcomes
KEPT_MB = 200  # Of spaces, for the permutations and the explanations to use again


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
        space = self.space(inputs, np.arange(len(inputs)), inputs.compute)
        pairs = zip(space.encoder.parts, space.values, strict=True)
        return [
            block
            for part, values in pairs
            for block in as_blocks(part.view, part.atlas, values, inputs.cohort)
        ]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        table, square = sum(sizes.table(atlas=n) for n in range(len(sizes.regions))), sizes.square
        sample = min(sizes.subjects, ec.SUBJECTS)
        group_ec = 3 * sizes.stack * sample / sizes.subjects if self.ec else 0
        space = len(PRIOR) * square + table
        earlier = min(KEPT_MB, sizes.folds * space)
        adapting = square * min(1, ADAPTING_SUBJECTS / sizes.subjects) ** 2
        kernels = 2.5 * square + (len(PRIOR) + 6) * adapting
        if sizes.permutations or (sizes.permutations is None and adapting == square):
            kernels += 2 * len(PRIOR) * square
        worker = max(sizes.solver(sample), table / 2, kernels)
        return Memory(worker, earlier + max(group_ec, space), {"views": 4 * table})

    def fit(self, inputs: Inputs, split: Split) -> FittedPlus:
        def work(shared: TrainingSet, splits: Sequence[Split]) -> list[FittedPlus]:
            return [shared.fitted(*shared.train(split.target))]

        return self._map(inputs, [split], work, whole=True)[0]

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        explain = any(split.explain for split in splits)
        return self._map(inputs, splits, lambda each, own: list(map(each.outcome, own)), explain)

    def held_out_scores(self, inputs: Inputs, splits: Sequence[Split]) -> list[Array]:
        return self._map(inputs, splits, TrainingSet.held_out_scores, whole=False)

    def space(self, inputs: Inputs, basis: Array, compute: Compute, whole: bool = True) -> Space:
        """Earlier spaces are kept while they take little room, at the last by their kernels alone.

        Those serve unless the `whole` space is asked for.
        """
        kept, key = inputs.prepared, (self.ec, basis.tobytes())
        if (space := kept.get(key)) and (space.values or not whole):
            return space
        if _own_mb(kept) > KEPT_MB:
            kept.update({name: replace(each, values=()) for name, each in list(kept.items())})
        if _own_mb(kept) > KEPT_MB:
            kept.clear()
        space = kept[key] = Space.of(inputs, basis, self.ec, compute)
        return space

    def _map(
        self,
        inputs: Inputs,
        splits: Sequence[Split],
        work: Callable[["TrainingSet", Sequence[Split]], list[Result]],
        whole: bool,
    ) -> list[Result]:
        """A result per split. All workers first make a space that several training sets share."""
        for people in inputs.by_atlas:
            people.views(inputs.cohort.gaps_known)

        def on_one_set(own: Sequence[Split]) -> list[Result]:
            started = time.perf_counter()
            space = self.space(inputs, basis_of(own[0], inputs), Compute(), whole)
            return work(TrainingSet(space, inputs, own[0].train, self.graph, started), own)

        by_basis: dict[bytes, list[Split]] = defaultdict(list)
        for split in splits:
            alone = split.common is None and len(splits) > 1
            by_basis[b"" if alone else basis_of(split, inputs).tobytes()].append(split)
        results: dict[Split, Result] = {}
        for shared, own in by_basis.items():
            if shared:
                self.space(inputs, basis_of(own[0], inputs), inputs.compute, whole)
            found = map_training_sets(inputs, own, on_one_set, "Fitting ecgcn-plus", False)
            results |= zip(own, found, strict=True)
        return [results[split] for split in splits]


def basis_of(split: Split, inputs: Inputs) -> Array:
    """Who settles the space. Adjustments and the user's own measures need all that there are."""
    if split.common is None or inputs.settings.adjusted_for or inputs.cohort.features:
        return split.train
    return split.common


def _own_mb(spaces: Mapping[Hashable, Space]) -> float:
    """The other views' values are not a space's own."""
    total = 0
    for space in list(spaces.values()):
        pairs = zip(space.encoder.parts, space.values, strict=False)
        total += space.kernels.nbytes + sum(own.nbytes for part, own in pairs if part.view == "ec")
    return total / MB


class TrainingSet:
    """The work that needs no labels, which all permutations of them share."""

    def __init__(
        self, space: Space, inputs: Inputs, train: Array, graph: bool, started: float
    ) -> None:
        self.space, self.inputs, self.started = space, inputs, started
        known, names = space.phenotypes.iloc[train], inputs.neighbours_by if graph else ()
        self.graph = usable(Term.of(known[name], GRAPH_SDS, logged=name == "age") for name in names)
        memberships = centred_memberships(self.graph, space.phenotypes)
        self.ridge = ViewRidge(space.kernels, train, memberships, inputs.groups)

    def train(self, target: Target) -> tuple[Solution, Link]:
        truth = target.columns
        solution = self.ridge.fit(truth)
        if isinstance(target, Groups):
            return solution, target.calibrate(self.ridge.left_out(truth, solution))
        return solution, Link("identity", 1.0, truth.mean(axis=0))

    def fitted(self, solution: Solution, link: Link) -> FittedPlus:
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
        gradients, edges = fitted.gradients(self.inputs, decisions), fitted.edges(self.inputs)
        explanation = Explanation.of(gradients, edges, np.arange(edges.count), split)
        parts = self._by_block(fitted, split.held_out(len(self.inputs)))
        return replace(fit, explanation=replace(explanation, parts=parts))

    def held_out_scores(self, splits: Sequence[Split]) -> list[Array]:
        """The views' weights, the ridge and the graph are all fitted anew for each outcome."""
        ridge, target, scores = self.ridge, splits[0].target, []
        held_out, columns = splits[0].held_out(len(self.inputs)), target.columns.shape[1]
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
        space, cohort, added = self.space, self.inputs.cohort, []
        for part, values, weights in zip(
            space.encoder.parts, space.values, fitted.weights, strict=True
        ):
            slopes, by_piece = as_blocks(part.view, part.atlas, weights.T, cohort), []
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
