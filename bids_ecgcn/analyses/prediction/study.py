"""Join the participant outputs to the participants table, accounting for everyone."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.phenotypes import (
    categories,
    check_for_training,
    columns,
    families,
    for_models,
)
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import identical, independent_units
from bids_ecgcn.inputs.phenotypes.columns import column
from bids_ecgcn.inputs.phenotypes.diagnoses import Diagnoses, read_diagnoses
from bids_ecgcn.inputs.phenotypes.participants import read_participants
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.scans import ParticipantOutputs

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Study:
    """The included subjects, in one order throughout."""

    cohort: Cohort
    labels: Array
    groups: Array  # Subjects with one value stay on one side of every split
    terms: tuple[str, ...]  # The phenotypes of the population graph
    fold_values: pd.Series | None
    described: pd.DataFrame  # The columns of Table 1
    diagnoses: Diagnoses
    ledger: pd.DataFrame  # A row for everyone in the table or on disk
    tasks: list[str]
    repetition_times: list[float]


def assemble(input_dir: Path, outputs: ParticipantOutputs, settings: GroupSettings) -> Study:
    """Takes the included people's scans out of `outputs`, so that no series is held twice."""
    table = read_participants(
        input_dir, settings.participants_file, outputs.sessions, settings.key_columns
    )
    diagnoses = read_diagnoses(table, settings.label_column, settings.case, settings.control)
    fold_values = categories(table, settings.fold_column)
    reasons = _reasons(table, outputs, diagnoses, fold_values, settings)
    ids = sorted(set(outputs.scans) - set(reasons))
    labels = np.array([diagnoses.labels[person] for person in ids], int)
    _check_both_classes(labels, diagnoses, reasons)

    scans = {person: outputs.scans.pop(person) for person in ids}
    motion = [[scan.mean_fd for scan in runs] for runs in scans.values()]
    measured = pd.DataFrame(motion, ids, dtype=float).mean(axis=1)
    phenotypes, terms = for_models(table.loc[ids], settings, diagnoses.column, measured)
    check_for_training(phenotypes, terms, labels, settings)
    described = phenotypes.assign(**columns(table.loc[ids], settings.describe))
    copies = identical([[scan.series for scan in runs] for runs in scans.values()])
    twins = [[ids[subject] for subject in subjects] for subjects in copies]
    for people in twins:
        log.warning("%s have identical series, and are never split up.", listing(people))
    groups = independent_units(copies, families(table.loc[ids], settings.keep_together), len(ids))
    gaps_known = all(scan.gaps_known for runs in scans.values() for scan in runs)
    tasks = {scan.entities.get("task", "") for runs in scans.values() for scan in runs}
    times = {scan.repetition_time for runs in scans.values() for scan in runs}
    series = [pool([scan.series for scan in scans.pop(person)]) for person in ids]

    details = phenotypes.assign(
        runs=[len(runs) for runs in motion],
        volumes=[np.isfinite(each).any(axis=1).sum() for each in series],
        missing_regions=[np.isnan(each).all(axis=0).sum() for each in series],
        identical_to=pd.Series({p: " ".join(sorted({*t} - {p})) for t in twins for p in t}),
    )
    return Study(
        Cohort(series, phenotypes, gaps_known),
        labels,
        groups,
        terms,
        None if fold_values is None else fold_values[ids],
        described,
        diagnoses,
        _ledger(details, reasons, column(table, diagnoses.column, categorical=True), labels),
        sorted(tasks),
        sorted(filter(None, times)),
    )


def _reasons(
    table: pd.DataFrame,
    outputs: ParticipantOutputs,
    diagnoses: Diagnoses,
    fold_values: pd.Series | None,
    settings: GroupSettings,
) -> dict[str, str]:
    """Why each person who is left out is; a later cause takes the place of an earlier one."""
    reasons: dict[str, str] = {}
    if fold_values is not None:
        unplaced = fold_values.index[fold_values.isna()]
        reasons |= dict.fromkeys(unplaced, f"no {fold_values.name} in the participants table")
    absent = "no participant outputs"
    for person in set(table.index) - set(outputs.scans):
        asked = person.removeprefix("sub-") in settings.participant_label
        reasons[person] = absent if asked or not settings.participant_label else "not selected"
    reasons |= dict.fromkeys(set(outputs.scans) - set(table.index), "not in the participants table")
    return reasons | diagnoses.left_out | outputs.left_out


def _check_both_classes(labels: Array, diagnoses: Diagnoses, reasons: Mapping[str, str]) -> None:
    if min(labels.sum(), (1 - labels).sum()) >= 2:
        return
    by_reason = defaultdict(list)
    for person, reason in sorted(reasons.items()):
        by_reason[reason].append(person)
    why = "; ".join(f"{listing(who, 2)}: {reason}" for reason, who in list(by_reason.items())[:3])
    raise InputError(
        f"Too few people to compare: {labels.sum()} {diagnoses.case} and {(1 - labels).sum()} "
        f"{diagnoses.control}." + (f" Left out are {why}" if why else "")
    )


def _ledger(
    details: pd.DataFrame, reasons: Mapping[str, str], names: pd.Series, labels: Array
) -> pd.DataFrame:
    everyone = pd.Index(sorted({*details.index, *reasons}), name="participant_id")
    front = pd.DataFrame(index=everyone).assign(
        included=everyone.isin(details.index),
        reason=pd.Series(reasons, dtype="str"),
        label=names,
        truth=pd.Series(labels, details.index),
    )
    return front.join(details.drop(columns=front.columns, errors="ignore")).reset_index()
