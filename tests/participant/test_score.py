"""Train at the group level, then score other people at the participant level."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bids_ecgcn import ConnectomeClassifier, GroupSettings
from bids_ecgcn.core.tables import read_json, read_matrix, read_table
from bids_ecgcn.demo import simulate
from tests.cohorts import SOURCE, TARGET, people, planted, write_parcellated, write_people

QUIET = ("--no-reports", "--nprocs", 1)
BRIEF = (*QUIET, "--folds", 4, "--repeats", 1, "--models")
SERIES, LABELS = planted(42, 10, effect=0.5)
for each in SERIES:  # A pattern that everyone shares, as real brains have
    each[:, 6:] += each[:, 5:6]
TABLE = people(42).assign(group=np.where(LABELS, "patient", "control"), site=["Oslo", "Lima"] * 21)
TABLE.iloc[:2, 0] = 20, 40
NEW, FIRST = slice(30, None), "sub-030"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cli):
    root = tmp_path_factory.mktemp("trained")
    data, out = write_parcellated(root / "in", SERIES[:30], TABLE[:30]), root / "out"
    assert cli(data, out, "participant", *QUIET) == 0
    adjusted = ("ecgcn-plus", "--name", "adjusted", "--harmonize", "site", "--covariates", "age")
    for options in (["ecgcn-plus"], adjusted, ["ecgcn", "--name", "paper", "--epochs", 2]):
        assert cli(data, out, "group", *BRIEF, *options) == 0
    return out / "group"


@pytest.fixture
def score(cli, trained, tmp_path):
    """Write people as a new data set, score them, and return the exit code."""

    def run(series=SERIES[NEW][:1], table=TABLE[NEW][:1], *options, model="main", names=None):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        data = write_parcellated(tmp_path / "in", series, table, names)
        return cli(
            data, tmp_path / "out", "participant", "--model", trained / model, *QUIET, *options
        )

    return run


def prediction(tmp_path, person=FIRST):
    return read_table(tmp_path / "out" / person / f"{person}_prediction.tsv").iloc[0]


@pytest.mark.parametrize("model", ["main", "adjusted"])
def test_new_people_get_the_scores_of_held_out_ones(score, tmp_path, model):
    assert score(SERIES[NEW], TABLE[NEW], model=model) == 0
    rows = [prediction(tmp_path, person) for person in TABLE.index[NEW]]
    settings = GroupSettings(harmonize="site", covariates=("age",)) if model != "main" else None
    fitted = ConnectomeClassifier("ecgcn-plus", settings).fit(SERIES[:30], LABELS[:30], TABLE[:30])
    scores = [row["score"] for row in rows]
    np.testing.assert_allclose(
        scores, fitted.predict_proba(SERIES[NEW], TABLE[NEW])[:, 1], atol=1e-4
    )
    assert roc_auc_score(LABELS[NEW], scores) > 0.9
    assert [row["predicted"] for row in rows] == [each > 0.5 for each in scores]
    assert all(row.isna()["flags"] for row in rows)
    top = read_table(tmp_path / "out" / FIRST / f"{FIRST}_relevance.tsv").iloc[0]
    assert {top["source"], top["target"]} == {f"r{SOURCE}", f"r{TARGET}"}
    assert top["gradient"] > 0


def test_a_large_batch_from_unknown_sites_is_scored_as_each_is_alone():
    fitted = ConnectomeClassifier("ecgcn-plus", GroupSettings(harmonize="site"))
    fitted.fit(SERIES[:16], LABELS[:16], TABLE[:16].assign(site=[*"AB" * 4, *"BA" * 4]))
    new = TABLE[16:].assign(site=None)
    together = fitted.predict_proba(SERIES[16:], new)
    np.testing.assert_allclose(together[:1], fitted.predict_proba(SERIES[16:17], new[:1]), 1e-5)


def test_company_column_order_and_spelling_change_nothing(score, tmp_path):
    score(SERIES[NEW][:3], TABLE[NEW][:3], model="adjusted")
    before = prediction(tmp_path)
    shutil.rmtree(tmp_path / "out")
    table = TABLE[NEW][:1].replace({"F": "female", "M": "male", "A": "a"})
    names = [f"r{n}" for n in range(9, -1, -1)]
    score([SERIES[30][:, ::-1]], table.rename(columns=str.upper), model="adjusted", names=names)
    assert prediction(tmp_path).equals(before)


def test_a_training_subject_gets_the_groups_ec(score, trained, tmp_path):
    assert score(SERIES[:1], TABLE[:1]) == 0
    ours = read_matrix(next((tmp_path / "out").rglob("*groupsem_relmat.tsv")))
    joint = read_matrix(next((trained / "main/connectivity").glob("sub-000*.tsv")))
    np.testing.assert_allclose(ours, joint, atol=2e-3)


@pytest.mark.parametrize(
    ("code", "series", "changes"),
    [
        ("unusual_connectivity", SERIES[30][:, ::-1], {}),
        ("short_scan", SERIES[30][:70], {}),
        ("missing_regions", np.where(np.arange(10) == 3, np.nan, SERIES[30]), {}),
        ("unknown_phenotype", SERIES[30], {"age": np.nan}),
        ("unknown_phenotype", SERIES[30], {"site": "C"}),
        ("phenotype_out_of_range", SERIES[30], {"age": 80}),
    ],
)
def test_unusual_input_is_scored_and_flagged(score, tmp_path, capsys, code, series, changes):
    assert score([series], TABLE[NEW][:1].assign(**changes), model="adjusted") == 0
    assert code in prediction(tmp_path)["flags"].split()
    assert 0 < prediction(tmp_path)["score"] < 1
    assert f"flagged {code}: {FIRST}" in capsys.readouterr().err


def test_phenotypes_may_be_absent_or_in_another_file(score, tmp_path):
    assert score(table=TABLE[NEW][:1][[]]) == 0
    assert prediction(tmp_path)["flags"] == "unknown_phenotype"
    other = write_people(tmp_path / "people.tsv", TABLE)
    assert score(SERIES[NEW][:1], TABLE[NEW][:1][[]], "--participants-file", other) == 0
    assert prediction(tmp_path).isna()["flags"]


@pytest.mark.parametrize(("motion", "flagged"), [(0.6, True), (0.2, False), ("fast", False)])
def test_motion_that_only_the_table_gives_is_flagged(score, tmp_path, motion, flagged):
    assert score(table=TABLE[NEW][:1].assign(mean_fd=motion)) == 0
    assert ("high_motion" in str(prediction(tmp_path)["flags"])) == flagged


def test_a_bad_cell_fails_only_that_person(score, tmp_path, capsys):
    table = TABLE[NEW][:3].astype(object)
    table.loc[FIRST, "age"] = "old"
    assert score(SERIES[NEW][:3], table) == 1
    assert f"row {FIRST}: 'old' is not an age" in capsys.readouterr().err
    scored = sorted(path.parent.name for path in tmp_path.glob("out/*/*_prediction.tsv"))
    assert scored == list(table.index[1:])


def test_a_model_at_chance_says_so_with_every_score(cli, score, tmp_path):
    data = write_parcellated(tmp_path / "null", planted(30, 10, effect=0)[0], TABLE[:30])
    assert cli(data, tmp_path / "first", "participant", *QUIET) == 0
    assert cli(data, tmp_path / "first", "group", *BRIEF, "ecgcn-plus") == 0
    assert score(model=tmp_path / "first/group/main") == 0
    assert "model_at_chance" in prediction(tmp_path)["flags"]
    area = read_table(tmp_path / "first/group/main/verdicts.tsv").iloc[0]
    saved = read_json(tmp_path / "out" / FIRST / f"{FIRST}_prediction.json")["AUC"]
    assert saved == pytest.approx(area[["auc", "ci_low", "ci_high"]].tolist(), abs=1e-3)


def test_reruns_leave_no_stale_score(score, cli, tmp_path, capsys):
    score()
    first, data, out = prediction(tmp_path)["score"], tmp_path / "in", tmp_path / "out"
    score(model="adjusted")
    assert prediction(tmp_path)["score"] != first
    assert cli(data, out, "participant", *QUIET) == 0
    assert len(list(out.rglob("*_prediction.tsv"))) == 1  # The series are still the ones scored
    assert cli(data, out, "participant", *QUIET, "--min-seconds", 9999, "--overwrite") == 0
    assert "scores were withdrawn" in capsys.readouterr().err
    assert not [p for n in ("prediction", "relevance", "groupsem") for p in out.rglob(f"*{n}*")]


def edit(**changes):
    def change(folder):
        path = folder / "model.json"
        path.write_text(json.dumps(read_json(path) | changes))

    return change


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.json").unlink(), "has no model.json"),
        (lambda folder: (folder / "model.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "model.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "damaged"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (edit(Case="control"), "damaged"),
        (edit(ModelVersion=99), "upgrade"),
    ],
)
def test_a_bad_model_is_refused_before_any_work(score, trained, tmp_path, capsys, spoil, message):
    spoil(shutil.copytree(trained / "main/model", tmp_path / "model"))
    assert score(model=tmp_path / "model") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_papers_model_and_other_regions_are_refused(score, tmp_path, capsys):
    assert score(model="paper") == 2
    assert "ecgcn only scores people who were there" in capsys.readouterr().err
    assert score(names=[f"r{n}" for n in range(1, 11)]) == 2
    assert "only one of them has r0, r10" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_images_must_be_denoised_and_parcellated_alike(cli, trained, tmp_path, capsys):
    study, model = simulate(tmp_path / "in", 8, 120, voxel=16), tmp_path / "first/group/main/model"
    common = ("participant", "--atlas", study.atlas, *QUIET)
    assert cli(study.root, tmp_path / "first", *common) == 0
    assert cli(study.root, tmp_path / "first", "group", *BRIEF, "ecgcn-plus") == 0
    again = (study.root, tmp_path / "out", *common, "--participant-label", "01", "--model")
    assert cli(*again, model, "--denoise", "24p", "--gsr") == 2
    assert "--denoise is basic, not 24p; --gsr is off, not on" in capsys.readouterr().err
    assert cli(*again, model, "--gsr", "--dry-run") == 2
    assert cli(*again, trained / "main") == 2
    assert "the input is parcellated, not images; --atlas is Test" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert cli(*again, model, "--max-mean-fd", 9, "--overwrite") == 0
    assert 0 < prediction(tmp_path, "sub-01")["score"] < 1

    assert cli(*again[:-1], "--gsr", "--overwrite") == 0
    shutil.rmtree(study.root / "sub-01/func")
    assert cli(*again, model, "--gsr", "--overwrite") == 2
    assert "--gsr is off, not on" in capsys.readouterr().err


def test_adjusting_for_the_diagnosis_is_refused(cli, trained, capsys):
    folders = trained.parents[1] / "in", trained.parent
    assert cli(*folders, "group", "--covariates", "group", "--name", "leak") == 2
    assert "--covariates group would hand" in capsys.readouterr().err
    assert cli(*folders, "group", "--harmonize", "age", "--name", "ages") == 2
    assert "would leave most people as they are" in capsys.readouterr().err
    assert cli(*folders, "group", "--harmonize", "site", "--fold-column", "site") == 2
    assert "no fold trains on two" in capsys.readouterr().err


def test_the_model_names_nobody(trained):
    assert not any(b"sub-" in path.read_bytes() for path in (trained / "main/model").iterdir())


def test_scoring_imports_no_heavy_library(trained, tmp_path):
    data = write_parcellated(tmp_path / "in", SERIES[NEW][:1], TABLE[NEW][:1])
    code = (
        "import sys, bids_ecgcn as b; *dirs, model = sys.argv[1:];"
        "b.run_participant(*dirs, b.ParticipantSettings(model=model, no_reports=True, nprocs=1));"
        "assert not {'torch', 'sklearn', 'scipy.stats', 'scipy.optimize'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, data, tmp_path / "out", trained / "main"], check=True
    )
    assert 0 < prediction(tmp_path)["score"] < 1
