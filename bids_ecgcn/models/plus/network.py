"""The hidden layer of ecgcn-plus: a Chebyshev graph convolution, trained beside the linear path.

    H = ReLU(T_0 Z W_0 + T_1 Z W_1 + b),    decision = linear decision + SHRINKAGE (H V + c)

T_0 = I and T_1 = A is the population graph. A is nearly a projection, so higher orders add nothing.
Z holds a person's linear decision, and their views as kernel principal components, which have
only as many columns as there are people. The layer is fitted to the linear path's leave-one-out
errors, as a step of boosting, so it can only add what a linear model misses.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.nets.chebyshev import ChebyshevLayer, LowRank
from bids_ecgcn.models.nets.training import AdamGroup, train_full_batch
from bids_ecgcn.models.plus.graph import FREE, high_pass, neighbour_means

HIDDEN_UNITS = 32
EPOCHS = 50
LEARNING_RATE = 0.03  # At the start. It falls to zero along a cosine.
WEIGHT_DECAY = 1.75  # Over the square root of the number of training subjects
INITIAL_SD = 0.01  # Small weights let the data, and not the seed, decide where training goes.
SHRINKAGE = 0.5
LEAST_VARIANCE = 1e-4  # Of a principal component, relative to the first


@dataclass(frozen=True, eq=False)
class HiddenLayer:
    """A trained layer, in terms that need no training subject's row.

    pre-activation = products with the landmarks @ duals + memberships @ shifts
                     + linear decision @ from_decisions + bias
    """

    duals: Array  # (landmark, unit)
    shifts: Array  # (membership, unit)
    from_decisions: Array  # (column, unit)
    bias: Array  # (unit,)
    output: Array  # (unit, column)
    output_bias: Array  # (column,)
    losses: Array  # (epoch,)

    @classmethod
    def fit(
        cls,
        products: Array,
        landmarks: Array,
        memberships: Array,
        truth: Array,
        left_out: Array,
        seed: int,
    ) -> Self:
        """All arrays have a row for each training subject.

        `products` is their kernel with those at the positions `landmarks`, which in a large cohort
        are a sample (Nystrom's method). `left_out` are the linear path's decisions of `truth`.
        """
        to_components = _principal_axes(products[landmarks])
        components = products @ to_components
        mean = components.mean(axis=0)
        components -= mean
        size = np.linalg.norm(components) / np.sqrt(len(truth)) or 1.0
        errors = _errors(truth, left_out, memberships)
        # The units have a sign, so that training is the same whichever group is called the cases.
        sign = -1.0 if errors[0, 0] < 0 else 1.0
        decision_unit = sign * (left_out.std() or 1.0)
        error_unit = sign * (errors.std() or 1.0)
        features = np.hstack([components / size, left_out / decision_unit])

        network = _Network(features.shape[1], truth.shape[1], seed)
        graph = _adjacency(memberships)
        losses = network.fit(_tensor(features), graph, _tensor(errors / error_unit))
        own, of_neighbours = (_array(each) for each in network.convolution.weights())
        of_components = own[: len(mean)] / size
        scale = SHRINKAGE * error_unit
        return cls(
            duals=to_components @ of_components,
            shifts=neighbour_means(memberships, features) @ of_neighbours,
            from_decisions=own[len(mean) :] / decision_unit,
            bias=_array(network.convolution.bias) - mean @ of_components,
            output=scale * _array(network.output.weight),
            output_bias=scale * _array(network.output.bias),
            losses=losses,
        )


class _Network(nn.Module):
    """A Chebyshev layer of order 1 with ReLU, and a dense output."""

    def __init__(self, features: int, columns: int, seed: int) -> None:
        super().__init__()
        rng = np.random.default_rng(seed)
        self.convolution = ChebyshevLayer(features, HIDDEN_UNITS, 1, rng)
        self.output = ChebyshevLayer(HIDDEN_UNITS, columns, 0, rng)
        for layer in (self.convolution, self.output):
            layer.weight.data = _tensor(rng.normal(0, INITIAL_SD, layer.weight.shape))

    def forward(self, features: Tensor, graph: LowRank) -> Tensor:
        return self.output(self.convolution(features, graph).relu(), None)

    def fit(self, features: Tensor, graph: LowRank, errors: Tensor) -> Array:
        """Adam on the squared error, with cosine annealing. Returns each epoch's loss."""
        weights = [self.convolution.weight, self.output.weight]
        biases = [self.convolution.bias, self.output.bias]
        decay = WEIGHT_DECAY / len(features) ** 0.5
        groups = [AdamGroup.of(weights, decay), AdamGroup.of(biases)]
        rates = LEARNING_RATE * (1 + np.cos(np.pi * np.arange(EPOCHS) / EPOCHS)) / 2

        def loss() -> Tensor:
            return nn.functional.mse_loss(self(features, graph), errors)

        return train_full_batch(self, groups, loss, rates.tolist()).losses


def _errors(truth: Array, left_out: Array, memberships: Array) -> Array:
    """(subject, column): what the linear path missed, less two things that must not be learnt.

    The neighbours' mean outcome is no finding of imaging. And decisions that go against the
    outcome do so by chance, so like the `Link` the layer may flatten them but never reverse them.
    """
    outcomes = high_pass(memberships, truth)
    decisions = high_pass(memberships, left_out)
    slope = np.sum(outcomes * decisions) / (np.square(decisions).sum() or 1.0)
    return outcomes - decisions - min(slope, 0) * decisions


def _principal_axes(kernel: Array) -> Array:
    """(landmark, component): from products with the landmarks to kernel principal components."""
    variances, vectors = np.linalg.eigh(kernel)
    kept = variances > LEAST_VARIANCE * variances[-1]
    vectors = vectors[:, kept]
    # Rounding can flip an eigenvector, which would act as another seed.
    signs = np.where(np.sum(vectors**3, axis=0) < 0, -1, 1).astype(vectors.dtype)
    return signs * vectors / np.sqrt(variances[kept])


def _adjacency(memberships: Array) -> LowRank:
    """A = M (M'M + I / FREE)^-1 M', by its eigenvectors."""
    vectors, singular, _ = np.linalg.svd(memberships, full_matrices=False)
    return LowRank(_tensor(vectors), _tensor(singular**2 / (singular**2 + 1 / FREE)), shift=0)


def _tensor(values: Array) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _array(values: Tensor) -> Array:
    return values.detach().numpy()
