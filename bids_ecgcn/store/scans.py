"""Load the participant level's outputs for the group level. Needs neither input nor images.

`load_outputs` selects the runs, checks that they were all made alike, and reads each usable one as
a (volume, region) series, with the regions in one order.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import Atlas, Scan, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.formats import counted
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.inputs.atlases.headers import all_headers, only_lacks_regions
from bids_ecgcn.inputs.atlases.tables import (
    assign_files,
)
from bids_ecgcn.inputs.bids.names import (
    RUN_ENTITIES,
    Selection,
    check_filter,
    check_labels,
    written_entities,
)
from bids_ecgcn.inputs.phenotypes.exclusions import Exclusion, read_exclusions
from bids_ecgcn.inputs.processing import (
    SAMPLING,
    Processing,
    sampling,
    shared_processing,
)
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.settings.group import ExclusionSettings
from bids_ecgcn.settings.participant import OF_ATLAS, OF_FILES, differences
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import (
    atlas_order,
    atlas_table,
    check_parcellated,
    image_atlas,
    input_atlas,
    read_description,
    regions_files,
    subjects_in,
)
from bids_ecgcn.store.runs import RunRecord, Status, SubjectStatus, last_result, read_status
from bids_ecgcn.store.usable import (
    REDO,
    UsableRuns,
    check_same_study,
    records_under,
    source_dataset,
    strategy_names,
    usable_runs,
    with_strategy,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AtlasScans:
    """Everyone's series in one atlas."""

    atlas: Atlas
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`


@dataclass(frozen=True, eq=False)
class ParticipantOutputs:
    """The usable series of everyone in an output folder, and how they were made."""

    atlas: Atlas  # The first that the user named
    scans: dict[str, list[Scan]]  # The finished runs of each `sub-X`
    left_out: dict[str, str]  # Why each other subject on disk has no usable run
    settings: dict[str, Any]  # What shaped the series; the same for every run
    simulated: bool
    runs: dict[str, list[Any]]  # The spaces, tasks, sessions and TRs of the finished runs
    causes: dict[str, str] = field(default_factory=dict)  # `left_out` as short categories
    other_atlases: list[AtlasScans] = field(default_factory=list)  # The same people and runs
    # Where several were extracted, the people who have all those runs under each, in `atlas`
    strategies: dict[str, dict[str, list[RunRecord]]] = field(default_factory=dict)
    # Options that the participant level was given, and that `settings` lacks
    options: dict[str, Any] = field(default_factory=dict)
    people: dict[str, UsableRuns] = field(default_factory=dict)  # Everyone's records, used or not
    excluded: list[Exclusion] = field(default_factory=list)  # By --exclude

    @property
    def sessions(self) -> dict[str, set[str]]:
        """Each subject on disk, with the sessions of its usable runs."""
        return {
            subject: {s.entities["ses"] for s in self.scans.get(subject, ()) if "ses" in s.entities}
            for subject in (*self.scans, *self.left_out)
        }


def load_outputs(
    output_dir: Path | str,
    settings: CommonSettings,
    input_dir: Path | str | None = None,
    work: WorkFolder | None = None,
) -> ParticipantOutputs:
    """Read the selected runs. Their spaces, grids, TRs and lengths may differ; nothing else may.

    Where `input_dir` holds the data, they must be the ones that the outputs were made from.
    """
    output_dir = Path(output_dir)
    on_disk = _statuses(output_dir, settings)
    strategies = strategy_names(on_disk.values())
    statuses = with_strategy(on_disk, settings.denoise)
    dataset = source_dataset(input_dir, output_dir)
    root = dataset.root if dataset else None
    if dataset:
        remedy = (
            "Give the INPUT_DIR that the participant level had, or this study's own OUTPUT_DIR."
        )
        check_same_study(dataset, output_dir, remedy, may_grow=False)
    selected = _selected(output_dir, statuses, settings)
    judged = [run for runs in selected.values() for run in runs if run.status is not Status.FAILED]
    atlases = atlas_order(output_dir, {run.atlas for run in judged})
    shared = _shared_settings(judged, atlases)
    excluded = _excluded(output_dir, statuses, selected, settings)
    people = usable_runs(output_dir, statuses, selected, atlases, dataset, excluded)
    used = {subject: each for subject, each in people.items() if each.runs}
    left_out = {subject: each for subject, each in people.items() if not each.runs}
    if not used:
        subject, example = next(iter(left_out.items()))
        raise InputError(
            f"{output_dir} has no usable run. For example, {subject}: {example.reason}"
        )
    runs = [run for person in used.values() for run in person.runs]
    done = [record for by_atlas in runs for record in by_atlas.values()]
    of_input = {
        "input_processing": _shared_processing(done, atlases, root),
        "input_matrix": _shared_matrix(done),
    }
    shared |= {name: value for name, value in of_input.items() if value}
    options = _options(output_dir, done, atlases)
    by_strategy = {}
    if len(strategies) > 1:
        if done[0].denoising:
            log.info("Analysing the series of --denoise %s.", done[0].denoising.name)
        options["denoise"] = strategies
        for name in strategies:
            by_strategy[name] = _runs_under(name, output_dir, on_disk, used, atlases[0])
    check_parcellated(settings.regions, done[0].parcellated)
    files = assign_files(settings.regions, atlases)
    first, *others = (_read_atlas(output_dir, a, used, files.get(a), root, work) for a in atlases)
    return ParticipantOutputs(
        atlas=first.atlas,
        scans=first.scans,
        left_out={subject: each.reason for subject, each in left_out.items()},
        causes={subject: each.cause for subject, each in left_out.items()},
        settings=shared,
        simulated=any(run.simulated for run in judged),
        runs=_distinct_values(done),
        other_atlases=others,
        strategies=by_strategy,
        options=options,
        people=people,
        excluded=excluded,
    )


def _excluded(
    output_dir: Path,
    statuses: Mapping[str, SubjectStatus],
    selected: Mapping[str, Sequence[RunRecord]],
    settings: CommonSettings,
) -> list[Exclusion]:
    """The people and the selected runs that --exclude lists."""
    if not (isinstance(settings, ExclusionSettings) and settings.exclude):
        return []
    runs: dict[str, list[Mapping[str, str]] | None] = dict.fromkeys(subjects_in(output_dir))
    for subject, status in statuses.items():
        runs[subject] = [run.entities for run in status.runs]
    listed = read_exclusions(settings.exclude, runs, settings.key_columns)
    names = {run.name for own in selected.values() for run in own}
    excluded = [each for each in listed if each.run is None or each.run in names]
    people = sum(each.run is None for each in excluded)
    counts = counted(people, "person", "people"), counted(len(excluded) - people, "single run")
    log.info("--exclude leaves out %s and %s.", *counts)
    return excluded


def _options(output_dir: Path, runs: Sequence[RunRecord], atlases: Sequence[str]) -> dict[str, Any]:
    """The options that said how to read parcellated input, where all runs were read alike."""
    receipts = (last_result(run.files(output_dir)) for run in runs if run.parcellated)
    made = [each.fingerprint for each in receipts if each and each.fingerprint]
    asked = [each.settings | each.choices for each in made]
    found: dict[str, Any] = {"regions": regions_files(output_dir, atlases)}
    for name in ("pattern", *OF_FILES):
        values = {each.get(name) for each in asked}
        if len(values) == 1:
            found[name] = values.pop()
    return {name: value for name, value in found.items() if value}


def _runs_under(
    strategy: str,
    output_dir: Path,
    statuses: Mapping[str, SubjectStatus],
    used: Mapping[str, UsableRuns],
    atlas: str,
) -> dict[str, list[RunRecord]]:
    """The `used` runs under one denoising strategy, of the people for whom all are usable there."""
    found = {}
    for subject, person in used.items():
        wanted = {run[atlas].name for run in person.runs}
        records = records_under(statuses[subject], strategy)
        own = [run for run in records if run.name in wanted and run.atlas == atlas]
        if all(r.status is Status.DONE and r.is_intact(r.data_path(output_dir)) for r in own):
            found[subject] = own
    return found


def _distinct_values(runs: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """The distinct values among the runs. An empty text stands for no task or no session."""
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
    subjects = subjects_in(output_dir)
    if not subjects:
        raise InputError(
            f"{output_dir} has no participant outputs; run the participant level first."
        )
    read_description(output_dir)  # Refuses a newer format
    if settings.participant_label:
        subjects = subjects_in(output_dir, settings.participant_label)
    return {subject: read_status(output_dir, subject) for subject in subjects}


def _selected(
    output_dir: Path, statuses: Mapping[str, SubjectStatus], settings: CommonSettings
) -> dict[str, list[RunRecord]]:
    """Each subject's runs that the labels and the filter select."""
    selection = Selection.of(settings)
    records = [run for status in statuses.values() for run in status.runs]
    runs = [run.entities for run in records]

    def everyones_runs() -> Iterator[Mapping[str, str]]:
        for run in records:
            yield {**written_entities(run.source.name), **run.entities}
        for subject in set(subjects_in(output_dir)) - statuses.keys():
            yield from (run.entities for run in read_status(output_dir, subject).runs)

    if runs:
        check_labels(settings, runs)
        check_filter(settings.bids_filter_file, everyones_runs(), RUN_ENTITIES)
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
    """The settings of all the runs, which must agree.

    Excluded runs count too: under the others' settings they might have stayed.
    """
    if not runs:
        return {}
    firsts = {atlas: next(run for run in runs if run.atlas == atlas) for atlas in atlases}
    main = firsts[atlases[0]]
    for run in runs:
        # An atlas's first run is compared with the main atlas's, and the others with it.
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
    if len(atlases) > 1:
        others = {name: firsts[name].settings.get("atlas_fingerprint") for name in atlases[1:]}
        shared["other_atlases"] = others
    return shared


def _shared_matrix(runs: Sequence[RunRecord]) -> str | None:
    """The kind of precomputed matrix that all runs have, or None for series.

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
    runs: Sequence[RunRecord], atlases: Sequence[str], root: Path | None
) -> Processing:
    """How the first atlas's input was processed. Within each atlas, all runs must agree."""
    stated: dict[str, dict[str, Processing]] = defaultdict(dict)
    spaces: dict[str, dict[str, Processing]] = defaultdict(dict)
    for run in runs:
        own = migrate.input_processing(run, root)
        if own is not None:
            stated[run.atlas][run.name] = own
        if run.quality.space:  # Known even where the processing is not
            spaces[run.atlas][run.name] = {SAMPLING: sampling(run.quality.space)}
    checked = [shared_processing(spaces[a]) | shared_processing(stated[a]) for a in atlases]
    return checked[0]


def _read_atlas(
    output_dir: Path,
    name: str,
    people: Mapping[str, UsableRuns],
    file: Path | None,
    root: Path | None,
    work: WorkFolder | None,
) -> AtlasScans:
    """Every run, with its regions in one order. `file` and `root` describe parcellated input."""
    runs = [(subject, each[name]) for subject, person in people.items() for each in person.runs]
    read = [run.read_data(output_dir, work) for _, run in runs]
    headers = {run.name: names for (_, run), (_, names) in zip(runs, read, strict=True)}
    first = runs[0][1]
    if first.parcellated:
        atlas = input_atlas(output_dir, name, all_headers(list(headers.values())), file, root)
    else:
        atlas = _image_atlas(output_dir, first, headers[first.name])
    order = atlas.columns
    _check_regions(headers, order, may_lack=first.parcellated)
    scans: dict[str, list[Scan]] = defaultdict(list)
    for subject, run in runs:
        series, names = read.pop(0)  # So that only one run at a time is held twice
        if names != order:
            positions = pd.Index(names).get_indexer(order)
            series = take_regions(series, positions, bool(run.quality.input_matrix))
        scans[subject].append(run.scan(series))
    return AtlasScans(atlas, dict(scans))


def _check_regions(headers: Mapping[str, list[str]], order: list[str], may_lack: bool) -> None:
    """Refuse runs with other regions than the study's. `headers` has those of each run."""
    differing = {run: names for run, names in headers.items() if set(names) != set(order)}
    for run, names in differing.items():
        if may_lack and only_lacks_regions(names, order):
            continue
        other = max(headers, key=lambda each: len(set(headers[each]) ^ set(names)))
        odd = sorted(set(names) ^ set(headers[other]))
        raise InputError(
            f"{run} and {other} have different regions: only one of them has "
            f"{listing(odd)}. Give every run the same columns, with n/a for a missing region; "
            "if the columns are volumes, rerun the participant level with --time-axis columns."
        )
    if differing:
        absent = {region for names in differing.values() for region in set(order) - set(names)}
        log.warning(
            "%d runs have no column for some regions (%s), which count as missing there.",
            len(differing),
            listing(sorted(absent)),
        )


def _image_atlas(output_dir: Path, run: RunRecord, names: list[str]) -> Atlas:
    atlas = image_atlas(output_dir, run.atlas)
    if atlas is None or atlas.in_order(names) is None:
        raise InputError(
            f"{atlas_table(output_dir, run.atlas).name} is missing from {output_dir}, or lists "
            f"other regions than {run.name}; copy it along with the subjects' folders, or {REDO}."
        )
    return atlas
