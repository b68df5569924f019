"""The cohort that `group --model` tests a saved model on, and its outcomes.

Everyone with a scan and a readable row is scored, whether or not they have an outcome. The outcomes
are read in the model's terms: its column, and its groups in its order.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.cohort.enrolment import (
    EnrolmentSettings,
    Roster,
    join,
    read_roster,
    refuse_unasked_pooling,
    separate_scans,
)
from bids_ecgcn.cohort.follow_up import asking_for, at_baseline, with_reasons
from bids_ecgcn.cohort.phenotypes import columns, fit_encoder, with_phenotypes
from bids_ecgcn.cohort.scoring import InputSchema, check_outputs, with_models_headers
from bids_ecgcn.core.data import Cohort, LeftOut
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Number, Target, TwoGroups
from bids_ecgcn.inputs.phenotypes.columns import bad_rows, column, has_column, label_key
from bids_ecgcn.inputs.phenotypes.diagnoses import (
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    Outcomes,
    diagnosis_column,
    grouped,
    read_outcomes,
)
from bids_ecgcn.inputs.phenotypes.participants import NoParticipants, Scanned
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.settings.group import TargetSettings
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs

BAD_CELL = "A cell of the participants table cannot be read"
FEWEST_OF_A_GROUP = 2
FEWEST_FOR_A_NUMBER = 5


def enrol_external(
    model: SavedModel, input_dir: Path, output_dir: Path, settings: EnrolmentSettings
) -> tuple[Cohort, Outcomes, ParticipantOutputs]:
    """As `enrol`, but the cohort includes those who have no outcome."""
    outputs = _load_outputs(model, input_dir, output_dir, at_baseline(output_dir, settings))
    outputs = with_models_headers(model, outputs)
    check_outputs(model, outputs)
    roster = _read_roster(model, input_dir, outputs.sessions, settings)
    unreadable = {row: LeftOut(BAD_CELL, why) for row, why in roster.outcomes.left_out.items()}
    roster = roster._replace(table=roster.table.drop(index=list(unreadable)))
    scans, outputs = separate_scans(outputs, roster)
    cohort = join(roster, scans, outputs, settings)
    schema = InputSchema.of(model)
    cohort = replace(
        cohort,
        left_out={**cohort.left_out, **unreadable},
        features=schema.measures(schema.stated(cohort.table)),
    )
    asked = asking_for(roster.follow_up, settings).only(TargetSettings)
    outcomes = with_reasons(outcomes_for(model, roster.table, asked), roster.follow_up)
    return with_phenotypes(cohort, settings, outcomes.column), outcomes, outputs


def known_outcomes(cohort: Cohort, outcomes: Outcomes) -> Target:
    """The target of those rows that have an outcome."""
    return outcomes.target([row for row in cohort.index if row in outcomes.values])


def is_testable(cohort: Cohort, outcomes: Outcomes) -> bool:
    """Whether enough people have an outcome to test the scores."""
    target = known_outcomes(cohort, outcomes)
    if isinstance(target, Groups):
        return bool(target.sizes.min() >= FEWEST_OF_A_GROUP)
    return len(target) >= FEWEST_FOR_A_NUMBER and target.learnable


def rows_to_test(cohort: Cohort, outcomes: Outcomes) -> tuple[Cohort, Target]:
    """The rows with an outcome. If nothing can be tested, all rows, with a constant target."""
    if not is_testable(cohort, outcomes):
        return replace(cohort, features=None), Number(np.zeros(len(cohort)), outcomes.column, ())
    cohort = cohort.without({row: LeftOut.of(why) for row, why in outcomes.left_out.items()})
    return cohort, known_outcomes(cohort, outcomes)


def note_on_outcome(table: pd.DataFrame, outcomes: Outcomes) -> str | None:
    """What to tell someone whose table has no column of outcomes, perhaps through a typing slip."""
    if table.columns.empty or has_column(table, outcomes.column):
        return None
    what = "outcome" if outcomes.kind is Number else "diagnosis"
    option = "--outcome" if outcomes.kind is Number else "--label-column"
    return (
        f"No {what} column was found: the model's is {outcomes.column}, and the participants table "
        f"has {listing(table.columns, 30)}. To test the scores, name it with {option}."
    )


def outcomes_for(model: SavedModel, table: pd.DataFrame, settings: TargetSettings) -> Outcomes:
    """The outcomes, with the groups in the model's order. Without the column, nobody has one."""
    target = model.target
    _check_options(target, settings)
    labels = _outcome_column(model, table, settings)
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


