"""Give new people to a trained model in the terms of its training.

`participant --model`, `group --model` and the Python estimators all do that with `new_inputs`. A
person is read with the training set's encoder, so their score does not depend on who else is
scored. The rest of the file flags doubtful scores, and refuses data that were prepared in another
way than the training data.

A participant job imports this, so it must not import torch, scikit-learn or scipy.stats.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import COLUMN, Array, Atlas, AtlasSeries, Block, Cohort, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.inputs.phenotypes.columns import has_column
from bids_ecgcn.inputs.phenotypes.encoder import (
    OF_SCANS,
    PhenotypeEncoder,
    number_column,
    recorded_of,
    series_facts,
)
from bids_ecgcn.inputs.processing import check_like_training
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.group import TrainingSettings
from bids_ecgcn.settings.participant import OF_ATLAS, described
from bids_ecgcn.store.saved_model import FOLDER, RECORD, SavedModel
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.usable import shares_data, source_dataset

TIMING_MARGIN = 1.15  # The factor by which a repetition time may lie outside the training range
# These decide whether a run is kept, and do not change its series.
_EXCLUSION_RULES = ("max_mean_fd", "min_seconds", "min_regions", "min_dof")
# These are recorded with a cohort's settings, but have checks of their own.
_CHECKED_APART = ("input_processing", "input_matrix", "other_atlases")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputSchema:
    """What a trained model must be told of a new person."""

    regions: Mapping[str, Sequence[str]]  # By atlas, in the model's order
    encoder: PhenotypeEncoder
    features: Sequence[str] = ()  # The user's own measures
    precomputed: bool = False  # Whether it takes correlation matrices in place of series

    @classmethod
    def of(cls, model: SavedModel) -> Self:
        training = model.training
        precomputed = "input_matrix" in training.settings
        return cls(training.regions, model.parts.phenotypes, training.features, precomputed)

    def stated(self, table: pd.DataFrame) -> pd.DataFrame:
        """What a table says of the model's phenotypes and own measures, and of motion."""
        absent = [name for name in self.features if not has_column(table, name)]
        if absent:
            raise InputError(
                f"The model was trained with the measures {listing(absent)}. Add them to the "
                "participants table, or to a table in phenotype/."
            )
        columns = {name: number_column(table, name) for name in self.features}
        if has_column(table, "mean_fd"):
            with suppress(InputError):  # Unless the model takes it, it serves only a flag.
                columns["mean_fd"] = number_column(table, "mean_fd")
        return pd.DataFrame(columns | dict(self.encoder.stated(table)), table.index)

    def read(self, table: pd.DataFrame) -> pd.DataFrame:
        """As `stated`, with a warning if sites count as new though training had their codes."""
        stated = self.stated(table)
        note = self.encoder.note_on_sites(stated)
        if note:
            log.warning("%s", note)
        return stated

    def measures(self, stated: pd.DataFrame) -> Block | None:
        return Block.of_measures(stated[list(self.features)]) if self.features else None


def new_inputs(
    schema: InputSchema,
    series: Sequence[list[Array]],
    stated: pd.DataFrame,
    scans: Sequence[Sequence[Scan]],
    settings: TrainingSettings | None = None,
    compute: Compute | None = None,
) -> Inputs:
    """New people, ready for a fitted model's `predict`.

    `series` has, for each of the schema's atlases, everyone's pooled (volume, region) series in the
    model's order of regions. `stated` has their rows of `schema.stated`, and `scans` their runs.
    """
    atlases = tuple(
        AtlasSeries(Atlas.of(name, regions), own)
        for (name, regions), own in zip(schema.regions.items(), series, strict=True)
    )
    # A bare array has no file name and no sidecar, so it records nothing of its acquisition.
    recorded = pd.DataFrame([recorded_of(runs) if runs[0].entities else {} for runs in scans])
    precomputed = scans[0][0].precomputed
    cohort = Cohort(
        atlases,
        schema.encoder.with_scans(stated, recorded.assign(**series_facts(series[0], precomputed))),
        gaps_known=all(scan.gaps_known for runs in scans for scan in runs),
        features=schema.measures(stated),
        precomputed=precomputed,
    )
    return Inputs(cohort, settings or TrainingSettings(), compute or Compute())


