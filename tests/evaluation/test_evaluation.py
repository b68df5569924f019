import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import cross_val_score

from bids_ecgcn import ConnectomeClassifier, GroupSettings, InputError, cross_validate
from bids_ecgcn.core.data import Atlas, Block, Edges
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.explanation import edge_relevance, network_relevance
from bids_ecgcn.evaluation.folds import Fold, leave_out_folds, repeated_folds
from bids_ecgcn.evaluation.permutation import permutation_test, permute
from bids_ecgcn.models.base import Explanation, Fit
from bids_ecgcn.models.registry import model_named
from tests.cohorts import SOURCE, TARGET, inputs_of, people, planted, split_of


def aucs(series, labels, table=None, **settings):
    metrics = cross_validate(series, labels, table, settings=GroupSettings(**settings)).metrics
    return metrics[metrics["metric"] == "auc"].set_index("model")["mean"]


@given(st.integers(0, 999), st.integers(2, 5), st.sampled_from([1, 3]))
def test_folds_test_everyone_once_and_keep_families_together(seed, count, family):
    labels = np.random.default_rng(seed).permutation(np.arange(45) % 2)
    groups = np.arange(45) // family
    folds = repeated_folds(TwoGroups(labels), groups, count, 2, seed)
    for repeat in (1, 2):
        tested = np.concat([fold.test for fold in folds if fold.repeat == repeat])
        assert sorted(tested) == list(range(45))
    assert not any(set(groups[fold.train]) & set(groups[fold.test]) for fold in folds)
    if family == 1:
        assert np.ptp([labels[fold.test].sum() for fold in folds]) <= 1


def test_a_relative_at_another_site_is_not_trained_on():
    sites, groups = pd.Series(list("aaabbbccc")), np.array([0, 1, 2, 0, 3, 4, 5, 6, 7])
    first = leave_out_folds(sites, TwoGroups(np.arange(9) % 2), groups, 0)[0]
    assert (first.left_out, first.test.tolist(), first.train.tolist()) == (
        "a",
        [0, 1, 2],
        [4, 5, 6, 7, 8],
    )


def test_impossible_folds_are_refused():
    labels = np.repeat([0, 1], [20, 4])
    with pytest.raises(InputError, match=r"4 independent people labelled case .* --folds 4"):
        repeated_folds(TwoGroups(labels), np.arange(24), 10, 1, 0)
    with pytest.raises(InputError, match="Leaving out a takes a whole group"):
        leave_out_folds(
            pd.Series(np.repeat(["a", "b"], [20, 4])), TwoGroups(labels), np.arange(24), 0
        )


def test_shuffled_labels_score_at_chance():
    """With many more edges than subjects, selection outside the folds would score near 1."""
    series, labels = planted(40, 16)
    models = {"models": ["ecgcn", "tangent+ridge", "ec+lasso+svm"], "folds": 4, "repeats": 1}
    shuffles = [np.random.default_rng(seed).permutation(labels) for seed in range(8)]
    scores = pd.DataFrame(
        [aucs(series, each, people(40), epochs=40, **models) for each in shuffles]
    )
    assert scores.mean().between(0.38, 0.62).all()
    assert (aucs(series, labels, people(40), epochs=40, **models) > 0.95).all()


def confounded(subjects, seed=0):
    """Each of six sites has its own connection and share of cases; diagnosis has no effect."""
    rng = np.random.default_rng(seed)
    sites = np.arange(subjects) % 6
    labels = (rng.random(subjects) < np.where(sites % 2, 0.85, 0.15)).astype(int)
    series = rng.normal(size=(subjects, 80, 12))
    for each, site in zip(series, sites, strict=True):
        each[:, 2 * site] += each[:, 2 * site + 1]
    return list(series), labels, pd.DataFrame({"site": sites.astype(str)})


def test_an_effect_of_site_alone_vanishes_when_sites_are_left_out():
    series, labels, sites = confounded(240)
    models = {"models": ["pearson+ridge", "ecgcn", "demographics"], "epochs": 30, "repeats": 1}
    assert (aucs(series, labels, sites, folds=3, **models) > 0.7).all()
    assert aucs(series, labels, sites, fold_column="site", **models).between(0.35, 0.62).all()


def p_value(series, labels, phenotypes, seed):
    inputs = inputs_of(series, phenotypes)
    folds = repeated_folds(TwoGroups(labels), inputs.groups, 3, 1, seed)
    evaluation = evaluate("", model_named("pearson+ridge"), inputs, folds, TwoGroups(labels))
    return permutation_test(evaluation, inputs, inputs.cohort.phenotypes.get("site"), 19, seed)


def test_permutation_p_values_are_uniform_under_the_null():
    p = [p_value(*planted(36, 5, 30, effect=0, seed=n), None, n).p for n in range(80)]
    assert stats.chisquare(np.histogram(p, np.linspace(0.01, 1.01, 5))[0]).pvalue > 0.01
    assert np.mean(np.array(p) <= 0.05) <= 0.1
    assert p_value(*planted(36, 5, 30), None, 0).p == 0.05


