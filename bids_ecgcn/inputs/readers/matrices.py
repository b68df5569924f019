"""Turn a ready-made matrix into Pearson's r, or say why it is no set of correlations.

What a matrix holds is taken from its format, then from its file's name, and only then from its
values. The participant level records the answer as `InputMatrix`, and all later steps go by that.
"""

import re

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.readers.arrays import Kind, is_symmetric, is_triangle
from bids_ecgcn.inputs.readers.plausibility import check_mean_correlation

ROUNDING = 2e-3  # Of values that were saved with three decimals
MOST_ZEROS = 0.2
LEAST_CAPPED = 2.0  # Tools that cap Fisher's z of 1 leave at least this on the diagonal
# Rounding to two decimals gives a correlation matrix eigenvalues down to this, times the root of
# its size.
LEAST_EIGENVALUE = -0.01
FEWEST_FOR_PARTIAL = 15  # Regions. With fewer, Pearson's r can have the same spectrum.

# Words in a file's name that state another measure
_OTHER_MEASURES = {
    "partial|par[ct]?corr|(?<![a-z])pcorr?(?![a-z])": "partial correlations",
    "tangent": "a tangent embedding",
    "precision": "a precision matrix",
    "spearman|kendall": "rank correlations",
}
_FISHER = re.compile(r"(?<!no)(?<!no[-_])fisher", re.IGNORECASE)


def correlations(values: Array, name: str, stated: Kind | None = None) -> tuple[Array, Kind]:
    """Pearson's r with a unit diagonal and NaN for missing regions, and what the file held.

    `stated` is what the file's format says that it holds.
    """
    if values.shape[0] != values.shape[1]:
        raise refusal(name, "has {} rows and {} columns".format(*values.shape))
    edges = np.where(np.eye(len(values), dtype=bool), np.nan, values)
    signal = np.isfinite(edges) & (edges != 0)
    if is_triangle(signal):
        edges = np.where(signal, edges, edges.T)
        signal |= signal.T
    present = signal.any(axis=0)
    block = np.ix_(present, present)
    own = edges[block]
    np.fill_diagonal(own, 0)
    if not np.isfinite(own).all():
        raise refusal(name, "has empty or infinite cells between regions that have data")
    if not is_symmetric(own):
        raise refusal(name, "is not symmetric, so it may hold regression or semipartial weights")
    if (own == 0).sum() - len(own) > MOST_ZEROS * own.size:
        raise refusal(name, "has so many zeros that it must be thresholded")
    result = np.full(values.shape, np.nan)
    if not present.any():
        return result, stated or Kind.PEARSON
    kind = stated or _kind(own, values.diagonal()[present], name)
    own = _as_correlations(np.tanh(own) if kind is Kind.FISHER_Z else own)
    if not stated and "pearson" not in name.lower():
        _check_name(own, name)
    _check_values(own, name)
    result[block] = own
    return result, kind


def refusal(name: str, fault: str) -> InputError:
    return InputError(
        f"The matrix in {name} {fault}. Give whole Pearson correlations, their Fisher's z, or the "
        "series."
    )


def _kind(edges: Array, diagonal: Array, name: str) -> Kind:
    return Kind.FISHER_Z if _is_fisher_z(edges, diagonal, name) else Kind.PEARSON


def _is_fisher_z(edges: Array, diagonal: Array, name: str) -> bool:
    beyond = np.abs(edges).max() > 1 + ROUNDING
    if np.allclose(diagonal, 1, 0, ROUNDING):
        return bool(beyond)
    # Fisher's z of 1 is infinite, or about 18 after rounding error, or capped.
    capped = np.ptp(np.nan_to_num(diagonal, posinf=0)) < ROUNDING and diagonal[0] > LEAST_CAPPED
    if capped or np.isposinf(diagonal).any() or ((diagonal > 17) & (diagonal < 19)).all():
        return True
    if np.nan_to_num(diagonal).any():
        raise refusal(name, "has a diagonal of neither 1, 0 nor infinity, as covariances do")
    if beyond or _FISHER.search(name):
        return True
    # The diagonal was blanked. Read as correlations, Fisher's z nearly always are impossible ones.
    return not _is_possible(np.linalg.eigvalsh(_as_correlations(edges)))


def _check_name(matrix: Array, name: str) -> None:
    for words, measure in _OTHER_MEASURES.items():
        if re.search(words, name, re.IGNORECASE):
            raise refusal(name, f"holds {measure}, by its name")
    if "ndmg" in name.lower() and (matrix >= 0).all():
        raise refusal(name, "holds absolute correlations, as ndmg writes them")


def _check_values(matrix: Array, name: str) -> None:
    spectrum = np.linalg.eigvalsh(matrix)
    if _is_partial(spectrum):
        raise refusal(name, "holds partial correlations, by its eigenvalues")
    if not _is_possible(spectrum):
        raise refusal(name, "is no set of correlations, and may be thresholded or absolute")
    check_mean_correlation(name, matrix.mean(), len(matrix))


def _as_correlations(edges: Array) -> Array:
    result = np.clip((edges + edges.T) / 2, -1, 1)
    np.fill_diagonal(result, 1)
    return result


def _rounding_error(spectrum: Array) -> float:
    return float(-LEAST_EIGENVALUE * np.sqrt(len(spectrum)))


def _is_possible(spectrum: Array) -> bool:
    """Whether a matrix is positive semi-definite to within rounding, as correlations are."""
    return bool(spectrum[0] > -_rounding_error(spectrum))


def _is_partial(spectrum: Array) -> bool:
    """Whether the eigenvalues are those of partial correlations.

    Those are 2I less a precision matrix that is scaled to a unit diagonal. So their spectrum is the
    mirror image of a correlation matrix's: it ends at 2, and its long tail points down.
    """
    if len(spectrum) < FEWEST_FOR_PARTIAL:
        return False
    skew = np.sum((spectrum - 1) ** 3)
    return bool(spectrum[-1] < 2 + _rounding_error(spectrum) and skew < 0)
