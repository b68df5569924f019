"""What the models used and what differs, against plain regressions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_ecgcn import GroupSettings, cross_validate
from bids_ecgcn.analyses.connections import corrected_tests
from bids_ecgcn.api.messages import AnalysisWarning
from bids_ecgcn.core.data import Block
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.evaluation.explanation import ActivationPattern, TrainingScores, halves
from bids_ecgcn.models.base import Fit
from tests.cohorts import SOURCE, TARGET, people, planted

PAIR = [str(SOURCE), str(TARGET)]


def tables(series, labels, table=None, model="ecgcn-plus", target=None, **settings):
    settings = GroupSettings(models=[model], folds=4, repeats=1, nprocs=1, **settings)
    return cross_validate(series, labels, table, target=target, settings=settings).tables


def marked(table, columns=("source", "target")):
    return table.loc[table["discriminant"], list(columns)].to_numpy().tolist()


def residuals(values, covariates):
    known = np.column_stack([np.ones(len(values)), covariates])
    return values - known @ np.linalg.lstsq(known, values)[0]


def test_a_pattern_is_a_partial_correlation_among_the_training_subjects():
    rng = np.random.default_rng(0)
    age, own = rng.normal(size=(2, 400))
    values = rng.normal(size=(400, 3)) + np.column_stack([own, age, -own])
    scores, train = own + age, np.arange(300)
    expected = [
        stats.pearsonr(*residuals(np.column_stack([each, scores])[train], age[train]).T).statistic
        for each in values.T
    ]
    scores[300:] = 1e6  # Held-out people play no part
    nuisance = Design.of(own, pd.DataFrame({"age": age})).nuisance
    found = TrainingScores.of([train], [Fit(scores)], nuisance).patterns(values)
    assert found[0, 0] == pytest.approx(expected, abs=0.005)


def test_another_view_needs_a_clear_lead_and_a_wide_effect_still_stands_out():
    pattern = ActivationPattern.of(np.array([[[0.2, 0.1]], [[-0.4, -0.6]]]), subjects=100)
    assert pattern.views.tolist() == [0, 1] and pattern.values.tolist() == [0.2, -0.6]
    sizes = np.append(np.linspace(0.01, 0.1, 18), np.full(10, -0.8))
    assert (
        ActivationPattern.of(sizes[None, None], 100).stands_out(1.5).tolist()
        == [False] * 18 + [True] * 10
    )


def test_picked_features_are_corrected_for_all_and_must_keep_their_sign():
    labels = np.arange(60) % 2
    values = np.random.default_rng(0).normal(size=(60, 50))
    values[:, :2] += 1.5 * labels[:, None]
    pattern = ActivationPattern(np.append([1, -1], np.ones(48))[None], np.zeros(50, int))
    found = corrected_tests([Block("ec", values)], pattern, np.arange(50) < 2, Design.of(labels))
    welch = stats.ttest_ind(values[1::2, 0], values[::2, 0], equal_var=False)
    assert found["t"][0] == pytest.approx(welch.statistic)
    assert np.log(found["q"][0]) == pytest.approx(np.log(50 * welch.pvalue), abs=0.5)
    assert found["q"][1] == 1 and found["q"][2:].isna().all()


def test_halves_share_no_family_and_a_tiny_cohort_has_none():
    families, target = np.arange(60) // 2, TwoGroups(np.arange(60) // 2 % 2)
    one, other = halves(target, families, 1, 0)
    assert len(one.train) + len(other.train) == 60
    assert not {*families[one.train]} & {*families[other.train]}
    assert halves(target[np.arange(16)], families[:16], 1, 0) == []


@pytest.mark.parametrize("model", ["ecgcn-plus", "tangent+ridge"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_planted_pair_is_listed_once_with_its_sign(model, sign):
    found = tables(*planted(48, effect=0.6 * sign), people(48), model)
    edges, top = found["relevance"], found["relevance"].iloc[0]
    assert len(edges) == 28 and edges["pattern"].abs().is_monotonic_decreasing
    assert marked(edges)[0] == PAIR and len(marked(edges)) <= 2
    assert sign * top["pattern"] > 0.8 and sign * top["group_difference"] > 0.2
    assert found["relevance_agreement"].loc[0, "correlation"] > 0.2


def test_only_the_papers_rule_marks_noise():
    study = (*planted(40, regions=12, effect=0), None, "pearson+ridge")
    tested, paper = (tables(*study, discriminant_rule=rule) for rule in ("tested", "paper"))
    assert not marked(tested["relevance"]) and marked(paper["relevance"])
    assert paper["relevance"]["relevance"].is_monotonic_decreasing
    assert abs(tested["relevance_agreement"].loc[0, "correlation"]) < 0.3


def test_a_number_and_several_groups_are_explained_and_tested():
    series, _ = planted(60, effect=0)
    levels = np.arange(60) % 3
    for each, level in zip(series, levels, strict=True):
        each[:, TARGET] -= 0.8 * (level == 2) * each[:, SOURCE]
    number = tables(series, levels + np.linspace(0, 0.5, 60), target="number")
    groups = tables(series, np.array(list("abc"))[levels], target="classes")
    for found in (number, groups):
        assert marked(found["relevance"])[0] == PAIR and found["relevance"].loc[0, "pattern"] < 0
        assert found["edges"].loc[0, ["source", "target"]].tolist() == PAIR
    assert groups["relevance"].loc[0, "pattern_group"] == "c"


def test_regions_further_atlases_and_own_measures_are_accounted_for():
    (first, labels), (second, _) = planted(48, effect=0), planted(48, effect=0, seed=1)
    for n in np.flatnonzero(labels):
        first[n][:, 3] *= 1.6
        second[n][:, 5] += second[n][:, 6]
    noise = np.random.default_rng(2).normal(size=48)
    scans = pd.DataFrame({"A": first, "B": second, "idle": noise})
    found = tables(scans, labels, features=["idle"])
    assert not marked(found["relevance"]) and not marked(found["relevance_features"], ["feature"])
    assert marked(found["relevance_atlases"], ["atlas", "source", "target"])[0] == ["B", "5", "6"]
    regions = marked(found["relevance_regions"], ["atlas", "region", "measure"])
    assert ["A", "3", "amplitude"] in regions
    shares = found["relevance_shares"].groupby(["atlas", "describes"], dropna=False)["share"].sum()
    assert shares.sum() == pytest.approx(1)
    assert shares["B", "connections"] > 0.1 and shares["A", "regions"] > 0.05


@pytest.mark.parametrize("asked", [{}, {"covariates": ["age"]}, {"harmonize": "site"}])
def test_a_site_that_holds_most_cases_makes_no_finding(asked):
    series, site = planted(80, effect=0.8)
    labels = np.where(np.arange(80) % 4 == 0, 1 - site, site)
    table = people(80).assign(site=site)
    found = tables(series, labels, table, "pearson+ridge", **asked)
    edge, used = (
        found[name].set_index(["source", "target"]).loc[tuple(PAIR)]
        for name in ("edges", "relevance")
    )
    z = np.arctanh([np.corrcoef(each[:, SOURCE], each[:, TARGET])[0, 1] for each in series])
    given = [site, table["age"], table["sex"] == "F"]
    left = residuals(np.column_stack([labels, z]), np.column_stack(given).astype(float))
    assert edge["effect"] == pytest.approx(stats.linregress(*left.T).slope, abs=1e-5)
    assert edge["q"] > 0.05 and not used["discriminant"]
    assert (used["group_difference"] > 0.2) == ("harmonize" not in asked)


def test_nothing_is_tested_where_the_site_is_the_diagnosis():
    series, labels = planted(24)
    with pytest.warns(AnalysisWarning, match="does not use site"):
        found = tables(series, labels, people(24).assign(site=np.where(labels, "A", "B")))
    assert found["edges"].empty and found["networks"].empty and not marked(found["relevance"])


def test_every_measure_is_compared_given_the_length_of_the_scans():
    series, long = planted(60)
    series = [each if whole else each[:80] for each, whole in zip(series, long, strict=True)]
    labels = np.where(np.arange(60) % 5 == 0, 1 - long, long)
    edges = tables(series, labels)["edges"].set_index(["source", "target", "measure"])
    # The planted connection follows the length alone, which the labels mostly share.
    assert edges.loc[(*PAIR, "pearson"), "p"] > 0.05 and edges.loc[(*PAIR, "ec"), "p"] > 0.05
