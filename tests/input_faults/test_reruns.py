import errno
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.store.runs import read_status
from tests.trees import LABELS, Tree, contents, save


def test_a_rerun_redoes_only_what_changed(tree):
    for n in (1, 2, 3):
        tree.add(f"sub-01_task-rest_run-{n}", seed=n)
    tree.run()
    before = contents(tree.out)
    assert tree.run().reused == 3
    next(tree.out.rglob("*run-1*sem_relmat.tsv")).write_text("damaged")
    assert tree.run().reused == 2
    assert contents(tree.out).items() > before.items()
    tree.add("sub-01_task-rest_run-2", seed=9)
    assert tree.run().reused == 2
    assert tree.run(ec_alpha=0.3, overwrite=True).reused == 0


def test_stale_outputs_never_reach_the_group(tree):
    runs = [tree.add(f"sub-0{n}_task-rest") for n in (1, 2, 3, 4)]
    second = tree.add("sub-01_task-rest_run-2")
    tree.run()
    for path in second.bold.parent.glob("*run-2*"):
        path.unlink()
    runs[1].confounds.write_text("csf\n1\n")
    tree.run()
    series = next(tree.out.glob("sub-03/func/*timeseries.tsv"))
    series.write_text("".join(series.read_text().splitlines(keepends=True)[:50]))
    (tree.out / "sub-04/sub-04_status.json").unlink()
    outputs = tree.load()
    assert [scan.name for scans in outputs.scans.values() for scan in scans] == ["sub-01_task-rest"]
    assert "failed" in outputs.left_out["sub-02"]
    assert "changed since it was written" in outputs.left_out["sub-03"]
    assert "not finished" in outputs.left_out["sub-04"]


def test_mixed_settings_and_atlases_are_refused_with_what_differs(tree):
    tree.add()
    tree.add("sub-02_task-rest")
    tree.run()
    tree.run(participant_label=["02"], fd_threshold=0.2, overwrite=True)
    with pytest.raises(InputError, match=r"fd_threshold is 0.5 for sub-01\S+ but 0.2 for sub-02"):
        tree.load()
    assert tree.load(participant_label=["02"]).settings["fd_threshold"] == 0.2
    save(tree.atlas, np.ascontiguousarray(LABELS[::-1]))
    tree.run(participant_label=["02"], overwrite=True)
    with pytest.raises(InputError, match="atlas_fingerprint"):
        tree.load()


def test_session_jobs_and_a_subject_job_count_each_run_once(tree):
    for session in "ab":
        tree.add(f"sub-01_ses-{session}_task-rest")
        tree.run(session_label=[session])
    by_session = contents(tree.out)
    assert tree.run().reused == 2
    assert contents(tree.out) == by_session
    assert len(tree.load().scans["sub-01"]) == 2
    assert [scan.entities["ses"] for scan in tree.load(session_label=["b"]).scans["sub-01"]] == [
        "b"
    ]


def test_outputs_can_be_moved_and_hold_no_absolute_path(tmp_path):
    tree = Tree(tmp_path, description={"Simulated": True})
    tree.add()
    tree.add("sub-02_task-rest").bold.write_text("damaged")
    (tree.root / "sub-03/anat").mkdir(parents=True)
    tree.run()
    assert not [name for name, text in contents(tree.out).items() if bytes(tmp_path) in text]
    shutil.rmtree(tree.root)
    tree.out = tree.out.rename(tmp_path / "moved")
    outputs = tree.load()
    assert (list(outputs.scans), list(outputs.left_out)) == (["sub-01"], ["sub-02", "sub-03"])
    assert outputs.simulated


@pytest.mark.parametrize("name", ["dataset_description.json", "sub-01/sub-01_status.json"])
def test_a_newer_format_is_refused(tree, name):
    tree.add()
    tree.run()
    path = tree.out / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"FormatVersion": 99}))
    with pytest.raises(InputError, match="format version 99"):
        tree.load()


def test_a_full_disk_leaves_no_partial_file(tree, monkeypatch):
    tree.add()
    write = Path.write_bytes

    def fill_up(path, content):
        if content.startswith(b"a\tb"):
            write(path, content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        assert "No space left" in tree.failure()
    assert not [*tree.out.rglob("*.partial"), *tree.out.glob("sub-01/func/sub-*")]
    assert tree.run().done


def job(tree, label, fatal_write):
    """Run one subject, and die for good halfway through the given write."""
    write, count = Path.write_bytes, iter(range(1000))

    def dying(path, content):
        if next(count) == fatal_write:
            write(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(path, content)

    Path.write_bytes = dying
    assert not tree.run(participant_label=[label]).failed


def run_at_once(tree, fatal_writes):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.trees", "bids.layout", "pytest"])
    jobs = [context.Process(target=job, args=(tree, *each)) for each in fatal_writes.items()]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    return [process.exitcode for process in jobs]


@pytest.mark.slow
def test_twenty_jobs_with_kills_write_what_one_job_writes(tree):
    labels = [f"{n:02}" for n in range(20)]
    for n, label in enumerate(labels):
        for run in (1, 2):
            tree.add(f"sub-{label}_task-rest_run-{run}", seed=2 * n + run)
    tree.run()
    serial, tree.out = contents(tree.out), tree.base / "parallel"
    # A job makes at least 33 writes. So the kills fall on shared files,
    # on both runs and at the very end.
    fatal = {label: min(3 * n, 32) if n <= 12 else None for n, label in enumerate(labels)}
    assert run_at_once(tree, fatal) == [-signal.SIGKILL] * 13 + [0] * 7
    assert contents(tree.out).items() < serial.items()
    assert list(tree.load().scans) == [f"sub-{label}" for label in labels[13:]]
    assert not read_status(tree.out, "sub-12").finished
    assert tree.run(participant_label=["09"]).reused == 1
    assert run_at_once(tree, dict.fromkeys(labels)) == [0] * 20
    assert contents(tree.out) == serial
