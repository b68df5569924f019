"""Everything that a model may know about the subjects. It holds no labels."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bids_ecgcn.connectivity.connectomes import Connectomes
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.pieces import empty_table, pieces
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.group import TrainingSettings


@dataclass(eq=False)
class Inputs:
    """A cohort, with its connectivity computed on first use and shared by all models."""

    cohort: Cohort
    settings: TrainingSettings = field(default_factory=TrainingSettings)
    compute: Compute = field(default_factory=Compute)
    families: Array | None = None  # (subject,): those with one value are never split up
    terms: tuple[str, ...] = ()  # The phenotypes of the paper's population graph
    neighbours_by: tuple[str, ...] = ()  # Those of the default model's
    # What a model has worked out without labels, and may need again
    prepared: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _latest: Block | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.cohort)

    @property
    def groups(self) -> Array:
        return np.arange(len(self)) if self.families is None else self.families

    @cached_property
    def by_atlas(self) -> list[Connectomes]:
        atlases = self.cohort.atlases
        return [Connectomes(each.series, self.settings, self.compute) for each in atlases]

    @property
    def connectomes(self) -> Connectomes:
        return self.by_atlas[0]

    def run_on(self, compute: Compute) -> None:
        self.compute = compute
        for each in self.by_atlas:
            each.compute = compute

    def block(self, measure: str) -> Block:
        """A measure over the whole cohort. Models take turns, so only the latest is kept."""
        if self._latest is None or self._latest.kind != measure:
            self._latest = None
            self._latest = self._made(measure)
        return self._latest

    def block_of(self, measure: str, matrices: Array) -> Block:
        """From (subject, source, target) matrices."""
        edges = Edges(matrices.shape[1], MEASURES[measure].directed)
        values, present = empty_table(len(self), edges.count), self.connectomes.present
        for some in pieces(len(self), edges.count):
            values[some] = edges.vectorize(matrices[some])
        for subject in np.flatnonzero(~present.all(axis=1)):
            values[subject, edges.vectorize(~np.outer(present[subject], present[subject]))] = np.nan
        return Block(measure, values, self.cohort.atlas, edges)

    def forget(self) -> None:
        """Make room for the next model. All of it is made again if it is asked for."""
        self._latest = None
        self.prepared.clear()
        self.connectomes.forget_correlations()

    def _made(self, measure: str) -> Block:
        people, of_series = self.connectomes, MEASURES[measure].of_series
        if of_series is None or self.cohort.ready_made:
            return self.block_of(measure, MEASURES[measure].matrices(people))
        edges = Edges(len(self.cohort.atlas.names), MEASURES[measure].directed)
        return Block(measure, people.table(of_series, edges), self.cohort.atlas, edges)
