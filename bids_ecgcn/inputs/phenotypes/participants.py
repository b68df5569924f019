"""Join all of a study's tables of people into one, with a row for each person or scan.

The tables are participants.tsv, those in phenotype/ and each sub-X_sessions.tsv. There are three
steps:

1. `read_people` finds a table's column of ids, and applies its JSON sidecar.
2. `_at_scans` aligns its rows with the scans, which are indexed by (`sub-X`, session label).
3. `_merged_column` joins the tables, column by column.

Cells stay text. Where the tables disagree, or do not tell which row is a scan's, the cell is a
`Conflict`. `columns.column` reads the result.
"""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.names import label
from bids_ecgcn.inputs.phenotypes.columns import (
    SEXES,
    UNKNOWN,
    Conflict,
    age_unit,
    column,
    conflicts_in,
    label_key,
    meaning,
    name_key,
    with_age_unit,
    with_names_of,
    without_codes,
)
from bids_ecgcn.inputs.phenotypes.user_tables import (
    ENDS,
    FIRST_COLUMN,
    NoHeader,
    find_name,
    read_sheets,
    read_user_table,
)
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.settings.common import KeyColumns

ID = "participant_id"
ID_NAMES = (
    *(ID, "participant", "participant_label", "bids_id", "subject_id", "subject", "sub_id"),
    *("subj_id", "subj", "sub", "src_subject_id", "subjectkey", "patient_id", "id"),
    *("participants", "subjects", "pid", "subject_label", "bids_name", "bids"),
    *(
        f"{who}_{what}"
        for who in ("participant", "subject", "subj", "sub", "patient", "record", "scan", "mri")
        for what in ("id", "no", "nr", "num", "number", "code")
    ),
    "study_id",
    # FreeSurfer's asegstats2table and aparcstats2table head their ids with what was measured.
    *("measure:volume", "measure:mean"),
    *(
        f"{side}.{atlas}.{measure}"
        for side in ("lh", "rh")
        for atlas in ("aparc", "aparc.a2009s", "aparc.DKTatlas")
        for measure in ("thickness", "area", "volume", "meancurv")
    ),
)
_PREFIX = re.compile(r"^sub ?[-_\u2010-\u2014] ?", re.IGNORECASE)

SESSION = "session_id"
VISIT_NAMES = (SESSION, "session", "ses", "visit", "visit_id", "timepoint", "redcap_event_name")
NO_FILE = "sub-no_filename"  # ABIDE's FILE_ID for everyone who has no files
RUN_NAMES = ("run_id", "run")
SUMMARY_ROWS = frozenset(
    {"total", "totals", "grandtotal", "sum", "mean", "average", "median", "sd", "count"}
    | {"avg", "std", "stdev", "standard", "sem", "min", "max", "range", "n"}
)
# It must match a level's whole description, so that "missing teeth" stays a label.
MEANS_MISSING = re.compile(
    r"(data |value )?(n/?a|missing|unknown|no (data|answer|response)|do ?n[o']t know"
    r"|(refused|declined?|prefer not)( to (answer|say))?"
    r"|not (available|applicable|known|collected|recorded|reported|assessed|answered))"
    r"( data| values?)?\.?",
    re.IGNORECASE,
)
NO_SESSION = ""
NO_UNITS = UNKNOWN | {"", "n/a", "arbitrary", "unitless", "dimensionless", "a.u.", "1"}

Scanned = Mapping[str, Collection[str]]  # Each subject's folder, and its sessions that are used
USUAL_NAMES = KeyColumns()

log = logging.getLogger(__name__)


class NoParticipants(InputError):
    """No table describes the participants."""


@dataclass(frozen=True, eq=False)
class PeopleTable:
    """A table's rows, indexed by `sub-X`. Only with a visit or a run may a person have several."""

    source: str
    rows: pd.DataFrame
    visit_column: str | None
    has_named_ids: bool = False  # Whether --id-column was found in it
    units: Mapping[str, str] = field(default_factory=dict)  # By each column's `name_key`


