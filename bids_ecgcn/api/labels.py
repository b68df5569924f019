"""What `cross_validate` is to predict, read from the labels as the command line reads a column."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd

from bids_ecgcn.api.people import People
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.inputs.phenotypes.cells import MISSING_CODES
from bids_ecgcn.inputs.phenotypes.columns import column
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes, read_outcomes
from bids_ecgcn.settings.group import TargetSettings

Kind = Literal["classes", "number"]


def outcomes_of(
    people: People, labels: Any, kind: Kind | None, settings: TargetSettings
) -> Outcomes:
    """By each row's position, as text. Without `labels`, they are a column of the phenotypes."""
    if kind not in (None, "classes", "number"):
        raise InputError(f"target takes 'classes' or 'number', not {kind!r}.")
    named_groups = settings.case or settings.control or settings.classes
    if (kind == "number" and named_groups) or (kind == "classes" and settings.outcome):
        raise InputError(f"target is {kind!r}, but the settings say otherwise. Drop one of them.")
    rows, name = list(map(str, range(len(people)))), settings.outcome or settings.label_column
    if labels is None and not name:
        raise InputError("Give labels, or name their column with --label-column or --outcome.")
    if labels is None:
        assert name is not None
        values = column(people.table, name, categorical=not settings.outcome and kind != "number")
    else:
        values = people.one_each(labels, "labels")
        values = values.rename(name or people.column_of(values))
    values, name = values.set_axis(rows), str(values.name)

    unsaid = not (kind or named_groups)
    if settings.outcome or kind == "number" or (unsaid and _is_number(values)):
        return read_outcomes(_table(values), TargetSettings(outcome=name))
    if set(values.dropna()) == {0, 1} and not settings.classes:
        return _cases_are_ones(values, settings)
    found = column(_table(values), name, categorical=True).dropna().unique()
    if kind == "classes" and not named_groups and len(found) > 2:
        settings = replace(settings, classes=tuple(sorted(found)))
    return read_outcomes(_table(values), replace(settings, label_column=name))


def _table(values: pd.Series) -> pd.DataFrame:
    table = values.to_frame()
    table.attrs["source"] = "`labels`"
    return table


def _is_number(values: pd.Series) -> bool:
    known = values.dropna()
    if not pd.api.types.is_numeric_dtype(known) or known[~known.isin(MISSING_CODES)].nunique() < 3:
        return False
    if (known % 1).any():
        return True
    raise InputError(
        f"The labels are whole numbers ({listing(sorted(known.unique()), 5)}), which could be a "
        "score or the codes of groups. Say which, with target='number' or target='classes'."
    )


def _cases_are_ones(values: pd.Series, settings: TargetSettings) -> Outcomes:
    if not ({*settings.case} <= {"1", "True"} and {*settings.control} <= {"0", "False"}):
        raise InputError("Here 1 is always a case; give `1 - labels` in place of case or control.")
    left_out = dict.fromkeys(values.index[values.isna()], f"no {values.name}")
    known = {str(row): float(value) for row, value in values.dropna().items()}
    return Outcomes(TwoGroups, values, TwoGroups.names, known, left_out)
