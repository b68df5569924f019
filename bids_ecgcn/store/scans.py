"""Load the participant level's outputs for the group level. Needs neither input nor images."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import Array, Atlas, Scan, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases.described import assign_files
from bids_ecgcn.inputs.atlases.schaefer import current_names
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.names import ACQUISITION, written_entities
from bids_ecgcn.inputs.bids.selection import Selection, check_filter, check_labels, subject_folders
from bids_ecgcn.inputs.processing import (
    SAMPLING,
    SCANNER_FIELDS,
    Processing,
    sampling,
    shared_processing,
)
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.settings.participant import OF_ATLAS, OF_FILES, QualityRules, differences
from bids_ecgcn.store import strategies
from bids_ecgcn.store.derivatives import atlas_order, atlas_table, read_description
from bids_ecgcn.store.provenance import check_same_study, source_dataset, unrecorded_processing
from bids_ecgcn.store.records import RunRecord, Status
from bids_ecgcn.store.regions import check_parcellated, image_atlas, input_atlas, regions_files
from bids_ecgcn.store.status import SubjectStatus, asked_with, read_status
from bids_ecgcn.store.usable import REDO, Usable, usable_runs

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AtlasScans:
    atlas: Atlas
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`


@dataclass(frozen=True, eq=False)
class ParticipantOutputs:
    atlas: Atlas  # The first that the user named
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`
    left_out: dict[str, str]  # Why each other subject on disk has no usable run
    settings: dict[str, Any]  # What shaped the series; the same for every run
    simulated: bool
    runs: dict[str, list[Any]]  # The spaces, tasks, sessions and TRs of the finished runs
    causes: dict[str, str] = field(default_factory=dict)  # `left_out` in words that people share
    other_atlases: list[AtlasScans] = field(default_factory=list)  # The same people and runs
    # Where several were extracted, the people who have all those runs under each, in `atlas`
    strategies: dict[str, dict[str, list[RunRecord]]] = field(default_factory=dict)
    # Options that the participant level was given, and that `settings` lacks
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def sessions(self) -> dict[str, set[str]]:
        """Each subject on disk, with the sessions of its usable runs."""
        return {
            subject: {s.entities["ses"] for s in self.scans.get(subject, ()) if "ses" in s.entities}
            for subject in (*self.scans, *self.left_out)
        }


def load_outputs(
    output_dir: Path | str, settings: CommonSettings, input_dir: Path | str | None = None
) -> ParticipantOutputs:
    """Read the selected runs. Their spaces, grids, TRs and lengths may differ; nothing else may.

    Where `input_dir` holds the data, they must be the ones that the outputs were made from.
    """
    output_dir = Path(output_dir)
    on_disk = _statuses(output_dir, settings)
    statuses = strategies.chosen(on_disk, settings.denoise)
    dataset = source_dataset(input_dir, output_dir)
    if dataset:
        remedy = (
            "Give the INPUT_DIR that the participant level had, or this study's own OUTPUT_DIR."
        )
        check_same_study(dataset, output_dir, remedy, may_grow=False)
    selected = _selected(output_dir, statuses, settings)
    judged = [run for runs in selected.values() for run in runs if run.status is not Status.FAILED]
    atlases = atlas_order(output_dir, {run.atlas for run in judged})
    shared = _shared_settings(judged, atlases)
    people = usable_runs(output_dir, statuses, selected, atlases, dataset)
    used = {subject: each for subject, each in people.items() if each.runs}
    left_out = {subject: each for subject, each in people.items() if not each.runs}
    if not used:
        subject, example = next(iter(left_out.items()))
        raise InputError(
            f"{output_dir} has no usable run. For example, {subject}: {example.reason}"
        )
    done = [record for each in used.values() for run in each.runs for record in run.values()]
    if processing := _shared_processing(done, atlases, dataset):
        shared["input_processing"] = processing
    if held := _shared_matrix(done):
        shared["input_matrix"] = held
    denoising = done[0].denoising
    if denoising and len(strategies.extracted(on_disk.values())) > 1:
        log.info("Analysing the series of --denoise %s.", denoising.name)
    check_parcellated(settings.regions, done[0].parcellated)
    files, root = assign_files(settings.regions, atlases), dataset.root if dataset else None
    first, *others = (_read_atlas(output_dir, a, used, files.get(a), root) for a in atlases)
    return ParticipantOutputs(
        first.atlas,
        first.scans,
        {subject: each.reason for subject, each in left_out.items()},
        shared,
        any(run.simulated for run in judged),
        _described(done),
        {subject: each.cause for subject, each in left_out.items()},
        others,
        _by_strategy(output_dir, on_disk, used, atlases[0]),
        _options(output_dir, done, atlases, strategies.extracted(on_disk.values())),
    )


def _options(
    output_dir: Path, runs: Sequence[RunRecord], atlases: Sequence[str], denoise: list[str]
) -> dict[str, Any]:
    """Those that describe files count only where all runs were read alike."""
    made = [asked_with(output_dir, run) for run in runs if run.parcellated]
    found: dict[str, Any] = {"regions": regions_files(output_dir, atlases)}
    for name in ("pattern", *OF_FILES):
        values = {each.get(name) for each in made if each}
        if len(values) == 1:
            found[name] = values.pop()
    if len(denoise) > 1:
        found["denoise"] = denoise
    return {name: value for name, value in found.items() if value}


def _by_strategy(
    output_dir: Path, statuses: Mapping[str, SubjectStatus], used: Mapping[str, Usable], atlas: str
) -> dict[str, dict[str, list[RunRecord]]]:
    def is_usable(run: RunRecord) -> bool:
        path = run.data_path(output_dir)
        return run.status is Status.DONE and path is not None and run.is_intact(path)

    names = strategies.extracted(statuses.values())
    found: dict[str, dict[str, list[RunRecord]]] = {name: {} for name in names if len(names) > 1}
    for name, subject in product(found, used):
        wanted = {(run[atlas].name, atlas) for run in used[subject].runs}
        own = [r for r in strategies.under(statuses[subject], name) if (r.name, r.atlas) in wanted]
        if all(map(is_usable, own)):
            found[name][subject] = own
    return found


def _described(runs: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """A task or session is an empty text where a run's name has none."""
    measured = [run.quality for run in runs]
    return {
        "Spaces": sorted(filter(None, {each.space for each in measured})),
        "Tasks": sorted({run.entities.get("task", "") for run in runs}),
        "Sessions": sorted({run.entities.get("ses", "") for run in runs}),
        "RepetitionTimes": sorted(filter(None, {each.repetition_time for each in measured})),
        "RepetitionTimeKnown": sorted({each.repetition_time is not None for each in measured}),
        "MotionKnown": sorted({each.mean_framewise_displacement is not None for each in measured}),
    }