def read_participants(
    input_dir: Path,
    participants_file: Path | None = None,
    scanned: Scanned | None = None,
    named: KeyColumns = USUAL_NAMES,
    other_visits: Collection[str] = (),
) -> pd.DataFrame:
    """A row per person, indexed by `sub-X`. Cells are text or NaN; read them with `column`.

    The participants table says who is in, and other tables add columns. `scanned` tells which
    column holds the ids, and which of a person's rows apply. `other_visits` are no misnamed
    sessions, though they may have no folder.
    """
    visits = _gather(input_dir, participants_file, scanned or {}, named, other_visits=other_visits)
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
    """Like `read_participants`, with a row per (`sub-X`, session label), scanned or not.

    A visit without a scan has a row if a table lists it, and others were scanned in that session.
    The column `session_id` holds the label too. A person without sessions has the label "".
    """
    visits = _gather(input_dir, participants_file, scanned, named, unscanned_visits=True)
    visits = visits.drop(columns=[name for name in visits if meaning(str(name)) == "session"])
    labels = visits.index.get_level_values(1)
    return visits.assign(**{SESSION: labels.where(labels != NO_SESSION)})


def read_listed_visits(
    input_dir: Path,
    participants_file: Path | None,
    scanned: Scanned,
    named: KeyColumns,
    spellings: Collection[str],
) -> pd.DataFrame:
    """A row per (`sub-X`, visit) that any table lists, even if nobody was scanned at that visit.

    It has only what was recorded at the visit: no cell comes from another visit, or from a table
    without visits. A visit is spelt as in `spellings`, where one of those fits.
    """
    by_table = {}
    for table in _read_tables(input_dir, participants_file, scanned, named)[0]:
        if table.visit_column:
            visits = table.rows[table.visit_column].map(
                lambda v: session_named(v, spellings), "ignore"
            )
            rows = table.rows.set_index(visits.rename("visit of the row"), append=True)
            rows = rows[visits.notna().to_numpy()].drop(columns=table.visit_column)
            by_table[table] = _one_row_each(rows, quiet=True)
    listed = sorted({visit for rows in by_table.values() for visit in rows.index})
    index = pd.MultiIndex.from_tuples(listed, names=[ID, "session"])
    versions: dict[str, dict[PeopleTable, pd.Series]] = defaultdict(dict)
    for table, rows in by_table.items():
        for name, values in rows.reindex(index).items():
            versions[str(name)][table] = values
    columns = {name: _merged_column(name, own, None, scanned) for name, own in versions.items()}
    return pd.DataFrame(columns, index)


def varies_by_visit(table: pd.DataFrame, name: str) -> bool:
    """Whether the tables give someone other values of a column at other visits. Age aside."""
    return name in table.attrs.get("varying", ()) and meaning(name) != "age"


def read_one_table(path: Path, scanned: Scanned, named: KeyColumns) -> pd.DataFrame:
    """A row per scanned (`sub-X`, session label) from this table alone."""
    table = read_people(path, scanned, named)
    table = replace(table, rows=match_ids(table.rows, scanned))
    rows = _at_scans(table, _scan_index(sorted(scanned), scanned), set().union(*scanned.values()))
    return rows.drop(columns=[table.visit_column], errors="ignore")


def pooled(visits: pd.DataFrame) -> pd.DataFrame:
    """A row per person from a row per (person, session). A conflict at any visit stays one."""
    rows = visits.droplevel(1)
    if rows.index.is_unique:
        return rows
    conflicts = {name: conflicts_in(rows[name]) for name in rows.columns[rows.dtypes == "object"]}
    for name in conflicts:
        rows[name] = rows[name].mask(rows[name].isin(conflicts[name])).astype("str")
    one = _one_row_each(rows)
    # A column that changes between other people's visits may have changed at a visit with a gap.
    for name in rows.columns[_differences(rows).any()]:
        if meaning(name) != "age":
            one[name] = one[name].mask(rows[name].isna().groupby(level=0).any())
    for name, own in conflicts.items():
        first = own.groupby(level=0).first().reindex(one.index)
        one[name] = first.where(first.notna(), one[name])
    return one


