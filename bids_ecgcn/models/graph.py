"""The population graph (Eq. 2) and its Laplacian."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_ecgcn.data import Array
from bids_ecgcn.settings.model import ModelSettings

DEFAULT_TERMS = ("age", "sex")
COLLAPSED = 1e-6  # A median kernel value below this leaves little but nearest neighbours
NEGLIGIBLE = 1e-12  # Smaller entries would become float32 subnormals, which are very slow


@dataclass(frozen=True, eq=False)
class Graph:
    weights: Array  # (subject, subject), with a zero diagonal
    sigma: float
    notes: tuple[str, ...]

    def laplacian(self) -> Array:
        """The normalised Laplacian, rescaled to eigenvalues in [-1, 1].

        An isolated subject exchanges nothing with the others, and is scored on their own features.
        """
        degrees = self.weights.sum(axis=1)
        factors = np.where(degrees > 0, degrees, np.inf) ** -0.5
        identity = np.eye(len(degrees))
        laplacian = identity - factors[:, None] * self.weights * factors
        rescaled = 2 * laplacian / np.linalg.eigvalsh(laplacian)[-1] - identity
        return np.where(np.abs(rescaled) < NEGLIGIBLE, 0, rescaled).astype(np.float32)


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
            # Rounding keeps 10.1 - 8.1 from falling just under a gap of 2.
            agreement += np.abs(values[:, None] - values).round(9) < gap
        else:
            codes = pd.factorize(column)[0]
            agreement += (codes[:, None] == codes) & (codes >= 0)
    return agreement


def population_graph(features: Array, agreement: Array, settings: ModelSettings) -> Graph:
    """Eq. 2 from (subject, feature) values."""
    distances = _distances(features.astype(float), settings.distance)
    others = ~np.eye(len(features), dtype=bool)
    sigma = distances[others].mean() if isinstance(settings.sigma, str) else settings.sigma
    kernel = np.exp(-((distances / (sigma or 1)) ** 2) / 2)
    weights = kernel * agreement * others
    notes = []
    if np.median(kernel[others]) < COLLAPSED:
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
    squares = np.diag(products)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))
