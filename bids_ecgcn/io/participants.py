"""Gather what is known of each person: the participants table, phenotype/ and sessions tables."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from bids_ecgcn.errors import InputError, listing
from bids_ecgcn.io.cells import PER_YEAR, SEXES, label_key
from bids_ecgcn.io.columns import column, has_column, meaning, with_age_unit
from bids_ecgcn.io.tables import read_json
from bids_ecgcn.io.user_tables import ENDS, NoHeader, find_name, name_key, read_user_table

__all__ = ["NoParticipants", "column", "has_column", "match_ids", "read_participants"]

ID = "participant_id"
ID_NAMES = (
    *(ID, "participant", "participant_label", "bids_id", "subject_id", "subject", "sub_id"),
    *("subj_id", "subj", "sub", "src_subject_id", "subjectkey", "patient_id", "id"),
    *("participants", "subjects", "subject_number", "subject_code", "participant_code", "pid"),
)
SESSION_NAMES = ("session_id", "session", "ses", "visit", "visit_id", "timepoint", "run_id", "run")
SUMMARY_ROWS = {"total", "totals", "grandtotal", "sum", "mean", "average", "median", "sd", "count"}
log = logging.getLogger(__name__)


class NoParticipants(InputError):
    """No table describes the participants."""


def read_participants(input_dir: Path, participants_file: Path | None = None) -> pd.DataFrame:
    """A row per person, indexed by `sub-X`. Cells are text or NaN; read them with `column`.

    The participants table comes first. Other tables add people, columns and missing cells.
    """
    roots = _roots(input_dir)
    paths = [participants_file] if participants_file else list(_participants_files(roots))
    tables = [_read_people(path) for path in paths[:1]]
    if paths and not participants_file:
        tables += _readable(paths[1:])
    for root in roots:
        tables += _readable(sorted(p for end in ENDS for p in root.glob(f"phenotype/[!.~]*.{end}")))
        tables += _sessions(root)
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
    return merged


def match_ids(table: pd.DataFrame, on_disk: Iterable[str]) -> pd.DataFrame:
    """Give rows their ids on disk (`sub-X`), where only leading zeros, case or punctuation differ.

    An id changes only if no other id in the table or on disk could be meant.
    """
    rows, folders = _by_loose_id(table.index), _by_loose_id(set(map(_participant_id, on_disk)))
    unique = [key for key in rows if len(rows[key]) == len(folders.get(key, ())) == 1]
    return table.rename(index={rows[key][0]: folders[key][0] for key in unique})


def _by_loose_id(ids: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in ids:
        # Punctuation between digits counts: 1-11 is not 11-1.
        label = re.sub(r"(?<!\d)[ _-]|[ _-](?!\d)", "", name.removeprefix("sub-").casefold())
        groups[label.lstrip("0") if label.isdigit() else label].append(name)
    return groups


def _participant_id(text: str) -> str:
    label = re.sub(r"^sub ?[-_\u2010-\u2014] ?", "", text, flags=re.IGNORECASE)
    return "sub-" + re.sub(r"^(\d+)[.,]0$", r"\1", label)


def _roots(input_dir: Path) -> list[Path]:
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


def _readable(paths: Iterable[Path]) -> Iterator[pd.DataFrame]:
    """A side table that describes no people does not stop the analysis."""
    for path in paths:
        try:
            yield _read_people(path)
        except InputError as error:
            log.warning("Not used: %s", error)


def _read_people(path: Path) -> pd.DataFrame:
    table = _described(read_user_table(path, ID_NAMES), path)
    name = find_name(table.columns, ID_NAMES)
    ids, table = table[name], table.drop(columns=name)
    # Under the header there may be a row of units or descriptions, which has no id and no number.
    if pd.isna(ids.iloc[0]) and not table.iloc[0].str.fullmatch(r"[\d.,]+").any():
        ids, table = ids.iloc[1:], table.iloc[1:]
    if (nameless := ids.isna() & (table.notna().sum(axis=1) > 1)).any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: {name} is empty; fill it or drop the row."
        )
    note = table.isna().all(axis=1) & ~ids.str.fullmatch(r"\w[\w+.-]*")
    summary = ids.fillna("").map(name_key).isin(SUMMARY_ROWS) & table.isna().any(axis=1)
    keep = ids.notna() & ~note & ~summary
    table = table[keep].set_axis(ids[keep].map(_participant_id).astype("str"))
    return _one_row_each(table, path, repeats=find_name(table.columns, SESSION_NAMES) is not None)


def _sessions(root: Path) -> list[pd.DataFrame]:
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
    return [_one_row_each(rows, root / "sub-*/*_sessions.tsv", repeats=True)]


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
            units = [
                w for w in re.findall("[a-z]+", str(entry.get("Units")).lower()) if w in PER_YEAR
            ]
            table[name] = with_age_unit(table[name], units[0] if units else "")
        if meaning(name) == "sex" and isinstance(levels := entry.get("Levels"), dict):
            texts = {
                k: v.get("Description") if isinstance(v, dict) else v for k, v in levels.items()
            }
            table[name] = table[name].replace(
                {code: text for code, text in texts.items() if str(text).lower() in SEXES}
            )
    return table


def _one_row_each(table: pd.DataFrame, path: Path, repeats: bool) -> pd.DataFrame:
    """Join a person's rows. With `repeats` (a row per session), values that differ are dropped."""
    if table.index.is_unique:
        return table
    keys = table[table.index.duplicated(keep=False)].map(label_key, na_action="ignore")
    differs = keys.groupby(level=0).nunique() > 1
    people, names = differs.index[differs.any(axis=1)], differs.columns[differs.any()]
    if len(people) and not repeats:
        raise InputError(
            f"{path} lists {listing(people)} more than once, with different {listing(names)}."
            " Keep one row a person."
        )
    if varying := [name for name in names if not find_name([name], SESSION_NAMES)]:
        log.warning("%s: %s count as missing where a person's rows differ.", path, listing(varying))
    joined = table.groupby(level=0).first()
    joined = joined.mask(differs.reindex(joined.index, fill_value=False))
    return joined.drop(columns=[name for name in names if joined[name].isna().all()])


def _merge(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Add the second table's people, columns and values where the first has none."""
    second = match_ids(second, first.index)
    # "Age" and "age" are one column. Synonyms are not, since their units or codes may differ.
    own = {name_key(name): name for name in first.columns}
    second = second.rename(columns=lambda name: own.get(name_key(name), name))
    second = second.loc[:, ~second.columns.duplicated()]
    names = [*first.columns, *second.columns.difference(first.columns, sort=False)]
    return first.combine_first(second)[names].astype("str")
