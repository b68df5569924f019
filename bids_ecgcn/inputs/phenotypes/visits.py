"""Give each scan its own visit's row of a table, and join the rows of scans that are pooled."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.cells import UNSETTLED
from bids_ecgcn.inputs.phenotypes.columns import column, meaning
from bids_ecgcn.inputs.phenotypes.ids import loose
from bids_ecgcn.inputs.phenotypes.people import RUN_NAMES, VISIT_NAMES, People, differences
from bids_ecgcn.inputs.phenotypes.user_tables import find_name

NO_SESSION = ""

log = logging.getLogger(__name__)


def at_scans(table: People, scans: pd.MultiIndex, sessions: Collection[str]) -> pd.DataFrame:
    """The table's values for each (person, session) of `scans`.

    `sessions` are the labels of all the data set's session folders, whether used or not.
    """
    people, labels = scans.get_level_values(0), scans.get_level_values(1)
    rows = table.rows
    if table.visit_column is None:
        return joined(rows).reindex(people).set_axis(scans)
    visits = rows[table.visit_column].map(lambda text: _folder(text, sessions), "ignore")
    visits = visits.fillna(NO_SESSION).astype("str")
    by_visit = joined(rows.set_index(visits.rename("visit of the row"), append=True))
    of_person = joined(rows, quiet=True).reindex(people).set_axis(scans)
    undated = by_visit.reindex(pd.MultiIndex.from_product([people, [NO_SESSION]])).set_axis(scans)
    values = by_visit.reindex(scans).fillna(undated)

    # What never changes, and was asked of nobody at this visit, was written down once for all.
    asked = rows.notna().groupby(visits.to_numpy()).any().reindex(labels, fill_value=False)
    once = ~asked.set_axis(scans) & ~differences(rows).any()
    once[[name for name in rows if meaning(str(name)) == "sex"]] = True
    once[table.visit_column] = False
    values = values.fillna(of_person.where(once))
    values[labels == NO_SESSION] = of_person[labels == NO_SESSION]

    rowless = scans[(labels != NO_SESSION) & ~scans.isin(by_visit.index) & people.isin(rows.index)]
    stray = visits[~visits.isin([*sessions, NO_SESSION])]
    if len(stray) and sessions:
        log.warning("%s: no session folder is named %s.", table.source, listing(stray.unique()))
    if len(rowless):
        names = (f"{person} ses-{session}" for person, session in rowless)
        log.warning("%s has no row for %s.", table.source, listing(names))
    reasons = _may_be_misnamed(table, rowless, stray).reindex(scans)
    if not sessions:
        reasons[:] = [
            f"{UNSETTLED}{table.source} gives {person} different values at different visits, and"
            " no session folder tells which was scanned. Keep only the scanned visit's row."
            for person in people
        ]
    recorded = rows.notna().groupby(level=0).any().reindex(people, fill_value=False)
    return values.mask(values.isna() & recorded.set_axis(scans), reasons, axis=0).astype("str")


def joined(rows: pd.DataFrame, quiet: bool = False) -> pd.DataFrame:
    """One row for each index value. Where its rows differ, age is their mean and the rest NaN."""
    if rows.index.is_unique:
        return rows
    levels = list(range(rows.index.nlevels))
    one = rows.groupby(level=levels).first()
    differs = differences(rows).reindex(one.index, fill_value=False)
    one = one.mask(differs)
    lost = []
    for name in differs.columns[differs.any()]:
        if meaning(name) == "age":
            with suppress(InputError):
                years = column(rows[[name]], name).groupby(level=levels).mean().dropna()
                one[name] = one[name].fillna(years.map("{:.6f} years".format))
        elif not find_name([name], (*VISIT_NAMES, *RUN_NAMES)):
            lost.append(name)
    if lost and not quiet:
        log.warning(
            "%s count as missing where a person's rows differ; --session-label picks a row.",
            listing(lost),
        )
    return one


def pooled(visits: pd.DataFrame) -> pd.DataFrame:
    """A row per person from a row per (person, session)."""
    rows = visits.droplevel(1)
    if rows.index.is_unique:
        return rows
    reasons = rows.where(rows.apply(lambda values: values.str.startswith(UNSETTLED)))
    rows = rows.mask(reasons.notna())
    one = joined(rows)
    # What changes between others' visits may have changed at a visit that has no value.
    for name in rows.columns[differences(rows).any()]:
        if meaning(name) != "age":
            one[name] = one[name].mask(rows[name].isna().groupby(level=0).any())
    return reasons.groupby(level=0).first().fillna(one)


def _folder(visit: str, sessions: Collection[str]) -> str:
    """The session folder's label that `visit` means, or else `visit` as it is."""
    label = re.sub("(?i)^ses[-_ ]", "", visit)
    alike = [session for session in sessions if loose(session) == loose(label)]
    return alike[0] if len(alike) == 1 else label


def _may_be_misnamed(table: People, rowless: pd.MultiIndex, stray: pd.Series) -> pd.Series:
    """Why a scan without a row has no values, if its person has a row that matches no folder."""
    theirs = stray.groupby(level=0).agg(lambda visits: listing(visits.unique()))
    reasons = [
        f"{UNSETTLED}{table.source} has no row for {person} ses-{session}, and that person's visit"
        f" {theirs[person]} matches no session folder. In the column {table.visit_column}, name"
        " each scanned visit as its folder is named, or add its row."
        if person in theirs
        else None
        for person, session in rowless
    ]
    return pd.Series(reasons, rowless, dtype="str")
