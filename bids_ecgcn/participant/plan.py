"""What a participant-level call is to do. A bad call is refused before anything is written.

`ParticipantPlan.of` finds the subjects and their runs, and compares them with the receipts in
the output folder. Each subject becomes a `SubjectJob`: the runs to keep or make, and the earlier
results to withdraw.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from bids_ecgcn.core.data import Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs import atlases
from bids_ecgcn.inputs.atlases import Parcellation
from bids_ecgcn.inputs.atlases.tables import assign_files, completed_by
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
    acquisition,
    check_filter,
    check_labels,
    parse,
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
from bids_ecgcn.inputs.sources import Sameness, compare
from bids_ecgcn.participant.run import ParticipantCall, kept_result, result_as_asked
from bids_ecgcn.participant.score import Scorer
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.option import flag
from bids_ecgcn.settings.participant import (
    DEFAULT_ATLAS,
    OF_ATLAS,
    OF_FILES,
    ParticipantSettings,
    described,
    differences,
)
from bids_ecgcn.store.derivatives import (
    atlas_order,
    check_output_dir,
    check_parcellated,
    input_atlas,
    subjects_in,
)
from bids_ecgcn.store.runs import (
    Fingerprint,
    Receipt,
    RunRecord,
    Status,
    intact_result,
    last_results,
    read_receipts,
)
from bids_ecgcn.store.saved_model import read_model
from bids_ecgcn.store.usable import check_same_study

LEAST_MB = 200
FILES_TRIED = 8  # To see whether the files are transposed
# Files are transposed if more than this share of them ...
FEW_FILES = 0.2
# ... differ by more than this share from the median number of regions.
FEW_REGIONS = 0.05
_FLAGGED_FMRIPREP = re.compile(r"20\.(1\.[0-3]|2\.[01])(?!\d)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubjectJob:
    """One subject's share of the call."""

    subject: Subject
    runs: Sequence[Run]  # With the finished ones whose files are all gone
    withdrawn: Sequence[RunRecord]  # Runs that left the input, and dropped atlases and strategies

    @property
    def entities(self) -> list[Mapping[str, str]]:
        """The entities of the subject's runs in the input, and of its finished ones."""
        return [run.entities for runs in (self.subject.found, self.runs) for run in runs]


@dataclass(frozen=True)
class ParticipantPlan:
    """A call that has passed its checks."""

    call: ParticipantCall
    jobs: Sequence[SubjectJob]
    predictor: Scorer | None
    input_atlases: Sequence[Atlas]  # Of parcellated input

    @property
    def atlases(self) -> list[str]:
        """The names of the runs' atlases, in the user's order."""
        return list(dict.fromkeys(run.atlas for job in self.jobs for run in job.runs if run.atlas))

    @classmethod
    def of(cls, input_dir: Path, output_dir: Path, settings: ParticipantSettings) -> Self:
        if settings.mem_mb and settings.mem_mb < LEAST_MB:
            raise InputError(f"The participant level needs about {LEAST_MB} MB; raise --mem-mb.")
        dataset = find_dataset(input_dir, settings.pattern)
        selection = Selection.of(settings)
        check_output_dir(output_dir, input_dir, dataset)
        subjects = _find_subjects(dataset, settings, selection)
        _check_input(dataset, subjects, settings, output_dir)
        settings = replace(settings, atlas=settings.atlas or _usual_atlases(output_dir, settings))
        choices, parcellations = _atlases(settings) if _has_images(subjects, settings) else ([], {})
        if not any(subject.parcellated for subject in subjects):
            settings = _with_models_strategy(settings, output_dir)
        chooser = Chooser(dataset, settings, selection, choices)
        call = ParticipantCall(dataset, output_dir, settings, selection, parcellations)
        jobs = [_job(call, chooser, subject) for subject in subjects]
        _check_runs(call, jobs)
        runs = [run for job in jobs for run in job.runs]
        _check_time_axis(runs, settings)
        if not settings.dry_run:
            _check_each_atlas(call, runs)
        if not settings.overwrite:
            _check_nothing_is_replaced(call, jobs)
        input_atlases = _input_atlases(call, runs)
        predictor = None
        if settings.model:
            predictor = Scorer.prepare(input_dir, call, runs, input_atlases)
            _check_for_scoring(call, jobs, predictor.model.training.settings)
            if not settings.overwrite:
                predictor.check_same_question(output_dir, [job.subject.name for job in jobs])
        if not settings.participant_label:
            _warn_of_strays(dataset, output_dir)
        return cls(call, jobs, predictor, input_atlases)


