"""The label-free half of ecgcn-plus: from scans to centred features, and from those to kernels.

Its statistics (means, scales, adjustments and the group's effective connectivity) are estimated on
the `basis` subjects, none of whom is tested.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.connectivity.views import OF_REGIONS, Views
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.pieces import FEWEST_COLUMNS, column_pieces, empty_table, evenly_spaced, pieces
from bids_ecgcn.models.adjustment import (
    MIN_MEMBERS,
    Adjustment,
    Term,
)
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.parallel.compute import Compute

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
EC_SUBJECTS = 128  # The group's mean weights are estimated on a sample of this size
DUALITY_GAP = 1e-3
VALUES_AT_ONCE = 2**17  # They stay in cache
TINY = 1e-20

OWN = "features"  # The view of the user's own measures

# Each view's share of the similarity between two people, before the labels are seen.
PRIOR: Mapping[str, float] = {
    **dict.fromkeys(("slow", "fast", "covariance", "pearson", "ec", "amplitude"), 1.0),
    "autocorrelation": 1 / 3,
}
OWN_MEASURES = 0.5  # Their variance, beside 1 for all the views
SCALING_SUBJECTS = 2000  # The kernels are scaled on a sample of this size
LEAST_SIMILARITY = 1e-9


@dataclass(frozen=True, eq=False)
class GroupEc:
    """The `ec` view: how a person departs from the group's structural equation model.

    Under x = W'x + e, the regions' own inputs e have the covariance (I - W)' G (I - W). Solving for
    each person's own W would be biased by the length of their scan, so W is the group's mean.
    """

    mean: Array  # (region, region): the mean Gram matrix
    weights: Array  # (source, target): the mean solution of Eq. 1

    @classmethod
    def fit(cls, views: Views, basis: Array, alpha: float, fewest: int, compute: Compute) -> Self:
        """Regions that under `fewest` of the subjects have count as uncorrelated."""
        gram = gram_matrices(views.logs(basis[evenly_spaced(len(basis), EC_SUBJECTS)]))
        gram[:, (~np.isnan(gram)).sum(axis=0) < fewest] = np.nan
        mean = mean_of_present(gram)
        gram[np.isnan(gram)] = 0
        solution = group_sem.solve(gram, alpha, DUALITY_GAP, Compute(compute.workers))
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
    """G in Eq. 1: windowed logarithms scaled to a unit diagonal, and shrunk to the identity."""
    factors = np.maximum(np.einsum("nii->ni", logs), TINY) ** -0.5
    gram = logs * ((1 - SHRINKAGE) * factors)[:, :, None]
    gram *= factors[:, None, :]
    np.einsum("nii->ni", gram)[:] = 1
    return gram


@dataclass(frozen=True, eq=False)
class Part:
    """The centring and adjustment of one view in one atlas."""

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
    group_ec: tuple[GroupEc, ...]  # For each atlas; none without EC
    parts: tuple[Part, ...]
    graph: tuple[Term, ...]

    def raw(self, inputs: Inputs, compute: Compute) -> Iterator[tuple[str, int, Array]]:
        """Each part's view, atlas and (subject, feature) values."""
        for atlas, people in enumerate(inputs.by_atlas):
            views = people.views(self.ordered)
            yield from ((name, atlas, values) for name, values in views.tables.items())
            if self.group_ec:
                yield "ec", atlas, self.group_ec[atlas](views, compute)
        if inputs.cohort.features:
            yield OWN, 0, inputs.cohort.features.values

    def __call__(self, inputs: Inputs) -> list[Array]:
        pairs = zip(self.parts, self.raw(inputs, inputs.compute), strict=True)
        return [part.features(values, inputs.cohort.phenotypes) for part, (*_, values) in pairs]


