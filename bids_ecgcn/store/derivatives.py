"""Write the participant level's files. Every job writes the same bytes to the shared ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.core import tables
from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.names import PYBIDS_CONFIG, stem
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.store.manifest import Writer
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
    "*_timeseries.*",
    "*_relmat.*",
    "*_status.json",
    "*_prediction.*",
    "*_relevance.*",
    f"*_{QUALITY}",
    "/pybids.json",
    "*.yours-*",
)
_AXES = [{"Name": "source", "Along": "rows"}, {"Name": "target", "Along": "columns"}]


@dataclass(frozen=True)
class RunFiles:
    """Where one run's outputs go."""

    output_dir: Path
    entities: Mapping[str, str]
    atlas: str
    strategy: str = ""  # Empty for the first
    write: Writer = field(default_factory=Writer)

    def path(self, ending: str) -> Path:
        name = f"{stem(self.entities)}_atlas-{self.atlas}_{ending_under(self.strategy, ending)}"
        return func_folder(self.output_dir, self.entities) / name

    def write_series(self, series: Array, names: Sequence[str], facts: Mapping[str, Any]) -> None:
        seconds = facts.get("RepetitionTime")
        sidecar = {
            "Description": "A column for each region and a row for each input volume. "
            "Dropped volumes and missing regions are n/a.",
            "SamplingFrequency": 1 / seconds if seconds else "TR",
            **{key: value for key, value in facts.items() if value is not None},
        }
        tables.write_series(self.path(SERIES), series, names, sidecar, self.write)

    def write_matrix(
        self, measure: str, matrix: Array, names: Sequence[str], facts: Mapping[str, Any]
    ) -> Path:
        sidecar = {
            **facts,
            "Description": "Each row is a source and each column a target.",
            "Axes": _AXES,
            "Weighted": True,
            "StorageFormat": "Full",
            "NodeFiles": [f"bids::atlas-{self.atlas}_dseg.tsv"],
            "Sources": [f"bids::{self.path(SERIES).relative_to(self.output_dir).as_posix()}"],
            "Software": f"{APP} {__version__}",
        }
        sidecar["Sources"] = facts.get("Sources", sidecar["Sources"])
        path = self.path(f"meas-{measure}_relmat.tsv")
        tables.write_matrix(path, matrix, names, sidecar, self.write)
        return path

    def write_quality(self, arrays: Mapping[str, Array]) -> None:
        packed = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
        self.write(self.path(QUALITY), safetensors.numpy.save(packed))


def desc_of(strategy: str) -> str:
    """Such as desc-denoisedBasicGsr. The first strategy, which has no name here, adds nothing."""
    return "desc-denoised" + "".join(word.capitalize() for word in strategy.split("+"))


def ending_under(strategy: str, ending: str) -> str:
    """The end of a file's name, given that of the first strategy's file."""
    if not strategy:
        return ending
    *entities, suffix = (part for part in ending.split("_") if part != desc_of(""))
    return "_".join([*entities, desc_of(strategy), suffix])


def func_folder(output_dir: Path, entities: Mapping[str, str]) -> Path:
    levels = [f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities]
    return output_dir.joinpath(*levels, "func")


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
    path = output_dir / "dataset_description.json"
    description = read_object(path) if path.exists() else {}
    check_format(description, path.name)
    return description


def atlas_order(output_dir: Path, atlases: Collection[str]) -> list[str]:
    """In the order that the user named them. One of format 1, which kept no list, came first."""
    named = read_description(output_dir).get("Atlases", [])
    return [*sorted(set(atlases) - set(named)), *(name for name in named if name in atlases)]


def check_format(content: Mapping[str, Any], name: str) -> None:
    version = content.get("FormatVersion", 0)
    if version > tables.FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this {APP} knows only "
            f"{tables.FORMAT_VERSION}; upgrade it."
        )


def write_dataset(output_dir: Path, dataset: Dataset, atlases: Sequence[str]) -> None:
    """What users have added to the description, or changed in it, stays."""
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
    Writer()(output_dir / PYBIDS_CONFIG.name, PYBIDS_CONFIG.read_bytes())
    # Lines that users have added stay.
    ignore = output_dir / ".bidsignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    tables.write_text(ignore, "".join(f"{line}\n" for line in dict.fromkeys([*_IGNORED, *lines])))


def atlas_table(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_dseg.tsv"


def atlas_description(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_description.json"


def write_atlas(output_dir: Path, atlas: Atlas, description: Mapping[str, Any]) -> None:
    """While the regions are the same, so is what users may have added to the JSON files."""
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
            Writer()(path, content)


def _update_description(path: Path, description: Mapping[str, Any]) -> None:
    """Every earlier key stays, but for the names of the files that gave the regions."""
    earlier = read_object(path)
    merged = dict(earlier)
    if "Name" not in merged:  # 0.1.0 wrote another key.
        merged = {"Name": merged.pop("AtlasName", description["Name"]), **merged}
    if REGIONS_FILES in description:
        merged[REGIONS_FILES] = description[REGIONS_FILES]
    if merged != earlier:
        tables.write_json(path, merged)
