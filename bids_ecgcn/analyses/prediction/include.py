"""`--include`: keep people by any column of the table, or any figure recorded of their scans."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Scan, is_ready_made
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning
from bids_ecgcn.inputs.phenotypes.conditions import Comparison, Condition
from bids_ecgcn.inputs.phenotypes.user_tables import name_key

# As in cohort.tsv, what was measured of these comes before what the table says.
_MEASURED = {"meanfd": "mean_fd", "repetitiontime": "repetition_time", "tr": "repetition_time"}
_IDS = ("participantid", "participant", "subject", "sub")
log = logging.getLogger(__name__)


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
    if is_ready_made(runs[0].series):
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
    key, own = name_key(name), table.loc[figures.index]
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
        comparison, known = Comparison(comparison.column, comparison.relation, ids), _people(table)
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
