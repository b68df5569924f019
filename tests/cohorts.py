"""Small simulated cohorts with a known effect."""

import json

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.base import Inputs, Split
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

SOURCE, TARGET = 1, 4


def planted(subjects=60, regions=8, volumes=120, effect=0.8, seed=0):
    """Series and labels. In cases, SOURCE drives TARGET, at once and one volume later."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(subjects) % 2)
    series = rng.normal(size=(subjects, volumes, regions))
    series[:, :, 2] += 0.5 * series[:, :, 0]
    drive = series[:, :, SOURCE] + 0.6 * np.roll(series[:, :, SOURCE], 1, axis=1)
    series[:, :, TARGET] += effect * labels[:, None] * drive
    return list(series), labels


def people(subjects, seed=0):
    rng = np.random.default_rng(seed + 1000)
    columns = {"age": rng.uniform(20, 40, subjects), "sex": rng.choice(["F", "M"], subjects)}
    return pd.DataFrame(columns, index=[f"sub-{n:03}" for n in range(subjects)])


def inputs_of(series, phenotypes=None, workers=1, groups=None, **settings):
    phenotypes = people(len(series)) if phenotypes is None else phenotypes
    cohort = Cohort.of([pool([each]) for each in series], phenotypes)
    groups = np.arange(len(series)) if groups is None else groups
    terms = tuple(name for name in ("age", "sex") if name in phenotypes)
    near = tuple(name for name in ("age", "site") if name in phenotypes)
    return Inputs(cohort, GroupSettings(**settings), Compute(workers), groups, terms, near)


def split_of(train, labels, seed=0, **options):
    return Split(train, TwoGroups(np.asarray(labels)), seed, **options)


def write_parcellated(root, series, table, names=None):
    """A derivative of regional series; `table` is indexed by sub-X, in the same order."""
    root.mkdir(parents=True, exist_ok=True)
    description = {"Name": "test", "BIDSVersion": "1.9.0", "DatasetType": "derivative"}
    description["GeneratedBy"] = [{"Name": "test"}]
    (root / "dataset_description.json").write_text(json.dumps(description))
    write_people(root / "participants.tsv", table)
    names = names or [f"r{n}" for n in range(series[0].shape[1])]
    for person, values in zip(table.index, series, strict=False):
        path = root / person / "func" / f"{person}_task-rest_atlas-Test_timeseries.tsv"
        path.parent.mkdir(parents=True)
        pd.DataFrame(values, columns=names).to_csv(path, sep="\t", index=False, na_rep="n/a")
        path.with_suffix(".json").write_text(json.dumps({"SamplingFrequency": 0.5}))
    return root


def write_people(path, table):
    table.rename_axis("participant_id").to_csv(path, sep="\t", na_rep="n/a")
    return path
