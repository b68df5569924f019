"""Put an atlas's labels on a run's grid or surface.

`Parcellation` is the base of every atlas, and `Joined` combines several. A `LabelVolume` is
resampled by nearest neighbour. Between the two generations of MNI152 (NLin6 and NLin2009), points
are first moved by `Shift`, a smooth displacement that scripts/fit_template_shift.py has fitted.
"""

import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases import mni

NLIN6 = "MNI152NLin6Asym"
NLIN2009 = "MNI152NLin2009cAsym"
NATIVE = ("", "T1w", "T2w", "anat", "func", "orig", "boldref", "fsnative", "individual", "native")
# The displacement is a sum of cosines over this box (mm), which holds the brain.
LOW = np.array([-90.0, -126.0, -72.0])
HIGH = np.array([90.0, 90.0, 108.0])
STEP = 2.0

Warp = Callable[[Array], Array]  # (3, point) in the data's space to the same in the atlas's

MAX_VOXELS = 100_000_000
LARGEST_SHIFT = 8.0  # mm; no template correction moves a point further


def correction(atlas_space: str | None, data_space: str | None) -> tuple[Warp | None, str]:
    """The map from the data's coordinates to the atlas's, and a sentence that says so."""
    # An atlas that names no cohort of its template fits any, such as MNIInfant+4.
    if data_space and atlas_space in (data_space, data_space.partition("+")[0]):
        return None, "None needed: the atlas is in the data's space."
    if (data_space or "") in NATIVE:
        raise InputError(
            f"The data are in {data_space or 'native'} space, where a template's atlas does not"
            f" fit. Run fMRIPrep with --output-spaces {atlas_space or NLIN2009}."
        )
    if atlas_space is None:
        return None, "None: the atlas names no space, and is taken to be in the data's."
    assert data_space is not None
    if not (atlas_space.startswith("MNI152") and data_space.startswith("MNI152")):
        raise InputError(
            f"The atlas is in {atlas_space} and the data are in {data_space}. Choose another"
            f" --space, or give --atlas a label image in {data_space}."
        )
    pair = tuple(_generation(space) for space in (atlas_space, data_space))
    if set(pair) != {"6", "2009"}:
        return None, f"None: {atlas_space} is taken to be aligned with {data_space}."
    text = f"{atlas_space} to {data_space}, by a smooth map fitted to Schaefer-400 centroids."
    stored = files(__package__).joinpath("template_shift.json").read_bytes()
    shift = Shift(np.array(json.loads(stored)["Coefficients"]))
    return (shift.to_nlin6 if pair[0] == "6" else shift.to_nlin2009), text


def cosines(positions: Array, axis: int, terms: int) -> Array:
    """(position, term): the discrete cosine basis of the displacement along one axis."""
    share = (positions - LOW[axis]) / (HIGH[axis] - LOW[axis])
    return np.cos(np.pi * np.outer(share, np.arange(terms)))


class Shift:
    """The displacement from MNI152NLin2009cAsym to MNI152NLin6Asym, in mm."""

    def __init__(self, coefficients: Array) -> None:
        """Evaluate the (direction, x term, y term, z term) coefficients on a grid of `STEP` mm."""
        axes = [np.arange(low, high + STEP, STEP) for low, high in zip(LOW, HIGH, strict=True)]
        field = coefficients.astype(np.float32)
        for axis, positions in enumerate(axes):
            basis = cosines(positions, axis, field.shape[1]).astype(np.float32)
            field = np.tensordot(field, basis, (1, 1))
        self.field = field

    def to_nlin6(self, points: Array) -> Array:
        return points + self._at(points)

    def to_nlin2009(self, points: Array) -> Array:
        """The inverse, by two steps of fixed-point iteration."""
        return points - self._at(points - self._at(points))

    def _at(self, points: Array) -> Array:
        cells = ((points - LOW[:, None]) / STEP + 0.501).astype(np.intp)
        flat = np.ravel_multi_index(tuple(cells), self.field.shape[1:], mode="clip")
        return self.field.reshape(3, -1).take(flat, axis=1)


def _generation(space: str) -> str | None:
    """6 or 2009. A generation's variants (a, b, c; symmetric or not) share their coordinates."""
    return next((name for name in ("6", "2009") if space.startswith(f"MNI152NLin{name}")), None)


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
        start = np.maximum(low, 0)
        stop = np.minimum(high, shape)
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
        shape = getattr(image, "shape", ())
        affine = getattr(image, "affine", None)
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
        return np.asarray(image.dataobj).reshape(shape[:3], order="F"), affine
    except (ImageFileError, HeaderDataError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole NIfTI image ({error}); --atlas takes the label image."
        ) from error


