"""One run under each strategy: keep an earlier result, or estimate and write a new one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import CIFTI, Dataset, Subject
from bids_ecgcn.inputs.bids.names import Selection, acquisition, subject_folders
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.processing import processing_of, scanner_of
from bids_ecgcn.inputs.readers.confounds import ConfoundRegressors
from bids_ecgcn.inputs.sources import Sameness, compare, file_digest
from bids_ecgcn.participant.series import (
    ImageSource,
    Measured,
    Source,
    StoredSource,
    from_images,
    from_table,
)
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.participant import (
    DEFAULT_ATLAS,
    OF_ATLAS,
    OF_FILES,
    SOLVER,
    ParticipantSettings,
    described,
    differences,
)
from bids_ecgcn.signal.quality import Quality, RunExcluded
from bids_ecgcn.store import runs
from bids_ecgcn.store import runs as status
from bids_ecgcn.store.derivatives import RunFiles, func_folder
from bids_ecgcn.store.manifest import Writer
from bids_ecgcn.store.runs import (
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
        from bids_ecgcn.inputs.atlases import atlas_name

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
    from bids_ecgcn.inputs.readers.images import SharedImage

    image = SharedImage(atlases[0], [context.parcellations[run.atlas] for run in atlases])
    return [ImageSource(image, each) for each in image.parcellations]


def process(context: Context, run: Run, source: Source | None) -> RunRecord:
    """Never raises for what is wrong with the run itself: one bad run must not stop the others."""
    place = context.output_dir, run.entities, run.atlas, context.strategy
    record = RunRecord(
        run.entities, run.atlas, Status.FAILED, run.problem, strategy=context.strategy
    )
    if source or not run.problem:
        writer = Writer(runs.recorded_outputs(*place))
        try:
            made = _attempt(context, run, source, RunFiles(*place, writer))
            writer.remove_outdated(func_folder(context.output_dir, run.entities))
            record = made
        except Exception as error:
            log.debug("%s failed", run.name, exc_info=True)
            record = replace(record, reason=explain(error, context))
            writer.remove_created()  # A failure deletes nothing that was there.
    if record.status is Status.FAILED and runs.last_result(*place):
        note = "Its earlier outputs, of other inputs or settings, are kept but unused."
        record = replace(record, reason=f"{record.reason} {note}")
    runs.write_receipt(context.output_dir, record)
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
        made = source.first.fingerprint
        processing = source.first.processing
        scanner = source.first.scanner
        assert made is not None
        of_atlas = {name: value for name, value in made.settings.items() if name in OF_ATLAS}
        made = replace(made, settings={"input": "images", **of_atlas, **context.rerun_key(run)})
    else:
        made = context.fingerprint(run)
        processing = processing_of(run.paths)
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
    settings = context.settings
    record = _begun(context, run, source)
    found = Measured(record.quality)
    shared = record.settings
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


@dataclass(frozen=True)
class Kept:
    record: RunRecord
    absent: bool  # Some of its inputs are out of reach now


def kept_result(context: Context, run: Run) -> Kept | None:
    """The result that makes the run needless, even if a failed attempt has come since."""
    last = result_as_asked(context, run)
    if not (last and last.fingerprint):
        return None
    made = last.fingerprint
    root = context.dataset.root
    now = context.fingerprint(run, last.parcellated)
    alike = {name for name, digest in made.files.items() if now.files.get(name, "") == digest}
    matches = {compare(root / name, made.files[name]) for name in made.files.keys() - alike}
    same_files = made.files.keys() == now.files.keys() and matches <= {Sameness.SAME}
    if same_files and made.circumstances == now.circumstances:
        # Format 1 did not record the processing, and knew large files by their dates.
        processing = last.processing
        if processing is None and all(path.exists() for path in run.paths[1:]):
            processing = processing_of(run.paths)
        record = replace(last, fingerprint=now, processing=processing)
        if all(path.exists() for path in run.sidecars):  # Early outputs lack the scanner.
            record = replace(record, scanner=scanner_of(run.sidecars))
        return Kept(record, absent=False)
    absent = Sameness.ABSENT in matches or not all((root / name).exists() for name in made.files)
    if absent and Sameness.CHANGED not in matches and _nothing_new(made, now):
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
    withdrawn = []
    absent = []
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
    own = record.entities.get("ses")
    sessions = {run.entities.get("ses") for run in subject.found}
    if sessions and (own is None or sessions & {own, None}):
        return True
    files = (file for run in subject.found for file in (*run.images, *run.series))
    return any(
        compare(file.path, record.fingerprint.data_digest) is Sameness.SAME for file in files
    )


def add_strategies(
    context: Context, atlases: Sequence[tuple[Run, RunRecord]]
) -> list[tuple[RunRecord, bool]]:
    """One run under each atlas, with its first strategy's record. Tells which were finished."""
    records = []
    read = cache(ConfoundRegressors.read)
    images = image_sources(context, [run for run, _ in atlases])
    for (run, first), image in zip(atlases, images, strict=True):
        source: Source | None = image
        if StoredSource.can_serve(first):
            source = StoredSource(first, context.output_dir, context.dataset.root, image, read)
        for own in context.further():
            if kept := kept_result(own, run):
                runs.write_receipt(own.output_dir, kept.record)
                records.append((kept.record, True))
            elif source or first.status is not Status.FAILED:
                runs.begin(own.output_dir, run.entities, run.atlas, own.strategy)
                records.append((process(own, run, source), False))
    return records


def outdated(
    output_dir: Path, subject: str, redone: Sequence[Run], current: Sequence[RunRecord]
) -> Iterator[RunRecord]:
    """Further strategies of the runs that were `redone`, where this call has not renewed them."""
    places = {(run.name, run.atlas) for run in redone}
    renewed = {each.key for each in current}
    for record in runs.current_records(output_dir, subject):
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
    finished = (run for subject in subjects for run in runs.results(output_dir, subject))
    first = next((run.denoising for run in finished if not run.strategy), None)
    return replace(settings, denoise=((first or needed).name, needed.name))
