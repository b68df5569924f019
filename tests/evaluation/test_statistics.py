import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.contingency_tables import mcnemar as peer_mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.evaluation.metrics import calibration, estimate, power, summarise
from bids_ecgcn.evaluation.table_one import table_one
from bids_ecgcn.evaluation.verdict import holm, mcnemar


@given(st.integers(0, 999))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels, scores = rng.permutation(np.arange(11) % 3 == 0).astype(int), rng.random(11).round(1)
    predicted = (scores > 0.5).astype(int)
    assert TwoGroups(labels).metrics(scores) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(labels, predicted),
            "sensitivity": sk.recall_score(labels, predicted),
            "specificity": sk.recall_score(labels, predicted, pos_label=0),
            "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
            "auc": sk.roc_auc_score(labels, scores),
            "brier": sk.brier_score_loss(labels, scores),
        }
    )


@given(st.integers(0, 40), st.integers(0, 40))
def test_mcnemar_matches_statsmodels(first, second):
    assert mcnemar(first, second) == pytest.approx(peer_mcnemar([[5, first], [second, 5]]).pvalue)


@pytest.mark.parametrize("p", [[0.04, 0.01, 0.011, 0.6, 0.7], [0.2]])
def test_holm_matches_statsmodels(p):
    expected = [*multipletests(p, method="holm", maxiter=1)[1], np.nan]
    np.testing.assert_allclose(holm(np.array([*p, np.nan])), expected)


def exactly(count, mean, sd):
    return stats.zscore(np.arange(count), ddof=1) * sd + mean


def test_table_one_of_the_paper():
    levels = ["middle", "college", "graduate"]
    phenotypes = pd.DataFrame(
        {
            "age": [*exactly(29, 43.79, 13.06), *exactly(44, 39.68, 11.91)],
            "hdrs": [*exactly(29, 14.48, 4.82), *exactly(44, 1.98, 2.11)],
            "sex": np.repeat(["F", "M", "F", "M"], [21, 8, 27, 17]),
            "education": np.repeat(levels * 2, [7, 21, 1, 2, 35, 7]),
        }
    )
    table = table_one(phenotypes, TwoGroups(np.repeat([1, 0], [29, 44])))
    tests = table[table["level"].isna()].set_index("variable")
    for name, statistic, p in [
        ("age", 1.389, 0.169),
        ("sex", 0.948, 0.330),
        ("education", 8.035, 0.018),
    ]:
        assert tests.loc[name, ["statistic", "p"]].tolist() == pytest.approx(
            [statistic, p], abs=1e-3
        )
    assert tests.loc["hdrs", "welch_t"] == pytest.approx(13.166, abs=0.01)
    assert tests.loc["hdrs", "welch_df"] == pytest.approx(35.2, abs=0.05)
    assert tests.loc["education", "note"] == "3 of 6 expected counts are under 5"
    assert table.set_index("level").loc["M", ["case_n", "control_n"]].tolist() == [8, 17]


def test_table_one_of_columns_that_allow_no_test():
    phenotypes = pd.DataFrame({"dose": [1, 2, np.nan, np.nan], "same": 3.0, "city": "Oslo"})
    table = table_one(phenotypes, TwoGroups(np.array([1, 1, 0, 0])))
    assert table["p"].isna().all()
    assert table.set_index("variable").loc["dose", "case_mean"] == 1.5


def test_power_of_the_paper():
    result = power(sensitivity=0.566, sd=0.300, folds=10, cases=29)
    assert (result["margin"], result["power"]) == pytest.approx((0.186, 0.636), abs=5e-4)


def test_intervals_cover_chance_where_naive_ones_do_not():
    labels, covered = np.arange(60) % 2, []
    folds = repeated_folds(TwoGroups(labels), np.arange(60), 10, 3, seed=0)
    for seed in range(150):
        x = np.random.default_rng(seed).normal(size=(60, 20))
        right = [
            np.mean((x[f.test] @ (x[f.train].T @ (labels[f.train] - 0.5)) > 0) == labels[f.test])
            for f in folds
        ]
        result = estimate(pd.Series(right), folds)
        covered.append(
            [result.low < 0.5 < result.high, abs(result.mean - 0.5) < 2 * stats.sem(right)]
        )
    corrected, naive = np.mean(covered, axis=0)
    assert corrected > 0.92
    assert naive < 0.8


def test_perfect_folds_still_get_an_interval():
    labels = np.repeat([0, 1], [20, 10])
    folds = repeated_folds(TwoGroups(labels), np.arange(30), 5, 1, seed=0)
    by_fold = pd.DataFrame(TwoGroups(labels[f.test]).metrics(labels[f.test] * 1.0) for f in folds)
    found = summarise(by_fold, folds, TwoGroups(labels))
    expected = proportion_confint(10 / 2.25, 10 / 2.25, method="wilson")[0]  # 1 + 5 x 1/4
    assert found["sensitivity"].low == pytest.approx(expected)
    assert TwoGroups(labels).chance()["accuracy"] == pytest.approx(2 / 3)


def test_calibration_bins():
    table = calibration(np.array([0.01, 0.05, 0.95, 1.0]), np.array([0, 1, 1, 1]))
    np.testing.assert_allclose(table, [[0, 2, 0.03, 0.5], [0.9, 2, 0.975, 1]])


def test_table_one_pairs_people_who_are_in_both_groups():
    motion = np.random.default_rng(0).normal(size=21)
    phenotypes = pd.DataFrame({"mean_fd": motion, "sex": list("FFMM" * 5 + "F")})
    table = table_one(phenotypes, TwoGroups(np.arange(21) % 2, people=np.arange(21) // 2))
    tests = table.dropna(subset="p").set_index("variable")["p"].to_dict()
    assert tests == pytest.approx({"mean_fd": stats.ttest_rel(motion[1::2], motion[:20:2]).pvalue})
