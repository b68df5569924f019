"""Join the participant outputs to the participants table, and account for everyone.

`enrol` gives a `Cohort` and its target. A row is a person with their runs pooled or, if the outcome
changes between a person's sessions, one session. Under `--change` it is a person's two visits.
Everyone who is in the table or on disk ends up either as a row or in `Cohort.left_out`. The last
part of the file applies `--include`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bids_ecgcn.cohort import change
from bids_ecgcn.cohort.follow_up import (
    VisitSettings,
    asking_for,
    at_baseline,
    read_follow_up,
    with_reasons,
)
from bids_ecgcn.cohort.phenotypes import categories, own_measures, warn_of_odd_sexes
from bids_ecgcn.connectivity.series import pool_scans
from bids_ecgcn.core.data import (
    NO_OUTPUTS,
    Array,
    AtlasSeries,
    Block,
    Cohort,
    FollowUp,
    LeftOut,
    Scan,
    Visit,
    participants_of,
)
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.evaluation.wording import missed_outcomes, missed_visits, of_the_scans_visit
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning, units_of
from bids_ecgcn.inputs.phenotypes.conditions import Comparison, Condition
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes, read_outcomes
from bids_ecgcn.inputs.phenotypes.encoder import recorded_of
from bids_ecgcn.inputs.phenotypes.participants import (
    Scanned,
    pooled,
    read_one_table,
    read_participants,
    read_visits,
    varies_by_visit,
)
from bids_ecgcn.inputs.phenotypes.user_tables import (
    FIRST_COLUMN,
    is_table_file,
    name_key,
    read_user_table,
)
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.settings.common import KeyColumns
from bids_ecgcn.settings.group import (
    ChangeSettings,
    CohortSettings,
    ExclusionSettings,
    FoldSettings,
)
from bids_ecgcn.store.scans import AtlasScans, ParticipantOutputs, load_outputs

# For these, as in cohort.tsv, what the scans record comes before what the table says.
_MEASURED = {"meanfd": "mean_fd", "repetitiontime": "repetition_time", "tr": "repetition_time"}
_IDS = ("participantid", "participant", "subject", "sub")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EnrolmentSettings(
    FoldSettings, CohortSettings, ChangeSettings, VisitSettings, ExclusionSettings
):
    """All that decides who is analysed."""


class Roster(NamedTuple):
    """The participants table, with a row for each person or for each session."""

    table: pd.DataFrame
    outcomes: Outcomes
    sessions: Scanned  # Each person on disk, with the sessions of their usable runs
    visits: Mapping[str, Visit]  # By row id; empty if the rows are people
    follow_up: FollowUp | None = None


def enrol(
    input_dir: Path, output_dir: Path, settings: EnrolmentSettings, work: WorkFolder | None = None
) -> tuple[Cohort, Target, ParticipantOutputs]:
    """The cohort, its target, and the record of the outputs, whose scans the cohort now holds."""
    if settings.change:
        return _enrol_change(input_dir, output_dir, settings, work)
    outputs = load_outputs(output_dir, at_baseline(output_dir, settings), input_dir, work)
    roster = read_roster(input_dir, outputs.sessions, settings)
    scans, outputs = separate_scans(outputs, roster)
    cohort = join(roster, scans, outputs, settings)
    return cohort, roster.outcomes.target(cohort.ids), outputs


def _enrol_change(
    input_dir: Path, output_dir: Path, settings: EnrolmentSettings, work: WorkFolder | None
) -> tuple[Cohort, Target, ParticipantOutputs]:
    """Enrol each of the two visits as a row, and then pair them."""
    sessions = settings.change
    if settings.session_label and not set(sessions) <= set(settings.session_label):
        raise InputError("--session-label leaves out a session of --change; drop --session-label.")
    try:
        both = replace(settings, session_label=sessions)
        outputs = load_outputs(output_dir, both, input_dir, work)
    except InputError as error:
        raise InputError(str(error).replace("--session-label", "--change")) from error
    scanned = outputs.sessions
    stated = read_visits(input_dir, settings.participants_file, scanned, _key_columns(settings))
    follow_up = None
    if settings.outcome_session:
        first = read_roster(input_dir, dict.fromkeys(scanned, sessions[:1]), settings)
        table, outcomes, _, _, follow_up = first
    else:
        table, outcomes = change.at_first_visit(stated, sessions, settings)
    visits = [Visit(person, session) for person in (*table.index, *scanned) for session in sessions]
    repeated = change.at_both_visits(table, outcomes, stated, sessions)
    roster = Roster(*repeated, scanned, {visit.id: visit for visit in visits}, follow_up)
    scans, outputs = separate_scans(outputs, roster)
    by_visit = join(roster, scans, outputs, settings)
    cohort = change.paired(by_visit, sessions, table, outcomes)
    target = outcomes.target(cohort.ids)
    check_enough(target, cohort.left_out)
    return change.with_changes(cohort, by_visit, stated, sessions, input_dir), target, outputs


def read_roster(
    input_dir: Path,
    sessions: Scanned,
    settings: EnrolmentSettings,
    read: Callable[[pd.DataFrame, EnrolmentSettings], Outcomes] = read_outcomes,
) -> Roster:
    """The rows are sessions if the outcome that `read` finds changes within any person."""
    if settings.outcome_session:
        table, follow_up = read_follow_up(input_dir, sessions, settings)
        outcomes = with_reasons(read(table, asking_for(follow_up, settings)), follow_up)
        return Roster(table, outcomes, sessions, {}, follow_up)
    file = settings.participants_file
    if any(len(own) > 1 for own in sessions.values()):
        by_visit = read_visits(input_dir, file, sessions, _key_columns(settings))
        scanned = [(person, session) for person in sessions for session in sessions[person]]
        visits = {visit.id: visit for visit in starmap(Visit, [*scanned, *by_visit.index])}
        table = _with_row_ids(by_visit)
        # Only those who are on disk decide what a row is.
        on_disk = {*sessions, *(visit.id for visit in starmap(Visit, scanned))}
        outcomes = read(table[table.index.isin(on_disk)], settings)
        known = outcomes.labels.dropna()
        if known.groupby(participants_of(known.index, visits)).nunique().max() > 1:
            log.info(
                "%s differs between a person's sessions, so each session is scored on its own, "
                "and a person's sessions share a fold.",
                outcomes.column,
            )
            return Roster(table, read(table, settings), sessions, visits)
    table = read_participants(input_dir, file, sessions, _key_columns(settings))
    outcomes = read(table, settings)
    labelled = {person: own for person, own in sessions.items() if person in outcomes.values}
    refuse_unasked_pooling(labelled, settings)
    if varies_by_visit(table, outcomes.column):
        log.warning("%s", of_the_scans_visit(outcomes.column))
    return Roster(table, outcomes, sessions, {})


def separate_scans(
    outputs: ParticipantOutputs, roster: Roster
) -> tuple[list[AtlasScans], ParticipantOutputs]:
    """Each atlas's scans by row id, and a copy of `outputs` without scans.

    The caller keeps that copy in place of `outputs`, so that `join` can free the scans.
    """
    by_atlas = []
    for each in (AtlasScans(outputs.atlas, outputs.scans), *outputs.other_atlases):
        by_row = defaultdict(list)
        for person, scans in each.scans.items():
            for scan in scans:
                session = scan.entities.get("ses", "") if roster.visits else ""
                by_row[Visit(person, session).id].append(scan)
        by_atlas.append(AtlasScans(each.atlas, dict(by_row)))
    others = [replace(each, scans={}) for each in outputs.other_atlases]
    return by_atlas, replace(outputs, scans={}, other_atlases=others)


def join(
    roster: Roster,
    by_atlas: Sequence[AtlasScans],
    outputs: ParticipantOutputs,
    settings: EnrolmentSettings,
) -> Cohort:
    """The cohort of those who have scans and an outcome, and pass all conditions.

    `by_atlas` is the working copy of `separate_scans`. Each row is removed from it as its runs are
    pooled, because a large cohort's series do not fit in memory twice.
    """
    table = roster.table
    scans = by_atlas[0].scans
    recorded = pd.DataFrame(map(recorded_of, scans.values()), list(scans))
    warn_of_odd_sexes(table[table.index.isin(list(scans))])
    left_out = _too_much_motion(table, recorded, outputs.settings.get("max_mean_fd"))
    left_out |= _incomplete(roster, set(scans), outputs, settings)
    eligible = recorded.drop(list(left_out), errors="ignore")
    left_out |= not_included(settings.include, table, eligible, scans, roster.visits)
    ids = sorted(set(scans) - set(left_out))
    target = roster.outcomes.target(ids)
    if not (settings.change and ids):  # Visits are counted once they are paired.
        check_enough(target, left_out)
    people = pd.factorize(participants_of(ids, roster.visits))[0]
    if within_people(target, people):  # The task may be the very difference between the visits.
        recorded["protocol"] = recorded["protocol"].str.replace(r"task-[^_ ]*_?", "", regex=True)

    series = []
    own_scans = []
    for row in ids:
        runs = scans.pop(row)
        series.append(pool_scans(runs))
        own_scans.append(runs if len(runs) > 1 else [replace(runs[0], series=series[-1])])
    atlases = [AtlasSeries(by_atlas[0].atlas, series)]
    for each in by_atlas[1:]:
        atlases.append(AtlasSeries(each.atlas, [pool_scans(each.scans.pop(row)) for row in ids]))
    included = table.loc[ids]
    return Cohort(
        tuple(atlases),
        pd.DataFrame(index=included.index),
        gaps_known=all(scan.gaps_known for runs in own_scans for scan in runs),
        features=_features(included, roster, settings),
        precomputed=own_scans[0][0].precomputed,
        scans=own_scans,
        recorded=recorded.loc[ids],
        whole_table=table,
        labels=roster.outcomes.labels,
        visits=roster.visits,
        people=people,
        families=people,
        left_out=left_out,
        follow_up=roster.follow_up,
    )


def within_people(target: Target, people: Array) -> bool:
    """Whether most rows are of someone who has several outcomes, as before and after a drug."""
    outcomes = pd.Series(target.values).groupby(people)
    return bool((outcomes.transform("nunique") > 1).mean() > 0.5)


def check_enough(target: Target, left_out: Mapping[str, LeftOut]) -> None:
    """Refuse a target that nothing can be learnt from, and say who was left out."""
    if isinstance(target, Groups):
        enough = target.sizes.min() >= 2
        counts = zip(target.sizes[::-1], target.names[::-1], strict=True)
        found = ", ".join(f"{size} {name}" for size, name in counts)
    else:
        enough = target.learnable
        found = f"{len(target)} with {len(set(target.values))} values of {target.column}"
    if not enough:
        raise InputError(f"Too few people to compare: {found}.{who_is_left_out(left_out)}")


def who_is_left_out(left_out: Mapping[str, LeftOut]) -> str:
    """A sentence on who was left out and why, to append to an error; empty if nobody was."""
    by_reason = defaultdict(list)
    for person, (_, reason) in sorted(left_out.items()):
        by_reason[reason.rstrip(".")].append(person)
    why = "; ".join(f"{listing(who, 2)}: {reason}" for reason, who in list(by_reason.items())[:3])
    return f" Left out are {why}." if why else ""


def announce_left_out(cohort: Cohort) -> None:
    """Log the most common causes, and who lacks a visit."""
    causes = Counter(each.cause for each in cohort.left_out.values())
    for cause, count in causes.most_common(5):
        log.info("  %d left out: %s", count, cause)
    if cohort.follow_up:
        _announce_missed_outcomes(cohort, cohort.follow_up)
    if any(cohort.missed.values()) and cohort.labels is not None:
        labels = cohort.labels
        groups = None if pd.api.types.is_numeric_dtype(labels) else labels
        missed = _missed_sessions(cohort).reindex(labels.index)
        analysed = labels.index.to_series().isin(cohort.index)
        log.info("%s", missed_visits(missed, analysed, groups))


def _announce_missed_outcomes(cohort: Cohort, follow_up: FollowUp) -> None:
    missed = follow_up.missed(cohort.left_out).reindex(cohort.whole_table.index)
    if missed.notna().any():
        analysed = missed.index.to_series().isin(cohort.index)
        arms = None if follow_up.arms is None else follow_up.arms.reindex(missed.index)
        log.info("%s", missed_outcomes(missed, analysed, arms, follow_up.column))


def _missed_sessions(cohort: Cohort) -> pd.Series:
    missed = {row: " ".join(sessions) for row, sessions in cohort.missed.items() if sessions}
    return pd.Series(missed, dtype="str")


def refuse_unasked_pooling(sessions: Scanned, settings: CommonSettings) -> None:
    """Refuse people with several sessions, unless the user has chosen sessions."""
    asked = any(key == "ses" for key, _ in Selection.of(settings).conditions)
    repeated = [person for person, own in sessions.items() if len(own) > 1]
    if repeated and not asked:
        labels = sorted(set().union(*sessions.values()))
        raise InputError(
            f"Some people have several sessions ({listing(repeated, 3)}), and a later scan can "
            f"give the outcome away. Choose one, as in --session-label {labels[0]}, or pool them "
            f"with --session-label {' '.join(labels)}."
        )


def ledger(cohort: Cohort, target: Target) -> pd.DataFrame:
    """The table of cohort.tsv, with a row for everyone in the user's table or on disk."""
    left_out = cohort.left_out
    everyone = pd.Index(sorted({*cohort.index, *left_out}), name="participant_id")
    truth = target.table(target.guess(len(cohort)))["truth"]
    front = pd.DataFrame(index=everyone).assign(
        included=everyone.isin(cohort.index),
        reason=pd.Series({row: each.reason for row, each in left_out.items()}, dtype="str"),
        cause=pd.Series({row: each.cause for row, each in left_out.items()}, dtype="str"),
        label=cohort.labels,
        truth=truth.set_axis(cohort.index),
    )
    if cohort.of_change:
        front["missed_sessions"] = _missed_sessions(cohort)
    if cohort.follow_up:
        front["missed_outcomes"] = cohort.follow_up.missed(left_out)
        if cohort.follow_up.arms is not None:
            front["arm"] = cohort.follow_up.arms
    twins = {row: " ".join(ids) for row, ids in cohort.kinship.twins.items()}
    details = cohort.phenotypes.drop(columns=front.columns, errors="ignore")
    return front.join(details).assign(identical_to=pd.Series(twins, dtype="str")).reset_index()


