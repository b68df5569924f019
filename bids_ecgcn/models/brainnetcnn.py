"""BrainNetCNN as a classifier of connectivity matrices."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Fit, Split, map_training_sets, prevalence_fit
from bids_ecgcn.models.inputs import Features, Inputs
from bids_ecgcn.models.selection import NOTHING_SELECTED, select, select_all

BATCH, RATE, DECAY = 4, 1e-3, 5e-4


@dataclass(frozen=True)
class BrainNetCNN:
    """With `lasso`, the edges that were not selected are zero for everyone."""

    measure: str
    lasso: bool = False

    @property
    def transductive(self) -> bool:
        return self.measure == "ec"

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        from bids_ecgcn.models.nets.runtime import single_threaded

        def work(features: Features, splits: Sequence[Split]) -> list[Fit]:
            return [self._fit(inputs, features, split) for split in splits]

        with single_threaded():
            return map_training_sets(inputs, self.measure, splits, work, "Training BrainNetCNN")

    def _fit(self, inputs: Inputs, features: Features, split: Split) -> Fit:
        import torch

        from bids_ecgcn.models.nets.brainnetcnn import BrainNet
        from bids_ecgcn.models.nets.training import Schedule, predict, train

        selection = (select if self.lasso else select_all)(inputs, features, split)
        if not len(selection.columns):
            return prevalence_fit(len(inputs), split, NOTHING_SELECTED)
        device = inputs.compute.device
        matrices = torch.as_tensor(_matrices(features, selection.columns, split), device=device)
        labels = torch.as_tensor(split.labels, dtype=torch.long, device=device)
        network = BrainNet(features.edges.regions, split.seed).to(device)
        history = train(
            network,
            lambda rows: torch.nn.functional.cross_entropy(
                network(matrices[split.train[rows]]), labels[rows]
            ),
            lambda _: np.arange(len(labels)),
            Schedule(inputs.settings.brainnetcnn_epochs, BATCH, RATE, DECAY),
            split.seed,
        )
        start = time.perf_counter()
        scores = predict(
            lambda rows: network(matrices[rows]).double().softmax(dim=1)[:, 1],
            np.arange(len(inputs)),
            BATCH,
        )
        return Fit(
            scores,
            selection.chosen,
            losses=history.losses,
            train_seconds=history.seconds,
            test_seconds=time.perf_counter() - start,
        )


def _matrices(features: Features, columns: Array, split: Split) -> Array:
    """(subject, target, source), scaled by one factor to a mean square of 1 in training."""
    values = np.zeros((len(features.values), len(features.edges.cells[0])), np.float32)
    values[:, features.columns[columns]] = features.values[:, columns]
    values /= values[split.train].std()
    return np.ascontiguousarray(features.edges.matrices(values).swapaxes(1, 2))
