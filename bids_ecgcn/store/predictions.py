"""The files that `participant --model` adds to a subject's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.tables import read_json, write_json
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.ownership import Writer, checksum, is_unchanged, keep_copy
from bids_ecgcn.store.pages import remove_page
from bids_ecgcn.store.schema import write_described
from bids_ecgcn.store.status import receipts

GROUP_SEM = {
    "RelationshipMeasure": "Group-constrained sparse SEM (Jun et al. 2020, Eq. 1)",
    "MeasureDescription": "This run's weights on the edges that the model's training cohort kept, "
    "under that cohort's penalty. A weight's direction is not causal evidence.",
    "Directed": True,
    "NonNegative": False,
    "ValidDiagonal": False,
}


def write_prediction(
    folder: Path,
    score: pd.DataFrame,
    flags: Mapping[str, str],
    edges: pd.DataFrame,
    facts: Mapping[str, Any],
) -> None:
    """`folder` is sub-X. The prediction is written last, so it vouches for the other files."""
    write_described(
        folder / f"{folder.name}_relevance.tsv", "subject/relevance", edges, Writer(), **facts
    )
    scores = {name: column.array for name, column in score.items()}
    row = pd.DataFrame({"participant_id": folder.name, **scores, "flags": " ".join(flags) or None})
    path = folder / f"{folder.name}_prediction.tsv"
    write_described(path, "subject/prediction", row, Writer(), **facts, Flags=flags)


def record_prediction(folder: Path) -> None:
    """Note what a model has just written, so that later edits can be told from it."""
    if written := {path.name: checksum(path.read_bytes()) for path in _model_files(folder)}:
        write_json(_receipt(folder), written)


def withdraw_prediction(folder: Path) -> bool:
    """Remove all that an earlier model made of a subject. Returns whether they had a score."""
    paths, receipt = _model_files(folder), _receipt(folder)
    recorded = read_json(receipt) if receipt.exists() else None  # Format 1 kept no receipt.
    for path in paths:
        if recorded is not None and not is_unchanged(path, recorded):
            keep_copy(path)
        path.unlink(missing_ok=True)
    receipt.unlink(missing_ok=True)
    scored = folder / f"{folder.name}_prediction.tsv" in paths
    if scored:  # The page shows it
        remove_page(folder.parent, folder.name)
    return scored


def _receipt(folder: Path) -> Path:
    return folder / f".{folder.name}_prediction.json"


def _model_files(folder: Path) -> list[Path]:
    """Those that have the names which the app gives, and a sidecar that names a model."""
    tables = [folder / f"{folder.name}_{name}.tsv" for name in ("prediction", "relevance")]
    for run in filter(None, (each.result for each in receipts(folder.parent, folder.name))):
        files = RunFiles(folder.parent, run.entities, run.atlas, run.strategy)
        tables.append(files.path("meas-groupsem_relmat.tsv"))
    pairs = [(table, table.with_suffix(".json")) for table in tables]
    ours = [pair for pair in pairs if pair[1].is_file() and b'"Model":' in pair[1].read_bytes()]
    return [path for pair in ours for path in pair if path.is_file()]
