"""LSTM-DG as a classifier of regional series."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Fit, Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.windowed import Scorer, Task, fit_on_clips

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.training import History

BATCH, RATE = 32, 1e-2


@dataclass(frozen=True)
class LstmDG:
    """Learns the diagnosis from a window, and the volume that follows the window."""

    measure = None
    transductive = False

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        frames = inputs.settings.lstm_window + 1
        return fit_on_clips(inputs, splits, "LSTM-DG", frames, partial(_learn, inputs))


def _learn(inputs: Inputs, task: Task) -> tuple[Scorer, "History"]:
    import torch

    from bids_ecgcn.models.nets.lstm_dg import JointLstm
    from bids_ecgcn.models.nets.training import Schedule, predict, train

    data, tensor = task.training, partial(torch.as_tensor, device=inputs.compute.device)
    network = JointLstm(data.values.shape[1], task.seed).to(inputs.compute.device)

    def loss(clips: Array) -> torch.Tensor:
        values, subjects = tensor(data.cut(clips, task.frames)), data.owners[clips]
        # A clip of one frame has no next one, and so reproduces itself.
        logits, following = network(values[: max(1, task.frames - 1)])
        generative = (following - values[-1]).square()[tensor(data.present[subjects])].mean()
        discriminative = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, tensor(task.labels[subjects], dtype=torch.float32)
        )
        return generative + inputs.settings.lstm_class_weight * discriminative

    def score(clips: Array, frames: int) -> Array:
        return predict(
            lambda some: network(tensor(data.cut(some, frames)))[0].sigmoid(), clips, BATCH
        )

    schedule = Schedule(inputs.settings.lstm_epochs, BATCH, RATE, amsgrad=True)
    return score, train(network, loss, partial(data.drawn, task.frames), schedule, task.seed)
