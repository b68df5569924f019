"""The order in which figures show regions, and where labels go."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.report.palette import MUTED, network_colours

UNASSIGNED = "Other"


class Band(NamedTuple):
    """One network's stretch of the regions."""

    name: str
    colour: str
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Regions by network and then hemisphere, as far as the atlas knows them."""

    regions: pd.DataFrame  # In that order, with a `colour`; the index is the row in the atlas
    bands: list[Band]  # Empty when the atlas has no networks

    @classmethod
    def of(cls, regions: pd.DataFrame) -> Self:
        full = regions.reset_index(drop=True).reindex(
            columns=["name", "network", "hemisphere", "x", "y", "z"]
        )
        if full["network"].isna().all():
            return cls(full.assign(colour=MUTED), [])
        full["network"] = full["network"].fillna(UNASSIGNED)
        codes, networks = pd.factorize(full["network"])
        colours, sizes = network_colours(list(networks)), np.bincount(codes)
        ordered = full.iloc[np.lexsort([full["hemisphere"] == "R", codes])]
        bands = [
            Band(name, colours[name], int(end - size), int(size))
            for name, size, end in zip(networks, sizes, sizes.cumsum(), strict=True)
        ]
        return cls(ordered.assign(colour=ordered["network"].map(colours)), bands)

    @property
    def order(self) -> Array:
        return self.regions.index.to_numpy()

    @property
    def names(self) -> list[str]:
        return self.regions["name"].tolist()


def spread(wanted: Array, gap: float, low: float, high: float) -> Array:
    """Move ascending label positions as little as keeps them `gap` apart, from `low` to `high`."""
    steps = gap * np.arange(len(wanted))
    blocks: list[list[float]] = []
    # Isotonic regression, by pooling neighbours that are out of order.
    for value in wanted - steps:
        blocks.append([value])
        while len(blocks) > 1 and np.mean(blocks[-2]) > np.mean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    fitted = np.array([np.mean(block) for block in blocks for _ in block])
    return np.clip(fitted, low, max(low, high - gap * (len(wanted) - 1))) + steps


def round_ticks(end: float, most: int = 6) -> list[float]:
    """Round numbers from 0 to at most `end`."""
    power = 10 ** np.floor(np.log10(end / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= most)
    return (step * np.arange(int(end / step + 1e-9) + 1)).round(9).tolist()
