"""Chebyshev graph convolution (Defferrard et al. 2016), and the network of Jun et al. (2020).

A graph is given as a symmetric (node, node) matrix L with eigenvalues in [-1, 1], such as a
rescaled Laplacian or a normalised adjacency. Its Chebyshev polynomials are

    T_0 = I,    T_1 = L,    T_k = 2 L T_(k-1) - T_(k-2),

and a layer of order K takes (node, input) features X to (node, output) values

    sum over k = 0..K of T_k X W_k + b.

Layers hold weights alone, and are handed the graph with the features. So a trained layer can be
applied to another graph, and a layer of order 0 is a dense one that needs no graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Link, Target
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.nets.training import AdamGroup, Dropout, History, train_full_batch
from bids_ecgcn.settings.model import ModelSettings

FEWEST_NODES = 2000  # Smaller graphs are always used whole
RANKS = (128, 256, 512)
SPREAD = 0.004  # The most that the other eigenvalues may differ from their mean, as an SD
POWER_ITERATIONS = 3
# Dropping one of very few features leaves inputs so unlike the whole ones that scoring goes wrong.
FEWEST_TO_DROP = 5


@dataclass(frozen=True, eq=False)
class LowRank:
    """The symmetric matrix `shift` I + `vectors` diag(`values`) `vectors`'.

    In a large population graph everybody has thousands of neighbours, so the rescaled Laplacian is
    nearly of this form. A product with it then costs nodes x directions, not nodes x nodes.
    """

    vectors: Tensor  # (node, direction)
    values: Tensor  # (direction,)
    shift: float

    @classmethod
    def approximating(cls, matrix: Array, device: str) -> Self | None:
        """None for a small matrix, and for one that a few eigenvectors do not describe."""
        nodes = len(matrix)
        if nodes <= FEWEST_NODES:
            return None
        trace = matrix.trace(dtype=float)
        squares = np.vecdot(matrix, matrix).sum(dtype=float)
        for rank in RANKS:
            if 4 * rank >= nodes:
                break
            values, vectors = _leading_eigenpairs(matrix, np.float32(trace / nodes), rank)
            # The mean and variance of the remaining eigenvalues follow from the two traces.
            mean = (trace - values.sum()) / (nodes - rank)
            variance = (squares - values @ values) / (nodes - rank) - mean**2
            if variance < SPREAD**2:
                return cls(_tensor(vectors, device), _tensor(values - mean, device), float(mean))
        return None

    def __matmul__(self, other: Tensor) -> Tensor:
        along = self.values[:, None] * (self.vectors.T @ other)
        return torch.addmm(other, self.vectors, along, beta=self.shift)

    def to_dense(self) -> Tensor:
        dense = (self.vectors * self.values) @ self.vectors.T
        dense.diagonal().add_(self.shift)
        return dense


GraphMatrix = Tensor | LowRank  # L. A tensor may be dense or sparse.


def chebyshev_sum(graph: GraphMatrix | None, terms: Sequence[Tensor]) -> Tensor:
    """The sum of T_k `terms[k]`, for (node, channel) terms, by Clenshaw's recurrence."""
    if len(terms) == 1:
        return terms[0]
    assert graph is not None
    current = terms[-1]
    previous: Tensor | int = 0
    for term in reversed(terms[1:-1]):
        following = torch.add(term - previous, graph @ current, alpha=2)
        previous = current
        current = following
    return terms[0] - previous + graph @ current


def chebyshev_polynomials(graph: GraphMatrix, order: int) -> list[Tensor]:
    """T_1 to T_K as dense (node, node) matrices."""
    polynomials = [graph.to_dense()]
    for k in range(2, order + 1):
        following = (graph @ polynomials[-1]).mul_(2)  # In place, since each may be very large
        if k == 2:
            following.diagonal().sub_(1)
        else:
            following.sub_(polynomials[-2])
        polynomials.append(following)
    return polynomials[:order]


