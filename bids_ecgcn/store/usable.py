"""Which of each person's runs the group level can use, and why it leaves the others out.

A run is usable if it is done under the chosen denoising strategy and under every atlas, its series
is as it was written, and it was made from the data that the input holds now. The same comparison
of digests tells whether a whole output folder belongs to another study (`check_same_study`).
"""

import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Self

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import Dataset, find_dataset, find_subject
from bids_ecgcn.inputs.bids.names import Selection, acquisition
from bids_ecgcn.inputs.phenotypes.exclusions import Exclusion
from bids_ecgcn.inputs.sources import Sameness, compare
from bids_ecgcn.settings.common import GSR, RAW
from bids_ecgcn.settings.option import flag
from bids_ecgcn.signal.quality import Rule, region_rules
from bids_ecgcn.store.derivatives import subjects_in
from bids_ecgcn.store.runs import RunKey, RunRecord, Status, SubjectStatus, last_results

# `check_same_study` compares a sample of people, the same for every job of an array.
PEOPLE_COMPARED = 20
PEOPLE_TRIED = 200
MOST_CORRECTED = 0.75  # With a larger share of people changed, it is another study

_ALIKE = {Sameness.SAME, Sameness.UNSURE}  # Not shown to differ

REDO = "run the participant level again"
_RULE_NAMES = {
    Rule.NYQUIST: "a TR too long for --band-pass",
    Rule.VOLUMES: "too few volumes",
    Rule.JOINED: "repeating other runs",
}

log = logging.getLogger(__name__)


def strategy_names(statuses: Iterable[SubjectStatus]) -> list[str]:
    """The names of the outputs' denoising strategies, in order. Parcellated input has none."""
    records = [run for status in statuses for run in (*status.runs, *status.further)]
    records.sort(key=lambda record: record.strategy)
    return list(dict.fromkeys(run.denoising.name for run in records if run.denoising))


def with_strategy(
    statuses: Mapping[str, SubjectStatus], denoise: Sequence[str]
) -> dict[str, SubjectStatus]:
    """Each subject with the runs of `--denoise`, or else of the first strategy."""
    known = strategy_names(statuses.values())
    if not denoise or (denoise[0] == RAW and not known):
        return dict(statuses)
    # One set of options serves both levels, and --gsr may have been among them.
    names = [name + GSR if name not in known and name + GSR in known else name for name in denoise]
    for name in names:
        if name not in known:
            how = f"with {listing(known)}" if known else "without it"
            remedy = f", or add it there with --denoise {known[0]} {name}." if known else "."
            raise InputError(
                f"--denoise applies at the participant level, and the outputs were made {how}, not "
                f"with {name}. Leave it out{remedy}"
            )
    return {
        subject: replace(each, runs=records_under(each, names[0]))
        for subject, each in statuses.items()
    }


def records_under(status: SubjectStatus, name: str) -> list[RunRecord]:
    """Each run and atlas under one strategy. A run that lacks the strategy counts as failed."""
    having = {
        (run.name, run.atlas): run
        for run in (*status.further, *status.runs)
        if run.denoising and run.denoising.name == name
    }
    reason = f"It has no series of {name}; name that in --denoise at the participant level."
    records = []
    for run in status.runs:
        if (run.name, run.atlas) in having:
            records.append(having[run.name, run.atlas])
        elif run.status is Status.FAILED:
            records.append(run)
        else:
            records.append(RunRecord(run.entities, run.atlas, Status.FAILED, reason, strategy=name))
    return records


def source_dataset(input_dir: Path | str | None, output_dir: Path) -> Dataset | None:
    """The data set in the group level's INPUT_DIR. None if that holds only a table."""
    if input_dir is None or Path(input_dir).resolve() == output_dir.resolve():
        return None
    try:
        return find_dataset(Path(input_dir))
    except InputError:
        return None


