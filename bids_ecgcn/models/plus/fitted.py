"""A fitted ecgcn-plus, and the forward pass that scores anyone.

    decision = sum over parts of features @ weights + memberships @ shifts
    score = link(decision)

It holds weights, and means over several people; nothing of any one of them.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.views import OF_EDGES
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.pieces import pieces
from bids_ecgcn.core.target import Link
from bids_ecgcn.models.adjustment import (
    Adjustment,
    Term,
    centred_memberships,
    each_times,
)
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.models.plus.encoder import Encoder, GroupEc, Part

FAR_SDS = 6  # An own measure so far from its mean is likelier to be in other units

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FittedPlus:
    encoder: Encoder
    weights: Sequence[Array]  # For each part, (feature, column of the target)
    shifts: Array  # (membership of the graph, column)
    link: Link

    @property
    def terms(self) -> tuple[Term, ...]:
        """The phenotypes that it uses."""
        return (*self.encoder.graph, *self.encoder.parts[0].adjustment.terms)

    def far_measures(self, inputs: Inputs) -> list[str]:
        """The user's own measures in which anyone lies far outside the training range."""
        own = inputs.cohort.features
        if not own:
            return []
        scaled = self.encoder.parts[-1].features(own.values, inputs.cohort.phenotypes)
        return list(compress(own.columns, np.abs(scaled).max(axis=0) > FAR_SDS))

    def predict(self, inputs: Inputs) -> Array:
        return self.link(self._forward(inputs)[1])

    def _forward(self, inputs: Inputs) -> tuple[list[Array], Array]:
        """Each part's features, and the decisions."""
        far = self.far_measures(inputs)
        if far:
            log.warning("Far outside the training range, so check the units: %s.", listing(far))
        features = self.encoder(inputs)
        return features, self.decisions(features, inputs.cohort.phenotypes)

    def decisions(self, features: Sequence[Array], phenotypes: pd.DataFrame) -> Array:
        total = each_times(centred_memberships(self.encoder.graph, phenotypes), self.shifts)
        for values, weights in zip(features, self.weights, strict=True):
            total += each_times(values, weights)
        return total

    def edges(self, inputs: Inputs) -> Edges:
        """The connections that explanations refer to: the first atlas's pairs of regions."""
        return Edges(len(inputs.cohort.atlas.names), directed=False)

    def gradients(self, inputs: Inputs, decisions: Array) -> Iterator[Array]:
        """(subject, edge) pieces: how each score changes as a connection grows by one training SD.

        A step along an edge moves all of its views. An edge of a missing region has no effect.
        """
        pairs = self.edges(inputs).count
        steps = sum(
            self.weights[n][:pairs] * self.encoder.parts[n].deviations[:pairs, None]
            for n in self._of_edges()
        )
        gradient = self.link.gradient(decisions).astype(np.float32)
        correlations = inputs.connectomes.views(self.encoder.ordered)["pearson"]
        for some in pieces(len(decisions), pairs):
            gradients = np.dot(gradient[some], np.transpose(steps))
            gradients[np.isnan(correlations[some])] = 0
            yield gradients

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """The scores, the `gradients`, and what each edge adds by differing from the training mean.

        It adds to the log odds of a case or of the likeliest group, or to the predicted number.
        """
        features, decisions = self._forward(inputs)
        pairs = self.edges(inputs).count
        column = (self.link.slope * decisions + self.link.intercept).argmax(axis=1)
        shares = [
            features[n][:, :pairs] * self.weights[n][:pairs].T[column] for n in self._of_edges()
        ]
        gradients = np.concat(list(self.gradients(inputs, decisions)))
        return self.link(decisions), gradients, self.link.slope * np.sum(shares, axis=0)

    def _of_edges(self) -> list[int]:
        parts = enumerate(self.encoder.parts)
        return [n for n, part in parts if part.atlas == 0 and part.view in (*OF_EDGES, "ec")]

    def state(self) -> State:
        """The form in which it is saved. docs/formats.md describes it."""
        encoder = self.encoder
        arrays = {"graph/shifts": self.shifts}
        for atlas, model in enumerate(encoder.group_ec):
            arrays |= {f"{atlas}/group/mean": model.mean, f"{atlas}/group/weights": model.weights}
        for part, weights in zip(encoder.parts, self.weights, strict=True):
            own = {**part.adjustment.state().arrays, "deviations": part.deviations}
            prefix = f"{part.atlas}/{part.view}"
            arrays |= {
                f"{prefix}/{key}": each for key, each in (own | {"weights": weights}).items()
            }
        values = {
            "VolumesInOrder": encoder.ordered,
            "Views": [{"View": part.view, "Atlas": part.atlas} for part in encoder.parts],
            "Graph": [term.state() for term in encoder.graph],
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
        for each in values["Views"]:
            view = each["View"]
            atlas = each["Atlas"]
            own = _under(f"{atlas}/{view}/", state.arrays)
            adjustment = Adjustment.from_state(State(values["Adjustment"], own))
            parts.append(Part(view, atlas, adjustment, own["deviations"]))
            weights.append(own["weights"])
            if view == "ec":
                group_ec.append(GroupEc(**_under(f"{atlas}/group/", state.arrays)))
        graph = tuple(map(Term.from_state, values["Graph"]))
        encoder = Encoder(values["VolumesInOrder"], tuple(group_ec), tuple(parts), graph)
        link = Link(values["Curve"], values["Slope"], np.array(values["Intercept"]))
        return cls(encoder, weights, state.arrays["graph/shifts"], link)


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
