"""Everyone's symmetric (region, region) matrices, as the solver of Eq. 1 multiplies by them.

Their arrays are numpy's or torch's, so only operations that the two share are used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bids_ecgcn.connectivity.series import compact
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.parallel.compute import Compute


@dataclass(frozen=True, eq=False)
class Whole:
    matrices: Any  # (subject, region, region)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrices), self.matrices.shape[2]

    def moved(self, put: Callable[[Array], Any]) -> Self:
        return replace(self, matrices=put(self.matrices))

    def squares(self) -> Array:
        """(region, region), summed over the subjects."""
        return np.einsum("nij,nij->ij", self.matrices, self.matrices, dtype=float)

    def rows(self, regions: Array) -> Any:
        return self.matrices[:, regions]

    def times(self, values: Any, subjects: slice) -> Any:
        """Of those subjects' (subject, target, region) values."""
        return values @ self.matrices[subjects]

    def resolvent(self, rho: float, scale: float, xp: Any, compute: Compute) -> Self:
        """scale x rho (G + rho I)^-1"""
        result, diagonal = xp.empty_like(self.matrices), np.arange(self.shape[1])

        def fill(some: slice) -> None:
            shifted = self.matrices[some] / rho
            shifted[:, diagonal, diagonal] += 1
            result[some] = scale * xp.linalg.inv(shifted)

        compute.map(fill, pieces(len(result), len(diagonal) ** 2))
        return replace(self, matrices=result)


@dataclass(frozen=True, eq=False)
class Factored:
    """diagonal x I + scale x F'F. With far fewer volumes than regions, it saves time and room."""

    factors: Any  # (subject, volume, region)
    scale: float = 1.0
    diagonal: float = 0.0

    @classmethod
    def of(cls, series: Sequence[Array], dtype: type) -> Self:
        """Correlations. A missing region's variance is 0, which changes no solution."""
        factors: Array = np.zeros((len(series), max(map(len, series)), series[0].shape[1]), dtype)
        for own, each in zip(factors, series, strict=True):
            values = compact(each)[0]
            own[: len(values)] = values / np.sqrt(len(values))
        return cls(factors)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factors), self.factors.shape[2]

    def moved(self, put: Callable[[Array], Any]) -> Self:
        return replace(self, factors=put(self.factors))

    def squares(self) -> Array:
        total = np.zeros((self.shape[1],) * 2)
        for own in self.factors:
            total += np.square(own.T @ own)
        return total

    def rows(self, regions: Array) -> Any:
        rows = self.factors[:, :, regions].mT @ self.factors
        rows *= self.scale
        rows[:, np.arange(len(regions)), regions] += self.diagonal
        return rows

    def times(self, values: Any, subjects: slice) -> Any:
        factors = self.factors[subjects]
        result = (self.scale * (values @ factors.mT)) @ factors
        result += self.diagonal * values
        return result

    def resolvent(self, rho: float, scale: float, xp: Any, compute: Compute) -> Self:
        """By Woodbury's identity."""
        result, diagonal = xp.empty_like(self.factors), np.arange(self.factors.shape[1])

        def fill(some: slice) -> None:
            inner = self.factors[some] @ self.factors[some].mT
            inner[:, diagonal, diagonal] += rho
            result[some] = xp.linalg.inv(xp.linalg.cholesky(inner)) @ self.factors[some]

        compute.map(fill, pieces(len(result), len(diagonal) * self.shape[1]))
        return type(self)(result, -scale, scale)


Grams = Whole | Factored


def worth_factoring(volumes: int, regions: int) -> bool:
    return 2 * volumes < regions
