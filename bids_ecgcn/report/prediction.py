"""What a saved model made of one subject."""

from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.report import formats
from bids_ecgcn.report.tables import Column, table

_COLUMNS = [
    Column("source", "Source"),
    Column("target", "Target"),
    Column("contribution", "Contribution", formats.significant),
    Column("relevance", "Relevance", formats.fixed),
    Column("gradient", "Gradient", formats.significant),
]


def prediction(output_dir: Path, subject: str) -> dict[str, Any] | None:
    """None unless the subject was scored with `--model`."""
    path, relevance = (
        output_dir / subject / f"{subject}_{n}.tsv" for n in ("prediction", "relevance")
    )
    if not (path.is_file() and path.with_suffix(".json").is_file()):
        return None
    row, about = (
        read_table(path, text=["flags", "predicted"]).iloc[0],
        read_json(path.with_suffix(".json")),
    )
    codes = [] if pd.isna(row["flags"]) else row["flags"].split()
    edges = pd.DataFrame()
    if relevance.is_file():
        edges = read_table(relevance, text=["source", "target"])
        edges = edges.sort_values("contribution", key=abs, ascending=False, kind="stable")
        edges = edges.assign(
            **{end: edges[end].map(formats.region) for end in ("source", "target")}
        )
    return {
        "about": about,
        "score": row["score"],
        "predicted": row.get("predicted"),
        "warnings": [about["Flags"][code] for code in codes],
        "connections": table(edges, _COLUMNS),
    }
