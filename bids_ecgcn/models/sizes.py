"""What a model's memory is counted in. All amounts are in MB."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bids_ecgcn.connectivity.grams import worth_factoring
from bids_ecgcn.connectivity.group_sem import targets_per_task
from bids_ecgcn.core.data import Edges
from bids_ecgcn.core.pieces import table_precision

MB = 2**20


@dataclass(frozen=True)
class Memory:
    worker: float  # For each worker, while the model trains
    shared: float = 0  # Once, while it trains
    kept: Mapping[str, float] = field(default_factory=dict)  # Until the end; alike names count once


@dataclass(frozen=True)
class Sizes:
    subjects: int
    regions: tuple[int, ...]  # Of each atlas
    volumes: int  # Of the longest series
    series: float
    folds: int  # Over all repeats
    permutations: int | None  # As asked for

    @property
    def stack(self) -> float:
        """A float32 (subject, region, region) array of the first atlas."""
        return 4 * self.subjects * self.regions[0] ** 2 / MB

    @property
    def square(self) -> float:
        """A float32 (subject, subject) array."""
        return 4 * self.subjects**2 / MB

    def table(self, directed: bool = False, atlas: int = 0) -> float:
        """Everyone's edges."""
        values = self.subjects * Edges(self.regions[atlas], directed).count
        return values * table_precision(values).itemsize / MB

    def solver(self, subjects: int) -> float:
        """One worker's arrays, as it solves some targets of Eq. 1."""
        regions = self.regions[0]
        return 7 * 4 * subjects * min(regions, targets_per_task(subjects, regions)) * regions / MB

    @property
    def group_ec(self) -> Memory:
        """It starts from the series, or from correlations in both precisions."""
        factors = self.stack * self.volumes / self.regions[0]
        given = 2 * factors if worth_factoring(self.volumes, self.regions[0]) else 4 * self.stack
        return Memory(self.solver(self.subjects), given, {"ec": 2 * self.table()})
