"""Which earlier results still stand. Inputs that have changed undo one; absent inputs do not."""

from collections.abc import Sequence
from dataclasses import dataclass

from bids_ecgcn.inputs.bids.discovery import Subject
from bids_ecgcn.inputs.bids.names import acquisition
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.bids.selection import Selection
from bids_ecgcn.participant.run import Context
from bids_ecgcn.store import status
from bids_ecgcn.store.status import Inputs, Record


@dataclass(frozen=True)
class Standing:
    record: Record
    inputs: Inputs
    absent: bool  # Some of its inputs are out of reach now


def standing(context: Context, run: Run, inputs: Inputs) -> Standing | None:
    """The result that makes the run needless, even if a failed attempt has come since."""
    if not (last := status.last_result(context.output_dir, run.entities)):
        return None
    record, made = last
    same = all(made[key] == inputs.get(key) for key in ("Settings", "Files"))
    if not same and not (context.asks_for(record, made) and _only_absent(context, inputs, made)):
        return None
    return Standing(record, inputs if same else made, not same)


def has_result(context: Context, run: Run) -> bool:
    """Whether there is a result under this call's settings, to be kept or found stale."""
    last = status.last_result(context.output_dir, run.entities)
    return last is not None and context.asks_for(*last)


def _only_absent(context: Context, inputs: Inputs, made: Inputs) -> bool:
    """Whether some of the files that were read are out of reach, and none is changed or new."""
    root, before = context.dataset.root, made["Files"]
    now = {name: status.file_digest(root / name) for name in before}
    absent = any(digest is None or not (root / name).exists() for name, digest in now.items())
    unchanged = not any(status.is_changed(root / name, before[name], now[name]) for name in now)
    new = [name for name in inputs.get("Files", ()) if name not in now]
    # The data come first. Another space that was there all along is nothing new.
    return absent and unchanged and (not new or new[0] in made["Renderings"])


def left_input(
    context: Context, subject: Subject, runs: Sequence[Run], selection: Selection
) -> tuple[list[Record], list[Run]]:
    """Of the earlier runs that this call covers and no longer finds: the withdrawn and the absent.

    A run is withdrawn when it was renamed, or taken out of a session that still has others. When
    its whole session is gone, it is merely absent.
    """
    withdrawn: list[Record] = []
    absent: list[Run] = []
    found = {acquisition(run.entities) for run in subject.found}
    names = {acquisition(run.entities): run.name for run in runs}
    for record in [] if subject.ambiguous else status.receipts(context.output_dir, subject.name):
        entities, key = record["Entities"], acquisition(record["Entities"])
        present = key in found and names.get(key, record["Name"]) == record["Name"]
        if present or not selection.takes(entities):
            continue
        last = status.last_result(context.output_dir, entities)
        if not last or _is_replaced(*last, subject):
            withdrawn.append(record)
        else:
            absent.append(Run(entities, problem=f"{record['Name']} is no longer in the input."))
    return withdrawn, absent


def _is_replaced(record: Record, made: Inputs, subject: Subject) -> bool:
    own, data = record["Entities"].get("ses"), next(iter(made["Files"].values()))
    sessions = {run.entities.get("ses") for run in subject.found}
    if sessions and (own is None or sessions & {own, None}):
        return True
    files = (file for run in subject.found for file in (*run.images, *run.series))
    return any(status.file_digest(file.path) == data for file in files)
