"""Runs that cannot be compared are refused or excluded, and the methods say only what was done."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_matrix, read_table
from bids_ecgcn.inputs.processing import check_like_training, processing_of
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.scans import load_outputs
from tests.cohorts import people, planted, write_parcellated
from tests.trees import Tree

VALUES = np.random.default_rng(0).normal(size=(80, 4))
QUIET = ("--no-reports", "--nprocs", 1)
BRIEF = ("--nprocs", 1, "--folds", 2, "--repeats", 1, "--models")
FILTER = {"Bandpass filter": {"Low-pass cutoff (Hz)": 0.08, "Filter order": 2}}


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def pair(tree, first, second, ends=("atlas-A", "atlas-A")):
    for n, sidecar in enumerate((first, second)):
        tree.add_series(f"sub-0{n + 1}_task-rest_{ends[n]}", VALUES + n, sidecar=sidecar)
    assert len(tree.run().done) == 2


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("NuisanceParameters", "36P", "24P"),
        ("SoftwareFilters", FILTER, {"Bandpass filter": {"Low-pass cutoff (Hz)": 0.1}}),
        ("SoftwareFilters", FILTER, None),
        ("FWHM", 6, 4),
        ("ConfoundRegressors", ["csf", "cosine00"], ["csf", "cosine00", "global_signal"]),
        ("ConfoundRegressors", ["csf", "a_comp_cor_00"], ["csf"]),
        ("Setting", {"ICAAROMA": False}, {"ICAAROMA": True}),
        ("fd_threshold", 0.2, 0.5),
        ("GlobalSignalRegression", True, False),
        ("GeneratedBy", [{"Name": "x", "Version": "1"}], [{"Name": "x", "Version": "2"}]),
        ("fMRIPrepVersion", "20.2.7", "23.1.0"),
    ],
)
def test_processing_that_differs_between_people_is_refused(tree, key, first, second):
    pair(tree, {key: first}, {key: second})
    with pytest.raises(InputError, match=rf"not processed alike.* {key}.*sub-01.*sub-02"):
        tree.load()
    assert tree.load(participant_label=["02"]).scans


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("RepetitionTime", 2, 2.5),
        ("FWHM", 6, 6.0),
        ("ConfoundRegressors", ["csf", "w_comp_cor_00"], ["w_comp_cor_01", "w_comp_cor_00", "csf"]),
        ("ConfoundRegressors", ["csf"], ["csf", "motion_outlier00", "non_steady_state_outlier00"]),
        ("NumberOfVolumesDiscardedByMotionScrubbing", 0, 7),
        ("NumberOfRegressors", 30, 41),
        ("SoftwareVersions", "syngo MR B17", "syngo MR E11"),
        ("ConversionSoftwareVersion", "v1.0.2019", "v1.0.2023"),
        ("Sources", ["bids::sub-01"], ["bids::sub-02"]),
    ],
)
def test_what_differs_by_person_is_no_processing(tree, key, first, second):
    pair(tree, {key: first}, {key: second})
    assert len(tree.load().scans) == 2


@pytest.mark.parametrize(
    ("ends", "key"),
    [
        (("space-fsLR_atlas-A", "space-MNI152NLin6Asym_atlas-A"), "sampling is surface"),
        (("feature-gsr_atlas-A", "feature-plain_atlas-A"), "feature is gsr"),
        (("hash-ab12_atlas-A", "atlas-A"), "hash is ab12"),
    ],
)
def test_so_are_entities_that_name_the_processing(tree, ends, key):
    pair(tree, {}, {}, ends)
    with pytest.raises(InputError, match=key):
        tree.load()


@pytest.mark.parametrize(
    ("name", "key"), [("desc-denoised_bold", "NuisanceParameters"), ("outliers", "Threshold")]
)
def test_xcpd_is_read_where_it_states_its_processing(tree, name, key):
    for n in (1, 2):
        run = f"sub-0{n}_task-rest"
        tree.add_series(f"{run}_atlas-A", VALUES + n)
        tree.path(f"{run}_outliers.tsv").write_text("framewise_displacement\n" + "0\n" * 80)
        for other in ("desc-denoisedSmoothed_bold", "atlas-A_stat-alff_bold"):
            tree.path(f"{run}_{other}.json").write_text("{}")
        tree.path(f"{run}_{name}.json").write_text(json.dumps({key: n}))
    tree.run()
    with pytest.raises(InputError, match=key):
        tree.load()


def test_motion_counts_under_xcpds_hashed_column_names(tree):
    run = "sub-01_hash-e083b4a2_task-rest"
    tree.add_series(f"{run}_atlas-A", VALUES)
    tree.path(f"{run}_motion.tsv").write_text(
        "framewise_displacement_hash-e083b4a2\n" + "0.9\n" * 80
    )
    assert "0.9 mm" in tree.run().excluded["sub-01_task-rest"]


def test_real_sidecars_of_one_pipeline_agree_and_of_two_differ(shared):
    def stated(subject, feature):
        folder = shared / f"data/other-tools/halfpipe/sub-{subject}/func/task-rest"
        return processing_of(sorted(folder.glob(f"*corrMatrix{feature}*"), reverse=True))

    assert stated(10159, 1) == stated(10171, 1)
    assert (
        stated(10159, 1)["Setting/ConfoundsRemoval"] != stated(10171, 2)["Setting/ConfoundsRemoval"]
    )


def test_format_1_outputs_are_checked_against_their_input(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    data, out = tmp_path / "series/in", tmp_path / "series/out"
    next(data.glob("sub-003/func/*.json")).write_text('{"NuisanceParameters": "gsr_only"}')
    assert len(load_outputs(out, CommonSettings()).scans) == 8
    with pytest.raises(InputError, match="gsr_only for sub-003"):
        load_outputs(out, CommonSettings(), data)


def study(root, sidecar, names=None, subjects=12):
    series, labels = planted(subjects, effect=2)
    table = people(subjects).assign(group=np.where(labels, "patient", "control"))
    write_parcellated(root, series, table, names)
    for path in root.glob("sub-*/func/*.json"):
        path.write_text(json.dumps(sidecar))
    return root


@pytest.fixture(scope="module")
def model(tmp_path_factory, cli):
    base = tmp_path_factory.mktemp("model")
    folders = study(base / "in", {"NuisanceParameters": "36P"}), base / "out"
    assert cli(*folders, "participant", *QUIET) == 0
    assert cli(*folders, "group", "--no-reports", *BRIEF, "ecgcn-plus") == 0
    return base / "out/group/main/model"


def test_a_model_refuses_other_processing(cli, model, tmp_path, capsys):
    for strategy, code in (("24P", 2), ("36P", 0)):
        data = study(tmp_path / strategy, {"NuisanceParameters": strategy}, subjects=1)
        assert cli(data, tmp_path / "out", "participant", "--model", model, *QUIET) == code
        assert (tmp_path / "out").exists() == (code == 0)
    assert "NuisanceParameters is 36P there but 24P here" in capsys.readouterr().err
    with pytest.raises(InputError, match="sampling is volume there but surface here"):
        check_like_training({"sampling": "volume"}, {"sampling": "surface"})


def test_a_model_pools_only_the_sessions_that_are_named(tree, model):
    for session in ("pre", "post"):
        series, names = planted(1, seed=len(session))[0][0], [f"r{n}" for n in range(8)]
        tree.add_series(f"sub-01_ses-{session}_task-rest_atlas-Test", series, names)
    with pytest.raises(InputError, match=r"several sessions \(post, pre\).*--session-label"):
        tree.run(model=model)
    for sessions in (["pre"], ["post", "pre"]):
        assert not tree.run(model=model, session_label=sessions).failed
        runs = json.loads((tree.out / "sub-01/sub-01_prediction.json").read_text())["Runs"]
        assert runs == [f"sub-01_ses-{session}_task-rest" for session in sessions]


def test_an_edited_prediction_is_kept_and_no_longer_counts(tree, model):
    names = [f"r{n}" for n in range(8)]
    tree.add_series("sub-01_task-rest_atlas-Test", planted(1)[0][0], names)
    tree.run(model=model)
    (path := tree.out / "sub-01/sub-01_prediction.tsv").write_text("my notes")
    (other := tree.out / "sub-01/func/sub-01_old_meas-groupsem_relmat.tsv").write_text("mine")
    tree.run(model=model)
    assert "score" in path.read_text() and other.read_text() == "mine"
    assert [each.read_text() for each in tree.out.rglob("*.yours-*")] == ["my notes"]


def test_an_edited_prediction_without_a_receipt_is_kept(tree, model):
    tree.add_series("sub-01_task-rest_atlas-Test", planted(1)[0][0], [f"r{n}" for n in range(8)])
    tree.run(model=model)
    (tree.out / "sub-01/.sub-01_prediction.json").unlink()
    path = tree.out / "sub-01/sub-01_prediction.tsv"
    path.write_text("my notes")
    tree.run(model=model)
    assert "score" in path.read_text()
    assert [each.read_text() for each in tree.out.rglob("*prediction.yours-*.tsv")] == ["my notes"]


def test_a_score_outlives_an_added_atlas_and_takes_only_the_models(tree, model):
    tree.add_series("sub-01_task-rest_atlas-Test", planted(1)[0][0], [f"r{n}" for n in range(8)])
    tree.run(model=model)
    score = (path := tree.out / "sub-01/sub-01_prediction.tsv").read_text()
    tree.add_series("sub-01_task-rest_atlas-More", VALUES)
    for options in ({"atlas": "More"}, {"atlas": ["More", "Test"], "model": model}):
        assert not tree.run(**options).failed and path.read_text() == score


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ({"session": ["pre", "Post"]}, r"ses-Post \(found: post, pre\)"),
        ({"task": ["rest", "Rest"]}, "task-Rest"),
        ({"run": [1, 3]}, "run-3"),
    ],
)
def test_a_filter_value_that_matches_nothing_is_refused(tree, query, named):
    for subject, session in (("01", "pre"), ("02", "post")):
        tree.add_series(f"sub-{subject}_ses-{session}_task-rest_run-01_atlas-A", VALUES)
    (path := tree.base / "filter.json").write_text(json.dumps({"bold": query}))
    with pytest.raises(InputError, match=named):
        tree.run(bids_filter_file=path)
    tree.run()
    with pytest.raises(InputError, match=named):
        tree.load(bids_filter_file=path)
    # One job of an array has only some of the sessions.
    path.write_text('{"bold": {"session": ["pre", "post"]}}')
    assert tree.run(bids_filter_file=path, participant_label=["01"]).done
    assert tree.load(bids_filter_file=path, participant_label=["01"]).scans


def short_and_partial(tree):
    values, names = np.random.default_rng(0).normal(size=(78, 30)), [f"r{n}" for n in range(30)]
    for n, series in enumerate(
        [values[:4], *(np.where(np.arange(30) < k, values, 0) for k in (2, 27))]
    ):
        tree.add_series(f"sub-0{n + 1}_task-rest_atlas-A", series, names)


def check_exclusions(outputs):
    assert list(outputs.scans) == ["sub-03"]
    assert "4 of 4 volumes" in outputs.left_out["sub-01"]
    assert "2 of 30 regions" in outputs.left_out["sub-02"]
    assert list(outputs.causes.values()) == [
        "Excluded by --min-seconds 120",
        "Excluded by --min-regions 0.5",
    ]


def test_very_short_and_very_partial_series_are_excluded(tree):
    short_and_partial(tree)
    assert len(tree.run().excluded) == 2
    check_exclusions(tree.load())


def test_they_are_excluded_from_format_1_outputs_too(tree):
    short_and_partial(tree)
    assert len(tree.run(min_seconds=0, min_regions=0).done) == 3
    for path in tree.out.glob("sub-*/*_status.json"):
        content = json.loads(path.read_text())
        (run,) = content["Runs"]
        run["Settings"]["min_seconds"] = 120.0
        del run["Settings"]["min_regions"], run["Atlas"], run["Exclusions"], run["InputProcessing"]
        path.write_text(json.dumps(content | {"FormatVersion": 1}))
    check_exclusions(tree.load())


def test_runs_that_share_too_few_regions_are_not_pooled(tree):
    tree.add_series("sub-01_task-rest_atlas-A", VALUES)
    for run, present in enumerate(([1, 1, 0, 0], [0, 1, 1, 1])):
        tree.add_series(f"sub-02_task-rest_run-{run}_atlas-A", np.where(present, VALUES, np.nan))
    assert len(tree.run().done) == 3
    assert "In all its runs, 1 of 4 regions" in tree.load().left_out["sub-02"]


def test_regions_named_like_gaps_stay_text_and_the_methods_claim_no_unapplied_rule(cli, tmp_path):
    names = ["NA", "n/a", "None", "nan", "<NA>", "null", "N/A", "#N/A"]
    folders = study(tmp_path / "in", {}, names), tmp_path / "out"
    assert cli(*folders, "participant", *QUIET) == 0
    assert cli(*folders, "participant", "--reports-only", "--participant-label", "000") == 0
    assert cli(*folders, "group", *BRIEF, "pearson+ridge") == 0
    out = folders[1]
    assert read_matrix(next(out.glob("sub-000/func/*pearson*.tsv"))).index.tolist() == names
    edges = read_table(out / "group/main/relevance.tsv", ["source", "target"])
    assert {*edges["source"], *edges["target"]} == set(names)
    methods = (out / "group/main/methods.md").read_text()
    assert "fewer than 40 kept volumes" in methods and "nobody was excluded for it" in methods
    assert "120 s" not in methods and "displacement above" not in methods
