"""Turn what a Python caller gives into a `Cohort`.

Series come as a list, as a dict by atlas for each person, or as a column of a data frame;
`by_atlas` reads all three. `GivenData` matches them with the phenotypes and labels by position.
The last part of the file refuses series that are (region, volume), the most common mistake.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from bids_ecgcn.cohort.phenotypes import own_measures
from bids_ecgcn.connectivity.series import (
    FEWEST_TO_TELL,
    check_series,
    looks_transposed,
    numbers,
    pool,
    shared_columns,
)
from bids_ecgcn.core.data import Array, Atlas, AtlasSeries, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import independent_units
from bids_ecgcn.inputs.phenotypes.columns import meaning
from bids_ecgcn.inputs.readers.arrays import is_matrix
from bids_ecgcn.inputs.readers.matrices import correlations
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import CommonSettings

ID = "participant_id"
UNNAMED_ATLAS = "Custom"
HOW_TO_TRANSPOSE = "A series is (volume, region), with time down the rows: give `each.T` for each."

# For `_rows_agree_across_people`: how many people, and how many rows and columns, are compared
FEWEST_PEOPLE = 4
MOST_PEOPLE = 8
MOST_LINES = 200
LEAST_AGREEMENT = 0.1  # Of the rows' correlation matrices between people
AGREEMENT_RATIO = 4  # How many times better the rows must agree than the columns
LEAST_AUTOCORRELATION = 0.3  # Along a row, if that is time

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Series:
    """Everyone's (volume, region) series in one atlas, or their correlation matrices."""

    values: list[Array]
    regions: tuple[str, ...]  # The data frames' columns, or else positions from 0

    @classmethod
    def of(cls, series: Sequence[Any]) -> Self:
        _refuse_transposed_shapes(series)
        columns = check_series(series)
        if all(map(_has_regions_in_rows, series)) or _rows_agree_across_people(series):
            raise InputError(
                f"The series look transposed: each row behaves as a region. {HOW_TO_TRANSPOSE}"
            )
        values = list(map(_as_array, series))
        return cls(values, tuple(map(str, columns or range(values[0].shape[1]))))

    @classmethod
    def of_matrices(cls, matrices: Sequence[Any]) -> Self:
        """Pearson's r, from any form of matrix that the participant level reads."""
        given = list(map(numbers, matrices))
        shapes = {each.shape for each in given}
        if len(shapes) != 1 or not all(each.ndim == 2 and is_matrix(each) for each in given):
            raise InputError(
                "The model was trained on correlation matrices, and cannot score series. Give "
                "everyone's (region, region) matrix, with the same regions."
            )
        columns = shared_columns(matrices)
        values = [correlations(each, f"row {row}")[0] for row, each in enumerate(given)]
        return cls(values, tuple(map(str, columns or range(len(values[0])))))

    @property
    def unnamed(self) -> bool:
        return all(region.isdigit() for region in self.regions)

    def check_against(self, fitted: Sequence[str]) -> None:
        """Refuse other regions than those of `fit`. Unnamed ones count by their position."""
        if len(self.regions) != len(fitted):
            turned = {len(each) for each in self.values} == {len(fitted)}
            raise InputError(
                f"Fitted on {len(fitted)} regions, but given {len(self.regions)}."
                + (f" The series look transposed. {HOW_TO_TRANSPOSE}" if turned else "")
            )
        positions = tuple(map(str, range(len(fitted))))
        if self.regions in (positions, tuple(fitted)):
            return
        if tuple(fitted) != positions or set(self.regions) == set(positions):
            raise InputError(
                "The data frames must have the same columns, in the same order, as the model's: "
                f"{listing(fitted, 3)}, not {listing(self.regions, 3)}."
            )


def by_atlas(X: Any, precomputed: bool = False) -> tuple[dict[str, Series], pd.DataFrame | None]:
    """The series, and if `X` is a data frame with a row per person, its other columns."""
    if not isinstance(X, pd.DataFrame):
        return _of_people(X, UNNAMED_ATLAS, precomputed), None
    holding = [name for name, cells in X.items() if len(cells) and _is_person(cells.iloc[0])]
    if not holding:
        raise InputError(
            "A data frame needs a row per person and a column that holds their series, as in "
            "`phenotypes.assign(series=series)`. For one person's series, give `[series]`."
        )
    atlases: dict[str, Series] = {}
    for name in holding:
        atlases |= _of_people(X[name], str(name), precomputed)
    return atlases, X.drop(columns=holding)


