"""What a study's Slurm jobs have to do. Mistakes are caught here, not after hours in the queue."""

import logging
from dataclasses import replace
from pathlib import Path

from bids_ecgcn.errors import listing
from bids_ecgcn.io import derivatives, status
from bids_ecgcn.io.diagnoses import read_diagnoses
from bids_ecgcn.io.discovery import Subject, find_dataset
from bids_ecgcn.io.participants import read_participants
from bids_ecgcn.io.renderings import Chooser, Run
from bids_ecgcn.io.selection import Selection, subject_folders
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.workflows.participant import _find_subjects, _load_atlas
from bids_ecgcn.workflows.participant_run import Context

log = logging.getLogger(__name__)


def missing(
    input_dir: Path, output_dir: Path, settings: ParticipantSettings
) -> list[ParticipantSettings]:
    """The settings of a call for each subject that is not finished under `settings`."""
    dataset, selection = find_dataset(input_dir), Selection.of(settings)
    derivatives.check_output_dir(output_dir, input_dir, dataset)
    subjects = _find_subjects(dataset, settings, selection)
    parcellation = _load_atlas(subjects, settings)
    chooser = Chooser(dataset, settings, selection, parcellation.space if parcellation else None)
    context = Context(dataset, output_dir, settings, parcellation)
    if idle := [each.name for each in subjects if not (each.selected or each.ambiguous)]:
        log.warning("No run to take: %s.", listing(idle))
    taken = [each for each in subjects if each.selected or each.ambiguous]
    to_do = [each for each in taken if not _finished(context, each, chooser.runs(each))]
    log.info("Subjects: %d finished, %d to do.", len(taken) - len(to_do), len(to_do))
    return [_for_one(settings, subject) for subject in to_do]


def check_group(input_dir: Path, settings: GroupSettings) -> None:
    if settings.analysis != "classify":
        return
    from bids_ecgcn.models.registry import classifiers

    classifiers(settings.models)
    subjects = subject_folders(find_dataset(input_dir).root, settings.participant_label)
    scanned = dict.fromkeys(subjects, settings.session_label)
    table = read_participants(input_dir, settings.participants_file, scanned)
    read_diagnoses(table, settings.label_column, settings.case, settings.control)


def _finished(context: Context, subject: Subject, runs: list[Run]) -> bool:
    output_dir = context.output_dir
    if subject.ambiguous or not status.read_status(output_dir, subject.name)["Finished"]:
        return False
    if not context.settings.no_reports and not (output_dir / f"{subject.name}.html").is_file():
        return False
    found = {tuple(sorted(run.entities.items())) for run in runs}
    selection = Selection.of(context.settings)
    earlier = (record["Entities"] for record in status.receipts(output_dir, subject.name))
    if any(selection.takes(each) and tuple(sorted(each.items())) not in found for each in earlier):
        return False  # A run has left the input, and the job must withdraw it
    return all(status.finished_record(output_dir, r.entities, context.fingerprint(r)) for r in runs)


def _for_one(settings: ParticipantSettings, subject: Subject) -> ParticipantSettings:
    """A call refuses a session or task that none of its subjects has, so name only this one's."""

    def own(key: str, labels: tuple[str, ...]) -> tuple[str, ...]:
        present = {run.entities.get(key) for run in subject.found}
        return tuple(label for label in labels if label in present) or labels

    return replace(
        settings,
        participant_label=(subject.name,),
        session_label=own("ses", settings.session_label),
        task_id=own("task", settings.task_id),
    )
