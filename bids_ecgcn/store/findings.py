"""What a cohort found, in the form that travels with its model.

Another cohort replicates these findings, and `combine` pools them. They leave the site, so they
hold no person's row, no extreme value, and no mean of fewer than `MIN_MEMBERS` people.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import State

TESTS = ("edges", "networks")
NAMES = ("measure", "source", "target", "highest", "lowest")  # The tests' columns of text


@dataclass(frozen=True, eq=False)
class Findings:
    """A cohort's tests of connections, its Table 1 and its models' performance.

    `edges` and `networks` have the rows of edges.tsv and networks.tsv, in the columns `measure`,
    `source`, `target`, `effect`, `se`, `p` and `q`. The standard error is the cluster-robust one.
    Among several groups there is none, and `highest` and `lowest` name the groups that the effect
    compares. Effects of `pearson` are in Fisher's z, and so comparable between any cohorts. Those
    of `ec` are on the scale of this cohort's group SEM, and cannot be pooled with another's.
    """

    edges: pd.DataFrame
    networks: pd.DataFrame
    demographics: pd.DataFrame  # As demographics.tsv, with p as the only figure of a test
    metrics: pd.DataFrame  # `model`, `metric`, `mean`, `ci_low` and `ci_high` of metrics.tsv
    confounds: list[str]  # What the verdict and the tests allowed for
    folds: int
    repeats: int
    left_out: int  # How many were enrolled and not analysed

    def state(self) -> State:
        """The form in which it is saved. docs/formats.md describes it."""
        values: dict[str, Any] = {
            "Demographics": _as_json(self.demographics),
            "Metrics": _as_json(self.metrics),
            "Confounds": self.confounds,
            "Folds": self.folds,
            "Repeats": self.repeats,
            "LeftOut": self.left_out,
        }
        arrays = {}
        for name in TESTS:
            table = getattr(self, name)
            levels: dict[str, list[str]] = {}
            for column, cells in table.items():
                stored = cells.to_numpy()
                if column in NAMES:
                    codes, names = pd.factorize(cells)
                    stored = codes.astype(np.int32)
                    levels[column] = names.tolist()
                arrays[f"findings/{name}/{column}"] = stored
            values[name.title()] = {"Columns": list(table), "Levels": levels}
        return State(values, arrays)

    @classmethod
    def from_state(cls, state: State) -> Self:
        values = state.values
        edges, networks = (_tests(name, values[name.title()], state.arrays) for name in TESTS)
        return cls(
            edges,
            networks,
            _from_json(values["Demographics"]),
            _from_json(values["Metrics"]),
            values["Confounds"],
            values["Folds"],
            values["Repeats"],
            values["LeftOut"],
        )


def _tests(name: str, layout: Mapping[str, Any], arrays: Mapping[str, Array]) -> pd.DataFrame:
    table = pd.DataFrame({each: arrays[f"findings/{name}/{each}"] for each in layout["Columns"]})
    for column, levels in layout["Levels"].items():
        table[column] = pd.Index(levels, dtype=str)[table[column]]
    return table


def _as_json(table: pd.DataFrame) -> dict[str, Any]:
    rows = table.astype(object).where(table.notna(), None)
    return {"Columns": list(table), "Rows": rows.to_numpy().tolist()}


def _from_json(stored: Mapping[str, Any]) -> pd.DataFrame:
    rows = [[np.nan if cell is None else cell for cell in row] for row in stored["Rows"]]
    return pd.DataFrame(rows, columns=stored["Columns"])
