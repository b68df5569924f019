"""The paper's classifier: the population graph (Eq. 2), and a Chebyshev GCN on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd
from scipy.sparse.linalg import eigsh

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import SINGLE_FROM_SUBJECTS, largest, pieces
from bids_ecgcn.models.base import Fit, Inputs, Memory, Sizes, Split, map_training_sets
from bids_ecgcn.models.features import FeatureModel, Features, Learnt, nothing_selected
from bids_ecgcn.models.selection import LassoSelection, best_candidate, narrowed, select, select_all
from bids_ecgcn.settings.model import ModelSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.chebyshev import Perceptron

DEFAULT_TERMS = ("age", "sex")
COLLAPSED = 1e-6  # A median kernel value below this leaves little but nearest neighbours
LANCZOS_SUBJECTS = 500  # From here on, finding all eigenvalues costs more than finding one
SHOWN = 5  # Neighbours of each subject in the outputs
NEGLIGIBLE = 1e-12  # Smaller entries would become float32 subnormals, which are very slow

GRID = {"chebyshev_order": (2, 3, 4), "dropout": (0.3, 0.5), "learning_rate": (0.01, 0.05)}
BATCH_VALUES = 2**20  # Networks are trained together while their arrays stay in cache


@dataclass(frozen=True, eq=False)
class Graph:
    weights: Array  # (subject, subject), with a zero diagonal
    sigma: float
    notes: tuple[str, ...]

    def strongest_edges(self) -> Array:
        """Rows of (subject, neighbour, weight): each subject's few strongest, if above zero."""
        by_piece = (self.weights[some] for some in pieces(*self.weights.shape))
        nearest = np.concat([largest(rows, SHOWN) for rows in by_piece])
        own = np.indices(nearest.shape)[0].ravel()
        other = nearest.ravel()
        edges = np.column_stack([own, other, self.weights[own, other]])
        return edges[edges[:, 2] > 0]

    def laplacian(self) -> Array:
        """The normalised Laplacian, rescaled to eigenvalues in [-1, 1].

        An isolated subject exchanges nothing with the others, and is scored on their own features.
        """
        degrees = self.weights.sum(axis=1)
        factors = np.where(degrees > 0, degrees, np.inf) ** -0.5
        laplacian = self.weights * -factors
        laplacian *= factors[:, None]
        np.fill_diagonal(laplacian, 1)
        laplacian *= 2 / _largest_eigenvalue(laplacian)
        np.einsum("ii->i", laplacian)[:] -= 1
        rescaled = laplacian.astype(np.float32, copy=False)
        rescaled[np.abs(rescaled) < NEGLIGIBLE] = 0
        return rescaled


def _largest_eigenvalue(matrix: Array) -> float:
    if len(matrix) < LANCZOS_SUBJECTS:
        return np.linalg.eigvalsh(matrix)[-1]
    start = np.random.default_rng(0).normal(size=len(matrix)).astype(matrix.dtype)
    return eigsh(matrix, 1, which="LA", v0=start, tol=1e-5, return_eigenvectors=False, rng=0)[0]


def phenotype_agreement(
    phenotypes: pd.DataFrame, terms: Sequence[str], settings: ModelSettings
) -> Array:
    """The sum in Eq. 2: on how many terms two subjects are alike. With no terms, all ones.

    A missing value is like nobody's.
    """
    agreement = np.full((len(phenotypes),) * 2, 0 if terms else 1, np.float32)
    for term in terms:
        column = phenotypes[term]
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(float)
            gap = settings.gaps.get(term.casefold(), column.std() / 4)
            # The margin keeps 10.1 - 8.1 from falling just under a gap of 2.
            for some in pieces(len(values), len(values)):
                agreement[some] += np.abs(values[some, None] - values) < gap - 5e-10
        else:
            codes = pd.factorize(column)[0]
            agreement += (codes[:, None] == codes) & (codes >= 0)
    return agreement


