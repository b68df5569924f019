"""The connectivity-based graph convolutional network (cGCN) of Wang et al."""

import torch
from torch import Generator, Tensor, nn

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.edge_conv import EdgeStack
from bids_ecgcn.models.nets.layers import Readout, lstm
from bids_ecgcn.models.nets.runtime import Dropout

WIDTHS, UNITS, DROPOUT = (8, 8, 8, 16, 32), 32, 0.5
BLOCK = 2**13  # Regions times frames that are worked on at once, so that they stay in cache


class CGCNet(nn.Module):
    """Edge convolutions on each frame, one LSTM that runs on every region, and a softmax."""

    def __init__(self, neighbours: Array, classes: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.spatial = EdgeStack(torch.as_tensor(neighbours, dtype=torch.long), WIDTHS, generator)
        self.recurrent = lstm(WIDTHS[-1], UNITS, generator)
        self.readout = Readout(len(neighbours), UNITS, classes, generator, seed + 1)
        self.dropout = Dropout(DROPOUT, seed)

    def forward(self, clips: Tensor) -> Tensor:
        """(frame, clip, region) to each frame's (frame, clip, class) log-probabilities."""
        frames, count, regions = clips.shape
        steps = frames if clips.is_cuda else max(1, BLOCK // (count * regions))
        outputs, state = [], None
        for block in clips.split(steps):
            spatial = self.spatial(block.flatten(0, 1)).transpose(0, 1)
            sequences = spatial.reshape(len(block), count * regions, -1)
            if self.training:
                sequences = self.dropout(sequences)
            output, state = self.recurrent(sequences, state)
            outputs.append(output)
        return self.readout(torch.cat(outputs).view(frames, count, regions, -1))