def _statuses(output_dir: Path, settings: CommonSettings) -> dict[str, SubjectStatus]:
    subjects = subject_folders(output_dir, ()) if output_dir.is_dir() else []
    if not subjects:
        raise InputError(
            f"{output_dir} has no participant outputs; run the participant level first."
        )
    read_description(output_dir)  # Refuses a newer format
    if settings.participant_label:
        subjects = subject_folders(output_dir, settings.participant_label)
    return {subject: read_status(output_dir, subject) for subject in subjects}


def _selected(
    output_dir: Path, statuses: Mapping[str, SubjectStatus], settings: CommonSettings
) -> dict[str, list[RunRecord]]:
    """Each subject's runs that are asked for."""
    selection = Selection.of(settings)
    runs = [run.entities for status in statuses.values() for run in status.runs]

    def everyones_runs() -> Iterator[Mapping[str, str]]:
        for run in (run for status in statuses.values() for run in status.runs):
            source = Path((run.quality.source_files or [""])[0])
            yield {**written_entities(source.name), **run.entities}
        for subject in set(subject_folders(output_dir, ())) - statuses.keys():
            yield from (run.entities for run in read_status(output_dir, subject).runs)

    if runs:
        check_labels(settings, runs)
        check_filter(settings.bids_filter_file, everyones_runs(), ACQUISITION)
    tasks = selection.tasks([run.get("task", "") for run in runs if selection.takes(run)])
    return {
        subject: [
            run
            for run in status.runs
            if selection.takes(run.entities) and run.entities.get("task", "") in tasks
        ]
        for subject, status in statuses.items()
    }


