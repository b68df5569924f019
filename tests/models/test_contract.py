"""What every classifier must do."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.models.registry import CLASSIFIERS, NAMED, PAPER, model_named, models_named
from tests.cohorts import SOURCE, TARGET, inputs_of, people, planted, split_of

# Every classifier with and without selection, and every measure, without all their products.
MODELS = sorted(
    {name for name, model in NAMED.items() if TwoGroups in model.targets} - {"features+ridge"}
    | {f"{name}+ridge" for name, measure in MEASURES.items() if measure.modelled}
    | {f"pearson+{kind}" for kind in CLASSIFIERS}
    | {f"granger+lasso+{kind}" for kind in CLASSIFIERS}
)
TRAIN, TEST = np.arange(44), np.arange(44, 60)
QUICK = {"epochs": 30}


@pytest.fixture(scope="module")
def cohort():
    series, labels = planted()
    phenotypes = people(60)
    phenotypes["age"] += 25 * labels
    return series, labels, phenotypes


@pytest.mark.parametrize("name", MODELS)
def test_learns_a_planted_effect(cohort, name):
    series, labels, phenotypes = cohort
    inputs = inputs_of(series, phenotypes if name == "demographics" else None)
    (fit,) = model_named(name).fit_many(inputs, [split_of(TRAIN, labels[TRAIN], 0)])
    assert fit.scores.shape == (60,)
    assert ((fit.scores >= 0) & (fit.scores <= 1)).all()
    assert roc_auc_score(labels[TEST], fit.scores[TEST]) > 0.9
    if found := fit.explanation:
        top = found.features[found.mean_magnitude.argmax()]
        assert {cells[top] for cells in found.edges.cells} == {SOURCE, TARGET}


@pytest.mark.parametrize("name", MODELS)
def test_held_out_labels_and_workers_change_no_score(name):
    """With a weak effect, so that every choice made in training is sensitive to labels."""
    series, labels = planted(24, 6, effect=0.15)
    folds = repeated_folds(TwoGroups(labels), np.arange(24), 3, 1, seed=0)
    changed = labels.copy()
    changed[folds[0].test] ^= 1
    before, after = (
        evaluate(
            name, model_named(name), inputs_of(series, workers=n, **QUICK), folds, TwoGroups(each)
        ).fits
        for n, each in ((1, labels), (2, changed))
    )
    np.testing.assert_array_equal(before[0].scores, after[0].scores)
    assert not np.array_equal(before[1].scores, after[1].scores)


@pytest.mark.parametrize("name", [name for name in MODELS if not model_named(name).transductive])
def test_inductive_scores_ignore_other_held_out_people(name):
    series, labels = planted(24, 6, effect=0.3)
    split, model = split_of(np.arange(18), labels[:18], 0), model_named(name)
    others = [*series[:19], *planted(5, 6, effect=3, seed=1)[0]]
    one, other = (model.fit_many(inputs_of(each, **QUICK), [split])[0] for each in (series, others))
    assert one.scores[18] == pytest.approx(other.scores[18], abs=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_survives_a_tiny_ragged_cohort(name):
    series, _ = planted(6, 6)
    series[0][:, 3] = np.nan
    series[1][50:54] = np.nan
    series[2] = series[2][:110]
    phenotypes = people(6)
    phenotypes.iloc[0] = np.nan
    split = split_of(np.arange(4), np.array([0, 0, 0, 1]), 0)
    (fit,) = model_named(name).fit_many(inputs_of(series, phenotypes, **QUICK), [split])
    assert np.isfinite(fit.scores).all()


def test_paper_is_sixteen_distinct_models():
    assert list(models_named(["paper", "ec+lasso+gcn"])) == list(PAPER)
    assert len(PAPER) == 16


def test_an_unknown_model_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean tangent\+ridge"):
        models_named(["tangent+rigde"])