def check_same_study(dataset: Dataset, output_dir: Path, remedy: str, may_grow: bool) -> None:
    """Refuse an input whose people have the ids of those in `output_dir`, but other data.

    If the outputs `may_grow`, new sessions can stand where the finished ones have been deleted.
    """
    finished = subjects_in(output_dir)
    shuffled = sorted(finished, key=lambda name: zlib.crc32(name.encode()))
    present = (name for name in shuffled if holds(dataset, output_dir, name))
    known = {}
    for name in islice(present, PEOPLE_TRIED):
        match = _compare_person(dataset, name, last_results(output_dir, name), may_grow)
        if match is not Sameness.ABSENT:
            known[name] = match
        if len(known) == PEOPLE_COMPARED:
            break
    changed = sorted(name for name, match in known.items() if match is Sameness.CHANGED)
    if len(changed) <= MOST_CORRECTED * len(known):
        return
    if len(finished) == 1 and finished == dataset.subjects():
        return  # With only one person, changed data are a correction and not another study.
    raise InputError(
        f"{output_dir} was made from other data than {dataset.root} holds under the same ids: "
        f"{len(changed)} of the {len(known)} people compared differ ({listing(changed, 3)}). "
        + remedy
    )


def shares_data(dataset: Dataset, output_dir: Path) -> bool:
    """Whether the input holds any of the very files that those outputs were made from."""
    present = (name for name in subjects_in(output_dir) if holds(dataset, output_dir, name))
    runs = (
        run for name in islice(present, PEOPLE_COMPARED) for run in last_results(output_dir, name)
    )
    return any(compare_run(dataset, run) is Sameness.SAME for run in runs if run.fingerprint)


def holds(dataset: Dataset, output_dir: Path, subject: str) -> bool:
    """Whether the subject has a folder in the input or, outside BIDS, a file that was read."""
    if dataset.has(subject):
        return True
    made = (record.fingerprint for record in last_results(output_dir, subject))
    return any(os.path.lexists(dataset.root / next(iter(each.files))) for each in made if each)


def compare_run(dataset: Dataset, record: RunRecord) -> Sameness:
    """Compare the input with the digests of the files that a run was made from.

    The data file decides or, failing that, the confounds. Sidecars and masks can be alike in any
    study.
    """
    assert record.fingerprint is not None
    data, *others = record.fingerprint.files
    confounds = [name for name in others if "_desc-confounds" in name and name.endswith(".tsv")]
    result = Sameness.ABSENT
    for name in (data, *confounds):
        match = compare(dataset.root / name, record.fingerprint.files[name])
        if match in (Sameness.SAME, Sameness.CHANGED):
            return match
        if match is Sameness.UNSURE:
            result = match
    return result


def _compare_person(
    dataset: Dataset, name: str, records: Sequence[RunRecord], may_grow: bool
) -> Sameness:
    matches = {compare_run(dataset, record) for record in records}
    if matches & _ALIKE:
        return Sameness.SAME
    if Sameness.CHANGED in matches:
        return Sameness.CHANGED
    # No file has its old name. The folder may hold the same data under new names, or other data.
    made = [record.fingerprint for record in records if record.fingerprint]
    if not made:
        return Sameness.ABSENT
    sessions = {record.entities.get("ses") for record in records}
    new = []
    for run in find_subject(dataset, name, Selection()).found:
        session = run.entities.get("ses")
        if may_grow and session and None not in sessions and session not in sessions:
            continue
        for file in run.series if records[0].parcellated else run.images:
            if any(compare(file.path, each.data_digest) in _ALIKE for each in made):
                return Sameness.SAME
            new.append(file.path.relative_to(dataset.root).as_posix())
    known = {path for each in made for path in (*each.files, *each.alternatives)}
    return Sameness.CHANGED if set(new) - known else Sameness.ABSENT


