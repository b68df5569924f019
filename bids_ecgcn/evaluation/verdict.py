"""The one verdict on each model, which every file, page and message then repeats."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.evaluation.comparisons import Lead, lead
from bids_ecgcn.evaluation.confounds import Adjusted, Confounds
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.metrics import LEVEL, Estimate
from bids_ecgcn.evaluation.permutation import Null


class Finding(StrEnum):
    SHOWN = "shown"  # The score goes with the target among people who are alike in the confounds
    CONFOUNDED = "confounded"  # The design leaves no way to tell
    NOT_SHOWN = "not shown"


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    alike_in: tuple[str, ...]  # The confounds that are known, and vary
    confounded_by: tuple[str, ...]
    headline: Estimate  # The target's metric, over everyone
    adjusted: Adjusted  # The same among people who are alike
    p_permutation: float
    over_demographics: Lead  # NaN where no such baseline applies
    over_features: Lead | None  # None without --features
    may_be_training: bool = False  # Not shown, only because these may be the people of training

    @property
    def shown(self) -> bool:
        return self.finding is Finding.SHOWN

    def beats(self, baseline: Lead) -> bool | None:
        """In matched groups a baseline scores below chance, so a lead alone proves nothing."""
        return None if np.isnan(baseline.plain.p) else self.shown and baseline.significant

    @property
    def explainable(self) -> bool:
        """Whether what the model found in the connections may be reported."""
        return self.shown and (not self.over_features or bool(self.beats(self.over_features)))


def judge(
    evaluation: Evaluation,
    confounds: Confounds,
    null: Null | None = None,
    demographics: Evaluation | None = None,
    features: Evaluation | None = None,
) -> Verdict:
    """`demographics` and `features` are the baselines without connectivity, on the same folds."""
    adjusted = Adjusted()
    if evaluation.model.uses_imaging and not confounds.culprits:
        adjusted = confounds.test(evaluation.subject_scores)

    def lead_over(baseline: Evaluation | None) -> Lead:
        applies = baseline is not None and baseline.model != evaluation.model
        return lead(evaluation, baseline, confounds) if baseline and applies else Lead()

    return Verdict(
        _finding(evaluation.headline, adjusted, confounds, null),
        tuple(confounds.names),
        tuple(confounds.culprits),
        evaluation.headline,
        adjusted,
        null.p if null else np.nan,
        lead_over(demographics),
        lead_over(features) if features else None,
    )


def judge_fixed(
    scores: Array, headline: Estimate, confounds: Confounds, too_good: bool = False
) -> Verdict:
    """The same verdict on a model that was trained on other people, so that no folds share data.

    A result is `too_good` if nothing tells it from a test on the people of training.
    """
    adjusted = Adjusted() if confounds.culprits else confounds.test(scores, inflation=1)
    finding = _finding(headline, adjusted, confounds)
    alike_in, culprits = tuple(confounds.names), tuple(confounds.culprits)
    verdict = Verdict(finding, alike_in, culprits, headline, adjusted, np.nan, Lead(), None)
    if verdict.shown and too_good:
        return replace(verdict, finding=Finding.NOT_SHOWN, may_be_training=True)
    return verdict


def _finding(
    headline: Estimate, adjusted: Adjusted, confounds: Confounds, null: Null | None = None
) -> Finding:
    if confounds.culprits:
        return Finding.CONFOUNDED
    above_chance = headline.low > confounds.target.chance_level
    # A significant permutation test is not needed, but a failed one overrules.
    shown = above_chance and adjusted.p < 1 - LEVEL and not (null and null.contradicts)
    return Finding.SHOWN if shown else Finding.NOT_SHOWN
