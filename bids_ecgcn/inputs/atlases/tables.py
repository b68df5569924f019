"""Read the user's tables of regions: beside a label image, or for the columns of regional series.

`Custom` is the atlas of a label image and its table. For parcellated input, `described_by` matches
a table's rows to the series' columns, by name or else by number, and `from_dataset` finds that
table in the input. Both give `Atlas.regions`.
"""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import COLUMN, Array, Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases.parcellation import (
    NLIN6,
    LabelVolume,
    Parcellation,
    digest,
    with_centroids,
)
from bids_ecgcn.inputs.phenotypes.columns import categories, name_key, numbers, parse_number
from bids_ecgcn.inputs.phenotypes.user_tables import (
    ENDS,
    NoHeader,
    find_name,
    read_rows,
    read_user_table,
)
from bids_ecgcn.inputs.sources import MAX_REGIONS, read_object

INDEX_NAMES = (
    *("index", "id", "roi_id", "roi_index", "label_id", "value", "number", "label", "roi"),
    *("label_value", "voxel_value", "intensity", "label_index", "label_number", "code"),
    *("roi_label", "roi_number", "region_id", "parcel_id"),
)
NAME_NAMES = ("name", "region", "region_name", "roi_name", "label_name", "label", "roi", "parcel")
NETWORK_NAMES = ("network", "network_name", "network_label", "community", "community_yeo")
COLUMNS = ("index", "name", "network", "hemisphere", "x", "y", "z")
AXES = ("{}", "mni_{}", "{}_mni", "{}_mm", "centroid_{}", "{}_coord", "coord_{}")
SIDES = {"l": "L", "lh": "L", "left": "L", "r": "R", "rh": "R", "right": "R"}
# A network of Yeo et al. (2011), where CBIG's names have it: 17Networks_LH_VisCent_Striate
_NETWORK = (
    r"(?:^|_)[LR]H_"
    r"((?:Vis(?:Cent|Peri)?|SomMot|DorsAttn|SalVentAttn|Limbic|Cont|Default|TempPar)[ABC]?)(?:_|$)"
)
_SIDE = r"(?i)(?:^|[-_. ])(lh?|rh?|left|right)(?=$|[-_. ])"
BACKGROUND = ("background", "none", "unknown", "unlabeled", "unlabelled", "medialwall", "")
# Where XCP-D's versions and BIDS put an atlas's files
PLACES = (
    *("*", "atlas-*/*", "tpl-*/*"),
    *(f"{top}/{below}*" for top in ("atlases", "sourcedata/atlases") for below in ("", "*/")),
)

log = logging.getLogger(__name__)


def read_regions(path: Path, in_image: Array | None = None) -> pd.DataFrame:
    """`name` and whatever else of `Atlas.regions` the file has, by its row numbers.

    `in_image` holds a label image's values, which tell one column of numbers from another.
    """
    table = _read(path)
    if table.shape[1] > 1:  # A line with one cell is a note, unless it is a label with no name.
        table = table[table.notna().sum(axis=1).gt(1) | table.iloc[:, 0].str.fullmatch(r"\d+")]
    index = _index_column(path, table, in_image)
    name = find_name([column for column in table if column != index], NAME_NAMES)
    if name is None:
        raise InputError(
            f"{path} needs the columns index and name; it has {listing(table.columns)}."
        )
    regions = pd.DataFrame({"name": table[name]})
    if index:
        labels = [_label(path, row, text) for row, text in table[index].fillna("").items()]
        regions.insert(0, "index", labels)
    network = find_name(table.columns, NETWORK_NAMES)
    if network:
        regions["network"] = categories(table[network])
    side = find_name(table.columns, ("hemisphere", "hemi"))
    if side:
        regions["hemisphere"] = table[side].str.lower().map(SIDES)
    regions = regions.assign(**_coordinates(path, table))
    return regions.drop_duplicates() if index else regions


def checked(path: Path, regions: pd.DataFrame) -> pd.DataFrame:
    """The regions, once each is known to have one label, with repeated names made unique."""
    nameless = regions["name"].isna()
    if nameless.any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: the region has no name (n/a is none); give it one."
        )
    _check_unique(path, regions["index"])
    if not 2 <= len(regions) <= MAX_REGIONS:
        raise InputError(f"{path} lists {len(regions)} regions; 2 to {MAX_REGIONS} are supported.")
    return completed_from_names(_with_unique_names(regions.reset_index(drop=True)))


