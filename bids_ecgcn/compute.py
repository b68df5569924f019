"""Where work runs, and how its progress is shown."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits

from bids_ecgcn.errors import InputError
from bids_ecgcn.settings import CommonSettings

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_BETWEEN_LINES = 15
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compute:
    """Runs independent tasks side by side.

    Each task gets one BLAS thread. So workers times threads never exceeds the cores, and sums are
    taken in the same order whatever the number of workers. For the same reason, callers must not
    cut their work into tasks by `workers`.
    """

    workers: int = 1
    device: str = "cpu"
    scheduler: str | None = None
    progress: bool = False

    @classmethod
    def local(cls, cores: int | None = None, device: str = "cpu") -> Self:
        """At most `cores` workers; None or a negative number takes all that may be used."""
        return cls(min(cores, cpu_count()) if cores and cores > 0 else cpu_count(), device)

    @classmethod
    def from_settings(cls, settings: CommonSettings) -> Self:
        workers = cls.local(settings.nprocs).workers
        return cls(workers, settings.device, settings.scheduler, progress=True)

    def with_device_resolved(self) -> Self:
        """Turn `auto` into `cpu` or `cuda`, which takes importing torch."""
        if self.device == "cpu":
            return self
        import torch

        if self.device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda was asked for, but torch finds no CUDA device.")
        return replace(self, device="cuda" if torch.cuda.is_available() else "cpu")

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str = "",
        processes: bool = False,
    ) -> list[Result]:
        """Apply `function` to each item, in threads unless the work holds the interpreter lock."""
        with ExitStack() as stack:
            stack.enter_context(threadpool_limits(1))
            workers = max(1, min(self.workers, len(items)))
            if processes:
                stack.enter_context(parallel_config("loky", inner_max_num_threads=1))
            else:
                stack.enter_context(parallel_config("threading"))
            results = Parallel(workers, return_as="generator")(map(delayed(function), items))
            if self.progress and description:
                results = _show_progress(results, len(items), description)
            return list(results)


def _show_progress(results: Iterable[Result], total: int, description: str) -> Iterator[Result]:
    """A bar on a terminal; in a job's log, an occasional line."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(results, description, total, console=Console(stderr=True), transient=True)
        return
    last = time.monotonic()
    for done, result in enumerate(results, 1):
        if time.monotonic() - last > SECONDS_BETWEEN_LINES:
            log.info("%s: %d of %d", description, done, total)
            last = time.monotonic()
        yield result
