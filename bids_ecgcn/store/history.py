"""The record of every analysis that was run in an output folder.

Each run leaves one file in history/: its settings.json, with its main result added. No two jobs
write the same file, so none needs a lock. The file outlives the analysis's folder, and `--config`
reads it. analyses.tsv and the index are drawn from these files, and can always be drawn again.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.tables import read_json, read_table, write_bytes, write_json
from bids_ecgcn.core.target import OneGroup
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import check_format
from bids_ecgcn.store.group import group_folder, kind_of_analysis, label_sets
from bids_ecgcn.store.manifest import checksum, keep_copy
from bids_ecgcn.store.record import Record
from bids_ecgcn.store.schema import write_described

HISTORY = "history"
TABLE = "analyses.tsv"
CHANGED = "connections"  # The metric of a change without a label: how many changed
# The question of an analysis that predicts no column, by its --analysis
_TITLES = {"identify": "Identifying individuals", "quality": "Checking everyone's data"}
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError, InputError)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MainResult(Record):
    """The primary model's result. It is empty for an analysis that tests nothing."""

    model: str | None = None
    verdict: str | None = None
    metric: str | None = None
    value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None


@dataclass(frozen=True)
class Entry:
    """One run of the group level."""

    file: str  # Its name in history/
    name: str
    date: datetime
    stored: Mapping[str, Any]  # Its settings.json
    result: MainResult
    people: int | None
    question: str
    topic: Hashable  # The same for every spelling of one question
    replaced: bool = True  # Whether its folder is gone, or holds a later analysis

    @property
    def basis(self) -> str:
        """The same for two runs that had the same options and tables, and the same result."""
        options = {k: v for k, v in self.stored["Group"].items() if k != "name"}
        files = {k: v for k, v in self.stored.get("Checksums", {}).items() if k != "config"}
        return repr([options, self.stored["Participant"], files, self.people, self.result])


def read_history(output_dir: Path) -> list[Entry]:
    """Every analysis, the oldest first. Those of earlier releases are found by their folders."""
    entries = {}
    for path in output_dir.glob(f"{HISTORY}/*_{'[0-9a-f]' * 16}.json"):
        with suppress(*_UNREADABLE):
            stored = read_json(path)
            entries[path.name] = _entry(path.name, stored, MainResult.from_json(stored["Result"]))
    for found in _in_folders(output_dir):
        known = entries.get(found.file, found)
        # A folder may have been renamed, or copied under a second name.
        if known.replaced or known is found or found.name == found.stored["Group"]["name"]:
            entries[found.file] = replace(known, name=found.name, replaced=False)
    return sorted(entries.values(), key=lambda entry: (entry.date, entry.file))


def enter(output_dir: Path, name: str) -> None:
    """Put the analysis of this name on record, and any that an earlier release wrote.

    Other analyses are left to their own jobs, which may not have finished them.
    """
    for entry in _in_folders(output_dir):
        path = output_dir / HISTORY / entry.file
        if (entry.name == name or "Date" not in entry.stored) and not path.exists():
            added = {"Date": entry.date.isoformat(), "Result": entry.result.as_json()}
            write_json(path, {**added, **entry.stored})


def tries(entries: Sequence[Entry], entry: Entry) -> tuple[int, int]:
    """This analysis's place among those of its question, from 1, and how many there are.

    An exact repeat is no further chance of a finding, and so counts once.
    """
    distinct = list(dict.fromkeys(each.basis for each in entries if each.topic == entry.topic))
    return distinct.index(entry.basis) + 1, len(distinct)


def write_analyses(output_dir: Path, entries: Sequence[Entry]) -> None:
    """Write analyses.tsv and its sidecar."""
    rows = [
        {
            "name": entry.name,
            "date": entry.date.isoformat(timespec="seconds"),
            "question": entry.question,
            "people": entry.people,
            "verdict": entry.result.verdict,
            "replaced": entry.replaced,
            **{key: value for key, value in vars(entry.result).items() if key != "verdict"},
            "settings": settings_file(output_dir, entry),
        }
        for entry in entries
    ]
    write_described(output_dir / TABLE, "analyses", pd.DataFrame(rows), _write_shared)


def settings_file(output_dir: Path, entry: Entry) -> str:
    """The file for --config, relative to the output folder."""
    if entry.replaced or (output_dir / HISTORY / entry.file).exists():
        return f"{HISTORY}/{entry.file}"
    return f"group/{entry.name}/settings.json"


