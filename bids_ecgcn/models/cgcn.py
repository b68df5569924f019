"""cGCN as a diagnostic classifier of regional series."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import MB, Memory, Sizes
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.region_graph import nearest_neighbours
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
        return Memory(2 * sizes.series + training_step_mb(sizes.regions[0], self.frames(inputs)))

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


def training_step_mb(regions: int, clip_frames: int) -> float:
    """A step has 400 frames, or one clip."""
    return regions * max(400, clip_frames) * 5000 / MB


def _score(classifier: "FrameClassifier", data: Stretches, clips: Array, frames: int) -> Array:
    return np.exp(classifier.scores(data, [(clips, frames)])[0][:, 1]).clip(max=1)
