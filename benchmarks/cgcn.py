"""cGCN's training on one core, beside what a skilled user would write. Times are CPU times.

A step has 400 frames of `retest`'s 332 regions, with k = 10. The default layers' peer holds the
same filters in a masked dense matrix, and the paper's layers' peer is torch-geometric's `EdgeConv`.
An epoch of `hcp`'s first day is scaled up from 20 steps.
"""

import time
from copy import deepcopy

import torch

from benchmarks.timing import report, shared_tool
from bids_ecgcn.models.clips import Stretches, nearest_neighbours
from bids_ecgcn.models.nets.cgcn import CGCNet, RegionalNet
from tests.retest import geometric_twin

CLIPS, FRAMES, K = 80, 5, 10


def masked_twin(network):
    """The same function with one matrix product for the graph convolution."""
    regions, filters, _ = network.filters.shape
    columns = network.fields[:, None].expand_as(network.filters)

    def forward(clips):
        matrix = torch.zeros(regions, filters, regions).scatter(2, columns, network.filters)
        return network.read(clips @ matrix.flatten(0, 1).T)

    return forward


def loss_of(network, output):
    return network.loss(output, torch.arange(CLIPS) % output.shape[2])


def seconds_a_step(network, twin, clips, steps):
    network = deepcopy(network).train()
    forward, optimizer = twin(network), torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps + 1):
        if step == 1:  # The first one allocates
            start = time.process_time()
        optimizer.zero_grad()
        loss_of(network, forward(clips)).backward()
        optimizer.step()
    return (time.process_time() - start) / steps


def difference(network, twin, clips):
    """The largest difference in a gradient, relative to the peer's largest."""
    network, gradients = deepcopy(network).eval(), []
    trained = [each for each in network.parameters() if each.requires_grad]
    for each in trained:  # A readout at zero would hide the layers before it
        each.data += 0.01 * torch.randn_like(each)
    for forward in (network, twin(network)):
        parts = torch.autograd.grad(loss_of(network, forward(clips)), trained)
        gradients.append(torch.cat([each.flatten() for each in parts]))
    return float((gradients[0] - gradients[1]).abs().max() / gradients[1].abs().max())


def first_session(name):
    cohort = shared_tool("cohorts").load(name)
    data = Stretches.of([series for scan, series in cohort.scans.items() if "ses-1" in scan])
    clips = torch.from_numpy(data.cut(data.tiled(FRAMES)[:CLIPS], FRAMES))
    return nearest_neighbours(data, K), len(cohort.participants), clips, len(data.values)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    graph, people, clips, _ = first_session("retest")
    for name, kind, peer, twin, steps in (
        ("default layers", RegionalNet, "a masked matrix", masked_twin, 20),
        ("the paper's layers", CGCNet, "torch-geometric", geometric_twin, 2),
    ):
        network = kind(graph, people, seed=0)
        ours, theirs = (seconds_a_step(network, each, clips, steps) for each in (lambda n: n, twin))
        note = f"Gradients differ by {difference(network, twin, clips):.0e}."
        report(f"cGCN training step, {name}", ours, peer, theirs, note)
    graph, people, clips, frames = first_session("hcp")
    default, paper = (
        seconds_a_step(kind(graph, people, 0), lambda n: n, clips, 20) * frames / (CLIPS * FRAMES)
        for kind in (RegionalNet, CGCNet)
    )
    report("An epoch of hcp, default layers", default, "the paper's layers", paper)


if __name__ == "__main__":
    main()
