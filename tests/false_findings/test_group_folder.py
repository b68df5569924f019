"""The group level loses no file, and leaves none behind."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bids_ecgcn import GroupSettings, InputError, run_group
from bids_ecgcn.store.group import reserved, staged
from bids_ecgcn.store.manifest import add_files, files_in

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")

OURS = "<title>A result · bids_ecgcn</title>"
THEIRS = (
    *("notes.txt", "model/card.md", "figures/edited.svg", "mine/deep/model.json"),
    "connectivity/sub-mean_atlas-Test_meas-groupsem_relmat.tsv",
)
KILLED = """
import os, pathlib, sys
from bids_ecgcn.store.group import reserved, staged
out, left = pathlib.Path(sys.argv[1]), [int(sys.argv[2])]
def kill(event, args):
    left[0] -= event in ("os.rename", "shutil.rmtree", "shutil.copyfile")
    if left[0] == 0:
        left[0] = -1
        os.kill(os.getpid(), 9)
sys.addaudithook(kill)
with reserved(out, "main"), staged(out, "main") as folder:
    for name in ("a.tsv", "b.tsv"):
        (folder / name).write_text("new")
"""


@pytest.fixture
def out(tmp_path):
    """What the first release wrote, with its group analysis."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    return tmp_path / "series/out"


def rerun(out, model="pearson+ridge", **options):
    options = {"no_reports": True, "folds": 2, "repeats": 1, "nprocs": 1} | options
    run_group(out.with_name("in"), out, GroupSettings(models=[model], **options))


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def test_users_files_survive_and_stale_results_do_not(out):
    folder = out / "group/main"
    put(folder, *THEIRS)
    rerun(out, "ec+ridge")
    add_files(folder, {"figures/roc.svg": b"ours"})
    assert len(list(folder.glob("connectivity/sub-0*.tsv"))) == 8
    rerun(out)
    assert [(folder / name).read_text() for name in THEIRS] == ["mine"] * len(THEIRS)
    assert {name for name in files_in(folder) if "/" in name} == {*THEIRS[1:], "model/model.json"}


def test_the_first_releases_folders_lose_only_its_own_files(out):
    folder, record = out / "group/main", out / "group/main/.written.json"
    record.write_text(record.read_text().replace('"model",', '"model", "connectivity",'))
    matrix = "connectivity/sub-000_atlas-Test_meas-groupsem_relmat.tsv"
    put(folder, *THEIRS, matrix, "model/model.safetensors", "figures/roc.svg")
    (folder / "figures/.written.json").write_text('{"Entries": ["roc.svg"]}')
    rerun(out)
    assert {name for name in files_in(folder) if "/" in name} == {*THEIRS[1:], "model/model.json"}


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("group_main.html", {"no_reports": False}),
        ("group/other/settings.json", {"name": "other"}),
        ("group/other", {"name": "other"}),
        ("group/main/permutations.tsv", {"permutations": 1}),
    ],
)
def test_what_others_wrote_is_never_replaced(out, path, options):
    put(out, path)
    before = (out / "group/main/settings.json").read_text()
    with pytest.raises(InputError, match="was not written by this app"):
        rerun(out, **options)
    assert (out / "group/main/settings.json").read_text() == before
    rerun(out)
    assert (out / path).read_text() == "mine"


def test_a_users_figure_is_not_drawn_over(out):
    put(out, "group/main/figures/roc.svg")
    with pytest.raises(InputError, match="was not written by this app"):
        add_files(out / "group/main", {"figures/roc.svg": b"ours"})


def test_our_page_goes_with_its_results_even_if_the_folder_went_first(out):
    (out / "group_main.html").write_text(OURS, encoding="utf-8")
    shutil.rmtree(out / "group/main")
    rerun(out)
    assert not (out / "group_main.html").exists()


@pytest.mark.parametrize("step", range(1, 6))
def test_a_kill_at_any_step_leaves_one_whole_result(tmp_path, step):
    with staged(tmp_path, "main") as folder:
        put(folder, "a.tsv", "b.tsv")
    put(tmp_path / "group/main", "notes.txt")
    command = [sys.executable, "-c", KILLED, tmp_path, str(step)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with reserved(tmp_path, "main"):
        pass
    names = {".written.json", "a.tsv", "b.tsv", "notes.txt"}
    assert files_in(tmp_path) == {f"group/main/{name}" for name in names}
    assert len({path.read_text() for path in tmp_path.glob("group/main/*.tsv")}) == 1


def test_a_second_call_under_one_name_is_refused(out):
    with reserved(out, "main"):
        with pytest.raises(InputError, match="Another call is working on group/main"):
            rerun(out)
        rerun(out, name="other")
    rerun(out)


def test_an_edited_result_is_kept_as_a_copy(out):
    folder = out / "group/main"
    rerun(out)
    rerun(out, random_seed=1)
    assert not list(folder.rglob("*.yours-*"))
    put(folder, "metrics.tsv", "methods.md")
    rerun(out)
    add_files(folder, {"figures/roc.svg": b"ours"})
    put(folder, "figures/roc.svg")
    add_files(folder, {"figures/roc.svg": b"new"})
    rerun(out)
    copies = {path.name.split(".")[0]: path.read_text() for path in folder.rglob("*.yours-*")}
    assert copies == dict.fromkeys(["metrics", "methods", "roc"], "mine")
    assert (folder / "metrics.tsv").read_text() != "mine"