def table_roots(input_dir: Path) -> list[Path]:
    """The input folder, and the raw data set whose derivatives/ holds it."""
    around = [
        folder.parent
        for path in (input_dir.absolute(), input_dir.resolve())
        for folder in (path, *path.parents[:3])
        if folder.name == "derivatives"
    ]
    return [input_dir, *around[:1]]


def match_ids(table: pd.DataFrame, on_disk: Iterable[str]) -> pd.DataFrame:
    """Give rows their ids on disk (`sub-X`), where only leading zeros, case or punctuation differ.

    An id changes only if no other id in the table or on disk could be meant.
    """
    rows = _by_loose_id(table.index)
    folders = _by_loose_id(map(participant_id, on_disk))
    unique = [key for key in rows if len(rows[key]) == len(folders.get(key, ())) == 1]
    return table.rename(index={rows[key][0]: folders[key][0] for key in unique})


def _read_tables(
    input_dir: Path, participants_file: Path | None, scanned: Scanned, named: KeyColumns
) -> tuple[list[PeopleTable], list[Path]]:
    """All of the study's tables, and the paths of the participants tables, which come first."""
    roots = table_roots(input_dir)
    usual = [root / f"participants.{end}" for root in roots for end in ENDS]
    paths = [participants_file] if participants_file else list(filter(os.path.lexists, usual))
    tables = [read_people(path, scanned, named) for path in paths[:1]]
    if tables and len(tables[0].rows.columns):  # Other formats in its folder are its copies.
        paths[1:] = [path for path in paths if path.parent != paths[0].parent][:1]
    tables = _named_alike([*tables, *_side_tables(paths[1:], roots, scanned, named)], scanned)
    _check_named(tables, named)
    return tables, paths


def _gather(
    input_dir: Path,
    participants_file: Path | None,
    scanned: Scanned,
    named: KeyColumns,
    unscanned_visits: bool = False,
    other_visits: Collection[str] = (),
) -> pd.DataFrame:
    """A row per (person, session) of everyone who is in, whether scanned or not."""
    roots = table_roots(input_dir)
    tables, paths = _read_tables(input_dir, participants_file, scanned, named)
    main = tables[0] if paths else None
    listed = [table.rows.index for table in ([main] if main else tables)]
    people = sorted(set().union(*listed) if tables else scanned)
    visits = _with_listed_visits(scanned, tables) if unscanned_visits else scanned
    scans = _scan_index(people, visits).set_names([ID, "session"])
    sessions = set(other_visits).union(*scanned.values())
    differences = [_differences(table.rows).any() for table in tables if table.visit_column]
    if differences:
        sessions |= {path.name[4:] for root in roots for path in root.glob("sub-*/ses-*/")}
    versions: dict[str, dict[PeopleTable, pd.Series]] = {}
    for table in tables:
        for name, values in _at_scans(table, scans, sessions).items():
            versions.setdefault(str(name), {})[table] = values
    columns = {name: _merged_column(name, own, main, scanned) for name, own in versions.items()}
    merged = pd.DataFrame(columns, scans)
    if unscanned_visits:  # They are only accounted for, so a conflict there must stop nothing.
        unscanned = ~scans.isin(_scan_index(scanned, scanned))
        for name in merged.columns[merged.dtypes == "object"]:
            conflicts = scans.isin(conflicts_in(merged[name]).index)
            merged[name] = merged[name].mask(unscanned & conflicts)
    own = [tuple(table.rows.columns) for table in tables[: len(paths)]]
    merged.attrs = {
        "source": tables[0].source if len(tables) == 1 else "The phenotypes",
        "own": next(filter(None, own), ()),
        "varying": tuple(name for each in differences for name in each.index[each]),
        "units": {key: unit for table in tables[::-1] for key, unit in table.units.items()},
    }
    return merged


