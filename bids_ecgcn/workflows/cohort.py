"""Join the participant outputs to the participants table, accounting for everyone."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.analysis.folds import identical, independent_units
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.data import Array, Cohort, Scan
from bids_ecgcn.errors import InputError, listing
from bids_ecgcn.io.columns import column, has_column, meaning
from bids_ecgcn.io.diagnoses import Diagnoses, read_diagnoses
from bids_ecgcn.io.outputs import ParticipantOutputs
from bids_ecgcn.io.participants import read_participants
from bids_ecgcn.models.demographics import CONFOUNDERS
from bids_ecgcn.models.graph import DEFAULT_TERMS
from bids_ecgcn.settings import GroupSettings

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


def assemble(input_dir: Path, outputs: ParticipantOutputs, settings: GroupSettings) -> Study:
    table = read_participants(input_dir, settings.participants_file, outputs.sessions)
    diagnoses = read_diagnoses(table, settings.label_column, settings.case, settings.control)
    fold_values = _categories(table, settings.fold_column)
    reasons = _reasons(table, outputs, diagnoses, fold_values, settings)
    ids = sorted(set(outputs.scans) - set(reasons))
    labels = np.array([diagnoses.labels[person] for person in ids], int)
    _check_both_classes(labels, diagnoses, reasons)

    scans = {person: outputs.scans[person] for person in ids}
    series = [pool([scan.series for scan in runs]) for runs in scans.values()]
    phenotypes, terms = _phenotypes(table.loc[ids], scans, diagnoses, labels, settings)
    described = phenotypes.assign(**_columns(table.loc[ids], settings.describe))
    copies = identical([[scan.series for scan in runs] for runs in scans.values()])
    twins = [[ids[subject] for subject in subjects] for subjects in copies]
    for people in twins:
        log.warning("%s have identical series, and are never split up.", listing(people))
    groups = independent_units(
        copies, _categories(table.loc[ids], settings.keep_together), len(ids)
    )
    gaps_known = all(scan.gaps_known for runs in scans.values() for scan in runs)

    details = phenotypes.assign(
        runs=[len(runs) for runs in scans.values()],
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
    )


def _categories(table: pd.DataFrame, name: str | None) -> pd.Series | None:
    return column(table, name, categorical=True) if name else None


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


def _columns(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
    """Columns under the names that were asked for; age, sex, site and motion under their own."""
    standard = {meaning(name): name for name in CONFOUNDERS}
    return {standard.get(meaning(name), name): column(table, name) for name in names}


def _phenotypes(
    table: pd.DataFrame,
    scans: Mapping[str, list[Scan]],
    diagnoses: Diagnoses,
    labels: Array,
    settings: GroupSettings,
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """What the models may know besides imaging, and which of it the graph uses."""
    motion = [[scan.mean_fd for scan in runs] for runs in scans.values()]
    measured = pd.DataFrame(motion, table.index, dtype=float).mean(axis=1)
    columns = _columns(table, [name for name in CONFOUNDERS if has_column(table, name)])
    if measured.notna().any():
        columns["mean_fd"] = measured
    asked = [name for name in settings.phenotypes if name.lower() != "none"]
    extra = _columns(table, [name for name in asked if name not in columns])
    adjusted = _adjusted_for(table, columns | extra, diagnoses, labels, settings)
    for name, values in (columns | extra).items():
        if values.name == diagnoses.column and name not in extra and name not in asked:
            del columns[name]  # The user is classifying by sex or site
        elif name in extra or name in asked:
            _check_not_the_label(f"--phenotypes {name}", values, labels, diagnoses)
    phenotypes = pd.DataFrame(columns | extra | adjusted, table.index).dropna(axis=1, how="all")
    wanted = [*(n for n in asked if n in columns), *extra] if settings.phenotypes else DEFAULT_TERMS
    if settings.phenotypes and (empty := [name for name in wanted if name not in phenotypes]):
        raise InputError(f"--phenotypes: no included person has a value of {listing(empty)}.")
    terms = tuple(dict.fromkeys(name for name in wanted if name in phenotypes))
    if unused := set(settings.gaps) - {"age", *(term.casefold() for term in terms)}:
        raise InputError(f"--gamma names {listing(sorted(unused))}, which --phenotypes does not.")
    return phenotypes, terms


def _adjusted_for(
    table: pd.DataFrame,
    known: Mapping[str, pd.Series],
    diagnoses: Diagnoses,
    labels: Array,
    settings: GroupSettings,
) -> dict[str, pd.Series]:
    """The columns of --covariates and --harmonize, under the names that were typed."""
    columns = {}
    for name in settings.adjusted_for:
        site = name == settings.harmonize
        columns[name] = values = known[name] if name in known else column(table, name, site)
        usage = f"{'--harmonize' if site else '--covariates'} {name}"
        _check_not_the_label(usage, values, labels, diagnoses)
        if values.isna().all():
            raise InputError(f"{usage}: no included person has a value of it.")
    return columns


def _check_not_the_label(
    usage: str, values: pd.Series, labels: Array, diagnoses: Diagnoses
) -> None:
    known = values.notna().to_numpy()
    recoded = (
        values.nunique() == 2 and len(set(zip(values[known], labels[known], strict=True))) == 2
    )
    if values.name == diagnoses.column or (recoded and np.ptp(labels[known])):
        raise InputError(
            f"{usage} would hand held-out people's diagnoses to the model, because it "
            f"divides them exactly as {diagnoses.column} does. Leave it out."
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
