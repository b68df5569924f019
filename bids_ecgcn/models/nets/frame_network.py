"""What the networks that score clips have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

GAIN = 3.0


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

    rate, decay, noise = 5e-3, 1e-4, 0.0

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