def completed_from_names(regions: pd.DataFrame) -> pd.DataFrame:
    """Add the networks and hemispheres that names spell out, where no column gives them."""
    names = regions["name"].astype("str")
    found = {}
    networks = names.str.extract(_NETWORK)[0]
    if "network" not in regions and networks.notna().any():
        found["network"] = networks
    sides = names.str.extract(_SIDE)[0].str.lower().map(SIDES)
    if "hemisphere" not in regions and sides.nunique() == 2:  # R_1 and R_2 are merely regions.
        found["hemisphere"] = sides
    completed = regions.assign(**found)
    return completed[[name for name in COLUMNS if name in completed]]


class Custom(Parcellation):
    """The user's own label image, with its table beside it. Its name states its space."""

    def __init__(self, path: Path) -> None:
        self.volume = LabelVolume.read(path)
        stem = image_stem(path)
        entities = image_entities(path)
        name = custom_name(path)
        table = _table_beside(path, stem)
        in_image = np.unique(self.volume.labels[self.volume.labels > 0])
        regions = read_regions(table, in_image)
        if "index" not in regions:
            raise InputError(f"{table} needs the columns index and name; it has no index.")
        regions = checked(table, regions[regions["index"] > 0].sort_values("index"))
        _check_labels(path, table, in_image, regions)
        self.atlas = Atlas(name, with_centroids(regions, self.volume))
        fsl = NLIN6 if re.search("FSL_?MNI152", stem) else None
        named = re.search(r"MNI152NLin(6|2009[abc])(Asym|Sym)", stem)
        self.space = entities.get("space") or entities.get("tpl") or (named[0] if named else fsl)
        if self.space and "cohort" in entities:
            self.space += f"+{entities['cohort']}"
        self.description = _description(path, stem, entities.get("atlas", name))
        self.fingerprint = digest(regions, self.volume)


def undescribed(atlas: str, columns: Sequence[str]) -> Atlas:
    """The atlas of series that have no table, from the names of their columns alone."""
    return Atlas(atlas, completed_from_names(Atlas.of(atlas, columns).regions))


def completed_by(atlas: Atlas, stated: Atlas) -> Atlas:
    """Add what the series' own file says of the same regions, where no table has said it."""
    implied = undescribed(atlas.name, atlas.columns).regions
    regions = atlas.regions.copy()
    for name in stated.regions.columns.drop(["index", "name"]):
        if name not in regions or (name in implied and regions[name].equals(implied[name])):
            regions[name] = stated.regions[name]
    return Atlas(atlas.name, regions[[name for name in (*COLUMNS, COLUMN) if name in regions]])


def described_by(path: Path, atlas: str, columns: Sequence[str]) -> Atlas:
    """The atlas of the table's rows that match the series' `columns`, in the columns' order."""
    numbers = header_numbers(columns)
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
    """The atlas as the data set's own `dseg.tsv` describes it. A mismatch is only a warning."""
    paths = _files_of(root, atlas, "dseg.tsv") or list(root.glob("dseg.tsv"))
    try:
        found = [described_by(path, atlas, columns) for path in paths]
        if any(not each.regions.equals(found[0].regions) for each in found):
            raise InputError(f"{listing(path.name for path in paths)} describe them differently.")
    except InputError as error:
        log.warning("The regions of %s are not named; give --regions. %s", atlas, error)
        found = []
    return _with_coordinates(root, found[0]) if found else undescribed(atlas, columns)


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


def image_stem(path: Path) -> str:
    return re.sub(r"\.(nii|mgz|mgh|img|hdr)(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def image_entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9+]+)", image_stem(path)))


def custom_name(path: Path) -> str:
    entities = image_entities(path)
    name = "".join(entities.get(key, "") for key in ("atlas", "seg", "scale", "desc"))
    return re.sub(r"_dseg$|[^A-Za-z0-9]", "", name or image_stem(path))[:60] or "custom"


def _read(path: Path) -> pd.DataFrame:
    try:
        return read_user_table(path, (*INDEX_NAMES, *NAME_NAMES))
    except NoHeader:
        table = _headerless(path)
        if table is None:
            raise
        return table


