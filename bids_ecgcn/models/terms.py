"""Phenotypes as numbers, coded from training subjects so that anyone can be coded alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array

MIN_MEMBERS = 3  # A rarer category would describe individuals


@dataclass(frozen=True, eq=False)
class Term:
    """One phenotype as memberships that sum to 1: of its category, or of the two nearest knots."""

    name: str
    levels: tuple[str, ...]  # Empty for a number
    knots: tuple[float, ...]  # Empty for a category
    mean: Array  # (membership,), over the training subjects

    @classmethod
    def fit(cls, column: pd.Series, knots: int) -> Self | None:
        """With no `knots`, numbers are categories too. None if the column tells nobody apart."""
        known, name = column.dropna(), str(column.name)
        levels: list[str] = []
        places: list[float] = []
        if knots and len(known) and pd.api.types.is_numeric_dtype(known):
            places = np.unique(
                np.quantile(known.to_numpy(float), np.linspace(0, 1, knots))
            ).tolist()
        else:
            counts = known.astype("str").value_counts()
            levels = sorted(counts.index[counts >= MIN_MEMBERS])
        if len(levels) + len(places) < 2:
            return None
        memberships = cls(name, tuple(levels), tuple(places), np.empty(0)).known(column.to_frame())
        return cls(name, tuple(levels), tuple(places), mean_of_present(memberships))

    def known(self, phenotypes: pd.DataFrame) -> Array:
        """(subject, membership); NaN for a missing value or a category not met in training."""
        column = phenotypes.get(self.name, pd.Series(np.nan, phenotypes.index))
        if self.knots:
            values = column.to_numpy(float)
            return np.array([np.interp(values, self.knots, y) for y in np.eye(len(self.knots))]).T
        matches = column.astype("str").to_numpy(object)[:, None] == np.array(self.levels, object)
        return np.where(matches.any(axis=1, keepdims=True), matches, np.nan)

    def __call__(self, phenotypes: pd.DataFrame) -> Array:
        """The same, with the training mean for whoever is not known."""
        memberships = self.known(phenotypes)
        return np.where(np.isnan(memberships), self.mean, memberships)


def fit_terms(phenotypes: pd.DataFrame, names: Sequence[str], knots: int) -> tuple[Term, ...]:
    return tuple(term for name in names if (term := Term.fit(phenotypes[name], knots)))


def each_times(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix` a row at a time, so that not even rounding depends on the other rows."""
    return (np.ascontiguousarray(rows, matrix.dtype)[:, None] @ matrix)[:, 0]
