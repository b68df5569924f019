"""--scheduler, against a real scheduler and worker processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn import GroupSettings, InputError
from bids_ecgcn.parallel import cluster, compute
from bids_ecgcn.parallel.compute import Compute
from tests.cohorts import people, planted, write_parcellated

pytestmark = pytest.mark.slow

LOOPBACK = "127.0.0.1"


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        file, local = folder / "scheduler.json", f"{LOOPBACK}:0"
        self.options = ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", local]
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.compute = Compute(scheduler=self.address)

    def start(self, *args):
        command = [sys.executable, "-m", "dask", *args, *self.options]
        many = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2", "TMPDIR": str(self.folder)}
        process = subprocess.Popen(
            command, env=os.environ | many, cwd=self.folder, stderr=subprocess.DEVNULL
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def add_workers(self, count):
        with Client(self.address, set_as_default=False) as client:
            total = len(client.nthreads()) + count
            options = ["--nthreads", "1", "--no-nanny"]
            workers = [self.start("worker", self.address, *options) for _ in range(count)]
            client.wait_for_workers(total, timeout=120)
        return workers

    def tasks(self, prefix):
        """How many tasks of a kind the scheduler has been given so far."""

        def count(dask_scheduler):
            log = dask_scheduler.transition_log
            return len({each.key for each in log if str(each.key).startswith(prefix)})

        with Client(self.address, set_as_default=False) as client:
            return client.run_on_scheduler(count)


def wait_until(condition):
    for _ in range(24_000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("It never happened.")


@contextmanager
def running(folder):
    with ExitStack() as stack:
        yield Cluster(stack, folder)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with running(tmp_path_factory.mktemp("dask")) as started:
        started.add_workers(2)
        yield started


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    series, labels = planted(24)
    table = people(24).assign(group=np.where(labels, "MDD", "control"))
    return write_parcellated(tmp_path_factory.mktemp("study"), series, table)


def tables(folder):
    """Every table's text, less the columns that hold timings."""
    paths = sorted(folder.rglob("*.tsv"))
    read = {p.relative_to(folder): pd.read_csv(p, sep="\t", dtype=str) for p in paths}
    return {
        name: table.filter(regex="^(?!.*seconds)").to_csv()
        for name, table in read.items()
        if "timing" not in name.name and name.name != "analyses.tsv"
    }


def test_both_levels_equal_a_local_run_though_a_worker_is_killed(dask, study, cli, tmp_path):
    local, remote, scheduler = (
        tmp_path / "local",
        tmp_path / "remote",
        ["--scheduler", dask.address],
    )
    quiet = ["--no-reports", "--nprocs", 1]
    group = [*quiet, "--folds", 2, "--repeats", 1, "--epochs", 5, "--permutations", 3, "--models"]
    group += ["ecgcn-plus", "ecgcn", "tangent+ridge"]
    assert cli(study, local, "participant", *quiet) == cli(study, local, "group", *group) == 0

    def kill_once_busy(worker):
        wait_until(lambda: any(remote.glob("sub-*/*status.json")))
        worker.kill()
        return len(list(remote.glob("sub-*/*status.json")))

    with ThreadPoolExecutor() as pool:
        finished_at_kill = pool.submit(kill_once_busy, *dask.add_workers(1))
        assert cli(study, remote, "participant", *quiet, *scheduler) == 0
    assert finished_at_kill.result() < 24
    before = dask.tasks("('bids_ecgcn-")
    assert cli(study, remote, "group", *group, *scheduler) == 0
    assert dask.tasks("('bids_ecgcn-") - before >= 2 * 2 * 3  # Folds, true or permuted, models
    assert len(tables(local)) > 150 and tables(remote) == tables(local)


def test_the_worker_that_holds_the_shared_data_may_die(dask, tmp_path):
    dask.add_workers(1)
    shared, died = np.arange(2.0**18), tmp_path / "died"

    def work(n):
        if n == 0 and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return shared[n]

    assert dask.compute.map(work, range(20), portable=True) == list(range(20))
    assert died.exists()


