"""The label-free half of ecgcn-plus: from scans to centred features, and from those to kernels.

Its statistics (means, scales, adjustments and the group's effective connectivity) are estimated on
the `basis` subjects, none of whom is tested.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import blank_missing, mean_of_present
from bids_ecgcn.connectivity.tangent import spectral
from bids_ecgcn.connectivity.views import OF_REGIONS, Views, with_diagonal
from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.pieces import FEWEST_COLUMNS, column_pieces, empty_table, evenly_spaced, pieces
from bids_ecgcn.models.adjustment import (
    MIN_MEMBERS,
    Adjustment,
)
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.parallel.compute import Compute

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
TANGENT_RIDGE = 0.1  # On the diagonal: a band-passed scan has fewer dimensions than regions
GROUP_SAMPLE = 128  # The group's EC and its reference matrix are estimated on a sample of this size
DUALITY_GAP = 1e-3
VALUES_AT_ONCE = 2**17  # They stay in cache
TINY = 1e-20
LEAST_EIGENVALUE = 1e-3

OWN = "features"  # The view of the user's own measures

# Each view's share of the similarity between two people, before the labels are seen.
PRIOR: Mapping[str, float] = {
    **dict.fromkeys(("slow", "fast", "covariance", "pearson", "ec", "amplitude"), 1.0),
    "autocorrelation": 1 / 3,
    "tangent": 3.0,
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
        gram = gram_matrices(views.logs(basis[evenly_spaced(len(basis), GROUP_SAMPLE)]))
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
        to_inputs = np.eye(len(self.mean), dtype=np.float32) - self.weights
        result = empty_table(len(views.log_edges), pairs.count)
        size = max(1, VALUES_AT_ONCE // self.mean.size)

        def fill(start: int) -> None:
            departures = gram_matrices(views.logs(slice(start, start + size)))
            departures -= self.mean
            missing = np.isnan(departures)
            departures[missing] = 0
            departures = to_inputs.T @ departures @ to_inputs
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
class GroupTangent:
    """The `tangent` view: log(R^-1/2 S R^-1/2), after Varoquaux et al. (2010).

    S is a person's `pearson` view at their regions' relative amplitudes, plus TANGENT_RIDGE times
    the identity. The reference R is the group's log-Euclidean mean.
    """

    reference: Array  # (region, region)

    @classmethod
    def fit(cls, views: Views, basis: Array, fewest: int, compute: Compute) -> Self:
        """Regions that under `fewest` of the subjects have count as uncorrelated."""
        matrices = _covariances(views, basis[evenly_spaced(len(basis), GROUP_SAMPLE)])
        matrices[:, (~np.isnan(matrices)).sum(axis=0) < fewest] = np.nan
        identity = np.eye(matrices.shape[1], dtype=np.float32)
        logs = compute.map(_log, list(np.where(np.isnan(matrices), identity, matrices)))
        return cls(spectral(np.mean(logs, axis=0, dtype=float), np.exp).astype(np.float32))

    def __call__(self, views: Views, compute: Compute) -> Array:
        """(subject, feature): the edges and then the diagonal, with NaN for a missing region."""
        regions = len(self.reference)
        edges = Edges(regions, directed=False)
        whitener = self._whitener
        result = empty_table(len(views["pearson"]), edges.count + regions)

        def fill(some: slice) -> None:
            for row, matrix in zip(result[some], _covariances(views, some), strict=True):
                present = ~np.isnan(matrix.diagonal())
                tangent = _log(whitener @ self._completed(matrix, present) @ whitener)
                row[:] = with_diagonal(blank_missing(tangent, present))

        size = max(1, VALUES_AT_ONCE // self.reference.size)
        compute.map(fill, [slice(start, start + size) for start in range(0, len(result), size)])
        return result

    @cached_property
    def _whitener(self) -> Array:
        return spectral(self.reference.astype(float), lambda values: values**-0.5).astype("f4")

    def _completed(self, matrix: Array, present: Array) -> Array:
        """A missing region follows the others as in the reference, which disturbs them least."""
        if present.all():
            return matrix
        own = np.ix_(present, present)
        slopes = np.linalg.solve(self.reference[own], self.reference[present])
        return self.reference + slopes.T @ (matrix[own] - self.reference[own]) @ slopes


def _covariances(views: Views, subjects: Array | slice) -> Array:
    """(subject, region, region): S of the tangent view, with NaN for a missing region."""
    regions = views.log_diagonals.shape[1]
    identity = np.eye(regions, dtype=np.float32)
    matrices = Edges(regions, directed=False).matrices(views["pearson"][subjects]) + identity
    if "amplitude" in views.tables:
        amplitudes = np.exp(np.nan_to_num(views["amplitude"][subjects]))
        matrices *= amplitudes[:, :, None] * amplitudes[:, None, :]
    present = ~np.isnan(views.log_diagonals[subjects])
    return blank_missing(matrices + TANGENT_RIDGE * identity, present)


def _log(matrix: Array) -> Array:
    """The matrix logarithm. A precomputed matrix that was rounded may have negative eigenvalues."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.log(np.maximum(values, LEAST_EIGENVALUE))) @ vectors.T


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

    def __getitem__(self, features: slice | Array) -> Self:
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
    variance = "variance" if view == "covariance" else f"{view}_variance"
    variances = [Block(variance, diagonal, atlas, columns=regions)] if diagonal.size else []
    return [Block(view, of_pairs, atlas, edges, of_change=cohort.of_change), *variances]


