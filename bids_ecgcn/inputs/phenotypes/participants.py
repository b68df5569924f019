"""Gather what is known of each person and visit, from all the tables of a study."""

import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.cells import UNKNOWN, UNSETTLED, label_key
from bids_ecgcn.inputs.phenotypes.columns import column, meaning, with_names_of
from bids_ecgcn.inputs.phenotypes.people import (
    ID,
    RUN_NAMES,
    SESSION,
    VISIT_NAMES,
    PeopleTable,
    differences,
    loose,
    match_ids,
    read_people,
    read_sessions,
)
from bids_ecgcn.inputs.phenotypes.user_tables import ENDS, find_name
from bids_ecgcn.settings.common import KeyColumns

NO_SESSION = ""


Scanned = Mapping[str, Collection[str]]  # Each subject's folder, and its sessions that are used
USUAL_NAMES = KeyColumns()

log = logging.getLogger(__name__)


def at_scans(table: PeopleTable, scans: pd.MultiIndex, sessions: Collection[str]) -> pd.DataFrame:
    """The table's values for each (person, session) of `scans`.

    `sessions` are the labels of all the data set's session folders, whether used or not.
    """
    people = scans.get_level_values(0)
    labels = scans.get_level_values(1)
    rows = table.rows
    if table.visit_column is None:
        return joined(rows).reindex(people).set_axis(scans)
    visits = rows[table.visit_column].map(lambda text: _folder(text, sessions), "ignore")
    visits = visits.fillna(NO_SESSION).astype("str")
    by_visit = joined(rows.set_index(visits.rename("visit of the row"), append=True))
    of_person = joined(rows, quiet=True).reindex(people).set_axis(scans)
    undated = by_visit.reindex(pd.MultiIndex.from_product([people, [NO_SESSION]])).set_axis(scans)
    values = by_visit.reindex(scans).fillna(undated)

    # What never changes, and was asked of nobody at this visit, was written down once for all.
    asked = rows.notna().groupby(visits.to_numpy()).any().reindex(labels, fill_value=False)
    once = ~asked.set_axis(scans) & ~differences(rows).any()
    once[[name for name in rows if meaning(str(name)) == "sex"]] = True
    once[table.visit_column] = False
    values = values.fillna(of_person.where(once))
    values[labels == NO_SESSION] = of_person[labels == NO_SESSION]

    rowless = scans[(labels != NO_SESSION) & ~scans.isin(by_visit.index) & people.isin(rows.index)]
    stray = visits[~visits.isin([*sessions, NO_SESSION])]
    if len(stray) and sessions:
        log.warning("%s: no session folder is named %s.", table.source, listing(stray.unique()))
    if len(rowless):
        names = (f"{person} ses-{session}" for person, session in rowless)
        log.warning("%s has no row for %s.", table.source, listing(names))
    reasons = _may_be_misnamed(table, rowless, stray).reindex(scans)
    if not sessions:
        reasons[:] = [
            f"{UNSETTLED}{table.source} gives {person} different values at different visits, and"
            " no session folder tells which was scanned. Keep only the scanned visit's row."
            for person in people
        ]
    recorded = rows.notna().groupby(level=0).any().reindex(people, fill_value=False)
    return values.mask(values.isna() & recorded.set_axis(scans), reasons, axis=0).astype("str")


def joined(rows: pd.DataFrame, quiet: bool = False) -> pd.DataFrame:
    """One row for each index value. Where its rows differ, age is their mean and the rest NaN."""
    if rows.index.is_unique:
        return rows
    levels = list(range(rows.index.nlevels))
    one = rows.groupby(level=levels).first()
    differs = differences(rows).reindex(one.index, fill_value=False)
    one = one.mask(differs)
    lost = []
    for name in differs.columns[differs.any()]:
        if meaning(name) == "age":
            with suppress(InputError):
                years = column(rows[[name]], name).groupby(level=levels).mean().dropna()
                one[name] = one[name].fillna(years.map("{:.6f} years".format))
        elif not find_name([name], (*VISIT_NAMES, *RUN_NAMES)):
            lost.append(name)
    if lost and not quiet:
        log.warning(
            "%s count as missing where a person's rows differ; --session-label picks a row.",
            listing(lost),
        )
    return one


