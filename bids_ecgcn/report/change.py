"""The page of a change without a label, which has tests of connections and no model."""

from dataclasses import dataclass

from bids_ecgcn.evaluation.wording import shared_change
from bids_ecgcn.report import answer, cohort, connections
from bids_ecgcn.report.cohort import CohortSection
from bids_ecgcn.report.connections import DifferencesSection
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_change_manuscript
from bids_ecgcn.report.results import ChangeResults


@dataclass(frozen=True)
class ChangePage:
    """The values of templates/change.html."""

    title: str
    confounded: str  # Why the change cannot be interpreted, or empty
    cautions: list[str]
    cohort: CohortSection
    differences: DifferencesSection


def content(results: ChangeResults, gallery: Gallery) -> ChangePage:
    """Gather the sections, and write the manuscript's files."""
    shared = results.record.confounded_by
    page = ChangePage(
        title=f"Change {results.period}",
        confounded=shared_change(shared) if shared else "",
        cautions=list(answer.change_cautions(results)),
        cohort=cohort.cohort_section(results, gallery),
        differences=connections.differences_section(results, gallery),
    )
    write_change_manuscript(results, gallery)
    return page
