"""Correlation that a few bad volumes cannot dominate: a mean of matrix logarithms over windows."""

import numpy as np

from bids_ecgcn.connectivity.matrix_function import applied
from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.core.data import Array, is_ready_made

WINDOW = 50  # Volumes. One length for everyone keeps the scan's length out of the estimate's bias.
RIDGE = 0.5
REDUNDANT = 0.65  # Band-passed BOLD correlates about this much with itself 2 s later
MOST_MERGED = 8
TINY = 1e-9


def log_correlation(series: Array) -> Array:
    """The mean of log(I + C / RIDGE) over half-overlapping windows of a (volume, region) series.

    C is a window's correlation matrix, after each volume is scaled to length 1 so that a burst of
    motion counts no more than a quiet moment. A missing region's row and column are NaN.
    """
    if is_ready_made(series):
        return matrix_log(series)
    values, present = compact(series)
    return blank_missing(windowed_log(_merged(values.astype(np.float32))), present)


def windowed_log(values: Array) -> Array:
    """The same for z-scored values with nothing missing."""
    return mean_log(unit(windows(unit(values, axis=1)), axis=1))


def windows(values: Array) -> Array:
    """(window, volume, region), each centred."""
    length = min(WINDOW, len(values))
    count = 1 + -(-2 * (len(values) - length) // length)
    starts = np.linspace(0, len(values) - length, count).round().astype(int)
    cut = values[starts[:, None] + np.arange(length)]
    return cut - cut.mean(axis=1, keepdims=True)


def mean_log(cut: Array) -> Array:
    """The mean of log(I + X'X / RIDGE) over windows X."""
    # The (volume, volume) products have the same eigenvalues, and stay small with any atlas.
    factors = (applied(_gain, cut @ cut.mT, RIDGE) @ cut).reshape(-1, cut.shape[2])
    return factors.T @ factors / len(cut)


def _gain(eigenvalues: Array) -> Array:
    return np.sqrt(np.log1p(eigenvalues / RIDGE) / eigenvalues)


def matrix_log(matrix: Array) -> Array:
    """log(I + C / RIDGE) of a ready-made correlation matrix, which is all one window."""
    spectrum, vectors = np.linalg.eigh(np.nan_to_num(matrix).astype(float))
    log = vectors * np.log1p(np.maximum(spectrum, 0) / RIDGE) @ vectors.T
    return blank_missing(log, ~np.isnan(matrix.diagonal())).astype(np.float32)


def _merged(values: Array) -> Array:
    """Average neighbouring volumes of a fast scan, so that a window spans a like stretch of time.

    The series itself tells how many: its repetition time may be unknown.
    """
    step, most = 1, min(MOST_MERGED, len(values) // WINDOW)
    least = REDUNDANT * np.vdot(values, values)
    while step < most and np.vdot(values[step + 1 :], values[: -step - 1]) > least:
        step += 1
    return values[: len(values) // step * step].reshape(-1, step, values.shape[1]).mean(axis=1)


def unit(values: Array, axis: int = -1) -> Array:
    """Scaled to length 1 along an axis, unless all zero."""
    lengths = np.sqrt(np.square(values).sum(axis=axis, keepdims=True))
    return values / np.maximum(lengths, TINY)
