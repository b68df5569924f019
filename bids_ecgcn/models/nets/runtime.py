"""What keeps networks reproducible when several train at once in one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

LEVELS = 2**16


@contextmanager
def single_threaded() -> Iterator[None]:
    """Give torch one thread per task. Enter this once, around `Compute.map`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Dropout:
    """Dropout from its own seeded stream; with several seeds, one per item of the first axis.

    It spends 16 random bits a value, which on a CPU is many times faster than torch's sampler.
    """

    def __init__(self, rate: float, seeds: int | Sequence[int]) -> None:
        self.cut = round(rate * LEVELS)
        self.reseed(seeds)

    def reseed(self, seeds: int | Sequence[int]) -> None:
        self.streams = [np.random.SFC64(seed) for seed in np.atleast_1d(seeds)]

    def __call__(self, values: Tensor) -> Tensor:
        if not self.cut:
            return values
        size = values.numel() // len(self.streams)
        keep = np.empty((len(self.streams), size), bool)
        for row, stream in zip(keep, self.streams, strict=True):
            np.greater_equal(stream.random_raw(-(-size // 4)).view(np.uint16)[:size], self.cut, row)
        mask = keep.astype(np.float32)
        mask *= LEVELS / (LEVELS - self.cut)
        return values * torch.from_numpy(mask).view(values.shape).to(values.device)
