"""Clips: runs of neighbouring volumes that never cross a gap or the end of a scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity.series import compact, valid
from bids_ecgcn.data import Array
from bids_ecgcn.errors import InputError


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
        arrays = [np.asarray(each) for each in series]
        if len({each.shape[1:] for each in arrays}) != 1 or arrays[0].ndim != 2:
            raise InputError(
                "Expected a list of (volume, region) arrays with the same regions, "
                f"but got shapes {sorted({each.shape for each in arrays})[:4]}."
            )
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

    def longest(self) -> Array:
        """(series,): the length of each one's longest stretch."""
        result = np.zeros(len(self.present), int)
        np.maximum.at(result, self.owners[self.starts], self.lengths)
        return result

    def tiled(self, frames: int) -> Array:
        """As many clips as fit without overlap, from the start of each stretch."""
        return self._every(frames, frames)

    def covering(self, frames: int) -> Array:
        """The tiled clips and, where they leave a remainder, one that ends with the stretch."""
        return np.union1d(
            self.tiled(frames), (self.starts + self.lengths - frames)[self.lengths >= frames]
        )

    def drawn(self, frames: int, rng: np.random.Generator) -> Array:
        """As many clips as `tiled` gives, each from anywhere in its stretch."""
        stretch = np.repeat(np.arange(len(self.starts)), self.lengths // frames)
        return self.starts[stretch] + rng.integers(self.lengths[stretch] - frames + 1)

    def cut(self, clips: Array, frames: int) -> Array:
        """(frame, clip, region)."""
        return self.values[np.arange(frames)[:, None] + clips]

    def _every(self, step: int, frames: int) -> Array:
        ends = self.starts + self.lengths - frames + 1
        clips = [np.arange(start, end, step) for start, end in zip(self.starts, ends, strict=True)]
        return np.concatenate([np.arange(0), *clips])

    def _with(self, starts: Array, lengths: Array) -> Self:
        return type(self)(self.values, self.owners, self.present, starts, lengths)
