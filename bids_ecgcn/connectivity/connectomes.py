"""Some people's series in one atlas, with what several measures and models need of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bids_ecgcn.connectivity import group_sem, tangent
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.grams import Factored, worth_factoring
from bids_ecgcn.connectivity.series import valid
from bids_ecgcn.connectivity.views import Views
from bids_ecgcn.connectivity.windows import log_correlation
from bids_ecgcn.core.data import Array, Edges, is_ready_made
from bids_ecgcn.core.pieces import empty_table, pieces
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EcSettings


@dataclass(eq=False)
class Connectomes:
    """Each part is computed on first use. None of it depends on labels."""

    series: Sequence[Array]
    settings: EcSettings = field(default_factory=EcSettings)
    compute: Compute = field(default_factory=Compute)
    _views: dict[bool, Views] = field(default_factory=dict, init=False)

    def views(self, ordered: bool) -> Views:
        if ordered not in self._views:
            self._views[ordered] = Views.of(self.series, ordered, self.compute)
        return self._views[ordered]

    @cached_property
    def correlations(self) -> Correlations:
        if is_ready_made(self.series[0]):
            return Correlations.ready_made(self.series)
        return Correlations.of(self.series)

    @cached_property
    def ec(self) -> group_sem.Solution:
        """Eq. 1 over all of these people, as in the paper."""
        alpha, tol = self.settings.ec_alpha, self.settings.ec_tolerance
        if worth_factoring(max(map(len, self.series)), np.shape(self.series[0])[1]):
            grams = Factored.of(self.series, group_sem.precision(tol))
            return group_sem.solve(grams, alpha, tol, self.compute)
        return group_sem.solve(self.correlations.matrices, alpha, tol, self.compute)

    @cached_property
    def present(self) -> Array:
        """(subject, region)"""
        if is_ready_made(self.series[0]):
            return ~np.isnan([np.diagonal(each) for each in self.series])
        return np.array([valid(np.asarray(each))[1] for each in self.series])

    def table(self, measure: Callable[[Array], Array], edges: Edges) -> Array:
        """Everyone's (subject, edge) values of a measure, made a person at a time."""
        table = empty_table(len(self.series), edges.count)

        def fill(some: slice) -> None:
            for row, series in zip(table[some], self.series[some], strict=True):
                row[:] = edges.vectorize(measure(series))

        self.compute.map(fill, pieces(len(table), edges.regions**2))
        return table

    def log_correlations(self) -> Array:
        """(subject, pair), each from that subject's series alone."""
        return self.table(log_correlation, Edges(np.shape(self.series[0])[1], directed=False))

    def forget_correlations(self) -> None:
        vars(self).pop("correlations", None)

    def forget_views(self) -> None:
        self._views.clear()

    @cached_property
    def windowed(self) -> Array:
        """(subject, region, region) log correlations, each from that subject's series alone."""
        return np.array(self.compute.map(log_correlation, self.series))

    @cached_property
    def tangent(self) -> tangent.Embedding:
        return tangent.embed_at_mean(self.correlations, compute=self.compute)
