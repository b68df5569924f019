"""The files that `participant --model` adds to a subject's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import THRESHOLD
from bids_ecgcn.store.derivatives import subject_page
from bids_ecgcn.store.schema import write_described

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
    score: float,
    flags: Mapping[str, str],
    edges: pd.DataFrame,
    facts: Mapping[str, Any],
) -> None:
    """`folder` is sub-X. The prediction is written last, so it vouches for the other files."""
    write_described(folder / f"{folder.name}_relevance.tsv", "subject/relevance", edges, **facts)
    row = {
        "participant_id": folder.name,
        "score": score,
        "predicted": int(score > THRESHOLD),
        "flags": " ".join(flags) or None,
    }
    path = folder / f"{folder.name}_prediction.tsv"
    write_described(path, "subject/prediction", pd.DataFrame([row]), **facts, Flags=flags)


def withdraw_prediction(folder: Path) -> bool:
    """Delete all that an earlier model made of a subject. Returns whether they had a score."""
    scored = (folder / f"{folder.name}_prediction.tsv").exists()
    names = (f"{folder.name}_prediction", f"{folder.name}_relevance", "**/*_meas-groupsem_relmat")
    for path in [
        p for name in names for end in ("tsv", "json") for p in folder.glob(f"{name}.{end}")
    ]:
        path.unlink(missing_ok=True)
    if scored:  # The page shows it
        subject_page(folder.parent, folder.name).unlink(missing_ok=True)
    return scored
