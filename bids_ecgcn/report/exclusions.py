"""Who was left out of a group analysis, gathered by cause."""

import re

import pandas as pd

from bids_ecgcn.core.errors import listing
from bids_ecgcn.report import formats
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table


def exclusions(results: Results) -> Table:
    cohort = results.table("cohort")
    left_out = cohort[~cohort["included"]]
    groups = {} if results.identifies else results.groups
    causes = [
        _cause(*each) for each in zip(left_out["participant_id"], left_out["reason"], strict=True)
    ]
    rows = [
        {"cause": cause, "people": len(people), "who": listing(people["participant_id"], 4)}
        | {f"group{truth}": (people["label"] == name).sum() for truth, name in groups.items()}
        for cause, people in left_out.groupby(pd.Series(causes, left_out.index, dtype="str"))
    ]
    columns = [
        Column("cause", "Left out because", style="prose"),
        Column("people", "People", formats.count),
        *(Column(f"group{truth}", name, formats.count) for truth, name in groups.items()),
        Column("who", "Who", style="prose"),
    ]
    return table(pd.DataFrame(sorted(rows, key=lambda row: -row["people"])), columns)


def _cause(person: str, reason: str) -> str:
    """A reason without the name and the figures that make it one person's."""
    if rules := sorted(set(re.findall(r"(?:above|under) (--[a-z-]+ [\d.]*\d)", reason))):
        return f"Excluded by {formats.joined(rules)}"
    return re.sub(rf"\b{re.escape(person)}(?![A-Za-z0-9])", "sub-*", reason)
