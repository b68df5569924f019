"""Networks that give class evidence for every frame of a clip, with their training and scoring.

A `FrameNetwork` is the layers, and `cgcn.py` and `comparators.py` hold its kinds. A
`FrameClassifier` trains one on clips and scores others. It cuts each clip into pieces of a few
frames, runs the recurrence over each piece, and pools the pieces' evidence.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, linear

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.nets.training import (
    Dropout,
    History,
    Schedule,
    Stopping,
    dense,
    train,
    train_until_flat,
)
from bids_ecgcn.settings.model import NetworkSettings

GAIN = 3.0  # Of a readout's weights, over the root of the number of its inputs
READOUT_DROPOUT = 0.5
RECTIFIED_MEAN = 0.4  # Of ReLU of a standard normal variable

BATCH_FRAMES = 400
# With early stopping, an epoch passes over a small cohort several times, to take this many steps.
LEAST_STEPS = 50
TEST_VALUES = 2**15  # Frames times regions in a batch, unless one piece has more
LOG_SHARPNESS = (-4, 4)  # The bounds of the log inverse temperature, in temperature scaling


class FrameNetwork(nn.Module, ABC):
    """Convolutions on each frame alone, then a recurrence over frames and a readout of each.

    The outputs are evidence, which adds up over frames as log-likelihoods do.
    """

    rate: ClassVar[float] = 0.03  # Adam's, at its peak
    decay: ClassVar[float] = 0.0
    noise: ClassVar[float] = 0.2  # The SD of what is added to training frames

    @abstractmethod
    def convolve(self, frames: Tensor) -> Tensor:
        """(frame, region) to (frame, feature)."""

    @abstractmethod
    def read(self, features: Tensor) -> Tensor:
        """(frame, clip, feature) to (frame, clip, class)."""

    def forward(self, clips: Tensor) -> Tensor:
        """(frame, clip, region) to (frame, clip, class)."""
        return self.read(self.convolve(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]))

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """The cross-entropy of the evidence so far, after every frame, so that all lengths train.

        Dividing by the root of the count keeps long clips from being too easy to learn from.
        """
        counts = torch.arange(1, len(outputs) + 1, device=outputs.device)
        so_far = outputs.cumsum(dim=0) * counts.rsqrt()[:, None, None]
        return cross_entropy(so_far.flatten(0, 1), truth.repeat(len(outputs)))

    def pooled(self, outputs: Tensor, shares: Tensor) -> Tensor:
        """(part, clip, class) to (clip, class) log-probabilities. The parts' `shares` sum to 1."""
        return torch.tensordot(shares, outputs, dims=1).log_softmax(dim=1)


