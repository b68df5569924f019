"""The participant level: from each subject's runs to regional series and connectivity."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.selection import subject_folders
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.participant.plan import Job, Plan
from bids_ecgcn.participant.regions import finished_atlases
from bids_ecgcn.participant.subject import Outcome, label, process_subject, write_page
from bids_ecgcn.report.neighbours import of_subjects
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.participant import LONGEST_TR
from bids_ecgcn.signal.quality import Quality
from bids_ecgcn.store import derivatives
from bids_ecgcn.store.ownership import COPY_MARK
from bids_ecgcn.store.pages import remove_orphan_pages
from bids_ecgcn.store.records import Status
from bids_ecgcn.store.regions import write_input_atlas
from bids_ecgcn.store.status import read_status

# Threads spare each worker its imports, and inflating releases the interpreter lock. Beyond this
# many, the rest of the work would queue for the lock, and one process would grow too large.
MAX_THREADS = 4
FEW_TABLES = 50  # So few parcellated runs are done before worker processes would have started
NOTES: dict[str, Callable[[Quality], object]] = {
    "TR taken from the image header, for want of a sidecar": (
        lambda run: run.repetition_time_source == "header"
    ),
    "No motion is recorded, so --max-mean-fd was not applied to": (
        lambda run: (
            (run.kept_volumes or run.input_matrix) and run.mean_framewise_displacement is None
        )
    ),
    f"--min-seconds was not applied with a true TR (see --tr), but with {LONGEST_TR} s, to": (
        lambda run: run.kept_volumes and run.repetition_time is None
    ),
    "Ready-made matrices, so --min-seconds was not applied to": lambda run: run.input_matrix,
    "Breathing shows as motion at this short TR, so consider --motion-filter for": (
        lambda run: run.breathing_frequency and not run.motion_filter_band
    ),
    "Empty volumes were dropped (see EmptyVolumes in the status file)": lambda r: r.empty_volumes,
    "Confounds that never vary were not used (ConstantConfounds)": lambda r: r.constant_confounds,
    "No Granger matrix, for want of volumes known to be neighbours": lambda r: r.skipped_measures,
    "The SEM did not reach --ec-tolerance": lambda run: run.unconverged_measures,
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """What became of the selected runs, by name. `excluded` and `failed` give the reasons."""

    done: list[str] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    reused: int = 0  # How many were finished already


def run_participant(
    input_dir: Path | str, output_dir: Path | str, settings: ParticipantSettings | None = None
) -> Summary:
    """Process the selected subjects. A rerun does only what is not finished.

    Raises `InputError` for a bad call, or when no selected run has data that could be read.
    """
    settings = ParticipantSettings.given(settings)
    input_dir, output_dir = Path(input_dir), Path(output_dir).absolute()
    compute = Compute.from_settings(settings)
    if settings.reports_only:
        return _write_pages(output_dir, settings, compute)
    plan = Plan.of(input_dir, output_dir, settings)
    if settings.dry_run:
        from bids_ecgcn.participant.dry_run import show_plan

        show_plan(input_dir, plan)
        return Summary()

    jobs, dataset, parcellations = plan.jobs, plan.context.dataset, plan.context.parcellations
    remove_orphan_pages(output_dir)
    copies = set(output_dir.glob(f"*{COPY_MARK}*")) if output_dir.is_dir() else None
    derivatives.write_dataset(output_dir, dataset, plan.atlases)
    for parcellation in parcellations.values():
        derivatives.write_atlas(output_dir, parcellation.atlas, parcellation.description)
    for atlas in plan.input_atlases:
        write_input_atlas(output_dir, atlas, settings.regions)

    if any(run.parcellated for job in jobs for run in job.runs):
        log.info("The input is already parcellated, so it is not denoised again.")

    threads = 1 if settings.scheduler else min(MAX_THREADS, compute.workers // len(jobs))
    if parcellations:
        light = settings.no_reports and compute.workers <= MAX_THREADS
    else:
        light = sum(len(job.runs) for job in jobs) <= FEW_TABLES
    work = partial(process_subject, plan.context, plan.predictor, threads)
    processes, folders = bool(settings.scheduler or not light), (dataset.root, output_dir)
    around = {} if settings.no_reports else of_subjects(dataset.subjects())
    tasks = [(job, around.get(job.subject.name)) for job in jobs]
    outcomes = compute.map(work, tasks, "Subjects", processes, folders=folders)
    times = {r.name: r.quality.repetition_time for each in outcomes for r in each.records}
    if settings.tr and (own := [n for n, tr in times.items() if tr not in (None, settings.tr)]):
        log.warning("These state another TR than --tr, and keep their own: %s.", listing(own))
    if copies is not None:
        outcomes[0].copies += [p.name for p in output_dir.glob(f"*{COPY_MARK}*") if p not in copies]
    return _summarise(jobs, outcomes, len(plan.atlases) > 1)


def _write_pages(output_dir: Path, settings: ParticipantSettings, compute: Compute) -> Summary:
    subjects = (
        subject_folders(output_dir, settings.participant_label) if output_dir.is_dir() else []
    )
    if not subjects:
        raise InputError(f"{output_dir} has no participant outputs; run without --reports-only.")
    if not settings.dry_run:
        remove_orphan_pages(output_dir)
        if settings.regions:
            runs = (run for subject in subjects for run in read_status(output_dir, subject).runs)
            for atlas in finished_atlases(output_dir, runs, settings.regions):
                write_input_atlas(output_dir, atlas, settings.regions)
        work = partial(write_page, output_dir)
        around = of_subjects(subject_folders(output_dir, ()))
        tasks = [(subject, around[subject]) for subject in subjects]
        compute.map(work, tasks, "Pages", processes=True, folders=[output_dir])
    log.info("Pages %s: %d.", "to write" if settings.dry_run else "written", len(subjects))
    return Summary()


def _summarise(jobs: Sequence[Job], outcomes: Sequence[Outcome], several_atlases: bool) -> Summary:
    records = [record for outcome in outcomes for record in outcome.records]
    done, excluded, failed = (
        {
            label(record, several_atlases): record.reason
            for record in records
            if record.status is state
        }
        for state in (Status.DONE, Status.EXCLUDED, Status.FAILED)
    )
    failed |= {name: error for outcome in outcomes for name, error in outcome.errors.items()}
    for state, reasons in ((Status.EXCLUDED, excluded), (Status.FAILED, failed)):
        for name, reason in reasons.items():
            log.warning("%s %s: %s", name, state, reason)
    notes = {
        "No run to take": [job.subject.name for job in jobs if not job.runs],
        "Kept as finished, though inputs are absent now (to drop one, delete its outputs)": [
            name for each in outcomes for name in each.absent
        ],
        "No longer in the input, --atlas or --denoise, so withdrawn": [
            n for each in outcomes for n in each.forgotten
        ],
        "Files that were edited or are not the app's stood in its way, and are kept as": [
            name for each in outcomes for name in each.copies
        ],
        "Their runs changed, so their scores were withdrawn (--model scores them again)": [
            job.subject.name for job, each in zip(jobs, outcomes, strict=True) if each.unscored
        ],
    }
    for note, applies in NOTES.items():
        notes[note] = [record.name for record in records if applies(record.quality)]
    for job, outcome in zip(jobs, outcomes, strict=True):
        for code in outcome.flags:
            notes.setdefault(f"Scored, but flagged {code}", []).append(job.subject.name)
    for note, names in notes.items():
        if names:
            log.warning("%s: %s.", note, listing(dict.fromkeys(names)))
    reused = sum(outcome.reused for outcome in outcomes)
    kept = f" {reused} were finished already." if reused else ""
    log.info(
        "Runs: %d done, %d excluded, %d failed.%s", len(done), len(excluded), len(failed), kept
    )
    return Summary(list(done), excluded, failed, reused)
