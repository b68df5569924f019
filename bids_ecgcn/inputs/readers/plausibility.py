"""Refuse values that no run of one brain has, and that would give false correlations.

The limits lie well beyond the real cohorts, which `benchmarks/plausibility.py` measures.
"""

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError

WINDOW = 20  # Volumes on each side of a step
LARGEST_STEP = 2.5  # In standard deviations
HIGHEST_MEAN_R = 0.9
FEWEST_REGIONS = 10  # A few regions may well correlate highly.


def check_series(name: str, series: Array) -> None:
    """`series` is (volume, region), with NaN only in whole rows and whole columns."""
    finite = np.isfinite(series)
    volumes = np.flatnonzero(finite.any(axis=1))
    values = series[np.ix_(volumes, finite.any(axis=0))]
    if min(values.shape) < 2:
        return
    values = values / np.abs(values).max(axis=0)  # Squares must not overflow.
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    sizes = steps(values)
    if sizes.max() > LARGEST_STEP:
        raise InputError(
            f"At volume {volumes[sizes.argmax()] + 1} of {name}, most regions jump to another "
            f"level, by {sizes.max():.3g} standard deviations, which would make them all "
            "correlate. If runs were joined there, save each in its own file, or centre each "
            "before joining them."
        )
    check_mean_correlation(name, values.mean(axis=1).var(), values.shape[1])


def steps(values: Array) -> Array:
    """(volume,): how far the median region's level changes at each volume, in its local SDs.

    A step is both sudden and lasting. So it is the smaller of the change from the volume before,
    which is small in a slow wave, and the change in the mean over `WINDOW`, small after a spike.
    """
    sizes = np.zeros(len(values))
    if len(values) < 2 * WINDOW:
        return sizes
    means = _moving_mean(values)
    variances = _moving_mean(values**2) - means**2
    spread = np.sqrt((variances[WINDOW:] + variances[:-WINDOW]).clip(1e-12) / 2)
    lasting = np.abs(means[WINDOW:] - means[:-WINDOW])
    inner = slice(WINDOW, len(values) - WINDOW + 1)
    sudden = np.abs(np.diff(values, axis=0, prepend=0))[inner]
    ranked = np.sort(np.minimum(sudden, lasting) / spread, axis=1)  # Far faster than np.median
    sizes[inner] = ranked[:, (values.shape[1] - 1) // 2]
    return sizes


def check_mean_correlation(name: str, mean_of_matrix: float, regions: int) -> None:
    """`mean_of_matrix` is the mean of the whole correlation matrix, with its diagonal."""
    if regions < FEWEST_REGIONS:
        return
    mean = (regions * mean_of_matrix - 1) / (regions - 1)
    if mean > HIGHEST_MEAN_R:
        raise InputError(
            f"The regions of {name} correlate by {mean:.2f} on average, as no denoised scan's do. "
            "The series may be transposed, joined from runs that were not centred, or not yet "
            "freed of drift and of the first volumes."
        )


def _moving_mean(values: Array) -> Array:
    """(volume - WINDOW + 1, region): the mean of the window that starts at each volume."""
    sums = np.cumulative_sum(values, axis=0, include_initial=True)
    return (sums[WINDOW:] - sums[:-WINDOW]) / WINDOW
