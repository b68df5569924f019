"""The convolutional RNN over the list of regions (Wang et al., 2019): cGCN's graph-free control."""

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.frame_network import Evidence, FrameNetwork, PaperNetwork
from bids_ecgcn.models.nets.layers import Readout, uniform

WIDTHS = (8, 16)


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
