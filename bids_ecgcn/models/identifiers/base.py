"""What every identifier is given and gives back. The test session has no way into training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches

HELD_BACK = 0.1  # The end of each training run on which a network's epochs are judged


@dataclass(frozen=True, eq=False)
class Enrolment:
    """The training session."""

    runs: Stretches
    people: Array  # (run,): whose it is, counted from 0
    gaps_known: bool = True  # False if volumes were removed from any scan without a record

    @property
    def count(self) -> int:
        return int(self.people.max()) + 1

    def whose(self, rows: Array) -> Array:
        return self.people[self.runs.owners[rows]]

    def rows(self) -> list[Array]:
        """Each person's rows of `runs.values`."""
        rows = self.runs.tiled(1)
        whose = self.whose(rows)
        return np.split(rows[np.argsort(whose, kind="stable")], np.bincount(whose).cumsum()[:-1])

    def divided(self) -> tuple["Enrolment", "Enrolment"]:
        """The part to learn from, and the part held back."""
        early, late = self.runs.divided(HELD_BACK)
        return replace(self, runs=early), replace(self, runs=late)


class Matcher(Protocol):
    """Scores one scan against everyone enrolled. Higher is more alike; NaN is no opinion."""

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        """For each length, the (clip, person) scores of `scan.tiled(length)`."""

    def whole(self, scan: Stretches) -> Array:
        """(person,): from all of the scan's volumes."""


@dataclass(frozen=True, eq=False)
class Trained:
    matcher: Matcher
    chosen: Mapping[str, float] = field(default_factory=dict)  # What the training session settled
    notes: tuple[str, ...] = ()
    losses: Array | None = None  # (epoch, 2): a network's loss in training and on held-back data
