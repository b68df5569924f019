"""One run under each atlas and denoising strategy: keep an earlier result, or make a new one.

A result is kept if it was made with the same settings from the same files, which its `Fingerprint`
shows. Otherwise `process_file` reads the run's data once, and writes the series and the matrices of
each atlas and strategy. A run that fails is recorded as failed, and stops no other.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import Parcellation, atlas_name
from bids_ecgcn.inputs.bids.discovery import CIFTI, Dataset
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.processing import processing_of, scanner_of
from bids_ecgcn.inputs.readers.images import SharedImage
from bids_ecgcn.inputs.sources import Sameness, compare, file_digest
from bids_ecgcn.participant.series import (
    ImageSource,
    MeansSource,
    Measurements,
    StoredSource,
    from_images,
    from_table,
)
from bids_ecgcn.settings.participant import (
    DEFAULT_ATLAS,
    OF_ATLAS,
    OF_FILES,
    SOLVER,
    ParticipantSettings,
    differences,
)
from bids_ecgcn.signal.quality import Quality, RunExcluded
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.runs import (
    Fingerprint,
    RunKey,
    RunRecord,
    Status,
    begin_run,
    intact_result,
    last_result,
    write_receipt,
)

# Raise these when the same input and settings give other numbers, so that earlier runs are redone.
REVISION = 1
CIFTI_REVISION = 2
TOOLS_REVISION = 2  # Of XCP-D's and giga_connectome's series
PATTERN_REVISION = 2  # Of the files that --pattern finds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParticipantCall:
    """What every run of one participant-level call shares."""

    dataset: Dataset
    output_dir: Path
    settings: ParticipantSettings
    selection: Selection
    parcellations: Mapping[str, Parcellation]  # Only for images; a dry run loads no built-in one
    strategy: str = ""  # The denoising strategy at work, as records name it: empty for the first

    def under_each_strategy(self) -> list[Self]:
        """The same call under each denoising strategy, in the user's order."""
        calls = [self]
        for each in self.settings.strategies[1:]:
            settings = replace(self.settings, denoise=(each.name,))
            calls.append(replace(self, settings=settings, strategy=each.name))
        return calls

    def files(self, run: Run) -> RunFiles:
        return RunFiles(self.output_dir, run.entities, run.atlas, self.strategy)

    def key(self, run: Run) -> RunKey:
        return RunKey(run.name, run.atlas, self.strategy)

    @property
    def choices(self) -> dict[str, Any]:
        """The options that choose among a run's files."""
        choices = {"space": self.settings.space, "filter": self.selection.of_files}
        return choices | ({"pattern": self.settings.pattern} if self.settings.pattern else {})

    def asks_for_atlas(self, record: RunRecord) -> bool:
        if record.parcellated:
            return self.settings.atlas == (DEFAULT_ATLAS,) or record.atlas in self.settings.atlas
        return record.atlas in map(atlas_name, self.settings.atlas)

    def rerun_key(self, run: Run, was_parcellated: bool = False) -> dict[str, Any]:
        """The settings that an earlier result must match to be kept.

        `was_parcellated` gives the kind of input for a run whose data are gone.
        """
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
        """The settings and input files that a result would be made from now."""
        dense = any(file.extension == CIFTI for file in run.data)
        revision = [REVISION, CIFTI_REVISION] if dense else REVISION
        if run.parcellated and self.dataset.generator.startswith(("xcp", "giga")):
            revision = [REVISION, TOOLS_REVISION]
        if run.parcellated and run.data[0].matched:
            revision = [REVISION, TOOLS_REVISION, PATTERN_REVISION]
        return Fingerprint(
            self.rerun_key(run, was_parcellated),
            self.choices,
            [revision, run.repeats_others, self.dataset.generator, self.dataset.simulated],
            {self.relative(path): file_digest(path) for path in run.paths},
            [self.relative(path) for path in run.alternatives],
        )

    def relative(self, path: Path) -> str:
        return path.relative_to(self.dataset.root).as_posix()


@dataclass(frozen=True)
class KeptResult:
    """An earlier result that still holds."""

    record: RunRecord
    absent: bool  # Some of its inputs are out of reach now


def kept_result(call: ParticipantCall, run: Run) -> KeptResult | None:
    """The earlier result, if it can be reused, even after a later attempt that failed."""
    last = result_as_asked(call, run)
    if not (last and last.fingerprint):
        return None
    made = last.fingerprint
    root = call.dataset.root
    now = call.fingerprint(run, last.parcellated)
    alike = {name for name, digest in made.files.items() if now.files.get(name, "") == digest}
    matches = {compare(root / name, made.files[name]) for name in made.files.keys() - alike}
    same_files = made.files.keys() == now.files.keys() and matches <= {Sameness.SAME}
    if same_files and made.circumstances == now.circumstances:
        record = migrate.with_facts_of_input(replace(last, fingerprint=now), run)
        return KeptResult(record, absent=False)
    absent = Sameness.ABSENT in matches or not all((root / name).exists() for name in made.files)
    if absent and Sameness.CHANGED not in matches and _nothing_new(made, now):
        return KeptResult(last, absent=True)
    return None


def result_as_asked(call: ParticipantCall, run: Run) -> RunRecord | None:
    """The run's result under this call's settings, whether its inputs have changed or not."""
    last = intact_result(call.files(run))
    if not (last and last.fingerprint):
        return None
    changed = differences(last.fingerprint.settings, call.rerun_key(run, last.parcellated))
    return None if changed else last


