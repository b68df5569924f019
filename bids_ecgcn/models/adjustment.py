"""Phenotypes as regressors, and their removal from features, as estimated in training subjects.

A `Term` codes a category as indicators, and a number as a linear spline. An `Adjustment` regresses
covariates out of features, and removes site effects by ComBat (Johnson et al. 2007; Fortin et al.
2018). Diagnoses play no part. ComBat is written here because a saved model must apply it to one
person, from any site, which the libraries refuse.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import State
from bids_ecgcn.settings.model import AdjustmentSettings

# What can differ between a person's two visits, and the phenotype that says how it did
CHANGES = {
    name: f"{name}_change"
    for name in (
        *("mean_fd", "volumes", "repetition_time"),
        *("protocol", "preprocessing", "scanner", "site"),
    )
}
UNCHANGED = "none"  # The change of a category that stayed the same
# The outcome's own value before follow-up, if it is a number and if it is a label
BASELINE_VALUE = "baseline_value"
BASELINE_LABEL = "baseline_label"
AT_BASELINE = (BASELINE_VALUE, BASELINE_LABEL)
BETWEEN_VISITS = "days_between_visits"
MIN_MEMBERS = 5  # A mean over fewer people would describe individuals

COMBAT_STEPS = 10
TINY = 1e-12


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

    def with_knots(self, count: int, column: pd.Series) -> Self:
        """A number as a linear spline, with evenly spaced knots between the same ends."""
        if not self.knots:
            return self
        ends = np.log1p(self.knots) if self.logged else self.knots
        knots = np.linspace(ends[0], ends[-1], count)
        knots = np.expm1(knots) if self.logged else knots
        return replace(self, knots=tuple(knots.tolist()))._centred(column)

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
        values = column.to_numpy(float)
        knots = np.array(self.knots)
        if self.logged:
            values = np.log1p(values.clip(0))
            knots = np.log1p(knots)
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
        levels = tuple(state["Levels"])
        knots = tuple(state["Knots"])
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


@dataclass(frozen=True, eq=False)
class ComBat:
    """Each site's shift and scale. Someone from any other site is left as they are."""

    term: Term
    shifts: Array  # (site, feature)
    scales: Array  # (site, feature)

    @classmethod
    def fit(cls, values: Array, term: Term, phenotypes: pd.DataFrame) -> Self:
        """From centred (subject, feature) values, with covariates removed."""
        by_site = [values[members == 1] for members in term.known(phenotypes).T]
        for each in by_site:  # What few of a site's people have says nothing of the site
            each[:, (~np.isnan(each)).sum(axis=0) < MIN_MEMBERS] = 0
            each[np.isnan(each)] = 0
        variance = np.average([each.var(axis=0) for each in by_site], 0, list(map(len, by_site)))
        varying = variance > TINY
        spread = np.sqrt(variance)
        shifts = np.zeros((len(by_site), len(spread)), np.float32)
        scales = np.ones_like(shifts)
        for site, each in enumerate(by_site if varying.any() else []):
            shift, scales[site, varying] = _shrunk_effects(each[:, varying] / spread[varying])
            shifts[site, varying] = shift * spread[varying]
        return cls(term, shifts, scales)

    def effects(self, phenotypes: pd.DataFrame) -> tuple[Array, Array]:
        """Each subject's (subject, feature) shifts and scales."""
        members = np.nan_to_num(self.term.known(phenotypes)).astype(np.float32)
        return members @ self.shifts, members @ self.scales + (1 - members.sum(1, keepdims=True))


def _shrunk_effects(values: Array) -> tuple[Array, Array]:
    """One site's (feature,) means and SDs of standardised features, by empirical Bayes."""
    size = len(values)
    means = values.mean(axis=0, dtype=float)
    variances = values.var(axis=0, ddof=1, dtype=float)
    typical = variances.mean()
    between = means.var() * size
    shape = 2 + typical**2 / (variances.var() + TINY)
    shrunk = variances + TINY
    for _ in range(COMBAT_STEPS):
        shifts = (between * means + shrunk * means.mean()) / (between + shrunk)
        squares = (size - 1) * variances + size * (means - shifts) ** 2
        shrunk = (squares / 2 + typical * (shape - 1)) / (size / 2 + shape - 1) + TINY
    return shifts, np.sqrt(shrunk)


@dataclass(frozen=True, eq=False)
class Adjustment:
    """With neither covariates nor sites, it only centres. NaN stays NaN."""

    mean: Array  # (feature,)
    covariates: tuple[Term, ...]
    slopes: Array  # (membership, feature)
    sites: ComBat | None = None

    @classmethod
    def fit(cls, values: Array, phenotypes: pd.DataFrame, settings: AdjustmentSettings) -> Self:
        """From the training subjects' (subject, feature) values and phenotypes."""
        mean = mean_of_present(values)
        covariates = usable(Term.of(phenotypes[name]) for name in settings.covariates)
        site = usable(
            [Term.of_categories(phenotypes[settings.harmonize])] if settings.harmonize else []
        )
        result = cls(mean, covariates, np.zeros((0, len(mean)), np.float32))
        if covariates:
            solver = np.linalg.pinv(
                centred_memberships((*covariates, *site), phenotypes), rtol=1e-8
            )
            rows = solver[: sum(len(term.mean) for term in covariates)].astype(np.float32)
            result = replace(result, slopes=rows @ np.nan_to_num(values - mean))
        if site:
            residuals = result(values, phenotypes)
            result = replace(result, sites=ComBat.fit(residuals, site[0], phenotypes))
        return result

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.covariates, *([self.sites.term] if self.sites else []))

    def __getitem__(self, features: slice | Array) -> Self:
        """For some of the features."""
        sites = self.sites and ComBat(
            self.sites.term, self.sites.shifts[:, features], self.sites.scales[:, features]
        )
        return type(self)(self.mean[features], self.covariates, self.slopes[:, features], sites)

    def __call__(self, values: Array, phenotypes: pd.DataFrame) -> Array:
        result = values - self.mean
        if self.covariates:
            result -= each_times(centred_memberships(self.covariates, phenotypes), self.slopes)
        if self.sites:
            shifts, scales = self.sites.effects(phenotypes)
            result = (result - shifts) / scales
        return result

    def state(self) -> State:
        arrays = {"mean": self.mean, "slopes": self.slopes}
        sites = self.sites
        if sites:
            arrays |= {"site_shifts": sites.shifts, "site_scales": sites.scales}
        covariates = [term.state() for term in self.covariates]
        return State({"Covariates": covariates, "Sites": sites and sites.term.state()}, arrays)

    @classmethod
    def from_state(cls, state: State) -> Self:
        arrays = state.arrays
        sites = state.values["Sites"]
        covariates = tuple(map(Term.from_state, state.values["Covariates"]))
        if sites:
            sites = ComBat(Term.from_state(sites), arrays["site_shifts"], arrays["site_scales"])
        return cls(arrays["mean"], covariates, arrays["slopes"], sites)
