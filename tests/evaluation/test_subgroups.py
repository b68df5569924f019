"""Subgroups' metrics, their intervals, and how often a gap is named."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.metrics import estimates, influences
from bids_ecgcn.evaluation.subgroups import divisions, subgroups
from bids_ecgcn.evaluation.wording import gaps

KINDS = ["two", "several", "number"]


def cohort(count, rng):
    columns = {
        "sex": rng.choice(["F", "M"], count, p=[0.3, 0.7]),
        "age": rng.uniform(8, 60, count),
        "site": rng.choice(list("abcd"), count, p=[0.5, 0.3, 0.1, 0.1]),
        "mean_fd": rng.lognormal(-2, 0.5, count),
    }
    return pd.DataFrame(columns)


def scored(kind, count, rng, signal=1.0):
    if kind == "number":
        truth = rng.normal(size=count)
        return (signal * truth + rng.normal(size=count)) / 2, Number(truth)
    if kind == "two":
        truth = rng.integers(2, size=count)
        return 1 / (1 + np.exp(signal * (0.5 - truth) + rng.normal(size=count))), TwoGroups(truth)
    target = SeveralGroups(rng.integers(3, size=count), names=tuple("xyz"))
    odds = np.exp((target.columns.T * signal).T + rng.normal(size=(count, 3)))
    return odds / odds.sum(axis=1, keepdims=True), target


@pytest.mark.parametrize("kind", KINDS)
def test_influences_are_those_of_the_jackknife(kind):
    scores, target = scored(kind, 200, np.random.default_rng(0))
    kept = [np.delete(np.arange(200), n) for n in range(200)]
    moved = pd.Series(target.metrics(scores)) - pd.DataFrame(
        target[k].metrics(scores[k]) for k in kept
    )
    found = influences(scores, target)
    assert set(found) == set(moved)
    for name, own in found.items():
        assert np.linalg.norm(own - moved[name]) < 0.05 * np.linalg.norm(moved[name]), name


def test_a_copy_of_everyone_in_their_family_adds_no_certainty():
    scores, target = scored("two", 100, np.random.default_rng(0))
    twice = np.tile(np.arange(100), 2)
    once, again = (
        estimates(scores, target, twice[:100]),
        estimates(scores[twice], target[twice], twice),
    )
    assert [each.sd for each in again.values()] == pytest.approx([e.sd for e in once.values()])


def test_each_subgroup_has_its_own_peoples_auc():
    rng = np.random.default_rng(0)
    people, (scores, target) = cohort(200, rng), scored("two", 200, rng)
    rows = subgroups(scores, target, people, np.arange(200)).query("metric == 'auc'")
    assert rows.groupby("column")["people"].sum().tolist() == [200] * 4
    young = rows.query("column == 'age'").iloc[0]
    own = people["age"] < float(young["value"].removeprefix("under "))
    assert young["people"] == own.sum()
    assert young["mean"] == pytest.approx(roc_auc_score(target.values[own], scores[own]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_gap_is_named(kind):
    rng = np.random.default_rng(1)
    people = cohort(600, rng)
    scores, target = scored(kind, 600, rng, 1.5 * (people["sex"] == "M").to_numpy())
    named = subgroups(scores, target, people, np.arange(600)).query("clear_gap")
    named = named[named["metric"] == target.headline]
    assert named["value"].tolist() == ["F", "M"]
    assert named["others"].tolist() == pytest.approx(named["mean"].tolist()[::-1])


@pytest.mark.parametrize("kind", ["two", "number"])
def test_a_gap_is_rarely_named_where_there_is_none(kind):
    """Uncorrected, about a third of these would name one."""
    rng, named = np.random.default_rng(2), 0
    for _ in range(40):
        table = subgroups(*scored(kind, 160, rng), cohort(160, rng), np.arange(160))
        named += table["clear_gap"].any()
    assert named <= 4


def test_a_threshold_that_fails_one_subgroup_is_named_though_its_auc_is_the_same():
    rng = np.random.default_rng(0)
    people, (scores, target) = cohort(200, rng), scored("two", 200, rng)
    moved = people["mean_fd"] >= 0.17
    table = subgroups(np.where(moved, (1 + scores) / 2, scores), target, people, np.arange(200))
    first = gaps(table, TwoGroups)[0]
    assert first.startswith("The specificity differs by mean FD") and "mm and over" in first
    row = table.query("metric == 'specificity' and column == 'mean_fd'").iloc[-1]
    rest = (divisions(people)["mean_fd"] != row["value"]) & (target.values == 0)
    assert row["others"] == pytest.approx((~moved & (scores < 0.5))[rest].mean())
    assert not table.query("metric == 'auc'")["clear_gap"].any()


def test_a_site_of_cases_alone_gives_only_what_it_can():
    rng = np.random.default_rng(0)
    scores, target = scored("two", 60, rng)
    site = np.where((target.values == 1) & (np.arange(60) < 20), "clinic", "town")
    site[59] = "lone"
    table = subgroups(scores, target, pd.DataFrame({"site": site}), np.arange(60))
    assert set(table.query("value == 'clinic'")["metric"]) == {"accuracy", "sensitivity", "brier"}
    assert table.query("value == 'lone'")["ci_low"].isna().all()
    assert table["p_gap"].isna().all()
    assert subgroups(scores, target, pd.DataFrame(index=range(60)), np.arange(60)).empty


@given(st.lists(st.sampled_from([np.nan, 7, 7, 7, 8.25, 9, 30.123]), min_size=1, max_size=80))
def test_bands_hold_everyone_with_a_value_in_order(ages):
    ages = pd.Series(ages, dtype=float)
    bands = divisions(ages.to_frame("age")).get("age")
    if bands is not None:
        assert bands.notna().equals(ages.notna())
        assert bands.cat.codes[ages.dropna().sort_values().index].is_monotonic_increasing
