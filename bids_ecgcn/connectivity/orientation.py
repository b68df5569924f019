"""Evidence for the direction of a connection, from skewness (Hyvärinen and Smith 2013)."""

import numpy as np

from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.data import Array


def orientation(series: Array) -> Array:
    """Antisymmetric (source, target) evidence from a (volume, region) series.

    Positive values favour source -> target.
    """
    values, present = compact(series)
    values = values * np.where((values**3).sum(axis=0) < 0, -1, 1)
    third = (values**2).T @ values / len(values)
    return blank_missing(values.T @ values / len(values) * (third - third.T), present)
