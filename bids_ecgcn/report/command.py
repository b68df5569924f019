"""The commands that repeat an analysis, rebuilt from its recorded settings."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from bids_ecgcn.report.results import Results
from bids_ecgcn.settings import CommonSettings, GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import flag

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
    return [
        _command("participant", ParticipantSettings, participant),
        _command("group", GroupSettings, results.settings | {"models": results.models}),
    ]


def _command(level: str, kind: type[CommonSettings], values: Mapping[str, Any]) -> str:
    words = ["bids-ecgcn", "INPUT_DIR", "OUTPUT_DIR", level]
    for setting in fields(kind):
        value = values.get(setting.name, setting.default)
        if (tuple(value) if isinstance(value, list) else value) == setting.default:
            continue
        words.append(flag(setting.name))
        if value is not True:
            words += map(str, value if isinstance(value, list) else [value])
    return shlex.join(words)
