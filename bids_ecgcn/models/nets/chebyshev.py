"""The population-graph GCN (Eqs. 3 to 5), as a batch of independent dense networks.

A layer multiplies by its weights first, then mixes the narrow result over the graph.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.nets.runtime import Dropout
from bids_ecgcn.settings.model import ModelSettings

# torch rounds the last, partial vector of an array differently. With none, a network's result does
# not depend on its place in the batch.
VECTOR = 16
# Dropping one of very few features leaves inputs so unlike the whole ones that scoring goes wrong.
FEWEST_TO_DROP = 5


def _polynomials(laplacians: Tensor, order: int, zeroth: Tensor, first: Tensor) -> list[Tensor]:
    """T_1 x to T_K x for (network, subject, subject) rescaled Laplacians, from x and T_1 x."""
    terms = [zeroth, first]
    for _ in range(order - 1):
        terms.append(torch.baddbmm(terms[-2], laplacians, terms[-1], beta=-1, alpha=2))
    return terms[1 : order + 1]


class _Mix(torch.autograd.Function):
    """The sum of T_k x_k over k = 1 to K, for (network, subject, order, output) values.

    The Laplacian is symmetric, so both passes multiply by that one matrix, which stays in cache.
    """

    @staticmethod
    def forward(context: Any, laplacians: Tensor, values: Tensor) -> Tensor:
        context.laplacians, context.order = laplacians, values.shape[2]
        *others, current = values.unbind(2)
        later = torch.zeros_like(current)
        for each in reversed(others):  # Clenshaw's recurrence
            current, later = (each - later).baddbmm_(laplacians, current, alpha=2), current
        return torch.baddbmm(later, laplacians, current, beta=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        laplacians = context.laplacians
        terms = _polynomials(laplacians, context.order, gradient, laplacians.bmm(gradient))
        return None, torch.stack(terms, dim=2)


@dataclass(frozen=True, eq=False)
class Layer:
    """Eq. 4 before its activation. With no `mixed` weights it is a dense layer."""

    own: Tensor  # (network, input, output): the weights of T_0
    mixed: Tensor  # (network, input, order * output): those of T_1 to T_K
    bias: Tensor  # (network, 1, output, padded to whole vectors)

    @property
    def order(self) -> int:
        return self.mixed.shape[2] // self.own.shape[2]

    def parameters(self) -> list[Tensor]:
        return [self.own, self.bias, *([self.mixed] if self.order else [])]

    def __call__(self, values: Tensor, laplacians: Tensor) -> Tensor:
        result = torch.baddbmm(self.bias[..., : self.own.shape[2]], values, self.own)
        if not self.order:
            return result
        terms = torch.bmm(values, self.mixed).unflatten(2, (self.order, -1))
        return result.add_(_Mix.apply(laplacians, terms))


@dataclass(frozen=True, eq=False)
class Network:
    first: Layer
    head: Layer
    laplacians: Tensor  # (network, subject, subject); empty for layers of order 0

    def __call__(self, values: Tensor, dropout: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """(network, subject, feature) to (network, subject) log odds of being a case."""
        hidden = self.first(values, self.laplacians).relu_()
        return self.head(dropout(hidden), self.laplacians).diff().squeeze(2)

    @torch.no_grad()
    def own_gradients(self, values: Tensor) -> Tensor:
        """Eq. 6: the gradient of each subject's probability by that subject's features alone.

        Backpropagating the sum over subjects would add in their neighbours' outputs, and one pass
        per subject is slow. So follow the paths that leave a subject and return to it.
        """
        active = (self.first(values, self.laplacians) > 0).to(values.dtype)
        own = torch.eye(self.laplacians.shape[1]).to(self.laplacians)
        basis = _polynomials(self.laplacians, self.first.order, own, self.laplacians)
        direct = active * self.head.own.diff().mT  # d logit[n] / d hidden[n], through T_0
        gradients = direct @ self.first.own.mT
        weights = self.first.mixed.unflatten(2, (self.first.order, active.shape[2]))
        for k, term in enumerate(basis):
            reach = term.diagonal(dim1=1, dim2=2)[..., None] * direct
            for back in range(self.head.order):
                onward = active * self.head.mixed[..., 2 * back : 2 * back + 2].diff().mT
                reach = reach + (basis[back] * term) @ onward
                if k == 0:
                    stay = basis[back].diagonal(dim1=1, dim2=2)[..., None]
                    gradients += (stay * onward) @ self.first.own.mT
            gradients += reach @ weights[:, :, k].mT
        logits = self(values).double()
        return gradients * (logits.sigmoid() * (-logits).sigmoid())[..., None]


def initialise(
    widths: Sequence[int],
    padded: int,
    laplacians: Tensor,
    seeds: Sequence[int],
    settings: ModelSettings,
) -> Network:
    """Glorot-uniform weights from each network's own seed; zero for the padding of its inputs."""
    generators = [np.random.default_rng(seed) for seed in seeds]

    def layer(widths: Sequence[int], rows: int, outputs: int, order: int) -> Layer:
        weights = np.zeros((len(seeds), rows, (order + 1) * outputs), np.float32)
        for each, width, generator in zip(weights, widths, generators, strict=True):
            limit = np.sqrt(6 / (width + outputs))
            each[:width] = generator.uniform(-limit, limit, each[:width].shape)
        bias = np.zeros((len(seeds), 1, -(-outputs // VECTOR) * VECTOR), np.float32)
        parts = weights[..., :outputs], weights[..., outputs:], bias
        return Layer(
            *(torch.tensor(p.copy(), device=laplacians.device, requires_grad=True) for p in parts)
        )

    hidden, order = settings.hidden, settings.chebyshev_order if laplacians.numel() else 0
    head_order = order if settings.head == "chebyshev" else 0
    first = layer(widths, padded, hidden, order)
    return Network(first, layer([hidden] * len(seeds), hidden, 2, head_order), laplacians)


@dataclass(frozen=True, eq=False)
class Trained:
    """One network's results."""

    scores: Array  # (subject,)
    losses: Array  # (epoch,)
    gradients: Array | None  # (subject, feature)
    train_seconds: float
    test_seconds: float


def train(
    features: Sequence[Array],
    laplacians: Sequence[Array] | None,
    splits: Sequence[Split],
    padded: int,
    settings: ModelSettings,
    device: str,
) -> list[Trained]:
    """Train a network per split, all at once. Without `laplacians` they are plain perceptrons."""
    widths = [each.shape[1] for each in features]
    padding = [np.pad(each, ((0, 0), (0, padded - each.shape[1]))) for each in features]
    values = torch.tensor(np.array(padding), dtype=torch.float32, device=device)
    graphs = torch.empty(0, 0) if laplacians is None else torch.as_tensor(np.array(laplacians))
    seeds = [split.seed for split in splits]
    network = initialise(widths, padded, graphs.to(device), seeds, settings)
    start = time.perf_counter()
    spared = [n for n, width in enumerate(widths) if width < FEWEST_TO_DROP]
    losses = _descend(network, values, splits, spared, settings)
    trained = time.perf_counter()
    with torch.no_grad():
        scores = expit(network(values).cpu().numpy().astype(float))
    seconds = (trained - start) / len(splits), (time.perf_counter() - trained) / len(splits)
    explain = any(split.explain for split in splits)
    gradients = network.own_gradients(values).cpu().numpy() if explain else None
    return [
        Trained(
            scores[n], losses[n], None if gradients is None else gradients[n, :, :width], *seconds
        )
        for n, width in enumerate(widths)
    ]


def _descend(
    network: Network,
    values: Tensor,
    splits: Sequence[Split],
    spared: list[int],
    settings: ModelSettings,
) -> Array:
    """Full-batch Adam on the training subjects' mean cross-entropy. Returns (network, epoch).

    The `spared` networks' inputs get no dropout.
    """
    labels, shares = np.zeros((2, *values.shape[:2]), np.float32)
    for n, split in enumerate(splits):
        labels[n, split.train], shares[n, split.train] = split.labels, 1 / len(split.train)
    truth, weight = (torch.tensor(each, device=values.device) for each in (labels, shares))
    dropout = Dropout(settings.dropout, [split.seed for split in splits])
    first, head = network.first.parameters(), network.head.parameters()
    steps = _Adam(first, settings, settings.weight_decay), _Adam(head, settings, 0.0)
    history = []
    for _ in range(settings.epochs):
        dropped = dropout(values)
        if spared:
            dropped[spared] = values[spared]
        logits = network(dropped, dropout)
        history.append(logits.detach())
        # Cross-entropy's gradient, with the sigmoid written as tanh, which rounds alike anywhere.
        error = ((history[-1] / 2).tanh_() + (1 - 2 * truth)) * (weight / 2)
        gradients = list(torch.autograd.grad(logits, first + head, error))
        steps[0](gradients[: len(first)])
        steps[1](gradients[len(first) :])
    seen = torch.stack(history)
    each = functional.binary_cross_entropy_with_logits(
        seen, truth.expand_as(seen), reduction="none"
    )
    return (each * weight).sum(dim=2).T.cpu().numpy()


class _Adam:
    """torch's functional Adam. Its optimiser classes take a second to import torch's compiler."""

    def __init__(self, parameters: list[Tensor], settings: ModelSettings, decay: float) -> None:
        self.parameters, self.rate, self.decay = parameters, settings.learning_rate, decay
        self.means, self.squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self.counts = [torch.zeros((), device=p.device) for p in parameters]

    @torch.no_grad()
    def __call__(self, gradients: list[Tensor]) -> None:
        adam(
            self.parameters,
            [gradient.contiguous() for gradient in gradients],
            self.means,
            self.squares,
            [],
            self.counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.rate,
            weight_decay=self.decay,
            eps=1e-8,
            maximize=False,
        )
