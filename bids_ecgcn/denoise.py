"""Censor, band-pass and remove confounds, as one orthogonal projection of the kept volumes.

The band is spanned by the discrete cosines of the run. They are sampled at the kept volumes only,
so a censored value is never read and nothing is interpolated. The result is the part of the series
that lies in this span and is orthogonal to an intercept, a trend, the slower cosines and the
confounds. No step can therefore bring back what another removed (Lindquist et al. 2019).
"""

from dataclasses import dataclass

import numpy as np

from bids_ecgcn.data import Array

# A wave with less than this share of its energy in kept volumes lies in a gap: it cannot be
# estimated, and counts as no degree of freedom.
MIN_OBSERVED_ENERGY = 0.05
RANK_TOLERANCE = 1e-7
BLOCK_VOLUMES = 256
# A leading volume is not in a steady state when it is this far above the run's median.
BRIGHT_DEVIATIONS, BRIGHT_SHARE = 10, 0.02


@dataclass(frozen=True, eq=False)
class Cleaner:
    """The projection for one run. Each B has a row per kept volume, and B @ B.T projects."""

    kept: Array  # (volume,)
    band: Array | None  # None: no upper edge
    nuisance: Array
    available: int  # Degrees of freedom that the band and the censoring leave
    dof: int  # Those that the confounds then leave

    def clean(self, series: Array) -> Array:
        """Denoise (volume, region), in its own units. Dropped volumes become NaN."""
        values = series[self.kept] - series[self.kept].mean(axis=0)
        if self.band is not None:
            values = self.band @ (self.band.T @ values)
        result = np.full(series.shape, np.nan)
        result[self.kept] = _without(self.nuisance, values)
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
    low, high = band_pass[0], band_pass[1] or np.inf
    slow = _cosines(times, orders[frequencies < low], length)
    drift = _basis(_unit(np.column_stack([np.ones(len(times)), times, slow])))
    regressors = _without(drift, _unit(confounds[kept] - confounds[kept].mean(axis=0)))
    if (frequencies <= high).all():
        removed = _basis(regressors)
        free = len(times) - drift.shape[1]
        return Cleaner(kept, None, np.hstack([drift, removed]), free, free - removed.shape[1])
    band, free = _band(times, orders[(frequencies >= low) & (frequencies <= high)], drift)
    removed = band @ _basis(band.T @ regressors)
    return Cleaner(kept, band, removed, free, free - removed.shape[1])


def _band(times: Array, orders: Array, drift: Array) -> tuple[Array, int]:
    """B, whose B @ B.T projects on what the cosines span beside the drift; and its rank.

    The cosines are orthonormal over the whole run. Gaps and drift take `lost.T @ lost` from their
    Gram matrix, so only those few directions need scaling, and the one large array is not copied.
    """
    length = times[-1] + 1
    band = _cosines(times, orders, length)
    shared = drift.T @ band
    lost = np.vstack([shared, _cosines(np.setdiff1d(np.arange(length), times), orders, length)])
    if len(lost) > len(orders):
        lost = np.asarray(np.linalg.qr(lost, mode="r"))
    shares, mixes = np.linalg.eigh(lost @ lost.T)
    observed = 1 - shares > MIN_OBSERVED_ENERGY
    sizes = np.sqrt(1 - shares[observed])
    gains = -1 / np.maximum(shares, MIN_OBSERVED_ENERGY)  # Removes a direction
    gains[observed] = 1 / (sizes * (1 + sizes))  # Brings it to unit length
    lost = mixes.T @ lost
    for start in range(0, len(times), BLOCK_VOLUMES):
        rows = band[start : start + BLOCK_VOLUMES]
        rows -= drift[start : start + BLOCK_VOLUMES] @ shared
        rows += (rows @ lost.T * gains) @ lost
    return band, len(orders) - int((~observed).sum())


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


def _cosines(times: Array, orders: Array, length: int) -> Array:
    waves = np.outer(times + 0.5, orders * (np.pi / length))
    np.cos(waves, out=waves)
    waves *= np.sqrt(2 / length)
    return waves


def _unit(columns: Array) -> Array:
    norms = np.linalg.norm(columns, axis=0)
    return columns / np.where(norms > 0, norms, 1)


def _basis(columns: Array) -> Array:
    """An orthonormal basis of columns no longer than 1; repeated and empty ones add nothing."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > RANK_TOLERANCE]


def _without(basis: Array, columns: Array) -> Array:
    return columns - basis @ (basis.T @ columns)
