"""Read what is to be predicted: who is a case and who a control, several groups, or a number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Number, SeveralGroups, Target, TwoGroups
from bids_ecgcn.inputs.phenotypes.columns import (
    UNKNOWN,
    column,
    has_column,
    label_key,
    name_key,
    units_of,
)
from bids_ecgcn.settings.group import TargetSettings

LABEL_COLUMNS = ("group", "diagnosis", "dx")
OTHER_LABEL_COLUMNS = ("dx_group", "pathology")
CONTROLS = frozenset(
    {"control", "controls", "ctrl", "ctl", "ctr", "con", "cont", "hc", "hcs", "nc", "cn", "hv"}
    | {"healthy", "healthycontrol", "healthycontrols", "healthyvolunteer", "normal", "none"}
    | {"normalcontrol", "td", "tdc", "typicallydeveloping", "neurotypical", "unaffected"}
    | {"controlgroup", "nodiagnosis", "neverdepressed", "cognitivelynormal"}
)
MOST_CLASSES_LIKELY = 8  # A column with more values is likelier to hold a number
LEAST_CONTROLS = 0.2  # Their share, in a column with more values than that


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Each row's outcome. A row is either in `values`, or in `left_out` with the reason."""

    kind: type[Target]
    labels: pd.Series  # The column as the table has it
    names: tuple[str, ...]  # Of the groups; of two, controls come first
    values: dict[str, float]  # A number, or a position in `names`
    left_out: dict[str, str]
    unit: str = ""  # Of a number

    @property
    def column(self) -> str:
        return str(self.labels.name)

    def target(self, ids: Sequence[str]) -> Target:
        values = np.array([self.values[each] for each in ids], int if self.names else float)
        return self.kind(values, self.column, self.names, unit=self.unit)


def read_outcomes(table: pd.DataFrame, settings: TargetSettings | None = None) -> Outcomes:
    """The outcome that the settings name; by default a diagnosis with a plain control label."""
    settings = settings or TargetSettings()
    if settings.outcome:
        outcomes = _numbers(column(table, settings.outcome))
        return replace(outcomes, unit=units_of(table).get(outcomes.column, ""))
    name = settings.label_column
    labels = column(table, name, categorical=True) if name else diagnosis_column(table)
    if not settings.classes:
        cases = _spelled(labels, settings.case)
        controls = _spelled(labels, settings.control)
        return grouped(TwoGroups, labels, _controls_and_cases(labels, cases, controls))
    classes = _spelled(labels, settings.classes)
    if len(classes) < 3:
        raise InputError(
            f"--classes takes three or more different labels; {_counts(labels)}. For two, use "
            "--case and --control."
        )
    return grouped(SeveralGroups, labels, [[label] for label in classes])


def grouped(kind: type[Target], labels: pd.Series, groups: Sequence[list[str]]) -> Outcomes:
    """Code each row by the position of its label in `groups`, each of which pools labels."""
    codes = {label: code for code, pooled in enumerate(groups) for label in pooled}
    wanted = " nor ".join(reversed(codes)) if kind is TwoGroups else " nor ".join(codes)
    values = {}
    left_out = {}
    for person, label in labels.items():
        if label in codes:
            values[str(person)] = float(codes[label])
        elif pd.isna(label):
            left_out[str(person)] = f"no {labels.name} in the participants table"
        else:
            left_out[str(person)] = f"{labels.name} is {label}, neither {wanted}"
    return Outcomes(kind, labels, tuple(map(" or ".join, groups)), values, left_out)


def diagnosis_column(table: pd.DataFrame) -> pd.Series:
    """The column that is named as a diagnosis. The participants table's own comes first."""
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
        f" {listing(table.columns, 30)}. Name the diagnosis with --label-column, or a number with"
        " --outcome. --analysis identify needs neither."
    )


def holds_diagnoses(values: pd.Series) -> bool:
    """Whether a column is named as a diagnosis, or has a label that plainly means control."""
    named = name_key(str(values.name)) in map(name_key, (*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS))
    return named or names_controls(values)


def names_controls(values: pd.Series) -> bool:
    """Whether a label means control. `none` and `normal` do not count: eyesight has them too.

    Nor does a rare label among many: NC is also a state, and CN a country.
    """
    keys = values.dropna().astype("str").map(name_key)
    controls = keys.isin(CONTROLS - {"none", "normal"})
    if keys.nunique() > MOST_CLASSES_LIKELY:
        return bool(controls.mean() >= LEAST_CONTROLS)
    return bool(controls.any())


def _numbers(values: pd.Series) -> Outcomes:
    if values.notna().any() and not pd.api.types.is_numeric_dtype(values):
        raise InputError(
            f"--outcome takes a column of numbers, but {_counts(values)}. For groups, use "
            f"--label-column {values.name}."
        )
    if values.nunique() == 2:
        raise InputError(
            f"--outcome needs more than two values, but {_counts(values)}. For two groups, use "
            f"--label-column {values.name} with --case and --control."
        )
    missing = f"no {values.name} in the participants table"
    left_out = dict.fromkeys(values.index[values.isna()], missing)
    return Outcomes(Number, values, (), values.dropna().to_dict(), left_out)


def _spelled(values: pd.Series, typed: Sequence[str]) -> list[str]:
    """The table's spelling of the labels that the user typed, each once."""
    spellings = {label_key(label): label for label in values.dropna().unique()}
    for label in typed:
        if label_key(label) not in spellings:
            raise InputError(
                f"Nobody has the label {label!r}: {_counts(values)}. Choose among these."
            )
    return list(dict.fromkeys(spellings[label_key(label)] for label in typed))


def _controls_and_cases(
    values: pd.Series, cases: list[str], controls: list[str]
) -> list[list[str]]:
    """The labels of the two groups. A group that was not named is inferred, if it is plain."""
    labels = sorted(values.dropna().unique())
    if len(labels) < 2:
        raise InputError(f"Two labels are needed, but {_counts(values)}. Check --label-column.")
    both = [label for label in cases if label in controls]
    if both:
        raise InputError(f"--case and --control both name {listing(both)}; {_counts(values)}.")
    # Beside two real labels, R's NA or a question mark is no third diagnosis.
    real = [label for label in labels if label.lower() not in UNKNOWN - {"none"}]
    candidates = real if len(real) > 1 else labels
    free = [label for label in candidates if label not in cases + controls]
    if not controls:
        plain = [label for label in free if name_key(label) in CONTROLS]
        if cases and len(free) == 1:
            controls = free
        elif len(plain) == 1:
            controls = plain
    others = [label for label in free if label not in controls]
    if not cases and len(others) == 1 and others[0] in real:
        cases = others
    if not cases or not controls:
        several = ", or three or more with --classes" if len(real) > 2 else ""
        if len(real) > MOST_CLASSES_LIKELY:
            several += f". To predict a number, use --outcome {values.name}"
        raise InputError(
            f"Cannot tell patients from controls: {_counts(values)}. Name two of these labels with"
            f" --case and --control{several}."
        )
    return [controls, cases]


def _counts(values: pd.Series) -> str:
    once = values[~pd.MultiIndex.from_arrays([values.index, values]).duplicated()]  # Per person
    counts = [f"{label} ({count})" for label, count in once.value_counts().items()]
    return f"column {values.name} holds {listing(counts, 12) or 'nothing'}"
