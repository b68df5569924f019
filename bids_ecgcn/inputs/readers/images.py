"""Stream a 4D NIfTI image into regional means, in constant memory."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nibabel as nb
import numpy as np
from isal import igzip
from nibabel.orientations import io_orientation, ornt_transform

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.sources import check_length, reading
from bids_ecgcn.signal.means import BLOCK_BYTES, Means, regional_sums

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation

MAX_VOXELS = 20_000_000  # A volume at 1 mm has about 8 million
PICTURE_VOLUMES = 8
PICTURE_SLICES = {"sagittal": (0.4,), "coronal": (0.45,), "axial": (0.25, 0.45, 0.65, 0.85)}
_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}


class VolumeSeries:
    """A run in a volume space. Creating it reads the header alone."""

    def __init__(self, run: Run) -> None:
        self.run, self.path = run, run.data[0].path
        self.image = _load(self.path)
        shape = self.image.shape
        if len(shape) < 4 or math.prod(shape[4:]) != 1:
            raise InputError(f"{self.path.name} has shape {shape}; a BOLD series has four axes.")
        self.grid, self.volumes = shape[:3], shape[3]
        check_length(self.path.name, self.volumes)

    def header_repetition_time(self) -> float | None:
        unit = _SECONDS.get(self.image.header.get_xyzt_units()[1])
        return float(self.image.header.get_zooms()[3]) * unit if unit else None

    def means(self, parcellations: Sequence["Parcellation"], kept: Array) -> list[Means]:
        mask, affine = self._mask(), self.image.affine
        laid = [each.on_grid(self.run.space, self.grid, affine) for each in parcellations]
        atlases = [(np.where(mask, e.rows, -1).ravel(order="F"), len(e.expected)) for e in laid]
        shown = np.flatnonzero(kept)[:: math.ceil(kept.sum() / PICTURE_VOLUMES)]
        total = np.zeros(mask.size, np.float32)

        def blocks() -> Iterator[Array]:
            total[:] = 0
            for start, block in self._blocks():
                for volume in shown[(shown >= start) & (shown < start + len(block))]:
                    with np.errstate(all="ignore"):
                        np.add(total, block[volume - start], out=total, casting="unsafe")
                yield block

        slope, intercept = float(self.image.dataobj.slope), float(self.image.dataobj.inter)
        zero = round(-intercept / slope)
        sums = regional_sums(blocks, atlases, kept, zero)
        mean = np.where(np.isfinite(total), total, 0).reshape(self.grid, order="F")
        mean = mean * (slope / len(shown)) + intercept
        sizes = [round(float(size), 4) for size in nb.affines.voxel_sizes(affine)]
        results = []
        for labels, own in zip(laid, sums, strict=True):
            series, coverage = own.averaged(labels.expected)
            quality = labels.quality | {"voxel_size": sizes}
            pictures = _pictures(mean, labels.rows, affine)
            series = series * slope + intercept
            results.append(Means(series, coverage, own.filled, quality, pictures, not own.doubtful))
        return results

    def _blocks(self) -> Iterator[tuple[int, Array]]:
        """The stored numbers, unscaled, as (volume, voxel) views of one reused buffer."""
        stored, voxels = self.image.dataobj, math.prod(self.grid)
        size = max(1, BLOCK_BYTES // (voxels * stored.dtype.itemsize))
        buffer = np.empty((size, voxels), stored.dtype)
        opener = igzip.open if self.path.suffix == ".gz" else open
        with reading(self.path), opener(self.path, "rb") as file:
            file.seek(stored.offset)
            for start in range(0, self.volumes, size):
                block = buffer[: self.volumes - start]
                if file.readinto(block.reshape(-1).view(np.uint8).data) != block.nbytes:
                    raise EOFError(f"it ends before volume {start + len(block)} of {self.volumes}")
                yield start, block
            file.read(1)  # gzip verifies its checksum only at the end.

    def _mask(self) -> Array:
        path = self.run.companions.get("mask")
        if not path:
            raise InputError(
                f"{self.path.name} has no desc-brain_mask image beside it; copy that from "
                "fMRIPrep's output too."
            )
        mask = _load(path)
        if math.prod(mask.shape[3:]) == 1:
            with reading(path):
                turn = ornt_transform(
                    io_orientation(mask.affine), io_orientation(self.image.affine)
                )
                mask = nb.squeeze_image(mask).as_reoriented(turn)
                if mask.shape == self.grid and np.allclose(
                    mask.affine, self.image.affine, atol=0.01
                ):
                    return np.asarray(mask.dataobj) > 0
        raise InputError(
            f"{path.name} is not on the grid of {self.path.name}; "
            "both must come from the same fMRIPrep run."
        )


def _load(path: Path) -> Any:
    with reading(path):
        image: Any = nb.load(path, mmap=False)
    if min(image.shape) < 1 or math.prod(image.shape[:3]) > MAX_VOXELS:
        raise InputError(
            f"{path.name} declares the shape {image.shape}; "
            f"the limit is {MAX_VOXELS:,} voxels a volume."
        )
    if image.get_data_dtype().kind not in "iuf":
        raise InputError(f"{path.name} holds {image.get_data_dtype()}; expected real numbers.")
    placed = image.header["sform_code"] or image.header["qform_code"]
    if not (placed and np.isfinite(image.affine).all() and np.linalg.det(image.affine)):
        raise InputError(f"{path.name} has no valid sform or qform, so no atlas can be laid on it.")
    return image


def _pictures(mean: Array, rows: Array, affine: Array) -> dict[str, Array]:
    """Slices through the labelled part, as (slice, right or front, front or up) arrays."""
    orientation = io_orientation(affine)
    mean, rows = (nb.apply_orientation(each, orientation) for each in (mean, rows))
    sizes = nb.affines.voxel_sizes(affine)[np.argsort(orientation[:, 0])]
    pictures = {"voxel_size": sizes.astype(np.float32)}
    for axis, (view, shares) in enumerate(PICTURE_SLICES.items()):
        labelled = np.flatnonzero((rows >= 0).any(axis=tuple({0, 1, 2} - {axis})))
        if len(labelled):
            cuts = labelled[(np.array(shares) * len(labelled)).astype(int)]
            grey, regions = (np.moveaxis(each, axis, 0)[cuts] for each in (mean, rows))
            white = max(float(np.percentile(grey, 99.5)), 1e-12)
            pictures[f"{view}_mean"] = (255 * np.clip(grey / white, 0, 1)).astype(np.uint8)
            pictures[f"{view}_labels"] = regions.astype(np.int16)
    return pictures
