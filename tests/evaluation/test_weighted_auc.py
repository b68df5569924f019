import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bids_ecgcn.evaluation.metrics import weighted_auc


@given(st.integers(0, 1000), st.integers(2, 40))
def test_the_weighted_auc_is_scikit_learns_with_ties_too(seed, count):
    rng = np.random.default_rng(seed)
    members = rng.permutation(count) % 2 * 1.0
    scores, weights = rng.integers(0, 6, count) / 5, rng.random(count)
    expected = roc_auc_score(members, scores, sample_weight=weights)
    assert weighted_auc(members, scores, weights) == pytest.approx(expected, abs=1e-12)