def _check_options(target: Target, settings: TargetSettings) -> None:
    """Refuse options for another kind of target than the model's."""
    remedy = "--outcome"
    fitting = {"outcome"}
    if isinstance(target, TwoGroups):
        fitting = {"label_column", "case", "control"}
        remedy = "--case and --control"
    elif isinstance(target, Groups):
        fitting = {"label_column", "classes"}
        remedy = f"{len(target.names)} labels after --classes"
    miscounted = len(settings.classes) not in (0, len(target.names))
    if miscounted or set(settings.chosen()) - fitting:
        raise InputError(f"--model predicts {target.kind}; name this cohort's with {remedy}.")


def _outcome_column(
    model: SavedModel, table: pd.DataFrame, settings: TargetSettings
) -> pd.Series | None:
    """The column that is named, or the model's own, or one with a usual name for a diagnosis."""
    of_groups = isinstance(model.target, Groups)
    trained = model.study.get("LabelColumn")
    name = settings.outcome or settings.label_column
    if name:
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
    """Refuse numeric codes in another column: 1 is a patient here, and a control elsewhere."""
    coded = all(name.isdigit() for name in model.target.names)
    if coded and name_key(str(labels.name)) != name_key(model.target.column):
        option = "--case and --control" if isinstance(model.target, TwoGroups) else "--classes"
        raise InputError(
            f"The groups of --model are the codes {listing(model.target.names)}, which may mean "
            f"something else in column {labels.name}. Name the labels with {option}."
        )


def _in_models_order(outcomes: Outcomes, target: Groups) -> Outcomes:
    """Check the order of the labels that the user named. Several groups get the model's names."""
    ours = list(map(label_key, outcomes.names))
    theirs = list(map(label_key, target.names))
    swapped = [key for n, key in enumerate(ours) if key in theirs and theirs[n] != key]
    if not all(key.isdigit() for key in swapped):
        order = "controls and cases" if isinstance(target, TwoGroups) else "groups, in order,"
        raise InputError(
            f"The {order} of --model are {listing(target.names)}, but this call has "
            f"{listing(outcomes.names)}. Name them in the model's way."
        )
    return outcomes if isinstance(target, TwoGroups) else replace(outcomes, names=target.names)


def _load_outputs(
    model: SavedModel, input_dir: Path, output_dir: Path, settings: EnrolmentSettings
) -> ParticipantOutputs:
    """The outputs of the model's denoising strategy, or else the default ones, to be checked."""
    if model.training.denoise and not settings.denoise:
        with suppress(InputError):
            own = replace(settings, denoise=model.training.denoise)
            return load_outputs(output_dir, own, input_dir)
    return load_outputs(output_dir, settings, input_dir)


def _read_roster(
    model: SavedModel, input_dir: Path, sessions: Scanned, settings: EnrolmentSettings
) -> Roster:
    """The roster. Without a participants table, it has everyone on disk and no columns."""
    with suppress(NoParticipants):
        return read_roster(input_dir, sessions, settings, partial(_placeholders, model))
    refuse_unasked_pooling(sessions, settings)
    table = pd.DataFrame(index=pd.Index(sorted(sessions), name="participant_id"))
    return Roster(table, _placeholders(model, table, settings), sessions, {})


def _placeholders(model: SavedModel, table: pd.DataFrame, settings: EnrolmentSettings) -> Outcomes:
    """Each readable row's position as its outcome, so that `join` drops nobody for lack of one."""
    asked = settings.only(TargetSettings)

    def read(rows: pd.DataFrame) -> None:
        InputSchema.of(model).stated(rows)
        fit_encoder(rows, rows[[]], settings, None)
        columns(rows, [*settings.describe, *(n for n in settings.correlate if has_column(rows, n))])
        outcomes_for(model, rows, asked)

    bad = bad_rows(table, read)
    readable = table.drop(index=list(bad))
    positions = {str(row): float(position) for position, row in enumerate(readable.index)}
    return Outcomes(Number, outcomes_for(model, readable, asked).labels, (), positions, bad)
