"""Parcellation: each region's mean over its usable voxels, from a few volumes at a time.

A voxel is usable if it is finite and not constant over the kept volumes. The image is never held
whole, so all voxels are summed as they arrive, and the constant ones are subtracted at the end.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bids_ecgcn.core.data import Array

BLOCK_BYTES = 2**21
# Taking a larger constant back out of a sum would cost the other voxels their precision.
MAX_SUBTRACTED = 1e7
MIN_FILLED = 0.95  # Of the voxels that have a value in the fullest volume
SAMPLED_VOLUMES = 4  # Enough to see that nearly any voxel varies

Blocks = Callable[[], Iterable[Array]]


@dataclass(frozen=True, eq=False)
class Means:
    """One run's raw regional means under one atlas."""

    series: Array  # (volume, region); NaN for a region with no usable voxel
    coverage: Array  # (region,): the share of its voxels or vertices that were used
    filled: Array  # (volume,): how many labelled voxels are neither 0 nor NaN
    quality: Mapping[str, Any]  # Fields of `Quality` that say how the atlas was laid on
    pictures: Mapping[str, Array] = field(default_factory=dict)
    of_all_volumes: bool = False  # Keeping every volume would give the same

    def empty(self, kept: Array) -> Array:
        """The kept volumes that lack much of the brain. One would make all regions correlate."""
        return kept & (self.filled < MIN_FILLED * self.filled[kept].max())


class Sums(NamedTuple):
    """Regional sums over some voxels. Those of disjoint sets of voxels can be added."""

    totals: Array  # (volume, region)
    counts: Array  # (region,): the voxels that are in them
    filled: Array  # As in `Means`
    doubtful: int  # Voxels that would be judged otherwise if every volume were kept

    def averaged(self, expected: Array) -> tuple[Array, Array]:
        """The series and the coverage, given each region's full size."""
        series = self.totals / np.where(self.counts > 0, self.counts, np.nan)
        return series, self.counts / np.maximum(np.maximum(expected, self.counts), 1)

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.add, self, other))


def regional_sums(
    blocks: Blocks, atlases: Sequence[tuple[Array, int]], kept: Array, zero: float = 0
) -> list[Sums]:
    """The sums under each of the `atlases`: its voxels' regions (or -1), and how many there are.

    `blocks()` yields (volume, voxel) arrays in time order. They are read once, or twice if a voxel
    is finite in only some kept volumes. `zero` is the stored number that stands for 0.
    """
    first = [_RunningSums(rows, regions, kept, zero) for rows, regions in atlases]
    _feed(blocks, first)
    again = {n: each.over_usable() for n, each in enumerate(first) if each.must_be_repeated()}
    if again:
        _feed(blocks, list(again.values()))
    return [
        Sums(
            again[n].totals if n in again else each.corrected(),
            each.counts(),
            each.filled,
            each.doubtful(),
        )
        for n, each in enumerate(first)
    ]


def sums_of_whole(values: Array, rows: Array, regions: int, kept: Array) -> Sums:
    """`regional_sums` for a whole (volume, voxel) array that is stored voxel by voxel, as in CIFTI.

    A region whose voxels all vary and are never 0 or NaN is simply added up, which is about five
    times as fast.
    """
    by_voxel = values.T
    totals = np.zeros((regions, len(kept)))
    sample = by_voxel[:, np.flatnonzero(kept)[:SAMPLED_VOLUMES]]
    varies = np.any(sample != sample[:, :1], axis=1)
    counts = np.zeros(regions, int)
    others = rows.copy()
    for region in np.unique(rows[rows >= 0]):
        voxels = np.flatnonzero(rows == region)
        own = by_voxel.take(voxels, axis=0)
        with np.errstate(invalid="ignore", over="ignore"):
            total = own.sum(axis=0, dtype=float)
        if varies[voxels].all() and np.isfinite(total).all() and not (own == 0).any():
            totals[region] = total
            counts[region] = len(voxels)
            others[voxels] = -1
    plain = Sums(totals.T, counts, np.full(len(kept), counts.sum()), 0)
    left = np.flatnonzero(others >= 0)
    if not len(left):
        return plain
    block = np.ascontiguousarray(by_voxel[left].T)
    return plain.plus(regional_sums(lambda: [block], [(others[left], regions)], kept)[0])


