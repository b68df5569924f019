"""LSTM-DG as a classifier of regional series."""

from functools import partial
from typing import TYPE_CHECKING

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.windowed import ClipModel, Scorer, Task

if TYPE_CHECKING:
    from torch import nn

    from bids_ecgcn.models.nets.training import History

BATCH, RATE = 32, 1e-2


class LstmDG(ClipModel):
    """Learns the diagnosis from a window, and the volume that follows the window."""

    part = "lstm-dg"

    def frames(self, inputs: Inputs) -> int:
        return inputs.settings.lstm_window + 1

    def learn(self, inputs: Inputs, task: Task) -> tuple[Scorer, "History"]:
        import torch

        from bids_ecgcn.models.nets.lstm_dg import JointLstm
        from bids_ecgcn.models.nets.training import Schedule, train

        data, device = task.training, inputs.compute.device
        tensor = partial(torch.as_tensor, device=device)
        network = JointLstm(data.values.shape[1], task.seed).to(device)

        def loss(clips: Array) -> torch.Tensor:
            values, subjects = tensor(data.cut(clips, task.frames)), data.owners[clips]
            # A clip of one frame has no next one, and so reproduces itself.
            logits, following = network(values[: max(1, task.frames - 1)])
            generative = (following - values[-1]).square()[tensor(data.present[subjects])].mean()
            discriminative = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, tensor(task.labels[subjects], dtype=torch.float32)
            )
            return generative + inputs.settings.lstm_class_weight * discriminative

        schedule = Schedule(inputs.settings.lstm_epochs, BATCH, RATE, amsgrad=True)
        history = train(network, loss, partial(data.drawn, task.frames), schedule, task.seed)
        return partial(_score, network, device), history


def _score(network: "nn.Module", device: str, data: Stretches, clips: Array, frames: int) -> Array:
    import torch

    from bids_ecgcn.models.nets.training import predict

    def probabilities(some: Array) -> torch.Tensor:
        return network(torch.as_tensor(data.cut(some, frames), device=device))[0].sigmoid()

    return predict(probabilities, clips, BATCH)