def _moved(affine: Array, points: Any) -> Array:
    return np.asarray(points) @ affine[:3, :3].T + affine[:3, 3]


def _invertible(affine: Array) -> bool:
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(affine[:3, :3])) > 1e-12)


@dataclass(frozen=True, eq=False)
class Labels:
    """An atlas on one grid or hemisphere."""

    rows: Array  # Each voxel's or vertex's row in the region table; -1 is background
    expected: Array  # Each region's size had the field of view been complete
    quality: dict[str, Any]  # Fields of `Quality` that say where the labels come from


class Parcellation:
    """An atlas's regions, sorted by label, and where they lie."""

    atlas: Atlas
    volume: LabelVolume
    space: str | None  # Of `volume`, where known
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

    def in_mni(self) -> Array:
        """`Labels.rows` on the grid of `mni`, for maps. No template is corrected for."""
        return self._rows(self.volume.resample(mni.SHAPE, mni.AFFINE, None)[0])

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
        return self.volume, self.space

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


def digest(regions: pd.DataFrame, volume: LabelVolume | None = None) -> str:
    """A hash of the labels and names. Compression, data type and file names do not affect it."""
    result = hashlib.sha256(repr(regions[["index", "name"]].to_numpy().tolist()).encode())
    if volume is not None:
        result.update(repr((volume.labels.shape, (volume.affine.round(3) + 0.0).tolist())).encode())
        result.update(volume.labels.tobytes(order="F"))
    return result.hexdigest()[:16]


class Joined(Parcellation):
    """The regions of each part in turn. Where parts overlap, the earlier keeps its voxels."""

    def __init__(self, parts: Sequence[Parcellation]) -> None:
        self.parts = parts
        self.space = parts[0].space
        regions = pd.concat([part.atlas.regions for part in parts], ignore_index=True)
        name = "+".join(part.atlas.name for part in parts)
        twice = regions["name"][regions["name"].duplicated()]
        if len(twice):
            raise InputError(
                f"The parts of --atlas {name} both have {listing(twice, 3)}. To use each on its "
                "own, put a space between them."
            )
        self.atlas = Atlas(name, regions.assign(index=range(1, len(regions) + 1)))
        self.fingerprint = "+".join(part.fingerprint for part in parts)
        credits = [part.description for part in parts]
        self.description = {
            key: "; ".join(str(each[key]) for each in credits if key in each)
            for key in ("Name", "License", "Description")
        }
        links = [link for each in credits for link in each.get("ReferencesAndLinks", ())]
        self.description["ReferencesAndLinks"] = links

    def on_grid(self, space: str | None, shape: Sequence[int], affine: Array) -> Labels:
        return self._labels([part.on_grid(space, shape, affine) for part in self.parts])

    def on_surface(self, space: str, hemisphere: str, n_vertices: int) -> Labels:
        return self._labels([part.on_surface(space, hemisphere, n_vertices) for part in self.parts])

    def in_mni(self) -> Array:
        return self._stacked([part.in_mni() for part in self.parts])

    def below_cortex(self, shape: Sequence[int], affine: Array) -> Array:
        return self._stacked([part.below_cortex(shape, affine) for part in self.parts])

    def _labels(self, parts: Sequence[Labels]) -> Labels:
        rows = self._stacked([part.rows for part in parts])
        alone = [
            np.bincount(part.rows[part.rows >= 0], minlength=len(part.expected)) for part in parts
        ]
        ceded = np.concatenate(alone) - self._sizes(rows)
        expected = np.concatenate([part.expected for part in parts]) - ceded
        quality = {
            key: "; ".join(dict.fromkeys(part.quality[key] for part in parts))
            for key in parts[0].quality
        }
        return Labels(rows, expected, quality)

    def _stacked(self, rows: Sequence[Array]) -> Array:
        """Rows in the joined table, from each part's rows in its own."""
        result = np.full(rows[0].shape, -1, np.int32)
        start = 0
        for part, own in zip(self.parts, rows, strict=True):
            result = np.where((result < 0) & (own >= 0), own + start, result)
            start += len(part.atlas.regions)
        return result
