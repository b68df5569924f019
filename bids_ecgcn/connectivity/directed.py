"""Directed measures of one scan: Granger causality, and orientation by skewness."""

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import blank_missing, compact, standardise
from bids_ecgcn.core.data import Array

# An intercept and two slopes are fitted, and a residual must be left.
MIN_PAIRS = 4

TINY = 1e-12


def granger(series: Array) -> Array:
    """The log ratio of the target's residual variance without and with the source's last volume.

    Only volumes that are neighbours in time are paired: never across a row of NaN. With fewer than
    four such pairs, all is NaN.

    Parameters
    ----------
    series : (volume, region) array
        A row of NaN is a censored volume.

    Returns
    -------
    (source, target) array

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import granger
    >>> series = np.random.default_rng(0).normal(size=(200, 3))
    >>> series[1:, 1] += series[:-1, 0]
    >>> bool(granger(series)[0, 1] > 0.5 > granger(series)[1, 0])
    True
    """
    values = standardise(series)
    kept = np.any(np.isfinite(values), axis=1)
    adjacent = kept[:-1] & kept[1:]
    if adjacent.sum() < MIN_PAIRS:
        return np.full((values.shape[1],) * 2, np.nan)
    past = _unit(values[:-1][adjacent])
    now = _unit(values[1:][adjacent])
    lagged = past.T @ now
    together = past.T @ past
    own = np.diag(lagged)
    # The share of variance that the source adds is its squared partial correlation with the
    # target, given the target's own past.
    unexplained = (1 - together**2) * (1 - own**2)
    collinear = unexplained < 1e-12
    share = (lagged - together * own) ** 2 / np.where(collinear, np.inf, unexplained)
    return -np.log1p(-np.minimum(share, 1 - 1e-12))


def _unit(values: Array) -> Array:
    values = values - values.mean(axis=0)
    return values / np.maximum(np.linalg.norm(values, axis=0), 1e-12)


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
    >>> import numpy as np
    >>> from bids_ecgcn import orientation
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
