"""The default models and their ablations beside nilearn's tangent + tuned ridge, on the same folds.

    python -m benchmarks.accuracy [TASK ...] [--models NAME ...] [--seed 0] [--planted]

Nothing is fitted on a fold's test subjects. The cache keeps the peer's result for each task.

nilearn's geometric mean takes most of the peer's time. So this package's solver works on nilearn's
covariances, and `--check` compares the first fold's features with nilearn's own.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn.connectome import ConnectivityMeasure, sym_matrix_to_vec
from scipy import optimize, stats
from sklearn.linear_model import RidgeCV
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn.analyses.study import Study
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.connectivity.tangent import embed_at_mean
from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Atlas, AtlasSeries, Cohort
from bids_ecgcn.core.target import Number, TwoGroups
from bids_ecgcn.evaluation.folds import plan_folds
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

# A task is COHORT[+COHORT...][:COLUMN][@COLUMN whose values are left out in turn].
# The models were designed on the first set of cohorts, before any result on the second was seen.
DESIGN = (
    *("mdd", "abide", "abide:sex", "abide:age", "abide:fiq", "psychosis", "eyes:session"),
    *("adhd", "adhd:sex", "adhd:age", "adhd:fiq", "pain:pain_sensitivity", "pain:sex", "pain:age"),
)
UNSEEN = (
    *("adhd200", "adhd200:sex", "adhd200:age", "adhd200:iq", "adhd200:inattentive"),
    *("pixar", "pixar:sex", "pixar:age", "pixar:theory_of_mind", "lifespan:age"),
    *("abide-aal", "abide-aal:sex", "abide-aal:age", "abide-aal:fiq", "adhd-ho", "adhd-cc200"),
)
PLANTED = ((40, 2.0), (100, 1.2), (200, 0.8))  # People, and Cohen's d
MODELS = (
    *("ecgcn-plus", "multiview+ridge", "pearson+ridge"),
    *("ecgcn-plus-nograph", "ecgcn-plus-noec"),
)


def load(task, seed):
    """The study as `group` would have it, its folds, and each atlas's series as they come."""
    task, _, left_out = task.partition("@")
    names, _, column = task.partition(":")
    cohorts = [shared_tool("cohorts").load(name) for name in names.split("+")]
    ids = sorted(set.intersection(*(set(each.scans) for each in cohorts)))
    people = [each.partition("_")[0] for each in ids]
    table = cohorts[0].participants.set_index("participant_id").loc[people].set_axis(ids)
    column = column or "group"
    table = table.assign(session=[each.partition("_")[2] for each in ids]).dropna(subset=column)
    ids, values = table.index, table[column]
    if pd.api.types.is_numeric_dtype(values):
        target = Number(values.to_numpy(float), column)
    else:
        control = "control" if "control" in set(values) else values.iloc[0]
        target = TwoGroups((values != control).to_numpy(int), column)
    atlases = tuple(
        AtlasSeries(Atlas.of(str(n), each.regions), [pool([each.scans[row]]) for row in ids])
        for n, each in enumerate(cohorts)
    )
    settings = GroupSettings(repeats=1 if len(ids) > 300 else 3)
    cohort = Cohort.from_arrays(atlases, table, np.asarray(ids.str.partition("_").codes[0]))
    study = Study.of(cohort, target, {"ecgcn-plus": Plus()}, settings, Compute())
    sites = study.cohort.table[left_out] if left_out else None
    folds = plan_folds(study.target, study.cohort.families, sites, settings, seed)
    return study, folds, [[each.scans[row] for row in study.cohort.ids] for each in cohorts]


def peer_features(series, folds, check):
    covariances = ConnectivityMeasure(kind="covariance").fit_transform(series)
    covariances = Correlations(covariances, covariances.any(axis=1), np.zeros(len(covariances)))
    start = embed_at_mean(covariances)
    for fold in folds:
        features = sym_matrix_to_vec(embed_at_mean(covariances, fold.train, start).tangents)
        if check and fold is folds[0]:
            own = ConnectivityMeasure(kind="tangent", vectorize=True)
            own = own.fit([series[n] for n in fold.train]).transform(series)
            print(
                f"The peer's features differ from nilearn's by {np.abs(features - own).max():.1g}."
            )
        yield features


