"""Evidence for the direction of a connection, from skewness (Hyvärinen and Smith 2013)."""

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.core.data import Array

TINY = 1e-12


def orientation(series: Array) -> Array:
    """Antisymmetric (source, target) evidence from a (volume, region) series.

    Positive values favour source -> target, provided that the regions' own inputs are positively
    skewed, as neural activity is taken to be. The measure is r (E[g(x) y] - E[x g(y)]). With
    log cosh for g, in place of the square, single outlying volumes count for less.

    Parameters
    ----------
    series : (volume, region) array
        A row of NaN is a censored volume.

    Returns
    -------
    (source, target) array

    Examples
    --------
    >>> series = np.random.default_rng(0).exponential(size=(1000, 2))
    >>> series[:, 1] += series[:, 0]
    >>> bool(orientation(series)[0, 1] > 0)
    True
    """
    values, present = compact(series)
    correlation, asymmetry = _factors(values)
    return blank_missing(correlation * asymmetry, present)


def unbiased_orientation(series: Array) -> Array:
    """The same, with r from one half of the volumes and the asymmetry from the other, both ways.

    From the same volumes, the errors of the two go together where regions differ in skew. That is
    slight in one person, but alike in all, so a large cohort would orient unconnected regions.
    """
    values, present = compact(series)
    halves = (half - half.mean(axis=0) for half in np.array_split(values, 2))
    first, second = (_factors(half / (half.std(axis=0) + TINY)) for half in halves)
    return blank_missing((first[0] * second[1] + second[0] * first[1]) / 2, present)


def _factors(values: Array) -> tuple[Array, Array]:
    """r and E[g(x) y] - E[x g(y)], from z-scored values."""
    log_cosh = np.log(np.cosh(values))  # No z-score of 20,000 volumes overflows.
    moments = log_cosh.T @ values / len(values)
    return values.T @ values / len(values), moments - moments.T


def input_skew(series: Array) -> float:
    """The mean skewness of what the other regions leave unexplained in each region.

    Its sign says which way `orientation` points. The skew of the series themselves does not:
    a saturating haemodynamic response can turn it negative under positively skewed inputs.
    """
    values, present = compact(series)
    residuals = np.linalg.solve(Correlations.of([series]).shrunk()[0], values.T)[present]
    squares = residuals**2
    return float(np.mean((squares * residuals).mean(axis=1) / squares.mean(axis=1) ** 1.5))
