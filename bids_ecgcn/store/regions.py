"""What the columns of the stored series are: their names, networks and places."""

from collections.abc import Sequence
from pathlib import Path

from bids_ecgcn.core.data import COLUMN, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_table
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.atlases.described import described_by, from_dataset, undescribed
from bids_ecgcn.inputs.atlases.schaefer import current_names
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.store.derivatives import REGIONS_FILES, atlas_description, atlas_table, write_atlas

FOR_PARCELLATED = (
    "--regions describes parcellated input, and these series come from images. Leave it out; the "
    "table beside your own --atlas names its regions."
)


def listed_atlas(output_dir: Path, name: str) -> Atlas | None:
    """`atlas-<name>_dseg.tsv` as it stands."""
    path = atlas_table(output_dir, name)
    if not path.is_file():
        return None
    regions = read_table(path, text=["name", "network", COLUMN])
    return Atlas(name, regions) if "name" in regions else None


def image_atlas(output_dir: Path, name: str) -> Atlas | None:
    """That of series from images, under today's names."""
    atlas = listed_atlas(output_dir, name)
    if atlas and current_names(name, atlas.names) != atlas.names:
        return load_atlas(name).atlas
    return atlas


def input_atlas(
    output_dir: Path, name: str, columns: Sequence[str], file: Path | None, root: Path | None
) -> Atlas:
    """That of parcellated input, by `--regions`, else the output's table, else the input's."""
    if file:
        return described_by(file, name, columns)
    listed = listed_atlas(output_dir, name)
    listed = listed.in_order(columns) if listed else None
    if listed and not _is_bare(listed):
        return listed
    return from_dataset(root, name, columns) if root else undescribed(name, columns)


def write_input_atlas(output_dir: Path, atlas: Atlas, files: Sequence[Path] = ()) -> None:
    """Another job may have seen the columns in another order, which is no reason to write."""
    listed = listed_atlas(output_dir, atlas.name)
    same = listed.in_order(atlas.columns) if listed else None
    if same and (_is_bare(atlas) or same.regions.equals(atlas.regions)):
        return
    description: dict[str, object] = {
        "Name": atlas.name,
        "License": "As for the input data set",
        "Description": "The regions of the parcellated input, in the order of its columns.",
    }
    if files:
        description[REGIONS_FILES] = [path.name for path in files]
    if listed and same and _is_bare(listed):  # It holds nothing of the user's to keep a copy of.
        path = atlas_table(output_dir, atlas.name)
        for each in (path, path.with_suffix(".json")):
            each.unlink(missing_ok=True)
    write_atlas(output_dir, atlas, description)


def regions_files(output_dir: Path, atlases: Sequence[str]) -> list[str]:
    """The names of the files that the participant level's `--regions` gave for these atlases."""
    paths = (atlas_description(output_dir, name) for name in atlases)
    given = (read_object(path).get(REGIONS_FILES, []) for path in paths if path.is_file())
    return list(dict.fromkeys(name for names in given for name in names))


def check_parcellated(files: Sequence[Path], parcellated: bool) -> None:
    if files and not parcellated:
        raise InputError(FOR_PARCELLATED)


def _is_bare(atlas: Atlas) -> bool:
    """Whether the table says no more than the series' header."""
    regions = atlas.regions.drop(columns="index", errors="ignore")
    implied = undescribed(atlas.name, atlas.columns).regions
    return all(
        name in implied and regions[name].fillna("").tolist() == implied[name].fillna("").tolist()
        for name in regions
    )
