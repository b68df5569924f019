import numpy as np
import pytest
from scipy.linalg import expm, logm
from scipy.signal import lfilter
from scipy.spatial.distance import cosine
from scipy.stats import multivariate_normal, zscore
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from statsmodels.stats.proportion import proportion_confint

from bids_ecgcn import GroupSettings, Identifier, InputError
from bids_ecgcn.analyses.identification import Trial, interval
from bids_ecgcn.evaluation.repeats import divide_scans
from bids_ecgcn.models.clips import Stretches
from tests.retest import scan, scanner


def plain_covariances(people):
    """The shrinkage for three people, in double precision with SciPy's matrix functions."""
    regions, group = people[0].shape[1], np.mean([x.T @ x / len(x) for x in people], axis=0)
    frames, diagonal = sum(map(len, people)), np.diag(np.diag(group))
    first, second, third = people

    def fit_to_second(prior):
        mean = (first.T @ first / len(first) + third.T @ third / len(third)) / 2
        covariance = np.average([mean, diagonal], 0, [frames * 2 / 3, prior])
        return multivariate_normal(cov=covariance).logpdf(second).sum()

    prior = max(regions * np.geomspace(0.01, 100, 17), key=fit_to_second)
    group = np.average([group, diagonal], 0, [frames, prior])
    variances, directions = np.linalg.eigh(group)
    root = directions * np.sqrt(variances)

    def departures(parts):
        white = [np.linalg.solve(root, x.T) for x in parts]
        own = [(z @ z.T + regions * np.eye(regions)) / (z.shape[1] + regions) for z in white]
        logs = np.array([logm(each) for each in own])
        return (logs - logs.mean(axis=0)).reshape(-1, regions)

    first = departures([x[: len(x) // 2] for x in people])
    second = departures([x[len(x) // 2 :] for x in people])
    halves = np.array([1 - cosine(a, b) for a, b in zip(first.T, second.T, strict=True)]).clip(0.02)
    whole = 2 * halves / (1 + halves)
    weights = np.minimum(np.outer(whole, whole) / whole.mean(), 1)
    logs = departures(people).reshape(-1, regions, regions)
    return [root @ expm(weights * each) @ root.T for each in logs]


def plain_densities(training, test):
    models = [multivariate_normal(cov=each) for each in plain_covariances(training)]
    return np.array([each.logpdf(test) for each in models]).T


def centred(scores):
    return scores - scores.mean(axis=-1, keepdims=True)


@pytest.mark.parametrize(("regions", "volumes"), [(8, 150), (21, 30)])
def test_likelihood_is_scipys_density_of_frames_sums_and_differences(regions, volumes):
    run = scanner(3, regions)
    training = [zscore(run(person, volumes + 7 * person)) for person in range(3)]
    test = zscore(run(0, 40))
    model = Identifier().fit(training, list("abc"))
    frames = plain_densities(training, test)
    pairs = sum(
        plain_densities([x[1:] + sign * x[:-1] for x in training], test[1:] + sign * test[:-1])
        for sign in (1, -1)
    )

    def expected(n):
        ends = frames[::n] + frames[n - 1 :: n]
        return centred(ends + [pairs[t : t + n - 1].sum(axis=0) for t in range(0, 40, n)]) / (2 * n)

    np.testing.assert_allclose(centred(model.decision_function([test])), expected(40), atol=1e-3)
    for lengths in ([8], [1], [1, 2, 8, 40]):  # Few clips and many are scored in different ways
        found = model.matcher_.clips(Stretches.of([test]), lengths)
        for n, scores in zip(lengths, found, strict=True):
            np.testing.assert_allclose(centred(scores), expected(n), atol=2e-3)


def test_likelihood_never_pairs_frames_across_a_gap():
    run, gap = scanner(3), np.full((1, 8), np.nan)
    a, b, rest = run(0, 30), run(0, 20), run(0, 70)
    # Each half of the frames, and of the pairs, keeps its members as the first two change places.
    orders = [np.vstack([a, gap, b, gap, rest]), np.vstack([b, gap, a, gap, rest])]
    others = [run(1), run(2)]
    one, other = (Identifier().fit([each, *others], range(3)) for each in orders)
    scores = np.vstack([model.decision_function(orders) for model in (one, other)])
    np.testing.assert_allclose(centred(scores), centred(scores[[0] * 4]), atol=1e-4)
    joined = one.decision_function([orders[0][~np.isnan(orders[0][:, 0])]])
    assert np.abs(centred(joined) - centred(scores[0])).max() > 1e-3


def test_likelihood_tells_people_apart_by_the_dependence_between_frames_alone():
    rng = np.random.default_rng(0)

    def run(person):
        noise = rng.normal(size=(600, 4))
        noise[:, person] = lfilter([1], [1, -0.8], noise[:, person])
        return noise

    model = Identifier().fit([run(person) for person in range(4)], range(4))
    right = {n: [model.predict_clips(run(p), n) == p for p in range(4)] for n in (1, 20)}
    assert np.mean(right[1]) < 0.35 and np.mean(right[20]) > 0.9


def test_likelihood_does_without_pairs_where_one_person_has_none():
    run = scanner(3)
    training = [run(person) for person in range(3)]
    training[0][::2] = np.nan
    model = Identifier().fit(training, range(3))
    assert list(model.chosen_) == ["own_weight"]
    assert model.score([run(person) for person in range(3)], range(3)) == 1


def test_fingerprints_are_correlations_of_correlations():
    run, upper = scanner(3), np.triu_indices(8, 1)
    training, test = [run(person) for person in range(3)], run(0, 40)
    model = Identifier("fingerprint").fit(training, list("abc"))
    edges = [np.corrcoef(each.T)[upper] for each in [test, *test.reshape(4, 10, 8), *training]]
    expected = np.corrcoef(edges)[:5, 5:]
    np.testing.assert_allclose(model.decision_function([test]), expected[:1], atol=1e-5)
    (clips,) = model.matcher_.clips(Stretches.of([test]), [10])
    np.testing.assert_allclose(clips, expected[1:], atol=1e-5)


def test_the_shrinkage_does_as_well_as_the_best_linear_one_for_new_runs():
    run, shared = scanner(8, 20, 0.15), np.random.default_rng(0).normal(size=(20, 20))
    training, test = ([run(person, 300) @ shared for person in range(8)] for _ in range(2))
    own, frames = np.array([np.corrcoef(each.T) for each in training]), zscore(test, axis=1)

    def accuracy(own_weight, identity_weight):
        rest = (1 - own_weight - identity_weight) * own.mean(0) + identity_weight * np.eye(20)
        scores = [multivariate_normal(cov=own_weight * each + rest).logpdf(frames) for each in own]
        return (np.argmax(scores, axis=0) == np.c_[:8]).mean()

    grid = [accuracy(a, b * (1 - a)) for a in (0.05, 0.2, 0.5, 0.9) for b in (0.003, 0.1, 1)]
    model = Identifier().fit(training, range(8))
    chosen = np.mean([model.predict_clips(each, 1) == n for n, each in enumerate(test)])
    assert chosen > max(grid) - 0.03 > np.median(grid)


@pytest.mark.parametrize("layers", ["regional", "paper"])
@pytest.mark.parametrize("name", ["cgcn", "cgcn-random", "convrnn"])
def test_each_network_learns_who_is_who(name, layers):
    run = scanner(4, 6, strength=1)
    settings = GroupSettings(identify_epochs=2, neighbours=3, clip_frames=20, cgcn_layers=layers)
    model = Identifier(name, settings).fit([run(person, 300) for person in range(4)], range(4))
    named = np.array([model.predict_clips(run(person, 200), 20) for person in range(4)])
    assert (named == np.c_[:4]).mean() > 0.7
    assert model.score([run(person) for person in range(4)], range(4)) == 1


def test_the_estimator_works_in_scikit_learn():
    run, names = scanner(4), np.tile(list("abcd"), 2)
    series = [run(person) for person in [0, 1, 2, 3] * 2]
    assert cross_val_score(Identifier(), series, names, cv=2).tolist() == [1, 1]
    series[0][:, 2] = np.nan
    model = clone(Identifier()).fit(series, names)
    assert model.regions_.sum() == 7
    assert len(model.predict_clips(series[1], 500)) == 0
    series[1][:, 3] = np.nan
    with pytest.raises(InputError, match="lacks columns 3"):
        model.predict(series)
    with pytest.raises(InputError, match="8 regions, but given 5"):
        model.predict([series[2][:, :5]])


def test_the_interval_is_wilsons_between_people_and_clips():
    alike = interval(np.full(10, 7), np.full(10, 10))
    np.testing.assert_allclose(alike, proportion_confint(70, 100, method="wilson"), atol=1e-6)
    all_or_none = interval(np.repeat([10, 0], [7, 3]), np.full(10, 10))
    np.testing.assert_allclose(all_or_none, proportion_confint(7, 10, method="wilson"), atol=1e-6)


def test_the_interval_covers_when_people_differ():
    rng = np.random.default_rng(0)
    draws = rng.binomial(50, rng.beta(3, 1, (400, 30)))
    bounds = np.array([interval(right, np.full(30, 50)) for right in draws])
    assert 0.92 < ((bounds[:, 0] < 0.75) & (bounds[:, 1] > 0.75)).mean() < 0.99


def sessions(run, person, *labels):
    """Scans from labels such as `2` or `2/1` (session, run)."""
    keys = [dict(zip(("ses", "run"), label.split("/"), strict=False)) for label in labels]
    return [scan(run(person), person, **each) for each in keys]


def test_who_trains_and_who_tests():
    run = scanner()
    scans = {
        "sub-0": sessions(run, 0, "10", "2/2", "2/1", "3"),
        "sub-1": sessions(run, 1, "2/10", "2/9"),
        "sub-2": sessions(run, 2, "2"),
        "sub-3": sessions(run, 3, "2", "3"),
        "sub-4": sessions(run, 4, "2", "3"),
    }
    scans["sub-4"][1].series[:] = scans["sub-4"][0].series
    table = divide_scans(scans, {"sub-5": "Moved."}).table().set_index("participant_id")
    assert table["included"].tolist() == [True, True, False, True, False, False]
    assert table.loc["sub-0", "training_scans"] == "sub-0_ses-2_run-1 sub-0_ses-2_run-2"
    assert table.loc["sub-0", "test_scans"] == "sub-0_ses-3 sub-0_ses-10"
    assert table.loc["sub-1", ["split", "test_scans"]].tolist() == ["runs", "sub-1_ses-2_run-10"]
    assert "one usable run" in table.loc["sub-2", "reason"]
    assert "same values as sub-4_ses-2" in table.loc["sub-4", "reason"]
    later = divide_scans(scans, {}, "ses-3")
    assert [each.training[0].name for each in later.people] == ["sub-0_ses-3", "sub-3_ses-3"]
    assert "session 3" in later.left_out["sub-1"]
    with pytest.raises(InputError, match="sessions are: 10, 2, 3"):
        divide_scans(scans, {}, "4")


def test_one_bad_scan_does_not_take_everyones_regions():
    run = scanner()
    scans = {f"sub-{n}": sessions(run, n, "1", "2") for n in range(4)}
    scans["sub-0"][1].series[:, 0] = np.nan
    scans["sub-1"][0].series[:, 2:] = np.nan
    repeats = divide_scans(scans, {})
    assert repeats.regions.tolist() == [False] + [True] * 7
    assert "has 2 regions" in repeats.left_out["sub-1"]


def test_default_lengths_end_where_half_of_the_people_have_a_clip():
    run = scanner()
    scans = {
        f"sub-{n}": [scan(run(n), n, ses="1"), scan(run(n, volumes), n, ses="2")]
        for n, volumes in enumerate([25, 40, 300])
    }
    repeats = divide_scans(scans, {})
    assert Trial.of(repeats).frames == [1, 2, 3, 5, 10, 20, 30, 40]
    with pytest.raises(InputError, match="has 300 volumes"):
        Trial.of(repeats, [301])


@pytest.mark.slow
def test_real_people_three_months_apart(shared):
    pack = np.load(shared / "data" / "cohorts" / "retest.npz")
    series = np.split(pack["series"], np.cumsum(pack["lengths"])[:-1])
    by_name = dict(zip(pack["scans"].tolist(), series, strict=True))
    people = sorted({name.split("_")[0] for name in by_name})
    model = Identifier().fit([by_name[f"{each}_ses-1"] for each in people], people)
    for frames, least in ((10, 0.9), (100, 0.98)):
        right = [model.predict_clips(by_name[f"{each}_ses-2"], frames) == each for each in people]
        assert np.mean(right) >= least
