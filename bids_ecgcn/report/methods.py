"""The methods text, its references, and the commands that repeat the analysis.

The words are in templates/methods/. A template cites an entry of references.toml with `cite(key)`.
"""

import re
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.evaluation import adaptation, confounds
from bids_ecgcn.evaluation.screening import Screened
from bids_ecgcn.evaluation.wording import IMPUTED
from bids_ecgcn.inputs.atlases import NAMES
from bids_ecgcn.models.registry import BORROWED_ALONE, STUDY_ALONE
from bids_ecgcn.report import borrowing
from bids_ecgcn.report.answer import ablations_in_words
from bids_ecgcn.report.page import render
from bids_ecgcn.report.results import OutcomeResults, PredictionResults, WrittenResults
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import flag
from bids_ecgcn.settings.participant import recorded_options
from bids_ecgcn.store import migrate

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
        parts = ["# Methods", *map(as_markdown, self.paragraphs)]
        if self.references:
            parts += ["## References", *map(as_markdown, self.references)]
        lines = "\n".join(self.commands).splitlines()
        code = "\n".join(f"    {line}" for line in lines)
        return "\n\n".join([*parts, "## Commands", code]) + "\n"


def as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def methods_of(results: WrittenResults) -> Methods:
    if migrate.is_of_earlier_release(results.stored):
        return _as_written(results)
    methods = cited_text(
        f"methods/{results.template}.txt",
        **results.template_values(),
        **_model_values(results),
        runs=results.runs,
        participant=results.stored["Participant"],
    )
    on_record = " ".join(_on_record(results))
    paragraphs = [*methods.paragraphs, *filter(None, [on_record])]
    return replace(methods, paragraphs=paragraphs, commands=commands(results))


def _as_written(results: WrittenResults) -> Methods:
    """The text that an earlier release wrote of its own methods, which were not today's."""
    path = results.folder / "methods.md"
    if not path.is_file():
        return Methods(["An earlier release made this analysis, and its text is gone."], [], [])
    plain = re.sub(r"\\(\W|_)", r"\1", path.read_text("utf-8"))
    body, _, _ = plain.removeprefix("# Methods").partition("## Commands")
    text, _, references = body.partition("## References")
    paragraphs = [each for each in text.split("\n\n") if each.strip()]
    cited = [each for each in references.split("\n\n") if each.strip()]
    return Methods(paragraphs, cited, commands(results))


def _on_record(results: WrittenResults) -> Iterator[str]:
    """The sentences on the file of options, and on other analyses of the same question."""
    for name, digest in results.stored.get("Checksums", {}).get("config", {}).items():
        changed = [flag(setting) for setting in results.stored["ChangedFromConfig"]]
        how = f"except for {formats.joined(changed)}" if changed else "with no change"
        yield f"The options were those of the file {name} (SHA-256 {digest}), {how}."
    if results.tries:
        yield results.tries.sentence


def cited_text(template: str, **values: Any) -> Methods:
    """A template's paragraphs and the references that it cites, without commands."""
    known = tomllib.loads(files(__package__).joinpath("references.toml").read_text("utf-8"))
    cited = set()

    def cite(key: str, in_text: bool = False) -> str:
        cited.add(key)
        authors, year = known[key]["short"].split(", ")
        return f"{authors} ({year})" if in_text else f"({authors}, {year})"

    text = render(template, **values, cite=cite)
    paragraphs = [" ".join(each.split()) for each in text.split(_BREAK)]
    references = sorted(known[key]["full"] for key in cited)
    return Methods([each for each in paragraphs if each], references, [])


def commands(results: WrittenResults) -> list[str]:
    """The commands of both levels, with placeholders for folders and for an atlas's file."""
    participant = recorded_options(results.stored)
    if participant["input"] == "images":
        participant["atlas"] = [_typed_as(name) for name in participant["atlas"]]
    models: dict[str, Any] = {"model": "MODEL_DIR"}
    if not results.external:
        asked = [name for name in results.models if name not in (STUDY_ALONE, BORROWED_ALONE)]
        borrowed = [f"MODEL_DIR_{n + 1}" for n in range(len(results.settings.borrow))]
        models = {"models": asked, "borrow": borrowed}
    levels = {
        "participant": ParticipantSettings.arguments(participant),
        "group": GroupSettings.arguments(results.stored["Group"] | models),
    }
    start = "bids-ecgcn INPUT_DIR OUTPUT_DIR"
    return [f"{start} {shlex.join([level, *words])}" for level, words in levels.items()]


def _model_values(results: WrittenResults) -> dict[str, Any]:
    """What the templates need to describe the models and their tests."""
    if not isinstance(results, OutcomeResults):
        return {"parts": set(results.models)}
    parts = set().union(*results.record.model_parts.values())
    return {
        "parts": parts,
        "measures": {name: measure for name, measure in MEASURES.items() if name in parts},
        "gaps": _gaps(results) if isinstance(results, PredictionResults) else [],
        "borrowed": borrowing.loans_in_words(results),
        "ablations": ablations_in_words(results),
        "found_by_scans": Screened.CONFOUND,
        "imputed": IMPUTED,
        "rules": confounds,  # The module, for its limits
        "fewest_to_adapt": adaptation.FEWEST,
    }


def _gaps(results: PredictionResults) -> list[str]:
    """How close two values of each numeric term of the graph must be to count as alike."""
    given = results.settings.gaps
    people = results.included
    return [
        f"{formats.significant(given.get(term.casefold(), people[term].std() / 4))} "
        f"({formats.variable(term)})"
        for term in results.record.phenotypes
        if term in people and pd.api.types.is_numeric_dtype(people[term])
    ]


def _typed_as(atlas: str) -> str:
    return "+".join(part if part in NAMES else "ATLAS_FILE" for part in atlas.split("+"))
