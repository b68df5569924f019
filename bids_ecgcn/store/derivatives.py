"""The participant level's output folder: a BIDS derivative, with its files' names and sidecars.

Each run has files of its own (`RunFiles`). The data set's description and the atlases' tables are
shared, and every job writes the same bytes to them, so that jobs may run side by side.
"""

import gzip
import logging
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.core import tables
from bids_ecgcn.core.data import COLUMN, Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import load_atlas, mni
from bids_ecgcn.inputs.atlases.parcellation import LabelVolume, Parcellation
from bids_ecgcn.inputs.atlases.tables import described_by, from_dataset, label_images, undescribed
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.names import PYBIDS_CONFIG, stem, subject_folders
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.store import migrate
from bids_ecgcn.store.manifest import Manifest
from bids_ecgcn.store.schema import write_described

APP = "bids_ecgcn"
SERIES = "desc-denoised_timeseries.tsv"
QUALITY = "qc.safetensors"
PEARSON = "meas-pearson_relmat.tsv"
REGIONS_FILES = "RegionsFiles"  # In an atlas's description: what --regions gave
# What BIDS does not yet specify.
_IGNORED = (
    "*.html",
    "figures/",
    "/group",
    "/history",
    "/analyses.*",
    "*_timeseries.*",
    "*_relmat.*",
    "*_status.json",
    "*_prediction.*",
    "*_relevance.*",
    f"*_{QUALITY}",
    "/pybids.json",
    "/atlas-*_dseg.nii.gz",
    "*.yours-*",
)
_AXES = [{"Name": "source", "Along": "rows"}, {"Name": "target", "Along": "columns"}]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFiles:
    """Where the outputs of one run go, under one atlas and one denoising strategy."""

    output_dir: Path
    entities: Mapping[str, str]
    atlas: str
    strategy: str = ""  # Empty for the first, whose files' names do not mention it
    recorded: Mapping[str, str] = field(default_factory=dict)  # Checksums of earlier outputs

    @property
    def folder(self) -> Path:
        return func_folder(self.output_dir, self.entities)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest(self.folder, self.recorded)

    def path(self, ending: str) -> Path:
        """`ending` is that of the first strategy's file, such as `SERIES`."""
        if self.strategy:
            *entities, suffix = (part for part in ending.split("_") if part != desc_of(""))
            ending = "_".join([*entities, desc_of(self.strategy), suffix])
        return self.folder / f"{stem(self.entities)}_atlas-{self.atlas}_{ending}"

    def write_series(self, series: Array, names: Sequence[str], facts: Mapping[str, Any]) -> None:
        seconds = facts.get("RepetitionTime")
        sidecar = {
            "Description": "A column for each region and a row for each input volume. "
            "Dropped volumes and missing regions are n/a.",
            "SamplingFrequency": 1 / seconds if seconds else "TR",
            **{key: value for key, value in facts.items() if value is not None},
        }
        tables.write_series(self.path(SERIES), series, names, sidecar, self.manifest.write)

    def write_matrix(
        self, measure: str, matrix: Array, names: Sequence[str], facts: Mapping[str, Any]
    ) -> None:
        series = self.path(SERIES).relative_to(self.output_dir).as_posix()
        sidecar = {
            **facts,
            "Description": "Each row is a source and each column a target.",
            "Axes": _AXES,
            "Weighted": True,
            "StorageFormat": "Full",
            "NodeFiles": [f"bids::atlas-{self.atlas}_dseg.tsv"],
            "Sources": facts.get("Sources", [f"bids::{series}"]),
            "Software": f"{APP} {__version__}",
        }
        path = self.path(f"meas-{measure}_relmat.tsv")
        tables.write_matrix(path, matrix, names, sidecar, self.manifest.write)

    def write_quality(self, arrays: Mapping[str, Array]) -> None:
        packed = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
        self.manifest.write(self.path(QUALITY), safetensors.numpy.save(packed))


def desc_of(strategy: str) -> str:
    """Such as desc-denoisedBasicGsr. The first strategy, which has no name here, adds nothing."""
    return "desc-denoised" + "".join(word.capitalize() for word in strategy.split("+"))


