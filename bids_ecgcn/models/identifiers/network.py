"""Identification by cGCN, or by one of its two controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.connectivity.tangent import spectral
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.resumable import Store
from bids_ecgcn.models.cgcn import network_on
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Enrolment, Trained
from bids_ecgcn.models.identifiers.gaussians import group_covariance
from bids_ecgcn.models.region_graph import nearest_neighbours, random_neighbours
from bids_ecgcn.settings.networks import NetworkSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier
    from bids_ecgcn.models.nets.frame_network import FrameNetwork


@dataclass(frozen=True)
class Training:
    settings: NetworkSettings
    epochs: int  # At most
    seed: int
    device: str
    store: Store | None = None  # For the state after each epoch


@dataclass(frozen=True, eq=False)
class NetworkMatcher:
    """A score is a log-probability, pooled over frames."""

    classifier: "FrameClassifier"
    people: int

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        possible = [frames for frames in lengths if frames <= scan.lengths.max()]
        wanted = [(scan.tiled(frames), frames) for frames in possible]
        scores = self.classifier.scores(scan, wanted) if wanted else []
        found = dict(zip(possible, scores, strict=True))
        return [found.get(frames, np.empty((0, self.people))) for frames in lengths]

    def whole(self, scan: Stretches) -> Array:
        return self.classifier.whole(scan)


def enrol(
    enrolment: Enrolment, name: str, k: int | None, random: bool, training: Training
) -> Trained:
    """Train cGCN on the FC graph or a `random` one; without `k`, the convolutional RNN."""
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier
    from bids_ecgcn.models.nets.stopping import Stopping, has_stopped

    early, late = enrolment.divided()
    settings, people = training.settings, enrolment.people
    classifier = FrameClassifier(_network(early, k, random, training), settings, training.device)
    longest = np.zeros(enrolment.count, int)
    np.maximum.at(longest, people, early.runs.longest())
    frames = int(min(settings.clip_frames, early.runs.usual_length(), longest.min()))
    check = partial(classifier.held_back_loss, late.runs, people, frames)
    stopping = Stopping(check, f"{name}_k-{k}" if k else name, training.store)
    history = classifier.fit(early.runs, people, frames, training.epochs, training.seed, stopping)
    notes = []
    if frames < settings.clip_frames:
        notes.append(
            f"Gap-free stretches are short, so training clips have {frames} frames, "
            f"not {settings.clip_frames}."
        )
    if not has_stopped(history.checks):
        notes.append(
            "Training reached --identify-epochs before the held-back loss had stopped falling."
        )
    return Trained(
        NetworkMatcher(classifier, enrolment.count),
        {"clip_frames": frames, "epoch": history.kept},
        tuple(notes),
        np.column_stack([history.losses, history.checks]),
    )


def _network(early: Enrolment, k: int | None, random: bool, training: Training) -> "FrameNetwork":
    from bids_ecgcn.models.nets.conv_rnn import ConvRnn, PaperConvRnn

    values, people, seed = early.runs.values, early.count, training.seed
    regions = values.shape[1]
    if k is not None:
        graph = random_neighbours(regions, k, seed) if random else nearest_neighbours(early.runs, k)
        return network_on(graph, people, training.settings, seed)
    if training.settings.cgcn_layers == "paper":
        return PaperConvRnn(regions, people, seed)
    covariance = group_covariance([values[rows] for rows in early.rows()])
    return ConvRnn(spectral(covariance, lambda variances: variances**-0.5), people, seed)