@dataclass(frozen=True, eq=False)
class ViewKernels:
    """An encoder, and the linear kernel that each of its views gives between everyone."""

    encoder: Encoder  # Without a graph
    values: Sequence[Array]  # For each of its parts, everyone's (subject, feature)
    phenotypes: pd.DataFrame
    views: Sequence[str]
    scales: Array  # (part,): the factor on its products in its view's kernel
    kernels: Array  # (view, subject, subject), summed over the atlases
    similarities: Array  # (view,): of two different people

    @classmethod
    def of(cls, inputs: Inputs, basis: Array, with_ec: bool, compute: Compute) -> Self:
        """Means, scales, adjustments and group EC all come from the `basis` subjects."""
        ordered = inputs.cohort.gaps_known
        phenotypes = inputs.cohort.phenotypes
        alpha = inputs.settings.ec_alpha
        fewest = min(MIN_MEMBERS, len(basis))
        group_ec = tuple(
            GroupEc.fit(each.views(ordered), basis, alpha, fewest, compute)
            for each in (inputs.by_atlas if with_ec else ())
        )
        encoder = Encoder(ordered, group_ec, (), ())
        raw = list(encoder.raw(inputs, compute))
        parts = compute.map(lambda each: Part.fit(*each, inputs, basis), raw)
        values = [each for *_, each in raw]
        views = list(dict.fromkeys(view for view, *_ in raw))
        some = basis[evenly_spaced(len(basis), SCALING_SUBJECTS)]
        kernels = np.zeros((len(views), len(inputs), len(inputs)), np.float32)
        scales = np.zeros(len(parts))

        def fill(view: str) -> None:
            for n in (n for n, part in enumerate(parts) if part.view == view):
                kernel = _linear_kernel(parts[n], values[n], phenotypes)
                scales[n] = _prior_scale(kernel[np.ix_(some, some)], view)
                kernel *= scales[n]
                kernels[views.index(view)] += kernel

        compute.map(fill, views)
        of_scans = [n for n, view in enumerate(views) if view in PRIOR]
        variance = np.einsum("vii->vi", kernels)[of_scans][:, some].sum(dtype=float)
        factor = len(some) / variance if variance else 1.0
        for n in of_scans:
            kernels[n] *= factor
        scales[[part.view in PRIOR for part in parts]] *= factor
        similarities = np.array([_similarity(each[np.ix_(some, some)]) for each in kernels])
        encoder = replace(encoder, parts=tuple(parts))
        return cls(encoder, values, phenotypes, views, scales, kernels, similarities)

    def weights(self, duals: Array, factors: Array) -> list[Array]:
        """Each part's (feature, column) weights, from everyone's duals and the views' factors."""
        weights = []
        single = duals.astype(np.float32)
        for part, values, scale in zip(self.encoder.parts, self.values, self.scales, strict=True):
            features = _features(part, values, self.phenotypes, FEWEST_COLUMNS)
            factor = np.float32(scale * factors[self.views.index(part.view)])
            weights.append(factor * np.concat([each.T @ single for each in features]))
        return weights


def _features(part: Part, values: Array, phenotypes: pd.DataFrame, fewest: int) -> Iterator[Array]:
    """Everyone's centred features, some columns at a time."""
    for some in pieces(values.shape[1], len(values), fewest):
        yield part[some].features(values[:, some], phenotypes)


def _linear_kernel(part: Part, values: Array, phenotypes: pd.DataFrame) -> Array:
    """The (subject, subject) linear kernel of a part's features."""
    total = np.zeros((len(values), len(values)), np.float32)
    # Narrower pieces would spend their time on adding to the total.
    for features in _features(part, values, phenotypes, max(len(values), 2048)):
        total += features @ features.T
    return total


def _prior_scale(kernel: Array, view: str) -> float:
    """The factor that gives a kernel its prior weight.

    Kernels are normalised by their off-diagonal size: the diagonal is mostly each scan's noise.
    """
    if view not in PRIOR:
        return OWN_MEASURES / (kernel.diagonal().mean() or np.inf)
    similarity = _similarity(kernel)
    return PRIOR[view] / similarity if similarity > LEAST_SIMILARITY else 0.0


def _similarity(kernel: Array) -> float:
    """The root mean square product of two different people."""
    own = np.square(kernel.diagonal(), dtype=float).sum()
    total = np.vecdot(kernel, kernel).sum(dtype=float)
    return np.sqrt(max(total - own, 0) / len(kernel) / max(len(kernel) - 1, 1))
