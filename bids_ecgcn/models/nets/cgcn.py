"""The connectivity-based graph convolutional network (cGCN) of Wang et al. (2021).

Its graph joins each region to its k nearest neighbours, and is the same for everyone. `CGCNet` has
the paper's layers: edge convolutions (Wang et al. 2019) and an LSTM. `RegionalNet`, the default,
gives each region its own filters over the same graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import linear, max_pool2d

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.frames import Evidence, FrameNetwork, PaperNetwork, Readout
from bids_ecgcn.models.nets.training import Dropout, dense, lstm, uniform

FILTERS = 16  # Of each region in `RegionalNet`
# Their recurrences' initial coefficients, before tanh, span this range: from high-pass to low-pass.
FIRST_MEMORIES = (-0.3, 0.8)

WIDTHS = (8, 8, 8, 16, 32)
UNITS = 32
DROPOUT = 0.5
BLOCK = 2**13  # Regions times frames that are worked on at once, so that they stay in cache


class _NeighbourMax(torch.autograd.Function):
    """The maximum of (region, value) over each region's (region, k) neighbours.

    Pooling with the values last is torch's one vectorised maximum that also says who won: ten
    times faster than `embedding_bag`. Only the winners are kept for the backward pass.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, neighbours: Tensor) -> Tensor:
        regions, k = neighbours.shape
        gathered = values.index_select(0, neighbours.flatten()).view(regions, k, 1, -1)
        maxima, winners = max_pool2d(gathered.permute(0, 3, 1, 2), (k, 1), return_indices=True)
        if context.needs_input_grad[0]:
            context.save_for_backward(winners.flatten(1).to(torch.uint8), neighbours)
        return maxima.flatten(1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        winners, neighbours = context.saved_tensors
        sources = neighbours.gather(1, winners.long())
        return torch.zeros_like(gradient).scatter_add_(0, sources, gradient), None


class EdgeConv(nn.Module):
    """max over neighbours j of ReLU(A x_i + B (x_j - x_i) + b), where `affine` holds [A B] and b.

    That equals ReLU((A - B) x_i + b + max_j B x_j): one product a region, not one an edge.
    Values are (region, frame, channel), so that a neighbour is one contiguous block of memory.
    """

    def __init__(self, inputs: int, outputs: int, generator: Generator) -> None:
        super().__init__()
        self.affine = dense(2 * inputs, outputs, generator)

    def forward(self, values: Tensor, neighbours: Tensor) -> Tensor:
        own, other = self.affine.weight.chunk(2, dim=1)
        rows = values.flatten(0, 1)
        maxima = _NeighbourMax.apply(linear(rows, other).view(len(values), -1), neighbours)
        result = linear(rows, own - other, self.affine.bias).add_(maxima.view(len(rows), -1))
        return result.relu_().view(*values.shape[:2], -1)


class EdgeStack(nn.Module):
    """Stacked edge convolutions, the last of which reads the outputs of all the others."""

    neighbours: Tensor

    def __init__(self, neighbours: Tensor, widths: Sequence[int], generator: Generator) -> None:
        super().__init__()
        if neighbours.shape[1] > 256:
            raise ValueError("A region may have at most 256 neighbours.")
        self.register_buffer("neighbours", neighbours)
        inputs = [1, *widths[:-2], sum(widths[:-1])]
        self.layers = nn.ModuleList(
            EdgeConv(*sizes, generator) for sizes in zip(inputs, widths, strict=True)
        )

    def forward(self, frames: Tensor) -> Tensor:
        """(frame, region) to (region, frame, channel)."""
        *stacked, last = self.layers
        outputs = [frames.T.contiguous()[..., None]]
        for layer in stacked:
            outputs.append(layer(outputs[-1], self.neighbours))
        return last(torch.cat(outputs[1:], dim=2), self.neighbours)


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
        # A first-order recurrence. The two factors' squares sum to 1, so a state's variance stays
        # that of uncorrelated inputs.
        kept = self.memories.tanh()
        admitted = self.memories.cosh().reciprocal()
        first, *later = features.unbind()
        states = [first]
        for frame in later:
            states.append(torch.addcmul(admitted * frame, kept, states[-1]))
        stacked = torch.stack(states)
        return self.readout(stacked * stacked)


class CGCNet(PaperNetwork):
    """Edge convolutions on each frame, one LSTM that runs on every region, and a softmax."""

    def __init__(self, neighbours: Array, classes: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.spatial = EdgeStack(torch.as_tensor(neighbours, dtype=torch.long), WIDTHS, generator)
        self.recurrent = lstm(WIDTHS[-1], UNITS, generator)
        self.readout = Readout(len(neighbours), UNITS, classes, generator, seed + 1)
        self.dropout = Dropout(DROPOUT, seed)

    def convolve(self, frames: Tensor) -> Tensor:
        blocks = frames.split(_block(frames, frames.shape[1]))
        return torch.cat([self.spatial(block).transpose(0, 1) for block in blocks]).flatten(1)

    def read(self, features: Tensor) -> Tensor:
        frames, count, _ = features.shape
        sequences = features.reshape(frames, -1, WIDTHS[-1])
        outputs = []
        state = None
        for block in sequences.split(_block(sequences, sequences.shape[1])):
            output, state = self.recurrent(self.dropout(block), state)
            outputs.append(output)
        return self.readout(torch.cat(outputs).view(frames, count, -1, UNITS))


def _block(frames: Tensor, width: int) -> int:
    """How many frames to take at once. A GPU is best given all."""
    return len(frames) if frames.is_cuda else max(1, BLOCK // width)
