"""Write and read this app's own tables. Writes are atomic, and text stays text."""

import csv
import io
import json
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

FORMAT_VERSION = 2
MISSING = "n/a"
CORNER = "source\\target"
NUMBER = "%.7g"

# Text that a spreadsheet would run, or a reader take for a gap, gets an apostrophe before it.
_QUOTED = re.compile(r"'*(\s*[=+\-@]|n/a\Z)")
_REGION_COLUMNS = ["name", "source", "target", CORNER]

Write = Callable[[Path, bytes], None]


def write_bytes(path: Path, content: bytes) -> None:
    """Write under a hidden name, then rename, so that no reader or crash sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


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
    table = table.rename(columns=_as_text)
    for name, column in table.items():
        if pd.api.types.is_bool_dtype(column):
            table[name] = column.map({True: "true", False: "false"})
        elif name in unrounded:
            table[name] = column.map(str, na_action="ignore")
        elif not pd.api.types.is_numeric_dtype(column):
            table[name] = column.map(_as_text, na_action="ignore")
    text = table.to_csv(
        sep="\t", index=False, na_rep=MISSING, float_format=NUMBER, lineterminator="\n"
    )
    _write_with_sidecar(path, text, sidecar, write)


def read_table(path: Path, text: Sequence[str] = ()) -> pd.DataFrame:
    """Read what `write_table` wrote. Columns named in `text` are never taken for numbers."""
    table = pd.read_csv(
        path, sep="\t", keep_default_na=False, na_values=[MISSING], dtype=dict.fromkeys(text, str)
    )
    for name in table.select_dtypes("str"):
        table[name] = table[name].map(from_text, na_action="ignore")
    for name in table.columns.intersection(_REGION_COLUMNS).intersection(list(text)):
        table[name] = table[name].fillna(MISSING)  # Format 1 wrote the name n/a like a gap.
    return table.rename(columns=from_text)


def write_series(
    path: Path,
    series: Array,
    names: Sequence[str],
    sidecar: Mapping[str, Any],
    write: Write = write_bytes,
) -> None:
    """Write a (volume, region) array under a header of region names."""
    _write_with_sidecar(path, "\n".join([_line(names), *_number_rows(series), ""]), sidecar, write)


def read_series(path: Path) -> tuple[Array, list[str]]:
    """Read what `write_series` wrote: float32 values and the region names."""
    header, _, body = path.read_bytes().partition(b"\n")
    names = [from_text(name) for name in next(csv.reader([header.decode()], delimiter="\t"))]
    # As one column: pandas spends more on each column than on parsing its numbers.
    cells = pd.read_csv(io.BytesIO(body.replace(b"\t", b"\n")), header=None, dtype=np.float32)
    return cells.to_numpy(copy=True).reshape(-1, len(names)), names


def write_matrix(
    path: Path,
    matrix: Array,
    names: Sequence[str],
    sidecar: Mapping[str, Any],
    write: Write = write_bytes,
) -> None:
    """Write a (source, target) matrix with region names in the header and the first column."""
    rows = (
        f"{_line([name])}\t{row}" for name, row in zip(names, _number_rows(matrix), strict=True)
    )
    _write_with_sidecar(path, "\n".join([_line([CORNER, *names]), *rows, ""]), sidecar, write)


def read_matrix(path: Path) -> pd.DataFrame:
    """Read what `write_matrix` wrote: the index holds sources, and the columns targets."""
    return read_table(path, text=[CORNER]).set_index(CORNER).astype(float)


def _write_with_sidecar(path: Path, text: str, sidecar: Mapping[str, Any], write: Write) -> None:
    write(path, text.encode())
    write_json(path.with_suffix(".json"), {**sidecar, "FormatVersion": FORMAT_VERSION}, write)


def _number_rows(values: Array) -> list[str]:
    template = "\t".join([NUMBER] * values.shape[1])
    # Adding zero turns -0 into 0.
    return [(template % tuple(row)).replace("nan", MISSING) for row in (values + 0.0).tolist()]


def _line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter="\t", lineterminator="").writerow(map(_as_text, cells))
    return line.getvalue()


def _as_text(cell: object) -> str:
    text = re.sub(r"[\t\r\n]", " ", str(cell))
    return "'" + text if _QUOTED.match(text) else text


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _QUOTED.match(cell) else cell
