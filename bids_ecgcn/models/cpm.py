"""Connectome-based predictive modelling (Shen et al. 2017), the usual baseline for a number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.link import Link
from bids_ecgcn.core.target import Number, correlate
from bids_ecgcn.models.base import Fit, Split
from bids_ecgcn.models.features import FeatureModel, Features, Learnt, nothing_selected
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.linear import LinearRule
from bids_ecgcn.models.selection import Selection

P_THRESHOLD = 0.01


@dataclass(frozen=True)
class Cpm(FeatureModel):
    """A regression on two sums: of the edges that rise with the outcome, and of those that fall."""

    measure: str | None = "pearson"

    part, targets, takes_features = "cpm", (Number,), False

    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        return [_learn(features, split) for split in splits]


def _learn(features: Features, split: Split) -> Learnt:
    values, outcome = features.values[split.train], split.target.values
    r = np.nan_to_num(correlate(values, outcome))
    columns = np.flatnonzero(np.abs(r) > _critical_r(len(outcome)))
    if not len(columns):
        return nothing_selected(len(features.values), split)
    networks: Array = np.column_stack([r[columns] > 0, r[columns] < 0]).astype(float)
    # The features are centred on these subjects, so the intercept is their mean.
    slopes = np.linalg.lstsq(values[:, columns] @ networks, outcome - outcome.mean())[0]
    link = Link("identity", 1.0, outcome.mean(keepdims=True))
    rule, selection = LinearRule(columns, networks @ slopes[:, None], link), Selection(columns)
    fit = Fit(rule(features.values), selection.chosen)
    if split.explain:
        gradients = np.tile(rule.weights.T, (len(features.values), 1))
        fit = replace(fit, explanation=selection.explain(gradients, features, split))
    return fit, rule


def _critical_r(subjects: int) -> float:
    freedom = max(subjects - 2, 1)
    t = stats.t.isf(P_THRESHOLD / 2, freedom)
    return t / np.sqrt(freedom + t**2)
