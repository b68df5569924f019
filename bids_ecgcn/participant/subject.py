"""One subject's job: its runs, then its status files, then its page."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_ecgcn.core.tables import sweep
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.participant.plan import Job
from bids_ecgcn.participant.reuse import kept_result
from bids_ecgcn.participant.run import Context, explain, process_run
from bids_ecgcn.participant.strategies import add_strategies, outdated
from bids_ecgcn.store import status
from bids_ecgcn.store.derivatives import desc_of
from bids_ecgcn.store.ownership import COPY_MARK
from bids_ecgcn.store.predictions import record_prediction, withdraw_prediction
from bids_ecgcn.store.records import RunRecord, Status

if TYPE_CHECKING:
    from bids_ecgcn.participant.score import Predictor
    from bids_ecgcn.report.neighbours import Neighbours


@dataclass
class Outcome:
    """What a job tells the caller. Workers do not log: their messages would be lost."""

    records: list[RunRecord] = field(default_factory=list)
    reused: int = 0
    absent: list[str] = field(default_factory=list)  # Kept, though inputs are out of reach
    forgotten: list[str] = field(default_factory=list)  # Runs or atlases that were withdrawn
    errors: dict[str, str] = field(default_factory=dict)  # Of steps that belong to no one run
    flags: list[str] = field(default_factory=list)  # Reasons to doubt --model's score
    unscored: bool = False  # An earlier score was withdrawn, and none took its place
    copies: list[str] = field(default_factory=list)  # Of the user's files that were in the way


def process_subject(
    context: Context,
    predictor: "Predictor | None",
    workers: int,
    task: tuple[Job, "Neighbours | None"],
) -> Outcome:
    """Do a subject's steps in order, with its runs on up to `workers` threads."""
    job, around = task
    output_dir, subject = context.output_dir, job.subject
    outcome, gone, folder = Outcome(), job.withdrawn, output_dir / subject.name
    copies = set(folder.rglob(f"*{COPY_MARK}*"))
    if predictor or gone:
        outcome.unscored = withdraw_prediction(folder)
    _withdraw(output_dir, gone, outcome)
    _process_runs(context, job.runs, workers, outcome)
    if subject.ambiguous:
        outcome.errors[subject.name] = subject.reason
    # As at the group level, a run counts only if it is done under every atlas.
    own = [each for each in outcome.records if predictor and each.strategy == predictor.strategy]
    unusable = {record.name for record in own if record.status is not Status.DONE}
    done = [record for record in own if record.name not in unusable]
    if predictor and done:
        try:
            outcome.flags = list(predictor.predict(output_dir, subject.name, done))
            outcome.unscored = False
        except Exception as error:
            outcome.errors[f"{subject.name}_prediction.tsv"] = explain(error, context)
        record_prediction(folder)

    sweep(folder.rglob("*.partial"))
    for session in {record.entities.get("ses") for record in (*outcome.records, *gone)}:
        status.write_status(output_dir, subject.name, session)
    no_runs = not status.current_records(output_dir, subject.name)
    status.write_status(output_dir, subject.name, None, subject.reason if no_runs else "")

    if not context.settings.no_reports:
        try:
            write_page(output_dir, (subject.name, around))
        except Exception as error:
            outcome.errors[f"{subject.name}.html"] = explain(error, context)
    outcome.copies = sorted(path.name for path in set(folder.rglob(f"*{COPY_MARK}*")) - copies)
    return outcome


def write_page(output_dir: Path, task: tuple[str, "Neighbours | None"]) -> None:
    from bids_ecgcn.report.subject import write_subject_page

    write_subject_page(output_dir, *task)


def _withdraw(output_dir: Path, records: Sequence[RunRecord], outcome: Outcome) -> None:
    for record in records:
        status.withdraw(output_dir, record)
        outcome.forgotten.append(label(record, with_atlas=bool(record.atlas)))


def label(record: RunRecord, with_atlas: bool) -> str:
    """A record as messages name it."""
    atlas = f"_atlas-{record.atlas}" if with_atlas else ""
    return record.name + atlas + (f"_{desc_of(record.strategy)}" if record.strategy else "")


def _by_file(run: Run) -> tuple[str, Path | None]:
    return run.name, run.data[0].path if run.data else None


def _on_threads(work: Callable[[Any], list[Any]], tasks: Sequence[Any], workers: int) -> list[Any]:
    done = Compute(workers).map(work, tasks) if min(workers, len(tasks)) > 1 else map(work, tasks)
    return [each for results in done for each in results]


def _add_strategies(context: Context, runs: Sequence[Run], workers: int, outcome: Outcome) -> None:
    tasks = defaultdict(list)
    for run, first in zip(runs, outcome.records, strict=True):
        if context.further() and run.atlas:
            tasks[_by_file(run)].append((run, first))
    work = partial(add_strategies, context)
    for record, reused in _on_threads(work, list(tasks.values()), workers):
        outcome.records.append(record)
        if reused:
            outcome.reused += 1


def _process_runs(context: Context, runs: Sequence[Run], workers: int, outcome: Outcome) -> None:
    records, to_do = {}, defaultdict(list)
    if not runs:
        return
    subject = f"sub-{runs[0].entities['sub']}"
    earlier_atlases = {record.atlas for record in status.results(context.output_dir, subject)}
    for run in runs:
        kept = kept_result(context, run)
        if kept is None:
            status.begin(context.output_dir, run.entities, run.atlas)
            to_do[_by_file(run)].append(run)
            continue
        status.write_receipt(context.output_dir, kept.record)
        records[run.name, run.atlas] = kept.record
        if kept.absent:
            outcome.absent.append(run.name)
    outcome.reused = len(records)
    # A score of the earlier series would no longer hold. A new atlas changes none of them.
    if any(run.atlas in {"", *earlier_atlases} for each in to_do.values() for run in each):
        outcome.unscored |= withdraw_prediction(context.output_dir / subject)
    fresh = _on_threads(partial(process_run, context), list(to_do.values()), workers)
    records |= {(record.name, record.atlas): record for record in fresh}
    outcome.records = [records[run.name, run.atlas] for run in runs]
    _add_strategies(context, runs, workers, outcome)
    redone = [run for each in to_do.values() for run in each]
    stale = list(outdated(context.output_dir, subject, redone, outcome.records))
    _withdraw(context.output_dir, stale, outcome)
