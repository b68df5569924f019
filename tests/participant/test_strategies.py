"""Several denoising strategies from one reading, and added later from the stored means."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.readers.images import VolumeSeries
from bids_ecgcn.settings import ParticipantSettings
from tests.cohorts import people, write_people
from tests.report.pages import Page
from tests.trees import Tree, confounds, contents, means, voxels

STEM = "sub-01/func/sub-01_task-rest_atlas-Toy"
LABELS = {"24p": "24p", "basic+gsr": "BasicGsr", "none": "None"}
QUIET = ("--nprocs", 1, "--no-reports")


def jerky(seed=0):
    table = confounds(seed=seed)
    table.loc[[30, 31, 70], "framewise_displacement"] = 0.9
    return table.assign(non_steady_state_outlier00=np.arange(100) == 0).astype(float)


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "a")
    tree.written = tree.add(table=jerky())
    return tree


@pytest.fixture
def readings(monkeypatch):
    seen, blocks = [], VolumeSeries._blocks
    monkeypatch.setattr(VolumeSeries, "_blocks", lambda self: seen.append(1) or blocks(self))
    return seen


def series(out, label=""):
    return (out / f"{STEM}_desc-denoised{label}_timeseries.tsv").read_text()


def alone(tree, strategy):
    first, tree.out = tree.out, tree.base / f"alone-{strategy}"
    tree.run(denoise=strategy)
    out, tree.out = tree.out, first
    return series(out)


def test_one_reading_gives_what_each_strategy_gives_alone(tree, readings):
    assert len(tree.run(denoise=["basic", *LABELS]).done) == 4
    assert len(readings) == 1
    for strategy, label in {"basic": "", **LABELS}.items():
        assert series(tree.out, label) == alone(tree, strategy)
    matrices = {path.name.partition("_meas-")[2] for path in tree.out.rglob("*24p_relmat.tsv")}
    assert matrices == {"pearson_desc-denoised24p_relmat.tsv"}
    assert len(list(tree.out.rglob("*_relmat.tsv"))) == 5 + 3
    assert tree.run(denoise=["basic", *LABELS]).reused == 4


@pytest.mark.parametrize("gone", [False, True])
def test_a_strategy_is_added_without_the_image(tree, readings, gone):
    tree.run(denoise=["basic", *LABELS])
    fresh = contents(tree.out)
    shutil.rmtree(tree.out)
    tree.run()
    if gone:
        tree.written.bold.unlink()
    assert not tree.run(denoise=["basic", *LABELS]).failed
    assert contents(tree.out) == fresh and len(readings) == 2


def test_means_that_depend_on_the_kept_volumes_are_not_passed_off_as_raw(tree):
    data = tree.written.data
    data[1, 0, 0] = np.where(np.arange(100) == 30, 5000, 1000)  # It varies only when censored.
    tree.add(data=data, table=jerky())
    tree.run(denoise=["basic", "none"])
    np.testing.assert_allclose(
        tree.load(denoise="none").scans["sub-01"][0].series, means(data), 1e-6
    )
    tree.run(overwrite=True)
    next(tree.out.rglob("*None_timeseries.tsv")).unlink()
    tree.written.bold.unlink()
    assert "image is gone" in tree.failure(denoise=["basic", "none"])


def test_the_first_may_be_raw_excluded_or_failed(tree):
    expected = alone(tree, "basic")
    for first in ("none", "acompcor", "36p"):
        summary = tree.run(denoise=[first, "basic"], min_dof=20, overwrite=True)
        assert len(summary.failed) == (first == "acompcor")
        assert len(summary.excluded) == (first == "36p")
        assert series(tree.out, "Basic") == expected
        assert len(tree.load(denoise="basic").scans) == 1
    tree.written.bold.unlink()
    assert len(tree.run(denoise=["36p", "basic+gsr"], min_dof=20).done) == 1
    tree.written.confounds.unlink()
    assert "another strategy needs it" in tree.failure(denoise=["36p", "24p"], min_dof=20)


def test_another_first_strategy_is_refused_with_the_way_to_add_it(tree):
    tree.run(gsr=True)
    assert tree.run(denoise="basic+gsr").reused == 1
    with pytest.raises(InputError, match=r"name theirs first: --denoise basic\+gsr 24p"):
        tree.run(denoise="24p")


def test_a_strategy_that_is_not_named_stays_until_it_is_outdated_or_dropped(tree):
    def is_listed():
        return "24p" in tree.load().strategies

    tree.run(denoise=["basic", "24p"])
    tree.run()
    assert is_listed()
    tree.run(overwrite=True)
    assert not is_listed()
    assert tree.run(denoise=["basic", "24p"]).reused == 2
    tree.add(seed=1)
    tree.run()
    with pytest.raises(InputError, match="add it there with --denoise basic 24p"):
        tree.load(denoise="24p")
    tree.run(denoise=["basic", "24p"])
    assert series(tree.out, "24p") == alone(tree, "24p")


@pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")
def test_outputs_of_the_first_release_take_another_strategy_without_their_images(tmp_path):
    from bids_ecgcn import run_participant

    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    root, found = tmp_path / "images", []
    options = {"atlas": next(root.glob("atlas-*.nii")), "denoise": ["basic", "basic+gsr"]}
    for out in ("new", "out"):
        summary = run_participant(root / "in", root / out, ParticipantSettings(**options, nprocs=1))
        assert (len(summary.done), len(summary.excluded), summary.failed) == (2, 2, {})
        found.append(pd.read_csv(next((root / out).rglob("*BasicGsr_timeseries.tsv")), sep="\t"))
        for image in root.rglob("*_bold.nii.gz"):
            image.unlink()
    pd.testing.assert_frame_equal(*found, atol=1e-3)


def test_the_page_gives_dvars_before_and_after_each_strategy(tmp_path):
    tree, table = Tree(tmp_path), confounds()
    table["framewise_displacement"] = 0.05 * table["trans_x"].diff().abs()
    data = tree.add(data=voxels() + 60 * table["trans_x"].to_numpy("f4"), table=table).data
    tree.run(denoise=["basic", "basic+gsr"], no_reports=False)
    before, *after = Page(tree.out / "sub-01.html").rows("run-1-denoising")
    changes = np.sqrt((np.diff(means(data), axis=0) ** 2).mean(axis=1))
    assert float(before["Mean DVARS"]) == pytest.approx(changes.mean(), rel=0.01)
    r = np.corrcoef(changes, table["framewise_displacement"][1:])[0, 1]
    assert float(before["DVARS with FD (r)"]) == pytest.approx(r, abs=0.006) and r > 0.9
    pairs = np.corrcoef(means(data).T)[np.triu_indices(4, 1)]
    assert float(before["Mean correlation"]) == pytest.approx(pairs.mean(), abs=0.006)
    assert [row["Regressors"] for row in after] == ["8", "9"]
    assert all(float(row["Mean DVARS"]) < changes.mean() / 4 for row in after)


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    """Movers have more of a global signal, which only +gsr removes. Each is a job of its own."""
    tree, table = Tree(tmp_path_factory.mktemp("study")), people(12)
    for n, subject in enumerate(table.index):
        own = confounds(seed=n).assign(framewise_displacement=0.05 + 0.03 * n)
        shared = 3 * n * own["global_signal"].to_numpy("f4")
        tree.add(f"{subject}_task-rest", voxels(seed=n) + shared, own)
    write_people(tree.root / "participants.tsv", table.assign(group=["patient", "control"] * 6))
    for subject in table.index[:-1]:
        tree.run(denoise=["basic", "basic+gsr"], participant_label=subject, no_reports=False)
    tree.links = links(tree.out / "sub-000.html"), links(tree.out / "sub-010.html")
    small = ("--models", "ecgcn-plus", "--folds", 2, "--repeats", 1, "--nprocs", 1)
    assert cli(tree.root, tree.out, "group", "--denoise", "basic", "--gsr", *small) == 0
    return tree


def links(path):
    head, foot = (
        [link.get("href") for link in each]
        for each in Page(path).root.iterfind(".//p[@class='links']")
    )
    assert head == foot
    head.remove("index.html")
    return head


def test_pages_link_to_their_neighbours_and_to_the_group(study):
    assert study.links == (["sub-001.html"], ["sub-009.html", "sub-011.html"])
    assert links(study.out / "sub-000.html") == ["group_main.html", "sub-001.html"]
    assert links(study.out / "sub-010.html") == ["sub-009.html", "group_main.html"]


def test_the_group_compares_the_strategies(study):
    table = pd.read_csv(study.out / "group/main/strategies.tsv", sep="\t", index_col="strategy")
    assert table["analysed"].to_dict() == {"basic": False, "basic+gsr": True}
    assert table["dof_lost"].diff().iloc[1] == 1 and (table["people"] == 11).all()
    assert table["qcfc_median"].iloc[0] > 0.7 > table["qcfc_median"].iloc[1]
    for name, row in table.iterrows():
        scans = [own[0] for own in study.load(denoise=name).scans.values()]
        edges = np.array([np.corrcoef(each.series.T)[np.triu_indices(4, 1)] for each in scans])
        test = stats.pearsonr(edges.T, [each.mean_fd for each in scans], axis=1)
        assert row["qcfc_median"] == pytest.approx(np.median(np.abs(test.statistic)), abs=1e-4)
        assert row["qcfc_significant"] == pytest.approx((test.pvalue < 0.05).mean())
        distance = np.abs(np.subtract(*np.triu_indices(4, 1)))
        expected = stats.spearmanr(test.statistic, distance).statistic
        assert row["distance_dependence"] == pytest.approx(expected, abs=1e-4)
    page = Page(study.out / "group_main.html")
    assert [row["Strategy"] for row in page.rows("strategies")] == ["basic", "basic+gsr"]
    assert "and the global signal" in page.text()


def test_a_model_brings_its_strategy(study, cli, tmp_path):
    model = ("--model", study.out / "group/main/model")
    one = ("participant", "--atlas", study.atlas, "--participant-label", "011", *QUIET)
    assert cli(study.root, tmp_path / "basic", *one) == 0
    assert cli(study.root, tmp_path / "basic", *one, *model, "--denoise", "basic") == 2
    scores = []
    for out in (tmp_path / "basic", tmp_path / "new"):
        assert cli(study.root, out, *one, *model) == 0
        scores.append((out / "sub-011/sub-011_prediction.tsv").read_text())
    assert scores[0] == scores[1]
    assert cli(study.root, study.out, "group", "--denoise", "basic", "36p") == 2
