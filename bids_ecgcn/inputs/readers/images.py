"""Stream a run's NIfTI, GIFTI or CIFTI images into regional means, in constant memory.

`open_bold` reads only the header. Its `means` then reads the data once, in blocks, for any number
of atlases, and gives a (volume, region) series for each.

nibabel's CIFTI-2 classes make a Python object of each grayordinate, which takes longer than
averaging the run. So nibabel reads only the NIfTI-2 container, and `DenseSeries` the XML in it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import nibabel as nb
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.gifti.parse_gifti_fast import read_data_block
from nibabel.orientations import io_orientation, ornt_transform

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import Labels, Parcellation
from bids_ecgcn.inputs.bids.discovery import CIFTI, GIFTI
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.confounds import ConfoundRegressors
from bids_ecgcn.inputs.sources import (
    check_length,
    read_sidecars,
    reading,
    sidecar_repetition_time,
    trusted_repetition_time,
)
from bids_ecgcn.signal.means import BLOCK_BYTES, Means, Sums, regional_sums, sums_of_whole

CIFTI_EXTENSION = 32  # Its code among the extensions of a NIfTI header
MAX_VOXELS = 20_000_000  # A volume at 1 mm has about 8 million
PICTURE_VOLUMES = 8
PICTURE_SLICES = {"sagittal": (0.4,), "coronal": (0.45,), "axial": (0.25, 0.45, 0.65, 0.85)}
_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}

MAX_VERTICES = 1_000_000
_CORTEX = {"CIFTI_STRUCTURE_CORTEX_LEFT": "L", "CIFTI_STRUCTURE_CORTEX_RIGHT": "R"}


@dataclass(frozen=True, eq=False)
class BrainModel:
    """One structure of a CIFTI file: the `vertices` of a cortex, or the `voxels` of a nucleus."""

    span: slice  # Its grayordinates
    surface_size: int
    vertices: Array
    voxels: Array  # (voxel, 3)

    @classmethod
    def of(cls, model: ElementTree.Element, grayordinates: int) -> Self:
        start = int(model.attrib["IndexOffset"])
        count = int(model.attrib["IndexCount"])
        vertices = _numbers(model, "VertexIndices", int)
        voxels = _numbers(model, "VoxelIndicesIJK", int).reshape(-1, 3)
        if len(vertices) + len(voxels) != count or start + count > grayordinates:
            raise ValueError("its structures differ from what it declares")
        size = int(model.get("SurfaceNumberOfVertices", 0))
        return cls(slice(start, start + count), size, vertices, voxels)


@dataclass(frozen=True, eq=False)
class DenseSeries:
    """The header of a CIFTI-2 dtseries, and its values on demand."""

    values: Any  # (volume, grayordinate); read from the file when sliced
    seconds: float | None  # From one volume to the next
    structures: dict[str, BrainModel]
    grid: tuple[tuple[int, ...], Array] | None  # The voxels' shape and affine

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path), path.open("rb") as file:
            header: Any = nb.Nifti2Header.from_fileobj(file, check=False)
            found = [each.content for each in header.extensions if each.code == CIFTI_EXTENSION]
            if not found:
                raise ValueError("it has no CIFTI-2 header")
            maps = ElementTree.fromstring(found[0].rstrip(b"\0")).iter("MatrixIndicesMap")
            axes = {each.get("AppliesToMatrixDimension"): each for each in maps}
            shape = header.get_data_shape()[4:]
            if len(shape) != 2 or "1" not in axes or axes["1"].find("BrainModel") is None:
                raise InputError(f"{path.name} is not a dense series of volumes by grayordinates.")
            structures = {
                model.attrib["BrainStructure"]: BrainModel.of(model, shape[1])
                for model in axes["1"].iter("BrainModel")
            }
            values = ArrayProxy(path, header, mmap=False).reshape(shape)
            return cls(values, _seconds(axes["0"]), structures, _grid(axes["1"].find("Volume")))


class VolumeSeries:
    """A run in a volume space. Creating it reads the header alone."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.path = run.data[0].path
        self.image = _load(self.path)
        shape = self.image.shape
        if len(shape) < 4 or math.prod(shape[4:]) != 1:
            raise InputError(f"{self.path.name} has shape {shape}; a BOLD series has four axes.")
        self.grid = shape[:3]
        self.volumes = shape[3]
        check_length(self.path.name, self.volumes)

    def header_repetition_time(self) -> float | None:
        unit = _SECONDS.get(self.image.header.get_xyzt_units()[1])
        return float(self.image.header.get_zooms()[3]) * unit if unit else None

    def means(self, parcellations: Sequence[Parcellation], kept: Array) -> list[Means]:
        mask = self._mask()
        affine = self.image.affine
        laid = [each.on_grid(self.run.space, self.grid, affine) for each in parcellations]
        atlases = [(np.where(mask, e.rows, -1).ravel(order="F"), len(e.expected)) for e in laid]
        shown = np.flatnonzero(kept)[:: math.ceil(kept.sum() / PICTURE_VOLUMES)]
        total = np.zeros(mask.size, np.float32)

        def blocks() -> Iterator[Array]:
            """The same pass also sums the volumes that the report's pictures show."""
            total[:] = 0
            for start, block in self._blocks():
                for volume in shown[(shown >= start) & (shown < start + len(block))]:
                    with np.errstate(all="ignore"):
                        np.add(total, block[volume - start], out=total, casting="unsafe")
                yield block

        slope = float(self.image.dataobj.slope)
        intercept = float(self.image.dataobj.inter)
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
        stored = self.image.dataobj
        voxels = math.prod(self.grid)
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
                aligned = np.allclose(mask.affine, self.image.affine, atol=0.01)
                if mask.shape == self.grid and aligned:
                    return np.asarray(mask.dataobj) > 0
        raise InputError(
            f"{path.name} is not on the grid of {self.path.name}; "
            "both must come from the same fMRIPrep run."
        )


