"""The tables of an identification: accuracy, confusions and best matches."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.identification.trial import Outcome, Trial
from bids_ecgcn.core.data import Array
from bids_ecgcn.evaluation.metrics import wilson


def accuracy(trial: Trial, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """A row for each model, k and clip length."""
    across = np.array([person.across_sessions for person in trial.repeats.people])
    rows = []
    for outcome in outcomes:
        for frames, (truth, named) in ((n, pairs.T) for n, pairs in outcome.named.items()):
            clips = np.bincount(truth, minlength=len(across))
            right = np.bincount(truth[truth == named], minlength=len(across))
            tested = clips > 0
            low, high = interval(right[tested], clips[tested])
            rows.append(
                _named(outcome)
                | {
                    "frames": frames,
                    "accuracy": _share(right.sum(), clips.sum()),
                    "clips": clips.sum(),
                    "people": tested.sum(),
                    "ci_low": low,
                    "ci_high": high,
                    "balanced_accuracy": _share(
                        (right[tested] / clips[tested]).sum(), tested.sum()
                    ),
                    "accuracy_across_sessions": _share(right[across].sum(), clips[across].sum()),
                    "chance": 1 / len(across),
                }
            )
    return pd.DataFrame(rows)


def interval(right: Array, clips: Array) -> tuple[float, float]:
    """A 95% interval of the pooled accuracy, from each person's counts.

    One person's clips are not independent. So this is Wilson's interval at the effective number
    of clips, which the spread between people gives: at least one a person, and at most all.
    """
    people, total = len(clips), clips.sum()
    if not people:
        return np.nan, np.nan
    share, size = right.sum() / total, float(people)
    if people > 1 and 0 < share < 1:
        variance = np.square(right - share * clips).sum() / total**2 * people / (people - 1)
        size = max(people, share * (1 - share) / max(variance, share * (1 - share) / total))
    low, high = wilson(share, size)
    return max(0, low), min(1, high)


def confusion(trial: Trial, outcome: Outcome) -> Array:
    """(true, named) counts of whole test scans."""
    counts = np.zeros((len(trial.ids), len(trial.ids)), int)
    np.add.at(counts, (trial.truth, outcome.whole.argmax(axis=1)), 1)
    return counts


def clip_confusions(trial: Trial, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """The cells of every model's and length's confusion matrix that are not zero."""
    ids, parts = trial.ids, []
    for outcome in outcomes:
        for frames, pairs in outcome.named.items():
            cells, clips = np.unique(pairs, axis=0, return_counts=True)
            columns = {"participant_id": ids[cells[:, 0]], "named": ids[cells[:, 1]]}
            parts.append(
                pd.DataFrame(_named(outcome) | {"frames": frames, **columns, "clips": clips})
            )
    return pd.concat(parts, ignore_index=True)


def matches(trial: Trial, outcome: Outcome) -> pd.DataFrame:
    """Whom each whole test scan resembles most, and by how much its owner leads the rest."""
    scans, scores = np.arange(len(trial.scans)), outcome.whole
    own, others = scores[scans, trial.truth], scores.copy()
    others[scans, trial.truth] = -np.inf
    return pd.DataFrame(
        _named(outcome)
        | {
            "scan": [scan.name for scan in trial.scans],
            "participant_id": trial.ids[trial.truth],
            "looks_like": trial.ids[scores.argmax(axis=1)],
            "own_rank": 1 + (others > own[:, None]).sum(axis=1),
            "margin": own - others.max(axis=1),
            "volumes": [len(each.values) for each in trial.stretches],
            "mean_fd": np.array([scan.mean_fd for scan in trial.scans], float),
        }
    )


def training(outcomes: Sequence[Outcome]) -> dict[str, pd.DataFrame]:
    """The table of the networks' losses by epoch, if any network ran."""
    parts = [
        pd.DataFrame(
            _named(outcome)
            | {"epoch": np.arange(len(losses)) + 1, "loss": losses[:, 0], "held_back": losses[:, 1]}
        )
        for outcome in outcomes
        if (losses := outcome.trained.losses) is not None
    ]
    return {"training": pd.concat(parts, ignore_index=True)} if parts else {}


def _named(outcome: Outcome) -> dict[str, object]:
    return {"model": outcome.method.name, "k": outcome.method.k or np.nan}


def _share(part: float, whole: float) -> float:
    return part / whole if whole else np.nan
