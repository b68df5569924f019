"""Removing a site's shift, naming a threshold that is far off, and the calibration slope."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit, softmax

from bids_ecgcn import GroupSettings, cross_validate
from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.evaluation.metrics import calibration_slope
from bids_ecgcn.evaluation.subgroups import by_site
from tests.cohorts import SOURCE, TARGET, planted

EVERYONE, CONTROLS = Adaptation(True, False), Adaptation(True, True)


def calibrated(count, share=0.5, seed=0, apart=1.2):
    """Labels, and the log odds that Bayes's rule gives if half of all people are cases."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(count) < share * count).astype(int)
    return labels, apart * (rng.normal(size=count) + apart * (labels - 0.5))


def adapt(how, scores, labels, mean=np.nan):
    return how(scores, mean, labels, np.arange(len(labels)))


@given(st.floats(-6, 6), st.integers(0, 99))
def test_any_shift_is_removed_without_labels_and_the_order_stays(shift, seed):
    labels, odds = calibrated(30, seed=seed)
    moved = adapt(EVERYONE, expit(odds + shift), labels)
    assert moved.mean() == pytest.approx(0.5, abs=1e-6) and np.ptp(logit(moved) - odds) < 1e-6
    np.testing.assert_allclose(moved, adapt(EVERYONE, expit(odds), 1 - labels), atol=1e-6)


def test_several_groups_and_a_number_are_centred():
    values, nobody = np.random.default_rng(0).normal(size=(40, 3)), np.full(40, np.nan)
    moved = adapt(EVERYONE, softmax(values + np.array([3, 0, -1]), axis=1), nobody)
    np.testing.assert_allclose(moved.mean(axis=0), 1 / 3, atol=1e-6)
    assert adapt(Adaptation(False, False), values[:, 0], nobody, 7).mean() == pytest.approx(7)
    np.testing.assert_array_equal(
        adapt(EVERYONE, expit(values[:9, 0]), nobody[:9]), expit(values[:9, 0])
    )


def test_controls_find_the_shift_whatever_the_share_of_cases():
    labels, odds = calibrated(3000, share=0.85)
    by_controls, by_all = (
        logit(adapt(how, expit(odds + 2), labels)) for how in (CONTROLS, EVERYONE)
    )
    assert abs(np.mean(by_controls - odds)) < 0.2 and np.mean(by_all - odds) < -0.4


@given(st.integers(0, 39))
def test_nobodys_own_label_moves_their_score(person):
    labels, odds = calibrated(40)
    flipped = np.where(np.arange(40) == person, 1 - labels, labels)
    one, other = (adapt(CONTROLS, expit(odds), each) for each in (labels, flipped))
    assert one[person] == other[person] and not np.array_equal(one, other)


def test_only_a_shifted_site_is_named():
    parts = [calibrated(60, share, seed) for seed, share in enumerate((0.5, 0.5, 0.9, 0.0, 0.0))]
    labels, odds = map(np.concat, zip(*parts, strict=True))
    sites = pd.Series(np.repeat(list("abcde"), 60))
    odds = odds + sites.map({"b": 2.0, "e": 2.5}).fillna(0).to_numpy()
    found = by_site(expit(odds), TwoGroups(labels), sites).set_index("site")["leans_to"]
    assert found.dropna().to_dict() == {"b": "case", "e": "case"}
    found = by_site(odds + (sites == "c").to_numpy() * -3 + labels / 9, Number(odds), sites)
    assert found.set_index("site")["leans_to"].dropna().to_dict() == {"c": "low"}
    stages = SeveralGroups(np.arange(300) % 3, names=("x", "y", "z"))
    scores = softmax(stages.columns + np.outer(sites == "a", [0, 0, 2]), axis=1)
    assert by_site(scores, stages, sites)["leans_to"].dropna().to_dict() == {0: "z"}


def test_the_calibration_slope_is_the_regressions():
    labels, odds = calibrated(400)
    found = calibration_slope(expit(2 * odds + 1), TwoGroups(labels), np.arange(400))
    oracle = sm.Logit(labels, sm.add_constant(2 * odds)).fit(disp=False).params[1]
    assert found.mean == pytest.approx(oracle, rel=1e-3) and found.low < 0.5 < found.high < 0.7
    truth = odds / 2 + np.random.default_rng(1).normal(size=400)
    found, line = (
        calibration_slope(odds, Number(truth), np.arange(400)),
        stats.linregress(odds, truth),
    )
    assert found.mean == pytest.approx(line.slope) and found.sd == pytest.approx(
        line.stderr, rel=0.15
    )


def test_leaving_sites_out_adapts_each_by_its_own_scans():
    series, labels = planted(subjects=90, effect=0.3)
    sites = np.repeat(list("abc"), 30)
    for each in series[60:]:
        each[:, TARGET] += 0.5 * each[:, SOURCE]

    def run(labels, **options):
        settings = GroupSettings(models=["ecgcn-plus"], fold_column="site", nprocs=1, **options)
        return cross_validate(series, labels, pd.DataFrame({"site": sites}), settings=settings)

    plain, adapted = run(labels), run(labels, adapt_to_site=True)
    assert plain.tables["sites"].set_index("site").at["c", "leans_to"] == "case"
    assert set(adapted.predictions["inference"]) == {"transductive"}
    changes = adapted.tables["adaptation"].set_index("site")
    assert (
        changes.at["c", "balanced_accuracy_after"]
        > changes.at["c", "balanced_accuracy_before"] + 0.2
    )
    np.testing.assert_allclose(plain.tables["folds"]["auc"], adapted.tables["folds"]["auc"])
    relabelled = run(np.where(sites == "c", np.arange(90) % 4 == 0, labels), adapt_to_site=True)
    own = [each.predictions.query("fold == 3")["score"] for each in (adapted, relabelled)]
    np.testing.assert_allclose(*own, atol=1e-6)