def process_file(
    call: ParticipantCall, kept: Mapping[RunKey, KeptResult], runs: Sequence[Run]
) -> list[RunRecord]:
    """Make the results that are not `kept`. `runs` is one run under each atlas, all of one file."""
    made = []
    for run, image in zip(runs, _image_sources(call, runs), strict=True):
        source: MeansSource | None = image
        for own in call.under_each_strategy():
            if own.key(run) in kept:
                record = kept[own.key(run)].record
            else:
                record = _process(own, run, source)
                made.append(record)
            if source is None and record.status is Status.FAILED and not record.strategy:
                break  # Without data or a result, every further strategy would fail alike.
            if StoredSource.can_serve(record):
                source = StoredSource(record, call.output_dir, call.dataset.root, image)
    return made


def explain(error: Exception, call: ParticipantCall) -> str:
    """An error as one line, with no absolute path, since it is written to the outputs."""
    known = isinstance(error, InputError | OSError)
    text = str(error) if known else f"Unexpected {type(error).__name__}: {error}"
    text = " ".join(text.split())
    folders = [str(call.dataset.root), str(call.output_dir)]
    for folder in sorted(folders, key=len, reverse=True):  # One may lie within the other.
        text = text.replace(f"{folder}/", "")
    return text


def _nothing_new(made: Fingerprint, now: Fingerprint) -> bool:
    """Whether the input offers no data file that it did not offer then, such as a new space."""
    new = [name for name in now.files if name not in made.files]  # The data come first.
    return (not new or new[0] in made.alternatives) and not differences(made.choices, now.choices)


def _image_sources(call: ParticipantCall, runs: Sequence[Run]) -> Sequence[ImageSource | None]:
    """One for each atlas. They share one reading, which happens only when means are asked for."""
    if not runs[0].data or runs[0].parcellated:
        return [None] * len(runs)
    image = SharedImage(runs[0], [call.parcellations[run.atlas] for run in runs])
    return [ImageSource(image, each) for each in image.parcellations]


def _process(call: ParticipantCall, run: Run, source: MeansSource | None) -> RunRecord:
    """Make one result and its receipt. An error is recorded, so that it stops no other run."""
    files = call.files(run)
    begin_run(files)
    earlier = last_result(files)
    if earlier:
        files = replace(files, recorded=earlier.outputs)
    record = RunRecord(run.entities, run.atlas, Status.FAILED, run.problem, strategy=call.strategy)
    if source or not run.problem:
        try:
            made = _attempt(call, run, source, files)
            files.manifest.remove_outdated()
            record = made
        except Exception as error:
            log.debug("%s failed", run.name, exc_info=True)
            record = replace(record, reason=explain(error, call))
            files.manifest.remove_created()
    if record.status is Status.FAILED and intact_result(files):
        note = "Its earlier outputs, of other inputs or settings, are kept but unused."
        record = replace(record, reason=f"{record.reason} {note}")
    write_receipt(call.output_dir, record)
    return record


def _blank_record(call: ParticipantCall, run: Run, source: MeansSource | None) -> RunRecord:
    """A record with only the result's provenance. Stored means pass on that of their own run."""
    if isinstance(source, StoredSource):
        made = source.record.fingerprint
        processing = source.record.processing
        scanner = source.record.scanner
        assert made is not None
        of_atlas = {name: value for name, value in made.settings.items() if name in OF_ATLAS}
        made = replace(made, settings={"input": "images", **of_atlas, **call.rerun_key(run)})
    else:
        made = call.fingerprint(run)
        processing = processing_of(run.paths)
        scanner = scanner_of(run.sidecars)
    return RunRecord(
        run.entities,
        run.atlas,
        Status.DONE,
        settings=_of_series(made.settings),
        quality=Quality(list(made.files)),
        processing=processing,
        simulated=call.dataset.simulated,
        strategy=call.strategy,
        fingerprint=made,
        scanner=scanner,
    )


def _of_series(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in (*SOLVER, *OF_FILES)}


def _attempt(
    call: ParticipantCall, run: Run, source: MeansSource | None, files: RunFiles
) -> RunRecord:
    """Compute and write a run's series and matrices, or note the rule that excludes it."""
    settings = call.settings
    record = _blank_record(call, run, source)
    found = Measurements(record.quality)
    try:
        if source is None:
            series = from_table(run, call.dataset.generator, settings, found)
        else:
            series = from_images(source, settings, found)
    except RunExcluded as error:
        record = replace(record, status=Status.EXCLUDED, reason=str(error), exclusions=error.rules)
    else:
        facts = found.quality.facts()
        if found.quality.input_matrix:
            sidecar = {**MEASURES["pearson"].sidecar, **facts, "Settings": record.settings}
            files.write_matrix("pearson", series, found.names, sidecar | {"Sources": []})
        else:
            _write_measures(series, files, settings, found)
            sidecar = facts | {"RegionCoverage": found.coverage, "Settings": record.settings}
            files.write_series(series, found.names, sidecar)
    if found.arrays and not call.strategy:  # One QC file serves all strategies.
        files.write_quality(found.arrays)
    outputs = dict(sorted(files.manifest.written.items()))
    return replace(record, quality=found.quality, outputs=outputs)


def _write_measures(
    series: Array, files: RunFiles, settings: ParticipantSettings, found: Measurements
) -> None:
    """Write each measure's matrix. Under a further strategy, only Pearson's is written."""
    estimates = {}  # All are made before the first replaces an earlier output.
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
        estimates[name] = estimate
    for name, estimate in estimates.items():
        sidecar = {**MEASURES[name].sidecar, **estimate.details}
        files.write_matrix(name, estimate.matrix, found.names, sidecar)
