"""Work is done once, and no result depends on what the work folder holds."""

import errno
import os
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn import GroupSettings, run_group
from bids_ecgcn.analyses import prediction, study
from bids_ecgcn.connectivity import group_sem, tangent, views
from bids_ecgcn.core.cache import FeatureCache
from bids_ecgcn.core.packing import Packed
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.linear import Ridge
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.settings.group import TrainingSettings
from bids_ecgcn.store import runs
from tests.cohorts import inputs_of
from tests.studies import Study, brains

MODELS = ("multiview+ridge", "tangent+ridge", "ecgcn")
SMALL = GroupSettings(
    models=MODELS, folds=2, repeats=1, epochs=5, permutations=0, nprocs=1, no_reports=True
)


@pytest.fixture(scope="module")
def first(tmp_path_factory, cli):
    """A study with one analysis, made with an empty work folder."""
    made = Study(tmp_path_factory.mktemp("work"), cli).extract(brains(20, regions=8))
    made.describe(group=["control", "patient"] * 10, score=np.arange(20) % 7 + 0.5)
    run_group(made.tree.root, made.tree.out, SMALL)
    return made


@pytest.fixture
def out(first, tmp_path):
    return Path(shutil.copytree(first.tree.out, tmp_path / "out"))


@pytest.fixture
def analyse(first, out):
    def run(name="other", **options):
        run_group(first.tree.root, out, replace(SMALL, name=name, **options))
        return results(out, name)

    return run


def results(out, name="main"):
    folder = out / "group" / name
    paths = [*folder.rglob("*.tsv"), *folder.rglob("*.safetensors")]
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.stem != "timing"}


@pytest.fixture
def calls(monkeypatch):
    """How often each slow step was taken."""
    counts = Counter()

    def count(owner, name):
        step = getattr(owner, name)
        title = f"{owner.__name__.rpartition('.')[2]}.{name}"
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([title]) or step(*a, **k))

    count(runs, "read_series")
    count(views, "_views")
    count(study, "find_repeats")
    count(prediction, "orientations")
    count(group_sem, "solve")
    count(tangent, "embed_at_mean")
    for model in (Plus, Ridge, GCN):
        for method in ("fit", "fit_many", "held_out_scores"):
            count(model, method)
    return counts


def test_a_full_folder_gives_the_same_results_without_any_work(out, analyse, calls):
    assert analyse() == results(out)
    assert not calls


def test_another_outcome_reuses_all_that_needs_no_labels(out, analyse, calls):
    warm = analyse(outcome="score")
    assert not {"views._views", "study.find_repeats", "prediction.orientations"} & set(calls)
    before = calls.copy()
    calls.clear()
    shutil.rmtree(out / ".work")
    assert analyse(outcome="score") == warm
    # Those of the whole cohort: the paper's EC, the default model's, and the tangents
    assert calls["group_sem.solve"] == before["group_sem.solve"] + 2
    assert calls["tangent.embed_at_mean"] == before["tangent.embed_at_mean"] + 1


def test_fewer_people_reuse_each_ones_views_but_nothing_of_the_group(out, analyse, calls):
    warm = analyse(include=("score > 1",))
    assert not calls["views._views"] and calls["study.find_repeats"]
    shutil.rmtree(out / ".work")
    assert analyse(include=("score > 1",)) == warm


def test_one_models_option_trains_only_that_model(out, analyse, calls):
    changed = analyse(epochs=6)
    assert set(calls) == {"GCN.fit_many"}
    assert changed["predictions.tsv"] != results(out)["predictions.tsv"]


def test_permutations_are_kept_for_their_own_seed(analyse, calls):
    options = {"models": MODELS[:1], "permutations": 20, "epochs": GroupSettings.epochs}
    assert analyse(**options) == analyse(**options)
    assert calls["Plus.held_out_scores"] == 1
    analyse(**options, random_seed=1)
    assert calls["Plus.held_out_scores"] == 2


