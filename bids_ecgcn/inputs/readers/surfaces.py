"""Stream fsaverage GIFTI and fsLR CIFTI series into regional means."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import nibabel as nb
import numpy as np
from nibabel.gifti.parse_gifti_fast import read_data_block

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.sources import check_length, reading
from bids_ecgcn.signal.means import BLOCK_BYTES, Means, averaged, regional_sums

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation

MAX_VERTICES = 1_000_000
_CORTEX = {"CIFTI_STRUCTURE_CORTEX_LEFT": "L", "CIFTI_STRUCTURE_CORTEX_RIGHT": "R"}


class GiftiSeries:
    """A run in two files, one for each hemisphere, with an array for each volume."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.paths = {file.entities["hemi"]: file.path for file in run.data}
        left, right = (_declared_arrays(path) for path in self.paths.values())
        if left != right:
            raise InputError(
                f"{self.paths['L'].name} has {left} volumes, but the right hemisphere has {right}."
            )
        self.volumes = left

    def header_repetition_time(self) -> float | None:
        return None  # FreeSurfer's TimeStep has no stated unit.

    def means(self, parcellation: "Parcellation", kept: Array) -> Means:
        parts, expected = [], []
        quality: dict[str, Any] = {}
        for side, path in self.paths.items():
            labels = parcellation.on_surface(self.run.space, side, next(self._arrays(path)).size)
            blocks = partial(self._arrays, path)
            parts.append(regional_sums(blocks, labels.rows, len(labels.expected), kept))
            expected.append(labels.expected)
            quality |= labels.quality
        return _joined(parts, expected, quality)

    def _arrays(self, path: Path) -> Iterator[Array]:
        """nibabel would hold every volume at once, so it is given one at a time."""
        count, shapes = 0, set()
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
        self.run, self.path = run, run.data[0].path
        with reading(self.path):
            image: Any = nb.load(self.path, mmap=False)
            # As an axis, the grayordinates would take longer to build than to average.
            self.time, brain = image.header.get_axis(0), image.header.get_index_map(1)
        self.parts = {part.brain_structure: part for part in brain.brain_models}
        if not self.parts:
            raise InputError(f"{self.path.name} is not a dense series of volumes by grayordinates.")
        self.image, self.volumes = image, image.shape[0]
        check_length(self.path.name, self.volumes)

    def header_repetition_time(self) -> float | None:
        return float(self.time.step) if getattr(self.time, "unit", "") == "SECOND" else None

    def means(self, parcellation: "Parcellation", kept: Array) -> Means:
        rows = np.full(self.image.shape[1], -1)
        expected = []
        quality: dict[str, Any] = {}
        for structure, side in _CORTEX.items():
            if not ((part := self.parts.get(structure)) and part.surface_number_of_vertices):
                raise InputError(f"{self.path.name} has no {structure}; both sides are needed.")
            labels = parcellation.on_surface(self.run.space, side, part.surface_number_of_vertices)
            within = slice(part.index_offset, part.index_offset + part.index_count)
            rows[within] = labels.rows[list(part.vertex_indices)]
            expected.append(labels.expected)
            quality |= labels.quality
        step = max(1, BLOCK_BYTES // self.volumes)
        totals: list[Any] = [0, 0, 0]
        for start in range(0, np.flatnonzero(rows >= 0).max(initial=0) + 1, step):
            stretch = slice(start, start + step)
            blocks = partial(self._stretch, stretch)
            more = regional_sums(blocks, rows[stretch], len(expected[0]), kept)
            totals = [total + part for total, part in zip(totals, more, strict=True)]
        return _joined([totals], expected, quality)

    def _stretch(self, vertices: slice) -> list[Array]:
        with reading(self.path):
            return [self.image.dataobj[:, vertices]]


def _decoded(element: ElementTree.Element) -> Array:
    """A GIFTI DataArray as (1, vertex)."""
    kinds = {name.lower(): element.attrib[name] for name in ("DataType", "Encoding", "Endian")}
    array: Any = nb.gifti.GiftiDataArray(**kinds)
    array.dims = [1, int(element.attrib["Dim0"])]
    return read_data_block(array, None, element.findtext("Data", ""), False)


def _joined(parts: Sequence[Sequence[Array]], expected: list[Array], quality: dict) -> Means:
    sums, counts, filled = (np.sum(each, axis=0) for each in zip(*parts, strict=True))
    return Means(*averaged(sums, counts, np.sum(expected, axis=0)), filled, quality)


def _declared_arrays(path: Path) -> int:
    with reading(path), path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, events=["start"]))
        count = int(root.attrib["NumberOfDataArrays"])
    check_length(path.name, count)
    return count
