"""The default model's views: several descriptions of one scan, each from that scan alone.

Most are a windowed matrix logarithm, the mean of log(I + C / RIDGE) over windows of the scan with
correlation matrices C. Like tangent space, this log-Euclidean embedding (Arsigny et al. 2006) evens
out strong and weak patterns, but it needs no reference group.

    pearson          The correlation over the whole scan, after each volume is scaled to length 1.
    slow, fast       The windowed logarithm below and above the scan's median frequency.
    covariance       The same with the regions at their relative amplitudes.
    amplitude        Each region's log SD, less that of the median region.
    autocorrelation  Each region's at lag 1, less the mean over regions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from bids_ecgcn.connectivity.series import blank_missing, compact, valid
from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.pieces import empty_table
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.parallel.compute import Compute

DEGREE_PER_ROOT = 5  # Of the condition number. It leaves errors near float32's own.

WINDOW = 50  # Volumes. One length for everyone keeps the scan's length out of the estimate's bias.
RIDGE = 0.5
REDUNDANT = 0.65  # Band-passed BOLD correlates about this much with itself 2 s later
MOST_MERGED = 8
TINY = 1e-9

OF_EDGES = ("slow", "fast", "covariance", "pearson")  # Their features begin with the upper triangle
OF_REGIONS = ("amplitude", "autocorrelation")
MOST_AMPLITUDE = 2.0  # In log units from the median region
FLAT = 0.05  # Log amplitudes that vary less were z-scored by another tool
SUBJECTS_PER_TASK = 16


def matrix_function(function: Callable[[Array], Array], matrices: Array, margin: float) -> Array:
    """A function of (matrix, row, row) positive semidefinite matrices, by products alone.

    `function` must be smooth above -`margin`. Its Chebyshev approximation is evaluated in baby
    steps and giant steps (Paterson and Stockmeyer 1973). For matrices of 50 rows, that is three
    times as fast as an eigendecomposition.
    """
    size = max(np.sqrt(np.einsum("nij,nij->n", matrices, matrices).max()), margin)
    upper_bound = 2 ** float(np.ceil(2 * np.log2(size)) / 2)  # No eigenvalue is beyond it.
    coefficients = _coefficients(function, upper_bound, margin).astype(matrices.dtype)
    steps = len(coefficients)
    identity = np.eye(matrices.shape[1], dtype=matrices.dtype)
    baby_steps = np.empty((steps + 1, *matrices.shape), matrices.dtype)
    baby_steps[0] = identity
    baby_steps[1] = matrices * (2 / upper_bound) - identity
    twice = 2 * baby_steps[1]
    for n in range(2, steps + 1):
        np.matmul(twice, baby_steps[n - 1], out=baby_steps[n])
        baby_steps[n] -= baby_steps[n - 2]
    terms = np.tensordot(coefficients, baby_steps[:steps], 1)
    twice = 2 * baby_steps[steps]
    for n in range(steps - 1, 1, -1):  # Clenshaw's recurrence, in the giant step
        terms[n - 1] += twice @ terms[n]
        terms[n - 2] -= terms[n]
    return terms[0] + baby_steps[steps] @ terms[1]


@cache
def _coefficients(function: Callable[[Array], Array], upper_bound: float, margin: float) -> Array:
    """(giant step j, baby step i): of T_j(T_steps(x)) T_i(x), for x from -1 to 1."""
    steps = int(np.ceil(np.sqrt(DEGREE_PER_ROOT * np.sqrt(upper_bound / margin) + 6)))
    points = chebpts1(steps**2)
    baby_steps = chebvander(points, steps)
    basis = chebvander(baby_steps[:, steps], steps - 1)[:, :, None] * baby_steps[:, None, :steps]
    found = np.linalg.solve(
        basis.reshape(len(points), -1), function((points + 1) * upper_bound / 2)
    )
    return found.reshape(steps, steps)


def log_correlation(series: Array) -> Array:
    """The mean of log(I + C / RIDGE) over half-overlapping windows of a (volume, region) series.

    C is a window's correlation matrix, after each volume is scaled to length 1 so that a burst of
    motion counts no more than a quiet moment. A missing region's row and column are NaN.
    """
    values, present = compact(series)
    return blank_missing(windowed_log(_downsampled(values.astype(np.float32))), present)


def windowed_log(values: Array) -> Array:
    """`log_correlation` of z-scored (volume, region) values with nothing missing."""
    return mean_log(unit(windows(unit(values, axis=1)), axis=1))


def windows(values: Array) -> Array:
    """(window, volume, region): half-overlapping windows of a series, each centred."""
    length = min(WINDOW, len(values))
    count = 1 + math.ceil(2 * (len(values) - length) / length)
    starts = np.linspace(0, len(values) - length, count).round().astype(int)
    cut = values[starts[:, None] + np.arange(length)]
    return cut - cut.mean(axis=1, keepdims=True)


def mean_log(cut: Array) -> Array:
    """The mean of log(I + X'X / RIDGE) over windows X."""
    # The (volume, volume) products have the same eigenvalues, and stay small with any atlas.
    factors = (matrix_function(_gain, cut @ cut.mT, RIDGE) @ cut).reshape(-1, cut.shape[2])
    return factors.T @ factors / len(cut)


def _gain(eigenvalues: Array) -> Array:
    """The g for which F = g(XX') X has F'F = log(I + X'X / RIDGE)."""
    return np.sqrt(np.log1p(eigenvalues / RIDGE) / eigenvalues)


def matrix_log(matrix: Array) -> Array:
    """log(I + C / RIDGE) of a precomputed correlation matrix, which is all one window."""
    spectrum, vectors = np.linalg.eigh(np.nan_to_num(matrix).astype(float))
    log = vectors * np.log1p(np.maximum(spectrum, 0) / RIDGE) @ vectors.T
    return blank_missing(log, ~np.isnan(matrix.diagonal())).astype(np.float32)


def _downsampled(values: Array) -> Array:
    """Average neighbouring volumes of a fast scan, so that a window spans a like stretch of time.

    The series itself tells how many: its repetition time may be unknown.
    """
    step = 1
    most = min(MOST_MERGED, len(values) // WINDOW)
    least = REDUNDANT * np.vdot(values, values)
    while step < most and np.vdot(values[step + 1 :], values[: -step - 1]) > least:
        step += 1
    return values[: len(values) // step * step].reshape(-1, step, values.shape[1]).mean(axis=1)


def unit(values: Array, axis: int = -1) -> Array:
    """Scaled to length 1 along an axis, unless all zero."""
    lengths = np.sqrt(np.square(values).sum(axis=axis, keepdims=True))
    return values / np.maximum(lengths, TINY)


@dataclass(frozen=True, eq=False)
class Views:
    """Everyone's views, with NaN where missing."""

    tables: Mapping[str, Array]  # By view: (subject, feature)
    # The matrices that group EC is solved on. Their edges are mostly those of a view.
    log_edges: Array
    log_diagonals: Array

    @classmethod
    def of(
        cls,
        series: Sequence[Array],
        ordered: bool,
        compute: Compute,
        precomputed: bool,
        work: WorkFolder,
    ) -> Self:
        """Unless neighbouring rows are `ordered` in time, views that need that are left out."""
        make = _of_matrix if precomputed else partial(_views, ordered=ordered)

        def of_one(own: Array) -> dict[str, Array]:
            """Kept person by person, so that they also serve an analysis of other people."""
            if work.path is None:
                return make(own)
            return work.get(("views", ordered, precomputed, checksum(own)), lambda: make(own))

        first = of_one(series[0])
        tables = {name: empty_table(len(series), len(first[name])) for name in sorted(first)}

        def fill(start: int) -> None:
            for subject in range(start, min(start + SUBJECTS_PER_TASK, len(series))):
                own = of_one(series[subject]) if subject else first
                for name, values in own.items():
                    tables[name][subject] = values

        compute.map(fill, range(0, len(series), SUBJECTS_PER_TASK))
        diagonals = tables.pop("log_diagonals")
        return cls(tables, tables["fast"] if "fast" in tables else tables.pop("logs"), diagonals)

    def __getitem__(self, name: str) -> Array:
        return self.tables[name]

    def logs(self, subjects: Array | slice) -> Array:
        """(subject, region, region) windowed logarithms of some people."""
        edges = Edges(self.log_diagonals.shape[1], directed=False)
        matrices = edges.matrices(self.log_edges[subjects])
        np.einsum("nii->ni", matrices)[:] = self.log_diagonals[subjects]
        return matrices


def _views(series: Array, ordered: bool) -> dict[str, Array]:
    volumes, present = valid(series)
    values = series.compress(volumes, axis=0).compress(present, axis=1).astype(float)
    values -= values.mean(axis=0)
    spreads = np.sqrt(np.einsum("tr,tr->r", values, values) / len(values))
    amplitude = np.clip(
        np.log(spreads) - np.median(np.log(spreads)), -MOST_AMPLITUDE, MOST_AMPLITUDE
    )
    timeline = np.full((len(series), len(spreads)), np.nan, np.float32)  # Gaps stay as rows of NaN
    timeline[volumes] = values / spreads
    timeline = _downsampled_with_gaps(timeline) if ordered else timeline
    kept = ~np.isnan(timeline[:, 0])
    values = timeline[kept]
    # Each volume has length 1, so that a burst of motion counts no more than a quiet moment.
    even = unit(values, axis=1)
    even = unit(even - even.mean(axis=0), axis=0)
    weighted = windows(unit(values * np.exp(amplitude, dtype=np.float32), axis=1))
    found = {
        "pearson": even.T @ even,
        "covariance": mean_log(weighted * (len(spreads) / WINDOW) ** 0.5),
        "amplitude": amplitude if amplitude.std() >= FLAT else amplitude * np.nan,
    }
    if ordered:
        slow = _low_pass(timeline, kept)
        found["slow"] = windowed_log(slow)
        found["fast"] = windowed_log(values - slow)
        found["autocorrelation"] = _autocorrelation(even, kept)
    else:
        found["logs"] = windowed_log(values)
    found["log_diagonals"] = found["fast" if ordered else "logs"].diagonal()
    return {name: _features(name, each, present) for name, each in found.items()}


def _of_matrix(matrix: Array) -> dict[str, Array]:
    """A precomputed correlation matrix has no frequencies and no amplitudes."""
    log = matrix_log(matrix)
    everywhere = np.ones(len(matrix), bool)
    # The logarithm's diagonal follows the length of the scan, which is unknown.
    found = {"pearson": matrix, "covariance": log * (1 - np.eye(len(log))), "logs": log}
    found["log_diagonals"] = log.diagonal()
    return {name: _features(name, each, everywhere) for name, each in found.items()}


def _features(name: str, values: Array, present: Array) -> Array:
    """A view of the `present` regions as a vector over all regions or edges, NaN elsewhere."""
    full = values
    if not present.all():
        full = np.full((len(present),) * values.ndim, np.nan, np.float32)
        full[np.ix_(*[present] * values.ndim)] = values
    if full.ndim == 1:
        return full
    if name == "covariance":
        return with_diagonal(full)
    return Edges(len(present), directed=False).vectorize(full)


def with_diagonal(matrix: Array) -> Array:
    """The upper triangle, then the diagonal. An edge stands for two cells, so it weighs more."""
    edges = Edges(len(matrix), directed=False).vectorize(matrix)
    return np.append(edges, matrix.diagonal() * 0.5**0.5)


def _downsampled_with_gaps(timeline: Array) -> Array:
    """`_downsampled` for a series whose gaps are rows of NaN."""
    kept = ~np.isnan(timeline[:, 0])
    values = timeline if kept.all() else np.where(kept[:, None], timeline, 0)
    step = 1
    most = min(MOST_MERGED, kept.sum() // WINDOW)
    while step < most:
        lag = step + 1
        pairs = (kept[lag:] & kept[:-lag]).sum()
        if np.vdot(values[lag:], values[:-lag]) <= REDUNDANT * pairs * timeline.shape[1]:
            break
        step = lag
    if step == 1:
        return timeline
    starts = np.arange(0, len(timeline), step)
    counts = np.add.reduceat(kept.astype(np.float32), starts)[:, None]
    return np.add.reduceat(values, starts) / np.where(counts > 0, counts, np.nan)


def _low_pass(timeline: Array, kept: Array) -> Array:
    """The kept volumes, low-pass filtered at the median frequency, which halves the power.

    The series itself says where to split, as its repetition time may be unknown.
    """
    values = timeline[kept]
    place = np.interp(np.arange(len(timeline)), np.flatnonzero(kept), np.arange(len(values)))
    share = (place % 1).astype(np.float32)[:, None]  # Gaps are bridged by straight lines
    bridged = values[place.astype(int)] * (1 - share) + values[np.ceil(place).astype(int)] * share
    spectrum = np.fft.rfft(bridged, axis=0)
    power = np.square(np.abs(spectrum)).sum(axis=1).cumsum()
    spectrum[np.searchsorted(power, power[-1] / 2) + 1 :] = 0
    return np.fft.irfft(spectrum, len(timeline), axis=0)[kept]


def _autocorrelation(values: Array, kept: Array) -> Array:
    """Each region's at lag 1, less the person's mean, which follows the scanner and the filter."""
    pairs = np.flatnonzero(np.diff(np.flatnonzero(kept)) == 1)
    if not len(pairs):
        return np.full(values.shape[1], np.nan)
    lagged = (unit(values[pairs], axis=0) * unit(values[pairs + 1], axis=0)).sum(axis=0)
    return lagged - lagged.mean()
