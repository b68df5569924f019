"""Networks that give every frame of a clip its evidence, and their training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.nets.training import (
    Dropout,
    History,
    Readout,
    Schedule,
    Stopping,
    train,
    train_until_flat,
    uniform,
)
from bids_ecgcn.settings.model import NetworkSettings

GAIN = 3.0

BATCH_FRAMES = 400
# A small cohort is drawn from several times an epoch, where held-back data guard against excess.
LEAST_STEPS = 50
TEST_VALUES = 2**15  # Frames times regions in a batch, unless one piece has more
LOG_SHARPNESS = (-4, 4)  # The bounds of the factor by which held-back scores are calibrated

WIDTHS = (8, 16)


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
        blocks = self._tensor(data.values[rows]).split(size)
        features = torch.cat([self.network.convolve(block) for block in blocks])
        known = {}
        for n in np.unique(np.concatenate([lengths for _, lengths in pieces])).tolist():
            starts = np.unique(np.concatenate([s[lengths == n].ravel() for s, lengths in pieces]))
            known[n] = starts, self._read(features, rows.searchsorted(starts), n, size)
        results = []
        for starts, lengths in pieces:
            outputs = [
                known[n][1][self._tensor(known[n][0].searchsorted(starts[lengths == n]))]
                for n in dict.fromkeys(lengths.tolist())
            ]
            shares = self._tensor(lengths / lengths.sum()).float()
            results.append(self.network.pooled(torch.cat(outputs), shares).cpu().numpy())
        return results

    def whole(self, scan: Stretches) -> Array:
        """(class,): from all stretches of one scan."""
        lengths = np.unique(scan.lengths).tolist()
        scores = self.scores(scan, [(scan.starts[scan.lengths == n], n) for n in lengths])
        shares = self._tensor(np.sort(scan.lengths) / scan.lengths.sum()).float()
        stretches = self._tensor(np.concatenate(scores))[:, None]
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
        lessons = _Lessons(self, data, labels, frames, -(-least // pieces))
        if stopping:
            return train_until_flat(network, lessons.loss, lessons.draw, schedule, seed, stopping)
        return train(network, lessons.loss, lessons.draw, schedule, seed)

    def held_back_loss(self, data: Stretches, labels: Array, frames: int) -> float:
        """The cross-entropy of short clips, once the scores are scaled to make it lowest.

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
        places = self._tensor(np.arange(frames)[:, None] + starts)
        shares = features.new_full((frames,), 1 / frames)
        batches = places.split(max(1, batch_frames // frames), dim=1)
        return torch.cat(
            [self.network.pooled(self.network.read(features[each]), shares) for each in batches]
        )

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self.device)


@dataclass(eq=False)
class _Lessons:
    """An epoch's examples and losses. All chance comes from the generator given to `draw`."""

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
        piece = self.classifier.piece(self.frames)
        network = classifier.network
        device = classifier.device
        values = self.data.blended(pieces, piece, classifier.settings.blend_clips, self.rng)
        if network.noise:
            values += network.noise * self.rng.standard_normal(values.shape, np.float32)
            values /= (1 + network.noise**2) ** 0.5
        truth = torch.as_tensor(self.labels[self.data.owners[pieces]], device=device).long()
        return network.loss(network(torch.as_tensor(values, device=device)), truth)


class ConvLstm(nn.Module):
    """An LSTM whose gates at a region read that region and the next one in the list.

    Values are (frame, channel, clip, region), so that each gate is one contiguous block.
    """

    def __init__(self, inputs: int, units: int, generator: Generator) -> None:
        super().__init__()
        width = 2 * (inputs + units)
        self.weight = uniform((4 * units, width), (width + 4 * units) / 2, generator)
        self.bias = nn.Parameter(torch.tensor([0.0, 1, 0, 0]).repeat_interleave(units))

    def forward(self, frames: Tensor) -> Tensor:
        hidden = cell = frames.new_zeros(len(self.bias) // 4, *frames.shape[2:])
        outputs = []
        for frame in frames:
            own = torch.cat([frame, hidden])
            pairs = torch.cat([own, pad(own, (-1, 1))]).flatten(1)
            gates = torch.addmm(self.bias[:, None], self.weight, pairs).view(4, *cell.shape)
            admit, keep, candidate, emit = gates
            cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), candidate.tanh())
            hidden = emit.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class ConvRnn(FrameNetwork):
    """With the readout and training of the default cGCN, and on whitened frames.

    Whitening lets filters that all regions share see what cGCN's own filters can learn to see.
    """

    whitener: Tensor  # (region, region)

    def __init__(self, whitener: Array, classes: int, seed: int) -> None:
        super().__init__()
        self.register_buffer("whitener", torch.as_tensor(whitener, dtype=torch.float32))
        self.layers = _layers(Generator().manual_seed(seed))
        self.readout = Evidence(len(whitener) * WIDTHS[-1], classes)

    def convolve(self, frames: Tensor) -> Tensor:
        return frames @ self.whitener

    def read(self, features: Tensor) -> Tensor:
        return self.readout(self.layers(features[:, None]).transpose(1, 2).flatten(2))


class PaperConvRnn(PaperNetwork):
    """With the readout and training of the paper's cGCN."""

    def __init__(self, regions: int, classes: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.layers = _layers(generator)
        self.readout = Readout(regions, WIDTHS[-1], classes, generator, seed + 1)

    def convolve(self, frames: Tensor) -> Tensor:
        return frames  # Its convolutions are inside the recurrence

    def read(self, features: Tensor) -> Tensor:
        return self.readout(self.layers(features[:, None]).permute(0, 2, 3, 1))


def _layers(generator: Generator) -> nn.Sequential:
    return nn.Sequential(ConvLstm(1, WIDTHS[0], generator), ConvLstm(*WIDTHS, generator))
