"""A user's own label image, with its table beside it."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.inputs.atlases.names import atlas_name, image_entities, image_stem
from bids_ecgcn.inputs.atlases.parcellation import Parcellation, digest, with_centroids
from bids_ecgcn.inputs.atlases.spaces import NLIN6
from bids_ecgcn.inputs.atlases.volume import LabelVolume
from bids_ecgcn.inputs.phenotypes.cells import categories, parse_number
from bids_ecgcn.inputs.phenotypes.user_tables import ENDS, find_name, read_user_table

MAX_REGIONS = 2000
INDEX_NAMES = (
    *("index", "id", "roi_id", "roi_index", "label_id", "value", "number", "label", "roi"),
    *("label_value", "voxel_value", "intensity", "label_index", "label_number", "code"),
)
NAME_NAMES = ("name", "region", "region_name", "roi_name", "label_name", "label", "roi", "parcel")
SIDES = {"l": "L", "lh": "L", "left": "L", "r": "R", "rh": "R", "right": "R"}
log = logging.getLogger(__name__)


class Custom(Parcellation):
    def __init__(self, path: Path) -> None:
        self.volume = LabelVolume.read(path)
        stem, entities, name = image_stem(path), image_entities(path), atlas_name(str(path))
        table = _table_beside(path, stem)
        painted = np.unique(self.volume.labels[self.volume.labels > 0])
        regions = _read_regions(table, painted)
        _check_labels(path, table, painted, regions)
        self.atlas = Atlas(name, with_centroids(regions, self.volume))
        fsl = NLIN6 if re.search("FSL_?MNI152", stem) else None
        named = re.search(r"MNI152NLin(6|2009[abc])(Asym|Sym)", stem)
        self.space = entities.get("space") or entities.get("tpl") or (named[0] if named else fsl)
        if self.space and "cohort" in entities:
            self.space += f"+{entities['cohort']}"
        self.description = _description(path, stem, entities.get("atlas", name))
        self.fingerprint = digest(regions, self.volume)

    def _volume(self, space: str | None) -> tuple[LabelVolume, str | None]:
        return self.volume, self.space


def _table_beside(image: Path, stem: str) -> Path:
    """The table of the same name, or the one that BIDS shares among resolutions and spaces."""
    shared = re.sub(r"_res-[^_]+", "", stem)
    stems = (stem, shared, re.sub(r"(tpl|space)-[^_]+_", "", shared))
    paths = [image.with_name(f"{s}.{end}") for s in stems for end in ENDS]
    if found := next((path for path in paths if path.exists() or path.is_symlink()), None):
        return found
    raise InputError(f"{image} needs the table {paths[0].name} beside it, with index and name.")


def _read_regions(path: Path, painted: Array) -> pd.DataFrame:
    table = read_user_table(path, INDEX_NAMES)
    table = table[table.notna().sum(axis=1).gt(1) | table.iloc[:, 0].str.fullmatch(r"\d+")]
    index = _index_column(path, table, painted)
    name = find_name(table.columns.drop(index), NAME_NAMES)
    if name is None:
        raise InputError(
            f"{path} needs the columns index and name; it has {listing(table.columns)}."
        )
    labels = [_label(path, row, text) for row, text in table[index].fillna("").items()]
    regions = pd.DataFrame({"index": labels, "name": table[name]}, table.index)
    if network := find_name(table.columns, ("network", "network_name", "network_label")):
        regions["network"] = categories(table[network])
    if side := find_name(table.columns, ("hemisphere", "hemi")):
        regions["hemisphere"] = table[side].str.lower().map(SIDES)
    regions = regions[regions["index"] > 0].drop_duplicates().sort_values("index")
    nameless = regions["name"].isna()
    if nameless.any():
        raise InputError(
            f"{path}, row {nameless.idxmax()}: the region has no name (n/a is none); give it one."
        )
    twice = regions["index"][regions["index"].duplicated()]
    if len(twice):
        raise InputError(f"{path} lists the label {listing(twice)} more than once; keep one row.")
    if not 2 <= len(regions) <= MAX_REGIONS:
        raise InputError(f"{path} lists {len(regions)} regions; 2 to {MAX_REGIONS} are supported.")
    return _with_unique_names(regions.reset_index(drop=True))


def _index_column(path: Path, table: pd.DataFrame, painted: Array) -> str | None:
    """Of several columns of numbers, such as a row's and a voxel's, the one that fits the image."""
    named = [name for name in table if find_name([name], INDEX_NAMES)]
    numbers = table[named].apply(pd.to_numeric, errors="coerce")
    fitting = [name for name in named if np.isin(painted, numbers[name]).all()]
    if (numbers[fitting].nunique(axis=1) > 1).any():
        raise InputError(
            f"{path}: the columns {listing(fitting)} could each hold the image's values, and they"
            " differ. Keep only the one that does."
        )
    return find_name(fitting or named, INDEX_NAMES)


def _label(path: Path, row: object, text: str) -> int:
    value = parse_number(re.sub(r",0{1,2}$", "", text))
    if value is None or value % 1 or not 0 <= value < 2**31:
        raise InputError(
            f"{path}, row {row}: the index {text!r} must be a whole number, 0 or more."
        )
    return int(value)


def _with_unique_names(regions: pd.DataFrame) -> pd.DataFrame:
    """A repeated name gets its hemisphere or, failing that, its label."""
    for extra in ("hemisphere", "index"):
        if extra in regions:
            repeated = regions["name"].duplicated(keep=False) & regions[extra].notna()
            longer = regions["name"] + "_" + regions[extra].astype("str")
            regions["name"] = regions["name"].mask(repeated, longer)
    return regions


def _check_labels(image: Path, table: Path, painted: Array, regions: pd.DataFrame) -> None:
    unnamed = np.setdiff1d(painted, regions["index"])
    if len(unnamed):
        raise InputError(
            f"{image} has labels that {table.name} does not list: {listing(unnamed)}. The index"
            " column must hold the image's values, with 0 for background."
        )
    absent = regions["name"][~regions["index"].isin(painted)]
    if len(absent):
        log.warning("%s has no voxel of %s, which will be n/a.", image.name, listing(absent))


def _description(image: Path, stem: str, name: str) -> dict[str, Any]:
    """Carry over the credit in a BIDS description beside the image."""
    description = {"AtlasName": name, "License": "Unknown"}
    for path in (
        image.with_name(f"{stem}.json"),
        image.with_name(f"atlas-{name}_description.json"),
    ):
        if path.is_file():
            try:
                given = dict(read_json(path))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is not a JSON object ({error}); correct it.") from error
            keys = ("AtlasName", "License", "Description", "Authors", "ReferencesAndLinks")
            description |= {key: given[key] for key in keys if given.get(key)}
    return description
