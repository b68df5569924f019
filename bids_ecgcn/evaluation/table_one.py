"""The paper's Table 1: how each phenotype goes with the target.

A number is compared between two groups by Student's and Welch's t, between several by one-way
ANOVA, and with a numeric target by Pearson's r. A category is compared between groups by Pearson's
chi-square, and with a numeric target by one-way ANOVA. Each person counts once. Where people
are in several groups, those tests do not hold, and only a paired t of two groups is given.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups

Row = dict[str, Any]
TESTS = ("test", "statistic", "df", "p", "welch_t", "welch_df", "welch_p", "note")


def table_one(phenotypes: pd.DataFrame, target: Target) -> pd.DataFrame:
    """A row per variable, with its test, and under a categorical one a row of counts per level."""
    people = target.headcount
    if people < len(target):
        phenotypes, target = _by_person(phenotypes, target)
    overlapping = people < len(target)
    members = _sides(target)
    sizes = {f"{side}_n": own.sum() for side, own in members.items()}
    rows = [{"variable": "participants"} | sizes]
    if not isinstance(target, Groups):
        spread = {"all_mean": target.values.mean(), "all_sd": target.values.std(ddof=1)}
        rows.append({"variable": target.column, "all_n": len(target), **spread})
    for name, column in phenotypes.items():
        samples = {side: column[own].dropna() for side, own in members.items()}
        row = {"variable": name} | {f"{side}_n": len(each) for side, each in samples.items()}
        if pd.api.types.is_numeric_dtype(column):
            for side, values in samples.items():
                row |= {f"{side}_mean": values.mean(), f"{side}_sd": values.std()}
            test = _paired_t(samples) if overlapping else _test_of_number(column, samples, target)
            rows.append(row | test)
            continue
        counts = pd.DataFrame({f"{side}_n": each.value_counts() for side, each in samples.items()})
        counts = counts.fillna(0).astype(int).sort_index()
        if overlapping:
            rows.append(row)
        elif isinstance(target, Groups):
            rows.append(row | _chi_square(counts.to_numpy()))
        else:
            by_level = pd.Series(target.values, column.index).groupby(column)
            rows.append(row | _anova([values for _, values in by_level]))
        rows += counts.assign(variable=name, level=counts.index).to_dict("records")
    figures = [f"{side}_{figure}" for side in members for figure in ("n", "mean", "sd")]
    return pd.DataFrame(rows, columns=["variable", "level", *figures, *TESTS])


def _by_person(phenotypes: pd.DataFrame, target: Target) -> tuple[pd.DataFrame, Target]:
    """A row for each person in each of their groups: the mean of a number, or else the first."""
    keys = [target.people, target.values] if isinstance(target, Groups) else [target.people]
    outcomes = pd.Series(target.values).groupby(keys).mean().to_numpy(target.values.dtype)
    columns = {
        name: column.groupby(keys).agg("mean" if pd.api.types.is_numeric_dtype(column) else "first")
        for name, column in phenotypes.items()
    }
    return pd.DataFrame(columns), replace(target, values=outcomes, people=None)


def _sides(target: Target) -> dict[str, Array]:
    """The prefix of each set of columns, and who is described in it."""
    if isinstance(target, TwoGroups):
        return {"case": target.values == 1, "control": target.values == 0}
    if isinstance(target, Groups):
        return {name: target.values == group for group, name in enumerate(target.names)}
    return {"all": np.ones(len(target), bool)}


def _test_of_number(column: pd.Series, samples: Mapping[str, pd.Series], target: Target) -> Row:
    if isinstance(target, TwoGroups):
        return _t_tests(*samples.values())
    if isinstance(target, Groups):
        return _anova(list(samples.values()))
    known = column.notna().to_numpy()
    if known.sum() < 3 or column.nunique() < 2 or not target[known].learnable:
        return {}
    r, p = stats.pearsonr(column[known], target.values[known])
    return {"test": "Pearson's r", "statistic": r, "df": known.sum() - 2, "p": p}


def _paired_t(samples: Mapping[str, pd.Series]) -> Row:
    """Over the people who are in both of two groups. Each sample is indexed by (person, group)."""
    if len(samples) != 2:
        return {}
    cases, controls = (each.droplevel(1) for each in samples.values())
    changes = (cases - controls).dropna()
    if changes.round(9).nunique() < 2:
        return {}
    t, p = stats.ttest_1samp(changes, 0)
    return {"test": "Paired t", "statistic": t, "df": len(changes) - 1, "p": p}


def _t_tests(cases: pd.Series, controls: pd.Series) -> Row:
    counts = np.array([len(cases), len(controls)])
    if counts.min() < 2 or max(cases.nunique(), controls.nunique()) < 2:
        return {}
    # `ttest_ind` itself warns where one group does not vary.
    figures = [cases.mean(), cases.std(), counts[0], controls.mean(), controls.std(), counts[1]]
    pooled = stats.ttest_ind_from_stats(*figures)
    welch = stats.ttest_ind_from_stats(*figures, equal_var=False)
    errors = np.array([cases.var(), controls.var()]) / counts
    return {
        "test": "Student's t",
        "statistic": pooled.statistic,
        "df": counts.sum() - 2,
        "p": pooled.pvalue,
        "welch_t": welch.statistic,
        "welch_df": errors.sum() ** 2 / (errors**2 / (counts - 1)).sum(),
        "welch_p": welch.pvalue,
    }


def _anova(samples: list[pd.Series]) -> Row:
    samples = [each for each in samples if len(each)]
    if len(samples) < 2 or all(each.nunique() < 2 for each in samples):
        return {}
    f, p = stats.f_oneway(*samples)
    note = f"{sum(map(len, samples)) - len(samples)} residual degrees of freedom"
    return {"test": "One-way ANOVA", "statistic": f, "df": len(samples) - 1, "p": p, "note": note}


def _chi_square(counts: Array) -> Row:
    if min(counts.shape) < 2 or not counts.sum(axis=0).all():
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
