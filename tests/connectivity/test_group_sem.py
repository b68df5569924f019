import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.stats import zscore
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from bids_ecgcn import GroupSparseEC, InputError, sparse_sem
from bids_ecgcn.connectivity.lasso import exact_lasso, low_rank_lasso
from bids_ecgcn.parallel.compute import Compute
from tests.cohorts import planted


def mixed(subjects, volumes, regions, seed):
    rng = np.random.default_rng(seed)
    mixing = np.eye(regions) + rng.normal(size=(regions, regions)) / 2
    return list(rng.normal(size=(subjects, volumes, regions)) @ mixing)


@given(
    st.integers(1, 6),
    st.integers(8, 60),
    st.integers(2, 14),
    st.floats(0.02, 0.9),
    st.integers(0, 99),
)
def test_optimality_conditions(subjects, volumes, regions, alpha, seed):
    series = mixed(subjects, volumes, regions, seed)
    weights = GroupSparseEC(alpha, tol=1e-10).fit_transform(series)
    x = zscore(series, axis=1)
    others = ~np.eye(regions, dtype=bool)
    pull = x.transpose(0, 2, 1) @ (x - x @ weights) * others
    penalty = alpha * np.linalg.norm(x.transpose(0, 2, 1) @ x * others, axis=0).max(axis=0)
    norms = np.linalg.norm(weights, axis=0)
    kept = norms > 0
    assert not kept.diagonal().any()
    assert (np.linalg.norm(pull, axis=0) <= penalty * (1 + 1e-3)).all()
    np.testing.assert_allclose((pull / penalty)[:, kept], weights[:, kept] / norms[kept], atol=2e-3)


@pytest.mark.filterwarnings("ignore::numba.core.errors.NumbaPerformanceWarning")
@pytest.mark.slow
def test_same_weights_as_skglm():
    from skglm import GroupLasso

    series = mixed(3, 40, 5, seed=1)
    ours = GroupSparseEC(0.2, tol=1e-9).fit_transform(series)
    x = zscore(series, axis=1)
    for target in (0, 3):
        sources = np.delete(np.arange(5), target)
        design, y = block_diag(*x[:, :, sources]), x[:, :, target].ravel()
        groups = [list(range(j, 12, 4)) for j in range(4)]
        alpha = 0.2 * max(np.linalg.norm(y @ design[:, g]) for g in groups) / len(y)
        peer = GroupLasso(groups, alpha, fit_intercept=False, tol=1e-9).fit(design, y)
        np.testing.assert_allclose(ours[:, sources, target], peer.coef_.reshape(3, 4), atol=1e-4)


def test_one_subject_is_a_lasso_with_sources_in_rows():
    (series,) = mixed(1, 50, 6, seed=2)
    weights, gap = sparse_sem(series, 0.1, 1e-9)
    x = zscore(series)
    alpha = 0.1 * np.abs(x[:, 1:].T @ x[:, 0]).max() / 50
    expected = Lasso(alpha, tol=1e-10, max_iter=100_000).fit(x[:, 1:], x[:, 0]).coef_
    np.testing.assert_allclose(weights[1:, 0], expected, atol=1e-4)
    assert np.abs(weights[0, 1:] - expected).max() > 0.05
    assert gap <= 1e-9


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.1, 0.5]))
def test_more_regions_than_volumes_are_solved_exactly(seed, alpha):
    (series,) = mixed(1, 12, 45, seed)
    series[:, 5], series[:, 7] = series[:, 4], np.nan
    weights, gap = sparse_sem(series, alpha)
    assert gap < 1e-8 and np.isnan(weights[7, 0])
    x = np.nan_to_num(zscore(series))
    penalty = alpha * np.abs(x[:, 1:].T @ x[:, 0]).max() / 12
    peer = Lasso(penalty, tol=1e-10, max_iter=10**6).fit(x[:, 1:], x[:, 0])
    np.testing.assert_allclose(x @ np.nan_to_num(weights[:, 0]), peer.predict(x[:, 1:]), atol=1e-4)


@given(st.integers(0, 1000), st.sampled_from([0.03, 0.1, 0.5]))
def test_a_run_of_full_rank_is_solved_exactly(seed, alpha):
    (series,) = mixed(1, 60, 40, seed)
    gram = np.corrcoef(series.T)
    penalties = alpha * np.abs(gram - np.eye(40)).max(axis=0)
    weights, x = exact_lasso(gram, penalties), zscore(series)
    peer = Lasso(penalties[0], tol=1e-12, max_iter=10**6).fit(x[:, 1:], x[:, 0])
    np.testing.assert_allclose(weights[:, 0], [0, *peer.coef_], atol=1e-6)