class GiftiSeries:
    """A run in two files, one for each hemisphere, with an array for each volume."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.paths = {file.entities["hemi"]: file.path for file in run.data}
        left = _declared_arrays(self.paths["L"])
        right = _declared_arrays(self.paths["R"])
        if left != right:
            raise InputError(
                f"{self.paths['L'].name} has {left} volumes, but the right hemisphere has {right}."
            )
        self.volumes = left

    def header_repetition_time(self) -> float | None:
        return None  # FreeSurfer's TimeStep has no stated unit.

    def means(self, parcellations: Sequence[Parcellation], kept: Array) -> list[Means]:
        sums = []
        laid = []
        for side, path in self.paths.items():
            vertices = next(self._arrays(path)).size
            laid.append([each.on_surface(self.run.space, side, vertices) for each in parcellations])
            atlases = [(labels.rows, len(labels.expected)) for labels in laid[-1]]
            sums.append(regional_sums(partial(self._arrays, path), atlases, kept))
        return [
            _means(left.plus(right), one.expected + other.expected, other.quality)
            for left, right, one, other in zip(*sums, *laid, strict=True)
        ]

    def _arrays(self, path: Path) -> Iterator[Array]:
        """Each volume as (1, vertex). nibabel's own reader would hold all of them at once."""
        count = 0
        shapes = set()
        with reading(path), path.open("rb") as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag != "DataArray":
                    continue
                shapes.add(int(element.get("Dim0", 0)))
                count += 1
                if max(shapes) > MAX_VERTICES or int(element.get("Dim1", 1)) != 1:
                    raise InputError(
                        f"{path.name} must hold an array for each volume, "
                        f"of at most {MAX_VERTICES:,} vertices."
                    )
                if len(shapes) > 1 or count > self.volumes:
                    raise ValueError("its arrays differ from what it declares")
                yield _decoded(element)
                element.clear()
            if count < self.volumes:
                raise EOFError(f"it has {count} of {self.volumes} volumes")


class CiftiSeries:
    """A dense series. It is stored vertex by vertex, so it is read in stretches of vertices."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.path = run.data[0].path
        self.image = DenseSeries.read(self.path)
        self.volumes, self.grayordinates = self.image.values.shape
        check_length(self.path.name, self.volumes)

    def header_repetition_time(self) -> float | None:
        return self.image.seconds

    def means(self, parcellations: Sequence[Parcellation], kept: Array) -> list[Means]:
        laid = [self._labels(each) for each in parcellations]
        step = max(1, BLOCK_BYTES // self.volumes)
        last = max(np.flatnonzero(labels.rows >= 0).max(initial=0) for labels in laid)
        sums: list[Sums] = []
        for start in range(0, last + 1, step):
            stretch = slice(start, start + step)
            with reading(self.path):
                values = self.image.values[:, stretch]
            more = [sums_of_whole(values, e.rows[stretch], len(e.expected), kept) for e in laid]
            sums = list(map(Sums.plus, sums, more)) if sums else more
        return [_means(own, e.expected, e.quality) for own, e in zip(sums, laid, strict=True)]

    def _labels(self, parcellation: Parcellation) -> Labels:
        """Each grayordinate's region. As in the file, region sizes leave out the medial wall."""
        rows = np.full(self.grayordinates, -1)
        regions = len(parcellation.atlas.regions)
        on_cortex = np.zeros(regions, bool)
        for structure, side in _CORTEX.items():
            part = self.image.structures.get(structure)
            if not (part and part.surface_size):
                raise InputError(f"{self.path.name} has no {structure}; both sides are needed.")
            labels = parcellation.on_surface(self.run.space, side, part.surface_size)
            rows[part.span] = labels.rows[part.vertices]
            on_cortex |= labels.expected > 0
        if not on_cortex.all():
            volume = self._subcortex(parcellation)
            for part in (part for part in self.image.structures.values() if len(part.voxels)):
                rows[part.span] = volume[tuple(part.voxels.T)]
        return Labels(rows, np.bincount(rows[rows >= 0], minlength=regions), labels.quality)

    def _subcortex(self, parcellation: Parcellation) -> Array:
        if self.image.grid is None:
            raise InputError(
                f"{self.path.name} has no subcortex, which {parcellation.atlas.name} needs; run "
                "fMRIPrep with --cifti-output 91k."
            )
        return parcellation.below_cortex(*self.image.grid)


