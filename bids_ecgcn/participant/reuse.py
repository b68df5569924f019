"""Which earlier results are kept. Inputs that have changed undo one; absent inputs do not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import Subject
from bids_ecgcn.inputs.bids.names import acquisition
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.digests import Match, compare
from bids_ecgcn.inputs.processing import processing_of, scanner_of
from bids_ecgcn.participant.run import Context
from bids_ecgcn.settings.participant import OF_ATLAS, described, differences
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
    made, root = last.fingerprint, context.dataset.root
    now = context.fingerprint(run, last.parcellated)
    alike = {name for name, digest in made.files.items() if now.files.get(name, "") == digest}
    matches = {compare(root / name, made.files[name]) for name in made.files.keys() - alike}
    same_files = made.files.keys() == now.files.keys() and matches <= {Match.SAME}
    if same_files and made.circumstances == now.circumstances:
        # Format 1 did not record the processing, and knew large files by their dates.
        processing = last.processing
        if processing is None and all(path.exists() for path in run.paths[1:]):
            processing = processing_of(run.paths)
        record = replace(last, fingerprint=now, processing=processing)
        if all(path.exists() for path in run.sidecars):  # Early outputs lack the scanner.
            record = replace(record, scanner=scanner_of(run.sidecars))
        return Kept(record, absent=False)
    absent = Match.ABSENT in matches or not all((root / name).exists() for name in made.files)
    if absent and Match.CHANGED not in matches and _nothing_new(made, now):
        return Kept(last, absent=True)
    return None


def result_as_asked(context: Context, run: Run) -> RunRecord | None:
    """The run's result under this call's settings, whether its inputs have changed or not."""
    last = status.last_result(context.output_dir, run.entities, run.atlas, context.strategy)
    if not (last and last.fingerprint):
        return None
    changed = differences(last.fingerprint.settings, context.rerun_key(run, last.parcellated))
    return None if changed else last


def _nothing_new(made: Fingerprint, now: Fingerprint) -> bool:
    # The data come first. Another space that was there all along is nothing new.
    new = [name for name in now.files if name not in made.files]
    return (not new or new[0] in made.alternatives) and not differences(made.choices, now.choices)


def check_settings(
    context: Context, runs: Sequence[Run], receipts: Sequence[status.Receipt]
) -> None:
    """Refuse to replace one subject's results, or to add an atlas to them, under other settings."""
    for receipt in receipts:
        last = receipt.result
        if not (last and last.fingerprint) or last.strategy != context.strategy:
            continue
        if last.strategy and not receipt.current:
            continue
        for run in (run for run in runs if acquisition(run.entities) == acquisition(last.entities)):
            if run.atlas != last.atlas and not receipt.current:
                continue
            if changed := _other_settings(context, run, last.fingerprint, last):
                raise InputError(
                    f"{context.output_dir} holds results of other settings: for {last.name}, "
                    f"{described(changed)}. Repeat those settings, choose another OUTPUT_DIR, or "
                    "give --overwrite to replace them." + _how_to_add(context, last, changed)
                )


def _how_to_add(context: Context, last: RunRecord, changed: dict) -> str:
    if last.denoising is None or not changed.keys() <= {"denoise", "gsr"}:
        return ""
    names = dict.fromkeys(each.name for each in (last.denoising, *context.settings.strategies))
    return f" To add a strategy, name theirs first: --denoise {' '.join(names)}."


def _other_settings(context: Context, run: Run, made: Fingerprint, last: RunRecord) -> dict:
    changed = differences(made.settings, context.rerun_key(run, last.parcellated))
    if run.atlas != last.atlas:
        return {name: values for name, values in changed.items() if name not in OF_ATLAS}
    if run.data and context.relative(run.data[0].path) not in made.files:
        changed |= differences(made.choices, context.choices)
        if not (context.dataset.root / next(iter(made.files))).exists():
            changed.pop("input_desc", None)  # The input was corrected; no other file was chosen.
    return changed


def left_input(
    context: Context, subject: Subject, runs: Sequence[Run], records: Sequence[RunRecord]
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
    for record in records:
        key = acquisition(record.entities)
        present = key in found and names.get(key, record.name) == record.name
        if present or not context.selection.takes(record.entities):
            continue
        last = status.last_result(context.output_dir, record.entities, record.atlas)
        if not last or _is_replaced(last, subject):
            withdrawn.append(record)
        elif context.asks_for_atlas(last):
            problem = f"{record.name} is no longer in the input."
            absent.append(Run(record.entities, record.atlas, problem=problem))
    return withdrawn, absent


def with_known_atlas(context: Context, run: Run, finished: Sequence[RunRecord]) -> list[Run]:
    """A run whose data are all gone shows its atlases only in its earlier results."""
    if run.atlas or run.alternatives:
        return [run]
    earlier = [each for each in finished if each.name == run.name and context.asks_for_atlas(each)]
    return [replace(run, atlas=each.atlas) for each in earlier] or [run]


def _is_replaced(record: RunRecord, subject: Subject) -> bool:
    assert record.fingerprint is not None
    own, sessions = record.entities.get("ses"), {run.entities.get("ses") for run in subject.found}
    if sessions and (own is None or sessions & {own, None}):
        return True
    files = (file for run in subject.found for file in (*run.images, *run.series))
    return any(compare(file.path, record.fingerprint.data_digest) is Match.SAME for file in files)