def _find_subjects(
    dataset: Dataset, settings: ParticipantSettings, selection: Selection
) -> list[Subject]:
    names = dataset.subjects(settings.participant_label)
    names = [name for name in names if selection.allows({"sub": name[4:]}, ["sub"])]
    return [find_subject(dataset, name, selection) for name in names]


def _has_images(subjects: Sequence[Subject], settings: ParticipantSettings) -> bool:
    """Whether any selected run is an image. If none is, the options for images are refused."""
    runs = [run for subject in subjects for run in subject.selected]
    if any(run.images for run in runs):
        return True
    if settings.asked_of_images() and any(run.series for run in runs):
        raise InputError(
            f"{listing(map(flag, settings.asked_of_images()))} cannot apply to parcellated "
            "series, which are taken as they are. Leave that out, or give fMRIPrep's images."
        )
    return False


def _job(call: ParticipantCall, chooser: Chooser, subject: Subject) -> SubjectJob:
    """Choose a subject's runs, and the earlier results that the call withdraws."""
    receipts = read_receipts(call.output_dir, subject.name)
    listed = [each.current for each in receipts if each.current]
    finished = [each.result for each in receipts if each.result and not each.result.strategy]
    runs = []
    for run in chooser.runs(subject):
        runs += _with_known_atlas(call, run, finished)
    gone, absent = _left_input(call, subject, runs, listed)
    runs += absent
    # What --overwrite does not name again is dropped: an atlas, or a strategy.
    asked = {own.key(run) for own in call.under_each_strategy() for run in runs}
    overwritten = {run.name for run in runs if run.atlas and call.settings.overwrite}
    withdrawn = [
        record
        for record in listed
        if (record.name, record.atlas) in gone
        or (record.atlas and record.name in overwritten and record.key not in asked)
    ]
    return SubjectJob(subject, runs, sorted(withdrawn, key=lambda record: bool(record.strategy)))


def _with_known_atlas(call: ParticipantCall, run: Run, finished: Sequence[RunRecord]) -> list[Run]:
    """The run itself or, if its data are all gone, one for each atlas of its earlier results."""
    if run.atlas or run.alternatives:
        return [run]
    earlier = [each for each in finished if each.name == run.name and call.asks_for_atlas(each)]
    return [replace(run, atlas=each.atlas) for each in earlier] or [run]


def _left_input(
    call: ParticipantCall, subject: Subject, runs: Sequence[Run], listed: Sequence[RunRecord]
) -> tuple[set[tuple[str, str]], list[Run]]:
    """The earlier runs that this call covers and no longer finds: the gone, and the absent.

    A run is gone, and given by its name and atlas, when it was renamed or taken out of a session
    that still has others. When its whole session is missing, it is merely absent.
    """
    if subject.ambiguous:
        return set(), []
    gone = set()
    absent = []
    found = {acquisition(run.entities) for run in subject.found}
    names = {acquisition(run.entities): run.name for run in runs}
    for record in listed:
        key = acquisition(record.entities)
        present = key in found and names.get(key, record.name) == record.name
        if present or record.strategy or not call.selection.takes(record.entities):
            continue
        last = intact_result(record.files(call.output_dir))
        if not last or _is_replaced(last, subject):
            gone.add((record.name, record.atlas))
        elif call.asks_for_atlas(last):
            problem = f"{record.name} is no longer in the input."
            absent.append(Run(record.entities, record.atlas, problem=problem))
    return gone, absent


def _is_replaced(record: RunRecord, subject: Subject) -> bool:
    """Whether the run's session is still in the input, or its data are, under another name."""
    assert record.fingerprint is not None
    own = record.entities.get("ses")
    sessions = {run.entities.get("ses") for run in subject.found}
    if sessions and (own is None or sessions & {own, None}):
        return True
    files = (file for run in subject.found for file in (*run.images, *run.series))
    return any(
        compare(file.path, record.fingerprint.data_digest) is Sameness.SAME for file in files
    )


