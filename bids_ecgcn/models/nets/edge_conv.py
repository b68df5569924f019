"""Edge convolution (Wang et al., 2019) on one fixed region graph.

Values are (region, frame, channel), so that a neighbour is one contiguous block of memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import linear, max_pool2d

from bids_ecgcn.models.nets.layers import dense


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
