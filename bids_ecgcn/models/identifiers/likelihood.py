"""Identification by Gaussian models of each person's frames, and of pairs of neighbouring frames.

The sum and the difference of two neighbours hold the slow and the fast part of the signal. They
are nearly uncorrelated, so the pair's log-likelihood is the sum of theirs. A clip's is half of
that of all its pairs and its two end frames, which counts every frame once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers import gaussians
from bids_ecgcn.models.identifiers.base import Enrolment, Trained
from bids_ecgcn.models.identifiers.gaussians import Gaussians

LEAST_PAIRED = 0.25  # Pairs are modelled if everyone has this many for each of their frames


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """A score is a mean log-likelihood per frame, up to a constant of the clip."""

    single: Gaussians
    paired: tuple[Gaussians, Gaussians] | None  # Of sums, and of differences

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        starts = [scan.tiled(frames) for frames in lengths]
        if sum(map(len, starts)) < len(scan.values) / 2:
            return [self._of_clips(scan, *each) for each in zip(starts, lengths, strict=True)]
        # With so many clips it is less work to score each frame and pair once, for all lengths.
        frames, links = self.single.frames(scan.values), self._links(scan.values, max(lengths))
        if links is None:
            links = frames[:-1] + frames[1:]
        before = np.pad(links.cumsum(axis=0), ((1, 0), (0, 0)))
        lasts = [first + n - 1 for first, n in zip(starts, lengths, strict=True)]
        return [
            (frames[first] + frames[last] + before[last] - before[first]) / (2 * n)
            for first, last, n in zip(starts, lasts, lengths, strict=True)
        ]

    def whole(self, scan: Stretches) -> Array:
        totals = [
            n * self._of_clips(scan, scan.starts[scan.lengths == n], n).sum(axis=0)
            for n in np.unique(scan.lengths).tolist()
        ]
        return np.sum(totals, axis=0) / scan.lengths.sum()

    def _links(self, values: Array, longest: int) -> Array | None:
        """(row, person): of each row with the next. No clip reads one that spans a gap."""
        if self.paired is None or longest == 1:
            return None
        parts = zip(self.paired, _sum_and_difference(values[:-1], values[1:]), strict=True)
        return np.add(*(model.frames(part) for model, part in parts))

    def _of_clips(self, scan: Stretches, starts: Array, frames: int) -> Array:
        if not len(starts):
            return np.empty((0, len(self.single.offsets)))
        clips = scan.values[starts[:, None] + np.arange(frames)]
        if self.paired is None or frames == 1:
            return self.single.totals(clips) / frames
        parts = zip(self.paired, _sum_and_difference(clips[:, :-1], clips[:, 1:]), strict=True)
        links = np.add(*(model.totals(part) for model, part in parts))
        return (self.single.totals(clips[:, [0, -1]]) + links) / (2 * frames)


def enrol(enrolment: Enrolment) -> Trained:
    values, rows = enrolment.runs.values, enrolment.rows()
    single, weight = gaussians.fit([values[each] for each in rows])
    chosen = {"own_weight": weight}
    followed = np.ones(len(values), bool)
    followed[enrolment.runs.starts + enrolment.runs.lengths - 1] = False
    firsts = [each[followed[each]] for each in rows]
    few = any(len(a) < LEAST_PAIRED * len(b) for a, b in zip(firsts, rows, strict=True))
    if few or not enrolment.gaps_known:
        note = "Too few volumes are known to be neighbours, so frames count as independent."
        return Trained(Likelihoods(single, None), chosen, (note,))
    sums, chosen["own_weight_of_sums"] = gaussians.fit(
        [values[each + 1] + values[each] for each in firsts]
    )
    differences, chosen["own_weight_of_differences"] = gaussians.fit(
        [values[each + 1] - values[each] for each in firsts]
    )
    return Trained(Likelihoods(single, (sums, differences)), chosen)


def _sum_and_difference(earlier: Array, later: Array) -> tuple[Array, Array]:
    return later + earlier, later - earlier
