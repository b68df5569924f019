"""`group --borrow`, from the command line."""

import shutil

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn import GroupSettings, cross_validate, load_model
from bids_ecgcn.core.errors import InputError
from tests.studies import Study, brains

QUICK = ("--models", "multiview+ridge", "--permutations", 0)


def people(count, seed):
    series = brains(count, volumes=100, regions=20, seed=seed)
    for each in series[1::2]:
        each[:, 1:12:2] += 0.15 * each[:, 0:12:2]
    return series


def study_of(series, folder, cli):
    groups = np.resize(["control", "patient"], len(series))
    return Study(folder, cli).extract(series).describe(group=groups)


def sent(study, folder):
    """The model folder alone, as another lab gets it."""
    return shutil.copytree(study.folder / "model", folder / "sent")


@pytest.fixture(scope="module")
def lender(tmp_path_factory, cli):
    study = study_of(people(60, 1), tmp_path_factory.mktemp("lender"), cli)
    assert study.group(*QUICK) == 0
    return study


@pytest.fixture(scope="module")
def borrower(tmp_path_factory, cli, lender):
    folder = tmp_path_factory.mktemp("borrower")
    study = study_of(people(24, 2), folder, cli)
    model = sent(lender, folder)
    options = ("--folds", 4, "--repeats", 1, "--nprocs", 1)
    options += ("--models", "ecgcn-plus", "multiview+ridge")
    assert cli(study.tree.root, study.tree.out, "group", *options, "--borrow", model) == 0
    shutil.rmtree(model)
    return study


def test_the_study_the_loan_and_both_are_reported(borrower):
    verdicts = borrower.read("verdicts").set_index("model")
    assert list(verdicts.index) == [
        "ecgcn-plus",
        "study-alone",
        "borrowed-alone",
        "multiview+ridge",
    ]
    assert verdicts.at["ecgcn-plus", "p_permutation"] < 0.05
    assert len(borrower.folds.drop_duplicates()) == 1
    (row,) = borrower.read("borrowed").itertuples()
    assert (row.people, row.same_target, row.predicts) == (60, True, "patient against control")
    assert row.trust > 0.9
    (page,) = borrower.tree.out.glob("group*.html")
    for path in (page, borrower.folder / "methods.md", borrower.folder / "manuscript.md"):
        assert row.checksum[:8] in path.read_text()
    assert "The borrowed model alone" in page.read_text()
    methods = (borrower.folder / "methods.md").read_text()
    assert "--borrow MODEL_DIR_1" in methods
    assert "study-alone" not in methods.partition("## Commands")[2]


def test_its_saved_model_holds_what_it_borrowed(borrower, tmp_path, cli):
    series = people(30, 3)
    new = study_of(series, tmp_path, cli)
    model = borrower.folder / "model"
    assert cli(new.tree.root, new.tree.out, "group", "--model", model, "--nprocs", 1) == 0
    verdict = new.read("verdicts").iloc[0]
    assert verdict["verdict"] == "shown"
    scores = new.read("predictions").query("model == 'ecgcn-plus'")["score"]
    regions = [f"r{n}" for n in range(20)]
    frames = [pd.DataFrame(each.round(5), columns=regions) for each in series]
    np.testing.assert_allclose(load_model(model).predict_proba(frames)[:, 1], scores, atol=1e-3)
    one = ("--model", model, "--participant-label", "000", "--nprocs", 1)
    assert cli(new.tree.root, new.tree.out, "participant", *one) == 0


def test_the_lenders_people_are_refused_however_the_model_comes(
    lender, borrower, tmp_path, cli, capsys
):
    renamed = study_of(people(60, 1)[::-1][1:31], tmp_path, cli)
    ways = {
        "was trained on 30 of these 30 people": lender.folder / "model",
        "seems to have been trained on some": sent(lender, tmp_path),
        "through a model that it combined or borrowed": borrower.folder / "model",
    }
    for message, model in ways.items():
        assert renamed.group(*QUICK, "--borrow", model) != 0
        assert message in " ".join(capsys.readouterr().err.split())
    assert not renamed.folder.exists()


def test_what_does_not_suit_is_refused_with_the_reason(lender, tmp_path, cli, capsys):
    other = study_of(brains(20), tmp_path, cli)
    model = lender.folder / "model"
    calls = {
        "the regions differ": (*QUICK, "--borrow", model),
        "put ecgcn-plus or multiview+ridge first": ("--models", "ecgcn", "--borrow", model),
        "--borrow: ": (*QUICK, "--borrow", tmp_path),
    }
    for message, options in calls.items():
        assert other.group(*options) != 0
        assert message in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match=r"borrow.*run_group"):
        cross_validate(brains(20), [0, 1] * 10, settings=GroupSettings(borrow=model))
