"""The ways of working that only large studies take, tried on small ones."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

import bids_ecgcn
from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.group_sem import FactoredGrams
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.core import cache, pieces
from bids_ecgcn.core.target import MIN_SLOPE, Link
from bids_ecgcn.models import kernel
from bids_ecgcn.models import kernel as inverse
from bids_ecgcn.models.gcn import phenotype_agreement, population_graph
from bids_ecgcn.models.nets import chebyshev
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.model import ModelSettings
from tests.cohorts import people, planted


def test_few_volumes_give_the_same_group_ec_without_the_matrices():
    series = [each[: 12 + n] for n, each in enumerate(planted(6, 40)[0])]
    series[2][:, 3], series[4][5] = np.nan, np.nan
    whole = group_sem.solve(Connectomes(series).correlations.matrices, tol=1e-9)
    factored = group_sem.solve(FactoredGrams.of(series, float), tol=1e-9)
    np.testing.assert_allclose(factored.weights, whole.weights, atol=1e-4)
    np.testing.assert_allclose(Connectomes(series).ec.weights, whole.weights, atol=3e-3)
    assert np.abs(whole.weights).max() > 0.1


def test_small_pieces_of_mapped_tables_and_an_empty_cache_give_the_same_study(monkeypatch):
    series, labels = planted(60, 8, effect=0.4)
    series[3][:, 5] = np.nan

    def study():
        settings = GroupSettings(models=("ecgcn-plus", "pearson+ridge"), folds=3, repeats=1)
        return bids_ecgcn.cross_validate(series, labels, settings=settings).tables

    expected = study()
    monkeypatch.setattr(pieces, "VALUES_AT_ONCE", 100)
    monkeypatch.setattr(pieces, "FEWEST_COLUMNS", 5)
    monkeypatch.setattr(pieces, "MAPPED_FROM_MB", 0)
    monkeypatch.setattr(cache, "CACHE_MB", 0)
    found = study()
    for name, keys, column, tolerance in (
        ("predictions", ["model", "participant_id"], "score", 1e-5),
        ("edges", ["measure", "source", "target"], "t", 1e-3),
        ("relevance", ["model", "source", "target"], "pattern", 1e-4),
        ("relevance", ["model", "source", "target"], "relevance", 1e-4),
    ):
        one, other = (each[name].set_index(keys)[column].sort_index() for each in (found, expected))
        pd.testing.assert_series_equal(one, other, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("noise", [0.3, 3])
def test_going_downhill_finds_the_best_penalty(noise, monkeypatch):
    rng, groups = np.random.default_rng(0), np.arange(120) // 2
    x = rng.normal(size=(120, 30)).astype("f4") / 30**0.5
    truth = x @ rng.normal(size=(30, 1)) + noise * rng.normal(size=(120, 1))
    expected = kernel.KernelRidge.of(x @ x.T, groups).best(truth)
    monkeypatch.setattr(kernel, "MOST_FACTORISED", 12)
    monkeypatch.setattr(inverse, "SINGLE_FROM_SUBJECTS", 12)
    for found, own in zip(kernel.best_by_descent(x @ x.T, groups, truth), expected, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-3 * np.abs(own).max())


def laplacian_of(subjects, **settings):
    features, settings = (
        np.random.default_rng(0).normal(size=(subjects, 20)),
        ModelSettings(**settings),
    )
    agreement = phenotype_agreement(people(subjects), ["age", "sex"], settings)
    return population_graph(features, agreement, settings).laplacian()


def test_a_large_graphs_few_directions_filter_as_the_whole_does():
    laplacian = laplacian_of(2500)
    graph = chebyshev.LowRank.approximating(laplacian, "cpu")
    terms = list(torch.randn(3, 2500, 4, generator=torch.Generator().manual_seed(0)))
    padded = [torch.zeros(2500, 4), *terms]
    found = chebyshev.chebyshev_sum(graph, padded)
    expected = chebyshev.chebyshev_sum(torch.tensor(laplacian), padded)
    assert (found - expected).norm() < 0.03 * expected.norm()
    by_terms = sum(map(torch.matmul, chebyshev.chebyshev_polynomials(graph, 3), terms))
    torch.testing.assert_close(by_terms, found, atol=1e-4, rtol=0)


def test_a_graph_of_nearest_neighbours_is_used_whole(monkeypatch):
    monkeypatch.setattr(chebyshev, "FEWEST_NODES", 100)
    assert chebyshev.LowRank.approximating(laplacian_of(600, sigma=1.0), "cpu") is None


@given(st.integers(0, 999), st.integers(4, 60), st.floats(-3, 30), st.sampled_from([1, 3]))
def test_calibration_reaches_the_optimum_that_scipy_finds(seed, subjects, effect, columns):
    rng, groups = np.random.default_rng(seed), max(columns, 2)
    truth = np.eye(groups)[np.append(np.arange(groups), rng.integers(groups, size=subjects))]
    decisions = effect * truth[:, :columns] + rng.normal(size=(len(truth), columns))
    sizes = (truth @ truth.sum(axis=0))[:, None]

    def loss(line):
        logits = np.pad(line[0] * decisions + line[1:], ((0, 0), (0, groups - columns)))
        return -np.vdot((truth * sizes + 1) / (sizes + groups), special.log_softmax(logits, 1))

    bounds = [(MIN_SLOPE / decisions.std(), None), *[(None, None)] * columns]
    best = optimize.minimize(loss, np.ones(columns + 1), bounds=bounds).fun
    link = Link.fit("softmax" if columns > 1 else "logistic", decisions, truth[:, :columns])
    assert link.slope > 0 and loss(np.append(link.slope, link.intercept)) < best + 1e-6
