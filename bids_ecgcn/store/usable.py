"""Which of each person's runs the group level can use, and why it leaves the others out."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bids_ecgcn.core.errors import listing
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.names import acquisition
from bids_ecgcn.inputs.digests import Match
from bids_ecgcn.settings.option import flag
from bids_ecgcn.signal.quality import Rule, region_rules
from bids_ecgcn.store.provenance import compare_run, holds
from bids_ecgcn.store.records import RunKey, RunRecord, Status
from bids_ecgcn.store.status import SubjectStatus, results

REDO = "run the participant level again"
_RULE_NAMES = {
    Rule.NYQUIST: "a TR too long for --band-pass",
    Rule.VOLUMES: "too few volumes",
    Rule.JOINED: "repeating other runs",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    cause: str  # In words that all people with this problem share
    reason: str  # With this person's runs and figures, and the remedy
    expected: bool = False  # A quality rule at work, which needs no warning


@dataclass
class Usable:
    runs: list[dict[str, RunRecord]] = field(default_factory=list)  # Each one's record by atlas
    problems: list[Problem] = field(default_factory=list)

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
) -> dict[str, Usable]:
    """A run is usable when it is done under every atlas, from the data that `dataset` has now."""
    matches: dict[RunKey, Match] = {}
    if dataset:
        made = [record for subject in selected for record in results(output_dir, subject)]
        matches = {record.key: compare_run(dataset, record) for record in made}
    holds_the_data = bool({Match.SAME, Match.UNSURE} & set(matches.values()))
    taken = [run for runs in selected.values() for run in runs if run.status is not Status.FAILED]
    people = {}
    for subject, status in statuses.items():
        # A file outside BIDS that could not be read has left no record of where it is.
        unread = all(run.status is Status.FAILED for run in status.runs) and status.runs
        if dataset and holds_the_data and not unread and not holds(dataset, output_dir, subject):
            reason = (
                "It is no longer in INPUT_DIR. To take it all the same, restore its files, or "
                "give an INPUT_DIR that holds only the participants table."
            )
            people[subject] = Usable([], [Problem("No longer in the input", reason)])
            continue
        people[subject] = person = _person(output_dir, selected[subject], atlases, matches)
        if not status.finished:
            person.problems.insert(
                0, Problem("Job not finished", f"Its job has not finished; {REDO}.")
            )
        if not person.runs and not person.problems:
            person.problems.append(_why_none(status, taken))
        if person.runs and not all(problem.expected for problem in person.problems):
            log.warning("%s is used without some runs. %s", subject, person.reason)
    return people


def _person(
    output_dir: Path,
    records: Sequence[RunRecord],
    atlases: Sequence[str],
    matches: Mapping[RunKey, Match],
) -> Usable:
    runs: dict[tuple[str, ...], dict[str, RunRecord]] = defaultdict(dict)
    # One acquisition counts once, even if it is there under two spellings of its name.
    for record in sorted(records, key=lambda record: record.status is Status.DONE):
        runs[acquisition(record.entities)][record.atlas] = record
    person = Usable()
    for _, run in sorted(runs.items()):
        found = [_problem(output_dir, run, a, len(atlases) > 1, matches) for a in atlases or run]
        person.problems += filter(None, found)
        if not any(found):
            person.runs.append({atlas: run[atlas] for atlas in atlases})
    if len(person.runs) > 1:
        found = [_pooling_problem(output_dir, [run[a] for run in person.runs]) for a in atlases]
        if any(found):
            return Usable([], list(filter(None, found)))
    return person


def _problem(
    output_dir: Path,
    records: Mapping[str, RunRecord],
    atlas: str,
    several: bool,
    matches: Mapping[RunKey, Match],
) -> Problem | None:
    run = records.get(atlas) or records.get("")
    if run is None:
        reason = (
            f"{next(iter(records.values())).name} has no series of atlas {atlas}, which others "
            f"have. Run the participant level with --atlas {atlas}, or without it and with "
            "--overwrite to drop that atlas."
        )
        return Problem(f"No series of atlas {atlas}", reason)
    name = f"{run.name} (atlas {atlas})" if several and run.atlas else run.name
    if run.status is Status.FAILED:
        return Problem("The participant level failed", f"{name} failed: {run.reason}")
    if matches.get(run.key) is Match.CHANGED:
        reason = f"{name} was made from other data than INPUT_DIR has now; {REDO}."
        return Problem("Input changed since it was processed", reason)
    if run.status is Status.EXCLUDED:
        return Problem(_excluded_by(run, run.exclusions), f"{name} excluded: {run.reason}", True)
    if not run.quality.regions_known:
        reason = (
            f"{name} cannot be compared with other runs: its columns are numbered by position and "
            "may not be the whole atlas. Give the input's columns their regions' names."
        )
        return Problem("Regions not known", reason)
    path = run.data_path(output_dir)
    if path is None or not run.is_intact(path):
        reason = f"{name} has a series that is missing or has changed since it was written; {REDO}."
        return Problem("Series missing or changed", reason)
    return None


def _pooling_problem(output_dir: Path, runs: Sequence[RunRecord]) -> Problem | None:
    """A region that any of a person's runs lacks is missing from the pooled series."""
    missing = {name for run in runs for name in run.quality.missing_regions or ()}
    if not missing:
        return None
    regions = runs[0].count_regions(output_dir)
    broken = region_rules(regions - len(missing), regions, runs[0].rules)
    if not broken:
        return None
    return Problem(_excluded_by(runs[0], list(broken)), "In all its runs, " + broken[Rule.REGIONS])


def _excluded_by(run: RunRecord, rules: Sequence[Rule]) -> str:
    settings = vars(run.rules) | run.settings
    names = [_RULE_NAMES.get(rule) or f"{flag(rule)} {settings[rule]:g}" for rule in rules]
    return "Excluded by " + (" and ".join(names) or "a quality rule")


def _why_none(status: SubjectStatus, taken: Sequence[RunRecord]) -> Problem:
    if status.reason:
        return Problem("No run to take", status.reason)
    own, tasks = ({run.entities.get("task", "") for run in runs} for runs in (status.runs, taken))
    if tasks and own.isdisjoint(tasks):
        reason = (
            f"Its task is {listing(sorted(own))}, not {listing(sorted(tasks))}; to take it too, "
            f"give --task-id {' '.join(sorted(own | tasks))}."
        )
        return Problem("Another task", reason)
    names = listing(dict.fromkeys(run.name for run in status.runs), 3)
    reason = f"--session-label, --task-id and the filter select none of its runs ({names})."
    return Problem("No run selected", reason)
