"""Standard layers whose first weights come from a given generator, never from torch's own."""

import torch
from torch import Generator, nn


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
