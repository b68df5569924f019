"""Which of the things in a model's pattern go with the outcome, with the errors controlled."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.analyses.edges.design import Design
from bids_ecgcn.analyses.edges.linear import Noise, fit_columns
from bids_ecgcn.analyses.prediction.differences import for_testing
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import at_least_single, column_pieces
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.pattern import Pattern
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.inputs import Inputs

FIRST_VIEW = 0.8  # Its share of a test's level. The other views share the rest.


def corrected_tests(
    views: Sequence[Block], pattern: Pattern, candidates: Array, design: Design
) -> pd.DataFrame:
    """`t` and `q` of the candidates, each in its pattern's view; NaN for the other features.

    The candidates were picked on these people, so the correction counts every feature and view
    that could have been. Giving the others a p of 1 controls the false discoveries among the
    candidates themselves, which taking them from a longer list would not (Katsevich et al. 2023).
    """
    t, p, q = np.full((3, len(candidates)), np.nan)
    for number, block in enumerate(views):
        own = np.flatnonzero(candidates & (pattern.views == number))
        if len(own):
            noise = Noise.of(for_testing(block.kind, Noise.sample(block.values)), design)
            for some in column_pieces(len(own), len(block.values)):
                values = for_testing(block.kind, block.values[:, own[some]])
                fit, _ = fit_columns(values, design, noise)
                t[own[some]], p[own[some]] = fit.t, fit.p / _share(number, len(views))
    if design.tested.shape[1] == 1:  # A difference the other way round confirms nothing
        p[t * pattern.values < 0] = 1
    possible = pattern.values != 0
    q[possible] = stats.false_discovery_control(np.fmin(p[possible], 1))
    return pd.DataFrame({"t": t, "q": np.where(np.isnan(p), np.nan, q)})


def _share(view: int, views: int) -> float:
    if views == 1:
        return 1.0
    return (1 - FIRST_VIEW) / (views - 1) if view else FIRST_VIEW


def effects(
    views: Sequence[Block], pattern: Pattern, inputs: Inputs, target: Target
) -> pd.DataFrame:
    """Each feature's effect in its pattern's view, after --covariates and --harmonize."""
    parts, phenotypes = [], inputs.cohort.phenotypes
    for number in np.unique(pattern.views):
        values, own = views[number].values, np.flatnonzero(pattern.views == number)
        if inputs.settings.adjusted_for:
            values = Adjustment.fit(values, phenotypes, inputs.settings)(values, phenotypes)
        for some in column_pieces(len(own), len(values)):
            found = target.effects(at_least_single(values.take(own[some], axis=1)))
            parts.append(pd.DataFrame(found, own[some]))
    return pd.concat(parts).sort_index()
