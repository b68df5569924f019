"""Ready-made correlation matrices, from the file to the report and to a new person's score."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from bids_ecgcn import load_model
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.connectivity.views import matrix_log
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation.copies import Match, find_repeats
from tests.trees import Tree

PATTERN, EYE = "{subject}.txt", np.eye(16, dtype=bool)


def series(seed, effect=0.0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(60, 16)) + 1.5 * rng.normal(size=(60, 1))
    values[:, :4] += effect * rng.normal(size=(60, 1))
    return values


def matrix(seed, effect=0.0):
    return np.corrcoef(series(seed, effect).T)


def exact(seed):
    return np.where(EYE, 1, (matrix(seed) + matrix(seed).T) / 2)


R = matrix(0)
Z = np.arctanh(R * ~EYE)
FORMS = {
    "plain": R,
    "zero diagonal": R * ~EYE,
    "empty diagonal": np.where(EYE, np.nan, R),
    "one triangle": np.triu(R),
    "z": np.where(EYE, np.inf, Z),
    "z, zero diagonal": Z,
    "z, unit diagonal": Z + EYE,
    "z, rounding error": np.where(EYE, np.where(np.arange(16) % 2, np.inf, 18.7), Z),
    "z, capped": Z + 4 * EYE,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_correlations(tree, form):
    np.savetxt(tree.root / "01.txt", FORMS[form])
    assert_allclose(tree.series(pattern=PATTERN), R, atol=1e-6)
    held = tree.facts()["InputMatrix"]
    assert held == ("Fisher's z" if form.split(",")[0] == "z" else "Pearson's r")
    assert not list(tree.out.rglob("*_timeseries.tsv"))


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        (np.cov(series(0).T), "as covariances do"),
        (np.where(EYE, 1, np.random.default_rng(0).random((16, 16))), "not symmetric"),
        (np.where(R > 0.7, R, 0), "thresholded"),
        (np.where(R[2, 1] == R, np.nan, R), "empty or infinite"),
    ],
)
def test_other_matrices_are_refused_by_name(tree, values, fault):
    np.savetxt(tree.root / "01.txt", values)
    reason = tree.failure(pattern=PATTERN)
    assert fault in reason and "01.txt" in reason


def test_a_square_series_stays_one_and_kinds_do_not_mix(tree):
    np.savetxt(tree.root / "01.txt", series(0)[:16])
    assert_allclose(tree.series(pattern=PATTERN, min_seconds=0), series(0)[:16], atol=1e-6)
    np.savetxt(tree.root / "02.txt", R)
    tree.run(pattern=PATTERN, min_seconds=0)
    with pytest.raises(InputError, match="sub-01 as a series but sub-02 as Pearson's r"):
        tree.load()


def test_bids_matrices_are_matched_by_name_and_yield_to_series(tree):
    names, values = list("abcdefghijklmnop"), R.copy()
    values[3], values[:, 3] = np.nan, np.nan
    frame = pd.DataFrame(values, names, names)
    for subject, own in (("01", frame), ("02", frame.iloc[::-1, ::-1])):
        for measure, each in (("pearsoncorrelation", own), ("partialcorrelation", own / 2)):
            path = tree.path(f"sub-{subject}_task-rest_seg-A_stat-{measure}_relmat.tsv")
            each.to_csv(path, sep="\t", index_label="Node", na_rep="n/a")
    assert not tree.run(no_reports=False).failed
    assert_allclose(tree.load().scans["sub-02"][0].series, values, atol=1e-6)
    assert "Pearson correlation" in (tree.out / "sub-01.html").read_text()
    tree.add_series("sub-01_task-rest_seg-A", series(1), names)
    tree.run()
    assert_allclose(tree.load(participant_label="01").scans["sub-01"][0].series, series(1), 1e-6)


def test_the_real_matrix_of_giga_connectome(tree, shared):
    (path,) = (shared / "data/other-tools/giga_connectome").rglob("*_relmat.tsv")
    tree.path(path.name).write_bytes(path.read_bytes())
    tree.run()
    assert_allclose(tree.load().scans["sub-1"][0].series, np.loadtxt(path, skiprows=1), atol=1e-6)


def test_runs_are_averaged_and_logged():
    mean = pool([exact(0), exact(1)], precomputed=True)
    assert_allclose(mean, (matrix(0) + matrix(1)) / 2, atol=1e-6)
    people = Connectomes([mean], precomputed=True)
    assert_allclose(people.correlations.pearson()[0], mean, atol=1e-6)
    assert_allclose(matrix_log(mean), scipy.linalg.logm(EYE + 2.0 * mean.astype(float)), atol=1e-5)


def test_the_default_models_views_leave_out_the_diagonal_of_the_logarithm():
    views, upper = (
        Connectomes([exact(0)], precomputed=True).views(ordered=False),
        np.triu_indices(16, 1),
    )
    log = scipy.linalg.logm(EYE + 2 * R)
    assert set(views.tables) == {"pearson", "covariance"}
    assert_allclose(views["pearson"][0], R[upper], atol=1e-6)
    assert_allclose(np.trim_zeros(views["covariance"][0]), log[upper], atol=1e-6)
    assert_allclose(views.logs(slice(1))[0], log, atol=1e-6)


def test_a_rounded_copy_is_found():
    people = [*map(exact, range(20)), exact(3).round(2), exact(5)]
    logs = Connectomes(people, precomputed=True).log_correlations()
    found = find_repeats([[each] for each in people], logs, precomputed=True).matches
    assert found == [Match(3, 20, True), Match(5, 21, True)]


def test_a_study_of_matrices(tmp_path, cli, capsys):
    tree, ids = Tree(tmp_path), [f"{n:02}" for n in range(24)]
    for n, name in enumerate(ids):
        np.savetxt(tree.root / f"{name}.txt", matrix(n, effect=2 * (n % 2)), "%.3f")
    table = pd.DataFrame({"participant_id": ids, "group": ["control", "patient"] * 12})
    table.to_csv(tree.root / "participants.tsv", sep="\t", index=False)
    tree.run(pattern=PATTERN)
    group = (tree.root, tree.out, "group", "--nprocs", 1, "--folds", 2, "--repeats", 1)
    for asked in (["--models", "granger+svm"], ["--models", "cgcn"], ["--analysis", "identify"]):
        assert cli(*group[:5], *asked) == 2
        assert f"{asked[1]} needs time series" in capsys.readouterr().err
    models = ["ecgcn-plus", "tangent+ridge", "ec+ridge", "partial+svm"]
    assert cli(*group, "--models", *models) == 0
    results = tree.out / "group/main"
    metrics = pd.read_csv(results / "metrics.tsv", sep="\t").query("metric == 'auc'")
    assert set(metrics["model"]) == set(models) and metrics["mean"].min() > 0.8
    assert not (results / "orientation.tsv").exists()
    assert "no direction was tested" in (tree.out / "group_main.html").read_text()

    new = Tree(tmp_path / "new")
    for name, effect in (("a", 0), ("b", 2)):
        np.savetxt(new.root / f"{name}.txt", matrix(99, effect))
    assert not new.run(pattern=PATTERN, model=results / "model").failed
    scores = [pd.read_csv(p, sep="\t")["score"][0] for p in sorted(new.out.rglob("*diction.tsv"))]
    assert scores[0] < 0.5 < scores[1]
    loaded = load_model(results / "model")
    fisher_z = np.arctanh(matrix(99, 2) * ~EYE)
    assert_allclose(loaded.predict_proba([matrix(99), fisher_z])[:, 1], scores, atol=1e-4)
    for volumes in (60, 16):
        with pytest.raises(InputError, match="trained on correlation matrices"):
            loaded.predict([series(99)[:volumes]])
    np.savetxt(new.root / "a.txt", series(99))
    with pytest.raises(InputError, match="trained on correlation matrices"):
        new.run(pattern=PATTERN, model=results / "model")
