"""A lock between jobs that a killed job does not keep, on any disk and from any node."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

LEASE_SECONDS = 20.0  # Without a renewal for so long, its holder counts as dead


@contextmanager
def locked(path: Path, wait: float) -> Iterator[None]:
    """Raises filelock's `Timeout` if another job holds it for `wait` seconds.

    Many cluster disks have no locks. There, a lease that the holder keeps renewing stands in.
    """
    lock: FileLock | SoftFileLease = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise
    except OSError:
        _remove(path)
        lock = SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=wait and wait + LEASE_SECONDS)
    try:
        yield
    finally:
        _remove(path)  # While it is held: filelock never keeps a lock on a file that has gone.
        lock.release()


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file.
        path.unlink()
