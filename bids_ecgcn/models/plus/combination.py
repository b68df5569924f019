"""One model from several cohorts' fitted ecgcn-plus: one-shot, divide-and-conquer ridge regression.

A ridge's weights are a sum over its training subjects, so the sum of the cohorts' weights is near
that of a ridge on everyone. They are added before their links: a small cohort's is mostly noise,
and would flatten a model that still adds to the others.

The sum is again a `FittedPlus`, of the same size for any number of cohorts. It holds the linear
path for a person of unknown phenotypes, since neighbourhoods and hidden units describe one cohort.
The tangent and EC views are taken once, from the mean of the cohorts' references. In all other
views the sum of the weights gives exactly the sum of the decisions, up to a constant.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bids_ecgcn.connectivity.tangent import spectral
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Curve, Link
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.plus.encoder import OWN, Encoder, GroupEc, GroupTangent, Part
from bids_ecgcn.models.plus.fitted import FittedPlus, Head
from bids_ecgcn.models.plus.graph import PhenotypeGraph

LEAST_AGREEMENT = 0.15  # The mean correlation of the decisions of two sites of ABIDE


def linear_path(fitted: FittedPlus, order: Sequence[int] = ()) -> FittedPlus:
    """Everyone's weights alone, with the groups in the `order` of `group_order`. Uncalibrated."""
    columns = fitted.head.columns
    taken = list(order) if columns > 1 and order else list(range(columns))
    sign = -1 if list(order) == [1, 0] else 1
    parts = tuple(_centring(part, part.adjustment.mean) for part in fitted.encoder.parts)
    weights = [sign * each[:, taken] for each in fitted.weights]
    head = Head.linear(PhenotypeGraph(), np.empty((0, columns)), np.zeros(columns), columns)
    link = Link("identity", 1.0, np.zeros(columns))
    return FittedPlus(replace(fitted.encoder, parts=parts), weights, head, link)


def added(paths: Sequence[FittedPlus], sizes: Sequence[int], link: Link) -> FittedPlus:
    """The sum of linear paths, which were trained on `sizes` scans, with the same `ordered`."""
    shares = np.divide(sizes, sum(sizes), dtype=np.float32)
    encoders = [path.encoder for path in paths]
    group_ec = []
    for own in zip(*(each.group_ec for each in encoders), strict=True):
        mean = np.tensordot(shares, [each.mean for each in own], 1)
        group_ec.append(GroupEc(mean, np.tensordot(shares, [each.weights for each in own], 1)))
    tangents = []
    for references in zip(*(each.group_tangents for each in encoders), strict=True):
        logs = [spectral(each.reference.astype(float), np.log) for each in references]
        reference = spectral(np.tensordot(shares, logs, 1), np.exp)
        tangents.append(GroupTangent(reference.astype(np.float32)))
    parts = []
    weights = []
    for n, first in enumerate(encoders[0].parts):
        means = np.array([each.parts[n].adjustment.mean for each in encoders])
        deviations = np.array([each.parts[n].deviations for each in encoders])
        own_weights = np.array([path.weights[n] for path in paths])
        counted = shares[:, None] * (deviations > 0)  # A cohort may lack a region.
        counted /= np.where(counted.any(axis=0), counted.sum(axis=0), 1)
        pooled = np.sqrt((counted * deviations**2).sum(axis=0))
        if first.view == OWN:  # These weights are on z-scores.
            own_weights *= (pooled / np.where(deviations > 0, deviations, np.inf))[..., None]
        parts.append(replace(_centring(first, (counted * means).sum(axis=0)), deviations=pooled))
        weights.append(own_weights.sum(axis=0))
    encoder = Encoder(encoders[0].ordered, tuple(group_ec), tuple(tangents), tuple(parts))
    return FittedPlus(encoder, weights, paths[0].head, link)


def link_of_sum(
    curve: Curve,
    mean: Array,
    sizes: Sequence[int],
    slopes: Sequence[float],
    headlines: Sequence[float],
) -> Link:
    """Calibrate the sum from each cohort's size, its link's slope, and its own AUC or r.

    `mean` is everyone's (column,) mean outcome. If the cohorts' decisions were independent, their
    mean slope would suit the sum. They agree, so it is divided by Kish's design effect, with the
    share of the outcome's variance that one cohort explains as their correlation.
    """
    headline = np.average(headlines, weights=sizes)
    r = headline if curve == "identity" else 2 * headline - 1
    agreement = max(max(r, 0) ** 2, LEAST_AGREEMENT)
    cohorts = np.sqrt(sizes).sum() ** 2 / sum(sizes)  # A decision's variance grows with its size.
    slope = float(np.average(slopes, weights=sizes) / (1 + (cohorts - 1) * agreement))
    if curve == "logistic":
        return Link(curve, slope, np.log(mean / (1 - mean)))
    return Link(curve, slope, np.log(mean) if curve == "softmax" else mean)


def _centring(part: Part, mean: Array) -> Part:
    """The part with no adjustment but the removal of this mean."""
    return replace(part, adjustment=Adjustment(mean, (), np.zeros((0, len(mean)), np.float32)))
