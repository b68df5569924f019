"""What the classifiers of raw series share: train on clips, and average over a subject's clips."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Fit, Split
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.inputs import Inputs

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.training import History


@dataclass(frozen=True, eq=False)
class Task:
    """One split, with the training subjects' stretches."""

    training: Stretches
    labels: Array  # (subject,): -1 for those held out
    frames: int
    seed: int


# From clips and their length to each one's probability of being from a case.
Scorer = Callable[[Array, int], Array]


def fit_on_clips(
    inputs: Inputs,
    splits: Sequence[Split],
    name: str,
    frames: int,
    learn: Callable[[Task], tuple[Scorer, "History"]],
) -> list[Fit]:
    """Train a network per split, on clips of `frames`, or fewer where censoring requires it."""
    from bids_ecgcn.models.nets.runtime import single_threaded

    inputs.require_adjacency(name)
    stretches = Stretches.of(inputs.cohort.series)
    longest = stretches.longest()

    def fit(split: Split) -> Fit:
        labels = np.full(len(inputs), -1)
        labels[split.train] = split.labels
        # Most of each class trains, however unevenly they are censored.
        classes = (split.train[split.labels == label] for label in np.unique(split.labels))
        length = min(frames, *(stretches.only(each).usual_length() for each in classes))
        score, history = learn(Task(stretches.only(split.train), labels, length, split.seed))
        start = time.perf_counter()
        scores = _mean_scores(stretches, np.minimum(longest, length), score)
        notes = []
        if length < frames:
            notes.append(f"Gap-free stretches are short, so clips have fewer than {frames} frames.")
        if longest.min() < length:
            notes.append(
                "Subjects with no gap-free stretch as long as a clip took no part in training, "
                "and were scored on their longest stretch."
            )
        return Fit(
            scores,
            {"frames": length},
            tuple(notes),
            losses=history.losses,
            train_seconds=history.seconds,
            test_seconds=time.perf_counter() - start,
        )

    with single_threaded():
        return inputs.compute.map(fit, splits, f"Training {name}", portable=True)


def _mean_scores(stretches: Stretches, lengths: Array, score: Scorer) -> Array:
    """Each subject's mean over clips of their own length, which cover all that is long enough."""
    scores = np.empty(len(lengths))
    for subject, frames in enumerate(lengths.tolist()):
        clips = stretches.only(np.array([subject])).covering(frames)
        scores[subject] = score(clips, frames).mean(dtype=float)
    return scores
