"""Every column that the app writes is described in its table's sidecar."""

import json
import shutil
from pathlib import Path

import pytest

from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
from bids_ecgcn.store.schema import OTHERS, sections

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")


def undescribed(paths):
    """Columns with no description, or only the one that is meant for a user's own column."""
    paths = [path for path in paths if path.name != "confusion.tsv"]  # Its columns are people
    assert len(paths) > 1
    general = {None, *(section.get(OTHERS) for section in sections().values())}
    return [
        f"{path.name}: {column}"
        for path in paths
        for sidecar in [json.loads(path.with_suffix(".json").read_text())]
        for column in path.read_text().partition("\n")[0].split("\t")
        if sidecar.get(column, {}).get("Description") in general
    ]


@pytest.mark.parametrize("study", ["demo", "identified"])
def test_an_analysis_describes_its_columns(request, study):
    out = request.getfixturevalue(study)
    assert undescribed([*out.glob("group/main/*.tsv"), *out.glob("*.tsv")]) == []


def test_scores_and_each_models_choices_are_described(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    folders, quiet = (tmp_path / "series/in", tmp_path / "new"), {"no_reports": True, "nprocs": 1}
    run_participant(*folders, ParticipantSettings(model=tmp_path / "model", **quiet))
    models = ("ecgcn-plus", "ecgcn", "pearson+svm", "lstm-dg")
    quick = {"folds": 2, "inner_folds": 2, "repeats": 1, "epochs": 1, "lstm_epochs": 1}
    settings = GroupSettings(models=models, grid_search=True, lasso_alpha=0.01, **quick, **quiet)
    run_group(*folders, settings)
    assert (
        undescribed([*folders[1].glob("group/main/*.tsv"), *folders[1].glob("sub-000/*.tsv")]) == []
    )
