import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, special
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.connectivity.views import Views, mean_log
from bids_ecgcn.core.data import AtlasSeries, Block, Edges
from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.evaluation.permutation import permutation_test
from bids_ecgcn.models.base import Inputs, Split, State
from bids_ecgcn.models.plus import encoder as ec
from bids_ecgcn.models.plus import ridge
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.graph import FREE, PhenotypeGraph
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.parallel.compute import Compute
from tests.cohorts import inputs_of, people, planted, split_of
from tests.studies import brains

LINEAR = Plus(hidden=False)
ADJUSTED = {"harmonize": "site", "covariates": ["age"]}


def views_of(*runs, ordered=True):
    views = Views.of([pool(runs)], ordered, Compute(), False, WorkFolder())
    return {name: each[0] for name, each in views.tables.items()}


@pytest.mark.parametrize("scale", [1e-3, 1, 5])
def test_the_windowed_logarithm_is_scipys(scale):
    windows = scale * np.random.default_rng(0).normal(size=(3, 10, 14))
    windows[:, 0] = windows[:, 1]
    expected = np.mean([linalg.logm(np.eye(14) + 2 * each.T @ each) for each in windows], axis=0)
    np.testing.assert_allclose(mean_log(windows), expected, atol=2e-5 * expected.max())


def test_views_ignore_the_scale_of_a_scan_and_censored_values():
    (scan,) = brains(1)
    scan[40:45] = np.nan
    scan[:, 3] = 7
    found, scaled = views_of(scan), views_of(1000 * scan + 50)
    for name, values in found.items():
        np.testing.assert_allclose(scaled[name], values, atol=2e-4)
        assert np.isnan(values).any() and np.isfinite(values).any()
    logs = np.log(np.nanstd(np.delete(scan, 3, axis=1), axis=0))
    np.testing.assert_allclose(np.delete(found["amplitude"], 3), logs - np.median(logs), atol=1e-5)
    assert set(found) - set(views_of(scan, ordered=False)) == {"slow", "fast", "autocorrelation"}


def test_the_bands_tell_slow_from_fast_coupling():
    rng, time = np.random.default_rng(0), np.arange(400)[:, None]
    series = rng.normal(size=(400, 4)) * 0.3
    series[:, :2] += np.sin(0.3 * time)
    series[:, 2:] += np.sin(2.0 * time)
    slow, fast = (Edges(4, False).matrices(views_of(series)[name]) for name in ("slow", "fast"))
    assert slow[0, 1] > 0.3 > abs(fast[0, 1]) and fast[2, 3] > 0.3


def test_z_scored_input_has_no_amplitudes():
    (scan,) = brains(1)
    assert np.isnan(views_of(scan / scan.std(axis=0))["amplitude"]).all()


def test_the_length_of_a_scan_is_not_learnt():
    series, labels = brains(120, 180, 20), np.arange(120) % 2
    series = [each[:99] if ill else each for each, ill in zip(series, labels, strict=True)]
    (fit,) = Plus().fit_many(inputs_of(series), [split_of(np.arange(60), labels[:60])])
    assert roc_auc_score(labels[60:], fit.scores[60:]) < 0.7


def test_the_ec_view_is_what_the_groups_weights_leave():
    views = inputs_of(planted(12, 5)[0]).connectomes.views(True)
    model, logs = ec.GroupEc.fit(views, np.arange(10), 0.1, 5, Compute()), views.logs(slice(12))
    assert model.weights[0, 2] > 0.05 and not model.weights.diagonal().any()
    gram, rest = ec.gram_matrices(logs), np.eye(5) - model.weights
    expected = rest.T @ (gram[11] - gram[:10].mean(axis=0)) @ rest
    found = model(views, Compute())[11]
    np.testing.assert_allclose(found, expected[np.triu_indices(5, 1)], atol=1e-5)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    blocks = [rng.normal(size=(30, width)).astype("f4") for width in (40, 6)]
    blocks = [(each + 0.5) / 7 for each in blocks]  # Centred on nobody
    sites = np.eye(3)[np.arange(30) % 3] - 1 / 3
    truth = 7 * blocks[1][:, :1] + 3 * sites[:, :1] + 0.5 * rng.normal(size=(30, 1))
    return blocks, sites, truth