class ChebyshevLayer(nn.Module):
    """The sum of T_k X W_k + b: Eq. 4 before its activation. It starts from Glorot's weights."""

    def __init__(self, inputs: int, outputs: int, order: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.order = order
        limit = np.sqrt(6 / (inputs + outputs))
        weight = rng.uniform(-limit, limit, (inputs, (order + 1) * outputs))
        self.weight = nn.Parameter(_tensor(weight))  # W_0 to W_K, side by side
        self.bias = nn.Parameter(torch.zeros(outputs))

    def weights(self) -> Sequence[Tensor]:
        """Each W_k, as (input, output)."""
        return self.weight.chunk(self.order + 1, dim=1)

    def forward(self, features: Tensor, graph: GraphMatrix | None) -> Tensor:
        # The weights come first, because outputs are fewer than inputs to carry over the graph.
        terms = (features @ self.weight).chunk(self.order + 1, dim=1)
        return chebyshev_sum(graph, terms) + self.bias


class PopulationNetwork(nn.Module):
    """The paper's network (Eqs. 4 and 5), whose nodes are subjects:

        H = ReLU(sum of T_k X W_k + b),    outputs = sum of T_j H V_j + c.

    The head is dense, with V_0 alone, unless the settings ask for a Chebyshev one. With an `order`
    of 0 the network is a perceptron. Training drops out values of X and of H.
    """

    def __init__(
        self, features: int, columns: int, order: int, settings: ModelSettings, seed: int
    ) -> None:
        super().__init__()
        rng = np.random.default_rng(seed)
        head_order = order if settings.head == "chebyshev" else 0
        self.first = ChebyshevLayer(features, settings.hidden, order, rng)
        self.head = ChebyshevLayer(settings.hidden, max(2, columns), head_order, rng)
        self.dropout = Dropout(settings.dropout, seed)

    def forward(self, features: Tensor, graph: GraphMatrix | None) -> Tensor:
        """(subject, feature) to (subject, column of the target) decisions."""
        if features.shape[1] >= FEWEST_TO_DROP:
            features = self.dropout(features)
        hidden = self.first(features, graph).relu()
        return _decisions(self.head(self.dropout(hidden), graph))

    @torch.no_grad()
    def own_gradients(self, features: Tensor, graph: GraphMatrix | None, column: int) -> Tensor:
        """Eq. 6: the (subject, feature) gradient of each one's decision by their own features.

        Backpropagating the sum over subjects would add in their neighbours' decisions, and a pass
        for each subject is slow. The features of subject n reach the hidden units of subject m
        through T_k[m, n], and come back through T_j[n, m]. So with A for the active units, and *
        for the elementwise product, the gradients are

            sum over j and k of (T_j * T_k) (A * V_j[:, column]) W_k'.
        """
        active = self.first(features, graph) > 0
        polynomials = [] if graph is None else chebyshev_polynomials(graph, self.first.order)
        gradients = torch.zeros_like(features)
        orders = product(enumerate(self.head.weights()), enumerate(self.first.weights()))
        for (j, head_weight), (k, first_weight) in orders:
            by_hidden = active * _decisions(head_weight)[:, column]
            if j and k:
                by_hidden = (polynomials[j - 1] * polynomials[k - 1]) @ by_hidden
            elif j or k:  # The other is T_0 = I, which leaves the diagonal
                by_hidden *= polynomials[j + k - 1].diagonal()[:, None]
            gradients.addmm_(by_hidden, first_weight.T)
        return gradients


@dataclass(frozen=True, eq=False)
class TrainedNetwork:
    """A `PopulationNetwork` with its graph. One that has no graph can score anyone."""

    network: PopulationNetwork
    graph: GraphMatrix | None
    link: Link
    history: History
    device: str

    @classmethod
    def fit(
        cls,
        features: Array,
        laplacian: Array | None,
        split: Split,
        settings: ModelSettings,
        device: str,
    ) -> Self:
        """Full-batch Adam on the training subjects' mean loss, from everyone's features.

        As in Kipf and Welling (2017), only the first layer has weight decay.
        """
        order = 0 if laplacian is None else settings.chebyshev_order
        graph: GraphMatrix | None = None
        if laplacian is not None and order:
            graph = LowRank.approximating(laplacian, device) or _tensor(laplacian, device)
        link = _link(split.target)
        truth = _tensor((split.target.columns - link.intercept) / link.slope, device)
        values = _tensor(features, device)
        train = torch.as_tensor(split.train, device=device)
        network = PopulationNetwork(values.shape[1], truth.shape[1], order, settings, split.seed)
        network.to(device)
        groups = [
            AdamGroup.of(network.first.parameters(), settings.weight_decay),
            AdamGroup.of(network.head.parameters()),
        ]

        def loss() -> Tensor:
            return LOSSES[link.curve](network(values, graph).index_select(0, train), truth)

        history = train_full_batch(
            network, groups, loss, [settings.learning_rate] * settings.epochs
        )
        return cls(network, graph, link, history, device)

    @torch.no_grad()
    def decisions(self, features: Array) -> Array:
        """(subject, feature) to (subject, column of the target)."""
        decisions = self.network(_tensor(features, self.device), self.graph)
        return decisions.cpu().numpy().astype(float)

    def scores(self, features: Array) -> Array:
        return self.link(self.decisions(features))

    def gradients(self, features: Array) -> Array:
        """(subject, feature): of each subject's score, by their own features."""
        # The link's part stays in double precision, where a confident score's does not vanish.
        by_decision = self.link.gradient(self.decisions(features))
        values = _tensor(features, self.device)
        gradients = np.zeros(features.shape)
        for column, factors in enumerate(by_decision.T):
            own = self.network.own_gradients(values, self.graph, column)
            gradients += factors[:, None] * own.cpu().numpy()
        return gradients


def _half_squared_error(decisions: Tensor, truth: Tensor) -> Tensor:
    return functional.mse_loss(decisions, truth) / 2


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "logistic": functional.binary_cross_entropy_with_logits,
    "softmax": functional.cross_entropy,
    "identity": _half_squared_error,
}


def _link(target: Target) -> Link:
    """A network learns log odds, or a number in standard deviations from its mean."""
    truth = target.columns
    if target.curve == "identity":
        return Link(target.curve, float(truth.std()), truth.mean(axis=0))
    return Link(target.curve, 1.0, np.zeros(truth.shape[1]))


def _decisions(outputs: Tensor) -> Tensor:
    """A target of one column has two outputs, as in the paper, and their difference decides."""
    return outputs.diff() if outputs.shape[-1] == 2 else outputs


def _leading_eigenpairs(matrix: Array, centre: np.float32, rank: int) -> tuple[Array, Array]:
    """Those furthest from `centre`, by randomised subspace iteration (Halko et al. 2011)."""
    basis = np.random.default_rng(0).standard_normal((len(matrix), rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(matrix @ basis - centre * basis).Q
    values, rotation = np.linalg.eigh((basis.T @ (matrix @ basis)).astype(float))
    return values, basis @ rotation


def _tensor(values: Array, device: str = "cpu") -> Tensor:
    return torch.as_tensor(np.require(values, np.float32, ("C", "W")), device=device)
