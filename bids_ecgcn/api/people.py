"""From what a Python caller gives to the rows of an analysis."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from bids_ecgcn.api.series import Series, by_atlas
from bids_ecgcn.cohort.phenotypes import own_measures
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Atlas, AtlasSeries, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import independent_units
from bids_ecgcn.inputs.phenotypes.columns import meaning
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import CommonSettings

ID = "participant_id"
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GivenData:
    """The series and phenotypes that a caller passed, checked and matched by position."""

    atlases: Mapping[str, Series]
    table: pd.DataFrame  # With the caller's index; it has no columns if none were given

    @classmethod
    def of(cls, X: Any, phenotypes: pd.DataFrame | None) -> Self:
        atlases, beside = by_atlas(X)
        count = len(next(iter(atlases.values())).values)
        if phenotypes is None:
            phenotypes = pd.DataFrame(index=range(count)) if beside is None else beside
        elif not isinstance(phenotypes, pd.DataFrame):
            raise InputError(f"phenotypes must be a data frame, not a {type(phenotypes).__name__}.")
        elif beside is not None and len(beside.columns):
            raise InputError("Give phenotypes beside the series or as `phenotypes`, not both.")
        if len(phenotypes) != count:
            raise InputError(f"Expected {count} rows of phenotypes, not {len(phenotypes)}.")
        table = phenotypes.rename(columns=str)
        if ID in table.index.names and ID not in table:
            table[ID] = table.index.get_level_values(ID)
        table.attrs = {"source": "`phenotypes`"}
        people = cls(atlases, table)
        people.check_order(X, "series")
        return people

    def __len__(self) -> int:
        return len(self.table)

    def with_regions(self, regions: Sequence[str] | Mapping[str, Sequence[str]]) -> Self:
        """Name the regions of the first atlas, or of each atlas in a dict."""
        named = regions if isinstance(regions, Mapping) else {next(iter(self.atlases)): regions}
        if unknown := [name for name in named if name not in self.atlases]:
            raise InputError(f"regions names {listing(unknown)}, in which there are no series.")
        renamed = {
            name: replace(self.atlases[name], regions=tuple(map(str, names)))
            for name, names in named.items()
        }
        return replace(self, atlases={**self.atlases, **renamed})

    def check_order(self, values: Any, what: str) -> None:
        """Rows are matched by position, which is plainly wrong if their index is shuffled."""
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
        """What the labels are called. A phenotype that they are is kept from the models by name.

        A diagnosis can equal site or sex by a fault of design, so those must be named as labels.
        """
        for name, values in self.table.items():
            if meaning(str(name)) not in ("site", "sex") and _same(values, labels):
                return str(name)
        return labels.name if isinstance(labels.name, str) else "label"

    @property
    def ids(self) -> pd.Index:
        """The caller's; where a person has several rows, each with its position."""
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
            AtlasSeries(Atlas.of(name, each.regions), [pool([own]) for own in each.values])
            for name, each in self.atlases.items()
        )

    def cohort(self, groups: Any = None, features: Sequence[str] = ()) -> Cohort:
        """Rows with one value of `groups`, or one participant_id, are never split up."""
        shared = [] if groups is None else [self.one_each(groups, "groups")]
        if ID in self.table:
            shared.append(self.table[ID])
        table = self.table.set_axis(self.ids)
        cohort = Cohort.from_arrays(self._pooled(), table, independent_units(len(self), shared))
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
    return replace(Compute.from_settings(settings), progress=False)
