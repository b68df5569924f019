"""Load the participant level's outputs for the group level. Needs neither input nor images."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import Atlas, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_series, read_table
from bids_ecgcn.inputs.bids.names import acquisition
from bids_ecgcn.inputs.bids.selection import Selection, check_labels, subject_folders
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.derivatives import SERIES, atlas_table, check_format
from bids_ecgcn.store.status import (
    DONE,
    EXCLUDED,
    FAILED,
    Record,
    is_intact,
    output_path,
    read_status,
)

__all__ = ["ParticipantOutputs", "load_outputs", "read_status"]

_REDO = "run the participant level again"
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AtlasScans:
    atlas: Atlas
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`


@dataclass(frozen=True, eq=False)
class ParticipantOutputs:
    atlas: Atlas
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`
    left_out: dict[str, str]  # Why each other subject on disk has no usable run
    settings: dict[str, Any]  # What shaped the series; the same for every run
    simulated: bool
    runs: dict[str, list[Any]]  # The spaces, tasks, sessions and TRs of the finished runs
    causes: dict[str, str] = field(default_factory=dict)  # `left_out` in words that people share
    other_atlases: list[AtlasScans] = field(default_factory=list)  # The same people and runs

    @property
    def sessions(self) -> dict[str, set[str]]:
        """Each subject on disk, with the sessions of its usable runs."""
        return {
            subject: {s.entities["ses"] for s in self.scans.get(subject, ()) if "ses" in s.entities}
            for subject in (*self.scans, *self.left_out)
        }


def load_outputs(
    output_dir: Path | str, settings: CommonSettings, input_dir: Path | None = None
) -> ParticipantOutputs:
    """Read the selected runs. Their spaces, grids, TRs and lengths may differ; nothing else may."""
    output_dir = Path(output_dir)
    statuses = _statuses(output_dir, settings)
    selected = _selected(statuses, settings)
    judged = [run for runs in selected.values() for run in runs if run["Status"] != FAILED]
    shared = _shared_settings(judged)
    scans: dict[str, list[Scan]] = defaultdict(list)
    names: dict[str, list[str]] = {}
    left_out = {}
    for subject, status in statuses.items():
        problems = [] if status["Finished"] else [f"Its job has not finished; {_REDO}."]
        for run in selected[subject]:
            if problem := _problem(output_dir, run):
                problems.append(f"{run['Name']} {problem}")
            else:
                scans[subject].append(_scan(output_dir, run, names))
        if subject not in scans:
            left_out[subject] = " ".join(problems) or status["Reason"] or _why_none(status, judged)
        elif len(problems) > sum(run["Status"] == EXCLUDED for run in selected[subject]):
            log.warning("%s is used without some runs. %s", subject, " ".join(problems))
    if not scans:
        subject, reason = next(iter(left_out.items()))
        raise InputError(f"{output_dir} has no usable run. For example, {subject}: {reason}")
    atlas = _atlas(output_dir, shared, *next(iter(names.items())))
    simulated = any(run.get("Simulated") for run in judged)
    runs = _described([run for run in judged if run["Status"] == DONE])
    if len({space.startswith("fs") for space in runs["Spaces"]}) > 1:
        log.warning("Some runs were read from surfaces and some from volumes; --space picks one.")
    return ParticipantOutputs(atlas, dict(scans), left_out, shared, simulated, runs)


def _described(runs: Sequence[Record]) -> dict[str, list[Any]]:
    """A task or session is an empty text where a run's name has none."""
    facts, entities = ([run[part] for run in runs] for part in ("Facts", "Entities"))
    return {
        "Spaces": sorted({each["Space"] for each in facts if "Space" in each}),
        "Tasks": sorted({each.get("task", "") for each in entities}),
        "Sessions": sorted({each.get("ses", "") for each in entities}),
        "RepetitionTimes": sorted({each.get("RepetitionTime") for each in facts} - {None}),
    }


def _why_none(status: Mapping[str, Any], taken: Sequence[Record]) -> str:
    own, tasks = (
        {run["Entities"].get("task", "") for run in runs} for runs in (status["Runs"], taken)
    )
    if tasks and own.isdisjoint(tasks):
        return (
            f"Its task is {listing(sorted(own))}, not {listing(sorted(tasks))}; to take it too, "
            f"give --task-id {' '.join(sorted(own | tasks))}."
        )
    names = listing((run["Name"] for run in status["Runs"]), 3)
    return f"--session-label, --task-id and the filter select none of its runs ({names})."


