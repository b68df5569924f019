"""What the saved model holds, and that it follows the target."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from bids_ecgcn import AnalysisWarning, load_model
from tests.analyses.test_targets import SEVERITY, STAGE, graded
from tests.studies import Study, ids

AGE = np.random.default_rng(0).uniform(20, 60, 48)


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    study = Study(tmp_path_factory.mktemp("saved"), cli)
    for n, (name, series) in enumerate(zip(ids(48), graded(), strict=True)):
        series[:, 7] *= n < 4  # Four people have this region
        study.add(name, series[: 91 if n == 9 else None], tr=2.125 if n == 5 else 2.0)
        study.add(name, series[: 91 if n == 9 else None, :5], 2.125 if n == 5 else 2.0, "Coarse")
    return study.extract(atlas=["Test", "Coarse"]).describe(
        severity=SEVERITY,
        stage=np.array(["mild", "moderate", "severe"])[STAGE],
        age=AGE,
        site=["village"] * 4 + ["north", "south"] * 22,
        volume=np.linspace(1000, 2000, 48),
    )


def numbers_in(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in numbers_in(part)]
    return [value] if isinstance(value, int | float) else []


def test_it_holds_nothing_about_one_person(study):
    args = ["--outcome", "severity", "--harmonize", "site", "--covariates", "age"]
    models = "ecgcn-plus,tangent+ridge,pearson+ridge,cpm,demographics"
    study.verdict(*args, "--features", "volume", model=models)
    record = study.record("model/model.json")
    arrays = load_file(study.folder / "model/model.safetensors")
    assert record["Holds"] and not any(48 in each.shape for each in arrays.values())
    held = np.concat([numbers_in(record), *(each.ravel() for each in arrays.values())])
    for own in (AGE.min(), AGE.max(), SEVERITY.min(), SEVERITY.max(), 91, 2.125, 1000, 2000):
        assert not np.isclose(held, own, rtol=1e-6, atol=0).any(), own
    assert "village" not in json.dumps(record)
    rare = np.triu_indices(8, 1)[1] == 7
    for name, values in arrays.items():
        if values.shape == (8, 8):
            assert not values[7, :7].any() and not values[:7, 7].any(), name
        elif 28 in values.shape and "scales" not in name:
            assert not values.compress(rare, values.shape.index(28)).any(), name


@pytest.mark.parametrize(
    "args",
    ["--outcome severity --features volume", "--label-column stage --classes mild severe moderate"],
)
def test_new_people_are_scored_for_any_target(study, cli, tmp_path, capsys, args):
    assert study.verdict(*args.split(), model="ecgcn-plus")["p_adjusted"] < 0.05
    some = np.argsort(SEVERITY)[[0, 47]]
    call = [study.tree.root, tmp_path, "participant", "--model", study.folder, "--nprocs", 1]
    call += ["--participant-label", *np.array(ids(48))[some], "--atlas", "Test"]
    assert cli(*call) == 2 and "--atlas Test Coarse" in capsys.readouterr().err
    assert cli(*call, "Coarse") == 0
    low, high = (
        pd.read_csv(tmp_path / name / f"{name}_prediction.tsv", sep="\t").iloc[0]
        for name in np.array(ids(48))[some]
    )
    series = [graded()[n] for n in some]
    series = [each * (np.arange(8) < 7) for each in series]
    people = [{"Test": each, "Coarse": each[:, :5]} for each in series]
    table = pd.read_csv(study.tree.root / "participants.tsv", sep="\t").iloc[some]
    predicted = load_model(study.folder / "model").predict(people, table).tolist()
    page = (tmp_path / f"{high['participant_id']}.html").read_text()
    if "outcome" in args:
        assert (low["score"], high["score"]) == pytest.approx((40, 60), abs=4)
        assert predicted == pytest.approx([low["score"], high["score"]], abs=1e-2)
        assert "predicts that this person's severity is" in page
    else:
        assert (low["predicted"], high["predicted"]) == ("mild", "severe") == tuple(predicted)
        assert high["score_severe"] == pytest.approx(high["score"]) and "<b>severe</b>" in page
    if "features" in args:
        assert "feature_out_of_range" not in str(low["flags"])
        microlitres = table.assign(volume=table["volume"] * 1000)
        with pytest.warns(AnalysisWarning, match="check the units: volume"):
            load_model(study.folder / "model").predict(people, microlitres)
        microlitres.to_csv(tmp_path / "microlitres.tsv", sep="\t", index=False)
        assert cli(*call, "Coarse", "--participants-file", tmp_path / "microlitres.tsv") == 0
        name = low["participant_id"]
        assert "feature_out_of_range" in (tmp_path / name / f"{name}_prediction.tsv").read_text()