def test_permuting_within_site_puts_the_site_effect_in_the_null():
    nulls = [p_value(*confounded(60, seed), seed) for seed in range(10)]
    assert np.mean([null.permuted for null in nulls]) > 0.65
    assert np.median([null.p for null in nulls]) > 0.2


@given(st.integers(0, 999))
def test_permutations_respect_sites_and_families(seed):
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.integers(0, 25, 50))
    labels, sites = rng.integers(0, 2, 25)[groups], groups % 3
    drawn = permute(labels, sites, groups, 10, seed)
    assert (drawn != labels).any()
    for each in drawn:
        np.testing.assert_array_equal(np.bincount(sites, each), np.bincount(sites, labels))
        assert pd.Series(each).groupby(groups).nunique().max() == 1


@pytest.mark.parametrize(("norm", "second"), [("l1", 0.25), ("l2", np.sqrt(5 / 32))])
def test_relevance_gives_each_fold_an_equal_say(norm, second):
    labels, edges = np.array([1, 1, 0, 0]), Edges(3, directed=True)
    split = split_of(np.arange(3), labels[:3], 0)
    unsure = Explanation.of([np.array([[4.0, 1], [4, -3]] * 2)], edges, np.array([0, 5]), split)
    sure = Explanation.of([np.full((4, 1), 1e-9)], edges, np.array([0]), split)
    fits = [Fit(np.zeros(4), explanation=each) for each in (unsure, sure)]
    folds = [Fold(1, n, split.train, np.array([3]), 0) for n in (1, 2)]
    regions = pd.DataFrame({"index": [1, 2, 3], "name": list("abc"), "network": list("XYY")})
    values = np.outer([3.0, 5, 0, 2], np.ones(6))
    evaluation = Evaluation("", model_named("ecgcn"), folds, fits, TwoGroups(labels))
    block = Block("ec", values, Atlas("A", regions), edges)
    settings = GroupSettings(relevance_norm=norm, relevance_threshold=0.5)
    table = edge_relevance(evaluation, block, settings)
    assert (table["source"] + table["target"]).tolist() == ["ab", "cb"]
    assert table["relevance"].tolist() == pytest.approx([1, second])
    assert table["discriminant"].tolist() == [True, False]
    assert table["selection_frequency"].tolist() == [1, 0.5]
    assert network_relevance(table.assign(pattern=0)).iloc[0, :3].tolist() == ["X", "Y", 1]


def test_the_planted_direction_is_the_most_relevant():
    settings = GroupSettings(models=["granger+lasso+gcn"], folds=3, repeats=1, epochs=30)
    results = cross_validate(*planted(30), settings=settings)
    assert results.relevance.loc[0, ["source", "target"]].tolist() == [str(SOURCE), str(TARGET)]
    assert results.tables["relevance_subjects"]["participant_id"].nunique() == 30


@pytest.mark.parametrize("model", ["ecgcn", "tangent+ridge"])
def test_classifiers_work_in_scikit_learn(model):
    series, labels = planted(30)
    names = np.array(["control", "patient"])[labels]
    estimator = ConnectomeClassifier(model, GroupSettings(epochs=30))
    assert cross_val_score(estimator, series, names, cv=3).mean() > 0.9


def test_the_api_reads_phenotypes_as_the_command_line_does():
    series, labels, sites = confounded(60)
    options = {"models": ["demographics"], "folds": 3, "repeats": 1}
    coded = pd.DataFrame({"Site": sites["site"].astype(int), "ill": labels})
    assert aucs(series, labels, coded, **options).equals(aucs(series, labels, sites, **options))
    with pytest.raises(InputError, match="would hand held-out"):
        aucs(series, labels, coded, phenotypes=["ill"], **options)
    with pytest.raises(InputError, match="both fit and predict"):
        ConnectomeClassifier("demographics").fit(series, labels, sites).predict(series)


def test_the_estimator_refuses_a_phenotype_that_is_the_label():
    series, labels = planted(24, effect=0)
    model = ConnectomeClassifier("ecgcn", GroupSettings(phenotypes=["med"]))
    with pytest.raises(InputError, match="would hand"):
        model.fit(series, labels, people(24).assign(med=labels))


def test_data_frames_name_regions_and_people_and_must_agree():
    series, labels = planted(24)
    frames = [pd.DataFrame(each, columns=list("ABCDEFGH")) for each in series]
    table = people(24).rename_axis("participant_id").reset_index()
    settings = GroupSettings(models=["pearson+ridge"], folds=4, repeats=1, permutations=19)
    results = cross_validate(frames, labels, table, settings=settings)
    assert results.relevance.loc[0, ["source", "target"]].tolist() == ["B", "E"]
    assert set(results.predictions["participant_id"]) == set(table["participant_id"])
    assert results.tables["verdicts"].loc[0, "p_permutation"] == 0.05
    with pytest.raises(InputError, match="same order"):
        cross_validate([*frames[1:], frames[0].iloc[:, ::-1]], labels, settings=settings)
