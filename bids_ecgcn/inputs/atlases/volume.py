"""A label image, and its labels on another grid."""

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import igzip, isal_zlib

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.spaces import Warp

MAX_VOXELS = 100_000_000
LARGEST_SHIFT = 8.0  # mm; no template correction moves a point further
_UNREADABLE: Any = (OSError, EOFError, zlib.error, isal_zlib.error)


@dataclass(frozen=True, eq=False)
class LabelVolume:
    """Integer labels, 0 for background, cropped to one voxel of background around them."""

    labels: Array
    affine: Array

    @classmethod
    def read(cls, path: Path) -> Self:
        values, affine = _read_image(path)
        if values.dtype.kind == "f" and np.isnan(values.min()):
            values = np.nan_to_num(values)
        inside = values != 0
        if not inside.any():
            raise InputError(f"{path} holds no labels: every voxel is 0.")
        used = [np.flatnonzero(inside.any(axis=other)) for other in ((1, 2), (0, 2), (0, 1))]
        values = values[tuple(slice(along[0], along[-1] + 1) for along in used)]
        whole = np.rint(values) if values.dtype.kind == "f" else values
        if not 0 <= whole.min() <= whole.max() < 2**31 or np.abs(values - whole).max() > 0.01:
            raise InputError(
                f"{path} must hold whole-number labels, with 0 for background. If it was"
                " resampled, do that again with nearest-neighbour interpolation."
            )
        affine = affine.copy()
        affine[:3, 3] = _moved(affine, [along[0] - 1 for along in used])
        labels = np.pad(whole.astype(np.min_scalar_type(int(whole.max()))), 1)
        return cls(np.asfortranarray(labels), affine)

    def centroids(self, indices: Array) -> Array:
        """(region, 3) in mm, for sorted labels; NaN where a label has no voxel."""
        labels = self.labels.ravel(order="F")
        flat = np.flatnonzero(labels != 0)
        rows = rows_of(labels[flat], indices) + 1
        sums = [
            np.bincount(rows, weights, len(indices) + 1)[1:]
            for weights in (None, *np.unravel_index(flat, self.labels.shape, order="F"))
        ]
        sizes = np.where(sums[0] > 0, sums[0], np.nan)
        return _moved(self.affine, (np.array(sums[1:]) / sizes).T)

    def resample(
        self, shape: Sequence[int], affine: Array, warp: Warp | None
    ) -> tuple[Array, Array]:
        """The nearest label of each voxel of a grid, and of that grid grown to hold the atlas."""
        low, high = self._extent(affine, LARGEST_SHIFT if warp else 0)
        if max(math.prod(map(int, size)) for size in (shape, high - low)) > MAX_VOXELS:
            raise InputError(
                f"The image's grid, {tuple(shape)}, takes over {MAX_VOXELS:,} voxels to hold it or"
                " the atlas. Check the sizes in its header, which must be in mm."
            )
        plane = np.mgrid[low[0] : high[0], low[1] : high[1], 0:1].reshape(3, -1)
        points = affine[:3, :3] @ plane + affine[:3, 3:]
        grown = np.empty(high - low, self.labels.dtype)
        for position, k in enumerate(range(low[2], high[2])):
            moved = points + k * affine[:3, 2:3]
            grown[..., position].flat[:] = self._nearest(warp(moved) if warp else moved)
        start, stop = np.maximum(low, 0), np.minimum(high, shape)
        result = np.zeros(shape, self.labels.dtype)
        if (start < stop).all():
            result[tuple(map(slice, start, stop))] = grown[
                tuple(map(slice, start - low, stop - low))
            ]
        return result, grown

    def _nearest(self, points: Array) -> Array:
        inverse = np.linalg.inv(self.affine)
        # A tie goes the same way whatever the rounding error, and however the grid is stored.
        voxels = (inverse[:3, :3] @ points + (inverse[:3, 3:] + 0.5001)).astype(np.intp)
        flat = np.ravel_multi_index(tuple(voxels), self.labels.shape, mode="clip", order="F")
        return self.labels.ravel(order="F")[flat]

    def _extent(self, affine: Array, margin: float) -> tuple[Array, Array]:
        """The range of a grid's indices that holds the atlas."""
        if not _invertible(affine):
            raise InputError("The image's header does not place it in space (a singular affine).")
        corners = list(itertools.product(*((0, size - 1) for size in self.labels.shape)))
        voxels = _moved(np.linalg.inv(affine) @ self.affine, corners)
        slack = margin / np.linalg.norm(affine[:3, :3], axis=0)
        ends = np.clip([voxels.min(axis=0) - slack, voxels.max(axis=0) + slack], -1e9, 1e9)
        return np.floor(ends[0]).astype(int), np.ceil(ends[1]).astype(int) + 1


def rows_of(labels: Array, indices: Array) -> Array:
    """Each label's position in the sorted `indices`, or -1."""
    if indices[-1] < 2**20:
        table = np.full(indices[-1] + 2, -1, np.int32)
        table[indices] = np.arange(len(indices))
        return table.take(labels, mode="clip")
    rows = np.searchsorted(indices, labels).clip(max=len(indices) - 1)
    return np.where(indices[rows] == labels, rows, -1).astype(np.int32)


def overlaps(first: Array, second: Array, regions: int) -> Array:
    """(label of first, label of second): shared voxels of two images labelled 1 to `regions`."""
    pairs = first.astype(np.intp).ravel() * (regions + 1) + second.ravel()
    return np.bincount(pairs, minlength=(regions + 1) ** 2).reshape(regions + 1, -1)[1:, 1:]


def _read_image(path: Path) -> tuple[Array, Array]:
    import nibabel as nb  # Slow to import, and needless for series and at the group level
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        image: Any = nb.load(path, mmap=False)
        shape, affine = getattr(image, "shape", ()), getattr(image, "affine", None)
        if affine is None or len(shape) < 3 or math.prod(shape[3:]) != 1:
            raise InputError(
                f"{path} is not a 3D label image (its shape is {shape}). Probabilistic and surface"
                " atlases are not supported; give one volume with a whole number per region."
            )
        if math.prod(map(int, shape)) > MAX_VOXELS:
            raise InputError(f"{path} declares {shape} voxels; the limit is {MAX_VOXELS:,}.")
        unplaced = isinstance(image, nb.Nifti1Pair) and not (
            image.header["sform_code"] or image.header["qform_code"]
        )
        if unplaced or not _invertible(affine):
            raise InputError(f"{path} does not say where it lies in space; set its sform or qform.")
        return _voxels(image, path).reshape(shape[:3], order="F"), affine
    except (ImageFileError, HeaderDataError, *_UNREADABLE) as error:
        raise InputError(
            f"{path} is not a whole NIfTI image ({error}); --atlas takes the label image."
        ) from error


def _voxels(image: Any, path: Path) -> Array:
    if not path.name.endswith(".nii.gz"):
        return np.asarray(image.dataobj)
    with igzip.open(path) as stream:  # Several times faster than nibabel's zlib
        return np.asarray(type(image).from_stream(stream).dataobj)


def _moved(affine: Array, points: Any) -> Array:
    return np.asarray(points) @ affine[:3, :3].T + affine[:3, 3]


def _invertible(affine: Array) -> bool:
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(affine[:3, :3])) > 1e-12)
