"""Test identifiers on the scans that they were not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.repeats import Repeats
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Enrolment, Trained
from bids_ecgcn.models.identifiers.registry import Method
from bids_ecgcn.parallel.compute import Compute

LADDER = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 600, 1200)


@dataclass(frozen=True, eq=False)
class Trial:
    """The data that every identifier is trained and tested on."""

    repeats: Repeats
    enrolment: Enrolment
    scans: list[Scan]  # The test scans
    stretches: list[Stretches]  # Each one's values
    truth: Array  # (scan,): its owner's position in `repeats.people`
    frames: list[int]

    @classmethod
    def of(cls, repeats: Repeats, frames: Sequence[int] = ()) -> "Trial":
        """Without `frames`, lengths go up to the longest clip that half of the people have."""
        people, regions = repeats.people, repeats.regions
        runs = Stretches.of([s.series[:, regions] for each in people for s in each.training])
        owners = np.repeat(np.arange(len(people)), [len(each.training) for each in people])
        scans = [scan for each in people for scan in each.test]
        truth = np.repeat(np.arange(len(people)), [len(each.test) for each in people])
        stretches = [Stretches.of([scan.series[:, regions]]) for scan in scans]
        longest = np.zeros(len(people), int)
        np.maximum.at(longest, truth, [each.lengths.max() for each in stretches])
        if frames and min(frames) > longest.max():
            raise InputError(
                f"No test scan has a clip of --frames {listing(frames)}: the longest stretch "
                f"without a gap has {longest.max()} volumes."
            )
        top = int(np.sort(longest)[len(people) // 2])
        lengths = sorted(set(frames)) or [*(n for n in LADDER if n < top), top]
        enrolment = Enrolment(runs, owners, all(scan.gaps_known for scan in repeats.scans))
        return cls(repeats, enrolment, scans, stretches, truth, lengths)

    @property
    def ids(self) -> Array:
        return np.array([person.id for person in self.repeats.people])


@dataclass(frozen=True, eq=False)
class Outcome:
    method: Method
    trained: Trained
    named: dict[int, Array]  # By length: each clip's true and named person, (clip, 2)
    whole: Array  # (scan, person) scores


def run_method(trial: Trial, method: Method, trained: Trained, compute: Compute) -> Outcome:
    """Have a trained identifier name every test clip."""

    def test(scan: int) -> tuple[list[Array], Array]:
        stretches = trial.stretches[scan]
        scores = trained.matcher.clips(stretches, trial.frames)
        named = [each[np.isfinite(each).all(axis=1)].argmax(axis=1) for each in scores]
        pairs = [np.column_stack([np.full_like(each, trial.truth[scan]), each]) for each in named]
        return pairs, trained.matcher.whole(stretches)

    results = compute.map(test, range(len(trial.scans)), f"Testing {method.name}", portable=True)
    named = {
        frames: np.concatenate([pairs[n] for pairs, _ in results])
        for n, frames in enumerate(trial.frames)
    }
    return Outcome(method, trained, named, np.array([whole for _, whole in results]))
