"""Is one model better than another?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.metrics import LEVEL, Estimate, estimate


def mcnemar(first_only: int, second_only: int) -> float:
    """The exact two-sided p-value, from the subjects whom only one of two models got right."""
    smaller, total = min(first_only, second_only), first_only + second_only
    return min(1.0, 2 * stats.binom.cdf(smaller, total, 0.5))


def holm(p: Array) -> Array:
    """Holm's adjustment of the p-values that are not NaN."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


@dataclass(frozen=True)
class Lead:
    """One model's headline metric minus another's, paired by fold."""

    plain: Estimate = field(default_factory=Estimate)  # Over everyone
    adjusted: Estimate = field(
        default_factory=Estimate
    )  # Among people who are alike in the confounds

    @property
    def significant(self) -> bool:
        """A model can lead only by knowing the site better, so both differences must be clear."""
        return all(each.mean > 0 and each.p < 1 - LEVEL for each in (self.plain, self.adjusted))


def lead(first: Evaluation, second: Evaluation, confounds: Confounds) -> Lead:
    metric = first.target.headline
    plain = _paired(first.by_fold[metric] - second.by_fold[metric], first)
    if not confounds.names:
        return Lead(plain, plain)
    differences = [
        confounds.skill(ours, fold.test) - confounds.skill(theirs, fold.test)
        for fold, ours, theirs in zip(first.folds, first.held_out, second.held_out, strict=True)
    ]
    return Lead(plain, _paired(pd.Series(differences), first))


def _paired(differences: pd.Series, evaluation: Evaluation) -> Estimate:
    found = estimate(differences, evaluation.folds)
    # Folds that all agree give no measure of error, and so no interval.
    return replace(found, low=np.nan, high=np.nan) if found.sd < 1e-12 else found


def compare(
    primary: Evaluation, others: Sequence[Evaluation], confounds: Confounds
) -> pd.DataFrame:
    """Each model against the primary one. In McNemar's test a subject counts once."""
    target = primary.target
    metric = target.headline
    leads = [lead(primary, other, confounds) for other in others]
    gains = [each.plain for each in leads]
    p = np.array([each.p for each in gains])
    p_adjusted = np.array([each.adjusted.p for each in leads])
    table = pd.DataFrame(
        {
            "model": [other.name for other in others],
            "primary": primary.name,
            f"{metric}_difference": [each.mean for each in gains],
            "ci_low": [each.low for each in gains],
            "ci_high": [each.high for each in gains],
            f"p_{metric}": p,
            f"p_{metric}_holm": holm(p),
            f"{metric}_difference_adjusted": [each.adjusted.mean for each in leads],
            "p_adjusted_holm": holm(p_adjusted),
        }
    )
    if not isinstance(target, Groups):
        return table
    ours, *theirs = (
        target.predicted(each.subject_scores) == target.values for each in (primary, *others)
    )
    only_ours = [(ours & ~each).sum() for each in theirs]
    only_theirs = [(~ours & each).sum() for each in theirs]
    p = np.array(list(map(mcnemar, only_ours, only_theirs)))
    return table.assign(
        only_primary_right=only_ours,
        only_model_right=only_theirs,
        p_mcnemar=p,
        p_mcnemar_holm=holm(p),
    )
