"""Phenotypes as numbers, coded from training subjects so that anyone can be coded alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array

DEMOGRAPHICS = ("age", "sex", "site", "mean_fd")
MIN_MEMBERS = 5  # A mean over fewer people would describe individuals


@dataclass(frozen=True, eq=False)
class Term:
    """One phenotype as memberships that sum to 1: of its category, or of the two nearest knots."""

    name: str
    levels: tuple[str, ...]  # Empty for a number
    knots: tuple[float, ...]  # Empty for a category
    mean: Array  # (membership,), over the training subjects
    logged: bool = False  # Between the knots, a number counts by log(1 + its value)

    @classmethod
    def of_categories(cls, column: pd.Series) -> Self | None:
        """None if the column tells nobody apart."""
        counts = column.dropna().astype("str").value_counts()
        levels = tuple(sorted(counts.index[counts >= MIN_MEMBERS]))
        return (
            cls(str(column.name), levels, (), np.empty(0))._centred(column) if levels[1:] else None
        )

    @classmethod
    def of(cls, column: pd.Series, sds: float | None = None, logged: bool = False) -> Self | None:
        """A number is a straight line that ends `sds` SDs from its mean, which is nobody's value.

        By default it ends at the first whole number of SDs that takes in everybody.
        """
        if not pd.api.types.is_numeric_dtype(column):
            return cls.of_categories(column)
        known = column.dropna().to_numpy(float)
        if not len(known) or len(known) - column.value_counts().iloc[0] < MIN_MEMBERS:
            return None
        known = np.log1p(known.clip(0)) if logged else known
        reach = known.std() * sds if sds else known.std() * np.ceil(_furthest(known))
        ends = known.mean() + np.array([-reach, reach])
        knots = tuple((np.expm1(ends) if logged else ends).tolist())
        return cls(str(column.name), (), knots, np.empty(0), logged)._centred(column)

    def _centred(self, column: pd.Series) -> Self:
        return replace(self, mean=mean_of_present(self.known(column.to_frame())))

    def known(self, phenotypes: pd.DataFrame) -> Array:
        """(subject, membership); NaN for a missing value or a category not met in training."""
        if self.name not in phenotypes:
            return np.full((len(phenotypes), len(self.knots or self.levels)), np.nan)
        column = phenotypes[self.name]
        if not self.knots:
            words = column.astype("str").to_numpy(object)
            matches = words[:, None] == np.array(self.levels, object)
            return np.where(matches.any(axis=1, keepdims=True), matches, np.nan)
        values, knots = column.to_numpy(float), np.array(self.knots)
        if self.logged:
            values, knots = np.log1p(values.clip(0)), np.log1p(knots)
        return np.array([np.interp(values, knots, heights) for heights in np.eye(len(knots))]).T

    def __call__(self, phenotypes: pd.DataFrame) -> Array:
        """The same, with the training mean for whoever is not known."""
        memberships = self.known(phenotypes)
        return np.where(np.isnan(memberships), self.mean, memberships)

    def state(self) -> dict[str, Any]:
        ends = {"Knots": self.knots, "Logged": self.logged}
        return {"Name": self.name, "Levels": self.levels, **ends, "Mean": self.mean.tolist()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        levels, knots = tuple(state["Levels"]), tuple(state["Knots"])
        return cls(state["Name"], levels, knots, np.array(state["Mean"]), state["Logged"])


def usable(terms: Iterable[Term | None]) -> tuple[Term, ...]:
    return tuple(term for term in terms if term)


def centred_memberships(terms: Sequence[Term], phenotypes: pd.DataFrame) -> Array:
    """(subject, membership), zero for an average subject and for one who is not known."""
    nobody = np.empty((len(phenotypes), 0))
    return np.hstack([nobody, *(term(phenotypes) - term.mean for term in terms)])


def each_times(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix` a row at a time, so that not even rounding depends on the other rows."""
    return (np.ascontiguousarray(rows, matrix.dtype)[:, None] @ matrix)[:, 0]


def _furthest(values: Array) -> float:
    return np.abs(values - values.mean()).max() / values.std()