def pooled(visits: pd.DataFrame) -> pd.DataFrame:
    """A row per person from a row per (person, session)."""
    rows = visits.droplevel(1)
    if rows.index.is_unique:
        return rows
    reasons = rows.where(rows.apply(lambda values: values.str.startswith(UNSETTLED)))
    rows = rows.mask(reasons.notna())
    one = joined(rows)
    # What changes between others' visits may have changed at a visit that has no value.
    for name in rows.columns[differences(rows).any()]:
        if meaning(name) != "age":
            one[name] = one[name].mask(rows[name].isna().groupby(level=0).any())
    return reasons.groupby(level=0).first().fillna(one)


def _folder(visit: str, sessions: Collection[str]) -> str:
    """The session folder's label that `visit` means, or else `visit` as it is."""
    label = re.sub("(?i)^ses[-_ ]", "", visit)
    alike = [session for session in sessions if loose(session) == loose(label)]
    return alike[0] if len(alike) == 1 else label


def _may_be_misnamed(table: PeopleTable, rowless: pd.MultiIndex, stray: pd.Series) -> pd.Series:
    """Why a scan without a row has no values, if its person has a row that matches no folder."""
    theirs = stray.groupby(level=0).agg(lambda visits: listing(visits.unique()))
    reasons = [
        f"{UNSETTLED}{table.source} has no row for {person} ses-{session}, and that person's visit"
        f" {theirs[person]} matches no session folder. In the column {table.visit_column}, name"
        " each scanned visit as its folder is named, or add its row."
        if person in theirs
        else None
        for person, session in rowless
    ]
    return pd.Series(reasons, rowless, dtype="str")


class NoParticipants(InputError):
    """No table describes the participants."""


def read_participants(
    input_dir: Path,
    participants_file: Path | None = None,
    scanned: Scanned | None = None,
    named: KeyColumns = USUAL_NAMES,
) -> pd.DataFrame:
    """A row per person, indexed by `sub-X`. Cells are text or NaN; read them with `column`.

    The participants table says who is in, and other tables add columns. `scanned` tells which
    column holds the ids, and which of a person's rows apply.
    """
    visits = _gather(input_dir, participants_file, scanned or {}, named)
    if visits.columns.empty:
        raise NoParticipants(
            f"No participants.tsv with more than ids in {input_dir} or a raw data set around it"
            " (fMRIPrep writes none). Give one with --participants-file."
        )
    table = pooled(visits)
    table.attrs = visits.attrs
    return table


def read_visits(
    input_dir: Path,
    participants_file: Path | None,
    scanned: Scanned,
    named: KeyColumns = USUAL_NAMES,
) -> pd.DataFrame:
    """Like `read_participants`, with a row per scanned (`sub-X`, session label).

    The column `session_id` holds the label too. A person without sessions has the label "".
    """
    visits = _gather(input_dir, participants_file, scanned, named)
    visits = visits[visits.index.isin(list(scanned), level=ID)]
    visits = visits.drop(columns=[name for name in visits if meaning(str(name)) == "session"])
    labels = visits.index.get_level_values(1)
    return visits.assign(**{SESSION: labels.where(labels != NO_SESSION)})


def read_one_table(path: Path, scanned: Scanned, named: KeyColumns) -> pd.DataFrame:
    """A row per scanned (`sub-X`, session label) from this table alone."""
    table = read_people(path, scanned, named)
    table = replace(table, rows=match_ids(table.rows, scanned))
    scans = [(person, each) for person, own in scanned.items() for each in own or [NO_SESSION]]
    sessions = {session for own in scanned.values() for session in own}
    rows = at_scans(table, pd.MultiIndex.from_tuples(sorted(scans)), sessions)
    return rows.drop(columns=[table.visit_column], errors="ignore")


def table_roots(input_dir: Path) -> list[Path]:
    """The input folder, and the raw data set whose derivatives/ holds it."""
    around = [
        folder.parent
        for path in (input_dir.absolute(), input_dir.resolve())
        for folder in (path, *path.parents[:3])
        if folder.name == "derivatives"
    ]
    return [input_dir, *around[:1]]


