"""The one list of connectivity measures, and a cohort's matrices of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bids_ecgcn.connectivity import group_sem, tangent
from bids_ecgcn.connectivity.correlation import Correlations, partial, pearson
from bids_ecgcn.connectivity.directed import granger, orientation
from bids_ecgcn.connectivity.group_sem import FactoredGrams, sparse_sem, worth_factoring
from bids_ecgcn.connectivity.series import valid
from bids_ecgcn.connectivity.views import Views, log_correlation, matrix_log
from bids_ecgcn.core.cache import FeatureCache, checksum
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.pieces import empty_table, pieces
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EcSettings

NOT_CAUSAL = "A weight's direction is not causal evidence."


@dataclass(frozen=True, eq=False)
class Connectomes:
    """The connectivity of some people in one atlas. Each part is computed on first use."""

    series: Sequence[Array]
    settings: EcSettings = field(default_factory=EcSettings)
    compute: Compute = field(default_factory=Compute)
    precomputed: bool = False  # Whether `series` holds correlation matrices instead
    cache: FeatureCache = field(default_factory=FeatureCache)
    checksum: str = ""  # Of the series, where other series share the cache

    def take(self, rows: Array) -> "Connectomes":
        """Some of these people, with a cache of their own in memory."""
        series = [self.series[row] for row in rows]
        cache = FeatureCache(self.cache.work)
        own = checksum(*series)
        return Connectomes(series, self.settings, self.compute, self.precomputed, cache, own)

    def views(self, ordered: bool) -> Views:
        """`ordered` says that neighbouring rows are neighbours in time."""

        def make() -> Views:
            return Views.of(self.series, ordered, self.compute, self.precomputed, self.cache.work)

        return self.cache.get(("views", ordered, self.checksum), make, pin=True)

    @property
    def correlations(self) -> Correlations:
        make = Correlations.precomputed if self.precomputed else Correlations.of
        return self.cache.get(("correlations", self.checksum), lambda: make(self.series))

    @property
    def tangent(self) -> tangent.Embedding:
        """At the geometric mean of all of these people."""

        def make() -> tangent.Embedding:
            return tangent.embed_at_mean(self.correlations, compute=self.compute)

        return self.cache.kept(("tangent", self.precomputed, self.checksum), make)

    @property
    def ec(self) -> group_sem.SemSolution:
        """Eq. 1 over all of these people, as in the paper."""
        alpha = self.settings.ec_alpha
        tol = self.settings.ec_tolerance
        key = ("ec", alpha, tol, self.compute.device, self.precomputed, self.checksum)

        def solve() -> group_sem.SemSolution:
            if worth_factoring(max(map(len, self.series)), np.shape(self.series[0])[1]):
                grams = FactoredGrams.of(self.series, group_sem.precision(tol))
                return group_sem.solve(grams, alpha, tol, self.compute)
            return group_sem.solve(self.correlations.matrices, alpha, tol, self.compute)

        def make() -> group_sem.SemSolution:
            solution = self.cache.work.load(key)
            if solution is None:
                solution = solve()
                if solution.duality_gap <= tol:  # Else a later analysis would miss the warning.
                    self.cache.work.save(key, solution)
            return solution

        return self.cache.get(key, make, pin=True)

    @property
    def present(self) -> Array:
        """(subject, region): which regions each subject has."""

        def make() -> Array:
            if self.precomputed:
                return ~np.isnan([np.diagonal(each) for each in self.series])
            return np.array([valid(np.asarray(each))[1] for each in self.series])

        return self.cache.get(("present", self.checksum), make, pin=True)

    def table(self, measure: Callable[[Array], Array], edges: Edges) -> Array:
        """Everyone's (subject, edge) values of a measure, made a person at a time."""
        table = empty_table(len(self.series), edges.count)

        def fill(some: slice) -> None:
            for row, series in zip(table[some], self.series[some], strict=True):
                row[:] = edges.vectorize(measure(series))

        self.compute.map(fill, pieces(len(table), edges.regions**2))
        return table

    def log_correlations(self) -> Array:
        """Everyone's (subject, edge) `log_correlation`."""
        log = matrix_log if self.precomputed else log_correlation
        return self.table(log, Edges(np.shape(self.series[0])[1], directed=False))


@dataclass(frozen=True, eq=False)
class RunMatrix:
    """One run's (source, target) matrix."""

    matrix: Array
    converged: bool = True
    details: Mapping[str, Any] = field(default_factory=dict)  # For its sidecar


