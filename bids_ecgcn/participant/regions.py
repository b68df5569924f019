"""Describe the atlases of parcellated input, whose regions only the series' columns reveal."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bids_ecgcn.core.data import Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.described import assign_files
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.parcellated import read_parcellated
from bids_ecgcn.participant.reuse import result_as_asked
from bids_ecgcn.participant.run import Context
from bids_ecgcn.store.derivatives import atlas_order
from bids_ecgcn.store.records import RunRecord, Status
from bids_ecgcn.store.regions import check_parcellated, input_atlas


def planned_atlases(context: Context, runs: Sequence[Run]) -> list[Atlas]:
    """By the first run of each that can be read, before any page needs them."""
    names = list(dict.fromkeys(run.atlas for run in runs if run.atlas))
    check_parcellated(context.settings.regions, not context.parcellations)
    files, atlases = assign_files(context.settings.regions, names), []
    for name in () if context.parcellations else names:
        found = (_columns(context, run) for run in runs if run.atlas == name)
        if columns := next(filter(None, found), None):
            place = files.get(name), context.dataset.root
            atlases.append(input_atlas(context.output_dir, name, columns, *place))
    return atlases


def finished_atlases(
    output_dir: Path, records: Iterable[RunRecord], tables: Sequence[Path]
) -> list[Atlas]:
    """Those that `--regions` describes, by the series that are in the output."""
    done: Mapping[str, RunRecord] = {r.atlas: r for r in records if r.status is Status.DONE}
    check_parcellated(tables, all(record.parcellated for record in done.values()))
    files = assign_files(tables, atlas_order(output_dir, done))
    return [
        input_atlas(output_dir, name, _written_columns(output_dir, done[name]), file, None)
        for name, file in files.items()
    ]


def _columns(context: Context, run: Run) -> list[str]:
    finished = result_as_asked(context, run) if run.problem else None
    if finished and finished.parcellated:
        return _written_columns(context.output_dir, finished)
    if run.parcellated:
        with suppress(InputError, OSError):  # That run will fail on its own.
            return read_parcellated(run, context.dataset.generator, context.settings).names
    return []


def _written_columns(output_dir: Path, record: RunRecord) -> list[str]:
    return record.read_data(output_dir)[1] if record.data_path(output_dir) else []
