"""What all networks share: seeded layers, and the loops that train them.

`train_full_batch` takes one step an epoch. `train` runs Adam on minibatches, with a learning rate
that warms up and then decays linearly. `train_until_flat` adds early stopping on held-back data,
cuts the rate on a plateau, and saves a checkpoint after each epoch.

Nothing draws from torch's global generator, so networks in different threads stay repeatable.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.optim.adam import adam as adam_step

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.parallel.compute import SECONDS_BETWEEN_LINES

LEVELS = 2**16  # Of each random number in a dropout mask

# The defaults of torch.optim.Adam, in its fused form
ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}

WARM_UP = 0.1  # The share of training over which the learning rate rises; then it falls to zero

# An epoch is flat unless it takes this share, and this much, off the lowest held-back loss so far.
LEAST_SHARE = 0.01
LEAST_GAIN = 0.002
# Each flat epoch cuts the learning rate, and the last that is allowed ends training. The first
# epochs are never flat, since a network may lie at chance before it starts to learn.
CUT = 0.3
FLAT_EPOCHS = 3
FIRST_EPOCHS = 4
STOPPING_WARM_UP = 0.2  # The share of the first epoch over which the learning rate rises

log = logging.getLogger(__name__)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Give torch one thread per task. Enter this once, around `Compute.map`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Dropout(nn.Module):
    """Inverted dropout from its own seeded stream.

    It spends 16 random bits a value, which on a CPU is many times faster than torch's sampler.
    """

    def __init__(self, rate: float, seed: int) -> None:
        super().__init__()
        self.threshold = round(rate * LEVELS)
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self.stream = np.random.SFC64(seed)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.threshold:
            return values
        size = values.numel()
        draws = self.stream.random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
        mask = (draws >= self.threshold).astype(np.float32)
        mask *= LEVELS / (LEVELS - self.threshold)
        return values * torch.from_numpy(mask).view(values.shape).to(values.device)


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
    """The course of one training."""

    losses: Array  # (epoch,): the mean training loss
    checks: Array  # (epoch,): the loss on held-back data; NaN without any
    kept: int  # The epoch, counted from 1, whose weights the network now has
    seconds: float


@dataclass(frozen=True, eq=False)
class AdamGroup:
    """Parameters with one weight decay, and Adam's state for them.

    It takes the same steps as `torch.optim.Adam`, whose first use imports torch's compiler. That
    takes longer than training a small network in every fold.
    """

    parameters: list[Tensor]
    decay: float
    means: list[Tensor]  # Of the gradients
    squares: list[Tensor]
    steps: list[Tensor]

    @classmethod
    def of(cls, parameters: Iterable[Tensor], decay: float = 0) -> Self:
        own = list(parameters)
        means = [torch.zeros_like(each) for each in own]
        squares = [torch.zeros_like(each) for each in own]
        return cls(own, decay, means, squares, [torch.zeros((), device=p.device) for p in own])

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Follow the parameters' gradients, and clear them."""
        gradients: list[Any] = [each.grad for each in self.parameters]
        adam_step(
            self.parameters,
            gradients,
            self.means,
            self.squares,
            [],
            self.steps,
            lr=rate,
            weight_decay=self.decay,
            **ADAM,
        )
        for each in self.parameters:
            each.grad = None


def train_full_batch(
    network: nn.Module,
    groups: Sequence[AdamGroup],
    loss: Callable[[], Tensor],
    rates: Sequence[float],
) -> History:
    """Take one step on the whole `loss` at each rate, and leave the network in evaluation mode."""
    start = time.perf_counter()
    epochs = len(rates)
    losses = []
    network.train()
    for rate in rates:
        value = loss()
        value.backward()
        for group in groups:
            group.step(rate)
        losses.append(value.detach())
    network.eval()
    unchecked = np.full(epochs, np.nan)
    return History(
        torch.stack(losses).cpu().numpy(), unchecked, epochs, time.perf_counter() - start
    )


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
    start = time.perf_counter()
    rng = np.random.default_rng(seed)
    optimizer = adam(network, schedule)
    losses = np.zeros(schedule.epochs)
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
    batches = _batches(examples, batch)
    total = 0.0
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
    return np.array_split(examples, math.ceil(len(examples) / most))


def adam(network: nn.Module, schedule: Schedule) -> torch.optim.Adam:
    """With weight decay on matrices alone. `run_epoch` sets its learning rate."""
    trained = [each for each in network.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": schedule.decay},
        {"params": [each for each in trained if each.ndim <= 1]},
    ]
    return torch.optim.Adam(groups, amsgrad=schedule.amsgrad, fused=True)


