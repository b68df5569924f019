"""Subjects' pages, and the checksum that ends any page, by which an edited one is known."""

import re
from pathlib import Path

from bids_ecgcn.core.tables import sweep, write_bytes
from bids_ecgcn.store.ownership import Writer, checksum

# Added to the page's name where another tool's page, or an edited one, has the plain name
SECOND_NAME = "_bids_ecgcn"
_SEAL = b"<!-- bids_ecgcn checksum "
_LINKS = re.compile(rb'(?<=<p class="links">).*?(?=</p>)', re.DOTALL)
_STANDING = re.compile(
    rb'<p class="answer">.*?</p>(\s*<p class="note left-out">.*?</p>)*', re.DOTALL
)
_FORMAT_1_TITLE = " · bids_ecgcn</title>".encode()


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
