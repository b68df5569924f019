"""What a participant-level call is to do. A bad call is refused before anything is written."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bids_ecgcn.core.data import Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases.tables import assign_files
from bids_ecgcn.inputs.bids.discovery import (
    CIFTI,
    GIFTI,
    Dataset,
    Subject,
    find_dataset,
    find_subject,
)
from bids_ecgcn.inputs.bids.names import (
    Selection,
    check_filter,
    check_labels,
    parse,
    subject_folders,
)
from bids_ecgcn.inputs.bids.pattern import advice
from bids_ecgcn.inputs.bids.runs import AtlasChoice, Chooser, Run, space_of
from bids_ecgcn.inputs.processing import (
    Processing,
    check_like_training,
    processing_of,
    shared_processing,
)
from bids_ecgcn.inputs.readers.regional import Transposed, read_parcellated, read_regional
from bids_ecgcn.participant import run as reuse
from bids_ecgcn.participant.run import Context, result_as_asked, with_models_strategy
from bids_ecgcn.settings.option import flag
from bids_ecgcn.settings.participant import DEFAULT_ATLAS, OF_FILES, ParticipantSettings
from bids_ecgcn.store import runs as status
from bids_ecgcn.store.derivatives import atlas_order, check_output_dir
from bids_ecgcn.store.runs import RunRecord, Status
from bids_ecgcn.store.scans import check_parcellated, input_atlas
from bids_ecgcn.store.usable import check_same_study

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation
    from bids_ecgcn.participant.score import Predictor

LEAST_MB = 200


FILES_TRIED = 8
# As shares
FEW_REGIONS = 0.05
FEW_FILES = 0.2
_FLAGGED = re.compile(r"20\.(1\.[0-3]|2\.[01])(?!\d)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    subject: Subject
    runs: Sequence[Run]  # With the finished ones whose files are all gone
    withdrawn: Sequence[
        RunRecord
    ]  # Runs that were renamed or taken out, dropped atlases and strategies

    @property
    def entities(self) -> list[Mapping[str, str]]:
        """Of every run that a label may name: those in the input, and the finished ones."""
        return [run.entities for runs in (self.subject.found, self.runs) for run in runs]


@dataclass(frozen=True)
class Plan:
    context: Context
    jobs: Sequence[Job]
    predictor: "Predictor | None"
    input_atlases: Sequence[Atlas]  # Of parcellated input

    @property
    def atlases(self) -> list[str]:
        """Their names, in the user's order."""
        return list(dict.fromkeys(run.atlas for job in self.jobs for run in job.runs if run.atlas))

    @classmethod
    def of(cls, input_dir: Path, output_dir: Path, settings: ParticipantSettings) -> Self:
        if settings.mem_mb and settings.mem_mb < LEAST_MB:
            raise InputError(f"The participant level needs about {LEAST_MB} MB; raise --mem-mb.")
        dataset = find_dataset(input_dir, settings.pattern)
        selection = Selection.of(settings)
        check_output_dir(output_dir, input_dir, dataset)
        subjects = _find_subjects(dataset, settings, selection)
        check_input(dataset, subjects, settings, output_dir)
        settings = replace(settings, atlas=settings.atlas or _usual_atlases(output_dir, settings))
        choices, parcellations = _atlases(settings) if _has_images(subjects, settings) else ([], {})
        if not any(subject.parcellated for subject in subjects):
            settings = with_models_strategy(settings, output_dir)
        chooser = Chooser(dataset, settings, selection, choices)
        context = Context(dataset, output_dir, settings, selection, parcellations)
        jobs = [_job(context, chooser, subject) for subject in subjects]
        _check_runs(context, jobs)
        runs = [run for job in jobs for run in job.runs]
        check_time_axis(runs, settings)
        if not settings.dry_run:
            _check_each_atlas(context, runs)
        if not settings.overwrite:
            _check_nothing_is_replaced(context, jobs)
        predictor = None
        if settings.model:
            from bids_ecgcn.participant.score import Predictor

            predictor = Predictor.prepare(input_dir, context, runs)
            _check_for_scoring(context, jobs, predictor.model.training.settings)
        if not settings.participant_label and output_dir.is_dir():
            _warn_of_strays(dataset, output_dir)
        return cls(context, jobs, predictor, planned_atlases(context, runs))


