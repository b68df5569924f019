"""What every atlas offers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import AtlasFile
from bids_ecgcn.inputs.atlases.spaces import correction
from bids_ecgcn.inputs.atlases.volume import LabelVolume, rows_of


@dataclass(frozen=True, eq=False)
class Labels:
    """An atlas on one grid or hemisphere."""

    rows: Array  # Each voxel's or vertex's row in the region table; -1 is background
    expected: Array  # Each region's size had the field of view been complete
    quality: dict[str, Any]  # Fields of `Quality` that say where the labels come from


class Parcellation:
    """An atlas's regions, sorted by label, and where they lie."""

    atlas: Atlas
    space: str | None  # Of its own volume, where known
    description: dict[str, Any]  # For atlas-<A>_description.json
    fingerprint: str  # Changes when the labels or the names do

    def on_grid(self, space: str | None, shape: Sequence[int], affine: Array) -> Labels:
        """The labels of an image's voxels, by nearest neighbour."""
        volume, own_space = self._volume(space)
        warp, note = correction(own_space, space)
        labels, grown = volume.resample(tuple(shape[:3]), np.asarray(affine, float), warp)
        quality = {"atlas_space": own_space or "n/a", "template_correction": note}
        # A region that vanishes on a coarse grid expects one voxel, and so has coverage 0.
        return Labels(self._rows(labels), self._sizes(self._rows(grown)).clip(min=1), quality)

    def on_surface(self, space: str, hemisphere: str, n_vertices: int) -> Labels:
        """The labels of one hemisphere's (L or R) vertices, medial wall included."""
        labels, note = self._surface(space, hemisphere, n_vertices)
        rows = self._rows(labels)
        return Labels(rows, self._sizes(rows), {"atlas_space": space, "surface_labels": note})

    def below_cortex(self, shape: Sequence[int], affine: Array) -> Array:
        """`Labels.rows` on the grid of a CIFTI file's voxels, where a cortical atlas has none."""
        return np.full(shape, -1)

    def _volume(self, space: str | None) -> tuple[LabelVolume, str | None]:
        """The best volume for data in `space`, and the space that it is in."""
        raise NotImplementedError

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        """Each vertex's label, and where the labels come from."""
        raise InputError(
            f"The atlas {self.atlas.name} has no labels for {space} surfaces. Use a built-in"
            " atlas, or choose a volume with --space."
        )

    def _rows(self, labels: Array) -> Array:
        return rows_of(labels, self.atlas.regions["index"].to_numpy())

    def _sizes(self, rows: Array) -> Array:
        return np.bincount(rows[rows >= 0], minlength=len(self.atlas.regions))


def with_centroids(regions: pd.DataFrame, volume: LabelVolume) -> pd.DataFrame:
    x, y, z = volume.centroids(regions["index"].to_numpy()).round(1).T
    return regions.assign(x=x, y=y, z=z)


def cbig_regions(file: AtlasFile) -> pd.DataFrame:
    """From a colour table with names such as 17Networks_LH_VisCent_Striate."""
    rows = [line.split() for line in file.fetch().read_text().strip().splitlines()]
    indices, names = zip(*((int(row[0]), row[1]) for row in rows if int(row[0])), strict=True)
    parts = [name.split("_") for name in names]
    networks, sides = [part[2] for part in parts], [part[1][0] for part in parts]
    return pd.DataFrame({"index": indices, "name": names, "network": networks, "hemisphere": sides})


def digest(regions: pd.DataFrame, volume: LabelVolume | None = None) -> str:
    """A fingerprint of content, which compression, data type and file names leave alone."""
    result = hashlib.sha256(repr(regions[["index", "name"]].to_numpy().tolist()).encode())
    if volume is not None:
        result.update(repr((volume.labels.shape, (volume.affine.round(3) + 0.0).tolist())).encode())
        result.update(volume.labels.tobytes(order="F"))
    return result.hexdigest()[:16]
