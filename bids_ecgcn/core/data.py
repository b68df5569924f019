"""The core types that carry data from the files to the models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]

THRESHOLD = 0.5  # A score above this predicts a case


@dataclass(frozen=True, eq=False)
class Atlas:
    """A parcellation's name and region table: the only source of region order.

    `regions` has a row per region with `index` (its integer label) and a unique `name`. Where they
    are known it also has `network`, `hemisphere` (L or R) and `x`, `y`, `z` (MNI, mm).
    """

    name: str
    regions: pd.DataFrame

    @property
    def names(self) -> list[str]:
        return self.regions["name"].tolist()


@dataclass(frozen=True, eq=False)
class Scan:
    """One denoised run.

    `series` is (volume, region), with a row of NaN for each dropped volume and a column of NaN for
    each missing region. `gaps_known` is false when another tool removed volumes without saying
    which, so that neighbouring rows need not be neighbours in time.
    """

    entities: Mapping[str, str]  # Short BIDS keys in file-name order: sub, ses, task, run, ...
    series: Array
    repetition_time: float | None = None
    mean_fd: float | None = None
    gaps_known: bool = True

    @property
    def name(self) -> str:
        return "_".join(f"{key}-{value}" for key, value in self.entities.items())

    @property
    def kept(self) -> Array:
        """Which volumes hold data."""
        return np.any(np.isfinite(self.series), axis=1)


@dataclass(frozen=True, eq=False)
class Cohort:
    """Subjects' series and phenotypes, aligned once.

    Diagnoses travel separately, so that code which takes a cohort cannot see them.
    """

    series: list[Array]  # Each subject's runs, pooled: (volume, region)
    phenotypes: pd.DataFrame  # Indexed by participant id; numbers are floats, missing is NaN
    gaps_known: bool = True

    def __len__(self) -> int:
        return len(self.series)

    @property
    def ids(self) -> list[str]:
        return self.phenotypes.index.tolist()


@dataclass(frozen=True)
class Edges:
    """The mapping between a feature vector and the cells of a (source, target) matrix."""

    regions: int
    directed: bool

    @property
    def cells(self) -> tuple[Array, Array]:
        """Each feature's source and target: all off-diagonal cells, or the upper triangle."""
        if not self.directed:
            return np.triu_indices(self.regions, 1)
        sources, targets = np.nonzero(~np.eye(self.regions, dtype=bool))
        return sources, targets

    def vectorize(self, matrices: Array) -> Array:
        """(..., source, target) to (..., feature)."""
        flat = np.ravel_multi_index(self.cells, (self.regions, self.regions))
        return matrices.reshape(*matrices.shape[:-2], -1).take(flat, axis=-1)

    def matrices(self, features: Array) -> Array:
        """(..., feature) to (..., source, target), with a zero diagonal."""
        sources, targets = self.cells
        result = np.zeros((*features.shape[:-1], self.regions, self.regions), features.dtype)
        result[..., sources, targets] = features
        if not self.directed:
            result[..., targets, sources] = features
        return result
