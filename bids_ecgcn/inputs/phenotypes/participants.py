"""Gather what is known of each person: the participants table, phenotype/ and sessions tables."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.inputs.phenotypes.cells import SEXES, age_unit, label_key
from bids_ecgcn.inputs.phenotypes.columns import (
    column,
    has_column,
    meaning,
    with_age_unit,
    with_names_of,
)
from bids_ecgcn.inputs.phenotypes.ids import (
    ID,
    ID_NAMES,
    id_column,
    loose,
    match_ids,
    participant_id,
)
from bids_ecgcn.inputs.phenotypes.user_tables import (
    ENDS,
    NoHeader,
    find_name,
    name_key,
    read_sheets,
    read_user_table,
)

__all__ = ["NoParticipants", "column", "has_column", "match_ids", "read_participants"]

VISIT_NAMES = (
    "session_id",
    "session",
    "ses",
    "visit",
    "visit_id",
    "timepoint",
    "redcap_event_name",
)
SESSION_NAMES = (*VISIT_NAMES, "run_id", "run")
SUMMARY_ROWS = {"total", "totals", "grandtotal", "sum", "mean", "average", "median", "sd", "count"}
SUMMARY_ROWS |= {"avg", "std", "stdev", "standard", "sem", "min", "max", "range", "n"}

Scanned = Mapping[str, Collection[str]]  # Each subject's folder, and its sessions that are used
log = logging.getLogger(__name__)


class NoParticipants(InputError):
    """No table describes the participants."""


def read_participants(
    input_dir: Path, participants_file: Path | None = None, scanned: Scanned | None = None
) -> pd.DataFrame:
    """A row per person, indexed by `sub-X`. Cells are text or NaN; read them with `column`.

    The participants table comes first. Other tables add people, columns and missing cells.
    `scanned` tells which column holds the ids, and which of a person's rows apply.
    """
    roots, scanned = table_roots(input_dir), scanned or {}
    paths = [participants_file] if participants_file else list(_participants_files(roots))
    tables = [_read_people(path, scanned) for path in paths[:1]]
    if paths and not participants_file:
        tables += _readable(paths[1:], scanned)
    for root in roots:
        side = sorted(p for end in ENDS for p in root.glob(f"phenotype/[!.~]*.{end}"))
        tables += [*_readable(side, scanned), *_sessions(root, scanned)]
    if not tables:
        raise NoParticipants(
            f"No participants.tsv with more than ids in {input_dir} or a raw data set around it"
            " (fMRIPrep writes none). Give one with --participants-file."
        )
    merged = tables[0]
    for table in tables[1:]:
        merged = _merge(merged, table)
    merged = merged.sort_index().rename_axis(ID)
    merged.attrs = {"source": paths[0].name if len(paths) == len(tables) == 1 else "The phenotypes"}
    merged.attrs["own"] = tuple(tables[0].columns) if paths else ()
    return match_ids(merged, scanned)


def table_roots(input_dir: Path) -> list[Path]:
    """The input folder, and the raw data set whose derivatives/ holds it."""
    around = [
        folder.parent
        for path in (input_dir.absolute(), input_dir.resolve())
        for folder in (path, *path.parents[:3])
        if folder.name == "derivatives"
    ]
    return [input_dir, *around[:1]]


def _participants_files(roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        paths = [root / f"participants.{extension}" for extension in ENDS]
        present = [path for path in paths if path.exists() or path.is_symlink()]
        yield from [path for path in present if not _lists_only_ids(path)][:1]


def _lists_only_ids(path: Path) -> bool:
    """Many data sets have such a table, and keep the rest in phenotype/."""
    try:
        with path.open("rb") as file:
            return file.readline(100).strip() == ID.encode()
    except OSError:
        return False


def _readable(paths: Iterable[Path], scanned: Scanned) -> Iterator[pd.DataFrame]:
    """A side table that describes no people does not stop the analysis."""
    for path in paths:
        try:
            yield _read_people(path, scanned)
        except InputError as error:
            log.warning("Not used: %s", error)


def _read_people(path: Path, scanned: Scanned) -> pd.DataFrame:
    """A workbook's sheets may hold other people, such as a site's, or more of the same people."""
    sheets = read_sheets(path, ID_NAMES)
    if len(sheets) > 1:
        log.info("%s: read the sheets %s.", path.name, listing(sheets))
    table = pd.DataFrame()
    for title, sheet in sheets.items():
        where = path.with_name(f"{path.name}, sheet {title}") if len(sheets) > 1 else path
        people = _by_id(_described(sheet, path), where, scanned)
        table = pd.concat([table, _named_as(table, people)]) if len(table) else people
    repeats = find_name(table.columns, SESSION_NAMES) is not None
    return _one_row_each(table, path, repeats, scanned)


def _by_id(table: pd.DataFrame, path: Path, scanned: Scanned) -> pd.DataFrame:
    """The rows that describe people, without the notes and summaries among them."""
    name = id_column(table, path, scanned)
    ids, table = table[name], table.drop(columns=name)
    footer = table[ids.bfill().isna()].fillna("").map(_is_summary).any(axis=1)
    ids, table = ids.drop(footer.index[footer]), table.drop(footer.index[footer])
    if (nameless := ids.isna() & (table.notna().sum(axis=1) > 1)).any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: {name} is empty; fill it or drop the row."
        )
    note = table.isna().all(axis=1) & ~ids.str.fullmatch(r"\w[\w+.-]*")
    summary = ids.fillna("").map(name_key).isin(SUMMARY_ROWS) & table.isna().any(axis=1)
    keep = ids.notna() & ~note & ~summary
    return table[keep].set_axis(ids[keep].map(participant_id).astype("str"))


def _is_summary(cell: str) -> bool:
    return not SUMMARY_ROWS.isdisjoint(re.findall("[a-z]+", cell.lower()))


def _sessions(root: Path, scanned: Scanned) -> list[pd.DataFrame]:
    tables = {}
    for path in sorted(root.glob("sub-*/sub-*_sessions.tsv")):
        try:
            table = read_user_table(path, SESSION_NAMES)
        except NoHeader:
            continue
        except InputError as error:
            log.warning("Not used: %s", error)
            continue
        tables[path.parent.name] = _described(table, path, root / "sessions.json")
    if not tables:
        return []
    rows = pd.concat(tables).droplevel(1).drop(columns=[ID, "acq_time"], errors="ignore")
    return [_one_row_each(rows, root / "sub-*/*_sessions.tsv", True, scanned)]


def _described(table: pd.DataFrame, path: Path, *inherited: Path) -> pd.DataFrame:
    """Apply what the JSON sidecar says of the unit of age and the codes for sex."""
    sidecar = next((p for p in (path.with_suffix(".json"), *inherited) if p.is_file()), None)
    if sidecar is None:
        return table
    try:
        entries = dict(read_json(sidecar))
    except (ValueError, TypeError) as error:
        raise InputError(f"{sidecar} is not a JSON object ({error}); correct it.") from error
    for name in table.columns:
        entry = entries.get(find_name(entries, [name]) or "")
        if not isinstance(entry, dict):
            continue
        if meaning(name) == "age":
            table[name] = with_age_unit(table[name], age_unit(str(entry.get("Units"))))
        if meaning(name) == "sex" and isinstance(levels := entry.get("Levels"), dict):
            texts = {
                k: v.get("Description") if isinstance(v, dict) else v for k, v in levels.items()
            }
            table[name] = table[name].replace(
                {code: text for code, text in texts.items() if str(text).lower() in SEXES}
            )
    return table


def _one_row_each(table: pd.DataFrame, path: Path, repeats: bool, scanned: Scanned) -> pd.DataFrame:
    """Join a person's rows. With `repeats` (a row per session), those of scanned sessions count.

    Where these differ, age is their mean, as the scans are pooled, and other values are dropped.
    """
    if table.index.is_unique:
        return table
    if repeats:
        table = _at_scans(table, scanned)
    differs = _differences(table)
    people, names = differs.index[differs.any(axis=1)], differs.columns[differs.any()]
    if len(people) and not repeats:
        raise InputError(
            f"{path} lists {listing(people)} more than once, with different {listing(names)}."
            " Keep one row a person, over all sheets, or add a session_id column."
        )
    joined = table.groupby(level=0).first()
    joined = joined.mask(differs.reindex(joined.index, fill_value=False))
    for name in [name for name in names if meaning(name) == "age"]:
        with suppress(InputError):
            years = column(table[[name]], name).groupby(level=0).mean().dropna()
            joined[name] = joined[name].fillna(years.map("{:.6f} years".format))
            names = names.drop(name)
    if varying := [name for name in names if not find_name([name], SESSION_NAMES)]:
        log.warning(
            "%s: %s count as missing where a person's rows differ; --session-label picks a row.",
            *(path, listing(varying)),
        )
    return joined.drop(columns=[name for name in names if joined[name].isna().all()])


def _differences(table: pd.DataFrame) -> pd.DataFrame:
    """(person with several rows, column): whether the rows differ."""
    keys = table[table.index.duplicated(keep=False)].map(label_key, na_action="ignore")
    return keys.groupby(level=0).nunique() > 1


def _at_scans(table: pd.DataFrame, scanned: Scanned) -> pd.DataFrame:
    """Blank what changes between sessions, in the rows of sessions that are not used."""
    if not (name := find_name(table.columns, VISIT_NAMES)):
        return table
    used = [set(map(loose, scanned.get(person, ()))) for person in match_ids(table, scanned).index]
    labels = table[name].str.replace("(?i)^ses[-_ ]", "", regex=True).map(loose, "ignore")
    rows = list(zip(labels, used, strict=True))
    if not any(label in own for label, own in rows):
        return table  # It names its sessions otherwise than the folders do.
    unused = [bool(own) and pd.notna(label) and label not in own for label, own in rows]
    table = table.copy()
    table.loc[unused, _differences(table).any()] = None
    return table


def _named_as(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """The second table, with the first's spelling of ids and columns."""
    return match_ids(with_names_of(first, second), first.index)


def _merge(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Add the second table's people, columns and values where the first has none."""
    second = _named_as(first, second)
    names = [*first.columns, *second.columns.difference(first.columns, sort=False)]
    return first.combine_first(second)[names].astype("str")
