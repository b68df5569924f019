"""Which files in a group analysis's folder are this app's. Only those may be replaced."""

import re
from collections.abc import Mapping
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table, write_bytes, write_json
from bids_ecgcn.store.ownership import checksum, keep_copy

WRITTEN = ".written.json"
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{32}\.partial")


def files_in(folder: Path) -> set[str]:
    """Relative paths at any depth. A link counts as a file, whatever it leads to."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths}


def users_files(folder: Path) -> set[str]:
    others = files_in(folder) - written(folder)
    return {name for name in others if not _HALF_WRITTEN.fullmatch(Path(name).name)}


def written(folder: Path) -> set[str]:
    """The relative paths that were recorded, with the record's own."""
    if not (folder / WRITTEN).is_file():
        return set()
    try:
        record = read_json(folder / WRITTEN)
        names = record["Files"] if "Files" in record else _of_format_1(folder, record["Entries"])
        return {WRITTEN, *names}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / WRITTEN} is damaged, so your files there cannot be told from results. "
            "Give another --name, or move that folder away."
        ) from error


def note_written(folder: Path, new: Mapping[str, str]) -> None:
    """Add files to the record, each with its checksum."""
    names = sorted({*written(folder), *new} - {WRITTEN})
    write_json(folder / WRITTEN, {"Files": names, "Checksums": {**_checksums(folder), **new}})


def keep_edits(folder: Path, only: str | None = None) -> None:
    """Copy the results that have changed since they were written. The copies are the user's."""
    for name, recorded in _checksums(folder).items():
        path = folder / name
        if only in (None, name) and path.is_file() and checksum(path.read_bytes()) != recorded:
            keep_copy(path)


def _checksums(folder: Path) -> dict[str, str]:
    """The first release recorded none."""
    return read_json(folder / WRITTEN).get("Checksums", {}) if written(folder) else {}


def add_file(folder: Path, name: str, content: bytes) -> Path:
    """Write one more file into a finished analysis. The record comes first, in case of a kill."""
    path = folder / name
    if path.exists() and path.read_bytes() != content:
        if name not in written(folder):
            raise in_the_way(path)
        keep_edits(folder, name)
    note_written(folder, {name: checksum(content)})
    write_bytes(path, content)
    return path


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by this app, and is in the way of its results. Move it, or give "
        "another --name."
    )


def _of_format_1(folder: Path, entries: list[str]) -> list[str]:
    """The first release named its folders, and not the files in them, which are these."""
    names = [name for name in entries if name not in ("model", "connectivity")]
    if "model" in entries:
        names += ["model/model.json", "model/model.safetensors"]
    if "connectivity" in entries and all(
        (folder / n).is_file() for n in ("cohort.tsv", "settings.json")
    ):
        atlas = read_json(folder / "settings.json")["Resolved"]["Atlas"]
        for person in read_table(folder / "cohort.tsv")["participant_id"]:
            stem = f"connectivity/{person}_atlas-{atlas}_meas-groupsem_relmat"
            names += [f"{stem}.tsv", f"{stem}.json"]
    if (figures := folder / "figures" / WRITTEN).is_file():
        names += [f"figures/{name}" for name in (WRITTEN, *read_json(figures)["Entries"])]
    return names
