"""The links from a subject's page to the people before and after it, and to the group's pages.

A job knows its neighbours from the input, whether their jobs have run or not. The group level then
points every page at those that really exist.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bids_ecgcn.store.group import page_path
from bids_ecgcn.store.pages import page_names, replace_links


class Neighbours(NamedTuple):
    before: str | None = None  # The name of a page
    after: str | None = None


def neighbours(pages: Sequence[str]) -> list[Neighbours]:
    padded = [None, *pages, None]
    return list(map(Neighbours, padded, padded[2:]))


def of_subjects(subjects: Sequence[str]) -> dict[str, Neighbours]:
    """By the names that their pages usually have."""
    return dict(zip(subjects, neighbours([f"{name}.html" for name in subjects]), strict=True))


def links(around: Neighbours, groups: Sequence[str]) -> str:
    from bids_ecgcn.report.page import render  # --no-reports loads no templates

    return render("links.html", around=around, groups=groups)


def group_pages(output_dir: Path) -> list[str]:
    """By the analyses' folders, since listing everyone's for each page takes people squared."""
    pages = (page_path(output_dir, folder.name) for folder in output_dir.glob("group/*"))
    return sorted(page.name for page in pages if page.is_file())


def link_pages(output_dir: Path, new_group_page: str) -> None:
    pages, groups = page_names(output_dir), sorted({*group_pages(output_dir), new_group_page})
    for name, around in zip(pages.values(), neighbours(list(pages.values())), strict=True):
        with suppress(OSError):  # Another user's page merely keeps its links.
            replace_links(output_dir / name, links(around, groups))
