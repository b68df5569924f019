"""Tell whether an input file is still the one that was read, wherever it has been copied to."""

import hashlib
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import require

HASHED_BYTES = 2**22  # A larger file is known by samples
SAMPLES, SAMPLE_BYTES = 16, 2**14
_SAMPLED = "sampled:"
_ANNEX_KEY_MARK = "--"  # As in MD5E-s123--ab12.nii.gz


class Match(Enum):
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


def compare(path: Path, before: str | None) -> Match:
    now = file_digest(path)
    if now == before:
        return Match.SAME
    if now and _ANNEX_KEY_MARK in now and _ANNEX_KEY_MARK not in str(before):
        now = _content_digest(path)  # It has been annexed since.
    if now is None:
        return Match.ABSENT
    if before is None:
        return Match.CHANGED
    if _ANNEX_KEY_MARK in before:
        return Match.CHANGED if _ANNEX_KEY_MARK in now else Match.UNSURE
    if now.startswith(_SAMPLED) and not before.startswith(_SAMPLED):
        return Match.SAME if before == _format_1_digest(path) else Match.UNSURE
    if now == before:
        return Match.SAME
    return Match.UNSURE if now.partition("@")[0] == before.partition("@")[0] else Match.CHANGED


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
