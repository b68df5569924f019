import os
import subprocess
import sys
from pathlib import Path

import click
import pytest

from bids_ecgcn.cli import app
from bids_ecgcn.cli import command as environment
from bids_ecgcn.cli.command import prepared, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no read-only containers")
FOLDERS = ("TMPDIR", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "CUDA_CACHE_PATH")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Choose which of home and /tmp work. No one, not even root, can write beneath a file."""
    (tmp_path / "file").touch()
    for name in FOLDERS:
        monkeypatch.delenv(name, raising=False)

    def choose(home, tmp):
        monkeypatch.setenv("HOME", str(tmp_path / ("home" if home else "file/home")))
        temporary = tmp_path if tmp else tmp_path / "file/tmp"
        monkeypatch.setattr(environment, "TEMPORARY", (str(temporary),))

    return choose


def test_an_ordinary_machine_keeps_its_caches(machine, tmp_path):
    machine(home=True, tmp=True)
    with prepared(tmp_path / "out"):
        assert not any(name in os.environ for name in FOLDERS)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(("tmp", "parent"), [(True, "."), (False, "out")])
def test_read_only_folders_are_replaced_for_the_run(machine, tmp_path, tmp, parent):
    machine(home=False, tmp=tmp)
    before = dict(os.environ)
    with prepared(tmp_path / "out"):
        scratch = Path(os.environ["MPLCONFIGDIR"])
        (scratch / "fonts.json").touch()
        assert scratch.parent == tmp_path / parent
        assert os.environ.get("TMPDIR") == (None if tmp else str(scratch))
    assert not scratch.exists() and dict(os.environ) == before


def test_a_user_without_a_home_can_import_pybids(machine, monkeypatch):
    """As in a container that runs under a bare user id."""
    machine(home=True, tmp=True)
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(RuntimeError):
        Path.home()
    with prepared(None):
        assert Path.home().is_dir()
    assert "HOME" not in os.environ


def test_a_folder_that_the_user_names_is_kept(machine, tmp_path, monkeypatch):
    machine(home=False, tmp=True)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "mine"))
    with prepared(None):
        assert os.environ["MPLCONFIGDIR"] == str(tmp_path / "mine")


def test_the_command_falls_back_on_its_output_but_not_in_a_dry_run(
    machine, cli, tmp_path, monkeypatch
):
    machine(home=False, tmp=False)
    seen = []
    monkeypatch.setattr(app, "run_level", lambda *_: seen.append(os.environ.get("TMPDIR")))
    assert cli("--version") == cli("in", tmp_path / "out", "group", "--dry-run") == 0
    assert not (tmp_path / "out").exists()
    assert cli("in", tmp_path / "out", "group") == 0
    assert seen[0] is None and Path(seen[1]).parent == tmp_path / "out"


def test_libraries_that_load_during_a_command_get_one_thread(monkeypatch, capfd):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    code = (
        "import numpy, threadpoolctl as t; print({p['num_threads'] for p in t.threadpool_info()})"
    )

    @click.command()
    def command():
        subprocess.run([sys.executable, "-c", code], check=True)

    with pytest.raises(SystemExit):
        run(command, "test", [])
    assert capfd.readouterr().out.strip() in ("{1}", "set()")  # Accelerate is not listed