class PaperNetwork(FrameNetwork):
    """The outputs are each frame's log-probabilities, and a clip has the mean probability."""

    rate = 5e-3
    decay = 1e-4
    noise = 0.0

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return nn.functional.nll_loss(outputs.mean(dim=0), truth)

    def pooled(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return (outputs + shares.log()[:, None, None]).logsumexp(dim=0)


class Evidence(nn.Module):
    """A linear readout of features that are each standardised on their own. It starts at zero."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(features, affine=False)
        self.weight = nn.Parameter(torch.zeros(classes, features))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        """(frame, clip, feature) to (frame, clip, class)."""
        rows = self.norm(features.flatten(0, 1))
        # Scaled so that a step of Adam moves the outputs alike, whatever the number of regions.
        scaled = linear(rows, self.weight) * (GAIN / rows.shape[1] ** 0.5)
        return (scaled + self.bias).unflatten(0, features.shape[:2])


class Readout(nn.Module):
    """Batch norm, ReLU, dropout, and a dense softmax over all regions of a frame."""

    def __init__(
        self, regions: int, channels: int, classes: int, generator: Generator, seed: int
    ) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels, eps=1e-3)
        self.head = dense(regions * channels, classes, generator)
        self.dropout = Dropout(READOUT_DROPOUT, seed)

    def forward(self, values: Tensor) -> Tensor:
        """(frame, clip, region, channel) to (frame, clip, class) log-probabilities."""
        features = self.norm(values.flatten(0, 2)).relu_().view(*values.shape[:2], -1)
        features = self.dropout(features)
        # The same affine map, of centred and scaled inputs. Otherwise one step of Adam on thousands
        # of positive inputs swamps the logits, at any rate that the other layers can learn from.
        weight = self.head.weight * (GAIN / self.head.in_features**0.5)
        bias = self.head.bias - RECTIFIED_MEAN * weight.sum(dim=1)
        return nn.functional.linear(features, weight, bias).log_softmax(dim=2)


@dataclass(frozen=True, eq=False)
class FrameClassifier:
    """The recurrence starts afresh every `settings.restart_frames`, in training and in use."""

    network: FrameNetwork
    settings: NetworkSettings
    device: str

    def __post_init__(self) -> None:
        self.network.to(self.device)

    @torch.no_grad()
    def scores(self, data: Stretches, wanted: Sequence[tuple[Array, int]]) -> list[Array]:
        """(clip, class) log-probabilities for each set of clips, given with their length.

        Each frame passes through the convolutions once, and each distinct piece through the
        recurrence once, however many of the clips hold it. So give it one scan at a time.
        """
        pieces = [self._pieces(clips, frames) for clips, frames in wanted]
        rows = np.unique(np.concatenate([(c[:, None] + np.arange(n)).ravel() for c, n in wanted]))
        size = max(1, TEST_VALUES // data.values.shape[1])
        blocks = self.tensor(data.values[rows]).split(size)
        features = torch.cat([self.network.convolve(block) for block in blocks])
        distinct = {}  # For each length of piece, the first rows
        read = {}  # And those pieces' log-probabilities
        for n in np.unique(np.concatenate([lengths for _, lengths in pieces])).tolist():
            firsts = [starts[lengths == n].ravel() for starts, lengths in pieces]
            distinct[n] = np.unique(np.concatenate(firsts))
            read[n] = self._read(features, rows.searchsorted(distinct[n]), n, size)
        results = []
        for starts, lengths in pieces:
            outputs = [
                read[n][self.tensor(distinct[n].searchsorted(starts[lengths == n]))]
                for n in dict.fromkeys(lengths.tolist())
            ]
            shares = self.tensor(lengths / lengths.sum()).float()
            results.append(self.network.pooled(torch.cat(outputs), shares).cpu().numpy())
        return results

    def whole(self, scan: Stretches) -> Array:
        """(class,): from all stretches of one scan."""
        lengths = np.unique(scan.lengths).tolist()
        scores = self.scores(scan, [(scan.starts[scan.lengths == n], n) for n in lengths])
        shares = self.tensor(np.sort(scan.lengths) / scan.lengths.sum()).float()
        stretches = self.tensor(np.concatenate(scores))[:, None]
        return self.network.pooled(stretches, shares)[0].cpu().numpy()

    def fit(
        self,
        data: Stretches,
        labels: Array,
        frames: int,
        epochs: int,
        seed: int,
        stopping: Stopping | None = None,
    ) -> History:
        """Learn each series' label from clips of `frames`, for `epochs` or until `stopping`."""
        network = self.network
        piece = self.piece(frames)
        schedule = Schedule(epochs, max(1, BATCH_FRAMES // piece), network.rate, network.decay)
        least = LEAST_STEPS * schedule.batch if stopping else 1
        pieces = len(data.covering(frames)) * (frames // piece)
        sampler = _Sampler(self, data, labels, frames, math.ceil(least / pieces))
        if stopping:
            return train_until_flat(network, sampler.loss, sampler.draw, schedule, seed, stopping)
        return train(network, sampler.loss, sampler.draw, schedule, seed)

    def held_back_loss(self, data: Stretches, labels: Array, frames: int) -> float:
        """The cross-entropy of short clips, after temperature scaling (Guo et al. 2017).

        Unscaled, it rises as soon as a network grows too sure, while its accuracy still improves.
        """
        frames = min(self.piece(frames), data.usual_length())
        clips = data.tiled(frames)
        size = max(1, TEST_VALUES // (frames * data.values.shape[1]))
        batches = np.split(clips, range(size, len(clips), size))
        scores = np.concatenate([self.scores(data, [(each, frames)])[0] for each in batches])
        cells = np.arange(len(clips)), labels[data.owners[clips]]

        def loss(log_sharpness: float) -> float:
            return -log_softmax(np.exp(log_sharpness) * scores.astype(float), axis=1)[cells].mean()

        return float(minimize_scalar(loss, bounds=LOG_SHARPNESS, options={"xatol": 0.01}).fun)

    def piece(self, frames: int) -> int:
        """How many frames of a clip the recurrence runs over."""
        return min(self.settings.restart_frames or frames, frames)

    def _pieces(self, clips: Array, frames: int) -> tuple[Array, Array]:
        """The (piece, clip) first rows, and each piece's length. Only the last may be shorter."""
        offsets = np.arange(0, frames, self.piece(frames))
        return offsets[:, None] + clips, np.diff(offsets, append=frames)

    def _read(self, features: Tensor, starts: Array, frames: int, batch_frames: int) -> Tensor:
        """(piece, class) log-probabilities."""
        places = self.tensor(np.arange(frames)[:, None] + starts)
        shares = features.new_full((frames,), 1 / frames)
        batches = places.split(max(1, batch_frames // frames), dim=1)
        return torch.cat(
            [self.network.pooled(self.network.read(features[each]), shares) for each in batches]
        )

    def tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self.device)


@dataclass(eq=False)
class _Sampler:
    """An epoch's augmented pieces, and their loss. All randomness comes from `draw`'s generator."""

    classifier: FrameClassifier
    data: Stretches
    labels: Array
    frames: int
    passes: int
    rng: np.random.Generator = field(init=False)

    def draw(self, rng: np.random.Generator) -> Array:
        self.rng = rng
        for module in self.classifier.network.modules():
            dropout = getattr(module, "dropout", None)
            if isinstance(dropout, Dropout):
                dropout.reseed(int(rng.integers(2**63)))
        clips = np.concatenate([self.data.drawn(self.frames, rng) for _ in range(self.passes)])
        # Pieces are shuffled, not clips. A step on the few people of a few clips is mostly noise.
        piece = self.classifier.piece(self.frames)
        return (clips[:, None] + np.arange(0, self.frames - piece + 1, piece)).ravel()

    def loss(self, pieces: Array) -> Tensor:
        classifier = self.classifier
        piece = classifier.piece(self.frames)
        network = classifier.network
        values = self.data.blended(pieces, piece, classifier.settings.blend_clips, self.rng)
        if network.noise:
            values += network.noise * self.rng.standard_normal(values.shape, np.float32)
            values /= (1 + network.noise**2) ** 0.5
        truth = classifier.tensor(self.labels[self.data.owners[pieces]]).long()
        return network.loss(network(classifier.tensor(values)), truth)