def _with_listed_visits(scanned: Scanned, tables: list[PeopleTable]) -> Scanned:
    """Add each visit that a table lists, in a session that is used for anyone."""
    used = set().union(*scanned.values())
    visits = {person: set(own) for person, own in scanned.items()}
    for table in tables:
        if table.visit_column is None:
            continue
        labels = table.rows[table.visit_column].map(
            lambda text: session_named(text, used), "ignore"
        )
        for person, session in labels[labels.isin(used)].items():
            # Someone on disk who has no usable session is left out once, as a person.
            if person not in scanned or scanned[str(person)]:
                visits.setdefault(str(person), set()).add(session)
    return visits


def _side_tables(
    paths: list[Path], roots: list[Path], scanned: Scanned, named: KeyColumns
) -> Iterator[PeopleTable]:
    """The tables besides the main one. One that cannot be read is skipped with a warning."""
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
        yield from _read_sessions(root)


def _named_alike(tables: list[PeopleTable], scanned: Scanned) -> list[PeopleTable]:
    """Spell ids as the folders do, and other ids and columns as the earliest table does."""
    ids = pd.Index([], dtype="str")
    names = pd.Index([], dtype="str")
    renamed = []
    for table in tables:
        rows = with_names_of(names, table.rows)
        rows = match_ids(match_ids(rows, scanned), ids)
        visit_column = table.visit_column and find_name(rows.columns, [table.visit_column])
        renamed.append(replace(table, rows=rows, visit_column=visit_column))
        ids = ids.union(rows.index.unique())
        names = names.union(rows.columns, sort=False)
    return renamed


def _check_named(tables: list[PeopleTable], named: KeyColumns) -> None:
    found = named.id_in_features or any(table.has_named_ids for table in tables)
    if named.id and not found:
        raise InputError(f"No table has the column {named.id!r}; check --id-column.")
    visit_columns = [table.visit_column for table in tables if table.visit_column]
    if named.session and not find_name(visit_columns, [named.session]):
        raise InputError(f"No table has the column {named.session!r}; check --session-column.")


def _scan_index(people: Iterable[str], scanned: Scanned) -> pd.MultiIndex:
    """(person, session label), with the label "" for a person without sessions."""
    scans: list[tuple[str, str]] = []
    for person in people:
        scans += [(person, session) for session in sorted(scanned.get(person) or [NO_SESSION])]
    return pd.MultiIndex.from_tuples(scans, names=[None, None])


def read_people(path: Path, folders: Collection[str], named: KeyColumns) -> PeopleTable:
    """Read one file. Its sheets are stacked: they hold other people, or more of the same."""
    asked = [named.id] if named.id else []
    if named.id == "1":
        asked = [FIRST_COLUMN]
    try:
        sheets = read_sheets(path, [*asked, *ID_NAMES], ids_alone=True)
    except NoHeader as error:
        raise NoHeader(f"{error} Or name that column with --id-column.") from error
    if len(sheets) > 1:
        log.info("%s: read the sheets %s.", path.name, listing(sheets))
    entries = _sidecar(path)
    rows = pd.DataFrame()
    for title, sheet in sheets.items():
        where = path.with_name(f"{path.name}, sheet {title}") if len(sheets) > 1 else path
        name = find_name(sheet.columns, asked) or _id_column(sheet, where, folders)
        sheet = sheet.assign(**{name: _with_file_ids(sheet, name, folders)})
        more = _by_id(_described(sheet, entries), name, where)
        rows = pd.concat([rows, match_ids(with_names_of(rows.columns, more), rows.index)])
    rows = rows.drop(index=NO_FILE, errors="ignore")
    visit_column = find_name(rows.columns, [named.session] if named.session else [])
    visit_column = visit_column or find_name(rows.columns, VISIT_NAMES)
    if not visit_column and not find_name(rows.columns, RUN_NAMES):
        _check_one_row_each(rows, path)
    has_named_ids = any(find_name(sheet.columns, asked) for sheet in sheets.values())
    rows = _without_hyphens(rows, folders, has_named_ids)
    return PeopleTable(path.name, rows, visit_column, has_named_ids, _units(entries))


