import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import logm
from scipy.signal import resample
from scipy.stats import zscore

from bids_ecgcn.connectivity.views import RIDGE, log_correlation


def mixed(volumes, regions, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(volumes, regions)) @ rng.normal(size=(regions, regions))


def test_equals_the_mean_of_matrix_logarithms():
    series = mixed(100, 60)
    unit = zscore(series) / np.linalg.norm(zscore(series), axis=1, keepdims=True)
    logs = [logm(np.eye(60) + np.corrcoef(unit[at : at + 50].T) / RIDGE) for at in (0, 25, 50)]
    np.testing.assert_allclose(log_correlation(series), np.mean(logs, axis=0), atol=1e-6)


@given(st.integers(3, 130), st.integers(3, 12), st.integers(0, 99))
def test_units_gaps_and_a_missing_region_change_nothing_else(volumes, regions, seed):
    series = mixed(volumes, regions, seed)
    ragged = np.insert(series * np.arange(1, regions + 1) + 7, 2, np.nan, axis=0)
    found = log_correlation(np.insert(ragged, 0, np.nan, axis=1))
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:, 1:], log_correlation(series), atol=1e-5)


def test_a_spike_moves_it_far_less_than_pearson():
    series = np.random.default_rng(0).normal(size=(200, 10))
    spiked = series.copy()
    spiked[80] += 15
    pairs = np.triu_indices(10, 1)
    ours, pearson = (
        np.abs(f(spiked) - f(series))[pairs].mean() / f(series)[pairs].std()
        for f in (log_correlation, lambda values: np.corrcoef(values.T))
    )
    assert ours < pearson / 10


def test_a_faster_scan_of_the_same_signal_gives_much_the_same():
    slow = resample(mixed(60, 30), 150)  # Band-limited, as at a TR of 2 s
    pairs = np.triu_indices(30, 1)
    one, other = (log_correlation(each)[pairs] for each in (slow, resample(slow, 450)))
    assert np.linalg.norm(one - other) < 0.1 * np.linalg.norm(one)
