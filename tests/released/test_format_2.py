"""What release 0.2.0 stored opens whole, and scores the same. See `make_format_2.py`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn import GroupSettings, ParticipantSettings, load_model, run_group, run_participant
from bids_ecgcn.store.saved_model import read_model
from tests.released.test_format_1 import QUIET, run_files, tables

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    return tmp_path


def test_the_model_gives_its_old_scores_in_every_way(stored):
    root = stored / "series/in"
    old = stored / "series/out"
    new = stored / "new"
    run_participant(root, new, ParticipantSettings(model=stored / "model", **QUIET))
    for pattern in ("*/*_prediction.tsv", "*/*_relevance.tsv", "*/func/*groupsem_relmat.tsv"):
        pd.testing.assert_frame_equal(tables(new, pattern), tables(old, pattern), atol=1e-5)
    expected = tables(old, "*/*_prediction.tsv")["score"]

    tables(root, "*.tsv").drop(columns="group").to_csv(stored / "unlabelled.csv", index=False)
    given = {"model": stored / "model", "participants_file": stored / "unlabelled.csv"}
    run_group(root, old, GroupSettings(name="test", **given, **QUIET))
    scores = tables(old, "group/test/predictions.tsv")["score"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)

    series = [pd.read_csv(path, sep="\t") for path in sorted(root.glob("sub-*/func/*.tsv"))]
    model = load_model(stored / "model")
    assert model.classes_.tolist() == ["autism", "control"]
    scores = model.predict_proba(series, tables(root, "*.tsv"))[:, 0]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_its_finding_that_connectivity_adds_nothing_is_kept(stored):
    assert read_model(stored / "model").connectivity_adds is False


def test_finished_runs_are_kept(stored):
    images = {"atlas": next(stored.glob("images/atlas-*.nii"))}
    for name, options, count in (("series", {}, 8), ("images", images, 1)):
        out = stored / name / "out"
        files = run_files(out)
        settings = ParticipantSettings(**options, **QUIET)
        assert run_participant(stored / name / "in", out, settings).reused == count
        assert run_files(out) == files


def test_the_group_level_gives_the_old_predictions(stored):
    out = stored / "series/out"
    before = tables(out, "group/main/predictions.tsv")
    settings = GroupSettings(models=["pearson+ridge"], folds=2, repeats=1, **QUIET)
    run_group(stored / "series/in", out, settings)
    after = tables(out, "group/main/predictions.tsv")[before.columns]
    pd.testing.assert_frame_equal(after, before, atol=1e-4)


def test_its_page_is_rebuilt_without_the_keys_that_came_later(stored):
    out = stored / "series/out"
    methods = (out / "group/main/methods.md").read_text()
    run_group(stored / "series/in", out, GroupSettings(reports_only=True))
    page = (out / "group_main.html").read_text()
    assert (out / "group/main/methods.md").read_text() == methods
    assert "only analysis of this question" not in page.partition('id="methods"')[2]
    assert "4 labelled autism (cases) and 4 labelled control (controls)" in page
    assert "look-alike" not in page
