"""What a participant-level call is to do. A bad call is refused before anything is written."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import Dataset, Subject, find_dataset, find_subject
from bids_ecgcn.inputs.bids.runs import Chooser, Run
from bids_ecgcn.inputs.bids.selection import Selection, check_labels, subject_folders
from bids_ecgcn.participant.reuse import left_input, result_as_asked
from bids_ecgcn.participant.run import Context
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.store.derivatives import check_output_dir
from bids_ecgcn.store.records import RunRecord

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation
    from bids_ecgcn.participant.score import Predictor

LEAST_MB = 200
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    subject: Subject
    runs: Sequence[Run]  # With the finished ones whose files are all gone
    withdrawn: Sequence[RunRecord]  # Earlier runs that were renamed or taken out

    @property
    def entities(self) -> list[Mapping[str, str]]:
        """Of every run that a label may name: those in the input, and the finished ones."""
        return [run.entities for runs in (self.subject.found, self.runs) for run in runs]


@dataclass(frozen=True)
class Plan:
    context: Context
    jobs: Sequence[Job]
    predictor: "Predictor | None"

    @classmethod
    def of(cls, input_dir: Path, output_dir: Path, settings: ParticipantSettings) -> Self:
        if settings.mem_mb and settings.mem_mb < LEAST_MB:
            raise InputError(f"The participant level needs about {LEAST_MB} MB; raise --mem-mb.")
        dataset, selection = find_dataset(input_dir), Selection.of(settings)
        check_output_dir(output_dir, input_dir, dataset)
        subjects = _find_subjects(dataset, settings, selection)
        images = any(run.images for subject in subjects for run in subject.selected)
        parcellation, space = _atlas(settings) if images else (None, None)
        chooser = Chooser(dataset, settings, selection, space)
        context = Context(dataset, output_dir, settings, selection, parcellation)
        jobs = [_job(context, chooser, subject) for subject in subjects]
        _check_runs(settings, jobs)
        runs = [run for job in jobs for run in job.runs]
        usable = (not run.problem or result_as_asked(context, run) for run in runs)
        if not settings.dry_run and not any(usable):
            raise InputError(runs[0].problem)
        predictor = None
        if settings.model:
            from bids_ecgcn.participant.score import Predictor

            predictor = Predictor.prepare(input_dir, context, runs)
        if not settings.participant_label and output_dir.is_dir():
            _warn_of_strays(dataset, output_dir)
        return cls(context, jobs, predictor)


def _find_subjects(
    dataset: Dataset, settings: ParticipantSettings, selection: Selection
) -> list[Subject]:
    names = subject_folders(dataset.root, settings.participant_label)
    names = [name for name in names if selection.allows({"sub": name[4:]}, ["sub"])]
    if not names:
        raise InputError(
            f"{dataset.root} has no sub-* folder to take, of fMRIPrep's output or of "
            f"*_timeseries.tsv files; {dataset.remedy}"
        )
    return [find_subject(dataset, name, selection) for name in names]


def _job(context: Context, chooser: Chooser, subject: Subject) -> Job:
    runs = chooser.runs(subject)
    withdrawn, absent = left_input(context, subject, runs)
    return Job(subject, [*runs, *absent], withdrawn)


def _check_runs(settings: ParticipantSettings, jobs: Sequence[Job]) -> None:
    if known := [entities for job in jobs for entities in job.entities]:
        check_labels(settings, known)
    if not any(job.runs for job in jobs):
        subjects = (job.subject for job in jobs)
        raise InputError(max(subjects, key=lambda each: (each.ambiguous, bool(each.found))).reason)


def _atlas(settings: ParticipantSettings) -> tuple["Parcellation | None", str | None]:
    """The atlas and its space. Loading a named one could start a download, so no dry run does."""
    from bids_ecgcn.inputs.atlases import load_atlas, standard_name
    from bids_ecgcn.inputs.atlases.spaces import NLIN6, NLIN2009

    if settings.dry_run and (name := standard_name(settings.atlas)):
        return None, NLIN2009 if name.startswith("Schaefer") else NLIN6
    parcellation = load_atlas(settings.atlas)
    return parcellation, parcellation.space


def _warn_of_strays(dataset: Dataset, output_dir: Path) -> None:
    if strays := set(subject_folders(output_dir, ())) - set(subject_folders(dataset.root, ())):
        log.warning(
            "In the output but not in the input: %s. The group level takes them all the same; "
            "to drop one, delete its outputs.",
            listing(sorted(strays)),
        )
