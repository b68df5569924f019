"""Read one two-dimensional array, as MATLAB, AFNI, R, numpy or a spreadsheet saves it.

`read_array` takes any such file, and finds its delimiter, header and row names. `read_numbers`
takes only a TSV with a header, as fMRIPrep and XCP-D write them. Missing values become NaN.
"""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.readers import matlab
from bids_ecgcn.inputs.sources import (
    MAX_REGIONS,
    MAX_VOLUMES,
    check_length,
    read_text,
    reading,
    trusted_repetition_time,
)

Names = list[str] | None
EMPTY_CELLS = frozenset({"", "n/a", "N/A", "NA", "#N/A"})
MOST_LABELS = 2  # Columns of text before the numbers, as AFNI's 3dROIstats writes
_WHOLE = re.compile(r"\d+(\.0)?")

TEXT = (".tsv", ".csv", ".txt", ".1d", ".dat", ".netts", ".netcc")
PARCELLATED_CIFTI = (".ptseries.nii", ".pconn.nii")
FORMATS = (*TEXT, ".mat", ".npy", *PARCELLATED_CIFTI)
_OTHER_FORMATS = (".nii", ".gz", ".gii", ".npz", ".pkl", ".h5", ".hdf5", ".xls", ".xlsx", ".zip")
_MATLAB_NUMBERS = ("double", "single", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_USUAL_VARIABLE = "ROISignals"
_NETCC = "# Number of netcc matrices"


class Kind(StrEnum):
    """What a file holds."""

    SERIES = "series"
    PEARSON = "Pearson's r"
    FISHER_Z = "Fisher's z"


@dataclass(frozen=True, eq=False)
class Numbers:
    """An array with the names of its rows and columns, where the file has them."""

    values: Array  # (row, column), as the program that saved it showed it
    rows: Names = None
    columns: Names = None
    kind: Kind | None = None  # Where the format says so. A series then has its volumes in rows.
    repetition_time: float | None = None
    regions: pd.DataFrame | None = None  # For each column, more of `Atlas.regions`
    gaps_known: bool = True  # Whether neighbouring rows are known to be neighbours in time


def read_array(path: Path) -> Numbers:
    """Read a file in any of `FORMATS`. Its size is checked before its values are read."""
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
        text = read_text(path)
        if _NETCC in text[:200]:
            return _read_netcc(path, text)
        return _read_text_array(path, text)


def is_matrix(values: Array) -> bool:
    """Whether an array is a connectivity matrix, and no series.

    It must be square, and symmetric, triangular or constant along its diagonal.
    """
    if values.shape[0] != values.shape[1] or len(values) < 3:
        return False
    values = np.where(np.isfinite(values), values, 0)
    used = values.any(axis=0) | values.any(axis=1)
    diagonal = values.diagonal()[used]
    constant = len(diagonal) > 2 and np.allclose(diagonal, diagonal[0], 1e-6, 0)
    return bool(used.any() and (constant or is_triangle(values != 0) or is_symmetric(values)))


def is_triangle(filled: Array) -> bool:
    return not (np.tril(filled, -1).any() and np.triu(filled, 1).any())


def is_symmetric(values: Array) -> bool:
    spread = np.abs(values - values.mean()).mean() if values.size else 0
    return bool(np.abs(values - values.T).max(initial=0) <= 0.01 * spread)


def read_numbers(path: Path) -> tuple[list[str], Array]:
    """A TSV's header and its (volume, column) numbers, with NaN for `n/a`."""
    lines = read_text(path).splitlines()
    filled = [number for number, line in enumerate(lines) if line.strip()]
    if len(filled) < 2:
        raise InputError(f"{path.name} needs a header and a row for each volume.")
    check_length(path.name, filled[-1] - filled[0])
    with reading(path):
        rows = csv.reader(lines[filled[0] : filled[-1] + 1], delimiter="\t")
        header = [name.strip() for name in next(rows)]
        if len(header) == 1 and any(mark in header[0] for mark in ",; "):
            raise InputError(f"{path.name} has no tabs in its first line; save it tab-separated.")
        # A blank line is no volume, but a row of empty cells is one that was dropped.
        body = ((n, row) for n, row in enumerate(rows, filled[0] + 2) if "\t".join(row).strip(" "))
        return header, np.array([_row_numbers(path, n, row, len(header)) for n, row in body])


def _read_netcc(path: Path, text: str) -> Numbers:
    """AFNI's 3dNetCorr writes the regions' names and labels, then each matrix under its title."""
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    start = next((at for at, (_, line) in enumerate(lines) if line.split() == ["#", "CC"]), None)
    if start is None:
        raise InputError(f"{path.name} has no matrix titled CC; make it with 3dNetCorr.")
    headings = [line for _, line in lines[:start] if not line.startswith("#")]
    labels = headings[-1].split()
    _check_shape(path.name, len(labels), len(labels))
    names = _cells(headings[0], "\t" if "\t" in headings[0] else " ")
    if len(set(names)) != len(labels) or not any(map(_is_name, names)):
        names = labels
    rows = lines[start + 1 : start + 1 + len(labels)]
    values = np.array([_row_numbers(path, n, line.split(), len(labels)) for n, line in rows])
    return Numbers(values, columns=names, kind=Kind.PEARSON)


def _read_text_array(path: Path, text: str) -> Numbers:
    """Up to `MOST_LABELS` leading columns of text name the rows. The header is optional."""
    lines, comments = _lines(path, text)
    first_line, *below = lines.values()
    delimiter = next((mark for mark in "\t;," if mark in below[0]), " ")
    _check_shape(path.name, len(below), len(_cells(below[0], delimiter)) - MOST_LABELS)

    body = _plain_numbers(below, delimiter)
    if body is not None:  # Then two lines show the layout.
        lines = dict(islice(lines.items(), 2))
    rows = {number: _cells(line, delimiter) for number, line in lines.items()}
    if not any(row and row[-1] for row in rows.values()):  # Each line ends in the delimiter.
        rows = {number: row[:-1] for number, row in rows.items()}
    first, *others = rows.values()
    width = len(others[0])
    skip = 0
    while skip < MOST_LABELS and all(len(row) > skip and _is_name(row[skip]) for row in others):
        skip += 1
    if len(first) != width and len(first_line.split()) == width:
        first[:] = first_line.split()  # A header that was typed with other separators
    if len(first) == width - 1 and any(map(_is_name, first)):  # R leaves the corner out.
        first.insert(0, "")
    if _is_header(first[skip:], (_cells(line, delimiter) for line in below)):
        header: Names = rows.pop(min(rows))
    else:
        header = _commented_header(comments, delimiter, width)

    width = len(header) if header else width
    values = np.array([_row_numbers(path, n, row, width, skip) for n, row in rows.items()])
    if body is not None:
        values = np.vstack([values[:-1], body])
    row_names = [row[skip - 1] for row in rows.values()] if skip else None
    return Numbers(values, row_names, header and header[skip:])


def _plain_numbers(lines: list[str], delimiter: str) -> Array | None:
    """Lines of nothing but numbers, read ten times as fast as cell by cell. Else None."""
    try:
        values = np.loadtxt(lines, delimiter=delimiter.strip(" ") or None, comments=None, ndmin=2)
    except ValueError:
        return None
    return values if len(values) == len(lines) else None


def _lines(path: Path, text: str) -> tuple[dict[int, str], list[str]]:
    """The table's lines by their numbers, and the comments above it."""
    count = max(text.count("\n"), text.count("\r"))
    if count > 3 * MAX_VOLUMES:  # Even with blank lines and comments
        check_length(path.name, count)
    lines = dict(enumerate(text.splitlines(), 1))
    filled = [n for n, line in lines.items() if line.strip() and not _is_comment(line)]
    if len(filled) < 2:
        raise InputError(f"{path.name} needs a row for each volume; copy or make it again.")
    above = [lines[n] for n in range(1, filled[0]) if _is_comment(lines[n])]
    # A blank line is no volume, but a row of empty cells is one that was dropped.
    within = (n for n in range(filled[0], filled[-1] + 1) if lines[n].strip(" "))
    return {n: lines[n] for n in within if not _is_comment(lines[n])}, above


def _is_comment(line: str) -> bool:
    """Whether a line is a comment, or the `sep=,` that tells Excel the delimiter."""
    return line.lstrip().startswith(("#", "sep=")) and not line.startswith("#N/A")


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.expandtabs(1).strip() if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_name(cell: str) -> bool:
    """Whether it is no number, even with a decimal comma."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return cell not in EMPTY_CELLS
    return False


def _is_header(cells: list[str], others: Iterable[list[str]]) -> bool:
    """Whether a first line is a header: it has names, or whole numbers that all differ.

    If the `others` hold only whole numbers too, those of the header must count up from 0 or 1.
    """
    cells = [cell for cell in cells if cell]
    names = sum(map(_is_name, cells))
    if names:
        fractions = sum("." in c and not _is_name(c) and not _WHOLE.fullmatch(c) for c in cells)
        return names > fractions  # Else it is a row of data with a damaged cell.
    if not cells or not all(map(_WHOLE.fullmatch, cells)) or len(set(cells)) < len(cells):
        return False
    body = (cell.lstrip("-") for row in others for cell in row[1:] if cell not in EMPTY_CELLS)
    if not all(map(_WHOLE.fullmatch, body)):
        return True
    return float(cells[0]) <= 1 and bool((np.diff(np.array(cells, float)) > 0).all())


def _commented_header(comments: list[str], delimiter: str, width: int) -> Names:
    """The last comment that has a cell for each column, as in `#1 #2` or `# Mean_1,Mean_2`."""
    for line in reversed(comments):
        names = [cell.lstrip("# ") for cell in _cells(line.strip().lstrip("# "), delimiter)]
        if len(set(names)) == len(names) == width:
            return names
    return None


def _check(path: Path, shape: tuple[int, ...]) -> None:
    """Refuse a shape that is no matrix within the limits, once its axes of length 1 are gone."""
    sizes = [size for size in shape if size != 1]
    if len(sizes) != 2 or 0 in sizes:
        raise InputError(
            f"{path.name} holds an array of shape {shape}; save one run in a file, as volumes by "
            "regions."
        )
    _check_shape(path.name, *sizes)


def _floats(path: Path, values: Array) -> Array:
    _check(path, values.shape)
    dtype = values.dtype
    if dtype.kind not in "fiu":
        raise InputError(f"{path.name} holds no real numbers, but {dtype}; save it as floats.")
    return np.array(values, float).squeeze()


def _read_npy(path: Path) -> Array:
    try:
        values = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(
            f"{path.name} is no whole array of numbers ({error}); save it again with numpy.save, "
            "as floats. Pickles are never opened."
        ) from error
    return _floats(path, values)


def _read_mat(path: Path) -> Array:
    import scipy.io

    if matlab.is_hdf5(path):
        return _read_mat_73(path)
    held = {name: shape for name, shape, kind in scipy.io.whosmat(path) if kind in _MATLAB_NUMBERS}
    name = _variable(path, held)
    return _floats(path, scipy.io.loadmat(path, variable_names=[name])[name])


def _read_mat_73(path: Path) -> Array:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        arrays = matlab.own_arrays(file)
        held = {n: a.shape[::-1] for n, a in arrays if matlab.matlab_class(a) in _MATLAB_NUMBERS}
        return _floats(path, file[_variable(path, held)][()].T)


def _variable(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The name of the variable that is a matrix. Scalars and vectors may stand beside it."""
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
    first = image.header.get_axis(0)
    parcels = image.header.get_axis(1)
    if not isinstance(parcels, cifti2.ParcelsAxis):
        raise InputError(f"{path.name} has no parcels; make it with wb_command -cifti-parcellate.")
    seconds = None
    if isinstance(first, cifti2.SeriesAxis) and first.unit == "SECOND":
        seconds = trusted_repetition_time(first.step)
    kind = None if isinstance(first, cifti2.ParcelsAxis) else Kind.SERIES
    return Numbers(image.get_fdata(), None, parcels.name.tolist(), kind, seconds)


def _row_numbers(path: Path, line: int, row: list[str], width: int, skip: int = 0) -> Array:
    """A line's cells as numbers, but for the first `skip`."""
    if len(row) != width:
        raise InputError(
            f"Line {line} of {path.name} has {len(row)} cells, but the table has {width}; "
            "the file may be truncated, so copy or make it again."
        )
    try:
        return np.array(["nan" if c.strip() in EMPTY_CELLS else c for c in row[skip:]], float)
    except ValueError as error:
        raise InputError(
            f"Line {line} of {path.name}: {error}. Expected numbers with a decimal point, or n/a."
        ) from error


def _check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse an array that is past the limits whichever of its axes is time."""
    check_length(name, rows)
    if columns > MAX_VOLUMES or min(rows, columns) > MAX_REGIONS:
        raise InputError(
            f"{name} has too many rows or columns: the limit is {MAX_VOLUMES:,} volumes of "
            f"{MAX_REGIONS:,} regions. Give regional means, of one run in a file."
        )
