"""Minibatch training and batched prediction, for every network that sees one example at a time."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bids_ecgcn.core.data import Array

WARM_UP = 0.1  # The share of training over which the learning rate rises; then it falls to zero
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """Adam's settings. `decay` is the L2 penalty on weights; biases and scales have none."""

    epochs: int
    batch: int
    rate: float
    decay: float = 0.0
    amsgrad: bool = False


@dataclass(frozen=True, eq=False)
class History:
    losses: Array  # (epoch,): the mean training loss
    checks: Array  # (epoch,): the loss on held-back data; NaN without any
    kept: int  # The epoch, counted from 1, whose weights the network now has
    seconds: float


def train(
    network: nn.Module,
    loss: Callable[[Array], Tensor],
    draw: Callable[[np.random.Generator], Array],
    schedule: Schedule,
    seed: int,
) -> History:
    """Train in place for all of the schedule's epochs, and leave the network in evaluation mode.

    `draw` gives an epoch's examples, a row each, and `loss` the mean loss of some of those rows.
    """
    start, rng = time.perf_counter(), np.random.default_rng(seed)
    optimizer, losses = adam(network, schedule), np.zeros(schedule.epochs)
    for epoch in range(schedule.epochs):

        def rate(share: float, epoch: int = epoch) -> float:
            done = (epoch + share) / schedule.epochs
            return schedule.rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))

        examples = rng.permutation(draw(rng))
        losses[epoch] = run_epoch(network, optimizer, loss, examples, schedule.batch, rate)
        log.debug("Epoch %d: loss %.4g", epoch + 1, losses[epoch])
    unchecked = np.full(schedule.epochs, np.nan)
    return History(losses, unchecked, schedule.epochs, time.perf_counter() - start)


def run_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Array], Tensor],
    examples: Array,
    batch: int,
    rate: Callable[[float], float],
) -> float:
    """The mean loss. `rate` gives the learning rate from the share of the epoch that is done."""
    batches, total = _batches(examples, batch), 0.0
    network.train()
    for step, some in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = rate((step + 0.5) / len(batches))
        optimizer.zero_grad()
        value = loss(some)
        value.backward()
        optimizer.step()
        total += value.item() * len(some) / len(examples)
    network.eval()
    return total


def predict(function: Callable[[Array], Tensor], examples: Array, batch: int) -> Array:
    """`function` of every example, without gradients."""
    with torch.no_grad():
        return np.concatenate([function(each).cpu().numpy() for each in _batches(examples, batch)])


def _batches(examples: Array, most: int) -> list[Array]:
    """Of nearly equal size, so that no step rests on a small remainder."""
    return np.array_split(examples, -(-len(examples) // most))


def adam(network: nn.Module, schedule: Schedule) -> torch.optim.Adam:
    trained = [each for each in network.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": schedule.decay},
        {"params": [each for each in trained if each.ndim <= 1]},
    ]
    return torch.optim.Adam(groups, amsgrad=schedule.amsgrad, fused=True)
