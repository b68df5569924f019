"""Numbers in a text file, as MATLAB, AFNI, R, numpy, pandas or a spreadsheet saves it."""

import csv
import re
from pathlib import Path

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import EMPTY_CELLS, check_shape, read_text, row_numbers

Names = list[str] | None
_WHOLE = re.compile(r"\d+(\.0)?")


def read_text_table(path: Path) -> tuple[Array, Names, Names]:
    """Its numbers, and the names of its rows and of its columns where it has them."""
    # A blank line is no volume, but a row of empty cells is one that was dropped.
    lines = {n: line for n, line in enumerate(read_text(path).splitlines(), 1) if line.strip(" ")}
    filled = [n for n, line in lines.items() if line.strip() and not _is_comment(line)]
    if len(filled) < 2:
        raise InputError(f"{path.name} needs a row for each volume; copy or make it again.")
    delimiter = next((mark for mark in "\t;," if mark in lines[filled[1]]), " ")
    check_shape(path.name, len(filled) - 1, len(_cells(lines[filled[1]], delimiter)) - 2)
    rows = {
        n: _cells(line, delimiter)
        for n, line in lines.items()
        if filled[0] <= n <= filled[-1] and not _is_comment(line)
    }
    if not any(row and row[-1] for row in rows.values()):  # Each line ends in the delimiter.
        rows = {n: row[:-1] for n, row in rows.items()}
    first, *others = rows.values()
    width, has_row_names = len(rows[filled[1]]), all(_is_name(row[0]) for row in others if row)
    if len(first) == width - 1 and any(map(_is_name, first)):  # R leaves the corner out.
        first.insert(0, "")
    if _is_header(first[1:] if has_row_names else first, others):
        header: Names = rows.pop(filled[0])
    else:
        comments = [line for n, line in lines.items() if n < filled[0] and _is_comment(line)]
        header = _commented_header(comments, delimiter, width)
    width = len(header) if header else width
    skip = 1 if has_row_names else 0
    values = np.array([row_numbers(path, n, row, width, skip) for n, row in rows.items()])
    row_names = [row[0] for row in rows.values()] if has_row_names else None
    return values, row_names, header and header[skip:]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not line.startswith("#N/A")


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.strip() if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_name(cell: str) -> bool:
    """Whether it is no number, even with a decimal comma."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return cell not in EMPTY_CELLS
    return False


def _is_header(cells: list[str], others: list[list[str]]) -> bool:
    """Names, or the regions' numbers: whole and all different, as no volume's values are."""
    cells = [cell for cell in cells if cell]
    if names := sum(map(_is_name, cells)):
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
        if len(names) == width:
            return names
    return None
