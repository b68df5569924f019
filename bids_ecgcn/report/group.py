"""The group page and methods text, built from the written outputs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_ecgcn.parallel.compute import background
from bids_ecgcn.report.methods import methods_of
from bids_ecgcn.report.neighbours import update_subject_pages
from bids_ecgcn.report.page import load_templates, render
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.store.group import page_path, save_group_page
from bids_ecgcn.store.manifest import add_files

if TYPE_CHECKING:
    from bids_ecgcn.report.figures.gallery import Gallery

MAX_WORKERS = 4  # More would wait for figures, which one process makes


def write_methods(output_dir: Path, name: str) -> None:
    """Write `group/<name>/methods.md`. No plotting library is loaded."""
    results = WrittenResults.read(output_dir, name)
    add_files(results.folder, {"methods.md": methods_of(results).markdown().encode()})


def write_group_page(output_dir: Path, name: str, workers: int = 1) -> Path:
    """Write `group_<name>.html`, and its figures to `group/<name>/figures`."""
    results = WrittenResults.read(output_dir, name)
    path = page_path(results.output_dir, name)
    helpers_load = "bids_ecgcn.report.figures.export"
    with background(min(workers, MAX_WORKERS), helpers_load) as exports, _old_objects_spared():
        from bids_ecgcn.report.figures.gallery import open_gallery

        # Whatever needs no finished picture is done here, while the helpers export them.
        with open_gallery(results, exports) as gallery:
            content = _content(results, gallery)
            methods = methods_of(results)
            load_templates(results.template)
            update_subject_pages(results.output_dir, path.name)
    text = render(
        f"{results.template}.html",
        simulated=results.record["Simulated"],
        results=results,
        settings=results.settings,
        resolved=results.resolved,
        methods=methods,
        **content,
    )
    save_group_page(path, text)
    return path


def _content(results: WrittenResults, gallery: "Gallery") -> dict[str, Any]:
    if results.external:
        from bids_ecgcn.report.validation import content
    elif results.identifies:
        from bids_ecgcn.report.identification import content
    else:
        from bids_ecgcn.report.prediction import content
    return content(results, gallery)


@contextmanager
def _old_objects_spared() -> Iterator[None]:
    """Figures are many small objects, and each search for garbage would go through all others."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
