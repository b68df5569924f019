"""Minibatch training and batched prediction, for every network that sees one example at a time."""

import logging
import time
from collections.abc import Callable
from copy import deepcopy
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
    check: Callable[[], float] | None = None,
) -> History:
    """Train in place, and leave the network in evaluation mode.

    `draw` gives an epoch's examples, a row each, and `loss` the mean loss of some of those rows.
    With `check`, the epoch at which it was lowest is kept; otherwise the last.
    """
    start, rng = time.perf_counter(), np.random.default_rng(seed)
    optimizer = _adam(network, schedule)
    losses, checks = np.zeros(schedule.epochs), np.full(schedule.epochs, np.nan)
    kept, best = schedule.epochs, None
    for epoch in range(schedule.epochs):
        examples = rng.permutation(draw(rng))
        batches = _batches(examples, schedule.batch)
        network.train()
        for step, batch in enumerate(batches):
            done = (epoch + (step + 0.5) / len(batches)) / schedule.epochs
            for group in optimizer.param_groups:
                group["lr"] = schedule.rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
            optimizer.zero_grad()
            value = loss(batch)
            value.backward()
            optimizer.step()
            losses[epoch] += value.item() * len(batch) / len(examples)
        network.eval()
        if check:
            checks[epoch] = check()
            if best is None or checks[epoch] < checks[kept - 1]:
                kept, best = epoch + 1, deepcopy(network.state_dict())
        log.debug("Epoch %d: loss %.4g, held back %.4g", epoch + 1, losses[epoch], checks[epoch])
    if best is not None:
        network.load_state_dict(best)
    return History(losses, checks, kept, time.perf_counter() - start)


def predict(function: Callable[[Array], Tensor], examples: Array, batch: int) -> Array:
    """`function` of every example, without gradients."""
    with torch.no_grad():
        return np.concatenate([function(each).cpu().numpy() for each in _batches(examples, batch)])


def _batches(examples: Array, most: int) -> list[Array]:
    """Of nearly equal size, so that no step rests on a small remainder."""
    return np.array_split(examples, -(-len(examples) // most))


def _adam(network: nn.Module, schedule: Schedule) -> torch.optim.Adam:
    trained = [each for each in network.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": schedule.decay},
        {"params": [each for each in trained if each.ndim <= 1]},
    ]
    return torch.optim.Adam(groups, amsgrad=schedule.amsgrad, fused=True)