def func_folder(output_dir: Path, entities: Mapping[str, str]) -> Path:
    levels = [f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities]
    return output_dir.joinpath(*levels, "func")


def subjects_in(output_dir: Path, labels: Collection[str] = ()) -> list[str]:
    """The `sub-X` folders of an output folder, which may not exist yet."""
    return subject_folders(output_dir, labels) if output_dir.is_dir() else []


def read_quality(path: Path) -> dict[str, Array]:
    """The arrays of a `qc.safetensors` file; docs/formats.md lists them."""
    return safetensors.numpy.load(path.read_bytes())


def check_output_dir(output_dir: Path, input_dir: Path, dataset: Dataset) -> None:
    """Refuse a folder that is the input, lies within its data, or belongs to another tool."""
    output = output_dir.resolve()
    root = dataset.root.resolve()
    inside = output.is_relative_to(root) and root / "derivatives" not in output.parents
    if inside or output == input_dir.resolve():
        raise InputError(
            f"OUTPUT_DIR {output_dir} lies in the input, which is never written to; "
            "choose a folder beside it, or one under derivatives/."
        )
    description = read_description(output_dir)
    if description and APP not in str(description.get("GeneratedBy")):
        raise InputError(
            f"OUTPUT_DIR {output_dir} holds another data set; choose a folder of its own."
        )


def read_description(output_dir: Path) -> dict[str, Any]:
    """Read dataset_description.json, if there is one. A later release's format is refused."""
    path = output_dir / "dataset_description.json"
    description = read_object(path) if path.exists() else {}
    check_format(description, path.name)
    return description


def atlas_order(output_dir: Path, atlases: Collection[str]) -> list[str]:
    """In the order that the user named them, after any that the description does not list."""
    named = read_description(output_dir).get("Atlases", [])
    return [*sorted(set(atlases) - set(named)), *(name for name in named if name in atlases)]


def check_format(content: Mapping[str, Any], name: str) -> None:
    """Refuse a JSON file of a later release."""
    version = content.get("FormatVersion", 0)
    if version > tables.FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this {APP} knows only "
            f"{tables.FORMAT_VERSION}; upgrade it."
        )


def write_dataset(output_dir: Path, dataset: Dataset, atlases: Sequence[str]) -> None:
    """Describe the data set. What users have added to its files, or changed in them, stays."""
    description: dict[str, Any] = {
        "Name": f"{APP} outputs",
        "BIDSVersion": "1.11.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": APP}],
    } | read_description(output_dir)
    for tool in description["GeneratedBy"]:
        if isinstance(tool, dict) and tool.get("Name") == APP:
            tool["Version"] = __version__
    description["FormatVersion"] = tables.FORMAT_VERSION
    earlier = description.get("Atlases", [])
    order = atlases if set(earlier) <= set(atlases) else [*earlier, *atlases]
    description["Atlases"] = list(dict.fromkeys(order))
    description.pop("Simulated", None)
    if dataset.simulated:
        description["Simulated"] = True
    tables.write_json(output_dir / "dataset_description.json", description)
    Manifest(output_dir).write(output_dir / PYBIDS_CONFIG.name, PYBIDS_CONFIG.read_bytes())
    write_bidsignore(output_dir)


def write_bidsignore(output_dir: Path) -> None:
    """Tell the validator of the files that BIDS does not specify. The user's own lines stay."""
    ignore = output_dir / ".bidsignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    if not set(_IGNORED) <= set(lines):
        tables.write_text(ignore, "\n".join(dict.fromkeys([*_IGNORED, *lines])) + "\n")


