import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from nilearn.mass_univariate import permuted_ols
from scipy import sparse, stats
from statsmodels.stats.multitest import multipletests

from bids_ecgcn.connectivity.correlation import fisher_z
from bids_ecgcn.core.data import Edges
from bids_ecgcn.evaluation import edge_tests
from bids_ecgcn.evaluation.edge_model import Design, indicators, winsorised
from bids_ecgcn.evaluation.edge_tests import find_differences
from bids_ecgcn.parallel.compute import Compute
from tests.cohorts import planted
from tests.report.pages import Page

SMALL, LARGE = Edges(5, directed=False), Edges(30, directed=False)


def noise(subjects, edges=SMALL, seed=0):
    return np.random.default_rng(seed).normal(size=(subjects, len(edges.cells[0])))


def covariates(subjects):
    rng = np.random.default_rng(99)
    return pd.DataFrame(
        {"site": rng.choice(list("abc"), subjects), "age": rng.uniform(8, 60, subjects)}
    )


def touching(edges, region):
    return np.any(np.equal(edges.cells, region), axis=0)


def places(tests, rows=slice(None)):
    return list(zip(tests.sources[rows].tolist(), tests.targets[rows].tolist(), strict=True))


@pytest.mark.parametrize("target", [np.arange(50) % 2, np.arange(50.0) ** 2])
def test_each_edge_is_statsmodels_fit_to_those_who_have_it(target):
    values, table = 3 + noise(50), covariates(50)
    values[np.ix_([1, 3, 5, 7], touching(SMALL, 0))] = np.nan
    values[np.ix_(table.site == "b", touching(SMALL, 2))] = np.nan
    found = find_differences(values, SMALL, Design.of(target, table)).edges
    for edge, column in enumerate(values.T):
        model = smf.ols("y ~ x + site + age", table.assign(y=column, x=target).dropna())
        assert found.effect[edge] == pytest.approx(model.fit().params["x"])
        assert found.t[edge] == pytest.approx(model.fit().tvalues["x"])
        assert found.robust_t[edge] == pytest.approx(model.fit(cov_type="HC2").tvalues["x"])
    assert found.q == pytest.approx(multipletests(found.p, method="fdr_bh")[1])


def test_three_groups_get_an_f_test():
    groups, table = np.repeat(["x", "y", "z"], [15, 20, 25]), covariates(60)
    values = noise(60) + np.repeat([0, -0.5, 0.5], [15, 20, 25])[:, None]
    found = find_differences(values, SMALL, Design.of(indicators(groups), table)).edges
    names = ["group[T.y]", "group[T.z]"]
    for edge, column in enumerate(values.T):
        model = smf.ols("y ~ group + site + age", table.assign(y=column, group=groups))
        assert found.coefficients[edge] == pytest.approx(model.fit().params[names].to_numpy())
        assert found.effect[edge] == pytest.approx(np.ptp([0, *model.fit().params[names]]))
        assert found.t[edge] ** 2 == pytest.approx(model.fit().f_test(names).fvalue)
        robust = model.fit(cov_type="HC2").f_test(names)
        assert found.robust_t[edge] ** 2 == pytest.approx(robust.fvalue)


def test_t_and_family_wise_p_agree_with_nilearn():
    labels, age = np.arange(200) % 2, covariates(200)[["age"]]
    values = noise(200, LARGE)
    values[:, :40] += np.outer(labels, np.linspace(0.3, 0.8, 40))
    found = find_differences(values, LARGE, Design.of(labels, age), permutations=2000).edges
    peer = permuted_ols(labels[:, None] * 1.0, values, age.to_numpy(), n_perm=2000, random_state=0)
    assert found.t == pytest.approx(peer["t"][0])
    assert found.p_fwe == pytest.approx(10 ** -peer["logp_max_t"][0], abs=0.08)


def test_p_is_welchs_when_a_small_group_is_noisier():
    labels = np.arange(50) < 10
    values = noise(50, LARGE) * np.where(labels, 4, 1)[:, None]
    found = find_differences(values, LARGE, Design.of(labels)).edges
    welch = stats.ttest_ind(values[labels], values[~labels], equal_var=False)
    assert found.robust_t == pytest.approx(welch.statistic)
    assert found.p == pytest.approx(2 * stats.t.sf(abs(welch.statistic), 9.3), abs=0.002)


