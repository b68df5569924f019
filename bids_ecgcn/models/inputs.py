"""Everything that the classifiers may know about the subjects. It holds no labels."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from bids_ecgcn.connectivity import group_sem, tangent
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.granger import granger
from bids_ecgcn.connectivity.series import blank_missing, mean_of_present
from bids_ecgcn.connectivity.windows import log_correlation
from bids_ecgcn.core.data import Array, Cohort, Edges
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

MEASURES = ("ec", "pearson", "partial", "tangent", "granger")
DIRECTED = ("ec", "granger")


@dataclass(frozen=True, eq=False)
class Features:
    """The edges that vary among the training subjects, centred on their mean.

    The edges of a region that a subject lacks are zero: that is, the training mean.
    """

    values: Array  # (subject, column), float32
    columns: Array  # Each column's feature index in `edges`
    edges: Edges

    @classmethod
    def of(cls, values: Array, edges: Edges, train: Array) -> "Features":
        """From (subject, feature) values with NaN where missing."""
        training = values[train]
        columns = np.flatnonzero(np.fmax.reduce(training) > np.fmin.reduce(training))
        centred = values.take(columns, axis=1) - mean_of_present(training)[columns]
        centred[np.isnan(centred)] = 0
        return cls(centred, columns, edges)


@dataclass(eq=False)
class Inputs:
    """A cohort, with its connectivity computed on first use and shared by all models."""

    cohort: Cohort
    settings: GroupSettings
    compute: Compute
    groups: Array  # (subject,): those with one value are never on both sides of a split
    terms: tuple[str, ...] = ()  # The phenotypes of the population graph
    _values: dict[str, Array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.cohort)

    @cached_property
    def correlations(self) -> Correlations:
        return Correlations.of(self.cohort.series)

    @cached_property
    def ec(self) -> group_sem.Solution:
        """Eq. 1 over all subjects, as in the paper."""
        alpha, tol = self.settings.ec_alpha, self.settings.ec_tolerance
        return group_sem.solve(self.correlations.matrices, alpha, tol, self.compute)

    @cached_property
    def windowed(self) -> Array:
        """(subject, region, region) log correlations, each from that subject's series alone."""
        return np.array(self.compute.map(log_correlation, self.cohort.series))

    @cached_property
    def _tangent(self) -> tangent.Embedding:
        return tangent.embed_at_mean(self.correlations, compute=self.compute)

    def edges(self, measure: str) -> Edges:
        return Edges(self.cohort.series[0].shape[1], measure in DIRECTED)

    def values(self, measure: str) -> Array:
        """A measure's (subject, feature) values over the whole cohort, NaN where missing."""
        if measure not in self._values:
            self._values.clear()  # Models take turns, so only the latest is worth its memory
            self._values[measure] = self._vectorized(self._matrices(measure), measure)
        return self._values[measure]

    def features(self, measure: str) -> Callable[[Array], Features]:
        """A function from training indices to everyone's features. Workers may call it."""
        edges, phenotypes, settings = self.edges(measure), self.cohort.phenotypes, self.settings

        def adjusted(values: Array, train: Array) -> Features:
            if settings.adjusted_for:
                adjustment = Adjustment.fit(values[train], phenotypes.iloc[train], settings)
                values = adjustment(values, phenotypes)
            return Features.of(values, edges, train)

        if measure != "tangent":
            return partial(adjusted, self.values(measure))
        self._values.clear()
        correlations, start = self.correlations, self._tangent

        def at_training_mean(train: Array) -> Features:
            tangents = tangent.embed_at_mean(correlations, train, start).tangents
            return adjusted(self._vectorized(tangents, measure), train)

        return at_training_mean

    def require_adjacency(self, user: str) -> None:
        """Refuse work that pairs neighbouring volumes when neighbours are not known."""
        if not self.cohort.gaps_known:
            raise InputError(
                f"{user} needs to know which volumes are neighbours, but the input series had "
                "censored volumes removed without a record of which. Choose other --models."
            )

    def _matrices(self, measure: str) -> Array:
        if measure == "ec":
            return self.ec.weights
        if measure == "tangent":
            return self._tangent.tangents
        if measure == "granger":
            self.require_adjacency("Granger causality")
            return np.array(self.compute.map(granger, self.cohort.series), np.float32)
        return getattr(self.correlations, measure)()

    def _vectorized(self, matrices: Array, measure: str) -> Array:
        blanked = blank_missing(matrices.astype(np.float32, copy=False), self.correlations.present)
        return self.edges(measure).vectorize(blanked)