def outcome_record(cohort: Cohort, target: Target) -> dict[str, Any]:
    """What the report is told of the outcome, and of the table that it was read from."""
    table = cohort.whole_table
    one_visit = not (cohort.visits or cohort.of_change)
    return target.record | {
        "ColumnUnits": units_of(table),
        "VisitColumn": cohort.follow_up.column if cohort.follow_up else None,
        "OtherVisitsDiffer": one_visit and varies_by_visit(table, target.column),
    }


def with_session_ids(table: pd.DataFrame, visits: Mapping[str, Visit]) -> pd.DataFrame:
    """Where a result's rows are sessions, name them as BIDS does: participant_id and session_id."""
    if not visits or "participant_id" not in table:
        return table
    rows = [visits.get(row, Visit(row)) for row in table["participant_id"]]
    sessions = [f"ses-{row.session}" if row.session else None for row in rows]
    if not any(sessions):
        return table
    table = table.drop(columns="session_id", errors="ignore")
    table["participant_id"] = [row.participant for row in rows]
    table.insert(list(table.columns).index("participant_id") + 1, "session_id", sessions)
    return table


def _with_row_ids(by_visit: pd.DataFrame) -> pd.DataFrame:
    """From an index of (participant, session) to one of row ids."""
    return by_visit.set_axis([Visit(*each).id for each in by_visit.index])


