"""Test scans that are clearly someone else's, as against those that someone else won narrowly."""

import numpy as np
import pandas as pd
from scipy.stats import t as student

from bids_ecgcn.analyses.identification import tables
from bids_ecgcn.analyses.identification.trial import Outcome, Trial
from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Matcher

# A wrong label trails the true owner by about the usual lead, and a poor scan by a small part.
LEAST_SHORTFALL = 1 / 3
PARTS, ALPHA = 20, 0.05
ONE_TO_ONE = 0.9  # Guessing would name under two thirds of the people


def suspects(trial: Trial, judge: Outcome) -> pd.DataFrame:
    """The rows of `matches` whose label is in real doubt, the clearest first."""
    matched, named = tables.matches(trial, judge).drop(columns=["k"]), judge.whole.argmax(axis=1)
    pairs = list(zip(trial.truth.tolist(), named.tolist(), strict=True))
    wrong = named != trial.truth
    clear = matched["margin"].to_numpy() < -LEAST_SHORTFALL * usual_lead(judge.whole)
    clear &= can_judge(trial, judge)
    for scan in np.flatnonzero(clear):
        clear[scan] = _throughout(judge.trained.matcher, trial.stretches[scan], *pairs[scan])
    mistaken, proven = set(pairs), {pairs[scan] for scan in np.flatnonzero(clear)}
    other_half_of_a_swap = np.array([pair[::-1] in proven for pair in pairs])
    found = matched.assign(
        mutual=[pair[::-1] in mistaken for pair in pairs],
        training_confirmed=np.isin(trial.truth, trial.truth[~wrong]),
    )
    return found[clear | other_half_of_a_swap].sort_values(
        "margin", kind="stable", ignore_index=True
    )


def can_judge(trial: Trial, judge: Outcome) -> bool:
    """Whether most scans match their label or, as when labels have slipped, one person each."""
    named = judge.whole.argmax(axis=1)
    one_each = named[np.unique(trial.truth, return_index=True)[1]]
    distinct = len(np.unique(one_each)) / len(one_each)
    return bool(np.mean(named == trial.truth) >= 0.5 or distinct >= ONE_TO_ONE)


def usual_lead(scores: Array) -> float:
    """By how much a scan's best match usually leads the middle of the rest. No label is read."""
    ordered = np.sort(scores, axis=1)
    return float(np.median(ordered[:, -1] - np.median(ordered[:, :-1], axis=1)))


def _throughout(matcher: Matcher, scan: Stretches, own: int, other: int) -> bool:
    """Whether the other person wins over the scan's parts, allowing for being the best of many."""
    frames = min(scan.usual_length(), max(1, len(scan.values) // PARTS))
    (scores,) = matcher.clips(scan, [frames])
    gains, rivals = scores[:, other] - scores[:, own], scores.shape[1] - 1
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > student.isf(ALPHA / rivals, len(gains) - 1) * error)
