"""One run: estimate, write, and record what became of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import CIFTI, Dataset
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.bids.selection import Selection
from bids_ecgcn.inputs.digests import file_digest
from bids_ecgcn.inputs.processing import processing_of, scanner_of
from bids_ecgcn.participant.series import Measured, from_images, from_table
from bids_ecgcn.participant.sources import ImageSource, Source, StoredSource
from bids_ecgcn.settings.participant import (
    DEFAULT_ATLAS,
    OF_ATLAS,
    OF_FILES,
    SOLVER,
    ParticipantSettings,
)
from bids_ecgcn.signal.quality import Quality, RunExcluded
from bids_ecgcn.store import status
from bids_ecgcn.store.derivatives import RunFiles, func_folder
from bids_ecgcn.store.ownership import Writer
from bids_ecgcn.store.records import (
    CIFTI_REVISION,
    REVISION,
    TOOLS_REVISION,
    Fingerprint,
    RunRecord,
    Status,
    facts,
)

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
    parcellations: Mapping[str, "Parcellation"]  # Only for images; a dry run loads no built-in one
    strategy: str = ""  # The name of the one at work, unless it is the first

    def further(self) -> list["Context"]:
        """The same call under each denoising strategy after the first."""
        return [
            replace(self, settings=replace(self.settings, denoise=(name,)), strategy=name)
            for name in (each.name for each in self.settings.strategies[1:])
        ]

    @property
    def choices(self) -> dict[str, Any]:
        choices = {"space": self.settings.space, "filter": self.selection.of_files}
        return choices | ({"pattern": self.settings.pattern} if self.settings.pattern else {})

    def asks_for_atlas(self, record: RunRecord) -> bool:
        if record.parcellated:
            return self.settings.atlas == (DEFAULT_ATLAS,) or record.atlas in self.settings.atlas
        from bids_ecgcn.inputs.atlases.names import atlas_name

        return record.atlas in map(atlas_name, self.settings.atlas)

    def rerun_key(self, run: Run, was_parcellated: bool = False) -> dict[str, Any]:
        """All that the call asks of a run. With no data at hand, it is of the kind that it was."""
        parcellated = run.parcellated if run.data else was_parcellated
        asked: dict[str, Any] = {"input": "parcellated" if parcellated else "images"}
        asked["atlas"] = run.atlas
        if run.parcellated:
            asked["input_desc"] = run.data[0].desc
        elif not parcellated and run.atlas in self.parcellations:
            asked["atlas_fingerprint"] = self.parcellations[run.atlas].fingerprint
        return asked | self.settings.rerun_key(parcellated)

    def series_settings(self, run: Run) -> dict[str, Any]:
        """The settings that shape a run's series, and so must agree across a study."""
        return _of_series(self.rerun_key(run))

    def fingerprint(self, run: Run, was_parcellated: bool = False) -> Fingerprint:
        dense = any(file.extension == CIFTI for file in run.data)
        revision = [REVISION, CIFTI_REVISION] if dense else REVISION
        if run.parcellated and self.dataset.generator.startswith(("xcp", "giga")):
            revision = [REVISION, TOOLS_REVISION]
        return Fingerprint(
            self.rerun_key(run, was_parcellated),
            self.choices,
            [revision, run.repeats_others, self.dataset.generator, self.dataset.simulated],
            {self.relative(path): file_digest(path) for path in run.paths},
            [self.relative(path) for path in run.alternatives],
        )

    def relative(self, path: Path) -> str:
        return path.relative_to(self.dataset.root).as_posix()


def process_run(context: Context, atlases: Sequence[Run]) -> list[RunRecord]:
    """One run under each of its `atlases`, which all take the same file."""
    sources = image_sources(context, atlases)
    return [process(context, run, source) for run, source in zip(atlases, sources, strict=True)]


def image_sources(context: Context, atlases: Sequence[Run]) -> Sequence[ImageSource | None]:
    """They share one reading, which happens only when means are asked for."""
    if not atlases[0].data or atlases[0].parcellated:
        return [None] * len(atlases)
    from bids_ecgcn.inputs.readers.bold import SharedImage

    image = SharedImage(atlases[0], [context.parcellations[run.atlas] for run in atlases])
    return [ImageSource(image, each) for each in image.parcellations]


def process(context: Context, run: Run, source: Source | None) -> RunRecord:
    """Never raises for what is wrong with the run itself: one bad run must not stop the others."""
    place = context.output_dir, run.entities, run.atlas, context.strategy
    record = RunRecord(
        run.entities, run.atlas, Status.FAILED, run.problem, strategy=context.strategy
    )
    if source or not run.problem:
        writer = Writer(status.recorded_outputs(*place))
        try:
            made = _attempt(context, run, source, RunFiles(*place, writer))
            writer.remove_outdated(func_folder(context.output_dir, run.entities))
            record = made
        except Exception as error:
            log.debug("%s failed", run.name, exc_info=True)
            record = replace(record, reason=explain(error, context))
            writer.remove_created()  # A failure deletes nothing that was there.
    if record.status is Status.FAILED and status.last_result(*place):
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


def _begun(context: Context, run: Run, source: Source | None) -> RunRecord:
    """What a result is made from. Stored means stand for the files that they came from."""
    if isinstance(source, StoredSource):
        made, processing = source.first.fingerprint, source.first.processing
        scanner = source.first.scanner
        assert made is not None
        of_atlas = {name: value for name, value in made.settings.items() if name in OF_ATLAS}
        made = replace(made, settings={"input": "images", **of_atlas, **context.rerun_key(run)})
    else:
        made, processing = context.fingerprint(run), processing_of(run.paths)
        scanner = scanner_of(run.sidecars)
    return RunRecord(
        run.entities,
        run.atlas,
        Status.DONE,
        settings=_of_series(made.settings),
        quality=Quality(list(made.files)),
        processing=processing,
        simulated=context.dataset.simulated,
        strategy=context.strategy,
        fingerprint=made,
        scanner=scanner,
    )


def _of_series(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in (*SOLVER, *OF_FILES)}


def _attempt(context: Context, run: Run, source: Source | None, files: RunFiles) -> RunRecord:
    settings, record = context.settings, _begun(context, run, source)
    found, shared = Measured(record.quality), record.settings
    try:
        if source is None:
            series = from_table(run, context.dataset.generator, settings, found)
        else:
            series = from_images(source, settings, found)
    except RunExcluded as error:
        record = replace(record, status=Status.EXCLUDED, reason=str(error), exclusions=error.rules)
    else:
        sidecar = facts(found.quality) | {"RegionCoverage": found.coverage, "Settings": shared}
        if found.quality.input_matrix:
            sidecar = {**MEASURES["pearson"].sidecar, **facts(found.quality), "Settings": shared}
            files.write_matrix("pearson", series, found.names, sidecar | {"Sources": []})
        else:
            _write_measures(series, files, settings, found)
            files.write_series(series, found.names, sidecar)
    if found.arrays and not context.strategy:
        files.write_quality(found.arrays)
    return replace(record, quality=found.quality, outputs=dict(sorted(files.write.written.items())))


def _write_measures(
    series: Array, files: RunFiles, settings: ParticipantSettings, found: Measured
) -> list[Path]:
    estimates = []  # All are made before the first replaces an earlier output.
    for name, measure in MEASURES.items():
        if not measure.written or (files.strategy and name != "pearson"):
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
