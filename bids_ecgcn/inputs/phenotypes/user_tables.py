"""Read a table as people save it: TSV, CSV or xlsx, with titles, blank rows and notes around it.

The header is the first row that names one of the caller's `keys`, such as participant_id. A text
file is split at each usual delimiter in turn, until such a row appears. Cells stay text.
"""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.columns import MISSING, age_unit, name_key
from bids_ecgcn.inputs.sources import decode

ENDS = ("tsv", "csv", "xlsx")
MAX_BYTES = 100_000_000
MAX_CELLS = 20_000_000
HEADER_WITHIN = 50  # Rows
FIRST_COLUMN = "column 1"  # As the first key, it finds a first column that has no name
_XLSX = b"PK\x03\x04"  # How a zip archive begins

Rows = Iterator[list[str]]


class NoHeader(InputError):
    """No row names the column that identifies the rows, and another beside it."""


class NoRows(InputError):
    """The table has only its header."""


def is_table_file(word: str) -> bool:
    """Whether a word that could also name a column is meant as a file."""
    path = Path(word).expanduser()
    return path.is_file() or path.suffix.lower().removeprefix(".") in ENDS


def find_name(names: Collection[str], keys: Sequence[str]) -> str | None:
    """The first name that matches the earliest of `keys`."""
    known = {name_key(name): name for name in reversed(list(names))}
    return next((known[key] for key in map(name_key, keys) if key in known), None)


def read_user_table(path: Path, keys: Sequence[str]) -> pd.DataFrame:
    """The first table whose header holds one of `keys`, indexed by its row numbers in the file.

    Cells are stripped text or NaN. Nothing is taken for a number, and `None` and `NA` stay text.
    """
    return next(iter(read_sheets(path, keys).values()))


def read_rows(path: Path) -> list[Rows]:
    """Each way to read a file that has no header: by sheet, or by delimiter."""
    content = _read_bytes(path)
    if content.startswith(_XLSX):
        return list(_sheets(path, content).values())
    return _splittings(path, content)


def read_sheets(
    path: Path, keys: Sequence[str], ids_alone: bool = False
) -> dict[str, pd.DataFrame]:
    """The table of each sheet whose header holds one of `keys`, by the sheet's title.

    A text file has one sheet, titled "". With `ids_alone`, it may be a single column of ids.
    """
    content = _read_bytes(path)
    try:
        if content.startswith(_XLSX):
            found = {t: _table(path, rows, keys) for t, rows in _sheets(path, content).items()}
        else:
            readings = (_table(path, rows, keys) for rows in _splittings(path, content))
            found = {"": next((table for table in readings if table is not None), None)}
    except csv.Error as error:
        raise InputError(f"{path} has a quotation mark that is never closed ({error}).") from error
    tables = {title: table for title, table in found.items() if table is not None}
    if not tables and ids_alone and "" in found:
        lines = [row for row in _splittings(path, content)[0] if any(row)]
        if lines and find_name(lines[0][:1], keys) and not any(any(row[1:]) for row in lines):
            tables = {"": _frame(path, lines[0][:1], enumerate(lines, 1), lines[0])}
    if not tables:
        raise NoHeader(
            f"{path} has no column named {keys[0]} with others beside it. Give that name to the"
            " column that identifies the rows, in a header row with tabs, commas or semicolons."
        )
    filled = {title: table for title, table in tables.items() if len(table)}
    if not filled:
        raise NoRows(f"{path} has a header but no rows.")
    data = {title: t for title, t in filled.items() if not _is_dictionary(t, filled, keys)}
    return data or filled


def _is_dictionary(
    table: pd.DataFrame, sheets: dict[str, pd.DataFrame], keys: Sequence[str]
) -> bool:
    """Whether a sheet is a data dictionary: its key column lists another sheet's columns."""
    others = {name_key(name) for each in sheets.values() if each is not table for name in each}
    listed = table[find_name(table.columns, keys)].dropna().map(name_key)
    return bool(listed.isin(others - set(map(name_key, table.columns))).any())


def _table(path: Path, rows: Rows, keys: Sequence[str]) -> pd.DataFrame | None:
    """The table under the first header row, or None if there is no such row."""
    for number, header in zip(range(1, HEADER_WITHIN + 1), rows, strict=False):
        if keys[0] == FIRST_COLUMN and header[:1] == [""]:
            header[0] = FIRST_COLUMN
        if _is_header(header, keys):
            body = (each for each in enumerate(rows, number + 1) if any(each[1]))
            first = next(body, (0, []))
            joined = _two_rows(header, first[1], keys)
            if joined:
                return _frame(path, joined, body, header)
            return _frame(path, header, chain([first], body), header)
    return None


def _two_rows(header: list[str], below: list[str], keys: Sequence[str]) -> list[str] | None:
    """The column names of a two-row header, or None if `below` is the first row of data.

    The second row may hold units, descriptions, or names under a heading that spans columns.
    """
    pairs = list(zip_longest(header, below[: len(header)], fillvalue=""))
    key, under = pairs[header.index(find_name(header, keys) or "")]
    numeric = any(re.fullmatch(r"[\d.,]+", cell) for cell in below)
    if numeric or name_key(under) not in ("", name_key(key), "unit", "units"):
        return None
    names = []
    for (upper, lower), after in zip(pairs, [*pairs[1:], ("", "")], strict=True):
        spanning = not upper or (not after[0] and after[1])
        if "age" in upper.lower():
            unit = age_unit(lower)
            names.append(f"{upper} ({unit})" if unit else upper)
        else:
            names.append(lower if lower and (spanning or under == key) else upper)
    return names if find_name(names, keys) else header


