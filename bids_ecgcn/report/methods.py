"""The methods text, written from the settings that were used."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.evaluation import adaptation, confounds
from bids_ecgcn.evaluation.screening import Screened
from bids_ecgcn.inputs.atlases import NAMES
from bids_ecgcn.report.page import render
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.model import ModelSettings

_BREAK = "\n---\n"  # Between the paragraphs of a template
# An underscore inside a word has no meaning in Markdown.
_MARKUP = re.compile(r"[\\`*<\[\]~$|]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Methods:
    paragraphs: list[str]
    references: list[str]  # Those cited, by author
    commands: list[str]

    def markdown(self) -> str:
        """Users' words are escaped, so that they stay text wherever the file is rendered."""
        body, references = (
            [as_markdown(text) for text in texts] for texts in (self.paragraphs, self.references)
        )
        lines = "\n".join(self.commands).splitlines()
        code = "\n".join(f"    {line}" for line in lines)
        listed = ["## References", *references] if references else []
        parts = ["# Methods", *body, *listed, "## Commands", code]
        return "\n\n".join(parts) + "\n"


def as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def methods_of(results: WrittenResults) -> Methods:
    known = tomllib.loads(files(__package__).joinpath("references.toml").read_text("utf-8"))
    cited = set()

    def cite(key: str, in_text: bool = False) -> str:
        cited.add(key)
        authors, year = known[key]["short"].split(", ")
        return f"{authors} ({year})" if in_text else f"({authors}, {year})"

    text = render(
        f"methods/{results.template}.txt",
        results=results,
        settings=results.settings,
        resolved=results.resolved,
        participant=results.record["Participant"],
        cite=cite,
        **({"parts": set(results.models)} if results.identifies else _of_prediction(results)),
    )
    paragraphs = [" ".join(each.split()) for each in text.split(_BREAK)]
    references = sorted(known[key]["full"] for key in cited)
    return Methods([each for each in paragraphs if each], references, commands(results))


def _of_prediction(results: WrittenResults) -> dict[str, Any]:
    parts = {part for own in results.resolved["ModelParts"].values() for part in own}
    return {
        "parts": parts,
        "measures": {name: measure for name, measure in MEASURES.items() if name in parts},
        "gaps": _gaps(results),
        "found_by_scans": Screened.CONFOUND,
        "rules": confounds,  # For its limits
        "fewest_to_adapt": adaptation.FEWEST,
    }


def _gaps(results: WrittenResults) -> list[str]:
    """How close two values of each numeric term of the graph must be to count as alike."""
    given = ModelSettings(gamma=results.settings["gamma"]).gaps
    people = results.included
    return [
        f"{formats.significant(given.get(term.casefold(), people[term].std() / 4))} "
        f"({formats.variable(term)})"
        for term in results.resolved.get("Phenotypes", ())
        if term in people and pd.api.types.is_numeric_dtype(people[term])
    ]


def commands(results: WrittenResults) -> list[str]:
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