@dataclass(frozen=True)
class Stopping:
    """What early stopping needs, and where its checkpoints go."""

    check: Callable[[], float]  # The network's present loss on held-back data
    name: str = "network"  # In the log and the work folder
    work: WorkFolder = field(default_factory=WorkFolder)


def flat_epochs(checks: Array) -> int:
    """How many of the epochs with these held-back losses were flat."""
    lowest = np.minimum.accumulate(checks)[FIRST_EPOCHS - 1 : -1]
    gained = lowest - checks[FIRST_EPOCHS:] > np.maximum(LEAST_SHARE * lowest, LEAST_GAIN)
    return int(np.count_nonzero(~gained))


def has_stopped(checks: Array) -> bool:
    return flat_epochs(checks) >= FLAT_EPOCHS


def train_until_flat(
    network: nn.Module,
    loss: Callable[[Array], Tensor],
    draw: Callable[[np.random.Generator], Array],
    schedule: Schedule,
    seed: int,
    stopping: Stopping,
) -> History:
    """Like `train`, for at most the schedule's epochs. The network ends as at its best epoch.

    All of an epoch's randomness must come from the generator that `draw` is given. A resumed run
    then takes the same steps as an unbroken one.
    """
    start = time.perf_counter()
    last_logged = start
    state = _Checkpoint(network, adam(network, schedule), np.empty((0, 2)), {})
    saved = stopping.work.load(("network", stopping.name))
    if saved:
        state.restore(saved)
        log.info("%s goes on after epoch %d.", stopping.name, len(state.losses))
    while len(state.losses) < schedule.epochs and not has_stopped(state.checks):
        epoch = len(state.losses)
        peak = schedule.rate * CUT ** flat_epochs(state.checks)
        rng = np.random.default_rng([seed, epoch])
        examples = rng.permutation(draw(rng))

        def rate(done: float, epoch: int = epoch, peak: float = peak) -> float:
            return peak * min(1, (epoch + done) / STOPPING_WARM_UP)

        trained = run_epoch(network, state.optimizer, loss, examples, schedule.batch, rate)
        held_back = stopping.check()
        state.record(trained, held_back)
        if stopping.work.path:
            stopping.work.save(("network", stopping.name), state.arrays())
        if time.perf_counter() - last_logged > SECONDS_BETWEEN_LINES:
            last_logged = time.perf_counter()
            log.info("%s: epoch %d, held-back loss %.3f", stopping.name, epoch + 1, held_back)
    network.load_state_dict(state.best)
    network.eval()  # Also where no epoch was left to run
    seconds = time.perf_counter() - start
    return History(state.losses[:, 0], state.checks, int(state.checks.argmin()) + 1, seconds)


@dataclass(eq=False)
class _Checkpoint:
    """All that the next epoch depends on."""

    network: nn.Module
    optimizer: torch.optim.Optimizer
    losses: Array  # (epoch, 2): in training, and held back
    best: dict[str, Tensor]

    @property
    def checks(self) -> Array:
        return self.losses[:, 1]

    def record(self, trained: float, held_back: float) -> None:
        self.losses = np.vstack([self.losses, [trained, held_back]])
        if self.checks.argmin() == len(self.losses) - 1:
            self.best = {name: each.clone() for name, each in self.network.state_dict().items()}

    def arrays(self) -> dict[str, Array]:
        groups = {"now": self.network.state_dict(), "best": self.best}
        groups |= {f"adam{n}": each for n, each in self.optimizer.state_dict()["state"].items()}
        return {"losses": self.losses} | {
            f"{group}/{name}": values.cpu().numpy()
            for group, tensors in groups.items()
            for name, values in tensors.items()
        }

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Loading moves each tensor to the device of the parameter that it belongs to."""

        def group(prefix: str) -> dict[str, Tensor]:
            names = [name for name in arrays if name.startswith(f"{prefix}/")]
            return {name.partition("/")[2]: torch.tensor(arrays[name]) for name in names}

        settings = self.optimizer.state_dict()["param_groups"]
        moments = {n: group(f"adam{n}") for each in settings for n in each["params"]}
        self.optimizer.load_state_dict({"state": moments, "param_groups": settings})
        self.network.load_state_dict(group("now"))
        self.losses = arrays["losses"]
        self.best = group("best")