@dataclass(frozen=True)
class RunProblem:
    """Why a run, or all of a person's, cannot be used."""

    cause: str  # A short category, the same for everyone with this problem
    reason: str  # With this person's runs and figures, and the remedy
    expected: bool = False  # A quality rule at work, which needs no warning
    by_user: bool = False  # Listed in --exclude

    @classmethod
    def listed(cls, exclusion: Exclusion) -> Self:
        why = exclusion.reason.rstrip(".")
        cause = f"Excluded by --exclude: {why}"
        reason = f"{exclusion.run} excluded by --exclude: {why}." if exclusion.run else f"{cause}."
        return cls(cause, reason, expected=True, by_user=True)


@dataclass
class UsableRuns:
    """One person's usable runs, and what is wrong with the others."""

    runs: list[dict[str, RunRecord]] = field(default_factory=list)  # Each one's record by atlas
    problems: list[RunProblem] = field(default_factory=list)
    unused: list[tuple[RunRecord, RunProblem]] = field(default_factory=list)  # The other runs

    @property
    def reason(self) -> str:
        return " ".join(dict.fromkeys(each.reason for each in self.problems))

    @property
    def cause(self) -> str:
        return "; ".join(sorted({each.cause for each in self.problems}))


def usable_runs(
    output_dir: Path,
    statuses: Mapping[str, SubjectStatus],
    selected: Mapping[str, Sequence[RunRecord]],
    atlases: Sequence[str],
    dataset: Dataset | None,
    excluded: Sequence[Exclusion] = (),
) -> dict[str, UsableRuns]:
    """A run is usable when it is done under every atlas, from the data that `dataset` has now."""
    matches: dict[RunKey, Sameness] = {}
    if dataset:
        made = [record for subject in selected for record in last_results(output_dir, subject)]
        matches = {record.key: compare_run(dataset, record) for record in made}
    holds_the_data = not _ALIKE.isdisjoint(matches.values())
    taken = [run for runs in selected.values() for run in runs if run.status is not Status.FAILED]
    listed = {each.run or each.participant_id: RunProblem.listed(each) for each in excluded}
    people = {}
    for subject, status in statuses.items():
        if subject in listed:
            runs = {run.name: run for run in selected[subject]}.values()
            unused = [(run, listed[subject]) for run in runs]
            people[subject] = UsableRuns([], [listed[subject]], unused)
            continue
        # A file outside BIDS that could not be read has left no record of where it is.
        unread = all(run.status is Status.FAILED for run in status.runs) and status.runs
        if dataset and holds_the_data and not unread and not holds(dataset, output_dir, subject):
            reason = (
                "It is no longer in INPUT_DIR. To take it all the same, restore its files, or "
                "give an INPUT_DIR that holds only the participants table."
            )
            people[subject] = UsableRuns([], [RunProblem("No longer in the input", reason)])
            continue
        person = _usable_of_person(output_dir, selected[subject], atlases, matches, listed)
        people[subject] = person
        if not status.finished:
            person.problems.insert(
                0, RunProblem("Job not finished", f"Its job has not finished; {REDO}.")
            )
        if not person.runs and not person.problems:
            person.problems.append(_why_none(status, taken))
        if person.runs and not all(problem.expected for problem in person.problems):
            log.warning("%s is used without some runs. %s", subject, person.reason)
    return people


def _usable_of_person(
    output_dir: Path,
    records: Sequence[RunRecord],
    atlases: Sequence[str],
    matches: Mapping[RunKey, Sameness],
    listed: Mapping[str, RunProblem],
) -> UsableRuns:
    runs: dict[tuple[str, ...], dict[str, RunRecord]] = defaultdict(dict)
    # One acquisition counts once, even if it is there under two spellings of its name.
    for record in sorted(records, key=lambda record: record.status is Status.DONE):
        runs[acquisition(record.entities)][record.atlas] = record
    person = UsableRuns()
    for _, run in sorted(runs.items()):
        found = [
            _run_problem(output_dir, run, a, len(atlases) > 1, matches) for a in atlases or run
        ]
        record = next(iter(run.values()))
        if record.name in listed:
            found = [listed[record.name]]
        problems = list(filter(None, found))
        person.problems += problems
        if problems:
            person.unused.append((record, problems[0]))
        else:
            person.runs.append({atlas: run[atlas] for atlas in atlases})
    if len(person.runs) > 1:
        found = [_pooling_problem(output_dir, [run[a] for run in person.runs]) for a in atlases]
        if any(found):
            problems = list(filter(None, found))
            unused = [(run[atlases[0]], problems[0]) for run in person.runs]
            return UsableRuns([], problems, person.unused + unused)
    return person


