"""Other tools' files: open them with clear errors, decode their text, and notice changes.

A run's record keeps a digest of each file that it was read from. The digest is the SHA-256 of a
small file, of samples of a large one, or the git-annex key of a file that DataLad manages.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from bids_ecgcn.core.errors import InputError

MAX_VOLUMES = 20_000
MAX_REGIONS = 2000
MAX_TEXT_BYTES = 100 * 2**20
MAX_DEPTH = 50  # Of JSON
PLAUSIBLE_TR = (0.05, 15.0)
_POINTERS = (b"/annex/objects/", b"version https://git-lfs")

HASHED_BYTES = 2**22  # A larger file is known by samples
SAMPLES = 16
SAMPLE_BYTES = 2**14
_SAMPLED = "sampled:"
_ANNEX_KEY_MARK = "--"  # As in MD5E-s123--ab12.nii.gz


def require(path: Path) -> Path:
    """Refuse a file that is absent, empty, or a git-annex or LFS pointer.

    Links are never resolved, because their names carry the BIDS entities.
    """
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


def decode(content: bytes) -> str:
    """The text of a file as Linux, macOS or Windows saved it. Binary content keeps its NULs."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def read_text(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(
                f"{path.name} is over the limit of {MAX_TEXT_BYTES >> 20} MB for text."
            )
        text = decode(path.read_bytes())
    if "\0" in text:
        raise InputError(f"{path.name} is not UTF-8 text; save it as UTF-8.")
    return text


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that holds an object, such as a sidecar."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON ({error}); correct it.") from error
    if _depth(content) > MAX_DEPTH:
        raise InputError(f"{path.name} is nested over {MAX_DEPTH} levels deep; correct it.")
    if not isinstance(content, dict):
        raise InputError(f"{path.name} must hold a JSON object, in braces.")
    return content


def _depth(content: Any) -> int:
    """How deeply a JSON value is nested, found without recursion."""
    depth = 0
    level = [content]
    while level:
        lists = [each.values() if isinstance(each, dict) else each for each in level]
        level = [item for each in lists if isinstance(each, list | ValuesView) for item in each]
        depth += 1
    return depth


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
        seconds = math.nan
    if not PLAUSIBLE_TR[0] <= seconds <= PLAUSIBLE_TR[1]:
        given = f"SamplingFrequency {rate!r}" if stated is None else f"RepetitionTime {stated!r}"
        raise InputError(
            f"The sidecar of {name} gives {given}, but a TR lies between {PLAUSIBLE_TR[0]:g} and "
            f"{PLAUSIBLE_TR[1]:g} seconds; correct it."
        )
    return round(seconds, 6)


def trusted_repetition_time(seconds: float | None) -> float | None:
    """An image header's TR, if plausible. Writers that know no TR leave exactly 1 there."""
    if seconds and seconds != 1 and PLAUSIBLE_TR[0] <= seconds <= PLAUSIBLE_TR[1]:
        return round(float(seconds), 6)
    return None


def check_length(name: str, volumes: int) -> None:
    if volumes > MAX_VOLUMES:
        raise InputError(f"{name} declares {volumes:,} volumes; the limit is {MAX_VOLUMES:,}.")


class Sameness(Enum):
    SAME = auto()
    UNSURE = auto()  # Most likely a copy, but its digest cannot show that
    CHANGED = auto()
    ABSENT = auto()


def file_digest(path: Path) -> str | None:
    """A digest of the file's content, or None if the content cannot be read."""
    # An annexed file's link names its content, so `datalad drop` leaves its results standing.
    with suppress(OSError):
        target = path.readlink()
        if "annex/objects/" in target.as_posix():
            return target.name
    return _content_digest(path)


def compare(path: Path, before: str | None) -> Sameness:
    """Compare a file with its earlier `file_digest`."""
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
    same_samples = now.partition("@")[0] == before.partition("@")[0]
    return Sameness.UNSURE if same_samples else Sameness.CHANGED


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
