"""Evidence for the direction of a connection, from skewness (Hyvärinen and Smith 2013)."""

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.core.data import Array


def orientation(series: Array) -> Array:
    """Antisymmetric (source, target) evidence from a (volume, region) series.

    Positive values favour source -> target, provided that the regions' own inputs are positively
    skewed, as neural activity is taken to be. The measure is r (E[g(x) y] - E[x g(y)]). With
    log cosh for g, in place of the square, single outlying volumes count for less.

    Examples
    --------
    >>> series = np.random.default_rng(0).exponential(size=(1000, 2))
    >>> series[:, 1] += series[:, 0]
    >>> bool(orientation(series)[0, 1] > 0)
    True
    """
    values, present = compact(series)
    log_cosh = np.logaddexp(values, -values) - np.log(2)
    moments = log_cosh.T @ values / len(values)
    return blank_missing(values.T @ values / len(values) * (moments - moments.T), present)


def input_skew(series: Array) -> float:
    """The mean skewness of what the other regions leave unexplained in each region.

    Its sign says which way `orientation` points. The skew of the series themselves does not:
    a saturating haemodynamic response can turn it negative under positively skewed inputs.
    """
    values, present = compact(series)
    residuals = np.linalg.solve(Correlations.of([series]).shrunk()[0], values.T)[present]
    squares = residuals**2
    return float(np.mean((squares * residuals).mean(axis=1) / squares.mean(axis=1) ** 1.5))
