"""ecgcn-plus as a `Model`: its training on a split, and its permutations."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from bids_ecgcn.core.cache import CACHE_MB, checksum
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import evenly_spaced, pieces
from bids_ecgcn.core.target import Groups, Link
from bids_ecgcn.models.base import (
    Explanation,
    Fit,
    Fitted,
    Inputs,
    Memory,
    Model,
    Result,
    Sizes,
    Split,
    map_training_sets,
)
from bids_ecgcn.models.plus.borrowing import Borrowing, Trust, decisions_of
from bids_ecgcn.models.plus.encoder import GROUP_SAMPLE, PRIOR, ViewKernels, as_blocks, raw_views
from bids_ecgcn.models.plus.fitted import FittedPlus, Head
from bids_ecgcn.models.plus.graph import PhenotypeGraph
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS, NOISE, RidgeSolution, ViewRidge
from bids_ecgcn.models.plus.sparse import ScreenedScore
from bids_ecgcn.parallel.compute import Compute

LANDMARKS = 1000  # The hidden layer sees the principal components of so many training subjects
COLUMNS_AT_ONCE = 250  # Of permuted outcomes


@dataclass(frozen=True)
class Plus(Model):
    """Without its `hidden` layer it is `multiview+ridge`. The other fields give the ablations."""

    hidden: bool = True
    graph: bool = True
    ec: bool = True
    borrows: bool = True  # Whatever models its `Inputs` have borrowed

    takes_features = True
    has_fixed_graph_network = True

    @property
    def is_network(self) -> bool:  # type: ignore[override]
        return self.hidden

    @property
    def permutes_cheaply(self) -> bool:  # type: ignore[override]
        return not self.hidden

    @property
    def explains(self) -> str:
        return "pearson"

    @property
    def uses_ec(self) -> bool:
        return self.ec

    @property
    def parts(self) -> tuple[str, ...]:
        optional = {
            "plus-hidden": self.hidden,
            "plus-nograph": not self.graph,
            "plus-noec": not self.ec,
        }
        return ("plus", "plus-tangent", *(part for part, applies in optional.items() if applies))

    def blocks(self, inputs: Inputs) -> list[Block]:
        _, raw = raw_views(inputs, np.arange(len(inputs)), inputs.compute)
        raw = [each for each in raw if self.ec or each.view != "ec"]
        return [block for each in raw for block in as_blocks(*each, inputs.cohort)]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        table = sum(sizes.table(atlas=n) for n in range(len(sizes.regions)))
        square = sizes.square
        sample = min(sizes.subjects, GROUP_SAMPLE)
        group_ec = 3 * sizes.stack * sample / sizes.subjects
        views = len(PRIOR) * square + 2 * table
        earlier = min(CACHE_MB, sizes.folds * views)
        adapting = square * min(1, ADAPTING_SUBJECTS / sizes.subjects) ** 2
        kernels = 3.5 * square + (len(PRIOR) + 7) * adapting
        if sizes.permutations or (sizes.permutations is None and adapting == square):
            kernels += 2 * len(PRIOR) * square
        worker = max(sizes.solver(sample), table / 2, kernels)
        return Memory(worker, earlier + max(group_ec, views), {"views": 4 * table})

    def fit(self, inputs: Inputs, split: Split) -> FittedPlus | Borrowing:
        def work(shared: TrainingSet, splits: Sequence[Split]) -> list[FittedPlus | Borrowing]:
            trained = shared.train(split)
            return [shared.with_loans(shared.fitted(trained), trained)]

        return self._map(inputs, [split], work)[0]

    def training_scores(self, inputs: Inputs, fitted: Fitted) -> Array:
        if not (isinstance(fitted, FittedPlus) and self.ec):
            return fitted.predict(inputs)
        _, raw = raw_views(inputs, np.arange(len(inputs)), inputs.compute)  # Still in the cache
        phenotypes = inputs.cohort.phenotypes
        pairs = zip(fitted.encoder.parts, raw, strict=True)
        features = [part.features(each.values, phenotypes) for part, each in pairs]
        return fitted.link(fitted.forward(features, phenotypes))

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        return self._map(inputs, splits, lambda each, own: list(map(each.fit_and_score, own)))

    def held_out_scores(self, inputs: Inputs, splits: Sequence[Split]) -> list[Array]:
        if self.hidden:
            return super().held_out_scores(inputs, splits)
        return self._map(inputs, splits, TrainingSet.held_out_scores)

    def view_kernels(self, inputs: Inputs, split: Split, compute: Compute) -> ViewKernels:
        basis = split.train if split.basis is None else split.basis
        centred_on = split.train if _needs_all_subjects(inputs) else basis

        def make() -> ViewKernels:
            encoder, raw = raw_views(inputs, basis, compute)
            return ViewKernels.of(encoder, raw, inputs, centred_on, compute)

        key = ("view kernels", checksum(basis, centred_on), inputs.checksum)
        views = inputs.cache.get(key, make)
        return views if self.ec else views.without_ec()

    def _map(
        self,
        inputs: Inputs,
        splits: Sequence[Split],
        work: Callable[["TrainingSet", Sequence[Split]], list[Result]],
    ) -> list[Result]:
        """A result per split. What training sets share is made first, by all workers."""
        for people in inputs.by_atlas:
            people.views(inputs.cohort.gaps_known)
        for loan in inputs.borrowed:
            loan.decisions(inputs)

        def on_one_set(own: Sequence[Split]) -> list[Result]:
            return work(TrainingSet(self, inputs, own[0]), own)

        by_basis = defaultdict(list)
        for split in splits:
            by_basis[None if split.basis is None else split.basis.tobytes()].append(split)
        results: dict[Split, Result] = {}
        for shared, own in by_basis.items():
            if shared is not None or len(own) == 1:  # Else each task has a basis of its own.
                self.view_kernels(inputs, own[0], inputs.compute)
            with self._one_thread_for_torch():
                found = map_training_sets(inputs, own, on_one_set, "Fitting", divisible=False)
            results |= zip(own, found, strict=True)
        return [results[split] for split in splits]

    def _one_thread_for_torch(self) -> AbstractContextManager[None]:
        if not self.hidden:
            return nullcontext()
        from bids_ecgcn.models.nets.training import single_threaded  # torch is slow to import

        return single_threaded()


def _needs_all_subjects(inputs: Inputs) -> bool:
    """Site effects, covariates' slopes and the SDs of own measures are poorly known from half."""
    return bool(inputs.settings.adjusted_for or inputs.cohort.features)


