"""Identification by cGCN, or by one of its two controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import logsumexp

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Enrolment, Trained
from bids_ecgcn.models.region_graph import nearest_neighbours, random_neighbours
from bids_ecgcn.settings.networks import NetworkSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier


@dataclass(frozen=True)
class Training:
    settings: NetworkSettings
    epochs: int
    seed: int
    device: str


@dataclass(frozen=True, eq=False)
class NetworkMatcher:
    """A score is the log of a person's mean probability over frames."""

    classifier: "FrameClassifier"
    people: int

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        return [
            self.classifier.scores(scan, scan.tiled(frames), frames)
            if frames <= scan.lengths.max()
            else np.empty((0, self.people))
            for frames in lengths
        ]

    def whole(self, scan: Stretches) -> Array:
        """The recurrence starts afresh after each gap."""
        totals = [
            self.classifier.scores(scan, scan.starts[scan.lengths == n], int(n)) + np.log(n)
            for n in np.unique(scan.lengths)
        ]
        return logsumexp(np.concatenate(totals), axis=0) - np.log(len(scan.values))


def enrol(enrolment: Enrolment, k: int | None, random: bool, training: Training) -> Trained:
    """Train cGCN on the FC graph or a `random` one; without `k`, the convolutional RNN."""
    from bids_ecgcn.models.nets.cgcn import CGCNet
    from bids_ecgcn.models.nets.conv_rnn import ConvRnn
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier

    early, late = (part.runs for part in enrolment.divided())
    regions, people = early.values.shape[1], enrolment.count
    settings, seed, device = training.settings, training.seed, training.device
    if k is None:
        classifier = FrameClassifier(ConvRnn(regions, people, seed), device)
    else:
        graph = random_neighbours(regions, k, seed) if random else nearest_neighbours(early, k)
        classifier = FrameClassifier(CGCNet(graph, people, seed), device)
    longest = np.zeros(people, int)
    np.maximum.at(longest, enrolment.people, early.longest())
    frames = int(min(settings.clip_frames, early.usual_length(), longest.min()))
    notes = []
    if frames < settings.clip_frames:
        notes.append(
            f"Gap-free stretches are short, so training clips have {frames} frames, "
            f"not {settings.clip_frames}."
        )
    history = classifier.fit(early, enrolment.people, frames, training.epochs, settings, seed, late)
    return Trained(
        NetworkMatcher(classifier, people),
        {"clip_frames": frames, "epoch": history.kept},
        tuple(notes),
        np.column_stack([history.losses, history.checks]),
    )