def _with_models_strategy(settings: ParticipantSettings, output_dir: Path) -> ParticipantSettings:
    """Without --denoise, use the output's first strategy, and add the one that --model needs."""
    if settings.model is None or settings.denoise or settings.gsr:
        return settings
    needed = Strategy.recorded(read_model(settings.model).training.settings)
    if needed is None:
        return settings
    subjects = subjects_in(output_dir)
    finished = (run for subject in subjects for run in last_results(output_dir, subject))
    first = next((run.denoising for run in finished if not run.strategy), None)
    return replace(settings, denoise=((first or needed).name, needed.name))


def _check_runs(call: ParticipantCall, jobs: Sequence[SubjectJob]) -> None:
    """Refuse labels or a filter that match nothing, and a call that selects no run."""
    known = [entities for job in jobs for entities in job.entities]
    if known:
        check_labels(call.settings, known)
        check_filter(call.settings.bids_filter_file, _file_entities(call, jobs))
    if not any(job.runs for job in jobs):
        subjects = (job.subject for job in jobs)
        raise InputError(max(subjects, key=lambda each: (each.ambiguous, bool(each.found))).reason)


def _file_entities(
    call: ParticipantCall, jobs: Sequence[SubjectJob]
) -> Iterator[Mapping[str, str]]:
    """The entities of this call's files, then everyone's: one filter file serves all jobs."""
    own = {job.subject.name: job.subject for job in jobs}
    for name in dict.fromkeys([*own, *call.dataset.subjects()]):
        subject = own.get(name) or find_subject(call.dataset, name, Selection())
        for file in (file for run in subject.found for file in run.files):
            yield {"space": space_of(file), **file.named}
        for record in last_results(call.output_dir, name):
            file = parse(record.source)
            yield {"space": space_of(file), **file.named, **record.entities}


def _check_each_atlas(call: ParticipantCall, runs: Sequence[Run]) -> None:
    """Refuse a call that could do nothing for one of its atlases."""
    for atlas in dict.fromkeys(run.atlas for run in runs if run.atlas) or [""]:
        own = [run for run in runs if run.atlas == atlas]
        if not any(not run.problem or result_as_asked(call, run) for run in own):
            raise InputError(own[0].problem)


def _check_nothing_is_replaced(call: ParticipantCall, jobs: Sequence[SubjectJob]) -> None:
    remedy = "Choose another OUTPUT_DIR, or give --overwrite to replace those results."
    check_same_study(call.dataset, call.output_dir, remedy, may_grow=True)
    for job in jobs:
        receipts = read_receipts(call.output_dir, job.subject.name)
        for own in call.under_each_strategy():
            _check_settings(own, job.runs, receipts)


def _check_settings(
    call: ParticipantCall, runs: Sequence[Run], receipts: Sequence[Receipt]
) -> None:
    """Refuse to replace one subject's results, or to add an atlas to them, under other settings."""
    for receipt in receipts:
        last = receipt.result
        if not (last and last.fingerprint) or last.strategy != call.strategy:
            continue
        if last.strategy and not receipt.current:
            continue
        for run in runs:
            if acquisition(run.entities) != acquisition(last.entities):
                continue
            if run.atlas != last.atlas and not receipt.current:
                continue
            changed = _other_settings(call, run, last.fingerprint, last)
            if changed:
                raise InputError(
                    f"{call.output_dir} holds results of other settings: for {last.name}, "
                    f"{described(changed)}. Repeat those settings, choose another OUTPUT_DIR, or "
                    "give --overwrite to replace them." + _how_to_add(call, last, changed)
                )


def _how_to_add(call: ParticipantCall, last: RunRecord, changed: dict) -> str:
    """Advice for a call that differs only in its denoising strategy."""
    if last.denoising is None or not changed.keys() <= {"denoise", "gsr"}:
        return ""
    names = dict.fromkeys(each.name for each in (last.denoising, *call.settings.strategies))
    return f" To add a strategy, name theirs first: --denoise {' '.join(names)}."


