"""How many analyses asked the same question, as a report states it.

The best of ten seeds may be the first, so a new analysis also corrects the count in the pages and
texts of the earlier ones.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.store.group import group_folder, page_path, reserved
from bids_ecgcn.store.history import Entry, read_history, tries
from bids_ecgcn.store.manifest import Manifest, add_files, index_path, revise_page

# The sentences have nothing that HTML, Markdown or LaTeX would escape.
_ONLY = "This was the only analysis of this question that was run in its output folder."
_SEVERAL = (
    "This was number {} of the {} analyses of this question that were run in its output folder, "
    "and no correction was made for that."
)
_SENTENCE = re.compile("|".join([_ONLY, _SEVERAL.format(r"\d+", r"\d+")]).encode())
_NOTE = re.compile(rb'<p id="tries".*?</p>')
_TEXTS = ("methods.md", "manuscript.html", "manuscript.md", "manuscript.tex")


class Tries(NamedTuple):
    place: int
    total: int

    @property
    def sentence(self) -> str:
        return _SEVERAL.format(*self) if self.total > 1 else _ONLY


def tries_of(entries: Sequence[Entry], name: str) -> Tries | None:
    """Of the analysis in group/<name>. None if it has no result that could have been chosen."""
    for entry in entries:
        if entry.name == name and not entry.replaced and entry.result.metric:
            return Tries(*tries(entries, entry))
    return None


def update_counts(output_dir: Path) -> None:
    """Correct every report whose count is outdated. Files that the user has edited stay."""
    entries = read_history(output_dir)
    for name in (entry.name for entry in entries if not entry.replaced):
        count = tries_of(entries, name)
        # A job that holds the name corrects its own report when it ends.
        with suppress(OSError, InputError):
            methods = (group_folder(output_dir, name) / "methods.md").read_bytes()
            if count and count.sentence.encode() not in methods:
                with reserved(output_dir, name, wait=0):
                    _correct(output_dir, name)


def _correct(output_dir: Path, name: str) -> None:
    count = tries_of(read_history(output_dir), name)
    if count is None:
        return
    sentence = count.sentence.encode()

    def in_page(page: bytes) -> bytes:
        from bids_ecgcn.report.page import render

        note = render("tries.html", tries=count, index=index_path(output_dir).name).encode()
        return _NOTE.sub(lambda _: note, _SENTENCE.sub(sentence, page))

    revise_page(page_path(output_dir, name), in_page)
    folder = group_folder(output_dir, name)
    manifest = Manifest.read(folder)
    texts = {n: (folder / n).read_bytes() for n in _TEXTS if manifest.is_intact(folder / n)}
    if texts:
        add_files(folder, {n: _SENTENCE.sub(sentence, text) for n, text in texts.items()})