def _run_problem(
    output_dir: Path,
    records: Mapping[str, RunRecord],
    atlas: str,
    several: bool,
    matches: Mapping[RunKey, Sameness],
) -> RunProblem | None:
    run = records.get(atlas) or records.get("")
    if run is None:
        reason = (
            f"{next(iter(records.values())).name} has no series of atlas {atlas}, which others "
            f"have. Run the participant level with --atlas {atlas}, or without it and with "
            "--overwrite to drop that atlas."
        )
        return RunProblem(f"No series of atlas {atlas}", reason)
    name = f"{run.name} (atlas {atlas})" if several and run.atlas else run.name
    if run.status is Status.FAILED:
        return RunProblem("The participant level failed", f"{name} failed: {run.reason}")
    if matches.get(run.key) is Sameness.CHANGED:
        reason = f"{name} was made from other data than INPUT_DIR has now; {REDO}."
        return RunProblem("Input changed since it was processed", reason)
    if run.status is Status.EXCLUDED:
        return RunProblem(_excluded_by(run, run.exclusions), f"{name} excluded: {run.reason}", True)
    if not run.quality.regions_known:
        reason = (
            f"{name} cannot be compared with other runs: its columns are numbered by position and "
            "may not be the whole atlas. Give the input's columns their regions' names."
        )
        return RunProblem("Regions not known", reason)
    if not run.is_intact(run.data_path(output_dir)):
        reason = f"{name} has a series that is missing or has changed since it was written; {REDO}."
        return RunProblem("Series missing or changed", reason)
    return None


def _pooling_problem(output_dir: Path, runs: Sequence[RunRecord]) -> RunProblem | None:
    """A region that any of a person's runs lacks is missing from the pooled series."""
    missing = {name for run in runs for name in run.quality.missing_regions or ()}
    if not missing:
        return None
    regions = len(runs[0].read_data(output_dir)[1])
    broken = region_rules(regions - len(missing), regions, runs[0].rules)
    if not broken:
        return None
    return RunProblem(
        _excluded_by(runs[0], list(broken)), "In all its runs, " + broken[Rule.REGIONS]
    )


def _excluded_by(run: RunRecord, rules: Sequence[Rule]) -> str:
    settings = vars(run.rules) | run.settings
    names = [_RULE_NAMES.get(rule) or f"{flag(rule)} {settings[rule]:g}" for rule in rules]
    return "Excluded by " + (" and ".join(names) or "a quality rule")


def _why_none(status: SubjectStatus, taken: Sequence[RunRecord]) -> RunProblem:
    if status.reason:
        return RunProblem("No run to take", status.reason)
    own = {run.entities.get("task", "") for run in status.runs}
    tasks = {run.entities.get("task", "") for run in taken}
    if tasks and own.isdisjoint(tasks):
        reason = (
            f"Its task is {listing(sorted(own))}, not {listing(sorted(tasks))}; to take it too, "
            f"give --task-id {' '.join(sorted(own | tasks))}."
        )
        return RunProblem("Another task", reason)
    names = listing(dict.fromkeys(run.name for run in status.runs), 3)
    reason = f"--session-label, --task-id and the filter select none of its runs ({names})."
    return RunProblem("No run selected", reason)