def _find_subjects(
    dataset: Dataset, settings: ParticipantSettings, selection: Selection
) -> list[Subject]:
    names = dataset.subjects(settings.participant_label)
    names = [name for name in names if selection.allows({"sub": name[4:]}, ["sub"])]
    return [find_subject(dataset, name, selection) for name in names]


def _has_images(subjects: Sequence[Subject], settings: ParticipantSettings) -> bool:
    runs = [run for subject in subjects for run in subject.selected]
    if any(run.images for run in runs):
        return True
    if settings.asked_of_images() and any(run.series for run in runs):
        raise InputError(
            f"{listing(map(flag, settings.asked_of_images()))} cannot apply to parcellated "
            "series, which are taken as they are. Leave that out, or give fMRIPrep's images."
        )
    return False


def _job(context: Context, chooser: Chooser, subject: Subject) -> Job:
    receipts = status.receipts(context.output_dir, subject.name)
    listed = [each.current for each in receipts if each.current]
    records = [record for record in listed if not record.strategy]
    finished = [each.result for each in receipts if each.result and not each.result.strategy]
    runs = [
        each
        for run in chooser.runs(subject)
        for each in reuse.with_known_atlas(context, run, finished)
    ]
    withdrawn, absent = reuse.left_input(context, subject, runs, records)
    runs += absent
    if context.settings.overwrite:
        asked = {(run.name, run.atlas) for run in runs}
        names = {run.name for run in runs if run.atlas}
        others = [each for each in records if each.atlas and (each.name, each.atlas) not in asked]
        withdrawn += [each for each in others if each.name in names and each not in withdrawn]
    withdrawn += _strategies_to_drop(context, listed, runs, withdrawn)
    return Job(subject, runs, withdrawn)


def _strategies_to_drop(
    context: Context, listed: Sequence[RunRecord], runs: Sequence[Run], gone: Sequence[RunRecord]
) -> list[RunRecord]:
    """Further strategies go with their first, and when --overwrite does not name them."""
    with_first = {(record.name, record.atlas) for record in gone}
    covered = {(run.name, run.atlas) for run in runs if context.settings.overwrite}
    named = {"", *(each.strategy for each in context.further())}
    return [
        record
        for record in listed
        if (record.strategy and (record.name, record.atlas) in with_first)
        or (record.strategy not in named and (record.name, record.atlas) in covered)
    ]


def _check_runs(context: Context, jobs: Sequence[Job]) -> None:
    if known := [entities for job in jobs for entities in job.entities]:
        check_labels(context.settings, known)
        check_filter(context.settings.bids_filter_file, _file_entities(context, jobs))
    if not any(job.runs for job in jobs):
        subjects = (job.subject for job in jobs)
        raise InputError(max(subjects, key=lambda each: (each.ambiguous, bool(each.found))).reason)


def _file_entities(context: Context, jobs: Sequence[Job]) -> Iterator[Mapping[str, str]]:
    """Of this call's files, then everyone's: one filter file serves every job of an array."""
    own = {job.subject.name: job.subject for job in jobs}

    def of(subject: Subject) -> Iterator[Mapping[str, str]]:
        for file in (file for run in subject.found for file in run.files):
            yield {"space": space_of(file), **file.named}
        for record in status.results(context.output_dir, subject.name):
            file = parse(Path((record.quality.source_files or [""])[0]))
            yield {"space": space_of(file), **file.named, **record.entities}

    for subject in own.values():
        yield from of(subject)
    for name in context.dataset.subjects():
        if name not in own:
            yield from of(find_subject(context.dataset, name, Selection()))


