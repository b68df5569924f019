"""Tasks that other processes start on while the caller is still making more of them."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from joblib import effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor

from bids_ecgcn.parallel.threads import ONE_THREAD

Task = Callable[[], Any]

IDLE_SECONDS = 300  # Then a helper leaves, as it must if its caller was killed


@dataclass
class Background:
    offer: Callable[[Task], Future[Any]]
    tasks: list[tuple[Task, Future[Any]]] = field(default_factory=list)

    def add(self, task: Task) -> None:
        """What it refers to must not be changed afterwards."""
        self.tasks.append((task, self.offer(task)))

    def results(self) -> list[Any]:
        """In the order of the tasks. The caller does those that no helper has begun."""
        own = {future: task() for task, future in reversed(self.tasks) if future.cancel()}
        return [own[future] if future in own else future.result() for _, future in self.tasks]


@contextmanager
def background(workers: int, module: str) -> Iterator[Background]:
    """The caller counts as one of the `workers`. The others import the tasks' `module` at once."""
    helpers = effective_n_jobs(workers) - 1  # joblib knows where processes cannot be started
    if not helpers:
        yield Background(lambda _: Future())
        return
    start = {"initializer": _prepare, "initargs": (module,)}
    processes = ProcessPoolExecutor(helpers, timeout=IDLE_SECONDS, env=dict(ONE_THREAD), **start)
    # A pool of processes claims tasks ahead of need, so each is handed over by a thread.
    threads = ThreadPoolExecutor(helpers)

    def hand_over(task: Task) -> Any:
        return processes.submit(task).result()

    try:
        processes.submit(int)  # The first task starts the processes
        yield Background(lambda task: threads.submit(hand_over, task))
    finally:
        threads.shutdown(cancel_futures=True)
        processes.shutdown(kill_workers=True)  # They hold nothing, and Python is slow to exit


def _prepare(module: str) -> None:
    import_module(module)
    gc.freeze()  # The collector need not search the libraries' objects again and again