class RawView(NamedTuple):
    view: str
    atlas: int  # Its position in the cohort's
    values: Array  # (subject, feature)


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that was fitted without labels."""

    ordered: bool  # Whether the views that need neighbouring volumes are in use
    group_ec: tuple[GroupEc, ...]  # For each atlas; none without EC
    group_tangents: tuple[GroupTangent, ...]  # For each atlas; none in a model of version 2
    parts: tuple[Part, ...] = ()

    @classmethod
    def of_group(cls, inputs: Inputs, basis: Array, compute: Compute) -> Self:
        """With the group's references, which are all that `raw` needs, but no parts yet."""
        ordered = inputs.cohort.gaps_known
        alpha = inputs.settings.ec_alpha
        fewest = min(MIN_MEMBERS, len(basis))
        by_atlas = [people.views(ordered) for people in inputs.by_atlas]
        visits = inputs.visits_of(basis)
        group_ec = [GroupEc.fit(v, visits, alpha, fewest, compute) for v in by_atlas]
        tangents = [GroupTangent.fit(views, visits, fewest, compute) for views in by_atlas]
        return cls(ordered, tuple(group_ec), tuple(tangents))

    def raw(self, inputs: Inputs, compute: Compute) -> list[RawView]:
        """Everyone's values for each part, before they are centred."""
        return self.raw_with(self.group_views(inputs, compute), inputs)

    def group_views(self, inputs: Inputs, compute: Compute) -> list[dict[str, Array]]:
        """For each atlas, everyone's views that depend on the group's references."""
        found = []
        for atlas, people in enumerate(inputs.by_atlas):
            views = people.views(self.ordered)
            tables = {}
            if self.group_ec:
                tables["ec"] = self.group_ec[atlas](views, compute)
            if self.group_tangents:
                tables["tangent"] = self.group_tangents[atlas](views, compute)
            found.append(tables)
        return found

    def raw_with(self, group_views: Sequence[Mapping[str, Array]], inputs: Inputs) -> list[RawView]:
        found = []
        for atlas, people in enumerate(inputs.by_atlas):
            tables = {**people.views(self.ordered).tables, **group_views[atlas]}
            found += [RawView(view, atlas, inputs.by_row(view, tables[view])) for view in tables]
        if inputs.cohort.features:
            found.append(RawView(OWN, 0, inputs.cohort.features.values))
        return found

    def __call__(self, inputs: Inputs) -> list[Array]:
        """Each part's centred (subject, feature) features."""
        pairs = zip(self.parts, self.raw(inputs, inputs.compute), strict=True)
        return [part.features(raw.values, inputs.cohort.phenotypes) for part, raw in pairs]


