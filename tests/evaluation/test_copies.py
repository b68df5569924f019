import runpy
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.demo import SimulatedNetwork
from bids_ecgcn.evaluation import copies
from bids_ecgcn.evaluation.copies import Match, find_repeats
from tests.cohorts import planted


def found_in(subjects, people=None):
    """Each subject is a series, or a list of them."""
    runs = [each if isinstance(each, list) else [each] for each in subjects]
    logs = Connectomes(list(map(pool, runs))).log_correlations()
    return find_repeats(runs, logs, people).matches


def smooth(people, regions, volumes=120, seed=0):
    noise = np.random.default_rng(seed).normal(size=(people, volumes, regions))
    series = gaussian_filter1d(noise, 1, axis=1)
    return list(series / series.std())


def scans_of(people, regions=30, seed=0):
    """A new scan for each entry of `people`; each person has a mixing of their own."""
    rng = np.random.default_rng(seed)
    brains = np.eye(regions) + rng.normal(0, 0.1, (max(people) + 1, regions, regions))
    return [rng.normal(size=(200, regions)) @ brains[person] for person in people]


def censored(series):
    series = series.copy()
    series[[3, 4, 50]], series[:, 1] = np.nan, np.nan
    return series


def pairs(subjects, same_scan):
    return [Match(*pair, same_scan) for pair in combinations(subjects, 2)]


CHANGES = {
    "identical": lambda x: x,
    "rounded": lambda x: x.round(1),
    "start cropped": lambda x: x[40:],
    "end cropped": lambda x: x[:-40],
    "a volume lost": lambda x: np.delete(x, 100, axis=0),
    "rescaled": lambda x: 1000 + x * np.arange(1, x.shape[1] + 1),
    "noisier": lambda x: x + np.random.default_rng(1).normal(0, 0.3, x.shape),
    "censored, with a region missing": censored,
    "with a constant region": lambda x: x * (np.arange(x.shape[1]) > 0),
}


@pytest.mark.parametrize("regions", [4, 40])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_the_same_scan(change, regions):
    series = smooth(7, regions)
    assert found_in([*series, CHANGES[change](series[2])]) == [Match(2, 7, True)]


@given(st.integers(2, 12), st.integers(2, 6), st.integers(3, 40))
def test_exact_copies_are_found_however_small_the_data(people, regions, volumes):
    series = smooth(people, regions, volumes)
    assert found_in([*series, series[0].copy()]) == [Match(0, people, True)]


def test_two_people_alone_can_be_copies():
    one, other = smooth(2, 5)
    assert found_in([one]) == found_in([one, other]) == []
    assert found_in([one, one[5:]]) == [Match(0, 1, True)]


def test_every_pair_of_a_large_set_is_named():
    series = smooth(6, 8)
    cropped = [series[5][start:] for start in range(1, 12)]
    assert found_in(series + cropped) == pairs(range(5, 17), True)


def test_one_run_of_several_is_enough():
    series = smooth(80, 6)
    runs = [series[start : start + 4] for start in range(0, 80, 4)]
    runs[9][3], runs[15][0] = runs[2][0][7:], runs[9][1].round(2)
    assert found_in(runs) == [Match(2, 9, True), Match(9, 15, True)]


def test_rescans_come_in_pairs_and_larger_sets():
    found = found_in(scans_of([0, 0, 1, 1, 1, 2, 2, 2, 2, 2, *range(3, 30)]))
    assert found == pairs([0, 1], False) + pairs([2, 3, 4], False) + pairs(range(5, 10), False)


def test_a_rescan_is_found_despite_missing_regions():
    series = scans_of([0, *range(20)])
    for each in series[1:5]:
        each[:, :4] = np.nan
    assert found_in(series) == [Match(0, 1, False)]


def test_known_people_are_not_reported_and_hide_nobody():
    truth = np.repeat([0, *range(15)], 4)  # Eight rows are more than a set can hold
    series = scans_of(truth)
    series[9] = series[8]
    expected = [Match(one, other, False) for one in range(4) for other in range(4, 8)]
    assert found_in(series, np.repeat(np.arange(16), 4)) == expected


def test_a_copy_does_not_hide_a_rescan():
    series = scans_of([0, *range(20)])
    expected = [Match(0, 1, False), Match(0, 21, True), Match(1, 21, False)]
    assert found_in([*series, series[0][1:]]) == expected


def test_blocks_do_not_change_the_result(monkeypatch):
    series = scans_of([*range(40), 3])
    monkeypatch.setattr(copies, "BLOCK", 16)
    assert found_in([*series, series[30][2:]]) == [Match(3, 40, False), Match(30, 41, True)]


@pytest.mark.parametrize(("people", "regions"), [(6, 5), (6, 30), (12, 16), (150, 5), (60, 30)])
def test_strangers_are_not_named(people, regions):
    rng = np.random.default_rng(0)
    network = SimulatedNetwork.draw(np.arange(regions) % 3, rng)
    assert not found_in([network.series(row % 2, 60, rng) for row in range(people)])
    assert not found_in(planted(people, regions, effect=3)[0])
    assert not found_in(smooth(people, regions, volumes=20))


def test_a_site_is_not_one_person():
    assert not found_in(scans_of([0] * 9 + [1] * 8 + [*range(2, 20)]))


@pytest.mark.parametrize("regions", [4, 30])
@pytest.mark.parametrize("sharers", [2, 12])
@pytest.mark.parametrize("shared_part", ["blocks", "drift", "spike"])
def test_a_shared_artefact_is_no_copy(shared_part, sharers, regions):
    volumes = np.arange(120)
    course = {"blocks": volumes // 10 % 2, "drift": volumes / 50, "spike": 20 * (volumes == 0)}
    artefact = np.outer(course[shared_part], np.random.default_rng(5).normal(6, 3, regions))
    series = smooth(12, regions)
    series[:sharers] = [each + artefact for each in series[:sharers]]
    assert not [match for match in found_in(series) if match.same_scan]


@pytest.mark.parametrize("regions", [4, 30])
@pytest.mark.parametrize("strength", [1, 1.5, 2, 4])
def test_a_copy_stands_out_among_people_who_watch_one_film(strength, regions):
    film, *own = smooth(13, regions)
    series = [each + strength * film for each in own]
    assert found_in([*series, series[3][4:].round(2)]) == [Match(3, 12, True)]


def test_real_copies_and_rescans(shared):
    load = runpy.run_path(shared / "tools" / "cohorts.py")["load"]
    for name, site, expected in (
        ("abide", "YALE", ("sub-0050578", "sub-0050602", True)),
        ("mdd", None, ("sub-115", "sub-174", True)),
    ):
        ids, series = zip(*load(name, site=site).scans.items(), strict=True)
        assert [(ids[m.first], ids[m.second], m.same_scan) for m in found_in(series)] == [expected]
    found = found_in(load("retest").scans.values())
    assert len(found) >= 34
    assert set(found) <= {Match(row, row + 1, False) for row in range(0, 74, 2)}
