"""A fitted ecgcn-plus, and the one forward pass that scores held-out and new people alike.

It holds weights, and means over several people; nothing of any one of them.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.views import OF_EDGES, OF_REGIONS
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.link import Link
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.base import State
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus.ec import GroupModel
from bids_ecgcn.models.terms import Term, centred_memberships, each_times

OWN = "features"  # The view of the user's own measures
FAR_SDS = 6  # An own measure so far from its mean is likelier to be in other units
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Part:
    """One view in one atlas."""

    view: str
    atlas: int  # Its position in the cohort's
    adjustment: Adjustment
    deviations: Array  # (feature,): standard deviations in training; 0 for a feature not in use

    def features(self, values: Array, phenotypes: pd.DataFrame) -> Array:
        """Centred, with 0 for what is missing."""
        features = self.adjustment(values, phenotypes)
        features[np.isnan(features)] = 0
        return self.scaled(features)

    def scaled(self, features: Array) -> Array:
        """Own measures can have any units. To z-score edges would blow up those that are noise."""
        if self.view == OWN:
            features /= np.where(self.deviations > 0, self.deviations, np.inf)
        return features


def as_blocks(view: str, position: int, values: Array, cohort: Cohort) -> list[Block]:
    """A part's (row, feature) values, by what they describe: connections, regions or neither."""
    if view == OWN and cohort.features:
        return [replace(cohort.features, values=values)]
    atlas = cohort.atlases[position].atlas
    regions, edges = tuple(atlas.names), Edges(len(atlas.names), directed=False)
    if view in OF_REGIONS:
        return [Block(view, values, atlas, columns=regions)]
    of_pairs, diagonal = np.hsplit(values, [len(edges.cells[0])])
    variances = [Block("variance", diagonal, atlas, columns=regions)] if diagonal.size else []
    return [Block(view, of_pairs, atlas, edges), *variances]


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that was fitted without labels."""

    ordered: bool  # Whether the views that need neighbouring volumes are in use
    group_models: tuple[GroupModel, ...]  # For each atlas; none without EC
    parts: tuple[Part, ...]
    graph: tuple[Term, ...]

    def raw(self, inputs: Inputs) -> Iterator[tuple[str, int, Array]]:
        """Each part's view, atlas and (subject, feature) values."""
        for atlas, people in enumerate(inputs.by_atlas):
            views = people.views(self.ordered)
            yield from ((name, atlas, views[name]) for name in sorted(views) if name != "logs")
            if self.group_models:
                yield "ec", atlas, self.group_models[atlas](views["logs"])
        if inputs.cohort.features:
            yield OWN, 0, inputs.cohort.features.values

    def __call__(self, inputs: Inputs) -> list[Array]:
        pairs = zip(self.parts, self.raw(inputs), strict=True)
        return [part.features(values, inputs.cohort.phenotypes) for part, (*_, values) in pairs]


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
        if far := self.far_measures(inputs):
            log.warning("Far outside the training range, so check the units: %s.", listing(far))
        return self.link(self.decisions(self.encoder(inputs), inputs.cohort.phenotypes))

    def decisions(self, features: Sequence[Array], phenotypes: pd.DataFrame) -> Array:
        total = each_times(centred_memberships(self.encoder.graph, phenotypes), self.shifts)
        for values, weights in zip(features, self.weights, strict=True):
            total += each_times(values, weights)
        return total

    def by_block(self, features: Sequence[Array], cohort: Cohort) -> Array:
        """(subject, block, column): what each of `Plus.blocks` adds to the decisions."""
        added = []
        for part, values, weights in zip(self.encoder.parts, features, self.weights, strict=True):
            both = (as_blocks(part.view, part.atlas, each, cohort) for each in (values, weights.T))
            added += [own.values @ slopes.values.T for own, slopes in zip(*both, strict=True)]
        return np.stack(added, axis=1)

    def edges(self, inputs: Inputs) -> Edges:
        """The connections that explanations refer to: the first atlas's pairs of regions."""
        return Edges(len(inputs.cohort.atlas.names), directed=False)

    def gradients(self, inputs: Inputs, decisions: Array) -> Array:
        """(subject, edge): how each score changes as a connection grows by one training SD.

        A step along an edge moves all of its views. An edge of a missing region has no effect.
        """
        pairs = len(self.edges(inputs).cells[0])
        steps = sum(
            self.weights[n][:pairs] * self.encoder.parts[n].deviations[:pairs, None]
            for n in self._of_edges()
        )
        gradients = self.link.steepness(decisions).astype(np.float32) @ np.transpose(steps)
        gradients[np.isnan(inputs.connectomes.views(self.encoder.ordered)["pearson"])] = 0
        return gradients

    def explain(self, inputs: Inputs) -> tuple[Array, Array]:
        """The `gradients`, and what each edge adds by differing from the training mean.

        It adds to the log odds of a case or of the likeliest group, or to the predicted number.
        """
        features, pairs = self.encoder(inputs), len(self.edges(inputs).cells[0])
        decisions = self.decisions(features, inputs.cohort.phenotypes)
        column = (self.link.slope * decisions + self.link.intercept).argmax(axis=1)
        shares = [
            features[n][:, :pairs] * self.weights[n][:pairs].T[column] for n in self._of_edges()
        ]
        return self.gradients(inputs, decisions), self.link.slope * np.sum(shares, axis=0)

    def _of_edges(self) -> list[int]:
        parts = enumerate(self.encoder.parts)
        return [n for n, part in parts if part.atlas == 0 and part.view in (*OF_EDGES, "ec")]

    def state(self) -> State:
        """The form in which it is saved. docs/formats.md describes it."""
        encoder, arrays = self.encoder, {"graph/shifts": self.shifts}
        for atlas, model in enumerate(encoder.group_models):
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
        values, parts, weights, group_models = state.values, [], [], []
        for each in values["Views"]:
            view, atlas = each["View"], each["Atlas"]
            own = _under(f"{atlas}/{view}/", state.arrays)
            adjustment = Adjustment.from_state(State(values["Adjustment"], own))
            parts.append(Part(view, atlas, adjustment, own["deviations"]))
            weights.append(own["weights"])
            if view == "ec":
                group_models.append(GroupModel(**_under(f"{atlas}/group/", state.arrays)))
        graph = tuple(map(Term.from_state, values["Graph"]))
        encoder = Encoder(values["VolumesInOrder"], tuple(group_models), tuple(parts), graph)
        link = Link(values["Curve"], values["Slope"], np.array(values["Intercept"]))
        return cls(encoder, weights, state.arrays["graph/shifts"], link)


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