def ridge_of(blocks, memberships, groups=None, local=None):
    kernels, everyone = np.array([each @ each.T for each in blocks]), np.arange(30)
    local = np.empty((30, 0)) if local is None else local
    groups = everyone if groups is None else groups
    return ridge.ViewRidge(kernels, everyone, memberships, local, groups)


def refitted(blocks, factors, truth, train, memberships):
    """scikit-learn's ridge on explicit features, with the memberships all but free."""
    parts = [block * root for block, root in zip(blocks, np.sqrt(factors[:-2]), strict=True)]
    x = np.hstack([*parts, np.sqrt(FREE) * memberships])
    return Ridge(ridge.NOISE * factors[-1]).fit(x[train], truth[train, 0]), x


def test_the_weights_are_a_ridge_on_what_the_graph_leaves(problem):
    blocks, sites, truth = problem
    solution = ridge_of(blocks, sites).fit(truth)
    peer, x = refitted(blocks, solution.factors[:, 0], truth, slice(None), sites)
    np.testing.assert_allclose(x[:, :46].T @ solution.duals[:, 0], peer.coef_[:46], atol=1e-4)


def test_each_neighbourhood_has_weights_of_its_own(problem):
    """The oracle has a copy of the features for each site, centred on it and 0 for other sites."""
    blocks, sites, truth = problem
    members, x = (sites > 0).astype(float), np.hstack(blocks)
    solver = ridge_of(blocks, sites, local=members)
    solution = solver.fit(truth)
    factors = solution.factors[:, 0]
    local = np.hstack([own[:, None] * (x - x[own > 0].mean(axis=0)) for own in members.T])
    scale = np.sqrt(factors[-2] * ridge.LOCAL_VARIANCE / np.square(local).sum(axis=1).mean())
    wider = np.insert(factors, 2, 1)
    peer, _ = refitted([*blocks, scale * local], wider, truth, slice(None), sites)
    duals, by_view = solver.expanded(solution)
    found = (x.T @ duals[:, 1:] * by_view[0, 1:]).T.ravel()
    np.testing.assert_allclose(found, scale * peer.coef_[46:-3], atol=1e-4)


def test_only_known_and_large_neighbourhoods_have_weights():
    table = pd.DataFrame({"site": [*"a" * 12, *"b" * 10, *"c" * 9]})
    new = pd.DataFrame({"site": ["b", "c", "new", None]})
    found = PhenotypeGraph.fit(table).neighbourhoods(new)
    np.testing.assert_array_equal(found, [[0, 1], [0, 0], [0, 0], [0, 0]])


def test_the_tangent_view_is_scipys_logarithm_at_the_log_euclidean_mean():
    series = brains(12)
    series[11][:, 3] = np.nan
    views = inputs_of(series).connectomes.views(True)
    regions = series[0].shape[1]
    amplitudes = np.exp(views["amplitude"][:11])
    correlations = Edges(regions, False).matrices(views["pearson"][:11]) + np.eye(regions)
    matrices = correlations * amplitudes[:, None] * amplitudes[:, :, None] + 0.1 * np.eye(regions)
    mean = linalg.expm(np.mean([linalg.logm(each) for each in matrices[:10]], axis=0))
    whitener = linalg.inv(linalg.sqrtm(mean))
    expected = linalg.logm(whitener @ matrices[10] @ whitener)
    found = ec.GroupTangent.fit(views, np.arange(10), 5, Compute())(views, Compute())
    np.testing.assert_allclose(
        found[10, :-regions], expected[np.triu_indices(regions, 1)], atol=1e-4
    )
    assert np.isnan(found[11]).sum() == regions


def test_an_effect_in_one_connection_is_found_by_the_screened_score():
    series, labels = planted(80, 60, effect=0.25)
    inputs, split = inputs_of(series), split_of(np.arange(50), labels[:50])
    (fit,) = LINEAR.fit_many(inputs, [split])
    (plain,) = LINEAR.held_out_scores(inputs, [split])
    assert fit.chosen["screened_features"]
    assert (
        roc_auc_score(labels[50:], fit.scores[50:])
        > 0.85
        > 0.75
        > roc_auc_score(labels[50:], plain)
    )
    np.testing.assert_allclose(LINEAR.fit(inputs, split).predict(inputs), fit.scores, atol=1e-4)


