"""BIDS file names, read by pybids' own definitions of the entities.

pybids itself is not imported: that loads a database library, which takes longer than all of a
parcellated subject's work.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# The entities that pybids lacks. A copy goes into every output folder, for users' queries.
PYBIDS_CONFIG = Path(__file__).with_name("pybids.json")
# These name an acquisition. All others name one version of its data.
ACQUISITION = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")


@dataclass(frozen=True)
class BidsFile:
    path: Path
    entities: Mapping[str, str]  # By short key, as written: `run-01` keeps its padding
    suffix: str
    extension: str
    others: Mapping[str, str] = field(default_factory=dict)  # Entities outside BIDS: `feature`
    matched: bool = False  # By --pattern, which makes it a run's data whatever its name

    @property
    def named(self) -> dict[str, str]:
        """Every entity in its name."""
        return {**self.others, **self.entities}

    @property
    def source(self) -> dict[str, str]:
        """The entities that outputs inherit."""
        return {key: self.entities[key] for key in (*ACQUISITION, "part") if key in self.entities}

    @property
    def desc(self) -> str | None:
        return self.entities.get("desc")


def parse(path: Path) -> BidsFile:
    # pybids would take a dot in a label, as in `desc-denoiseScrubbing.5`, for the extension's.
    head, mark, last = path.name.rpartition("_")
    plain = f"/{head.replace('.', '')}{mark}{last}"
    matches = ((name, pattern.search(plain)) for name, pattern in _patterns())
    found = {name: match[1] for name, match in matches if match and match[1] is not None}
    keys = short_keys()
    entities = {keys[name]: value for name, value in found.items() if name in keys}
    written = written_entities(path.name)
    entities |= {key: written[key] for key in ("desc",) if "." in written.get(key, "")}
    if "+" in entities.get("space", ""):  # The later spelling of a template's cohort
        entities["space"], _, entities["cohort"] = entities["space"].partition("+")
    others = {key: value for key, value in written.items() if key not in keys.values()}
    return BidsFile(path, entities, found.get("suffix", ""), found.get("extension", ""), others)


def written_entities(name: str) -> dict[str, str]:
    """Each `key-value` of a name in the style of BIDS, whether BIDS knows the key or not."""
    pairs = re.findall(r"(?:^|_)([a-z]+)-([^_]+)(?=_)", name)
    return dict(pairs) if name.startswith("sub-") else {}


def label(text: str, key: str = "sub") -> str:
    """A label has only letters and digits, so `S1-1-0001` becomes `S110001`."""
    return re.sub(r"[^A-Za-z0-9]", "", text.removeprefix(f"{key}-"))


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
    found = {name: re.search(r"([a-z]+)-\(", each.pattern) for name, each in _patterns()}
    return {name: match[1] for name, match in found.items() if match}


@cache
def _patterns() -> tuple[tuple[str, re.Pattern[str]], ...]:
    """Each entity's name in pybids, and what finds its value in a path."""
    package = find_spec("bids")
    assert package and package.origin
    folder = Path(package.origin).with_name("layout") / "config"
    configs = (folder / "bids.json", folder / "derivatives.json", PYBIDS_CONFIG)
    entities = (each for path in configs for each in json.loads(path.read_bytes())["entities"])
    return tuple((each["name"], re.compile(each["pattern"])) for each in entities)
