"""Who is scored: everyone with a scan and a readable row, with or without an outcome."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import pandas as pd

from bids_ecgcn.analyses.external.labels import outcomes_for
from bids_ecgcn.analyses.prediction.people import (
    Candidates,
    LeftOut,
    joined,
    read_tables,
    refuse_unasked_pooling,
)
from bids_ecgcn.analyses.prediction.phenotypes import columns, known_phenotypes
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.target import Groups, Number
from bids_ecgcn.inputs.phenotypes.columns import bad_rows, has_column
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes
from bids_ecgcn.inputs.phenotypes.participants import NoParticipants, Scanned
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TargetSettings
from bids_ecgcn.store.new_people import stated_in
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import ParticipantOutputs

BAD_CELL = "A cell of the participants table cannot be read"
FEWEST_OF_A_GROUP, FEWEST_FOR_A_NUMBER = 2, 5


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
        what, option = "diagnosis", "--label-column"
        if self.outcomes.kind is Number:
            what, option = "outcome", "--outcome"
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
