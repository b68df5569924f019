"""The one verdict on each model, and the comparison of two models.

A model is shown to work if the interval of its headline metric lies above chance (`metrics.py`),
its scores pass the score test given the confounds (`confounds.py`), and no permutation test
contradicts them (`permutation.py`).

Two models are compared on the same folds, by Nadeau and Bengio's corrected t of their paired
differences, and by McNemar's exact test. Holm's correction allows for several comparisons. Two
fixed models are compared on the same people, by DeLong's paired test.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation.confounds import Adjusted, Confounds
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.metrics import LEVEL, Estimate, difference, estimate, t_test
from bids_ecgcn.evaluation.permutation import PermutationTest

JACKKNIFE_GROUPS = 50


class Finding(StrEnum):
    SHOWN = "shown"  # The score goes with the target among people who are alike in the confounds
    CONFOUNDED = "confounded"  # The design leaves no way to tell
    NOT_SHOWN = "not shown"


@dataclass(frozen=True)
class Lead:
    """One model's headline metric minus another's, paired by fold."""

    plain: Estimate = field(default_factory=Estimate)  # Over everyone
    adjusted: Estimate = field(default_factory=Estimate)  # Adjusted for the confounds

    @property
    def significant(self) -> bool:
        """A model can lead only by knowing the site better, so both differences must be clear."""
        return all(each.mean > 0 and each.p < 1 - LEVEL for each in (self.plain, self.adjusted))


@dataclass(frozen=True)
class Verdict:
    """A finding, with all that it rests on."""

    finding: Finding
    alike_in: tuple[str, ...]  # The confounds that are known, and vary
    confounded_by: tuple[str, ...]
    headline: Estimate  # The target's metric, over everyone
    adjusted: Adjusted  # The same among people who are alike
    p_permutation: float
    over_demographics: Lead  # NaN where no such baseline applies
    over_features: Lead | None  # None without --features
    people_checked: bool  # Whether any confound describes the people, and not the acquisition
    may_be_training: bool = False  # Not shown, only because these may be the people of training

    @property
    def shown(self) -> bool:
        return self.finding is Finding.SHOWN

    def beats(self, baseline: Lead) -> bool | None:
        """Whether the model is shown and leads the baseline; None if they were not compared.

        In matched groups a baseline scores below chance, so a lead alone proves nothing.
        """
        return None if np.isnan(baseline.plain.p) else self.shown and baseline.significant

    @property
    def explainable(self) -> bool:
        """Whether what the model found in the connections may be reported."""
        return self.shown and (not self.over_features or bool(self.beats(self.over_features)))


def judge(
    evaluation: Evaluation,
    confounds: Confounds,
    null: PermutationTest | None = None,
    demographics: Evaluation | None = None,
    features: Evaluation | None = None,
) -> Verdict:
    """The verdict on a cross-validated model.

    A `null` of another model, such as its linear path, is reported but cannot overrule it.
    `demographics` and `features` are the baselines without connectivity, on the same folds.
    """
    adjusted = Adjusted()
    if evaluation.model.uses_imaging and not confounds.culprits:
        adjusted = confounds.test(evaluation.subject_scores)

    def lead_over(baseline: Evaluation | None) -> Lead:
        if baseline is None or baseline.model == evaluation.model:
            return Lead()
        return lead(evaluation, baseline, confounds)

    own_null = null if null and null.model == evaluation.name else None
    return Verdict(
        _finding(evaluation.headline, adjusted, confounds, own_null),
        tuple(confounds.names),
        tuple(confounds.culprits),
        evaluation.headline,
        adjusted,
        null.p if null else np.nan,
        lead_over(demographics),
        lead_over(features) if features else None,
        confounds.people_checked,
    )


def judge_fixed(
    scores: Array,
    headline: Estimate,
    confounds: Confounds,
    inflation: float = 1,
    too_good: bool = False,
) -> Verdict:
    """The verdict on one score for each person.

    `inflation` multiplies the variance: 1 suits a model that was trained on other people.
    A result is `too_good` if nothing tells it from a test on the people of training.
    """
    adjusted = Adjusted() if confounds.culprits else confounds.test(scores, inflation=inflation)
    finding = _finding(headline, adjusted, confounds)
    alike_in = tuple(confounds.names)
    culprits = tuple(confounds.culprits)
    verdict = Verdict(
        finding,
        alike_in,
        culprits,
        headline,
        adjusted,
        np.nan,
        Lead(),
        None,
        confounds.people_checked,
    )
    if verdict.shown and too_good:
        return replace(verdict, finding=Finding.NOT_SHOWN, may_be_training=True)
    return verdict


def lead(first: Evaluation, second: Evaluation, confounds: Confounds) -> Lead:
    """By how much `first` does better than `second`, which had the same folds."""
    metric = first.target.headline
    plain = _paired(first.by_fold[metric] - second.by_fold[metric], first)
    if not confounds.names:
        return Lead(plain, plain)
    differences = [
        confounds.performance(ours, fold.test) - confounds.performance(theirs, fold.test)
        for fold, ours, theirs in zip(first.folds, first.held_out, second.held_out, strict=True)
    ]
    return Lead(plain, _paired(pd.Series(differences), first))


def lead_fixed(first: Array, second: Array, confounds: Confounds) -> Lead:
    """By how much the `first` scores do better, where both models were trained on other people.

    The adjusted difference gets its error from a jackknife that deletes groups of families.
    """
    plain = difference(first, second, confounds.target, confounds.groups)
    if not confounds.names:
        return Lead(plain, plain)

    def adjusted(kept: Array) -> float:
        rows = np.flatnonzero(kept)
        return confounds.performance(first[rows], rows) - confounds.performance(second[rows], rows)

    groups = pd.factorize(confounds.groups)[0] % JACKKNIFE_GROUPS
    without = [adjusted(groups != each) for each in np.unique(groups)]
    freedom = len(without) - 1
    return Lead(plain, t_test(adjusted(groups >= 0), np.sqrt(freedom * np.var(without)), freedom))


def compare(
    primary: Evaluation, others: Sequence[Evaluation], confounds: Confounds
) -> pd.DataFrame:
    """Each cross-validated model against the primary one."""
    leads = {other.name: lead(primary, other, confounds) for other in others}
    scores = {each.name: each.subject_scores for each in (primary, *others)}
    return comparison_table(primary.name, leads, scores, primary.target)


def comparison_table(
    primary: str, leads: Mapping[str, Lead], scores: Mapping[str, Array], target: Target
) -> pd.DataFrame:
    """comparisons.tsv, from each model's `scores`. In McNemar's test a subject counts once."""
    metric = target.headline
    gains = [each.plain for each in leads.values()]
    p = np.array([each.p for each in gains])
    p_adjusted = np.array([each.adjusted.p for each in leads.values()])
    table = pd.DataFrame(
        {
            "model": list(leads),
            "primary": primary,
            f"{metric}_difference": [each.mean for each in gains],
            "ci_low": [each.low for each in gains],
            "ci_high": [each.high for each in gains],
            f"p_{metric}": p,
            f"p_{metric}_holm": holm(p),
            f"{metric}_difference_adjusted": [each.adjusted.mean for each in leads.values()],
            "p_adjusted_holm": holm(p_adjusted),
        }
    )
    if not isinstance(target, Groups):
        return table
    ours = target.predicted(scores[primary]) == target.values
    theirs = [target.predicted(scores[name]) == target.values for name in leads]
    only_ours = [(ours & ~each).sum() for each in theirs]
    only_theirs = [(~ours & each).sum() for each in theirs]
    p = np.array(list(map(mcnemar, only_ours, only_theirs)))
    return table.assign(
        only_primary_right=only_ours,
        only_model_right=only_theirs,
        p_mcnemar=p,
        p_mcnemar_holm=holm(p),
    )


def mcnemar(first_only: int, second_only: int) -> float:
    """McNemar's exact two-sided p, from the subjects whom only one of two models got right."""
    smaller = min(first_only, second_only)
    total = first_only + second_only
    return min(1.0, 2 * stats.binom.cdf(smaller, total, 0.5))


def holm(p: Array) -> Array:
    """Holm's step-down adjustment of the p-values that are not NaN."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _paired(differences: pd.Series, evaluation: Evaluation) -> Estimate:
    found = estimate(differences, evaluation.folds)
    # Folds that all agree give no measure of error, and so no interval.
    return replace(found, low=np.nan, high=np.nan) if found.sd < 1e-12 else found


def _finding(
    headline: Estimate,
    adjusted: Adjusted,
    confounds: Confounds,
    null: PermutationTest | None = None,
) -> Finding:
    if confounds.culprits:
        return Finding.CONFOUNDED
    above_chance = headline.low > confounds.target.chance_level
    # A significant permutation test is not needed, but a failed one overrules.
    shown = above_chance and adjusted.p < 1 - LEVEL and not (null and null.contradicts)
    return Finding.SHOWN if shown else Finding.NOT_SHOWN
