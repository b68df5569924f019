"""Find who in the new cohort took part in training. A test on them would be no test.

A saved model holds nothing of any person, so to name anyone takes the analysis that it lies in.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.people import Candidates, LeftOut
from bids_ecgcn.analyses.prediction.phenotypes import families
from bids_ecgcn.connectivity.connectomes import Connectomes
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, take_regions
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.evaluation.copies import find_copies
from bids_ecgcn.evaluation.folds import independent_units
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.new_people import positions
from bids_ecgcn.store.saved_model import FOLDER, RECORD, SavedModel
from bids_ecgcn.store.scans import load_outputs
from bids_ecgcn.store.schema import text_columns

IN_TRAINING = "The model was trained on this person"
RELATED = "The model was trained on a relative"
# How far one scan's record may differ between two tables
LEEWAY = {"age": 1.0, "volumes": 0.0, "mean_fd": 0.005}
MOSTLY = 0.75  # Of the shared ids. Two studies that both count from sub-01 agree far less.
# A mean's squared distance from the training mean, as a share of what chance gives other people
TOO_CLOSE, FEWEST_PAIRS, FEWEST_PEOPLE = 0.1, 28, 10
log = logging.getLogger(__name__)


class Checked(StrEnum):
    """What the cohort could be compared with."""

    SCANS = "scans"
    IDS = "ids"
    NOTHING = "nothing"


@dataclass(frozen=True)
class Overlap:
    trained_as: Mapping[str, str]  # By their id here: the id that each person had in training
    checked: Checked

    def left_out(self, table: pd.DataFrame, keep_together: str | None) -> dict[str, LeftOut]:
        """Those people's rows of the whole table, and their relatives'."""
        persons = _persons(table)
        units = independent_units(len(table), [persons, *families(table, keep_together).values()])
        inside, found = persons.isin(list(self.trained_as)).to_numpy(), {}
        for row, person in persons[np.isin(units, units[inside])].items():
            other = self.trained_as.get(person)
            reason = f"{IN_TRAINING}, as {other}" if other not in (None, person) else IN_TRAINING
            found[str(row)] = LeftOut(IN_TRAINING, reason) if other else LeftOut.of(RELATED)
        return found


@dataclass(frozen=True, eq=False)
class TrainingCohort:
    people: pd.DataFrame  # The included rows of its cohort.tsv
    output_dir: Path  # Where its participant outputs are, unless it has been moved

    @classmethod
    def find(cls, model: SavedModel, output_dir: Path) -> Self | None:
        """From this output folder, if the model is a copy of one of its own; else beside it."""
        own = [(path.parent, output_dir) for path in sorted(output_dir.glob(f"group/*/{FOLDER}"))]
        for analysis, root in [*own, (model.folder.parent, model.folder.parent.parent.parent)]:
            with suppress(OSError, ValueError, KeyError):
                if read_json(analysis / FOLDER / RECORD)["Checksum"] == model.checksum:
                    cohort = read_table(analysis / "cohort.tsv", text_columns("cohort"))
                    people = cohort[cohort["included"]]
                    if len(people) == model.people:  # Else it was copied into another analysis
                        return cls(people, root.resolve())
        return None

    def runs(self, model: SavedModel, columns: list[str]) -> Mapping[str, list[Array]]:
        """Each person's series that are still there, with the regions in the order of `columns`."""
        everyone = self.people["participant_id"].unique()
        ids = [person for person in everyone if (self.output_dir / person).is_dir()]
        if not ids:
            return {}
        tasks, denoise = tuple(filter(None, model.training.tasks)), model.training.denoise
        try:
            selected = CommonSettings(participant_label=tuple(ids), task_id=tasks, denoise=denoise)
            outputs = load_outputs(self.output_dir, selected)
            order = positions(columns, outputs.atlas.columns, "The training cohort", known=True)
        except (InputError, OSError) as error:
            log.warning("The training cohort's series could not be compared. %s", error)
            return {}
        return {
            person: [take_regions(scan.series, order) for scan in scans]
            for person, scans in outputs.scans.items()
        }


