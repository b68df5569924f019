"""How often a study with nothing to find gives a finding, and how often a true one does.

    python -m benchmarks.nulls [--studies 300] [--subsets 30] [--models NAME ...] [--first-seed 0]

A null study gives made-up outcomes to real controls of `abide`, in 40 of its regions. The outcome
follows one confound and nothing else. The confound, its column's name and coding, its strength, the
kind of outcome and the design are all drawn at random. Where the confound is one of acquisition, a
drug or a diagnosis, the scans are altered to have it. The subsets are 200 people of `abide`, with
all their regions, their true diagnoses and their whole table.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats

from benchmarks.timing import shared_tool
from bids_ecgcn import GroupSettings, InputError, cross_validate

MODELS = ("ecgcn-plus", "tangent+ridge", "pearson+lasso+ridge")
REGIONS = 40
SIZES = (60, 90, 120, 160)
# For each confound, a name that the app knows (or None), and one that a consortium uses
NAMES = {
    "site": ("site", "site_id_l"),
    "age": ("age", "PTAGE"),
    "mean_fd": ("mean_fd", "MeanFD_Jenkinson"),
    "sex": ("sex", "demo_sex_v2"),
    "repetition_time": ("repetition_time", "sampling_interval"),
    "drug": (None, "cpz_equivalent"),
    "diagnosis": ("diagnosis", "cohort"),
    "volumes": (None, None),
    "missing_regions": (None, None),
    "none": (None, None),
}
NAMINGS = ("known", "consortium", "meaningless", "confounds", "covariates", "phenotypes")
STRENGTHS = {"weak": 1.0, "strong": 2.5, "exact": 100.0}  # SDs of noise for each SD of the confound
DESIGNS = ("plain", "plain", "families", "two visits", "gaps")


@dataclass
class NullStudy:
    about: dict
    series: list
    table: pd.DataFrame
    options: dict


def null_study(data, seed):
    rng = np.random.default_rng(seed)
    confound = rng.choice([*NAMES, "site", "site"])
    about = {
        "confound": confound,
        "naming": rng.choice(NAMINGS),
        "strength": rng.choice(list(STRENGTHS)),
        "target": rng.choice(["two groups", "two groups", "several groups", "a number"]),
        "design": rng.choice(DESIGNS),
    }
    if confound == "diagnosis":  # It is a confound only of a number, and is known by its labels.
        about |= {"target": "a number", "strength": "strong"}
    people = controls(data, confound, rng)
    scans = some_regions([data.scans[each] for each in people.index], rng)
    values, amounts = confound_of(people, confound, rng)
    if about["strength"] == "exact" and len(set(amounts)) <= 3:
        # Nothing can tell such a column from the outcome under another name.
        about["naming"] = "known" if NAMES[confound][0] else "confounds"
    series = [altered(scan, confound, amount) for scan, amount in zip(scans, amounts, strict=True)]

    noise = rng.normal(size=len(people))
    table = people[["age", "sex", "site", "mean_fd"]].drop(columns=confound, errors="ignore")
    table = table.loc[:, rng.random(table.shape[1]) < 0.7]
    if confound != "site":  # Sites differ in age, sex and motion, so the table must tell them.
        table["site"] = people["site"]
    if about["design"] == "families":  # Neighbours in the confound, who share their luck too
        family = np.argsort(np.argsort(amounts, stable=True)) // 2
        noise = noise[family]
        table["family_id"] = rng.permutation(len(table))[family]
    latent = noise
    if confound != "none":
        latent = noise + STRENGTHS[about["strength"]] * stats.zscore(stats.rankdata(amounts))
    table["outcome"], options = outcome_of(latent, about["target"])
    table["questionnaire"] = (10 * stats.zscore(latent) + 5 * rng.normal(size=len(table))).round()
    table["handedness"] = rng.choice(["left", "right", "right"], len(table))
    if values is not None:
        name, naming = column_name(confound, about["naming"])
        table[name] = coded(values, name, rng)
        if about["design"] == "gaps":
            table[name] = table[name].mask(rng.random(len(table)) < 0.05)
        options |= naming
    table = table.reset_index()
    if about["design"] == "two visits":
        series = [half for scan in series for half in np.array_split(scan, 2)]
        table = table.loc[table.index.repeat(2)].reset_index(drop=True)
    return NullStudy(about, series, table, options)


def controls(data, confound, rng):
    """From a few sites, or for a confound of the site's own, from several."""
    everyone = data.participants.set_index("participant_id")
    long_enough = [len(data.scans[each]) >= 170 for each in everyone.index]
    people = everyone[long_enough].query("group == 'control'")
    size = rng.choice(SIZES)
    sizes = people["site"].value_counts().sample(frac=1, random_state=rng)
    count = max(2, (sizes.cumsum() < size).sum() + 1)
    people = people[people["site"].isin(sizes.index[:count])]
    weights = np.ones(len(people))
    if confound == "sex":  # Few are female, so they are drawn more often.
        weights = 1 / people.groupby("sex")["sex"].transform("size").to_numpy()
    return people.loc[rng.choice(people.index, size, replace=False, p=weights / weights.sum())]


def some_regions(scans, rng):
    """All of one length, so that the length does not tell the site."""
    whole = np.flatnonzero(np.all([scan[:170].std(axis=0) > 0 for scan in scans], axis=0))
    regions = np.sort(rng.choice(whole, REGIONS, replace=False))
    return [scan[:170, regions] for scan in scans]


