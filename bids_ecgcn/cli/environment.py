"""Prepare the process for a read-only container on a shared node, before heavy imports."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bids_ecgcn.parallel.threads import ONE_THREAD

# Unlike Python's own list, this lacks the current folder, which may be the input.
TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def prepared(output_dir: Path | None) -> Iterator[None]:
    """Give libraries one thread each, and a private folder in place of any that is read-only.

    Work is spread by `Compute`, which knows how many cores may be used.
    """
    with ExitStack() as stack:
        variables = dict(ONE_THREAD)
        if (lacking := _lacking()) and (parent := _scratch_parent(output_dir)):
            parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(
                prefix=".scratch-", dir=parent.absolute(), ignore_cleanup_errors=True
            )
            variables |= dict.fromkeys(lacking, stack.enter_context(scratch))
        stack.enter_context(_exported(variables))
        yield


def _lacking() -> list[str]:
    """The variables that have to name another folder."""
    if sys.platform == "win32":
        return []
    given = os.environ.get
    cache, config = given("XDG_CACHE_HOME") or "~/.cache", given("XDG_CONFIG_HOME") or "~/.config"
    folders = [
        ("TMPDIR", given("TMPDIR") or TEMPORARY[0]),
        ("MPLCONFIGDIR", given("MPLCONFIGDIR") or f"{cache}/matplotlib"),
        ("MPLCONFIGDIR", given("MPLCONFIGDIR") or f"{config}/matplotlib"),
        ("CUDA_CACHE_PATH", given("CUDA_CACHE_PATH") or "~/.nv"),
    ]
    return [name for name, folder in folders if not _can_write(folder)]


def _scratch_parent(output_dir: Path | None) -> Path | None:
    folders = [Path(each) for each in (os.environ.get("TMPDIR"), *TEMPORARY) if each]
    candidates = [*filter(os.path.isdir, folders), *([output_dir] if output_dir else [])]
    return next(filter(_can_write, candidates), None)


def _can_write(folder: Path | str) -> bool:
    """Whether the folder can be written to, or be made."""
    path = Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's raises for a user with no home)
    if path.parts[:1] == ("~",):
        return False
    nearest = next(filter(os.path.exists, (path.absolute(), *path.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
