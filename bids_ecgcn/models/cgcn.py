"""cGCN as a diagnostic classifier of regional series."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Fit, Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.region_graph import nearest_neighbours
from bids_ecgcn.models.windowed import Scorer, Task, fit_on_clips

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.training import History


@dataclass(frozen=True)
class CGCN:
    """The identification network with two classes, on the training subjects' region graph."""

    measure = None
    transductive = False

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        frames = inputs.settings.clip_frames
        return fit_on_clips(inputs, splits, "cGCN", frames, partial(_learn, inputs))


def _learn(inputs: Inputs, task: Task) -> tuple[Scorer, "History"]:
    from bids_ecgcn.models.nets.cgcn import CGCNet
    from bids_ecgcn.models.nets.frame_learning import FrameClassifier

    settings, data = inputs.settings, task.training
    graph = nearest_neighbours(data, settings.neighbours[0])
    classifier = FrameClassifier(CGCNet(graph, 2, task.seed), inputs.compute.device)

    def score(clips: Array, frames: int) -> Array:
        return np.exp(classifier.scores(data, clips, frames)[:, 1]).clip(max=1)

    epochs = settings.cgcn_epochs
    return score, classifier.fit(data, task.labels, task.frames, epochs, settings, task.seed)
