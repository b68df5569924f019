"""scikit-learn's own checks. They make tables of numbers, so each row here stands for a series."""

import zlib

import numpy as np
import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

from bids_ecgcn import Connectivity, ConnectomeClassifier, ConnectomeRegressor, GroupSparseEC
from bids_ecgcn.api import connectivity, estimators, inputs
from bids_ecgcn.api.inputs import by_atlas

NOT_APPLICABLE = {
    "A sample is a series, and has no count of features": (
        "check_n_features_in",
        "check_n_features_in_after_fitting",
    ),
    "These give a malformed table, which only the stand-in would see; test_mistakes.py has ours": (
        "check_complex_data",
        "check_estimators_empty_data_messages",
        "check_estimator_sparse_tag",
        "check_estimator_sparse_array",
        "check_estimator_sparse_matrix",
        "check_fit1d",
        "check_fit2d_predict1d",
    ),
    "Only NumPy's arrays are supported": ("check_array_api_input",),
}
ESTIMATORS = [
    ConnectomeClassifier("pearson+ridge", n_jobs=1),
    ConnectomeRegressor("pearson+ridge", n_jobs=1),
    Connectivity(vectorize=True, n_jobs=1),
    GroupSparseEC(vectorize=True, n_jobs=1),
]


def as_series(table):
    """A row's values are how strongly the first region drives the others."""
    for row in np.asarray(table, dtype=float):
        series = np.random.default_rng(zlib.crc32(row.tobytes())).normal(size=(40, len(row) + 2))
        series[:, 2:] += series[:, :1] * np.nan_to_num(row)
        yield series


def taking_tables(tags):
    tags.input_tags.allow_nan = True
    return tags


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: type(each).__name__)
@pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")  # Equal rows are copies of a scan
def test_scikit_learns_checks(estimator, monkeypatch):
    for module in (connectivity, inputs):
        monkeypatch.setattr(
            module, "by_atlas", lambda X, *more: by_atlas(list(as_series(X)), *more)
        )
    for module in (connectivity, estimators):
        monkeypatch.setattr(module, "taking_series", taking_tables)
    skipped = {name for names in NOT_APPLICABLE.values() for name in names}
    checks = {}  # A check that comes again only stores its table in another way
    for instance, check in estimator_checks_generator(estimator):
        checks.setdefault(check.func.__name__, (instance, check))
    assert skipped < set(checks)
    for name in sorted(set(checks) - skipped):
        instance, check = checks[name]
        check(instance)
