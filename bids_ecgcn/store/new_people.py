"""New people as a saved model takes them. Both levels' `--model` check and score through this."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Atlas, AtlasSeries, Block, Cohort, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.settings.participant import described
from bids_ecgcn.store.saved_model import SavedModel

TIMING_MARGIN = 1.15
# Phenotypes that scans can record, so that a table need not
OF_SCANS = ("mean_fd", "repetition_time", "runs", "volumes", "missing_regions")
# These decide whether a run is kept, and do not change its series.
_EXCLUSION_RULES = ("max_mean_fd", "min_seconds", "min_regions", "min_dof")


def check_settings(trained: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    trained = {"motion_filter": False, **trained}  # It came after version 0.1.0.
    differing = [key for key in trained if key in asked and trained[key] != asked[key]]
    differing = [key for key in differing if key not in _EXCLUSION_RULES]
    if "atlas" in differing:
        differing = [key for key in differing if key != "atlas_fingerprint"]
    if differing:
        texts = described({key: (trained[key], asked[key]) for key in differing})
        raise InputError(
            f"--model was trained on data prepared in another way: there {texts}. "
            "Prepare these runs as the model's were, or train a model on data like them."
        )


def check_kind(model: SavedModel, run: str, matrix: str | None) -> None:
    """A model of series has views that a matrix lacks, and the two differ in the others."""
    if bool(matrix) != ("input_matrix" in model.training.settings):
        own, other = ("a matrix", "series") if matrix else ("a series", "correlation matrices")
        raise InputError(f"{run} is {own}, but --model was trained on {other}; give {other}.")


def positions(regions: Sequence[str], names: Sequence[str], run: str, known: bool) -> Array:
    if odd := sorted(set(names) ^ set(regions)):
        raise InputError(
            f"{run} and --model have different regions: only one of them has {listing(odd)}. "
            "Use the model's atlas, with n/a for a missing region."
        )
    if not known:
        raise InputError(f"{run} has columns numbered by position; give them their regions' names.")
    places = {name: place for place, name in enumerate(names)}
    return np.array([places[name] for name in regions])


def check_atlases(model: SavedModel, given: Collection[str]) -> None:
    """Another first atlas is among the differences that `check_settings` names."""
    names = list(model.training.regions)
    if set(names[1:]) - set(given):
        raise InputError(f"--model was trained on several atlases; give --atlas {' '.join(names)}.")


def new_person(model: SavedModel, known: pd.DataFrame, scans: Sequence[Sequence[Scan]]) -> Inputs:
    """From their one row of `known_to`, and their runs in each of the model's atlases.

    What the scans say comes before the table's word, as it did in training.
    """
    atlases = tuple(
        AtlasSeries(Atlas.of(name, regions), [pool([scan.series for scan in own])])
        for (name, regions), own in zip(model.training.regions.items(), scans, strict=True)
    )
    runs, series, names = scans[0], atlases[0].series[0], model.training.features
    recorded: dict[str, list[Any]] = {
        "mean_fd": [scan.mean_fd for scan in runs],
        "repetition_time": [scan.repetition_time for scan in runs],
        "runs": [len(runs)],
        "volumes": [np.isfinite(series).any(axis=1).sum()],
        "missing_regions": [np.isnan(series).all(axis=0).sum()],
    }
    stated = {name: [v for v in values if pd.notna(v)] for name, values in recorded.items()}
    means = {name: np.mean(values) for name, values in stated.items() if values}
    phenotypes = pd.DataFrame({name: own.array for name, own in known.items()} | means, known.index)
    features = None
    if names:
        features = Block("features", known[names].to_numpy(np.float32), columns=tuple(names))
    return Inputs(Cohort(atlases, phenotypes, all(scan.gaps_known for scan in runs), features))


def flags_of(
    model: SavedModel, person: Inputs, runs: Sequence[Scan], simulated: bool
) -> dict[str, str]:
    """A sentence under a code for each reason to doubt one person's score."""
    found, usual = model.flags(person), model.training.repetition_times
    for seconds in filter(None, (run.repetition_time for run in runs)):
        if usual and not usual[0] / TIMING_MARGIN <= seconds <= usual[1] * TIMING_MARGIN:
            found["other_repetition_time"] = (
                f"The repetition time is {seconds:g} s; training had {usual[0]:g} to {usual[1]:g}."
            )
    limit = model.training.settings.get("max_mean_fd")
    motion = person.cohort.phenotypes.get("mean_fd")
    if limit and motion is not None and motion.iloc[0] > limit:
        found["high_motion"] = (
            f"Mean framewise displacement is {motion.iloc[0]:.3g} mm; training left out everyone "
            f"above {limit:g}."
        )
    if tasks := {run.entities.get("task", "") for run in runs} - set(model.training.tasks):
        found["other_task"] = f"Training had no run of task {listing(sorted(tasks))}."
    if not model.shown:
        found["model_at_chance"] = (
            "In its own study, the model was not shown to beat chance and the confounds. Neither "
            "this score nor its connections can be interpreted."
        )
    if model.training.simulated and not simulated:
        found["simulated_model"] = "The model was trained on simulated data."
    return found


def known_to(model: SavedModel, table: pd.DataFrame) -> pd.DataFrame:
    """The model's phenotypes and own measures, with each category spelt as in training."""
    if absent := [name for name in model.training.features if not has_column(table, name)]:
        raise InputError(
            f"The model was trained with the measures {listing(absent)}. Add them to the "
            "participants table, or to a table in phenotype/."
        )
    columns = {name: _numbers(table, name) for name in model.training.features}
    if has_column(table, "mean_fd"):
        with suppress(InputError):  # Unless the model takes it, it serves only a flag.
            columns["mean_fd"] = _numbers(table, "mean_fd")
    for term in model.parts.fitted.terms:
        if not has_column(table, term.name):
            continue
        if term.knots:
            columns[term.name] = _numbers(table, term.name)
        else:
            spellings = {label_key(level): level for level in term.levels}
            values = column(table, term.name, categorical=True)
            columns[term.name] = values.map(label_key, na_action="ignore").map(spellings)
    return pd.DataFrame(columns, table.index)


def lacking_columns(
    model: SavedModel, table: pd.DataFrame, recorded: Collection[str]
) -> str | None:
    """What to tell someone whose table lacks a phenotype that the scans have not `recorded`."""
    names = dict.fromkeys(term.name for term in model.parts.fitted.terms)
    lacking = [
        name
        for name in names
        if name not in recorded
        and (not has_column(table, name) or column(table, name, categorical=True).isna().all())
    ]
    if not lacking or table.columns.empty:
        return None
    return (
        f"Everyone is scored without {listing(lacking)}, which the model uses: the participants "
        f"table has no such column, or an empty one. Its columns are {listing(table.columns, 30)}. "
        "Correct the header, or add the values."
    )


def _numbers(table: pd.DataFrame, name: str) -> pd.Series:
    values = column(table, name)
    if values.notna().any() and not pd.api.types.is_numeric_dtype(values):
        raise InputError(
            f"The model takes {name} as a number, but the participants table has "
            f"{listing(values.dropna().unique(), 3)}. Give numbers, or n/a."
        )
    return values.astype(float)
