"""A fitted ecgcn-plus, and the forward pass that scores anyone.

    projections = sum over the parts of features @ weights
    decisions = head(projections, phenotypes)
    scores = link(decisions)

It holds weights, and means over several people; nothing of any one of them.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.views import OF_EDGES
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.core.target import Link
from bids_ecgcn.models.adjustment import Adjustment, Term, each_times
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.models.plus.encoder import Encoder, GroupEc, GroupTangent, Part
from bids_ecgcn.models.plus.graph import PhenotypeGraph

FAR_SDS = 6  # An own measure so far from its mean is likelier to be in other units

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Head:
    """From a person's projections to their decisions.

    The projections are, in this order: a column of the target each for everyone's weights, the same
    for each neighbourhood's weights, and one for each hidden unit. With M the person's memberships
    and N their neighbourhoods,

        P = projections + M @ shifts + bias
        linear = P[everyone] + sum over l of N_l P[neighbourhood l]
        decisions = linear + ReLU(P[hidden] + linear @ from_decisions) @ output + output_bias
    """

    graph: PhenotypeGraph
    shifts: Array  # (membership, projection)
    bias: Array  # (projection,)
    from_decisions: Array  # (column, hidden unit)
    output: Array  # (hidden unit, column)
    output_bias: Array  # (column,)

    @classmethod
    def linear(cls, graph: PhenotypeGraph, shifts: Array, bias: Array, columns: int) -> Self:
        """Without a hidden layer."""
        nothing = np.empty((columns, 0))
        return cls(graph, shifts, bias, nothing, nothing.T, np.zeros(columns))

    @property
    def columns(self) -> int:
        """Of the target."""
        return len(self.output_bias)

    def __call__(self, projections: Array, phenotypes: pd.DataFrame) -> Array:
        """(subject, projection) to (subject, column)."""
        _, linear, hidden = self._forward(projections, phenotypes)
        return linear + each_times(np.maximum(hidden, 0), self.output) + self.output_bias

    def jacobian(self, projections: Array, phenotypes: pd.DataFrame) -> Array:
        """(subject, column, projection): the derivatives of each subject's decisions."""
        gates, _, hidden = self._forward(projections, phenotypes)
        by_hidden = (hidden > 0)[:, None] * self.output.T
        by_linear = np.eye(self.columns) + by_hidden @ self.from_decisions.T
        by_gated = gates[:, None, :, None] * by_linear[:, :, None]
        return np.concat([by_gated.reshape(len(gates), self.columns, -1), by_hidden], axis=2)

    def arrays(self) -> dict[str, Array]:
        """As they are saved."""
        return {f"head/{name}": each for name, each in vars(self).items() if name != "graph"}

    def _forward(self, projections: Array, phenotypes: pd.DataFrame) -> tuple[Array, Array, Array]:
        """The weight of each set of linear projections, their sum, and the pre-activations."""
        shifted = projections + each_times(self.graph.memberships(phenotypes), self.shifts)
        shifted += self.bias
        gates = np.insert(self.graph.neighbourhoods(phenotypes), 0, 1, axis=1)
        gated, hidden = np.hsplit(shifted, [gates.shape[1] * self.columns])
        linear = np.einsum("sg,sgc->sc", gates, gated.reshape(*gates.shape, self.columns))
        return gates, linear, hidden + each_times(linear, self.from_decisions)


