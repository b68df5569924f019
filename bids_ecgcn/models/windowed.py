"""What the classifiers of raw series share: train on clips, and average over a subject's clips."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.base import Fit, Fitted, Model, Split
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.inputs import Inputs

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.training import History

# From stretches, clips and their length to each clip's probability of being from a case.
Scorer = Callable[[Stretches, Array, int], Array]


@dataclass(frozen=True, eq=False)
class Task:
    """One split, with the training subjects' stretches."""

    training: Stretches
    labels: Array  # (subject,): -1 for those held out
    frames: int
    seed: int


@dataclass(frozen=True, eq=False)
class _FittedOnClips:
    score: Scorer
    frames: int

    def predict(self, inputs: Inputs) -> Array:
        return self.of(Stretches.of(inputs.cohort.series))

    def of(self, stretches: Stretches) -> Array:
        """Each subject's mean over clips, which cover all stretches that are long enough."""
        lengths = np.minimum(stretches.longest(), self.frames)
        scores = np.empty(len(lengths))
        for subject, frames in enumerate(lengths.tolist()):
            clips = stretches.only(np.array([subject])).covering(frames)
            scores[subject] = self.score(stretches, clips, frames).mean(dtype=float)
        return scores


@dataclass(frozen=True)
class ClipModel(Model):
    """A network that trains on clips of `frames`, or of fewer where censoring requires it."""

    part: ClassVar[str]
    adjusts, is_network = False, True
    targets = (TwoGroups,)

    @property
    def lagged(self) -> bool:
        return True

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.part,)

    @abstractmethod
    def frames(self, inputs: Inputs) -> int: ...

    @abstractmethod
    def learn(self, inputs: Inputs, task: Task) -> tuple[Scorer, "History"]: ...

    def fit(self, inputs: Inputs, split: Split) -> Fitted:
        return self._train(inputs, Stretches.of(inputs.cohort.series), split)[0]

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        from bids_ecgcn.models.nets.runtime import single_threaded

        stretches, wanted = Stretches.of(inputs.cohort.series), self.frames(inputs)

        def fit(split: Split) -> Fit:
            fitted, history = self._train(inputs, stretches, split)
            start = time.perf_counter()
            return Fit(
                fitted.of(stretches),
                {"frames": fitted.frames},
                _notes(fitted.frames, wanted, stretches),
                losses=history.losses,
                train_seconds=history.seconds,
                test_seconds=time.perf_counter() - start,
            )

        with single_threaded():
            return inputs.compute.map(fit, splits, f"Training {self.part}", portable=True)

    def _train(
        self, inputs: Inputs, stretches: Stretches, split: Split
    ) -> tuple[_FittedOnClips, "History"]:
        labels = np.full(len(inputs), -1)
        labels[split.train] = split.target.values
        # Most of each class trains, however unevenly they are censored.
        classes = (np.flatnonzero(labels == label) for label in np.unique(split.target.values))
        frames = min(
            self.frames(inputs), *(stretches.only(each).usual_length() for each in classes)
        )
        score, history = self.learn(
            inputs, Task(stretches.only(split.train), labels, frames, split.seed)
        )
        return _FittedOnClips(score, frames), history


def _notes(frames: int, wanted: int, stretches: Stretches) -> tuple[str, ...]:
    notes = []
    if frames < wanted:
        notes.append(f"Gap-free stretches are short, so clips have fewer than {wanted} frames.")
    if stretches.longest().min() < frames:
        notes.append(
            "Subjects with no gap-free stretch as long as a clip took no part in training, "
            "and were scored on their longest stretch."
        )
    return tuple(notes)
