"""index.html: every analysis of an output folder by question, and the way to every other page."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import RoundedEstimate
from bids_ecgcn.core.target import TARGETS
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import Settings
from bids_ecgcn.store.derivatives import read_description
from bids_ecgcn.store.group import group_folder, page_path
from bids_ecgcn.store.history import (
    CHANGED,
    Entry,
    MainResult,
    read_history,
    settings_file,
    tries,
    write_analyses,
)
from bids_ecgcn.store.manifest import index_path, page_names, save_index

MOST_VALUES = 8  # Of one option, such as --participant-label
# The files of an analysis that have a link of their own
_FILES = {"manuscript.html": "manuscript", "methods.md": "methods"}
_HEADLINES = {target.headline: target for target in TARGETS}


class Row(NamedTuple):
    entry: Entry
    page: str  # Empty if it has none
    files: dict[str, str]  # Addresses by their titles
    headline: str
    interval: str
    options: list[str]  # Those that not every analysis of the question had
    repeats: bool  # Whether an earlier run had the same basis


class Question(NamedTuple):
    title: str
    rows: list[Row]  # The newest first
    shared: list[str]  # The options that they all had
    tries: int  # Of those with a result, without exact repeats
    shown: int  # How many of those have that verdict


class Index(NamedTuple):
    entries: list[Entry]
    questions: list[Question]
    subjects: dict[str, str]  # Each one's page


def update_index(output_dir: Path, page: bool = True) -> None:
    """Write analyses.tsv and the index. Without `page`, only an index that exists is updated.

    Jobs may do this at the same time, with no lock. Each looks again after it has written, and
    writes again if anything has changed, so whichever writes last leaves both complete.
    """
    written = None
    index = _read_index(output_dir)
    while index != written:
        if index.entries:
            write_analyses(output_dir, index.entries)
        if page or index_path(output_dir).exists():
            save_index(output_dir, _render(output_dir, index))
        written = index
        index = _read_index(output_dir)


def _read_index(output_dir: Path) -> Index:
    entries = read_history(output_dir)
    topics = dict.fromkeys(entry.topic for entry in entries)
    by_topic = [[entry for entry in entries if entry.topic == topic] for topic in topics]
    questions = [_question(output_dir, each) for each in by_topic]
    return Index(entries, questions, page_names(output_dir))


def _render(output_dir: Path, index: Index) -> str:
    from bids_ecgcn.report.page import render  # --no-reports loads no templates

    return render(
        "index.html",
        title="The analyses of this study",
        simulated=read_description(output_dir).get("Simulated", False),
        **index._asdict(),
    )


def _question(output_dir: Path, entries: Sequence[Entry]) -> Question:
    group = [_as_typed(GroupSettings, _group_options(entry)) for entry in entries]
    data = [_data_of(entry) for entry in entries]
    shared = _in_all(group) if len(entries) > 1 else []
    unlisted = [*shared, *_in_all(data)]
    rows = []
    first_runs: dict[str, Entry] = {}
    for entry, own, own_data in zip(entries, group, data, strict=True):
        options = [text for text in (*own, *own_data) if text not in unlisted]
        repeats = first_runs.setdefault(entry.basis, entry) is not entry
        page, files = _links(output_dir, entry)
        rows.append(Row(entry, page, files, *_in_words(entry.result), options, repeats))
    tested = any(entry.result.metric for entry in entries)
    return Question(
        title=entries[-1].question,
        rows=rows[::-1],
        shared=shared,
        tries=tries(entries, entries[0])[1] if tested else 0,
        shown=sum(entry.result.verdict == "shown" for entry in first_runs.values()),
    )


def _in_all(lists: Sequence[list[str]]) -> list[str]:
    return [text for text in lists[0] if all(text in each for each in lists)]


def _group_options(entry: Entry) -> dict[str, Any]:
    options = entry.stored["Group"]
    unlisted = {"name", "analysis", *GroupSettings.unused(options["analysis"])}
    return {name: value for name, value in options.items() if name not in unlisted}


def _as_typed(kind: type[Settings], values: Mapping[str, Any]) -> list[str]:
    """Each option that is not at its default, with its values."""
    texts = []
    for name in (setting.name for setting in fields(kind) if setting.name in values):
        words = kind.arguments({name: values[name]})
        if words:
            left = len(words) - 1 - MOST_VALUES
            rest = f" and {left} more" if left > 0 else ""
            texts.append(shlex.join(words[: 1 + MOST_VALUES]) + rest)
    return texts


def _data_of(entry: Entry) -> list[str]:
    """What else can set two analyses apart: the series, the files' content and the release."""
    stored = entry.stored
    texts = _as_typed(ParticipantSettings, stored["Participant"])
    for option, files in stored.get("Checksums", {}).items():
        if option != "config":
            texts += [f"{name} ({digest[:7]})" for name, digest in files.items()]
    return [*texts, f"release {stored['Versions']['bids_ecgcn']}"]


def _links(output_dir: Path, entry: Entry) -> tuple[str, dict[str, str]]:
    """The address of its page, and those of its files."""
    settings = {"settings": quote(settings_file(output_dir, entry))}
    if entry.replaced:
        return "", settings
    folder = group_folder(output_dir, entry.name)
    address = quote(f"group/{entry.name}/")
    files = {title: address + name for name, title in _FILES.items() if (folder / name).is_file()}
    page = page_path(output_dir, entry.name)
    return quote(page.name) if page.is_file() else "", files | settings | {"all files": address}


def _in_words(result: MainResult) -> tuple[str, str]:
    """The headline figure and its interval, rounded as in the report."""
    if result.value is None:
        return "", ""
    if result.metric == CHANGED:
        return formats.counted(int(result.value), "connection"), "changed, at an FDR of 5%"
    target = _HEADLINES.get(str(result.metric))
    chance = target.chance_level if target else 0
    rounded = RoundedEstimate.of(result.value, result.ci_low, result.ci_high, chance)
    title = target.headline_title if target else result.metric
    interval = "" if rounded.interval == formats.MISSING else rounded.interval
    return f"{title} {rounded.mean}", interval
