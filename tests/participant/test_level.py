import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_matrix
from bids_ecgcn.participant.level import run_participant
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.option import option, unkeyed
from bids_ecgcn.store.derivatives import read_quality
from tests.trees import Tree, contents, means


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path)
    tree.first = tree.add()
    tree.add("sub-02_ses-a_task-rest_run-01", seed=1)
    return tree


def test_exit_codes_and_pages(tree, cli):
    call = (tree.root, tree.out, "participant", "--atlas", tree.atlas, "--nprocs", 1)
    assert cli(*call, "--min-seconds", 999, "--no-reports") == 0
    assert not list(tree.out.glob("*.html"))
    assert cli(*call, "--reports-only") == 0
    assert "--min-seconds 999" in (tree.out / "sub-01.html").read_text()
    tree.first.confounds.unlink()
    assert cli(*call, "--no-reports", "--overwrite") == 1
    assert cli(*call, "--participant-label", "03") == 2


@pytest.mark.parametrize(
    "options", [{"band_pass": (0.1, 0.01)}, {"band_pass": (0.1,)}, {"denoise": "none", "gsr": True}]
)
def test_contradictory_settings_are_refused(options):
    with pytest.raises(InputError):
        ParticipantSettings(**options)


def test_a_new_setting_counts_in_the_rerun_key_unless_it_is_marked(tree):
    @dataclass(frozen=True, kw_only=True)
    class Extended(ParticipantSettings):
        smoothing: float = option(0, "A setting that nothing lists by name.")
        colour: str = unkeyed("red", "One that changes no result.")

    def reused(**options):
        settings = Extended(atlas=tree.atlas, nprocs=1, no_reports=True, **options)
        return run_participant(tree.root, tree.out, settings).reused

    assert [reused(), reused(colour="blue")] == [0, 2]
    with pytest.raises(InputError, match="--smoothing is 0"):
        reused(smoothing=4)
    assert reused(smoothing=4, overwrite=True) == 0
    assert tree.load().settings["smoothing"] == 4


def test_the_paper_drops_ten_volumes_and_censors_none():
    settings = ParticipantSettings.paper()
    assert (settings.dummy_scans, settings.fd_threshold) == (10, 0)


def test_rows_are_sources(tmp_path):
    tree, values = Tree(tmp_path), np.random.default_rng(0).normal(size=(500, 4))
    values[1:, 2] += values[:-1, 0]
    tree.add_series("sub-01_task-rest_atlas-A", values)
    tree.run()
    path = next(tree.out.rglob("*granger_relmat.tsv"))
    assert read_matrix(path).stack().idxmax() == ("a", "c")
    sidecar = json.loads(path.with_suffix(".json").read_text())
    assert sidecar["Directed"]
    assert "not causal evidence" in sidecar["MeasureDescription"]


def test_the_quality_file_holds_what_a_page_needs(tree):
    tree.run(dummy_scans=2)
    arrays = read_quality(tree.out / "sub-01/func/sub-01_task-rest_atlas-Toy_qc.safetensors")
    assert_allclose(arrays["raw"], means(tree.first.data), rtol=1e-6)
    assert arrays["kept"].tolist() == [False] * 2 + [True] * 98
    assert_allclose(arrays["framewise_displacement"][1:], 0.1)
    assert arrays["axial_labels"][0, :, 0].tolist() == [-1, 0, 0, 1, 1, 2, 2, 3, 3, -1]
    assert arrays["axial_mean"].shape == arrays["axial_labels"].shape


def test_results_do_not_depend_on_the_workers(tree):
    tree.add("sub-01_task-rest_run-2", seed=2)
    tree.run()
    serial, tree.out = contents(tree.out), tree.base / "parallel"
    tree.run(nprocs=2, participant_label=["01"])
    tree.run(nprocs=2)
    assert contents(tree.out) == serial


def test_a_job_imports_no_heavy_library(tree):
    script = (
        "import sys; from bids_ecgcn.participant.level import *; "
        "settings = ParticipantSettings(atlas=sys.argv[3], nprocs=1, no_reports=True); "
        "assert run_participant(*sys.argv[1:3], settings).done; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, tree.root, tree.out, tree.atlas]
    modules = set(subprocess.check_output(command, text=True).split())
    assert not modules & {
        "torch",
        "sklearn",
        "nilearn",
        "matplotlib",
        "scipy.signal",
        "scipy.stats",
    }


def test_pybids_can_query_by_measure(tree):
    from bids import BIDSLayout

    tree.run()
    config = ["bids", "derivatives", str(tree.out / "pybids.json")]
    layout = BIDSLayout(tree.out, validate=False, config=config)
    (found,) = layout.get(subject="02", atlas="Toy", meas="sem", extension=".tsv")
    assert found.get_metadata()["Alpha"] == 0.1
    layout.connection_manager.engine.dispose()


def test_outputs_of_both_levels_pass_the_bids_validator(tree, cli):
    for n in range(3, 9):
        tree.add(f"sub-0{n}_task-rest", seed=n)
    rows = [f"sub-0{n}\t{('HC', 'MDD')[n % 2]}\n" for n in range(1, 9)]
    (tree.root / "participants.tsv").write_text("participant_id\tgroup\n" + "".join(rows))
    tree.run()
    options = ("--nprocs", 1, "--models", "ecgcn-plus", "--folds", 2, "--repeats", 1)
    assert cli(tree.root, tree.out, "group", *options) == 0
    model = tree.out / "group/main/model"
    assert not tree.run(model=model, participant_label=["01"], no_reports=False).failed
    assert (tree.out / "sub-01/sub-01_relevance.tsv").exists()
    command = [Path(sys.executable).with_name("bids-validator-deno"), tree.out, "--json"]
    environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tree.base / "deno")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    issues = json.loads(result.stdout)["issues"]["issues"]
    assert [issue for issue in issues if issue["severity"] == "error"] == []