def _other_settings(call: ParticipantCall, run: Run, made: Fingerprint, last: RunRecord) -> dict:
    """The settings in which the call differs from an earlier result, each with both values."""
    changed = differences(made.settings, call.rerun_key(run, last.parcellated))
    if run.atlas != last.atlas:
        return {name: values for name, values in changed.items() if name not in OF_ATLAS}
    if run.data and call.relative(run.data[0].path) not in made.files:
        changed |= differences(made.choices, call.choices)
        if not (call.dataset.root / next(iter(made.files))).exists():
            changed.pop("input_desc", None)  # The input was corrected; no other file was chosen.
    return changed


def _check_for_scoring(
    call: ParticipantCall, jobs: Sequence[SubjectJob], trained: Mapping[str, Any]
) -> None:
    """Refuse to pool sessions unasked, or to score input that was processed in another way."""
    stated: dict[str, dict[str, Processing]] = defaultdict(dict)
    for job in jobs:
        sessions = sorted({run.entities.get("ses", "") for run in job.runs})
        if len(sessions) > 1 and not call.selection.names_several("ses"):
            raise InputError(
                f"{job.subject.name} has several sessions ({listing(sessions)}), and --model gives "
                "one score. Name the one to score with --session-label, or several to pool them."
            )
        for run in job.runs:
            processing = _processing(call, run)
            if processing is not None:
                stated[run.atlas][run.name] = processing
    shared = {atlas: shared_processing(runs) for atlas, runs in stated.items()}
    check_like_training(trained.get("input_processing", {}), shared.get(trained["atlas"], {}))


def _processing(call: ParticipantCall, run: Run) -> Processing | None:
    if not run.problem:
        with suppress(InputError):  # The run will fail on its own.
            return processing_of(run.paths)
    kept = kept_result(call, run)
    return kept.record.processing if kept else None


def _usual_atlases(output_dir: Path, settings: ParticipantSettings) -> tuple[str, ...]:
    """The default of --atlas: the output's atlases, since adding one would change the study."""
    subjects = subjects_in(output_dir)
    finished = next(filter(None, (last_results(output_dir, name) for name in subjects)), [])
    if settings.overwrite or not finished:
        return (DEFAULT_ATLAS,)
    names = atlas_order(output_dir, {record.atlas for record in finished})
    own = [name for name in names if not atlases.is_built_in(name)]
    if own and not finished[0].parcellated:
        raise InputError(
            f"{output_dir} was made with your own atlas {listing(own)}. Give its file with "
            f"--atlas again or, to add the default atlas, give --atlas {DEFAULT_ATLAS}."
        )
    return tuple(names)


def _atlases(settings: ParticipantSettings) -> tuple[list[AtlasChoice], dict[str, Parcellation]]:
    """The atlases of --atlas. A dry run loads no built-in one, which could start a download."""
    choices: dict[str, AtlasChoice] = {}
    loaded: dict[str, Parcellation] = {}
    for spec in settings.atlas:
        name = atlases.atlas_name(spec)
        space: str | None = atlases.built_in_space(spec)
        if not (settings.dry_run and atlases.is_built_in(spec)):
            atlas = atlases.load_atlas(spec)
            if loaded.setdefault(name, atlas).fingerprint != atlas.fingerprint:
                raise InputError(
                    f"--atlas names two atlases that are both called {name}; rename one."
                )
            space = atlas.space
        built_in = {atlases.standard_name(part) for part in atlases.parts(spec)}
        kinds = {GIFTI: atlases.FOR_GIFTI, CIFTI: atlases.FOR_CIFTI}
        surfaces = tuple(kind for kind, able in kinds.items() if built_in <= set(able))
        choices[name] = AtlasChoice(name, space, surfaces)
    return list(choices.values()), loaded


def _warn_of_strays(dataset: Dataset, output_dir: Path) -> None:
    strays = set(subjects_in(output_dir)) - set(dataset.subjects())
    if strays:
        log.warning(
            "In the output but not in the input: %s. The group level leaves them out, "
            "unless its INPUT_DIR holds no data.",
            listing(sorted(strays)),
        )


