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
from bids_ecgcn.settings.participant import differences
from bids_ecgcn.store.derivatives import SERIES, atlas_table, check_format
from bids_ecgcn.store.records import RunRecord, Status
from bids_ecgcn.store.status import SubjectStatus, read_status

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
    output_dir: Path | str, settings: CommonSettings, input_dir: Path | str | None = None
) -> ParticipantOutputs:
    """Read the selected runs. Their spaces, grids, TRs and lengths may differ; nothing else may."""
    output_dir = Path(output_dir)
    statuses = _statuses(output_dir, settings)
    selected = _selected(statuses, settings)
    judged = [run for runs in selected.values() for run in runs if run.status is not Status.FAILED]
    shared = _shared_settings(judged)
    scans: dict[str, list[Scan]] = defaultdict(list)
    names: dict[str, list[str]] = {}
    left_out = {}
    for subject, status in statuses.items():
        problems = [] if status.finished else [f"Its job has not finished; {_REDO}."]
        for run in selected[subject]:
            if problem := _problem(output_dir, run):
                problems.append(f"{run.name} {problem}")
            else:
                scans[subject].append(_scan(output_dir, run, names))
        if subject not in scans:
            left_out[subject] = " ".join(problems) or status.reason or _why_none(status, judged)
        elif len(problems) > sum(run.status is Status.EXCLUDED for run in selected[subject]):
            log.warning("%s is used without some runs. %s", subject, " ".join(problems))
    if not scans:
        subject, reason = next(iter(left_out.items()))
        raise InputError(f"{output_dir} has no usable run. For example, {subject}: {reason}")
    atlas = _atlas(output_dir, shared, *next(iter(names.items())))
    simulated = any(run.simulated for run in judged)
    runs = _described([run for run in judged if run.status is Status.DONE])
    if len({space.startswith("fs") for space in runs["Spaces"]}) > 1:
        log.warning("Some runs were read from surfaces and some from volumes; --space picks one.")
    return ParticipantOutputs(atlas, dict(scans), left_out, shared, simulated, runs)


def _described(runs: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """A task or session is an empty text where a run's name has none."""
    return {
        "Spaces": sorted(filter(None, {run.quality.space for run in runs})),
        "Tasks": sorted({run.entities.get("task", "") for run in runs}),
        "Sessions": sorted({run.entities.get("ses", "") for run in runs}),
        "RepetitionTimes": sorted(filter(None, {run.quality.repetition_time for run in runs})),
    }


def _why_none(status: SubjectStatus, taken: Sequence[RunRecord]) -> str:
    own, tasks = ({run.entities.get("task", "") for run in runs} for runs in (status.runs, taken))
    if tasks and own.isdisjoint(tasks):
        return (
            f"Its task is {listing(sorted(own))}, not {listing(sorted(tasks))}; to take it too, "
            f"give --task-id {' '.join(sorted(own | tasks))}."
        )
    names = listing((run.name for run in status.runs), 3)
    return f"--session-label, --task-id and the filter select none of its runs ({names})."


def _statuses(output_dir: Path, settings: CommonSettings) -> dict[str, SubjectStatus]:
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
    statuses: Mapping[str, SubjectStatus], settings: CommonSettings
) -> dict[str, list[RunRecord]]:
    """Each subject's runs that are asked for, each acquisition once."""
    selection = Selection.of(settings)
    runs = [run.entities for status in statuses.values() for run in status.runs]
    if runs:
        check_labels(settings, runs)
    tasks = selection.tasks([run.get("task", "") for run in runs if selection.takes(run)])
    selected = {}
    for subject, status in statuses.items():
        once = {
            acquisition(run.entities): run
            for run in sorted(status.runs, key=lambda run: run.status is Status.DONE)
            if selection.takes(run.entities) and run.entities.get("task", "") in tasks
        }
        selected[subject] = [run for _, run in sorted(once.items())]
    return selected


def _shared_settings(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """Excluded runs count too: under the others' settings they might have stayed."""
    for run in runs:
        texts = [
            f"{name} is {one} for {runs[0].name} but {other} for {run.name}"
            for name, (one, other) in differences(runs[0].settings, run.settings).items()
        ]
        if texts:
            raise InputError(
                f"The participant outputs were made with different settings: "
                f"{'; '.join(texts[:4])}. Rerun the participant level with one set of options."
            )
    return dict(runs[0].settings) if runs else {}


def _problem(output_dir: Path, run: RunRecord) -> str:
    if run.status is not Status.DONE:
        return f"{run.status}: {run.reason}"
    if not run.quality.regions_known:
        return (
            "cannot be compared with other runs: its columns are numbered by position and may not "
            "be the whole atlas. Give the input's columns their regions' names."
        )
    path = run.output(output_dir, SERIES)
    if path is None or not run.is_intact(path):
        return f"has a series that is missing or has changed since it was written; {_REDO}."
    return ""


def _scan(output_dir: Path, run: RunRecord, first: dict[str, list[str]]) -> Scan:
    """Read a run, with its regions in the order of the `first` run that was read."""
    path, quality = run.output(output_dir, SERIES), run.quality
    assert path is not None
    series, names = read_series(path)
    if not first:
        first[run.name] = names
    ((other, order),) = first.items()
    if names != order:
        if odd := sorted(set(names) ^ set(order)):
            raise InputError(
                f"{run.name} and {other} have different regions: only one of them has "
                f"{listing(odd)}. Give every run the same columns, with n/a for a missing region."
            )
        series = series[:, pd.Index(names).get_indexer(order)]
    motion = quality.mean_framewise_displacement
    return Scan(run.entities, series, quality.repetition_time, motion, quality.censoring_known)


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