def _headerless(path: Path) -> pd.DataFrame | None:
    """Lines of a label, a name and perhaps FreeSurfer's four colours, or else of a name alone."""
    for rows in read_rows(path):
        lines = {n: " ".join(row).strip() for n, row in enumerate(rows, 1)}
        text = pd.Series(lines, dtype="str")
        text = text[(text != "") & ~text.str.startswith("#")]
        pairs = text.str.extract(r"^(?P<index>\d+) (?P<name>.*?[^\W\d].*?)(?:(?: \d+){4})?$")
        if len(text) and pairs["name"].notna().all():
            return pairs
        if len(text) and text.str.fullmatch(r"[^\d,;|][^,;|]*").all():
            titled = find_name([text.iloc[0]], NAME_NAMES) is not None
            if titled or not text.str.contains(" ").any():
                return (text[1:] if titled else text).to_frame("name")
    return None


def _index_column(path: Path, table: pd.DataFrame, in_image: Array | None) -> str | None:
    """Of several columns of numbers, such as a row's and a voxel's, the one that fits the image."""
    named = [name for name in table if find_name([name], INDEX_NAMES)]
    values = {name: table[name].map(_number, na_action="ignore") for name in named}
    named = [name for name in named if values[name].notna().any()]  # `label` may hold the names.
    if in_image is None:
        return find_name(named, INDEX_NAMES)
    fitting = [name for name in named if np.isin(in_image, values[name].astype(float)).all()]
    if (pd.DataFrame({name: values[name] for name in fitting}).nunique(axis=1) > 1).any():
        raise InputError(
            f"{path}: the columns {listing(fitting)} could each hold the regions' labels, and they"
            " differ. Keep only the one that does."
        )
    return find_name(fitting or named, INDEX_NAMES)


def _number(text: str) -> float | None:
    return parse_number(re.sub(r",0{1,2}$", "", text))


def _label(path: Path, row: object, text: str) -> int:
    value = _number(text)
    if value is None or value % 1 or not 0 <= value < 2**31:
        raise InputError(
            f"{path}, row {row}: the index {text!r} must be a whole number, 0 or more."
        )
    return int(value)


def _coordinates(path: Path, table: pd.DataFrame) -> dict[str, pd.Series]:
    spellings = [[form.format(axis) for axis in "xyz"] for form in AXES]
    for wanted in (*spellings, ["r", "a", "s"]):
        found = [find_name(table.columns, [name]) for name in wanted]
        if all(found):
            table.attrs["source"] = str(path)
            return {axis: numbers(table[name]) for axis, name in zip("xyz", found, strict=True)}
    return {}


def _check_unique(path: Path, labels: pd.Series) -> None:
    twice = labels[labels.duplicated()]
    if len(twice):
        raise InputError(f"{path} lists the label {listing(twice)} more than once; keep one row.")


def _with_unique_names(regions: pd.DataFrame) -> pd.DataFrame:
    """A repeated name gets its hemisphere or, failing that, its label."""
    for extra in ("hemisphere", "index"):
        if extra in regions:
            repeated = regions["name"].duplicated(keep=False) & regions[extra].notna()
            longer = regions["name"] + "_" + regions[extra].astype("str")
            regions["name"] = regions["name"].mask(repeated, longer)
    return regions


def _table_beside(image: Path, stem: str) -> Path:
    """The table of the same name, or the one that its makers share among several images."""
    stems = [stem]
    for entity in ("_res-[^_]+", "(tpl|space)-[^_]+_", "_desc-[^_]+"):
        stems += [re.sub(entity, "", each) for each in stems]
    names = [f"{each}.{end}" for each in stems for end in (*ENDS, "txt")]
    colours = re.sub(r"_FSL_?MNI152_\dmm$", ".txt", stem)
    centroids = f"{stem}.Centroid_RAS.csv"
    names += [colours, f"freeview_lut/{colours}", centroids, f"Centroid_coordinates/{centroids}"]
    paths = [image.parent / name for name in names if name.endswith((*ENDS, "txt"))]
    for path in paths:
        if os.path.lexists(path):
            return path
    raise InputError(f"{image} needs the table {paths[0].name} beside it, with index and name.")


