"""The edge tests on `abide`: speed beside nilearn, false findings, power and replication.

python -m benchmarks.edges [speed] [nulls] [exchanged] [power] [halves]
"""

import sys
import time
from functools import cache

import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.timing import report, shared_tool
from bids_ecgcn.connectivity.correlation import Correlations, fisher_z, pearson
from bids_ecgcn.connectivity.group_sem import solve
from bids_ecgcn.connectivity.series import blank_missing, standardise
from bids_ecgcn.core.data import Edges
from bids_ecgcn.evaluation.edge_model import Design, indicators
from bids_ecgcn.evaluation.edge_tests import find_differences
from bids_ecgcn.evaluation.permutation import permute

REGIONS, LEVEL, STUDIES = 111, 0.05, 100
PAIRS, ARROWS = Edges(REGIONS, directed=False), Edges(REGIONS, directed=True)
COVARIATES = ["site", "age", "sex", "mean_fd"]
# The atlas has no networks. These are runs of regions, unequal on purpose.
NETWORKS = np.repeat(list("ABCDEFG"), [3, 6, 10, 14, 20, 26, 32])


def edges_of(series):
    return np.array([fisher_z(PAIRS.vectorize(pearson(each))) for each in series], np.float32)


@cache
def abide():
    cohort = shared_tool("cohorts").load("abide")
    series = [standardise(cohort.scans[person]) for person in cohort.participants.participant_id]
    return series, edges_of(series), cohort.participants


@cache
def group_ec():
    correlations = Correlations.of(abide()[0])
    weights = solve(correlations.matrices).weights
    return ARROWS.vectorize(blank_missing(weights, correlations.present))


def controls(rng, count, site=None):
    table = abide()[2].query("group == 'control'")
    return rng.choice((table[table.site == site] if site else table).index, count, replace=False)


def differences(values, tested, rows, families=None, permutations=500):
    design = Design.of(tested, abide()[2].loc[rows, COVARIATES], families)
    edges = PAIRS if values.shape[1] == len(PAIRS.cells[0]) else ARROWS
    return find_differences(values, edges, design, NETWORKS, permutations)


def cpu_timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def speed():
    _, values, table = abide()
    labels = (table.group == "autism").to_numpy(float)
    ours, found = cpu_timed(lambda: differences(values, labels, table.index, permutations=1000))
    # nilearn takes no missing values, so the t values are compared where there are none.
    confounds = pd.get_dummies(table[COVARIATES], drop_first=True).to_numpy(float)
    arguments = labels[:, None], np.nan_to_num(values), confounds
    theirs, peer = cpu_timed(lambda: permuted_ols(*arguments, n_perm=1000, random_state=0))
    whole = ~np.isnan(values).any(axis=0)
    gap = np.abs(found.edges.t - peer["t"][0])[whole].max()
    note = f"t differs by at most {gap:.1g} on the {whole.sum()} edges that everybody has."
    report("1,000 permutations", ours, "nilearn", theirs, note)


def plain(count, cases, measure=lambda: abide()[1]):
    def study(rng):
        rows = controls(rng, count)
        return measure()[rows], np.arange(count) < cases, rows

    return study


def short_scans(count, cases):
    def study(rng):
        rows = controls(rng, count, "NYU")
        values = abide()[1][rows]
        starts = rng.integers(110, size=cases)
        cut = [abide()[0][row][at : at + 60] for row, at in zip(rows, starts, strict=False)]
        values[:cases] = edges_of(cut)
        return values, np.arange(count) < cases, rows

    return study


def uneven_sites(rng):
    rows = controls(rng, 120)
    sites, names = pd.factorize(abide()[2].site[rows])
    labels = rng.random(120) < rng.choice([0.15, 0.85], len(names))[sites]
    return abide()[1][rows] * rng.uniform(0.5, 2, len(names))[sites, None], labels, rows


def two_rows_each(within):
    def study(rng):
        rows, people = np.repeat(controls(rng, 40), 2), np.repeat(np.arange(40), 2)
        halves = [rng.permutation(2) for _ in range(40)]
        parts = zip(rows, np.concat(halves), strict=True)
        values = edges_of([np.array_split(abide()[0][row], 2)[half] for row, half in parts])
        return values, np.arange(80) % 2 if within else people % 2, rows, people

    return study


def other_target(draw):
    def study(rng):
        rows = controls(rng, 100)
        return abide()[1][rows], draw(rng), rows

    return study


NULLS = {
    "50 and 50": plain(100, 50),
    "12 and 12": plain(24, 12),
    "15 and 85": plain(100, 15),
    "50 and 50, group EC": plain(100, 50, group_ec),
    "15 and 85, group EC": plain(100, 15, group_ec),
    "15 short scans and 65 whole": short_scans(80, 15),
    "sites differ in noise and in cases": uneven_sites,
    "40 families of two": two_rows_each(within=False),
    "40 people in two conditions": two_rows_each(within=True),
    "groups of 15, 25 and 60": other_target(
        lambda _: indicators(np.repeat(range(3), [15, 25, 60]))
    ),
    "a skewed number": other_target(lambda rng: rng.gamma(2, size=100)),
    "a log-normal number": other_target(lambda rng: rng.lognormal(sigma=1.5, size=100)),
    "a heavy-tailed number": other_target(lambda rng: rng.standard_cauchy(100)),
}


