"""Train and apply a network that gives every frame of a clip its class probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.nets.training import History, Schedule, predict, train
from bids_ecgcn.settings.networks import NetworkSettings

BATCH_FRAMES, RATE, DECAY = 400, 5e-3, 1e-4
# A small cohort is drawn from several times an epoch, where held-back data guard against excess.
LEAST_STEPS = 16
TEST_SEQUENCES, TEST_VALUES = 2**12, 2**17  # Clips times regions in a batch; and times frames


@dataclass(frozen=True, eq=False)
class FrameClassifier:
    """`network` maps (frame, clip, region) to (frame, clip, class) log-probabilities."""

    network: nn.Module
    device: str

    def scores(self, data: Stretches, clips: Array, frames: int) -> Array:
        """(clip, class): the log of the mean probability over each clip's frames."""
        batch = max(1, min(TEST_SEQUENCES, TEST_VALUES // frames) // data.values.shape[1])
        totals = predict(lambda some: self._run(data.cut(some, frames)).logsumexp(0), clips, batch)
        return totals - np.log(frames)

    def fit(
        self,
        data: Stretches,
        labels: Array,
        frames: int,
        epochs: int,
        settings: NetworkSettings,
        seed: int,
        held_back: Stretches | None = None,
    ) -> History:
        """Learn each series' label from clips of `frames`, with a loss on every frame."""
        piece = min(settings.restart_frames or frames, frames)
        rng = np.random.default_rng([seed, 1])

        def loss(clips: Array) -> Tensor:
            # Starting afresh within a clip is the same as running its pieces side by side.
            pieces = (clips[:, None] + np.arange(0, frames - piece + 1, piece)).ravel()
            output = self._run(data.blended(pieces, piece, settings.blend_clips, rng))
            truth = torch.as_tensor(labels[data.owners[pieces]], dtype=torch.long)
            return nn.functional.nll_loss(output.mean(dim=0), truth.to(self.device))

        schedule = Schedule(epochs, max(1, BATCH_FRAMES // frames), RATE, DECAY)
        check = self._check(held_back, labels, piece) if held_back else None
        least = LEAST_STEPS * schedule.batch if check else 1
        passes = -(-least // len(data.covering(frames)))

        def draw(rng: np.random.Generator) -> Array:
            return np.concatenate([data.drawn(frames, rng) for _ in range(passes)])

        return train(self.network.to(self.device), loss, draw, schedule, seed, check)

    def _check(self, data: Stretches, labels: Array, frames: int) -> Callable[[], float]:
        frames = min(frames, data.usual_length())
        clips = data.tiled(frames)
        cells = np.arange(len(clips)), labels[data.owners[clips]]
        return lambda: -self.scores(data, clips, frames)[cells].mean()

    def _run(self, values: Array) -> Tensor:
        return self.network(torch.as_tensor(values, device=self.device))
