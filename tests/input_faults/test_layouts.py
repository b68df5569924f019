import json
import logging
import os
import shutil

import pytest
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import find_dataset, find_subject
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.inputs.bids.runs import AtlasChoice, Chooser
from bids_ecgcn.participant.level import run_participant
from bids_ecgcn.settings import ParticipantSettings
from tests.trees import SPACE, Tree, contents, means


@pytest.mark.parametrize(
    "folder", ["fmriprep", "derivatives/fmriprep-23.2", "derivatives/fmriprep/fmriprep"]
)
def test_the_derivative_is_found_from_its_parent_and_never_written_to(tmp_path, folder):
    tree = Tree(tmp_path, f"study/{folder}")
    tree.add()
    (tree.root / "sub-01.html").write_text("report")
    before = contents(tmp_path / "study")
    assert tree.run(str(tmp_path / "study")).done == ["sub-01_task-rest"]
    assert contents(tmp_path / "study") == before


def test_several_derivatives_are_not_guessed_between(tmp_path):
    for name in ("fmriprep-20", "fmriprep-24"):
        (tmp_path / "derivatives" / name).mkdir(parents=True)
    with pytest.raises(InputError, match="fmriprep-20, derivatives/fmriprep-24"):
        find_dataset(tmp_path)


def test_the_output_may_not_be_the_input_or_another_data_set(tree):
    tree.add()
    other = Tree(tree.base, "other").root
    for folder in (tree.root, tree.root / "sub-01", other):
        tree.out = folder
        with pytest.raises(InputError, match="OUTPUT_DIR"):
            tree.run()


def test_one_run_in_many_spaces_counts_once(tree):
    name = "sub-01_task-rest"
    wanted = tree.add(name, space=f"{SPACE}_res-02")
    other = tree.add(name, space="space-MNI152NLin2009cAsym", seed=1)
    coarse = tree.add(name, space=f"{SPACE}_res-1", seed=2)
    for space in ("space-T1w", "echo-1", "echo-2", f"part-phase_{SPACE}"):
        tree.add(name, space=space, seed=3)
    assert_allclose(tree.series(denoise="none"), means(wanted.data), rtol=1e-6)
    chosen = tree.series(denoise="none", space=f"{SPACE}:res-1", overwrite=True)
    assert_allclose(chosen, means(coarse.data), 1e-6)
    tree.run(space="MNI152NLin2009cAsym", min_coverage=0, overwrite=True)
    assert tree.facts()["SourceFiles"][0].endswith(other.bold.name)
    assert len(tree.load().scans["sub-01"]) == 1


def test_padding_sessions_and_numeric_ids_stay_as_written(tree):
    names = [
        f"sub-0050002_ses-{s}_task-rest_acq-a+b_run-{r}" for s, r in [("NA", "01"), ("b", "2")]
    ]
    for name in names:
        confounds = tree.add(name).confounds
        confounds.rename(str(confounds).replace("timeseries", "regressors"))
    assert tree.run(participant_label=["sub-0050002"]).done == names
    assert [scan.name for scan in tree.load().scans["sub-0050002"]] == names
    with pytest.raises(InputError, match="no sub-50002"):
        tree.run(participant_label=["50002"])


def test_tasks_default_to_rest(tree):
    for name in ("sub-01_task-restingstate", "sub-01_task-interest", "sub-02_task-nback"):
        tree.add(name)
    assert tree.run().done == ["sub-01_task-restingstate", "sub-02_task-nback"]
    assert (list(tree.load().scans), list(tree.load().left_out)) == (["sub-01"], ["sub-02"])
    assert tree.run(task_id=["interest"]).done == ["sub-01_task-interest"]
    assert tree.load().scans["sub-01"][0].name == "sub-01_task-restingstate"
    tree.add("sub-02_task-faces")
    assert "--task-id" in tree.failure()
    with pytest.raises(InputError, match="task-typo"):
        tree.run(task_id=["nback", "typo"])


@pytest.mark.parametrize(
    ("query", "taken"),
    [
        ({"bold": {"datatype": "func", "suffix": "bold", "run": 2}, "t1w": {"run": 1}}, [1]),
        ({"bold": {"acquisition": None}}, [0, 1]),
        ({"bold": {"acquisition": "*"}}, [2]),
        ({"run": ["1", 3]}, [0, 2]),
    ],
)
def test_a_filter_file_selects_at_both_levels(tree, query, taken):
    names = [f"sub-01_task-rest_{rest}" for rest in ("run-01", "run-02", "acq-mb_run-03")]
    for name in names:
        tree.add(name)
    (path := tree.base / "filter.json").write_text(json.dumps(query), encoding="utf-8-sig")
    assert tree.run(bids_filter_file=path).done == [names[n] for n in taken]
    tree.run()
    scans = tree.load(bids_filter_file=path).scans["sub-01"]
    assert [scan.name for scan in scans] == [names[n] for n in taken]


