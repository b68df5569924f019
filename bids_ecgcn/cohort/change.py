"""`--change FROM TO`: a cohort whose row is a person's change between two sessions.

Each of the two visits is first enrolled as a row of its own, so that it meets the usual rules.
`paired` then joins them. The person is described as they were at the first visit, and by how their
motion and the acquisition changed.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.cohort.phenotypes import fit_encoder, recorded_facts
from bids_ecgcn.core.data import NO_OUTPUTS, Cohort, LeftOut, Visit
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import OneGroup
from bids_ecgcn.inputs.phenotypes.columns import has_column, matching_columns
from bids_ecgcn.inputs.phenotypes.dates import days_between, run_backwards
from bids_ecgcn.inputs.phenotypes.diagnoses import (
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    Outcomes,
    diagnosis_column,
    grouped,
    read_outcomes,
)
from bids_ecgcn.inputs.phenotypes.participants import SESSION
from bids_ecgcn.models.adjustment import BETWEEN_VISITS, CHANGES, UNCHANGED
from bids_ecgcn.settings.group import CohortSettings, TargetSettings

NO_RUN = "no usable run in this session"

log = logging.getLogger(__name__)


def at_first_visit(
    stated: pd.DataFrame, sessions: Sequence[str], settings: TargetSettings
) -> tuple[pd.DataFrame, Outcomes]:
    """The table and the outcomes by person, from a table by (person, session).

    Someone who missed the first visit has the row of another. An outcome may stand at either.
    """
    is_first = stated.index.get_level_values(1) == sessions[0]
    rows = stated.iloc[np.argsort(~is_first, stable=True)].drop(columns=SESSION).droplevel(1)
    table = rows[~rows.index.duplicated()].sort_index()
    if _has_no_label(table, settings):
        everyone = pd.Series(OneGroup.names[0], table.index, "str", name=OneGroup.column)
        return table, grouped(OneGroup, everyone, [list(OneGroup.names)])
    labels = read_outcomes(rows, settings).labels
    name = str(labels.name)
    differing = labels.groupby(level=0).nunique().loc[lambda count: count > 1].index
    if len(differing):
        remedy = "Give each person one label, or --label-column none to test the change itself."
        if settings.outcome:
            remedy = f"For its change, add --outcome-session {' '.join(sessions)}."
        raise InputError(
            f"--change takes one {name} for each person, but it differs between the sessions of "
            f"{listing(differing, 3)}. {remedy}"
        )
    table[name] = rows[name].where(labels.notna().to_numpy()).groupby(level=0).first()
    return table, read_outcomes(table, settings)


def _has_no_label(table: pd.DataFrame, settings: TargetSettings) -> bool:
    """Whether the user asks for none, or names none and the table has no groups of its own."""
    if settings.outcome or settings.case or settings.control or settings.classes:
        return False
    if settings.label_column:
        return settings.label_column.lower() == "none"
    has_diagnoses = any(has_column(table, name) for name in (*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS))
    if has_diagnoses and diagnosis_column(table).nunique() > 1:
        return False
    log.info(
        "No groups were found, so the tests ask whether connectivity changed at all. To compare "
        "the arms of a trial, give --label-column."
    )
    return True


def at_both_visits(
    table: pd.DataFrame, outcomes: Outcomes, stated: pd.DataFrame, sessions: Sequence[str]
) -> tuple[pd.DataFrame, Outcomes]:
    """The results of `at_first_visit`, repeated for each visit. Only motion is the visit's own.

    So --include judges the people by how they were before, and the scans one by one.
    """
    visits = [Visit(person, session) for person in table.index for session in sessions]
    people = [visit.participant for visit in visits]
    ids = pd.Index([visit.id for visit in visits])
    repeated = table.loc[people].set_axis(ids)
    for name in matching_columns(table, "mean_fd"):
        if name != outcomes.column:
            repeated[name] = stated[name].reindex(visits).array
    values = outcomes.values
    left_out = outcomes.left_out
    return repeated, replace(
        outcomes,
        labels=outcomes.labels[people].set_axis(ids),
        values={v.id: values[v.participant] for v in visits if v.participant in values},
        left_out={v.id: left_out[v.participant] for v in visits if v.participant in left_out},
    )


def paired(
    by_visit: Cohort, sessions: Sequence[str], table: pd.DataFrame, outcomes: Outcomes
) -> Cohort:
    """A row for each person of whom `by_visit` has both sessions. `table` is by person."""
    left_out = _left_out(by_visit, sessions)
    people = sorted(set(by_visit.participants) - set(left_out))
    first, second = (_at(by_visit, people, session) for session in sessions)
    atlases = zip(first.atlases, second.atlases, strict=True)
    index = pd.Index(people, dtype="str")
    cohort = replace(
        first,
        atlases=tuple(replace(own, later=later.series) for own, later in atlases),
        phenotypes=pd.DataFrame(index=index),
        scans=[[*own, *later] for own, later in zip(first.scans, second.scans, strict=True)],
        recorded=first.recorded.drop(columns="session").set_axis(index),
        whole_table=table,
        labels=outcomes.labels,
        visits={},
        people=np.arange(len(people)),
        families=np.arange(len(people)),
        left_out=left_out,
        missed={person: _missed(by_visit.left_out, person, sessions) for person in table.index},
    )
    both = zip(people, first.series, second.series, strict=True)
    copies = [person for person, own, later in both if np.array_equal(own, later, equal_nan=True)]
    return cohort.without(dict.fromkeys(copies, LeftOut.of("the same scan in both sessions")))


def _at(by_visit: Cohort, people: Sequence[str], session: str) -> Cohort:
    return by_visit.take(by_visit.index.get_indexer([Visit(each, session).id for each in people]))


def _missed(left_out: Mapping[str, LeftOut], person: str, sessions: Sequence[str]) -> list[str]:
    """The sessions for which someone is left out only for want of a usable scan."""
    found = {session: left_out.get(Visit(person, session).id) for session in sessions}
    causes = {session: why.cause for session, why in found.items() if why}
    return list(causes) if set(causes.values()) <= {NO_OUTPUTS, NO_RUN} else []


def _left_out(by_visit: Cohort, sessions: Sequence[str]) -> dict[str, LeftOut]:
    """Why each person is left out. A cause that holds at one visit alone names that session."""
    by_row = by_visit.left_out
    left_out = {row: why for row, why in by_row.items() if row not in by_visit.visits}
    for person in {visit.participant for visit in by_visit.visits.values()} - set(left_out):
        rows = {session: Visit(person, session).id for session in sessions}
        found = {session: by_row[row] for session, row in rows.items() if row in by_row}
        if not found:
            continue
        session = min(found, key=lambda each: found[each].cause == NO_RUN)
        cause, reason = found[session]
        if cause == NO_RUN:
            left_out[person] = LeftOut.of(f"no usable run in session {' or '.join(found)}")
        elif len(found) == 1:
            where = f" (session {session})"
            left_out[person] = LeftOut(cause + where, reason.rstrip(".") + where)
        else:
            left_out[person] = found[session]
    return left_out


def with_changes(
    cohort: Cohort, by_visit: Cohort, stated: pd.DataFrame, sessions: Sequence[str], input_dir: Path
) -> Cohort:
    """Record the confounds of change. One that is nil for everyone, or unknown, is left out.

    A number's change is the second visit's less the first's, and a category's is as in "A to B".
    """
    assert cohort.labels is not None
    visits = [Visit(person, session) for session in sessions for person in cohort.ids]
    both = by_visit.take(by_visit.index.get_indexer([visit.id for visit in visits]))
    table = stated.loc[visits].set_axis(both.index)
    recorded = recorded_facts(both)
    encoder = fit_encoder(table, recorded, CohortSettings(), str(cohort.labels.name))
    facts = encoder.transform(table, recorded)
    first = facts.iloc[: len(cohort)].set_axis(cohort.index)
    second = facts.iloc[len(cohort) :].set_axis(cohort.index)
    changes = pd.DataFrame(index=cohort.index)
    for name in (name for name in CHANGES if name in facts):
        if pd.api.types.is_numeric_dtype(facts[name]):
            change = (second[name] - first[name]).round(9)
        else:
            change = (first[name] + " to " + second[name]).mask(
                first[name] == second[name], UNCHANGED
            )
        if not change.dropna().isin([0, UNCHANGED]).all():
            changes[CHANGES[name]] = change
    changes[BETWEEN_VISITS] = days_between(input_dir, table, visits)
    if run_backwards(changes[BETWEEN_VISITS]):
        log.warning(
            "By the dates or ages, %s came before %s, so each change runs backwards in time. If "
            "you did not mean that, swap the two in --change.",
            *reversed(sessions),
        )
    return replace(cohort, recorded=cohort.recorded.join(changes.dropna(axis=1, how="all")))