def _incomplete(
    roster: Roster, scanned: set[str], outputs: ParticipantOutputs, settings: EnrolmentSettings
) -> dict[str, LeftOut]:
    """Those who lack a fold, scans, a row or an outcome. A later cause replaces an earlier one."""
    table = roster.table
    reasons: dict[str, str] = {}
    fold_values = categories(table, settings.fold_column)
    if fold_values is not None:
        unplaced = fold_values.index[fold_values.isna()]
        reasons |= dict.fromkeys(unplaced, f"no {fold_values.name} in the participants table")
    selected = {f"sub-{label}" for label in settings.participant_label}
    participants = participants_of(table.index, roster.visits)
    unscanned = set(table.index) - scanned
    for row in unscanned:
        asked = not selected or participants[row] in selected
        reasons[row] = NO_OUTPUTS if asked else "not selected"
        if roster.sessions.get(participants[row]):
            reasons[row] = change.NO_RUN
    reasons |= dict.fromkeys(scanned - set(table.index), "not in the participants table")
    for row, reason in roster.outcomes.left_out.items():
        # An outcome that goes with the session may be missing only because the scan is.
        if not (roster.visits and row in unscanned and pd.isna(roster.outcomes.labels.get(row))):
            reasons[row] = reason
    left_out = {row: LeftOut.of(reason) for row, reason in reasons.items()}
    for person, runs in outputs.people.items():
        for run, problem in runs.unused:
            row = Visit(person, run.entities.get("ses", "")).id
            if problem.by_user and row in roster.visits and row not in scanned:
                left_out[row] = LeftOut(problem.cause, problem.reason)
    for person, reason in outputs.left_out.items():
        left_out[person] = LeftOut(outputs.causes.get(person, reason), reason)
    return left_out