def test_large_arrays_are_sent_once_and_all_workers_take_part(dask):
    first, second = np.random.default_rng(0).normal(size=(2, 2**18))
    before = dask.tasks("bids_ecgcn_data")

    def work(item):
        time.sleep(0.1)
        return os.getpid(), first @ item, first

    found = dask.compute.map(work, [second.copy() for _ in range(20)], portable=True)
    assert dask.tasks("bids_ecgcn_data") - before == 3  # The function, and two arrays
    assert len({pid for pid, _, _ in found}) > 1
    assert all(value == pytest.approx(first @ second) for _, value, _ in found)
    assert np.shares_memory(found[0][2], found[-1][2])


def test_a_task_has_one_thread_and_no_cluster(dask):
    nested = Compute(8, scheduler=dask.address)

    def work(_):
        import torch
        from threadpoolctl import threadpool_info

        return {torch.get_num_threads(), *(p["num_threads"] for p in threadpool_info())}, nested

    assert dask.compute.map(work, range(4), portable=True) == [({1}, Compute())] * 4


def test_work_stays_here_unless_it_is_portable(dask):
    assert dask.compute.map(lambda _: os.getpid(), [0]) == [os.getpid()]


def test_errors_come_back_as_themselves(dask, tmp_path):
    with pytest.raises(ZeroDivisionError):
        dask.compute.map(lambda n: 1 / n, [1, 0], portable=True)
    with pytest.raises(InputError, match=r"cannot see .*elsewhere"):
        dask.compute.map(abs, [1], portable=True, folders=[tmp_path / "elsewhere"])


def test_another_version_is_refused(dask, monkeypatch):
    monkeypatch.setattr(cluster, "__version__", "0.0")
    with pytest.raises(InputError, match=r"lacks bids_ecgcn 0\.0"):
        Compute.from_settings(GroupSettings(scheduler=dask.address))
    with pytest.raises(InputError, match=r"a worker lacks bids_ecgcn 0\.0"):
        dask.compute.map(abs, [1], portable=True)


def test_a_scheduler_that_dies_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    with running(tmp_path) as dask, ThreadPoolExecutor() as pool:
        call = pool.submit(dask.compute.map, abs, [1], portable=True)
        wait_until(lambda: dask.tasks("('bids_ecgcn-"))
        dask.scheduler.kill()
        with pytest.raises(InputError, match="went away"):
            call.result(120)


@pytest.mark.parametrize("form", ["tcp://{}:{}", "nonsense://{}:{}", "{}:port{}"])
def test_an_unreachable_scheduler_is_named(form, study, cli, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        address = form.format(*closed.getsockname())
        assert cli(study, tmp_path / "out", "participant", "--scheduler", address) == 2
    assert f"No Dask scheduler answers at {address}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_missing_dask_is_named(study, cli, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert cli(study, tmp_path, "participant", "--scheduler", f"{LOOPBACK}:1") == 2
    assert "dask[distributed]" in capsys.readouterr().err


@given(st.permutations(range(3)), st.sampled_from(["f4", "f8", "i8"]), st.sampled_from([1, 2]))
def test_arrays_travel_with_their_values_and_memory_order(axes, dtype, step):
    array = np.arange(40 * 50 * 80, dtype=dtype).reshape(40, 50, 80)[::step].transpose(axes)
    code, arrays = cluster._pack({"it": array}, {})
    arrived = cluster._unpack((code, {key: each.copy() for key, each in arrays.items()}))["it"]
    assert len(code) < 200 and np.array_equal(arrived, array) and arrived.dtype == array.dtype
    assert np.array_equal(np.argsort(arrived.strides), np.argsort(array.strides))


@given(st.lists(st.integers(1, 200), max_size=5))
def test_large_groups_are_divided_only_for_a_cluster(sizes):
    groups = [[(n, item) for item in range(size)] for n, size in enumerate(sizes)]
    tasks = Compute(scheduler="unused").divided(groups)
    assert Compute().divided(groups) == groups
    assert [item for task in tasks for item in task] == [item for g in groups for item in g]
    assert all(len(t) <= compute.ITEMS_PER_REMOTE_TASK and t[0][0] == t[-1][0] for t in tasks)