def taking_series(tags: Tags) -> Tags:
    """Tell scikit-learn that a sample is a whole series, which may have gaps."""
    tags.input_tags.two_d_array = False
    tags.input_tags.three_d_array = True
    tags.input_tags.allow_nan = True
    return tags


def _is_person(cell: Any) -> bool:
    return isinstance(cell, Mapping) or np.ndim(cell) == 2


def _of_people(people: Any, name: str, precomputed: bool) -> dict[str, Series]:
    if not isinstance(people, Collection) or isinstance(people, Mapping):
        raise InputError(f"Expected a list of series, not a {type(people).__name__}.")
    rows = list(people)
    read = Series.of_matrices if precomputed else Series.of
    if not any(isinstance(each, Mapping) for each in rows):
        return {name: read(rows)}
    keys = {frozenset(each if isinstance(each, Mapping) else ()) for each in rows}
    if len(keys) > 1 or not rows[0]:
        raise InputError("Everyone must be a dict from the same atlases' names to their series.")
    return {str(atlas): read([each[atlas] for each in rows]) for atlas in rows[0]}


def _as_array(series: Any) -> Array:
    """As floats. Single precision stays single, since a cohort's series can fill the memory."""
    return series if getattr(series, "dtype", None) == np.float32 else numbers(series)


def given_table(given: Any, rows: int, parameter: str) -> pd.DataFrame:
    """The caller's data frame with text for its columns' names; or one without columns."""
    if given is None:
        given = pd.DataFrame(index=range(rows))
    if not isinstance(given, pd.DataFrame):
        raise InputError(f"{parameter} must be a data frame, not a {type(given).__name__}.")
    if len(given) != rows:
        raise InputError(f"Expected {rows} rows of {parameter}, not {len(given)}.")
    table = given.rename(columns=str)
    if ID in table.index.names and ID not in table:
        table[ID] = table.index.get_level_values(ID)
    table.attrs = {"source": f"`{parameter}`"}
    return table


@dataclass(frozen=True, eq=False)
class GivenData:
    """The series and phenotypes that a caller passed, checked and matched by position."""

    atlases: Mapping[str, Series]
    table: pd.DataFrame  # With the caller's index; it has no columns if none were given
    precomputed: bool = False  # Whether everyone has a correlation matrix in place of a series

    @classmethod
    def of(cls, X: Any, phenotypes: pd.DataFrame | None, precomputed: bool = False) -> Self:
        atlases, beside = by_atlas(X, precomputed)
        count = len(next(iter(atlases.values())).values)
        if phenotypes is not None and beside is not None and len(beside.columns):
            raise InputError("Give phenotypes beside the series or as `phenotypes`, not both.")
        table = given_table(beside if phenotypes is None else phenotypes, count, "phenotypes")
        people = cls(atlases, table, precomputed)
        people.check_order(X, "series")
        return people

    def __len__(self) -> int:
        return len(self.table)

    @property
    def series(self) -> list[Array]:
        """In the first atlas."""
        return next(iter(self.atlases.values())).values

    def with_regions(self, regions: Sequence[str] | Mapping[str, Sequence[str]]) -> Self:
        """Name the regions of the first atlas, or of each atlas in a dict."""
        named = regions if isinstance(regions, Mapping) else {next(iter(self.atlases)): regions}
        unknown = [name for name in named if name not in self.atlases]
        if unknown:
            raise InputError(f"regions names {listing(unknown)}, in which there are no series.")
        renamed = {
            name: replace(self.atlases[name], regions=tuple(map(str, names)))
            for name, names in named.items()
        }
        return replace(self, atlases={**self.atlases, **renamed})

    def check_order(self, values: Any, what: str) -> None:
        """Refuse a shuffled index, because rows are matched by position."""
        if isinstance(values, pd.Series | pd.DataFrame) and len(self.table.columns):
            index = values.index
            own = self.table.index
            if not index.equals(own) and set(index) == set(own):
                raise InputError(
                    f"The {what} have the phenotypes' index in another order. Sort them alike."
                )

    def one_each(self, values: Any, what: str) -> pd.Series:
        """A value for each row, indexed by position."""
        cells = np.asarray(values, dtype=object)
        if cells.shape not in ((len(self),), (len(self), 1)):
            raise InputError(f"Expected {len(self)} {what}, not the shape {cells.shape}.")
        self.check_order(values, what)
        name = values.columns[0] if hasattr(values, "columns") else getattr(values, "name", None)
        return pd.Series(column_or_1d(cells, warn=True).tolist(), name=name)

    def column_of(self, labels: pd.Series) -> str:
        """The labels' name: that of a phenotype equal to them, which the models then do not get.

        Site and sex are not matched. If a diagnosis equals one of them, that is a confound.
        """
        for name, values in self.table.items():
            if meaning(str(name)) not in ("site", "sex") and _same(values, labels):
                return str(name)
        return labels.name if isinstance(labels.name, str) else "label"

    @property
    def ids(self) -> pd.Index:
        """The caller's ids. If they are not unique, each gets its row's position too."""
        ids = pd.Index(self.table.get(ID, self.table.index.get_level_values(0)), name=ID)
        if ids.is_unique and not ids.hasnans:
            return ids
        return pd.Index([f"{each}_row-{row}" for row, each in enumerate(ids)], name=ID)

    def _pooled(self) -> tuple[AtlasSeries, ...]:
        for each in self.atlases.values():
            count = each.values[0].shape[1]
            names = each.regions
            if not len(names) == len(set(names)) == count:
                raise InputError(
                    f"The series have {count} regions, but {len(names)} are named, with "
                    f"{len(set(names))} different names."
                )
        return tuple(
            AtlasSeries(
                Atlas.of(name, each.regions),
                [pool([own], self.precomputed) for own in each.values],
                as_given=each.values,
            )
            for name, each in self.atlases.items()
        )

    def cohort(self, groups: Any = None, features: Sequence[str] = ()) -> Cohort:
        """The cohort. Rows with one value of `groups`, or one participant_id, are one person."""
        shared = [] if groups is None else [self.one_each(groups, "groups")]
        if ID in self.table:
            shared.append(self.table[ID])
        table = self.table.set_axis(self.ids)
        people = independent_units(len(self), shared)
        cohort = Cohort.from_arrays(self._pooled(), table, people, self.precomputed)
        return replace(cohort, features=own_measures(table, features)) if features else cohort


