"""`cross_validate` is the group level without files."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from bids_ecgcn import (
    AnalysisWarning,
    ConnectomeClassifier,
    GroupSettings,
    InputError,
    cross_validate,
)
from tests.cohorts import people, planted, write_parcellated

SERIES, LABELS = planted(24, 6, volumes=60, effect=0.4)
# Near-white series are all shrunk to one covariance, and rounding would then rank their scores.
SERIES = [each + each.mean(axis=1, keepdims=True) for each in SERIES]
TABLE = people(24).assign(
    group=np.where(LABELS, "MDD", "control"),
    stage=np.where(LABELS, ["early", "late"] * 12, "well"),
    score=10 * LABELS + np.arange(24) % 7,
    home=np.arange(24) // 2,
)
QUICK = {"folds": 3, "repeats": 1, "nprocs": 1}


def run(labels, table=None, series=SERIES, settings=None, **arguments):
    settings = GroupSettings(**QUICK | (settings or {}))
    return cross_validate(
        series, labels, table, settings=settings, **{"models": "pearson+ridge"} | arguments
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    root = tmp_path_factory.mktemp("study")
    write_parcellated(root / "in", SERIES, TABLE)
    assert cli(root / "in", root / "out", "participant", "--no-reports", "--nprocs", 1) == 0
    return root


@pytest.mark.parametrize(
    ("options", "labels", "arguments"),
    [
        ({"models": ["ecgcn-plus", "demographics"], "permutations": 20}, LABELS, {}),
        ({"keep_together": "home"}, TABLE["group"], {"groups": TABLE["home"]}),
        (
            {"label_column": "stage", "classes": ["early", "late", "well"]},
            TABLE["stage"],
            {"target": "classes"},
        ),
        ({"outcome": "score"}, TABLE["score"], {"target": "number"}),
    ],
    ids=["0 and 1", "families", "classes", "number"],
)
def test_the_numbers_are_the_command_lines(study, cli, options, labels, arguments):
    options = QUICK | {"models": ["tangent+ridge"]} | options
    words = GroupSettings.arguments(options)
    assert cli(study / "in", study / "out", "group", "--no-reports", "--overwrite", *words) == 0
    shared = {name: options[name] for name in ("models", "permutations") if name in options}
    for results in (
        run(labels, TABLE, settings=shared, models=None, **arguments),
        run(None, TABLE, settings=options | _label_column(options), models=None),
    ):
        for name in ("predictions", "metrics", "verdicts"):
            written = pd.read_csv(study / "out/group/main" / f"{name}.tsv", sep="\t")
            numbers = written.select_dtypes("number")
            ours = getattr(results, name)[numbers.columns].astype(float)
            np.testing.assert_allclose(ours, numbers, atol=1e-4)
        assert results.verdicts["verdict"].tolist() == written["verdict"].tolist()


def _label_column(options):
    return {} if {"outcome", "label_column"} & set(options) else {"label_column": "group"}


def test_estimators_get_the_same_folds_and_all_statistics():
    svm = ConnectomeClassifier(LinearSVC(), measure="pearson", lasso=True)
    models = [LogisticRegression(), svm, "pearson+ridge"]
    results = run(LABELS, models=models, settings={"permutations": 19})
    names = ["tangent+LogisticRegression", "pearson+lasso+LinearSVC", "pearson+ridge"]
    assert results.verdicts["model"].tolist() == names
    assert results.verdicts["auc"].min() > 0.8
    assert results.verdicts["p_permutation"].tolist() == [0.05] * 3
    assert results.comparisons["model"].tolist() == names[1:]
    assert results.predictions.groupby("participant_id")["fold"].nunique().max() == 1
    named = run(TABLE["score"] + 0.5, models={"mine": Ridge()})
    assert set(named.metrics["model"] + " " + named.metrics["metric"]) >= {"mine r", "mine mae"}


def test_a_persons_rows_share_a_fold():
    person, condition = np.arange(24) // 2, np.arange(24) % 2
    table = pd.DataFrame({"participant_id": person, "visit": 1}).set_index(
        ["visit", "participant_id"]
    )
    by_id = run(condition, table).predictions
    assert by_id.groupby(by_id["participant_id"].str.split("_").str[0])["fold"].nunique().max() == 1
    by_group = run(condition, groups=person).predictions
    assert by_group.groupby(by_group["participant_id"] // 2)["fold"].nunique().max() == 1


def test_whoever_is_left_out_is_named_in_a_warning():
    case, control = LABELS.argmax(), LABELS.argmin()
    copied = [SERIES[case] if row == control else each for row, each in enumerate(SERIES)]
    with pytest.warns(AnalysisWarning) as caught:
        results = run(LABELS, TABLE, copied)
    assert "2 of 24 rows were left out" in str(caught[-1].message)
    assert caught[-1].filename == __file__
    assert set(TABLE.index) - set(results.predictions["participant_id"]) == {
        *TABLE.index[[case, control]]
    }
    for labels in (LABELS, TABLE["group"], TABLE["score"] + 0.5):
        with pytest.warns(AnalysisWarning, match=r"1 of 24 rows were left out: 5 \(no "):
            results = run([None if row == 5 else each for row, each in enumerate(labels)])
        assert len(results.predictions) == 23


@pytest.mark.parametrize(
    ("labels", "arguments", "cause"),
    [
        (np.arange(24) % 3, {}, "target='number' or target='classes'"),
        (np.arange(24.0), {}, "whole numbers"),
        (LABELS + 1, {}, "with `case` and `control`"),
        (TABLE["stage"], {}, "`classes`"),
        (TABLE["group"], {"target": "number"}, "column of numbers"),
        (TABLE["group"][::-1], {"table": TABLE}, "in another order"),
        (LABELS[1:], {}, "Expected 24 labels"),
        (LABELS, {"target": "number", "settings": {"case": 1}}, "say otherwise"),
        (LABELS, {"settings": {"folds": 20}}, "use `folds=12` or fewer"),
        (LABELS, {"settings": {"participant_label": "01"}}, "not use participant_label"),
        (LABELS, {"settings": {"dry_run": True, "frames": 5}}, "not use dry_run, frames"),
        (LABELS, {"settings": {"models": "ecgcn"}}, "not in both"),
        (LABELS, {"settings": {"grid_search": True}}, "`grid_search` would not change"),
        (LABELS, {"models": Ridge()}, "cannot predict two groups"),
        (LABELS, {"models": [LinearSVC(), LinearSVC(C=2)]}, "a dict that names each"),
        (LABELS, {"models": ConnectomeClassifier(ec_alpha=0.3)}, "Move ec_alpha"),
    ],
)
def test_nothing_is_guessed_or_ignored(labels, arguments, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        run(labels, **arguments)
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize("name", ["site", "SITE_ID", "sex"])
def test_labels_that_equal_a_confound_are_confounded_unless_they_are_named_as_it(name):
    table = people(24)[["age"]].assign(**{name: LABELS})
    with pytest.warns(AnalysisWarning):
        assert run(LABELS, table).verdicts.loc[0, "verdict"] == "confounded"
    assert run(table[name], table).verdicts.loc[0, "verdict"] != "confounded"
