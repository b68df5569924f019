"""The population graph, and what the people whom it joins have in common."""

from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.cohort import population_graph
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, table

_SHARED = {"truth": "Diagnosis", "sex": "Sex", "site": "Site"}


def section(results: Results, gallery: Gallery) -> dict[str, Any] | None:
    """For the first model that has a graph."""
    if not len(everyone := results.optional("graph")):
        return None
    model, people = everyone["model"].iloc[0], results.included
    own, ids = results.table("graph", model), pd.Index(people["participant_id"])
    ends = np.column_stack([ids.get_indexer(own[end]) for end in ("participant_id", "neighbour")])
    links = np.unique(np.sort(ends, axis=1), axis=0)
    rows = []
    for key, title in _SHARED.items():
        if key in people and people[key].nunique() > 1:
            codes, sizes = people[key].factorize()[0], people[key].value_counts()
            one, other = codes[links].T
            expected = (sizes * (sizes - 1)).sum() / (len(people) * (len(people) - 1))
            rows.append(
                {"name": title, "links": np.mean((one == other) & (one >= 0)), "any": expected}
            )
    columns = [
        Column("name", "The same"),
        Column("links", "Linked pairs", formats.percent),
        Column("any", "Any two people", formats.percent),
    ]
    return {
        "model": model,
        "picture": gallery.add("population_graph", population_graph(people, links, results.groups)),
        "shared": table(pd.DataFrame(rows), columns),
    }
