"""The work folder: the part of the `FeatureCache` that outlives a call.

An entry is one file, named by a hash of its key and of the code that made it. It appears whole, by
a rename, and is checked as it is read. So jobs can share the folder without locks, and whatever is
missing, damaged or cannot be written is only worked out again.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

from bids_ecgcn.core.packing import Packed, read_packed

Value = TypeVar("Value")

MOST_BYTES = 10 * 2**30
SHARE_OF_DISK = 0.25  # Of the space that would be free without the folder
MOST_DAYS = 30  # Since an entry was last used
LARGE_BYTES = 2**23  # Room is made before each entry of this size
LIBRARIES = ("numpy", "scipy", "scikit-learn", "pandas", "torch")
NOTES = {
    "README": "Work that bids_ecgcn can reuse. It holds personal data, so do not share it.\n"
    "It can be deleted at any time.\n",
    ".gitignore": "*\n",  # Also for DataLad
}

_OWN_FILE = re.compile(r"[a-z_]+-[0-9a-f]{32}\.(arrays|writing)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkFolder:
    """Values by key. Without a `path`, nothing is kept.

    A key is a tuple of texts and numbers. The first names the kind of work, and the others must
    stand for all that the value depends on.
    """

    path: Path | None = None
    scope: tuple[Hashable, ...] = ()  # A part of every key

    @classmethod
    def opened(cls, path: Path) -> Self:
        """Create the folder or tidy it. One that cannot be written is still read."""
        folder = cls(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()  # Fails if it cannot be written
            for name, text in NOTES.items():
                if not (path / name).exists():
                    (path / name).write_text(text)
            folder._make_room(0)
        except OSError as error:
            log.warning(
                "No work can be kept in %s (%s), so a killed job would start again. Give another "
                "--work-dir.",
                path,
                error.strerror,
            )
        return folder

    def within(self, *scope: Hashable) -> Self:
        return replace(self, scope=(*self.scope, *scope))

    def get(self, key: tuple[Hashable, ...], make: Callable[[], Value]) -> Value:
        value = self.load(key)
        if value is None:
            value = make()
            self.save(key, value)
        return value

    def load(self, key: tuple[Hashable, ...]) -> Any:
        """None if it is missing or damaged."""
        if self.path is None:
            return None
        path = self.path / self._name(key)
        try:
            with path.open("rb") as file:
                value = read_packed(file, path.name)
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)  # It was used now.
        return value

    def save(self, key: tuple[Hashable, ...], value: Any) -> None:
        """Keep the value, if it can be packed and there is room for it."""
        if self.path is None:
            return
        name = self._name(key)
        unfinished = self.path / f"new-{uuid.uuid4().hex}.writing"
        try:
            packed = Packed(value)
            if packed.size < LARGE_BYTES or self._make_room(packed.size):
                with unfinished.open("xb") as file:
                    packed.write(file, name)
                unfinished.replace(self.path / name)
        except (OSError, TypeError) as error:
            log.debug("%s is not kept: %s", name, error)
            with suppress(OSError):
                unfinished.unlink()

    def _name(self, key: tuple[Hashable, ...]) -> str:
        digest = hashlib.sha256(repr((code_version(), self.scope, key)).encode()).hexdigest()
        return f"{str(key[0]).replace(' ', '_')}-{digest[:32]}.arrays"

    def _make_room(self, needed: int) -> bool:
        """Remove the entries that were used longest ago. False if so many bytes would not fit."""
        assert self.path is not None
        entries = []
        for path in self.path.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with suppress(OSError):  # Another job may just have removed it.
                    found = path.stat()
                    entries.append((found.st_mtime, found.st_size, path))
        taken = sum(size for _, size, _ in entries)
        most = min(MOST_BYTES, SHARE_OF_DISK * (taken + shutil.disk_usage(self.path).free))
        if needed > most / 2:  # It would push out nearly everything else.
            return False
        oldest_kept = time.time() - MOST_DAYS * 24 * 3600
        for used, size, path in sorted(entries):
            if taken + needed <= most and used >= oldest_kept:
                break
            with suppress(OSError):
                path.unlink()
            taken -= size
        return True


@cache
def code_version() -> str:
    """A hash of this package's source and of its libraries' versions."""
    digest = hashlib.sha256(" ".join(map(version, LIBRARIES)).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
