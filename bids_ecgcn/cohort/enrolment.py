"""Join the participant outputs to the participants table, accounting for everyone."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bids_ecgcn.cohort.phenotypes import categories, own_measures, warn_of_odd_sexes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, AtlasSeries, Scan, is_precomputed
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning
from bids_ecgcn.inputs.phenotypes.conditions import Comparison, Condition
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes, read_outcomes
from bids_ecgcn.inputs.phenotypes.encoder import recorded_of
from bids_ecgcn.inputs.phenotypes.participants import (
    Scanned,
    pooled,
    read_one_table,
    read_participants,
    read_visits,
)
from bids_ecgcn.inputs.phenotypes.user_tables import is_table_file, name_key
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.scans import AtlasScans, ParticipantOutputs

# As in cohort.tsv, what was measured of these comes before what the table says.
_MEASURED = {"meanfd": "mean_fd", "repetitiontime": "repetition_time", "tr": "repetition_time"}
_IDS = ("participantid", "participant", "subject", "sub")

log = logging.getLogger(__name__)


class LeftOut(NamedTuple):
    cause: str  # The same words for everyone who is left out for it
    reason: str  # With this person's figures

    @classmethod
    def of(cls, reason: str) -> Self:
        return cls(reason, reason)


@dataclass(frozen=True, eq=False)
class Candidates:
    """The rows of an analysis, from files or from arrays. A row is a person, or one session."""

    atlases: tuple[AtlasSeries, ...]
    table: pd.DataFrame  # As the user gave it, indexed by the rows' ids
    target: Target
    recorded: pd.DataFrame  # What the scans themselves say of motion and acquisition
    runs: list[list[Array]]  # Each row's runs in the first atlas
    people: Array  # (row,): whose it is
    features: pd.DataFrame | None = None
    gaps_known: bool = True
    left_out: Mapping[str, LeftOut] = field(default_factory=dict)
    labels: pd.Series | None = None  # The target as the table has it, of those left out too

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", replace(self.target, people=self.people))

    @property
    def within_people(self) -> bool:
        return _within_people(self.target, self.people)

    def without(self, left_out: Mapping[str, LeftOut]) -> Self:
        kept = np.flatnonzero(~self.table.index.isin(list(left_out)))
        return replace(
            self,
            atlases=tuple(
                replace(each, series=[each.series[n] for n in kept]) for each in self.atlases
            ),
            table=self.table.iloc[kept],
            target=self.target[kept],
            recorded=self.recorded.iloc[kept],
            runs=[self.runs[n] for n in kept],
            people=self.people[kept],
            features=None if self.features is None else self.features.iloc[kept],
            left_out={**self.left_out, **left_out},
        )


def enrol(input_dir: Path, outputs: ParticipantOutputs, settings: GroupSettings) -> Candidates:
    """Takes the included people's scans out of `outputs`, so that no series is held twice."""
    return joined(*read_tables(input_dir, outputs.sessions, settings), outputs, settings)


def joined(
    table: pd.DataFrame,
    outcomes: Outcomes,
    by_session: bool,
    outputs: ParticipantOutputs,
    settings: GroupSettings,
) -> Candidates:
    sessions = outputs.sessions
    by_atlas = [AtlasScans(outputs.atlas, outputs.scans), *outputs.other_atlases]
    scans = [_rows(each.scans, by_session) for each in by_atlas]
    recorded = pd.DataFrame(map(recorded_of, scans[0].values()), list(scans[0]))
    warn_of_odd_sexes(table[table.index.isin(list(scans[0]))])
    left_out = _left_out(table, set(scans[0]), outputs, outcomes, settings)
    left_out = _movers(table, recorded, outputs.settings.get("max_mean_fd")) | left_out
    eligible = recorded.drop(list(left_out), errors="ignore")
    for row, why in not_included(settings.include, table, eligible, scans[0]).items():
        left_out[row] = LeftOut(*why)
    ids = sorted(set(scans[0]) - set(left_out))
    target = outcomes.target(ids)
    check_enough(target, left_out)
    people = np.array([row.partition("_")[0] for row in ids])
    if _within_people(target, people):  # The task may be the very difference between the visits.
        recorded["protocol"] = recorded["protocol"].str.replace(r"task-[^_ ]*_?", "", regex=True)
    gaps_known = all(scan.gaps_known for row in ids for scan in scans[0][row])
    several = {
        row: [scan.series for scan in scans[0][row]] for row in ids if len(scans[0][row]) > 1
    }
    atlases = tuple(
        AtlasSeries(each.atlas, [pool([scan.series for scan in own.pop(row)]) for row in ids])
        for each, own in zip(by_atlas, scans, strict=True)
    )
    return Candidates(
        atlases,
        table.loc[ids],
        target,
        recorded.loc[ids],
        [several.get(row, [only]) for row, only in zip(ids, atlases[0].series, strict=True)],
        pd.factorize(people)[0],
        _features(table.loc[ids], sessions, by_session, settings),
        gaps_known,
        left_out,
        outcomes.labels,
    )


