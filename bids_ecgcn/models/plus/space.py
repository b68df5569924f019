"""How alike everyone is in each view, measured as some of the people settle it, without labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import FEWEST_COLUMNS, evenly_spaced, pieces
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus.ec import GroupModel
from bids_ecgcn.models.plus.fitted import Encoder, Part
from bids_ecgcn.models.plus.ridge import ADAPTING_SUBJECTS
from bids_ecgcn.models.terms import MIN_MEMBERS
from bids_ecgcn.parallel.compute import Compute

# Each view's share of the similarity between two people, before the labels are seen.
PRIOR: Mapping[str, float] = {
    **dict.fromkeys(("slow", "fast", "covariance", "pearson", "ec", "amplitude"), 1.0),
    "autocorrelation": 1 / 3,
}
OWN_MEASURES = 0.5  # Their variance, beside 1 for all the views
TINY = 1e-9


@dataclass(frozen=True, eq=False)
class Space:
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
        ordered, phenotypes = inputs.cohort.gaps_known, inputs.cohort.phenotypes
        alpha, fewest = inputs.settings.ec_alpha, min(MIN_MEMBERS, len(basis))
        group_models = tuple(
            GroupModel.fit(each.views(ordered), basis, alpha, fewest, compute)
            for each in (inputs.by_atlas if with_ec else ())
        )
        encoder = Encoder(ordered, group_models, (), ())
        raw = list(encoder.raw(inputs, compute))
        parts = compute.map(lambda each: Part.fit(*each, inputs, basis), raw)
        values, views = [each for *_, each in raw], list(dict.fromkeys(view for view, *_ in raw))
        some = basis[evenly_spaced(len(basis), ADAPTING_SUBJECTS)]
        kernels = np.zeros((len(views), len(inputs), len(inputs)), np.float32)
        scales = np.zeros(len(parts))

        def fill(view: str) -> None:
            for n in (n for n, part in enumerate(parts) if part.view == view):
                kernel = _products(parts[n], values[n], phenotypes)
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
        weights, single = [], duals.astype(np.float32)
        for part, values, scale in zip(self.encoder.parts, self.values, self.scales, strict=True):
            features = _features(part, values, self.phenotypes, FEWEST_COLUMNS)
            factor = np.float32(scale * factors[self.views.index(part.view)])
            weights.append(factor * np.concat([each.T @ single for each in features]))
        return weights


def _features(part: Part, values: Array, phenotypes: pd.DataFrame, fewest: int) -> Iterator[Array]:
    """Everyone's centred features, some columns at a time."""
    for some in pieces(values.shape[1], len(values), fewest):
        yield part[some].features(values[:, some], phenotypes)


def _products(part: Part, values: Array, phenotypes: pd.DataFrame) -> Array:
    total = np.zeros((len(values), len(values)), np.float32)
    # Narrower pieces would spend their time on adding to the total.
    for features in _features(part, values, phenotypes, max(len(values), 2048)):
        total += features @ features.T
    return total


def _prior_scale(kernel: Array, view: str) -> float:
    """Views are made alike in what people share. Their variance is mostly noise of each scan."""
    if view not in PRIOR:
        return OWN_MEASURES / (kernel.diagonal().mean() or np.inf)
    similarity = _similarity(kernel)
    return PRIOR[view] / similarity if similarity > TINY else 0.0


def _similarity(kernel: Array) -> float:
    """The root mean square product of two different people."""
    own = np.square(kernel.diagonal(), dtype=float).sum()
    total = np.vecdot(kernel, kernel).sum(dtype=float)
    return np.sqrt(max(total - own, 0) / len(kernel) / max(len(kernel) - 1, 1))
