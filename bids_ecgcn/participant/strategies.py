"""The denoising strategies after the first. Each has records and series of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.bids.selection import subject_folders
from bids_ecgcn.inputs.readers.confounds import Confounds
from bids_ecgcn.participant.reuse import kept_result
from bids_ecgcn.participant.run import Context, image_sources, process
from bids_ecgcn.participant.sources import Source, StoredSource
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.strategy import Strategy
from bids_ecgcn.store import status
from bids_ecgcn.store.records import RunRecord, Status


def add_strategies(
    context: Context, atlases: Sequence[tuple[Run, RunRecord]]
) -> list[tuple[RunRecord, bool]]:
    """One run under each atlas, with its first strategy's record. Tells which were finished."""
    records, read = [], cache(Confounds.read)
    images = image_sources(context, [run for run, _ in atlases])
    for (run, first), image in zip(atlases, images, strict=True):
        source: Source | None = image
        if StoredSource.can_serve(first):
            source = StoredSource(first, context.output_dir, context.dataset.root, image, read)
        for own in context.further():
            if kept := kept_result(own, run):
                status.write_receipt(own.output_dir, kept.record)
                records.append((kept.record, True))
            elif source or first.status is not Status.FAILED:
                status.begin(own.output_dir, run.entities, run.atlas, own.strategy)
                records.append((process(own, run, source), False))
    return records


def outdated(
    output_dir: Path, subject: str, redone: Sequence[Run], current: Sequence[RunRecord]
) -> Iterator[RunRecord]:
    """Further strategies of the runs that were `redone`, where this call has not renewed them."""
    places, renewed = {(run.name, run.atlas) for run in redone}, {each.key for each in current}
    for record in status.current_records(output_dir, subject):
        if record.strategy and (record.name, record.atlas) in places and record.key not in renewed:
            yield record


def with_models_strategy(settings: ParticipantSettings, output_dir: Path) -> ParticipantSettings:
    """Unless told otherwise, denoise as `--model` needs, after what the folder has first."""
    if settings.model is None or settings.denoise or settings.gsr:
        return settings
    from bids_ecgcn.store.saved_model import read_model

    needed = Strategy.recorded(read_model(settings.model).training.settings)
    if needed is None:
        return settings
    subjects = subject_folders(output_dir, ()) if output_dir.is_dir() else []
    finished = (run for subject in subjects for run in status.results(output_dir, subject))
    first = next((run.denoising for run in finished if not run.strategy), None)
    return replace(settings, denoise=((first or needed).name, needed.name))
