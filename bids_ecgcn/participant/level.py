"""The participant level: from each subject's runs to regional series and connectivity.

`run_participant` plans the call, writes the files that all subjects share, and runs one job for
each subject. A job (`process_subject`) writes only its subject's files, so jobs may run side by
side in threads, in processes or on other machines.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import sweep
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.participant.dry_run import show_plan
from bids_ecgcn.participant.plan import ParticipantPlan, SubjectJob, finished_atlases
from bids_ecgcn.participant.run import ParticipantCall, explain, kept_result, process_file
from bids_ecgcn.participant.score import Scorer
from bids_ecgcn.report.neighbours import Neighbours, of_subjects
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.participant import LONGEST_TR
from bids_ecgcn.signal.quality import Quality
from bids_ecgcn.store.derivatives import (
    copy_atlas_image,
    desc_of,
    subjects_in,
    write_atlas,
    write_atlas_image,
    write_dataset,
    write_input_atlas,
)
from bids_ecgcn.store.manifest import COPY_MARK, remove_orphan_pages
from bids_ecgcn.store.runs import (
    RunRecord,
    Status,
    begin_run,
    current_records,
    last_results,
    read_status,
    record_prediction,
    withdraw_prediction,
    withdraw_run,
    write_receipt,
    write_status,
)

# Threads spare each worker its imports, and inflating releases the interpreter lock. Beyond this
# many, the rest of the work would queue for the lock, and one process would grow too large.
MAX_THREADS = 4
FEW_TABLES = 50  # So few parcellated runs are done before worker processes would have started
# Each warning, with the test that picks the runs to name in it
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
_COPIES = f"*{COPY_MARK}*"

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
    input_dir = Path(input_dir)
    output_dir = Path(output_dir).absolute()
    compute = Compute.from_settings(settings)
    if settings.reports_only:
        return _write_pages(output_dir, settings, compute)
    plan = ParticipantPlan.of(input_dir, output_dir, settings)
    if settings.dry_run:
        show_plan(input_dir, plan)
        return Summary()

    jobs = plan.jobs
    dataset = plan.call.dataset
    parcellations = plan.call.parcellations
    remove_orphan_pages(output_dir)
    copies = set(output_dir.glob(_COPIES)) if output_dir.is_dir() else None
    write_dataset(output_dir, dataset, plan.atlases)
    for parcellation in parcellations.values():
        write_atlas(output_dir, parcellation.atlas, parcellation.description)
        write_atlas_image(output_dir, parcellation)
    for atlas in plan.input_atlases:
        write_input_atlas(output_dir, atlas, settings.regions)
        copy_atlas_image(output_dir, dataset.root, atlas.name)

    if any(run.parcellated for job in jobs for run in job.runs):
        log.info("The input is already parcellated, so it is not denoised again.")

    threads = 1 if settings.scheduler else min(MAX_THREADS, compute.workers // len(jobs))
    # Light work is done on threads, and spares the start of worker processes.
    if parcellations:
        light = settings.no_reports and compute.workers <= MAX_THREADS
    else:
        light = sum(len(job.runs) for job in jobs) <= FEW_TABLES
    work = partial(process_subject, plan.call, plan.predictor, threads)
    processes = bool(settings.scheduler or not light)
    folders = (dataset.root, output_dir)
    around = {} if settings.no_reports else of_subjects(dataset.subjects())
    tasks = [(job, around.get(job.subject.name)) for job in jobs]
    outcomes = compute.map(work, tasks, "Subjects", processes, folders=folders)
    times = {r.name: r.quality.repetition_time for each in outcomes for r in each.records}
    own = [name for name, seconds in times.items() if seconds not in (None, settings.tr)]
    if settings.tr and own:
        log.warning("These state another TR than --tr, and keep their own: %s.", listing(own))
    if not settings.no_reports:
        _update_index(output_dir)
    if copies is not None:
        outcomes[0].copies += [p.name for p in output_dir.glob(_COPIES) if p not in copies]
    return _summarise(jobs, outcomes, len(plan.atlases) > 1)


@dataclass
class SubjectResult:
    """What a job tells the caller. Workers do not log: their messages would be lost."""

    records: list[RunRecord] = field(default_factory=list)
    reused: int = 0
    absent: list[str] = field(default_factory=list)  # Kept, though inputs are out of reach
    withdrawn: list[str] = field(default_factory=list)  # Runs, atlases or strategies
    errors: dict[str, str] = field(default_factory=dict)  # Of steps that belong to no one run
    flags: list[str] = field(default_factory=list)  # Reasons to doubt --model's score
    unscored: bool = False  # An earlier score was withdrawn, and none took its place
    copies: list[str] = field(default_factory=list)  # Of the user's files that were in the way


def process_subject(
    call: ParticipantCall,
    predictor: Scorer | None,
    workers: int,
    task: tuple[SubjectJob, Neighbours | None],
) -> SubjectResult:
    """Do a subject's steps in order, with its runs on up to `workers` threads."""
    job, around = task
    output_dir = call.output_dir
    subject = job.subject
    outcome = SubjectResult()
    folder = output_dir / subject.name
    copies = set(folder.rglob(_COPIES))
    if predictor or job.withdrawn:
        outcome.unscored = withdraw_prediction(folder)
    _withdraw(output_dir, job.withdrawn, outcome)
    _process_runs(call, job, workers, outcome)
    if subject.ambiguous:
        outcome.errors[subject.name] = subject.reason
    if predictor:
        _score(call, predictor, folder, outcome)

    sweep(folder.rglob("*.partial"))
    for session in {record.entities.get("ses") for record in (*outcome.records, *job.withdrawn)}:
        write_status(output_dir, subject.name, session)
    no_runs = not current_records(output_dir, subject.name)
    write_status(output_dir, subject.name, None, subject.reason if no_runs else "")

    if not call.settings.no_reports:
        try:
            write_page(output_dir, (subject.name, around))
        except Exception as error:
            outcome.errors[f"{subject.name}.html"] = explain(error, call)
    outcome.copies = sorted(path.name for path in set(folder.rglob(_COPIES)) - copies)
    return outcome


