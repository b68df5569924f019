"""Censor, band-pass and remove confounds, as one orthogonal projection of the kept volumes.

The band is spanned by the discrete cosines of the run. They are sampled at the kept volumes only,
so a censored value is never read and nothing is interpolated. The result is the part of the series
that lies in this span and is orthogonal to an intercept, a trend, the slower cosines and the
confounds. No step can therefore bring back what another removed (Lindquist et al. 2019).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.fft import dct, idct

from bids_ecgcn.core.data import Array

# A wave with less than this share of its energy in kept volumes lies in a gap: it cannot be
# estimated, and counts as no degree of freedom.
MIN_OBSERVED_ENERGY = 0.05
RANK_TOLERANCE = 1e-7
# A leading volume is not in a steady state when it is this far above the run's median.
BRIGHT_DEVIATIONS = 10
BRIGHT_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Cosines:
    """Some rows and columns of the orthonormal DCT-II basis, as a (time, order) matrix."""

    times: Array
    orders: Array
    length: int

    def matrix(self) -> Array:
        angles = np.outer(self.times + 0.5, self.orders * (np.pi / self.length))
        return np.sqrt(2 / self.length) * np.cos(angles)

    def amplitudes(self, series: Array) -> Array:
        """`matrix().T @ series`, without forming the matrix."""
        whole = np.zeros((self.length, series.shape[1]))
        whole[self.times] = series
        return dct(whole, axis=0, norm="ortho")[self.orders]

    def series(self, amplitudes: Array) -> Array:
        """`matrix() @ amplitudes`, without forming the matrix."""
        spectra = np.zeros((self.length, amplitudes.shape[1]))
        spectra[self.orders] = amplitudes
        return idct(spectra, axis=0, norm="ortho")[self.times]


@dataclass(frozen=True, eq=False)
class Passband:
    """An orthonormal basis B of the band's cosines at the kept volumes, with the drift removed.

    This is symmetric (Löwdin) orthogonalisation, B = C (C.T C)^(-1/2). The cosines are orthonormal
    over the whole run, so with gaps and drift C.T C = I - `lost.T @ lost`. Only those few
    directions need scaling, and B itself is never formed.
    """

    cosines: Cosines
    drift: Array
    lost: Array  # (direction, order)
    gains: Array  # (direction, 1)
    rank: int

    @classmethod
    def of(cls, cosines: Cosines, drift: Array) -> Self:
        gaps = replace(cosines, times=np.setdiff1d(np.arange(cosines.length), cosines.times))
        lost = np.vstack([cosines.amplitudes(drift).T, gaps.matrix()])
        if len(lost) > len(cosines.orders):
            lost = np.asarray(np.linalg.qr(lost, mode="r"))
        shares, mixes = np.linalg.eigh(lost @ lost.T)
        observed = 1 - shares > MIN_OBSERVED_ENERGY
        sizes = np.sqrt(1 - shares[observed])
        gains = -1 / np.maximum(shares, MIN_OBSERVED_ENERGY)  # Removes a direction
        gains[observed] = 1 / (sizes * (1 + sizes))  # Brings it to unit length
        rank = len(cosines.orders) - int((~observed).sum())
        return cls(cosines, drift, mixes.T @ lost, gains[:, None], rank)

    def coordinates(self, series: Array) -> Array:
        """`B.T @ series`."""
        return self._scaled(self.cosines.amplitudes(_without(self.drift, series)))

    def series(self, coordinates: Array) -> Array:
        """`B @ coordinates`."""
        return _without(self.drift, self.cosines.series(self._scaled(coordinates)))

    def _scaled(self, values: Array) -> Array:
        return values + self.lost.T @ (self.gains * (self.lost @ values))


@dataclass(frozen=True, eq=False)
class Cleaner:
    """The projection for one run."""

    kept: Array  # (volume,)
    band: Passband | None  # None: no upper edge
    nuisance: Array  # Orthonormal columns, in the band's coordinates if there is one
    available: int  # Degrees of freedom that the band and the censoring leave
    dof: int  # Those that the confounds then leave

    def clean(self, series: Array) -> Array:
        """Denoise (volume, region), in its own units. Dropped volumes become NaN."""
        values = series[self.kept] - series[self.kept].mean(axis=0)
        if self.band:
            values = self.band.series(_without(self.nuisance, self.band.coordinates(values)))
        else:
            values = _without(self.nuisance, values)
        result = np.full(series.shape, np.nan)
        result[self.kept] = values
        return result


def design(
    kept: Array, confounds: Array, repetition_time: float, band_pass: tuple[float, float]
) -> Cleaner:
    """Build the projection from (volume,) flags and (volume, column) confounds.

    `band_pass` is in Hz, and 0 leaves that side open. Volumes before the first kept one and after
    the last play no part.
    """
    times = np.flatnonzero(kept)
    times -= times[0]
    length = times[-1] + 1
    orders = np.arange(1, length)
    # Rounded, so that a cosine on the very edge of the band is always inside it.
    frequencies = np.round(orders / (2 * length * repetition_time), 12)
    low = band_pass[0]
    high = band_pass[1] or np.inf
    slow = Cosines(times, orders[frequencies < low], length).matrix()
    drift = _basis(_unit(np.column_stack([np.ones(len(times)), times, slow])))
    regressors = _without(drift, _unit(confounds[kept] - confounds[kept].mean(axis=0)))
    if (frequencies <= high).all():
        removed = _basis(regressors)
        free = len(times) - drift.shape[1]
        return Cleaner(kept, None, np.hstack([drift, removed]), free, free - removed.shape[1])
    band = Passband.of(
        Cosines(times, orders[(frequencies >= low) & (frequencies <= high)], length), drift
    )
    removed = _basis(band.coordinates(regressors))
    return Cleaner(kept, band, removed, band.rank, band.rank - removed.shape[1])


def bright_start(series: Array, kept: Array) -> int:
    """How many volumes to drop so that the first kept one is in a steady state.

    `series` holds raw (volume, region) means. This catches what fMRIPrep was told not to flag.
    """
    level = series[kept].mean(axis=1)
    median = np.median(level)
    deviation = 1.4826 * np.median(np.abs(level - median))
    bright = level - median > max(BRIGHT_DEVIATIONS * deviation, BRIGHT_SHARE * abs(median))
    count = int(np.argmin(bright))
    return int(np.flatnonzero(kept)[count - 1]) + 1 if count else 0


def _unit(columns: Array) -> Array:
    norms = np.linalg.norm(columns, axis=0)
    return columns / np.where(norms > 0, norms, 1)


def _basis(columns: Array) -> Array:
    """An orthonormal basis of columns no longer than 1; repeated and empty ones add nothing."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > RANK_TOLERANCE]


def _without(basis: Array, columns: Array) -> Array:
    return columns - basis @ (basis.T @ columns)
