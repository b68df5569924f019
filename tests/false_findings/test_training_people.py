"""Nobody is on both sides of a test, under any id, and strangers are not taken for one person."""

import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.timing import shared_tool
from bids_ecgcn import cross_validate
from bids_ecgcn.cohort.overlap import RECALL_P, recall_p
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.settings import GroupSettings
from tests.cohorts import inputs_of
from tests.retest import scanner
from tests.studies import Study, ids

COUNT, REGIONS, VOLUMES = 40, 20, 100
FAINT = 0.055  # Own connectivity that identifies most people, but names hardly any
ILL = np.arange(COUNT) >= COUNT // 2
GROUPS = np.where(ILL, "patient", "control")
AGES = np.random.default_rng(0).uniform(9, 40, COUNT).round(1)


def scans(people, visit=0):
    """A person has the same connectivity at every visit."""
    scan = scanner(200, REGIONS, FAINT)
    for _ in range(200 * visit):
        scan(0, VOLUMES)
    everyone = [scan(person, VOLUMES) for person in range(200)]
    return [everyone[person] for person in people]


def with_effect(series, sizes):
    for each, size in zip(series, sizes, strict=True):
        each[:, 1:6:2] += size * each[:, 0:6:2]
    return series


def trained_on(series, folder, cli):
    study = Study(folder, cli).extract(series).describe(group=GROUPS, age=AGES)
    assert study.group("--models", "ecgcn-plus", "--permutations", 0) == 0
    return study


@pytest.fixture(scope="module")
def null(tmp_path_factory, cli):
    return trained_on(scans(range(COUNT)), tmp_path_factory.mktemp("null"), cli)


@pytest.fixture(scope="module")
def real(tmp_path_factory, cli):
    series = with_effect(scans(range(COUNT)), ILL)
    return trained_on(series, tmp_path_factory.mktemp("real"), cli)


def validate(study, model, *args):
    return study.cli(
        study.tree.root, study.tree.out, "group", "--model", model, "--nprocs", 1, *args
    )


def reasons(study):
    return study.read("cohort").set_index("participant_id")["reason"].dropna()


def test_a_follow_up_under_the_same_ids_is_refused(null, new_study, tmp_path, capsys):
    new_study.extract(scans(range(COUNT), visit=1)).describe(group=GROUPS)
    assert validate(new_study, null.folder) == 2
    assert f"trained on {COUNT} of these {COUNT} people, or on their" in capsys.readouterr().err

    without_scans = shutil.copytree(null.folder, tmp_path / "far/group/main")
    new_study.describe(group=GROUPS, age=AGES + 2)
    assert validate(new_study, without_scans) == 2
    assert f"trained on {COUNT} of these {COUNT}" in capsys.readouterr().err


def test_a_follow_up_under_other_ids_is_left_out_on_suspicion(null, new_study):
    people = np.r_[100:110, 10:30, 110:120]
    people[10:30] = np.roll(people[10:30], 3)
    new_study.extract(scans(people, visit=1)).describe(group=GROUPS)
    assert validate(new_study, null.folder, "--no-reports") == 0
    found = reasons(new_study)
    right = [ids(COUNT)[people[n]] in found.get(ids(COUNT)[n], "") for n in range(10, 30)]
    assert sum(right) >= 17 and found.str.contains("only a suspicion").all()


def test_strangers_under_equal_ids_and_diagnoses_are_tested(real, new_study, tmp_path):
    """Both studies number their controls first, so equal ids do have more alike scans."""
    new_study.extract(with_effect(scans(range(100, 140)), ILL)).describe(group=GROUPS)
    for model in (real.folder, shutil.copytree(real.folder / "model", tmp_path / "sent/model")):
        assert validate(new_study, model, "--no-reports") == 0
        assert reasons(new_study).empty and new_study.read("verdicts").at[0, "verdict"] == "shown"


def test_a_stranger_who_shares_an_artefact_is_only_a_suspect(new_study, tmp_path, cli):
    old, new = scans(range(COUNT)), scans(range(100, 140))
    rng = np.random.default_rng(0)
    pattern = rng.normal(size=(3, REGIONS))
    for series in (old[3], new[7]):
        series += rng.normal(size=(VOLUMES, 3)) @ pattern
    training = trained_on(old, tmp_path / "training", cli)
    new_study.extract(new).describe(group=GROUPS)
    assert validate(new_study, training.folder) == 0
    found = reasons(new_study)
    assert list(found.index) == ["sub-007"] and "sub-003" in found["sub-007"]
    assert "only a suspicion" in found["sub-007"] and "trained on" not in found["sub-007"]
    page = (new_study.tree.out / "group_main.html").read_text()
    assert "left out on suspicion" in page and "was trained on them" not in page


