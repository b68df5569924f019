"""The files that `participant --model` adds to a subject's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import THRESHOLD
from bids_ecgcn.core.tables import write_table
from bids_ecgcn.store.derivatives import subject_page

UNROUNDED = ("score",)  # Rounded, confident scores would tie, and give another AUC
GROUP_SEM = {
    "RelationshipMeasure": "Group-constrained sparse SEM (Jun et al. 2020, Eq. 1)",
    "MeasureDescription": "This run's weights on the edges that the model's training cohort kept, "
    "under that cohort's penalty. A weight's direction is not causal evidence.",
    "Directed": True,
    "NonNegative": False,
    "ValidDiagonal": False,
}
_PREDICTION = {
    "score": "The probability of being a case, were cases as common as in the training cohort.",
    "predicted": f"1 (case) if the score is above {THRESHOLD}, else 0.",
    "flags": "Codes for reasons to doubt the score; see Flags.",
}
_RELEVANCE = {
    "relevance": "The size of the gradient, as a share of this person's largest.",
    "gradient": "The change in the score per training SD of the connection.",
    "contribution": "What it adds to this person's log odds by differing from the training mean.",
}


def write_prediction(
    folder: Path,
    score: float,
    flags: Mapping[str, str],
    edges: pd.DataFrame,
    facts: Mapping[str, Any],
) -> None:
    """`folder` is sub-X. The prediction is written last, so it vouches for the other files."""
    description = "The connections that weigh or add most in the score. Direction is not causal."
    sidecar = {"Description": description, **facts, **_described(_RELEVANCE)}
    write_table(folder / f"{folder.name}_relevance.tsv", edges, sidecar)
    row = {
        "participant_id": folder.name,
        "score": score,
        "predicted": int(score > THRESHOLD),
        "flags": " ".join(flags) or None,
    }
    description = "A saved model's score of this person. For research, not a diagnosis."
    sidecar = {"Description": description, **facts, "Flags": flags, **_described(_PREDICTION)}
    write_table(folder / f"{folder.name}_prediction.tsv", pd.DataFrame([row]), sidecar, UNROUNDED)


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


def _described(columns: Mapping[str, str]) -> dict[str, dict[str, str]]:
    return {name: {"Description": text} for name, text in columns.items()}