def population_graph(features: Array, agreement: Array, settings: ModelSettings) -> Graph:
    """Eq. 2 from (subject, feature) values."""
    precision = float if len(features) <= SINGLE_FROM_SUBJECTS else np.float32
    # One (subject, subject) array serves throughout: for thousands of subjects it is the largest.
    weights = _distances(features.astype(precision), settings.distance)
    subjects = len(features)
    np.fill_diagonal(weights, 0)
    pairs = subjects * (subjects - 1)
    sigma = (
        float(weights.sum(dtype=float)) / pairs
        if isinstance(settings.sigma, str)
        else settings.sigma
    )
    np.square(weights, out=weights)
    weights /= -2 * (sigma or 1) ** 2
    np.exp(weights, out=weights)
    collapsed = np.count_nonzero(weights < COLLAPSED) > pairs / 2
    weights *= agreement
    np.fill_diagonal(weights, 0)
    notes = []
    if collapsed:
        notes.append(
            f"The imaging kernel collapsed: most weights are under {COLLAPSED:g}, so the graph "
            "joins little but nearest neighbours. --sigma mean avoids this."
        )
    if isolated := int((weights.sum(axis=1) == 0).sum()):
        notes.append(f"Subjects with no neighbour, scored on their own features: {isolated}.")
    return Graph(weights, float(sigma), tuple(notes))


def _distances(features: Array, kind: str) -> Array:
    if kind == "correlation":
        centred = features - features.mean(axis=1, keepdims=True)
        unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), NEGLIGIBLE)
        return 1 - unit @ unit.T
    products = features @ features.T
    squares = products.diagonal().copy()
    products *= -2
    products += squares
    products += squares[:, None]
    return np.sqrt(np.maximum(products, 0, out=products), out=products)


