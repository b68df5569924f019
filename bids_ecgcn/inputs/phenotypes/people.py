"""Read one table of people: whose each row is, of which visit, and what its sidecar says."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.inputs.bids.names import label
from bids_ecgcn.inputs.phenotypes.cells import SEXES, age_unit, label_key, without_codes
from bids_ecgcn.inputs.phenotypes.columns import meaning, with_age_unit, with_names_of
from bids_ecgcn.inputs.phenotypes.user_tables import (
    FIRST_COLUMN,
    NoHeader,
    find_name,
    name_key,
    read_sheets,
    read_user_table,
)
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
)
_PREFIX = re.compile(r"^sub ?[-_\u2010-\u2014] ?", re.IGNORECASE)

SESSION = "session_id"
VISIT_NAMES = (SESSION, "session", "ses", "visit", "visit_id", "timepoint", "redcap_event_name")
NO_FILE = "sub-no_filename"  # ABIDE's FILE_ID for everyone who has no files
RUN_NAMES = ("run_id", "run")
SUMMARY_ROWS = {"total", "totals", "grandtotal", "sum", "mean", "average", "median", "sd", "count"}


def participant_id(text: str) -> str:
    return "sub-" + re.sub(r"^(\d+)[.,]0$", r"\1", _PREFIX.sub("", text))


def loose(text: str) -> str:
    """An id without its prefix, leading zeros, case and punctuation."""
    # Punctuation between digits counts: 1-11 is not 11-1.
    own = re.sub(r"(?<!\d)[ _-]|[ _-](?!\d)", "", participant_id(text)[4:].casefold())
    return own.lstrip("0") if own.isdigit() else own


def match_ids(table: pd.DataFrame, on_disk: Iterable[str]) -> pd.DataFrame:
    """Give rows their ids on disk (`sub-X`), where only leading zeros, case or punctuation differ.

    An id changes only if no other id in the table or on disk could be meant.
    """
    rows = _by_loose_id(table.index)
    folders = _by_loose_id(map(participant_id, on_disk))
    unique = [key for key in rows if len(rows[key]) == len(folders.get(key, ())) == 1]
    return table.rename(index={rows[key][0]: folders[key][0] for key in unique})


def id_column(table: pd.DataFrame, path: Path, on_disk: Collection[str]) -> str:
    """The column that plainly holds the folders' names. Rivals that disagree are refused."""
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
    folders = set(map(loose, on_disk))
    return max(names, key=lambda n: (len(folders.intersection(map(loose, ids[n]))), n in prefixed))


def with_file_ids(table: pd.DataFrame, name: str, on_disk: Collection[str]) -> pd.Series:
    """The column of ids. If it names no folder and another names most, those rows take that one's.

    ABIDE's `SUB_ID` is 50003, but its files are named after `FILE_ID`, which is Pitt_0050003.
    """
    ids = table[name]
    folders = {folder[4:]: folder for folder in on_disk if re.search("[A-Za-z]", folder[4:])}
    if not folders or set(map(loose, ids.dropna())) & set(map(loose, on_disk)):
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


def _number(text: str) -> str:
    """What two spellings of one id share, such as `P008` and `sub-08`."""
    return "-".join(each.lstrip("0") for each in re.findall(r"\d+", loose(text))) or loose(text)