def flags_of(
    model: SavedModel, person: Inputs, stated: pd.DataFrame, runs: Sequence[Scan], simulated: bool
) -> dict[str, str]:
    """Each reason to doubt one person's score, as a sentence under the flag's code."""
    found = model.flags(person)
    usual = model.training.repetition_times
    for seconds in filter(None, (run.repetition_time for run in runs)):
        if usual and not usual[0] / TIMING_MARGIN <= seconds <= usual[1] * TIMING_MARGIN:
            found["other_repetition_time"] = (
                f"The repetition time is {seconds:g} s; training had {usual[0]:g} to {usual[1]:g}."
            )
    limit = model.training.settings.get("max_mean_fd")
    motion = float(recorded_of(runs)["mean_fd"])
    if np.isnan(motion) and "mean_fd" in stated:
        motion = stated["mean_fd"].iloc[0]
    if limit and motion > limit:
        found["high_motion"] = (
            f"Mean framewise displacement is {motion:.3g} mm; training left out everyone "
            f"above {limit:g}."
        )
    tasks = {run.entities.get("task", "") for run in runs} - set(model.training.tasks)
    if tasks:
        found["other_task"] = f"Training had no run of task {listing(sorted(tasks))}."
    if not model.shown:
        found["model_at_chance"] = (
            "In its own study, the model was not shown to beat chance and the confounds. Neither "
            "this score nor its connections can be interpreted."
        )
    if model.training.simulated and not simulated:
        found["simulated_model"] = "The model was trained on simulated data."
    return found


def known_to(model: SavedModel, table: pd.DataFrame, recorded: pd.DataFrame) -> pd.DataFrame:
    """The model's phenotypes; NaN for a category that it does not know."""
    encoder = model.parts.phenotypes
    known = encoder.transform(table, recorded)
    for name, levels in encoder.levels.items():
        if levels:
            known[name] = known[name].where(known[name].isin(levels))
    return known


def lacking_columns(
    model: SavedModel, table: pd.DataFrame, recorded: Collection[str]
) -> str | None:
    """What to tell someone whose table lacks a phenotype that the scans have not `recorded`."""
    encoder = model.parts.phenotypes
    given = {*encoder.stated(table).dropna(axis=1, how="all"), *recorded}
    given |= set(encoder.of_scans) - set(OF_SCANS)  # No table is expected to have these.
    lacking = [name for name in encoder.kinds if name not in given]
    if not lacking or table.columns.empty:
        return None
    return (
        f"Everyone is scored without {listing(lacking)}, which the model uses: the participants "
        f"table has no such column, or an empty one. Its columns are {listing(table.columns, 30)}. "
        "Correct the header, or add the values."
    )


def check_outputs(model: SavedModel, outputs: ParticipantOutputs) -> None:
    """Refuse outputs that were not prepared as the model's were. They may have more atlases."""
    trained = model.training.settings
    made = outputs.settings
    atlases = [outputs.atlas, *(each.atlas for each in outputs.other_atlases)]
    columns = {atlas.name: atlas.columns for atlas in atlases}
    check_kind(model, "This cohort's input", made.get("input_matrix"))
    asked = made
    if trained["atlas"] in made.get("other_atlases", ()):
        asked = {key: value for key, value in asked.items() if key not in OF_ATLAS}
    check_settings(trained, asked)
    check_atlases(model, columns)
    check_like_training(trained.get("input_processing", {}), made.get("input_processing", {}))
    for name, regions in model.training.regions.items():
        check_settings(_fingerprint(trained, name), _fingerprint(made, name))
        positions(regions, columns[name], "This cohort", known=True)


def models_headers(model: SavedModel, atlas: Atlas) -> list[str]:
    """The model's header for each of the atlas's regions; or its own, if they are other regions.

    Two pipelines may head one atlas's columns in two ways. `--regions` then gives the new columns
    the names that the model knows, or the model's own headers.
    """
    training = model.training
    trained = training.regions.get(atlas.name, [])
    first = atlas.name == next(iter(training.regions))
    by_name = dict(zip(training.names, trained, strict=True)) if first else {}
    if set(atlas.names) == set(by_name):
        return [by_name[name] for name in atlas.names]
    if set(atlas.columns) != set(trained) and set(atlas.names) == set(trained):
        return atlas.names
    return atlas.columns


