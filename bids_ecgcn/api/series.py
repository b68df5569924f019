"""The forms in which Python callers give people's series."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags

from bids_ecgcn.api.time_axis import TURN, check_shapes, check_values
from bids_ecgcn.connectivity.series import check_series, numbers
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing

UNNAMED_ATLAS = "Custom"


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
    tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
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
