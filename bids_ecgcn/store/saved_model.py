"""A trained model on disk: its arrays in safetensors, and all else in JSON. Nothing is pickled."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, write_bytes, write_json
from bids_ecgcn.inputs.atlases.schaefer import current_names
from bids_ecgcn.models.plus.scorer import Scorer
from bids_ecgcn.models.plus.typical import Typical

# Raise this with any change to the fields below, or to what the forward pass makes of them.
MODEL_VERSION = 1
FOLDER, RECORD, ARRAYS = "model", "model.json", "model.safetensors"


@dataclass(frozen=True, eq=False)
class Parts:
    scorer: Scorer
    template: Template  # Of Eq. 1 over the whole cohort, as in group/<name>/connectivity
    typical: Typical


@dataclass(frozen=True, eq=False)
class SavedModel:
    parts: Parts
    about: Mapping[str, Any]  # model.json; docs/new-people.md lists its keys

    @property
    def columns(self) -> list[str]:
        """The headers of the series that it takes, in its order."""
        made, regions = self.about["Participant"], self.about["Regions"]
        return current_names(made["atlas"], regions) if made["input"] == "images" else regions

    @property
    def names(self) -> list[str]:
        """Of the same regions, for people to read."""
        parcellated = self.about["Participant"]["input"] == "parcellated"
        return self.about.get("RegionNames", self.columns) if parcellated else self.columns


def write_model(folder: Path, about: Mapping[str, Any], parts: Parts | None) -> None:
    """Without `parts`, only the record is written, and `about` gives the `Reason`."""
    record = {"ModelVersion": MODEL_VERSION, "Software": f"bids_ecgcn {__version__}"}
    record |= {"CanScore": parts is not None, **about}
    if parts:
        arrays: dict[str, Array] = {}
        record["Parts"] = _packed(parts, "", arrays)
        write_bytes(folder / ARRAYS, content := safetensors.numpy.save(arrays))
        record["Checksum"] = _checksum(record, content)
    write_json(folder / RECORD, record)


def read_model(given: Path) -> SavedModel:
    """Read group/<name>/model, which may be given as itself, a file in it, or the folder above."""
    folder = given.parent if given.name in (RECORD, ARRAYS) else given
    folder = folder / FOLDER if (folder / FOLDER / RECORD).is_file() else folder
    if not (folder / RECORD).is_file():
        raise InputError(
            f"--model: {given} has no {RECORD}; give the folder group/<name>/model that the group "
            "level wrote."
        )
    try:
        return _read(folder)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
        raise InputError(
            f"The model in {folder} is damaged, incomplete or edited; copy {RECORD} and {ARRAYS} "
            "again, or rerun the group level."
        ) from error


def _read(folder: Path) -> SavedModel:
    record = read_json(folder / RECORD)
    if (version := record["ModelVersion"]) != MODEL_VERSION:
        remedy = "upgrade it" if version > MODEL_VERSION else "rerun the group level"
        raise InputError(
            f"The model in {folder} has version {version}, and this bids_ecgcn reads version "
            f"{MODEL_VERSION}; {remedy}."
        )
    if not record["CanScore"]:
        raise InputError(f"--model {folder}: {record['Reason']}")
    content = (folder / ARRAYS).read_bytes()
    if record["Checksum"] != _checksum(record, content):
        raise ValueError("The checksum differs.")
    parts = _unpacked(Parts, record.pop("Parts"), safetensors.numpy.load(content))
    return SavedModel(parts, record)


def _checksum(record: Mapping[str, Any], arrays: bytes) -> str:
    """Of the record's values, so that other line endings or indentation do no harm."""
    values = {key: value for key, value in record.items() if key != "Checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode() + arrays).hexdigest()


def _packed(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """Nested dataclasses as JSON values. Each array goes to `arrays`, and leaves its name."""
    if isinstance(value, np.ndarray):
        arrays[name] = np.ascontiguousarray(value)
        return name
    if is_dataclass(value):
        return {
            each.name: _packed(getattr(value, each.name), f"{name}/{each.name}", arrays)
            for each in fields(value)
        }
    if isinstance(value, tuple):
        return [_packed(each, f"{name}/{n}", arrays) for n, each in enumerate(value)]
    return value


def _unpacked(kind: Any, value: Any, arrays: Mapping[str, Array]) -> Any:
    """The reverse. Only this package's annotations decide what is built, never the file."""
    if isinstance(kind, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
        return None if value is None else _unpacked(kind, value, arrays)
    if kind == Array:
        return arrays[value]
    if get_origin(kind) is tuple:
        return tuple(_unpacked(get_args(kind)[0], each, arrays) for each in value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(*(_unpacked(each.type, value[each.name], arrays) for each in fields(kind)))
    return kind(value)