@dataclass(frozen=True, eq=False)
class FittedPlus:
    """A `Predictor`."""

    encoder: Encoder
    weights: Sequence[Array]  # For each part, (feature, projection)
    head: Head
    link: Link

    KIND = "plus"

    @property
    def terms(self) -> tuple[Term, ...]:
        """The phenotypes that it uses."""
        return (*self.head.graph.terms, *self.encoder.parts[0].adjustment.terms)

    @property
    def mean_outcome(self) -> float:
        """All features are centred, so it is the intercept."""
        return float(self.link.intercept[0])

    @property
    def networks(self) -> tuple["FittedPlus", ...]:
        return (self,)

    def pairs(self, person: Inputs) -> Array:
        return person.connectomes.views(self.encoder.ordered)["pearson"][0]

    def flags(self, person: Inputs) -> dict[str, str]:
        found = {}
        if self.encoder.ordered and not person.cohort.gaps_known:
            found["unknown_gaps"] = (
                "Censored volumes were removed without a record of which, so frequencies and "
                "autocorrelations may be off."
            )
        far = self.far_measures(person)
        if far:
            found["feature_out_of_range"] = (
                f"Far outside the training range: {listing(far)}. Check the units; the score is "
                "an extrapolation."
            )
        return found

    def far_measures(self, inputs: Inputs) -> list[str]:
        """The user's own measures in which anyone lies far outside the training range."""
        own = inputs.cohort.features
        if not own:
            return []
        scaled = self.encoder.parts[-1].features(own.values, inputs.cohort.phenotypes)
        return list(compress(own.columns, np.abs(scaled).max(axis=0) > FAR_SDS))

    def predict(self, inputs: Inputs) -> Array:
        return self.link(self.forward(self._features(inputs), inputs.cohort.phenotypes))

    def decisions(self, inputs: Inputs) -> Array:
        uncalibrated = self.forward(self._features(inputs), inputs.cohort.phenotypes)
        return self.link.slope * uncalibrated + self.link.intercept

    def _features(self, inputs: Inputs) -> list[Array]:
        far = self.far_measures(inputs)
        if far:
            log.warning("Far outside the training range, so check the units: %s.", listing(far))
        return self.encoder(inputs)

    def projections(self, features: Sequence[Array]) -> Array:
        """From each part's (subject, feature) features."""
        return np.sum(list(map(each_times, features, self.weights)), axis=0, dtype=float)

    def forward(self, features: Sequence[Array], phenotypes: pd.DataFrame) -> Array:
        """(subject, column) decisions before the link."""
        return self.head(self.projections(features), phenotypes)

    def edges(self, inputs: Inputs) -> Edges:
        """The connections that explanations refer to: the first atlas's pairs of regions."""
        return Edges(len(inputs.cohort.atlas.names), directed=False)

    def gradients(self, inputs: Inputs, projections: Array) -> Iterator[Array]:
        """The sensitivity analysis (Eq. 6), in (subject, edge) pieces.

        A gradient is how a person's score changes as one connection grows by a training SD in all
        of its views. An edge of a missing region has no effect.
        """
        phenotypes = inputs.cohort.phenotypes
        pairs = self.edges(inputs).count
        steps = sum(
            self.weights[n][:pairs] * self.encoder.parts[n].deviations[:pairs, None]
            for n in self._of_edges()
        )
        by_decision = self.link.gradient(self.head(projections, phenotypes))
        jacobian = self.head.jacobian(projections, phenotypes)
        by_projection = np.einsum("sc,scp->sp", by_decision, jacobian).astype(np.float32)
        correlations = inputs.connectomes.views(self.encoder.ordered)["pearson"]
        correlations = inputs.by_row("pearson", correlations)
        for some in pieces(len(projections), pairs):
            gradients = np.dot(by_projection[some], np.transpose(steps))
            gradients[np.isnan(correlations[some])] = 0
            yield gradients

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """The scores, the `gradients`, and what each edge adds by differing from the training mean.

        That is gradient times input, in the log odds of a case or of the likeliest group, or in the
        predicted number.
        """
        phenotypes = inputs.cohort.phenotypes
        features = self._features(inputs)
        projections = self.projections(features)
        decisions = self.head(projections, phenotypes)
        column = (self.link.slope * decisions + self.link.intercept).argmax(axis=1)
        slopes = self.head.jacobian(projections, phenotypes)[np.arange(len(column)), column]
        pairs = self.edges(inputs).count
        shares = [
            features[n][:, :pairs] * (slopes @ self.weights[n][:pairs].T) for n in self._of_edges()
        ]
        gradients = np.concat(list(self.gradients(inputs, projections)))
        return self.link(decisions), gradients, self.link.slope * np.sum(shares, axis=0)

    def _of_edges(self) -> list[int]:
        """The positions of the parts whose features begin with the first atlas's edges."""
        views = (*OF_EDGES, "ec", "tangent")
        parts = enumerate(self.encoder.parts)
        return [n for n, part in parts if part.atlas == 0 and part.view in views]

    def state(self) -> State:
        """The form in which it is saved. docs/formats.md describes it."""
        encoder = self.encoder
        arrays = self.head.arrays()
        for atlas, model in enumerate(encoder.group_ec):
            arrays |= {f"{atlas}/group/mean": model.mean, f"{atlas}/group/weights": model.weights}
        for atlas, tangent in enumerate(encoder.group_tangents):
            arrays[f"{atlas}/tangent/reference"] = tangent.reference
        for part, weights in zip(encoder.parts, self.weights, strict=True):
            own = {**part.adjustment.state().arrays, "deviations": part.deviations}
            own["weights"] = weights
            arrays |= {f"{part.atlas}/{part.view}/{key}": each for key, each in own.items()}
        values = {
            "Kind": self.KIND,
            "VolumesInOrder": encoder.ordered,
            "Views": [{"View": part.view, "Atlas": part.atlas} for part in encoder.parts],
            **self.head.graph.state(),
            "Adjustment": encoder.parts[0].adjustment.state().values,
            "Curve": self.link.curve,
            "Slope": self.link.slope,
            "Intercept": self.link.intercept.tolist(),
        }
        return State(values, arrays)

    @classmethod
    def from_state(cls, state: State) -> Self:
        values = state.values
        parts = []
        weights = []
        group_ec = []
        tangents = []
        for each in values["Views"]:
            view = each["View"]
            atlas = each["Atlas"]
            own = state.under(f"{atlas}/{view}/")
            adjustment = Adjustment.from_state(State(values["Adjustment"], own))
            parts.append(Part(view, atlas, adjustment, own["deviations"]))
            weights.append(own["weights"])
            if view == "ec":
                group_ec.append(GroupEc(**state.under(f"{atlas}/group/")))
            elif view == "tangent":
                tangents.append(GroupTangent(own["reference"]))
        encoder = Encoder(values["VolumesInOrder"], tuple(group_ec), tuple(tangents), tuple(parts))
        head = Head(PhenotypeGraph.from_state(values), **state.under("head/"))
        link = Link(values["Curve"], values["Slope"], np.array(values["Intercept"]))
        return cls(encoder, weights, head, link)
