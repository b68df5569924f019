"""cGCN as a diagnostic classifier of regional series."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.region_graph import nearest_neighbours
from bids_ecgcn.models.sizes import MB, Memory, Sizes
from bids_ecgcn.models.windowed import ClipModel, Scorer, Task
from bids_ecgcn.settings.networks import NetworkSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier
    from bids_ecgcn.models.nets.frame_network import FrameNetwork
    from bids_ecgcn.models.nets.training import History


class CGCN(ClipModel):
    """The identification network with two classes, on the training subjects' region graph."""

    part = "cgcn"

    def frames(self, inputs: Inputs) -> int:
        return inputs.settings.clip_frames

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        volumes = max(map(len, inputs.cohort.series))
        return Memory(2 * sizes.series + network_mb(sizes.regions[0], 2, volumes, inputs.settings))

    def learn(self, inputs: Inputs, task: Task) -> tuple[Scorer, "History"]:
        from bids_ecgcn.models.nets.frame_learning import FrameClassifier

        settings, data = inputs.settings, task.training
        graph = nearest_neighbours(data, settings.neighbours[0])
        network = network_on(graph, 2, settings, task.seed)
        classifier = FrameClassifier(network, settings, inputs.compute.device)
        history = classifier.fit(data, task.labels, task.frames, settings.cgcn_epochs, task.seed)
        return partial(_score, classifier), history


def network_on(graph: Array, classes: int, settings: NetworkSettings, seed: int) -> "FrameNetwork":
    from bids_ecgcn.models.nets.cgcn import CGCNet
    from bids_ecgcn.models.nets.regional import RegionalNet

    return (CGCNet if settings.cgcn_layers == "paper" else RegionalNet)(graph, classes, seed)


def network_mb(regions: int, classes: int, volumes: float, settings: NetworkSettings) -> float:
    """The most that a network takes in training, or in scoring a scan of `volumes`."""
    channels, step_bytes = (32, 5000) if settings.cgcn_layers == "paper" else (16, 2500)
    piece = min(settings.restart_frames or settings.clip_frames, settings.clip_frames)
    step = max(400, piece) * step_bytes  # A step has 400 frames, or one piece
    scan = volumes * (2 * 4 * channels if settings.restart_frames else step_bytes / 4)
    # The readout has a gradient, two moments and a best epoch, and all are copied to be saved.
    return regions * (max(step, scan) + 14 * 4 * channels * classes) / MB


def _score(classifier: "FrameClassifier", data: Stretches, clips: Array, frames: int) -> Array:
    return np.exp(classifier.scores(data, [(clips, frames)])[0][:, 1]).clip(max=1)
