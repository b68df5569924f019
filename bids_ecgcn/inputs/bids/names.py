"""BIDS file names, and which of them a call asks for. Both levels choose by the same rules.

BIDS file names, read by pybids' own definitions of the entities.

pybids itself is not imported: that loads a database library, which takes longer than all of a
parcellated subject's work.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.settings import CommonSettings

# The entities that pybids lacks. A copy goes into every output folder, for users' queries.
PYBIDS_CONFIG = Path(__file__).with_name("pybids.json")
# These name an acquisition. All others name one version of its data.
ACQUISITION = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")

_NUMBERED = ("run", "echo", "res")
_NOT_ENTITIES = ("datatype", "suffix", "extension")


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


@dataclass(frozen=True)
class Selection:
    """Conditions that must all hold: an entity's short key, and the values that it may have."""

    conditions: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @classmethod
    def of(cls, settings: CommonSettings) -> Self:
        given = {"ses": settings.session_label, "task": settings.task_id}
        conditions = [(key, values) for key, values in given.items() if values]
        if settings.bids_filter_file:
            conditions += _read_filter(settings.bids_filter_file)
        return cls(tuple(conditions))

    def allows(self, entities: Mapping[str, str], keys: Collection[str] | None = None) -> bool:
        """Whether the conditions hold, or those of them that are about `keys`."""
        return all(
            any(_matches(key, entities.get(key), value) for value in values)
            for key, values in self.conditions
            if keys is None or key in keys
        )

    def takes(self, entities: Mapping[str, str]) -> bool:
        """Whether a run is asked for, whichever of its files is read."""
        return self.allows(entities, ACQUISITION)

    @property
    def of_files(self) -> list[str]:
        """The conditions that choose among one run's files, as text."""
        return [f"{key} {values}" for key, values in self.conditions if key not in ACQUISITION]

    def names_several(self, key: str) -> bool:
        """Whether the user has spelt out more than one value, as a wildcard does not."""
        return any(
            own == key and len(list(filter(_is_label, values))) > 1
            for own, values in self.conditions
        )

    def tasks(self, present: Collection[str]) -> set[str]:
        """Of the tasks that pass the conditions: those asked for, the only one, or rest."""
        tasks = set(present)
        if len(tasks) < 2 or any(key == "task" for key, _ in self.conditions):
            return tasks
        if resting := {task for task in tasks if _is_rest(task)}:
            return resting
        raise InputError(
            f"There are several tasks ({listing(sorted(tasks))}) and none is named rest; "
            "choose with --task-id."
        )


def subject_folders(root: Path, labels: Collection[str]) -> list[str]:
    """The `sub-X` folders asked for. With labels, no other subject is so much as listed."""
    if not labels:
        with os.scandir(root) as entries:
            return sorted(e.name for e in entries if e.name.startswith("sub-") and e.is_dir())
    # Files outside BIDS have ids such as S1-1-0001, which their outputs' names cannot have.
    names = [f"sub-{each}" for each in labels]
    bare = {n: f"sub-{label(n)}" for n in names if Path(n).name == n and not (root / n).is_dir()}
    names = sorted({bare[n] if n in bare and (root / bare[n]).is_dir() else n for n in names})
    if absent := [n for n in names if Path(n).name != n or not (root / n).is_dir()]:
        raise InputError(f"{root} has no {listing(absent)}; check --participant-label.")
    return names


def check_labels(settings: CommonSettings, runs: Collection[Mapping[str, str]]) -> None:
    """Refuse a session or task that no run has: it is most likely mistyped."""
    for key, option, labels in (
        ("ses", "--session-label", settings.session_label),
        ("task", "--task-id", settings.task_id),
    ):
        present = {run[key] for run in runs if key in run}
        if unknown := [f"{key}-{each}" for each in labels if each not in present]:
            found = listing(sorted(present)) or "none"
            raise InputError(f"No run has {listing(unknown)} (found: {found}); check {option}.")


def check_filter(
    path: Path | None, files: Iterable[Mapping[str, str]], keys: Collection[str] | None = None
) -> None:
    """Refuse a value, of any entity or of `keys`, that no file has. Takes no more than it needs."""
    query = _read_filter(path) if path else []
    # A key outside BIDS that no name has is most likely mistyped, whatever is asked of it.
    foreign = [key for key, _ in query if key not in short_keys().values()]
    query = [each for each in query if not keys or each[0] in (*keys, *foreign)]
    unmatched = [(key, value) for key, values in query for value in values if _is_label(value)]
    unmatched += [(key, "*") for key in foreign]
    if not (path and unmatched):
        return
    present = defaultdict(set)
    for entities in files:
        unmatched = [
            (k, value) for k, value in unmatched if not _matches(k, entities.get(k), value)
        ]
        if not unmatched:
            return
        for key, value in entities.items():
            present[key].add(value)
    key, value = unmatched[0]
    if key in foreign and not present[key]:
        raise InputError(
            f"{path.name} names {key}, which is no BIDS entity and is in no file's name; "
            "use names such as session, task, acquisition, run or space."
        )
    found = listing(sorted(filter(None, present[key]))) or "none"
    raise InputError(
        f"No run has {key}-{str(value).removeprefix(f'{key}-')} (found: {found}); check "
        f"{path.name}, the --bids-filter-file."
    )


def _is_label(value: Any) -> bool:
    return value not in (None, "*") and "Query." not in str(value)


def _is_rest(task: str) -> bool:
    """`rest`, `restingstate` and `EyesOpenRest`, but not `interest` or `forest`."""
    return task.lower().startswith(("rest", "rsfmri")) or "Rest" in task or "REST" in task


def _matches(key: str, found: str | None, wanted: Any) -> bool:
    if wanted is None or "Query.NONE" in str(wanted):
        return found is None
    if wanted == "*" or "Query.ANY" in str(wanted) or "Query.REQUIRED" in str(wanted):
        return found is not None
    if "Query.OPTIONAL" in str(wanted):
        return True
    text = str(wanted).removeprefix(f"{key}-")
    if found is not None and (key in _NUMBERED or isinstance(wanted, int)):
        return found.lstrip("0") == text.lstrip("0")
    return found == text


def _read_filter(path: Path) -> list[tuple[str, tuple[Any, ...]]]:
    """The `bold` or `timeseries` query of an fMRIPrep filter file, or a bare query."""
    content = read_object(path)
    query = content.get("bold", content.get("timeseries"))
    if query is None:
        query = {name: value for name, value in content.items() if not isinstance(value, dict)}
    if not isinstance(query, dict) or (content and not query and "bold" not in content):
        raise InputError(f'{path.name} must hold a query such as {{"bold": {{"run": 1}}}}.')
    keys = {**short_keys(), **{key: key for key in short_keys().values()}, "resolution": "res"}
    return [
        (keys.get(name, name), tuple(value) if isinstance(value, list) else (value,))
        for name, value in query.items()
        if name not in _NOT_ENTITIES
    ]
