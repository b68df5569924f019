"""What a file's array is: regional series either way round, or a matrix of correlations."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from bids_ecgcn.connectivity.transposed import looks_transposed
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import from_text
from bids_ecgcn.inputs.readers.arrays import Numbers, read_array
from bids_ecgcn.inputs.readers.matrices import is_matrix
from bids_ecgcn.inputs.sources import MAX_REGIONS, check_length

LONGEST_RISE = 50  # Volumes
_COUNTERS = ("", "unnamed: 0", "index", "time", "t", "tr", "volume", "frame", "timepoint", "onset")
_HASH = re.compile(r"_hash-[0-9a-f+]+$")  # Of XCP-D's multiverse layout


class Transposed(InputError):
    """Time seems to run along the other axis."""

    @classmethod
    def of(cls, sign: str, time_axis: str) -> "Transposed":
        other = "columns" if time_axis == "rows" else "rows"
        return cls(f"{sign}. If its {other} are the volumes, give --time-axis {other}.")


@dataclass(frozen=True, eq=False)
class Regional:
    names: list[str]  # Numbers from 1, where the file has none
    values: Array  # (volume, region), or (region, region)
    is_matrix: bool = False
    repetition_time: float | None = None


def read_regional(path: Path, time_axis: str = "rows") -> Regional:
    table = _without_index(read_array(path))
    if is_matrix(table.values):
        names = _names(path, table.columns or table.rows, len(table.values))
        return Regional(names, table.values, is_matrix=True)
    if time_axis == "columns" and not table.time_in_rows:
        table = Numbers(table.values.T, table.columns, table.rows)
    table = _without_counters(table)
    volumes, regions = table.values.shape
    check_length(path.name, volumes)
    if regions > MAX_REGIONS:
        too_many = f"{path.name} has {regions:,} regions; the limit is {MAX_REGIONS:,}"
        raise Transposed.of(too_many, time_axis)
    if not table.time_in_rows and (sign := _sign_of_transposing(table)):
        raise Transposed.of(f"{path.name} looks transposed: {sign}", time_axis)
    return Regional(
        _names(path, table.columns, regions), table.values, False, table.repetition_time
    )


def without_hash(name: str) -> str:
    return _HASH.sub("", name)


def _sign_of_transposing(table: Numbers) -> str:
    if _are_words(table.columns):
        return ""
    if _are_words(table.rows):
        return "what would be its volumes have names"
    volumes, regions = table.values.shape
    if looks_transposed(table.values):
        return f"what would be its {volumes} volumes of {regions} regions behave as regions"
    return ""


def _are_words(names: list[str] | None) -> bool:
    """Not the positions that pandas, R or MATLAB put in place of names."""
    positions = r"(V|X|Var|t|tr|time|vol|volume)?_?[\d.]*"
    return not all(re.fullmatch(positions, name, re.IGNORECASE) for name in names or ())


def _without_index(table: Numbers) -> Numbers:
    """A first column that numbers the rows names them, whether they are volumes or regions."""
    first = table.values[:, 0]
    name = table.columns[0] if table.columns else ""
    if table.rows or not (_counts_up(name, first) and (first == first.round()).all()):
        return table
    rows, columns = [f"{number:.0f}" for number in first], table.columns and table.columns[1:]
    return replace(table, values=table.values[:, 1:], rows=rows, columns=columns)


def _without_counters(table: Numbers) -> Numbers:
    names = table.columns or [""] * table.values.shape[1]
    falls = table.values[1:] <= table.values[:-1]
    kept = np.any(falls, axis=0) & ~np.isinf(table.values).any(axis=0)  # No counter does.
    for column in np.flatnonzero(~kept):
        kept[column] = not _counts_up(names[column], table.values[:, column])
    if table.columns:  # A spreadsheet's empty columns
        kept &= np.array([bool(name) for name in names]) | np.isfinite(table.values).any(axis=0)
    columns = table.columns and list(compress(names, kept))
    return replace(table, values=table.values[:, kept], columns=columns)


def _counts_up(name: str, column: Array) -> bool:
    """An index or a time, wherever it stands: no signal is a straight line, or rises for long."""
    steps = np.diff(column[np.isfinite(column)])
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return (
        name.lower() in _COUNTERS or len(steps) > LONGEST_RISE or np.allclose(steps, steps[0], 0.01)
    )


def _names(path: Path, header: list[str] | None, count: int) -> list[str]:
    if header is None:
        return [str(number) for number in range(1, count + 1)]
    names = [without_hash(from_text(name)) for name in header]
    if "" in names:
        raise InputError(f"The header of {path.name} has an empty cell; name every region.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"{path.name} names {listing(repeated)} twice; give each region one name.")
    return names