def confound_of(people, confound, rng):
    """The confound as a table has it, if at all, and as amounts that the outcome follows."""
    size = len(people)
    if confound in ("site", "sex"):
        order = rng.permutation(people[confound].unique()).tolist()
        return people[confound], people[confound].map(order.index).to_numpy(float)
    if confound in ("age", "mean_fd"):
        return people[confound], people[confound].to_numpy()
    if confound in ("volumes", "missing_regions", "none"):
        return None, rng.random(size)
    has = rng.integers(2, size=size)
    values = {
        "repetition_time": 2.0 + 2 * has,
        "drug": has * rng.lognormal(4, 1, size).round(),
        "diagnosis": np.where(has, "patient", "control"),
    }
    return pd.Series(values[confound], people.index, name=confound), has.astype(float)


def altered(scan, confound, amount):
    """A scan with `amount` (0 to 1) of a confound that the cohort does not have by itself."""
    scan = scan / scan.std(axis=0)
    if confound == "volumes":
        return scan[: round(len(scan) * (1 - 0.45 * amount))]
    if confound == "repetition_time":
        return scan[::2] if amount else scan[: len(scan) // 2]
    if confound == "missing_regions":
        scan[:, : round(6 * amount)] = np.nan
    if confound in ("drug", "diagnosis"):
        scan[:, 1:12:2] += 0.5 * amount * scan[:, 0:12:2]
    return scan


def outcome_of(latent, target):
    if target == "a number":
        return np.round(50 + 10 * stats.zscore(latent), 1), {"outcome": "outcome"}
    names = ["control", "patient"] if target == "two groups" else ["control", "mild", "severe"]
    bands = np.argsort(np.argsort(latent, stable=True)) * len(names) // len(latent)
    options = {"label_column": "outcome", "classes": names if len(names) > 2 else ()}
    return np.array(names)[bands], options


def column_name(confound, naming):
    known, consortium = NAMES[confound]
    if naming in ("known", "consortium"):
        return known if known and naming == "known" else consortium, {}
    return "var_17", {} if naming == "meaningless" else {naming: ["var_17"]}


def coded(values, name, rng):
    """Categories as words or as numbers; numbers in other units, or as logarithms."""
    if values.name == "diagnosis" or name in ("age", "mean_fd", "repetition_time"):
        return values
    if not pd.api.types.is_numeric_dtype(values):
        codes = values.factorize()[0]
        return [values, codes + 1, 101 + 7 * codes][rng.integers(3)]
    return [values, (12 * values).round(2), np.log1p(values)][rng.integers(3)]


def findings(series, table, options, models, seed):
    """What a reader could take for a finding. A study that is refused gives none."""
    settings = GroupSettings(random_seed=seed, nprocs=1, **options)
    with warnings.catch_warnings(action="ignore"):
        try:
            results = cross_validate(series, phenotypes=table, models=models, settings=settings)
        except InputError:
            return {"refused": True}
    verdicts = results.verdicts.set_index("model")
    primary = verdicts.iloc[0]
    edges = results.tables["edges"].query("measure == 'pearson'")
    confounded = primary["verdict"] == "confounded"  # The page then says not to report any.
    return {
        "refused": False,
        "confounded": confounded,
        "above chance": primary["ci_low"] > (0 if "r" in primary else 0.5),
        **{name: verdict == "shown" for name, verdict in verdicts["verdict"].items()},
        "beats demographics": primary["beats_demographics"] is np.True_,
        "discriminant": results.relevance["discriminant"].any(),
        "connection by q": (edges["q"] <= 0.05).any() and not confounded,
        "connection by p_fwe": (edges["p_fwe"] <= 0.05).any() and not confounded,
    }


def run_null(study, models, seed):
    return study.about | findings(study.series, study.table, study.options, models, seed)


def run_true(data, models, seed):
    table = data.participants.sample(200, random_state=seed).reset_index(drop=True)
    series = [data.scans[each] for each in table["participant_id"]]
    return delayed(findings)(series, table, {"label_column": "group"}, models[:1], seed)


def main(options):
    data = shared_tool("cohorts").load("abide")
    models = list(options.models)
    seeds = range(options.first_seed, options.first_seed + options.studies)
    parallel = Parallel(options.nprocs)
    rows = parallel(delayed(run_null)(null_study(data, seed), models, seed) for seed in seeds)
    if rows:
        table = pd.DataFrame(rows, seeds)
        factors = list(table.columns[: table.columns.get_loc("refused")])
        ran = table[~table["refused"]].drop(columns="refused")
        shares = ran.drop(columns=factors).astype(float)
        shares["verdict or connection"] = shares[[models[0], "connection by q"]].max(axis=1)
        for factor in factors:
            print(shares.groupby(ran[factor]).mean().round(2).to_string(), end="\n\n")
        print(ran.loc[shares[[*models, "connection by q"]].any(axis=1)].to_string(), end="\n\n")
        print(f"Of {len(ran)} null studies; {len(table) - len(ran)} more were refused:")
        print(shares.mean().round(3).to_string())
    rows = parallel(run_true(data, models, seed) for seed in range(options.subsets))
    if rows:
        print(f"\nShown in {sum(row[models[0]] for row in rows)} of {len(rows)} subsets of abide.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--subsets", type=int, default=30)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--nprocs", type=int, default=-1)
    main(parser.parse_args())