def _check_each_atlas(context: Context, runs: Sequence[Run]) -> None:
    """Refuse a call that could do nothing for one of its atlases."""
    for atlas in dict.fromkeys(run.atlas for run in runs if run.atlas) or [""]:
        own = [run for run in runs if run.atlas == atlas]
        if not any(not run.problem or reuse.result_as_asked(context, run) for run in own):
            raise InputError(own[0].problem)


def _check_nothing_is_replaced(context: Context, jobs: Sequence[Job]) -> None:
    remedy = "Choose another OUTPUT_DIR, or give --overwrite to replace those results."
    check_same_study(context.dataset, context.output_dir, remedy, may_grow=True)
    for job in jobs:
        receipts = status.receipts(context.output_dir, job.subject.name)
        for own in (context, *context.further()):
            reuse.check_settings(own, job.runs, receipts)


def _check_for_scoring(context: Context, jobs: Sequence[Job], trained: Mapping[str, Any]) -> None:
    """Refuse to pool sessions unasked, or to score input that was processed in another way."""
    stated: dict[str, dict[str, Processing]] = defaultdict(dict)
    for job in jobs:
        sessions = sorted({run.entities.get("ses", "") for run in job.runs})
        if len(sessions) > 1 and not context.selection.names_several("ses"):
            raise InputError(
                f"{job.subject.name} has several sessions ({listing(sessions)}), and --model gives "
                "one score. Name the one to score with --session-label, or several to pool them."
            )
        for run in job.runs:
            processing = _processing(context, run)
            if processing is not None:
                stated[run.atlas][run.name] = processing
    shared = {atlas: shared_processing(runs) for atlas, runs in stated.items()}
    check_like_training(trained.get("input_processing", {}), shared.get(trained["atlas"], {}))


def _processing(context: Context, run: Run) -> Processing | None:
    if not run.problem:
        with suppress(InputError):  # The run will fail on its own.
            return processing_of(run.paths)
    kept = reuse.kept_result(context, run)
    return kept.record.processing if kept else None


def _usual_atlases(output_dir: Path, settings: ParticipantSettings) -> tuple[str, ...]:
    """For a call without --atlas. To add the default to others would change the whole study."""
    from bids_ecgcn.inputs.atlases import is_built_in

    subjects = subject_folders(output_dir, ()) if output_dir.is_dir() else []
    finished = next(filter(None, (status.results(output_dir, name) for name in subjects)), [])
    if settings.overwrite or not finished:
        return (DEFAULT_ATLAS,)
    names = atlas_order(output_dir, {record.atlas for record in finished})
    if not finished[0].parcellated and (own := [n for n in names if not is_built_in(n)]):
        raise InputError(
            f"{output_dir} was made with your own atlas {listing(own)}. Give its file with "
            f"--atlas again or, to add the default atlas, give --atlas {DEFAULT_ATLAS}."
        )
    return tuple(names)


def _atlases(settings: ParticipantSettings) -> tuple[list[AtlasChoice], dict[str, "Parcellation"]]:
    """Loading a built-in atlas could start a download, so no dry run does."""
    from bids_ecgcn.inputs import atlases as names
    from bids_ecgcn.inputs.atlases import load_atlas

    choices: dict[str, AtlasChoice] = {}
    loaded: dict[str, Parcellation] = {}
    for spec in settings.atlas:
        name = names.atlas_name(spec)
        space: str | None = names.built_in_space(spec)
        if not (settings.dry_run and names.is_built_in(spec)):
            atlas = load_atlas(spec)
            if loaded.setdefault(name, atlas).fingerprint != atlas.fingerprint:
                raise InputError(
                    f"--atlas names two atlases that are both called {name}; rename one."
                )
            space = atlas.space
        built_in = {names.standard_name(part) for part in names.parts(spec)}
        kinds = {GIFTI: names.FOR_GIFTI, CIFTI: names.FOR_CIFTI}
        surfaces = tuple(kind for kind, able in kinds.items() if built_in <= set(able))
        choices[name] = AtlasChoice(name, space, surfaces)
    return list(choices.values()), loaded