def any_finding(found):
    return {
        "edge q": found.edges.q,
        "edge FWE": found.edges.p_fwe,
        "component": [each.p_fwe for each in found.components],
        "network q": found.networks.q,
        "network FWE": found.networks.p_fwe,
        "mean": found.mean.p,
    }


def nulls():
    print(f"Of {STUDIES} null studies of controls, those with any finding:")
    counts = {}
    for number, (name, study) in enumerate(NULLS.items()):
        rng = np.random.default_rng(number)
        studies = pd.DataFrame(any_finding(differences(*study(rng))) for _ in range(STUDIES))
        counts[name] = studies.map(lambda p: np.any(np.less_equal(p, LEVEL))).sum()
    table = pd.DataFrame(counts).T
    print(pd.concat([table, table.mean().round(1).to_frame("mean").T]).to_string())


def exchanged():
    """Why signs are flipped: Freedman and Lane's exchanges, when a small group is the noisier."""
    rng, found = np.random.default_rng(5), 0
    for _ in range(STUDIES):
        values, labels, rows = short_scans(80, 15)(rng)
        nuisance = Design.of(labels, abide()[2].loc[rows, COVARIATES]).nuisance
        residuals = values[:, ~np.isnan(values).any(axis=0)].astype(float)
        residuals -= nuisance @ (nuisance.T @ residuals)
        residuals /= np.linalg.norm(residuals, axis=0)
        tested = labels - nuisance @ (nuisance.T @ labels)
        orders = [np.arange(80), *permute(np.arange(80), np.zeros(80), np.arange(80), 99, 0)]
        largest = [
            np.max((tested[o] @ residuals) ** 2 / (1 - np.sum((nuisance[o].T @ residuals) ** 2, 0)))
            for o in orders
        ]
        found += np.mean(largest >= largest[0]) <= LEVEL
    print(f"Exchanging residuals, 15 short scans and 65 whole: {found} of {STUDIES} have a finding")


def coupled(series, links, share, rng):
    """Give both ends of each link a common signal, with this share of their variance."""
    series = series.copy()
    for link in links:
        # A region's own signal with random phases has the right spectrum, and nothing else.
        spectrum = np.fft.rfft(np.nan_to_num(series[:, link[0]]))
        common = np.fft.irfft(
            spectrum * np.exp(2j * np.pi * rng.random(len(spectrum))), len(series)
        )
        series[:, link] += np.sqrt(share / (1 - share)) * common[:, None]
    return series


def power(plantings=10, draws=10):
    """Controls get a signal of the same size in each region apart, so only the links differ."""
    rng, results = np.random.default_rng(0), []
    everyone = controls(rng, 468)
    for name, shape, share in (("10 edges", (10, 2), 0.2), ("435 edges", (1, 30), 0.1)) * plantings:
        links = rng.choice(REGIONS, shape, replace=False)
        versions = np.array(
            [
                edges_of(coupled(abide()[0][row], each, share, rng) for row in everyone)
                for each in (links.reshape(-1, 1), links)
            ]
        )
        for count in (50, 100, 200, 400) * draws:
            drawn, labels = rng.choice(468, count, replace=False), np.arange(count) % 2
            found = differences(versions[labels, drawn], labels, everyone[drawn], None, 199)
            results.append({"planted": name, "people": count, **recovered(found, links)})
    studies = pd.DataFrame(results).groupby(["planted", "people"])
    print(studies.mean().assign(FDR_error=studies["FDR"].sem()).round(3).to_string())


def recovered(found, links):
    planted = np.zeros((REGIONS, REGIONS), bool)
    planted[links[:, :, None], links[:, None, :]] = True
    true, passed = planted[found.edges.sources, found.edges.targets], found.edges.q <= LEVEL
    return {
        "effect": found.edges.effect[true].mean(),
        "FDR": np.sum(passed & ~true) / max(passed.sum(), 1),
        "power by q": passed[true].mean(),
        "by FWE": np.mean(found.edges.p_fwe[true] <= LEVEL),
        "any component": any(each.p_fwe <= LEVEL for each in found.components),
    }


def halves(splits=10):
    table, rng = abide()[2], np.random.default_rng(0)
    labels = (table.group == "autism").to_numpy()
    for name, values in (("Pearson", abide()[1]), ("Group EC", group_ec())):
        kept, correlations = [], []
        for _ in range(splits):
            parts = np.array_split(rng.permutation(len(table)), 2)
            tests = [differences(values[rows], labels[rows], rows, None, 1).edges for rows in parts]
            one, other = (each.table("", list(range(REGIONS))) for each in tests)
            both = one.merge(other, on=["source", "target"])
            agrees = both.t_x * both.t_y > 0
            kept += [*agrees[both.q_x <= LEVEL], *agrees[both.q_y <= LEVEL]]
            correlations.append(stats.pearsonr(both.t_x, both.t_y).statistic)
        print(
            f"{name}: t correlates {np.mean(correlations):.2f} between halves; "
            f"{len(kept) / splits / 2:.1f} edges pass in a half; "
            f"{sum(kept)} of {len(kept)} keep their sign"
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        for part in (speed, nulls, exchanged, power, halves):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
