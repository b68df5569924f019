"""Pairwise Granger causality at lag 1, for all pairs at once."""

import numpy as np

from bids_ecgcn.connectivity.series import standardise
from bids_ecgcn.core.data import Array

# An intercept and two slopes are fitted, and a residual must be left.
MIN_PAIRS = 4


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
    past, now = _unit(values[:-1][adjacent]), _unit(values[1:][adjacent])
    lagged, together = past.T @ now, past.T @ past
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
