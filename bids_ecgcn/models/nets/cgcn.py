"""The connectivity-based graph convolutional network (cGCN), with the layers of Wang et al."""

import torch
from torch import Generator, Tensor

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.edge_conv import EdgeStack
from bids_ecgcn.models.nets.frame_network import PaperNetwork
from bids_ecgcn.models.nets.layers import Readout, lstm
from bids_ecgcn.models.nets.runtime import Dropout

WIDTHS, UNITS, DROPOUT = (8, 8, 8, 16, 32), 32, 0.5
BLOCK = 2**13  # Regions times frames that are worked on at once, so that they stay in cache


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
        outputs, state = [], None
        for block in sequences.split(_block(sequences, sequences.shape[1])):
            output, state = self.recurrent(self.dropout(block) if self.training else block, state)
            outputs.append(output)
        return self.readout(torch.cat(outputs).view(frames, count, -1, UNITS))


def _block(frames: Tensor, width: int) -> int:
    """How many frames to take at once. A GPU is best given all."""
    return len(frames) if frames.is_cuda else max(1, BLOCK // width)