def _check_input(
    dataset: Dataset, subjects: Sequence[Subject], settings: ParticipantSettings, output_dir: Path
) -> None:
    """Refuse an input in which no data were found, with advice on its layout."""
    found = [run for subject in subjects for run in subject.found]
    if any(run.images for run in found):
        _check_for_images(dataset, settings)
    elif dataset.pattern and not subjects:
        remedy = advice(dataset.root) or "check it against the files' paths within that folder."
        raise InputError(f"--pattern {settings.pattern} finds no file in {dataset.root}; {remedy}")
    elif not any(run.series for run in found):
        # Inputs may have been deleted once their runs were finished.
        finished = any(last_results(output_dir, subject.name) for subject in subjects)
        remedy = "" if finished or dataset.derivatives else advice(dataset.root)
        if remedy:
            raise InputError(f"{dataset.root} is not laid out as a BIDS derivative; {remedy}")
    names = (file.path.name for run in found for file in run.series)
    if any(re.search(r"ROI_Subject\d+_", name) for name in names):
        log.warning(
            "CONN numbers people in the order in which they were added to its project. The "
            "participants table must have those numbers as its ids."
        )
    if not subjects:
        raise InputError(
            f"{dataset.root} has no sub-* folder to take, of fMRIPrep's output or of "
            f"*_timeseries.tsv files; {dataset.remedy}"
        )


def _check_for_images(dataset: Dataset, settings: ParticipantSettings) -> None:
    given = [flag(name) for name in settings.chosen() if name in OF_FILES]
    if given:
        raise InputError(
            f"{listing(given)} cannot apply to images, whose sidecars give the TR; leave that out."
        )
    if dataset.generator == "fmriprep" and _FLAGGED_FMRIPREP.match(dataset.version):
        log.warning(
            "fMRIPrep's authors have flagged version %s: its BOLD in a standard space can be "
            "wrong. Check each subject's atlas alignment, or rerun with 20.2.2 or later.",
            dataset.version,
        )


def _check_time_axis(runs: Sequence[Run], settings: ParticipantSettings) -> None:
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
    """Whether the files share one length but differ in width, as transposed scans would."""
    if len({volumes for volumes, _ in shapes}) != 1:
        return False
    regions = np.array([count for _, count in shapes])
    return bool(np.mean(np.abs(regions / np.median(regions) - 1) > FEW_REGIONS) > FEW_FILES)


def _input_atlases(call: ParticipantCall, runs: Sequence[Run]) -> list[Atlas]:
    """The atlases of parcellated input, each by the columns of its first run that can be read."""
    check_parcellated(call.settings.regions, not call.parcellations)
    if call.parcellations:
        return []
    names = list(dict.fromkeys(run.atlas for run in runs if run.atlas))
    files = assign_files(call.settings.regions, names)
    root = call.dataset.root
    found = []
    for name in names:
        own = filter(None, (_own_atlas(call, run) for run in runs if run.atlas == name))
        # The first run may lack a region that the table names.
        tried = list(islice(own, FILES_TRIED if name in files else 1))
        if tried:
            stated = max(tried, key=lambda atlas: len(atlas.regions))
            atlas = input_atlas(call.output_dir, name, stated.names, files.get(name), root)
            found.append(completed_by(atlas, stated))
    return found


def finished_atlases(
    output_dir: Path, records: Iterable[RunRecord], tables: Sequence[Path]
) -> list[Atlas]:
    """The atlases that `--regions` describes, by the series that are in the output."""
    done: Mapping[str, RunRecord] = {r.atlas: r for r in records if r.status is Status.DONE}
    check_parcellated(tables, all(record.parcellated for record in done.values()))
    files = assign_files(tables, atlas_order(output_dir, done))
    return [
        input_atlas(output_dir, name, _written_columns(output_dir, done[name]), file, None)
        for name, file in files.items()
    ]


def _own_atlas(call: ParticipantCall, run: Run) -> Atlas | None:
    """A parcellated run's regions, as its input or else its output has them. None if unreadable."""
    finished = result_as_asked(call, run) if run.problem else None
    if finished and finished.parcellated:
        columns = _written_columns(call.output_dir, finished)
        return Atlas.of(run.atlas, columns) if columns else None
    if run.parcellated:
        with suppress(InputError, OSError):  # That run will fail on its own.
            table = read_parcellated(run, call.dataset.generator, call.settings)
            atlas = Atlas.of(run.atlas, table.names)
            if table.regions is None:
                return atlas
            return Atlas(run.atlas, atlas.regions.join(table.regions))
    return None


def _written_columns(output_dir: Path, record: RunRecord) -> list[str]:
    return record.read_data(output_dir)[1] if record.data_path(output_dir) else []
