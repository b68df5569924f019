"""cGCN with filters of each region's own, whose squared outputs measure covariance."""

import torch
from torch import Generator, Tensor, nn

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.frame_network import Evidence, FrameNetwork
from bids_ecgcn.models.nets.layers import uniform

FILTERS = 16
FIRST_MEMORIES = (-0.3, 0.8)  # From filters that favour fast signals to those that favour slow


class RegionalNet(FrameNetwork):
    """A graph convolution, a linear recurrence on each of its outputs, a square and a readout.

    The filters of the paper's network are shared by all regions and take a maximum over
    neighbours, so they cannot tell which neighbour a value came from. These can.
    """

    fields: Tensor  # (region, 1 + k): each region and its neighbours

    def __init__(self, neighbours: Array, classes: int, seed: int) -> None:
        super().__init__()
        regions, k = neighbours.shape
        others = torch.as_tensor(neighbours, dtype=torch.long)
        self.register_buffer("fields", torch.column_stack([torch.arange(regions), others]))
        self.filters = uniform((regions, FILTERS, 1 + k), 1 + k, Generator().manual_seed(seed))
        self.memories = nn.Parameter(torch.linspace(*FIRST_MEMORIES, FILTERS).repeat(regions))
        self.readout = Evidence(regions * FILTERS, classes)

    def convolve(self, frames: Tensor) -> Tensor:
        filtered = torch.bmm(self.filters, frames.T.contiguous()[self.fields])
        return filtered.flatten(0, 1).T.contiguous()

    def read(self, features: Tensor) -> Tensor:
        # Their squares sum to 1, so a state's variance stays that of uncorrelated inputs.
        kept, admitted = self.memories.tanh(), self.memories.cosh().reciprocal()
        first, *later = features.unbind()
        states = [first]
        for frame in later:
            states.append(torch.addcmul(admitted * frame, kept, states[-1]))
        stacked = torch.stack(states)
        return self.readout(stacked * stacked)
