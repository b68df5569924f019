"""One subject's job: its runs, then its status files, then its page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bids_ecgcn.compute import Compute
from bids_ecgcn.io import status
from bids_ecgcn.io.discovery import Subject
from bids_ecgcn.io.names import acquisition
from bids_ecgcn.io.renderings import Run
from bids_ecgcn.io.selection import Selection
from bids_ecgcn.io.status import Record
from bids_ecgcn.workflows.participant_run import Context, explain, process_run


@dataclass(frozen=True)
class Job:
    subject: Subject
    runs: Sequence[Run]


@dataclass
class Outcome:
    """What a job tells the caller. Workers do not log: their messages would be lost."""

    records: list[Record] = field(default_factory=list)
    reused: int = 0
    forgotten: list[str] = field(default_factory=list)  # Earlier runs that left the input
    errors: dict[str, str] = field(default_factory=dict)  # Of steps that belong to no one run


def process_subject(context: Context, selection: Selection, workers: int, job: Job) -> Outcome:
    """Do a subject's steps in order, with its runs on up to `workers` threads."""
    output_dir, subject = context.output_dir, job.subject
    outcome = Outcome()
    gone = _gone(output_dir, job, selection)
    for record in gone:
        status.begin(output_dir, record["Entities"])
        status.forget(output_dir, record)
        outcome.forgotten.append(record["Name"])
    _process_runs(context, job.runs, workers, outcome)
    if subject.ambiguous:
        outcome.errors[subject.name] = subject.reason

    status.sweep(output_dir / subject.name)
    for session in {record["Entities"].get("ses") for record in (*outcome.records, *gone)}:
        status.write_status(output_dir, subject.name, session)
    no_runs = not status.receipts(output_dir, subject.name)
    status.write_status(output_dir, subject.name, None, subject.reason if no_runs else "")

    if not context.settings.no_reports:
        try:
            write_page(output_dir, subject.name)
        except Exception as error:
            outcome.errors[f"{subject.name}.html"] = explain(error, context)
    return outcome


def write_page(output_dir: Path, subject: str) -> None:
    from bids_ecgcn.report.subject import write_subject_page

    write_subject_page(output_dir, subject)


def _process_runs(context: Context, runs: Sequence[Run], workers: int, outcome: Outcome) -> None:
    records, to_do = {}, []
    for run in runs:
        inputs = context.fingerprint(run)
        if record := status.finished_record(context.output_dir, run.entities, inputs):
            records[run.name] = record
        else:
            status.begin(context.output_dir, run.entities)
            to_do.append((run, inputs))
    outcome.reused = len(records)
    if workers > 1 and len(to_do) > 1:
        fresh = Compute(workers).map(lambda task: process_run(context, *task), to_do)
    else:
        fresh = [process_run(context, *task) for task in to_do]
    records |= {record["Name"]: record for record in fresh}
    outcome.records = [records[run.name] for run in runs]


def _gone(output_dir: Path, job: Job, selection: Selection) -> list[Record]:
    """Earlier results that this call covers, whose run has left the input or has another name."""
    if job.subject.ambiguous:
        return []
    found = {acquisition(run.entities) for run in job.subject.found}
    names = {acquisition(run.entities): run.name for run in job.runs}
    return [
        record
        for record in status.receipts(output_dir, job.subject.name)
        if selection.takes(record["Entities"])
        and (
            (key := acquisition(record["Entities"])) not in found
            or names.get(key, record["Name"]) != record["Name"]
        )
    ]