def _within_people(target: Target, people: Array) -> bool:
    """Whether most rows are of someone who has several outcomes, as before and after a drug."""
    outcomes = pd.Series(target.values).groupby(people)
    return bool((outcomes.transform("nunique") > 1).mean() > 0.5)


def check_enough(target: Target, left_out: Mapping[str, LeftOut]) -> None:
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
    """A sentence to follow an error, or nothing."""
    by_reason = defaultdict(list)
    for person, (_, reason) in sorted(left_out.items()):
        by_reason[reason.rstrip(".")].append(person)
    why = "; ".join(f"{listing(who, 2)}: {reason}" for reason, who in list(by_reason.items())[:3])
    return f" Left out are {why}." if why else ""


def read_tables(
    input_dir: Path,
    sessions: Scanned,
    settings: GroupSettings,
    read: Callable[[pd.DataFrame, GroupSettings], Outcomes] = read_outcomes,
) -> tuple[pd.DataFrame, Outcomes, bool]:
    """The table and its outcomes; by session, if the outcome changes between anyone's sessions."""
    file = settings.participants_file
    named = settings.key_columns
    if any(len(own) > 1 for own in sessions.values()):
        visits = _by_scan(read_visits(input_dir, file, sessions, named))
        outcomes = read(visits, settings)
        known = outcomes.labels.dropna()
        if known.groupby(lambda row: row.partition("_")[0]).nunique().max() > 1:
            log.info(
                "%s differs between a person's sessions, so each session is scored on its own, "
                "and a person's sessions share a fold.",
                outcomes.column,
            )
            return visits, outcomes, True
    table = read_participants(input_dir, file, sessions, named)
    outcomes = read(table, settings)
    refuse_unasked_pooling({p: sessions[p] for p in sessions if p in outcomes.values}, settings)
    return table, outcomes, False


def refuse_unasked_pooling(sessions: Scanned, settings: GroupSettings) -> None:
    asked = any(key == "ses" for key, _ in Selection.of(settings).conditions)
    if not asked and (repeated := [person for person, own in sessions.items() if len(own) > 1]):
        labels = sorted(set().union(*sessions.values()))
        raise InputError(
            f"Some people have several sessions ({listing(repeated, 3)}), and a later scan can "
            f"give the outcome away. Choose one, as in --session-label {labels[0]}, or pool them "
            f"with --session-label {' '.join(labels)}."
        )


def _row_id(person: str, session: str) -> str:
    return f"{person}_ses-{session}" if session else person


def split_ids(table: pd.DataFrame) -> pd.DataFrame:
    """Where rows are sessions, give their ids as BIDS does: a participant_id and a session_id."""
    if "participant_id" not in table or not table["participant_id"].str.contains("_ses-").any():
        return table
    parts = table["participant_id"].str.partition("_")
    table = table.drop(columns="session_id", errors="ignore").assign(participant_id=parts[0])
    place = list(table.columns).index("participant_id") + 1
    table.insert(place, "session_id", parts[2].where(parts[2] != ""))
    return table


def _by_scan(visits: pd.DataFrame) -> pd.DataFrame:
    return visits.set_axis([_row_id(*each) for each in visits.index])


def _rows(scans: dict[str, list[Scan]], by_session: bool) -> dict[str, list[Scan]]:
    """Empties `scans`."""
    rows = defaultdict(list)
    for person in list(scans):
        for scan in scans.pop(person):
            rows[_row_id(person, scan.entities.get("ses", "") if by_session else "")].append(scan)
    return dict(rows)


def _left_out(
    table: pd.DataFrame,
    scanned: set[str],
    outputs: ParticipantOutputs,
    outcomes: Outcomes,
    settings: GroupSettings,
) -> dict[str, LeftOut]:
    """Why each one who is left out is; a later cause takes the place of an earlier one."""
    reasons: dict[str, str] = {}
    fold_values = categories(table, settings.fold_column)
    if fold_values is not None:
        unplaced = fold_values.index[fold_values.isna()]
        reasons |= dict.fromkeys(unplaced, f"no {fold_values.name} in the participants table")
    for row in set(table.index) - scanned:
        asked = not settings.participant_label or row[4:] in settings.participant_label
        reasons[row] = "no participant outputs" if asked else "not selected"
    reasons |= dict.fromkeys(scanned - set(table.index), "not in the participants table")
    left_out = {row: LeftOut.of(reason) for row, reason in (reasons | outcomes.left_out).items()}
    for person, reason in outputs.left_out.items():
        left_out[person] = LeftOut(outputs.causes.get(person, reason), reason)
    return left_out