def _too_much_motion(
    table: pd.DataFrame, recorded: pd.DataFrame, limit: float | None
) -> dict[str, LeftOut]:
    """Apply --max-mean-fd to motion that only the table states. The participant level could not."""
    if not limit or not has_column(table, "mean_fd"):
        return {}
    stated = column(table, "mean_fd").reindex(recorded.index)[recorded["mean_fd"].isna()]
    return {
        str(row): LeftOut(
            f"Excluded by --max-mean-fd {limit:g}",
            f"Mean framewise displacement is {motion:.3g} mm in the participants table, "
            f"above --max-mean-fd {limit:g}.",
        )
        for row, motion in stated[stated > limit].items()
    }


def _key_columns(settings: EnrolmentSettings) -> KeyColumns:
    """--id-column may be meant for the file of --features alone."""
    named = settings.key_columns
    if named.id and len(settings.features) == 1 and is_table_file(settings.features[0]):
        with suppress(InputError):
            key = FIRST_COLUMN if named.id == "1" else named.id
            read_user_table(Path(settings.features[0]).expanduser(), [key])
            return replace(named, id_in_features=True)
    return named


def _features(table: pd.DataFrame, roster: Roster, settings: EnrolmentSettings) -> Block | None:
    """The columns that --features names, or all those of the file that it names."""
    names = settings.features
    if not names:
        return None
    path = Path(names[0]).expanduser()
    if len(names) > 1 or has_column(table, names[0]) or not is_table_file(names[0]):
        return own_measures(table, names)
    visits = read_one_table(path, roster.sessions, settings.key_columns)
    own = _with_row_ids(visits) if roster.visits else pooled(visits)
    own.attrs["source"] = path.name
    return own_measures(own.reindex(table.index), own.columns)


