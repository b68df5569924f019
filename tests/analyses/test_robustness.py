"""Each variant of --robustness, against the plain run that it stands for."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from bids_ecgcn.analyses import robustness
from bids_ecgcn.analyses.robustness import Variant
from bids_ecgcn.analyses.study import Analysis
from bids_ecgcn.analyses.study import Study as PredictionStudy
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.evaluation import folds
from bids_ecgcn.evaluation.folds import repeated_folds
from bids_ecgcn.evaluation.wording import gaps
from bids_ecgcn.models.registry import models_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.report.models import learning
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.schema import VariantKind
from tests.cohorts import inputs_of, planted
from tests.report.pages import ODD, Page, svg_texts
from tests.studies import Study, ids
from tests.trees import confounds, voxels

pytestmark = pytest.mark.slow

COUNT = 60
PLUS = ("--models", "ecgcn-plus-noec")


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    study, rng = Study(tmp_path_factory.mktemp("robustness"), cli), np.random.default_rng(0)
    series, labels = planted(COUNT, effect=0.25)
    for name, each in zip(ids(COUNT), series, strict=True):
        study.add(name, each, atlas="A")
        study.add(name, rng.normal(size=(len(each), 6)), atlas="Noise")
    return study.extract(atlas=("A", "Noise")).describe(
        group=np.where(labels, "MDD", "HC"),
        age=rng.uniform(20, 40, COUNT).round(1),
        sex=rng.choice(["F", "M"], COUNT),
        site=[ODD, "007", "b"] * (COUNT // 3),
        mean_fd=rng.uniform(0.05, 0.25, COUNT).round(3),
        score=labels + rng.normal(size=COUNT),
    )


@pytest.fixture(scope="module")
def variants(study):
    assert study.group(*PLUS, "--robustness") == 0
    return study.read("robustness").set_index(["variant", "metric"])


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("primary", ()),
        ("mean FD at most 0.2 mm", ("--include", "mean_fd <= 0.2")),
        ("with harmonisation", ("--harmonize", "site")),
        ("with covariates", ("--covariates", "age", "sex", "mean_fd")),
    ],
)
def test_a_variant_is_the_run_with_that_option(study, variants, variant, options):
    assert study.group(*PLUS, *options) == 0
    plain, figures = study.read("metrics").set_index("metric"), ["mean", "ci_low", "ci_high"]
    pd.testing.assert_frame_equal(variants.loc[variant, figures], plain[figures], atol=1e-5)
    assert not {"robustness.tsv", "power.tsv"} & {path.name for path in study.folder.iterdir()}


def test_each_of_a_few_sites_has_its_own_interval(study, variants):
    assert study.group(*PLUS, "--fold-column", "site") == 0
    sites = pd.read_table(study.tree.root / "participants.tsv", index_col=0, dtype=str)["site"]
    scores = study.read("predictions").set_index("participant_id")
    assert "leaving sites out" not in variants.index
    for site, own in scores.groupby(sites):
        found = variants.loc[f"leaving out site {site}", "auc"]
        assert found["mean"] == pytest.approx(roc_auc_score(own["truth"], own["score"]), abs=1e-5)
        if found["mean"] == 1:  # A bootstrap has no width then.
            assert 0.7 < found["ci_low"] < 0.9
            continue
        drawn = stats.bootstrap(
            [each for _, each in own["score"].groupby(own["truth"])],
            lambda controls, cases: np.greater.outer(cases, controls).mean(),
            n_resamples=500,
            method="percentile",
            rng=0,
        )
        assert found["ci_low"] == pytest.approx(drawn.confidence_interval.low, abs=0.2)


def test_five_sites_are_one_variant(new_study):
    study = new_study.extract(planted(44)[0])
    study.describe(group=["HC", "MDD"] * 22, site=(list("abcde") * 8 + list("abab")))
    assert study.group("--models", "pearson+ridge", "--robustness") == 0
    found = study.read("robustness").query("variant == 'leaving sites out' and metric == 'auc'")
    plain = study.verdict("--fold-column", "site")
    assert found["mean"].tolist() == [plain["auc"]]


def with_first_fold_thinned(study):
    fold = folds.thinned(study.folds[0], 0.5, study.target, study.inputs.groups)
    yield Variant(VariantKind.LEARNING_CURVE, "half", study.inputs, [fold])


@pytest.mark.parametrize("model", ["ecgcn-plus", "tangent+ridge", "ec+ridge"])
def test_the_learning_curve_sees_nothing_of_those_it_takes_out(model, monkeypatch):
    """With 140 people, folds share work that needs no labels. Group EC is transductive."""
    series, labels = planted(140, regions=5, volumes=40, effect=0.3)
    settings = GroupSettings(folds=4, repeats=1)
    monkeypatch.setattr(robustness, "PLANS", {"curve": with_first_fold_thinned})

    def analysed():
        table = pd.DataFrame(index=ids(140))
        atlases = inputs_of(series).cohort.atlases
        cohort = Cohort.from_arrays(atlases, table, np.arange(140))
        models = models_named([model])
        study = PredictionStudy.of(cohort, TwoGroups(labels), models, settings, Compute())
        found = robustness.Robustness.run(Analysis.run(study, 0), {}).table
        return study, found.query("metric == 'brier'")["mean"].tolist()

    study, (primary, half) = analysed()
    (fold,) = next(with_first_fold_thinned(study)).folds
    others = planted(140, regions=5, volumes=40, effect=5, seed=1)[0]
    for row in np.setdiff1d(study.folds[0].train, fold.train):
        series[row] = others[row]
    _, (changed_primary, changed_half) = analysed()
    assert changed_primary != pytest.approx(primary, abs=1e-3)
    assert changed_half == pytest.approx(half, abs=1e-5)


def test_each_atlas_and_part_of_the_cohort_has_its_own_figures(study, variants):
    auc = variants.xs("auc", level="metric")
    assert auc.at["atlas Noise alone", "mean"] < 0.7 < auc.at["atlas A alone", "mean"]
    moved = pd.read_table(study.tree.root / "participants.tsv")["mean_fd"]
    assert auc.at["mean FD at most 0.2 mm", "people"] == (moved <= 0.2).sum() < COUNT
    curve = auc[auc["kind"] == "learning curve"]
    assert curve["trained_on"].tolist() == pytest.approx([11, 22, 34], abs=1)
    assert curve["change"].tolist() == pytest.approx(
        list(curve["mean"] - auc["mean"].iloc[0]), abs=1e-6
    )


def test_a_number_gets_the_opposite_variants_and_a_page(study):
    options = ("--outcome", "score", "--covariates", "age", "--fold-column", "site", "--robustness")
    arguments = (
        study.tree.root,
        study.tree.out,
        "group",
        "--nprocs",
        1,
        "--folds",
        3,
        "--overwrite",
    )
    assert study.cli(*arguments, "--models", "pearson+ridge", "--repeats", 1, *options) == 0
    page = Page(study.tree.out / "group_main.html")
    names = [row["Variant"] for row in page.rows("variants")]
    assert names[0] == "primary" and {"without covariates", "sites mixed"} < {*names}
    assert "No variant for matching. A number has no groups" in page.text("robustness")
    assert {ODD, "007"} < {row["Subgroup"] for row in page.rows("by-subgroup")}
    assert page.find("odd") is None
    assert "site 007 (20)" in svg_texts(study.folder / "figures/subgroups.svg")


def test_another_denoising_strategy_is_the_run_with_it(new_study):
    tree, count = new_study.tree, 24
    for n, person in enumerate(ids(count)):
        own = confounds(seed=n)
        shared = (1 + n % 2) * own["global_signal"].to_numpy("f4")  # Only +gsr removes the effect
        tree.add(f"{person}_task-rest", voxels(seed=n) + 10 * shared, own)
    study = new_study.extract(denoise=["basic", "basic+gsr"]).describe(group=["HC", "MDD"] * 12)
    assert study.group("--models", "pearson+ridge", "--robustness") == 0
    auc = study.read("robustness").query("metric == 'auc'").set_index("variant")["mean"]
    assert auc["denoising basic+gsr"] == study.verdict("--denoise", "basic+gsr")["auc"]
    assert auc["denoising basic+gsr"] < auc["primary"] and "denoising basic" not in auc


@pytest.mark.parametrize("groups", [2, 3])
def test_matching_removes_the_differences(groups):
    rng = np.random.default_rng(0)
    labels = rng.integers(groups, size=400)
    known = pd.DataFrame(
        {
            "age": rng.normal(30 + 4 * (labels == 1), 6),
            "sex": np.where(rng.random(400) < 0.3 + 0.3 * (labels == 1), "M", "F"),
            "mean_fd": rng.lognormal(-2 + 0.3 * (labels == 0), 0.5),
        }
    )
    known.loc[:9, "age"] = np.nan
    kept, left = folds.matched(SeveralGroups(labels, names=tuple("abc"[:groups])), known)
    assert kept.sum() > 100 and not kept[:10].any() and left < 0.1
    assert (pd.crosstab(known["sex"][kept], labels[kept]).nunique(axis=1) == 1).all()
    for name in ("age", "mean_fd"):
        by_group = [each for _, each in known[name][kept].groupby(labels[kept])]
        assert stats.f_oneway(*by_group).pvalue > 0.3


def test_groups_that_do_not_overlap_match_nobody():
    labels = np.arange(20) % 2
    assert not folds.matched(TwoGroups(labels), pd.DataFrame({"age": 20.0 + 40 * labels}))[0].any()


@given(st.integers(0, 100), st.booleans())
def test_smaller_training_sets_are_nested_and_keep_families_whole(seed, numeric):
    rng = np.random.default_rng(seed)
    families = rng.integers(50, size=80)
    target = Number(rng.normal(size=80)) if numeric else TwoGroups(np.arange(80) % 2)
    fold = repeated_folds(target, families, 3, 1, seed)[0]
    less, more = (folds.thinned(fold, share, target, families).train for share in (0.25, 0.75))
    assert set(less) < set(more) < set(fold.train)
    assert set(families[less]).isdisjoint(families[np.setdiff1d(fold.train, less)])


def test_a_gap_between_two_subgroups_is_one_sentence():
    rows = {"value": ["M", "F"], "mean": [0.78, 0.59], "ci_low": [0.7, 0.45], "ci_high": [0.8, 0.7]}
    rows |= {"metric": "auc"}
    table = pd.DataFrame(rows).assign(column="sex", others=[0.59, 0.78], p_gap=0.02, clear_gap=True)
    (sentence,) = gaps(table, TwoGroups)
    assert (
        "0.59 (0.45 to 0.70) in \u201cF\u201d, against 0.78 (0.70 to 0.80) in \u201cM" in sentence
    )
    assert gaps(table.assign(clear_gap=False), TwoGroups) == []


def test_a_model_at_chance_is_promised_nothing_of_a_larger_sample():
    curve = pd.DataFrame(
        {"trained_on": [50], "change": -0.05, "change_low": -0.09, "change_high": -0.01}
    )
    at_chance, working = (pd.Series({"trained_on": 100, "ci_low": low}) for low in (0.45, 0.6))
    assert "cannot say" in learning(curve, at_chance, TwoGroups, "people")
    assert "on 100 people in place of 50" in learning(curve, working, TwoGroups, "people")
    assert "+0.05 (0.01 to 0.09), so the model was still" in learning(
        curve, working, TwoGroups, "people"
    )
