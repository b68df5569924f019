"""The classifier of Jun et al. (2020): a graph convolutional network on a population graph.

The graph's nodes are the subjects, held-out ones among them, and each carries its selected edges x
as features. Two subjects are joined by the weight (Eq. 2)

    W[i, j] = exp(-distance(x_i, x_j)^2 / (2 sigma^2)) x (the phenotypes in which they are alike).

Each split has its own selection, graph and network, which `nets/chebyshev.py` defines. Only the
training subjects' outcomes enter the loss. The same network without a graph is the model `mlp`.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.sparse.linalg import eigsh

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import SINGLE_FROM_SUBJECTS, largest, pieces
from bids_ecgcn.models.base import Fit, Inputs, Memory, Sizes, Split
from bids_ecgcn.models.features import Features, Learnt
from bids_ecgcn.models.selection import LassoSelection, NetworkOnSelection, best_candidate
from bids_ecgcn.settings.model import ModelSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.chebyshev import TrainedNetwork

DEFAULT_TERMS = ("age", "sex")
COLLAPSED = 1e-6  # A median kernel value below this leaves little but nearest neighbours
LANCZOS_SUBJECTS = 500  # From here on, finding all eigenvalues costs more than finding one
SHOWN = 5  # Neighbours of each subject in the outputs
NEGLIGIBLE = 1e-12  # Smaller entries would become float32 subnormals, which are very slow

GRID = {"chebyshev_order": (2, 3, 4), "dropout": (0.3, 0.5), "learning_rate": (0.01, 0.05)}


@dataclass(frozen=True, eq=False)
class Graph:
    """A population graph, with any warnings about it for the report."""

    weights: Array  # (subject, subject), with a zero diagonal
    sigma: float
    notes: tuple[str, ...]

    def strongest_edges(self) -> Array:
        """Rows of (subject, neighbour, weight): each subject's few strongest, if above zero."""
        rows = pieces(*self.weights.shape)
        nearest = np.concat([largest(self.weights[some], SHOWN) for some in rows])
        own = np.indices(nearest.shape)[0].ravel()
        other = nearest.ravel()
        edges = np.column_stack([own, other, self.weights[own, other]])
        return edges[edges[:, 2] > 0]

    def laplacian(self) -> Array:
        """2 L / lambda_max - I, whose eigenvalues lie in [-1, 1], for L = I - D^-1/2 W D^-1/2.

        An isolated subject exchanges nothing with the others, and is scored on their own features.
        """
        degrees = self.weights.sum(axis=1)
        factors = np.where(degrees > 0, degrees, np.inf) ** -0.5
        laplacian = self.weights * -factors
        laplacian *= factors[:, None]
        np.fill_diagonal(laplacian, 1)
        laplacian *= 2 / _largest_eigenvalue(laplacian)
        laplacian[np.diag_indices_from(laplacian)] -= 1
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
    sigma = settings.sigma
    if isinstance(sigma, str):  # The mean distance
        sigma = float(weights.sum(dtype=float)) / pairs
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
    isolated = np.count_nonzero(weights.sum(axis=1) == 0)
    if isolated:
        notes.append(f"Subjects with no neighbour, scored on their own features: {isolated}.")
    return Graph(weights, float(sigma), tuple(notes))


def _distances(features: Array, kind: str) -> Array:
    """(subject, subject). SciPy's `cdist` is far slower for thousands of features."""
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
class _NetworkRule:
    """A trained network as a function from `Features.values` to scores."""

    trained: "TrainedNetwork"
    columns: Array  # Those that were selected
    scale: float  # One for all features, which keeps their sizes, and so relevance, comparable

    def __call__(self, values: Array) -> Array:
        return self.trained.scores(values.take(self.columns, axis=1) / self.scale)


