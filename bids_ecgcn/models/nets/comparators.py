"""The networks that Jun et al. (2020) compare with: BrainNetCNN and LSTM-DG."""

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import leaky_relu, leaky_relu_

from bids_ecgcn.models.nets.training import Dropout, dense, lstm, uniform

EDGE_CHANNELS = 10
NODE_CHANNELS = 20
GRAPH_CHANNELS = 40
SLOPE = 0.2
DROPOUT = 0.5

COMMUNITIES = 50
CLASS_UNITS = 20
LSTM_DROPOUT = 0.5


class EdgeToEdge(nn.Module):
    """out[i, j] = a filter on row i + a filter on column j.

    Maps are (subject, row, channel, column). In that order both filters are plain matrix products
    of the same memory, so nothing is transposed or unfolded.
    """

    def __init__(self, regions: int, inputs: int, outputs: int, generator: Generator) -> None:
        super().__init__()
        self.rows = dense(inputs * regions, outputs, generator)
        self.columns = uniform((outputs, regions * inputs), regions * inputs, generator)

    def forward(self, maps: Tensor) -> Tensor:
        columns = torch.bmm(self.columns.expand(len(maps), -1, -1), maps.flatten(1, 2))
        return self.rows(maps.flatten(2))[..., None] + columns[:, None]


class BrainNet(nn.Module):
    """(subject, target, source) matrices to (subject, 2) logits."""

    def __init__(self, regions: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.edge_layers = nn.ModuleList(
            EdgeToEdge(regions, inputs, EDGE_CHANNELS, generator) for inputs in (1, EDGE_CHANNELS)
        )
        self.edge_to_node = dense(EDGE_CHANNELS * regions, NODE_CHANNELS, generator)
        self.node_to_graph = dense(regions * NODE_CHANNELS, GRAPH_CHANNELS, generator)
        self.head = dense(GRAPH_CHANNELS, 2, generator)
        nn.init.zeros_(self.head.weight)  # Four dropouts make random first logits very large
        self.dropout = Dropout(DROPOUT, seed)

    def forward(self, matrices: Tensor) -> Tensor:
        values = matrices[:, :, None]
        for layer in self.edge_layers:
            values = leaky_relu_(layer(values), SLOPE)
            if self.training:
                # A batch shares one mask here: a mask each would cost more than the filters do.
                values = values * self.dropout(torch.ones_like(values[0]))
        for layer, first_axis in ((self.edge_to_node, 2), (self.node_to_graph, 1)):
            values = self.dropout(leaky_relu(layer(values.flatten(first_axis)), SLOPE))
        return self.head(values)


class JointLstm(nn.Module):
    """One LSTM for two tasks: its hidden states give the class, its last cell state the signal."""

    def __init__(self, regions: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.communities = lstm(regions, COMMUNITIES, generator)
        self.discriminator = lstm(COMMUNITIES, CLASS_UNITS, generator)
        self.head = dense(CLASS_UNITS, 1, generator)
        self.generator = dense(COMMUNITIES, regions, generator)
        self.dropout = Dropout(LSTM_DROPOUT, seed)

    @property
    def memberships(self) -> Tensor:
        """(region, community): the generative weights, which are never negative."""
        return self.generator.weight.abs()

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """(frame, clip, region) to the (clip,) logits and the (clip, region) next frame."""
        hidden, (_, cell) = self.communities(clips)
        summary = self.discriminator(self.dropout(hidden))[0]
        logits = self.head(self.dropout(summary)).mean(dim=0)[:, 0]
        return logits, self.dropout(cell[0]) @ self.memberships.T + self.generator.bias