def atlas_table(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_dseg.tsv"


def atlas_image(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_dseg.nii.gz"


def atlas_description(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_description.json"


def write_atlas(output_dir: Path, atlas: Atlas, description: Mapping[str, Any]) -> None:
    """Write an atlas's table and JSON files. With unchanged regions, users' additions stay."""
    table = atlas_table(output_dir, atlas.name)
    files = dict[Path, bytes]()
    write_described(table, "regions", atlas.regions, write=files.__setitem__)
    unchanged = table.exists() and table.read_bytes() == files[table]
    credit = atlas_description(output_dir, atlas.name)
    if credit.exists() and (unchanged or REGIONS_FILES in description):
        _update_description(credit, description)
    else:
        tables.write_json(credit, description, files.__setitem__)
    for path, content in files.items():
        if not (unchanged and path.exists()):
            Manifest(output_dir).write(path, content)


def write_atlas_image(output_dir: Path, parcellation: Parcellation) -> None:
    """Keep the labels, so that the group level can draw the regions without the atlas's files."""
    if (parcellation.space or "MNI152").startswith("MNI152"):
        indices = np.append(parcellation.atlas.regions["index"], 0)
        _write_labels(output_dir, parcellation.atlas.name, indices[parcellation.in_mni()])


def copy_atlas_image(output_dir: Path, root: Path, name: str) -> None:
    """The same for parcellated input that comes with a label image, as XCP-D's does."""
    images = [] if atlas_image(output_dir, name).exists() else label_images(root, name)
    if images:
        with suppress(InputError):  # Reading the regions' coordinates has warned of it.
            labels, _ = LabelVolume.read(images[0]).resample(mni.SHAPE, mni.AFFINE, None)
            _write_labels(output_dir, name, labels)


def _write_labels(output_dir: Path, name: str, labels: Array) -> None:
    path = atlas_image(output_dir, name)
    image = mni.as_image(labels)
    with suppress(OSError, EOFError, zlib.error):  # Another zlib gives other bytes for the same.
        if gzip.decompress(path.read_bytes()) == image.to_bytes():
            return
    Manifest(output_dir).write(path, mni.as_file(image))


def _update_description(path: Path, description: Mapping[str, Any]) -> None:
    """Every earlier key stays, but for the names of the files that gave the regions."""
    earlier = read_object(path)
    merged = migrate.atlas_description(earlier, description["Name"])
    if REGIONS_FILES in description:
        merged[REGIONS_FILES] = description[REGIONS_FILES]
    if merged != earlier:
        tables.write_json(path, merged)


def listed_atlas(output_dir: Path, name: str) -> Atlas | None:
    """Read `atlas-<name>_dseg.tsv`, if the output has a usable one."""
    path = atlas_table(output_dir, name)
    if not path.is_file():
        return None
    regions = tables.read_table(path, text=["name", "network", COLUMN])
    return Atlas(name, regions) if "name" in regions else None


def image_atlas(output_dir: Path, name: str) -> Atlas | None:
    """The atlas of series from images, with today's names for its regions."""
    atlas = listed_atlas(output_dir, name)
    if atlas and migrate.region_names(name, atlas.names) != atlas.names:
        return load_atlas(name).atlas
    return atlas


def input_atlas(
    output_dir: Path, name: str, columns: Sequence[str], file: Path | None, root: Path | None
) -> Atlas:
    """The atlas of parcellated input: by `--regions`, else the output's table, else the input's."""
    if file:
        return described_by(file, name, columns)
    listed = listed_atlas(output_dir, name)
    if listed and not _is_bare(listed):
        same = listed.in_order(columns)
        if same:
            return same
        if set(listed.columns) < set(columns):
            log.warning("The table of %s lacks some runs' regions; give --regions again.", name)
    return from_dataset(root, name, columns) if root else undescribed(name, columns)


def write_input_atlas(output_dir: Path, atlas: Atlas, files: Sequence[Path] = ()) -> None:
    """Describe parcellated input, unless the output's table already says as much.

    Another job may have seen the columns in another order, which is no reason to write.
    """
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
    """Refuse `--regions` for series that come from images."""
    if files and not parcellated:
        raise InputError(
            "--regions describes parcellated input, and these series come from images. Leave it "
            "out; the table beside your own --atlas names its regions."
        )


def _is_bare(atlas: Atlas) -> bool:
    """Whether the table says no more than the series' header."""
    regions = atlas.regions.drop(columns="index", errors="ignore")
    implied = undescribed(atlas.name, atlas.columns).regions
    return all(
        name in implied and regions[name].fillna("").tolist() == implied[name].fillna("").tolist()
        for name in regions
    )