@dataclass(frozen=True, eq=False)
class _Task:
    """One network to train, on the graph of `subjects`."""

    features: Features
    selection: LassoSelection
    subjects: Array
    split: Split  # Its indices are positions in `subjects`
    settings: ModelSettings

    @property
    def padded(self) -> int:
        """A width that depends on this task alone, so that its company cannot change its sums."""
        width = len(self.selection.columns)
        return -(-width // 32) * 32 if width <= 256 else width


@dataclass(frozen=True, eq=False)
class _NetworkRule:
    columns: Array
    scale: float
    perceptron: "Perceptron"

    def __call__(self, values: Array) -> Array:
        return self.perceptron(values[:, self.columns] / self.scale)


class Mlp(FeatureModel):
    """The GCN's network without a graph: a perceptron over each subject's own features."""

    part = "mlp"
    is_network = True
    graph: ClassVar[bool] = False

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        plain = super().memory(sizes, inputs)
        graph = 6 * sizes.square if self.graph else 0
        if self.lasso:
            return replace(plain, worker=max(plain.worker, graph))
        features = sizes.table(self.measure is not None and MEASURES[self.measure].directed)
        # Every fold's features wait for their batch.
        shared = plain.shared + sizes.folds * features
        return replace(plain, worker=max(plain.worker, 9 * features + graph), shared=shared)

    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        return self._tune_and_train(inputs, self._tasks(inputs, features, splits, narrow=False))

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        """The networks of different training sets train together too."""
        features_for = self.features(inputs)

        def prepare(splits: Sequence[Split]) -> list[_Task]:
            features = features_for(splits[0].train)
            return self._tasks(inputs, features, splits, self.lasso)

        tasks = map_training_sets(inputs, splits, prepare, "Selecting features")
        return [fit for fit, _ in self._tune_and_train(inputs, tasks)]

    def _tasks(
        self, inputs: Inputs, features: Features, splits: Sequence[Split], narrow: bool
    ) -> list[_Task]:
        everyone = np.arange(len(inputs))
        choose = select if self.lasso else select_all
        selections = [choose(inputs, features, split) for split in splits]
        if narrow:
            features, selections = narrowed(features, selections)
        return [
            _Task(features, selection, everyone, split, inputs.settings)
            for selection, split in zip(selections, splits, strict=True)
        ]

    def _tune_and_train(self, inputs: Inputs, tasks: list[_Task]) -> list[Learnt]:
        if inputs.settings.grid_search:
            tasks = [self._tuned(inputs, task) for task in tasks]
        return self._train(inputs, tasks)

    def _tuned(self, inputs: Inputs, task: _Task) -> _Task:
        """Search the grid on graphs of training subjects, selecting inside each inner fold."""
        if not (inner := task.selection.inner):
            return task
        grid = {k: v for k, v in GRID.items() if self.graph or k != "chebyshev_order"}
        points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        candidates = [replace(task.settings, **point) for point in points]  # type: ignore[arg-type]
        target = task.split.target
        seed = task.split.seed
        trials = [
            _Task(
                task.features,
                LassoSelection(columns),
                task.split.train,
                Split(fit, target[fit], seed, explain=False),
                settings,
            )
            for fit, _, columns in inner
            for settings in candidates
        ]
        scores = iter([fit.scores for fit, _ in self._train(inputs, trials)])
        best = best_candidate(
            [[next(scores)[check] for _ in candidates] for _, check, _ in inner],
            [target[check] for _, check, _ in inner],
        )
        return replace(task, settings=candidates[best])

    def _train(self, inputs: Inputs, tasks: list[_Task]) -> list[Learnt]:
        from bids_ecgcn.models.nets.training import single_threaded

        agreement = None
        if self.graph:
            agreement = phenotype_agreement(inputs.cohort.phenotypes, inputs.terms, inputs.settings)
        device = inputs.compute.device
        batches = _batches(tasks)
        with single_threaded():
            results = inputs.compute.map(
                lambda each: _fit_batch(each[1], agreement, device, each[0] == 0),
                list(enumerate(batches)),
                "Training networks",
                portable=True,
            )
        fits = {
            task: fit
            for batch, result in zip(batches, results, strict=True)
            for task, fit in zip(batch, result, strict=True)
        }
        return [fits[task] for task in tasks]


class GCN(Mlp):
    part = "gcn"
    graph = True

    @property
    def transductive(self) -> bool:
        return True


def _batches(tasks: list[_Task]) -> list[list[_Task]]:
    alike = defaultdict(list)
    for task in tasks:
        alike[task.padded, len(task.subjects), task.settings].append(task)
    batches = []
    for (padded, subjects, settings), members in alike.items():
        terms = settings.chebyshev_order + 1
        values = (
            subjects * (padded + subjects + terms * settings.hidden)
            + 4 * padded * terms * settings.hidden
        )
        size = max(1, BATCH_VALUES // values)
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def _among(agreement: Array, subjects: Array) -> Array:
    return agreement if len(subjects) == len(agreement) else agreement[np.ix_(subjects, subjects)]


def _fit_batch(
    tasks: list[_Task], agreement: Array | None, device: str, keep_first_graph: bool
) -> list[Learnt]:
    from bids_ecgcn.models.nets import chebyshev

    subjects = len(tasks[0].subjects)
    padded = tasks[0].padded
    settings = tasks[0].settings
    if not padded:
        return [nothing_selected(subjects, task.split) for task in tasks]
    values = [task.features.values.take(task.selection.columns, 1)[task.subjects] for task in tasks]
    # One factor for all features keeps their relative sizes, and so their relevance, comparable.
    scales = [each[task.split.train].std() or 1 for each, task in zip(values, tasks, strict=True)]
    graphs = [
        population_graph(each, _among(agreement, task.subjects), settings)
        for each, task in zip(values, tasks, strict=True)
        if agreement is not None
    ]
    results = chebyshev.train(
        [each / scale for each, scale in zip(values, scales, strict=True)],
        [graph.laplacian() for graph in graphs] or None,
        [task.split for task in tasks],
        padded,
        settings,
        device,
    )
    learnt: list[Learnt] = []
    for n, (task, result) in enumerate(zip(tasks, results, strict=True)):
        chosen = task.selection.chosen | ({"sigma": graphs[n].sigma} if graphs else {})
        chosen |= {name: getattr(settings, name) for name in GRID if settings.grid_search}
        if result.directions:
            chosen["graph_directions"] = result.directions
        explanation = None
        if task.split.explain and result.gradients is not None:
            explanation = task.selection.explain(
                result.gradients / scales[n], task.features, task.split
            )
        shown = graphs and keep_first_graph and n == 0 and task.split.explain
        fit = Fit(
            result.scores,
            chosen,
            graphs[n].notes if graphs else (),
            explanation,
            result.losses,
            result.train_seconds,
            result.test_seconds,
            graphs[n].strongest_edges() if shown else None,
        )
        rule = result.perceptron and _NetworkRule(
            task.selection.columns, scales[n], result.perceptron
        )
        learnt.append((fit, rule))
    return learnt