def _gather(
    input_dir: Path, participants_file: Path | None, scanned: Scanned, named: KeyColumns
) -> pd.DataFrame:
    """A row per (person, session) of everyone who is in, whether scanned or not."""
    roots = table_roots(input_dir)
    paths = [participants_file] if participants_file else list(_participants_files(roots))
    tables = [read_people(path, scanned, named) for path in paths[:1]]
    if tables and len(tables[0].rows.columns):  # Beside it, other formats are copies of it.
        paths[1:] = [path for path in paths if path.parent != paths[0].parent][:1]
    tables = _named_alike([*tables, *_side_tables(paths[1:], roots, scanned, named)], scanned)
    _check_named(tables, named)
    main = tables[0] if paths else None
    listed = [table.rows.index for table in ([main] if main else tables)]
    people = sorted(set().union(*listed) if tables else scanned)
    scans = pd.MultiIndex.from_tuples(
        [(p, session) for p in people for session in sorted(scanned.get(p) or [NO_SESSION])],
        names=[ID, "session"],
    )
    sessions = {session for used in scanned.values() for session in used}
    if any(table.visit_column for table in tables):
        sessions |= {path.name[4:] for root in roots for path in root.glob("sub-*/ses-*/")}
    versions: dict[str, dict[PeopleTable, pd.Series]] = {}
    for table in tables:
        for name, values in at_scans(table, scans, sessions).items():
            versions.setdefault(str(name), {})[table] = values
    merged = pd.DataFrame({n: _settled(n, v, main, scanned) for n, v in versions.items()}, scans)
    own = [tuple(table.rows.columns) for table in tables[: len(paths)]]
    merged.attrs = {
        "source": tables[0].source if len(tables) == 1 else "The phenotypes",
        "own": next(filter(None, own), ()),
    }
    return merged


def _participants_files(roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        paths = [root / f"participants.{extension}" for extension in ENDS]
        yield from [path for path in paths if path.exists() or path.is_symlink()]


def _side_tables(
    paths: list[Path], roots: list[Path], scanned: Scanned, named: KeyColumns
) -> Iterator[PeopleTable]:
    """One that describes no people does not stop the analysis."""
    for root in roots:
        paths = paths + sorted(p for end in ENDS for p in root.glob(f"phenotype/[!.~]*.{end}"))
    for path in paths:
        try:
            table = read_people(path, scanned, named)
        except InputError as error:
            log.warning("Not used: %s", error)
        else:
            yield replace(table, source=f"{path.parent.name}/{path.name}")
    for root in roots:
        yield from read_sessions(root)


def _named_alike(tables: list[PeopleTable], scanned: Scanned) -> list[PeopleTable]:
    """Ids spelled as the folders are, and else ids and columns as in the earliest table."""
    ids = pd.Index([], dtype="str")
    names = pd.Index([], dtype="str")
    renamed = []
    for table in tables:
        rows = with_names_of(pd.DataFrame(columns=names), table.rows)
        rows = match_ids(match_ids(rows, scanned), ids)
        visit_column = table.visit_column and find_name(rows.columns, [table.visit_column])
        renamed.append(replace(table, rows=rows, visit_column=visit_column))
        ids = ids.union(rows.index.unique())
        names = names.union(rows.columns, sort=False)
    return renamed


def _check_named(tables: list[PeopleTable], named: KeyColumns) -> None:
    if named.id and not any(table.has_named_ids for table in tables):
        raise InputError(f"No table has the column {named.id!r}; check --id-column.")
    visit_columns = [table.visit_column for table in tables if table.visit_column]
    if named.session and not find_name(visit_columns, [named.session]):
        raise InputError(f"No table has the column {named.session!r}; check --session-column.")


def _settled(
    name: str, versions: dict[PeopleTable, pd.Series], main: PeopleTable | None, scanned: Scanned
) -> pd.Series:
    """One column, from all the tables that have it. What the `main` table lacks stays missing."""
    by_visit = {table: values for table, values in versions.items() if table.visit_column}
    if meaning(name) == "age" and 0 < len(by_visit) < len(versions):
        # Age at a visit does not contradict age at enrolment.
        undated = {table: values for table, values in versions.items() if table not in by_visit}
        at_visit = _settled(name, by_visit, main, scanned)
        return at_visit.fillna(_settled(name, undated, main, scanned))
    (first, settled), *others = versions.items()
    sources = dict.fromkeys(settled.dropna().index, first.source) if others else {}
    for table, values in others:
        rivals = settled.notna() & values.notna() & (settled != values)
        for scan in rivals.index[rivals] if name != table.visit_column else ():
            ours = settled[scan]
            theirs = values[scan]
            if (not scanned or scan[0] in scanned) and _disagree(name, ours, theirs):
                settled[scan] = (
                    f"{UNSETTLED}The {name} of {' ses-'.join(filter(None, scan))} is {ours} in"
                    f" {sources[scan]}, but {theirs} in {table.source}. Correct one of them, or"
                    " rename the column in the table that does not apply."
                )
        if first is not main:
            sources = dict.fromkeys(values.dropna().index, table.source) | sources
            settled = settled.fillna(values)
    return settled


@lru_cache(1024)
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
