"""The core types that carry data from the files to the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]

THRESHOLD = 0.5  # A score above this predicts a case
COLUMN = "column"


def is_precomputed(series: Array) -> bool:
    """Whether a correlation matrix stands in the place of a series, for want of one.

    No series is square and symmetric with ones on its diagonal. A missing region is NaN there too.
    """
    values = np.asarray(series)
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        return False
    diagonal = values.diagonal()
    ones = (diagonal[~np.isnan(diagonal)] == 1).all()
    return bool(ones and np.array_equal(values, values.T, equal_nan=True))


def take_regions(series: Array, positions: Array) -> Array:
    """Some regions of a series or of a ready-made matrix, in that order."""
    return series[np.ix_(positions, positions)] if is_precomputed(series) else series[:, positions]


@dataclass(frozen=True, eq=False)
class Atlas:
    """A parcellation's name and region table: the only source of region order.

    `regions` has a row per region with `index` (its integer label) and a unique `name`. Where they
    are known it also has `network`, `hemisphere` (L or R) and `x`, `y`, `z` (MNI, mm). Where the
    series have other headers than the names, such as numbers, `column` holds those.
    """

    name: str
    regions: pd.DataFrame

    @classmethod
    def of(cls, name: str, regions: Sequence[str]) -> Self:
        """An atlas of which only the regions' names are known."""
        return cls(name, pd.DataFrame({"index": range(1, len(regions) + 1), "name": regions}))

    @property
    def names(self) -> list[str]:
        return self.regions["name"].tolist()

    @property
    def columns(self) -> list[str]:
        """The headers of the series, which no table of names can change."""
        return self.regions[COLUMN if COLUMN in self.regions else "name"].tolist()

    def in_order(self, columns: Sequence[str]) -> Self | None:
        """The same regions in the order of those headers, or None if they are others."""
        if len(columns) != len(self.regions) or set(columns) != set(self.columns):
            return None
        rows = pd.Index(self.columns).get_indexer(columns)
        return type(self)(self.name, self.regions.iloc[rows].reset_index(drop=True))


@dataclass(frozen=True, eq=False)
class Scan:
    """One denoised run.

    `series` is (volume, region), with a row of NaN for each dropped volume and a column of NaN for
    each missing region. `gaps_known` is false when another tool removed volumes without saying
    which, so that neighbouring rows need not be neighbours in time. See also `is_precomputed`.
    """

    entities: Mapping[str, str]  # Short BIDS keys in file-name order: sub, ses, task, run, ...
    series: Array
    repetition_time: float | None = None
    mean_fd: float | None = None
    gaps_known: bool = True
    censored_volumes: int | None = None
    degrees_of_freedom: int | None = None
    scanner: str = ""  # What the sidecars say of it, as one text

    @property
    def name(self) -> str:
        return "_".join(f"{key}-{value}" for key, value in self.entities.items())

    @property
    def kept(self) -> Array:
        """Which volumes hold data."""
        return np.any(np.isfinite(self.series), axis=1)


@dataclass(frozen=True)
class Edges:
    """The mapping between a feature vector and the cells of a (source, target) matrix."""

    regions: int
    directed: bool

    @property
    def cells(self) -> tuple[Array, Array]:
        """Each feature's source and target: all off-diagonal cells, or the upper triangle."""
        return _cells(self.regions, self.directed)[:2]

    @property
    def count(self) -> int:
        return self.regions * (self.regions - 1) // (1 if self.directed else 2)

    def vectorize(self, matrices: Array) -> Array:
        """(..., source, target) to (..., feature)."""
        flat = _cells(self.regions, self.directed)[2]
        return matrices.reshape(*matrices.shape[:-2], -1).take(flat, axis=-1)

    def matrices(self, features: Array) -> Array:
        """(..., feature) to (..., source, target), with a zero diagonal."""
        zero = np.zeros((*features.shape[:-1], 1), features.dtype)
        return np.concat([features, zero], axis=-1).take(_places(self), axis=-1)


@lru_cache(maxsize=8)
def _cells(regions: int, directed: bool) -> tuple[Array, Array, Array]:
    """Each edge's source, target, and position in a flattened matrix."""
    used = ~np.eye(regions, dtype=bool) if directed else ~np.tri(regions, dtype=bool)
    sources, targets = (each.copy() for each in np.nonzero(used))
    sources.flags.writeable = targets.flags.writeable = False
    return sources, targets, np.flatnonzero(used)


@lru_cache(maxsize=8)
def _places(edges: Edges) -> Array:
    """(source, target): the feature in each cell, and one beyond the last on the diagonal."""
    sources, targets = edges.cells
    places = np.full((edges.regions, edges.regions), len(sources))
    places[targets, sources] = np.arange(len(sources))
    places[sources, targets] = np.arange(len(sources))
    return places


@dataclass(frozen=True, eq=False)
class Block:
    """One description of everyone as a table: a measure in an atlas, or the user's own columns."""

    kind: str
    values: Array  # (subject, feature), as `empty_table` makes it; NaN where missing
    atlas: Atlas | None = None
    edges: Edges = Edges(0, directed=False)  # Which connection each feature is
    columns: tuple[str, ...] = ()  # The names of features that are no connections

    def ends(self, features: Array) -> pd.DataFrame:
        """The source and the target of some of the connections."""
        assert self.atlas is not None
        names = np.array(self.atlas.names, object)
        sources, targets = self.edges.cells
        return pd.DataFrame(
            {"source": names[sources[features]], "target": names[targets[features]]}
        )


@dataclass(frozen=True, eq=False)
class AtlasSeries:
    """Everyone's series in one atlas."""

    atlas: Atlas
    series: list[Array]  # Each subject's runs, pooled: (volume, region)


@dataclass(frozen=True, eq=False)
class Cohort:
    """All that is known of the subjects, aligned once.

    The target travels separately, so that code which takes a cohort cannot see it.
    """

    atlases: tuple[AtlasSeries, ...]  # Models that take one atlas take the first
    phenotypes: pd.DataFrame  # Indexed by participant id; numbers are floats, missing is NaN
    gaps_known: bool = True
    features: Block | None = None  # The user's own measures

    @classmethod
    def of(cls, series: list[Array], phenotypes: pd.DataFrame) -> Self:
        """A cohort with one atlas, whose regions are numbered from 0."""
        atlas = Atlas.of("Custom", [str(region) for region in range(series[0].shape[1])])
        return cls((AtlasSeries(atlas, series),), phenotypes)

    def __len__(self) -> int:
        return len(self.phenotypes)

    @property
    def precomputed(self) -> bool:
        """Whether everyone has a correlation matrix, and no series."""
        return is_precomputed(self.series[0])

    @property
    def ids(self) -> list[str]:
        return self.phenotypes.index.tolist()

    @property
    def atlas(self) -> Atlas:
        return self.atlases[0].atlas

    @property
    def series(self) -> list[Array]:
        return self.atlases[0].series


class Store(Protocol):
    def load(self, name: str) -> Mapping[str, Array] | None: ...

    def save(self, name: str, arrays: Mapping[str, Array]) -> None: ...
