"""BIDS file names, read by pybids' entity patterns.

A `BIDSLayout` builds a database, and even importing pybids loads SQLAlchemy, which takes longer
than all of a parcellated subject's work. So only its definitions are used.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# The entities that pybids lacks. A copy goes into every output folder, for users' queries.
PYBIDS_CONFIG = Path(__file__).with_name("pybids.json")
# These name an acquisition. All others name one rendering of it.
ACQUISITION = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")


@dataclass(frozen=True)
class BidsFile:
    path: Path
    entities: Mapping[str, str]  # By short key, as written: `run-01` keeps its padding
    suffix: str
    extension: str

    @property
    def source(self) -> dict[str, str]:
        """The entities that outputs inherit."""
        return {key: self.entities[key] for key in (*ACQUISITION, "part") if key in self.entities}

    @property
    def desc(self) -> str | None:
        return self.entities.get("desc")


def parse(path: Path) -> BidsFile:
    matches = {name: pattern.search(f"/{path.name}") for name, pattern in _patterns().items()}
    found = {name: match[1] for name, match in matches.items() if match}
    keys = short_keys()
    entities = {keys[name]: value for name, value in found.items() if name in keys}
    return BidsFile(path, entities, found.get("suffix", ""), found.get("extension", ""))


def stem(entities: Mapping[str, str]) -> str:
    return "_".join(f"{key}-{value}" for key, value in entities.items())


def acquisition(entities: Mapping[str, str]) -> tuple[str, ...]:
    """What all files of one run share. Some fMRIPrep versions write `run-01` as `run-1`."""
    return tuple(
        entities[key].zfill(9) if key == "run" and key in entities else entities.get(key, "")
        for key in ACQUISITION
    )


@cache
def short_keys() -> Mapping[str, str]:
    """Each entity's key in file names, by its name in pybids: `acq` for `acquisition`."""
    found = {name: re.search(r"([a-z]+)-\(", each.pattern) for name, each in _patterns().items()}
    return {name: match[1] for name, match in found.items() if match}


@cache
def _patterns() -> Mapping[str, re.Pattern[str]]:
    package = find_spec("bids")
    assert package and package.origin
    folder = Path(package.origin).parent / "layout/config"
    paths = (folder / "bids.json", folder / "derivatives.json", PYBIDS_CONFIG)
    entities = (each for path in paths for each in json.loads(path.read_bytes())["entities"])
    return {each["name"]: re.compile(each["pattern"]) for each in entities}