def raw_views(inputs: Inputs, basis: Array, compute: Compute) -> tuple[Encoder, list[RawView]]:
    """Everyone's views, with the group's references taken from the `basis` subjects."""

    def of_group() -> tuple[Encoder, list[dict[str, Array]]]:
        encoder = Encoder.of_group(inputs, basis, compute)
        return encoder, encoder.group_views(inputs, compute)

    def make() -> tuple[Encoder, list[RawView]]:
        cohort = inputs.cohort
        series = checksum(inputs.visits_of(basis), *(each.checksum for each in cohort.atlases))
        alpha = inputs.settings.ec_alpha
        key = ("group views", alpha, cohort.gaps_known, cohort.precomputed, len(basis), series)
        # A fold's basis seldom comes again, as the folds change with the outcome.
        everyone = len(basis) == len(inputs)
        encoder, group_views = inputs.cache.work.get(key, of_group) if everyone else of_group()
        return encoder, encoder.raw_with(group_views, inputs)

    return inputs.cache.get(("raw views", checksum(basis), inputs.checksum), make)


@dataclass(frozen=True, eq=False)
class ViewKernels:
    """An encoder, and the linear kernel that each of its views gives between everyone."""

    encoder: Encoder
    values: Sequence[Array]  # For each of its parts, everyone's (subject, feature)
    phenotypes: pd.DataFrame
    views: Sequence[str]
    scales: Array  # (part,): the factor on its products in its view's kernel
    kernels: Array  # (view, subject, subject), summed over the atlases
    similarities: Array  # (view,): of two different people

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        raw: Sequence[RawView],
        inputs: Inputs,
        basis: Array,
        compute: Compute,
    ) -> Self:
        """From `raw_views`. Means, scales and adjustments come from the `basis` subjects."""
        phenotypes = inputs.cohort.phenotypes
        parts = compute.map(lambda each: Part.fit(*each, inputs, basis), raw)
        values = [each.values for each in raw]
        views = list(dict.fromkeys(each.view for each in raw))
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

    def without_ec(self) -> Self:
        """The same with the other views alone."""
        parts = [n for n, part in enumerate(self.encoder.parts) if part.view != "ec"]
        views = [n for n, view in enumerate(self.views) if view != "ec"]
        return replace(
            self,
            encoder=replace(
                self.encoder, group_ec=(), parts=tuple(self.encoder.parts[n] for n in parts)
            ),
            values=[self.values[n] for n in parts],
            views=[self.views[n] for n in views],
            scales=self.scales[parts],
            kernels=self.kernels[views],
            similarities=self.similarities[views],
        )

    def features(self, part: int, columns: Array) -> Array:
        """Everyone's centred features in some columns of one part."""
        values = self.values[part][:, columns]
        return self.encoder.parts[part][columns].features(values, self.phenotypes)

    def features_in_pieces(self, part: int, subjects: Array) -> Iterator[Array]:
        """Those subjects' centred features of one part, some columns at a time."""
        own = self.encoder.parts[part]
        values = self.values[part]
        phenotypes = self.phenotypes.iloc[subjects]
        for some in column_pieces(values.shape[1], len(subjects)):
            yield own[some].features(values[subjects, some], phenotypes)

    def projections(self, duals: Array, factors: Array) -> Array:
        """Everyone's products with the `weights`, found from the kernels alone."""
        return np.einsum("vsp,vp->sp", self.kernels @ duals.astype(np.float32), factors)

    def weights(self, duals: Array, factors: Array) -> list[Array]:
        """Each part's (feature, projection) weights.

        They come from everyone's (subject, projection) duals, and (view, projection) factors.
        """
        weights = []
        for part, values, scale in zip(self.encoder.parts, self.values, self.scales, strict=True):
            scaled = (duals * scale * factors[self.views.index(part.view)]).astype(np.float32)
            features = _features(part, values, self.phenotypes, FEWEST_COLUMNS)
            weights.append(np.concat([each.T @ scaled for each in features]))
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
