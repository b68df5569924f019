"""Where the regions of an analysis lie, and maps of a value for each region."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases import load_atlas, mni
from bids_ecgcn.inputs.atlases.parcellation import LabelVolume
from bids_ecgcn.report.results import OutcomeResults, UnwrittenResults
from bids_ecgcn.store.derivatives import atlas_image

# In mm, between a region's centre in the table and in the label image. Another atlas's lie further.
FURTHEST_CENTRES = 10


@dataclass(frozen=True, eq=False)
class Parcels:
    """The voxels of the regions in regions.tsv."""

    names: list[str]
    rows: Array  # On the grid of `mni`: each voxel's row in regions.tsv, or -1
    as_spheres: bool = False  # Whether only the regions' centres were known

    @classmethod
    def of_atlas(cls, results: OutcomeResults, atlas: str | Path) -> Self:
        """From an atlas as `--atlas` takes it. Numbered regions are matched to it in order."""
        names = results.table("regions")["name"].tolist()
        parcellation = load_atlas(str(atlas))
        theirs = parcellation.atlas.names
        places = pd.Index(names).get_indexer(theirs)
        if len(names) == len(theirs) and names == [str(row) for row in range(len(names))]:
            places = np.arange(len(names))
        elif not {*names} <= {*theirs}:
            absent = [name for name in names if name not in theirs]
            raise InputError(f"The atlas {atlas} has no region named {listing(absent, 3)}.")
        return cls(names, np.append(places, -1)[parcellation.in_mni()])

    def painted(self, values: pd.Series) -> Array:
        """A volume with each region's value, and 0 elsewhere. `values` is indexed by name."""
        by_row = values.reindex(self.names, fill_value=0).to_numpy()
        return np.append(by_row, 0)[self.rows]


@lru_cache(maxsize=1)  # A figure, its legend and its NIfTI files all need them.
def parcels_of(results: OutcomeResults) -> Parcels | None:
    """From the output's label image or else around the regions' centres. None without those."""
    regions = results.table("regions").reindex(columns=["index", "name", "x", "y", "z"])
    if regions[["x", "y", "z"]].dropna().empty:
        return None
    names = regions["name"].tolist()
    path = atlas_image(results.output_dir, results.record.atlas)
    if not isinstance(results, UnwrittenResults) and path.is_file():
        volume = LabelVolume.read(path)
        if _fits(volume, regions):
            labels, _ = volume.resample(mni.SHAPE, mni.AFFINE, None)
            rows = pd.Index(regions["index"]).get_indexer(labels.ravel())
            return Parcels(names, np.where(labels > 0, rows.reshape(mni.SHAPE), -1))
    return Parcels(names, mni.spheres(regions), as_spheres=True)


def _fits(volume: LabelVolume, regions: pd.DataFrame) -> bool:
    """Whether the image is of these regions. The participant level may have been run again."""
    ordered = regions.sort_values("index")
    offsets = volume.centroids(ordered["index"].to_numpy()) - ordered[["x", "y", "z"]]
    distances = np.linalg.norm(offsets.to_numpy(float), axis=1)
    return bool(np.mean(distances < FURTHEST_CENTRES) >= 0.9)
