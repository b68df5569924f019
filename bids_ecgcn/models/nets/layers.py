"""Standard layers whose first weights come from a given generator, never from torch's own."""

import torch
from torch import Generator, Tensor, nn

from bids_ecgcn.models.nets.runtime import Dropout

READOUT_DROPOUT, READOUT_GAIN = 0.5, 3.0
RECTIFIED_MEAN = 0.4  # Of ReLU of a standard normal variable


def uniform(shape: tuple[int, ...], fan: float, generator: Generator) -> nn.Parameter:
    """Weights of variance 1 / `fan`."""
    bound = (3 / fan) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=generator))


def dense(inputs: int, outputs: int, generator: Generator) -> nn.Linear:
    """Glorot-uniform weights and a zero bias, as in Keras."""
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight = uniform((outputs, inputs), (inputs + outputs) / 2, generator)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def lstm(inputs: int, units: int, generator: Generator) -> nn.LSTM:
    """Over (time, sequence, channel). Orthogonal recurrence and a forget bias of 1, as in Keras."""
    layer = nn.LSTM(inputs, units, device="meta")
    recurrent = nn.init.orthogonal_(torch.empty(4 * units, units), generator=generator)
    layer.weight_ih_l0 = uniform((4 * units, inputs), (inputs + 4 * units) / 2, generator)
    layer.weight_hh_l0 = nn.Parameter(recurrent)
    layer.bias_ih_l0 = nn.Parameter(torch.tensor([0.0, 1, 0, 0]).repeat_interleave(units))
    layer.bias_hh_l0 = nn.Parameter(torch.zeros(4 * units), requires_grad=False)
    return layer


class Readout(nn.Module):
    """Batch norm, ReLU, dropout, and a dense softmax over all regions of a frame."""

    def __init__(
        self, regions: int, channels: int, classes: int, generator: Generator, seed: int
    ) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels, eps=1e-3)
        self.head = dense(regions * channels, classes, generator)
        self.dropout = Dropout(READOUT_DROPOUT, seed)

    def forward(self, values: Tensor) -> Tensor:
        """(frame, clip, region, channel) to (frame, clip, class) log-probabilities."""
        features = self.norm(values.flatten(0, 2)).relu_().view(*values.shape[:2], -1)
        if self.training:
            features = self.dropout(features)
        # The same affine map, of centred and scaled inputs. Otherwise one step of Adam on thousands
        # of positive inputs swamps the logits, at any rate that the other layers can learn from.
        weight = self.head.weight * (READOUT_GAIN / self.head.in_features**0.5)
        bias = self.head.bias - RECTIFIED_MEAN * weight.sum(dim=1)
        return nn.functional.linear(features, weight, bias).log_softmax(dim=2)
