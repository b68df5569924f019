"""Write an analysis's page and its methods text, from its written outputs.

A page is a template, filled by the `content` function of prediction.py, validation.py,
identification.py or quality.py. That gathers the page's sections into a dataclass, whose fields
the template reads by name. Sections add their figures to the gallery; figures/gallery.py says how.
"""

from pathlib import Path

from bids_ecgcn.report.methods import methods_of
from bids_ecgcn.report.neighbours import update_subject_pages
from bids_ecgcn.report.page import render
from bids_ecgcn.report.results import read_results
from bids_ecgcn.store import migrate
from bids_ecgcn.store.group import page_path, save_group_page
from bids_ecgcn.store.manifest import add_files


def write_methods(output_dir: Path, name: str) -> None:
    """Write `group/<name>/methods.md`, unless an earlier release made the analysis and its text."""
    results = read_results(output_dir, name)
    if migrate.is_of_earlier_release(results.stored):
        return
    add_files(results.folder, {"methods.md": methods_of(results).markdown().encode()})


def write_group_page(output_dir: Path, name: str) -> Path:
    """Write `group_<name>.html`, and its figures and manuscript into `group/<name>`."""
    # These load matplotlib, which --no-reports does without.
    from bids_ecgcn.report import change, identification, prediction, quality, validation
    from bids_ecgcn.report.figures.gallery import open_gallery

    results = read_results(output_dir, name)
    page = {
        "classify": prediction,
        "external": validation,
        "identify": identification,
        "change": change,
        "quality": quality,
    }
    with open_gallery(results) as gallery:
        content = page[results.template].content(results, gallery)
    text = render(
        f"{results.template}.html",
        **results.template_values(),
        **vars(content),
        pictures=gallery.pictures,
        methods=methods_of(results),
    )
    path = page_path(output_dir, name)
    save_group_page(path, text)
    update_subject_pages(output_dir)
    return path
