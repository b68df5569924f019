"""Read a Python caller's labels as the command line reads a column of the table."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd

from bids_ecgcn.api.inputs import GivenData
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.inputs.phenotypes.columns import MISSING_CODES, column
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes, read_outcomes
from bids_ecgcn.settings.group import TargetSettings

Kind = Literal["classes", "number"]


def outcomes_of(
    people: GivenData, labels: Any, kind: Kind | None, settings: TargetSettings
) -> Outcomes:
    """The outcomes, indexed by row position as text. Without `labels`, they are a phenotype."""
    if kind not in (None, "classes", "number"):
        raise InputError(f"target takes 'classes' or 'number', not {kind!r}.")
    named_groups = settings.case or settings.control or settings.classes
    if (kind == "number" and named_groups) or (kind == "classes" and settings.outcome):
        raise InputError(f"target is {kind!r}, but the settings say otherwise. Drop one of them.")
    name = settings.outcome or settings.label_column
    if labels is not None:
        values = people.one_each(labels, "labels")
        values = values.rename(name or people.column_of(values))
    elif name:
        values = column(people.table, name, categorical=not settings.outcome and kind != "number")
    else:
        raise InputError("Give labels, or name their column with --label-column or --outcome.")
    values = values.set_axis(list(map(str, range(len(people)))))
    name = str(values.name)
    table = values.to_frame()
    table.attrs["source"] = "`labels`"

    unsaid = not (kind or named_groups)
    if settings.outcome or kind == "number" or (unsaid and _is_number(values)):
        return read_outcomes(table, TargetSettings(outcome=name))
    if set(values.dropna()) == {0, 1} and not settings.classes:
        return _cases_are_ones(values, settings)
    found = column(table, name, categorical=True).dropna().unique()
    if kind == "classes" and not named_groups and len(found) > 2:
        settings = replace(settings, classes=tuple(sorted(found)))
    return read_outcomes(table, replace(settings, label_column=name))


def _is_number(values: pd.Series) -> bool:
    """Whether the labels are plainly a number. Several whole numbers are refused as ambiguous."""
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
