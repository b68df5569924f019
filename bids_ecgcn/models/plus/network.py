"""The GCN that corrects the linear score. A person is joined to training subjects only."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.terms import each_times

HIDDEN = 8
# Weight decay on both layers holds the correction at exactly zero unless the loss falls faster
# than this, times the root of the number of subjects. Chance gives about that much at most.
DECAY = 1.0
ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class Graph:
    """Eq. 2: the phenotypes' agreement times a Gaussian kernel of the imaging coordinates."""

    positions: Array  # (training subject, coordinate), each coordinate with variance 1
    memberships: Array  # (training subject, membership): their products are the agreement

    @property
    def sharpness(self) -> float:
        """1 / sigma^2, with sigma at half the root mean square distance."""
        return 2 / max(self.positions.shape[1], 1)

    def weights(self, positions: Array, memberships: Array, own: bool = False) -> Array:
        """(subject, training subject), summing to 1. `own`: these are the training subjects."""
        closeness = each_times(positions, self.positions.T) - (self.positions**2).sum(axis=1) / 2
        if own:
            np.fill_diagonal(closeness, -np.inf)
        weights = np.exp(self.sharpness * (closeness - closeness.max(axis=1, keepdims=True)))
        weights *= each_times(memberships, self.memberships.T)
        return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Layers:
    """A first-order graph convolution (Eq. 4) with tanh, then a dense output."""

    first: Array  # (own state + neighbours' state + 1, hidden)
    head: Array  # (hidden,)

    def __call__(self, joined: Array) -> tuple[Array, Array, Array]:
        """The correction, the hidden units, and the correction's gradient by their inputs."""
        hidden = np.tanh(each_times(joined, self.first))
        return np.vecdot(hidden, self.head), hidden, self.head * (1 - hidden**2)


@dataclass(frozen=True, eq=False)
class Network:
    """A subject's state is their linear log odds, followed by their imaging coordinates."""

    graph: Graph
    logits: Array  # (training subject,): from linear fits that had not seen them
    layers: Layers

    @classmethod
    def fit(cls, graph: Graph, weights: Array, logits: Array, labels: Array, seed: int) -> Self:
        """Minimise the training subjects' cross-entropy, given their own `weights` in the graph."""
        from scipy.optimize import minimize

        states = np.column_stack([logits, graph.positions])
        joined, decay = _joined(states, weights @ states), DECAY * np.sqrt(len(labels))

        def unpack(values: Array) -> Layers:
            return Layers(values[HIDDEN:].reshape(-1, HIDDEN), values[:HIDDEN])

        def loss(values: Array) -> tuple[float, Array]:
            correction, hidden, slopes = unpack(values)(joined)
            total = logits + correction
            errors = sigmoid(total) - labels
            gradient = np.concat([errors @ hidden, joined.T @ (errors[:, None] * slopes)], None)
            value = (np.logaddexp(0, total) - labels * total).sum() + decay * values @ values / 2
            return value, gradient + decay * values

        start = np.random.default_rng(seed).normal(0, 0.1, (joined.shape[1] + 1) * HIDDEN)
        found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS})
        order = np.argsort(logits)  # So that a saved model does not follow the order of the ids
        graph = Graph(graph.positions[order], graph.memberships[order])
        return cls(graph, logits[order], unpack(found.x))

    def __call__(self, states: Array, memberships: Array) -> tuple[Array, Array]:
        """Each person's correction, and its gradient by their state, through their edges too."""
        graph, width = self.graph, states.shape[1]
        others = np.column_stack([self.logits, graph.positions])
        weights = graph.weights(states[:, 1:], memberships)
        around = each_times(weights, others)
        correction, _, slopes = self.layers(_joined(states, around))
        by_own, by_around, _ = np.split(slopes @ self.layers.first.T, [width, 2 * width], axis=1)
        pull = weights * (by_around @ others.T - np.vecdot(by_around, around)[:, None])
        by_own[:, 1:] += graph.sharpness * pull @ graph.positions
        return correction, by_own


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def _joined(states: Array, around: Array) -> Array:
    return np.column_stack([states, around, np.ones(len(states))])
