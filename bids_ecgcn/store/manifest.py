"""Which files are the app's, told by a checksum of each file that it wrote.

The app replaces or removes a file only while the file has its recorded checksum. Anything else is
the user's work, and a copy of it is kept as NAME.yours-<checksum>.EXTENSION.

One `Manifest` applies this rule at both levels. Each is stored with what it describes, so that
parallel jobs never write to the same one:

- a run's in its receipt, and a prediction's beside it (see `store.runs`);
- a group analysis's in `.written.json` in its folder;
- a page's in its own last line, the seal, because a page outlives a folder that is deleted.

Files that parallel jobs share have no checksum, since two jobs would race to record it. A status
file is known by its content. An atlas's table is written through an empty `Manifest`, which copies
whatever else is in its place. `store.history` has its own way for analyses.tsv.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import HALF_WRITTEN, read_json, sweep, write_bytes, write_json
from bids_ecgcn.store import migrate

WRITTEN = ".written.json"
COPY_MARK = ".yours-"
# Added to a subject's page's name where another tool's page, or an edited one, has the plain name
SECOND_NAME = "_bids_ecgcn"

_SEAL = b"<!-- bids_ecgcn checksum "
_LINKS = re.compile(rb'(?<=<p class="links">).*?(?=</p>)', re.DOTALL)
_PLACE = re.compile(rb'(?<=<section id="place">).*?(?=</section>)', re.DOTALL)
_STANDING = re.compile(
    rb'<p class="answer">.*?</p>(\s*<p class="note left-out">.*?</p>)*', re.DOTALL
)


@dataclass
class Manifest:
    """The app's files in one folder, each with its checksum under its relative path."""

    folder: Path
    # From earlier calls. None: the file is the app's, but nothing can show an edit.
    recorded: Mapping[str, str | None] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)  # By this call
    created: list[Path] = field(default_factory=list)  # Those of `written` that replaced nothing

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A group analysis's manifest, which is empty if the folder has none."""
        path = folder / WRITTEN
        if not path.is_file():
            return cls(folder)
        try:
            record = migrate.group_manifest(read_json(path), path)
            return cls(folder, {name: record["Checksums"].get(name) for name in record["Files"]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged, so your files there cannot be told from results. "
                "Give another --name, or move that folder away."
            ) from error

    @classmethod
    def of_all_files(cls, folder: Path) -> Self:
        """The manifest of a new folder, in which only the app has written."""
        names = files_in(folder)
        return cls(folder, {name: checksum((folder / name).read_bytes()) for name in names})

    @classmethod
    def of_page(cls, path: Path) -> Self:
        """The manifest in a page's seal. It is empty if the page is absent or another tool's."""
        try:
            content = path.read_bytes()
        except OSError:
            return cls(path.parent)
        page, seal, _ = content.rpartition(_SEAL)
        if seal:
            return cls(path.parent, {path.name: checksum(sealed(page))})
        if migrate.is_unsealed_page(path, content):
            return cls(path.parent, {path.name: None})
        return cls(path.parent)

    def save(self) -> None:
        """Write it to `.written.json` in its folder."""
        files = {**self.recorded, **self.written}
        names = sorted(files.keys() - {WRITTEN})
        checksums = {name: files[name] for name in names if files[name]}
        write_json(self.folder / WRITTEN, {"Files": names, "Checksums": checksums})

    def is_intact(self, path: Path) -> bool:
        """Whether the file has its recorded checksum."""
        try:
            return checksum(path.read_bytes()) == self.recorded.get(self._name(path))
        except (FileNotFoundError, IsADirectoryError):  # Another job may just have removed it.
            return False

    def may_replace(self, path: Path) -> bool:
        """Whether the file is the app's, and is not known to have been edited."""
        name = self._name(path)
        return name in self.recorded and (self.recorded[name] is None or self.is_intact(path))

    def users_files(self) -> set[str]:
        """The files that the app did not write, at any depth."""
        others = files_in(self.folder) - {WRITTEN, *self.recorded}
        return {name for name in others if not HALF_WRITTEN.fullmatch(Path(name).name)}

    def keep_users_work(self, path: Path, replacement: bytes | None = None) -> None:
        """Copy a file that is about to be replaced, if the user's work would be lost with it."""
        if path.is_file() and not self.may_replace(path) and path.read_bytes() != replacement:
            keep_copy(path)

    def write(self, path: Path, content: bytes) -> None:
        if path.exists():
            self.keep_users_work(path, content)
        else:
            self.created.append(path)
        write_bytes(path, content)
        self.written[self._name(path)] = checksum(content)

    def remove(self, path: Path) -> Path | None:
        """Delete a file. One that may have been edited is copied first; the copy is returned."""
        copy = keep_copy(path) if path.is_file() and not self.is_intact(path) else None
        path.unlink(missing_ok=True)
        return copy

    def remove_outdated(self) -> None:
        """Delete the recorded files that were not written again. Edited ones stay in place."""
        for name in self.recorded.keys() - self.written.keys():
            if self.is_intact(self.folder / name):
                (self.folder / name).unlink()

    def remove_created(self) -> None:
        """Take back the files of a failed attempt, without deleting any that was there before."""
        for path in self.created:
            path.unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def keep_copy(path: Path) -> Path:
    """Save a file that is in the way, as NAME.yours-<checksum>.EXTENSION."""
    content = path.read_bytes()
    copy = path.with_stem(f"{path.stem}{COPY_MARK}{checksum(content)[:8]}")
    write_bytes(copy, content)
    return copy


def files_in(folder: Path) -> set[str]:
    """Relative paths at any depth. A link counts as a file, whatever it leads to."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths}


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by this app, and is in the way of its results. Move it, or give "
        "another --name."
    )


def add_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write more files into a finished analysis."""
    manifest = Manifest.read(folder)
    for name, content in files.items():
        path = folder / name
        if name not in manifest.recorded and path.exists() and path.read_bytes() != content:
            raise in_the_way(path)
        manifest.keep_users_work(path, content)
        manifest.written[name] = checksum(content)
    manifest.save()  # First, so that a killed call leaves no file that would pass for the user's.
    for name, content in files.items():
        write_bytes(folder / name, content)


def remove_others(folder: Path, subfolder: str, current: Collection[str]) -> None:
    """Remove an analysis's files in `subfolder` that are not `current`. Edited ones are copied."""
    manifest = Manifest.read(folder)
    staying = dict(manifest.recorded)
    for name in manifest.recorded:
        if name.startswith(f"{subfolder}/") and name not in current:
            manifest.remove(folder / name)
            del staying[name]
    if staying != manifest.recorded:
        Manifest(folder, staying).save()


def sealed(page: bytes) -> bytes:
    """The page with its checksum in a last line."""
    return page + _SEAL + f"{checksum(page)} -->\n".encode()


def save_page(output_dir: Path, subject: str, text: str) -> None:
    """Write a subject's page. A page that the user has edited stays, under its name."""
    remove_page(output_dir, subject)
    plain, second = _page_paths(output_dir, subject)
    Manifest(output_dir).write(second if plain.exists() else plain, sealed(text.encode()))


def replace_parts(path: Path, links: str, standing: str, place: str) -> None:
    """Update what depends on the group level in a subject's page, unless the page was edited."""

    def updated(page: bytes) -> bytes:
        page = _LINKS.sub(lambda _: links.encode(), page)
        page = _STANDING.sub(lambda _: standing.encode(), page, count=1)
        return _PLACE.sub(lambda _: place.encode(), page, count=1)

    revise_page(path, updated)


def revise_page(path: Path, revised: Callable[[bytes], bytes]) -> None:
    """Change part of a page, unless it is absent or was edited."""
    content = path.read_bytes() if path.is_file() else b""
    page = content.rpartition(_SEAL)[0]
    if content == sealed(page):
        updated = revised(page)
        if updated != page:
            write_bytes(path, sealed(updated))


def index_path(output_dir: Path) -> Path:
    """index.html, or its second name if that is a user's own page. Links keep the name in use."""
    plain, second = _page_paths(output_dir, "index")
    taken = os.path.lexists(plain) and not Manifest.of_page(plain).recorded.get(plain.name)
    return second if taken or second.exists() else plain


def save_index(output_dir: Path, text: str) -> None:
    """Write the index, and keep a copy of one that was edited."""
    path = index_path(output_dir)
    # It is read once, since another job may replace it at any time.
    earlier = path.read_bytes() if path.is_file() else sealed(b"")
    if earlier != sealed(earlier.rpartition(_SEAL)[0]):
        keep_copy(path)
    if earlier != sealed(text.encode()):
        write_bytes(path, sealed(text.encode()))


def has_page(output_dir: Path, subject: str) -> bool:
    return bool(_own_pages(output_dir, subject))


def remove_page(output_dir: Path, subject: str) -> None:
    for path in _own_pages(output_dir, subject):
        path.unlink(missing_ok=True)


def remove_orphan_pages(output_dir: Path) -> None:
    """Remove the pages of subjects whose folders are gone, and killed jobs' half-written files."""
    sweep(output_dir.glob("*.partial"))
    for subject in page_names(output_dir):
        if not (output_dir / subject).exists():
            remove_page(output_dir, subject)


def page_names(output_dir: Path) -> dict[str, str]:
    """Each subject's page. The second name sorts last, and so is preferred."""
    paths = sorted(output_dir.glob("sub-*.html")) if output_dir.is_dir() else []
    return {path.stem.removesuffix(SECOND_NAME): path.name for path in paths}


def _page_paths(output_dir: Path, subject: str) -> tuple[Path, Path]:
    return output_dir / f"{subject}.html", output_dir / f"{subject}{SECOND_NAME}.html"


def _own_pages(output_dir: Path, subject: str) -> list[Path]:
    paths = _page_paths(output_dir, subject)
    return [path for path in paths if Manifest.of_page(path).may_replace(path)]