def write_page(output_dir: Path, task: tuple[str, Neighbours | None]) -> None:
    # Imported here, so that --no-reports loads none of the pages' libraries.
    from bids_ecgcn.report.subject import write_subject_page

    write_subject_page(output_dir, *task)


def _update_index(output_dir: Path) -> None:
    from bids_ecgcn.report.index import update_index  # As in `write_page`

    update_index(output_dir)


def _process_runs(
    call: ParticipantCall, job: SubjectJob, workers: int, outcome: SubjectResult
) -> None:
    """Keep or make the result of each run under each denoising strategy."""
    output_dir = call.output_dir
    subject = job.subject.name
    earlier_atlases = {record.atlas for record in last_results(output_dir, subject)}
    strategies = call.under_each_strategy()
    kept = {}
    to_do = defaultdict(list)  # By file, so that its atlases share one reading
    for run in job.runs:
        missing = []
        for own in strategies:
            result = kept_result(own, run)
            if result:
                write_receipt(output_dir, result.record)
                kept[own.key(run)] = result
            else:
                missing.append(own)
        if missing:
            begin_run(missing[0].files(run))  # So that a killed job leaves every run marked.
            to_do[run.name, run.data[0].path if run.data else None].append(run)
    outcome.reused = len(kept)
    outcome.absent = [each.record.name for each in kept.values() if each.absent]

    redone = {(run.name, run.atlas) for run in job.runs if call.key(run) not in kept}
    # A score of the earlier series would no longer hold. A new atlas changes none of them.
    if any(atlas in {"", *earlier_atlases} for _, atlas in redone):
        outcome.unscored |= withdraw_prediction(output_dir / subject)

    records = {key: each.record for key, each in kept.items()}
    work = partial(process_file, call, kept)
    tasks = list(to_do.values())
    threaded = min(workers, len(tasks)) > 1
    for made in Compute(workers).map(work, tasks) if threaded else map(work, tasks):
        records |= {record.key: record for record in made}
    keys = [own.key(run) for own in strategies for run in job.runs]
    outcome.records = [records[key] for key in keys if key in records]

    # Of a run that was redone, a strategy that this call did not renew is out of date.
    listed = current_records(output_dir, subject)
    outdated = [r for r in listed if (r.name, r.atlas) in redone and r.key not in records]
    _withdraw(output_dir, outdated, outcome)


