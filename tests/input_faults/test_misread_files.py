"""Files of AFNI, C-PAC and FreeSurfer, and values that could pass for what they are not."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nilearn.connectome import ConnectivityMeasure
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter1d

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.readers.matrices import correlations
from bids_ecgcn.inputs.readers.plausibility import check_series
from tests.studies import Study, brains, ids

PATTERN = "{subject}.txt"
(SERIES,) = brains(1, volumes=120, regions=20)
R = np.corrcoef(SERIES.T)
LABELS = np.arange(20) * 3 + 2.0
NUMBERED = [f"{n:.0f}" for n in LABELS]


def netcc(path, names):
    lines = ["# 20  # Number of network ROIs", "# 3  # Number of netcc matrices"]
    lines += ["# WITH_ROI_LABELS", " \t".join(names), " \t".join(NUMBERED)]
    for title, matrix in (("CC", R), ("FZ", np.arctanh(R * 0.9999)), ("PC", -R)):
        lines += [f"# {title}", *("\t".join(f"{r:12.4f}" for r in row) for row in matrix)]
    path.write_text("\n".join(lines))


WORDS = [f"left area{n}" for n in range(20)]
LABELLED = {
    "netcc": (lambda p: netcc(p, WORDS), WORDS),
    "netcc without names": (lambda p: netcc(p, [n.zfill(3) for n in NUMBERED]), NUMBERED),
    "first row": (lambda p: np.savetxt(p, np.vstack([LABELS, R])), NUMBERED),
    "two rows": (lambda p: np.savetxt(p, np.vstack([LABELS + 9, LABELS, R])), NUMBERED),
    "first column": (lambda p: np.savetxt(p, np.c_[LABELS[::-1], R]), NUMBERED[::-1]),
    "both": (lambda p: np.savetxt(p, np.c_[np.r_[0, LABELS], np.vstack([LABELS, R])]), NUMBERED),
}


@pytest.mark.parametrize("form", LABELLED)
def test_a_matrix_under_labels_is_a_matrix(tree, form):
    save, names = LABELLED[form]
    save(tree.root / "01.txt")
    assert_allclose(tree.series(pattern=PATTERN), R, atol=1e-4)
    assert (tree.facts()["InputMatrix"], tree.load().atlas.names) == ("Pearson's r", names)


def joined(step):
    return SERIES / SERIES.std(axis=0) + step * (np.arange(120) >= 70)[:, None]


PARTIAL = ConnectivityMeasure(kind="partial correlation", standardize=False).fit_transform([SERIES])
PAIRS = np.triu_indices(20, 1)
REFUSED = {
    "sources": (R[:15], "among 15 rows and 20 columns"),
    "stacked": (np.vstack([R, R]), "among 40 rows"),
    "pairs": (np.c_[*PAIRS, R[PAIRS]], "list of connections"),
    "unit": (PARTIAL[0], "partial correlations, by its eigenvalues"),
    "blank": (PARTIAL[0] - np.eye(20), "partial correlations, by its eigenvalues"),
    "desc-PartialNilearn": (PARTIAL[0, :8, :8], "partial correlations, by its name"),
    "ndmg_correlations": (np.vstack([LABELS, np.abs(R)]), "absolute"),
    "joined": (joined(5) + 100 * LABELS, "At volume 71 "),
    "mixed signs": (joined(5 * (-1) ** np.arange(20)), "At volume 71 "),
    "gap": (np.insert(joined(5), 70, np.nan, axis=0), "At volume 72 "),
    "of joined": (np.corrcoef(joined(12).T), r"correlate by 0\.97"),
    "shared": (SERIES + 12 * np.random.default_rng(0).normal(size=(120, 1)), r"correlate by 0\.9"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_give_false_correlations_fails_with_its_cause(tree, name):
    values, cause = REFUSED[name]
    np.savetxt(tree.root / f"01_{name}.txt", values)
    assert re.search(cause, tree.failure(pattern="{subject}_" + f"{name}.txt"))


@given(st.integers(0, 999), st.integers(2, 40), st.integers(60, 300), st.floats(0.1, 4))
def test_noise_and_spikes_are_never_refused(seed, regions, volumes, smoothing):
    rng = np.random.default_rng(seed)
    series = gaussian_filter1d(rng.normal(size=(volumes, regions)), smoothing, axis=0)
    matrix = np.corrcoef(series.T)
    assert_allclose(correlations(matrix, "")[0], matrix)
    series[rng.integers(volumes)] += 8 * series.std()
    check_series("", series)


def test_a_name_tells_a_weak_z_from_r(tree):
    weak = np.corrcoef(np.random.default_rng(0).normal(size=(6, 40)))
    np.savetxt(tree.root / "ROICorrelation_FisherZ_01.txt", np.arctanh(weak * (1 - np.eye(6))))
    assert_allclose(tree.series(pattern="ROICorrelation_FisherZ_{subject}.txt"), weak, atol=1e-6)


def roi_stats(path, series, labels, prefix="Mean_"):
    header = "File,Sub-brick\n" + ",".join(f"{prefix}{n + 1}  " for n in labels)
    np.savetxt(path, series[:, labels], "%.6f", ",", header=header, comments="#")


def test_runs_that_lack_regions_are_joined_on_their_headings(tree):
    lacking = {"01": 3, "02": 19, "03": 0}
    for subject, absent in lacking.items():
        roi_stats(tree.root / f"{subject}.txt", SERIES, np.delete(np.arange(20), absent))
    tree.run(pattern=PATTERN)
    outputs = tree.load()
    assert outputs.atlas.names == [f"Mean_{n}" for n in range(1, 21)]
    for subject, absent in lacking.items():
        expected = np.where(np.arange(20) == absent, np.nan, SERIES)
        assert_allclose(outputs.scans[f"sub-{subject}"][0].series, expected, atol=1e-5)


@pytest.mark.parametrize(("prefix", "count"), [("V", 19), ("Mean_", 12)])
def test_counted_columns_and_other_atlases_are_not_joined(tree, prefix, count):
    roi_stats(tree.root / "01.txt", SERIES, range(20), prefix)
    roi_stats(tree.root / "02.txt", SERIES[:100], range(count), prefix)
    tree.run(pattern=PATTERN)
    with pytest.raises(InputError, match="sub-02 and sub-01 have different regions"):
        tree.load()


@pytest.mark.parametrize("folder", ["{}/", ""])
def test_athenas_two_files_are_one_person(tree, folder):
    for person in ("0010001", "0010002", "3808273"):
        (tree.root / folder.format(person)).mkdir(exist_ok=True)
        for steps in ("snwmrda", "sfnwmrda"):
            for run in (1, 2):
                name = f"{folder.format(person)}{steps}{person}_session_1_rest_{run}_aal_TCs.1D"
                np.savetxt(tree.root / name, SERIES[:, :5])
    with pytest.raises(InputError, match="give --pattern") as error:
        tree.run()
    (pattern,) = shlex.split(re.search("--pattern (.*), which", str(error.value))[1])
    assert "sfnwmrda{subject}" in pattern
    assert len(tree.run(pattern=pattern).done) == 6
    assert list(tree.load().scans) == ["sub-0010001", "sub-0010002", "sub-3808273"]


@pytest.mark.parametrize(
    "text", ["[" * 200_000, '{"Filter": ' + "[" * 600 + "]" * 600 + "}"], ids=len
)
def test_a_sidecar_that_is_nested_without_end_fails_its_own_run(tree, text):
    for subject in ("01", "02"):
        path = tree.add_series(f"sub-{subject}_task-rest", SERIES[:, :4])
    path.with_suffix(".json").write_text(text)
    summary = tree.run()
    assert summary.done == ["sub-01_task-rest"]
    assert "timeseries.json is n" in summary.failed["sub-02_task-rest"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cli):
    study = Study(tmp_path_factory.mktemp("trained"), cli).extract(brains(16, volumes=70))
    return study.describe(group=["patient", "control"] * 8)


@pytest.mark.parametrize(
    ("heading", "options"),
    [("Measure:volume", []), ("lh.aparc.thickness", []), ("Scan", ["--id-column", "Scan"])],
)
def test_freesurfers_tables_as_features(trained, heading, options):
    path = trained.base / "stats.txt"
    volumes = 4000 + 500 * (np.arange(16) % 2) + np.arange(16.0)
    volumes[0] += 505  # A measure that parts the groups exactly would be refused as a leak.
    table = pd.DataFrame({heading: [each[4:] for each in ids(16)], "Left-Hippocampus": volumes})
    table[::-1].to_csv(path, sep="\t", index=False)
    asked = ["--models", "pearson+ridge", "--features", path, *options]
    assert trained.group(*asked) == 0
    aucs = trained.read("metrics").query("metric == 'auc'").set_index("model")["mean"]
    assert aucs.filter(regex="^features").item() > 0.8


def test_regions_says_that_other_headers_are_the_models(trained, tmp_path, cli, capsys):
    assert trained.group("--name", "saved") == 0
    model = trained.tree.out / "group/saved/model"
    people = brains(6, volumes=70, seed=5)
    same = Study(tmp_path / "same", cli).extract(people, model=model)
    other = Study(tmp_path / "other", cli).describe(group=["patient", "control"] * 3)
    headers = [f"AAL{n:03}" for n in range(1, 13)]
    for name, series in zip(ids(6), people, strict=True):
        run = f"{name}_task-rest_atlas-Test"
        other.tree.add_series(run, series[:, ::-1].round(5), headers, {"RepetitionTime": 2})
    with pytest.raises(InputError, match=r"different regions.*--regions"):
        other.tree.run(model=model)
    regions = tmp_path / "regions.csv"
    regions.write_text("index,name\n" + "".join(f"{n + 1},r{11 - n}\n" for n in range(12)))

    def scores(study):
        paths = sorted(study.tree.out.glob("sub-*/*_prediction.tsv"))
        return [pd.read_csv(path, sep="\t")["score"][0] for path in paths]

    other.tree.run()
    tested = (other.tree.root, other.tree.out, "group", "--no-reports", "--nprocs", 1)
    assert cli(*tested, "--model", model, "--regions", regions) == 0
    assert_allclose(other.read("predictions")["score"][:6], scores(same), atol=1e-5)
    assert not other.tree.run(model=model, regions=[regions]).failed
    assert_allclose(scores(other), scores(same), atol=1e-5)

    # A column that is left out counts as one that is empty.
    same.add("sub-000", np.where(np.arange(12) == 4, np.nan, people[0]))
    kept = np.delete(np.arange(12), 4)
    names = [f"r{n}" for n in kept]
    same.tree.add_series("sub-001_task-rest_atlas-Test", people[0][:, kept].round(5), names)
    assert not same.tree.run(model=model).failed
    assert scores(same)[0] == pytest.approx(scores(same)[1], abs=1e-5)
