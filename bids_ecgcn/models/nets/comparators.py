"""The networks that the two papers compare their own with.

Jun et al. (2020) compare with BrainNetCNN (Kawahara et al. 2017) and with LSTM-DG, the jointly
discriminative and generative LSTM of Dvornek et al. (2019). Wang et al. (2021) compare with a
convolutional LSTM, which takes the regions as a list and has no graph.
"""

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import leaky_relu, leaky_relu_, pad

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.frames import Evidence, FrameNetwork, PaperNetwork, Readout
from bids_ecgcn.models.nets.training import Dropout, dense, lstm, uniform

DROPOUT = 0.5

EDGE_CHANNELS = 10
NODE_CHANNELS = 20
GRAPH_CHANNELS = 40
SLOPE = 0.2

COMMUNITIES = 50
CLASS_UNITS = 20

CONV_LSTM_UNITS = (8, 16)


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
        nodes = self.dropout(leaky_relu(self.edge_to_node(values.flatten(2)), SLOPE))
        graph = self.dropout(leaky_relu(self.node_to_graph(nodes.flatten(1)), SLOPE))
        return self.head(graph)


class JointLstm(nn.Module):
    """One LSTM for two tasks: its hidden states give the class, its last cell state the signal."""

    def __init__(self, regions: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.communities = lstm(regions, COMMUNITIES, generator)
        self.discriminator = lstm(COMMUNITIES, CLASS_UNITS, generator)
        self.head = dense(CLASS_UNITS, 1, generator)
        self.generator = dense(COMMUNITIES, regions, generator)
        self.dropout = Dropout(DROPOUT, seed)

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
            input_gate, forget_gate, candidate, output_gate = gates
            kept = forget_gate.sigmoid() * cell
            cell = torch.addcmul(kept, input_gate.sigmoid(), candidate.tanh())
            hidden = output_gate.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class ConvRnn(FrameNetwork):
    """Two such layers on whitened frames, with the readout and training of the default cGCN.

    Whitening lets filters that all regions share see what cGCN's own filters can learn to see.
    """

    whitener: Tensor  # (region, region)

    def __init__(self, whitener: Array, classes: int, seed: int) -> None:
        super().__init__()
        self.register_buffer("whitener", torch.as_tensor(whitener, dtype=torch.float32))
        self.layers = _layers(Generator().manual_seed(seed))
        self.readout = Evidence(len(whitener) * CONV_LSTM_UNITS[-1], classes)

    def convolve(self, frames: Tensor) -> Tensor:
        return frames @ self.whitener

    def read(self, features: Tensor) -> Tensor:
        return self.readout(self.layers(features[:, None]).transpose(1, 2).flatten(2))


class PaperConvRnn(PaperNetwork):
    """Two such layers, with the readout and training of the paper's cGCN."""

    def __init__(self, regions: int, classes: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.layers = _layers(generator)
        self.readout = Readout(regions, CONV_LSTM_UNITS[-1], classes, generator, seed + 1)

    def convolve(self, frames: Tensor) -> Tensor:
        return frames  # Its convolutions are inside the recurrence

    def read(self, features: Tensor) -> Tensor:
        return self.readout(self.layers(features[:, None]).permute(0, 2, 3, 1))


def _layers(generator: Generator) -> nn.Sequential:
    first, second = CONV_LSTM_UNITS
    return nn.Sequential(ConvLstm(1, first, generator), ConvLstm(first, second, generator))
