import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nilearn.connectome import ConnectivityMeasure
from scipy.linalg import fractional_matrix_power, logm
from scipy.stats import zscore
from statsmodels.api import OLS, add_constant
from statsmodels.tsa.stattools import grangercausalitytests

from bids_ecgcn import Connectivity, granger, partial, pearson
from bids_ecgcn.connectivity import tangent
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Edges
from bids_ecgcn.models.registry import model_named
from tests.cohorts import SOURCE, TARGET, inputs_of, planted


@pytest.mark.parametrize("key", MEASURES)
def test_a_measures_key_fits_in_a_file_name_and_a_models_name(key):
    assert re.fullmatch("[a-z0-9]+", key), "Use lower-case letters and digits only."


def test_pearson_is_not_shrunk():
    series = planted(2)[0][0]
    np.testing.assert_allclose(pearson(series), np.corrcoef(series.T), atol=1e-12)


@pytest.mark.parametrize("volumes", [20, 200])
def test_partial_matches_nilearn(volumes):
    rng = np.random.default_rng(0)
    series = zscore(rng.normal(size=(volumes, 30)) + rng.normal(size=(volumes, 1)))
    expected = ConnectivityMeasure(kind="partial correlation").fit_transform([series])[0]
    np.testing.assert_allclose(partial(series), expected, atol=1e-9)


def test_tangent_matches_nilearn_on_training_and_new_subjects():
    series = list(zscore(planted(24, volumes=40, effect=2)[0], axis=1))
    peer = ConnectivityMeasure(kind="tangent").fit(series[:16])
    expected = peer.transform(series)
    ours = Connectivity("tangent").fit(series[:16]).transform(series)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    in_fold = model_named("tangent+ridge").features(inputs_of(series))(np.arange(16)).values
    np.testing.assert_allclose(in_fold, Edges(8, False).vectorize(expected), atol=1e-3)


def test_a_nearby_reference_is_reached_without_a_new_decomposition():
    subjects = Correlations.of(np.cumsum(planted(100, 20, volumes=60)[0], axis=2))
    whole = tangent.embed_at_mean(subjects)
    fold = tangent.embed_at_mean(subjects, np.arange(90), whole)
    assert fold.spectra is whole.spectra and np.abs(fold.tangents - whole.tangents).max() > 0.01
    whitener = fractional_matrix_power(fold.reference, -0.5)
    expected = [logm(whitener @ each @ whitener) for each in subjects[::10].shrunk()]
    np.testing.assert_allclose(fold.tangents[::10], expected, atol=1e-4)


def test_granger_matches_statsmodels_with_sources_in_rows():
    series, labels = planted(2)
    series = series[labels.argmax()]
    ours = granger(series)
    for source, target in [(SOURCE, TARGET), (TARGET, SOURCE), (0, 2), (7, 3)]:
        restricted, full, _ = grangercausalitytests(series[:, [target, source]], [1])[1][1]
        assert ours[source, target] == pytest.approx(np.log(restricted.ssr / full.ssr))
    assert ours.argmax() == SOURCE * 8 + TARGET


@given(st.sets(st.integers(0, 59), max_size=15))
def test_granger_pairs_only_neighbours(censored):
    series = np.random.default_rng(0).normal(size=(60, 3)).cumsum(axis=0)
    series[list(censored)] = np.nan
    now = np.array([t for t in range(1, 60) if not {t, t - 1} & censored])
    own, both = (
        OLS(series[now, 1], add_constant(series[now - 1][:, columns])).fit().ssr
        for columns in ([1], [1, 0])
    )
    assert granger(series)[0, 1] == pytest.approx(np.log(own / both), abs=1e-10)


def test_pooled_runs_are_standardised_and_kept_apart():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 30, 4))
    pooled = pool([first * 50 + 1000, second])
    expected = (np.corrcoef(first.T) + np.corrcoef(second.T)) / 2
    np.testing.assert_allclose(pearson(pooled), expected, atol=1e-6)
    np.testing.assert_allclose(granger(pooled), granger(pool([second, first])), atol=1e-6)


@pytest.mark.parametrize("measure", [pearson, partial, granger])
def test_a_constant_region_is_missing_and_disturbs_no_other(measure):
    series = planted(2)[0][0]
    with_constant = measure(np.insert(series, 3, 5.0, axis=1))
    assert np.isnan(with_constant[3]).all() and np.isnan(with_constant[:, 3]).all()
    np.testing.assert_allclose(np.delete(np.delete(with_constant, 3, 0), 3, 1), measure(series))


def test_edges_of_a_missing_region_take_the_fitted_mean():
    series, _ = planted(6)
    series[0][:, 2] = np.nan
    matrices = Connectivity("pearson").fit_transform(series)
    np.testing.assert_allclose(matrices[0, 2], matrices[1:, 2].mean(axis=0))


@given(st.integers(2, 9), st.booleans())
def test_features_map_to_their_cells(regions, directed):
    edges = Edges(regions, directed)
    features = np.arange(1.0, len(edges.cells[0]) + 1)
    matrix = edges.matrices(features)
    np.testing.assert_array_equal(matrix[edges.cells], features)
    np.testing.assert_array_equal(edges.vectorize(matrix), features)
    assert np.count_nonzero(matrix) == regions * (regions - 1)