def test_the_screened_score_seldom_joins_by_chance():
    rng, inputs = np.random.default_rng(0), inputs_of(planted(60, 25, effect=0)[0])
    splits = [split_of(np.arange(50), rng.permutation(50) % 2, explain=False) for _ in range(100)]
    assert sum(fit.chosen["screened_features"] > 0 for fit in LINEAR.fit_many(inputs, splits)) <= 2


@pytest.fixture(scope="module")
def curved():
    """An outcome that rises ever more steeply with the coupling of three pairs of regions."""
    rng = np.random.default_rng(0)
    series, coupling = rng.normal(size=(400, 150, 6)), rng.uniform(-1, 1, 400)
    series[:, :, 1::2] += 0.6 * coupling[:, None, None] * series[:, :, ::2]
    return inputs_of(list(series)), Number(np.exp(3 * coupling))


def test_the_hidden_layer_learns_a_curve_whatever_the_seed(curved):
    (inputs, target), train = curved, np.arange(300)
    splits = [Split(train, target[train], seed, explain=False) for seed in range(3)]
    fits = [*LINEAR.fit_many(inputs, splits[:1]), *Plus().fit_many(inputs, splits)]
    linear, *found = (np.corrcoef(fit.scores[300:], target.values[300:])[0, 1] for fit in fits)
    assert min(found) > linear + 0.008
    assert np.ptp(found) < 0.002


@pytest.mark.parametrize("seed", range(6))
def test_on_noise_the_network_is_never_reversed_and_is_the_same_for_either_group(seed):
    inputs = inputs_of(brains(36, volumes=100, regions=20, seed=seed))
    everyone, labels = np.arange(36), np.arange(36) % 2
    scores = Plus().fit(inputs, split_of(everyone, labels)).predict(inputs)
    swapped = Plus().fit(inputs, split_of(everyone, 1 - labels)).predict(inputs)
    assert roc_auc_score(labels, scores) > 0.9
    np.testing.assert_allclose(swapped, 1 - scores, atol=1e-4)


def test_a_trained_heads_jacobian_equals_finite_differences(curved):
    (inputs, target), train = curved, np.arange(300)
    fitted = Plus().fit(inputs, Split(train, target[train], 0))
    table, projections = inputs.cohort.phenotypes, fitted.projections(fitted.encoder(inputs))
    step = 1e-3 * np.random.default_rng(0).normal(size=projections.shape)
    change = fitted.head(projections + step, table) - fitted.head(projections, table)
    expected = np.einsum("scp,sp->sc", fitted.head.jacobian(projections, table), step)
    assert np.isclose(change, expected, rtol=0.01, atol=1e-6).mean() > 0.9  # Some cross a kink.
    assert not any({300, 400} & set(each.shape) for each in fitted.state().arrays.values())


def test_calibration_gets_the_decisions_of_fits_without_each_family(problem):
    (blocks, _, truth), families, none = problem, np.arange(30) // 2, np.empty((30, 0))
    solver = ridge_of(blocks, none, families)
    solution = solver.fit(truth)
    for family in (0, 7):
        train = families != family
        peer, x = refitted(blocks, solution.factors[:, 0], truth, train, none)
        expected = peer.predict(x[~train]) - truth[train].mean()
        np.testing.assert_allclose(solver.left_out(truth, solution)[~train, 0], expected, atol=1e-4)


def test_the_views_weights_step_towards_the_posteriors_peak(problem):
    blocks, _, truth = problem
    solver = ridge_of(blocks, np.empty((30, 0)))
    contrasts = linalg.null_space(np.ones((1, 30)))
    kernels, y = [*solver.kernels, ridge.NOISE * np.eye(30)], contrasts.T @ truth[:, 0]

    def minus_log_posterior(logs):
        system = contrasts.T @ np.tensordot(np.exp(logs), kernels, 1) @ contrasts
        fit = 29 * np.log(y @ np.linalg.solve(system, y))
        return (fit + np.linalg.slogdet(system)[1] + logs @ logs) / 2

    peak = optimize.minimize(minus_log_posterior, np.zeros(3)).x
    step = np.log(solver.fit(truth).factors[[0, 1, 3], 0])
    assert step[1] > 0 > step[0]
    assert np.linalg.norm(step - peak) < 0.35 * np.linalg.norm(peak)