def not_included(
    texts: Sequence[str],
    table: pd.DataFrame,
    recorded: pd.DataFrame,
    scans: Mapping[str, Sequence[Scan]],
    visits: Mapping[str, Visit],
) -> dict[str, LeftOut]:
    """The rows that fail a condition of --include, each with the first that it fails.

    `recorded` has the rows that are still in. The other rows of `table` are judged by conditions
    on the table's own columns, so that only the chosen people count as excluded for motion or for
    any other cause.
    """
    if not texts or recorded.empty:
        return {}
    figures = pd.DataFrame([_quality_figures(scans[row]) for row in recorded.index], recorded.index)
    figures = recorded.join(figures).dropna(axis=1, how="all")
    participants = participants_of(table.index, visits)
    left_out: dict[str, LeftOut] = {}
    for condition in map(Condition.parse, texts):
        try:
            failing = _failing(condition, table, participants, figures)
        except InputError as error:
            raise InputError(f'--include "{condition.text}": {error}') from None
        if all(_is_in_table(name, table) for name in condition.columns):
            others = table.index.drop(figures.index)
            failing |= _failing_if_readable(condition, table, participants, others)
        if not failing:
            log.info('Everyone meets --include "%s".', condition.text)
        left_out = failing | left_out
    return left_out


def _failing(
    condition: Condition, table: pd.DataFrame, participants: pd.Series, figures: pd.DataFrame
) -> dict[str, LeftOut]:
    """The rows of `figures` that meet none of the condition's alternatives."""
    cause = f'Excluded by --include "{condition.text}"'
    values = {name: _values(name, table, participants, figures) for name in condition.columns}
    met = np.zeros(len(figures), bool)
    for comparisons in condition.alternatives:
        holding = [_holds(each, values[each.column], table, participants) for each in comparisons]
        met |= np.all(holding, axis=0)
    failing = {}
    for row in figures.index[~met]:
        stated = " and ".join(_in_words(name, each[row]) for name, each in values.items())
        failing[row] = LeftOut(cause, f"{cause}: {stated}.")
    return failing