class Mlp(NetworkOnSelection):
    """The GCN's network without a graph: a perceptron over each subject's own features."""

    part = "mlp"
    has_graph: ClassVar[bool] = False

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        plain = super().memory(sizes, inputs)
        graph = 6 * sizes.square if self.has_graph else 0
        if self.lasso:  # The network's few features are little beside all of them
            return replace(plain, worker=plain.worker + graph)
        features = sizes.table(self.measure is not None and MEASURES[self.measure].directed)
        return replace(plain, worker=max(plain.worker, 10 * features + graph))

    def learn_one(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> Learnt:
        from bids_ecgcn.models.nets.chebyshev import LowRank

        settings: ModelSettings = inputs.settings
        if settings.grid_search and selection.inner:
            settings = self._tuned(inputs, features, selection, split)
        everyone = np.arange(len(inputs))
        values = features.values.take(selection.columns, axis=1)
        graph = self._graph(inputs, values, everyone)
        laplacian = graph.laplacian() if graph else None
        rule = _train(values, selection.columns, laplacian, split, settings, inputs.compute.device)
        trained = rule.trained
        start = time.perf_counter()
        scores = rule(features.values)
        test_seconds = time.perf_counter() - start

        chosen = selection.chosen
        if graph:
            chosen["sigma"] = graph.sigma
        if settings.grid_search:
            chosen |= {name: getattr(settings, name) for name in self._searched}
        if isinstance(trained.graph, LowRank):
            chosen["graph_directions"] = len(trained.graph.values)
        fit = Fit(
            scores,
            chosen,
            graph.notes if graph else (),
            losses=trained.history.losses,
            train_seconds=trained.history.seconds,
            test_seconds=test_seconds,
        )
        if not split.explain:
            return fit, None
        if graph:
            fit = replace(fit, graph=graph.strongest_edges())
        del graph  # Its weights make room for the polynomials that the gradients need
        gradients = trained.gradients(values / rule.scale) / rule.scale
        fit = replace(fit, explanation=selection.explain(gradients, features, split))
        return fit, None if self.has_graph else rule

    def _graph(self, inputs: Inputs, values: Array, subjects: Array) -> Graph | None:
        """Of `subjects`, from their (subject, selected feature) values."""
        if not self.has_graph:
            return None
        phenotypes = inputs.cohort.phenotypes
        agreement = phenotype_agreement(phenotypes, inputs.terms, inputs.settings)
        if len(subjects) < len(agreement):
            agreement = agreement[np.ix_(subjects, subjects)]
        return population_graph(values, agreement, inputs.settings)

    @property
    def _searched(self) -> list[str]:
        return [name for name in GRID if self.has_graph or name != "chebyshev_order"]

    def _tuned(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> ModelSettings:
        """A grid search over the inner folds, on graphs of the training subjects alone."""
        names = self._searched
        candidates = []
        for point in product(*(GRID[name] for name in names)):
            changes: dict[str, Any] = dict(zip(names, point, strict=True))
            candidates.append(replace(inputs.settings, **changes))
        training = features.values[split.train]
        scores = []
        for fit, check, columns in selection.inner:
            if not len(columns):
                scores.append([split.target[fit].guess(len(check))] * len(candidates))
                continue
            values = training.take(columns, axis=1)
            graph = self._graph(inputs, values, split.train)
            laplacian = graph.laplacian() if graph else None
            inner = Split(fit, split.target[fit], split.seed)
            rules = (
                _train(values, columns, laplacian, inner, settings, inputs.compute.device)
                for settings in candidates
            )
            scores.append([rule(training)[check] for rule in rules])
        truths = [split.target[check] for _, check, _ in selection.inner]
        return candidates[best_candidate(scores, truths)]


class GCN(Mlp):
    """The network on the population graph, which makes it transductive."""

    part = "gcn"
    has_graph = True

    @property
    def transductive(self) -> bool:
        return True


def _train(
    values: Array,
    columns: Array,
    laplacian: Array | None,
    split: Split,
    settings: ModelSettings,
    device: str,
) -> _NetworkRule:
    """`values` are (node, feature): the selected `columns` of `Features.values`."""
    from bids_ecgcn.models.nets.chebyshev import TrainedNetwork

    scale = values[split.train].std() or 1
    trained = TrainedNetwork.fit(values / scale, laplacian, split, settings, device)
    return _NetworkRule(trained, columns, scale)
