"""Stream fsaverage GIFTI and fsLR CIFTI series into regional means."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nb
import numpy as np
from nibabel.gifti.parse_gifti_fast import read_data_block

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import Labels, Parcellation
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.cifti import DenseSeries
from bids_ecgcn.inputs.sources import check_length, reading
from bids_ecgcn.signal.means import BLOCK_BYTES, Means, Sums, regional_sums, sums_of_whole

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

    def means(self, parcellations: Sequence[Parcellation], kept: Array) -> list[Means]:
        sums, laid = [], []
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
        """Of the grayordinates. A region's size leaves out the medial wall, as they do."""
        rows, regions = np.full(self.grayordinates, -1), len(parcellation.atlas.regions)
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