@dataclass(frozen=True)
class Measure:
    title: str
    description: str  # A sentence for the sidecar and the methods text
    of_series: Callable[[Array], Array] | None = None  # (volume, region) to (source, target)
    of_correlations: Callable[[Correlations], Array] | None = None  # The same for many at once
    directed: bool = False
    non_negative: bool = False
    lagged: bool = False  # Needs to know which volumes are neighbours in time
    written: bool = False  # The participant level writes it for every run
    modelled: bool = True  # It can stand before the + in a model's name

    transductive = False  # A person's values depend on everyone else's data
    has_reference = False  # They depend on a reference that is fitted to the training set

    @property
    def sidecar(self) -> dict[str, Any]:
        return {
            "RelationshipMeasure": self.title,
            "MeasureDescription": self.description,
            "Directed": self.directed,
            "NonNegative": self.non_negative,
            "ValidDiagonal": False,
        }

    def of_run(self, series: Array, settings: EcSettings) -> RunMatrix:
        assert self.of_series is not None
        return RunMatrix(self.of_series(series))

    def matrices(self, people: Connectomes, reference: Array | None = None) -> Array:
        """(subject, source, target). Without a `reference`, these people set their own."""
        if self.of_correlations:
            return self.of_correlations(people.correlations)
        assert self.of_series is not None
        return np.array(people.compute.map(self.of_series, people.series))

    def fit(self, people: Connectomes, train: Array) -> tuple[Array, Array | None]:
        """Everyone's matrices, and the reference that the training subjects set for them."""
        return self.matrices(people), None


class _Tangent(Measure):
    has_reference = True

    def matrices(self, people: Connectomes, reference: Array | None = None) -> Array:
        if reference is None:
            return people.tangent.tangents
        return tangent.embed(people.correlations, reference, people.compute).tangents

    def fit(self, people: Connectomes, train: Array) -> tuple[Array, Array | None]:
        embedding = people.tangent
        if len(train) < len(people.series):
            embedding = tangent.embed_at_mean(people.correlations, train, embedding)
        return embedding.tangents, embedding.reference


class _GroupSem(Measure):
    transductive = True

    def matrices(self, people: Connectomes, reference: Array | None = None) -> Array:
        return people.ec.weights


class _Sem(Measure):
    def of_run(self, series: Array, settings: EcSettings) -> RunMatrix:
        weights, gap = sparse_sem(series, settings.ec_alpha, settings.ec_tolerance)
        converged = bool(gap <= settings.ec_tolerance)
        details = {"Alpha": settings.ec_alpha, "DualityGap": float(gap), "Converged": converged}
        return RunMatrix(weights, converged, details)


MEASURES: dict[str, Measure] = {
    "ec": _GroupSem(
        "Group-constrained sparse SEM (Jun et al. 2020, Eq. 1)",
        f"The source's weight in predicting the target, on edges that a group shares. {NOT_CAUSAL}",
        directed=True,
    ),
    "pearson": Measure(
        "Pearson correlation",
        "Over the kept volumes, with no shrinkage.",
        pearson,
        Correlations.pearson,
        written=True,
    ),
    "partial": Measure(
        "Partial correlation",
        "From the correlation matrix with Ledoit-Wolf shrinkage.",
        partial,
        Correlations.partial,
        written=True,
    ),
    "tangent": _Tangent(
        "Tangent-space connectivity",
        "The shrunk correlation matrix in the tangent space at a group's geometric mean.",
    ),
    "sem": _Sem(
        "Sparse structural equation model",
        "The source's weight when the z-scored target is regressed on all other regions with an "
        f"L1 penalty: Eq. 1 of Jun et al. (2020) for one run. {NOT_CAUSAL}",
        directed=True,
        written=True,
        modelled=False,
    ),
    "granger": Measure(
        "Pairwise Granger causality",
        "The log ratio of the target's residual variance without and with the source's previous "
        f"volume, over kept volumes that are neighbours in time. {NOT_CAUSAL}",
        granger,
        directed=True,
        non_negative=True,
        lagged=True,
        written=True,
    ),
    "orientation": Measure(
        "Skewness-based orientation",
        "Positive values are evidence for source to target, if signals are positively skewed.",
        orientation,
        directed=True,
        written=True,
        modelled=False,
    ),
}
