"""What every measure needs from a series: its valid part, standardised."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.pieces import pieces

MIN_VOLUMES = 3
MOST_LOG_AMPLITUDE = 10  # Well within single precision

Columns = tuple[object, ...] | None

FEWEST_TO_TELL = 10  # Rows and columns. With fewer, the signs of transposing arise by chance.
BASELINE_SHARE = 0.99
CENTRED = 0.1  # A mean this small, in standard errors, was removed
SMOOTH = 0.1  # Successive steps correlate so after a low-pass filter, and by -0.5 in noise
TINY = 1e-300


def check_series(series: Sequence[Array], columns: Columns = None) -> Columns:
    """Refuse what is no list of like series. Returns the columns of any data frames among them.

    Those must equal `columns`, the ones that an estimator was fitted on.
    """
    if not isinstance(series, Sized):
        raise InputError(f"Expected a list of series, not a {type(series).__name__}.")
    shapes = sorted({np.shape(each) for each in series})
    if len({shape[1:] for shape in shapes}) != 1 or len(shapes[0]) != 2:
        raise InputError(
            "Each series must be a (volume, region) array, and all must have the same regions, "
            f"but the shapes are {listing(shapes, 4) or 'none'}."
        )
    if any(map(_is_symmetric, series)):
        raise InputError("Expected (volume, region) series, but got a symmetric matrix.")
    return shared_columns(series, columns)


def shared_columns(series: Sequence[Array], columns: Columns = None) -> Columns:
    """The columns of any data frames among them, which must agree, and with `columns`."""
    found = {tuple(each.columns) for each in series if hasattr(each, "columns")}
    if len(found | {columns} - {None}) > 1:
        raise InputError("The data frames must have the same columns, in the same order.")
    return next(iter(found), None)


def _is_symmetric(series: Array) -> bool:
    rows, columns = np.shape(series)
    if rows != columns:
        return False
    values = numbers(series)
    return np.allclose(values, values.T, rtol=1e-6, atol=0, equal_nan=True)


def numbers(series: Array) -> Array:
    try:
        return np.asarray(series, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"A series must hold only numbers and NaN: {error}") from None


def valid(series: Array) -> tuple[Array, Array]:
    """Which volumes and which regions hold data. A constant region counts as missing.

    A volume counts when it has a value for every region that is present.
    """
    if series.ndim != 2:
        raise InputError(f"A series must be (volume, region), not of shape {series.shape}.")
    finite = np.isfinite(series)
    volumes: Array = np.ones(len(series), bool)
    regions: Any = np.ones(series.shape[1], bool)
    complete = series
    if not finite.all():
        regions = finite.any(axis=0)
        volumes = np.logical_and(finite.any(axis=1), (finite | ~regions).all(axis=1))
        complete = series[volumes]
    if len(complete) < MIN_VOLUMES:
        raise InputError(f"A series needs {MIN_VOLUMES} complete volumes, not {len(complete)}.")
    if (complete[1] != complete[0]).all():  # As a rule, two volumes show that all regions vary.
        return volumes, regions
    return volumes, regions & (complete != complete[0]).any(axis=0)


def standardise(series: Array) -> Array:
    """Z-score each region over the valid volumes, in float64. All else becomes NaN."""
    values, volumes, regions = _z_scores(series)
    values[:, ~regions] = np.nan
    if volumes.all():
        return values
    result = np.full((len(volumes), len(regions)), np.nan)
    result[volumes] = values
    return result


def centred(series: Array) -> tuple[Array, Array, Array]:
    """The valid volumes less their mean, with zeros for missing regions; then `valid`'s results."""
    series = numbers(series)
    volumes, regions = valid(series)
    values = np.ascontiguousarray(series if volumes.all() else series[volumes])
    if not regions.all():
        values = np.where(regions, values, 0)
    return values - values.mean(axis=0), volumes, regions


def _z_scores(series: Array) -> tuple[Array, Array, Array]:
    values, volumes, regions = centred(series)
    values /= np.where(regions, np.sqrt(np.einsum("tr,tr->r", values, values) / len(values)), 1)
    return values, volumes, regions


def pool(runs: Sequence[Array], precomputed: bool = False) -> Array:
    """One person's runs as one float32 series: each standardised, with a gap between them.

    A region that any run lacks is missing throughout. The regions then get back their amplitudes
    relative to each other, as the geometric mean over the runs. Precomputed matrices are averaged.
    """
    if precomputed:
        return np.mean(runs, axis=0, dtype=float).astype(np.float32)
    parts = [standardise(run) for run in runs]
    present = ~np.any([np.isnan(part).all(axis=0) for part in parts], axis=0)
    amplitudes = np.full(len(present), np.nan)
    if present.any():
        kept = [np.ix_(np.isfinite(part).any(axis=1), present) for part in parts]
        logs = [np.log(numbers(run)[own].std(axis=0)) for run, own in zip(runs, kept, strict=True)]
        relative = np.mean(logs, axis=0) - np.median(np.mean(logs, axis=0))
        amplitudes[present] = np.exp(relative.clip(-MOST_LOG_AMPLITUDE, MOST_LOG_AMPLITUDE))
    gap = np.full((1, len(present)), np.nan)
    pieces = [piece for part in parts for piece in (gap, part * amplitudes)]
    return np.concatenate(pieces[1:], dtype="f4")


def pool_scans(scans: Sequence[Scan]) -> Array:
    return pool([scan.series for scan in scans], scans[0].precomputed)


def compact(series: Array) -> tuple[Array, Array]:
    """The z-scored valid volumes, with zeros for missing regions; and which regions are present."""
    values, _, present = _z_scores(series)
    return values, present


def blank_missing(matrices: Array, present: Array) -> Array:
    """A copy of (..., source, target) with NaN in the rows and columns of missing regions."""
    if present.all():
        return matrices.copy()
    return np.where(present[..., :, None] & present[..., None, :], matrices, np.nan)


def mean_of_present(values: Array) -> Array:
    """The mean over the first axis of what is not NaN; zero where nobody has a value."""
    total, count = np.zeros((2, *values.shape[1:]))
    for rows in pieces(len(values), total.size):
        some = values[rows]
        missing = np.isnan(some)
        count += len(some)
        if missing.any():
            some = np.where(missing, 0, some)
            count -= missing.sum(axis=0, dtype=np.int32)
        total += some.sum(axis=0, dtype=float)
    return (total / np.maximum(count, 1)).astype(some.dtype)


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
        as_given = sign(values)
        turned = sign(values.T)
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
