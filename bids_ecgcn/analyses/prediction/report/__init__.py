"""What the page of a prediction shows, a module for each section."""

from typing import Any

from bids_ecgcn.analyses.prediction.report import (
    answer,
    cohort,
    connections,
    differences,
    graph,
    models,
    supplement,
)
from bids_ecgcn.analyses.prediction.report.manuscript import write_manuscript
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results


def content(results: Results, gallery: Gallery) -> dict[str, Any]:
    """Like the figures, the manuscript's files are written on the way."""
    write_manuscript(results)
    groups, outcome = results.groups.values(), results.resolved["LabelColumn"]
    return {
        "title": " versus ".join(groups) or f"Predicting {outcome}",
        "primary": results.models[0],
        "outcome": outcome,
        "metric": results.kind.headline_title,
        "unit": results.unit,
        "units": results.units,
        "paper": results.settings["discriminant_rule"] == "paper",  # As --preset paper sets it
        "answer": answer.section(results),
        "cohort": cohort.section(results, gallery),
        "models": models.section(results, gallery),
        "subgroups": supplement.subgroups(results, gallery),
        "robustness": supplement.robustness(results, gallery),
        "graph": graph.section(results, gallery),
        "differences": differences.section(results, gallery),
        "connections": connections.section(results, gallery),
    }
