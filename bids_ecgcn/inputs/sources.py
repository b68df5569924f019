"""Other tools' files: read the small ones, and tell whether one has changed."""

import csv
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError

MAX_VOLUMES = 20_000
MAX_REGIONS = 2000
MAX_TEXT_BYTES = 100 * 2**20
PLAUSIBLE_TR = (0.05, 15.0)
EMPTY_CELLS = frozenset({"", "n/a", "N/A", "NA", "#N/A"})
_POINTERS = (b"/annex/objects/", b"version https://git-lfs")

HASHED_BYTES = 2**22  # A larger file is known by samples
SAMPLES = 16
SAMPLE_BYTES = 2**14
_SAMPLED = "sampled:"
_ANNEX_KEY_MARK = "--"  # As in MD5E-s123--ab12.nii.gz


def require(path: Path) -> Path:
    """Refuse a file whose content is not there. Links are never resolved: names carry meaning."""
    if not path.exists() and not path.is_symlink():
        raise InputError(f"{path.name} does not exist; check the path.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(32)
        if not start:
            raise InputError(f"{path.name} is empty; copy or make it again.")
        if not start.startswith(_POINTERS):
            return path
    raise InputError(
        f"{path.name} is a link to content that is not here; run `datalad get` on it, "
        "and in a container bind the whole data set, with .git."
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a library raises on damaged content."""
    try:
        require(path)
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path.name} may not be read; check its permissions.") from error
    except Exception as error:
        raise InputError(
            f"{path.name} is truncated or damaged ({error}); copy or make it again."
        ) from error


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path.name} is not valid JSON ({error}); correct it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path.name} must hold a JSON object, in braces.")
    return content


def read_sidecars(paths: Iterable[Path]) -> dict[str, Any]:
    """Merge JSON files, of which the later override the earlier."""
    return {key: value for path in paths for key, value in read_object(path).items()}


def sidecar_repetition_time(metadata: Mapping[str, Any], name: str) -> float | None:
    """The TR in seconds that a file's sidecars state, if they do."""
    stated = metadata.get("RepetitionTime")
    rate = metadata.get("SamplingFrequency")
    if stated is None and "FDMean" in metadata:  # HALFpipe gives its rate in seconds.
        stated = rate
    if stated in (None, "n/a") and rate in (None, "TR", "n/a"):
        return None
    try:
        seconds = 1 / float(str(rate)) if stated in (None, "n/a") else float(str(stated))
    except (ValueError, ZeroDivisionError):
        seconds = np.nan
    if not PLAUSIBLE_TR[0] <= seconds <= PLAUSIBLE_TR[1]:
        given = f"SamplingFrequency {rate!r}" if stated is None else f"RepetitionTime {stated!r}"
        raise InputError(
            f"The sidecar of {name} gives {given}, but a TR lies between {PLAUSIBLE_TR[0]:g} and "
            f"{PLAUSIBLE_TR[1]:g} seconds; correct it."
        )
    return round(seconds, 6)


def check_length(name: str, volumes: int) -> None:
    if volumes > MAX_VOLUMES:
        raise InputError(f"{name} declares {volumes:,} volumes; the limit is {MAX_VOLUMES:,}.")


def check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse an array that is past the limits whichever of its axes is time."""
    check_length(name, rows)
    if columns > MAX_VOLUMES or min(rows, columns) > MAX_REGIONS:
        raise InputError(
            f"{name} has too many rows or columns: the limit is {MAX_VOLUMES:,} volumes of "
            f"{MAX_REGIONS:,} regions. Give regional means, of one run in a file."
        )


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
        return header, np.array([row_numbers(path, n, row, len(header)) for n, row in body])


def row_numbers(path: Path, line: int, row: list[str], width: int, skip: int = 0) -> Array:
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


def read_text(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(
                f"{path.name} is over the limit of {MAX_TEXT_BYTES >> 20} MB for text."
            )
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{path.name} is not UTF-8 text; save it as UTF-8.") from error


class Sameness(Enum):
    SAME = auto()
    UNSURE = auto()  # Most likely a copy, but its digest cannot show that
    CHANGED = auto()
    ABSENT = auto()


def file_digest(path: Path) -> str | None:
    """None when the content is out of reach."""
    # An annexed file's link names its content, so `datalad drop` leaves its results standing.
    with suppress(OSError):
        target = path.readlink()
        if "annex/objects/" in target.as_posix():
            return target.name
    return _content_digest(path)


def compare(path: Path, before: str | None) -> Sameness:
    now = file_digest(path)
    if now == before:
        return Sameness.SAME
    if now and _ANNEX_KEY_MARK in now and _ANNEX_KEY_MARK not in str(before):
        now = _content_digest(path)  # It has been annexed since.
    if now is None:
        return Sameness.ABSENT
    if before is None:
        return Sameness.CHANGED
    if _ANNEX_KEY_MARK in before:
        return Sameness.CHANGED if _ANNEX_KEY_MARK in now else Sameness.UNSURE
    if now.startswith(_SAMPLED) and not before.startswith(_SAMPLED):
        return Sameness.SAME if before == _format_1_digest(path) else Sameness.UNSURE
    if now == before:
        return Sameness.SAME
    return (
        Sameness.UNSURE if now.partition("@")[0] == before.partition("@")[0] else Sameness.CHANGED
    )


def _content_digest(path: Path) -> str | None:
    with suppress(OSError, InputError), require(path).open("rb") as file:
        stat = path.stat()
        if stat.st_size <= HASHED_BYTES:
            return hashlib.sha256(file.read()).hexdigest()[:32]
        digest = hashlib.sha256(str(stat.st_size).encode())
        for n in range(SAMPLES):
            file.seek(n * (stat.st_size - SAMPLE_BYTES) // (SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
        # gzip ends in a checksum of everything. Other files could be edited between the samples.
        date = "" if path.suffix == ".gz" else f"@{stat.st_mtime_ns:x}"
        return _SAMPLED + digest.hexdigest()[:32] + date
    return None


def _format_1_digest(path: Path) -> str:
    stat = path.stat()
    with path.open("rb") as file:
        file.seek(-4096, 2)
        content = f"{stat.st_size} {stat.st_mtime_ns}".encode() + file.read()
    return hashlib.sha256(content).hexdigest()[:32]
