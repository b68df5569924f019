"""Everything that a model may know about the subjects. It holds no labels."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bids_ecgcn.connectivity.connectomes import Connectomes
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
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
            self._latest = self.block_of(measure, MEASURES[measure].matrices(self.connectomes))
        return self._latest

    def block_of(self, measure: str, matrices: Array) -> Block:
        """From (subject, source, target) matrices."""
        edges = Edges(matrices.shape[1], MEASURES[measure].directed)
        present = self.connectomes.correlations.present
        values = edges.vectorize(blank_missing(matrices.astype(np.float32, copy=False), present))
        return Block(measure, values, self.cohort.atlas, edges)
