"""The header of a dense CIFTI-2 series.

nibabel makes a Python object of each grayordinate, which takes longer than averaging the run. So it
reads the NIfTI-2 container and the numbers, and the XML is read here.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import nibabel as nb
import numpy as np
from nibabel.arrayproxy import ArrayProxy

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import reading

EXTENSION_CODE = 32


@dataclass(frozen=True, eq=False)
class Structure:
    """A cortex, which has `vertices` of its surface, or a part that has `voxels`."""

    span: slice  # Its grayordinates
    surface_size: int
    vertices: Array
    voxels: Array  # (voxel, 3)

    @classmethod
    def of(cls, model: ElementTree.Element, grayordinates: int) -> Self:
        start, count = int(model.attrib["IndexOffset"]), int(model.attrib["IndexCount"])
        vertices = _numbers(model, "VertexIndices", int)
        voxels = _numbers(model, "VoxelIndicesIJK", int).reshape(-1, 3)
        if len(vertices) + len(voxels) != count or start + count > grayordinates:
            raise ValueError("its structures differ from what it declares")
        size = int(model.get("SurfaceNumberOfVertices", 0))
        return cls(slice(start, start + count), size, vertices, voxels)


@dataclass(frozen=True, eq=False)
class DenseSeries:
    values: Any  # (volume, grayordinate); read from the file when sliced
    seconds: float | None  # From one volume to the next
    structures: dict[str, Structure]
    grid: tuple[tuple[int, ...], Array] | None  # The voxels' shape and affine

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path), path.open("rb") as file:
            header: Any = nb.Nifti2Header.from_fileobj(file, check=False)
            found = [each.content for each in header.extensions if each.code == EXTENSION_CODE]
            if not found:
                raise ValueError("it has no CIFTI-2 header")
            maps = ElementTree.fromstring(found[0].rstrip(b"\0")).iter("MatrixIndicesMap")
            axes = {each.get("AppliesToMatrixDimension"): each for each in maps}
            shape = header.get_data_shape()[4:]
            if len(shape) != 2 or "1" not in axes or axes["1"].find("BrainModel") is None:
                raise InputError(f"{path.name} is not a dense series of volumes by grayordinates.")
            structures = {
                model.attrib["BrainStructure"]: Structure.of(model, shape[1])
                for model in axes["1"].iter("BrainModel")
            }
            values = ArrayProxy(path, header, mmap=False).reshape(shape)
            return cls(values, _seconds(axes["0"]), structures, _grid(axes["1"].find("Volume")))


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
