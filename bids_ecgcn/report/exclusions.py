"""Who was left out of a group analysis, gathered by cause."""

import pandas as pd

from bids_ecgcn.core.errors import listing
from bids_ecgcn.report import formats
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table


def exclusions(results: Results) -> Table:
    cohort = results.table("cohort")
    left_out = cohort[~cohort["included"]]
    groups = {} if results.identifies else results.groups
    # Results of format 1 have only each person's own reason.
    causes = left_out.get("cause", left_out["reason"]).fillna(left_out["reason"])
    rows = [
        {"cause": cause, "people": len(people), "who": listing(people["participant_id"], 4)}
        | {f"group{truth}": (people["label"] == name).sum() for truth, name in groups.items()}
        for cause, people in left_out.groupby(causes)
    ]
    columns = [
        Column("cause", "Left out because", style="prose"),
        Column("people", "People", formats.count),
        *(Column(f"group{truth}", name, formats.count) for truth, name in groups.items()),
        Column("who", "Who", style="prose"),
    ]
    return table(pd.DataFrame(sorted(rows, key=lambda row: -row["people"])), columns)
