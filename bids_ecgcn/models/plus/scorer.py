"""A fitted ecgcn-plus, and the one forward pass that scores held-out and new people alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.plus.network import Network, sigmoid
from bids_ecgcn.models.plus.views import Views
from bids_ecgcn.models.terms import Term, each_times

if TYPE_CHECKING:
    from bids_ecgcn.models.inputs import Inputs

AGREEMENT = 0.5  # What a shared phenotype adds to the 1 that joins any two people


@dataclass(frozen=True, eq=False)
class People:
    """Subjects as the model takes them. None of it depends on labels."""

    features: Array  # (subject, feature): in units of their view's spread; 0 where missing
    missing: Array  # (subject, edge)
    memberships: Array  # (subject, membership)
    positions: Array  # (subject, coordinate)


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that was fitted without labels."""

    views: Views
    adjustment: Adjustment
    spreads: Array  # (feature,): its view's root mean square deviation among training subjects
    deviations: Array  # (feature,): its own standard deviation, in units of that spread
    axes: Array  # (feature, coordinate): the leading principal components
    terms: tuple[Term, ...]  # The graph's phenotypes

    @property
    def all_terms(self) -> tuple[Term, ...]:
        return (*self.terms, *self.adjustment.terms)

    def __call__(self, values: Array, phenotypes: pd.DataFrame) -> People:
        """From the (subject, feature) values of `views`."""
        features, missing = self.adjustment(values, phenotypes), np.isnan(values)
        features /= self.spreads
        features[missing] = 0
        positions = each_times(features, self.axes).astype(float)
        missing = missing[:, self.views.blocks[-1]].copy()
        return People(features, missing, memberships(self.terms, phenotypes), positions)


def memberships(terms: Sequence[Term], phenotypes: pd.DataFrame) -> Array:
    """(subject, membership) values whose products are two people's agreement in the graph."""
    shared = [np.sqrt(AGREEMENT) * term(phenotypes) for term in terms]
    return np.column_stack([np.ones(len(phenotypes)), *shared])


@dataclass(frozen=True, eq=False)
class Scorer:
    """The linear log odds are a sum over training subjects m of dual(m) agreement(m) (x . x(m)).

    The agreement is a product of memberships, so that sum is kept as one map of weights for each
    membership, and no training subject's features are needed.
    """

    encoder: Encoder
    maps: Array  # (membership, feature)
    intercept: float
    network: Network | None

    def predict(self, inputs: "Inputs") -> Array:
        values = self.encoder.views(inputs.connectomes.windowed)
        return self.scores(self.encoder(values, inputs.cohort.phenotypes))

    def scores(self, people: People) -> Array:
        """Each person's probability of being a case."""
        return self._forward(people)[0]

    def explain(self, people: People) -> tuple[Array, Array]:
        """The scores, and their (subject, edge) gradients by the person's own connections.

        A step along an edge moves its EC weight and its pair's log correlation together, each by
        its standard deviation in training. An edge of a missing region has no effect.
        """
        scores, by_state = self._forward(people)
        loadings, directions = self._factors(people, by_state * (scores * (1 - scores))[:, None])
        gradients = loadings @ self.encoder.views.by_edge(directions * self.encoder.deviations)
        gradients[people.missing] = 0
        return scores, gradients

    def contributions(self, people: People) -> Array:
        """(subject, edge): what each adds to the log odds by differing from the training mean.

        This is exact for the linear part, and to first order for the GCN's correction.
        """
        views = self.encoder.views
        shares = np.matmul(*self._factors(people, self._forward(people)[1])) * people.features
        shares[:, views.blocks[0]] /= len(views.blocks)  # A pair's two directions split its part
        return views.by_edge(shares)

    def _factors(self, people: People, by_state: Array) -> tuple[Array, Array]:
        """Their product turns a gradient by each person's state into one by their features."""
        loadings = np.hstack([by_state[:, :1] * people.memberships, by_state[:, 1:]])
        return loadings.astype(np.float32), np.vstack([self.maps, self.encoder.axes.T])

    def _forward(self, people: People) -> tuple[Array, Array]:
        """The scores, and the gradient of their log odds by each person's state."""
        by_map = each_times(people.features, self.maps.T)
        logits = np.vecdot(by_map, people.memberships) + self.intercept
        states = np.column_stack([logits, people.positions])
        correction, by_state = np.zeros(len(states)), np.zeros_like(states)
        if self.network:
            correction, by_state = self.network(states, people.memberships)
        by_state[:, 0] += 1
        return sigmoid(logits + correction), by_state
