"""Ready-made connectivity matrices: tell one from a series, and recover its correlations."""

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError

PEARSON, FISHER_Z = "Pearson's r", "Fisher's z"
ROUNDING = 2e-3  # Of values that were saved with three decimals
MOST_ZEROS = 0.2
LEAST_CAPPED = 2.0  # Tools that cap Fisher's z of 1 leave at least this on the diagonal
# Rounding to two decimals gives a correlation matrix eigenvalues down to this, times the root of
# its size.
LEAST_EIGENVALUE = -0.01


def is_matrix(values: Array) -> bool:
    """Square, and symmetric, a triangle or with a constant diagonal, as no series is."""
    if values.shape[0] != values.shape[1] or len(values) < 3:
        return False
    values = np.where(np.isfinite(values), values, 0)
    used = values.any(axis=0) | values.any(axis=1)
    diagonal = values.diagonal()[used]
    constant = len(diagonal) > 2 and np.allclose(diagonal, diagonal[0], 1e-6, 0)
    return bool(used.any() and (constant or _is_triangle(values != 0) or _is_symmetric(values)))


def correlations(values: Array, name: str) -> tuple[Array, str]:
    """With ones on the diagonal and NaN for missing regions; and what the file held."""
    if values.shape[0] != values.shape[1]:
        raise _refusal(name, "has {} rows and {} columns".format(*values.shape))
    edges = np.where(np.eye(len(values), dtype=bool), np.nan, values)
    signal = np.isfinite(edges) & (edges != 0)
    if _is_triangle(signal):
        edges = np.where(signal, edges, edges.T)
        signal |= signal.T
    present = signal.any(axis=0)
    block = np.ix_(present, present)
    own = edges[block]
    np.fill_diagonal(own, 0)
    if not np.isfinite(own).all():
        raise _refusal(name, "has empty or infinite cells between regions that have data")
    if not _is_symmetric(own):
        raise _refusal(name, "is not symmetric")
    if (own == 0).sum() - len(own) > MOST_ZEROS * own.size:
        raise _refusal(name, "has so many zeros that it must be thresholded")
    result, is_z = np.full(values.shape, np.nan), False
    if present.any():
        is_z = _is_fisher_z(own, values.diagonal()[present], name)
        own = _as_correlations(np.tanh(own) if is_z else own)
        if not _is_possible(own):
            raise _refusal(name, "is no set of correlations, and may be thresholded or partial")
        result[block] = own
    return result, FISHER_Z if is_z else PEARSON


def _is_fisher_z(edges: Array, diagonal: Array, name: str) -> bool:
    beyond = np.abs(edges).max() > 1 + ROUNDING
    if np.allclose(diagonal, 1, 0, ROUNDING):
        return bool(beyond)
    # Fisher's z of 1 is infinite, or about 18 after rounding error, or capped.
    capped = np.ptp(np.nan_to_num(diagonal, posinf=0)) < ROUNDING and diagonal[0] > LEAST_CAPPED
    if capped or np.isposinf(diagonal).any() or ((diagonal > 17) & (diagonal < 19)).all():
        return True
    if np.nan_to_num(diagonal).any():
        raise _refusal(name, "has a diagonal of neither 1, 0 nor infinity, as covariances do")
    # The diagonal was blanked. Read as correlations, Fisher's z nearly always are impossible ones.
    return bool(beyond) or not _is_possible(_as_correlations(edges))


def _as_correlations(edges: Array) -> Array:
    result = np.clip((edges + edges.T) / 2, -1, 1)
    np.fill_diagonal(result, 1)
    return result


def _is_possible(matrix: Array) -> bool:
    return bool(np.linalg.eigvalsh(matrix)[0] > LEAST_EIGENVALUE * np.sqrt(len(matrix)))


def _is_triangle(filled: Array) -> bool:
    return not (np.tril(filled, -1).any() and np.triu(filled, 1).any())


def _is_symmetric(values: Array) -> bool:
    spread = np.abs(values - values.mean()).mean() if values.size else 0
    return bool(np.abs(values - values.T).max(initial=0) <= 0.01 * spread)


def _refusal(name: str, fault: str) -> InputError:
    return InputError(
        f"The matrix in {name} {fault}. Give whole Pearson correlations, their Fisher's z, or the "
        "series."
    )
