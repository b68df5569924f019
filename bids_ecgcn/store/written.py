"""Which files in a group analysis's folder are this app's. Only those may be replaced."""

from collections.abc import Collection, Mapping
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import HALF_WRITTEN, read_json, read_table, write_bytes, write_json
from bids_ecgcn.store.ownership import checksum, keep_unless

WRITTEN = ".written.json"


def files_in(folder: Path) -> set[str]:
    """Relative paths at any depth. A link counts as a file, whatever it leads to."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths}


def users_files(folder: Path) -> set[str]:
    others = files_in(folder) - {WRITTEN, *_recorded(folder)}
    return {name for name in others if not HALF_WRITTEN.fullmatch(Path(name).name)}


def _recorded(folder: Path) -> dict[str, str | None]:
    """A checksum by relative path. The first release recorded none."""
    if not (folder / WRITTEN).is_file():
        return {}
    try:
        record = read_json(folder / WRITTEN)
        names = record["Files"] if "Files" in record else _of_format_1(folder, record["Entries"])
        return {name: record.get("Checksums", {}).get(name) for name in names}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / WRITTEN} is damaged, so your files there cannot be told from results. "
            "Give another --name, or move that folder away."
        ) from error


def note_written(folder: Path, files: Mapping[str, str | None]) -> None:
    """Record all of the app's files, each with its checksum."""
    names = sorted(files.keys() - {WRITTEN})
    checksums = {name: files[name] for name in names if files[name]}
    write_json(folder / WRITTEN, {"Files": names, "Checksums": checksums})


def keep_edits(folder: Path) -> None:
    """Copy the results that have changed since they were written. The copies are the user's."""
    for name, recorded in _recorded(folder).items():
        if recorded:
            keep_unless(folder / name, recorded)


def add_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write more files into a finished analysis. The record comes first, in case of a kill."""
    recorded, new = _recorded(folder), {name: checksum(files[name]) for name in files}
    for name, content in files.items():
        path = folder / name
        if name not in recorded and path.exists() and path.read_bytes() != content:
            raise in_the_way(path)
        if recorded.get(name):
            keep_unless(path, recorded[name], new[name])
    note_written(folder, recorded | new)
    for name, content in files.items():
        write_bytes(folder / name, content)


def remove_others(folder: Path, subfolder: str, current: Collection[str]) -> None:
    """Remove the app's files in `subfolder` that are not `current`. Edited ones are copied."""
    recorded = _recorded(folder)
    outdated = {name for name in recorded if name.startswith(f"{subfolder}/")} - set(current)
    for name in outdated:
        keep_unless(folder / name, recorded.pop(name))
        (folder / name).unlink(missing_ok=True)
    if outdated:
        note_written(folder, recorded)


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
