"""Is one model better than another, than chance, or than demographics?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.metrics import LEVEL, THRESHOLD, Estimate, estimate
from bids_ecgcn.evaluation.permutation import Null
from bids_ecgcn.models.demographics import NOTHING_KNOWN, Demographics
from bids_ecgcn.models.inputs import Inputs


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


def auc_difference(first: Evaluation, second: Evaluation) -> Estimate:
    """The first's AUC minus the second's, paired by fold."""
    gain = estimate(first.by_fold["auc"] - second.by_fold["auc"], first.folds)
    # Folds that all agree give no measure of error, and so no interval.
    return replace(gain, low=np.nan, high=np.nan) if gain.sd < 1e-12 else gain


def compare(primary: Evaluation, others: Sequence[Evaluation]) -> pd.DataFrame:
    """Each model against the primary one. In McNemar's test a subject counts once."""

    def right(evaluation: Evaluation) -> Array:
        return (evaluation.subject_scores > THRESHOLD) == evaluation.labels

    rows = []
    for other in others:
        gain = auc_difference(primary, other)
        counts = (right(primary) & ~right(other)).sum(), (~right(primary) & right(other)).sum()
        rows.append(
            (
                other.name,
                primary.name,
                gain.mean,
                gain.low,
                gain.high,
                gain.p,
                *counts,
                mcnemar(*counts),
            )
        )
    columns = ["model", "primary", "auc_difference", "ci_low", "ci_high", "p_auc"]
    columns += ["only_primary_right", "only_model_right", "p_mcnemar"]
    table = pd.DataFrame(rows, columns=columns)
    for test in ("p_auc", "p_mcnemar"):
        place = table.columns.get_loc(test) + 1
        table.insert(place, f"{test}_holm", holm(table[test].to_numpy(float)))
    return table


def judge(
    evaluations: Sequence[Evaluation], nulls: Mapping[str, Null], inputs: Inputs
) -> dict[str, pd.DataFrame]:
    """Whether imaging beats demographics is stated even when that model was not asked for."""
    primary, model = evaluations[0], Demographics()
    asked = next((each for each in evaluations if each.model == model), None)
    baseline = asked or evaluate("demographics", model, inputs, primary.folds, primary.labels)
    informed = any(NOTHING_KNOWN not in fit.notes for fit in baseline.fits)
    return {
        "comparisons": compare(primary, evaluations[1:]),
        "verdicts": verdicts(evaluations, baseline if informed else None, nulls),
    }


def verdicts(
    evaluations: Sequence[Evaluation],
    demographics: Evaluation | None,
    nulls: Mapping[str, Null],
) -> pd.DataFrame:
    """Whether each model beats chance and demographics; the latter is NaN when none are known.

    In well-matched groups demographics score below chance, so beating them needs beating chance.
    """
    rows = []
    for each in evaluations:
        area = each.metrics.set_index("metric").loc["auc"]
        null = nulls.get(each.name)
        # A significant permutation test is not needed, but a failed one overrules.
        beats_chance = area["ci_low"] > 0.5 and not (null and null.contradicts)
        gain = Estimate()
        if demographics and each.model != demographics.model:
            gain = auc_difference(each, demographics)
        rows.append(
            {
                "model": each.name,
                "inference": each.inference,
                "auc": area["mean"],
                "ci_low": area["ci_low"],
                "ci_high": area["ci_high"],
                "p_permutation": null.p if null else np.nan,
                "beats_chance": beats_chance,
                "auc_over_demographics": gain.mean,
                "p_over_demographics": gain.p,
                "beats_demographics": None
                if np.isnan(gain.p)
                else beats_chance and gain.mean > 0 and gain.p < 1 - LEVEL,
            }
        )
    return pd.DataFrame(rows).astype({"beats_chance": bool, "beats_demographics": "boolean"})
