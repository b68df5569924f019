"""A smooth function of many small symmetric matrices, by matrix products alone.

It is a Chebyshev polynomial, taken in baby steps and giant steps (Paterson and Stockmeyer 1973).
For matrices of 50 rows that is three times as fast as finding their eigenvectors.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from bids_ecgcn.core.data import Array

DEGREE_PER_ROOT = 5  # Of the condition number. It leaves errors near float32's own.


def applied(function: Callable[[Array], Array], matrices: Array, margin: float) -> Array:
    """Of (matrix, row, row) with no negative eigenvalue. `function` is smooth above -`margin`."""
    size = max(np.sqrt(np.einsum("nij,nij->n", matrices, matrices).max()), margin)
    reach = 2 ** float(np.ceil(2 * np.log2(size)) / 2)  # No eigenvalue is beyond it.
    coefficients = _coefficients(function, reach, margin).astype(matrices.dtype)
    steps, identity = len(coefficients), np.eye(matrices.shape[1], dtype=matrices.dtype)
    babies = np.empty((steps + 1, *matrices.shape), matrices.dtype)
    babies[0], babies[1] = identity, matrices * (2 / reach) - identity
    twice = 2 * babies[1]
    for n in range(2, steps + 1):
        np.matmul(twice, babies[n - 1], out=babies[n])
        babies[n] -= babies[n - 2]
    terms, twice = np.tensordot(coefficients, babies[:steps], 1), 2 * babies[steps]
    for n in range(steps - 1, 1, -1):  # Clenshaw's recurrence, in the giant step
        terms[n - 1] += twice @ terms[n]
        terms[n - 2] -= terms[n]
    return terms[0] + babies[steps] @ terms[1]


@cache
def _coefficients(function: Callable[[Array], Array], reach: float, margin: float) -> Array:
    """(giant step j, baby step i): of T_j(T_steps(x)) T_i(x), for x from -1 to 1."""
    steps = int(np.ceil(np.sqrt(DEGREE_PER_ROOT * np.sqrt(reach / margin) + 6)))
    points = chebpts1(steps**2)
    babies = chebvander(points, steps)
    basis = chebvander(babies[:, steps], steps - 1)[:, :, None] * babies[:, None, :steps]
    found = np.linalg.solve(basis.reshape(len(points), -1), function((points + 1) * reach / 2))
    return found.reshape(steps, steps)
