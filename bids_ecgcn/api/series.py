"""The forms in which Python callers give people's series."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags

from bids_ecgcn.connectivity.series import FEWEST_TO_TELL, check_series, looks_transposed, numbers
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing

UNNAMED_ATLAS = "Custom"

TURN = "A series is (volume, region), with time down the rows: give `each.T` for each."
# That are compared with each other
FEWEST_PEOPLE = 4
MOST_PEOPLE = 8
MOST_LINES = 200
AGREEMENT = 0.1
TIMES_THE_COLUMNS = 4
SMOOTH = 0.3


@dataclass(frozen=True, eq=False)
class Series:
    """Everyone's (volume, region) series in one atlas."""

    values: list[Array]
    regions: tuple[str, ...]  # The data frames' columns, or else positions from 0

    @classmethod
    def of(cls, series: Sequence[Any]) -> Self:
        check_shapes(series)
        columns = check_series(series)
        check_values(series)
        values = list(map(_as_array, series))
        return cls(values, tuple(map(str, columns or range(values[0].shape[1]))))

    @property
    def unnamed(self) -> bool:
        return all(region.isdigit() for region in self.regions)

    def check_against(self, fitted: Sequence[str]) -> None:
        """Refuse other regions than those of `fit`. Unnamed ones count by their position."""
        if len(self.regions) != len(fitted):
            turned = {len(each) for each in self.values} == {len(fitted)}
            raise InputError(
                f"Fitted on {len(fitted)} regions, but given {len(self.regions)}."
                + (f" The series look transposed. {TURN}" if turned else "")
            )
        positions = tuple(map(str, range(len(fitted))))
        if self.regions in (positions, tuple(fitted)):
            return
        if tuple(fitted) != positions or set(self.regions) == set(positions):
            raise InputError(
                "The data frames must have the same columns, in the same order, as the model's: "
                f"{listing(fitted, 3)}, not {listing(self.regions, 3)}."
            )


def by_atlas(X: Any) -> tuple[dict[str, Series], pd.DataFrame | None]:
    """The series, and if `X` is a data frame with a row per person, its other columns."""
    if not isinstance(X, pd.DataFrame):
        return _of_people(X, UNNAMED_ATLAS), None
    holding = [name for name, cells in X.items() if len(cells) and _is_person(cells.iloc[0])]
    if not holding:
        raise InputError(
            "A data frame needs a row per person and a column that holds their series, as in "
            "`phenotypes.assign(series=series)`. For one person's series, give `[series]`."
        )
    atlases: dict[str, Series] = {}
    for name in holding:
        atlases |= _of_people(X[name], str(name))
    return atlases, X.drop(columns=holding)


def taking_series(tags: Tags) -> Tags:
    """Tell scikit-learn that a sample is a whole series, which may have gaps."""
    tags.input_tags.two_d_array = False
    tags.input_tags.three_d_array = True
    tags.input_tags.allow_nan = True
    return tags


def _is_person(cell: Any) -> bool:
    return isinstance(cell, Mapping) or np.ndim(cell) == 2


def _of_people(people: Any, name: str) -> dict[str, Series]:
    if not isinstance(people, Collection) or isinstance(people, Mapping):
        raise InputError(f"Expected a list of series, not a {type(people).__name__}.")
    rows = list(people)
    if not any(isinstance(each, Mapping) for each in rows):
        return {name: Series.of(rows)}
    keys = {frozenset(each if isinstance(each, Mapping) else ()) for each in rows}
    if len(keys) > 1 or not rows[0]:
        raise InputError("Everyone must be a dict from the same atlases' names to their series.")
    return {str(atlas): Series.of([each[atlas] for each in rows]) for atlas in rows[0]}


def _as_array(series: Any) -> Array:
    """Single precision is not copied into double: a cohort's series can fill the memory."""
    return series if getattr(series, "dtype", None) == np.float32 else numbers(series)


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
