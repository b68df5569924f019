"""Refuse series whose time runs along the columns, where anything shows that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bids_ecgcn.connectivity.series import numbers
from bids_ecgcn.connectivity.transposed import FEWEST_TO_TELL, looks_transposed
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing

TURN = "A series is (volume, region), with time down the rows: give `each.T` for each."
FEWEST_PEOPLE, MOST_PEOPLE, MOST_LINES = 4, 8, 200  # That are compared with each other
AGREEMENT, TIMES_THE_COLUMNS, SMOOTH = 0.1, 4, 0.3


def check_values(series: Sequence[Any]) -> None:
    if all(map(_has_regions_in_rows, series)) or _rows_agree_across_people(series):
        raise InputError(f"The series look transposed: each row behaves as a region. {TURN}")


def check_shapes(series: Sequence[Any]) -> None:
    """Scans differ in length, and never in their regions."""
    shapes = {np.shape(each) for each in series}
    if len(shapes) < 2 or {len(shape) for shape in shapes} != {2}:
        return
    rows, columns = ({shape[axis] for shape in shapes} for axis in (0, 1))
    if len(rows) == 1:
        raise InputError(
            f"The series look transposed: all have {rows.pop()} rows, but from {min(columns)} to "
            f"{max(columns)} columns. {TURN} Where a region is missing, give a column of NaN."
        )
    if len(columns) > 1 and set.intersection(*map(set, shapes)):
        raise InputError(
            f"Some series look transposed: the shapes are {listing(sorted(shapes), 4)}. A series "
            "is (volume, region), with time down the rows."
        )


def _has_regions_in_rows(series: Any) -> bool:
    """Whether the rows have names, or behave as regions do."""
    if [axis.inferred_type for axis in getattr(series, "axes", ())] == ["string", "integer"]:
        return True
    return looks_transposed(numbers(series))


def _rows_agree_across_people(series: Sequence[Any]) -> bool:
    """People share which regions go together, and not which volumes do. And time is smooth."""
    lines = min(MOST_LINES, *(len(each) for each in series))
    corners = np.array([numbers(each)[:lines, :MOST_LINES] for each in series[:MOST_PEOPLE]])
    if len(corners) < FEWEST_PEOPLE or min(corners.shape[1:]) < FEWEST_TO_TELL:
        return False
    corners[~np.isfinite(corners)] = 0
    rows = _unit(corners)
    if np.mean(np.sum(rows[..., 1:] * rows[..., :-1], axis=-1)) < SMOOTH:
        return False
    return _agreement(rows) > max(AGREEMENT, TIMES_THE_COLUMNS * _agreement(_unit(corners.mT)))


def _agreement(lines: Array) -> float:
    """How alike people's correlations between lines are, beyond what their distance explains."""
    correlations = lines @ lines.mT
    bands = [correlations.diagonal(lag, 1, 2) for lag in range(1, lines.shape[1])]
    patterns = _unit(np.hstack([band - band.mean(axis=1, keepdims=True) for band in bands]))
    return float(np.median((patterns @ patterns.T)[np.triu_indices(len(lines), 1)]))


def _unit(values: Array) -> Array:
    """Centred along the last axis, and of length 1 there."""
    centred = values - values.mean(axis=-1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=-1, keepdims=True)
    return centred / np.where(lengths > 0, lengths, 1)