def _failing_if_readable(
    condition: Condition, table: pd.DataFrame, participants: pd.Series, rows: pd.Index
) -> dict[str, LeftOut]:
    """As `_failing`, but rows with an unreadable cell are found by bisection and passed over."""
    try:
        return _failing(condition, table, participants, pd.DataFrame(index=rows))
    except InputError:
        if len(rows) < 2:
            return {}
        even = _failing_if_readable(condition, table, participants, rows[::2])
        odd = _failing_if_readable(condition, table, participants, rows[1::2])
        return even | odd


def _is_in_table(name: str, table: pd.DataFrame) -> bool:
    key = name_key(name)
    return key in _IDS or (has_column(table, name) and key not in _MEASURED)


def _quality_figures(runs: Sequence[Scan]) -> dict[str, float]:
    """A row's quality figures, over all its runs; NaN where any run lacks the figure."""
    missing = np.any([np.isnan(run.series).all(axis=0) for run in runs], axis=0).sum()
    if runs[0].precomputed:
        return {"missing_regions": float(missing)}
    kept = np.array([run.kept.sum() for run in runs], float)
    seconds = np.array([run.repetition_time for run in runs], float)
    censored = np.array([run.censored_volumes for run in runs], float).sum()
    return {
        "volumes": kept.sum(),
        "seconds": round(kept @ seconds, 3),
        "censored_volumes": censored,
        "censored_percent": 100 * censored / (censored + kept.sum()),
        "degrees_of_freedom": np.array([run.degrees_of_freedom for run in runs], float).sum(),
        "missing_regions": float(missing),
    }


def _values(
    name: str, table: pd.DataFrame, participants: pd.Series, figures: pd.DataFrame
) -> pd.Series:
    """The ids, table column or quality figure that `name` means, for the rows of `figures`."""
    key = name_key(name)
    own = table.loc[figures.index]
    if key in _IDS and not has_column(own, name):
        return participants[own.index]
    stated = column(own, name) if has_column(own, name) else None
    if stated is not None and key not in _MEASURED:
        return stated
    names = {name_key(str(each)): str(each) for each in figures} | _MEASURED
    figure = names.get(meaning(name) or key)
    if figure is not None and figure in figures:
        return figures[figure] if stated is None else figures[figure].fillna(stated)
    if stated is None:
        raise InputError(
            f"there is no column {name!r}. The table has "
            f"{listing(['participant_id', *table.columns], 30)}, and the scans give "
            f"{listing(figures.columns, 30)}."
        )
    return stated


def _holds(
    comparison: Comparison, values: pd.Series, table: pd.DataFrame, participants: pd.Series
) -> pd.Series:
    """Which `values` meet the comparison. Its labels are looked up in the whole table."""
    known = values
    if values.name == "participant_id":
        ids = tuple(f"sub-{each.removeprefix('sub-')}" for each in comparison.values)
        comparison = Comparison(comparison.column, comparison.relation, ids)
        known = participants
    elif has_column(table, comparison.column) and not pd.api.types.is_numeric_dtype(values):
        known = column(table, comparison.column, categorical=True)
    return comparison.holds(values, known)


def _in_words(name: str, value: object) -> str:
    if isinstance(value, str):
        return f"{name} is {value}"
    if pd.isna(value):
        return f"{name} is not known"
    return f"{name} is {value:.7g}" + (" years" if meaning(name) == "age" else "")
