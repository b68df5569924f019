import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct, idct

from bids_ecgcn.signal import denoise

BAND = (0.01, 0.1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def correlations(left, right):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(left.T, right.T, strict=True)])


def waves(volumes, tr, hertz):
    return np.sin(2 * np.pi * np.outer(np.arange(volumes) * tr, hertz) + 1)


def test_agrees_with_nilearn_when_nothing_is_censored():
    from nilearn.signal import clean

    confounds = noise(240, 8, seed=1).cumsum(axis=0)
    series = 1000 + noise(240, 30) + confounds @ noise(8, 30, seed=2)
    ours = denoise.design(np.ones(240, bool), confounds, 2.0, BAND).clean(series)
    theirs = clean(
        series, confounds=confounds, t_r=2.0, high_pass=0.01, low_pass=0.1, standardize=None
    )
    assert np.median(correlations(ours, theirs)) > 0.93


def test_equals_least_squares_on_the_stop_band_and_confounds():
    series, confounds = noise(150, 5), noise(150, 8, seed=1)
    stopped = idct(np.eye(150), axis=0, norm="ortho")[:, np.arange(150) / 600 > 0.1]
    slow = idct(np.eye(150), axis=0, norm="ortho")[:, np.arange(150) / 600 < 0.01]
    model = np.hstack([stopped, slow, np.arange(150)[:, None], confounds])
    expected = series - model @ np.linalg.lstsq(model, series)[0]
    cleaner = denoise.design(np.ones(150, bool), confounds, 2.0, BAND)
    np.testing.assert_allclose(cleaner.clean(series), expected, atol=1e-8)
    assert cleaner.dof == 150 - np.linalg.matrix_rank(model)


@given(
    dropped=st.sets(st.integers(0, 119), max_size=50),
    junk=st.sampled_from([np.nan, np.inf, 1e30]),
    band=st.sampled_from([BAND, (0, 0.1), (0.01, 0), (0, 0)]),
)
def test_is_a_projection_of_the_kept_volumes_alone(dropped, junk, band):
    kept = ~np.isin(np.arange(120), list(dropped))
    series, confounds = noise(120, 130), noise(120, 6, seed=1)
    cleaner = denoise.design(kept, confounds, 2.0, band)
    result = cleaner.clean(series)
    assert np.isnan(result[~kept]).all()
    np.testing.assert_allclose(result[kept].T @ confounds[kept], 0, atol=1e-8)
    np.testing.assert_allclose(result[kept].sum(axis=0), 0, atol=1e-8)
    np.testing.assert_allclose(cleaner.clean(result), result, atol=1e-8)
    assert np.linalg.matrix_rank(result[kept], tol=1e-6) == cleaner.dof
    series[~kept], confounds[~kept] = junk, junk
    np.testing.assert_array_equal(denoise.design(kept, confounds, 2.0, band).clean(series), result)


@pytest.mark.parametrize(("volumes", "tr"), [(160, 2.0), (500, 0.8)])
def test_censoring_keeps_the_band_and_the_degrees_of_freedom(volumes, tr):
    kept = np.random.default_rng(0).random(volumes) > 0.2
    signal = waves(volumes, tr, [0.03, 0.05, 0.08])
    others = waves(volumes, tr, [0.002, 0.2]) @ [[5], [1]]
    result = denoise.design(kept, np.empty((volumes, 0)), tr, BAND).clean(signal + others)
    assert correlations(result[kept], signal[kept]).min() > 0.9
    assert denoise.design(kept, noise(volumes, 8), tr, BAND).dof > 40


def test_a_long_gap_costs_degrees_of_freedom():
    kept = np.ones(200, bool)
    whole = denoise.design(kept, noise(200, 2), 2.0, BAND).dof
    kept[50:150] = False
    assert denoise.design(kept, noise(200, 2), 2.0, BAND).dof < 0.6 * whole


def test_nothing_is_left_outside_the_band():
    cleaner = denoise.design(np.ones(200, bool), noise(200, 8, seed=1), 2.0, BAND)
    power = dct(cleaner.clean(noise(200, 20)), axis=0, norm="ortho") ** 2
    hertz = np.arange(200) / 800
    assert power[(hertz < 0.01) | (hertz > 0.1)].sum() < 1e-3 * power.sum()


def test_repeated_constant_and_tiny_confounds():
    kept, confounds = np.ones(100, bool), noise(100, 3)
    plain = denoise.design(kept, confounds, 2.0, BAND)
    odd = np.hstack([confounds * [1e-9, 1, 1e9], confounds[:, :1], np.full((100, 1), 0.1)])
    padded = denoise.design(kept, odd, 2.0, BAND)
    assert padded.dof == plain.dof
    series = noise(100, 4, seed=1)
    np.testing.assert_allclose(padded.clean(series), plain.clean(series), atol=1e-9)


@given(length=st.integers(3, 60), columns=st.integers(0, 9), seed=st.integers(0, 99))
def test_cosines_multiply_as_the_dct_does(length, columns, seed):
    rng = np.random.default_rng(seed)
    times, orders = (np.flatnonzero(rng.random(n) < 0.7) for n in (length, length - 1))
    cosines = denoise.Cosines(times, orders + 1, length)
    matrix = idct(np.eye(length), axis=0, norm="ortho")[np.ix_(times, orders + 1)]
    series, amplitudes = noise(len(times), columns), noise(len(orders), columns)
    np.testing.assert_allclose(cosines.matrix(), matrix, atol=1e-12)
    np.testing.assert_allclose(cosines.amplitudes(series), matrix.T @ series, atol=1e-12)
    np.testing.assert_allclose(cosines.series(amplitudes), matrix @ amplitudes, atol=1e-12)
