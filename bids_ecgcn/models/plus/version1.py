"""The forward pass of saved models of version 1, which are no longer trained.

Such a model is a kernel ridge on log correlation and EC, with a weight map for each membership of
the phenotypes. A graph convolution over its training subjects then corrects the log odds.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.target import sigmoid
from bids_ecgcn.models.adjustment import Adjustment, Sites, Term
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.plus.fitted import gram_matrices

AGREEMENT = 0.5  # What a shared phenotype adds to the 1 that joins any two people
SAME_PERSON = 1e-3  # In coordinates with variance 1


class _Network(NamedTuple):
    positions: Array  # (training subject, coordinate)
    memberships: Array  # (training subject, membership)
    logits: Array  # (training subject,)
    first: Array  # (own state + neighbours' state + 1, hidden)
    head: Array  # (hidden,)

    def __call__(self, states: Array, memberships: Array) -> tuple[Array, Array]:
        """Each person's correction, and its gradient by their state, through their edges too."""
        sharpness = 2 / max(self.positions.shape[1], 1)
        width = states.shape[1]
        closeness = states[:, 1:] @ self.positions.T - (self.positions**2).sum(axis=1) / 2
        weights = np.exp(sharpness * (closeness - closeness.max(axis=1, keepdims=True)))
        weights *= memberships @ self.memberships.T
        weights /= weights.sum(axis=1, keepdims=True)
        others = np.column_stack([self.logits, self.positions])
        around = weights @ others
        hidden = np.tanh(np.column_stack([states, around, np.ones(len(states))]) @ self.first)
        slopes = self.head * (1 - hidden**2) @ self.first.T
        by_own, by_around, _ = np.split(slopes, [width, 2 * width], axis=1)
        pull = weights * (by_around @ others.T - np.vecdot(by_around, around)[:, None])
        by_own[:, 1:] += sharpness * pull @ self.positions
        return hidden @ self.head, by_own


class _ForwardPass(NamedTuple):
    scores: Array
    features: Array  # (subject, feature): each pair's log correlation, then each edge's EC
    missing: Array  # (subject, feature)
    slopes: Array  # (subject, feature): the gradient of the log odds
    positions: Array


@dataclass(frozen=True, eq=False)
class VersionOne:
    template: Template | None  # None without EC
    adjustment: Adjustment
    spreads: Array  # (feature,)
    deviations: Array  # (feature,), in units of the spreads
    axes: Array  # (feature, coordinate)
    graph: tuple[Term, ...]
    maps: Array  # (membership, feature)
    intercept: float
    network: _Network | None

    @classmethod
    def read(cls, scorer: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """From `Parts.scorer` of model.json, where each array stands by its name."""

        def term(own: Mapping[str, Any]) -> Term:
            return Term(own["name"], tuple(own["levels"]), tuple(own["knots"]), arrays[own["mean"]])

        def named(own: Mapping[str, Any], *keys: str) -> list[Array]:
            return [arrays[own[key]] for key in keys]

        encoder = scorer["encoder"]
        network = scorer["network"]
        template = encoder["views"]["template"]
        adjusted = encoder["adjustment"]
        sites = adjusted["sites"]
        return cls(
            template and Template(*named(template, "norms", "penalties")),
            Adjustment(
                arrays[adjusted["mean"]],
                tuple(map(term, adjusted["covariates"])),
                arrays[adjusted["slopes"]],
                sites and Sites(term(sites["term"]), *named(sites, "shifts", "scales")),
            ),
            arrays[encoder["spreads"]],
            arrays[encoder["deviations"]],
            arrays[encoder["axes"]],
            tuple(map(term, encoder["terms"])),
            arrays[scorer["maps"]],
            scorer["intercept"],
            network
            and _Network(
                *named(network["graph"], "positions", "memberships"),
                *named(network, "logits"),
                *named(network["layers"], "first", "head"),
            ),
        )

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.graph, *self.adjustment.terms)

    def edges(self, inputs: Inputs) -> Edges:
        return Edges(len(inputs.cohort.atlas.names), directed=self.template is not None)

    def predict(self, inputs: Inputs) -> Array:
        return self._forward(inputs).scores

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """The scores, their (subject, edge) gradients, and contributions to the log odds."""
        scores, features, missing, slopes, _ = self._forward(inputs)
        gradients = (scores * (1 - scores))[:, None] * slopes * self.deviations * ~missing
        shares = slopes * features
        edges = self.edges(inputs)
        if not self.template:
            return scores, gradients, shares
        pairs = edges.count // 2
        pair_of = edges.vectorize(Edges(edges.regions, False).matrices(np.arange(pairs)))
        # A pair's two directions split its contribution.
        shares = shares[:, pairs:] + shares[:, pair_of] / 2
        return scores, gradients[:, pairs:] + gradients[:, pair_of], shares

    def was_trained_on(self, inputs: Inputs) -> bool:
        """Whether one person's scan is among the training subjects, of whom it has a row each."""
        if not self.network or not self.axes.size:
            return False
        distances = np.linalg.norm(self.network.positions - self._forward(inputs).positions, axis=1)
        return bool(distances.min() < SAME_PERSON)

    def _forward(self, inputs: Inputs) -> _ForwardPass:
        logs = inputs.connectomes.windowed
        phenotypes = inputs.cohort.phenotypes
        values = Edges(logs.shape[1], directed=False).vectorize(logs)
        if self.template:
            weights = self.template.weights(np.nan_to_num(gram_matrices(logs)))
            weights = blank_missing(weights, ~np.isnan(np.einsum("nii->ni", logs)))
            values = np.hstack([values, self.edges(inputs).vectorize(weights)])
        features = np.nan_to_num(self.adjustment(values, phenotypes) / self.spreads)
        shared = [np.sqrt(AGREEMENT) * term(phenotypes) for term in self.graph]
        memberships = np.column_stack([np.ones(len(logs)), *shared])
        logits = np.vecdot(features @ self.maps.T, memberships) + self.intercept
        states = np.column_stack([logits, features @ self.axes])
        correction = np.zeros(len(states))
        by_state = np.zeros_like(states)
        if self.network:
            correction, by_state = self.network(states, memberships)
        slopes = (1 + by_state[:, :1]) * memberships @ self.maps + by_state[:, 1:] @ self.axes.T
        return _ForwardPass(
            sigmoid(logits + correction), features, np.isnan(values), slopes, states[:, 1:]
        )
