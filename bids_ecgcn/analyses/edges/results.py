"""What the tests found."""

from dataclasses import dataclass

import pandas as pd

from bids_ecgcn.core.data import Array


@dataclass(frozen=True, eq=False)
class Tests:
    """One family of tests, with a row for each thing that could be tested.

    With one tested column, `effect` is its coefficient: cases less controls, or the slope. With
    several groups it is the highest adjusted mean less the lowest, and each t is the root of an F.
    """

    sources: Array  # Positions among the regions, or among the networks
    targets: Array
    coefficients: Array  # (row, tested column)
    effect: Array
    t: Array  # Of ordinary least squares
    robust_t: Array  # Allows for unequal variances and for families
    p: Array  # Of `robust_t`, two-sided
    q: Array  # Benjamini and Hochberg's
    p_fwe: Array

    def __len__(self) -> int:
        return len(self.p)

    def table(self, measure: str, names: list[str]) -> pd.DataFrame:
        """`names` are those of the regions, or of the networks."""
        index = pd.Index(names, dtype=str)
        places = {"measure": measure, "source": index[self.sources], "target": index[self.targets]}
        numbers = {"effect": self.effect, "t": self.t, "p": self.p, "q": self.q}
        return pd.DataFrame({**places, **numbers, "p_fwe": self.p_fwe, "robust_t": self.robust_t})


@dataclass(frozen=True, eq=False)
class Component:
    """Connected edges that each pass a loose threshold. The p is the set's, not any one edge's."""

    rows: Array  # Of `Differences.edges`
    p_fwe: float


@dataclass(frozen=True, eq=False)
class Differences:
    edges: Tests
    components: list[Component]  # The network-based statistic, largest first
    networks: Tests  # Of the mean edge between two networks, or within one
    network_names: list[str]
    mean: Tests  # Of the mean of all edges: one row, or none if no edge could be tested
