"""Decide who is a case and who a control."""

from dataclasses import dataclass
from itertools import product

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.cells import UNKNOWN, label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.inputs.phenotypes.user_tables import name_key

LABEL_COLUMNS = ("group", "diagnosis", "dx")
OTHER_LABEL_COLUMNS = ("dx_group", "pathology")
CONTROLS = frozenset(
    {"control", "controls", "ctrl", "ctl", "ctr", "con", "cont", "hc", "hcs", "nc", "cn", "hv"}
    | {"healthy", "healthycontrol", "healthycontrols", "healthyvolunteer", "normal", "none"}
    | {"normalcontrol", "td", "tdc", "typicallydeveloping", "neurotypical", "unaffected"}
    | {"controlgroup", "nodiagnosis", "neverdepressed", "cognitivelynormal"}
)


@dataclass(frozen=True)
class Diagnoses:
    """Everyone in the table is in `labels` (1 = case, 0 = control) or in `left_out` (why)."""

    column: str
    case: str
    control: str
    labels: dict[str, int]
    left_out: dict[str, str]


def read_diagnoses(
    table: pd.DataFrame,
    label_column: str | None = None,
    case: str | None = None,
    control: str | None = None,
) -> Diagnoses:
    """Compare the labels named, or two of which one plainly means control."""
    values = column(table, label_column, categorical=True) if label_column else _default(table)
    name = str(values.name)
    case, control = _pair(values, _spelled(values, case), _spelled(values, control))
    codes = {case: 1, control: 0}
    labels = {str(person): codes[label] for person, label in values.items() if label in codes}
    left_out = {
        str(person): f"no {name} in the participants table"
        if pd.isna(label)
        else f"{name} is {label}, neither {case} nor {control}"
        for person, label in values.items()
        if label not in codes
    }
    return Diagnoses(name, case, control, labels, left_out)


def _default(table: pd.DataFrame) -> pd.Series:
    """The participants table's own columns come before those of other tables."""
    own = table[[name for name in table.attrs.get("own", ()) if name in table]]
    for part, names in product((own, table), (LABEL_COLUMNS, OTHER_LABEL_COLUMNS)):
        found = [column(part, name, categorical=True) for name in names if has_column(part, name)]
        if found and all(values.equals(found[0]) for values in found):
            return found[0]
        if found:
            raise InputError(
                f"The participants table has the columns {listing(v.name for v in found)}."
                " Name the diagnosis with --label-column."
            )
    raise InputError(
        f"The participants table has no column group, diagnosis or dx, only"
        f" {listing(table.columns, 30)}. Name the diagnosis with --label-column."
    )


def _spelled(values: pd.Series, typed: str | None) -> str | None:
    """The table's spelling of a label that the user typed."""
    if typed is None:
        return None
    for label in values.dropna().unique():
        if label_key(label) == label_key(typed):
            return label
    raise InputError(f"Nobody has the label {typed!r}: {_counts(values)}. Choose among these.")


def _pair(values: pd.Series, case: str | None, control: str | None) -> tuple[str, str]:
    labels = sorted(values.dropna().unique())
    if len(labels) < 2:
        raise InputError(f"Two labels are needed, but {_counts(values)}. Check --label-column.")
    if case is not None and case == control:
        raise InputError(f"--case and --control both name {case}; {_counts(values)}.")
    # Beside two real labels, R's NA or a question mark is no third diagnosis.
    real = [label for label in labels if label.lower() not in UNKNOWN - {"none"}]
    free = [label for label in (real if len(real) > 1 else labels) if label not in (case, control)]
    if control is None:
        plain = [label for label in free if name_key(label) in CONTROLS]
        options = free if case is not None and len(free) == 1 else plain
        control = options[0] if len(options) == 1 else None
    if case is None and len(others := [label for label in free if label != control]) == 1:
        case = others[0] if others[0] in real else None
    if case is None or control is None:
        raise InputError(
            f"Cannot tell patients from controls: {_counts(values)}. Name two of these labels with"
            " --case and --control."
        )
    return case, control


def _counts(values: pd.Series) -> str:
    counts = [f"{label} ({count})" for label, count in values.value_counts().items()]
    return f"column {values.name} holds {listing(counts, 12) or 'nothing'}"
