"""Write and read this app's own tables. Writes are atomic, and text stays text."""

import csv
import io
import json
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
import pandas as pd

from bids_ecgcn.core.data import Array

FORMAT_VERSION = 2
MISSING = "n/a"
CORNER = "source\\target"
DIGITS = 7
NUMBER = f"%.{DIGITS}g"
HALF_WRITTEN = re.compile(r"\.[0-9a-f]{32}\.partial")
LONGEST_WRITE_SECONDS = 60  # Tells an abandoned file where there are no locks

# Text that a spreadsheet would run, or a reader take for a gap, gets an apostrophe before it.
_QUOTED = re.compile(r"'*(\s*[=+\-@]|n/a\Z)")
_BREAKS = re.compile(r"[\t\r\n]")
_REGION_COLUMNS = ["name", "source", "target", CORNER]
_POWERS = np.array([float(f"1e{n}") for n in range(-308, 309)])
_TABS_TO_COMMAS = bytes.maketrans(b"\t\n", b",,")

Write = Callable[[Path, bytes], None]


def write_bytes(path: Path, content: bytes) -> None:
    """Write under a hidden name, then rename, so that no reader or crash sees half a file."""
    try:
        try:
            _write_and_rename(path, content)
        except FileNotFoundError:  # The folder is new, or a node without our locks swept the file.
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_and_rename(path, content)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error


