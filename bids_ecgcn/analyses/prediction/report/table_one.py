"""demographics.tsv as a paper prints it: a column for each group, or one for everyone."""

from typing import Any

import pandas as pd

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import count, fixed
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

_TITLES = {
    "age": "Age",
    "sex": "Sex",
    "site": "Site",
    "mean_fd": "Mean FD (mm)",
    "repetition_time": "TR (s)",
    "volumes": "Usable volumes",
    "runs": "Runs",
    "missing_regions": "Missing regions",
    "protocol": "Protocol",
    "scanner": "Scanner",
}
# By the test's name in the table. Another is printed by that name.
_SYMBOLS = {
    "Student's t": "t",
    "Pearson's chi-square": "χ²",
    "Pearson's r": "r",
    "One-way ANOVA": "F",
}


def table_one(results: Results, tests: pd.DataFrame) -> Table:
    """`tests` are some rows of the table."""
    return side_by_side(tests, _sides(results), results.table("demographics").iloc[0])


def by_person(results: Results) -> str:
    """How the table counts people with several sessions. Empty where there are none."""
    if not results.resolved["BySession"]:
        return ""
    if results.numeric:
        return "Each person counts once, with the mean of their sessions."
    return "Each person counts once in each of their groups, which the tests take as independent."


def side_by_side(tests: pd.DataFrame, sides: dict[str, str], sizes: pd.Series) -> Table:
    """`sizes` is the table's first row, which counts everyone."""
    records, is_variable = tests.to_dict("records"), tests["level"].isna()
    names = tests["variable"].replace(_TITLES)
    names = names.where(is_variable, "    " + tests["level"].astype("str"))
    rows = pd.DataFrame([_test(row) for row in records], tests.index)
    columns = [Column("name", "Variable", style="pre")]
    small = tests[[f"{side}_mean" for side in sides]].abs().max(axis=1) < 1
    for n, (side, name) in enumerate(sides.items()):
        size = sizes[f"{side}_n"]
        known = tests[f"{side}_n"].groupby([tests["variable"], is_variable]).transform("sum")
        unknown = (size - known).where(is_variable & (known < size))
        rows[f"side{n}"] = [
            _summary(row, side, total, 3 if is_small else 1)
            for row, total, is_small in zip(records, known, small, strict=True)
        ]
        rows[f"unknown{n}"] = unknown.map("{:.0f} unknown".format, na_action="ignore")
        title = f"{name} (n\N{NBSP}=\N{NBSP}{count(size)})"
        columns.append(Column(f"side{n}", title, style="right", below=f"unknown{n}"))
    columns.append(Column("test", "Test", style="right", below="remark"))
    columns.append(Column("p", "p", lambda p: "" if pd.isna(p) else formats.p_value(p)))
    return table(rows.assign(name=names, p=tests["p"]), columns)


def _sides(results: Results) -> dict[str, str]:
    """The prefix of each set of columns, and its heading."""
    if results.kind is TwoGroups:
        return {"case": results.resolved["Case"], "control": results.resolved["Control"]}
    return results.groups or {"all": "All"}


def _summary(row: dict[str, Any], side: str, known: int, digits: int) -> str:
    """One group's count of a level, or its mean and SD of a number."""
    if pd.notna(row["level"]):
        return f"{count(row[f'{side}_n'])} ({formats.percent(row[f'{side}_n'] / (known or 1))})"
    mean, sd = row[f"{side}_mean"], row[f"{side}_sd"]
    if pd.isna(mean):
        return ""
    return f"{fixed(mean, digits)} ± {fixed(sd, digits)}" if sd > 1e-9 else formats.plain(mean)


def _test(row: dict[str, Any]) -> dict[str, Any]:
    if pd.isna(row["test"]):
        return {}
    symbol = _SYMBOLS.get(row["test"], row["test"])
    welch = f"Welch: t = {fixed(row['welch_t'])}, {formats.p_equals(row['welch_p'])}"
    return {
        "test": f"{symbol}({count(row['df'])}) = {fixed(row['statistic'])}",
        "remark": welch if pd.notna(row["welch_t"]) else row["note"],
    }