def test_a_copied_model_is_not_shown_on_some_of_its_people(null, new_study, tmp_path):
    people = np.r_[100:130, 10:30, 130:160]
    new_study.extract(scans(people)).describe(group=np.repeat(["control", "patient"], 40))
    model = shutil.copytree(null.folder / "model", tmp_path / "sent/model")
    assert validate(new_study, model) == 0
    verdict = new_study.read("verdicts").iloc[0]
    assert verdict["ci_low"] > 0.5 and verdict["verdict"] == "not shown"
    assert "seems to recall some of these" in (new_study.tree.out / "group_main.html").read_text()


@pytest.mark.parametrize("kind", [TwoGroups, SeveralGroups, Number])
def test_recall_is_told_from_a_true_effect(kind):
    levels = np.arange(120) % (2 if kind is TwoGroups else 3)
    target = kind(levels, names=tuple("abc"[: levels.max() + 1]))

    def p(effect, tested):
        series = [pool([each]) for each in with_effect(scans(range(120)), effect * levels)]
        inputs = inputs_of(series[:60], pd.DataFrame(index=ids(60)))
        fitted = Plus().fit(inputs, Split(np.arange(60), target[np.arange(60)], 0))
        return recall_p(
            fitted, Connectomes([series[n] for n in tested]), target[tested], len(tested)
        )

    assert p(0, np.arange(40, 120)) < RECALL_P < p(0.3, np.arange(60, 120))


def test_recall_reads_each_block_of_a_large_cohort(monkeypatch):
    """Blocks are tested on their own, so their order cannot matter."""
    monkeypatch.setattr("bids_ecgcn.cohort.overlap.PEOPLE_AT_ONCE", 40)
    target = TwoGroups(np.arange(80) % 2)
    series = [pool([each]) for each in scans(range(80))]
    inputs = inputs_of(series[:40], pd.DataFrame(index=ids(40)))
    fitted = Plus().fit(inputs, Split(np.arange(40), target[np.arange(40)], 0))

    def p(rows):
        return recall_p(fitted, Connectomes(series).take(rows), target[rows], len(rows))

    rows = np.arange(20, 80)
    assert p(rows) == pytest.approx(p(np.roll(rows, 30)), rel=1e-3)


def test_people_who_were_enrolled_twice_share_a_fold(new_study):
    series = scans(range(COUNT)) + scans(range(COUNT), visit=1)
    new_study.extract(series).describe(group=np.tile(GROUPS, 2), wave=np.repeat(["a", "b"], COUNT))
    assert new_study.verdict()["verdict"] == "not shown"
    folds = new_study.folds.to_numpy()[0]
    assert np.mean(folds[:COUNT] == folds[COUNT:]) >= 0.9
    assert "look-alikes counted as families" in (new_study.folder / "methods.md").read_text()
    named = new_study.read("cohort")["identical_to"].dropna()
    assert len(named) < COUNT and all(abs(int(v[4:]) - n) == COUNT for n, v in named.items())


@pytest.mark.parametrize("folds", [{"folds": 25}, {"fold_column": "wave"}])
def test_look_alikes_never_make_the_folds_impossible(folds):
    series = scans(range(COUNT)) + scans(range(COUNT), visit=1)
    table = pd.DataFrame({"wave": np.repeat(["a", "b"], COUNT)})
    settings = GroupSettings(repeats=1, permutations=0, models=("pearson+ridge",), **folds)
    with pytest.warns(UserWarning) as caught:
        results = cross_validate(series, np.tile(ILL, 2).astype(int), table, settings=settings)
    assert len(results.predictions) == 2 * COUNT
    assert any("could be kept together" in str(each.message) for each in caught)


@pytest.mark.usefixtures("shared")
def test_real_people_with_two_short_scans_give_no_finding():
    runs = list(shared_tool("cohorts").load("hcp", 75).scans.values())
    series = [run[:420, :40] for run in runs[::4] + runs[2::4]]
    labels = np.tile(np.random.default_rng(0).permutation(75) % 2, 2)
    settings = GroupSettings(repeats=1, permutations=0, models=("ecgcn-plus",))
    with pytest.warns(UserWarning):
        verdict = cross_validate(series, labels, settings=settings).verdicts.iloc[0]
    assert verdict["verdict"] == "not shown"
