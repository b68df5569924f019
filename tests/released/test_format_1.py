"""What the first release stored opens whole, and scores the same. See `make_format_1.py`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from bids_ecgcn import GroupSettings, ParticipantSettings, load_model, run_group, run_participant
from tests.trees import contents

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")

QUIET = {"no_reports": True, "nprocs": 1}


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def tables(folder, pattern):
    return pd.concat([pd.read_csv(path, sep="\t") for path in sorted(folder.glob(pattern))])


def run_files(out):
    return {path: path.read_bytes() for path in out.glob("sub-*/**/func/sub-*")}


def test_the_models_graph_correction_is_not_zero(stored):
    arrays = load_file(stored / "model/model.safetensors")
    layers = (arrays[f"/scorer/network/layers/{name}"] for name in ("first", "head"))
    assert np.linalg.norm(np.matmul(*layers)) > 0.1


def test_the_model_gives_its_old_scores_and_explanations(stored):
    old, new = stored / "series/out", stored / "new"
    settings = ParticipantSettings(model=stored / "model", **QUIET)
    assert len(run_participant(stored / "series/in", new, settings).done) == 8
    for pattern in ("*/*_prediction.tsv", "*/*_relevance.tsv", "*/func/*groupsem_relmat.tsv"):
        before = tables(old, pattern)
        pd.testing.assert_frame_equal(tables(new, pattern)[before.columns], before, atol=1e-5)


def test_the_model_opens_in_python(stored):
    paths = sorted(stored.glob("series/in/sub-*/func/*.tsv"))
    series = [pd.read_csv(path, sep="\t") for path in paths]
    scores = load_model(stored / "model").predict_proba(series, tables(stored, "series/in/*.tsv"))
    expected = tables(stored, "series/out/*/*_prediction.tsv")["score"]
    np.testing.assert_allclose(scores[:, 1], expected, atol=1e-5)


def test_finished_series_are_kept_and_scored_again(stored):
    out = stored / "series/out"
    files, scores = run_files(out), tables(out, "*/*_prediction.tsv")["score"]
    settings = ParticipantSettings(model=stored / "model", nprocs=1)
    assert run_participant(stored / "series/in", out, settings).reused == 8
    # Release 0.1.0 kept no checksum of a model's files, so they are copied in case of an edit.
    added = [content for path, content in run_files(out).items() if path not in files]
    assert sorted(added) == sorted(files[path] for path in files if "groupsem" in path.name)
    assert all(path.read_bytes() == files[path] for path in files if "groupsem" not in path.name)
    np.testing.assert_allclose(tables(out, "*/*_prediction.tsv")["score"], scores, atol=1e-5)
    assert f"{scores.iloc[0]:.2f}" in (out / "sub-000.html").read_text()


def test_finished_images_are_kept(stored):
    root, out = stored / "images", stored / "images/out"
    files = run_files(out)
    settings = ParticipantSettings(atlas=next(root.glob("atlas-*.nii")), nprocs=1)
    summary = run_participant(root / "in", out, settings)
    assert (summary.reused, summary.done) == (2, ["sub-01_ses-a_task-rest"])
    assert "0.9 mm" in summary.excluded["sub-01_ses-b_task-rest"]
    assert run_files(out) == files


def test_an_old_group_folder_has_no_verdict_to_report_and_stays_as_it_is(stored, cli, capsys):
    out = stored / "series/out"
    before = contents(out)
    assert cli(stored / "series/in", out, "group", "--reports-only") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "no verdict" in line and "Run the group level again" in line
    assert contents(out) == before


def test_the_group_level_gives_the_old_predictions(stored):
    out = stored / "series/out"
    before = tables(out, "group/main/predictions.tsv")
    settings = GroupSettings(models=["pearson+ridge"], folds=2, repeats=1, **QUIET)
    run_group(stored / "series/in", out, settings)
    after = tables(out, "group/main/predictions.tsv")[before.columns]
    pd.testing.assert_frame_equal(after, before, atol=1e-4)