def _movers(table: pd.DataFrame, recorded: pd.DataFrame, limit: float | None) -> dict[str, LeftOut]:
    """The participant level could not apply its limit to motion that only the table knows."""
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


def _features(
    table: pd.DataFrame, sessions: Scanned, by_session: bool, settings: GroupSettings
) -> pd.DataFrame | None:
    """The columns that --features names, or all those of the file that it names."""
    names = settings.features
    if not names:
        return None
    path = Path(names[0]).expanduser()
    if len(names) > 1 or has_column(table, names[0]) or not is_table_file(names[0]):
        return own_measures(table, names)
    visits = read_one_table(path, sessions, settings.key_columns)
    own = _by_scan(visits) if by_session else pooled(visits)
    own.attrs["source"] = path.name
    return own_measures(own.reindex(table.index), own.columns)


def not_included(
    texts: Sequence[str],
    table: pd.DataFrame,
    recorded: pd.DataFrame,
    scans: Mapping[str, Sequence[Scan]],
) -> dict[str, tuple[str, str]]:
    """The cause and the reason of each row that fails a condition, by the first.

    The rows of `table` that are left out already are judged by the conditions on its own columns,
    so that only the chosen people count as excluded for motion or any other cause.
    """
    if not texts or recorded.empty:
        return {}
    figures = pd.DataFrame([_figures(scans[row]) for row in recorded.index], recorded.index)
    figures = recorded.join(figures).dropna(axis=1, how="all")
    left_out: dict[str, tuple[str, str]] = {}
    for condition in map(Condition.parse, texts):
        try:
            failing = _failing(condition, table, figures)
        except InputError as error:
            raise InputError(f'--include "{condition.text}": {error}') from None
        if all(_is_in_table(name, table) for name in condition.columns):
            failing |= _failing_if_readable(condition, table, table.index.drop(figures.index))
        if not failing:
            log.info('Everyone meets --include "%s".', condition.text)
        left_out = failing | left_out
    return left_out


def _failing(
    condition: Condition, table: pd.DataFrame, figures: pd.DataFrame
) -> dict[str, tuple[str, str]]:
    """Among the rows of `figures`."""
    cause = f'Excluded by --include "{condition.text}"'
    values = {name: _values(name, table, figures) for name in condition.columns}
    met = [
        np.all([_holds(each, values[each.column], table) for each in own], axis=0)
        for own in condition.alternatives
    ]
    failing = {}
    for row in figures.index[~np.any(met, axis=0)]:
        stated = " and ".join(_stated(name, each[row]) for name, each in values.items())
        failing[row] = (cause, f"{cause}: {stated}.")
    return failing


def _failing_if_readable(
    condition: Condition, table: pd.DataFrame, rows: pd.Index
) -> dict[str, tuple[str, str]]:
    """A bad cell of someone who is left out anyway stops nothing; they keep their own cause."""
    try:
        return _failing(condition, table, pd.DataFrame(index=rows))
    except InputError:
        failing: dict[str, tuple[str, str]] = {}
        for half in (rows[::2], rows[1::2]) if len(rows) > 1 else ():
            failing |= _failing_if_readable(condition, table, half)
        return failing


def _is_in_table(name: str, table: pd.DataFrame) -> bool:
    key = name_key(name)
    return key in _IDS or (has_column(table, name) and key not in _MEASURED)


def _figures(runs: Sequence[Scan]) -> dict[str, float]:
    """Over a row's runs together; NaN where any run does not say."""
    missing = np.any([np.isnan(run.series).all(axis=0) for run in runs], axis=0).sum()
    if is_precomputed(runs[0].series):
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


def _values(name: str, table: pd.DataFrame, figures: pd.DataFrame) -> pd.Series:
    """Of the rows of `figures`."""
    key = name_key(name)
    own = table.loc[figures.index]
    if key in _IDS and not has_column(own, name):
        return _people(own)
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


def _holds(comparison: Comparison, values: pd.Series, table: pd.DataFrame) -> pd.Series:
    known = values
    if values.name == "participant_id":
        ids = tuple(f"sub-{each.removeprefix('sub-')}" for each in comparison.values)
        comparison = Comparison(comparison.column, comparison.relation, ids)
        known = _people(table)
    elif has_column(table, comparison.column) and not pd.api.types.is_numeric_dtype(values):
        known = column(table, comparison.column, categorical=True)
    return comparison.holds(values, known)


def _people(table: pd.DataFrame) -> pd.Series:
    """A row can be one session of a person."""
    people = [row.partition("_")[0] for row in table.index]
    return pd.Series(people, table.index, name="participant_id")


def _stated(name: str, value: object) -> str:
    if isinstance(value, str):
        return f"{name} is {value}"
    if pd.isna(value):
        return f"{name} is not known"
    return f"{name} is {value:.7g}" + (" years" if meaning(name) == "age" else "")
