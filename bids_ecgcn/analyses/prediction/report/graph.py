"""The population graph, and what the people whom it joins have in common."""

from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.cohort import population_graph
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.results import Results, row_ids
from bids_ecgcn.report.tables import Column, table


def section(results: Results, gallery: Gallery) -> dict[str, Any] | None:
    """For the first model that has a graph.

    Features that were chosen by the training set's outcomes pull that set apart even when the
    outcomes are random. So only held-out people's outcomes are shown, and only where the model
    found something.
    """
    if not len(everyone := results.optional("graph")):
        return None
    model, people = everyone["model"].iloc[0], results.included
    own, ids = results.table("graph", model), pd.Index(row_ids(people))
    ends = np.column_stack([ids.get_indexer(end) for end in (row_ids(own), own["neighbour"])])
    links = np.unique(np.sort(ends, axis=1), axis=0)
    first_fold = results.table("predictions", model).query("repeat == 1 and fold == 1")
    held_out = ids.isin(row_ids(first_fold))
    rows, picture = [], None
    if model in results.resolved["Explainable"]:
        shown = people.assign(truth=people["truth"].where(held_out))
        figure = population_graph(shown, links, results.groups, results.resolved["LabelColumn"])
        picture = gallery.add("population_graph", figure)
        if results.groups:
            of_held_out = ends[held_out[ends[:, 0]]]
            rows.append(_shared("Group (links of the held-out)", people["truth"], of_held_out))
    shared = {"participant_id": "Person"} if results.resolved["BySession"] else {}
    for key, title in (shared | {"sex": "Sex", "site": "Site"}).items():
        if key in people and people[key].nunique() > 1:
            rows.append(_shared(title, people[key], links))
    columns = [
        Column("name", "The same"),
        Column("links", "Linked pairs", formats.percent),
        Column("any", f"Any two {results.units}", formats.percent),
    ]
    return {"model": model, "picture": picture, "shared": table(pd.DataFrame(rows), columns)}


def _shared(name: str, values: pd.Series, links: Array) -> dict[str, Any]:
    """How often the ends of (link, 2) positions have one value, and how often any two rows do."""
    one, other = values.factorize()[0][links].T
    sizes = values.value_counts()
    expected = (sizes * (sizes - 1)).sum() / (len(values) * (len(values) - 1))
    return {"name": name, "links": np.mean((one == other) & (one >= 0)), "any": expected}