def _score(call: ParticipantCall, predictor: Scorer, folder: Path, outcome: SubjectResult) -> None:
    """Score with --model. As at the group level, a run counts only if done under every atlas."""
    own = [record for record in outcome.records if record.strategy == predictor.strategy]
    unusable = {record.name for record in own if record.status is not Status.DONE}
    done = [record for record in own if record.name not in unusable]
    if not done:
        return
    try:
        outcome.flags = list(predictor.predict(call.output_dir, folder.name, done))
        outcome.unscored = False
    except Exception as error:
        outcome.errors[f"{folder.name}_prediction.tsv"] = explain(error, call)
    record_prediction(folder)


def _withdraw(output_dir: Path, records: Sequence[RunRecord], outcome: SubjectResult) -> None:
    for record in records:
        withdraw_run(record.files(output_dir))
        outcome.withdrawn.append(_label(record, with_atlas=bool(record.atlas)))


def _label(record: RunRecord, with_atlas: bool) -> str:
    """A record as messages name it."""
    atlas = f"_atlas-{record.atlas}" if with_atlas else ""
    strategy = f"_{desc_of(record.strategy)}" if record.strategy else ""
    return record.name + atlas + strategy


def _write_pages(output_dir: Path, settings: ParticipantSettings, compute: Compute) -> Summary:
    """`--reports-only`: write the subjects' pages again from their outputs."""
    subjects = subjects_in(output_dir, settings.participant_label)
    if not subjects:
        raise InputError(f"{output_dir} has no participant outputs; run without --reports-only.")
    if not settings.dry_run:
        remove_orphan_pages(output_dir)
        if settings.regions:
            runs = (run for subject in subjects for run in read_status(output_dir, subject).runs)
            for atlas in finished_atlases(output_dir, runs, settings.regions):
                write_input_atlas(output_dir, atlas, settings.regions)
        work = partial(write_page, output_dir)
        around = of_subjects(subjects_in(output_dir))
        tasks = [(subject, around[subject]) for subject in subjects]
        compute.map(work, tasks, "Pages", processes=True, folders=[output_dir])
        _update_index(output_dir)
    log.info("Pages %s: %d.", "to write" if settings.dry_run else "written", len(subjects))
    return Summary()


def _summarise(
    jobs: Sequence[SubjectJob], outcomes: Sequence[SubjectResult], several_atlases: bool
) -> Summary:
    """Log what became of the runs, and what the user should know about them."""
    records = [record for outcome in outcomes for record in outcome.records]
    reasons: dict[Status, dict[str, str]] = {state: {} for state in Status}
    for record in records:
        reasons[record.status][_label(record, several_atlases)] = record.reason
    done = reasons[Status.DONE]
    excluded = reasons[Status.EXCLUDED]
    failed = reasons[Status.FAILED]
    for outcome in outcomes:
        failed |= outcome.errors
    for state in (Status.EXCLUDED, Status.FAILED):
        for name, reason in reasons[state].items():
            log.warning("%s %s: %s", name, state, reason)
    notes = {
        "No run to take": [job.subject.name for job in jobs if not job.runs],
        "Kept as finished, though inputs are absent now (to drop one, see --exclude)": [
            name for each in outcomes for name in each.absent
        ],
        "No longer in the input, --atlas or --denoise, so withdrawn": [
            name for each in outcomes for name in each.withdrawn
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
