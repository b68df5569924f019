"""How coordinates in one template space map to another."""

import json
from collections.abc import Callable
from importlib.resources import files

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError

NLIN6, NLIN2009 = "MNI152NLin6Asym", "MNI152NLin2009cAsym"
NATIVE = ("", "T1w", "T2w", "anat", "func", "orig", "boldref", "fsnative", "individual", "native")
# The displacement is a sum of cosines over this box (mm), which holds the brain.
LOW, HIGH = np.array([-90.0, -126.0, -72.0]), np.array([90.0, 90.0, 108.0])
STEP = 2.0

Warp = Callable[[Array], Array]  # (3, point) in the data's space to the same in the atlas's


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
    """(position, term): the basis along one axis."""
    share = (positions - LOW[axis]) / (HIGH[axis] - LOW[axis])
    return np.cos(np.pi * np.outer(share, np.arange(terms)))


class Shift:
    """The displacement from MNI152NLin2009cAsym to MNI152NLin6Asym, in mm."""

    def __init__(self, coefficients: Array) -> None:
        """Tabulate the (direction, x term, y term, z term) sum; it varies little over a step."""
        axes = [np.arange(low, high + STEP, STEP) for low, high in zip(LOW, HIGH, strict=True)]
        field = coefficients.astype(np.float32)
        for axis, positions in enumerate(axes):
            basis = cosines(positions, axis, field.shape[1]).astype(np.float32)
            field = np.tensordot(field, basis, (1, 1))
        self.field = field

    def to_nlin6(self, points: Array) -> Array:
        return points + self._at(points)

    def to_nlin2009(self, points: Array) -> Array:
        return points - self._at(points - self._at(points))

    def _at(self, points: Array) -> Array:
        cells = ((points - LOW[:, None]) / STEP + 0.501).astype(np.intp)
        flat = np.ravel_multi_index(tuple(cells), self.field.shape[1:], mode="clip")
        return self.field.reshape(3, -1).take(flat, axis=1)


def _generation(space: str) -> str | None:
    """The variants of a generation (a, b, c; symmetric or not) share their coordinates."""
    return next((name for name in ("6", "2009") if space.startswith(f"MNI152NLin{name}")), None)
