"""`--outcome-session`: an outcome from a later visit, or a number's change between two visits.

The rows stay people, described as they were at the scan. Their table gains a column for the
outcome, named as in "hamd at post", and columns for its baseline value and the time to follow-up.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import pandas as pd

from bids_ecgcn.core.data import FollowUp, Visit
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, name_key, units_of
from bids_ecgcn.inputs.phenotypes.dates import days_between, run_backwards
from bids_ecgcn.inputs.phenotypes.diagnoses import (
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    Outcomes,
    diagnosis_column,
)
from bids_ecgcn.inputs.phenotypes.participants import (
    Scanned,
    read_listed_visits,
    read_participants,
    session_named,
)
from bids_ecgcn.models.adjustment import BASELINE_LABEL, BASELINE_VALUE, BETWEEN_VISITS
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.settings.group import FollowUpSettings, TargetSettings

ARM_COLUMNS = (
    *("arm", "treatment_arm", "study_arm", "treatment", "treatment_group", "intervention"),
    *("allocation", "randomisation", "randomization", *LABEL_COLUMNS, *OTHER_LABEL_COLUMNS),
)
MOST_ARMS = 8
_BASELINE = re.compile("baseline.*|bl|pre.*")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class VisitSettings(FollowUpSettings, CommonSettings):
    """What this module reads of the settings."""


Asked = TypeVar("Asked", bound=VisitSettings)


def at_baseline(output_dir: Path, settings: Asked) -> Asked:
    """For a change from A to B, the scans are those of A unless the user has chosen others."""
    if len(settings.outcome_session) < 2 or settings.session_label or settings.bids_filter_file:
        return settings
    sessions = {path.name.removeprefix("ses-") for path in output_dir.glob("sub-*/ses-*/")}
    first = session_named(settings.outcome_session[0], sessions)
    return replace(settings, session_label=(first,)) if first in sessions else settings


def read_follow_up(
    input_dir: Path, scanned: Scanned, settings: VisitSettings
) -> tuple[pd.DataFrame, FollowUp]:
    """The table by person, with the columns that this module adds. Each person has one session."""
    sessions = set().union(*scanned.values())
    visits = tuple(session_named(visit, sessions) for visit in settings.outcome_session)
    _check_scans(scanned, visits[-1])
    file = settings.participants_file
    listed = read_listed_visits(
        input_dir, file, scanned, settings.key_columns, {*sessions, *visits}
    )
    known = sorted(listed.index.unique(1))
    if not set(visits) <= set(known):
        have = f"list the visits {listing(known, 12)}" if known else "have no column of visits"
        raise InputError(
            f"--outcome-session names {listing([each for each in visits if each not in known])}, "
            f"but the tables {have}. Give a row for each person and visit, with the visit in "
            "session_id or in the column of --session-column."
        )
    if not sessions:
        sessions = {_scanned_visit(known, visits)}
        scanned = dict.fromkeys(scanned, sessions)
    table = read_participants(input_dir, file, scanned, settings.key_columns, visits)
    name = _asked_column(table, settings)
    values = _at_visits(listed, table.index, name, visits, numeric=bool(settings.outcome))
    later = values[visits[-1]]
    if len(visits) == 2:
        title = f"change in {name} from {visits[0]} to {visits[1]}"
        baseline = values[visits[0]]
        outcome = (later - baseline).round(9)
        if outcome.dropna().eq(0).all():
            raise InputError(f"Nobody has a {name} that differs between {' and '.join(visits)}.")
    else:
        title = f"{name} at {visits[0]}"
        baseline = _value_at_scan(table, later, name, title)
        outcome = later
        if settings.outcome and baseline.notna().any():  # Nobody is analysed without one.
            values.insert(0, "/".join(sorted(sessions)), baseline)
            outcome = later.where(baseline.notna())

    added = {title: outcome}
    if baseline.notna().any():
        added[BASELINE_VALUE if settings.outcome else BASELINE_LABEL] = baseline
    starts = {person: min(scanned.get(person) or sessions) for person in table.index}
    if len(visits) == 2:
        starts = dict.fromkeys(starts, visits[0])
    pairs = [Visit(*each) for each in starts.items()] + [Visit(each, visits[-1]) for each in starts]
    days = pd.Series(days_between(input_dir, listed.reindex(pairs), pairs), table.index)
    if run_backwards(days):
        raise InputError(
            f"By the dates or ages, {visits[-1]} came before {min(starts.values())}. "
            "--outcome-session predicts a later visit from an earlier one; swap the two."
        )
    if days.notna().any():
        added[BETWEEN_VISITS] = days
    unit = units_of(table).get(name)
    table = table.assign(**added)
    if unit:
        table.attrs["units"] |= dict.fromkeys(map(name_key, (title, BASELINE_VALUE)), unit)
    gaps = values.isna()
    gaps = gaps[gaps.any(axis=1) & gaps.index.isin(list(scanned))]
    lacking = {str(person): list(gaps.columns[own]) for person, own in gaps.iterrows()}
    recorded = listed.notna().groupby(level=1).any()  # (visit, column)
    only_later = recorded.loc[visits[-1]] & ~recorded[recorded.index.isin(sessions)].any()
    later_columns = tuple(recorded.columns[only_later])
    return table, FollowUp(name, title, visits, _arms(table, name), lacking, later_columns)


def asking_for(follow_up: FollowUp | None, settings: Asked) -> Asked:
    """The settings, with the outcome's new column in the place of the user's."""
    if follow_up is None:
        return settings
    if settings.outcome:
        return replace(settings, outcome=follow_up.title)
    return replace(settings, label_column=follow_up.title)


def with_reasons(outcomes: Outcomes, follow_up: FollowUp | None) -> Outcomes:
    """Name the visit that each person lacks. Someone without a scan is left out for that."""
    if follow_up is None:
        return outcomes
    labelled = outcomes.labels.dropna().index
    reasons = {row: why for row, why in outcomes.left_out.items() if row in labelled}
    reasons |= {row: follow_up.reason(row) for row in follow_up.lacking if row in outcomes.left_out}
    return replace(outcomes, left_out=reasons)


def _check_scans(scanned: Scanned, later: str) -> None:
    sessions = sorted(set().union(*scanned.values()))
    several = any(len(own) > 1 for own in scanned.values())
    if several or (later in sessions and len(sessions) > 1):
        example = next(each for each in sessions if each != later)
        raise InputError(
            f"--outcome-session predicts from one session's scans, and there are "
            f"{listing(sessions)}. Choose the baseline, as in --session-label {example}."
        )


def _scanned_visit(known: Sequence[str], visits: Sequence[str]) -> str:
    """Which visit the scans are of, where they have no session folders."""
    others = [visit for visit in known if visit != visits[-1]] or list(visits)
    if len(visits) == 2:
        others = [visits[0]]
    if len(others) > 1:
        others = [visit for visit in others if _BASELINE.fullmatch(name_key(visit))]
    if len(others) != 1:
        raise InputError(
            f"The scans have no sessions, so nothing tells at which of {listing(known)} they were "
            "taken. Name that visit baseline in the table."
        )
    log.info("The scans have no sessions, and count as those of the visit %s.", others[0])
    return others[0]


def _asked_column(table: pd.DataFrame, settings: TargetSettings) -> str:
    name = settings.outcome or settings.label_column
    return str((column(table, name, categorical=True) if name else diagnosis_column(table)).name)


def _at_visits(
    listed: pd.DataFrame, people: pd.Index, name: str, visits: Sequence[str], numeric: bool
) -> pd.DataFrame:
    """(person, visit): the values that were recorded at these very visits."""
    rows = listed.reindex(pd.MultiIndex.from_product([people, visits]))
    values = pd.Series(index=rows.index, dtype=float)
    if has_column(rows, name):
        values = column(rows, name, categorical=not numeric)
    by_visit = pd.DataFrame({visit: values.xs(visit, level=1) for visit in visits})
    for visit in visits:
        if by_visit[visit].isna().all():
            raise InputError(
                f"Nobody has a {name} at the visit {visit}. If each person has only one {name}, "
                "leave out --outcome-session."
            )
    if numeric and not pd.api.types.is_numeric_dtype(values):
        raise InputError(
            f"--outcome takes a column of numbers, but {name} holds "
            f"{listing(values.dropna().unique(), 3)}. For groups, use --label-column {name}."
        )
    return by_visit


def _value_at_scan(table: pd.DataFrame, later: pd.Series, name: str, title: str) -> pd.Series:
    """The baseline value. Empty where it only repeats the outcome, as if that was recorded once."""
    values = column(table, name, categorical=not pd.api.types.is_numeric_dtype(later))
    both = values.notna() & later.notna()
    if (values[both] != later[both]).any():
        return values
    log.info("No earlier %s differs from %s, so no baseline value is allowed for.", name, title)
    return pd.Series(index=table.index, dtype=float)


def _arms(table: pd.DataFrame, outcome: str) -> pd.Series | None:
    """The column that is named like the arms of a trial, or else like the diagnosis."""
    for name in (name for name in ARM_COLUMNS if has_column(table, name)):
        try:
            arms = column(table, name, categorical=True)
        except InputError:  # Nobody asked for this column, so it must stop nothing.
            continue
        if arms.name != outcome and 1 < arms.nunique() <= MOST_ARMS:
            return arms
    return None
