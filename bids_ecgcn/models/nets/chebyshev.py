"""The population-graph GCN: Chebyshev graph convolution (Eqs. 3 to 5 of Jun et al. 2020).

A large population graph by its leading eigenvectors, where those say nearly all.

Everybody has thousands of neighbours there, so the rescaled Laplacian is nearly a multiple of the
identity but for a few directions. A convolution then costs the subjects times those directions.

The population-graph GCN (Eqs. 3 to 5), as a batch of independent dense networks.

A layer multiplies by its weights first, then mixes the narrow result over the graph.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Curve, Link, Target
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.nets.training import Dropout
from bids_ecgcn.settings.model import ModelSettings

FEWEST_SUBJECTS = 2000  # Smaller graphs are always used whole
RANKS = (128, 256, 512)
SPREAD = 0.004  # The most that the other eigenvalues may differ from their mean, as an SD
PASSES = 3

# torch rounds the last, partial vector of an array differently. With none, a network's result does
# not depend on its place in the batch.
VECTOR = 16
# Dropping one of very few features leaves inputs so unlike the whole ones that scoring goes wrong.
FEWEST_TO_DROP = 5


@dataclass(frozen=True, eq=False)
class LowRank:
    """One graph's T_k = rest[k] I + vectors @ diag(gains[:, k]) @ vectors.T, for k from 1."""

    vectors: Tensor  # (subject, direction)
    gains: Tensor  # (direction, order)
    rest: Tensor  # (order,)

    @classmethod
    def of(cls, laplacian: Array, order: int, device: str) -> Self | None:
        """None for a small graph, and for one that few directions do not describe."""
        subjects = len(laplacian)
        if subjects <= FEWEST_SUBJECTS or not order:
            return None
        trace = laplacian.trace(dtype=float)
        squares = np.vecdot(laplacian, laplacian).sum(dtype=float)
        for rank in (each for each in RANKS if 4 * each < subjects):
            values, vectors = _leading(laplacian, np.float32(trace / subjects), rank)
            rest = (trace - values.sum()) / (subjects - rank)
            # All that is left out, also where the directions are not quite eigenvectors
            if (squares - values @ values) / (subjects - rank) - rest**2 < SPREAD**2:
                of_rest = chebvander(rest, order)[0, 1:]
                parts = vectors, chebvander(values, order)[:, 1:] - of_rest, of_rest
                return cls(
                    *(torch.tensor(each, dtype=torch.float32, device=device) for each in parts)
                )
        return None

    def mix(self, values: Tensor) -> Tensor:
        """The sum of T_k x_k, for (1, subject, order, output) values."""
        along = (self.vectors.T @ values[0].flatten(1)).unflatten(1, values.shape[2:])
        mixed = self.vectors @ (self.gains[..., None] * along).sum(dim=1)
        return (self.rest[:, None] * values).sum(dim=2) + mixed

    def polynomials(self) -> list[Tensor]:
        """Each T_k as (1, subject, subject)."""
        terms = [(self.vectors * gains) @ self.vectors.T for gains in self.gains.T]
        for term, rest in zip(terms, self.rest, strict=True):
            term.diagonal().add_(rest)
        return [term[None] for term in terms]


def _leading(matrix: Array, centre: np.float32, rank: int) -> tuple[Array, Array]:
    """The eigenvalues furthest from `centre`, with their vectors (Halko et al. 2011)."""
    basis = np.random.default_rng(0).standard_normal((len(matrix), rank), np.float32)
    for _ in range(PASSES):
        basis = np.linalg.qr(matrix @ basis - centre * basis).Q
    values, turn = np.linalg.eigh((basis.T @ (matrix @ basis)).astype(float))
    return values, basis @ turn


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
        context.laplacians = laplacians
        context.order = values.shape[2]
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

    def __call__(self, values: Tensor, laplacians: Tensor | LowRank) -> Tensor:
        result = torch.baddbmm(self.bias[..., : self.own.shape[2]], values, self.own)
        if not self.order:
            return result
        terms = torch.bmm(values, self.mixed).unflatten(2, (self.order, -1))
        if isinstance(laplacians, LowRank):
            return result.add_(laplacians.mix(terms))
        return result.add_(_Mix.apply(laplacians, terms))


