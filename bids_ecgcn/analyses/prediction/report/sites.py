"""The sites at which the threshold is far off, and what adapting to the sites changed."""

from typing import Any

import pandas as pd

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.adaptation import FEWEST
from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import count, fixed, significant
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

MOST_NAMED = 4
_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "mae": "Mean absolute error",
}


def section(results: Results) -> dict[str, Any]:
    changes = results.optional("adaptation")
    return {
        "far_off": _far_off(results),
        "adapted": not changes.empty,
        "unadapted": [] if changes.empty else changes.loc[~changes["adapted"], "site"].tolist(),
        "changes": _changes(changes),
        "fewest": FEWEST,
    }


def _far_off(results: Results) -> list[str]:
    """A phrase for each of the primary model's sites, the largest first."""
    rows = results.optional("sites", results.models[0])
    # The only site of a cross-validation has the overall figures, which stand beside this.
    if "leans_to" not in rows or (len(rows) == 1 and not results.external):
        return []
    sizes = rows.filter(["cases", "controls", "people"]).sum(axis=1)
    rows = rows.loc[sizes.sort_values(ascending=False, kind="stable").index]
    found = rows.dropna(subset="leans_to").to_dict("records")
    named = "site" in results.included
    phrases = [
        f"{'at ' + row['site'] if named else 'in this cohort'} ({_figures(results, row)})"
        for row in found[:MOST_NAMED]
    ]
    others = [row["site"] for row in found[MOST_NAMED:]]
    return phrases + ([f"also at {formats.joined(others)}"] if others else [])


def _figures(results: Results, row: dict[Any, Any]) -> str:
    if results.numeric:
        return f"too {row['leans_to']}"
    if results.kind is not TwoGroups:
        return f"too many are taken for {row['leans_to']}"
    rates = [name for name in ("sensitivity", "specificity") if pd.notna(row[name])]
    return ", ".join(f"{name} {fixed(row[name])}" for name in rates)


def _changes(changes: pd.DataFrame) -> Table:
    columns = [
        Column("site", "Site"),
        Column("people", "Scored", count),
        Column("adapted", "Adapted"),
    ]
    texts = {}
    for name, title in _TITLES.items():
        if f"{name}_after" in changes:
            number = significant if name == "mae" else fixed
            before, after = (changes[f"{name}_{when}"].map(number) for when in ("before", "after"))
            texts[name] = before + " \N{RIGHTWARDS ARROW} " + after
            columns.append(Column(f"{name}_after", title, written=name))
    return table(changes.assign(**texts), columns)
