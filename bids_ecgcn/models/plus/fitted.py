"""A fitted ecgcn-plus, and its forward pass.

A fitted ecgcn-plus, and the one forward pass that scores held-out and new people alike.

It holds weights, and means over several people; nothing of any one of them.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.connectivity.views import OF_EDGES, OF_REGIONS, Views
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.pieces import column_pieces, empty_table, evenly_spaced, pieces
from bids_ecgcn.core.target import Link
from bids_ecgcn.models.adjustment import (
    MIN_MEMBERS,
    Adjustment,
    Term,
    centred_memberships,
    each_times,
)
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.parallel.compute import Compute

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
SUBJECTS = 128  # So many settle the group's mean weights
GAP = 1e-3
VALUES_AT_ONCE = 2**17  # They stay in cache
TINY = 1e-20

OWN = "features"  # The view of the user's own measures
FAR_SDS = 6  # An own measure so far from its mean is likelier to be in other units

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GroupModel:
    mean: Array  # (region, region): the mean Gram matrix
    weights: Array  # (source, target): the mean solution of Eq. 1

    @classmethod
    def fit(cls, views: Views, basis: Array, alpha: float, fewest: int, compute: Compute) -> Self:
        """Regions that under `fewest` of the subjects have count as uncorrelated."""
        gram = gram_matrices(views.logs(basis[evenly_spaced(len(basis), SUBJECTS)]))
        gram[:, (~np.isnan(gram)).sum(axis=0) < fewest] = np.nan
        mean = mean_of_present(gram)
        gram[np.isnan(gram)] = 0
        solution = group_sem.solve(gram, alpha, GAP, Compute(compute.workers))
        return cls(mean, solution.weights.mean(axis=0))

    def __call__(self, views: Views, compute: Compute) -> Array:
        """(subject, pair): (I - W)' (G - mean) (I - W), with NaN for a missing region's pairs.

        If the group's weights W held for a person, their regions' own inputs would covary by this
        much more than the group's do.
        """
        pairs = Edges(len(self.mean), directed=False)
        inputs = np.eye(len(self.mean), dtype=np.float32) - self.weights
        result = empty_table(len(views.log_edges), pairs.count)
        size = max(1, VALUES_AT_ONCE // self.mean.size)

        def fill(start: int) -> None:
            departures = gram_matrices(views.logs(slice(start, start + size)))
            departures -= self.mean
            missing = np.isnan(departures)
            departures[missing] = 0
            departures = inputs.T @ departures @ inputs
            departures[missing] = np.nan
            result[start : start + size] = pairs.vectorize(departures)

        compute.map(fill, range(0, len(result), size))
        return result


def gram_matrices(logs: Array) -> Array:
    """What stands for correlation in Eq. 1: a unit diagonal, then halfway to the identity."""
    factors = np.maximum(np.einsum("nii->ni", logs), TINY) ** -0.5
    gram = logs * ((1 - SHRINKAGE) * factors)[:, :, None]
    gram *= factors[:, None, :]
    np.einsum("nii->ni", gram)[:] = 1
    return gram


@dataclass(frozen=True, eq=False)
class Part:
    """One view in one atlas."""

    view: str
    atlas: int  # Its position in the cohort's
    adjustment: Adjustment
    deviations: Array  # (feature,): standard deviations in training; 0 for a feature not in use

    @classmethod
    def fit(cls, view: str, atlas: int, values: Array, inputs: Inputs, basis: Array) -> Self:
        """From the `basis` rows of everyone's values. What few of those have is not used."""
        known = inputs.cohort.phenotypes.iloc[basis]
        values = values if len(basis) == len(values) else values[basis]
        columns = column_pieces(values.shape[1], len(values))
        lacking = np.concat([np.isnan(values[:, some]).sum(axis=0) for some in columns])
        rare = len(basis) - lacking < min(MIN_MEMBERS, len(basis))
        if rare.any():
            values = np.where(rare, np.nan, values)
        adjustment = Adjustment.fit(values, known, inputs.settings)
        unscaled = cls(view, atlas, adjustment, np.ones(values.shape[1], np.float32))
        centred = (unscaled[some].features(values[:, some], known) for some in columns)
        squares = np.concat([np.einsum("nf,nf->f", each, each) for each in centred])
        return replace(unscaled, deviations=np.sqrt(squares / len(basis)))

    def __getitem__(self, features: slice) -> Self:
        """For some of the features."""
        deviations = self.deviations[features]
        return replace(self, adjustment=self.adjustment[features], deviations=deviations)

    def features(self, values: Array, phenotypes: pd.DataFrame) -> Array:
        """Centred, with 0 for what is missing or not in use."""
        features = self.adjustment(values, phenotypes)
        features[np.isnan(features)] = 0
        features[:, np.flatnonzero(self.deviations == 0)] = 0
        # Own measures can have any units. To z-score edges would blow up those that are noise.
        if self.view == OWN:
            features /= np.where(self.deviations > 0, self.deviations, np.inf)
        return features


def as_blocks(view: str, position: int, values: Array, cohort: Cohort) -> list[Block]:
    """A part's (row, feature) values, by what they describe: connections, regions or neither."""
    if view == OWN and cohort.features:
        return [replace(cohort.features, values=values)]
    atlas = cohort.atlases[position].atlas
    regions = tuple(atlas.names)
    edges = Edges(len(atlas.names), directed=False)
    if view in OF_REGIONS:
        return [Block(view, values, atlas, columns=regions)]
    of_pairs, diagonal = np.hsplit(values, [edges.count])
    variances = [Block("variance", diagonal, atlas, columns=regions)] if diagonal.size else []
    return [Block(view, of_pairs, atlas, edges), *variances]


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that was fitted without labels."""

    ordered: bool  # Whether the views that need neighbouring volumes are in use
    group_models: tuple[GroupModel, ...]  # For each atlas; none without EC
    parts: tuple[Part, ...]
    graph: tuple[Term, ...]

    def raw(self, inputs: Inputs, compute: Compute) -> Iterator[tuple[str, int, Array]]:
        """Each part's view, atlas and (subject, feature) values."""
        for atlas, people in enumerate(inputs.by_atlas):
            views = people.views(self.ordered)
            yield from ((name, atlas, values) for name, values in views.tables.items())
            if self.group_models:
                yield "ec", atlas, self.group_models[atlas](views, compute)
        if inputs.cohort.features:
            yield OWN, 0, inputs.cohort.features.values

    def __call__(self, inputs: Inputs) -> list[Array]:
        pairs = zip(self.parts, self.raw(inputs, inputs.compute), strict=True)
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
        return self.link(self._forward(inputs)[1])

    def _forward(self, inputs: Inputs) -> tuple[list[Array], Array]:
        """Each part's features, and the decisions."""
        if far := self.far_measures(inputs):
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
        values = state.values
        parts = []
        weights = []
        group_models = []
        for each in values["Views"]:
            view = each["View"]
            atlas = each["Atlas"]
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