def test_a_mistyped_filter_is_refused(tree):
    tree.add()
    (path := tree.base / "filter.json").write_text('{"bold": {"sesion": "1"}}')
    with pytest.raises(InputError, match="sesion"):
        tree.run(bids_filter_file=path)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("bold_space-MNI152NLin2009cAsym_preproc.nii.gz", "1.0 or 1.1"),
        ("bold.nii.gz", "raw BOLD"),
        ("space-T1w_desc-preproc_bold.nii.gz", "only in T1w"),
        ("hemi-L_space-fsaverage5_bold.func.gii", "no hemi-R"),
    ],
)
def test_unusable_trees_name_the_cause(tree, ending, cause):
    tree.path(f"sub-01_task-rest_{ending}").write_text("x")
    with pytest.raises(InputError, match=cause):
        tree.run(atlas=tree.atlas)


@pytest.mark.parametrize("version", ["v21.0.2", "v24.1.1"])
def test_real_file_listings(tree, shared, version):
    for line in (shared / "data/fmriprep" / version / "func_file_listing.txt").read_text().split():
        path = tree.path(line.rpartition("/")[2])
        path.touch()
    dataset = find_dataset(tree.root)
    subject = find_subject(dataset, path.parents[1].name, Selection())
    atlases = [AtlasChoice("Yeo114", "MNI152NLin6Asym")]
    (run,) = Chooser(dataset, ParticipantSettings(), Selection(), atlases).runs(subject)
    assert run.space == ("MNI152NLin6Asym" if version == "v24.1.1" else "MNI152NLin2009cAsym")
    assert set(run.companions) == {"confounds", "confounds sidecar", "mask"}
    assert run.sidecars[-1].name == run.data[0].path.name.replace("nii.gz", "json")


def test_a_job_lists_no_other_subject(tree, monkeypatch):
    tree.add()
    shutil.copytree(tree.root / "sub-01", tree.root / "sub-02")
    listed = []

    def watch(real):
        return lambda path=".": listed.append(str(path)) or real(path)

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, watch(getattr(os, name)))
    settings = ParticipantSettings(atlas=tree.atlas, participant_label=["01"], no_reports=True)
    assert run_participant(tree.root, tree.out, settings).done
    assert str(tree.root / "sub-01") in listed
    assert not [p for p in listed if "sub-02" in p or p in (str(tree.root), str(tree.out))]


def test_a_dry_run_lists_and_writes_nothing(tree, caplog):
    tree.add()
    tree.add("sub-02_task-rest").confounds.unlink()
    (tree.root / "participants.tsv").write_text("participant_id\tgroup\n01\tMDD\n02\tcontrol\n")
    with caplog.at_level(logging.INFO):
        tree.run(dry_run=True)
    assert "sub-01_task-rest: MNI152NLin6Asym, TR 2 s, 100 volumes" in caplog.text
    assert "sub-02_task-rest: would fail. Missing" in caplog.text
    assert "MDD (1), control (1)" in caplog.text
    assert not tree.out.exists()


def test_runs_that_only_their_folder_or_a_stray_word_tells_apart(tree):
    tree.add("sub-01_ses-a_task-rest")
    tree.add("sub-01_ses-b_task-rest")
    for path in list(tree.root.glob("sub-01/*/func/*")):
        path.rename(path.with_name(path.name.replace(f"_{path.parts[-3]}", "")))
    tree.add("sub-02_task-rest_first")
    tree.add("sub-02_task-rest_second")
    summary = tree.run()
    assert summary.done == ["sub-01_ses-a_task-rest", "sub-01_ses-b_task-rest"]
    assert "differ in no BIDS entity" in summary.failed["sub-02_task-rest"]


def test_a_subject_with_another_task_is_told_the_remedy(tree):
    tree.add()
    tree.add("sub-02_task-eyesopen")
    tree.run()
    assert "--task-id eyesopen rest" in tree.load().left_out["sub-02"]
    assert len(tree.load(task_id=["eyesopen", "rest"]).scans) == 2


def test_a_space_in_another_resolution_is_named(tree):
    tree.add()
    with pytest.raises(InputError, match="only in MNI152NLin6Asym; give --space one of these"):
        tree.run(space="MNI152NLin6Asym:res-2")


def test_a_renamed_folder_is_named(tree):
    tree.add()
    (tree.root / "sub-01").rename(tree.root / "sub-1")
    with pytest.raises(InputError, match="sub-1 holds files of another name, such as sub-01_"):
        tree.run()


@pytest.mark.parametrize("raw", [True, False])
def test_a_raw_data_set_points_at_its_derivatives(tree, raw):
    (tree.root / "derivatives/xcp_d/sub-01").mkdir(parents=True)
    if raw:
        tree.path("sub-01_task-rest_bold.nii.gz").write_text("unread")
    with pytest.raises(InputError, match="derivatives/xcp_d"):
        tree.run()
