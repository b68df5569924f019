"""What each extracted denoising strategy costs, and how much motion it leaves (Ciric et al. 2017).

No label is read, so choosing a strategy by this table cannot flatter a model.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.connectivity.correlation import pearson
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Atlas, Edges
from bids_ecgcn.core.target import correlate
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.store.runs import RunRecord
from bids_ecgcn.store.scans import ParticipantOutputs

FEWEST_PEOPLE = 4


def compare_strategies(
    output_dir: Path, outputs: ParticipantOutputs, people: set[str]
) -> pd.DataFrame:
    """A row for each strategy, over the analysed people whose runs pass under all of them."""
    usable = {name: people & each.keys() for name, each in outputs.strategies.items()}
    # One strategy that suits hardly anyone must not leave the others without figures.
    compared = [name for name in usable if len(usable[name]) >= len(people) / 2]
    common = sorted(people.intersection(*(usable[name] for name in compared)))
    analysed = Strategy.recorded(outputs.settings)
    table = []
    for name, runs in outputs.strategies.items():
        row = {
            "strategy": name,
            "analysed": Strategy.named(name) == analysed,
            "people": len(usable[name]),
        }
        if name in compared and common:
            own = [runs[person] for person in common]
            row |= {"compared": len(own), **_cost(own), **_motion(output_dir, own, outputs.atlas)}
        table.append(row)
    return pd.DataFrame(table)


def _cost(people: Sequence[Sequence[RunRecord]]) -> dict[str, float]:
    """The mean number of regressors, and of degrees of freedom lost and left, in a run."""
    runs = pd.DataFrame(vars(run.quality) for own in people for run in own)
    left = runs["degrees_of_freedom"].astype(float).fillna(runs["kept_volumes"])
    return {
        "regressors": np.mean([len(columns or ()) for columns in runs["confound_columns"]]),
        "dof_lost": (runs["volumes"] - left).mean(),
        "dof_left": left.mean(),
    }


def _motion(
    output_dir: Path, people: Sequence[Sequence[RunRecord]], atlas: Atlas
) -> Mapping[str, float]:
    """QC-FC: how each connection correlates with mean motion across people, in three figures."""
    displacements = ([run.quality.mean_framewise_displacement for run in own] for own in people)
    moved = pd.DataFrame(displacements, dtype=float).mean(axis=1)
    if moved.nunique() < FEWEST_PEOPLE:
        return {}
    edges = Edges(len(atlas.regions), directed=False)
    values = np.empty((len(people), edges.count), np.float32)
    for row, own in enumerate(people):
        values[row] = edges.vectorize(pearson(pool([_series(output_dir, r, atlas) for r in own])))
    r = correlate(values, moved.to_numpy())
    count = np.isfinite(values[moved.notna()]).sum(axis=0)
    known = np.isfinite(r) & (count >= FEWEST_PEOPLE)
    if not known.any():
        return {}
    r = r[known]
    freedom = count[known] - 2
    critical = stats.t.isf(0.025, freedom)
    distance = atlas.distances[known]
    return {
        "qcfc_median": np.median(np.abs(r)),
        "qcfc_significant": np.mean(r**2 > critical**2 / (critical**2 + freedom)),
        "distance_dependence": pd.DataFrame({"r": r, "mm": distance}).corr("spearman").iloc[0, 1],
    }


def _series(output_dir: Path, run: RunRecord, atlas: Atlas) -> Array:
    series, names = run.read_data(output_dir)
    return series[:, pd.Index(names).get_indexer(atlas.columns)]