def _by_loose_id(ids: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in set(ids):
        groups[loose(name)].append(name)
    return groups


SUMMARY_ROWS |= {"avg", "std", "stdev", "standard", "sem", "min", "max", "range", "n"}
# The whole of a level's description, so that "missing teeth" stays a label.
MEANS_MISSING = re.compile(
    r"(data |value )?(n/?a|missing|unknown|no (data|answer|response)|do ?n[o']t know"
    r"|(refused|declined?|prefer not)( to (answer|say))?"
    r"|not (available|applicable|known|collected|recorded|reported|assessed|answered))"
    r"( data| values?)?\.?",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PeopleTable:
    """A table's rows, indexed by `sub-X`. Only with a visit or a run may a person have several."""

    source: str
    rows: pd.DataFrame
    visit_column: str | None
    has_named_ids: bool = False  # Whether --id-column was found in it


def read_people(path: Path, folders: Collection[str], named: KeyColumns) -> PeopleTable:
    """A workbook's sheets may hold other people, such as a site's, or more of the same people."""
    asked = [FIRST_COLUMN if named.id == "1" else named.id] if named.id else []
    try:
        sheets = read_sheets(path, [*asked, *ID_NAMES], ids_alone=True)
    except NoHeader as error:
        raise NoHeader(f"{error} Or name that column with --id-column.") from error
    if len(sheets) > 1:
        log.info("%s: read the sheets %s.", path.name, listing(sheets))
    rows = pd.DataFrame()
    for title, sheet in sheets.items():
        where = path.with_name(f"{path.name}, sheet {title}") if len(sheets) > 1 else path
        name = find_name(sheet.columns, asked) or id_column(sheet, where, folders)
        sheet = sheet.assign(**{name: with_file_ids(sheet, name, folders)})
        more = _by_id(_described(sheet, path), name, where)
        rows = pd.concat([rows, match_ids(with_names_of(rows, more), rows.index)])
    rows = rows.drop(index=NO_FILE, errors="ignore")
    visit_column = find_name(rows.columns, [named.session] if named.session else [])
    visit_column = visit_column or find_name(rows.columns, VISIT_NAMES)
    if not visit_column and not find_name(rows.columns, RUN_NAMES):
        _check_one_row_each(rows, path)
    has_named_ids = any(find_name(sheet.columns, asked) for sheet in sheets.values())
    rows = _without_hyphens(rows, folders, has_named_ids)
    return PeopleTable(path.name, rows, visit_column, has_named_ids)


def read_sessions(root: Path) -> list[PeopleTable]:
    """All of a data set's `sub-X_sessions.tsv` files as one table, if there are any."""
    tables = {}
    for path in sorted(root.glob("sub-*/sub-*_sessions.tsv")):
        try:
            table = _described(read_user_table(path, VISIT_NAMES), path, root / "sessions.json")
        except NoHeader:
            continue
        except InputError as error:
            log.warning("Not used: %s", error)
            continue
        visit_column = find_name(table.columns, VISIT_NAMES)
        tables[path.parent.name] = table.rename(columns={visit_column: SESSION})
    if not tables:
        return []
    rows = pd.concat(tables).droplevel(1).drop(columns=[ID, "acq_time"], errors="ignore")
    return [PeopleTable("sub-*_sessions.tsv", rows, SESSION)]


def differences(rows: pd.DataFrame) -> pd.DataFrame:
    """(index value that has several rows, column): whether these rows hold different values."""
    keys = rows[rows.index.duplicated(keep=False)].map(label_key, na_action="ignore")
    return keys.groupby(level=list(range(rows.index.nlevels))).nunique() > 1


def _check_one_row_each(rows: pd.DataFrame, path: Path) -> None:
    differs = differences(rows)
    people = differs.index[differs.any(axis=1)]
    names = differs.columns[differs.any()]
    if len(people):
        raise InputError(
            f"{path} lists {listing(people)} more than once, with different {listing(names)}."
            " Keep one row a person, over all sheets, or name the column of visits with"
            " --session-column."
        )


def _by_id(table: pd.DataFrame, name: str, path: Path) -> pd.DataFrame:
    """The rows that describe people, without the notes and summaries among them."""
    ids = table[name]
    table = table.drop(columns=name)
    footer = table[ids.bfill().isna()].fillna("").map(_is_summary).any(axis=1)
    ids = ids.drop(footer.index[footer])
    table = table.drop(footer.index[footer])
    if (nameless := ids.isna() & (table.notna().sum(axis=1) > 1)).any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: {name} is empty; fill it or drop the row."
        )
    note = table.isna().all(axis=1) & ~ids.str.fullmatch(r"\w[\w+.-]*")
    summary = ids.fillna("").map(name_key).isin(SUMMARY_ROWS) & table.isna().any(axis=1)
    keep = ids.notna() & ~note & ~summary
    return table[keep].set_axis(ids[keep].map(participant_id).astype("str"))


def _without_hyphens(rows: pd.DataFrame, folders: Collection[str], named: bool) -> pd.DataFrame:
    """BIDS labels have none, so `S1-1-0001` is `sub-S110001`, unless another id is too."""
    ids = rows.index.unique().to_series()
    bare = "sub-" + ids.str.removeprefix("sub-").str.replace(r"[\W_]", "", regex=True)
    on_disk = set(map(loose, folders))
    fits = bare.map(loose).isin(on_disk) & ~ids.map(loose).isin(on_disk)
    if not named and ids.map(loose).isin(on_disk).any():
        fits &= bare.str.contains("^sub-.*[A-Za-z]")  # Among plain numbers, 1-11 need not be 111.
    return rows.rename(index=bare[fits & ~bare.duplicated(keep=False)].to_dict())


def _is_summary(cell: str) -> bool:
    return not SUMMARY_ROWS.isdisjoint(re.findall("[a-z]+", cell.lower()))


def _described(table: pd.DataFrame, path: Path, *inherited: Path) -> pd.DataFrame:
    """Apply what the JSON sidecar says of missing values, the unit of age and the codes for sex."""
    sidecar = next((p for p in (path.with_suffix(".json"), *inherited) if p.is_file()), None)
    try:
        entries = dict(read_json(sidecar)) if sidecar else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{sidecar} is not a JSON object ({error}); correct it.") from error
    entries = {name_key(name): entry for name, entry in entries.items()}
    texts = pd.Series(pd.unique(table.to_numpy().ravel()), dtype="str").dropna()
    if len(codes := texts[without_codes(texts).isna()]):
        table = table.mask(table.isin(codes.tolist()))
    for name in table.columns:
        if not (entry := _mapping(entries.get(name_key(name)))):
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