def _same(one: pd.Series, other: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(one) and pd.api.types.is_numeric_dtype(other):
        return np.allclose(one.to_numpy(float), other.to_numpy(float), 1e-6, 0, equal_nan=True)
    return one.dropna().tolist() == other.dropna().tolist()


def warn_of_left_out(cohort: Cohort) -> None:
    """A caller has no cohort.tsv to read, and so is told who is left out."""
    left_out = cohort.left_out
    if left_out:
        reasons = listing((f"{row} ({each.reason})" for row, each in left_out.items()), 6)
        everyone = len(cohort) + len(left_out)
        log.warning("%d of %d rows were left out: %s.", len(left_out), everyone, reasons)


def compute_of(settings: CommonSettings) -> Compute:
    """The workers of the command line, without its progress bars."""
    return replace(Compute.from_settings(settings), progress=False)


def _refuse_transposed_shapes(series: Sequence[Any]) -> None:
    """Scans differ in length, and never in their regions."""
    shapes = {np.shape(each) for each in series}
    if len(shapes) < 2 or {len(shape) for shape in shapes} != {2}:
        return
    rows = {shape[0] for shape in shapes}
    columns = {shape[1] for shape in shapes}
    if len(rows) == 1:
        raise InputError(
            f"The series look transposed: all have {rows.pop()} rows, but from {min(columns)} to "
            f"{max(columns)} columns. {HOW_TO_TRANSPOSE} Where a region is missing, give a column "
            "of NaN."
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
    """Whether the rows are autocorrelated, and correlate in the same pattern in everyone.

    Both are true of regions, and not of volumes.
    """
    lines = min(MOST_LINES, *(len(each) for each in series))
    corners = np.array([numbers(each)[:lines, :MOST_LINES] for each in series[:MOST_PEOPLE]])
    if len(corners) < FEWEST_PEOPLE or min(corners.shape[1:]) < FEWEST_TO_TELL:
        return False
    corners[~np.isfinite(corners)] = 0
    rows = _unit(corners)
    if np.mean(np.sum(rows[..., 1:] * rows[..., :-1], axis=-1)) < LEAST_AUTOCORRELATION:
        return False
    of_columns = _agreement(_unit(corners.mT))
    return _agreement(rows) > max(LEAST_AGREEMENT, AGREEMENT_RATIO * of_columns)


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