def test_rounding_does_not_make_the_active_set_take_a_source_again():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(100, 10)) @ rng.normal(size=(10, 40))
    gram = np.corrcoef((series + 5e-5 * rng.normal(size=series.shape)).T)
    weights = low_rank_lasso(gram, np.full(40, 0.01))
    pulls = (gram - gram @ weights)[~np.eye(40, dtype=bool)]
    assert np.abs(pulls).max() == pytest.approx(0.01, rel=1e-4)


def test_rows_are_sources():
    """A sum of four sources is predicted from each with weight 1/2; they from it with 2."""
    rng = np.random.default_rng(0)
    series = rng.normal(size=(3, 2000, 5))
    series[:, :, 4] = series[:, :, :4].sum(axis=2) + 0.05 * series[:, :, 4]
    weights = GroupSparseEC(0.002).fit_transform(list(series)).mean(axis=0)
    np.testing.assert_allclose(weights[:4, 4], 0.5, atol=0.03)
    np.testing.assert_allclose(weights[4, :4], 2, atol=0.15)


@pytest.mark.parametrize("tol", [1e-3, 1e-5])
def test_reported_gap_bounds_the_true_excess(tol):
    series = mixed(5, 30, 40, seed=3)
    x = zscore(series, axis=1) / np.sqrt(30)
    ec = GroupSparseEC(tol=tol)
    rough, exact = ec.fit_transform(series), GroupSparseEC(tol=1e-11).fit_transform(series)

    def objective(w):
        penalty = ec.template_.penalties * np.linalg.norm(w, axis=0).sum(axis=0)
        return (((x - x @ w) ** 2).sum(axis=(0, 1)) / 2 + penalty) / (5 / 2)

    assert 0 < (objective(rough.astype(float)) - objective(exact)).max() <= ec.duality_gap_ <= tol


def test_transform_reproduces_members_and_ignores_company():
    series = mixed(8, 60, 10, seed=4)
    ec = GroupSparseEC(tol=1e-10)
    joint = ec.fit_transform(series[:6])
    np.testing.assert_allclose(ec.transform(series[:6]), joint, atol=1e-4)
    np.testing.assert_array_equal(ec.transform(series[6:])[1], ec.transform(series[7:])[0])


def test_gaps_scale_and_missing_regions():
    series = mixed(4, 50, 6, seed=5)
    series[0][:, 2] = 7
    plain = GroupSparseEC().fit_transform(series)
    series[0][:, 2] = np.nan
    spoiled = [np.insert(100 * each + 5, 10, np.nan, axis=0) for each in series]
    np.testing.assert_allclose(GroupSparseEC().fit_transform(spoiled), plain, atol=1e-5)
    assert not plain[0, 2].any() and not plain[0, :, 2].any()
    assert plain[1, 2].any()


def test_workers_change_nothing():
    series = mixed(3, 100, 70, seed=6)
    one, two = (GroupSparseEC(0.3, n_jobs=jobs).fit_transform(series) for jobs in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_torch_arrays_give_the_same_solution(monkeypatch):
    """The path that CUDA takes, on a device that every machine has."""
    monkeypatch.setattr(Compute, "with_device_resolved", lambda self: self)
    series = mixed(4, 50, 9, seed=7)
    on_torch = GroupSparseEC(device="cpu:0").fit_transform(series)
    np.testing.assert_allclose(on_torch, GroupSparseEC().fit_transform(series), atol=1e-4)


def test_stopping_early_is_reported(caplog):
    with pytest.warns(ConvergenceWarning, match="duality gap") as caught:
        ec = GroupSparseEC(max_iter=2).fit(mixed(3, 40, 8, seed=8))
    assert caught[0].filename == __file__
    assert ec.duality_gap_ > ec.tol
    assert "duality gap" in caplog.text


def test_in_a_pipeline():
    series, labels = planted(30)
    pipeline = make_pipeline(GroupSparseEC(vectorize=True), RidgeClassifier())
    assert cross_val_score(pipeline, series, labels, cv=3).mean() > 0.9


@pytest.mark.parametrize(
    "series", [[], np.ones((20, 4)), [np.eye(4), np.eye(5)], [np.ones((9, 3))], [np.eye(2)]]
)
def test_unusable_series_are_refused(series):
    with pytest.raises(InputError):
        GroupSparseEC().fit(series)