def _write_shared(path: Path, content: bytes) -> None:
    """Write a file that parallel jobs share, and keep a copy of one that the user wrote or edited.

    Jobs would race to update one list of checksums, so each checksum is an empty file's name.
    """
    checksums = path.parent / HISTORY / ".written"
    with suppress(FileNotFoundError):
        earlier = path.read_bytes()
        if earlier == content:
            return
        if not (checksums / checksum(earlier)).exists():
            log.info("%s may hold your work, and is kept as %s.", path.name, keep_copy(path).name)
    write_bytes(checksums / checksum(content), b"")
    write_bytes(path, content)


def _in_folders(output_dir: Path) -> Iterator[Entry]:
    """The analyses in group/. One that is damaged, or of a later release, is passed over."""
    for path in sorted(output_dir.glob("group/[!.]*/settings.json")):
        with suppress(*_UNREADABLE):
            yield _in_folder(output_dir, path.parent.name)


def _in_folder(output_dir: Path, name: str) -> Entry:
    path = group_folder(output_dir, name) / "settings.json"
    stored = read_json(path)
    check_format(stored, path.name)
    # Releases 0.1.0 and 0.2.0 recorded no date, so their analyses are known by their content.
    identity = stored["Date"].encode() if "Date" in stored else path.read_bytes()
    file = f"{Path(stored['Group']['name']).name}_{checksum(identity)}.json"
    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    entry = _entry(file, stored, _main_result(path.parent, stored), modified)
    return replace(entry, name=name, replaced=False)


def _entry(
    file: str, stored: Mapping[str, Any], result: MainResult, date: datetime | None = None
) -> Entry:
    if date is None or "Date" in stored:
        date = datetime.fromisoformat(stored["Date"]).astimezone(UTC)
    resolved = stored["Resolved"]
    people = resolved.get("People")
    if people is None and "Cases" in resolved:  # Format 1
        people = resolved["Cases"] + resolved["Controls"]
    if not resolved.get("Tested", True):
        people = resolved["Scored"]
    question, topic = _question(stored["Group"], resolved)
    return Entry(file, stored["Group"]["name"], date, stored, result, people, question, topic)


def _question(options: Mapping[str, Any], resolved: Mapping[str, Any]) -> tuple[str, Hashable]:
    """The question in words, and a key for it. Other people, models or seeds leave it the same."""
    kind = kind_of_analysis(options)
    if not resolved.get("Tested", True):
        return "Scoring people with a saved model", (kind,)
    if "LabelColumn" not in resolved:
        return _TITLES.get(options["analysis"], options["analysis"].capitalize()), (kind,)
    if resolved.get("Target") == OneGroup.kind:
        return f"Change in connectivity {_span(options['change'])}", (kind,)
    column = resolved.get("VisitColumn") or resolved["LabelColumn"]
    groups = list(migrate.groups_analysed(resolved))
    if "Case" in resolved:
        groups = [resolved["Case"], resolved["Control"]]
    words = f"{' versus '.join(groups)} ({column})" if groups else f"Predicting {column}"
    visits = tuple(options.get("outcome_session", ()))
    if visits:
        words += f" at {visits[0]}" if len(visits) == 1 else f", as it changed {_span(visits)}"
    if options.get("change"):
        words += f", by the change in connectivity {_span(options['change'])}"
    if options.get("model"):
        words += ", with a saved model"
    return words, (kind, name_key(column), frozenset(label_sets(groups)), visits)


def _span(sessions: Sequence[str]) -> str:
    return f"from {sessions[0]} to {sessions[1]}"


def _main_result(folder: Path, stored: Mapping[str, Any]) -> MainResult:
    """From verdicts.tsv's first row, an identification's longest clips, or a change's tests."""
    with suppress(*_UNREADABLE):
        if stored["Resolved"].get("Target") == OneGroup.kind:
            if stored["Resolved"]["ConfoundedBy"]:
                return MainResult(metric=CHANGED, verdict="confounded")
            passed = read_table(folder / "edges.tsv")["q"] <= SIGNIFICANT
            return MainResult(metric=CHANGED, value=int(passed.sum()))
        if stored["Group"]["analysis"] == "identify":
            rows = read_table(folder / "identification.tsv").dropna(subset="accuracy")
            rows = rows[rows["model"] == rows["model"].iloc[0]]
            row = rows.loc[[rows["frames"].idxmax()]]
            metric = "accuracy"
        else:
            row = read_table(folder / "verdicts.tsv")
            metric = "auc" if "auc" in row else "r"
        known = row.iloc[0].dropna()
        figures = {key: float(known[key]) for key in (metric, "ci_low", "ci_high") if key in known}
        return MainResult(
            model=known["model"],
            verdict=known.get("verdict"),  # Release 0.1.0 gave none.
            metric=metric,
            value=figures.get(metric),
            ci_low=figures.get("ci_low"),
            ci_high=figures.get("ci_high"),
        )
    return MainResult()
