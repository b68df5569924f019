"""Windows, disks without locks and GPUs, as their libraries' source says that they behave."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from bids_ecgcn import InputError
from bids_ecgcn.parallel import device
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.store import lock
from bids_ecgcn.store.group import reserved
from tests.cohorts import people, planted, write_parcellated

QUICK = ("--no-reports", "--nprocs", 1)


@pytest.fixture
def group(tmp_path, cli):
    series, labels = planted(12, 5, 60)
    table = people(12).assign(group=np.where(labels, "patient", "control"))
    folders = write_parcellated(tmp_path / "in", series, table), tmp_path / "out"
    assert cli(*folders, "participant", *QUICK) == 0
    small = ("--models", "pearson+ridge", "--folds", 2, "--repeats", 1)
    return lambda *options: cli(*folders, "group", *QUICK, *small, *options)


def without_locks(code, patch=setattr):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    patch(fcntl, "flock", flock)
    patch(lock, "LEASE_SECONDS", 0.6)


def test_windows_deletes_and_renames_no_open_file(group, monkeypatch, capsys):
    def refusing(act):
        def refuse_if_open(path, *args, **options):
            held = (os.path.realpath(f"/dev/fd/{each}") for each in os.listdir("/dev/fd"))  # noqa: PTH208
            if any(Path(each).is_relative_to(path) for each in held):
                raise PermissionError(errno.EACCES, "It is being used by another process")
            return act(path, *args, **options)

        return refuse_if_open

    for name in ("unlink", "rename", "replace"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr("bids_ecgcn.core.tables._lock", lambda *_, **__: False)
    assert group() == group() == 0
    assert group("--name", "other", "--label-column", "absent") == 2
    assert "absent" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("code", [errno.ENOLCK, 524, errno.EOPNOTSUPP, errno.ENOSYS])
def test_the_group_level_runs_on_a_disk_without_locks(group, code, monkeypatch, tmp_path):
    without_locks(code, monkeypatch.setattr)
    assert group() == group() == 0
    assert not list((tmp_path / "out").glob(".group_*"))


def die_on_another_node(folder):
    without_locks(errno.ENOSYS)
    socket.gethostname = lambda: "another-node"
    with reserved(folder, "main"):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_live_job_keeps_its_lease_and_a_killed_one_does_not(tmp_path, monkeypatch):
    job = multiprocessing.get_context("spawn").Process(target=die_on_another_node, args=[tmp_path])
    job.start()
    job.join()
    (lease,) = tmp_path.iterdir()
    assert "another-node" in lease.read_text()
    without_locks(errno.ENOSYS, monkeypatch.setattr)

    def second_job():
        with reserved(tmp_path, "main", wait=0.5):
            pass

    with (
        reserved(tmp_path, "main"),
        ThreadPoolExecutor(1) as other,
        pytest.raises(InputError, match=f"Another call.*{lease.name}"),
    ):
        other.submit(second_job).result()


@pytest.fixture
def gpu(monkeypatch):
    """A GPU's first calls of torch.linalg. The test says what they do."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "eye", lambda *_, **__: torch.ones(1, 1))
    device._try_cuda.cache_clear()
    yield lambda call: monkeypatch.setattr(torch.linalg, "inv", call)
    device._try_cuda.cache_clear()


def test_the_default_is_the_cpu_and_the_device_is_recorded(group, gpu, tmp_path):
    gpu(lambda values: values)
    stored = tmp_path / "out/group/main/settings.json"
    assert group() == 0 and json.loads(stored.read_text())["Resolved"]["Device"] == "cpu"
    assert Compute(device="auto").with_device_resolved().device == "cuda"


def test_only_one_thread_makes_the_first_call(gpu):
    calls = []
    gpu(lambda values: (calls.append(values), time.sleep(0.1), values)[-1])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Compute.with_device_resolved, [Compute(device="cuda")] * 4))
    assert len(calls) == 1


def test_a_gpu_without_kernels_is_refused_or_passed_over(gpu):
    def fail(_):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    gpu(fail)
    assert Compute(device="auto").with_device_resolved().device == "cpu"
    with pytest.raises(InputError, match=r"no kernel image is available\).*--device cpu"):
        Compute(device="cuda").with_device_resolved()


def test_a_full_gpu_gets_its_own_advice(group, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("bids_ecgcn.analyses.prediction.Analysis.run", fail)
    assert group() == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "--device cpu" in message and "ulimit" not in message
