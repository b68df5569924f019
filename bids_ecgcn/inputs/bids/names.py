"""BIDS file names, and which of them a call selects. Both levels select by the same rules.

Each name is parsed by pybids' `parse_file_entities`. No `BIDSLayout` is built, since that would
index subjects who were not asked for. Entities are known by their keys in names, such as `acq`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.settings import CommonSettings

# The entities that pybids lacks. A copy goes into every output folder, for users' queries.
PYBIDS_CONFIG = Path(__file__).with_name("pybids.json")
# These name an acquisition. All others name one version of its data.
RUN_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")

_NUMBERED = ("run", "echo", "res")
_NOT_ENTITIES = ("datatype", "suffix", "extension")


@dataclass(frozen=True)
class BidsFile:
    """A file, and what its name says."""

    path: Path
    entities: Mapping[str, str]  # By short key, as written: `run-01` keeps its padding
    suffix: str
    extension: str
    others: Mapping[str, str] = field(default_factory=dict)  # Entities outside BIDS: `feature`
    matched: bool = False  # Found by --pattern, and so a run's data whatever its name

    @property
    def named(self) -> dict[str, str]:
        """Every entity in its name."""
        return {**self.others, **self.entities}

    @property
    def source(self) -> dict[str, str]:
        """The entities that outputs inherit."""
        return {key: self.entities[key] for key in (*RUN_ENTITIES, "part") if key in self.entities}

    @property
    def desc(self) -> str | None:
        return self.entities.get("desc")


def parse(path: Path) -> BidsFile:
    from bids.layout import parse_file_entities  # Slow to import, and workers parse no names

    # pybids would take a dot in a label, as in `desc-denoiseScrubbing.5`, for the extension's.
    head, mark, last = path.name.rpartition("_")
    plain = f"/{head.replace('.', '')}{mark}{last}"
    found = parse_file_entities(plain, _pybids_entities())
    keys = short_keys()
    # pybids gives `run-01` as an int that prints with its padding.
    entities = {keys[name]: str(value) for name, value in found.items() if name in keys}
    written = written_entities(path.name)
    if "." in written.get("desc", ""):
        entities["desc"] = written["desc"]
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
    """The key that all files of one run share. Some fMRIPreps write `run-01` as `run-1`."""
    return tuple(
        entities[key].zfill(9) if key == "run" and key in entities else entities.get(key, "")
        for key in RUN_ENTITIES
    )


@cache
def short_keys() -> Mapping[str, str]:
    """Each entity's key in file names, by its name in pybids: `acq` for `acquisition`."""
    found = {each.name: re.search(r"([a-z]+)-\(", each.pattern) for each in _pybids_entities()}
    return {name: match[1] for name, match in found.items() if match}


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
        return self.allows(entities, RUN_ENTITIES)

    @property
    def of_files(self) -> list[str]:
        """The conditions that choose among one run's files, as text."""
        return [f"{key} {values}" for key, values in self.conditions if key not in RUN_ENTITIES]

    def names_several(self, key: str) -> bool:
        """Whether the user has spelt out more than one value, as a wildcard does not."""
        return any(
            own == key and len(list(filter(_is_label, values))) > 1
            for own, values in self.conditions
        )

    def tasks(self, present: Collection[str]) -> set[str]:
        """Which of the `present` tasks to take: those asked for, the only one, or rest."""
        tasks = set(present)
        if len(tasks) < 2 or any(key == "task" for key, _ in self.conditions):
            return tasks
        resting = set(filter(_is_rest, tasks))
        if resting:
            return resting
        raise InputError(
            f"There are several tasks ({listing(sorted(tasks))}) and none is named rest; "
            "choose with --task-id."
        )


def subject_folders(root: Path, labels: Collection[str]) -> list[str]:
    """The `sub-X` folders asked for. With labels, `root` is not listed."""
    if not labels:
        with os.scandir(root) as entries:
            return sorted(e.name for e in entries if e.name.startswith("sub-") and e.is_dir())
    found = set()
    absent = set()
    for name in (f"sub-{each}" for each in labels):
        # Files outside BIDS have ids such as S1-1-0001, which their outputs' names cannot have.
        folders = [each for each in (name, f"sub-{label(name)}") if (root / each).is_dir()]
        if folders and Path(name).name == name:
            found.add(folders[0])
        else:
            absent.add(name)
    if absent:
        raise InputError(f"{root} has no {listing(sorted(absent))}; check --participant-label.")
    return sorted(found)


def check_labels(settings: CommonSettings, runs: Collection[Mapping[str, str]]) -> None:
    """Refuse a session or task that no run has: it is most likely mistyped."""
    for key, option, labels in (
        ("ses", "--session-label", settings.session_label),
        ("task", "--task-id", settings.task_id),
    ):
        present = {run[key] for run in runs if key in run}
        unknown = [f"{key}-{each}" for each in labels if each not in present]
        if unknown:
            found = listing(sorted(present)) or "none"
            raise InputError(f"No run has {listing(unknown)} (found: {found}); check {option}.")


def check_filter(
    path: Path | None, files: Iterable[Mapping[str, str]], keys: Collection[str] | None = None
) -> None:
    """Refuse a value in --bids-filter-file that no file has, of any entity or only of `keys`.

    `files` is consumed only until every value has been found.
    """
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


@cache
def _pybids_entities() -> tuple[Any, ...]:
    """Loaded once. Given only their names, pybids would read its configurations for each file."""
    from bids.layout import Config

    configs = map(Config.load, ("bids", "derivatives", str(PYBIDS_CONFIG)))
    return tuple(entity for config in configs for entity in config.entities.values())


def _is_label(value: Any) -> bool:
    return value not in (None, "*") and "Query." not in str(value)


def _is_rest(task: str) -> bool:
    """`rest`, `restingstate` and `EyesOpenRest`, but not `interest` or `forest`."""
    return task.lower().startswith(("rest", "rsfmri")) or "Rest" in task or "REST" in task


def _matches(key: str, found: str | None, wanted: Any) -> bool:
    """Whether an entity's value meets one of a query's, as in fMRIPrep's filter files."""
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