Bold = VolumeSeries | GiftiSeries | CiftiSeries


def open_bold(run: Run) -> Bold:
    if run.data[0].extension == CIFTI:
        return CiftiSeries(run)
    return GiftiSeries(run) if run.data[0].extension == GIFTI else VolumeSeries(run)


class SharedImage:
    """A run's image, read once for the atlas that asks first and for all that follow it."""

    def __init__(self, run: Run, parcellations: Sequence[Parcellation]) -> None:
        self.run = run
        self.parcellations = list(parcellations)
        self._read: dict[tuple[Parcellation, bytes], Means] = {}

    @cached_property
    def bold(self) -> Bold:
        return open_bold(self.run)

    @cached_property
    def confounds(self) -> ConfoundRegressors | None:
        path = self.run.companions.get("confounds")
        sidecar = self.run.companions.get("confounds sidecar")
        return ConfoundRegressors.read(path, self.bold.volumes, sidecar) if path else None

    def means(self, parcellation: Parcellation, kept: Array) -> Means:
        if (parcellation, kept.tobytes()) not in self._read:
            waiting = self.parcellations[self.parcellations.index(parcellation) :]
            for each, means in zip(waiting, self.bold.means(waiting, kept), strict=True):
                self._read[each, kept.tobytes()] = means
        return self._read[parcellation, kept.tobytes()]


def timing(run: Run, bold: Bold, needed: bool) -> Mapping[str, Any]:
    """Fields of `Quality`: the TR (None if unknown and not `needed`), its source, slice timing."""
    name = run.data[0].path.name
    metadata = read_sidecars(run.sidecars)
    seconds = sidecar_repetition_time(metadata, name)
    source = "sidecar"
    if seconds is None and "VolumeTiming" in metadata:
        raise InputError(f"{name} has VolumeTiming; only evenly spaced volumes can be used.")
    if seconds is None:
        header = bold.header_repetition_time()
        source = "header"
        seconds = trusted_repetition_time(header)
        if seconds is None and needed:
            raise InputError(
                f"{name} has no RepetitionTime in a JSON sidecar, and its header's "
                f"({header or 'none'}) cannot be trusted; add the sidecar, with seconds."
            )
    return {
        "repetition_time": seconds,
        "repetition_time_source": source if seconds else None,
        "slice_timing_corrected": metadata.get("SliceTimingCorrected"),
    }


def _seconds(axis: ElementTree.Element) -> float | None:
    if axis.get("SeriesUnit", "").upper() != "SECOND":
        return None
    return float(axis.attrib["SeriesStep"]) * 10 ** int(axis.attrib["SeriesExponent"])


def _grid(volume: ElementTree.Element | None) -> tuple[tuple[int, ...], Array] | None:
    if volume is None:
        return None
    affine = _numbers(volume, "TransformationMatrixVoxelIndicesIJKtoXYZ", float).reshape(4, 4)
    return tuple(map(int, volume.attrib["VolumeDimensions"].split(","))), affine


def _numbers(parent: ElementTree.Element, tag: str, kind: type) -> Array:
    return np.array(parent.findtext(tag, "").split(), kind)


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
    mean = nb.apply_orientation(mean, orientation)
    rows = nb.apply_orientation(rows, orientation)
    sizes = nb.affines.voxel_sizes(affine)[np.argsort(orientation[:, 0])]
    pictures = {"voxel_size": sizes.astype(np.float32)}
    for axis, (view, shares) in enumerate(PICTURE_SLICES.items()):
        labelled = np.flatnonzero((rows >= 0).any(axis=tuple({0, 1, 2} - {axis})))
        if len(labelled):
            cuts = labelled[(np.array(shares) * len(labelled)).astype(int)]
            grey = np.moveaxis(mean, axis, 0)[cuts]
            regions = np.moveaxis(rows, axis, 0)[cuts]
            white = max(float(np.percentile(grey, 99.5)), 1e-12)
            pictures[f"{view}_mean"] = (255 * np.clip(grey / white, 0, 1)).astype(np.uint8)
            pictures[f"{view}_labels"] = regions.astype(np.int16)
    return pictures


def _decoded(element: ElementTree.Element) -> Array:
    """A GIFTI DataArray as (1, vertex)."""
    kinds = {name.lower(): element.attrib[name] for name in ("DataType", "Encoding", "Endian")}
    array: Any = nb.gifti.GiftiDataArray(**kinds)
    array.dims = [1, int(element.attrib["Dim0"])]
    return read_data_block(array, None, element.findtext("Data", ""), False)


def _means(sums: Sums, expected: Array, quality: dict[str, Any]) -> Means:
    return Means(*sums.averaged(expected), sums.filled, quality, {}, not sums.doubtful)


def _declared_arrays(path: Path) -> int:
    with reading(path), path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, events=["start"]))
        count = int(root.attrib["NumberOfDataArrays"])
    check_length(path.name, count)
    return count
