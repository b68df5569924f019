"""Train until the loss on held-back data stops falling, and go on from there after a kill."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.resumable import Store
from bids_ecgcn.models.nets.training import History, Schedule, adam, run_epoch
from bids_ecgcn.parallel.compute import SECONDS_BETWEEN_LINES

# An epoch is flat unless it takes this share, and this much, off the lowest held-back loss so far.
LEAST_SHARE, LEAST_GAIN = 0.01, 0.002
# Each flat epoch cuts the learning rate, and the last that is allowed ends training. The first
# epochs are never flat, since a network may lie at chance before it starts to learn.
CUT, FLAT_EPOCHS, FIRST_EPOCHS = 0.3, 3, 4
WARM_UP = 0.2  # The share of the first epoch over which the learning rate rises
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stopping:
    check: Callable[[], float]  # The network's present loss on held-back data
    name: str = "network"  # In the log and the store
    store: Store | None = None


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
    start = said = time.perf_counter()
    state = _State(network, adam(network, schedule), np.empty((0, 2)), {})
    if stopping.store and (saved := stopping.store.load(stopping.name)):
        state.restore(saved)
        log.info("%s goes on after epoch %d.", stopping.name, len(state.losses))
    while len(state.losses) < schedule.epochs and not has_stopped(state.checks):
        epoch, peak = len(state.losses), schedule.rate * CUT ** flat_epochs(state.checks)
        rng = np.random.default_rng([seed, epoch])
        examples = rng.permutation(draw(rng))

        def rate(done: float, epoch: int = epoch, peak: float = peak) -> float:
            return peak * min(1, (epoch + done) / WARM_UP)

        trained = run_epoch(network, state.optimizer, loss, examples, schedule.batch, rate)
        held_back = stopping.check()
        state.record(trained, held_back)
        if stopping.store:
            stopping.store.save(stopping.name, state.arrays())
        if time.perf_counter() - said > SECONDS_BETWEEN_LINES:
            said = time.perf_counter()
            log.info("%s: epoch %d, held-back loss %.3f", stopping.name, epoch + 1, held_back)
    network.load_state_dict(state.best)
    network.eval()  # Also where no epoch was left to run
    seconds = time.perf_counter() - start
    return History(state.losses[:, 0], state.checks, int(state.checks.argmin()) + 1, seconds)


@dataclass(eq=False)
class _State:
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
        self.losses, self.best = arrays["losses"], group("best")
