"""A training step of BrainNetCNN and of LSTM-DG, beside the same sizes from torch's own layers.

On one core, with 114 regions and the batches that the classifiers use.
"""

import torch
from torch import nn

from benchmarks.timing import report, timed
from bids_ecgcn import GroupSettings
from bids_ecgcn.models import brainnetcnn, windowed
from bids_ecgcn.models.nets import comparators

REGIONS = 114


class CrossFilter(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.rows = nn.Conv2d(inputs, outputs, (1, REGIONS))
        self.columns = nn.Conv2d(inputs, outputs, (REGIONS, 1), bias=False)

    def forward(self, maps):
        return self.rows(maps) + self.columns(maps)


def plain_brainnet():
    filters = (
        CrossFilter(1, comparators.EDGE_CHANNELS),
        CrossFilter(comparators.EDGE_CHANNELS, comparators.EDGE_CHANNELS),
        nn.Conv2d(comparators.EDGE_CHANNELS, comparators.NODE_CHANNELS, (1, REGIONS)),
        nn.Conv2d(comparators.NODE_CHANNELS, comparators.GRAPH_CHANNELS, (REGIONS, 1)),
    )
    after = nn.LeakyReLU(comparators.SLOPE), nn.Dropout(comparators.DROPOUT)
    layers = [layer for each in filters for layer in (each, *after)]
    head = nn.Flatten(), nn.Linear(comparators.GRAPH_CHANNELS, 2)
    return nn.Sequential(nn.Unflatten(1, (1, REGIONS)), *layers, *head)


class PlainLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(REGIONS, comparators.COMMUNITIES)
        self.second = nn.LSTM(comparators.COMMUNITIES, comparators.CLASS_UNITS)
        self.head, self.signal = (
            nn.Linear(comparators.CLASS_UNITS, 1),
            nn.Linear(comparators.COMMUNITIES, REGIONS),
        )
        self.drop = nn.Dropout(comparators.DROPOUT)

    def forward(self, clips):
        hidden, (_, cell) = self.first(clips)
        logits = self.head(self.drop(self.second(self.drop(hidden))[0])).mean(dim=0)
        return logits, self.signal(self.drop(cell[0]))


def seconds_a_step(network, batch):
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        sum(output.square().mean() for output in network(batch)).backward()
        optimizer.step()

    return timed(step, repeats=50)[0]


def main():
    torch.set_num_threads(1)
    matrices = torch.randn(brainnetcnn.BATCH, REGIONS, REGIONS)
    clips = torch.randn(GroupSettings().lstm_window, windowed.BATCH, REGIONS)
    for name, ours, peer, batch in (
        ("BrainNetCNN", comparators.BrainNet(REGIONS, 0), plain_brainnet(), matrices),
        ("LSTM-DG", comparators.JointLstm(REGIONS, 0), PlainLstm(), clips),
    ):
        times = seconds_a_step(ours, batch), seconds_a_step(peer, batch)
        report(f"{name} training step", times[0], "torch's layers", times[1])


if __name__ == "__main__":
    main()
