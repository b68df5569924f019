"""The commands that repeat an analysis, rebuilt from its recorded settings."""

import re
import shlex

from bids_ecgcn.report.results import Results
from bids_ecgcn.settings import GroupSettings, ParticipantSettings

_BUILT_IN_ATLAS = r"Yeo114|Yeo17|Schaefer\d+00"


def commands(results: Results) -> list[str]:
    """Both levels. Folders, and the file of a custom atlas, are placeholders."""
    participant = dict(results.record["Participant"])
    if participant["input"] == "images" and not re.fullmatch(_BUILT_IN_ATLAS, participant["atlas"]):
        participant["atlas"] = "ATLAS_FILE"
    read = results.resolved
    if len(read["Spaces"]) == 1:
        participant["space"] = read["Spaces"][0]
    if all(read["Tasks"]):
        participant["task_id"] = read["Tasks"]
    one = len(read["Sessions"]) == 1 and all(read["Sessions"])
    participant["session_label"] = read["Sessions"] if one else results.settings["session_label"]
    levels = {
        "participant": ParticipantSettings.arguments(participant),
        "group": GroupSettings.arguments(results.settings | {"models": results.models}),
    }
    start = "bids-ecgcn INPUT_DIR OUTPUT_DIR"
    return [f"{start} {shlex.join([level, *words])}" for level, words in levels.items()]
