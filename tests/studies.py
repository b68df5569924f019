"""Small studies of regional series, run through the command line."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tests.trees import Tree

QUICK = ("--no-reports", "--nprocs", 1, "--folds", 4, "--repeats", 1, "--epochs", 30)


def brains(count, volumes=180, regions=12, seed=0, individual=0.0):
    """Smooth series with networks in common, and `individual` ones of each person's own."""
    shared, rng = np.random.default_rng(99).normal(size=(3, regions)), np.random.default_rng(seed)
    result = []
    for person in range(count):
        own = individual * np.random.default_rng(person).normal(size=(4, regions))
        mixing = np.vstack([shared, own, np.eye(regions)])
        noise = rng.normal(size=(volumes + 1, len(mixing))) @ mixing
        result.append(noise[1:] + noise[:-1])
    return result


def ids(count):
    return [f"sub-{n:03}" for n in range(count)]


@dataclass
class Study:
    base: Path
    cli: object

    def __post_init__(self):
        self.tree = Tree(self.base)
        self.folder = self.tree.out / "group" / "main"

    def add(self, name, series, tr=2.0, atlas="Test"):
        name = name if "task-" in name else f"{name}_task-rest"
        regions = [f"r{n}" for n in range(series.shape[1])]
        sidecar = {"RepetitionTime": tr} if tr else {}
        self.tree.add_series(f"{name}_atlas-{atlas}", series.round(5), regions, sidecar)

    def extract(self, series=(), **options):
        for name, each in zip(ids(len(series)), series, strict=True):
            self.add(name, each)
        assert not self.tree.run(**options).failed
        return self

    def describe(self, **columns):
        count = len(next(iter(columns.values())))
        table = pd.DataFrame({"participant_id": ids(count)} | columns)
        table.to_csv(self.tree.root / "participants.tsv", sep="\t", index=False, na_rep="n/a")
        return self

    def group(self, *args):
        """One study serves many questions, each in the place of the last."""
        return self.cli(self.tree.root, self.tree.out, "group", *QUICK, "--overwrite", *args)

    def read(self, name):
        return pd.read_csv(self.folder / f"{name}.tsv", sep="\t")

    def record(self, name="settings.json"):
        return json.loads((self.folder / name).read_text())

    def verdict(self, *args, model="pearson+ridge"):
        assert self.group("--models", model, *args) == 0
        return self.read("verdicts").iloc[0]

    @property
    def folds(self):
        return self.read("predictions").pivot(
            index=["model", "repeat"], columns="participant_id", values="fold"
        )