def _feed(blocks: Blocks, passes: Sequence["_RunningSums"]) -> None:
    start = 0
    for block in blocks():
        for each in passes:
            each.add(block, slice(start, start + len(block)))
        start += len(block)


def _widen(extremes: list[Array], values: Array) -> None:
    """Update each voxel's running [minimum, maximum] with (volume, voxel) values."""
    low, high = (values[0],) * 2 if len(values) == 1 else (values.min(0), values.max(0))
    if not extremes:
        extremes += [low.copy(), high.copy()]
    np.minimum(extremes[0], low, out=extremes[0])
    np.maximum(extremes[1], high, out=extremes[1])


class _RunningSums:
    """One pass under one atlas: the sums with NaN as 0, and each voxel's range and finiteness."""

    def __init__(self, rows: Array, regions: int, kept: Array, zero: float) -> None:
        self.size = len(rows)
        self.regions = regions
        self.kept = kept
        self.zero = zero
        labelled = np.flatnonzero(rows >= 0)
        self.voxels = labelled[np.argsort(rows[labelled], kind="stable")]
        self.labels = rows[self.voxels]
        self.present, self.starts = np.unique(self.labels, return_index=True)
        self.totals = np.zeros((len(kept), regions))
        self.filled = np.zeros(len(kept), int)
        self.non_finite = np.zeros(len(self.voxels), bool)  # In a kept volume
        self.extremes: list[Array] = []
        self.dropped_extremes: list[Array] = []
        self.ever_non_finite = self.non_finite.copy()

    def add(self, block: Array, volumes: slice) -> None:
        values = block.take(self.voxels, axis=1, mode="clip")
        kept = self.kept[volumes]
        finite = np.isfinite(values)
        self.filled[volumes] = [np.count_nonzero(row) for row in finite & (values != self.zero)]
        if not finite.all():
            self.non_finite |= ~finite[kept].all(axis=0)
            self.ever_non_finite |= ~finite.all(axis=0)
            values[~finite] = 0
        if len(self.voxels):
            sums = np.add.reduceat(values, self.starts, axis=1, dtype=float)
            self.totals[volumes, self.present] = sums
        if kept.any():
            _widen(self.extremes, values if kept.all() else values[kept])
        if not kept.all():
            _widen(self.dropped_extremes, values[~kept])

    def doubtful(self) -> int:
        """How many voxels would be judged otherwise if every volume were kept."""
        low, high = self.dropped_extremes or self.extremes
        varied = self.constant & ((low != self.extremes[0]) | (high != self.extremes[0]))
        return int(((varied | self.ever_non_finite) & ~self.non_finite).sum())

    @property
    def constant(self) -> Array:
        return self.extremes[0] == self.extremes[1]

    @property
    def constants(self) -> Array:
        return self.extremes[0][self.constant].astype(float)

    def must_be_repeated(self) -> bool:
        """Whether subtracting the constant voxels cannot give the sums of the usable ones."""
        too_large = np.abs(self.constants) > MAX_SUBTRACTED
        return bool((self.non_finite & ~self.constant).any() or too_large.any())

    def over_usable(self) -> "_RunningSums":
        rows = np.full(self.size, -1)
        rows[self.voxels] = np.where(self.non_finite | self.constant, -1, self.labels)
        return _RunningSums(rows, self.regions, self.kept, self.zero)

    def corrected(self) -> Array:
        """The (volume, region) sums without the constant voxels."""
        return self.totals - np.bincount(self.labels[self.constant], self.constants, self.regions)

    def counts(self) -> Array:
        return np.bincount(self.labels[~self.non_finite & ~self.constant], minlength=self.regions)