@dataclass(frozen=True, eq=False)
class DualForm:
    """A trained model, with its weights as sums over the training subjects' features."""

    duals: Array  # (subject, projection)
    factors: Array  # (view, projection)
    screened: ScreenedScore | None
    projections: Array  # Everyone's (subject, projection)
    head: Head
    link: Link
    chosen: dict[str, float]
    losses: Array | None = None
    trust: Trust | None = None
    borrowed: Array | float = 0  # Everyone's (subject, 1) offset, which adds to the head's output


class TrainingSet:
    """One set of training subjects, which all permutations of their labels share."""

    def __init__(self, model: Plus, inputs: Inputs, split: Split) -> None:
        self.started = time.perf_counter()
        self.model = model
        self.inputs = inputs
        self.views = model.view_kernels(inputs, split, Compute())
        phenotypes = inputs.cohort.phenotypes
        names = list(inputs.neighbours_by) if model.graph else []
        self.graph = PhenotypeGraph.fit(phenotypes[names].iloc[split.train])
        self.ridge = ViewRidge(
            self.views.kernels,
            split.train,
            self.graph.memberships(phenotypes),
            self.graph.neighbourhoods(phenotypes),
            inputs.groups,
        )
        self.loans = inputs.borrowed if model.borrows else ()

    def _borrowed(self, truths: Array) -> tuple[Trust | None, Array]:
        """The trust in the loans for each column of outcomes, and everyone's offsets."""
        memberships = self.ridge.memberships
        if not self.loans:
            return None, np.zeros((len(memberships), 1))
        train = self.ridge.train
        decisions = decisions_of(self.loans, self.inputs)
        families = self.ridge.groups.max() + 1
        trust = Trust.fit(self.loans, decisions[train], memberships[train], truths, families)
        return trust, trust.offset(decisions, memberships)

    def train(self, split: Split) -> DualForm:
        """Any borrowed models, then the ridge, then the screened score, then the hidden layer."""
        target = split.target
        trust, borrowed = self._borrowed(target.columns)
        truth = target.columns - borrowed[split.train]
        columns = truth.shape[1]
        ridge = self.ridge
        solution = ridge.fit(truth)
        left_out = ridge.left_out(truth, solution)
        duals, factors = ridge.expanded(solution)
        shifts = np.pad(solution.shifts, ((0, 0), (0, duals.shape[1] - columns)))
        projections = self.views.projections(duals, factors)

        screened = ScreenedScore.fit(self.views, ridge, truth, left_out)
        if screened:
            duals, shifts, projections, left_out = (
                screened.ridge_share * each for each in (duals, shifts, projections, left_out)
            )
            shifts[:, :columns] += screened.shifts
            projections[:, :columns] += screened.decisions
            left_out += screened.left_out

        head = Head.linear(self.graph, shifts, -ridge.centres(projections), columns)
        link = Link("identity", 1.0, truth.mean(axis=0))
        if isinstance(target, Groups):
            link = target.calibrate(left_out + borrowed[split.train])
        chosen = self._chosen(solution.factors[:, 0], screened) | _trusted(trust)
        linear = DualForm(duals, factors, screened, projections, head, link, chosen)
        linear = replace(linear, trust=trust, borrowed=borrowed)
        if not self.model.hidden:
            return linear
        return self._with_hidden(linear, solution, truth, left_out, split)

    def _with_hidden(
        self, linear: DualForm, solution: RidgeSolution, truth: Array, left_out: Array, split: Split
    ) -> DualForm:
        from bids_ecgcn.models.plus.network import HiddenLayer  # torch is slow to import

        train = split.train
        landmarks = evenly_spaced(len(train), LANDMARKS)
        products = self.ridge.mixed(solution.factors).take(train[landmarks], axis=1)
        memberships = self.ridge.memberships[train]
        layer = HiddenLayer.fit(
            products[train], landmarks, memberships, truth, left_out, split.seed
        )
        duals = np.zeros((len(products), len(layer.bias)))
        duals[train[landmarks]] = layer.duals
        factors = np.tile(solution.factors[:-2, :1], len(layer.bias))
        head = Head(
            self.graph,
            np.hstack([linear.head.shifts, layer.shifts]),
            np.append(linear.head.bias, layer.bias),
            layer.from_decisions,
            layer.output,
            layer.output_bias,
        )
        return replace(
            linear,
            duals=np.hstack([linear.duals, duals]),
            factors=np.hstack([linear.factors, factors]),
            projections=np.hstack([linear.projections, products @ layer.duals]),
            head=head,
            losses=layer.losses,
        )

    def fitted(self, trained: DualForm) -> FittedPlus:
        """The same model as weights on features, which can score anyone."""
        weights = self.views.weights(trained.duals, trained.factors)
        for part, added in trained.screened.weights.items() if trained.screened else ():
            weights[part][:, : trained.head.columns] += added
        return FittedPlus(self.views.encoder, weights, trained.head, trained.link)

    def with_loans(self, own: FittedPlus, trained: DualForm) -> FittedPlus | Borrowing:
        return Borrowing(own, self.loans, trained.trust.offset) if trained.trust else own

    def fit_and_score(self, split: Split) -> Fit:
        trained = self.train(split)
        finished = time.perf_counter()
        decisions = trained.head(trained.projections, self.views.phenotypes)
        fit = Fit(
            trained.link(decisions + trained.borrowed),
            trained.chosen,
            losses=trained.losses,
            train_seconds=finished - self.started,
            test_seconds=time.perf_counter() - finished,
        )
        if not split.explain:
            return fit
        fitted = self.fitted(trained)
        gradients = self.with_loans(fitted, trained).gradients(self.inputs, trained.projections)
        edges = fitted.edges(self.inputs)
        explanation = Explanation.of(gradients, edges, np.arange(edges.count), split)
        parts = self._by_block(fitted, trained.projections, split.held_out(len(self.inputs)))
        return replace(fit, explanation=replace(explanation, parts=parts))

    def held_out_scores(self, splits: Sequence[Split]) -> list[Array]:
        """The linear path, with the trust, the kernels' weights and the ridge fitted for each.

        The screened score is left out. Under permuted labels it seldom joins, and then it is
        as likely to lower a held-out result as to raise it.
        """
        ridge = self.ridge
        target = splits[0].target
        scores = []
        held_out = splits[0].held_out(len(self.inputs))
        columns = target.columns.shape[1]
        size = max(1, COLUMNS_AT_ONCE // columns)
        for start in range(0, len(splits), size):
            truths = np.stack([split.target.columns for split in splits[start : start + size]], 1)
            side_by_side = truths.reshape(len(truths), -1)
            _, borrowed = self._borrowed(side_by_side)
            solution = ridge.fit_each(side_by_side - borrowed[ridge.train], columns)
            decisions = ridge.decisions(solution, held_out) + borrowed[held_out]
            decisions = decisions.reshape(len(held_out), -1, columns).swapaxes(0, 1)
            if columns == 1:  # A link is monotone, so it changes no AUC and no r.
                scores += list(decisions[..., 0])
                continue
            unseen = ridge.left_out(side_by_side, solution).reshape(truths.shape)
            links = Link.fit_each(target.curve, unseen.swapaxes(0, 1), truths.swapaxes(0, 1))
            scores += [link(each) for link, each in zip(links, decisions, strict=True)]
        return scores

    def _by_block(self, fitted: FittedPlus, projections: Array, subjects: Array) -> Array:
        """(subject, block, column): gradient times input, for each of `Plus.blocks`."""
        views = self.views
        cohort = self.inputs.cohort
        jacobian = fitted.head.jacobian(projections[subjects], views.phenotypes.iloc[subjects])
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
        return np.concat(added, axis=1) @ jacobian.mT

    def _chosen(self, factors: Array, screened: ScreenedScore | None) -> dict[str, float]:
        """What training settled, for folds.tsv."""
        similarity = factors[:-2] * self.views.similarities
        shares = zip(self.views.views, similarity / (similarity.sum() or 1), strict=True)
        weights = screened.weights.values() if screened else ()
        return {
            "ridge_penalty": NOISE * factors[-1],
            **{f"{view}_share": share for view, share in shares},
            "graph_memberships": self.ridge.memberships.shape[1],
            "graph_neighbourhoods": len(self.graph.used),
            "screened_features": sum(each.any(axis=1).sum() for each in weights),
        }


def _trusted(trust: Trust | None) -> dict[str, float]:
    """How far each borrowed model was trusted, for borrowed.tsv."""
    if trust is None:
        return {}
    found = {"trust": trust.probability, "weight": trust.correlations}
    return {
        f"borrowed_{n + 1}_{name}": values[n, 0]
        for n in range(len(trust.probability))
        for name, values in found.items()
    }