def _statuses(output_dir: Path, settings: CommonSettings) -> dict[str, dict[str, Any]]:
    subjects = subject_folders(output_dir, ()) if output_dir.is_dir() else []
    if not subjects:
        raise InputError(
            f"{output_dir} has no participant outputs; run the participant level first."
        )
    if (description := output_dir / "dataset_description.json").exists():
        check_format(read_object(description), description.name)
    if settings.participant_label:
        subjects = subject_folders(output_dir, settings.participant_label)
    return {subject: read_status(output_dir, subject) for subject in subjects}


def _selected(
    statuses: Mapping[str, dict[str, Any]], settings: CommonSettings
) -> dict[str, list[Record]]:
    """Each subject's runs that are asked for, each acquisition once."""
    selection = Selection.of(settings)
    if runs := [run["Entities"] for status in statuses.values() for run in status["Runs"]]:
        check_labels(settings, runs)
    tasks = selection.tasks([run.get("task", "") for run in runs if selection.takes(run)])
    selected = {}
    for subject, status in statuses.items():
        once = {
            acquisition(run["Entities"]): run
            for run in sorted(status["Runs"], key=lambda run: run["Status"] == DONE)
            if selection.takes(run["Entities"]) and run["Entities"].get("task", "") in tasks
        }
        selected[subject] = [run for _, run in sorted(once.items())]
    return selected


def _shared_settings(runs: Sequence[Record]) -> dict[str, Any]:
    """Excluded runs count too: under the others' settings they might have stayed."""
    runs = [run for run in runs if "Settings" in run]
    differences = []
    for key in dict.fromkeys(key for run in runs for key in run["Settings"]):
        users = defaultdict(list)
        for run in runs:
            users[str(run["Settings"].get(key, "unset"))].append(run["Name"])
        if len(users) > 1:
            sides = [f"{value} for {listing(names, 2)}" for value, names in users.items()]
            differences.append(f"{key} is {' but '.join(sides[:3])}")
    if differences:
        raise InputError(
            f"The participant outputs were made with different settings: "
            f"{'; '.join(differences[:4])}. Rerun the participant level with one set of options."
        )
    return dict(runs[0]["Settings"]) if runs else {}


def _problem(output_dir: Path, run: Record) -> str:
    if run["Status"] != DONE:
        return f"{run['Status']}: {run['Reason']}"
    if not run["Facts"]["RegionsKnown"]:
        return (
            "cannot be compared with other runs: its columns are numbered by position and may not "
            "be the whole atlas. Give the input's columns their regions' names."
        )
    path = output_path(output_dir, run, SERIES)
    if path is None or not is_intact(path, run):
        return f"has a series that is missing or has changed since it was written; {_REDO}."
    return ""


def _scan(output_dir: Path, run: Record, first: dict[str, list[str]]) -> Scan:
    """Read a run, with its regions in the order of the `first` run that was read."""
    path, facts = output_path(output_dir, run, SERIES), run["Facts"]
    assert path is not None
    series, names = read_series(path)
    if not first:
        first[run["Name"]] = names
    ((other, order),) = first.items()
    if names != order:
        if odd := sorted(set(names) ^ set(order)):
            raise InputError(
                f"{run['Name']} and {other} have different regions: only one of them has "
                f"{listing(odd)}. Give every run the same columns, with n/a for a missing region."
            )
        series = series[:, pd.Index(names).get_indexer(order)]
    motion = facts.get("MeanFramewiseDisplacement")
    return Scan(
        run["Entities"], series, facts.get("RepetitionTime"), motion, facts["CensoringKnown"]
    )


def _atlas(output_dir: Path, settings: Mapping[str, Any], run: str, names: list[str]) -> Atlas:
    name = settings["atlas"]
    if settings["input"] == "parcellated":
        return named_regions(name, names)
    path = atlas_table(output_dir, name)
    regions = read_table(path, text=["name", "network"]) if path.exists() else None
    if regions is None or regions["name"].tolist() != names:
        raise InputError(
            f"{path.name} is missing from {output_dir}, or lists other regions than {run}; "
            f"copy it along with the subjects' folders, or {_REDO}."
        )
    return Atlas(name, regions)


def named_regions(atlas: str, names: Sequence[str]) -> Atlas:
    """The atlas of parcellated input, of which only the regions' names are known."""
    return Atlas(atlas, pd.DataFrame({"index": range(1, len(names) + 1), "name": names}))
