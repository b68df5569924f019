"""`group --model`: its scores are the participant level's, and its people are not training's."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bids_ecgcn.inputs.phenotypes.columns import odd_sexes
from tests.report.test_schema import undescribed
from tests.studies import Study, brains, ids
from tests.trees import contents

COUNT = 36
STAGE = np.arange(COUNT) % 3
NAMES = np.array(["control", "mild", "severe"])


def scans(seed, shift=0.0):
    series = brains(COUNT, volumes=100, regions=8, seed=seed)
    for each, stage in zip(series, STAGE, strict=True):
        each[:, 4] += (0.35 * stage + shift) * each[:, 1]
    return series


def table(seed, site):
    rng = np.random.default_rng(seed)
    return {
        "group": np.where(STAGE > 0, "patient", "control"),
        "stage": NAMES[STAGE],
        "severity": 10 * STAGE + rng.normal(size=COUNT),
        "age": rng.uniform(20, 60, COUNT).round(1),
        "sex": rng.choice(["F", "M"], COUNT),
        "site": [site] * COUNT,
        "volume": rng.normal(size=COUNT),
    }


def extracted(study, series, atlases):
    for name, each in zip(ids(COUNT), series, strict=True):
        study.add(name, each)
        study.add(name, each[:, :5], atlas="Coarse")
    return study.extract(atlas=atlases)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cli):
    study = Study(tmp_path_factory.mktemp("trained"), cli)
    extracted(study, scans(0), ["Test", "Coarse"]).describe(**table(0, "north"))
    analyses = {
        "main": "",
        "stage": "--label-column stage --classes control mild severe",
        "severity": "--outcome severity --features volume",
    }
    for name, args in analyses.items():
        assert (
            study.group("--models", "ecgcn-plus", "--folds", 3, "--name", name, *args.split()) == 0
        )
    return study


@pytest.fixture(scope="module")
def scanned(tmp_path_factory, cli):
    """Other people under the same ids, with the atlases in another order."""
    study = Study(tmp_path_factory.mktemp("new"), cli)
    return extracted(study, scans(1, shift=0.5), ["Coarse", "Test"])


@pytest.fixture
def new(scanned):
    return scanned.describe(**table(1, "south"))


def validate(study, model, *args, page=False):
    quiet = [] if page else ["--no-reports"]
    call = study.tree.root, study.tree.out, "group", "--model", model, "--nprocs", 1
    return study.cli(*call, "--overwrite", *quiet, *args)


def page_of(study, name="main"):
    return " ".join((study.tree.out / f"group_{name}.html").read_text().split())


@pytest.mark.parametrize("name", ["main", "stage", "severity"])
def test_any_target_gets_the_participant_levels_scores(trained, new, cli, tmp_path, name):
    model = trained.folder.with_name(name) / "model"
    # Severity is little more than the stage here.
    assert validate(new, model, "--not-confounds", "group", "stage", page=True) == 0
    call = [new.tree.root, tmp_path, "participant", "--model", model, "--no-reports", "--nprocs", 1]
    assert cli(*call, "--atlas", "Test", "Coarse", "--participant-label", *ids(4)) == 0
    paths = sorted(tmp_path.glob("sub-*/*_prediction.tsv"))
    own = pd.concat([pd.read_csv(path, sep="\t") for path in paths], ignore_index=True)
    found, verdict = new.read("predictions"), new.read("verdicts").iloc[0]
    pd.testing.assert_frame_equal(found[own.columns][:4], own, check_dtype=False, atol=1e-6)
    assert len(found) == COUNT and verdict["verdict"] == "shown"
    if name == "severity":
        assert verdict["r"] == pytest.approx(found["truth"].corr(found["score"]), abs=1e-6)
    else:
        scores = found["score"] if name == "main" else found.filter(like="score_").to_numpy()
        auc = roc_auc_score(found["truth"], scores, multi_class="ovr")
        assert verdict["auc"] == pytest.approx(auc, abs=1e-6)
    assert "far off at south" in page_of(new) and "Nobody here was found in training" in page_of(
        new
    )
    assert "Scores too high" in page_of(new) or name == "stage"
    text = (new.folder / "manuscript.md").read_text()
    assert "no retraining" in text and "cross-validated" in text
    assert ("calibration slope" in text) == (
        "calibration_slope" in set(new.read("metrics")["metric"])
    )
    assert not (new.folder / "model").exists() and {"sex", "age"} <= set(
        new.read("subgroups")["column"]
    )
    paths = list(new.folder.glob("*.tsv"))
    assert [each for each in undescribed(paths) if name == "main"] == []

    assert validate(new, model, "--adapt-to-site") == 0
    change = new.read("adaptation").iloc[0]
    if name == "severity":
        assert change["mae_after"] < change["mae_before"] / 1.5
    else:
        assert change["balanced_accuracy_after"] > change["balanced_accuracy_before"] + 0.15
    np.testing.assert_allclose(new.read("predictions")["unadapted"], found["score"], 1e-6)
    assert "transductive" in (new.folder / "methods.md").read_text()


def test_without_diagnoses_it_gives_the_scores_alone(trained, new):
    assert validate(new, trained.folder, "--adapt-to-site") == 0
    scores = new.read("predictions")["score"]
    columns = table(1, "south")
    new.describe(**columns | {"group": [None] * COUNT})
    assert validate(new, trained.folder, "--adapt-to-site") == 0
    np.testing.assert_array_equal(new.read("predictions")["score"], scores)
    new.describe(**columns | {"group": np.where(STAGE, None, "control")})
    assert validate(new, trained.folder, "--adapt-to-site", "--adapt-with", "controls") == 0
    assert new.read("predictions")["predicted"][STAGE == 0].mean() < 0.5
    (new.tree.root / "participants.tsv").unlink()
    assert validate(new, trained.folder, page=True) == 0
    assert len(new.read("predictions")) == COUNT and "nothing was tested" in page_of(new)
    assert not {"metrics.tsv", "verdicts.tsv"} & {path.name for path in new.folder.iterdir()}


def test_one_bad_cell_stops_one_person_and_a_bad_column_all(trained, new, capsys):
    columns = table(1, "south")
    ages, groups = columns["age"].astype(object), columns["group"].astype(object)
    ages[3], groups[5] = "thirty", None
    new.describe(**columns | {"age": ages, "group": groups})
    assert validate(new, trained.folder) == 0
    cohort = new.read("cohort").set_index("participant_id")
    assert list(cohort.index[~cohort["included"]]) == ["sub-003", "sub-005"]
    assert list(cohort.index[~cohort["scored"]]) == ["sub-003"]
    assert "'thirty' is not an age" in cohort.at["sub-003", "reason"]
    new.describe(**columns | {"age": columns["age"] * 3})
    assert validate(new, trained.folder) == 2 and "not an age in years" in capsys.readouterr().err


def test_the_verdict_allows_for_confounds(trained, new):
    new.describe(**table(1, "south") | {"site": np.where(STAGE, "clinic", "campus")})
    assert validate(new, trained.folder) == 0
    assert new.read("verdicts").loc[0, ["verdict", "confounded_by"]].tolist() == [
        "confounded",
        "site",
    ]


def test_other_labels_are_named_by_the_user(trained, new, capsys):
    new.describe(**table(1, "south") | {"group": np.where(STAGE, "MDD", "HC")})
    assert validate(new, trained.folder) == 2 and "with --case" in capsys.readouterr().err
    assert validate(new, trained.folder, "--case", "MDD") == 0
    assert new.read("verdicts").at[0, "auc"] > 0.8


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--harmonize site", "--harmonize cannot apply"),
        ("--analysis identify", "does not use --model"),
        ("--outcome severity", "predicts two groups"),
        ("--case control --control patient", "in the model's way"),
        ("--adapt-with controls", "give that too"),
        ("--adapt-to-site --include age<25", "would change nothing"),
    ],
)
def test_what_cannot_apply_is_refused(trained, new, capsys, args, message):
    assert validate(new, trained.folder, *args.split()) == 2 and message in capsys.readouterr().err


def test_folds_that_mix_the_sites_cannot_be_adapted(trained, capsys):
    assert trained.group("--adapt-to-site") == 2 and "--fold-column" in capsys.readouterr().err


def test_the_training_folder_is_no_external_cohort(trained, tmp_path, capsys):
    before = contents(trained.tree.out)
    assert validate(trained, trained.folder) == 2 and "its own --name" in capsys.readouterr().err
    copy = shutil.copytree(trained.folder / "model", tmp_path / "model")
    for model in (trained.folder, copy):
        assert validate(trained, model, "--name", "test") == 2
        assert "no external cohort" in capsys.readouterr().err
    assert contents(trained.tree.out) == before
    again = shutil.copytree(
        trained.tree.out, tmp_path / "out", ignore=shutil.ignore_patterns("group")
    )
    assert trained.cli(trained.tree.root, again, "group", "--model", copy, "--nprocs", 1) == 2
    assert "its mean connectivity" in capsys.readouterr().err


def test_people_of_training_and_their_relatives_are_left_out(trained, new_study, tmp_path):
    series, old = scans(2), scans(0)
    series[7], series[9] = old[2][10:], old[9]  # Renamed and cropped; and as it was
    columns = table(2, "south") | {"family_id": [7 if n == 8 else n for n in range(COUNT)]}
    for name in ("age", "sex", "site"):
        columns[name][9] = table(0, "north")[name][9]
    extracted(new_study, series, ["Test", "Coarse"]).describe(**columns)

    def left_out(model):
        assert validate(new_study, model) == 0
        return new_study.read("cohort").set_index("participant_id")["reason"].dropna().to_dict()

    reasons = left_out(trained.folder)
    assert list(reasons) == ["sub-007", "sub-008", "sub-009"] and "as sub-002" in reasons["sub-007"]
    moved = shutil.copytree(trained.folder, tmp_path / "far/group/main")
    assert list(left_out(moved)) == ["sub-009"]
    (moved / "cohort.tsv").unlink()
    assert not left_out(moved)
    assert "could not check" in (new_study.folder / "methods.md").read_text()


def test_a_model_of_the_first_release_is_tested(tmp_path, cli, trained, capsys):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    out = tmp_path / "series/out"
    call = [tmp_path / "series/in", out, "group", "--nprocs", 1, "--name", "test", "--model"]
    assert cli(*call, tmp_path / "model") == 0
    found = pd.read_csv(out / "group/test/predictions.tsv", sep="\t")
    paths = sorted(out.glob("*/*_prediction.tsv"))
    expected = [pd.read_csv(path, sep="\t").at[0, "score"] for path in paths]
    np.testing.assert_allclose(found["score"], expected, atol=1e-5)
    assert "Overlap with training was not checked" in (out / "group_test.html").read_text()
    assert cli(*call, trained.folder) == 2 and "several atlases" in capsys.readouterr().err


def test_one_folder_is_divided_and_its_sites_are_left_out(new_study):
    columns = table(0, "") | {"site": np.repeat(["a", "b", "c"], 12)}
    new_study.extract([*scans(0)[:24], *scans(0, shift=0.6)[24:]]).describe(**columns)
    assert new_study.group("--models", "ecgcn-plus", "--include", "site != c") == 0
    assert validate(new_study, new_study.folder, "--name", "c") == 0
    cohort = pd.read_csv(new_study.folder.with_name("c") / "cohort.tsv", sep="\t")
    assert cohort["included"].tolist() == (columns["site"] == "c").tolist()
    call = [
        new_study.tree.root,
        new_study.tree.out,
        "group",
        "--nprocs",
        1,
        "--fold-column",
        "site",
    ]
    assert new_study.cli(*call, "--models", "pearson+ridge", "--adapt-to-site") == 0
    assert "about equally common" in page_of(new_study)
    assert new_study.read("adaptation")["site"].tolist() == ["a", "b", "c"]


def test_sessions_are_pooled_only_on_request_or_scored_by_their_own_labels(
    trained, new_study, capsys
):
    rows = pd.DataFrame(table(3, "south"))[:18].drop(columns=["age", "sex"])
    rows["participant_id"], rows["session_id"] = (
        np.repeat(ids(6), 3),
        ["ses-1", "ses-2", "ses-3"] * 6,
    )
    for name, each in zip(
        rows["participant_id"] + "_" + rows["session_id"], scans(3), strict=False
    ):
        new_study.add(name, each)
        new_study.add(name, each[:, :5], atlas="Coarse")
    new_study.extract(atlas=["Test", "Coarse"])
    assert validate(new_study, trained.folder) == 2 and "--session-label" in capsys.readouterr().err
    new_study.describe(**rows.to_dict("list"))
    assert validate(new_study, trained.folder) == 0
    found = new_study.read("predictions")
    assert found["session_id"].tolist() == rows["session_id"].tolist()
    assert roc_auc_score(STAGE[:18] > 0, found["score"]) > 0.8


def test_a_part_of_training_is_not_shown_by_a_model_alone(new_study, cli, tmp_path, capsys):
    """There is nothing to find in these scans, so the model can only recall its people."""
    columns = table(0, "") | {"site": np.repeat(["a", "b"], 18)}
    series = brains(COUNT, volumes=100, regions=20, seed=4)
    for each in series[:18]:
        each[:, :10] += each[:, [10]]
    new_study.extract(series).describe(**columns)
    assert new_study.group("--models", "ecgcn-plus", "--folds", 3) == 0
    copy = shutil.move(new_study.folder / "model", tmp_path / "sent/model")
    shutil.rmtree(new_study.folder.parent)
    capsys.readouterr()
    assert validate(new_study, copy, "--include", "site == a", page=True) == 0
    verdict, page = new_study.read("verdicts").iloc[0], page_of(new_study)
    assert verdict["ci_low"] > 0.5 and verdict["verdict"] == "not shown"
    texts = [(new_study.folder / f"{name}.md").read_text() for name in ("methods", "manuscript")]
    for text in (verdict["statement"], capsys.readouterr().err, page, *texts):
        assert "cannot be told from a test on people" in text and "training output folder" in text
    assert "was not checked" in texts[1]
    assert "They are new" not in page and "<strong>Better" not in page


def test_slips_in_the_table_are_named(trained, new, cli, tmp_path, capsys):
    columns = table(1, "south")
    columns["agee"], columns["gruop"] = columns.pop("age"), columns.pop("group")
    new.describe(**columns | {"sex": ["Mm", *columns["sex"][1:]]})
    assert validate(new, trained.folder, page=True) == 0
    log = capsys.readouterr().err
    assert "'Mm' of sub-000" in log
    for text in (log, page_of(new)):
        assert "scored without age," in text and "agee, gruop" in text
        assert "No diagnosis column" in text and "--label-column" in text
    methods = (new.folder / "methods.md").read_text()
    assert "their age" not in methods and "also takes age" in methods
    call = [new.tree.root, tmp_path, "participant", "--model", trained.folder, "--nprocs", 1]
    assert cli(*call, "--atlas", "Test", "Coarse", "--participant-label", "000") == 0
    for text in (capsys.readouterr().err, (tmp_path / "sub-000.html").read_text()):
        assert "scored without age," in text and "agee, gruop" in text


@pytest.mark.parametrize(
    ("cells", "odd"),
    [("M M M Mm", "Mm"), ("1 2 1 2", ""), ("1 2 1 2 1 2 11", "11"), ("F M F M O", "")],
)
def test_only_a_stray_sex_is_odd(cells, odd):
    assert odd_sexes(pd.Series(cells.split())).tolist() == odd.split()


def test_the_texts_say_what_adapting_and_the_tables_motion_did(trained, new):
    new.describe(**table(1, "south") | {"mean_fd": [0.9, *np.linspace(0.1, 0.2, COUNT - 1)]})
    assert validate(new, trained.folder, "--adapt-to-site", page=True) == 0
    page = page_of(new)
    assert new.read("predictions")["score"].mean() == pytest.approx(0.5)
    assert "forces a site" in page and "Scores too" not in page and "without age" not in page
    assert "Runs were excluded for a mean" not in page and "excluded at the group level" in page
