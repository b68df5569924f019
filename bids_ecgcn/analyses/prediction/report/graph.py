"""The population graph, and what the people whom it joins have in common."""

from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.cohort import population_graph
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results, row_ids
from bids_ecgcn.report.tables import Column, table


def section(results: Results, gallery: Gallery) -> dict[str, Any] | None:
    """For the first model that has a graph."""
    if not len(everyone := results.optional("graph")):
        return None
    model, people = everyone["model"].iloc[0], results.included
    own, ids = results.table("graph", model), pd.Index(row_ids(people))
    ends = np.column_stack([ids.get_indexer(end) for end in (row_ids(own), own["neighbour"])])
    links = np.unique(np.sort(ends, axis=1), axis=0)
    shared = {"truth": "Group"} if results.groups else {}
    shared |= {"participant_id": "Person"} if results.resolved["BySession"] else {}
    rows = []
    for key, title in (shared | {"sex": "Sex", "site": "Site"}).items():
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
        Column("any", f"Any two {results.units}", formats.percent),
    ]
    figure = population_graph(people, links, results.groups, results.resolved["LabelColumn"])
    return {
        "model": model,
        "picture": gallery.add("population_graph", figure),
        "shared": table(pd.DataFrame(rows), columns),
    }
