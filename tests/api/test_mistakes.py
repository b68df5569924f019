"""Mistakes in a call from Python are refused, and never give a wrong result."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.svm import SVC

import bids_ecgcn as app
from bids_ecgcn import GroupSettings, InputError
from tests.cohorts import people, planted, write_parcellated

SERIES, LABELS = planted(12, volumes=60)
FRAMES = [pd.DataFrame(each, columns=list("abcdefgh")) for each in SERIES]


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (app.GroupSparseEC(), "transform"),
        (app.Connectivity("tangent"), "transform"),
        (app.Identifier(), "decision_function"),
        (app.ConnectomeClassifier("pearson+ridge"), "predict_proba"),
    ],
)
def test_columns_must_be_those_of_fit(estimator, method):
    apply = getattr(estimator.fit(FRAMES, LABELS), method)
    np.testing.assert_allclose(apply(FRAMES[:2]), apply(SERIES[:2]), atol=1e-4)
    with pytest.raises(InputError, match="same columns"):
        apply([each.iloc[:, ::-1] for each in FRAMES[:2]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: app.pearson(FRAMES[0].assign(a="text")), "only numbers"),
        (lambda: app.pearson(SERIES), r"shapes are \(12, 60, 8\)"),
        (lambda: app.Connectivity().fit(iter(SERIES)), "list of series"),
        (lambda: app.Identifier().fit([FRAMES[0], FRAMES[1].iloc[:, ::-1]], "ab"), "same columns"),
        (lambda: app.Connectivity().fit(FRAMES[0]), r"give `\[series\]`"),
        (lambda: app.Connectivity().fit([{"a": SERIES[0]}, SERIES[1]]), "same atlases"),
        (lambda: app.ConnectomeClassifier().fit(SERIES[0], LABELS), "volume, region"),
        (lambda: app.ConnectomeClassifier().fit([], []), "shapes are none"),
        (lambda: app.ConnectomeClassifier().fit(SERIES, np.arange(12) / 7), "ConnectomeRegressor"),
        (lambda: app.ConnectomeClassifier(n_jobs=0).fit(SERIES, LABELS), "`n_jobs` takes"),
        (lambda: app.ConnectomeClassifier("cpm").fit(SERIES, LABELS), "other `model`"),
        (lambda: app.ConnectomeClassifier(SVC).fit(SERIES, LABELS), "classifier or regressor"),
        (lambda: app.ConnectomeClassifier(measure="ec").fit(SERIES, LABELS), "settles both"),
        (lambda: app.ConnectomeRegressor(SVC()).fit(SERIES, LABELS), "cannot predict a number"),
        (lambda: app.ConnectomeRegressor().fit(SERIES, [-999, *range(11)]), "no measurement"),
        (lambda: app.ConnectomeRegressor().fit(SERIES, [None, *range(11)]), "missing in rows 0"),
        (lambda: GroupSettings(ec_alpha=2), "`ec_alpha` takes"),
        (lambda: app.run_group("in", "out", GroupSettings(frames=5)), "not use `frames`"),
        (lambda: app.group_orientation(SERIES, np.ones((8, 8))), "booleans"),
        (lambda: app.cross_validate([*map(app.pearson, SERIES)], LABELS), "symmetric matrix"),
        (
            lambda: app.cross_validate(SERIES, LABELS, settings=GroupSettings(case=0)),
            "always a case",
        ),
        (
            lambda: app.cross_validate(
                SERIES, LABELS, regions="aabcdefg", settings=GroupSettings(folds=2)
            ),
            "7 different names",
        ),
    ],
)
def test_the_cause_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_an_unfitted_classifier_says_so():
    with pytest.raises(NotFittedError):
        app.ConnectomeClassifier().predict(SERIES)


def test_new_peoples_phenotypes_are_matched_or_refused():
    table = people(12).assign(age=20 + 9 * LABELS + np.arange(12))
    fitted = app.ConnectomeClassifier("demographics").fit(SERIES, LABELS, table)
    scores = fitted.predict_proba(SERIES, table)
    assert not np.allclose(fitted.predict_proba(SERIES, table.assign(age=np.nan)), scores)
    np.testing.assert_array_equal(
        fitted.predict_proba(SERIES, table.rename(columns=str.title)), scores
    )
    with pytest.raises(InputError, match="lacks age"):
        fitted.predict(SERIES, table[["sex"]])


def test_a_whole_level_warns_in_pythons_names(tmp_path):
    write_parcellated(tmp_path / "in", SERIES[:2], people(2))
    settings = app.ParticipantSettings(no_reports=True, nprocs=1)
    with pytest.warns(app.AnalysisWarning, match="`max_mean_fd` was not applied") as seen:
        app.run_participant(tmp_path / "in", tmp_path / "out", settings)
    assert seen[0].filename == __file__
