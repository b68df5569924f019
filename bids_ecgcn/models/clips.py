"""Clips, which are runs of neighbouring volumes that never cross a gap or the end of a scan.

`Stretches` cuts series into clips for the models of raw time series. The k-nearest-neighbour graph
of regions that cGCN convolves over is made from the same volumes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bids_ecgcn.connectivity.series import check_series, compact, valid
from bids_ecgcn.core.data import Array

UNUSABLE = 0.2  # The share of volumes that may lie in stretches shorter than a training clip
GUARD = 3  # Neighbouring volumes are alike, so this many separate training from held-back ones


@dataclass(frozen=True, eq=False)
class Stretches:
    """The gap-free stretches of several series, laid end to end.

    A clip is given by its first row in `values` and a number of frames.
    """

    values: Array  # (row, region), float32: z-scores, zero for a missing region
    owners: Array  # (row,): the series that each row came from
    present: Array  # (series, region)
    starts: Array  # (stretch,): first rows
    lengths: Array  # (stretch,)

    @classmethod
    def of(cls, series: Sequence[Array]) -> Self:
        """From (volume, region) arrays with rows of NaN for gaps. Each is z-scored whole."""
        check_series(series)
        arrays = [np.asarray(each) for each in series]
        values, present = zip(*map(compact, arrays), strict=True)
        steps = [np.diff(np.flatnonzero(valid(each)[0]), prepend=-2) for each in arrays]
        starts = np.flatnonzero(np.concatenate(steps) > 1)
        owners = np.repeat(np.arange(len(arrays)), [len(each) for each in values])
        lengths = np.diff(starts, append=len(owners))
        return cls(np.concatenate(values, dtype="f4"), owners, np.array(present), starts, lengths)

    def only(self, series: Array) -> Self:
        """The stretches of these series. Rows and series keep their numbers."""
        wanted = np.isin(self.owners[self.starts], series)
        return self._with(self.starts[wanted], self.lengths[wanted])

    def divided(self, share: float) -> tuple[Self, Self]:
        """The start of every series and its last `share`, with a few volumes unused between."""
        sizes = np.bincount(self.owners)
        ends = sizes.cumsum()
        owner = self.owners[self.starts]
        late = (ends - np.ceil(share * sizes).astype(int))[owner]
        early = late - np.minimum(GUARD, sizes // 10)[owner]
        stops = self.starts + self.lengths
        later = np.maximum(self.starts, late)
        return (
            self._with(self.starts, np.minimum(stops, early) - self.starts),
            self._with(later, stops - later),
        )

    def longest(self) -> Array:
        """(series,): the length of each one's longest stretch."""
        result = np.zeros(len(self.present), int)
        np.maximum.at(result, self.owners[self.starts], self.lengths)
        return result

    def usual_length(self) -> int:
        """The longest clip that leaves most volumes in stretches that can hold one."""
        return int(np.quantile(np.repeat(self.lengths, self.lengths), UNUSABLE, method="lower"))

    def tiled(self, frames: int) -> Array:
        """As many clips as fit without overlap, from the start of each stretch."""
        counts = self.lengths // frames
        place = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.repeat(self.starts, counts) + place * frames

    def covering(self, frames: int) -> Array:
        """The tiled clips and, where they leave a remainder, one that ends with the stretch."""
        return np.union1d(
            self.tiled(frames), (self.starts + self.lengths - frames)[self.lengths >= frames]
        )

    def drawn(self, frames: int, rng: np.random.Generator) -> Array:
        """As many clips as `covering` gives, each from anywhere in its stretch."""
        return self._anywhere(self.covering(frames), frames, rng)

    def cut(self, clips: Array, frames: int) -> Array:
        """(frame, clip, region)."""
        return self.values[np.arange(frames)[:, None] + clips]

    def blended(self, clips: Array, frames: int, parts: int, rng: np.random.Generator) -> Array:
        """`cut` with augmentation: a random signed sum of each clip and `parts` - 1 of its stretch.

        The sum has the same covariances in space and time, and is scaled to the clip's own power.
        So a network can learn the connectivity, but cannot memorise the frames.
        """
        own = self.cut(clips, frames)
        if parts == 1:
            return own
        first, *weights = rng.standard_normal((parts, len(clips), 1), np.float32)
        total = first * own
        for weight in weights:
            total += weight * self.cut(self._anywhere(clips, frames, rng), frames)
        wanted = np.einsum("tcr,tcr->c", own, own)
        power = np.einsum("tcr,tcr->c", total, total)
        return total * np.sqrt(wanted / np.maximum(power, 1e-12))[:, None]

    def _anywhere(self, clips: Array, frames: int, rng: np.random.Generator) -> Array:
        """For each clip, a random one from the same stretch."""
        stretch = np.searchsorted(self.starts, clips, side="right") - 1
        return self.starts[stretch] + rng.integers(self.lengths[stretch] - frames + 1)

    def _with(self, starts: Array, lengths: Array) -> Self:
        used = lengths > 0
        return replace(self, starts=starts[used], lengths=lengths[used])


def nearest_neighbours(data: Stretches, k: int) -> Array:
    """(region, k): the others with the highest signed correlation over all of `data`'s volumes."""
    values = data.values[data.tiled(1)]
    products = values.T @ values
    return _top(products / np.sqrt(np.maximum(products.diagonal(), 1e-12)), k)


def random_neighbours(regions: int, k: int, seed: int) -> Array:
    return _top(np.random.default_rng(seed).random((regions, regions)), k)


def _top(affinity: Array, k: int) -> Array:
    np.fill_diagonal(affinity, -np.inf)
    return np.sort(np.argsort(-affinity, axis=1, kind="stable")[:, : min(k, len(affinity) - 1)])
