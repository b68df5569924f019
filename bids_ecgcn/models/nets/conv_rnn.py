"""The convolutional RNN over the list of regions (Wang et al., 2019): cGCN's graph-free control."""

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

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


class ConvRnn(nn.Module):
    def __init__(self, regions: int, classes: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        first, second = WIDTHS
        self.layers = nn.Sequential(ConvLstm(1, first, generator), ConvLstm(*WIDTHS, generator))
        self.readout = Readout(regions, second, classes, generator, seed + 1)

    def forward(self, clips: Tensor) -> Tensor:
        """(frame, clip, region) to each frame's (frame, clip, class) log-probabilities."""
        return self.readout(self.layers(clips[:, None]).permute(0, 2, 3, 1))