def peer_performance(study, folds, raw, options):
    target = study.target
    scans = [scan for series in raw for scan in series]
    path = options.cache / checksum(target.values, *scans, *(fold.test for fold in folds))
    if not path.exists():
        found = []
        by_atlas = [peer_features(series, folds, options.check) for series in raw]
        for fold, *parts in zip(folds, *by_atlas, strict=True):
            features = np.hstack(parts, dtype=float)
            ridge = RidgeCV(np.logspace(-1, 4, 11))
            ridge.fit(features[fold.train], target.values[fold.train])
            found.append(target[fold.test].performance(ridge.predict(features[fold.test])))
        options.cache.mkdir(parents=True, exist_ok=True)
        path.write_text(str(np.nanmean(found)))
    return float(path.read_text())


def performance(name, study, folds):
    target = study.target
    fits = model_named(name).fit_many(study.inputs, [f.split(target, explain=False) for f in folds])
    pairs = zip(folds, fits, strict=True)
    return np.nanmean([target[f.test].performance(fit.scores[f.test]) for f, fit in pairs])


def measure(task, options):
    study, folds, raw = load(task, options.seed)
    found = {"peer": peer_performance(study, folds, raw, options)}
    found |= {name: performance(name, study, folds) for name in options.models}
    print(task, *(f"{name} {value:.3f}" for name, value in found.items()), sep=", ", flush=True)
    return found


def planted(people, effect, seed):
    """Real controls of `abide`. In half of them, five connections are higher by Cohen's d `effect`.

    Ten regions of everyone get a stranger's signal added. In the cases, each pair shares part of
    it, so that no other connection and no amplitude tells the groups apart.
    """
    rng, data = np.random.default_rng(seed), shared_tool("cohorts").load("abide")
    controls = data.participants.query("group == 'control'")["participant_id"]
    scans = [data.scans[each][:140] for each in rng.permutation(controls)]
    scans = [each for each in scans if len(each) == 140 and each.std(axis=0).all()][:people]
    series, labels = np.array(scans), np.arange(people) % 2
    regions = rng.choice(series.shape[2], 10, replace=False)
    strangers = np.stack([np.roll(series[:, :, r], n + 1, axis=0) for n, r in enumerate(regions)])
    strangers = stats.zscore(strangers, axis=2)
    for first, second, one, other in zip(
        *regions.reshape(2, 5), *np.split(strangers, 2), strict=True
    ):
        own = series[:, :, [first, second]]

        def mixed(share, own=own, one=one, other=other):
            shared = share * labels[:, None]
            added = np.stack([one, shared * one + np.sqrt(1 - shared**2) * other], axis=2)
            return (own + added * own.std(axis=1, keepdims=True)) / np.sqrt(2)

        def shortfall(share, mixed=mixed):
            before, after = (stats.pearsonr(*mixed(s).T).statistic for s in (0, share))
            return effect - (after - before)[labels == 1].mean() / before.std()

        series[:, :, [first, second]] = mixed(optimize.brentq(shortfall, 0, 1))
    table = pd.DataFrame(index=[f"sub-{n}" for n in range(people)])
    atlases = (AtlasSeries(Atlas.of("0", data.regions), [pool([each]) for each in series]),)
    cohort = Cohort.from_arrays(atlases, table, np.arange(people))
    return Study.of(cohort, TwoGroups(labels), {"": Plus()}, GroupSettings(repeats=1), Compute())


def measure_planted(options):
    for people, effect in PLANTED:
        studies = [planted(people, effect, options.seed + n) for n in range(5)]
        found = {m: np.mean([performance(m, s, s.folds) for s in studies]) for m in options.models}
        print(f"{people} people, d = {effect}:", pd.Series(found).round(3).to_dict(), flush=True)


def summarise(table):
    print(table.round(3).to_string())
    gains = table.drop(columns="peer").sub(table["peer"], axis=0)
    for title, tasks in (("design", DESIGN), ("unseen", UNSEEN), ("all", table.index)):
        own = gains[gains.index.isin(tasks)]
        if own.size:
            print(f"\nGains over the peer on {len(own)} tasks ({title}):")
            print(own.agg(["mean", "min", "max"]).round(4).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=(*DESIGN, *UNSEEN))
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "ecgcn-peer")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--planted", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        if arguments.planted:
            measure_planted(arguments)
        else:
            summarise(pd.DataFrame({task: measure(task, arguments) for task in arguments.tasks}).T)
