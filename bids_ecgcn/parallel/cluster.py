"""Run tasks on a Dask cluster. Dask is optional, so only `compute` imports this, and late."""

import hashlib
import io
import logging
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import cloudpickle
import dask
import numpy as np
from distributed import Client, Future, KilledWorker
from distributed.utils import silence_logging_cmgr
from threadpoolctl import threadpool_limits

from bids_ecgcn import __version__
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.parallel.threads import ONE_THREAD

LARGE_BYTES = 2**18
CONNECT_SECONDS = 10
PATIENCE_SECONDS = 30
_ALONE = threading.Lock()
log = logging.getLogger(__name__)

# A pickle, and by checksum the large arrays that were left out of it.
Parcel = tuple[bytes, dict[str, np.ndarray]]


def check(address: str) -> None:
    """Refuse, before any work, a cluster that is out of reach or has other code."""
    with _connected(address) as client:
        found = client.run(version, "bids_ecgcn", on_error="return")
        log.info("Dask workers so far: %d.", len(found))
        try:
            found["the scheduler"] = client.run_on_scheduler(version, "bids_ecgcn")
        except PackageNotFoundError as error:
            found["the scheduler"] = error
    for place, answer in found.items():
        if isinstance(answer, PackageNotFoundError | str) and answer != __version__:
            raise _other_version(place, __version__)


def results(
    address: str,
    function: Callable[[Any], Any],
    items: Sequence[Any],
    alone: bool,
    folders: Sequence[Path],
) -> Iterator[Any]:
    """Yield `function` of each item, in order. The tasks of a worker that dies are done again.

    The function, and each large array in it or in the items, is sent once. With `alone`, a worker
    runs one task at a time, however many threads it has.
    """
    with _connected(address) as client:
        shipper = _Shipper(client)
        name = f"bids_ecgcn-{uuid.uuid4().hex}"
        code, held = shipper.ship(function)
        shared = (shipper.hold(code), held)
        terms = {"wanted": __version__, "alone": alone, "folders": [str(f) for f in folders]}
        waiting = [
            client.submit(_run, shared, shipper.ship(item), key=(name, position), **terms)
            for position, item in enumerate(items)
        ][::-1]
        received: dict[str, np.ndarray] = {}
        while waiting:
            code, arrays = _wait_for(client, waiting.pop())
            received |= {key: _usable(arrays[key]) for key in arrays if key not in received}
            yield _unpack((code, received))


@contextmanager
def _connected(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one with dask scheduler, and give "
            "--scheduler the address that it prints, as tcp://HOST:PORT."
        ) from error
    unbounded = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
    # A client that loses its scheduler logs tracebacks, beside raising what is reported here.
    with silence_logging_cmgr(logging.CRITICAL), client, unbounded:
        try:
            yield client
        except KilledWorker as error:
            raise InputError(
                "One task killed every Dask worker that tried it; give the workers more memory."
            ) from error
        except Exception as error:
            if isinstance(error, CancelledError) or client.status != "running":
                raise InputError(
                    f"The Dask scheduler at {address} went away or cancelled the work; run the "
                    "command again."
                ) from error
            raise


def _wait_for(client: Client, future: Future) -> Parcel:
    while True:
        try:
            return future.result(PATIENCE_SECONDS)
        except TimeoutError:
            if future.status == "error":
                raise
            if not client.nthreads():
                log.info("The Dask scheduler has no workers; waiting for one.")


class _Shipper:
    """Sends each large array once.

    Data go as the results of tasks. Unlike scattered data, the scheduler can supply those again
    when the worker that held them dies, and takes them before any worker has started.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.sent: dict[str, Future] = {}
        self.checksums: dict[int, tuple[str, np.ndarray]] = {}

    def hold(self, data: bytes | np.ndarray) -> Future:
        return self.client.submit(_usable, data, key=f"bids_ecgcn_data-{uuid.uuid4().hex}")

    def ship(self, value: Any) -> tuple[bytes, dict[str, Future]]:
        code, arrays = _pack(value, self.checksums)
        self.sent |= {key: self.hold(arrays[key]) for key in arrays if key not in self.sent}
        return code, {key: self.sent[key] for key in arrays}


def _pack(value: Any, checksums: dict[int, tuple[str, np.ndarray]]) -> Parcel:
    """`checksums` remembers arrays by identity, and keeps them alive so that this stays true."""
    arrays = {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Compute):  # On a worker, a task has one core and no cluster.
                return Compute, (1, part.device)
            if isinstance(part, WorkFolder):  # A worker may not see it.
                return WorkFolder, ()
            return super().reducer_override(part)

        def persistent_id(self, part: Any) -> tuple[str, list[int]] | None:
            if type(part) is not np.ndarray or part.nbytes < LARGE_BYTES or part.dtype.hasobject:
                return None
            if id(part) not in checksums:
                digest = hashlib.sha256(repr((part.dtype, part.shape, part.strides)).encode())
                digest.update(part.ravel("K").view(np.uint8).data)
                checksums[id(part)] = digest.hexdigest(), part
            key = checksums[id(part)][0]
            # Keeping the order of the axes in memory keeps the order of sums.
            axes = np.argsort(np.abs(part.strides), stable=True)[::-1]
            arrays[key] = part.transpose(axes)
            return key, np.argsort(axes).tolist()

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue(), arrays


def _unpack(parcel: Parcel) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: tuple[str, list[int]]) -> np.ndarray:
            key, axes = name
            return _usable(parcel[1][key]).transpose(axes)

    return Unpickler(io.BytesIO(parcel[0])).load()


def _usable(data: Any) -> Any:
    """A message's buffer may be unaligned, which BLAS refuses, or read-only, which torch does."""
    if not isinstance(data, np.ndarray):
        return data
    return np.require(data, requirements=["C", "ALIGNED", "WRITEABLE"])


def _run(function: Parcel, item: Parcel, wanted: str, alone: bool, folders: list[str]) -> Parcel:
    """One task, on a worker. The limits stay, as other tasks may be running in this process."""
    if wanted != __version__:
        raise _other_version("a worker", wanted)
    absent = [folder for folder in folders if not Path(folder).is_dir()]
    if absent:
        raise InputError(
            f"A Dask worker cannot see {absent[0]}; put the input and the output where every "
            "worker finds them under the same paths."
        )
    os.environ.update(ONE_THREAD)  # For libraries that the task has yet to load
    work = _unpack(function)
    argument = _unpack(item)
    threadpool_limits(1)
    if "torch" in sys.modules:
        import torch  # Waits, if another task is still importing it

        torch.set_num_threads(1)
    with _ALONE if alone else nullcontext():
        return _pack(work(argument), {})


def _other_version(place: str, wanted: str) -> InputError:
    return InputError(
        f"In the Dask cluster, {place} lacks bids_ecgcn {wanted}; start the scheduler and the "
        "workers from the same environment or image as this command."
    )
