"""Find the column of a table that names the subjects' folders, and match its ids to them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.names import label
from bids_ecgcn.inputs.phenotypes.user_tables import find_name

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
    rows, folders = _by_loose_id(table.index), _by_loose_id(map(participant_id, on_disk))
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
