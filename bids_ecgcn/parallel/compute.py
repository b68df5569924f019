"""Where work runs: in threads, in processes or on a cluster, with its progress shown."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Self, TypeVar

import psutil
from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import ThreadpoolController

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.parallel.device import why_no_cuda
from bids_ecgcn.settings import CommonSettings

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_BETWEEN_LINES = 15
ITEMS_PER_REMOTE_TASK = 50
WORKER_MB = 400  # What one participant-level worker may take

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
        fitting = max(1, memory_limit(settings) // WORKER_MB)
        workers = min(cls.local(settings.nprocs).workers, fitting)
        if not settings.scheduler:
            return cls(workers, settings.device, progress=True)
        _cluster().check(settings.scheduler)
        # This machine's GPU says nothing of the workers'.
        device = "cpu" if settings.device == "auto" else settings.device
        return cls(workers, device, settings.scheduler, progress=True)

    def with_device_resolved(self) -> Self:
        """Turn `auto` into `cpu` or `cuda`."""
        if self.device == "cpu":
            return self
        obstacle = why_no_cuda()
        if obstacle and self.device == "cuda":
            raise InputError(f"--device cuda was asked for, but {obstacle}. Give --device cpu.")
        return replace(self, device="cpu" if obstacle else "cuda")

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str = "",
        processes: bool = False,
        portable: bool = False,
        folders: Sequence[Path] = (),
    ) -> list[Result]:
        """Apply `function` to each item, in threads unless the work holds the interpreter lock.

        Work for `processes`, and `portable` work, goes to the scheduler if there is one. It must
        work on copies of what it refers to, may be run twice, and needs to see the `folders`.
        """
        with ExitStack() as stack:
            if self.scheduler and (portable or processes):
                remote = _cluster().results(self.scheduler, function, items, processes, folders)
                results = stack.enter_context(closing(remote))
            else:
                libraries = _libraries(len(sys.modules))
                stack.enter_context(libraries.limit(limits=1))
                if processes:
                    stack.enter_context(parallel_config("loky", inner_max_num_threads=1))
                else:
                    stack.enter_context(parallel_config("threading"))
                    # OpenMP's limit holds only for the thread that sets it.
                    function = libraries.select(user_api="openmp").wrap(limits=1)(function)
                workers = max(1, min(self.workers, len(items)))
                results = Parallel(workers, return_as="generator")(map(delayed(function), items))
            if self.progress and description:
                results = _show_progress(results, len(items), description)
            return list(results)

    def divided(self, groups: Sequence[list[Item]]) -> list[list[Item]]:
        """Groups that share work, as tasks. A cluster gains by repeating it for large groups."""
        if not self.scheduler:
            return list(groups)
        size = ITEMS_PER_REMOTE_TASK
        return [each[at : at + size] for each in groups for at in range(0, len(each), size)]


def memory_limit(settings: CommonSettings) -> int:
    """In MB."""
    return settings.mem_mb or psutil.virtual_memory().total // 2**20


@lru_cache(maxsize=1)
def _libraries(modules: int) -> ThreadpoolController:
    """The search takes milliseconds, and finds nothing new until more `modules` are imported."""
    return ThreadpoolController()


def _cluster() -> ModuleType:
    if not find_spec("distributed"):
        raise InputError('--scheduler needs Dask; install it: pip install "dask[distributed]".')
    from bids_ecgcn.parallel import cluster

    return cluster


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
