"""Regional signals from a known directed network, and the confounds that spoil them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

REPETITION_TIME = 2.0
DUMMY_VOLUMES = 2
MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
HEAD_RADIUS = 50  # mm, which turns radians into displacement
# The mean weight of each planted connection in controls, then in patients
PLANTED_WEIGHTS = ((0.1, 0.8), (0.1, 0.8), (0.8, 0.1))


@dataclass(frozen=True, eq=False)
class Network:
    """Mean weights, as (group, source, target) with controls first, and the cells that differ."""

    weights: Array
    planted: list[tuple[int, int]]

    @classmethod
    def draw(cls, networks: Array, rng: np.random.Generator) -> Self:
        """Plant connections between networks, and chain each network's other regions.

        A planted connection shares no region with another connection. If it did, it would change
        that one's partial correlation too, and the list of true differences would be incomplete.
        """
        size = len(networks)
        weights = np.zeros((2, size, size))
        free, planted = rng.permutation(size).tolist(), []
        for means in PLANTED_WEIGHTS[: size // 2]:
            source = free.pop(0)
            target = next((r for r in free if networks[r] != networks[source]), free[0])
            free.remove(target)
            weights[:, source, target] = means
            planted.append((source, target))
        for name in np.unique(networks):
            chain = [region for region in free if networks[region] == name]
            weights[:, chain[:-1], chain[1:]] = 0.5
        return cls(weights, planted)

    def series(self, patient: bool, volumes: int, rng: np.random.Generator) -> Array:
        """(volume, region): each region's own activity, plus its weighted sources."""
        means = self.weights[int(patient)]
        weights = means + (means != 0) * rng.normal(0, 0.15, means.shape)
        # Rare bursts make the activity positively skewed, which is what reveals direction.
        seconds = np.arange(0, 20, REPETITION_TIME)
        response = seconds**4 * np.exp(-seconds)
        bursts = rng.gamma(0.1, size=(len(means), volumes + len(response) - 1))
        own = standardised(np.array([np.convolve(row, response, "valid") for row in bursts]).T)
        return standardised(own @ np.linalg.inv(np.eye(len(means)) - weights))

    def symptoms(self, series: Array, rng: np.random.Generator) -> int:
        """A noisy rating, which is higher the more the planted connections are like a patient's."""
        towards_patients = np.sign(self.weights[1] - self.weights[0])
        likeness = (towards_patients * np.corrcoef(series.T)).sum()
        return max(0, round(15 + 10 * likeness + rng.normal(0, 4)))


def confounds(volumes: int, rng: np.random.Generator) -> pd.DataFrame:
    """fMRIPrep's main columns: a drifting head that now and then jerks, and tissue signals."""
    steps = rng.normal(0, rng.uniform(0.01, 0.035), (volumes, 6))
    jerks = rng.integers(DUMMY_VOLUMES + 1, volumes, rng.poisson(volumes / 60))
    steps[jerks] += rng.normal(0, 0.2, (len(jerks), 6))
    motion = np.cumsum(steps, axis=0) / np.repeat([1, HEAD_RADIUS], 3)
    table = pd.DataFrame(motion, columns=MOTION)
    tissues = ["csf", "white_matter", "global_signal"]
    slow = standardised(rng.normal(size=(volumes, 2)).cumsum(axis=0))
    slow += 0.5 * rng.normal(size=slow.shape)
    table[tissues] = [1200, 900, 1000] + 4 * np.column_stack([slow, slow.mean(axis=1)])
    changes = table.diff().add_suffix("_derivative1")
    parts = [table, changes, (table**2).add_suffix("_power2"), (changes**2).add_suffix("_power2")]
    table = pd.concat(parts, axis=1)
    table["framewise_displacement"] = np.r_[np.nan, np.abs(steps[1:]).sum(axis=1)]
    for volume in range(DUMMY_VOLUMES):
        table[f"non_steady_state_outlier{volume:02d}"] = (np.arange(volumes) == volume).astype(int)
    return table


def nuisance(table: pd.DataFrame, regions: int, rng: np.random.Generator) -> Array:
    """(volume, region): a mix of the confounds, and spikes that only censoring removes."""
    sources = standardised(table[[*MOTION, "csf", "white_matter"]].to_numpy())
    mixed = standardised(sources @ rng.normal(0.5, 1, (sources.shape[1], regions)))
    jerked = (table["framewise_displacement"] > 0.5).to_numpy()
    return mixed + jerked[:, None] * rng.normal(-4, 2, mixed.shape)


def standardised(values: Array) -> Array:
    return (values - values.mean(axis=0)) / values.std(axis=0)
