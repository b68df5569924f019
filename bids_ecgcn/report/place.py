"""The part of a subject's page that says where each quality figure lies in the cohort."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.tables import read_table
from bids_ecgcn.signal.figures import FIGURES
from bids_ecgcn.store.schema import text_columns

USUAL = (0.05, 0.5, 0.95)


@dataclass(frozen=True)
class Check:
    """The usable runs of one quality.tsv."""

    name: str  # Of its analysis
    count: int
    usual: dict[str, list[str]]  # By figure, its quantiles as they are written
    # By subject, the rows. A column `<figure>_rank` has the share of the runs that lie below.
    runs: dict[str, list[dict[str, Any]]]


def latest_check(output_dir: Path) -> Check | None:
    """The check named quality, or else the newest. None without one that can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        paths = output_dir.glob("group/[!.]*/quality.tsv")
        path = max(paths, key=lambda each: (each.parent.name == "quality", each.stat().st_mtime))
        return _read_check(path, path.stat().st_mtime_ns)
    return None


def place_in_cohort(check: Check | None, subject: str) -> str:
    from bids_ecgcn.report.page import render  # --no-reports loads no templates

    runs = check.runs.get(subject, []) if check else []
    return render("place.html", check=check, runs=runs, figures=FIGURES).strip()


@lru_cache(maxsize=2)  # Every subject's page needs it. `_modified` only keys the cache.
def _read_check(path: Path, _modified: int) -> Check:
    rows = read_table(path, text_columns("quality"))
    rows = rows[rows["usable"]]
    values = rows[list(FIGURES)].astype(float).dropna(axis=1, how="all")
    usual = {
        str(name): [FIGURES[str(name)].written(each) for each in column.quantile(USUAL)]
        for name, column in values.items()
    }
    ranks = ((values.rank() - 0.5) / values.count()).add_suffix("_rank")
    runs: dict[str, list[dict[str, Any]]] = {}
    for row in rows.join(ranks).sort_values("run").to_dict("records"):
        known = {str(name): cell for name, cell in row.items() if pd.notna(cell)}
        runs.setdefault(row["participant_id"], []).append(known)
    return Check(path.parent.name, len(rows), usual, runs)