@dataclass(frozen=True, eq=False)
class Network:
    first: Layer
    head: Layer
    laplacians: Tensor | LowRank  # (network, subject, subject); empty for layers of order 0

    def __call__(self, values: Tensor, dropout: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """(network, subject, feature) to (network, subject, column of the target) decisions."""
        hidden = self.first(values, self.laplacians).relu_()
        return _decisions(self.head(dropout(hidden), self.laplacians))

    @torch.no_grad()
    def own_gradients(self, values: Tensor, gradient: Tensor) -> Tensor:
        """Eq. 6: the gradient of each subject's score by that subject's features alone.

        `gradient` is the (network, subject, column) gradient of each score by its decisions.

        Backpropagating the sum over subjects would add in their neighbours' outputs, and one pass
        per subject is slow. So follow the paths that leave a subject and return to it.
        """
        active = (self.first(values, self.laplacians) > 0).to(values.dtype)
        basis = self._polynomials()
        weights = self.first.mixed.unflatten(2, (self.first.order, active.shape[2]))
        outputs = self.head.own.shape[2]
        heads = [_decisions(each) for each in (self.head.own, *self.head.mixed.split(outputs, 2))]
        direct = active * (gradient @ heads[0].mT)  # d score[n] / d hidden[n], through T_0
        gradients = direct @ self.first.own.mT
        reaches = [term.diagonal(dim1=1, dim2=2)[..., None] * direct for term in basis]
        for back, column in product(range(self.head.order), range(gradient.shape[2])):
            onward = active * heads[back + 1][:, None, :, column]
            steep = gradient[..., column, None]
            stay = basis[back].diagonal(dim1=1, dim2=2)
            gradients += (steep * stay[..., None] * onward) @ self.first.own.mT
            for reach, term in zip(reaches, basis, strict=True):
                reach += steep * ((basis[back] * term) @ onward)
        for k, reach in enumerate(reaches):
            gradients += reach @ weights[:, :, k].mT
        return gradients

    def _polynomials(self) -> list[Tensor]:
        if isinstance(self.laplacians, LowRank):
            return self.laplacians.polynomials()
        own = torch.eye(self.laplacians.shape[1]).to(self.laplacians)
        return _polynomials(self.laplacians, self.first.order, own, self.laplacians)


def _decisions(outputs: Tensor) -> Tensor:
    """A target of one column has two outputs, as in the paper, and their difference decides."""
    return outputs.diff() if outputs.shape[-1] == 2 else outputs


@dataclass(frozen=True, eq=False)
class Perceptron:
    """One trained network that has no graph, and so can score anyone."""

    network: Network
    link: Link

    @classmethod
    def of(cls, batch: Network, n: int, width: int, link: Link) -> Self:
        def alone(layer: Layer, rows: int) -> Layer:
            parts = layer.own[n, :rows], layer.mixed[n, :rows], layer.bias[n]
            return Layer(*(part[None].detach().cpu().clone() for part in parts))

        head = alone(batch.head, batch.head.own.shape[1])
        return cls(Network(alone(batch.first, width), head, torch.empty(0, 0)), link)

    def __call__(self, values: Array) -> Array:
        decisions = self.network(torch.tensor(values[None], dtype=torch.float32))
        return self.link(decisions[0].numpy().astype(float))


def initialise(
    widths: Sequence[int],
    padded: int,
    laplacians: Tensor,
    seeds: Sequence[int],
    settings: ModelSettings,
    outputs: int = 2,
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

    hidden = settings.hidden
    order = settings.chebyshev_order if laplacians.numel() else 0
    head_order = order if settings.head == "chebyshev" else 0
    first = layer(widths, padded, hidden, order)
    return Network(first, layer([hidden] * len(seeds), hidden, outputs, head_order), laplacians)


@dataclass(frozen=True, eq=False)
class TrainedNetwork:
    """One network's results."""

    scores: Array
    losses: Array  # (epoch,)
    gradients: Array | None  # (subject, feature)
    train_seconds: float
    test_seconds: float
    perceptron: Perceptron | None
    directions: int | None  # Of a graph that was not used whole


def train(
    features: Sequence[Array],
    laplacians: Sequence[Array] | None,
    splits: Sequence[Split],
    padded: int,
    settings: ModelSettings,
    device: str,
) -> list[TrainedNetwork]:
    """Train a network per split, all at once. Without `laplacians` they are plain perceptrons."""
    widths = [each.shape[1] for each in features]
    padding = [np.pad(each, ((0, 0), (0, padded - each.shape[1]))) for each in features]
    values = torch.tensor(np.array(padding), dtype=torch.float32, device=device)
    graphs = torch.empty(0, 0) if laplacians is None else _stacked(laplacians)
    seeds = [split.seed for split in splits]
    columns = splits[0].target.columns.shape[1]
    network = initialise(widths, padded, graphs.to(device), seeds, settings, max(2, columns))
    low_rank = None
    if laplacians is not None and len(laplacians) == 1:
        low_rank = LowRank.of(laplacians[0], settings.chebyshev_order, device)
        network = replace(network, laplacians=low_rank or network.laplacians)
    start = time.perf_counter()
    spared = [n for n, width in enumerate(widths) if width < FEWEST_TO_DROP]
    losses = _descend(network, values, splits, spared, settings)
    trained = time.perf_counter()
    with torch.no_grad():
        decisions = network(values).cpu().numpy().astype(float)
    links = [_link(split.target) for split in splits]
    seconds = (trained - start) / len(splits), (time.perf_counter() - trained) / len(splits)
    gradients = None
    if any(split.explain for split in splits):
        gradient = np.array(
            [link.gradient(each) for link, each in zip(links, decisions, strict=True)]
        )
        # A confident network's gradient would vanish in single precision.
        sizes = np.abs(gradient).max(axis=2, keepdims=True)
        shares = torch.tensor(gradient / np.maximum(sizes, np.finfo(float).tiny)).to(values)
        gradients = sizes * network.own_gradients(values, shares).cpu().numpy()
    alone = laplacians is None and gradients is not None
    return [
        TrainedNetwork(
            link(decisions[n]),
            losses[n],
            None if gradients is None else gradients[n, :, :width],
            *seconds,
            Perceptron.of(network, n, width, link) if alone else None,
            len(low_rank.gains) if low_rank else None,
        )
        for n, (width, link) in enumerate(zip(widths, links, strict=True))
    ]


def _stacked(arrays: Sequence[Array]) -> Tensor:
    return torch.as_tensor(arrays[0][None] if len(arrays) == 1 else np.array(arrays))


def _link(target: Target) -> Link:
    """A network learns log odds, or a number in standard deviations from its mean."""
    truth = target.columns
    if target.curve == "identity":
        return Link(target.curve, float(truth.std()), truth.mean(axis=0))
    return Link(target.curve, 1.0, np.zeros(truth.shape[1]))


def _errors(curve: Curve, decisions: Tensor, truth: Tensor) -> Tensor:
    """The gradient of `_losses` by the decisions."""
    if curve == "logistic":  # The sigmoid is written as tanh, which rounds alike anywhere
        return ((decisions / 2).tanh_() + (1 - 2 * truth)) / 2
    return (decisions.softmax(2) if curve == "softmax" else decisions) - truth


def _losses(curve: Curve, decisions: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy for groups, and half the squared error for a number."""
    if curve == "logistic":
        return functional.softplus(decisions * (1 - 2 * truth))
    if curve == "softmax":
        return -truth * decisions.log_softmax(-1)
    return (decisions - truth).square() / 2


def _descend(
    network: Network,
    values: Tensor,
    splits: Sequence[Split],
    spared: list[int],
    settings: ModelSettings,
) -> Array:
    """Full-batch Adam on the training subjects' mean loss. Returns (network, epoch).

    The `spared` networks' inputs get no dropout.
    """
    curve = splits[0].target.curve
    columns = splits[0].target.columns.shape[1]
    labels, shares = np.zeros((2, *values.shape[:2], columns), np.float32)
    for n, split in enumerate(splits):
        link = _link(split.target)
        labels[n, split.train] = (split.target.columns - link.intercept) / link.slope
        shares[n, split.train] = 1 / len(split.train)
    truth, weight = (torch.tensor(each, device=values.device) for each in (labels, shares))
    dropout = Dropout(settings.dropout, [split.seed for split in splits])
    first = network.first.parameters()
    head = network.head.parameters()
    steps = _Adam(first, settings, settings.weight_decay), _Adam(head, settings, 0.0)
    history = []
    for _ in range(settings.epochs):
        dropped = dropout(values)
        if spared:
            dropped[spared] = values[spared]
        logits = network(dropped, dropout)
        history.append(logits.detach())
        error = _errors(curve, history[-1], truth) * weight
        gradients = list(torch.autograd.grad(logits, first + head, error))
        steps[0](gradients[: len(first)])
        steps[1](gradients[len(first) :])
    losses = _losses(curve, torch.stack(history), truth) * weight
    return losses.sum(dim=(2, 3)).T.cpu().numpy()


class _Adam:
    """torch's functional Adam. Its optimiser classes take a second to import torch's compiler."""

    def __init__(self, parameters: list[Tensor], settings: ModelSettings, decay: float) -> None:
        self.parameters = parameters
        self.rate = settings.learning_rate
        self.decay = decay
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
