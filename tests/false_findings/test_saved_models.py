"""One reader of phenotypes: training and every way of scoring read a person alike."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer, roc_auc_score

from bids_ecgcn import AnalysisWarning, ConnectomeClassifier, InputError, load_model
from bids_ecgcn.inputs.phenotypes.columns import category_if_coded
from tests.studies import Study, brains, ids
from tests.trees import Tree

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")


def state_in_sidecars(study, fields):
    for subject, own in zip(ids(len(fields)), fields, strict=True):
        (path,) = (study.tree.root / subject).rglob("*.json")
        path.write_text(json.dumps({"RepetitionTime": 2, **own}))


def test_scanners_in_sidecars_join_the_tables_and_a_rerun_finds_them(tmp_path, cli):
    study = Study(tmp_path, cli)
    for name, series in zip(ids(16), brains(16), strict=True):
        study.add(name, series)
    state_in_sidecars(study, [{"Manufacturer": "GE"}] * 8 + [{"Manufacturer": "Siemens"}] * 8)
    (study.tree.root / "timeseries.json").write_text('{"MagneticFieldStrength": 3}')
    study.extract().describe(group=["control"] * 8 + ["patient"] * 8, coil=["a", "b"] * 8)
    # As the outputs of an earlier release are
    for path in study.tree.out.glob("sub-*/**/*.json"):
        path.write_text(path.read_text().replace('"Scanner"', '"Unknown"'))
    assert study.tree.run().reused == 16
    assert study.verdict()["verdict"] == "confounded"
    expected = ["a GE 3.0", "b GE 3.0"] * 4 + ["a Siemens 3.0", "b Siemens 3.0"] * 4
    assert study.read("cohort")["scanner"].tolist() == expected


def test_an_images_scanner_is_recorded(tmp_path):
    tree = Tree(tmp_path)
    tree.add("sub-01_task-rest")
    (tree.root / "task-rest_bold.json").write_text('{"DeviceSerialNumber": "35177"}')
    tree.run()
    (run,) = json.loads((tree.out / "sub-01/sub-01_status.json").read_text())["Runs"]
    assert run["Scanner"] == {"DeviceSerialNumber": "35177"}


@pytest.mark.parametrize(
    ("name", "values", "coded"),
    [
        ("batch", [1, 2, 3, np.nan] * 5, True),
        ("age", [9, 10, 11, 12] * 5, False),
        ("runs", [1, 2, 3, 4] * 5, False),
        ("dose", [0.5, 1, 2, 3] * 5, False),
        ("iq", range(90, 110), False),
    ],
)
def test_only_a_few_whole_numbers_are_codes(name, values, coded):
    given = pd.Series(values, name=name, dtype=float)
    expected = pd.Series(["1", "2", "3", None] * 5, name=name, dtype="str") if coded else given
    pd.testing.assert_series_equal(category_if_coded(given), expected)


COUNT = 48
CASE = np.arange(COUNT) % 2 == 1
GROUPS = np.where(CASE, "autism", "control")
PLUS = ("--models", "ecgcn-plus", "--permutations", 0)


def people(seed, effect=0.5):
    """Their series, in which every column of the table shows, and that table."""
    rng = np.random.default_rng(seed)
    series = np.array(brains(COUNT, volumes=100, seed=seed)).round(5)
    table = pd.DataFrame(
        {
            "group": GROUPS,
            "age": rng.uniform(20, 60, COUNT).round(1),
            "site": rng.permutation(COUNT) % 2 + 1,
            "batch": rng.permutation(COUNT) % 3 + 1,
            "tr": rng.choice([1.5, 2.0, 2.5], COUNT),
            "Manufacturer": rng.choice(["GE", "Philips"], COUNT),
        }
    )
    causes = [effect * CASE, table.site - 1, table.batch == 2, table.tr - 2]
    causes.append(table.Manufacturer == "GE")
    for region, cause in enumerate(causes):
        series[:, :, region] += np.array(cause, float)[:, None] * series[:, :, region + 6]
    return series.round(5), table


def written(folder, cli, series, table):
    study = Study(folder, cli)
    for name, own in zip(ids(len(series)), series, strict=True):
        study.add(name, own, tr=None)
    return study.extract(min_seconds=0).describe(**table)


def scored_alone(study, model, *args, out=None):
    out = out or study.tree.out
    call = ("participant", "--model", model, "--min-seconds", 0, "--no-reports", "--nprocs", 1)
    assert study.cli(study.tree.root, out, *call, *args) == 0
    paths = sorted(out.glob("sub-*/*_prediction.tsv"))
    return pd.concat([pd.read_csv(path, sep="\t") for path in paths])["score"].to_numpy()


def validate(study, model, *args):
    call = ("group", "--model", model, "--no-reports", "--nprocs", 1, *args)
    return study.cli(study.tree.root, study.tree.out, *call)


ADJUSTED = {"harmonize": "site", "covariates": ["repetition_time", "scanner", "batch"]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cli):
    study = written(tmp_path_factory.mktemp("trained"), cli, *people(0))
    assert study.group(*PLUS, "--harmonize", "site", "--covariates", *ADJUSTED["covariates"]) == 0
    return study


@pytest.fixture(scope="module")
def fitted():
    series, table = people(0)
    return ConnectomeClassifier(**ADJUSTED).fit(series, GROUPS, table.drop(columns="group"))


def test_every_way_of_scoring_gives_the_score_of_the_fitted_model(trained, fitted, tmp_path, cli):
    series, table = people(1)
    expected = fitted.predict_proba(series, table)
    for name in ("tr", "Manufacturer", "batch", "site"):
        shuffled = table.assign(**{name: table[name].to_numpy()[::-1]})
        assert np.abs(fitted.predict_proba(series, shuffled) - expected).max() > 0.01, name
    # A further column about the scanner, which training did not have, changes nothing.
    new = written(tmp_path, cli, series, table.assign(coil="head32"))
    alone = scored_alone(new, trained.folder, "--same-sites")
    np.testing.assert_allclose(alone, expected[:, 0], atol=1e-3)
    assert validate(new, trained.folder, "--same-sites") == 0
    np.testing.assert_allclose(new.read("predictions")["score"], alone, atol=1e-5)
    loaded = load_model(trained.folder, same_sites=True)
    np.testing.assert_allclose(loaded.predict_proba(series, table)[:, 0], alone, atol=1e-5)
    one = loaded.predict_proba(series[:1], table[:1].astype({"batch": float}))
    np.testing.assert_allclose(one[0, 0], alone[0], atol=1e-5)


def test_scikit_learn_scores_a_loaded_model_as_a_fitted_one(trained, fitted):
    series, table = people(1)
    X = table.assign(series=list(series))
    loaded = load_model(trained.folder, same_sites=True)
    assert loaded.classes_.tolist() == fitted.classes_.tolist() == ["autism", "control"]
    auc = get_scorer("roc_auc")(loaded, X, GROUPS)
    assert auc == pytest.approx(roc_auc_score(CASE, fitted.predict_proba(X)[:, 0]), abs=0.01)
    assert auc > 0.8


def test_several_coded_groups_are_sorted_as_numbers(tmp_path, cli):
    series, table = people(0)
    stage = table["batch"].map({1: 10, 2: 2, 3: 1})
    study = written(tmp_path, cli, series, {"group": stage})
    assert study.group(*PLUS, "--classes", 2, 10, 1) == 0
    loaded = load_model(study.folder)
    assert loaded.classes_.tolist() == [1, 2, 10]
    series, table = people(1)
    assert roc_auc_score(table["batch"] == 2, loaded.predict_proba(series)[:, 1]) > 0.9


def test_another_data_sets_site_1_is_new(trained, fitted, tmp_path, cli, capsys):
    series, table = people(1)
    table["batch"] = np.nan
    expected = fitted.predict_proba(series, table.assign(site="elsewhere"))[:, 0]
    new = written(tmp_path, cli, series, table)
    np.testing.assert_allclose(scored_alone(new, trained.folder), expected, atol=1e-3)
    assert "--same-sites" in capsys.readouterr().err
    assert validate(new, trained.folder) == 0
    np.testing.assert_allclose(new.read("predictions")["score"], expected, atol=1e-3)
    assert '"AtTrainingSites": 0' in (new.folder / "settings.json").read_text()
    with pytest.warns(AnalysisWarning, match="same_sites"):
        scores = load_model(trained.folder).predict_proba(series, table)
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-3)


def test_people_of_the_training_data_set_keep_their_site(trained, fitted, tmp_path):
    series, table = people(0)
    expected = fitted.predict_proba(series, table)[:2, 0]
    two = ("--participant-label", *ids(2))
    scores = scored_alone(trained, trained.folder, *two, out=tmp_path / "out")
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    copy = shutil.copytree(trained.folder / "model", tmp_path / "model")
    np.testing.assert_allclose(scored_alone(trained, copy, *two), expected, atol=1e-3)


def test_a_scanner_in_sidecars_is_read_for_new_people(tmp_path, cli):
    studies = []
    for seed in (0, 1):
        series, table = people(seed)
        study = Study(tmp_path / str(seed), cli)
        for name, own in zip(ids(COUNT), series, strict=True):
            study.add(name, own)
        state_in_sidecars(study, table[["Manufacturer"]].to_dict("records"))
        studies.append(study.extract(min_seconds=0).describe(group=GROUPS))
    assert studies[0].group(*PLUS, "--harmonize", "scanner") == 0
    loaded = load_model(studies[0].folder)
    expected = loaded.predict_proba(series, pd.DataFrame({"scanner": table["Manufacturer"]}))
    assert np.abs(expected - loaded.predict_proba(series)).max() > 0.01
    scores = scored_alone(studies[1], studies[0].folder)
    np.testing.assert_allclose(scores, expected[:, 0], atol=1e-5)


def test_batches_coded_as_numbers_are_removed_as_letters_are():
    series, table = people(0)
    letters = table[["batch"]].replace({1: "a", 2: "b", 3: "c"})
    scores = []
    for known in (table[["batch"]], letters):
        model = ConnectomeClassifier(covariates=["batch"], phenotypes=["batch"])
        model.fit(series[:40], GROUPS[:40], known[:40])
        scores.append(model.predict_proba(series[40:], known[40:]))
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_columns_in_another_order_are_refused(trained, tmp_path, cli, capsys):
    series, table = people(1)
    series = series[:, :, np.random.default_rng(0).permutation(12)]
    new = written(tmp_path, cli, series, table)
    assert validate(new, trained.folder) == 2
    assert cli(new.tree.root, tmp_path / "other", "participant", "--model", trained.folder) == 2
    assert capsys.readouterr().err.count("in another order") == 2
    with pytest.raises(InputError, match="in another order"):
        load_model(trained.folder).predict(series, table)


def test_a_file_of_features_with_few_matching_ids_is_refused(trained, tmp_path, capsys):
    names = ids(10) + [f"sub-x{n}" for n in range(COUNT - 10)]
    measures = pd.DataFrame({"participant_id": names, "thickness": np.linspace(2, 3, COUNT)})
    measures.to_csv(tmp_path / "own.tsv", sep="\t", index=False)
    assert trained.group("--name", "own", "--features", tmp_path / "own.tsv") == 2
    assert f"only 10 of the {COUNT}" in capsys.readouterr().err


def test_validation_repeats_that_connectivity_adds_nothing(tmp_path, cli):
    studies = []
    for seed in (0, 1):
        thickness = 2.5 * CASE + np.random.default_rng(seed).normal(size=COUNT)
        table = {"group": GROUPS, "thickness": thickness}
        studies.append(written(tmp_path / str(seed), cli, people(seed, effect=0)[0], table))
    assert studies[0].group(*PLUS, "--features", "thickness") == 0
    tree = studies[1].tree
    assert cli(tree.root, tree.out, "group", "--model", studies[0].folder, "--nprocs", 1) == 0
    assert "But in training, connectivity" in (tree.out / "group_main.html").read_text()
    for study in studies:
        verdict = study.read("verdicts").iloc[0]
        assert verdict["verdict"] == "shown"
        assert "connectivity is not shown to add" in verdict["statement"]


def test_the_models_folder_says_what_it_gives_away(trained):
    assert "gives away that person's diagnosis" in (trained.folder / "model/README.txt").read_text()


def test_scores_of_another_outcome_are_not_replaced(trained, tmp_path, cli, capsys):
    other = written(tmp_path / "other", cli, *people(1))
    assert other.group(*PLUS, "--outcome", "age") == 0
    out = tmp_path / "scored"
    first = scored_alone(other, trained.folder / "model", out=out)
    call = ("participant", "--model", other.folder / "model", "--min-seconds", 0, "--no-reports")
    assert cli(other.tree.root, out, *call) == 2
    assert "and --model predicts age" in capsys.readouterr().err
    assert pd.read_table(next(out.glob("sub-000/*_prediction.tsv")))["score"][0] == first[0]
    assert scored_alone(other, other.folder / "model", "--overwrite", out=out).min() > 1
