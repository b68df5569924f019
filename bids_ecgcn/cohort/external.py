"""The cohort that a saved model is tested on: everyone with a scan and a readable row."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import pandas as pd

from bids_ecgcn.cohort.enrolment import (
    Candidates,
    LeftOut,
    joined,
    read_tables,
    refuse_unasked_pooling,
)
from bids_ecgcn.cohort.phenotypes import columns, known_phenotypes
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Number, TwoGroups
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
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TargetSettings
from bids_ecgcn.store.new_people import stated_in
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import ParticipantOutputs

BAD_CELL = "A cell of the participants table cannot be read"
FEWEST_OF_A_GROUP = 2
FEWEST_FOR_A_NUMBER = 5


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
    target = model.target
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


def _column(model: SavedModel, table: pd.DataFrame, settings: TargetSettings) -> pd.Series | None:
    """The one that is named, or else the model's. One usual name for a diagnosis suits another."""
    of_groups = isinstance(model.target, Groups)
    trained = model.study.get("LabelColumn")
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


@dataclass(frozen=True, eq=False)
class NewCohort:
    table: pd.DataFrame  # Every readable row, whether scanned or not
    outcomes: Outcomes
    people: Candidates  # Their target only holds the places

    @classmethod
    def read(
        cls,
        model: SavedModel,
        input_dir: Path,
        outputs: ParticipantOutputs,
        settings: GroupSettings,
    ) -> Self:
        table, places, by_session = _tables(model, input_dir, outputs.sessions, settings)
        table = table.drop(index=list(places.left_out))
        people = joined(table, places, by_session, outputs, settings)
        bad = {row: LeftOut(BAD_CELL, reason) for row, reason in places.left_out.items()}
        people = replace(people, left_out={**people.left_out, **bad})
        if model.training.features:
            people = replace(
                people, features=stated_in(model, people.table)[model.training.features]
            )
        return cls(table, outcomes_for(model, table, settings.only(TargetSettings)), people)

    def without(self, left_out: dict[str, LeftOut]) -> Self:
        """Whoever is left out already keeps their reason."""
        own = {row: why for row, why in left_out.items() if row in self.people.table.index}
        return replace(self, people=self.people.without(own))

    @property
    def labelled(self) -> list[str]:
        return [row for row in self.people.table.index if row in self.outcomes.values]

    @property
    def lacks_outcome(self) -> str | None:
        """What to tell someone whose table has no column for it, perhaps through a typing slip."""
        name = self.outcomes.column
        if self.table.columns.empty or has_column(self.table, name):
            return None
        what = "diagnosis"
        option = "--label-column"
        if self.outcomes.kind is Number:
            what = "outcome"
            option = "--outcome"
        return (
            f"No {what} column was found: the model's is {name}, and the participants table has "
            f"{listing(self.table.columns, 30)}. To test the scores, name it with {option}."
        )

    @property
    def testable(self) -> bool:
        target = self.outcomes.target(self.labelled)
        if isinstance(target, Groups):
            return bool(target.sizes.min() >= FEWEST_OF_A_GROUP)
        return len(target) >= FEWEST_FOR_A_NUMBER and target.learnable

    @property
    def analysed(self) -> Candidates:
        """Those with an outcome. If nothing can be tested, everyone, with one outcome for all."""
        people = self.people
        if not self.testable:
            alike = replace(people.target, values=0 * people.target.values)
            return replace(people, target=alike, features=None)
        unlabelled = {row: LeftOut.of(why) for row, why in self.outcomes.left_out.items()}
        people = self.without(unlabelled).people
        return replace(people, target=self.outcomes.target(self.labelled))


def _tables(
    model: SavedModel, input_dir: Path, sessions: Scanned, settings: GroupSettings
) -> tuple[pd.DataFrame, Outcomes, bool]:
    with suppress(NoParticipants):
        return read_tables(input_dir, sessions, settings, partial(_places, model))
    refuse_unasked_pooling(sessions, settings)
    table = pd.DataFrame(index=pd.Index(sorted(sessions), name="participant_id"))
    return table, _places(model, table, settings), False


def _places(model: SavedModel, table: pd.DataFrame, settings: GroupSettings) -> Outcomes:
    """Outcomes that let every readable row in: who is scored must not depend on who has one."""
    asked = settings.only(TargetSettings)

    def read(rows: pd.DataFrame) -> None:
        stated_in(model, rows)
        known_phenotypes(rows, rows[[]], settings, None)
        columns(rows, settings.describe)
        outcomes_for(model, rows, asked)

    bad = bad_rows(table, read)
    readable = table.drop(index=list(bad))
    places = {str(row): float(place) for place, row in enumerate(readable.index)}
    return Outcomes(Number, outcomes_for(model, readable, asked).labels, (), places, bad)
