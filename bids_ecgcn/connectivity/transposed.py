"""Tell from its values that a series has its regions in the rows."""

import numpy as np

from bids_ecgcn.core.data import Array

FEWEST_TO_TELL = 10  # Rows and columns. With fewer, the signs of transposing arise by chance.
BASELINE_SHARE = 0.99
CENTRED = 0.02  # A mean this small, beside the spread, was removed
SMOOTH = 0.1  # Successive steps correlate so after a low-pass filter, and by -0.5 in noise


def looks_transposed(series: Array) -> bool:
    """Whether the rows were centred or filtered and the columns not, or each have a baseline."""
    signal = np.isfinite(series) & (series != 0)
    values = series[np.ix_(signal.any(axis=1), signal.any(axis=0))]
    values = values[np.isfinite(values).all(axis=1)]
    if min(values.shape) < FEWEST_TO_TELL:
        return False
    values = values[np.ix_(np.ptp(values, axis=1) > 0, np.ptp(values, axis=0) > 0)]
    if min(values.shape) < FEWEST_TO_TELL or _smoothness(values) > SMOOTH:
        return False
    if _smoothness(values.T) > SMOOTH or (_is_centred(values.T) and not _is_centred(values)):
        return True
    # Regions' baselines dwarf their fluctuations, which makes all volumes look alike.
    scores = (values - values.mean(axis=0)) / values.std(axis=0).clip(1e-300)
    return bool(scores.mean(axis=1).var() > BASELINE_SHARE)


def _is_centred(values: Array) -> bool:
    return bool(np.abs(values.mean(axis=0)).mean() < CENTRED * values.std(axis=0).mean())


def _smoothness(values: Array) -> float:
    """The correlation of each step down a column with the next, without the rows' baselines."""
    steps = np.diff(values - values.mean(axis=1, keepdims=True), axis=0)
    return float((steps[1:] * steps[:-1]).sum() / (steps**2).sum().clip(1e-300))