@pytest.mark.parametrize("person_as_covariate", [False, True])
def test_two_rows_of_each_person_give_the_paired_test(person_as_covariate):
    people, labels = np.repeat(np.arange(15), 2), np.arange(30) % 2
    values = noise(30, LARGE) + 3 * noise(15, LARGE, 1)[people]
    values[:, 0] += 3 * labels
    table = pd.DataFrame({"person": people.astype(str)}) if person_as_covariate else None
    found = find_differences(values, LARGE, Design.of(labels, table, people)).edges
    paired = stats.ttest_rel(values[1::2], values[::2])
    assert found.robust_t == pytest.approx(paired.statistic)
    assert found.p == pytest.approx(paired.pvalue, abs=0.005)
    assert np.flatnonzero(found.p_fwe < 0.05).tolist() == [0]
    assert np.allclose(found.t, paired.statistic) == person_as_covariate


def test_repeating_every_row_adds_no_evidence():
    values, labels, rows = noise(20), np.arange(20) % 2, np.repeat(np.arange(20), 3)
    once = find_differences(values, SMALL, Design.of(labels)).edges
    thrice = find_differences(values[rows], SMALL, Design.of(labels[rows], None, rows)).edges
    assert thrice.p == pytest.approx(once.p, rel=0.01)
    assert thrice.p_fwe == pytest.approx(once.p_fwe, abs=0.02)


def noisy_few(rng):
    labels = np.arange(60) < 12
    return noise(60, LARGE, rng) * np.where(labels, 3, 1)[:, None], Design.of(labels)


def three_unequal_groups(rng):
    groups = np.repeat([0, 1, 2], [12, 20, 40])
    return noise(72, LARGE, rng) * (3 - groups[:, None]), Design.of(indicators(groups))


def unequal_families(rng):
    families = np.repeat(np.arange(30), [1, 2, 5] * 10)
    values = noise(80, LARGE, rng) + 2 * noise(30, LARGE, rng)[families]
    return values, Design.of(families % 2, None, families)


def cases_lack_a_strong_region(rng):
    values = noise(60, LARGE, rng) + 10 * touching(LARGE, 0)
    values[np.ix_(range(15), touching(LARGE, 0))] = np.nan
    return values, Design.of(np.arange(60) < 30)


def site_goes_with_label(rng):
    site = np.arange(80) < 30
    values = noise(80, LARGE, rng) * np.where(site, 3, 1)[:, None] + 5 * site[:, None]
    return values, Design.of(site ^ (np.arange(80) % 4 == 0), pd.DataFrame({"site": site}))


def skewed_outcome(rng):
    return rng.gamma(2, size=(60, LARGE.count)), Design.of(rng.lognormal(sigma=1.5, size=60))


def heavy_tailed_outcome(rng):
    outcome = rng.standard_cauchy(60)
    return noise(60, LARGE, rng) * np.log(3 + outcome**2)[:, None], Design.of(outcome)


def few_pairs(rng):
    people = np.repeat(np.arange(10), 2)
    values = noise(20, LARGE, rng) + 2 * noise(10, LARGE, rng)[people]
    return values, Design.of(np.arange(20) % 2, None, people)


@pytest.mark.parametrize(
    "study",
    [
        skewed_outcome,
        heavy_tailed_outcome,
        few_pairs,
        noisy_few,
        three_unequal_groups,
        unequal_families,
        cases_lack_a_strong_region,
        site_goes_with_label,
    ],
)
def test_null_studies_seldom_find_anything(study):
    rng, networks, least = np.random.default_rng(0), np.repeat(list("abc"), [2, 8, 20]), []
    for _ in range(60):
        values, design = study(rng)
        found = find_differences(values, LARGE, design, networks, permutations=99)
        families = found.edges.q, found.edges.p_fwe, found.networks.p_fwe, found.mean.p
        components = [each.p_fwe for each in found.components]
        least.append([min(each, default=1) for each in (*families, components)])
    assert np.all(np.sum(np.less_equal(least, 0.05), axis=0) <= stats.binom.isf(0.002, 60, 0.05))


def test_weak_connected_edges_make_a_component():
    labels, star = np.arange(100) % 2, touching(LARGE, 7)
    values = noise(100, LARGE) + 0.6 * np.outer(labels, star)
    found = find_differences(values, LARGE, Design.of(labels))
    first, *others = found.components
    assert first.p_fwe < 0.01
    assert star[first.rows].sum() > np.sum(found.edges.p_fwe < 0.05) + 5
    assert all(each.p_fwe > 0.05 for each in others)


