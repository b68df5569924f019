"""The discovery cohort's connections and pairs of networks, tested again in a new cohort.

The tests are those of `edge_tests`, given the new cohort's own confounds. A finding is what passed
at a false discovery rate of 5% in discovery. It replicates if it has the same sign, and passes
Benjamini and Hochberg's correction over the findings alone.

A new person's group EC comes from the discovery cohort's edges and penalties (`Template`). Solving
the new cohort's own group SEM would give other edges and another shrinkage.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.analyses.connections import tested_values
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.evaluation.direction import FDR
from bids_ecgcn.evaluation.edge_model import Design, Noise, fit_columns
from bids_ecgcn.evaluation.edge_tests import Tests, find_differences
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.store.saved_model import SavedModel

KEYS = ["measure", "source", "target"]
FEWEST_FOR_A_MAP = 3


@dataclass(frozen=True, eq=False)
class Replication:
    model: SavedModel
    inputs: Inputs  # The new cohort, with the model's first atlas first and in its order
    design: Design
    interpretable: bool  # If not, nothing counts as replicated

    def tables(self) -> dict[str, pd.DataFrame]:
        """All of them, by the name of their file."""
        findings = self.model.findings
        assert findings is not None
        parts = defaultdict(list)
        for measure, discovered in findings.edges.groupby("measure", sort=False):
            pairs = findings.networks[findings.networks["measure"] == measure]
            for name, table in self._of_measure(str(measure), discovered, pairs).items():
                if len(table):
                    parts[name].append(table)
        return {name: pd.concat(each, ignore_index=True) for name, each in parts.items()}

    def _of_measure(
        self, measure: str, discovered: pd.DataFrame, pairs: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        inputs = self.inputs
        if measure == "ec":
            grams = inputs.connectomes.correlations.matrices
            block = inputs.block_of("ec", self.model.parts.template.weights(grams, inputs.compute))
        else:
            block = inputs.block(measure)
        values = tested_values(block)
        networks = inputs.cohort.atlas.regions.get("network")
        # No family-wise p is used, so one flip of signs is enough.
        found = find_differences(values, block.edges, self.design, networks, 1, 0, inputs.compute)
        names = pd.Index(self.model.training.names)
        edges = self._compared(discovered, found.edges, measure, list(names))
        by_network = self._compared(pairs, found.networks, measure, found.network_names)

        both = edges.dropna(subset="effect")
        weights = np.zeros((len(names), len(names)))
        cells = names.get_indexer(both["source"]), names.get_indexer(both["target"])
        weights[cells] = both["effect_discovery"] - both["effect_discovery"].mean()
        p = _map_p(values, block.edges.vectorize(weights), self.design)
        summary = [{"tested": "connections", "measure": measure, **_summary(edges), "p": p}]
        if len(by_network):
            summary.append({"tested": "networks", "measure": measure, **_summary(by_network)})
        return {
            "replication": edges,
            "replication_networks": by_network,
            "replication_summary": pd.DataFrame(summary),
        }

    def _compared(
        self, discovered: pd.DataFrame, tests: Tests, measure: str, names: list[str]
    ) -> pd.DataFrame:
        """A row for each test of the discovery cohort, the clearest there first."""
        here = tests.table(measure, names).set_index(KEYS)
        rows = here.index.get_indexer(pd.MultiIndex.from_frame(discovered[KEYS]))
        known = rows >= 0
        effect, p, q = np.full((3, len(rows)), np.nan)
        effect[known] = tests.effect[rows[known]]
        p[known] = tests.p[rows[known]]
        if "highest" in discovered:  # The same two groups as in discovery, so that it has a sign
            groups = pd.Index(self.model.target.names)
            high, low = (
                groups.get_indexer(discovered[end])[known] for end in ("highest", "lowest")
            )
            effect[known] = tests.means[rows[known], high] - tests.means[rows[known], low]
        is_finding = discovered["q"].to_numpy() <= FDR
        # A finding that is reversed, or cannot be tested here, still counts in the correction.
        same_sign = effect * discovered["effect"].to_numpy() > 0
        q[is_finding] = stats.false_discovery_control(np.where(same_sign, p, 1)[is_finding])
        return discovered[KEYS].assign(
            effect_discovery=discovered["effect"],
            effect=effect,
            p=p,
            q=q,
            replicated=(q <= FDR) & self.interpretable,
        )


def _summary(compared: pd.DataFrame) -> dict[str, float]:
    both = compared[["effect_discovery", "effect"]].dropna()
    findings = compared.dropna(subset="q")
    return {
        "compared": len(both),
        "findings": len(findings),
        "same_sign": (findings["effect"] * findings["effect_discovery"] > 0).sum(),
        "replicated": findings["replicated"].sum(),
        "r": both.corr(min_periods=FEWEST_FOR_A_MAP).iloc[0, 1],
    }


def _map_p(values: Array, weights: Array, design: Design) -> float:
    """The two-sided p of the covariance of two maps, of which `weights` is the centred first.

    Connections are not independent, so the usual p of a correlation would be far too small. But the
    covariance is the effect on one number: each person's weighted sum of (subject, edge) `values`.
    Among several groups the effects compare different groups, and no such number exists.
    """
    if design.tested.shape[1] > 1:
        return np.nan
    sums = np.zeros((len(values), 1))
    for some in column_pieces(values.shape[1], len(values)):
        centred = np.nan_to_num(values[:, some] - mean_of_present(values[:, some]))
        sums[:, 0] += centred @ weights[some]
    fit, _ = fit_columns(sums, design, Noise.of(values, design))
    return float(fit.p[0])