def _warn_of_strays(dataset: Dataset, output_dir: Path) -> None:
    if strays := set(subject_folders(output_dir, ())) - set(dataset.subjects()):
        log.warning(
            "In the output but not in the input: %s. The group level leaves them out, "
            "unless its INPUT_DIR holds no data.",
            listing(sorted(strays)),
        )


def check_input(
    dataset: Dataset, subjects: Sequence[Subject], settings: ParticipantSettings, output_dir: Path
) -> None:
    found = [run for subject in subjects for run in subject.found]
    if any(run.images for run in found):
        _check_for_images(dataset, settings)
    elif dataset.pattern and not subjects:
        remedy = advice(dataset.root) or "check it against the files' paths within that folder."
        raise InputError(f"--pattern {settings.pattern} finds no file in {dataset.root}; {remedy}")
    elif not any(run.series for run in found):
        # Inputs may have been deleted once their runs were finished.
        finished = any(status.results(output_dir, subject.name) for subject in subjects)
        if not finished and not dataset.derivatives and (remedy := advice(dataset.root)):
            raise InputError(f"{dataset.root} is not laid out as a BIDS derivative; {remedy}")
    if not subjects:
        raise InputError(
            f"{dataset.root} has no sub-* folder to take, of fMRIPrep's output or of "
            f"*_timeseries.tsv files; {dataset.remedy}"
        )


def _check_for_images(dataset: Dataset, settings: ParticipantSettings) -> None:
    if given := [flag(name) for name in settings.chosen() if name in OF_FILES]:
        raise InputError(
            f"{listing(given)} cannot apply to images, whose sidecars give the TR; leave that out."
        )
    if dataset.generator == "fmriprep" and _FLAGGED.match(dataset.version):
        log.warning(
            "fMRIPrep's authors have flagged version %s: its BOLD in a standard space can be "
            "wrong. Check each subject's atlas alignment, or rerun with 20.2.2 or later.",
            dataset.version,
        )


def check_time_axis(runs: Sequence[Run], settings: ParticipantSettings) -> None:
    """Refuse the whole call if a few of its files show that they are transposed."""
    files = [run.data[0] for run in runs if run.atlas == runs[0].atlas and run.parcellated]
    paths = [file.path for file in files if file.matched]
    tried = paths[:: max(1, len(paths) // FILES_TRIED)]
    shapes = {}
    errors = []
    for path in tried:
        with suppress(InputError, OSError):  # That run will fail on its own.
            try:
                shapes[path] = read_regional(path, settings.time_axis).values.shape
            except Transposed as error:
                errors.append(error)
    if len(errors) > len(tried) / 2:
        raise errors[0]
    if _vary_in_regions(list(shapes.values())):
        narrow, *_, wide = sorted(shapes, key=shapes.__getitem__)
        raise Transposed.of(
            f"{narrow.name} looks transposed: it would have {shapes[narrow][1]} regions and "
            f"{wide.name} {shapes[wide][1]}, both in {shapes[wide][0]} volumes",
            settings.time_axis,
        )


def _vary_in_regions(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Scans differ in length, and not in their regions, though a few files may lack a few."""
    if len({volumes for volumes, _ in shapes}) != 1:
        return False
    regions = np.array([count for _, count in shapes])
    return bool(np.mean(np.abs(regions / np.median(regions) - 1) > FEW_REGIONS) > FEW_FILES)


def planned_atlases(context: Context, runs: Sequence[Run]) -> list[Atlas]:
    """By the first run of each that can be read, before any page needs them."""
    names = list(dict.fromkeys(run.atlas for run in runs if run.atlas))
    check_parcellated(context.settings.regions, not context.parcellations)
    files = assign_files(context.settings.regions, names)
    atlases = []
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