def _read_sessions(root: Path) -> list[PeopleTable]:
    """All of a data set's `sub-X_sessions.tsv` files as one table, if there are any."""
    tables = {}
    units: dict[str, str] = {}
    for path in sorted(root.glob("sub-*/sub-*_sessions.tsv")):
        try:
            entries = _sidecar(path, root / "sessions.json")
            table = _described(read_user_table(path, VISIT_NAMES), entries)
        except NoHeader:
            continue
        except InputError as error:
            log.warning("Not used: %s", error)
            continue
        units |= _units(entries)
        visit_column = find_name(table.columns, VISIT_NAMES)
        tables[path.parent.name] = table.rename(columns={visit_column: SESSION})
    if not tables:
        return []
    rows = pd.concat(tables).droplevel(1).drop(columns=[ID, "acq_time"], errors="ignore")
    return [PeopleTable("sub-*_sessions.tsv", rows, SESSION, units=units)]


def _id_column(table: pd.DataFrame, path: Path, on_disk: Collection[str]) -> str:
    """The column that holds the subjects' ids. Candidates that disagree are refused.

    A candidate has a usual name, or values that start with `sub-`. Those that vary, match a
    folder, and have both the name and the prefix are preferred, in that order.
    """
    named = [name for name in table if find_name([name], ID_NAMES)]
    prefixed = [name for name in table if _has_prefixes(table[name].dropna().head(20))]
    if ID in prefixed:
        return ID
    ids = {name: table[name].dropna() for name in dict.fromkeys([*named, *prefixed])}
    numbers = {name: values.map(_number) for name, values in ids.items()}
    wanted = set(map(_number, on_disk))
    names = [name for name in ids if ids[name].nunique() > 1] or list(ids)
    names = [name for name in names if wanted.intersection(numbers[name])] or names
    names = [name for name in names if name in named and name in prefixed] or names
    if ID in names and set(names).isdisjoint(prefixed):
        return ID
    differs = pd.DataFrame({name: numbers[name] for name in names}).nunique(axis=1) > 1
    if differs.any():
        row = differs.idxmax()
        raise InputError(
            f"{path}: the columns {listing(names)} could each name the sub-* folders, but row {row}"
            f" has {listing(table.loc[row, names].dropna())}. Name the right one with --id-column."
        )
    folders = set(map(loose_id, on_disk))
    return max(
        names, key=lambda n: (len(folders.intersection(map(loose_id, ids[n]))), n in prefixed)
    )


def _with_file_ids(table: pd.DataFrame, name: str, on_disk: Collection[str]) -> pd.Series:
    """The column of ids. If it names no folder and another names most, those rows take that one's.

    ABIDE's `SUB_ID` is 50003, but its files are named after `FILE_ID`, which is Pitt_0050003.
    """
    ids = table[name]
    folders = {folder[4:]: folder for folder in on_disk if re.search("[A-Za-z]", folder[4:])}
    if not folders or set(map(loose_id, ids.dropna())) & set(map(loose_id, on_disk)):
        return ids
    for _, cells in table.drop(columns=name).items():
        own = cells.dropna().map(label).map(folders).dropna()
        # The same number in both shows that they are two names of one person.
        pairs = zip(own, ids[own.index].fillna("?"), strict=True)
        if own.nunique() > len(on_disk) / 2 and all(a.endswith(label(b)) for a, b in pairs):
            return ids.mask(ids.index.isin(own.index), own)
    return ids


def _has_prefixes(cells: pd.Series) -> bool:
    prefixed = [text for text in cells if _PREFIX.match(text) and "/" not in text]
    return len(prefixed) > len(cells) / 2


def _by_id(table: pd.DataFrame, name: str, path: Path) -> pd.DataFrame:
    """The rows that describe people, without the notes and summaries among them."""
    ids = table[name]
    table = table.drop(columns=name)
    footer = table[ids.bfill().isna()].fillna("").map(_is_summary).any(axis=1)
    ids = ids.drop(footer.index[footer])
    table = table.drop(footer.index[footer])
    nameless = ids.isna() & (table.notna().sum(axis=1) > 1)
    if nameless.any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: {name} is empty; fill it or drop the row."
        )
    note = table.isna().all(axis=1) & ~ids.str.fullmatch(r"\w[\w+.-]*")
    summary = ids.fillna("").map(name_key).isin(SUMMARY_ROWS) & table.isna().any(axis=1)
    keep = ids.notna() & ~note & ~summary
    return table[keep].set_axis(ids[keep].map(participant_id).astype("str"))


