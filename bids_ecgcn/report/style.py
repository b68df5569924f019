"""What the group's figures and the subjects' panels share: colours, the order of regions, ticks.

The colours come from Okabe and Ito's set, Paul Tol's schemes and ColorBrewer, which readers with a
colour-vision deficiency can tell apart. No palette separates 17 networks for everyone, so networks
are always named beside their colour.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from bids_ecgcn.core.data import Array

INK = "#1f2933"
MUTED = "#616e7c"
RULE = "#cbd2d9"
CASE = "#d55e00"
CONTROL = "#0072b2"
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#1f2933")
CATEGORIES = (
    *("#332288", "#88ccee", "#117733", "#ddcc77", "#cc6677"),
    *("#44aa99", "#882255", "#999933", "#aa4499", "#6699cc"),
)
DIVERGING = ("#053061", "#4393c3", "#d1e5f0", "#ffffff", "#fddbc7", "#d6604d", "#67001f")
GREYS = ("#000000", "#ffffff")
# Near the hues that Yeo et al. (2011) gave the seven networks.
_YEO = {
    "Vis": "#332288",
    "SomMot": "#4499cc",
    "DorsAttn": "#117733",
    "SalVentAttn": "#aa4499",
    "Limbic": "#999933",
    "Cont": "#dd9922",
    "TempPar": "#44aa99",
    "Default": "#bb4455",
    "Subcortex": "#6b4f3a",
}

UNASSIGNED = "Other"


def ramp(anchors: Sequence[str], shares: NDArray[np.floating]) -> NDArray[np.uint8]:
    """(share, RGB) bytes along a scale that runs from 0 to 1 through the anchors."""
    colours = np.array([list(bytes.fromhex(anchor[1:])) for anchor in anchors])
    stops = np.linspace(0, 1, len(anchors))
    channels = [np.interp(shares, stops, channel) for channel in colours.T]
    return np.column_stack(channels).round().astype(np.uint8)


def group_colours(groups: Collection[Any]) -> dict[Any, str]:
    """Of two groups, the first are the cases."""
    return dict(zip(groups, cycle((CASE, CONTROL) if len(groups) == 2 else SERIES)))


def network_colours(networks: Sequence[str]) -> dict[str, str]:
    """Yeo's subnetworks get tints of their network's hue. Other names take colours in turn."""
    hues = [next((c for key, c in _YEO.items() if name.startswith(key)), "") for name in networks]
    if not all(hues):
        return dict(zip(networks, cycle(CATEGORIES)))
    tints = [min(0.3 * hues[:n].count(hue), 0.75) for n, hue in enumerate(hues)]
    return {
        name: "#" + ramp([hue, "#ffffff"], np.array([tint])).tobytes().hex()
        for name, hue, tint in zip(networks, hues, tints, strict=True)
    }


class NetworkBand(NamedTuple):
    """One network's stretch of the regions."""

    name: str
    colour: str
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Regions by network and then hemisphere, as far as the atlas knows them."""

    regions: pd.DataFrame  # In that order, with a `colour`; the index is the row in the atlas
    bands: list[NetworkBand]  # Empty when the atlas has no networks

    @classmethod
    def of(cls, regions: pd.DataFrame) -> Self:
        full = regions.reset_index(drop=True).reindex(
            columns=["name", "network", "hemisphere", "x", "y", "z"]
        )
        if full["network"].isna().all():
            return cls(full.assign(colour=MUTED), [])
        full["network"] = full["network"].fillna(UNASSIGNED)
        codes, networks = pd.factorize(full["network"])
        colours = network_colours(list(networks))
        sizes = np.bincount(codes)
        ordered = full.iloc[np.lexsort([full["hemisphere"] == "R", codes])]
        bands = [
            NetworkBand(name, colours[name], int(end - size), int(size))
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
    fitted = isotonic_regression(wanted - steps).x
    return np.clip(fitted, low, max(low, high - gap * (len(wanted) - 1))) + steps


def round_ticks(end: float, most: int = 6) -> list[float]:
    """Round numbers from 0 to at most `end`."""
    power = 10 ** np.floor(np.log10(end / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= most)
    return (step * np.arange(int(end / step + 1e-9) + 1)).round(9).tolist()