def test_a_damaged_folder_changes_nothing_and_is_mended(out, analyse, calls):
    for n, path in enumerate(sorted((out / ".work").glob("*.arrays"))):
        content = bytearray(path.read_bytes())
        content[-len(content) // 3] ^= 1
        path.write_bytes(content if n % 2 else content[: len(content) // 2])
    assert analyse() == results(out)
    assert calls["views._views"] == 20
    calls.clear()
    analyse()
    assert not calls


def test_a_read_only_folder_is_still_read(out, analyse, calls, monkeypatch):
    """Permissions do not stop root, so the system's refusals are put in by hand."""
    for path in (out / ".work").glob("fold-*"):
        path.unlink()
    before = sorted((out / ".work").iterdir())
    open_file = Path.open

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(path, mode="r", *args, **options):
        closed = ".work" in path.parts and "r" not in mode
        return refuse() if closed else open_file(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_to_read)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.warns(UserWarning, match="No work can be kept"):
        assert analyse() == results(out)
    assert not calls["views._views"] and sorted((out / ".work").iterdir()) == before


def test_a_full_disk_loses_only_the_reuse(out, analyse, tmp_path, monkeypatch):
    def half(_, file, __):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Packed, "write", half)
    assert analyse(work_dir=tmp_path / "scratch") == results(out)
    left = {path.name for path in (tmp_path / "scratch/bids_ecgcn_work").iterdir()}
    assert left == {"README", ".gitignore"}


def test_two_jobs_share_an_empty_folder(out, analyse):
    shutil.rmtree(out / ".work")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(analyse, ["one", "two"])) == [results(out)] * 2


def test_the_option_is_not_recorded_and_a_dry_run_keeps_nothing(first, out, cli, tmp_path):
    shutil.rmtree(out / ".work")
    scratch = tmp_path / "scratch"
    command = [first.tree.root, out, "group", "--models", "pearson+ridge", "--no-reports"]
    command += ["--folds", 2, "--repeats", 1, "-w", scratch]
    assert cli(*command, "--dry-run") == 0
    assert cli(first.tree.root, out, "participant", "--no-reports", "--work-dir", scratch) == 0
    assert not scratch.exists()
    assert cli(*command) == 0
    assert list(scratch.rglob("fold-*")) and not (out / ".work").exists()
    assert "scratch" not in (out / "group/main/settings.json").read_text()


def matrices(out, name):
    return sorted((out / "group" / name / "connectivity").glob("*.tsv"))


def test_the_group_ec_is_stored_once_and_outlives_the_other_analysis(out, analyse):
    before = analyse()
    assert all(map(Path.samefile, matrices(out, "main"), matrices(out, "other")))
    assert {path.stat().st_mode & 0o222 for path in matrices(out, "main")} == {0}
    shutil.rmtree(out / "group/main")
    shutil.rmtree(out / ".work")
    assert results(out, "other") == before and len(matrices(out, "other")) == 20


def test_an_edited_matrix_is_never_linked_and_never_lost(out, analyse):
    before = analyse()
    edited = matrices(out, "main")[0]
    edited.chmod(0o644)
    content = edited.read_bytes().replace(b"r1", b"R1")
    edited.write_bytes(content)
    assert analyse("third") == before
    again = analyse()
    assert [again.pop(name) for name in list(again) if ".yours-" in name] == [content]
    assert again == before and edited.read_bytes() == content


def test_without_hard_links_each_analysis_has_its_copy(out, analyse, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert analyse() == results(out)
    assert matrices(out, "main")[0].stat().st_mode & 0o200


LABELS = TwoGroups(np.arange(24) % 2)
SPLIT = Split(np.arange(16), LABELS[np.arange(16)], 0)
PHENOTYPES = pd.DataFrame({"age": np.arange(24.0)})


def test_kept_work_on_everyone_does_not_reach_an_inductive_model(tmp_path):
    series = brains(24, regions=8)
    scores = []
    for own in (series, [*series[:-1], series[-1][:, ::-1]]):
        inputs = replace(inputs_of(own, PHENOTYPES), cache=FeatureCache(WorkFolder(tmp_path)))
        model = model_named("multiview+ridge")
        model.fit_once(inputs, Split(np.arange(24), LABELS, 0))
        scores.append(model.fit_once(inputs, SPLIT).predict(inputs))
    np.testing.assert_array_equal(scores[0][:-1], scores[1][:-1])
    assert scores[0][-1] != scores[1][-1]


@pytest.mark.parametrize(
    "name",
    [
        *("ecgcn-plus", "ecgcn", "pearson+lasso+mlp", "ec+svm", "tangent+ridge"),
        *("pearson+brainnetcnn", "demographics", "lstm-dg", "cgcn"),
    ],
)
def test_a_model_reads_no_option_that_its_key_lacks(name, monkeypatch):
    epochs = {each.name: 1 for each in fields(TrainingSettings) if "epochs" in each.name}
    inputs = inputs_of(brains(24, 60, 8), PHENOTYPES, clip_frames=20, **epochs)
    model = model_named(name)
    assert inputs.checksum  # Which reads them all
    read = set()

    def watched(settings, option):
        read.add(option)
        return object.__getattribute__(settings, option)

    monkeypatch.setattr(GroupSettings, "__getattribute__", watched)
    model.fit_many(inputs, [SPLIT])
    assert read & {each.name for each in fields(GroupSettings)} <= set(model.options)
