"""Write the participant level's files. Every job writes the same bytes to the shared ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from bids_ecgcn.store.schema import write_described

APP = "bids_ecgcn"
SERIES, QUALITY = "desc-denoised_timeseries.tsv", "qc.safetensors"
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
)
_AXES = [{"Name": "source", "Along": "rows"}, {"Name": "target", "Along": "columns"}]


@dataclass(frozen=True)
class RunFiles:
    """Where one run's outputs go."""

    output_dir: Path
    entities: Mapping[str, str]
    atlas: str

    def path(self, ending: str) -> Path:
        name = f"{stem(self.entities)}_atlas-{self.atlas}_{ending}"
        return func_folder(self.output_dir, self.entities) / name

    def write_series(self, series: Array, names: Sequence[str], facts: Mapping[str, Any]) -> Path:
        seconds = facts.get("RepetitionTime")
        sidecar = {
            "Description": "A column for each region and a row for each input volume. "
            "Dropped volumes and missing regions are n/a.",
            "SamplingFrequency": 1 / seconds if seconds else "TR",
            **{key: value for key, value in facts.items() if value is not None},
        }
        tables.write_series(path := self.path(SERIES), series, names, sidecar)
        return path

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
        tables.write_matrix(path := self.path(f"meas-{measure}_relmat.tsv"), matrix, names, sidecar)
        return path

    def write_quality(self, arrays: Mapping[str, Array]) -> Path:
        packed = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
        tables.write_bytes(path := self.path(QUALITY), safetensors.numpy.save(packed))
        return path

    def existing(self) -> list[Path]:
        pattern = self.path("*")
        return list(pattern.parent.glob(pattern.name))

    def remove_all_but(self, current: Sequence[Path]) -> None:
        """Delete what an earlier job made of this run with this atlas."""
        for path in set(self.existing()) - set(current):
            path.unlink(missing_ok=True)


def func_folder(output_dir: Path, entities: Mapping[str, str]) -> Path:
    levels = [f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities]
    return output_dir.joinpath(*levels, "func")


def subject_page(output_dir: Path, subject: str) -> Path:
    return output_dir / f"{subject}.html"


def read_quality(path: Path) -> dict[str, Array]:
    """The arrays of a `qc.safetensors` file; docs/participant.md lists them."""
    return safetensors.numpy.load(path.read_bytes())


def check_output_dir(output_dir: Path, input_dir: Path, dataset: Dataset) -> None:
    """Refuse a folder that is the input, lies within its data, or belongs to another tool."""
    output, root = output_dir.resolve(), dataset.root.resolve()
    inside = output.is_relative_to(root) and root / "derivatives" not in output.parents
    if inside or output == input_dir.resolve():
        raise InputError(
            f"OUTPUT_DIR {output_dir} lies in the input, which is never written to; "
            "choose a folder beside it, or one under derivatives/."
        )
    if (path := output_dir / "dataset_description.json").exists():
        description = read_object(path)
        if APP not in str(description.get("GeneratedBy")):
            raise InputError(
                f"OUTPUT_DIR {output_dir} holds another data set; choose a folder of its own."
            )
        check_format(description, path.name)


def check_format(content: Mapping[str, Any], name: str) -> None:
    if (version := content.get("FormatVersion", 0)) > tables.FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this {APP} knows only "
            f"{tables.FORMAT_VERSION}; upgrade it."
        )


def write_dataset(output_dir: Path, dataset: Dataset) -> None:
    description = {
        "Name": f"{APP} outputs",
        "BIDSVersion": "1.11.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": APP, "Version": __version__}],
        "FormatVersion": tables.FORMAT_VERSION,
        **({"Simulated": True} if dataset.simulated else {}),
    }
    tables.write_json(output_dir / "dataset_description.json", description)
    tables.write_bytes(output_dir / PYBIDS_CONFIG.name, PYBIDS_CONFIG.read_bytes())
    # Lines that users have added stay.
    ignore = output_dir / ".bidsignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    tables.write_text(ignore, "".join(f"{line}\n" for line in dict.fromkeys([*_IGNORED, *lines])))


def atlas_table(output_dir: Path, name: str) -> Path:
    return output_dir / f"atlas-{name}_dseg.tsv"


def write_atlas(output_dir: Path, atlas: Atlas, description: Mapping[str, Any]) -> None:
    write_described(atlas_table(output_dir, atlas.name), "regions", atlas.regions)
    tables.write_json(output_dir / f"atlas-{atlas.name}_description.json", description)