@pytest.mark.parametrize("study", [few_pairs, noisy_few, three_unequal_groups])
def test_the_components_hold_the_edges_with_p_under_the_stated_level(study):
    values, design = study(np.random.default_rng(0))
    values += np.outer(design.tested[:, 0], np.linspace(0, 4, LARGE.count))
    found = find_differences(values, LARGE, design, permutations=9)
    joined = np.concat([each.rows for each in found.components])
    assert sorted(joined) == np.flatnonzero(found.edges.p < 0.005).tolist()


@pytest.mark.parametrize(("tested", "families"), [(1, 12), (1, 100), (2, 20)])
def test_flips_pass_as_often_as_the_level_says(tested, families):
    scores = np.linalg.qr(np.random.default_rng(0).normal(size=(200, families, tested))).Q.T
    statistics = np.sum((edge_tests.draw_signs(2000, families, 0) @ scores) ** 2, axis=0)
    passing = statistics > edge_tests.critical_values(scores, 0.005)
    assert passing.mean() == pytest.approx(0.005, rel=0.15)


def test_an_extreme_outcome_is_tested_as_the_nearest_other():
    outcome = np.random.default_rng(1).uniform(1, 3, 60)
    values = noise(60) + 3 * np.outer(outcome, np.arange(10) == 4)
    outcome[[7, 9]] = 250, -40
    found = find_differences(values, SMALL, Design.of(outcome)).edges
    pulled_in = np.asarray(stats.mstats.winsorize(outcome, (0.02, 0.02)))
    assert found.effect[4] == pytest.approx(stats.linregress(pulled_in, values[:, 4]).slope)
    assert np.flatnonzero(found.p_fwe < 0.05).tolist() == [4]


def test_an_extreme_covariate_gives_the_tests_of_everyone_else():
    table = covariates(60)[["age"]]
    outcome = table.age.to_numpy() + np.random.default_rng(1).normal(0, 5, 60)
    values = noise(60) + table.to_numpy() / 5
    table.loc[0, "age"] = 9999
    found = find_differences(values, SMALL, Design.of(outcome, table)).edges
    others = find_differences(values[1:], SMALL, Design.of(outcome[1:], table[1:])).edges
    assert found.effect == pytest.approx(others.effect)
    assert found.p == pytest.approx(others.p, abs=0.005)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(100.0) < 2,
        np.full(20, np.nan),
        stats.norm.ppf(np.linspace(1e-5, 1 - 1e-5, 5000)),
        np.r_[np.linspace(8, 12, 80), np.linspace(40, 60, 20)],
    ],
    ids=["a rare group", "nothing known", "a large normal sample", "children and adults"],
)
def test_ordinary_numbers_are_not_winsorised(values):
    np.testing.assert_array_equal(winsorised(values.astype(float)), values)


def test_an_extreme_outcome_is_named_in_the_log_and_on_the_page(new_study, cli, capsys):
    series, labels = planted(40)
    crp = (1 + labels + np.random.default_rng(0).uniform(size=40)).round(2)
    second = crp.max()
    crp[np.flatnonzero((labels == 1) & (crp < second))[0]] = 250
    study = new_study.extract(series).describe(crp=crp)
    options = "--outcome", "crp", "--models", "pearson+ridge", "--folds", 2, "--repeats", 1
    assert cli(study.tree.root, study.tree.out, "group", "--nprocs", 1, *options) == 0
    named = f"crp has 1 extreme value: 250 in sub-{crp.argmax():03} (tested as {second:g})"
    assert named in capsys.readouterr().err
    assert named in Page(study.tree.out / "group_main.html").text("extremes")
    surest = study.read("edges").iloc[0]
    assert (surest["source"], surest["target"]) == ("r1", "r4")
    assert surest["q"] < 0.05


@given(st.integers(0, 1000))
def test_the_largest_components_are_those_of_a_plain_search(seed):
    edges = Edges(9, directed=True)
    passing = np.random.default_rng(seed).random((5, 72)) < 0.05
    expected = []
    for row in passing:
        matrix = edges.matrices(row.astype(int))
        reach = np.linalg.matrix_power(np.eye(9) + matrix + matrix.T, 9) > 0
        expected.append(max(matrix[np.ix_(nodes, nodes)].sum() for nodes in reach))
    found = edge_tests.largest_components(sparse.csr_array(passing), *edges.cells)
    assert found.tolist() == expected


