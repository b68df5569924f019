"""Replace and remove only what the app recorded writing. Anything else is the user's."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bids_ecgcn.core.tables import write_bytes

COPY_MARK = ".yours-"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def is_unchanged(path: Path, recorded: Mapping[str, str]) -> bool:
    """Whether the file has the checksum that is `recorded` under its name."""
    return path.is_file() and checksum(path.read_bytes()) == recorded.get(path.name)


def keep_copy(path: Path) -> Path:
    """Save a file that is in the way, as NAME.yours-<checksum>.EXTENSION."""
    content = path.read_bytes()
    copy = path.with_stem(f"{path.stem}{COPY_MARK}{checksum(content)[:8]}")
    write_bytes(copy, content)
    return copy


def keep_unless(path: Path, *known: str | None) -> None:
    """Keep a copy of a file that is about to be replaced, unless it has a `known` checksum."""
    if path.is_file() and checksum(path.read_bytes()) not in known:
        keep_copy(path)


@dataclass
class Writer:
    """Writes files in the place of the `recorded` ones. Of any other in its way it keeps a copy."""

    recorded: Mapping[str, str] = field(default_factory=dict)  # A checksum by file name
    written: dict[str, str] = field(default_factory=dict)  # The same
    created: list[Path] = field(default_factory=list)  # Those that replaced nothing

    def __call__(self, path: Path, content: bytes) -> None:
        new = checksum(content)
        if not path.exists():
            self.created.append(path)
        keep_unless(path, new, self.recorded.get(path.name))
        write_bytes(path, content)
        self.written[path.name] = new

    def remove_outdated(self, folder: Path) -> None:
        """Delete the recorded files that were not written again, unless they have been edited."""
        for name in self.recorded.keys() - self.written.keys():
            if is_unchanged(folder / name, self.recorded):
                (folder / name).unlink()

    def remove_created(self) -> None:
        for path in self.created:
            path.unlink(missing_ok=True)