def _shared_settings(runs: Sequence[RunRecord], atlases: Sequence[str]) -> dict[str, Any]:
    """Excluded runs count too: under the others' settings they might have stayed."""
    if not runs:
        return {}
    firsts = {atlas: next(run for run in runs if run.atlas == atlas) for atlas in atlases}
    main = firsts[atlases[0]]
    for run in runs:
        first = main if run is firsts[run.atlas] else firsts[run.atlas]
        texts = [
            f"{name} is {one} for {first.name} but {other} for {run.name}"
            for name, (one, other) in differences(first.settings, run.settings).items()
            if first.atlas == run.atlas or name not in OF_ATLAS
        ]
        if texts:
            raise InputError(
                f"The participant outputs were made with different settings: "
                f"{'; '.join(texts[:4])}. Rerun the participant level with one set of options."
            )
    shared = dict(main.settings)
    shared.setdefault("min_regions", QualityRules.min_regions)  # Format 1 is judged by it too.
    if others := {name: firsts[name].settings.get("atlas_fingerprint") for name in atlases[1:]}:
        shared["other_atlases"] = others
    return shared


def _shared_matrix(runs: Sequence[RunRecord]) -> str | None:
    """What everyone's input held in place of a series.

    Even r and z may not mix: a weak matrix of Fisher's z with a blank diagonal is taken for r.
    """
    kinds = {run.quality.input_matrix: run.name for run in runs}
    if len(kinds) > 1:
        found = " but ".join(f"{name} as {kind or 'a series'}" for kind, name in kinds.items())
        raise InputError(
            f"The input is not of one kind for everyone: it read {found}. Give everyone's series, "
            "or everyone's Pearson correlations, and run the participant level again."
        )
    return next(iter(kinds))


def _shared_processing(
    runs: Sequence[RunRecord], atlases: Sequence[str], dataset: Dataset | None
) -> Processing:
    """That of the first atlas. Another may have been read from other files, but for everyone."""
    stated: dict[str, dict[str, Processing]] = defaultdict(dict)
    spaces: dict[str, dict[str, Processing]] = defaultdict(dict)
    for run in runs:
        own = run.processing
        if own is None and dataset:
            own = unrecorded_processing(dataset, run)
        if own is not None:
            stated[run.atlas][run.name] = own
        if run.quality.space:  # Format 1 recorded at least this.
            spaces[run.atlas][run.name] = {SAMPLING: sampling(run.quality.space)}
    checked = [shared_processing(spaces[a]) | shared_processing(stated[a]) for a in atlases]
    return checked[0]


def _read_atlas(
    output_dir: Path, name: str, people: Mapping[str, Usable], file: Path | None, root: Path | None
) -> AtlasScans:
    """Every run, with its regions in one order. `file` and `root` describe parcellated input."""
    scans: dict[str, list[Scan]] = defaultdict(list)
    first = next(iter(people.values())).runs[0][name]
    columns = read_run(output_dir, first)[1]
    if first.parcellated:
        atlas = input_atlas(output_dir, name, columns, file, root)
    else:
        atlas = _image_atlas(output_dir, first, columns)
    order = atlas.columns
    for subject, person in people.items():
        for run in (each[name] for each in person.runs):
            series, names = read_run(output_dir, run)
            if names != order:
                _check_regions(run, names, first, order)
                series = take_regions(series, pd.Index(names).get_indexer(order))
            scans[subject].append(scan_of(run, series))
    return AtlasScans(atlas, dict(scans))


def scan_of(run: RunRecord, series: Array) -> Scan:
    quality = run.quality
    timing, motion = quality.repetition_time, quality.mean_framewise_displacement
    denoising = quality.censored_volumes, quality.degrees_of_freedom
    scanner = " ".join(run.scanner[key] for key in SCANNER_FIELDS if key in run.scanner)
    return Scan(run.entities, series, timing, motion, quality.censoring_known, *denoising, scanner)


def read_run(output_dir: Path, run: RunRecord) -> tuple[Array, list[str]]:
    series, names = run.read_data(output_dir)
    return series, names if run.parcellated else current_names(run.atlas, names)


def _check_regions(run: RunRecord, names: list[str], first: RunRecord, order: list[str]) -> None:
    if odd := sorted(set(names) ^ set(order)):
        raise InputError(
            f"{run.name} and {first.name} have different regions: only one of them has "
            f"{listing(odd)}. Give every run the same columns, with n/a for a missing region; "
            "if the columns are volumes, rerun the participant level with --time-axis columns."
        )


def _image_atlas(output_dir: Path, run: RunRecord, names: list[str]) -> Atlas:
    atlas = image_atlas(output_dir, run.atlas)
    if atlas is None or atlas.in_order(names) is None:
        raise InputError(
            f"{atlas_table(output_dir, run.atlas).name} is missing from {output_dir}, or lists "
            f"other regions than {run.name}; copy it along with the subjects' folders, or {REDO}."
        )
    return atlas