def test_networks_and_the_mean_are_tests_of_mean_edges():
    networks = ["small"] * 3 + ["large"] * 26 + [None]
    labels, (sources, targets) = np.arange(60) % 2, LARGE.cells
    values = noise(60, LARGE) + np.outer(labels, targets < 3)
    found = find_differences(values, LARGE, Design.of(labels), networks)
    table = found.networks.table("pearson", found.network_names)
    assert list(table)[:8] == ["measure", "source", "target", "effect", "t", "p", "q", "p_fwe"]
    assert (table.source + " " + table.target).tolist() == [
        "small small",
        "small large",
        "large large",
    ]
    assert (table.p_fwe < 0.05).tolist() == [True, False, False]
    between = (sources < 3) & (targets >= 3) & (targets < 29)
    for t, means in ((table.t[1], values[:, between].mean(1)), (found.mean.t[0], values.mean(1))):
        assert t == pytest.approx(stats.ttest_ind(means[1::2], means[::2]).statistic)


def test_a_sparse_directed_measure_is_tested_where_it_varies():
    edges, labels = Edges(4, directed=True), np.arange(40) % 2
    matrices = np.zeros((40, 4, 4), np.float32)
    matrices[:, [0, 3, 2], [3, 0, 1]] = noise(40)[:, :3]
    matrices[:, 3, 0] -= 2 * labels
    matrices[:, 1, 2], matrices[:3, 1] = 0.3, np.nan
    found = find_differences(edges.vectorize(matrices), edges, Design.of(labels), list("aabb"))
    assert places(found.edges) == [(0, 3), (2, 1), (3, 0)]
    assert places(found.edges, found.edges.p_fwe < 0.05) == [(3, 0)]
    assert places(found.networks) == [(0, 1), (1, 0)]
    assert places(found.networks, found.networks.q < 0.05) == [(1, 0)]


@pytest.mark.parametrize("lacking", [range(10), range(9), range(20)])
def test_an_edge_that_a_group_all_but_lacks_is_not_tested(lacking):
    values = noise(20)
    values[np.ix_(lacking, touching(SMALL, 0))] = np.nan
    found = find_differences(values, SMALL, Design.of(np.arange(20) < 10)).edges
    assert found.sources.tolist() == [1, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("cause", ["site is label", "zeros", "one group", "one family each"])
def test_a_study_with_nothing_to_test_gives_empty_tables(cause):
    labels = np.arange(20) % 2 * (cause != "one group")
    table = pd.DataFrame({"site": labels.astype(str)}) if cause == "site is label" else None
    design = Design.of(labels, table, labels if cause == "one family each" else None)
    found = find_differences(noise(20) * (cause != "zeros"), SMALL, design, list("aabbb"))
    assert len(found.edges) == len(found.networks) == len(found.mean) == len(found.components) == 0
    assert found.edges.table("pearson", list("vwxyz")).empty


def test_covariates_may_have_gaps_and_repeat_each_other():
    values, labels, table = noise(40), np.arange(40) % 2, covariates(40)
    table.loc[:4, "age"], table.loc[5:9, "site"] = np.nan, None
    filled = table.assign(unknown=table.age.isna()).fillna({"age": 0, "site": "other"})
    messy = table.assign(months=12 * table.age, same=1.0, nothing=np.nan)
    found = find_differences(values, SMALL, Design.of(labels, messy)).edges
    expected = smf.ols("y ~ x + site + age + unknown", filled.assign(y=values[:, 0], x=labels))
    assert found.t[0] == pytest.approx(expected.fit().tvalues["x"])


def test_blocks_and_workers_do_not_change_the_result(monkeypatch):
    values = noise(40, LARGE) + 0.3 * (np.arange(40) % 2)[:, None]
    values[np.ix_([2, 5], touching(LARGE, 4))] = np.nan
    arguments = values, LARGE, Design.of(np.arange(40) % 2, covariates(40)), list("abc") * 10
    whole = find_differences(*arguments)
    monkeypatch.setattr(edge_tests, "MOST_COLUMNS", 50)
    one, three = (find_differences(*arguments, compute=Compute(count)) for count in (1, 3))
    for family in ("edges", "networks", "mean"):
        tables = [getattr(each, family).table("", list("r" * 30)) for each in (whole, one, three)]
        pd.testing.assert_frame_equal(tables[0], tables[1])
        pd.testing.assert_frame_equal(tables[1], tables[2], check_exact=True)
    assert [each.p_fwe for each in whole.components] == [each.p_fwe for each in three.components]


def test_a_perfect_correlation_has_a_finite_z():
    z = fisher_z(np.array([1, -1, 0.5, np.nan], np.float32))
    assert np.isfinite(z).tolist() == [True, True, True, False]
    assert np.tanh(z[:3]) == pytest.approx([1, -1, 0.5], abs=1e-5)
