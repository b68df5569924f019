"""Which files an analysis read, so that a preregistered one can be shown to be the one that ran.

settings.json has each file's name and SHA-256 under the option that named it, and never its folder.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.tables import read_json, write_json
from bids_ecgcn.inputs.phenotypes.participants import table_roots
from bids_ecgcn.inputs.phenotypes.user_tables import ENDS
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.group import UNRECORDED
from bids_ecgcn.store.manifest import add_files

TABLES = "tables"  # In place of an option, for those that were found without one

Checksums = Mapping[str, Mapping[str, str]]  # By option, then by the file's name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConfigRecord:
    """The file that --config named, as it was read."""

    name: str
    checksum: str
    changed: Sequence[str]  # The settings to which the command line gave another value
    earlier: Checksums = field(default_factory=dict)  # If it is an analysis's settings.json


def sha256(path: Path) -> str | None:
    """As sha256sum gives it, or None. A saved model's is that of its model.json."""
    file = path / "model.json" if path.is_dir() else path
    with suppress(OSError):
        if file.is_file():  # A pipe could be read only once.
            return hashlib.sha256(file.read_bytes()).hexdigest()
    return None


def checksums_of(input_dir: Path, settings: GroupSettings) -> Checksums:
    """Of the files that the options name, and of the tables that are found without them."""
    found = {}
    for option, value in vars(settings).items():
        values = value if isinstance(value, tuple) else (value,)
        if option == "features":  # Columns, or one file
            values = tuple(Path(each).expanduser() for each in values)
        paths = [each for each in values if isinstance(each, Path)]
        if option not in UNRECORDED:
            found[option] = _by_name(zip(_distinct_names(paths), paths, strict=True))
    if settings.analysis == "classify":  # The others read no table.
        found[TABLES] = _by_name(_found_tables(input_dir, settings.participants_file))
        found[TABLES] |= _of_sessions(input_dir)
    return {option: files for option, files in found.items() if files}


def warn_of_changed_files(checksums: Checksums, config: ConfigRecord) -> None:
    """Say which files are not as they were for the analysis whose settings are taken."""
    changed = [
        name
        for option, files in config.earlier.items()
        for name, digest in files.items()
        if checksums.get(option, {}).get(name, digest) != digest
    ]
    if changed:
        log.warning("Changed since the analysis of %s: %s.", config.name, listing(changed))


def add_provenance(folder: Path, checksums: Checksums, config: ConfigRecord | None) -> None:
    """Add them to a finished analysis's settings.json."""
    stored = read_json(folder / "settings.json")
    stored["Checksums"] = dict(checksums)
    if config:
        stored["Checksums"]["config"] = {config.name: config.checksum}
        idle = ("name", *UNRECORDED)
        stored["ChangedFromConfig"] = [name for name in config.changed if name not in idle]
    files = dict[Path, bytes]()
    write_json(folder / "settings.json", stored, files.__setitem__)
    add_files(folder, {path.name: content for path, content in files.items()})


def _by_name(files: Iterable[tuple[str, Path]]) -> dict[str, str]:
    digests = {name: sha256(path) for name, path in files}
    return {name: digest for name, digest in digests.items() if digest}


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Files of one name, such as several folders called model, are numbered."""
    names = [path.name for path in paths]
    return [f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _found_tables(input_dir: Path, participants_file: Path | None) -> Iterator[tuple[str, Path]]:
    """The tables and their sidecars, each with its path in its data set."""
    ends = (*ENDS, "json")
    if participants_file:
        sidecar = participants_file.with_name(f"{participants_file.stem}.json")
        yield sidecar.name, sidecar
    for root in table_roots(input_dir):
        paths = [path for end in ends for path in root.glob(f"phenotype/[!.~]*.{end}")]
        if not participants_file:
            paths += [root / f"participants.{end}" for end in ends]
        for path in sorted(paths):
            yield _prefix(root, input_dir) + path.relative_to(root).as_posix(), path


def _of_sessions(input_dir: Path) -> dict[str, str]:
    """One checksum for all of a data set's tables of sessions, joined in the order of their ids."""
    pattern = "sub-*/sub-*_sessions.tsv"
    found = {}
    for root in table_roots(input_dir):
        paths = sorted(path for path in root.glob(pattern) if os.access(path, os.R_OK))
        if paths:
            joined = b"".join(path.read_bytes() for path in paths)
            found[_prefix(root, input_dir) + pattern] = hashlib.sha256(joined).hexdigest()
    return found


def _prefix(root: Path, input_dir: Path) -> str:
    return "" if root == input_dir else "raw/"