def _write_and_rename(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as held:
            if not _lock(held, to_write=True):
                held.close()  # Windows renames no open file.
            partial.write_bytes(content)
            partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def sweep(paths: Iterable[Path]) -> None:
    """Remove the half-written files among `paths`, except those that a running job has locked."""
    for path in paths:
        if not HALF_WRITTEN.fullmatch(path.name):
            continue
        with suppress(OSError):  # It is held, gone by now, or another user's.
            with path.open("rb") as file:
                if _lock(file, to_write=False):
                    path.unlink()
                    continue
            if time.time() - path.stat().st_mtime > LONGEST_WRITE_SECONDS:
                path.unlink()


def _lock(file: BinaryIO, to_write: bool) -> bool:
    """Take an flock. Returns False where there are no locks, as on some clusters.

    A reader does not wait for a writer, but gets a `BlockingIOError`.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Mapping[str, Any], write: Write = write_bytes) -> None:
    """Write strict JSON; numpy values become plain ones, and NaN is refused."""
    text = json.dumps(content, indent=2, allow_nan=False, default=lambda value: value.tolist())
    write(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write_table(
    path: Path,
    table: pd.DataFrame,
    sidecar: Mapping[str, Any],
    unrounded: Sequence[str] = (),
    write: Write = write_bytes,
) -> None:
    """Write a table without its index. Booleans become `true` and `false`."""
    columns = [_column_cells(column, name in unrounded) for name, column in table.items()]
    rows = zip(*columns, strict=True)
    _write_with_sidecar(path, _as_lines([map(_as_text, table.columns), *rows]), sidecar, write)


def _column_cells(column: pd.Series, unrounded: bool) -> list[str]:
    spell: Callable[[Any], str] = _as_text
    if pd.api.types.is_bool_dtype(column):
        spell = {True: "true", False: "false"}.__getitem__
    elif unrounded or pd.api.types.is_integer_dtype(column):
        spell = str
    elif pd.api.types.is_numeric_dtype(column):
        spell = NUMBER.__mod__
    cells = zip(column.tolist(), pd.isna(column.array).tolist(), strict=True)
    return [MISSING if missing else spell(value) for value, missing in cells]


def read_table(path: Path, text: Sequence[str] = ()) -> pd.DataFrame:
    """Read what `write_table` wrote. Columns named in `text` are never taken for numbers."""
    table = pd.read_csv(
        path, sep="\t", keep_default_na=False, na_values=[MISSING], dtype=dict.fromkeys(text, str)
    )
    for name in table.select_dtypes("str"):
        table[name] = table[name].map(from_text, na_action="ignore")
    for name in table.columns.intersection(_REGION_COLUMNS).intersection(list(text)):
        table[name] = table[name].fillna(MISSING)  # A region has a name, even if that is n/a.
    return table.rename(columns=from_text)


def write_series(
    path: Path,
    series: Array,
    names: Sequence[str],
    sidecar: Mapping[str, Any],
    write: Write = write_bytes,
) -> None:
    """Write a (volume, region) array under a header of region names."""
    lines = [b"\t".join(_name_cells(tuple(names))), *_number_rows(series), b""]
    _write_with_sidecar(path, b"\n".join(lines), sidecar, write)


def read_series(path: Path) -> tuple[Array, list[str]]:
    """Read what `write_series` wrote: float32 values and the region names."""
    header, _, body = path.read_bytes().partition(b"\n")
    names = _names(header)
    return _numbers(body, np.float32).reshape(-1, len(names)), names


def write_matrix(
    path: Path,
    matrix: Array,
    names: Sequence[str],
    sidecar: Mapping[str, Any],
    write: Write = write_bytes,
) -> None:
    """Write a (source, target) matrix with region names in the header and the first column."""
    cells = _name_cells((CORNER, *names))
    rows = map(b"\t".join, zip(cells[1:], _number_rows(matrix), strict=True))
    _write_with_sidecar(path, b"\n".join([b"\t".join(cells), *rows, b""]), sidecar, write)


def read_matrix(path: Path) -> pd.DataFrame:
    """Read what `write_matrix` wrote: the index holds sources, and the columns targets."""
    header, *lines = path.read_bytes().splitlines()
    sources, rows = zip(*(line.split(b"\t", 1) for line in lines), strict=True)
    values = _numbers(b"\t".join(rows), float).reshape(len(rows), -1)
    index = pd.Index(_names(b"\t".join(sources)), name=CORNER)
    return pd.DataFrame(values, index, _names(header)[1:])


def _numbers(cells: bytes, dtype: type) -> Array:
    """Parse numbers between tabs as a JSON list, which is three times as fast as pandas."""
    cells = cells.replace(MISSING.encode(), b"null")
    listed = orjson.loads(b"[%b]" % cells.rstrip().translate(_TABS_TO_COMMAS))
    return np.fromiter(listed, dtype, len(listed))


def _write_with_sidecar(path: Path, text: bytes, sidecar: Mapping[str, Any], write: Write) -> None:
    write(path, text)
    write_json(path.with_suffix(".json"), {**sidecar, "FormatVersion": FORMAT_VERSION}, write)


def _number_rows(values: Array) -> list[bytes]:
    """Each row as numbers between tabs. orjson prints them ten times as fast as Python does."""
    text = orjson.dumps(_rounded(values), option=orjson.OPT_SERIALIZE_NUMPY)
    text = text.replace(b",", b"\t").replace(b"null", MISSING.encode())
    return text[2:-2].split(b"]\t[")


def _rounded(values: Array) -> Array:
    """To `DIGITS` significant digits. Counts stay whole numbers."""
    if values.dtype.kind in "iu":
        return np.ascontiguousarray(values)
    values = np.ascontiguousarray(values, float)
    sizes = np.fmin(np.fmax(np.abs(values), _POWERS[0]), _POWERS[-1])  # Also of 0 and NaN
    exponents = np.floor(np.log10(sizes)).astype(int)
    scale = _POWERS.take(len(_POWERS) // 2 + DIGITS - 1 - exponents, mode="clip")
    return np.rint(values * scale) / scale + 0.0  # Adding zero turns -0 into 0.


@lru_cache(maxsize=16)  # Every file of a study has the same names.
def _name_cells(names: tuple[str, ...]) -> tuple[bytes, ...]:
    return tuple(_as_lines([_as_text(name)] for name in names).splitlines())


def _as_lines(rows: Iterable[Iterable[str]]) -> bytes:
    lines = io.StringIO()
    csv.writer(lines, delimiter="\t", lineterminator="\n").writerows(rows)
    return lines.getvalue().encode()


def _names(header: bytes) -> list[str]:
    return list(map(from_text, next(csv.reader([header.decode()], delimiter="\t"))))


def _as_text(cell: object) -> str:
    text = _BREAKS.sub(" ", str(cell))
    return "'" + text if _QUOTED.match(text) else text


def from_text(cell: str) -> str:
    """Remove the apostrophe that protects a cell from being run as a formula."""
    return cell[1:] if cell.startswith("'") and _QUOTED.match(cell) else cell
