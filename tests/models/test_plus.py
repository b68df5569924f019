"""ecgcn-plus, beyond what test_contract.py asks of every classifier."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from bids_ecgcn.models.plus import ridge, training
from bids_ecgcn.models.plus.network import Graph, Layers, Network
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.views import Views, ec_weights, gram_matrices
from tests.cohorts import inputs_of, people, planted, split_of

VARIANTS = [Plus(), Plus(graph=False), Plus(ec=False)]
ADJUSTED = {"harmonize": "sex", "covariates": ("age",)}


def test_ec_equals_the_closed_form():
    series, _ = planted(12, 40)
    series = [each + each[:, :1] + np.roll(each, 1, axis=1) for each in series]
    series[0][:, 5] = np.nan
    logs = inputs_of(series).connectomes.windowed
    template = Views.fit(logs[1:], 0.1).template
    exact = template.weights(gram_matrices(logs).astype(float))
    assert 0.05 < (exact != 0).mean() < 0.95
    np.testing.assert_allclose(ec_weights(logs, template), exact, atol=1e-5)


@pytest.mark.parametrize("groups", [np.arange(18), np.array([0] * 5 + [1, 1, *range(2, 13)])])
def test_decisions_equal_refitting_without_each_group(groups, monkeypatch):
    rng = np.random.default_rng(0)
    values, labels = rng.normal(size=(18, 30)) / 5, np.arange(18) % 2
    monkeypatch.setattr(ridge, "softmax", lambda _: 1.0 * (ridge.RIDGE_PENALTIES == 1)[None])
    found = ridge.RidgeAverage([values @ values.T], groups).fit(labels)
    for group in np.unique(groups):
        rest = groups != group
        expected = Ridge(1).fit(values[rest], labels[rest]).predict(values[~rest])
        np.testing.assert_allclose(
            found.decisions[~rest], expected - labels[rest].mean(), atol=1e-4
        )
    whole = Ridge(1).fit(values, labels).predict(values) - labels.mean()
    np.testing.assert_allclose(values @ values.T @ found.duals[0] - found.offset, whole, atol=1e-4)


def test_copies_kept_together_do_not_make_the_model_sure_of_noise():
    series, labels = planted(60, 20, effect=0)
    twice = np.r_[np.arange(40), np.arange(60)]
    split, spreads = split_of(np.arange(80), labels[twice][:80], 0), []
    for groups in (twice, np.arange(100)):
        inputs = inputs_of([series[n] for n in twice], people(60).iloc[twice], groups=groups)
        spreads.append(Plus().fit_many(inputs, [split])[0].scores[80:].std())
    assert spreads[0] < spreads[1] / 2


@pytest.mark.parametrize("model", VARIANTS)
@pytest.mark.parametrize("settings", [{}, ADJUSTED])
def test_gradients_equal_finite_differences(model, settings):
    series, labels = planted(40, 6, effect=0.2)
    series[35][:, 3] = np.nan
    inputs, split = inputs_of(series, **settings), split_of(np.arange(30), labels[:30], 0)
    scorer = model.fit(inputs, split)
    if scorer.network:  # Training may leave the correction at zero, which would test nothing.
        rng, shape = np.random.default_rng(0), scorer.network.layers.first.shape
        layers = Layers(rng.normal(0, 0.3, shape), rng.normal(0, 0.5, shape[1]))
        scorer = replace(scorer, network=replace(scorer.network, layers=layers))
    encoder, phenotypes = scorer.encoder, inputs.cohort.phenotypes
    values = encoder.views(inputs.connectomes.windowed)
    gradients = scorer.explain(encoder(values, phenotypes))[1]
    step = 0.01 * np.nan_to_num(encoder.adjustment(values, phenotypes)[:30]).std(axis=0)
    if settings:
        step = step * encoder.adjustment.sites.effects(phenotypes)[1]
    pairs = [set(pair) for pair in zip(*np.triu_indices(6, 1), strict=True)]
    for edge, ends in enumerate(zip(*encoder.views.edges.cells, strict=True)):
        moved = np.isin(np.arange(values.shape[1]), [pairs.index(set(ends)), 15 + edge])
        up, down = (scorer.scores(encoder(values + s * moved * step, phenotypes)) for s in (1, -1))
        np.testing.assert_allclose(gradients[:, edge], (up - down) / 0.02, atol=1e-4, rtol=0.01)
    assert np.abs(gradients).max() > 0.02


@pytest.mark.parametrize("model", VARIANTS)
def test_contributions_add_up_to_the_linear_log_odds(model):
    series, labels = planted(40, 6, effect=0.2)
    inputs = inputs_of(series)
    scorer = replace(model.fit(inputs, split_of(np.arange(30), labels[:30], 0)), network=None)
    everyone = scorer.encoder(
        scorer.encoder.views(inputs.connectomes.windowed), inputs.cohort.phenotypes
    )
    logits = scorer.intercept + scorer.contributions(everyone).sum(axis=1)
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), scorer.scores(everyone), atol=1e-5)


@pytest.mark.parametrize("model", VARIANTS)
@pytest.mark.parametrize("settings", [{}, ADJUSTED])
def test_a_held_out_person_is_scored_as_a_new_one_bit_for_bit(model, settings):
    series, labels = planted(30, 9, effect=0.3)
    table, split = people(30), split_of(np.arange(20), labels[:20], 0)
    others = [
        split_of(np.arange(5, 30), labels[5:], 1),
        split_of(split.train, 1 - labels[:20]),
    ]
    fits = model.fit_many(
        inputs_of(series, table, **settings), [*others, replace(split, explain=False)]
    )
    scorer = model.fit(inputs_of(series[:20], table[:20], **settings), split)
    for n in range(20, 30):
        values = scorer.encoder.views(inputs_of(series[n : n + 1]).connectomes.windowed)
        assert scorer.scores(scorer.encoder(values, table[n : n + 1])) == fits[2].scores[n]


def test_permutations_share_the_label_free_work(monkeypatch):
    calls, fit = [], Views.fit
    monkeypatch.setattr(Views, "fit", lambda *args: calls.append(1) or fit(*args))
    series, labels = planted(20, 6)
    splits = [split_of(np.arange(16), np.roll(labels[:16], n), 0, explain=False) for n in range(5)]
    assert len({each.scores[17] for each in Plus().fit_many(inputs_of(series), splits)}) == 5
    assert len(calls) == 1


def test_the_short_cuts_for_large_cohorts_give_much_the_same_scores(monkeypatch):
    series, labels = planted(60, 8, effect=0.3)
    split, inputs = split_of(np.arange(50), labels[:50], 0), inputs_of(series)
    (full,) = Plus().fit_many(inputs, [split])
    for module in (ridge, training):
        monkeypatch.setattr(module, "MANY_SUBJECTS", 20)
    (short,) = Plus().fit_many(inputs, [split])
    assert short.chosen["ec_share"] == pytest.approx(0.4)
    np.testing.assert_allclose(short.scores, full.scores, atol=0.05)


def test_probabilities_are_calibrated():
    series, labels = planted(900, 6, volumes=60, effect=0.2)
    scores = (
        Plus().fit_many(inputs_of(series), [split_of(np.arange(300), labels[:300], 0)])[0].scores
    )
    for part in np.array_split(300 + np.argsort(scores[300:]), 3):
        assert scores[part].mean() == pytest.approx(labels[part].mean(), abs=0.1)
    assert scores[300:].std() > 0.15


def test_the_graph_finds_an_effect_that_differs_by_sex():
    table, labels = people(120), np.arange(120) % 2
    series = np.random.default_rng(0).normal(size=(120, 100, 6))
    signs = np.where(table["sex"] == "F", 1, -1) * (2 * labels - 1)
    series[:, :, 1] += 0.3 * signs[:, None] * series[:, :, 0]
    inputs, split = inputs_of(list(series), table), split_of(np.arange(80), labels[:80], 0)
    with_graph, without = (
        roc_auc_score(labels[80:], model.fit_many(inputs, [split])[0].scores[80:])
        for model in VARIANTS[:2]
    )
    assert with_graph > 0.9 > 0.7 > without


def test_the_gcn_learns_from_neighbours_and_all_but_ignores_a_useless_graph():
    """Each cluster of subjects has its own offset, which only their neighbours can reveal."""
    rng = np.random.default_rng(0)
    clusters, labels = np.arange(600) % 20, rng.integers(2, size=600)
    clean = 2 * (2 * labels - 1) + rng.normal(0, 2, 600)
    graph = Graph(rng.normal(size=(600, 2)), np.eye(20)[clusters])
    weights = graph.weights(graph.positions, graph.memberships, own=True)
    corrections = []
    for logits in (clean, clean + rng.normal(0, 3, 20)[clusters]):
        network = Network.fit(graph, weights, logits, labels, 0)
        corrections.append(
            network(np.column_stack([logits, graph.positions]), graph.memberships)[0]
        )
    assert corrections[0].std() < 0.05 * clean.std()
    gain = roc_auc_score(labels, logits + corrections[1]) - roc_auc_score(labels, logits)
    assert gain > 0.05


@given(st.integers(3, 8), st.integers(2, 12), st.integers(3, 70), st.booleans(), st.booleans())
def test_any_small_cohort_gets_finite_scores(subjects, regions, volumes, identical, known):
    series = list(np.random.default_rng(volumes).normal(size=(subjects, volumes, regions)))
    series = series[:1] * subjects if identical else series
    table = people(subjects) if known else people(subjects)[[]]
    split = split_of(np.arange(subjects - 1), np.arange(subjects - 1) % 2, 0)
    (fit,) = Plus().fit_many(inputs_of(series, table), [split])
    assert ((fit.scores > 0) & (fit.scores < 1)).all()
    assert np.isfinite(fit.explanation.mean_magnitude).all()
