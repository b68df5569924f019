"""What a study's Slurm jobs have to do. Mistakes are caught here, not after hours in the queue."""

import logging
from dataclasses import replace
from pathlib import Path

from bids_ecgcn.cohort.enrolment import read_tables
from bids_ecgcn.cohort.phenotypes import categories
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.group import check_analysis
from bids_ecgcn.inputs.bids.discovery import find_dataset, find_subject
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.participant.plan import Job, Plan
from bids_ecgcn.participant.run import Context, kept_result
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.store import runs as status
from bids_ecgcn.store.group import check_replaceable, check_same_question
from bids_ecgcn.store.manifest import has_page
from bids_ecgcn.store.runs import Status

log = logging.getLogger(__name__)


def missing(
    input_dir: Path, output_dir: Path, settings: ParticipantSettings
) -> tuple[list[ParticipantSettings], list[Path]]:
    """A call's settings for each unfinished subject, and the status files that it will renew."""
    plan = Plan.of(input_dir, output_dir, settings)
    if idle := [job.subject.name for job in plan.jobs if not (job.runs or job.subject.ambiguous)]:
        log.warning("No run to take: %s.", listing(idle))
    jobs = [job for job in plan.jobs if job.runs or job.subject.ambiguous]
    model = plan.predictor.model.checksum if plan.predictor else None
    to_do = [job for job in jobs if not _finished(plan.context, model, job)]
    log.info("Subjects: %d finished, %d to do.", len(jobs) - len(to_do), len(to_do))
    outdated = {
        status.status_path(output_dir, job.subject.name, run.entities.get("ses"))
        for job in to_do
        for run in job.runs
    }
    return [_for_one(settings, job) for job in to_do], sorted(filter(Path.exists, outdated))


def check_group(
    input_dir: Path, output_dir: Path, settings: GroupSettings, pattern: str | None
) -> None:
    from bids_ecgcn.models.baselines import ACQUISITION
    from bids_ecgcn.models.identifiers import method_names
    from bids_ecgcn.models.registry import models_named

    check_analysis(settings)
    check_replaceable(output_dir, settings)
    if settings.analysis == "identify":
        method_names(settings.models)
        return
    if settings.model:  # It needs no table, and the participant level has checked the model
        return
    models_named(settings.models)
    dataset = find_dataset(input_dir, pattern)
    selection = Selection.of(settings)
    scanned = {}
    for subject in dataset.subjects(settings.participant_label):
        runs = find_subject(dataset, subject, selection).selected
        scanned[subject] = {run.entities["ses"] for run in runs if "ses" in run.entities}
    table, outcomes, _ = read_tables(input_dir, scanned, settings)
    check_same_question(output_dir, settings, outcomes.target([]))
    named = (*settings.phenotypes, *settings.adjusted_for, *settings.describe)
    for name in filter(None, (*named, settings.fold_column, settings.keep_together)):
        # Motion and the like are yet to be measured.
        if name.lower() not in ("none", "mean_fd", *ACQUISITION):
            categories(table, name)


def _finished(context: Context, model: str | None, job: Job) -> bool:
    """Whether the subject's job would change nothing. `model` is the checksum of --model."""
    output_dir = context.output_dir
    subject = job.subject
    earlier = status.read_status(output_dir, subject.name)
    if subject.ambiguous or not earlier.finished:
        return False
    if not context.settings.no_reports and not has_page(output_dir, subject.name):
        return False
    results = [kept_result(c, run) for c in (context, *context.further()) for run in job.runs]
    records = [result.record if result else None for result in results]
    if job.withdrawn or not all(record in (*earlier.runs, *earlier.further) for record in records):
        return False
    if model is None or not any(record and record.status is Status.DONE for record in records):
        return True
    prediction = output_dir / subject.name / f"{subject.name}_prediction.json"
    return prediction.is_file() and read_json(prediction).get("ModelChecksum") == model


def _for_one(settings: ParticipantSettings, job: Job) -> ParticipantSettings:
    """A call refuses a session or task that none of its subjects has, so name only this one's."""

    def own(key: str, labels: tuple[str, ...]) -> tuple[str, ...]:
        present = {entities.get(key) for entities in job.entities}
        return tuple(label for label in labels if label in present) or labels

    return replace(
        settings,
        participant_label=(job.subject.name,),
        session_label=own("ses", settings.session_label),
        task_id=own("task", settings.task_id),
    )
