"""One two-dimensional array from a file of any of the formats that regional series come in."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.readers.text import Names, read_text_table
from bids_ecgcn.inputs.sources import PLAUSIBLE_TR, check_shape, reading

TEXT = (".tsv", ".csv", ".txt", ".1d", ".dat", ".netts")
PARCELLATED_CIFTI = (".ptseries.nii", ".pconn.nii")
FORMATS = (*TEXT, ".mat", ".npy", *PARCELLATED_CIFTI)
_OTHER_FORMATS = (".nii", ".gz", ".gii", ".npz", ".pkl", ".h5", ".hdf5", ".xls", ".xlsx", ".zip")
_MATLAB_NUMBERS = ("double", "single", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_USUAL_VARIABLE = "ROISignals"


@dataclass(frozen=True, eq=False)
class Numbers:
    values: Array  # (row, column), as the program that saved it showed it
    rows: Names = None
    columns: Names = None
    time_in_rows: bool = False  # The format itself says so
    repetition_time: float | None = None


def read_array(path: Path) -> Numbers:
    """A size past the limits is refused before the values are read."""
    name = path.name.lower()
    with reading(path):
        if name.endswith(PARCELLATED_CIFTI):
            return _read_cifti(path)
        if name.endswith(".mat"):
            return Numbers(_read_mat(path))
        if name.endswith(".npy"):
            return Numbers(_read_npy(path))
        if name.endswith(_OTHER_FORMATS):
            raise InputError(
                f"{path.name} is no text, .mat, .npy or parcellated CIFTI file; save its regional "
                "series as one of these, or narrow --pattern."
            )
        return Numbers(*read_text_table(path))


def _check(path: Path, shape: tuple[int, ...], dtype: np.dtype | None = None) -> None:
    sizes = [size for size in shape if size != 1]
    if len(sizes) != 2 or 0 in sizes:
        raise InputError(
            f"{path.name} holds an array of shape {shape}; save one run in a file, as volumes by "
            "regions."
        )
    check_shape(path.name, *sizes)
    if dtype is not None and dtype.kind not in "fiu":
        raise InputError(f"{path.name} holds no real numbers, but {dtype}; save it as floats.")


def _floats(path: Path, values: Array) -> Array:
    _check(path, values.shape, values.dtype)
    return np.array(values, float).squeeze()


def _read_npy(path: Path) -> Array:
    try:
        return _floats(path, np.lib.format.open_memmap(path, "r"))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path.name} is no whole array of numbers ({error}); save it again with numpy.save, "
            "as floats. Pickles are never opened."
        ) from error


def _read_mat(path: Path) -> Array:
    import scipy.io

    if scipy.io.matlab.matfile_version(path)[0] == 2:
        return _read_mat_73(path)
    held = {name: shape for name, shape, kind in scipy.io.whosmat(path) if kind in _MATLAB_NUMBERS}
    name = _variable(path, held)
    return _floats(path, scipy.io.loadmat(path, variable_names=[name])[name])


def _read_mat_73(path: Path) -> Array:
    """Version 7.3 is HDF5, with the axes reversed."""
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        held = {
            name: file[name].shape[::-1]
            for name in own
            if isinstance(file[name], h5py.Dataset)
            and not (file[name].external or file[name].is_virtual)  # These read other files.
            and np.bytes_(file[name].attrs.get("MATLAB_class", "double")).decode()
            in _MATLAB_NUMBERS
        }
        return _floats(path, file[_variable(path, held)][()].T)


def _variable(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The one that is a matrix. Scalars and vectors, such as a TR, may stand beside it."""
    names = [name for name, shape in shapes.items() if sum(size > 1 for size in shape) > 1]
    names = [_USUAL_VARIABLE] if _USUAL_VARIABLE in names else names
    if len(names) != 1:
        found = f"several matrices ({listing(names)})" if names else "no matrix of numbers"
        raise InputError(
            f"{path.name} holds {found}; save the series alone, outside any struct or cell, or "
            f"name it {_USUAL_VARIABLE}."
        )
    _check(path, shapes[names[0]])
    return names[0]


def _read_cifti(path: Path) -> Numbers:
    from nibabel import cifti2

    image = cifti2.Cifti2Image.from_filename(path)
    _check(path, image.shape)
    first, parcels = image.header.get_axis(0), image.header.get_axis(1)
    if not isinstance(parcels, cifti2.ParcelsAxis):
        raise InputError(f"{path.name} has no parcels; make it with wb_command -cifti-parcellate.")
    seconds = None
    if isinstance(first, cifti2.SeriesAxis) and first.unit == "SECOND":
        # Exactly 1 is what writers leave there when they know no TR.
        plausible = first.step != 1 and PLAUSIBLE_TR[0] <= first.step <= PLAUSIBLE_TR[1]
        seconds = round(float(first.step), 6) if plausible else None
    return Numbers(image.get_fdata(), None, parcels.name.tolist(), True, seconds)