@pytest.mark.parametrize("adapting", [2000, 50])
@pytest.mark.parametrize("kind", [TwoGroups, SeveralGroups, Number])
def test_permutations_side_by_side_score_as_each_fit_alone(kind, adapting, monkeypatch):
    monkeypatch.setattr(ridge, "ADAPTING_SUBJECTS", adapting)
    (series, labels), rng = planted(100, 12, effect=0.05), np.random.default_rng(0)
    families, train = np.arange(100) // np.where(np.arange(100) < 20, 2, 1), np.arange(70)
    inputs = inputs_of(series, people(100).assign(site=np.resize(list("abc"), 100)), 1, families)
    target = {
        TwoGroups: TwoGroups(labels),
        SeveralGroups: SeveralGroups(labels + (np.arange(100) % 3 == 0), names=tuple("abc")),
        Number: Number(1e-9 * (labels + rng.normal(size=100))),
    }[kind]
    orders = [train, *(rng.permutation(train) for _ in range(7))]
    splits = [Split(train, target[order], 0, explain=False) for order in orders]
    together, alone = LINEAR.held_out_scores(inputs, splits), LINEAR.fit_many(inputs, splits)
    for scores, fit in zip(together, alone, strict=True):
        expected = special.logit(fit.scores[70:]) if kind is TwoGroups else fit.scores[70:]
        for one, other in zip(scores.reshape(30, -1).T, expected.reshape(30, -1).T, strict=True):
            assert np.corrcoef(one, other)[0, 1] > 0.995


@pytest.mark.parametrize("kind", [TwoGroups, Number])
def test_labels_that_sites_do_not_let_move_are_never_significant(kind):
    series, labels = planted(60, 12, effect=0.1)
    target = kind(labels if kind is TwoGroups else labels + 0.5)
    inputs = inputs_of(series, people(60).assign(site=labels.astype(str)))
    folds = repeated_folds(target, inputs.groups, 5, 1, seed=0)
    assert (
        permutation_test(
            evaluate("plus", LINEAR, inputs, folds, target),
            inputs,
            inputs.cohort.phenotypes["site"],
            30,
            0,
        ).p
        == 1
    )


def test_folds_share_a_space_of_people_whom_none_of_them_tests():
    series, labels = planted(150, 6, volumes=60, effect=0.3)
    target = TwoGroups(labels)
    folds = repeated_folds(target, np.arange(150), 10, 1, seed=0)
    assert len({fold.basis.tobytes() for fold in folds}) == 2
    assert all(np.isin(fold.basis, fold.train).all() for fold in folds)
    fold, changed = folds[0], list(series)
    for subject in fold.test[1:]:
        changed[subject] = np.cumsum(series[subject], axis=0)
    splits, person = [each.split(target) for each in folds], fold.test[0]
    before, after = (Plus().fit_many(inputs_of(each), splits)[0] for each in (series, changed))
    assert before.scores[person] == after.scores[person]
    new = (
        Plus()
        .fit(inputs_of(series), splits[0])
        .predict(inputs_of([series[person]], people(150)[person:][:1]))
    )
    assert new[0] == pytest.approx(before.scores[person], abs=1e-5)


def test_a_large_cohort_adapts_on_a_part_and_fits_on_all(monkeypatch):
    series, labels = planted(120, 6, effect=0.25)
    split = split_of(np.arange(90), labels[:90])
    whole = Plus().fit_many(inputs_of(series), [split])[0].scores
    monkeypatch.setattr(ridge, "ADAPTING_SUBJECTS", 60)
    assert np.corrcoef(Plus().fit_many(inputs_of(series), [split])[0].scores, whole)[0, 1] > 0.95


def test_the_graph_removes_what_sites_share():
    """Each site shifts the very connection that the diagnosis does."""
    series, labels = planted(240, 6, effect=0.3)
    site = np.arange(240) % 12
    for each, shift in zip(series, np.linspace(-0.5, 0.5, 12)[site], strict=True):
        each[:, 4] += shift * each[:, 1]
    inputs = inputs_of(series, pd.DataFrame({"site": site.astype(str)}))
    with_graph, without = (
        roc_auc_score(labels[168:], fit.scores[168:])
        for model in (Plus(), Plus(graph=False))
        for fit in model.fit_many(inputs, [split_of(np.arange(168), labels[:168])])
    )
    assert with_graph > without + 0.05


