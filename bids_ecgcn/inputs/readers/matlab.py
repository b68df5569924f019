"""Read variables of a MATLAB file that are cells, text or numbers, in version 5 or 7.3.

A cell becomes a flat list, text a `str`, and numbers an array of floats in MATLAB's shape.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import MAX_REGIONS, MAX_VOLUMES


def is_hdf5(path: Path) -> bool:
    """Version 7.3 is HDF5, with the axes reversed."""
    import scipy.io

    return bool(scipy.io.matlab.matfile_version(path)[0] == 2)


def variable_names(path: Path) -> set[str]:
    import scipy.io

    if not is_hdf5(path):
        return {name for name, _, _ in scipy.io.whosmat(path)}
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return {name for name, _ in own_arrays(file)}


def read_variables(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Those of the named variables that the file has."""
    import scipy.io

    if not is_hdf5(path):
        held = scipy.io.loadmat(path, variable_names=list(names))
        return {name: _from_scipy(held[name]) for name in names if name in held}
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return {name: _from_hdf5(path, item) for name, item in own_arrays(file) if name in names}


def own_arrays(file: Any) -> Iterator[tuple[str, Any]]:
    """The name and data set of each array in an open HDF5 file."""
    import h5py

    for name in file:
        if isinstance(file.get(name, getlink=True), h5py.HardLink) and _is_own(file[name]):
            yield name, file[name]


def matlab_class(item: Any) -> str:
    return np.bytes_(item.attrs.get("MATLAB_class", "double")).decode()


def _is_own(item: Any) -> bool:
    """External and virtual data sets would read other files."""
    import h5py

    return isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual


def _from_scipy(value: Any) -> Any:
    if value.dtype == object:
        return [_from_scipy(each) for each in value.ravel(order="F")]
    if value.dtype.kind == "U":
        return "".join(value.ravel())
    return value.astype(float)


def _from_hdf5(path: Path, item: Any) -> Any:
    if not _is_own(item) or item.size > MAX_VOLUMES * MAX_REGIONS:
        raise InputError(f"{path.name} has a variable that is too large, or is no plain array.")
    kind = matlab_class(item)
    values = np.empty((0, 0)) if item.attrs.get("MATLAB_empty") else item[()]
    if kind == "cell":
        return [_from_hdf5(path, item.file[reference]) for reference in values.ravel()]
    if kind == "char":
        return "".join(map(chr, values.astype(int).ravel()))
    return values.T.astype(float)