def with_models_headers(model: SavedModel, outputs: ParticipantOutputs) -> ParticipantOutputs:
    """The outputs, with the regions headed as `models_headers` says."""

    def headed(atlas: Atlas) -> Atlas:
        headers = models_headers(model, atlas)
        if headers == atlas.columns or outputs.settings.get("input") != "parcellated":
            return atlas
        return Atlas(atlas.name, atlas.regions.assign(**{COLUMN: headers}))

    others = [replace(each, atlas=headed(each.atlas)) for each in outputs.other_atlases]
    return replace(outputs, atlas=headed(outputs.atlas), other_atlases=others)


def _fingerprint(settings: Mapping[str, Any], atlas: str) -> dict[str, str]:
    first = {settings["atlas"]: settings.get("atlas_fingerprint")}
    found = (first | settings.get("other_atlases", {}))[atlas]
    return {"atlas_fingerprint": found} if found else {}


def series_differences(trained: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """In words, the participant-level settings that give other series than those of training."""
    differing = [key for key in trained if key in asked and trained[key] != asked[key]]
    differing = [key for key in differing if key not in (*_EXCLUSION_RULES, *_CHECKED_APART)]
    if "atlas" in differing:
        differing = [key for key in differing if key != "atlas_fingerprint"]
    return described({key: (trained[key], asked[key]) for key in differing})


def check_settings(trained: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """Refuse participant-level settings that would change the series from those of training."""
    texts = series_differences(trained, asked)
    if texts:
        raise InputError(
            f"--model was trained on data prepared in another way: there {texts}. "
            "Prepare these runs as the model's were, or train a model on data like them."
        )


def check_kind(model: SavedModel, run: str, matrix: str | None) -> None:
    """Refuse matrices for a model of series, and the reverse. Their features differ."""
    if bool(matrix) != ("input_matrix" in model.training.settings):
        own, other = ("a matrix", "series") if matrix else ("a series", "correlation matrices")
        raise InputError(f"{run} is {own}, but --model was trained on {other}; give {other}.")


def positions(regions: Sequence[str], names: Sequence[str], run: str, known: bool) -> Array:
    """The position in `names` of each of the model's `regions`. Other regions are refused."""
    odd = sorted(set(names) ^ set(regions))
    if odd:
        raise InputError(
            f"{run} and --model have different regions: only one of them has {listing(odd)}. "
            "Use the model's atlas, with n/a for a missing region. If only the names differ, give "
            "the columns the model's names with --regions."
        )
    if not known:
        raise InputError(f"{run} has columns numbered by position; give them their regions' names.")
    places = {name: place for place, name in enumerate(names)}
    return np.array([places[name] for name in regions])


def check_atlases(model: SavedModel, given: Collection[str]) -> None:
    """Refuse the lack of any further atlas of the model. `check_settings` checks the first."""
    names = list(model.training.regions)
    if set(names[1:]) - set(given):
        raise InputError(f"--model was trained on several atlases; give --atlas {' '.join(names)}.")


def for_data_set(
    model: SavedModel, input_dir: Path, output_dir: Path, same_sites: bool
) -> SavedModel:
    """The model as it reads this data set, whose codes for sites may be its own."""
    if same_sites or _is_training_data_set(model, input_dir, output_dir):
        return model
    return model.for_other_data_set()


def _is_training_data_set(model: SavedModel, input_dir: Path, output_dir: Path) -> bool:
    """Whether the model was trained in this output folder, or in one made from this input."""
    if _trained_in(model, output_dir):
        return True
    home = model.folder.parent.parent.parent
    dataset = source_dataset(input_dir, home) if _trained_in(model, home) else None
    return dataset is not None and shares_data(dataset, home)


def _trained_in(model: SavedModel, output_dir: Path) -> bool:
    return any(is_from(model, analysis) for analysis in output_dir.glob("group/*"))


def is_from(model: SavedModel, analysis: Path) -> bool:
    """Whether the folder of an analysis holds this very model, and the table of its cohort."""
    try:
        checksum = read_json(analysis / FOLDER / RECORD)["Checksum"]
    except (OSError, ValueError, KeyError):
        return False
    return checksum == model.checksum and (analysis / "cohort.tsv").exists()
