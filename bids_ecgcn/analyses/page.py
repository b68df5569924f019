"""The group page and methods text, built from the written outputs."""

import gc
from pathlib import Path
from typing import Any

from bids_ecgcn.parallel.background import Background, background
from bids_ecgcn.report.methods import methods_of
from bids_ecgcn.report.neighbours import link_pages
from bids_ecgcn.report.page import write_page
from bids_ecgcn.report.results import Results
from bids_ecgcn.store.group import page_path
from bids_ecgcn.store.written import add_files

MAX_WORKERS = 4  # More would wait for figures, which one process makes


def write_methods(output_dir: Path, name: str) -> None:
    """Write `group/<name>/methods.md`. No plotting library is loaded."""
    results = Results.read(output_dir, name)
    add_files(results.folder, {"methods.md": methods_of(results).markdown().encode()})


def write_group_page(output_dir: Path, name: str, workers: int = 1) -> Path:
    """Write `group_<name>.html`, and its figures to `group/<name>/figures`."""
    results = Results.read(output_dir, name)
    with background(min(workers, MAX_WORKERS), "bids_ecgcn.report.figures.export") as exports:
        # Figures are many small objects. Each search for garbage among them would also go through
        # all that the analysis has loaded.
        gc.freeze()
        try:
            content = _content(results, exports)
        finally:
            gc.unfreeze()
    path = write_page(
        page_path(results.output_dir, name),
        f"{results.template}.html",
        simulated=results.record["Simulated"],
        results=results,
        settings=results.settings,
        resolved=results.resolved,
        methods=methods_of(results),
        **content,
    )
    link_pages(results.output_dir)
    return path


def _content(results: Results, exports: Background) -> dict[str, Any]:
    from bids_ecgcn.report.figures.gallery import open_gallery

    if results.external:
        from bids_ecgcn.analyses.external.report import content
    elif results.identifies:
        from bids_ecgcn.analyses.identification.report import content
    else:
        from bids_ecgcn.analyses.prediction.report import content
    with open_gallery(results, exports) as gallery:
        return content(results, gallery)
