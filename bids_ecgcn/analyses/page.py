"""The group page and methods text, built from the written outputs."""

from pathlib import Path

from bids_ecgcn.report.methods import methods_of
from bids_ecgcn.report.neighbours import link_pages
from bids_ecgcn.report.page import write_page
from bids_ecgcn.report.results import Results
from bids_ecgcn.store.group import page_path
from bids_ecgcn.store.written import add_file


def write_methods(output_dir: Path, name: str) -> None:
    """Write `group/<name>/methods.md`. No plotting library is loaded."""
    results = Results.read(output_dir, name)
    add_file(results.folder, "methods.md", methods_of(results).markdown().encode())


def write_group_page(output_dir: Path, name: str) -> Path:
    """Write `group_<name>.html`, and its figures to `group/<name>/figures`."""
    from bids_ecgcn.analyses.external import report as external
    from bids_ecgcn.analyses.identification import report as identification
    from bids_ecgcn.analyses.prediction import report as classification
    from bids_ecgcn.report.figures.gallery import open_gallery

    results = Results.read(output_dir, name)
    analysis = identification if results.identifies else classification
    with open_gallery(results) as gallery:
        content = (external if results.external else analysis).content(results, gallery)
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
