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
from bids_ecgcn.inputs.atlases.tables import checked, read_regions
from bids_ecgcn.inputs.atlases.volume import LabelVolume
from bids_ecgcn.inputs.phenotypes.user_tables import ENDS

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
    """The table of the same name, or the one that its makers share among several images."""
    stems = [stem]
    for entity in ("_res-[^_]+", "(tpl|space)-[^_]+_", "_desc-[^_]+"):
        stems += [re.sub(entity, "", each) for each in stems]
    names = [f"{each}.{end}" for each in stems for end in (*ENDS, "txt")]
    colours, centroids = re.sub(r"_FSL_?MNI152_\dmm$", ".txt", stem), f"{stem}.Centroid_RAS.csv"
    names += [colours, f"freeview_lut/{colours}", centroids, f"Centroid_coordinates/{centroids}"]
    paths = [image.parent / name for name in names if name.endswith((*ENDS, "txt"))]
    if found := next((path for path in paths if path.exists() or path.is_symlink()), None):
        return found
    raise InputError(f"{image} needs the table {paths[0].name} beside it, with index and name.")


def _read_regions(path: Path, painted: Array) -> pd.DataFrame:
    regions = read_regions(path, painted)
    if "index" not in regions:
        raise InputError(f"{path} needs the columns index and name; it has no index.")
    return checked(path, regions[regions["index"] > 0].sort_values("index"))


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
    """Carry over the credit in a BIDS description, beside the image or at its data set's root."""
    description = {"Name": name, "License": "Unknown"}
    root = next((f for f in image.parents if (f / "dataset_description.json").is_file()), None)
    shared = [
        folder / f"atlas-{name}_description.json" for folder in (root, image.parent) if folder
    ]
    for path in (image.with_name(f"{stem}.json"), *shared):
        if path.is_file():
            try:
                given = dict(read_json(path))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is not a JSON object ({error}); correct it.") from error
            given.setdefault("Name", given.get("AtlasName"))  # As drafts of BIDS had it
            keys = ("Name", "License", "Description", "Authors", "ReferencesAndLinks")
            description |= {key: given[key] for key in keys if given.get(key)}
    return description
