"""A large population graph by its leading eigenvectors, where those say nearly all.

Everybody has thousands of neighbours there, so the rescaled Laplacian is nearly a multiple of the
identity but for a few directions. A convolution then costs the subjects times those directions.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor

from bids_ecgcn.core.data import Array

FEWEST_SUBJECTS = 2000  # Smaller graphs are always used whole
RANKS = (128, 256, 512)
SPREAD = 0.004  # The most that the other eigenvalues may differ from their mean, as an SD
PASSES = 3


@dataclass(frozen=True, eq=False)
class LowRank:
    """One graph's T_k = rest[k] I + vectors @ diag(gains[:, k]) @ vectors.T, for k from 1."""

    vectors: Tensor  # (subject, direction)
    gains: Tensor  # (direction, order)
    rest: Tensor  # (order,)

    @classmethod
    def of(cls, laplacian: Array, order: int, device: str) -> Self | None:
        """None for a small graph, and for one that few directions do not describe."""
        subjects = len(laplacian)
        if subjects <= FEWEST_SUBJECTS or not order:
            return None
        trace, squares = (
            laplacian.trace(dtype=float),
            np.vecdot(laplacian, laplacian).sum(dtype=float),
        )
        for rank in (each for each in RANKS if 4 * each < subjects):
            values, vectors = _leading(laplacian, np.float32(trace / subjects), rank)
            rest = (trace - values.sum()) / (subjects - rank)
            # All that is left out, also where the directions are not quite eigenvectors
            if (squares - values @ values) / (subjects - rank) - rest**2 < SPREAD**2:
                of_rest = chebvander(rest, order)[0, 1:]
                parts = vectors, chebvander(values, order)[:, 1:] - of_rest, of_rest
                return cls(
                    *(torch.tensor(each, dtype=torch.float32, device=device) for each in parts)
                )
        return None

    def mix(self, values: Tensor) -> Tensor:
        """The sum of T_k x_k, for (1, subject, order, output) values."""
        along = (self.vectors.T @ values[0].flatten(1)).unflatten(1, values.shape[2:])
        mixed = self.vectors @ (self.gains[..., None] * along).sum(dim=1)
        return (self.rest[:, None] * values).sum(dim=2) + mixed

    def polynomials(self) -> list[Tensor]:
        """Each T_k as (1, subject, subject)."""
        terms = [(self.vectors * gains) @ self.vectors.T for gains in self.gains.T]
        for term, rest in zip(terms, self.rest, strict=True):
            term.diagonal().add_(rest)
        return [term[None] for term in terms]


def _leading(matrix: Array, centre: np.float32, rank: int) -> tuple[Array, Array]:
    """The eigenvalues furthest from `centre`, with their vectors (Halko et al. 2011)."""
    basis = np.random.default_rng(0).standard_normal((len(matrix), rank), np.float32)
    for _ in range(PASSES):
        basis = np.linalg.qr(matrix @ basis - centre * basis).Q
    values, turn = np.linalg.eigh((basis.T @ (matrix @ basis)).astype(float))
    return values, basis @ turn
