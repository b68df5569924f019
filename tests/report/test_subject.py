import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.core.tables import read_matrix
from bids_ecgcn.report import panels
from bids_ecgcn.report.style import Layout, round_ticks, spread
from bids_ecgcn.report.subject import write_subject_page
from bids_ecgcn.store.runs import withdraw_prediction, write_prediction
from tests.report.pages import ODD, Page
from tests.trees import Tree, confounds, voxels


def page_of(tree):
    tree.run()
    write_subject_page(tree.out, "sub-01")
    return Page(tree.out / "sub-01.html")


def test_a_page_of_images_has_every_panel_and_says_what_it_is(demo):
    page = Page(demo / "sub-01.html")
    headings = [each.text for each in page.root.iter("h3")]
    assert headings == [
        "Atlas alignment",
        "Regional coverage",
        "Motion and signal",
        "Before and after denoising",
        "Connectivity",
    ]
    assert "These data are simulated" in page.source and "not a diagnostic device" in page.text()
    assert (
        page.image("Before denoising").shape == page.image("After denoising").shape == (24, 120, 4)
    )
    assert "Limbic" in page.text()


def test_moved_outputs_give_the_same_pages_also_from_threads(demo, moved):
    subjects = [path.stem for path in sorted(moved.glob("sub-*.html"))[:6]]
    for subject in subjects:
        (moved / f"{subject}.html").unlink()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda subject: write_subject_page(moved, subject), subjects))
    for subject in subjects:
        assert (moved / f"{subject}.html").read_bytes() == (demo / f"{subject}.html").read_bytes()


def test_no_heavy_library_is_loaded(moved):
    script = (
        "import sys; from bids_ecgcn.report.subject import write_subject_page as write; "
        "write(sys.argv[1], 'sub-01'); "
        "print({'torch', 'matplotlib', 'sklearn', 'nilearn', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, moved], text=True) == "set()\n"


def test_a_matrix_is_ordered_by_network_with_sources_as_rows(demo):
    regions = pd.read_csv(demo / "atlas-Phantom_dseg.tsv", sep="\t")
    order = [n for _, rows in regions.groupby("network", sort=False) for n in rows["name"]]
    assert order != regions["name"].tolist()
    weights = read_matrix(next(demo.glob("sub-01/func/*meas-sem_relmat.tsv"))).loc[order, order]
    image = Page(demo / "sub-01.html").image("Effective")
    redness, off = image[..., 0] - image[..., 2], ~np.eye(24, dtype=bool)
    clear = off & (weights.abs() > 0.05).to_numpy()
    assert (np.sign(redness[clear]) == np.sign(weights.to_numpy()[clear])).all()
    assert not redness[off & (weights == 0).to_numpy()].any()
    assert redness[off & (weights.T == 0).to_numpy()].any()


def test_dropped_volumes_are_marked_where_they_are(tmp_path):
    tree, table = Tree(tmp_path), confounds()
    table.loc[[40, 41, 70], "framewise_displacement"] = 0.9
    tree.add(table=table)
    page = page_of(tree)
    assert page.root.find(".//path[@class='dropped']").get("d") == "M40 0h2v100h-2zM70 0h1v100h-1z"
    after, before = (page.image(f"{stage} denoising") for stage in ("After", "Before"))
    assert np.flatnonzero(after[0, :, 0] != after[0, :, 2]).tolist() == [40, 41, 70]
    assert (before[..., 0] == before[..., 2]).all()
    assert "censored: 3 here" in page.text() and "simulated." not in page.text()


def test_excluded_and_failed_runs_give_their_reasons(tmp_path):
    tree, data = Tree(tmp_path), voxels()
    data[1:3] = 0
    tree.add("sub-01_task-rest_run-1", data)
    tree.add("sub-01_task-rest_run-2", table=confounds().assign(framewise_displacement=0.8))
    tree.add("sub-01_task-rest_run-3").confounds.unlink()
    page = page_of(tree)
    assert [row["Status"] for row in page.rows("runs")] == ["done", "excluded", "failed"]
    assert "1 of 3 runs passed" in page.text("summary")
    assert "a 0% no" in page.text("run-1")
    assert "--max-mean-fd" in page.text("run-2") and "largest displacement is 0.8" in page.text()
    assert "confounds_timeseries.tsv is missing" in page.text("run-3")


def test_a_changed_file_is_named_and_not_drawn(moved):
    (path,) = moved.glob("sub-01/func/*meas-pearson_relmat.tsv")
    path.write_text("cut sh")
    write_subject_page(moved, "sub-01")
    text = Page(moved / "sub-01.html").text()
    assert path.name in text and "Functional" not in text and "Effective" in text


def test_an_unfinished_job_is_reported(moved):
    (moved / "sub-01" / "sub-01_status.json").unlink()
    write_subject_page(moved, "sub-01")
    assert "has not finished" in Page(moved / "sub-01.html").text()


def test_parcellated_input_gets_a_page_and_its_names_stay_text(odd):
    page = Page(odd / "sub-01.html")
    assert "already parcellated" in page.text() and "Atlas alignment" not in page.text()
    assert page.find("odd") is None and ODD not in page.source
    assert page.image("Functional").shape == (8, 8, 4)


def test_many_long_runs_stay_under_a_megabyte(tmp_path):
    tree, rng = Tree(tmp_path), np.random.default_rng(0)
    for run in range(6):
        values = rng.normal(size=(1200, 60)).round(2)
        tree.add_series(f"sub-01_task-rest_run-{run}_atlas-Toy", values, map(str, range(60)))
    page = page_of(tree)
    assert len(page.source.encode()) < 2**18 and len(page.rows("runs")) == 6


def test_slices_are_upright_with_the_subjects_right_on_the_right(tmp_path):
    labels = np.full((1, 10, 20), -1, np.int16)
    labels[0, 7:9, 15:19] = 3  # Right and front
    arrays = {"axial_mean": (labels > 0).astype(np.uint8) * 255, "axial_labels": labels}
    (panel,) = panels.slices(arrays | {"voxel_size": np.array([4, 1, 1.0])}, 10**5)
    (path := tmp_path / "p.html").write_text(
        "<p>"
        + "".join(f'<img alt="{k}" src="{getattr(panel, k)}">' for k in ("mean", "outline"))
        + "</p>"
    )
    for shown in (Page(path).image("mean")[..., 0] > 90, Page(path).image("outline")[..., 3] > 0):
        centre = np.argwhere(shown).mean(axis=0) / shown.shape
        assert centre == pytest.approx([0.15, 0.8], abs=0.06)
    assert panel.aspect == 2


def test_a_spike_survives_the_thinning_of_a_long_trace():
    displacement = np.full(5000, 0.1)
    displacement[[0, 3333]] = np.nan, 2
    assert " 0.0L" in panels.motion(displacement, 0.5).path


def test_regions_without_a_network_come_together():
    regions = pd.DataFrame({"name": list("abcd"), "network": ["x", None, "x", None]})
    layout = Layout.of(regions)
    assert layout.names == list("acbd") and [band.name for band in layout.bands] == ["x", "Other"]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 400))
