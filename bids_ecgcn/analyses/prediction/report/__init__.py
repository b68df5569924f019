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
from bids_ecgcn.analyses.prediction.report.manuscript import manuscript_of
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results
from bids_ecgcn.store.written import add_file


def content(results: Results, gallery: Gallery) -> dict[str, Any]:
    """Like the figures, the manuscript's files are written on the way."""
    for ending, text in manuscript_of(results).files().items():
        add_file(results.folder, f"manuscript.{ending}", text.encode())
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
