"""Which files are this app's, by their checksums. Only those may be replaced or removed."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import (
    HALF_WRITTEN,
    read_json,
    read_table,
    sweep,
    write_bytes,
    write_json,
)

COPY_MARK = ".yours-"

WRITTEN = ".written.json"

# Added to the page's name where another tool's page, or an edited one, has the plain name
SECOND_NAME = "_bids_ecgcn"
_SEAL = b"<!-- bids_ecgcn checksum "
_LINKS = re.compile(rb'(?<=<p class="links">).*?(?=</p>)', re.DOTALL)
_STANDING = re.compile(
    rb'<p class="answer">.*?</p>(\s*<p class="note left-out">.*?</p>)*', re.DOTALL
)
_FORMAT_1_TITLE = " · bids_ecgcn</title>".encode()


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
    recorded = _recorded(folder)
    new = {name: checksum(files[name]) for name in files}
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


def save_page(output_dir: Path, subject: str, text: str) -> None:
    remove_page(output_dir, subject)
    plain, second = _paths(output_dir, subject)
    Writer()(second if plain.exists() else plain, sealed(text.encode()))


def replace_parts(path: Path, links: str, standing: str) -> None:
    """What depends on the group level, in a page that is as the app wrote it."""
    content = path.read_bytes()
    page = content.rpartition(_SEAL)[0]
    updated = _LINKS.sub(lambda _: links.encode(), page, count=1)
    updated = _STANDING.sub(lambda _: standing.encode(), updated, count=1)
    if updated != page and is_as_sealed(content):
        write_bytes(path, sealed(updated))


def has_page(output_dir: Path, subject: str) -> bool:
    return any(map(_is_ours, _paths(output_dir, subject)))


def remove_page(output_dir: Path, subject: str) -> None:
    for path in filter(_is_ours, _paths(output_dir, subject)):
        path.unlink(missing_ok=True)


def remove_orphan_pages(output_dir: Path) -> None:
    """Those of subjects whose folders have been deleted, and what killed jobs left beside them."""
    sweep(output_dir.glob("*.partial"))
    for subject in page_names(output_dir):
        if not (output_dir / subject).exists():
            remove_page(output_dir, subject)


def page_names(output_dir: Path) -> dict[str, str]:
    """Each subject's page. The second name sorts last, and so is preferred."""
    paths = sorted(output_dir.glob("sub-*.html")) if output_dir.is_dir() else []
    return {path.stem.removesuffix(SECOND_NAME): path.name for path in paths}


def _paths(output_dir: Path, subject: str) -> tuple[Path, Path]:
    return output_dir / f"{subject}.html", output_dir / f"{subject}{SECOND_NAME}.html"


def sealed(page: bytes) -> bytes:
    return page + _SEAL + f"{checksum(page)} -->\n".encode()


def has_seal(content: bytes) -> bool:
    return _SEAL in content


def is_as_sealed(content: bytes) -> bool:
    return content == sealed(content.rpartition(_SEAL)[0])


def _is_ours(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    if has_seal(content):
        return is_as_sealed(content)
    return f"<title>{path.stem}".encode() + _FORMAT_1_TITLE in content
