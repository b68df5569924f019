"""Tell whether an input file is still the one that was read."""

import hashlib
from contextlib import suppress
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.sources import require

HASHED_BYTES = 2**22
_ANNEX_KEY_MARK = "--"  # As in MD5E-s123--ab12.nii.gz


def file_digest(path: Path) -> str | None:
    """None when the content is out of reach. A large file is known by its size, date and end."""
    # An annexed file's link names its content, so `datalad drop` leaves its results standing.
    with suppress(OSError):
        if "annex/objects/" in (target := path.readlink()).as_posix():
            return target.name
    with suppress(OSError, InputError), require(path).open("rb") as file:
        digest = hashlib.sha256()
        if (stat := path.stat()).st_size > HASHED_BYTES:
            digest.update(f"{stat.st_size} {stat.st_mtime_ns}".encode())
            file.seek(-4096, 2)
        digest.update(file.read())
        return digest.hexdigest()[:32]
    return None


def is_changed(path: Path, before: str | None, now: str | None) -> bool:
    """Whether a file's two digests show that it has changed.

    A file that was annexed and dropped since has only a key, which says nothing of a digest.
    """
    return now not in (None, before) and (path.exists() or _ANNEX_KEY_MARK in str(before))
