"""Tell from its values that a series has its regions in the rows."""

import numpy as np

from bids_ecgcn.core.data import Array

FEWEST_TO_TELL = 10  # Rows and columns. With fewer, the signs of transposing arise by chance.
BASELINE_SHARE = 0.99
CENTRED = 0.1  # A mean this small, in standard errors, was removed
SMOOTH = 0.1  # Successive steps correlate so after a low-pass filter, and by -0.5 in noise
TINY = 1e-300


def looks_transposed(series: Array) -> bool:
    """Whether the rows, and not the columns, are filtered, have baselines or are centred."""
    signal = np.isfinite(series) & (series != 0)
    values = series[np.ix_(signal.any(axis=1), signal.any(axis=0))]
    values = values[np.isfinite(values).all(axis=1)]
    if min(values.shape) < FEWEST_TO_TELL:
        return False
    values = values[np.ix_(np.ptp(values, axis=1) > 0, np.ptp(values, axis=0) > 0)]
    if min(values.shape) < FEWEST_TO_TELL:
        return False
    values = values / np.abs(values).max()
    for sign in (_is_smooth, _has_baselines, _is_centred):
        as_given, turned = sign(values), sign(values.T)
        if as_given or turned:
            return not as_given
    return False


def _has_baselines(values: Array) -> bool:
    """The columns' levels dwarf their fluctuations, which makes all rows look alike."""
    rows = values - values.mean(axis=1, keepdims=True)
    rows /= rows.std(axis=1, keepdims=True).clip(TINY)
    return bool(rows.mean(axis=0).var() > BASELINE_SHARE)


def _is_centred(values: Array) -> bool:
    by_chance = values.std(axis=0).mean() / np.sqrt(len(values))
    return bool(np.abs(values.mean(axis=0)).mean() < CENTRED * by_chance)


def _is_smooth(values: Array) -> bool:
    """Whether each step down a column goes with the next, once the rows' means are out."""
    steps = np.diff(values - values.mean(axis=1, keepdims=True), axis=0)
    return bool((steps[1:] * steps[:-1]).sum() > SMOOTH * (steps**2).sum())
