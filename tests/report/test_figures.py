import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.patches import ArrowStyle, FancyArrowPatch
from nilearn.plotting.glass_brain import plot_brain_schematics
from sklearn.metrics import roc_auc_score

from bids_ecgcn.report.connections import one_per_pair, with_arrows
from bids_ecgcn.report.figures import cohort, connections, performance, roc
from bids_ecgcn.report.figures import connections as glass_brain
from bids_ecgcn.report.style import Layout
from tests.report.pages import svg_texts

KEY = connections.EdgeKey(["Higher", "Lower"], "Size", "Pale")
GROUPS = {1: "patient", 0: "control"}
REGIONS = pd.DataFrame(
    {"name": list("abcd"), "hemisphere": list("LLRR"), "x": [-40, -30, 30, 40], "y": [0, 40, 40, 0]}
).assign(z=[0, 10, 20, 30])


def edges(*pairs):
    table = pd.DataFrame(map(tuple, pairs), columns=["source", "target"])
    return table.assign(strength=1.0, pale=False, effect=1.0)


def test_every_figure_is_saved_with_real_text_and_marked_as_simulated(demo):
    figures = {path.stem: svg_texts(path) for path in demo.glob("group/main/figures/*.svg")}
    assert set(figures) == {
        *("motion", "motion_connectivity", "motion_distance", "models", "roc", "calibration"),
        *("confusion", "scores", "sites", "permutations", "training", "population_graph"),
        *("circle_ecgcn", "glass_brain_ecgcn", "networks_ec"),
        *("circle_differences_pearson", "glass_brain_differences_pearson"),
        *("circle_differences_ec", "glass_brain_differences_ec"),
        *("subgroups", "flow", "brain_pearson", "matrix_pearson", "values_pearson"),
    }
    assert all("Simulated data." in texts for texts in figures.values())
    assert "Sensitivity" in figures["roc"] and "Limbic" in figures["circle_ecgcn"]


def test_arrows_follow_orientation_and_never_the_weights():
    orientation = edges("ab", "dc", "ac").assign(oriented=[True, True, False])
    rows = edges("ab", "ba", "cd", "ac", "ad")
    assert with_arrows(rows, orientation)["arrow"].tolist() == [1, -1, -1, 0, 0]
    assert not with_arrows(rows, pd.DataFrame())["arrow"].any()
    assert one_per_pair(rows).index.tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize("draw", [connections.circle, glass_brain.glass_brain])
@pytest.mark.parametrize("arrow", [1, -1, 0])
def test_an_arrowhead_is_drawn_at_the_supported_end(draw, arrow):
    axes = draw(edges("ad").assign(arrow=arrow), Layout.of(REGIONS), KEY).axes[-1]
    patch = axes.findobj(FancyArrowPatch)[-1]
    assert isinstance(patch.get_arrowstyle(), ArrowStyle.CurveFilledB) == bool(arrow)
    # a is in the left hemisphere, and d in the right one.
    start, _, end = patch.get_path().vertices[:3, 0]
    assert (start < end) == (arrow >= 0)


@pytest.mark.parametrize(("view", "direction"), [("side", "x"), ("back", "y"), ("top", "z")])
def test_the_brains_outline_lies_where_nilearn_puts_it(view, direction):
    axes = Figure().add_subplot()
    plot_brain_schematics(axes, direction)
    theirs = [
        (p.get_transform() - axes.transData).transform(p.get_path().vertices) for p in axes.patches
    ]
    assert glass_brain.outline(view).vertices == pytest.approx(np.concat(theirs))


@given(st.integers(0, 1000), st.sampled_from([3, 1000]))
def test_the_area_under_the_drawn_roc_is_the_mean_auc_with_ties_too(seed, levels):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"repeat": 1, "fold": np.arange(42) % 3, "truth": np.arange(42) % 2})
    rows["score"] = rng.integers(levels, size=42) + rows["truth"] * (levels // 3)
    areas = [roc_auc_score(fold["truth"], fold["score"]) for _, fold in rows.groupby("fold")]
    assert roc.mean_roc(rows).mean() == pytest.approx(np.mean(areas), abs=0.002)


def test_the_confusion_matrix_has_true_cases_in_its_first_row():
    rows = pd.DataFrame({"repeat": 1, "truth": [1, 1, 1, 1, 0], "predicted": [1, 0, 0, 0, 0]})
    (axes,) = performance.confusion(rows, GROUPS).axes
    cells = {each.get_position(): each.get_text() for each in axes.texts}
    assert cells[1.5, 0.5] == "3" and cells[0.5, 1.5] == "0"
    assert axes.get_ylabel() == "True" and axes.get_yticklabels()[0].get_text() == "patient"


def test_the_layout_gathers_linked_people_and_keeps_a_loner_in_view():
    links = np.array([(a, b) for a in range(20) for b in range(a) if a // 10 == b // 10])
    places = cohort.force_layout(21, links)
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    assert distances[:10, :10].mean() < distances[:10, 10:20].mean() / 2
    assert distances[20].max() < 3 * distances[:20, :20].max()
