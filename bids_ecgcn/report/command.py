"""The commands that repeat an analysis, rebuilt from its recorded settings."""

import shlex

from bids_ecgcn.inputs.atlases.names import NAMES
from bids_ecgcn.report.results import Results
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.strategy import Strategy


def commands(results: Results) -> list[str]:
    """Both levels. Folders, and the file of a custom atlas, are placeholders."""
    participant = dict(results.record["Participant"])
    atlases = [participant["atlas"], *participant.get("other_atlases", ())]
    images = participant["input"] == "images"
    participant["atlas"] = [_typed_as(name) if images else name for name in atlases]
    if participant.get("denoise") == Strategy().confounds:
        del participant["denoise"]
    participant |= results.record.get("ParticipantOptions", {})
    if isinstance(participant.get("denoise"), list):  # Each strategy's name says so itself.
        participant["gsr"] = False
    read = results.resolved
    if len(read["Spaces"]) == 1:
        participant["space"] = read["Spaces"][0]
    if all(read["Tasks"]):
        participant["task_id"] = read["Tasks"]
    one = len(read["Sessions"]) == 1 and all(read["Sessions"])
    participant["session_label"] = read["Sessions"] if one else results.settings["session_label"]
    models = {"model": "MODEL_DIR"} if results.external else {"models": results.models}
    levels = {
        "participant": ParticipantSettings.arguments(participant),
        "group": GroupSettings.arguments(results.settings | models),
    }
    start = "bids-ecgcn INPUT_DIR OUTPUT_DIR"
    return [f"{start} {shlex.join([level, *words])}" for level, words in levels.items()]


def _typed_as(atlas: str) -> str:
    return "+".join(part if part in NAMES else "ATLAS_FILE" for part in atlas.split("+"))
