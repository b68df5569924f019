"""How often one person is found under two ids or in training, and how often strangers are."""

import time
import warnings
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import signal
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn import cross_validate
from bids_ecgcn.cohort.overlap import RECALL_P, RECALL_P_IF_SHOWN, recall_p
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.target import Number, SeveralGroups, TwoGroups
from bids_ecgcn.demo import SimulatedNetwork
from bids_ecgcn.evaluation.copies import Match, find_repeats
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.settings import GroupSettings
from tests.cohorts import inputs_of, planted

COHORTS = ("abide", "abide-aal", "mdd", "psychosis", "adhd", "adhd-ho", "adhd-cc200", "pain")
rng = np.random.default_rng(0)


def regressed(series, confounds):
    return series - confounds @ np.linalg.lstsq(confounds, series)[0]


CHANGES = {
    "rounded": lambda x: np.round(x / x.std(), 1),
    "less one volume": lambda x: np.delete(x, rng.integers(len(x)), axis=0),
    "middle half": lambda x: x[len(x) // 4 : -len(x) // 4],
    "global signal removed": lambda x: regressed(x, x.mean(axis=1, keepdims=True)),
    "12 more confounds": lambda x: regressed(x, rng.normal(size=(len(x), 12)).cumsum(axis=0)),
    "smoothed": lambda x: signal.convolve(x, [[0.25], [0.5], [0.25]], "valid"),
    "noise added": lambda x: x + 0.4 * x.std(axis=0) * rng.normal(size=x.shape),
}


def logs_of(runs):
    return Connectomes(list(map(pool, runs))).log_correlations()


def matches_in(series):
    runs = [[each] for each in series]
    return find_repeats(runs, logs_of(runs)).matches


@cache
def load(name, runs_apart=False):
    """The ids, runs and logs of a cohort, with a row for each session or each run."""
    rows = {}
    for scan, series in shared_tool("cohorts").load(name).scans.items():
        rows.setdefault(scan if runs_apart else scan.split("_run")[0], []).append(series)
    runs = list(rows.values())
    return np.array([row.split("_")[0] for row in rows]), runs, logs_of(runs)


def among(name, rows):
    _, runs, logs = load(name)
    return find_repeats([runs[row] for row in rows], logs[rows]).matches


def whole_cohorts():
    for name in COHORTS:
        ids, runs, logs = load(name)
        start = time.process_time()
        found = find_repeats(runs, logs).matches
        named = [f"{ids[m.first]}/{ids[m.second]} (same scan: {m.same_scan})" for m in found]
        print(f"{name}, {time.process_time() - start:.2f} s: {', '.join(named) or 'nobody'}")


def rescans():
    for name, apart in (("retest", False), ("hcp", False), ("hcp", True), ("eyes", False)):
        ids, runs, logs = load(name, True) if apart else load(name)
        true = {(a, b) for a, b in combinations(range(len(ids)), 2) if ids[a] == ids[b]}
        found = {(match.first, match.second) for match in find_repeats(runs, logs).matches}
        print(f"{name}, {len(ids)} rows: {len(found & true)} of {len(true)} pairs;", end=" ")
        print(len(found - true), "false")
    firsts = np.arange(0, 74, 2)
    found = [among("retest", np.r_[row, row + 1, firsts[firsts != row]]) for row in firsts]
    print(f"retest, one rescan at a time: {found.count([Match(0, 1, False)])} of 37")


def enrolled_twice(draws=20):
    """Five minutes on each of two days, under two ids with one random label."""
    sessions = [own[0][:420] for own in load("hcp")[1]]
    settings = GroupSettings(repeats=1, permutations=0)
    found = []
    for _ in range(draws):
        people = rng.choice(100, 75, replace=False)
        runs = [[sessions[row]] for row in np.r_[2 * people, 2 * people + 1]]
        repeats = find_repeats(runs, logs_of(runs))
        named, alike = (
            sum(match.second == match.first + 75 for match in each)
            for each in (repeats.matches, repeats.look_alikes)
        )
        labels = np.tile(rng.permutation(75) % 2, 2)
        with warnings.catch_warnings(action="ignore"):
            series = [own[0] for own in runs]
            results = cross_validate(series, labels, models=["ecgcn-plus"], settings=settings)
        verdict = results.verdicts.iloc[0]
        found.append((named, named + alike, verdict["auc"], verdict["verdict"] == "shown"))
    means = pd.DataFrame(found, columns=["named", "together", "auc", "shown"]).mean().round(2)
    print(f"75 people of hcp enrolled twice, mean of {draws}: {means.to_dict()}")


def look_alike_strangers(draws=25):
    for name in COHORTS:
        _, runs, logs = load(name)
        drawn = [rng.permutation(len(runs))[: rng.integers(20, 200)] for _ in range(draws)]
        found = [find_repeats([runs[n] for n in rows], logs[rows]).look_alikes for rows in drawn]
        print(f"{name}: {sum(map(bool, found))} of {draws} draws have look-alikes")


def recall(draws=20):
    """A model alone meets 80 people of abide, of whom some were among its 100."""
    series = [own[0] for own in load("abide")[1]]
    table = shared_tool("cohorts").load("abide").participants
    thirds = pd.qcut(table["age"], 3, labels=False).to_numpy()
    random = TwoGroups(rng.integers(2, size=len(table)))
    for name, target, overlap in (
        ("random labels", random, 20),
        ("diagnosis", TwoGroups((table["group"] != "control").to_numpy(int)), 0),
        ("age", Number(table["age"].to_numpy()), 0),
        ("thirds of age", SeveralGroups(thirds, names=("young", "middle", "old")), 0),
    ):
        found = []
        for _ in range(draws):
            rows = rng.permutation(len(table))[: 180 - overlap]
            columns = rng.choice(series[0].shape[1], 30, replace=False)
            own = [pool([series[row][:, columns]]) for row in rows]
            inputs = inputs_of(own[:100], pd.DataFrame(index=rows[:100]))
            fitted = Plus().fit(inputs, Split(np.arange(100), target[rows[:100]], 0))
            found.append(recall_p(fitted, Connectomes(own[-80:]), target[rows[-80:]], 80))
        counts = {p: int(np.less(found, p).sum()) for p in (RECALL_P, RECALL_P_IF_SHOWN)}
        print(f"Recall of {name}, {overlap} from training: by level, {counts} of {draws}")


def changed_copies(draws=20):
    series = [own[0] for own in load("adhd")[1]]
    for people, regions in ((8, 4), (8, 116), (100, 6)):
        found = dict.fromkeys(CHANGES, 0)
        for _ in range(draws):
            columns = rng.choice(116, regions, replace=False)
            cohort = [series[row][:, columns] for row in rng.choice(240, people, replace=False)]
            copies = [change(x) for change, x in zip(CHANGES.values(), cohort, strict=False)]
            matches = matches_in(cohort + copies)
            for row, name in enumerate(CHANGES):
                found[name] += Match(row, people + row, True) in matches
        print(f"Copies found of {draws}, {people} people, {regions} regions: {found}")


def strangers(draws=100):
    for size in (8, 20, 60):
        found = [among("adhd", rng.choice(240, size, replace=False)) for _ in range(draws)]
        print(f"{size} people of adhd: {sum(map(bool, found))} of {draws} draws name a pair")
    sites = shared_tool("cohorts").load("abide").participants["site"].to_numpy()
    for size in (2, 3, 5):
        found = []
        for site in sorted(set(sites) - {"NYU"}) * 3:
            few = rng.choice(np.flatnonzero(sites == site), size, replace=False)
            many = rng.choice(np.flatnonzero(sites == "NYU"), 40, replace=False)
            found.append([m for m in among("abide", np.r_[few, many]) if not m.same_scan])
        print(f"A site of {size} beside 40: {sum(map(bool, found))} of {len(found)} name a pair")


def simulations():
    found = []
    for people, draws in ((6, 20), (12, 10), (40, 3), (400, 1)):
        for regions in (4, 8, 16, 30) * draws:
            seed, volumes = rng.integers(2**31), rng.choice([40, 120])
            network = SimulatedNetwork.draw(np.arange(regions) % 3, rng)
            demo = [network.series(row % 2, volumes, rng) for row in range(people)]
            cohorts = [planted(people, max(regions, 5), volumes, e, seed)[0] for e in (0, 2)]
            found += [matches_in(each) for each in (demo, *cohorts)]
    print(f"Simulated cohorts: {sum(map(bool, found))} of {len(found)} name a pair")


if __name__ == "__main__":
    with threadpool_limits(1):
        whole_cohorts()
        rescans()
        enrolled_twice()
        look_alike_strangers()
        recall()
        changed_copies()
        strangers()
        simulations()
