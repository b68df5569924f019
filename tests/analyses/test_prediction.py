"""The group level through the command line."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bids_ecgcn import GroupSparseEC
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.linear import Ridge
from tests.cohorts import people, planted, write_parcellated, write_people

QUICK = ["--no-reports", "--nprocs", 1, "--folds", 3, "--repeats", 1, "--epochs", 30]
RIDGE = [*QUICK, "--models", "pearson+ridge"]


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    root = tmp_path_factory.mktemp("study")
    series, labels = planted(24)
    series[5] = series[2]
    series[7][:, 6] = 0
    table = people(24).assign(group=np.where(labels, "MDD", "control"), site=list("aabb") * 6)
    table["group"] = table["group"].mask(table.index == "sub-005", table["group"].iloc[2])
    write_parcellated(root / "in", series, table)
    assert cli(root / "in", root / "out", "participant", "--no-reports", "--nprocs", 1) == 0
    return root, series, table


@pytest.fixture
def group(study, cli, tmp_path):
    """Run on a moved copy of the outputs, with no input but a table."""
    root, _, table = study
    shutil.copytree(root / "out", tmp_path / "out")

    def run(*args, table=table):
        (tmp_path / "in").mkdir(exist_ok=True)
        write_people(tmp_path / "in" / "participants.tsv", table)
        return cli(tmp_path / "in", tmp_path / "out", "group", *args)

    run.folder = tmp_path / "out" / "group" / "main"
    run.read = lambda name: pd.read_csv(run.folder / f"{name}.tsv", sep="\t")
    return run


def test_outputs_agree_with_each_other_and_the_api(study, group, tmp_path):
    models = ["ecgcn", "tangent+ridge", "demographics"]
    assert group(*QUICK, "--repeats", 2, "--permutations", 2, "--models", *models) == 0
    predictions, metrics = group.read("predictions"), group.read("metrics")
    assert len(predictions) == 3 * 2 * 24
    assert predictions.groupby(["repeat", "participant_id"])["fold"].nunique().max() == 1
    truth = study[2]["group"].eq("MDD")[predictions["participant_id"]]
    np.testing.assert_array_equal(predictions["truth"], truth)
    by_fold = predictions.groupby(["model", "repeat", "fold"]).apply(
        lambda rows: roc_auc_score(rows["truth"], rows["score"])
    )
    area = metrics[metrics["metric"] == "auc"].set_index("model")
    np.testing.assert_allclose(area["mean"], by_fold.groupby("model").mean()[area.index], atol=1e-6)
    assert area["inference"].tolist() == ["transductive", "inductive", "inductive"]
    assert group.read("comparisons")["model"].tolist() == models[1:]
    assert set(group.read("relevance").loc[0, ["source", "target"]]) == {"r1", "r4"}
    assert len(group.read("permutations")) == 3 * 3
    assert group.read("verdicts")["beats_chance"][1], "two permutations cannot reach 0.05"
    assert not group.read("orientation")["oriented"].any()

    (path,) = group.folder.glob("connectivity/sub-007_*meas-groupsem_relmat.tsv")
    written = pd.read_csv(path, sep="\t", index_col="source\\target")
    assert written["r6"].isna().all()
    np.testing.assert_allclose(
        written.fillna(0), GroupSparseEC().fit_transform(study[1])[7], atol=1e-3
    )
    for path in group.folder.rglob("*.*"):
        assert str(tmp_path).encode() not in path.read_bytes()
        if path.suffix == ".tsv":
            assert json.loads(path.with_suffix(".json").read_text())["Description"]


def test_everyone_is_accounted_for(study, group):
    table = study[2].drop("sub-000")
    table.loc["sub-001", "group"] = None
    table.loc["sub-003", "group"] = "bipolar"
    table.loc["sub-004", "age"] = np.nan
    table.loc["sub-999"] = table.loc["sub-010"]
    assert group(*RIDGE, "--case", "mdd", "--control", "control", table=table) == 0
    cohort = group.read("cohort").set_index("participant_id")
    assert cohort.loc[~cohort["included"], "reason"].to_dict() == {
        "sub-000": "not in the participants table",
        "sub-001": "no group in the participants table",
        "sub-003": "group is bipolar, neither MDD nor control",
        "sub-999": "no participant outputs",
    }
    assert set(group.read("predictions")["participant_id"]) == set(cohort.index[cohort["included"]])
    assert cohort.loc["sub-007", "missing_regions"] == 1


def test_identical_series_and_families_share_a_fold(study, group):
    table = study[2].assign(family=["x", None, None, "x"] + ["NA"] * 20)
    assert group(*RIDGE, "--repeats", 6, "--keep-together", "family", table=table) == 0
    folds = group.read("predictions").pivot(index="repeat", columns="participant_id", values="fold")
    assert folds["sub-002"].equals(folds["sub-005"]) and folds["sub-000"].equals(folds["sub-003"])
    assert not folds["sub-008"].equals(folds["sub-009"])
    assert group.read("cohort").set_index("participant_id")["identical_to"]["sub-002"] == "sub-005"


def test_imaging_is_weighed_against_demographics_unasked(study, group):
    assert group(*RIDGE, table=study[2][["group"]]) == 0
    assert group.read("verdicts").loc[0, "verdict"] == "shown"
    older = study[2].assign(age=study[2]["age"] + 40 * study[2]["group"].eq("MDD"))
    assert group(*RIDGE, table=older) == 0
    assert group.read("verdicts").loc[0, ["verdict", "confounded_by"]].tolist() == [
        "confounded",
        "age",
    ]


def test_leaving_sites_out(group):
    assert group(*RIDGE, "--fold-column", "site") == 0
    assert group.read("folds")[["left_out", "tested_on"]].values.tolist() == [["a", 12], ["b", 12]]


def test_a_rerun_drops_stale_tables_and_keeps_the_users_files(group):
    assert group(*RIDGE[1:], "--permutations", 2) == 0
    (group.folder / "notes.txt").write_text("mine")
    (group.folder / "figures" / "edited.svg").write_text("mine")
    assert group(*RIDGE) == 0
    assert not (group.folder.parents[1] / "group_main.html").exists()
    assert [path.name for path in (group.folder / "figures").iterdir()] == ["edited.svg"]
    assert not (group.folder / "permutations.tsv").exists()
    assert (group.folder / "notes.txt").read_text() == "mine"
    assert [path.name for path in group.folder.parent.iterdir()] == ["main"]


def test_a_dry_run_writes_nothing(group, capsys):
    assert group(*RIDGE, "--dry-run") == 0
    assert "cases (MDD)" in capsys.readouterr().err
    assert not group.folder.parent.exists()


def test_the_preset_yields_to_explicit_options(group):
    assert group(*RIDGE, "--preset", "paper", "--learning_rate=0.01") == 0
    settings = json.loads((group.folder / "settings.json").read_text())["Group"]
    assert (settings["sigma"], settings["learning_rate"]) == (1, 0.01)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--folds", 20], "cannot fill 20 folds"),
        (["--folds", "ten"], "--folds takes a whole number"),
        (["--models", "gcn"], "Unknown model"),
        (["--phenotypes", "group"], "would hand held-out people's diagnoses"),
        (["--phenotypes", "age", "ill"], "would hand held-out people's diagnoses"),
        (["--phenotypes", "ssri"], "would hand held-out people's diagnoses"),
        (["--phenotypes", "subtype"], "would hand held-out people's diagnoses"),
        (["--covariates", "bdi"], "would hand held-out people's diagnoses"),
        (["--phenotypes", "iq"], "no column 'iq'"),
        (["--gamma", "iq=3"], "--gamma names iq"),
        (["--gamma", "3"], "COL=GAP"),
        (["--fold-column", "group"], "takes a whole group"),
        (["--name", "../x"], "--name takes"),
        (["--participant-label", "000", "sub-001"], "Too few people"),
        (["--mem-mb", 200], "needs about 30"),
        (
            ["--mem-mb", 800, "--models", "cgcn", "--clip-frames", 20000, "--restart-frames", 0],
            "needs about 9",
        ),
        (["--frobnicate"], "No such option"),
    ],
)
def test_a_bad_call_gets_one_line_and_loses_nothing(study, group, capsys, args, cause):
    ill = study[2]["group"].eq("MDD")
    subtype = np.where(ill, np.resize(["first", "recurrent"], 24), "none")
    table = study[2].assign(
        ill=ill.astype(int),
        ssri=np.where(ill, "yes", None),
        subtype=subtype,
        bdi=np.arange(24) + 30 * ill,
    )
    assert group(*RIDGE, table=table) == 0
    before = (group.folder / "predictions.tsv").read_bytes()
    capsys.readouterr()
    assert group(*RIDGE, *args, table=table) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("Error: ") and cause in last
    assert (group.folder / "predictions.tsv").read_bytes() == before


@pytest.mark.parametrize("change", [[], ["--random-seed", 1]])
def test_a_killed_run_resumes_only_what_still_holds(group, monkeypatch, change):
    args = [*QUICK, "--models", "ecgcn", "pearson+ridge", "--permutations", 3]
    assert group(*args, *change) == 0
    tables = [path for path in group.folder.glob("*.tsv") if path.stem != "timing"]
    whole = [path.read_bytes() for path in tables]
    shutil.rmtree(group.folder)
    shutil.rmtree(group.folder.parents[1] / ".work")

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Ridge, "fit_many", killed)
        assert group(*args) == 130
    assert not group.folder.exists()
    trained, fit = [], GCN.fit_many
    monkeypatch.setattr(GCN, "fit_many", lambda *given: trained.extend(given[2]) or fit(*given))
    assert group(*args, *change) == 0
    assert sum(split.explain for split in trained) == (3 if change else 0)
    assert [path.read_bytes() for path in tables] == whole
    assert [path.name for path in group.folder.parent.iterdir()] == ["main"]


def test_a_gain_from_a_phenotype_is_not_put_down_to_imaging(study, group):
    ill = study[2]["group"].eq("MDD")
    table = study[2].assign(treated=np.where(ill & (ill.cumsum() > 1), "yes", "no"))
    assert group(*QUICK, "--models", "demographics", "--phenotypes", "treated", table=table) == 0
    assert group.read("verdicts").loc[0, "auc"] > 0.85


def test_pooled_figures_count_people_when_folds_differ_in_size(study, group):
    table = study[2].assign(site=["small"] * 4 + ["large"] * 10 + ["other"] * 10)
    assert group(*RIDGE[1:], "--models", "demographics", "--fold-column", "site", table=table) == 0
    rows = group.read("predictions").query("model == 'demographics'")
    right = rows["truth"] == rows["predicted"]
    pooled = group.read("metrics").query("model == 'demographics'").set_index("metric")["pooled"]
    assert pooled["accuracy"] == pytest.approx(right.mean())
    assert pooled["sensitivity"] == pytest.approx(right[rows["truth"] == 1].mean())
    assert (
        "Folds held from 4 to 10 people"
        in (group.folder.parents[1] / "group_main.html").read_text()
    )


def test_na_from_r_is_no_site(study, group):
    table = study[2].astype({"age": str})
    table.loc[["sub-000", "sub-001"], ["age", "site"]] = "NA"
    assert group(*RIDGE, "--fold-column", "site", table=table) == 0
    assert group.read("folds")["left_out"].tolist() == ["a", "b"]
    assert group.read("cohort")["reason"][0] == "no site in the participants table"
