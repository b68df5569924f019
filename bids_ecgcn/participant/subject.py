"""One subject's job: its runs, then its status files, then its page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.participant.plan import Job
from bids_ecgcn.participant.reuse import kept_result
from bids_ecgcn.participant.run import Context, explain, process_run
from bids_ecgcn.store import status
from bids_ecgcn.store.predictions import withdraw_prediction
from bids_ecgcn.store.records import RunRecord, Status

if TYPE_CHECKING:
    from bids_ecgcn.participant.score import Predictor


@dataclass
class Outcome:
    """What a job tells the caller. Workers do not log: their messages would be lost."""

    records: list[RunRecord] = field(default_factory=list)
    reused: int = 0
    absent: list[str] = field(default_factory=list)  # Kept, though inputs are out of reach
    forgotten: list[str] = field(default_factory=list)  # Earlier runs that left the input
    errors: dict[str, str] = field(default_factory=dict)  # Of steps that belong to no one run
    flags: list[str] = field(default_factory=list)  # Reasons to doubt --model's score
    unscored: bool = False  # An earlier score was withdrawn, and none took its place


def process_subject(
    context: Context, predictor: "Predictor | None", workers: int, job: Job
) -> Outcome:
    """Do a subject's steps in order, with its runs on up to `workers` threads."""
    output_dir, subject = context.output_dir, job.subject
    outcome, gone = Outcome(), job.withdrawn
    if predictor or gone:
        outcome.unscored = withdraw_prediction(output_dir / subject.name)
    for record in gone:
        status.forget(output_dir, record)
        outcome.forgotten.append(record.name)
    _process_runs(context, job.runs, workers, outcome)
    if subject.ambiguous:
        outcome.errors[subject.name] = subject.reason
    done = [record for record in outcome.records if record.status is Status.DONE]
    if predictor and done:
        try:
            outcome.flags = list(predictor.predict(output_dir, subject.name, done))
            outcome.unscored = False
        except Exception as error:
            outcome.errors[f"{subject.name}_prediction.tsv"] = explain(error, context)

    status.sweep(output_dir / subject.name)
    for session in {record.entities.get("ses") for record in (*outcome.records, *gone)}:
        status.write_status(output_dir, subject.name, session)
    no_runs = not status.current_records(output_dir, subject.name)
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
        kept = kept_result(context, run)
        if kept is None:
            status.begin(context.output_dir, run.entities, "")
            to_do.append(run)
            continue
        status.write_receipt(context.output_dir, kept.record)
        records[run.name] = kept.record
        if kept.absent:
            outcome.absent.append(run.name)
    outcome.reused = len(records)
    if to_do:  # A score of the earlier series would no longer hold.
        folder = context.output_dir / f"sub-{runs[0].entities['sub']}"
        outcome.unscored |= withdraw_prediction(folder)
    work = partial(process_run, context)
    fresh = Compute(workers).map(work, to_do) if min(workers, len(to_do)) > 1 else map(work, to_do)
    records |= {record.name: record for record in fresh}
    outcome.records = [records[run.name] for run in runs]
