"""The paper's Table 1: cases against controls in any phenotypes."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array

GROUPS = {"case": 1, "control": 0}
COLUMNS = [
    *("variable", "level"),
    *(f"{group}_{figure}" for group in GROUPS for figure in ("n", "mean", "sd")),
    *("test", "statistic", "df", "p", "welch_t", "welch_df", "welch_p", "note"),
]


def table_one(phenotypes: pd.DataFrame, labels: Array) -> pd.DataFrame:
    """A row per variable, with its test, and under a categorical one a row of counts per level."""
    rows = [{"variable": "participants", "case_n": labels.sum(), "control_n": (1 - labels).sum()}]
    for name, column in phenotypes.items():
        samples = {group: column[labels == label].dropna() for group, label in GROUPS.items()}
        head = {"variable": name} | {f"{group}_n": len(each) for group, each in samples.items()}
        if pd.api.types.is_numeric_dtype(column):
            rows.append(head | _numeric(samples))
            continue
        counts = pd.DataFrame({f"{g}_n": each.value_counts() for g, each in samples.items()})
        counts = counts.fillna(0).astype(int).sort_index()
        rows.append(head | _chi_square(counts.to_numpy()))
        rows += counts.assign(variable=name, level=counts.index).to_dict("records")
    return pd.DataFrame(rows, columns=COLUMNS)


def _numeric(samples: dict[str, pd.Series]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for group, values in samples.items():
        row |= {f"{group}_mean": values.mean(), f"{group}_sd": values.std()}
    counts = np.array([len(values) for values in samples.values()])
    if counts.min() < 2 or not row["case_sd"] + row["control_sd"]:
        return row
    figures = [f for each in samples.values() for f in (each.mean(), each.std(), len(each))]
    pooled, welch = (stats.ttest_ind_from_stats(*figures, equal_var=same) for same in (True, False))
    errors = np.array([each.var() for each in samples.values()]) / counts
    return row | {
        "test": "Student's t",
        "statistic": pooled.statistic,
        "df": counts.sum() - 2,
        "p": pooled.pvalue,
        "welch_t": welch.statistic,
        "welch_df": errors.sum() ** 2 / (errors**2 / (counts - 1)).sum(),
        "welch_p": welch.pvalue,
    }


def _chi_square(counts: Array) -> dict[str, Any]:
    if len(counts) < 2 or not counts.sum(axis=0).all():
        return {}
    result = stats.chi2_contingency(counts, correction=False)
    small = (result.expected_freq < 5).sum()
    return {
        "test": "Pearson's chi-square",
        "statistic": result.statistic,
        "df": result.dof,
        "p": result.pvalue,
        "note": f"{small} of {counts.size} expected counts are under 5" if small else None,
    }
