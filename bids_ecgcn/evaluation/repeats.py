"""Which of each person's scans train an identifier, and which test it.

Identification is tested across sessions where a person has several, and otherwise across runs.
Scans that were filed twice, or that lack too many regions, are set aside first.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import valid
from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError, listing

MIN_REGIONS = 3
MIN_SHARED = 0.5  # Of the regions that a typical scan has, the share that all scans must have


@dataclass(frozen=True, eq=False)
class Person:
    """Someone who can be identified, with their scans on each side."""

    id: str
    training: list[Scan]
    test: list[Scan]

    @property
    def across_sessions(self) -> bool:
        return _session(self.training[0]) != _session(self.test[0])


@dataclass(frozen=True, eq=False)
class Repeats:
    """The division of a cohort's scans into training and test."""

    people: list[Person]
    left_out: dict[str, str]  # Why each other person is not among them
    unused: dict[str, str]  # The same for single scans, by name
    regions: Array  # (region,): those that every scan in use has

    @property
    def scans(self) -> list[Scan]:
        return _scans(self.people)

    def table(self) -> pd.DataFrame:
        """A row for everyone, included or not."""
        rows = [
            {
                "participant_id": person.id,
                "included": True,
                "reason": None,
                "split": "sessions" if person.across_sessions else "runs",
                "training_scans": " ".join(scan.name for scan in person.training),
                "test_scans": " ".join(scan.name for scan in person.test),
                "training_volumes": sum(scan.kept.sum() for scan in person.training),
                "test_volumes": sum(scan.kept.sum() for scan in person.test),
            }
            for person in self.people
        ]
        rows += [
            {"participant_id": subject, "included": False, "reason": reason}
            for subject, reason in self.left_out.items()
        ]
        return pd.DataFrame(rows).sort_values("participant_id", ignore_index=True)


def divide_scans(
    scans: Mapping[str, Sequence[Scan]], left_out: Mapping[str, str], session: str | None = None
) -> Repeats:
    """Train on each person's first session, or on `session`, and test on their other sessions.

    Someone with one session trains on its first run, and is tested on its other runs.
    """
    if session is not None:
        session = session.removeprefix("ses-")
        known = sorted({_session(scan) for runs in scans.values() for scan in runs} - {""})
        if session not in known:
            raise InputError(
                f"--train-session {session} matches no usable scan; "
                f"the sessions are: {listing(known) or 'none'}."
            )
    ordered = {subject: sorted(scans[subject], key=_order) for subject in sorted(scans)}
    unused: dict[str, str] = {}
    for runs in ordered.values():
        unused |= _copies(runs)
    people, _ = _people(ordered, unused, session)
    unused |= _poorly_covered(_scans(people))
    people, reasons = _people(ordered, unused, session)
    if len(people) < 2:
        found = f"only {people[0].id} has" if people else "nobody has"
        first = next(iter(reasons), None)
        example = f" For example, {first}: {reasons[first]}" if first else ""
        raise InputError(
            f"Identification needs repeated scans (two sessions, or two runs) of at least 2 "
            f"people, but {found} them.{example}"
        )
    shared = np.all([_present(scan) for scan in _scans(people)], axis=0)
    if shared.sum() < MIN_REGIONS:
        raise InputError(
            f"Identification needs {MIN_REGIONS} regions that every scan has, not {shared.sum()}."
        )
    return Repeats(people, {**left_out, **reasons}, unused, shared)


def _scans(people: Sequence[Person]) -> list[Scan]:
    return [scan for person in people for scan in person.training + person.test]


def _people(
    scans: Mapping[str, list[Scan]], unused: Mapping[str, str], session: str | None
) -> tuple[list[Person], dict[str, str]]:
    """Those who have scans to train and to test on, and why each of the others has not."""
    people = []
    reasons = {}
    for subject, every in scans.items():
        runs = [scan for scan in every if scan.name not in unused]
        lost = [f"{scan.name} {unused[scan.name]}" for scan in every if scan.name in unused]
        if len(runs) < 2:
            count = "Only one usable run" if runs else "No usable run"
            reasons[subject] = " ".join([f"{count}; identification needs two.", *lost])
            continue
        first = _session(runs[0]) if session is None else session
        training = [scan for scan in runs if _session(scan) == first]
        if not training:
            reasons[subject] = " ".join([f"No usable run in session {session}.", *lost])
            continue
        if len(training) == len(runs):  # All are of one session
            training = training[:1]
        people.append(Person(subject, training, [scan for scan in runs if scan not in training]))
    return people, reasons


def _copies(runs: Sequence[Scan]) -> dict[str, str]:
    """A scan that was filed twice would be recognised for the wrong reason."""
    copies: dict[str, str] = {}
    for earlier, later in combinations(runs, 2):
        if np.array_equal(earlier.series, later.series, equal_nan=True):
            copies.setdefault(later.name, f"holds the same values as {earlier.name}.")
    return copies


def _poorly_covered(scans: Sequence[Scan]) -> dict[str, str]:
    """The scans to give up, worst first, so that the others have enough regions in common."""
    if not scans:
        return {}
    present = np.array([_present(scan) for scan in scans])
    counts = present.sum(axis=1)
    order = np.argsort(-counts, kind="stable")
    shared = np.logical_and.accumulate(present[order]).sum(axis=1)
    return {
        scans[n].name: f"has {counts[n]} regions, too few of which the other scans have."
        for n in order[shared < MIN_SHARED * np.median(counts)]
    }


def _present(scan: Scan) -> Array:
    return valid(scan.series)[1]


def _session(scan: Scan) -> str:
    return scan.entities.get("ses", "")


def _order(scan: Scan) -> list[list[str | int]]:
    """By session, then run, with numbers as numbers: ses-2 comes before ses-10."""
    texts = (_session(scan), scan.entities.get("run", ""), scan.name)
    return [_natural(text) for text in texts]


def _natural(text: str) -> list[str | int]:
    parts = re.split(r"([0-9]+)", text)  # Every second part is a number
    return [int(part) if n % 2 else part for n, part in enumerate(parts)]
