"""`combine`: its model is the sum of the cohorts', and nobody counts twice."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

from bids_ecgcn import load_model
from bids_ecgcn.cli.tools import main
from bids_ecgcn.cohort.compatibility import target_mismatch
from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.store.saved_model import read_model
from tests.report.test_schema import undescribed
from tests.studies import Study, brains
from tests.trees import contents

COUNT = 36
STAGE = np.arange(COUNT) % 3
STAGES = ("control", "mild", "severe")
QUICK = ("--folds", 3, "--permutations", 0)


def scans(seed):
    series = brains(COUNT, volumes=100, regions=10, seed=seed)
    for each, stage in zip(series, STAGE, strict=True):
        each[:, 4] += 0.3 * stage * each[:, 1]
    return series


def site(folder, cli, seed, control="control", atlas="Test"):
    study = Study(folder, cli)
    for n, series in enumerate(scans(seed)):
        study.add(f"sub-{n:03}", series, atlas=atlas)
    rng = np.random.default_rng(seed)
    return study.extract().describe(
        group=np.where(STAGE > 0, "patient", control),
        stage=np.array(STAGES)[STAGE],
        severity=50 + 10 * STAGE + rng.normal(size=COUNT),
        age=rng.uniform(20, 60, COUNT).round(1),
    )


def trained(study, name, *args, model="multiview+ridge"):
    """`stage` says the same as the other outcomes, and would confound them."""
    free = () if "stage" in args else ("--not-confounds", "stage")
    assert study.group(*QUICK, "--models", model, "--name", name, *free, *args) == 0
    return study.tree.out / "group" / name / "model"


def combine(*folders):
    with pytest.raises(SystemExit) as stop:
        main(["combine", *map(str, folders)])
    return stop.value.code


@pytest.fixture(scope="module")
def sites(tmp_path_factory, cli):
    controls = ("control", "HC", "control", "control")
    return [site(tmp_path_factory.mktemp("site"), cli, *each) for each in enumerate(controls)]


@pytest.fixture(scope="module")
def models(sites):
    """The second calls its controls HC, and the third has cases and controls swapped."""
    return [
        trained(sites[0], "north", model="ecgcn-plus"),
        trained(sites[1], "south"),
        trained(sites[2], "east", "--case", "control", "--control", "patient"),
    ]


@pytest.fixture(scope="module")
def combined(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("combined")
    assert combine(out, *models) == 0
    return out


def table(path):
    return pd.read_csv(path, sep="\t")


def test_the_connections_are_pooled_as_statsmodels_does(combined, models):
    edges = table(combined / "edges.tsv")
    assert " ".join(edges) == "measure source target effect se p q i2 cohorts"
    assert edges["q"][0] < 1e-4
    assert "r4" in (edges["source"][0], edges["target"][0])
    places = ["measure", "source", "target"]
    own = [table(model.parent / "edges.tsv").set_index(places) for model in models]
    for edge in edges.itertuples():
        rows = pd.DataFrame([each.loc[edge.measure, edge.source, edge.target] for each in own])
        effects = rows["effect"].to_numpy() * [1, 1, -1]
        expected = combine_effects(effects, (effects / rows["robust_t"].to_numpy()) ** 2)
        assert edge.effect == pytest.approx(expected.mean_effect_re, abs=1e-4)
        assert edge.se == pytest.approx(expected.sd_eff_w_re, rel=1e-3)
    assert undescribed(list(combined.glob("*.tsv"))) == []
    assert table(combined / "cohorts.tsv")["cases"].tolist() == [24] * 3
    assert "Forest plot" in (combined / "index.html").read_text()


def test_table_one_is_that_of_everyone(combined, sites):
    people = pd.concat(table(each.tree.root / "participants.tsv") for each in sites[:3])
    ages = people.query("group == 'patient'")["age"]
    row = read_model(combined).findings.demographics.set_index("variable").loc["age"]
    assert [row.case_n, row.case_mean, row.case_sd] == pytest.approx([72, ages.mean(), ages.std()])


@pytest.mark.filterwarnings("ignore:phenotypes lacks age")
def test_it_scores_as_the_sum_of_the_cohorts_does(combined, models):
    def decisions(folder):
        fitted = read_model(folder).parts.fitted
        chances = load_model(folder).predict_proba(scans(3))
        patients = chances[:, list(load_model(folder).classes_).index("patient")]
        return np.log(patients / (1 - patients)) / fitted.link.slope

    found = decisions(combined)
    assert np.corrcoef(found, sum(map(decisions, models)))[0, 1] > 0.99
    assert roc_auc_score(STAGE > 0, found) > 0.85


def test_combining_in_steps_gives_the_same(combined, models, tmp_path):
    assert combine(tmp_path / "two", *models[:2]) == 0
    assert combine(tmp_path / "three", tmp_path / "two", models[2]) == 0
    for name in ("edges.tsv", "cohorts.tsv"):
        pd.testing.assert_frame_equal(table(tmp_path / "three" / name), table(combined / name))
    one, other = (load_model(x).predict_proba(scans(3)) for x in (combined, tmp_path / "three"))
    np.testing.assert_allclose(one, other, atol=1e-4)


def test_both_levels_take_it(combined, sites):
    new = sites[3]
    assert new.cli(new.tree.root, new.tree.out, "group", "--model", combined, "--nprocs", 1) == 0
    assert new.read("verdicts")["verdict"][0] == "shown"
    args = ("--model", combined / "model", "--participant-label", "000", "--nprocs", 1)
    assert new.cli(new.tree.root, new.tree.out, "participant", *args) == 0
    score = table(next(new.tree.out.glob("sub-000/*prediction.tsv")))["score"][0]
    assert score == pytest.approx(new.read("predictions")["score"][0], abs=1e-5)


def test_a_cohort_in_it_is_no_external_cohort(combined, sites, models, tmp_path, capsys):
    own = sites[0].tree
    args = ("group", "--model", combined, "--name", "test", "--no-reports", "--nprocs", 1)
    assert sites[0].cli(own.root, own.out, *args) != 0
    assert "was trained on 36 of these" in capsys.readouterr().err
    shutil.copytree(own.out, tmp_path / "out", ignore=shutil.ignore_patterns("group"))
    assert sites[0].cli(own.root, tmp_path / "out", *args) != 0
    assert "no external cohort" in capsys.readouterr().err


def test_a_number_and_several_groups(sites, tmp_path):
    numbers = [
        trained(each, "severity", "--outcome", "severity", "--not-confounds", "group", "stage")
        for each in sites[::2]
    ]
    assert combine(tmp_path / "number", *numbers) == 0
    errors = load_model(tmp_path / "number").predict(scans(3)) - 50 - 10 * STAGE
    assert np.abs(errors).mean() < 5
    orders = zip(sites[::2], (STAGES, STAGES[1:] + STAGES[:1]), strict=True)
    several = [trained(x, "stage", "--label-column", "stage", "--classes", *o) for x, o in orders]
    assert combine(tmp_path / "several", *several) == 0
    assert (
        np.mean(load_model(tmp_path / "several").predict(scans(3)) == np.array(STAGES)[STAGE]) > 0.6
    )
    assert table(tmp_path / "several/edges.tsv").empty


def test_refusals_give_the_reason(combined, sites, models, tmp_path, cli, capsys):
    again = trained(sites[0], "again", "--random-seed", 5, "--include", "age > 21")
    other_atlas = trained(site(tmp_path / "other", cli, 7, atlas="Other"), "main")
    baseline = trained(sites[3], "baseline", model="pearson+ridge")
    mild = trained(
        sites[3], "mild", "--label-column", "stage", "--case", "mild", "--control", "control"
    )
    confounded = site(tmp_path / "confounded", cli, 8)
    confounded.describe(
        stage=STAGE, group=np.where(STAGE, "patient", "control"), site=np.where(STAGE, "a", "b")
    )
    for folders, reason in [
        ([models[0]], "two or more"),
        ([models[0], models[0]], "the same cohort"),
        ([models[0], again], "the same cohort"),
        ([combined, again], "the same cohort (north)"),
        ([models[0], other_atlas], "the atlas is Test there, but Other here"),
        ([models[0], mild], "the groups are"),
        ([models[0], baseline], "is not saved"),
        ([models[0], trained(confounded, "main")], "is confounded"),
        ([models[0], tmp_path], "has no model.json"),
    ]:
        capsys.readouterr()
        assert combine(tmp_path / "out", *folders) != 0
        assert reason in capsys.readouterr().err
        assert not (tmp_path / "out").exists()


def test_nothing_of_the_users_is_lost(combined, models, tmp_path):
    for folder in (models[0], models[0].parent):
        before = contents(folder)
        assert combine(folder, *models[1:]) != 0
        assert contents(folder) == before
    out = shutil.copytree(combined, tmp_path / "out")
    (out / "edges.tsv").write_text("mine")
    assert combine(out, *models[:2]) == 0
    assert [path.read_text() for path in out.glob("edges.yours-*")] == ["mine"]
    assert json.loads((out / "model/model.json").read_text())["People"] == 2 * COUNT


def test_targets_that_only_look_alike():
    def two(column, *names):
        return TwoGroups(np.empty(0, int), column, names)

    assert not target_mismatch(two("dx", "HC", "MDD"), two("group", "mdd", "Control"))
    assert not target_mismatch(two("dx", "2", "1"), two("DX", "2", "1"))
    assert target_mismatch(two("dx", "2", "1"), two("dx", "1", "2"))
    assert target_mismatch(two("dx", "2", "1"), two("sex", "2", "1"))
    assert target_mismatch(Number(np.empty(0), "age"), Number(np.empty(0), "iq"))
