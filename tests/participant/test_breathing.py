"""Breathing that passes for motion at a short TR."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.signal import quality
from tests.trees import MOTION, Tree, confounds, voxels

VOLUMES, JERKS = 450, [100, 300]


def traces(rate=0.3, depth=0.4, seconds=0.8, seed=0):
    """A head that drifts and jerks twice by 1 mm, and breathing whose rate wanders."""
    rng, times = np.random.default_rng(seed), np.arange(VOLUMES)
    mm = rng.normal(0, 0.01, (VOLUMES, 6)) + rng.normal(0, 0.003, (VOLUMES, 6)).cumsum(axis=0)
    rates = rate + 0.03 * np.sin(times / 25)
    mm[:, 1] += depth * np.sin(2 * np.pi * seconds * rates.cumsum())
    mm[:, 2] += np.isin(times, JERKS).cumsum()
    return mm / np.repeat([1, 50], 3)


@given(st.floats(0.2, 0.45), st.floats(0.5, 1.0), st.integers(0, 1000))
def test_breathing_is_found_and_removed_and_jerks_stay(rate, seconds, seed):
    parameters = traces(rate, 0.4, seconds, seed)
    assert quality.breathing_rate(parameters, seconds) == pytest.approx(rate, abs=0.04)
    displacement = quality.framewise_displacement(quality.without_breathing(parameters, seconds)[0])
    assert np.flatnonzero(displacement > 0.5).tolist() == JERKS
    assert np.nanmedian(displacement) < 0.1
    assert quality.breathing_rate(traces(rate, 0, seconds, seed), seconds) is None


def test_slow_sampling_gets_a_low_pass_or_nothing_and_gaps_stay_unknown():
    parameters = traces(seconds=2)
    parameters[7, 0] = np.nan
    assert quality.breathing_rate(parameters, 2) is None
    filtered, band = quality.without_breathing(parameters, 2)
    assert band[1] == 0.25 and np.argwhere(np.isnan(filtered)).tolist() == [[7, 0]]
    assert quality.without_breathing(parameters, 5)[0] is parameters


def test_a_still_head_keeps_its_volumes_with_the_filter_that_is_advised(tmp_path, caplog):
    tree, table = Tree(tmp_path), confounds(VOLUMES).drop(columns="framewise_displacement")
    table[MOTION] = pd.DataFrame(traces(depth=0.45))
    tree.add(data=voxels(VOLUMES), table=table).sidecar.write_text('{"RepetitionTime": 0.8}')
    tree.run(no_reports=False)
    assert tree.facts()["CensoredVolumes"] > 150
    assert "consider --motion-filter" in caplog.text
    assert "most likely breathing" in (tree.out / "sub-01.html").read_text()
    caplog.clear()
    series = tree.series(motion_filter=True, overwrite=True, no_reports=False)
    assert np.flatnonzero(np.isnan(series[:, 0])).tolist() == JERKS
    assert "motion-filter" not in caplog.text
    assert "most likely breathing" not in (tree.out / "sub-01.html").read_text()
