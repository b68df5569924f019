"""BrainNetCNN (Kawahara et al. 2017) as a classifier of connectivity matrices.

The network's layers are in `nets/comparators.py`.
"""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.pieces import MB
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.base import Fit, Inputs, Memory, Sizes, Split
from bids_ecgcn.models.features import Features, Learnt
from bids_ecgcn.models.selection import LassoSelection, NetworkOnSelection

if TYPE_CHECKING:
    from torch import Tensor, nn

BATCH = 4
RATE = 1e-3
DECAY = 5e-4


class BrainNetCNN(NetworkOnSelection):
    """With `lasso`, the edges that were not selected are zero for everyone."""

    part = "brainnetcnn"
    targets = (TwoGroups,)
    takes_features = False

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        shared = super().memory(sizes, inputs)
        training_step = 2000 * sizes.regions[0] ** 2 / MB
        return replace(shared, worker=shared.worker + 3 * sizes.stack + training_step)

    def learn_one(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> Learnt:
        import torch

        from bids_ecgcn.models.nets.comparators import BrainNet
        from bids_ecgcn.models.nets.training import Schedule, train

        device = inputs.compute.device
        training = features.values[split.train]
        network = BrainNet(features.edges.regions, split.seed).to(device)
        cells = features.columns[selection.columns]
        rule = _BrainNetRule(network, features.edges, selection.columns, cells, 1.0, device)
        rule = replace(rule, scale=rule.padded(training).std())
        matrices = rule.matrices(training)
        labels = torch.as_tensor(split.target.values, dtype=torch.long, device=device)
        history = train(
            network,
            lambda rows: torch.nn.functional.cross_entropy(network(matrices[rows]), labels[rows]),
            lambda _: np.arange(len(labels)),
            Schedule(inputs.settings.brainnetcnn_epochs, BATCH, RATE, DECAY),
            split.seed,
        )
        start = time.perf_counter()
        fit = Fit(
            rule(features.values),
            selection.chosen,
            losses=history.losses,
            train_seconds=history.seconds,
            test_seconds=time.perf_counter() - start,
        )
        return fit, rule


@dataclass(frozen=True, eq=False)
class _BrainNetRule:
    """The network as a function from `Features.values` to probabilities."""

    network: "nn.Module"
    edges: Edges
    columns: Array  # Of `Features.values`
    cells: Array  # Their features in `edges`
    scale: float  # Gives the training subjects' matrices a mean square of 1
    device: str

    def padded(self, values: Array) -> Array:
        """(subject, edge), with zero for the edges that are not used."""
        result = np.zeros((len(values), self.edges.count), np.float32)
        result[:, self.cells] = values[:, self.columns]
        return result

    def matrices(self, values: Array) -> "Tensor":
        """(subject, target, source)."""
        import torch

        matrices = self.edges.matrices(self.padded(values) / self.scale).swapaxes(1, 2)
        return torch.as_tensor(np.ascontiguousarray(matrices), device=self.device)

    def __call__(self, values: Array) -> Array:
        from bids_ecgcn.models.nets.training import predict

        matrices = self.matrices(values)
        return predict(
            lambda rows: self.network(matrices[rows]).double().softmax(dim=1)[:, 1],
            np.arange(len(values)),
            BATCH,
        )