def find_overlap(
    model: SavedModel,
    training: TrainingCohort,
    people: Candidates,
    phenotypes: pd.DataFrame,
    same_folder: bool,
    compute: Compute,
) -> Overlap:
    """By the scans where they are at hand, and by ids only where more than the id agrees."""
    trained = training.people.drop_duplicates("participant_id").set_index("participant_id")
    persons = _persons(people.table)
    shared = persons[persons.isin(trained.index)]
    here, there = phenotypes.loc[shared.index], trained.loc[shared].set_axis(shared.index)
    first = next(iter(model.training.regions))
    series = next(each for each in people.atlases if each.atlas.name == first)
    runs = training.runs(model, series.atlas.columns)

    if same_folder or _ids_agree(here, there):
        found = {str(person): str(person) for person in trained.index}
    else:
        alike = ~shared.isin(list(runs)) & _alike(here, there, [*LEEWAY, "sex", "site"])
        found = {person: person for person in shared[alike]}
    if runs and not persons.isin(list(found)).all():
        own = people.runs if series is people.atlases[0] else [[each] for each in series.series]
        copies = _copies(own, series.series, runs, compute)
        found = {persons.iloc[row]: other for row, other in copies.items()} | found
    return Overlap(found, Checked.SCANS if len(runs) == len(trained) else Checked.IDS)


def refuse_training_mean(model: SavedModel, pairs: Array) -> None:
    """From this cohort's (person, pair) connectivity. It needs nothing but the model.

    The means of two sets of different people differ by their sampling errors at least. Means that
    are far closer than that are of mostly the same people.
    """
    pairs = pairs - model.parts.typical.pattern
    pairs = pairs[:, np.isfinite(pairs).all(axis=0) & (np.ptp(pairs, axis=0) > 0)]
    if len(pairs) < FEWEST_PEOPLE or pairs.shape[1] < FEWEST_PAIRS:
        return
    expected = pairs.var(axis=0, ddof=1) * (1 / len(pairs) + 1 / model.people)
    if np.mean(pairs.mean(axis=0) ** 2 / expected) < TOO_CLOSE:
        raise InputError(
            "This is no external cohort: its mean connectivity is that of the people whom --model "
            "was trained on. Test it on other people; for these, read the cross-validation of the "
            "analysis that trained it."
        )


def _persons(table: pd.DataFrame) -> pd.Series:
    """Whose each row is."""
    return table.index.to_series().str.partition("_")[0]


def _ids_agree(here: pd.DataFrame, there: pd.DataFrame) -> bool:
    """Whether the ids that the cohorts share belong to people of the same age and sex."""
    if "age" not in here or "age" not in there:
        return False
    known = here["age"].notna() & there["age"].notna()
    alike = _alike(here, there, ["age", "sex", "site"])[known]
    # Among students, everyone is of about one age.
    return len(alike) > 1 and there["age"].std() > 2 * LEEWAY["age"] and alike.mean() >= MOSTLY


def _alike(here: pd.DataFrame, there: pd.DataFrame, names: list[str]) -> pd.Series:
    """The rows in which nothing that both tables know says that these are two people."""
    alike = pd.Series(True, here.index)
    for name in here.columns.intersection(there.columns).intersection(names):
        one, other = here[name], there[name]
        same = (one - other).abs() <= LEEWAY[name] if name in LEEWAY else one == other
        alike &= same | one.isna() | other.isna()
    return alike


def _copies(
    runs: list[list[Array]],
    pooled: list[Array],
    trained: Mapping[str, list[Array]],
    compute: Compute,
) -> dict[int, str]:
    """The rows that share a scan with someone of training, or look like them scanned again."""
    ids, count = list(trained), len(runs)
    logs = Connectomes([*pooled, *map(pool, trained.values())], compute=compute).log_correlations()
    matches = find_copies([*runs, *trained.values()], logs)
    return {m.first: ids[m.second - count] for m in matches if m.first < count <= m.second}
