"""The anatomy of parcellated input: a table's rows, joined to the columns of the series."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import COLUMN, Array, Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases.names import image_entities
from bids_ecgcn.inputs.atlases.parcellation import LabelVolume, with_centroids
from bids_ecgcn.inputs.atlases.tables import checked, completed_from_names, read_regions
from bids_ecgcn.inputs.phenotypes.user_tables import name_key

BACKGROUND = ("background", "none", "unknown", "unlabeled", "unlabelled", "medialwall", "")
# Where XCP-D's versions and BIDS put an atlas's files
PLACES = (
    *("*", "atlas-*/*", "tpl-*/*"),
    *(f"{top}/{below}*" for top in ("atlases", "sourcedata/atlases") for below in ("", "*/")),
)
log = logging.getLogger(__name__)


def undescribed(atlas: str, columns: Sequence[str]) -> Atlas:
    """All that the series' own header says."""
    return Atlas(atlas, completed_from_names(Atlas.of(atlas, columns).regions))


def described_by(path: Path, atlas: str, columns: Sequence[str]) -> Atlas:
    """The rows of a table for the `columns`, in their order."""
    numbers = _numbers(columns)
    table = read_regions(path, numbers)
    if "index" in table:
        table = table[(table["index"] > 0) | ~table["name"].map(_is_background)]
    rows = _by_name(table, columns)
    if rows is None:
        rows = _by_number(path, table, columns, numbers)
    if "index" not in table:
        table.insert(0, "index", range(1, len(table) + 1))
    regions = checked(path, table.iloc[rows])
    if regions["name"].tolist() != list(columns):
        regions[COLUMN] = list(columns)
    return Atlas(atlas, regions)


def from_dataset(root: Path, atlas: str, columns: Sequence[str]) -> Atlas:
    """By the data set's own `dseg.tsv`. Nobody asked for it, so a misfit stops nothing."""
    paths = _files_of(root, atlas, "dseg.tsv") or list(root.glob("dseg.tsv"))
    try:
        found = [described_by(path, atlas, columns) for path in paths]
        if any(not each.regions.equals(found[0].regions) for each in found):
            raise InputError(f"{listing(path.name for path in paths)} describe them differently.")
    except InputError as error:
        log.warning("The regions of %s are not named; give --regions. %s", atlas, error)
        found = []
    return _placed(root, found[0]) if found else undescribed(atlas, columns)


def assign_files(files: Sequence[Path], atlases: Sequence[str]) -> dict[str, Path]:
    """Each atlas's file of `--regions`: by the atlas in its name, and the rest in order."""
    named: dict[str, Path] = {}
    for path in files:
        words = {name_key(word) for word in re.split(r"[-_. ]", path.name)}
        fitting = [a for a in atlases if name_key(a) in words or a in _atlas_names(path)]
        if len(fitting) == 1:
            named.setdefault(fitting[0], path)
    rest = [path for path in files if path not in named.values()]
    waiting = [atlas for atlas in atlases if atlas not in named]
    if rest and len(rest) != len(waiting):
        raise InputError(
            f"--regions takes one file for each atlas ({listing(atlases)}), in that order or with "
            f"the atlas in its name, and has no place for {listing(path.name for path in rest)}."
        )
    return named | dict(zip(waiting, rest, strict=False))


def _is_background(name: object) -> bool:
    return not isinstance(name, str) or name_key(name) in BACKGROUND


def _numbers(columns: Sequence[str]) -> Array | None:
    """Of columns such as 7, #2001 or ROI_007."""
    parts = pd.Series(columns, dtype="str").str.extract(r"^(\D*)(\d{1,9})(?:\.0)?$")
    if parts[1].isna().any() or parts[0].nunique() > 1:
        return None
    numbers = parts[1].astype(int)
    return numbers.to_numpy() if numbers.is_unique else None


def _by_name(table: pd.DataFrame, columns: Sequence[str]) -> Array | None:
    for key in (str, name_key):
        names = table["name"].map(key, na_action="ignore")
        wanted = pd.Index([key(column) for column in columns])
        rows = pd.Series(range(len(table)), names.to_numpy())[names.isin(wanted).to_numpy()]
        if wanted.is_unique and rows.index.is_unique and len(rows) == len(wanted):
            return rows[wanted].to_numpy()
    return None


def _by_number(
    path: Path, table: pd.DataFrame, columns: Sequence[str], numbers: Array | None
) -> Array:
    """Numbers are labels if the table has them all. Otherwise they may count the columns."""
    if numbers is None:
        unknown = [column for column in columns if column not in set(table["name"])] or columns
        raise InputError(
            f"{path} has no single row named {listing(unknown, 3)}, as the series' columns are. "
            "Its name column must hold each of their headers once."
        )
    labels = table["index"] if "index" in table else pd.Series([], dtype=int)
    if len(twice := labels[labels.duplicated()]):
        raise InputError(f"{path} lists the label {listing(twice)} more than once; keep one row.")
    rows = pd.Index(labels).get_indexer(numbers)
    first = numbers.min()
    counting = first <= 1 and numbers.max() - first == len(numbers) - 1
    if (rows >= 0).all():
        # ABIDE's #1 is a label. A plain 1 may be the reader's own count of a file with no header.
        if counting and len(labels) > len(numbers) and not columns[0].startswith("#"):
            raise InputError(
                f"{path} lists {len(labels)} regions, but the series have {len(numbers)} columns "
                "that may be merely counted. Keep only those regions' rows."
            )
        return rows
    if not counting:
        absent = listing(numbers[rows < 0], 3)
        raise InputError(f"{path} has no row with the index {absent}, which the series have.")
    if len(table) != len(numbers):
        raise InputError(
            f"{path} lists {len(table)} regions, but the series have {len(numbers)} numbered "
            "columns that are not its labels. Give it one row for each column."
        )
    if not labels.is_monotonic_increasing:
        raise InputError(
            f"The series' columns are merely counted, and {path} is not sorted by its labels, so "
            f"either order could be theirs. Number its rows as the columns are, from {first}."
        )
    log.info("The series' columns are matched to the rows of %s in order.", path.name)
    return numbers - first


def _atlas_names(path: Path) -> set[str]:
    entities = image_entities(path)
    name = "".join(entities.get(key, "") for key in ("atlas", "seg", "scale"))
    return {name, name + entities.get("desc", "")}


def _files_of(root: Path, atlas: str, ending: str) -> list[Path]:
    paths = [path for place in PLACES for path in sorted(root.glob(f"{place}_{ending}"))]
    return [path for path in paths if atlas in _atlas_names(path)]


def _placed(root: Path, atlas: Atlas) -> Atlas:
    """XCP-D's tables have no coordinates, but its label images do."""
    images = [p for p in _files_of(root, atlas.name, "dseg.nii*") if "MNI152" in p.name]
    if "x" in atlas.regions or not images:
        return atlas
    try:
        volume = LabelVolume.read(images[0])
    except InputError as error:
        log.warning("The regions of %s have no coordinates. %s", atlas.name, error)
        return atlas
    regions = atlas.regions.sort_values("index")
    painted = np.unique(volume.labels)
    if regions["index"].iloc[0] == 0 or painted[-1] > regions["index"].iloc[-1]:
        return atlas  # The table counts in another way than the image.
    return Atlas(atlas.name, with_centroids(regions, volume).sort_index())