def test_pooling_ignores_gaps_and_stays_within_the_values(rows, columns, pixels):
    values = np.random.default_rng(rows).uniform(2, 3, (rows, columns))
    values[0, 0] = np.nan
    pooled = panels.pooled(values, pixels)
    assert np.isfinite(pooled.ravel()[1:]).all() and not ((pooled < 2) | (pooled > 3)).any()
    assert pooled.size <= pixels + rows + columns


@given(st.lists(st.floats(0, 100), min_size=1, max_size=18))
def test_labels_keep_their_order_apart_and_in_bounds(wanted):
    places = spread(np.sort(wanted), 5, 2, 98)
    assert (np.diff(places) > 5 - 1e-9).all() and 2 <= places[0] <= places[-1] <= 98 + 1e-9


@given(st.floats(0.01, 1e6))
def test_ticks_are_few_and_inside_the_axis(end):
    ticks = round_ticks(end)
    assert 3 <= len(ticks) <= 7 and ticks[0] == 0 and ticks[-1] <= end * (1 + 1e-6)


def test_a_saved_models_score_is_shown_with_its_warnings_until_it_is_withdrawn(moved):
    edges = pd.DataFrame({"source": [ODD], "target": "007", "relevance": 1, "gradient": -0.02})
    facts = {"Model": "ecgcn-plus", "Case": ODD, "Control": "well", "Cases": 9, "Controls": 11}
    edges, facts = edges.assign(contribution=0.3), facts | {"AUC": [0.7, 0.6, 0.8], "Runs": ["a"]}
    facts |= {"Verdict": "shown", "Statement": "It beat chance."}
    score = pd.DataFrame({"score": [0.731], "predicted": 1})
    write_prediction(moved / "sub-01", score, {"other_task": "Another task."}, edges, facts)
    write_subject_page(moved, "sub-01")
    page = Page(moved / "sub-01.html")
    for part in (
        "this person 0.73",
        f"1 (like its {ODD} group)",
        "not a diagnosis",
        "Another task.",
        "AUC was 0.70 (95% interval 0.60 to 0.80)",
        "Scored from a.",
        "It beat chance.",
    ):
        assert part in page.text("prediction")
    assert list(page.rows("relevance")[0].values()) == [
        ODD,
        "007",
        "0.3",
        "1.00",
        "\N{MINUS SIGN}0.02",
    ]
    withdraw_prediction(moved / "sub-01")
    assert not (moved / "sub-01.html").exists()
    write_subject_page(moved, "sub-01")
    assert Page(moved / "sub-01.html").find("prediction") is None
