"""Finished results outlive their inputs and failed reruns; stale ones never count."""

import shutil

import pytest

from bids_ecgcn.core.errors import InputError
from tests.trees import confounds, contents


def dangle(path):
    path.unlink()
    path.symlink_to(path.with_name("unmounted"))


def annex_and_drop(path, key="MD5E-s123--ab12.nii.gz"):
    path.unlink()
    path.symlink_to(f"../../.git/annex/objects/Ab/Cd/{key}/{key}")


LOSSES = {
    "annex": lambda run: annex_and_drop(run.bold),
    "image": lambda run: run.bold.unlink(),
    "link": lambda run: dangle(run.bold),
    "mask": lambda run: run.mask.unlink(),
    "confounds": lambda run: run.confounds.unlink(),
    "folder": lambda run: shutil.rmtree(run.bold.parent),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_finished_run_stays_done_without_its_inputs(tree, caplog, loss):
    run = tree.add()
    tree.run()
    before = contents(tree.out / "sub-01")
    LOSSES[loss](run)
    tree.add("sub-02_task-rest")
    assert tree.run().done == ["sub-01_task-rest", "sub-02_task-rest"]
    assert "inputs are absent now" in caplog.text
    assert contents(tree.out / "sub-01") == before

    assert "earlier outputs" in tree.failure(gsr=True, overwrite=True)
    assert list(tree.load().scans) == ["sub-02"]
    assert not tree.run(overwrite=True).failed
    assert contents(tree.out / "sub-01") == before


@pytest.mark.parametrize("loss", LOSSES)
def test_a_dry_run_knows_what_would_be_kept(tree, caplog, loss):
    run = tree.add()
    tree.run()
    before = contents(tree.out)
    LOSSES[loss](run)
    with caplog.at_level("INFO", "bids_ecgcn"):
        tree.run(dry_run=True, atlas=tree.atlas)
        assert "0 ready, 1 kept, 0 would fail" in caplog.text
        tree.run(dry_run=True, atlas=tree.atlas, gsr=True, overwrite=True)
        assert "0 ready, 1 would fail" in caplog.text
    assert contents(tree.out) == before


@pytest.mark.parametrize("loss", LOSSES)
def test_the_only_run_stays_done_without_its_inputs(tree, loss):
    run = tree.add()
    tree.run()
    LOSSES[loss](run)
    assert tree.run(task_id="rest", atlas=tree.atlas).reused == 1


def test_a_dropped_file_with_another_key_has_changed(tree):
    run = tree.add()
    stored = tree.root / ".git/annex/objects/Ab/Cd/MD5E-s1--aa.nii.gz/MD5E-s1--aa.nii.gz"
    stored.parent.mkdir(parents=True)
    shutil.copy(run.bold, stored)
    annex_and_drop(run.bold, stored.name)
    assert tree.run().done
    stored.unlink()
    assert tree.run().reused == 1
    annex_and_drop(run.bold, "MD5E-s1--bb.nii.gz")
    assert tree.run().failed


def test_a_dry_run_names_a_withdrawal_and_a_short_confounds_file(tree, caplog):
    first, _ = (tree.add(f"sub-01_task-rest_run-{n}", seed=n) for n in (1, 2))
    tree.run()
    for path in list(first.bold.parent.glob("*run-1*")):
        path.unlink()
    tree.add_confounds("sub-01_task-rest_run-2", confounds(90))
    with caplog.at_level("INFO", "bids_ecgcn"):
        tree.run(dry_run=True)
    assert "run-1: no longer in the input, so it would be withdrawn" in caplog.text
    assert "run-2: would fail" in caplog.text


def test_a_tree_with_no_image_left_is_finished(tree):
    run = tree.add()
    tree.run()
    run.bold.unlink()
    assert tree.run().reused == 1
    with pytest.raises(InputError, match="If it was deleted"):
        tree.run(ec_alpha=0.3)
    run.confounds.write_text("csf\n1\n")
    assert tree.run().failed
    with pytest.raises(InputError, match="no usable run"):
        tree.load()


def test_only_new_data_replace_a_deleted_image(tree):
    run = tree.add()
    other = tree.add(space="space-MNI152NLin2009cAsym")
    tree.run()
    run.bold.unlink()
    assert tree.run().reused == 1
    other.bold.unlink()
    tree.add(space="space-MNI152NLin6Asym_res-2")
    assert tree.run().reused == 0


def test_a_purged_session_stays_and_a_renamed_one_counts_once(tree):
    for seed, session in enumerate("abc"):
        tree.add(f"sub-01_ses-{session}_task-rest", seed=seed)
    tree.run()
    shutil.rmtree(tree.root / "sub-01/ses-a")
    for path in list(tree.root.glob("sub-01/ses-b/func/*")):
        path.rename(tree.path(path.name.replace("ses-b", "ses-d")))
    tree.run()
    assert [scan.entities["ses"] for scan in tree.load().scans["sub-01"]] == list("acd")


def test_an_atlas_without_surfaces_is_refused_before_anything_is_written(tree):
    tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii").write_text("unread")
    with pytest.raises(InputError, match="no labels for fsLR"):
        tree.run()
    assert not tree.out.exists()
