"""Numbers in a text file, as MATLAB, AFNI, R, numpy, pandas or a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import (
    EMPTY_CELLS,
    MAX_VOLUMES,
    check_length,
    check_shape,
    read_text,
    row_numbers,
)

Names = list[str] | None
MOST_LABELS = 2  # Columns of text before the numbers, as AFNI's 3dROIstats writes
_WHOLE = re.compile(r"\d+(\.0)?")


def read_text_table(path: Path) -> tuple[Array, Names, Names]:
    """Its numbers, and the names of its rows and of its columns where it has them."""
    lines, comments = _lines(path)
    second = list(lines.values())[1]  # The first may be a header
    delimiter = next((mark for mark in "\t;," if mark in second), " ")
    check_shape(path.name, len(lines) - 1, len(_cells(second, delimiter)) - MOST_LABELS)
    # Plain numbers need no look at each cell. The first two lines then show all that there is.
    _, *below = lines.values()
    plain = _plain_numbers(below, delimiter)
    looked_at = islice(lines.items(), None if plain is None else 2)
    rows = {n: _cells(line, delimiter) for n, line in looked_at}
    if not any(row and row[-1] for row in rows.values()):  # Each line ends in the delimiter.
        rows = {n: row[:-1] for n, row in rows.items()}
    top, (first, *others) = next(iter(rows)), rows.values()
    width, skip = len(others[0]), 0
    while skip < MOST_LABELS and all(len(row) > skip and _is_name(row[skip]) for row in others):
        skip += 1
    if len(first) != width and len(lines[top].split()) == width:
        first = rows[top] = lines[top].split()  # A header that was typed with other separators
    if len(first) == width - 1 and any(map(_is_name, first)):  # R leaves the corner out.
        first.insert(0, "")
    if _is_header(first[skip:], others if plain is None else (_cells(e, delimiter) for e in below)):
        header: Names = rows.pop(top)
    else:
        header = _commented_header(comments, delimiter, width)
    width = len(header) if header else width
    values = np.array([row_numbers(path, n, row, width, skip) for n, row in rows.items()])
    if plain is not None:
        values = np.concatenate([values[:-1], plain])
    row_names = [row[skip - 1] for row in rows.values()] if skip else None
    return values, row_names, header and header[skip:]


def _lines(path: Path) -> tuple[dict[int, str], list[str]]:
    """The table's lines by their numbers, and the comments above it."""
    text = read_text(path)
    if (count := text.count("\n")) > 3 * MAX_VOLUMES:  # Even with blank lines and comments
        check_length(path.name, count)
    lines = dict(enumerate(text.splitlines(), 1))
    filled = [n for n, line in lines.items() if line.strip() and not _is_comment(line)]
    if len(filled) < 2:
        raise InputError(f"{path.name} needs a row for each volume; copy or make it again.")
    above = [lines[n] for n in range(1, filled[0]) if _is_comment(lines[n])]
    # A blank line is no volume, but a row of empty cells is one that was dropped.
    within = (n for n in range(filled[0], filled[-1] + 1) if lines[n].strip(" "))
    return {n: lines[n] for n in within if not _is_comment(lines[n])}, above


def _plain_numbers(lines: list[str], delimiter: str) -> Array | None:
    """None unless every line holds the same count of numbers, and nothing else."""
    numbers = [line.replace("n/a", "nan") for line in lines]
    try:
        values = np.loadtxt(numbers, delimiter=delimiter.strip(" ") or None, comments=None, ndmin=2)
    except ValueError:
        return None
    return values if len(values) == len(lines) else None


def _is_comment(line: str) -> bool:
    """Or the `sep=,` that tells Excel the delimiter."""
    return line.lstrip().startswith(("#", "sep=")) and not line.startswith("#N/A")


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


def _is_header(cells: list[str], others: Iterable[list[str]]) -> bool:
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
        if len(set(names)) == len(names) == width:
            return names
    return None
