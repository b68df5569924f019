"""One cGCN training step beside the same network from torch-geometric's `EdgeConv`.

The step is the one that `retest` trains with: 4 clips of 100 frames, 332 regions, k = 10.
"""

import resource
from copy import deepcopy

import torch

from benchmarks.timing import report, shared_tool, timed
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.nets.cgcn import CGCNet
from bids_ecgcn.models.region_graph import nearest_neighbours
from tests.retest import geometric_twin

CLIPS, FRAMES, K = 4, 100, 10


def loss_of(output):
    return torch.nn.functional.nll_loss(output.mean(dim=0), torch.arange(output.shape[1]) % CLIPS)


def seconds_a_step(network, forward, clips):
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        loss_of(forward(clips)).backward()
        optimizer.step()

    return timed(step, repeats=3)[0]


def differences(network, clips):
    """The largest differences in output and gradient, relative to the peer's largest value."""
    results = []
    for forward in (network.eval(), geometric_twin(network)):
        output = forward(clips)
        trained = [each for each in network.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(loss_of(output), trained)
        results.append((output.detach(), torch.cat([each.flatten() for each in gradients])))
    return [float((a - b).abs().max() / b.abs().max()) for a, b in zip(*results, strict=True)]


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    torch.set_num_threads(1)
    scans = shared_tool("cohorts").load("retest").scans
    data = Stretches.of([series for name, series in scans.items() if name.endswith("ses-1")])
    network = CGCNet(nearest_neighbours(data, K), len(data.starts), seed=0)
    whole = torch.from_numpy(data.cut(data.starts[:CLIPS], FRAMES))
    cases = {"never restarted": whole, "restarted every 5 frames": torch.cat(whole.split(5), dim=1)}
    ours = {}
    for name, clips in cases.items():
        copy = deepcopy(network)
        ours[name] = seconds_a_step(copy, copy, clips)
    memory = peak_gigabytes()
    for name, clips in cases.items():
        copy = deepcopy(network)
        peer = seconds_a_step(copy, geometric_twin(copy), clips)
        report(f"cGCN training step, {name}, one thread", ours[name], "torch-geometric", peer)
    print(f"Peak memory: {memory:.2f} GB; torch-geometric: {peak_gigabytes():.2f} GB.")
    output, gradient = differences(network, whole)
    print(f"Largest relative difference: outputs {output:.1e}, gradients {gradient:.1e}.")


if __name__ == "__main__":
    main()
