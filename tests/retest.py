"""Simulated people who are scanned more than once, and cGCN as torch-geometric builds it."""

import numpy as np

from bids_ecgcn.core.data import Scan


def scanner(people=6, regions=8, strength=0.5, seed=0):
    """A function that gives a new (volume, region) run of a person, with their own covariance."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(regions) + strength * rng.normal(size=(people, regions, regions))
    return lambda person, volumes=150: rng.normal(size=(volumes, regions)) @ mixing[person]


def scan(series, sub, gaps_known=True, **entities):
    return Scan({"sub": str(sub), **entities}, series, gaps_known=gaps_known)


def geometric_twin(network):
    """The function that a CGCNet computes, on the same parameters, from `EdgeConv` layers."""
    import warnings

    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch_geometric.nn import EdgeConv

    convolutions = [EdgeConv(torch.nn.Identity(), aggr="max") for _ in network.spatial.layers]
    for convolution, layer in zip(convolutions, network.spatial.layers, strict=True):
        convolution.nn = torch.nn.Sequential(layer.affine, torch.nn.ReLU())
    neighbours = network.spatial.neighbours
    regions, k = neighbours.shape
    graph = torch.stack([neighbours.flatten(), torch.arange(regions).repeat_interleave(k)])

    def forward(clips):
        frames, count, _ = clips.shape
        edges = (graph[:, None] + regions * torch.arange(frames * count)[:, None]).flatten(1)
        outputs = [clips.reshape(-1, 1)]
        for convolution in convolutions[:-1]:
            outputs.append(convolution(outputs[-1], edges))
        spatial = convolutions[-1](torch.cat(outputs[1:], dim=1), edges)
        sequences = spatial.view(frames, count * regions, -1)
        hidden, _ = network.recurrent(network.dropout(sequences) if network.training else sequences)
        return network.readout(hidden.view(frames, count, regions, -1))

    return forward
