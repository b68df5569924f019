"""One run: estimate, write, and record what became of it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.runs import Run, atlas_of
from bids_ecgcn.inputs.bids.selection import Selection
from bids_ecgcn.inputs.digests import file_digest
from bids_ecgcn.participant.series import Measured, from_images, from_table
from bids_ecgcn.settings.participant import SOLVER, ParticipantSettings
from bids_ecgcn.signal.quality import Quality, RunExcluded
from bids_ecgcn.store import status
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.records import REVISION, Fingerprint, RunRecord, Status, checksum, facts

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """What every run of one call shares."""

    dataset: Dataset
    output_dir: Path
    settings: ParticipantSettings
    selection: Selection
    parcellation: "Parcellation | None"  # Only for images; a dry run loads no named atlas

    def rerun_key(self, run: Run, was_parcellated: bool = False) -> dict[str, Any]:
        """All that the call asks of a run. With no data at hand, it is of the kind that it was."""
        parcellated = run.parcellated if run.data else was_parcellated
        asked: dict[str, Any] = {"input": "parcellated" if parcellated else "images"}
        if run.parcellated:
            asked |= {"atlas": atlas_of(run.data[0]), "input_desc": run.data[0].desc}
        elif self.parcellation and not parcellated:
            asked["atlas"] = self.parcellation.atlas.name
            asked["atlas_fingerprint"] = self.parcellation.fingerprint
        return asked | self.settings.rerun_key(parcellated)

    def series_settings(self, run: Run) -> dict[str, Any]:
        """The settings that shape a run's series, and so must agree across a study."""
        return {name: value for name, value in self.rerun_key(run).items() if name not in SOLVER}

    def fingerprint(self, run: Run, was_parcellated: bool = False) -> Fingerprint:
        return Fingerprint(
            self.rerun_key(run, was_parcellated),
            {"space": self.settings.space, "filter": self.selection.of_files},
            [REVISION, run.repeats_others, self.dataset.generator, self.dataset.simulated],
            {self.relative(path): file_digest(path) for path in run.paths},
            [self.relative(path) for path in run.alternatives],
        )

    def relative(self, path: Path) -> str:
        return path.relative_to(self.dataset.root).as_posix()


def process_run(context: Context, run: Run) -> RunRecord:
    """Never raises for what is wrong with the run itself: one bad run must not stop the others."""
    record = RunRecord(run.entities, "", Status.FAILED, run.problem)
    if not run.problem:
        files = RunFiles(context.output_dir, run.entities, context.rerun_key(run)["atlas"])
        staying = files.existing()  # A failure deletes nothing that was there
        try:
            record, staying = _attempt(context, run, files)
        except Exception as error:
            log.debug("%s failed", run.name, exc_info=True)
            record = replace(record, reason=explain(error, context))
        files.remove_all_but(staying)
    if record.status is Status.FAILED and status.last_result(context.output_dir, run.entities):
        note = "Its earlier outputs, of other inputs or settings, are kept but unused."
        record = replace(record, reason=f"{record.reason} {note}")
    status.write_receipt(context.output_dir, record)
    return record


def explain(error: Exception, context: Context) -> str:
    """One line, with no absolute path: reasons are written to the outputs."""
    known = isinstance(error, InputError | OSError)
    text = str(error) if known else f"Unexpected {type(error).__name__}: {error}"
    text = " ".join(text.split())
    for folder in sorted(map(str, (context.dataset.root, context.output_dir)), key=len)[::-1]:
        text = text.replace(f"{folder}/", "")
    return text


def _attempt(context: Context, run: Run, files: RunFiles) -> tuple[RunRecord, list[Path]]:
    settings, made = context.settings, context.fingerprint(run)
    found, shared = Measured(Quality(list(made.files))), context.series_settings(run)
    record = RunRecord(run.entities, files.atlas, Status.DONE, settings=shared, fingerprint=made)
    tables = []
    try:
        if run.parcellated:
            series = from_table(run, context.dataset.generator, settings, found)
        else:
            assert context.parcellation is not None
            series = from_images(run, context.parcellation, settings, found)
    except RunExcluded as error:
        record = replace(record, status=Status.EXCLUDED, reason=str(error), exclusions=error.rules)
    else:
        tables = _write_measures(series, files, settings, found)
        sidecar = facts(found.quality) | {"RegionCoverage": found.coverage, "Settings": shared}
        tables.append(files.write_series(series, found.names, sidecar))
    written = [*tables, *(path.with_suffix(".json") for path in tables)]
    if found.arrays:
        written.append(files.write_quality(found.arrays))
    outputs = {path.name: checksum(path) for path in sorted(written)}
    simulated = context.dataset.simulated
    return replace(record, quality=found.quality, outputs=outputs, simulated=simulated), written


def _write_measures(
    series: Array, files: RunFiles, settings: ParticipantSettings, found: Measured
) -> list[Path]:
    estimates = []  # All are made before the first replaces an earlier output.
    for name, measure in MEASURES.items():
        if not measure.written:
            continue
        if measure.lagged and not found.quality.censoring_known:
            reason = "Volumes may have been removed at unknown places, so rows cannot be paired."
            found.quality.skipped_measures[name] = reason
            continue
        estimate = measure.of_run(series, settings)
        if measure.lagged and np.isnan(estimate.matrix).all():
            reason = "Too few kept volumes are neighbours in time."
            found.quality.skipped_measures[name] = reason
            continue
        if not estimate.converged:
            found.quality.unconverged_measures.append(name)
        estimates.append(
            (name, estimate.matrix, found.names, {**measure.sidecar, **estimate.details})
        )
    return [files.write_matrix(*each) for each in estimates]
