"""`group --analysis quality` and `--exclude`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.quality import FAULTS, flags_of
from benchmarks.timing import shared_tool
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_table
from bids_ecgcn.evaluation.outliers import deviations
from bids_ecgcn.inputs.phenotypes.exclusions import read_exclusions
from bids_ecgcn.settings.common import KeyColumns
from tests.report.pages import ODD, Page
from tests.studies import Study, brains, ids
from tests.trees import LABELS, SPACE, Tree, confounds, save

QUALITY = ("group", "--analysis", "quality", "--nprocs", 1)


def quality_of(out):
    return read_table(out / "group/quality/quality.tsv").set_index("run")


@pytest.fixture(scope="module")
def checked(tmp_path_factory, cli):
    """24 people without a table, of whom the first five have a fault each, and 10 has two runs."""
    study = Study(tmp_path_factory.mktemp("checked"), cli)
    rng = np.random.default_rng(0)
    *series, second = brains(25, regions=16)
    series[0] = FAULTS["regions shuffled"][1](series[0], rng)
    series[1] = FAULTS["spikes"][1](series[1], rng)
    series[2][:, 3] = 0
    series[3] = 2 * series[4][10:]
    series[5] = series[5][:20]  # Which the participant level excludes
    study.add("sub-010_task-rest_acq-b", second)
    study.extract(series, no_reports=False)
    assert cli(study.tree.root, study.tree.out, *QUALITY) == 0
    return study, series


@pytest.fixture
def study(checked, new_study):
    shutil.copytree(checked[0].base, new_study.base, dirs_exist_ok=True)
    return new_study.describe(group=["patient", "control"] * 12)


def test_faults_are_flagged_with_reasons_and_come_first(checked):
    table = quality_of(checked[0].tree.out)
    flagged = table.dropna(subset="flags").set_index("participant_id")
    assert flagged["flags"].str.split().str[0].to_dict() == dict(
        zip(ids(5), ["unlike_cohort", "spikes", "dead_region", "copy", "copy"], strict=True)
    )
    assert table["flags"].iloc[:5].notna().all()
    assert flagged.at["sub-002", "reason"] == "No signal in r3."
    assert "sub-004_task-rest" in flagged.at["sub-003", "reason"]
    short = table.loc["sub-005_task-rest"]
    assert not short["usable"] and "--min-seconds" in short["reason"] and short["volumes"] == 20
    page = Page(checked[0].tree.out / "group_quality.html")
    assert "5 of 24 usable runs are flagged" in page.text() and len(page.rows("quality")) == 25
    sidecar = json.loads((checked[0].tree.out / "group/quality/quality.json").read_text())
    assert all(column in sidecar for column in table)


def test_a_subjects_page_has_the_cohort_and_the_strongest_connections(checked):
    out = checked[0].tree.out
    matrix = np.corrcoef(checked[1][1].T)
    pairs = matrix[np.triu_indices(16, 1)]
    page = Page(out / "sub-001.html")
    row = next(each for each in page.rows("in-cohort") if each["Figure"] == "Mean correlation")
    assert float(row["task-rest"]) == pytest.approx(pairs.mean(), abs=0.005)
    everyone = quality_of(out)["mean_correlation"].dropna()
    rank = stats.percentileofscore(everyone, everyone["sub-001_task-rest"], "mean")
    assert int(row["Percentile"]) == pytest.approx(rank, abs=0.5)
    assert "is flagged. Share of spikes" in page.text("place")
    listed = page.rows("run-1-strongest-pearson")
    values = [float(each["r"].replace("\N{MINUS SIGN}", "-")) for each in listed]
    assert np.abs(values) == pytest.approx(np.sort(np.abs(pairs))[:-11:-1], abs=1e-3)
    named = [matrix[int(each["Region"][1:]), int(each["With"][1:])] for each in listed]
    assert values == pytest.approx(named, abs=1e-3)


def test_it_reads_no_table_and_refuses_a_label(study, checked, capsys):
    root, out = study.tree.root, study.tree.out
    (root / "participants.tsv").write_bytes(b"\0 unreadable")
    assert study.cli(root, out, *QUALITY, "--no-reports") == 0
    pd.testing.assert_frame_equal(quality_of(out), quality_of(checked[0].tree.out))
    assert study.cli(root, out, *QUALITY, "--outcome", "age") == 2
    assert "does not use --outcome" in capsys.readouterr().err
    assert study.cli(root, out, *QUALITY, "--no-reports", "--participant-label", "001") == 0
    assert quality_of(out)["flags"].isna().tolist() == [True]


def test_reasons_reach_the_exclusions_the_methods_and_the_subjects_page(study):
    listed = study.base / "exclude.csv"
    rows = [("1", None, ODD), ("sub-010", "acq-b", "asleep"), ("sub-003", None, "duplicate")]
    pd.DataFrame(rows, columns=["Subject", "Run", "Reason"]).to_csv(listed, index=False)
    assert study.group("--models", "pearson+ridge", "--exclude", listed) == 0
    cohort = study.read("cohort").set_index("participant_id")
    assert cohort.index[~cohort["included"]].tolist() == ["sub-001", "sub-003", "sub-005"]
    assert cohort.at["sub-001", "cause"] == f"Excluded by --exclude: {ODD}"
    assert cohort.at["sub-010", "runs"] == 1
    assert study.read("exclusions")["run"].dropna().tolist() == ["sub-010_task-rest_acq-b"]
    methods = (study.folder / "methods.md").read_text()
    assert "1 single run was excluded (asleep: 1)" in methods and "--exclude exclude.csv" in methods
    assert "acq-b excluded by --exclude: asleep" in Page(study.tree.out / "sub-010.html").text()
    assert ODD in Page(study.tree.out / "sub-001.html").text("summary")


def test_identification_and_sessions_take_exclusions_too(new_study):
    series = brains(16, volumes=70, regions=6)
    for n, each in enumerate(series):
        new_study.add(f"sub-{n // 2:03}_ses-{n % 2 + 1}", each)
    new_study.extract()
    listed = new_study.base / "exclude.tsv"
    listed.write_text("participant_id\tsession_id\treason\nsub-000\tn/a\tcyst\nsub-001\t2\tnap\n")
    root, out = new_study.tree.root, new_study.tree.out
    options = ("--exclude", listed, "--no-reports", "--nprocs", 1, "--models", "fingerprint")
    assert new_study.cli(root, out, "group", "--analysis", "identify", *options) == 0
    assert new_study.read("cohort")["reason"][0] == "Excluded by --exclude: cyst."
    visits = [(who, n, state) for who in ids(8) for n, state in [(1, "control"), (2, "patient")]]
    table = pd.DataFrame(visits, columns=["participant_id", "session_id", "group"])
    table.to_csv(root / "participants.tsv", sep="\t", index=False)
    assert new_study.group("--models", "pearson+ridge", "--exclude", listed) == 0
    left_out = new_study.read("cohort").query("participant_id == 'sub-001' and not included")
    assert left_out[["session_id", "cause"]].values.tolist() == [
        ["ses-2", "Excluded by --exclude: nap"]
    ]


RUNS = {
    "sub-01": [{"sub": "01", "task": "rest"}, {"sub": "01", "task": "rest", "run": "02"}],
    "sub-02": [{"sub": "02", "ses": ses, "task": "rest"} for ses in ("pre", "post")],
    "sub-03": None,  # Not among --participant-label
}
UNSAID = "no reason given"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("participant_id\trun\treason\n", []),
        ("sub-01\n2\nsub-03\n", [(None, UNSAID), (None, UNSAID)]),
        ("sub-01, moved\n", [(None, "moved")]),
        ("participant_id\nsub-01_task-rest\n", [("sub-01_task-rest", UNSAID)]),
        ("id;run;why\n1;2;'=a\n1;run-02;b\n", [("sub-01_task-rest_run-02", "=a; b")]),
        ("id,run,note\n2,NA,x\n", [(None, "x")]),
        ("id,session,note\n2,Post,x\n", [("sub-02_ses-post_task-rest", "x")]),
        ("participant_id\nsub-10\n", "lists sub-10, of whom there are no"),
        ("id,run\n1,3\n", "lists run-3 of sub-01, whose runs are"),
        ("id,exclude\n1,yes\n2,no\n", "Remove the rows of those who stay"),
        ("sub-02,ses-pre\n", "no column named participant_id"),
    ],
)
def test_the_table_as_people_write_it(tmp_path, text, expected):
    (path := tmp_path / "exclude.txt").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_exclusions(path, RUNS, KeyColumns())
    else:
        found = read_exclusions(path, RUNS, KeyColumns())
        assert [(each.run, each.reason) for each in found] == expected


@given(st.integers(0, 99), st.floats(0.1, 10))
def test_a_deviation_is_the_lesser_of_four_robust_sds_and_what_matters(seed, matters):
    values = np.random.default_rng(seed).standard_t(2, 30)
    excess = values - np.median(values)
    shoulder = np.sort(excess)[23] / 0.84162
    robust = excess / (4 * max(stats.median_abs_deviation(values, scale="normal"), shoulder))
    found = deviations(pd.DataFrame(values), matters)[0]
    assert found.to_numpy() == pytest.approx(np.minimum(robust, excess / matters), rel=1e-4)


def test_what_a_third_share_is_no_outlier():
    motion = np.repeat([0.06, 0.07, 0.45, 3], [20, 20, 20, 1])
    assert np.flatnonzero(deviations(pd.DataFrame(motion), 0.1)[0] > 1).tolist() == [60]


def test_a_misregistered_image_and_motion_are_flagged(tmp_path, cli):
    tree = Tree(tmp_path)
    labels = np.pad(LABELS, ((0, 0), (3, 3), (3, 3)))
    save(tree.atlas, labels)
    across = np.indices(labels.shape) - np.reshape([4.5, 4.5, 4.5], (3, 1, 1, 1))
    anatomy = 300 + 700 * np.exp(-(across**2).sum(axis=0) / 12)
    for n, person in enumerate(ids(12)):
        rng = np.random.default_rng(n)
        data = anatomy[..., None] + 10 * rng.normal(size=(5, 100))[labels]
        table = confounds(seed=n)
        table["framewise_displacement"] = rng.uniform(0.5, 1.5, 100) * (0.3 if n == 1 else 0.1)
        moved = np.roll(data, 2 * (n == 0), axis=1).astype("f4")
        tree.add(f"{person}_task-rest", moved, table, SPACE)
    assert not tree.run(denoise=("basic+gsr", "basic")).failed
    assert cli(tree.root, tree.out, *QUALITY, "--denoise", "basic") == 0
    table = quality_of(tree.out).set_index("participant_id")
    worst = table["flags"].dropna().str.split().str[0]
    assert worst.to_dict() == {"sub-000": "misaligned", "sub-001": "motion"}
    series = tree.load(denoise="basic").scans["sub-011"][0].series
    change = np.sqrt((np.diff(series, axis=0) ** 2).mean(axis=1))
    moves = pd.read_csv(next(tree.root.rglob("sub-011*timeseries.tsv")), sep="\t")
    expected = stats.pearsonr(change, moves["framewise_displacement"][1:]).statistic
    assert table.at["sub-011", "dvars_fd"] == pytest.approx(expected, abs=1e-4)
    sheet = Page(tree.out / "group_quality.html").find("sheet")
    assert len(sheet.findall(".//img[@class='overlay']")) == 12


def test_a_copy_among_ready_made_matrices(tmp_path, cli):
    tree = Tree(tmp_path)
    matrices = [np.corrcoef(each.T) for each in brains(11, regions=16)]
    for person, matrix in zip(ids(12), [*matrices, matrices[0].round(3)], strict=True):
        path = tree.path(f"{person}_task-rest_atlas-Toy_stat-pearsoncorrelation_relmat.tsv")
        pd.DataFrame(matrix).add_prefix("r").to_csv(path, sep="\t", index=False)
    assert not tree.run().failed and cli(tree.root, tree.out, *QUALITY) == 0
    table = quality_of(tree.out).set_index("participant_id")
    assert table["flags"].dropna().to_dict() == {"sub-000": "copy", "sub-011": "copy"}
    assert table["spikes"].isna().all() and table["likeness"].min() > 0.9


def test_faults_among_200_real_people(shared):
    series = list(shared_tool("cohorts").load("abide", 200).scans.values())
    rng = np.random.default_rng(0)
    for n, (_, plant) in enumerate(FAULTS.values()):
        series[n] = plant(series[n], rng)
    series[5] = 3 * series[6][5:]
    flags = flags_of(series)
    wanted = [*(flag for flag, _ in FAULTS.values()), "copy", "copy"]
    assert all(flag in flags[n] for n, flag in enumerate(wanted))
    assert flags[7:].astype(bool).mean() < 0.05
