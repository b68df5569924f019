"""Each public plot draws into a user's own axes, and honours `top` and `threshold`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from bids_ecgcn import GroupSettings, cross_validate, plotting
from bids_ecgcn.core.formats import short_labels
from bids_ecgcn.report.edges import strongest
from tests.cohorts import planted

REGIONS = pd.DataFrame({"name": list("abcdefgh"), "network": ["Visual", "Motor"] * 4}).assign(
    x=[-40, -45, -50, -10, 10, 50, 45, 40], y=[-70, -20, 10, 50] * 2, z=[10, 50, 20, 30] * 2
)


@pytest.fixture(scope="module")
def results():
    series, labels = planted(40, 8)
    for each, label in zip(series, labels, strict=True):
        each[:, 6] += (1 - label) * each[:, 7]  # Lower in cases
        each[:, 5] += label * each[:, 4]
    settings = GroupSettings(folds=3, repeats=1, nprocs=1)
    return cross_validate(
        series, labels, models="pearson+ridge", regions=REGIONS, settings=settings
    )


@pytest.mark.parametrize("name", [name for name in plotting.__all__ if name.startswith("plot_")])
def test_a_plot_draws_into_the_given_axes_and_opens_no_figure(results, name):
    plt.close("all")  # The manual's examples leave theirs open.
    figure = Figure(layout="constrained")
    own, other = figure.subplots(1, 2)
    assert getattr(plotting, name)(results, ax=own) is figure
    figure.draw_without_rendering()
    assert own.has_data() or own.child_axes
    assert not other.has_data() and not plt.get_fignums()


@pytest.mark.parametrize("name", [name for name in plotting.__all__ if name.startswith("plot_")])
def test_nothing_lies_outside_a_plots_own_figure(results, name):
    figure = getattr(plotting, name)(results)
    plt.close(figure)
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    assert figure.bbox_inches.padded(0.01).count_contains(drawn.corners()) == 4


def test_top_and_threshold_choose_the_connections_of_both_signs(results):
    def colours(**options):
        figure = plotting.plot_connections(results, ax=Figure().add_subplot(), **options)
        return [patch.get_edgecolor()[:3] for patch in figure.findobj(FancyArrowPatch)]

    assert len(colours(top=None)) == (results.tables["edges"]["q"] <= 0.05).sum()
    assert len(set(colours(top=2))) == 2 and len(colours(top=None, threshold=1)) == 28


def test_the_image_counts_each_regions_connections(results):
    image = plotting.brain_image(results)
    passed = results.tables["edges"].query("q <= 0.05 and effect > 0")
    voxel = np.linalg.solve(image.affine, [10, -70, 10, 1])[:3].round().astype(int)
    assert image.get_fdata()[*voxel] == passed[["source", "target"]].eq("e").sum(axis=None)


@given(st.lists(st.booleans(), max_size=30), st.integers(2, 30))
def test_the_strongest_have_every_sign(signs, top):
    chosen = strongest(pd.DataFrame({"effect": np.where(signs, 1, -1)}), top)
    assert len(chosen) == min(top, len(signs)) and set(chosen["effect"] > 0) == set(signs)


@given(st.sets(st.text("ab", min_size=1, max_size=12), max_size=20))
def test_no_two_names_get_one_label(names):
    assert len(set(short_labels(names, 4).values())) == len(names)
