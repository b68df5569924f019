"""The table of `--exclude`: the people and runs to leave out, each with the user's reason.

A row names a person, and is narrowed by whatever it says of a session, a task or a run. Ids are
read as in the participants table. A row that matches nothing is refused, because a slip in it would
leave someone in the analysis unnoticed.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import from_text
from bids_ecgcn.inputs.bids.names import RUN_ENTITIES, acquisition, stem
from bids_ecgcn.inputs.phenotypes.columns import UNKNOWN
from bids_ecgcn.inputs.phenotypes.participants import (
    RUN_NAMES,
    loose_id,
    match_ids,
    participant_id,
    read_people,
)
from bids_ecgcn.inputs.phenotypes.user_tables import NoHeader, NoRows, find_name, read_rows
from bids_ecgcn.settings.common import KeyColumns

NO_REASON = "no reason given"
REASON_NAMES = ("reason", "reasons", "exclusion_reason", "why", "comment", "comments", "note")
# A column that tells whom to leave out from whom to keep
RATING_NAMES = (
    *("exclude", "excluded", "exclusion", "include", "included", "keep", "drop", "use", "usable"),
    *("pass", "passed", "fail", "qc", "qc_pass", "qc_status", "status", "rating", "decision"),
)
_ENTITY = re.compile(rf"(?:^|_)({'|'.join(RUN_ENTITIES[1:])})-([A-Za-z0-9+]+)", re.IGNORECASE)
_ANY = UNKNOWN | {"all"}  # In place of a session or a run

Entities = Mapping[str, str]


@dataclass(frozen=True)
class Exclusion:
    """One person, or one run, that the user leaves out."""

    participant_id: str
    run: str | None  # Its name; None for all of the person's runs
    reason: str


@dataclass(frozen=True)
class _Row:
    person: str
    entities: Entities  # Empty for the whole person
    reason: str


def read_exclusions(
    path: Path, runs: Mapping[str, Sequence[Entities] | None], named: KeyColumns
) -> list[Exclusion]:
    """`runs` has everyone on disk, with their runs, or None if this call does not take them."""
    rows = list(_rows(path.expanduser(), list(runs), named))
    unknown = [row.person for row in rows if row.person not in runs]
    if unknown:
        raise InputError(
            f"{path.name} lists {listing(dict.fromkeys(unknown))}, of whom there are no participant"
            f" outputs; their ids are like {next(iter(runs))}. Correct those rows, or remove them."
        )
    reasons: dict[tuple[str, str | None], list[str]] = {}
    for row in rows:
        own = runs[row.person]
        if own is not None:
            for run in _runs_meant(row, own, path):
                reasons.setdefault((row.person, run), []).append(row.reason)
    return [Exclusion(*key, "; ".join(dict.fromkeys(given))) for key, given in reasons.items()]


def _rows(path: Path, people: Sequence[str], named: KeyColumns) -> Iterator[_Row]:
    try:
        table = read_people(path, people, named)
        cells = table.rows
        visit_column = table.visit_column
    except NoRows:
        return
    except NoHeader:
        listed = _plain_list(path, people)
        if listed is None:
            raise
        cells = listed
        visit_column = None
    _check_all_are_meant(cells, path)
    columns = {
        "ses": visit_column,
        "task": find_name(cells.columns, ["task", "task_id"]),
        "run": find_name(cells.columns, [*RUN_NAMES, "run_name", "scan", "scan_name"]),
    }
    reason = find_name(cells.columns, [*REASON_NAMES, "notes", "flags"])
    # An id may be a run's whole name.
    ids = pd.DataFrame(index=[_ENTITY.split(name)[0] for name in cells.index])
    for person, (name, row) in zip(match_ids(ids, people).index, cells.iterrows(), strict=True):
        entities = _entities_in(str(name))
        for key, column in columns.items():
            if column and pd.notna(row[column]) and row[column].casefold() not in _ANY:
                entities |= _entities_in(row[column]) or {key: row[column]}
        given = from_text(row[reason]) if reason and pd.notna(row[reason]) else NO_REASON
        yield _Row(person, entities, given)


def _plain_list(path: Path, people: Sequence[str]) -> pd.DataFrame | None:
    """A file without a header that has an id on each line, and perhaps a reason after it."""
    known = set(map(loose_id, people))
    for reading in read_rows(path):
        lines = [row for row in reading if any(row) and not row[0].startswith("#")]
        ids = [participant_id(row[0]) for row in lines]
        starts_with_id = ids and loose_id(_ENTITY.split(ids[0])[0]) in known
        others = [cell for row in lines for cell in row[1:] if cell]
        # Without a header, another id or a session would be taken for a reason.
        unclear = any(loose_id(cell) in known or _ENTITY.match(cell) for cell in others)
        if starts_with_id and not unclear and not any(map(str.isdigit, others)):
            reasons = [", ".join(filter(None, row[1:])) or None for row in lines]
            return pd.DataFrame({"reason": reasons}, ids, dtype="str")
    return None


def _check_all_are_meant(cells: pd.DataFrame, path: Path) -> None:
    for name in cells.columns:
        values = cells[name].fillna("empty").str.casefold().unique()
        if find_name([name], RATING_NAMES) and len(values) > 1:
            raise InputError(
                f"--exclude leaves out every row of {path.name}, but its column {name} has "
                f"{listing(values, 3)}. Remove the rows of those who stay, or else that column."
            )


def _entities_in(text: str) -> dict[str, str]:
    return {key.lower(): value for key, value in _ENTITY.findall(text)}


def _runs_meant(row: _Row, runs: Sequence[Entities], path: Path) -> Sequence[str | None]:
    """The names of the runs that a row matches, or None alone for the whole person."""
    if not row.entities:
        return [None]
    # A run's whole name means that run, and not also those whose names go on.
    whole = acquisition({"sub": row.person.removeprefix("sub-"), **row.entities})
    found = [run for run in runs if acquisition(run) == whole]
    found = found or [run for run in runs if _matches(row.entities, run)]
    if not found:
        raise InputError(
            f"{path.name} lists {stem(row.entities)} of {row.person}, whose runs are "
            f"{listing(dict.fromkeys(map(stem, runs))) or 'none'}. Correct that row, or leave its "
            "session and run empty to exclude the person."
        )
    return list(dict.fromkeys(map(stem, found)))


def _matches(wanted: Entities, run: Entities) -> bool:
    return all(key in run and loose_id(run[key]) == loose_id(wanted[key]) for key in wanted)
