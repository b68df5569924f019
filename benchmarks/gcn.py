"""Training the GCN for 10 folds x 200 epochs, beside torch-geometric and a plain dense loop.

All get the same features and graphs, and are timed in CPU time on one core. The peers are timed on
one fold (torch-geometric, for the large cohort, on a few epochs) and scaled up.
"""

from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import Linear, functional
from torch_geometric.nn import ChebConv
from torch_geometric.utils import dense_to_sparse

from benchmarks.timing import cpu_clock, real_cohort, report, timed
from bids_ecgcn import Connectivity, GroupSettings
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.models.gcn import phenotype_agreement, population_graph
from bids_ecgcn.models.nets import chebyshev

SETTINGS = GroupSettings()
FEATURES = 60


def descend(layer, forward, features, split, epochs):
    head = Linear(SETTINGS.hidden, 2)
    groups = [{"params": layer.parameters(), "weight_decay": 5e-4}, {"params": head.parameters()}]
    optimiser, labels = torch.optim.Adam(groups, lr=0.05), torch.tensor(split.target.values)
    for _ in range(epochs):
        optimiser.zero_grad()
        hidden = forward(functional.dropout(features, 0.3)).relu()
        logits = head(functional.dropout(hidden, 0.3))
        functional.cross_entropy(logits[split.train], labels).backward()
        optimiser.step()


def geometric(graph):
    layer = ChebConv(FEATURES, SETTINGS.hidden, 4)
    index, weight = dense_to_sparse(torch.tensor(graph.weights, dtype=torch.float32))
    largest = torch.tensor(2 / (1 + graph.laplacian()[0, 0]))
    return layer, lambda x: layer(x, index, weight, lambda_max=largest)


def dense(graph):
    layer, laplacian = Linear(4 * FEATURES, SETTINGS.hidden), torch.tensor(graph.laplacian())

    def forward(x):
        terms = [x, laplacian @ x]
        for _ in range(2):
            terms.append(2 * laplacian @ terms[-1] - terms[-2])
        return layer(torch.cat(terms, dim=1))

    return layer, forward


def forward_difference(graph, features):
    layer, forward = geometric(graph)
    ours = chebyshev.ChebyshevLayer(FEATURES, SETTINGS.hidden, 3, np.random.default_rng(0))
    ours.weight.data = torch.cat([linear.weight.T for linear in layer.lins], dim=1)
    laplacian = torch.tensor(graph.laplacian())
    return (ours(features, laplacian) - forward(features)).abs().max().item()


def compare(subjects):
    series, labels, phenotypes = real_cohort(subjects)
    values = Connectivity(vectorize=True).fit_transform(series)[:, ::100][:, :FEATURES]
    values = ((values - values.mean(axis=0)) / values.std()).astype(np.float32)
    terms = [name for name in ("age", "sex") if name in phenotypes]
    graph = population_graph(values, phenotype_agreement(phenotypes, terms, SETTINGS), SETTINGS)
    splits = [
        fold.split(TwoGroups(labels))
        for fold in repeated_folds(TwoGroups(labels), np.arange(subjects), 10, 1, 0)
    ]
    laplacian = graph.laplacian()

    def train():
        for split in splits:
            chebyshev.TrainedNetwork.fit(values, laplacian, split, SETTINGS, "cpu")

    tries, features = 3 if subjects < 100 else 1, torch.tensor(values)
    ours = timed(train, tries, cpu_clock)[0]
    note = f"Forward passes differ by {forward_difference(graph, features):.1g}."
    for name, build in (("torch-geometric", geometric), ("dense torch loop", dense)):
        epochs = 5 if subjects > 100 and build is geometric else SETTINGS.epochs
        peer = partial(descend, *build(graph), features, splits[0], epochs)
        scaled = timed(peer, tries, cpu_clock)[0] * 10 * SETTINGS.epochs / epochs
        report(f"GCN, {subjects} subjects", ours, name, scaled, note * (build is geometric))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        compare(73)
        compare(871)
