"""Who was left out of a group analysis, gathered by cause."""

import pandas as pd

from bids_ecgcn.core.errors import listing
from bids_ecgcn.report import formats
from bids_ecgcn.report.results import Results, row_ids
from bids_ecgcn.report.tables import Column, Table, table


def exclusions(results: Results) -> Table:
    cohort = results.table("cohort")
    left_out, labels = cohort[~cohort["included"]], _labels(results)
    causes = left_out.get("cause", left_out["reason"])  # The first release wrote no cause
    rows = [
        {"cause": cause, "count": len(people), "who": listing(row_ids(people), 4)}
        | {f"label{n}": (people["label"] == label).sum() for n, label in enumerate(labels)}
        for cause, people in left_out.groupby(causes)
    ]
    columns = [
        Column("cause", "Left out because", style="prose"),
        Column("count", "Sessions" if "session_id" in cohort else "People", formats.count),
        *(Column(f"label{n}", label, formats.count) for n, label in enumerate(labels)),
        Column("who", "Who", style="prose"),
    ]
    return table(pd.DataFrame(sorted(rows, key=lambda row: -row["count"])), columns)


def _labels(results: Results) -> list[str]:
    """Those of the groups, as the participants table has them. A group may pool several."""
    if results.identifies:
        return []
    people = results.included
    return [
        label
        for truth in results.groups
        for label in sorted(people.loc[people["truth"] == truth, "label"].unique())
    ]
