"""When each visit took place, and so the time between two visits."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Visit
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.columns import PER_YEAR, column, days, has_column
from bids_ecgcn.inputs.phenotypes.participants import SESSION, table_roots
from bids_ecgcn.inputs.phenotypes.user_tables import read_user_table

ACQ_TIME = "acq_time"  # BIDS's name
DATE_COLUMNS = (ACQ_TIME, "scan_date", "mri_date", "session_date", "visit_date", "date")


def days_between(input_dir: Path, table: pd.DataFrame, visits: Sequence[Visit]) -> np.ndarray:
    """(person,): the days from the first visit to the second; NaN where that is not known.

    `visits` has everyone's first visit and then everyone's second, and `table` a row for each. The
    days come from a column of dates, or else from BIDS's acq_time, or else from the ages.
    """
    for name in DATE_COLUMNS:
        with suppress(InputError):
            between = _between(days(column(table, name, categorical=True)))
            if between is not None:
                return between
    roots = table_roots(input_dir)
    between = _between(days(pd.Series([_acq_time(roots, each) for each in visits], dtype="str")))
    if between is None and has_column(table, "age"):
        between = _between(column(table, "age") * PER_YEAR["days"])
    return np.full(len(visits) // 2, np.nan) if between is None else between


def run_backwards(between: pd.Series) -> bool:
    """Whether nearly everyone's second visit came first, as when the two were named in reverse."""
    known = between.dropna()
    return len(known) > 0 and (known < 0).mean() > 0.9


def _between(times: pd.Series | None) -> np.ndarray | None:
    """None if most people's visits have one time, as with an age in whole years or at enrolment."""
    if times is None:
        return None
    first, second = np.split(times.to_numpy(float), 2)
    between = second - first
    known = between[~np.isnan(between)]
    return between.round(1) if len(known) and np.mean(known != 0) > 0.5 else None


def _acq_time(roots: Sequence[Path], visit: Visit) -> str | None:
    """From the person's sessions.tsv, or from the session's scans.tsv."""
    person = visit.participant
    session = f"ses-{visit.session}"
    for root in roots:
        folder = root / person
        for path in (folder / f"{person}_sessions.tsv", folder / session / f"{visit.id}_scans.tsv"):
            if not path.is_file():
                continue
            with suppress(InputError):
                rows = read_user_table(path, [ACQ_TIME]).reindex(columns=[SESSION, ACQ_TIME])
                own = rows[SESSION].isna() | rows[SESSION].isin([session, visit.session])
                if rows.loc[own, ACQ_TIME].notna().any():
                    return rows.loc[own, ACQ_TIME].dropna().iloc[0]
    return None