def _is_summary(cell: str) -> bool:
    return not SUMMARY_ROWS.isdisjoint(re.findall("[a-z]+", cell.lower()))


def _without_hyphens(rows: pd.DataFrame, folders: Collection[str], named: bool) -> pd.DataFrame:
    """Drop the punctuation from ids whose folder has none: `S1-1-0001` is `sub-S110001`.

    An id stays as it is if another would become the same.
    """
    ids = rows.index.unique().to_series()
    bare = "sub-" + ids.str.removeprefix("sub-").str.replace(r"[\W_]", "", regex=True)
    on_disk = set(map(loose_id, folders))
    fits = bare.map(loose_id).isin(on_disk) & ~ids.map(loose_id).isin(on_disk)
    if not named and ids.map(loose_id).isin(on_disk).any():
        fits &= bare.str.contains("^sub-.*[A-Za-z]")  # Among plain numbers, 1-11 need not be 111.
    return rows.rename(index=bare[fits & ~bare.duplicated(keep=False)].to_dict())


def _check_one_row_each(rows: pd.DataFrame, path: Path) -> None:
    differs = _differences(rows)
    people = differs.index[differs.any(axis=1)]
    names = differs.columns[differs.any()]
    if len(people):
        raise InputError(
            f"{path} lists {listing(people)} more than once, with different {listing(names)}."
            " Keep one row a person, over all sheets, or name the column of visits with"
            " --session-column."
        )


def participant_id(text: str) -> str:
    return "sub-" + re.sub(r"^(\d+)[.,]0$", r"\1", _PREFIX.sub("", text))


def loose_id(text: str) -> str:
    """An id without its prefix, leading zeros, case and punctuation."""
    # Punctuation between digits counts: 1-11 is not 11-1.
    own = re.sub(r"(?<!\d)[ _-]|[ _-](?!\d)", "", participant_id(text)[4:].casefold())
    return own.lstrip("0") if own.isdigit() else own


