"""Gather what is known of each person: the participants table, phenotype/ and sessions tables."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.cells import UNKNOWN, UNSETTLED, label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning, with_names_of
from bids_ecgcn.inputs.phenotypes.ids import ID, match_ids
from bids_ecgcn.inputs.phenotypes.people import SESSION, People, read_people, read_sessions
from bids_ecgcn.inputs.phenotypes.user_tables import ENDS
from bids_ecgcn.inputs.phenotypes.visits import NO_SESSION, at_scans, pooled

__all__ = ["column", "has_column", "match_ids", "read_participants", "read_visits"]

Scanned = Mapping[str, Collection[str]]  # Each subject's folder, and its sessions that are used
log = logging.getLogger(__name__)


class NoParticipants(InputError):
    """No table describes the participants."""


def read_participants(
    input_dir: Path, participants_file: Path | None = None, scanned: Scanned | None = None
) -> pd.DataFrame:
    """A row per person, indexed by `sub-X`. Cells are text or NaN; read them with `column`.

    The participants table says who is in, and other tables add columns. `scanned` tells which
    column holds the ids, and which of a person's rows apply.
    """
    visits = _gather(input_dir, participants_file, scanned or {})
    if visits.columns.empty:
        raise NoParticipants(
            f"No participants.tsv with more than ids in {input_dir} or a raw data set around it"
            " (fMRIPrep writes none). Give one with --participants-file."
        )
    table = pooled(visits)
    table.attrs = visits.attrs
    return table


def read_visits(input_dir: Path, participants_file: Path | None, scanned: Scanned) -> pd.DataFrame:
    """Like `read_participants`, with a row per scanned (`sub-X`, session label).

    The column `session_id` holds the label too. A person without sessions has the label "".
    """
    visits = _gather(input_dir, participants_file, scanned)
    visits = visits[visits.index.isin(list(scanned), level=ID)]
    visits = visits.drop(columns=[name for name in visits if meaning(str(name)) == "session"])
    labels = visits.index.get_level_values(1)
    return visits.assign(**{SESSION: labels.where(labels != NO_SESSION)})


def table_roots(input_dir: Path) -> list[Path]:
    """The input folder, and the raw data set whose derivatives/ holds it."""
    around = [
        folder.parent
        for path in (input_dir.absolute(), input_dir.resolve())
        for folder in (path, *path.parents[:3])
        if folder.name == "derivatives"
    ]
    return [input_dir, *around[:1]]


def _gather(input_dir: Path, participants_file: Path | None, scanned: Scanned) -> pd.DataFrame:
    """A row per (person, session) of everyone who is in, whether scanned or not."""
    roots = table_roots(input_dir)
    paths = [participants_file] if participants_file else list(_participants_files(roots))
    tables = [read_people(path, scanned) for path in paths[:1]]
    if tables and len(tables[0].rows.columns):  # Beside it, other formats are copies of it.
        paths[1:] = [path for path in paths if path.parent != paths[0].parent][:1]
    tables += _side_tables(paths[1:], roots, scanned)
    everyone = pd.DataFrame(index=pd.Index([] if tables else list(scanned), dtype="str"))
    for number, table in enumerate(tables):
        rows = match_ids(match_ids(with_names_of(everyone, table.rows), scanned), everyone.index)
        visit_column = (
            table.visit_column
            and with_names_of(everyone, table.rows[[table.visit_column]]).columns[0]
        )
        tables[number] = replace(table, rows=rows, visit_column=visit_column)
        people = everyone.index if paths and number else everyone.index.union(rows.index.unique())
        everyone = everyone.reindex(people, columns=everyone.columns.union(rows.columns, False))

    scans = pd.MultiIndex.from_tuples(
        [(p, s) for p in sorted(everyone.index) for s in sorted(scanned.get(p) or [NO_SESSION])],
        names=[ID, "session"],
    )
    sessions = {session for used in scanned.values() for session in used}
    if any(table.visit_column for table in tables):
        sessions |= {path.name[4:] for root in roots for path in root.glob("sub-*/ses-*/")}
    found = [(table, at_scans(table, scans, sessions)) for table in tables]
    merged = pd.DataFrame(
        {name: _settled(name, found, bool(paths), scanned) for name in everyone.columns}, scans
    )
    described = [table for table in tables[: len(paths)] if len(table.rows.columns)]
    merged.attrs = {
        "source": tables[0].source if len(tables) == 1 else "The phenotypes",
        "own": tuple(described[0].rows.columns) if described else (),
    }
    return merged


def _participants_files(roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        paths = [root / f"participants.{extension}" for extension in ENDS]
        yield from [path for path in paths if path.exists() or path.is_symlink()]


def _side_tables(paths: list[Path], roots: list[Path], scanned: Scanned) -> Iterator[People]:
    """One that describes no people does not stop the analysis."""
    for root in roots:
        paths = paths + sorted(p for end in ENDS for p in root.glob(f"phenotype/[!.~]*.{end}"))
    for path in paths:
        try:
            yield replace(read_people(path, scanned), source=f"{path.parent.name}/{path.name}")
        except InputError as error:
            log.warning("Not used: %s", error)
    for root in roots:
        yield from read_sessions(root)


def _settled(
    name: str, found: list[tuple[People, pd.DataFrame]], first_is_named: bool, scanned: Scanned
) -> pd.Series:
    """One column, from all the tables that have it."""
    columns = [(table, values[name]) for table, values in found if name in values]
    if meaning(name) == "age":  # Age at a visit is no rival to age at enrolment, but better.
        columns.sort(key=lambda each: each[0].visit_column is None)
    first, settled = columns[0]
    sources = pd.Series(first.source, settled.index)
    for table, values in columns[1:]:
        older = meaning(name) == "age" and first.visit_column and not table.visit_column
        if not older and name != table.visit_column:
            rivals = settled.notna() & values.notna() & (settled != values)
            for scan in rivals.index[rivals]:
                ours, theirs = settled[scan], values[scan]
                if (not scanned or scan[0] in scanned) and _disagree(name, ours, theirs):
                    settled[scan] = (
                        f"{UNSETTLED}The {name} of {' ses-'.join(filter(None, scan))} is {ours} in"
                        f" {sources[scan]}, but {theirs} in {table.source}. Correct one of them,"
                        " or rename the column in the table that does not apply."
                    )
        if older or not (first_is_named and first is found[0][0]):
            sources = sources.mask(settled.isna(), table.source)
            settled = settled.fillna(values)
    return settled


def _disagree(name: str, *texts: str) -> bool:
    """Whether two cells say different things, and not one thing in two ways."""
    if any(text.startswith(UNSETTLED) or text.lower() in UNKNOWN - {"none"} for text in texts):
        return False
    try:
        ours, theirs = column(pd.DataFrame({name: texts}), name)
    except InputError:
        return label_key(texts[0]) != label_key(texts[1])
    if isinstance(ours, str) or isinstance(theirs, str):
        return bool(ours != theirs)
    # Ages are often cut to whole years.
    leeway = 1 if meaning(name) == "age" else 0
    return not math.isnan(ours + theirs) and not math.isclose(ours, theirs, abs_tol=leeway)
