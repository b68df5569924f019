"""Numbers, several groups, labels that vary within a person, and the user's own measures."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression

from bids_ecgcn.core.target import Number, SeveralGroups, correlate
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.registry import model_named
from tests.cohorts import inputs_of
from tests.studies import Study, brains, ids

STRENGTH = np.random.default_rng(0).permutation(np.linspace(-1, 1, 48))
SEVERITY = 50 + 10 * STRENGTH
STAGE = pd.qcut(STRENGTH, 3, labels=False)
TARGETS = {"number": Number(SEVERITY), "groups": SeveralGroups(STAGE, names=tuple("abc"))}
STEADY = {"epochs": 10, "dropout": 0}  # Dropout draws for held-out rows too
MODELS = [
    "ecgcn-plus",
    "ecgcn",
    "tangent+ridge",
    "pearson+lasso+ridge",
    "pearson+mlp",
    "demographics",
]


def graded():
    series = brains(48, 150, 8)
    for each, strength in zip(series, STRENGTH, strict=True):
        each[:, 4] += strength * each[:, 1]
    return series


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    rng = np.random.default_rng(1)
    return (
        Study(tmp_path_factory.mktemp("targets"), cli)
        .extract(graded())
        .describe(
            severity=SEVERITY,
            stage=np.array(["mild", "moderate", "severe"])[STAGE],
            age=rng.uniform(20, 60, 48),
            site=rng.choice(["north", "south"], 48),
            thickness=STRENGTH + 0.05 * rng.normal(size=48),
            noise=rng.normal(size=48),
        )
    )


@given(st.integers(0, 999))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, scores = rng.normal(size=(2, 12))
    r2, mae = sk.r2_score(truth, scores), sk.mean_absolute_error(truth, scores)
    expected = {"r": stats.pearsonr(truth, scores)[0], "r2": r2, "mae": mae}
    assert Number(truth).metrics(scores) == pytest.approx(expected)
    truth, scores = rng.permutation(np.arange(13) % 3), rng.dirichlet([1, 1, 1], 13)
    assert SeveralGroups(truth, names=tuple("abc")).metrics(scores) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, scores.argmax(axis=1)),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, scores.argmax(axis=1)),
            "auc": sk.roc_auc_score(truth, scores, multi_class="ovr"),
            "brier": sk.brier_score_loss(truth, scores),
        }
    )


@given(st.integers(0, 999))
def test_correlation_skips_what_is_missing(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((20, 4)) < 0.15, np.nan, rng.normal(size=(20, 4)))
    expected = pd.DataFrame(values[:, 1:]).corrwith(pd.Series(values[:, 0]))
    np.testing.assert_allclose(correlate(values[:, 1:], values[:, 0]), expected, atol=1e-9)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_held_out_outcomes_move_no_score(name, kind):
    target, inputs = TARGETS[kind], inputs_of(graded(), epochs=20, inner_folds=2)
    folds = repeated_folds(target, np.arange(48), 2, 1, seed=0)
    changed = target.values.copy()
    changed[folds[0].test] = np.roll(changed[folds[0].test], 1)
    before, after = (
        evaluate(name, model_named(name), inputs, folds, each).fits
        for each in (target, type(target)(changed, names=target.names))
    )
    np.testing.assert_array_equal(before[0].scores, after[0].scores)
    assert not np.array_equal(before[1].scores, after[1].scores)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("name", [name for name in MODELS if not model_named(name).transductive])
def test_a_fitted_model_scores_new_people_as_held_out_ones(name, kind):
    series, train = graded(), np.arange(40)
    everyone, split = inputs_of(series, **STEADY), Split(train, TARGETS[kind][train], 0)
    table, model = everyone.cohort.phenotypes, model_named(name)
    fitted = model.fit(inputs_of(series[:40], table[:40], **STEADY), split)
    np.testing.assert_allclose(
        fitted.predict(inputs_of(series[40:], table[40:])),
        model.fit_many(everyone, [split])[0].scores[40:],
        atol=0.02,
    )


@pytest.mark.parametrize("name", ["pearson+ridge", "pearson+mlp"])
def test_relevance_among_several_groups_is_the_likeliest_groups_gradient(name):
    inputs, model = inputs_of(graded(), epochs=8), model_named(name)
    split = Split(np.arange(40), TARGETS["groups"][np.arange(40)], 0)
    (fit,) = model.fit_many(inputs, [split])
    edge, values = fit.explanation.strongest[0, 0], inputs.block("pearson").values
    values.setflags(write=True)
    values[40, edge] += 1e-3
    change = model.fit_many(inputs, [split])[0].scores[40].max() - fit.scores[40].max()
    expected = change / 1e-3 * values[:40, edge].std()
    assert fit.explanation.held_out[0, 0] == pytest.approx(expected, rel=0.05)


def test_cpm_is_the_published_protocol():
    inputs, train = inputs_of(graded()), np.arange(40)
    (fit,) = model_named("cpm").fit_many(inputs, [Split(train, TARGETS["number"][train], 0)])
    edges = inputs.block("pearson").values.astype(float)
    r, p = np.transpose([stats.pearsonr(edge[train], SEVERITY[train]) for edge in edges.T])
    sums = np.column_stack([edges[:, (p < 0.01) & (sign * r > 0)].sum(axis=1) for sign in (1, -1)])
    expected = LinearRegression().fit(sums[train], SEVERITY[train]).predict(sums)
    np.testing.assert_allclose(fit.scores, expected, atol=1e-3)


def test_a_number_from_the_command_line(study):
    models = ["tangent+ridge", "ecgcn", "cpm"]
    assert study.group("--outcome", "severity", "--permutations", 3, "--models", *models) == 0
    predictions, metrics = study.read("predictions"), study.read("metrics")
    own = predictions.query("model == 'tangent+ridge'").sort_values("participant_id")
    np.testing.assert_allclose(own["truth"], SEVERITY, rtol=1e-6)
    assert np.abs(own["score"] - own["truth"]).mean() < 2.5
    assert metrics["metric"].tolist() == ["r", "r2", "mae"] * 3
    assert metrics["pooled"][0] == pytest.approx(own["truth"].corr(own["score"]), abs=1e-5)
    assert study.read("verdicts")["verdict"].tolist() == ["shown"] * 3
    assert study.read("relevance").loc[0, ["source", "target"]].tolist().count("r4") == 1
    assert study.read("permutations")["r"].max() > 0.9


def test_an_outcome_is_not_its_own_phenotype(study):
    assert study.verdict("--outcome", "Age")["verdict"] == "not shown"
    resolved = study.record()["Resolved"]
    assert (resolved["Phenotypes"], resolved["Confounds"]) == ([], ["site"])


def test_several_groups_from_the_command_line(study):
    classes = ["severe", "mild", "moderate"]
    args = ["--label-column", "stage", "--classes", *classes, "--not-confounds", "severity"]
    assert study.group(*args, "--models", "tangent+ridge", "ecgcn") == 0
    rows = study.read("predictions")
    shares = rows[[f"score_{name}" for name in classes]]
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-5)
    assert (shares.idxmax(axis=1) == "score_" + rows["predicted"]).all()
    assert (rows["predicted"] == rows["truth"]).mean() > 0.6
    assert study.read("verdicts")["verdict"].tolist() == ["shown"] * 2
    assert study.read("demographics").loc[0, "mild_n"] == 16


def test_connectivity_is_weighed_against_the_users_measures(study, tmp_path):
    idle = study.verdict("--outcome", "severity", "--features", "noise")
    assert idle["beats_features"] and study.read("relevance")["discriminant"].any()
    telling = study.verdict("--outcome", "severity", "--features", "thickness", "noise")
    assert telling["r"] > idle["r"] and not telling["beats_features"]
    assert not study.read("relevance")["discriminant"].any()

    table = pd.read_csv(study.tree.root / "participants.tsv", sep="\t")
    table[["participant_id", "thickness", "noise"]][::-1].to_csv(tmp_path / "own.csv", index=False)
    from_file = study.verdict("--outcome", "severity", "--features", tmp_path / "own.csv")
    assert from_file["r"] == pytest.approx(telling["r"], abs=1e-5)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--outcome severity --models pearson+svm", "pearson+svm cannot predict a number"),
        ("--label-column site --case north --models cpm", "cpm cannot predict two groups"),
        ("--outcome stage", "takes a column of numbers"),
        ("--outcome severity --case mild", "do not apply"),
        ("--label-column stage --classes mild severe", "three or more"),
        ("--label-column stage", "three or more with --classes"),
        ("--outcome severity --folds 20 --models cpm", "use --folds 16"),
        ("--outcome severity --features severity", "would hand held-out"),
        ("--outcome severity --features stage", "--features takes numbers"),
        ("--outcome severity --features noise --models cpm", "cpm cannot take --features"),
        ("--outcome severity --features absent.tsv", "absent.tsv is not a file"),
        ("--outcome severity --models features+ridge", "give those too"),
    ],
)
def test_what_cannot_work_is_refused_by_name(study, capsys, args, cause):
    assert study.group(*args.split()) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_label_within_a_person(new_study):
    for state, seed in (("open", 0), ("closed", 1)):
        for name, series in zip(ids(20), brains(20, 150, 8, seed, individual=0.3), strict=True):
            series[:, 4] += (state == "closed") * series[:, 1]
            series = brains(1, 150, 8, seed=5)[0] if name == "sub-019" else series
            new_study.add(f"{name}_ses-{state}", series)
    study = new_study.extract()
    (study.tree.root / "participants.tsv").write_text("\n".join(["participant_id", *ids(21)]))
    verdict = study.verdict("--label-column", "session", "--case", "closed", "--permutations", 19)
    reasons = study.read("cohort").set_index("participant_id")["reason"]
    assert reasons["sub-020"] == "no participant outputs"
    assert (verdict["verdict"], verdict["p_permutation"]) == ("shown", 0.05)
    rows = study.read("predictions")
    assert len(rows) == 38 and (rows.groupby("participant_id")["fold"].nunique() == 1).all()
    assert (rows["truth"] == (rows["session_id"] == "ses-closed")).all()
    copied = study.read("cohort").dropna(subset="identical_to")
    assert copied["participant_id"].tolist() == ["sub-019"] * 2 and not copied["included"].any()