def _by_loose_id(ids: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in set(ids):
        groups[loose_id(name)].append(name)
    return groups


def _number(text: str) -> str:
    """What two spellings of one id share, such as `P008` and `sub-08`."""
    loose = loose_id(text)
    return "-".join(each.lstrip("0") for each in re.findall(r"\d+", loose)) or loose


def _sidecar(path: Path, *inherited: Path) -> dict[str, Any]:
    """The entries of a table's JSON sidecar, by each column's `name_key`."""
    sidecar = next((p for p in (path.with_suffix(".json"), *inherited) if p.is_file()), None)
    entries = read_object(sidecar) if sidecar else {}
    return {name_key(name): entry for name, entry in entries.items()}


def _units(entries: Mapping[str, Any]) -> dict[str, str]:
    stated = {key: _mapping(entry).get("Units") for key, entry in entries.items()}
    texts = {key: " ".join(unit.split()) for key, unit in stated.items() if isinstance(unit, str)}
    return {key: unit for key, unit in texts.items() if unit.lower() not in NO_UNITS}


def _described(table: pd.DataFrame, entries: Mapping[str, Any]) -> pd.DataFrame:
    """Apply what the JSON sidecar says of missing values, the unit of age and the codes for sex."""
    texts = pd.Series(pd.unique(table.to_numpy().ravel()), dtype="str").dropna()
    codes = texts[without_codes(texts).isna()]
    if len(codes):
        table = table.mask(table.isin(codes.tolist()))
    for name in table.columns:
        entry = _mapping(entries.get(name_key(name)))
        if not entry:
            continue
        values = without_codes(table[name], _missing_codes(entry))
        if meaning(name) == "age":
            values = with_age_unit(values, age_unit(str(entry.get("Units"))))
        if meaning(name) == "sex":
            sexes = {code: text for code, text in _levels(entry).items() if text.lower() in SEXES}
            values = values.map(label_key, "ignore").map(sexes).astype("str").fillna(values)
        table[name] = values
    return table


def _levels(entry: dict[str, Any]) -> dict[str, str]:
    """BIDS gives a level's description as text, or in an object."""
    return {
        label_key(code): str(_mapping(level).get("Description", level)).strip()
        for code, level in _mapping(entry.get("Levels")).items()
    }


def _missing_codes(entry: dict[str, Any]) -> list[str]:
    """Levels that are described as missing, and MissingValues, which Neurobagel annotates."""
    codes = [code for code, text in _levels(entry).items() if MEANS_MISSING.fullmatch(text)]
    for key, listed in (entry | _mapping(entry.get("Annotations"))).items():
        if name_key(key) in ("missingvalues", "missingvalue"):
            codes += map(str, listed if isinstance(listed, list) else [listed])
    return codes


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _at_scans(table: PeopleTable, scans: pd.MultiIndex, sessions: Collection[str]) -> pd.DataFrame:
    """The table's cells for each (person, session) of `scans`.

    `sessions` are the labels of all the data set's session folders, whether used or not.
    """
    people = scans.get_level_values(0)
    labels = scans.get_level_values(1)
    rows = table.rows
    if table.visit_column is None:
        return _one_row_each(rows).reindex(people).set_axis(scans)
    visits = rows[table.visit_column].map(lambda text: session_named(text, sessions), "ignore")
    visits = visits.fillna(NO_SESSION).astype("str")
    by_visit = _one_row_each(rows.set_index(visits.rename("visit of the row"), append=True))
    of_person = _one_row_each(rows, quiet=True).reindex(people).set_axis(scans)
    undated = by_visit.reindex(pd.MultiIndex.from_product([people, [NO_SESSION]])).set_axis(scans)
    values = by_visit.reindex(scans).fillna(undated)

    # A column that is constant within people, and empty for everyone at this visit, was recorded
    # once for the whole study. So it holds at this visit too, as sex always does.
    asked = rows.notna().groupby(visits.to_numpy()).any().reindex(labels, fill_value=False)
    once = ~asked.set_axis(scans) & ~_differences(rows).any()
    once[[name for name in rows if meaning(str(name)) == "sex"]] = True
    once[table.visit_column] = False
    values = values.fillna(of_person.where(once))
    values[labels == NO_SESSION] = of_person[labels == NO_SESSION]
    values = values.astype("str")

    rowless = scans[(labels != NO_SESSION) & ~scans.isin(by_visit.index) & people.isin(rows.index)]
    stray = visits[~visits.isin([*sessions, NO_SESSION])]
    if len(stray) and sessions:
        log.warning("%s: no session folder is named %s.", table.source, listing(stray.unique()))
    if len(rowless):
        names = (f"{person} ses-{session}" for person, session in rowless)
        log.warning("%s has no row for %s.", table.source, listing(names))
    if sessions:
        conflicts = _misnamed_visits(table, rowless, stray).reindex(scans)
    else:
        conflicts = _unknown_visits(table, scans)

    # A gap is a conflict only in a column where another of the person's rows has a value.
    recorded = rows.notna().groupby(level=0).any().reindex(people, fill_value=False)
    gaps = values.isna() & recorded.set_axis(scans)
    for name in values.columns[gaps[conflicts.notna()].any()]:
        values[name] = values[name].astype(object).mask(gaps[name], conflicts)
    return values


def session_named(visit: str, sessions: Collection[str]) -> str:
    """The session folder's label that `visit` means, or else `visit` as it is."""
    label = re.sub("(?i)^ses[-_ ]", "", visit)
    alike = [session for session in sessions if loose_id(session) == loose_id(label)]
    return alike[0] if len(alike) == 1 else label


def _misnamed_visits(table: PeopleTable, rowless: pd.MultiIndex, stray: pd.Series) -> pd.Series:
    """A `Conflict` for each scan without a row whose person has a row that matches no folder."""
    theirs = stray.groupby(level=0).agg(lambda visits: listing(visits.unique()))
    scans = rowless[rowless.isin(theirs.index, level=0)]
    conflicts = [
        Conflict(
            f"{table.source} has no row for {person} ses-{session}, and that person's visit"
            f" {theirs[person]} matches no session folder. In the column {table.visit_column}, name"
            " each scanned visit as its folder is named, or add its row."
        )
        for person, session in scans
    ]
    return pd.Series(conflicts, scans, dtype=object)


def _unknown_visits(table: PeopleTable, scans: pd.MultiIndex) -> pd.Series:
    """A `Conflict` for each scan of a data set that has visits but no session folders."""
    conflicts = [
        Conflict(
            f"{table.source} gives {person} different values at different visits, and"
            " no session folder tells which was scanned. Keep only the scanned visit's row."
        )
        for person, _ in scans
    ]
    return pd.Series(conflicts, scans, dtype=object)


def _one_row_each(rows: pd.DataFrame, quiet: bool = False) -> pd.DataFrame:
    """One row for each index value. Where its rows differ, age is their mean and the rest NaN."""
    if rows.index.is_unique:
        return rows
    levels = list(range(rows.index.nlevels))
    one = rows.groupby(level=levels).first()
    differs = _differences(rows).reindex(one.index, fill_value=False)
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


def _differences(rows: pd.DataFrame) -> pd.DataFrame:
    """(person or scan, column): whether its rows differ. Only those with several are listed."""
    keys = rows[rows.index.duplicated(keep=False)].map(label_key, na_action="ignore")
    return keys.groupby(level=list(range(rows.index.nlevels))).nunique() > 1


def _merged_column(
    name: str, versions: dict[PeopleTable, pd.Series], main: PeopleTable | None, scanned: Scanned
) -> pd.Series:
    """One column, from all the tables that have it. What the `main` table lacks stays missing."""
    by_visit = {table: values for table, values in versions.items() if table.visit_column}
    if meaning(name) == "age" and 0 < len(by_visit) < len(versions):
        # Age at a visit does not contradict age at enrolment.
        undated = {table: values for table, values in versions.items() if table not in by_visit}
        at_visit = _merged_column(name, by_visit, main, scanned)
        return _filled(at_visit, _merged_column(name, undated, main, scanned))
    first, *others = versions
    merged = versions[first]
    sources = dict.fromkeys(merged.dropna().index, first.source) if others else {}
    for table in others:
        values = versions[table]
        rivals = merged.notna() & values.notna() & (merged != values) & (name != table.visit_column)
        for scan in rivals.index[rivals]:
            ours = merged[scan]
            theirs = values[scan]
            if (not scanned or scan[0] in scanned) and _disagree(name, ours, theirs):
                merged = merged.astype(object)
                merged[scan] = Conflict(
                    f"The {name} of {' ses-'.join(filter(None, scan))} is {ours} in"
                    f" {sources[scan]}, but {theirs} in {table.source}. Correct one of them, or"
                    " rename the column in the table that does not apply."
                )
        if first is not main:
            sources = dict.fromkeys(values.dropna().index, table.source) | sources
            merged = _filled(merged, values)
    return merged


def _filled(cells: pd.Series, more: pd.Series) -> pd.Series:
    """Fill the gaps in `cells` from `more`, which may hold conflicts."""
    if more.dtype == object:
        cells = cells.astype(object)
    return cells.fillna(more)


@lru_cache(1024)
def _disagree(name: str, one: str | Conflict, other: str | Conflict) -> bool:
    """Whether two cells say different things, and not one thing in two ways."""
    if isinstance(one, Conflict) or isinstance(other, Conflict):
        return False
    if {one.lower(), other.lower()} & (UNKNOWN - {"none"}):
        return False
    try:
        ours, theirs = column(pd.DataFrame({name: [one, other]}), name)
    except InputError:
        return label_key(one) != label_key(other)
    if isinstance(ours, str) or isinstance(theirs, str):
        return bool(ours != theirs)
    # Ages are often cut to whole years.
    leeway = 1 if meaning(name) == "age" else 0
    return not math.isnan(ours + theirs) and not math.isclose(ours, theirs, abs_tol=leeway)
