"""The connectivity transformers' names and inverses."""

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy.ndimage import gaussian_filter1d
from scipy.stats import zscore
from sklearn.compose import make_column_transformer
from sklearn.covariance import EmpiricalCovariance, LedoitWolf

from bids_ecgcn import Connectivity, GroupSparseEC, InputError
from tests.cohorts import people

RNG = np.random.default_rng(0)
SERIES = list(zscore(RNG.normal(size=(9, 80, 12)) @ RNG.normal(size=(12, 12)), axis=1))
NAMES = list("ABCDEFGHIJKL")


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize(
    ("kind", "theirs", "covariance"),
    [
        ("pearson", "correlation", EmpiricalCovariance()),
        ("partial", "partial correlation", LedoitWolf()),
        ("tangent", "tangent", LedoitWolf()),
    ],
)
def test_the_inverse_is_nilearns(kind, theirs, covariance, vectorize):
    measures = Connectivity(kind, vectorize), ConnectivityMeasure(covariance, theirs, vectorize)
    ours, expected = (each.inverse_transform(each.fit_transform(SERIES)) for each in measures)
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    "measure", [Connectivity("pearson"), Connectivity("granger"), GroupSparseEC()]
)
def test_a_features_name_is_its_cell(measure):
    frames = [pd.DataFrame(each, columns=NAMES) for each in SERIES]
    matrices = measure.fit_transform(frames)
    assert not hasattr(measure, "get_feature_names_out")
    table = measure.set_params(vectorize=True).set_output(transform="pandas").fit_transform(frames)
    directed = not np.allclose(matrices, matrices.mT)
    assert table.shape == (9, 132 if directed else 66)
    for name, values in table.items():
        source, target = map(NAMES.index, name.split(" -> " if directed else " -- "))
        np.testing.assert_array_equal(values, matrices[:, source, target])
    np.testing.assert_allclose(measure.inverse_transform(table), matrices, atol=1e-12)
    assert measure.inverse_transform(table.iloc[0]).shape == (12, 12)
    with pytest.raises(InputError, match="Expected the shape"):
        measure.inverse_transform(table.iloc[:, 1:])


def test_series_beside_phenotypes_in_a_column_transformer():
    frame = people(9).assign(series=SERIES)
    steps = (Connectivity(vectorize=True), "series"), ("passthrough", ["age"])
    transformer = make_column_transformer(*steps, verbose_feature_names_out=False)
    table = transformer.set_output(transform="pandas").fit_transform(frame)
    assert table.index.equals(frame.index)
    assert table.columns[[0, -1]].tolist() == ["0 -- 1", "age"]


RAW = [each + 100 * np.arange(12) for each in SERIES]


@pytest.mark.parametrize(
    "series",
    [
        [each[: 70 + n] for n, each in enumerate(RNG.normal(size=(3, 80, 12)))],
        [pd.DataFrame(each, columns=NAMES) for each in RNG.normal(size=(3, 80, 12))],
        SERIES,
        RAW,
    ],
    ids=["lengths", "names", "z-scores", "baselines"],
)
def test_transposed_series_are_refused(series):
    Connectivity().fit(series)
    for turned in ([each.T for each in series], [series[0].T, *series[1:]]):
        with pytest.raises(InputError, match="look transposed"):
            Connectivity().fit(turned)


def test_the_fitted_regions_tell_a_transposed_series():
    series = RNG.normal(size=(3, 80, 12))
    with pytest.raises(InputError, match=r"give `each\.T`"):
        Connectivity().fit(series).transform(series.mT)


def test_smooth_series_with_shared_connections_tell_their_time_axis():
    rng = np.random.default_rng(1)
    series = gaussian_filter1d(rng.normal(size=(6, 90, 20)), 1, axis=1) @ rng.normal(size=(20, 20))
    Connectivity().fit(series)
    with pytest.raises(InputError, match="look transposed"):
        Connectivity().fit(series.mT)