def _is_header(row: list[str], keys: Sequence[str]) -> bool:
    """Whether a row names a key and another column, unlike the title `Subjects, 40`."""
    names = [cell for cell in row if re.search(r"[^\W\d]", cell) and not cell.endswith(":")]
    return len(names) > 1 and find_name(names, keys) is not None


def _read_bytes(path: Path) -> bytes:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a file that is not here; run datalad get on it.")
    if not path.is_file():
        raise InputError(f"{path} is not a file; give a TSV, CSV or xlsx table.")
    _check_size(path, path.stat().st_size)
    return path.read_bytes()


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds over {MAX_BYTES // 10**6} MB; keep only what is needed.")


def _check_cells(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{path} has over {MAX_CELLS:,} cells; keep only what is needed.")


def _splittings(path: Path, content: bytes) -> list[Rows]:
    """The text's rows under each delimiter."""
    _check_cells(path, max(map(content.count, b"\t;,|")))  # Before they take any memory
    if not content.strip():
        raise InputError(f"{path} is empty; save the table again.")
    text = decode(content)
    if "\0" in text:
        raise InputError(
            f"{path} is in an encoding or format that cannot be read. Save it again as xlsx, or as"
            ' "CSV UTF-8" (in Excel: File, Save As).'
        )
    return [_split(text, delimiter) for delimiter in "\t;,|"]


def _split(text: str, delimiter: str) -> Rows:
    # The reader takes an unclosed quotation mark for a cell that holds all later rows.
    lines = io.StringIO(text + "\n\n", newline="")
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        if row and row[-1].endswith("\n\n") and lines.tell() == len(text) + 2:
            raise csv.Error(f"in the row that starts with {row[0][:20]!r}")
        yield [_clean(cell) for cell in row]


def _sheets(path: Path, content: bytes) -> dict[str, Rows]:
    """The rows of each visible sheet."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # About styles, which are not read
            book = load_workbook(io.BytesIO(content), data_only=True)
        return {s.title: _sheet_rows(s) for s in book.worksheets if s.sheet_state == "visible"}
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is not a readable xlsx file; save it as xlsx or CSV.") from error


def _sheet_rows(sheet: Any) -> Rows:
    """A sheet's rows as text. Cells that are merged down a column all get their value."""
    filled: dict[int, dict[int, str]] = defaultdict(dict)
    # The public iterators would create every empty cell up to the furthest formatted one.
    for (row, position), cell in sheet._cells.items():
        if cell.value is not None:
            filled[row][position] = _shown(cell)
    for merged in sheet.merged_cells.ranges:
        for row in range(merged.min_row + 1, merged.max_row + 1):
            if row in filled:
                filled[row][merged.min_col] = _shown(merged.start_cell)
    width = max(map(max, filled.values()), default=0)
    for row in range(1, max(filled, default=0) + 1):
        cells = filled.get(row, {})
        yield [cells.get(position, "") for position in range(1, width + 1)] if cells else []


def _shown(cell: Any) -> str:
    """A cell's text, with the leading zeros that its format shows."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        width = len(cell.number_format) if set(cell.number_format) == {"0"} else 1
        return f"{int(value):0{width}d}"
    return "" if value is None else _clean(str(value))


def _clean(cell: str) -> str:
    """Drop stray spaces, invisible characters and the wrapping that keeps a number as text."""
    if not cell.isascii():
        cell = re.sub("[\u200b-\u200f\u2060\ufeff\xad]", "", unicodedata.normalize("NFC", cell))
    cell = " ".join(cell.split())
    return re.sub(r"""^="(.*)"$|^'(\d+)$""", r"\1\2", cell) if cell[:1] in "='" else cell


def _frame(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], typed: list[str]
) -> pd.DataFrame:
    """The rows under `header`, without comments and repeats of the header as it was `typed`."""
    body: dict[int, list[str | None]] = {}
    width = len(header)
    for number, row in rows:
        if not any(row) or row == typed or re.match(r"#(?!N/A|\d)", row[0]):
            continue
        if len(row) == width + 1 and row[0].isdigit() and row[-1] and _has_row_name(header, row):
            row = row[1:]
        if any(row[width:]):
            raise InputError(
                f"{path}, row {number}: {len(row)} cells under {width} column names. Name every"
                " column, and quote cells that hold the delimiter (such as decimal commas)."
            )
        cells = row[:width] + [""] * (width - len(row))
        body[number] = [None if cell.lower() in MISSING else cell for cell in cells]
        _check_cells(path, len(body) * width)
    table = pd.DataFrame(list(body.values()), list(body), header, dtype="str")
    return _named_once(table.loc[:, table.columns != ""])


def _has_row_name(header: list[str], row: list[str]) -> bool:
    """R's write.table numbers the rows, and gives the numbers no cell in the header."""
    return header[0] == "participant_id" and row[1].startswith("sub-")


def _named_once(table: pd.DataFrame) -> pd.DataFrame:
    """Pad a repeated name with spaces, so that asking for it is seen to be ambiguous."""
    names = table.columns.to_series()
    repeats = names.groupby(level=0).cumcount()
    return table.set_axis([name + " " * n for name, n in zip(names, repeats, strict=True)], axis=1)
