"""Regional means of a series that arrives a few volumes at a time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array

BLOCK_BYTES = 2**21
# Taking a larger constant back out of a sum would cost the other voxels their precision.
MAX_SUBTRACTED = 1e7
MIN_FILLED = 0.95  # Of the voxels that have a value in the fullest volume

Blocks = Callable[[], Iterable[Array]]


@dataclass(frozen=True, eq=False)
class Means:
    series: Array  # (volume, region); NaN for a region with no usable voxel
    coverage: Array  # (region,): the share of its voxels or vertices that were used
    filled: Array  # (volume,): how many labelled voxels are neither 0 nor NaN
    quality: Mapping[str, Any]  # Fields of `Quality` that say how the atlas was laid on
    pictures: Mapping[str, Array] = field(default_factory=dict)

    def empty(self, kept: Array) -> Array:
        """The kept volumes that lack much of the brain. One would make all regions correlate."""
        return kept & (self.filled < MIN_FILLED * self.filled[kept].max())


def averaged(sums: Array, counts: Array, expected: Array) -> tuple[Array, Array]:
    """The series and the coverage, from what `regional_sums` gives and each region's full size."""
    series = sums / np.where(counts > 0, counts, np.nan)
    return series, counts / np.maximum(np.maximum(expected, counts), 1)


def regional_sums(
    blocks: Blocks, rows: Array, regions: int, kept: Array, zero: float = 0
) -> tuple[Array, Array, Array]:
    """Each region's (volume, region) sum, how many voxels are in it, and `Means.filled`.

    `blocks()` yields (volume, voxel) arrays in time order, and `rows` gives each voxel's region,
    or -1. A voxel counts when it is finite and not constant over the kept volumes. That is known
    only at the end, but one pass is enough unless a voxel is finite in just some of them.
    `zero` is the stored number that stands for 0.
    """
    voxels = np.flatnonzero(rows >= 0)
    voxels = voxels[np.argsort(rows[voxels], kind="stable")]
    labels = rows[voxels]
    sums, low, high, broken, filled = _one_pass(blocks(), voxels, labels, regions, kept, zero)
    constant = low == high
    usable = ~broken & ~constant
    if (broken & ~constant).any() or (np.abs(low[constant]) > MAX_SUBTRACTED).any():
        sums, *_ = _one_pass(blocks(), voxels[usable], labels[usable], regions, kept, zero)
    else:
        sums -= np.bincount(labels[constant], low[constant], regions)
    return sums, np.bincount(labels[usable], minlength=regions), filled


def _one_pass(
    blocks: Iterable[Array], voxels: Array, labels: Array, regions: int, kept: Array, zero: float
) -> tuple[Array, Array, Array, Array, Array]:
    """Sums with NaN as 0; each voxel's least, greatest and whether ever NaN; `Means.filled`."""
    present, starts = np.unique(labels, return_index=True)
    sums = np.zeros((len(kept), regions))
    extremes: list[Array] = []
    broken = np.zeros(len(voxels), bool)
    filled, done = np.zeros(len(kept), int), 0
    for block in blocks:
        values = block.take(voxels, axis=1, mode="clip")
        span = slice(done, done + len(block))
        done = span.stop
        finite = np.isfinite(values)
        filled[span] = [np.count_nonzero(row) for row in finite & (values != zero)]
        if not finite.all():
            broken |= ~finite[kept[span]].all(axis=0)
            values[~finite] = 0
        if len(voxels):
            sums[span, present] = np.add.reduceat(values, starts, axis=1, dtype=float)
        if kept[span].any():
            judged = values if kept[span].all() else values[kept[span]]
            low, high = (judged[0],) * 2 if len(judged) == 1 else (judged.min(0), judged.max(0))
            extremes = extremes or [low.copy(), high.copy()]
            np.minimum(extremes[0], low, out=extremes[0])
            np.maximum(extremes[1], high, out=extremes[1])
    return sums, extremes[0].astype(float), extremes[1].astype(float), broken, filled
