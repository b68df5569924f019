"""What the page of a prediction shows."""

from typing import Any

from bids_ecgcn.report import answer, cohort, connections, models
from bids_ecgcn.report import cohort as graph
from bids_ecgcn.report import connections as differences
from bids_ecgcn.report import models as supplement
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.results import WrittenResults


def content(results: WrittenResults, gallery: Gallery) -> dict[str, Any]:
    """Like the figures, the manuscript's files are written on the way."""
    write_manuscript(results)
    groups = results.groups.values()
    outcome = results.resolved["LabelColumn"]
    return {
        "title": " versus ".join(groups) or f"Predicting {outcome}",
        "primary": results.models[0],
        "outcome": outcome,
        "metric": results.kind.headline_title,
        "unit": results.unit,
        "units": results.units,
        "paper": results.settings["discriminant_rule"] == "paper",  # As --preset paper sets it
        "answer": answer.answer_section(results),
        "cohort": cohort.cohort_section(results, gallery),
        "models": models.models_section(results, gallery),
        "subgroups": supplement.subgroups(results, gallery),
        "robustness": supplement.robustness(results, gallery),
        "graph": graph.graph_section(results, gallery),
        "differences": differences.differences_section(results, gallery),
        "connections": connections.connections_section(results, gallery),
    }
