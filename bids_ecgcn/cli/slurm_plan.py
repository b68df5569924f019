"""What a study's Slurm jobs have to do. Mistakes are caught here, not after hours in the queue."""

import logging
from dataclasses import replace
from pathlib import Path

from bids_ecgcn.errors import listing
from bids_ecgcn.io import derivatives, status
from bids_ecgcn.io.diagnoses import read_diagnoses
from bids_ecgcn.io.discovery import Subject, find_dataset
from bids_ecgcn.io.participants import read_participants
from bids_ecgcn.io.renderings import Chooser
from bids_ecgcn.io.selection import Selection, subject_folders
from bids_ecgcn.io.tables import read_json
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.workflows.participant import _find_subjects, _load_atlas, _load_model
from bids_ecgcn.workflows.participant_reuse import left_input
from bids_ecgcn.workflows.participant_run import Context
from bids_ecgcn.workflows.participant_subject import Job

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
    jobs = [Job(each, chooser.runs(each)) for each in subjects if each.selected or each.ambiguous]
    predictor = _load_model(input_dir, context, jobs)
    model = predictor.model.about["Checksum"] if predictor else None
    to_do = [job for job in jobs if not _finished(context, selection, model, job)]
    log.info("Subjects: %d finished, %d to do.", len(jobs) - len(to_do), len(to_do))
    return [_for_one(settings, job.subject) for job in to_do]


def check_group(input_dir: Path, settings: GroupSettings) -> None:
    if settings.analysis != "classify":
        return
    from bids_ecgcn.models.registry import classifiers

    classifiers(settings.models)
    subjects = subject_folders(find_dataset(input_dir).root, settings.participant_label)
    scanned = dict.fromkeys(subjects, settings.session_label)
    table = read_participants(input_dir, settings.participants_file, scanned)
    read_diagnoses(table, settings.label_column, settings.case, settings.control)


def _finished(context: Context, selection: Selection, model: str | None, job: Job) -> bool:
    """Whether the subject's job would change nothing. `model` is the checksum of --model."""
    output_dir, subject = context.output_dir, job.subject
    earlier = status.read_status(output_dir, subject.name)
    if subject.ambiguous or not earlier["Finished"]:
        return False
    if not context.settings.no_reports and not (output_dir / f"{subject.name}.html").is_file():
        return False
    withdrawn, _ = left_input(context, subject, job.runs, selection)
    records = [
        status.finished_record(output_dir, run.entities, context.fingerprint(run))
        for run in job.runs
    ]
    if withdrawn or not all(record in earlier["Runs"] for record in records):
        return False
    if model is None or not any(record and record["Status"] == status.DONE for record in records):
        return True
    prediction = output_dir / subject.name / f"{subject.name}_prediction.json"
    return prediction.is_file() and read_json(prediction).get("ModelChecksum") == model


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
