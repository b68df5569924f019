"""The participant level replaces only what it wrote, and only with the same study and settings."""

import json
import os
import shutil

import numpy as np
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs import sources
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.scans import load_outputs
from tests.trees import Tree, contents

RUN = "sub-01/func/sub-01_task-rest_atlas-Toy"


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(tree, subjects=(1, 2, 3, 4), seed=0, task="rest"):
    for n in subjects:
        values = np.random.default_rng([seed, n]).normal(size=(60, 4))
        tree.add_series(f"sub-0{n}_task-{task}_atlas-Toy", values, sidecar={"RepetitionTime": 2})
    return tree


@pytest.fixture
def tree(tmp_path):
    tree = fill(Tree(tmp_path))
    tree.run()
    return tree


def load(tree, input_dir):
    return load_outputs(tree.out, CommonSettings(), input_dir)


@pytest.mark.parametrize("change", [{"ec_alpha": 0.3}, {"min_seconds": 999}])
def test_the_users_files_outlive_a_run_that_is_redone_or_excluded(tree, change):
    ends = ("relmat.png", "relmat.xlsx", "relmat_fisherz.tsv")
    names = [f"{RUN}_meas-pearson_{end}" for end in ends]
    names += [f"{RUN}_meas-mine_relmat.tsv", "sub-01.html", "sub-01/.draft.partial"]
    for name in names:
        (tree.out / name).write_text("mine")
        os.utime(tree.out / name, (0, 0))
    tree.run(**change, overwrite=True, no_reports=False, participant_label=["01"])
    assert [(tree.out / name).read_text() for name in names] == ["mine"] * len(names)
    assert "Participant report" in (tree.out / "sub-01_bids_ecgcn.html").read_text()
    assert (tree.out / f"{RUN}_meas-sem_relmat.tsv").exists() == ("ec_alpha" in change)
    assert not list(tree.out.rglob("*.yours-*"))


@pytest.mark.parametrize(
    "name", [f"{RUN}_meas-sem_relmat.tsv", "sub-01/sub-01_status.json", "pybids.json"]
)
def test_an_edited_output_is_kept_as_a_copy_and_made_again(tree, name, caplog):
    before = contents(tree.out)
    (tree.out / name).write_text("my edit")
    tree.run()
    (copy,) = tree.out.rglob("*.yours-*")
    assert copy.read_text() == "my edit" and copy.name in caplog.text
    copy.unlink()
    assert contents(tree.out) == before


def test_an_edited_page_and_added_credit_stay(tree):
    tree.run(no_reports=False, participant_label=["01"])
    page = tree.out / "sub-01.html"
    page.write_text(edited := page.read_text().replace("Summary", "Checked by AB"))
    added = {"Name": "Our study", "Authors": ["A. B."], "License": "CC0"}
    paths = [tree.out / f"{name}_description.json" for name in ("dataset", "atlas-Toy")]
    for path in paths:
        path.write_text(json.dumps(json.loads(path.read_text()) | added))
    tree.run(ec_alpha=0.3, overwrite=True, no_reports=False, participant_label=["01"])
    assert page.read_text() == edited
    assert all(json.loads(path.read_text()).items() >= added.items() for path in paths)


def test_a_forgotten_option_is_refused_before_anything_is_touched(tmp_path):
    tree = Tree(tmp_path)
    tree.add()
    tree.add(space="space-MNI152NLin2009cAsym", seed=1)
    tree.run(denoise="24p", min_dof=2)
    before = everything(tree.out)
    for dry_run in (False, True):
        with pytest.raises(InputError, match=r"--denoise is 24p, not basic.*--overwrite"):
            tree.run(min_dof=2, dry_run=dry_run)
    with pytest.raises(InputError, match="--space is unset, not MNI152NLin2009cAsym"):
        tree.run(denoise="24p", min_dof=2, space="MNI152NLin2009cAsym")
    assert everything(tree.out) == before
    assert tree.run(denoise="24p", min_dof=2, space="MNI152NLin6Asym").reused == 1
    assert [tree.run(overwrite=True).reused for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("task", ["rest", "restingstate"])
def test_another_study_under_the_same_ids_is_refused_at_both_levels(tree, task):
    other, before = fill(Tree(tree.base, "other"), range(1, 6), 1, task), everything(tree.out)
    for labels in ((), ["02"], ["05"]):  # One call, and two jobs of an array
        with pytest.raises(InputError, match=r"4 of the 4 people compared differ.*--overwrite"):
            other.run(participant_label=labels)
    with pytest.raises(InputError, match="made from other data"):
        load(tree, other.root)
    assert everything(tree.out) == before
    assert len(other.run(overwrite=True).done) == len(load(tree, other.root).scans) == 5


def test_a_copied_extended_and_corrected_study_just_works(tree):
    tree.root = shutil.copytree(tree.root, tree.base / "mounted", copy_function=shutil.copy)
    fill(tree, (2, 3, 5), seed=1)
    assert load(tree, tree.root).causes == dict.fromkeys(
        ["sub-02", "sub-03"], "Input changed since it was processed"
    )
    assert [tree.run(participant_label=[f"0{n}"]).reused for n in range(1, 6)] == [1, 0, 0, 1, 0]
    assert len(load(tree, tree.root).scans) == 5


def test_a_second_wave_may_take_the_place_of_the_first_in_the_input(tmp_path):
    tree = Tree(tmp_path)
    for wave in (1, 2):
        for n in (1, 2):
            shutil.rmtree(tree.root / f"sub-0{n}", ignore_errors=True)
            tree.add(f"sub-0{n}_ses-{wave}_task-rest", seed=2 * wave + n)
        if wave == 2:  # To the group level, it could as well be another study.
            with pytest.raises(InputError, match="made from other data"):
                load(tree, tree.root)
        assert not tree.run().failed
    assert [len(scans) for scans in load(tree, tree.root).scans.values()] == [2, 2]


@pytest.mark.parametrize(("name", "copied"), [("a.nii.gz", "SAME"), ("a.nii", "UNSURE")])
def test_a_large_file_is_known_by_its_content(tmp_path, name, copied):
    path, rng = tmp_path / name, np.random.default_rng(0)
    path.write_bytes(rng.bytes(sources.HASHED_BYTES + 1))
    before = sources.file_digest(path)
    os.utime(path, (0, 0))
    assert sources.compare(path, before).name == copied
    path.write_bytes(rng.bytes(sources.HASHED_BYTES + 1))
    assert sources.compare(path, before).name == "CHANGED"


def test_a_subject_deleted_from_the_input_is_left_out(tree):
    shutil.rmtree(tree.root / "sub-02")
    assert load(tree, tree.root).causes == {"sub-02": "No longer in the input"}
    raw = tree.base / "raw/sub-01/func"
    raw.mkdir(parents=True)
    (raw / "sub-01_task-rest_bold.nii.gz").write_text("raw")
    for elsewhere in (raw.parents[1], raw, tree.out):
        assert len(load(tree, elsewhere).scans) == 4


@pytest.mark.parametrize("level", ["participant", "group"])
def test_a_deleted_subjects_page_goes_with_the_next_call(tree, cli, level):
    tree.run(no_reports=False, participant_label=["01", "02"])
    (tree.out / "sub-09.html").write_text("another tool's")
    shutil.rmtree(tree.out / "sub-02")
    cli(tree.root, tree.out, level, "--participant-label", "01", "--no-reports")
    assert sorted(path.name for path in tree.out.glob("sub-*.html")) == [
        "sub-01.html",
        "sub-09.html",
    ]