def _check_labels(image: Path, table: Path, in_image: Array, regions: pd.DataFrame) -> None:
    unnamed = np.setdiff1d(in_image, regions["index"])
    if len(unnamed):
        raise InputError(
            f"{image} has labels that {table.name} does not list: {listing(unnamed)}. The index"
            " column must hold the image's values, with 0 for background."
        )
    absent = regions["name"][~regions["index"].isin(in_image)]
    if len(absent):
        log.warning("%s has no voxel of %s, which will be n/a.", image.name, listing(absent))


def _description(image: Path, stem: str, name: str) -> dict[str, Any]:
    """Carry over the credit in a BIDS description, beside the image or at its data set's root."""
    description = {"Name": name, "License": "Unknown"}
    root = next((f for f in image.parents if (f / "dataset_description.json").is_file()), None)
    shared = [
        folder / f"atlas-{name}_description.json" for folder in (root, image.parent) if folder
    ]
    for path in (image.with_name(f"{stem}.json"), *shared):
        if path.is_file():
            given = read_object(path)
            given.setdefault("Name", given.get("AtlasName"))  # As drafts of BIDS had it
            keys = ("Name", "License", "Description", "Authors", "ReferencesAndLinks")
            description |= {key: given[key] for key in keys if given.get(key)}
    return description


def _is_background(name: object) -> bool:
    return not isinstance(name, str) or name_key(name) in BACKGROUND


def header_numbers(columns: Sequence[str]) -> Array | None:
    """The numbers in names such as 7, #2001 or ROI_007, if each has its own."""
    parts = pd.Series(columns, dtype="str").str.extract(r"^(\D*)(\d{1,9})(?:\.0)?$")
    if parts[1].isna().any() or parts[0].nunique() > 1:
        return None
    numbers = parts[1].astype(int)
    return numbers.to_numpy() if numbers.is_unique else None


def _by_name(table: pd.DataFrame, columns: Sequence[str]) -> Array | None:
    """Each column's row, by exact names or else without case and punctuation."""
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
    """Each column's row. `numbers` are labels if the table has them all, or else positions."""
    if numbers is None:
        unknown = [column for column in columns if column not in set(table["name"])] or columns
        raise InputError(
            f"{path} has no single row named {listing(unknown, 3)}, as the series' columns are. "
            "Its name column must hold each of their headers once."
        )
    labels = table["index"] if "index" in table else pd.Series([], dtype=int)
    _check_unique(path, labels)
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
    unlabelled = labels.empty or labels.tolist() == list(range(1, len(table) + 1))
    if not (counting or (unlabelled and (np.diff(numbers) > 0).all())):
        raise InputError(
            f"{path} has no row with the index {listing(numbers[rows < 0], 3)}, which the series' "
            "headers have. Give each row its header's number as `index`."
        )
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
    return numbers.argsort().argsort()


def _atlas_names(path: Path) -> set[str]:
    entities = image_entities(path)
    name = "".join(entities.get(key, "") for key in ("atlas", "seg", "scale"))
    return {name, name + entities.get("desc", "")}


def _files_of(root: Path, atlas: str, ending: str) -> list[Path]:
    paths = [path for place in PLACES for path in sorted(root.glob(f"{place}_{ending}"))]
    return [path for path in paths if atlas in _atlas_names(path)]


def label_images(root: Path, atlas: str) -> list[Path]:
    """A data set's own label images of an atlas, in MNI152."""
    return [path for path in _files_of(root, atlas, "dseg.nii*") if "MNI152" in path.name]


def _with_coordinates(root: Path, atlas: Atlas) -> Atlas:
    """Add the centroids from the data set's label image. XCP-D's tables have no coordinates."""
    images = label_images(root, atlas.name)
    if "x" in atlas.regions or not images:
        return atlas
    try:
        volume = LabelVolume.read(images[0])
    except InputError as error:
        log.warning("The regions of %s have no coordinates. %s", atlas.name, error)
        return atlas
    regions = atlas.regions.sort_values("index")
    in_image = np.unique(volume.labels)
    if regions["index"].iloc[0] == 0 or in_image[-1] > regions["index"].iloc[-1]:
        return atlas  # The table counts in another way than the image.
    return Atlas(atlas.name, with_centroids(regions, volume).sort_index())
