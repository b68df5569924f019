"""What the page of a classification shows, a module for each section."""

from typing import Any

from bids_ecgcn.analyses.prediction.report import answer, cohort, connections, graph, models
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results


def content(results: Results, gallery: Gallery) -> dict[str, Any]:
    return {
        "title": " versus ".join(results.groups.values()),
        "primary": results.models[0],
        "answer": answer.section(results),
        "cohort": cohort.section(results, gallery),
        "models": models.section(results, gallery),
        "graph": graph.section(results, gallery),
        "connections": connections.section(results, gallery),
    }
