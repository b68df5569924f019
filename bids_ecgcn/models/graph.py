"""The population graph (Eq. 2) and its Laplacian."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse.linalg import eigsh

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import SINGLE_FROM_SUBJECTS, largest, pieces
from bids_ecgcn.settings.model import ModelSettings

DEFAULT_TERMS = ("age", "sex")
COLLAPSED = 1e-6  # A median kernel value below this leaves little but nearest neighbours
LANCZOS_SUBJECTS = 500  # From here on, finding all eigenvalues costs more than finding one
SHOWN = 5  # Neighbours of each subject in the outputs
NEGLIGIBLE = 1e-12  # Smaller entries would become float32 subnormals, which are very slow


@dataclass(frozen=True, eq=False)
class Graph:
    weights: Array  # (subject, subject), with a zero diagonal
    sigma: float
    notes: tuple[str, ...]

    def strongest_edges(self) -> Array:
        """Rows of (subject, neighbour, weight): each subject's few strongest, if above zero."""
        by_piece = (self.weights[some] for some in pieces(*self.weights.shape))
        nearest = np.concat([largest(rows, SHOWN) for rows in by_piece])
        own, other = np.indices(nearest.shape)[0].ravel(), nearest.ravel()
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
    weights, subjects = _distances(features.astype(precision), settings.distance), len(features)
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
