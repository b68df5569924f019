"""The classifiers of raw time series: cGCN (Wang et al. 2021) and LSTM-DG (Dvornek et al. 2019).

Both train on short clips of the training subjects' series. A subject's score is the mean of the
probabilities of their clips. The networks' layers are in `nets/`.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import MB
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.base import Fit, Fitted, Inputs, Memory, Model, Sizes, Split
from bids_ecgcn.models.clips import Stretches, nearest_neighbours
from bids_ecgcn.settings.model import NetworkSettings

if TYPE_CHECKING:
    from torch import nn

    from bids_ecgcn.models.nets.frames import FrameClassifier, FrameNetwork
    from bids_ecgcn.models.nets.training import History

# From stretches, clips and their length to each clip's probability of being from a case.
Scorer = Callable[[Stretches, Array, int], Array]

BATCH = 32  # LSTM-DG's, as is the learning rate
RATE = 1e-2


@dataclass(frozen=True, eq=False)
class TrainingClips:
    """What one split trains on."""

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
    adjusts = False
    is_network = True
    targets = (TwoGroups,)
    reads_series = True

    @property
    def lagged(self) -> bool:
        return True

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.part,)

    @abstractmethod
    def frames(self, inputs: Inputs) -> int:
        """The length of clip that the settings ask for."""

    @abstractmethod
    def learn(self, inputs: Inputs, task: TrainingClips) -> tuple[Scorer, "History"]: ...

    def fit(self, inputs: Inputs, split: Split) -> Fitted:
        return self._train(inputs, Stretches.of(inputs.cohort.series), split)[0]

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        from bids_ecgcn.models.nets.training import single_threaded

        stretches = Stretches.of(inputs.cohort.series)
        wanted = self.frames(inputs)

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
        # Clips are short enough for most volumes of each class, however unevenly censored.
        classes = (np.flatnonzero(labels == label) for label in np.unique(split.target.values))
        frames = min(
            self.frames(inputs), *(stretches.only(each).usual_length() for each in classes)
        )
        score, history = self.learn(
            inputs, TrainingClips(stretches.only(split.train), labels, frames, split.seed)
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


class CGCN(ClipModel):
    """The identification network with two classes, on the training subjects' region graph."""

    part = "cgcn"

    def frames(self, inputs: Inputs) -> int:
        return inputs.settings.clip_frames

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        volumes = max(map(len, inputs.cohort.series))
        return Memory(2 * sizes.series + network_mb(sizes.regions[0], 2, volumes, inputs.settings))

    def learn(self, inputs: Inputs, task: TrainingClips) -> tuple[Scorer, "History"]:
        from bids_ecgcn.models.nets.frames import FrameClassifier

        settings = inputs.settings
        data = task.training
        graph = nearest_neighbours(data, settings.neighbours[0])
        network = network_on(graph, 2, settings, task.seed)
        classifier = FrameClassifier(network, settings, inputs.compute.device)
        history = classifier.fit(data, task.labels, task.frames, settings.cgcn_epochs, task.seed)
        return partial(_score_cgcn, classifier), history


def network_on(graph: Array, classes: int, settings: NetworkSettings, seed: int) -> "FrameNetwork":
    """An untrained cGCN on the (region, k) neighbours of `graph`."""
    from bids_ecgcn.models.nets.cgcn import CGCNet, RegionalNet

    return (CGCNet if settings.cgcn_layers == "paper" else RegionalNet)(graph, classes, seed)


def network_mb(regions: int, classes: int, volumes: float, settings: NetworkSettings) -> float:
    """The most megabytes that a network takes in training, or in scoring a scan of `volumes`."""
    paper = settings.cgcn_layers == "paper"
    channels = 32 if paper else 16
    step_bytes = 5000 if paper else 2500  # For each frame of each region
    piece = min(settings.restart_frames or settings.clip_frames, settings.clip_frames)
    step = max(400, piece) * step_bytes  # A step has 400 frames, or one piece
    scan = volumes * (2 * 4 * channels if settings.restart_frames else step_bytes / 4)
    # The readout has a gradient, two moments and a best epoch, and all are copied to be saved.
    return regions * (max(step, scan) + 14 * 4 * channels * classes) / MB


def _score_cgcn(classifier: "FrameClassifier", data: Stretches, clips: Array, frames: int) -> Array:
    return np.exp(classifier.scores(data, [(clips, frames)])[0][:, 1]).clip(max=1)


class LstmDG(ClipModel):
    """Learns the diagnosis from a window, and the volume that follows the window."""

    part = "lstm-dg"

    def frames(self, inputs: Inputs) -> int:
        return inputs.settings.lstm_window + 1

    def learn(self, inputs: Inputs, task: TrainingClips) -> tuple[Scorer, "History"]:
        import torch

        from bids_ecgcn.models.nets.comparators import JointLstm
        from bids_ecgcn.models.nets.training import Schedule, train

        data = task.training
        device = inputs.compute.device
        tensor = partial(torch.as_tensor, device=device)
        network = JointLstm(data.values.shape[1], task.seed).to(device)

        def loss(clips: Array) -> torch.Tensor:
            values = tensor(data.cut(clips, task.frames))
            subjects = data.owners[clips]
            # A clip of one frame has no next one, and so reproduces itself.
            logits, following = network(values[: max(1, task.frames - 1)])
            generative = (following - values[-1]).square()[tensor(data.present[subjects])].mean()
            discriminative = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, tensor(task.labels[subjects], dtype=torch.float32)
            )
            return generative + inputs.settings.lstm_class_weight * discriminative

        schedule = Schedule(inputs.settings.lstm_epochs, BATCH, RATE, amsgrad=True)
        history = train(network, loss, partial(data.drawn, task.frames), schedule, task.seed)
        return partial(_score_lstm, network, device), history


def _score_lstm(
    network: "nn.Module", device: str, data: Stretches, clips: Array, frames: int
) -> Array:
    import torch

    from bids_ecgcn.models.nets.training import predict

    def probabilities(some: Array) -> torch.Tensor:
        return network(torch.as_tensor(data.cut(some, frames), device=device))[0].sigmoid()

    return predict(probabilities, clips, BATCH)
