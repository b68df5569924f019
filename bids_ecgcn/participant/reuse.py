"""Which earlier results are kept. Inputs that have changed undo one; absent inputs do not."""

from collections.abc import Sequence
from dataclasses import dataclass

from bids_ecgcn.inputs.bids.discovery import Subject
from bids_ecgcn.inputs.bids.names import acquisition
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.digests import file_digest, is_changed
from bids_ecgcn.participant.run import Context
from bids_ecgcn.settings.participant import differences
from bids_ecgcn.store import status
from bids_ecgcn.store.records import Fingerprint, RunRecord


@dataclass(frozen=True)
class Kept:
    record: RunRecord
    absent: bool  # Some of its inputs are out of reach now


def kept_result(context: Context, run: Run) -> Kept | None:
    """The result that makes the run needless, even if a failed attempt has come since."""
    last = result_as_asked(context, run)
    if not (last and last.fingerprint):
        return None
    made, now = last.fingerprint, context.fingerprint(run, last.parcellated)
    if (made.files, made.circumstances) == (now.files, now.circumstances):
        return Kept(last, absent=False)
    return Kept(last, absent=True) if _only_absent(context, made, now) else None


def result_as_asked(context: Context, run: Run) -> RunRecord | None:
    """The run's result under this call's settings, whether its inputs have changed or not."""
    last = status.last_result(context.output_dir, run.entities)
    if not (last and last.fingerprint):
        return None
    changed = differences(last.fingerprint.settings, context.rerun_key(run, last.parcellated))
    return None if changed else last


def _only_absent(context: Context, made: Fingerprint, now: Fingerprint) -> bool:
    """Whether some of the files that were read are out of reach, and none is changed or new."""
    root = context.dataset.root
    digests = {name: file_digest(root / name) for name in made.files}
    absent = any(each is None or not (root / name).exists() for name, each in digests.items())
    changed = any(is_changed(root / name, made.files[name], digests[name]) for name in digests)
    new = [name for name in now.files if name not in made.files]
    # The data come first. Another space that was there all along is nothing new.
    nothing_new = not new or new[0] in made.alternatives
    return absent and nothing_new and not changed and not differences(made.choices, now.choices)


def left_input(
    context: Context, subject: Subject, runs: Sequence[Run]
) -> tuple[list[RunRecord], list[Run]]:
    """Of the earlier runs that this call covers and no longer finds: the withdrawn and the absent.

    A run is withdrawn when it was renamed, or taken out of a session that still has others. When
    its whole session is gone, it is merely absent.
    """
    if subject.ambiguous:
        return [], []
    withdrawn, absent = [], []
    found = {acquisition(run.entities) for run in subject.found}
    names = {acquisition(run.entities): run.name for run in runs}
    for record in status.current_records(context.output_dir, subject.name):
        key = acquisition(record.entities)
        present = key in found and names.get(key, record.name) == record.name
        if present or not context.selection.takes(record.entities):
            continue
        last = status.last_result(context.output_dir, record.entities)
        if not last or _is_replaced(last, subject):
            withdrawn.append(record)
        else:
            absent.append(Run(record.entities, problem=f"{record.name} is no longer in the input."))
    return withdrawn, absent


def _is_replaced(record: RunRecord, subject: Subject) -> bool:
    assert record.fingerprint is not None
    own, data = record.entities.get("ses"), next(iter(record.fingerprint.files.values()))
    sessions = {run.entities.get("ses") for run in subject.found}
    if sessions and (own is None or sessions & {own, None}):
        return True
    files = (file for run in subject.found for file in (*run.images, *run.series))
    return any(file_digest(file.path) == data for file in files)