def test_the_graph_does_not_hand_on_the_neighbours_labels():
    areas = []
    for seed in range(8):
        rng, site = np.random.default_rng(seed), np.arange(120) % 6
        labels = (rng.random(120) < np.where(site % 2, 0.9, 0.1)).astype(int)
        table = pd.DataFrame({"site": site.astype(str)})
        inputs = inputs_of(planted(120, 6, 60, effect=0, seed=seed)[0], table)
        (fit,) = Plus().fit_many(inputs, [split_of(np.arange(72), labels[:72])])
        areas.append(roc_auc_score(labels[72:], fit.scores[72:]))
    assert np.mean(areas) == pytest.approx(0.5, abs=0.12)


def full_inputs(count, **settings):
    """Two atlases, an own measure, phenotypes and a missing region."""
    series, labels = planted(40, 7, effect=0.4)
    series[3][:, 5] = series[35][:, 2] = np.nan
    table = people(40).assign(site=np.resize(list("ab"), 40))
    inputs = inputs_of(series[count], table[count], **settings)
    coarse = inputs_of([each[:, :4] for each in series[count]]).cohort.atlases[0]
    own = Block("features", 1e4 * np.random.default_rng(0).normal(size=(40, 2)).astype("f4")[count])
    atlases = (*inputs.cohort.atlases, AtlasSeries(coarse.atlas, coarse.series))
    return replace(inputs, cohort=replace(inputs.cohort, atlases=atlases, features=own)), labels


@pytest.mark.parametrize("settings", [{}, ADJUSTED])
@pytest.mark.parametrize("kind", [TwoGroups, SeveralGroups, Number])
def test_a_held_out_person_is_scored_as_a_new_one_after_saving(kind, settings):
    everyone, labels = full_inputs(slice(None), **settings)
    target = {
        TwoGroups: TwoGroups(labels),
        SeveralGroups: SeveralGroups(labels + (np.arange(40) % 3 == 0), names=tuple("abc")),
        Number: Number(100.0 * labels + np.arange(40)),
    }[kind]
    split = Split(np.arange(30), target[np.arange(30)], 0)
    (fit,) = Plus().fit_many(everyone, [split])
    state = Plus().fit(full_inputs(slice(30), **settings)[0], split).state()
    fitted = FittedPlus.from_state(State(json.loads(json.dumps(state.values)), state.arrays))
    for n in (31, 35):
        alone = Inputs(full_inputs(slice(n, n + 1))[0].cohort)
        np.testing.assert_allclose(fitted.predict(alone)[0], fit.scores[n], rtol=1e-5, atol=1e-6)
        gradients = fitted.explain(alone)[1][0][fit.explanation.strongest[n - 30]]
        np.testing.assert_allclose(
            gradients, fit.explanation.held_out[n - 30], rtol=1e-3, atol=1e-6
        )


def test_gradients_equal_finite_differences_and_contributions_add_up():
    inputs, labels = full_inputs(slice(None))
    fitted = LINEAR.fit(inputs, split_of(np.arange(30), labels[:30]))
    features, table = fitted.encoder(inputs), inputs.cohort.phenotypes
    before, (_, gradients, contributions) = (
        fitted.forward(features, table),
        fitted.explain(inputs),
    )
    of_edges = [
        (part, values)
        for part, values in zip(fitted.encoder.parts, features, strict=True)
        if part.atlas == 0 and values.shape[1] >= 21
    ]
    assert len(of_edges) == 6
    for part, values in of_edges:
        values[:, 8] += 0.01 * part.deviations[8]
    change = fitted.link(fitted.forward(features, table)) - fitted.link(before)
    np.testing.assert_allclose(gradients[:30, 8], change[:30] / 0.01, rtol=0.03, atol=1e-5)
    assert not gradients[35, Edges(7, False).cells[0] == 2].any()
    for _, values in of_edges:
        values[:, :21] = 0
    explained = fitted.link.slope * (before - fitted.forward(features, table))[:, 0]
    np.testing.assert_allclose(contributions.sum(axis=1), explained, atol=1e-3)


def test_probabilities_are_calibrated():
    series, labels = planted(600, 5, volumes=60, effect=0.25)
    scores = Plus().fit_many(inputs_of(series), [split_of(np.arange(240), labels[:240])])[0].scores
    for part in np.array_split(240 + np.argsort(scores[240:]), 3):
        assert scores[part].mean() == pytest.approx(labels[part].mean(), abs=0.1)
