"""Read the new cohort's table as the saved model needs it. It may hold no outcome at all."""

from dataclasses import replace

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, TwoGroups
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.inputs.phenotypes.diagnoses import (
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    Outcomes,
    diagnosis_column,
    grouped,
    read_outcomes,
)
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.settings.group import TargetSettings
from bids_ecgcn.store.saved_model import SavedModel


def outcomes_for(model: SavedModel, table: pd.DataFrame, settings: TargetSettings) -> Outcomes:
    """With the groups in the model's order. Nobody has a value if the table has no such column."""
    target = model.target
    _check_options(model, settings)
    labels = _column(model, table, settings)
    if labels is None or labels.isna().all():
        nobody = pd.Series(index=table.index, dtype="str", name=target.column)
        return Outcomes(type(target), nobody, target.names, {}, {})
    name = str(labels.name)
    if not isinstance(target, Groups):
        return read_outcomes(table, TargetSettings(outcome=name))
    own = [_spellings(labels, pooled) for pooled in target.names]
    typed = settings.case or settings.control or settings.classes
    if not typed and sum(map(bool, own)) >= min(len(own), labels.nunique()):
        _check_codes(model, labels)
        return replace(grouped(type(target), labels, own), names=target.names)
    if not typed and not isinstance(target, TwoGroups):
        raise InputError(
            f"--model tells {listing(target.names)} apart, but column {name} holds "
            f"{listing(labels.dropna().unique())}. Name its labels with --classes, in that order."
        )
    if not typed and not own[1]:
        raise InputError(
            f"The cases of --model are {target.names[1]}, but column {name} holds "
            f"{listing(labels.dropna().unique())}. Say who counts as a case with --case."
        )
    return _in_models_order(read_outcomes(table, replace(settings, label_column=name)), target)


def _check_options(model: SavedModel, settings: TargetSettings) -> None:
    target, remedy = model.target, "--outcome"
    fitting = {"outcome"}
    if isinstance(target, TwoGroups):
        fitting, remedy = {"label_column", "case", "control"}, "--case and --control"
    elif isinstance(target, Groups):
        fitting, remedy = {"label_column", "classes"}, f"{len(target.names)} labels after --classes"
    miscounted = len(settings.classes) not in (0, len(target.names))
    if miscounted or set(settings.chosen()) - fitting:
        raise InputError(f"--model predicts {target.kind}; name this cohort's with {remedy}.")


def _column(model: SavedModel, table: pd.DataFrame, settings: TargetSettings) -> pd.Series | None:
    """The one that is named, or else the model's. One usual name for a diagnosis suits another."""
    of_groups, trained = isinstance(model.target, Groups), model.study.get("LabelColumn")
    if name := settings.outcome or settings.label_column:
        return column(table, name, categorical=of_groups)
    if trained and has_column(table, trained):
        return column(table, trained, categorical=of_groups)
    usual = (*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS)
    of_diagnosis = of_groups and (not trained or name_key(trained) in map(name_key, usual))
    typed = settings.case or settings.control or settings.classes
    if typed or (of_diagnosis and any(has_column(table, name) for name in usual)):
        return diagnosis_column(table)
    return None


def _spellings(labels: pd.Series, pooled: str) -> list[str]:
    """The table's labels for one of the model's groups, whose name may pool several."""
    keys = {label_key(each) for each in (pooled, *pooled.split(" or "))}
    return [label for label in labels.dropna().unique() if label_key(label) in keys]


def _check_codes(model: SavedModel, labels: pd.Series) -> None:
    """In one study 1 is a patient, and in the next a control."""
    coded = all(name.isdigit() for name in model.target.names)
    if coded and name_key(str(labels.name)) != name_key(model.target.column):
        option = "--case and --control" if isinstance(model.target, TwoGroups) else "--classes"
        raise InputError(
            f"The groups of --model are the codes {listing(model.target.names)}, which may mean "
            f"something else in column {labels.name}. Name the labels with {option}."
        )


def _in_models_order(outcomes: Outcomes, target: Groups) -> Outcomes:
    """Of labels that the user named. Several groups keep the model's names, as its scores do."""
    ours, theirs = ([label_key(name) for name in each.names] for each in (outcomes, target))
    swapped = [key for n, key in enumerate(ours) if key in theirs and theirs[n] != key]
    if not all(key.isdigit() for key in swapped):
        order = "controls and cases" if isinstance(target, TwoGroups) else "groups, in order,"
        raise InputError(
            f"The {order} of --model are {listing(target.names)}, but this call has "
            f"{listing(outcomes.names)}. Name them in the model's way."
        )
    return outcomes if isinstance(target, TwoGroups) else replace(outcomes, names=target.names)
