"""A trained model on disk: its arrays in safetensors, and all else in JSON. Nothing is pickled."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Cohort, Edges
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json, write_bytes, write_json
from bids_ecgcn.core.target import TARGETS, Target, TwoGroups
from bids_ecgcn.inputs.atlases.builtin import current_names
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.typical import Typical, phenotype_flags
from bids_ecgcn.models.plus.version1 import VersionOne
from bids_ecgcn.settings.common import Strategy

# Raise this with any change to the keys below, or to what the forward pass makes of them.
MODEL_VERSION = 3
FOLDER = "model"
RECORD = "model.json"
ARRAYS = "model.safetensors"
NOTICE = "README.txt"
PEOPLE_CHECKED = 10  # For the order of their regions
SHARING = (
    "This model, together with the scan of a person whom it was trained on, gives away that "
    "person's diagnosis or outcome. Share it only as you would share personal data."
)
HOLDS = (
    "For each view of each atlas: every feature's mean, standard deviation and weight.",
    "For group EC: the mean matrix and mean weights of up to 128 people, and each edge's norm.",
    "For each phenotype in use: the categories of at least 5 people with their shares and shifts, "
    "or two ends that lie whole standard deviations from the mean.",
    "For the flags: the mean connectivity, and means over the 5 shortest or least covered scans.",
    "No row for any person, no extreme value, and no mean of fewer than 5 people.",
)
_STUDY = (
    *("Target", "LabelColumn", "People", "Scans"),
    *("Groups", "Case", "Control", "Cases", "Controls"),
)
# Before version 3, only the verdict's statement said that connectivity adds nothing.
_ADDS_NOTHING = "connectivity is not shown to add"
_RESULT = ("AUC", "R", "Verdict", "Statement", "ConnectivityAdds")


@dataclass(frozen=True)
class TrainingRecord:
    """What a model was trained on, which new input is checked against."""

    settings: Mapping[str, Any]  # Of the participant level, in the first atlas
    regions: Mapping[str, list[str]]  # The headers of the series, by atlas
    names: list[str]  # Of the first atlas's regions, for people to read
    features: list[str]
    tasks: list[str]
    repetition_times: list[float]  # The low and the high end, where known
    ec_alpha: float
    simulated: bool

    @property
    def denoise(self) -> tuple[str, ...]:
        """As `--denoise` chooses the model's strategy among those that were extracted."""
        strategy = Strategy.recorded(self.settings)
        return (strategy.name,) if strategy else ()

    def record(self) -> dict[str, Any]:
        first, *others = self.regions
        return {
            "Simulated": self.simulated,
            "Participant": self.settings,
            "Tasks": self.tasks,
            "RepetitionTimeRange": self.repetition_times,
            "Regions": self.regions[first],
            "RegionNames": self.names,
            "OtherAtlases": [{"Name": name, "Regions": self.regions[name]} for name in others],
            "Features": self.features,
            "Alpha": self.ec_alpha,
        }

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> Self:
        others = {each["Name"]: each["Regions"] for each in record.get("OtherAtlases", ())}
        made = record["Participant"]
        first = record["Regions"]
        if made["input"] == "images":
            first = current_names(made["atlas"], first)
        return cls(
            made,
            {made["atlas"]: first, **others},
            first if made["input"] == "images" else record.get("RegionNames", first),
            record.get("Features", []),
            record["Tasks"],
            record["RepetitionTimeRange"],
            record["Alpha"],
            record["Simulated"],
        )


@dataclass(frozen=True, eq=False)
class Parts:
    fitted: FittedPlus | VersionOne
    template: Template  # Of Eq. 1 over the whole cohort, as in group/<name>/connectivity
    typical: Typical
    phenotypes: PhenotypeEncoder


@dataclass(frozen=True, eq=False)
class SavedModel:
    name: str
    checksum: str
    target: Target  # Of nobody: it says what the scores are of
    shown: bool  # Its own study's verdict
    training: TrainingRecord
    parts: Parts
    study: Mapping[str, Any]  # Its groups and its result, to be repeated beside each score
    folder: Path  # Where it was read from

    @property
    def connectivity_adds(self) -> bool | None:
        """Whether it added to the model's own measures in training; None if it has none."""
        return self.study.get("ConnectivityAdds")

    def for_other_data_set(self) -> Self:
        """For people whose codes for sites, such as 1 and 2, do not mean training's sites."""
        phenotypes = replace(self.parts.phenotypes, other_data_set=True)
        return replace(self, parts=replace(self.parts, phenotypes=phenotypes))

    def table(self, scores: Array) -> pd.DataFrame:
        """The scores, with the predicted groups where there are any."""
        anyone = type(self.target)(np.zeros(len(scores), int), names=self.target.names)
        return anyone.table(scores).drop(columns="truth")

    def pairs(self, person: Inputs) -> Array:
        """One person's connectivity, of the kind whose training mean the model holds."""
        fitted = self.parts.fitted
        if isinstance(fitted, VersionOne):
            logs = person.connectomes.windowed[0]
            return Edges(len(logs), directed=False).vectorize(logs)
        return person.connectomes.views(fitted.encoder.ordered)["pearson"][0]

    def check_order(self, series: Sequence[Array]) -> None:
        """Refuse people whose regions, in the first atlas, are not in the model's order.

        Columns that have no names, or only numbers, show that in nothing but their connectivity.
        """
        some = series[:: max(1, len(series) // PEOPLE_CHECKED)][:PEOPLE_CHECKED]
        cohorts = (Cohort.of([pool([each])], pd.DataFrame(index=[0])) for each in some)
        self.parts.typical.check_order(np.array([self.pairs(Inputs(each)) for each in cohorts]))

    @property
    def people(self) -> int:
        """How many it was trained on. Version 1 counted only the groups."""
        return self.study.get("People") or self.study["Cases"] + self.study["Controls"]

    @property
    def scans(self) -> int:
        """How many rows it was trained on: more than `people` if sessions were scored apart."""
        return self.study.get("Scans", self.people)

    def flags(self, person: Inputs) -> dict[str, str]:
        """A sentence under a code for each way in which one person is unlike the training set."""
        fitted = self.parts.fitted
        cohort = person.cohort
        found = phenotype_flags(fitted.terms, cohort.phenotypes)
        if isinstance(fitted, VersionOne):
            if fitted.was_trained_on(person):
                found["in_training"] = (
                    "The model was trained on this scan, so the score tests nothing."
                )
        elif fitted.encoder.ordered and not cohort.gaps_known:
            found["unknown_gaps"] = (
                "Censored volumes were removed without a record of which, so frequencies and "
                "autocorrelations may be off."
            )
        if isinstance(fitted, FittedPlus) and (far := fitted.far_measures(person)):
            found["feature_out_of_range"] = (
                f"Far outside the training range: {listing(far)}. Check the units; the score is "
                "an extrapolation."
            )
        if cohort.features and np.isnan(cohort.features.values).any():
            found["missing_features"] = "Some of the model's own measures count as average."
        return self.parts.typical.flags(cohort.series[0], self.pairs(person)) | found


def write_model(folder: Path, about: Mapping[str, Any], parts: Parts | None) -> None:
    """Without `parts`, only the record is written, and `about` gives the `Reason`."""
    record = {"ModelVersion": MODEL_VERSION, "Software": f"bids_ecgcn {__version__}"}
    record |= {"CanScore": parts is not None, **about}
    if parts:
        assert isinstance(parts.fitted, FittedPlus)
        state = parts.fitted.state()
        template = parts.template
        typical = parts.typical
        arrays = {"cohort/norms": template.norms, "cohort/penalties": template.penalties}
        arrays |= {"cohort/pattern": typical.pattern, **state.arrays}
        content = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        write_bytes(folder / ARRAYS, content)
        write_bytes(folder / NOTICE, f"{SHARING}\n".encode())
        record |= {"Sharing": SHARING, "Holds": HOLDS, "State": state.values}
        record["Phenotypes"] = parts.phenotypes.state()
        record["Typical"] = {
            "Similarity": typical.similarity,
            "FewestVolumes": typical.fewest_volumes,
            "MostMissingRegions": typical.most_missing,
        }
        record["Checksum"] = _checksum(record, content)
    write_json(folder / RECORD, record)


def read_model(given: Path) -> SavedModel:
    """Read group/<name>/model, which may be given as itself, a file in it, or the folder above."""
    folder = given.parent if given.name in (RECORD, ARRAYS) else given
    folder = folder / FOLDER if (folder / FOLDER / RECORD).is_file() else folder
    if not (folder / RECORD).is_file():
        raise InputError(
            f"--model: {given} has no {RECORD}; give the folder group/<name>/model that the group "
            "level wrote."
        )
    try:
        return _read(folder)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
        raise InputError(
            f"The model in {folder} is damaged, incomplete or edited; copy {RECORD} and {ARRAYS} "
            "again, or rerun the group level."
        ) from error


def _read(folder: Path) -> SavedModel:
    record = read_json(folder / RECORD)
    if (version := record["ModelVersion"]) > MODEL_VERSION:
        raise InputError(
            f"The model in {folder} has version {version}, and this bids_ecgcn reads up to version "
            f"{MODEL_VERSION}; upgrade it."
        )
    if not record["CanScore"]:
        raise InputError(f"--model {folder}: {record['Reason']}")
    content = (folder / ARRAYS).read_bytes()
    if record["Checksum"] != _checksum(record, content):
        raise ValueError("The checksum differs.")
    arrays = safetensors.numpy.load(content)
    if version == 1:
        parts = _parts_of_version_1(record["Parts"], arrays)
        target: Target = TwoGroups(np.empty(0, int), names=(record["Control"], record["Case"]))
    else:
        usual = record["Typical"]
        limits = tuple(usual["Similarity"]), usual["FewestVolumes"], usual["MostMissingRegions"]
        fitted = FittedPlus.from_state(State(record["State"], arrays))
        phenotypes = PhenotypeEncoder.of_terms(fitted.terms)
        if version > 2:
            phenotypes = PhenotypeEncoder.from_state(record["Phenotypes"])
        parts = Parts(
            fitted,
            Template(arrays["cohort/norms"], arrays["cohort/penalties"]),
            Typical(arrays["cohort/pattern"], *limits),
            phenotypes,
        )
        kind = {each.kind: each for each in TARGETS}[record["Target"]]
        target = kind(np.empty(0, int), record["LabelColumn"], tuple(record["Order"]))
    study = {key: record[key] for key in (*_STUDY, *_RESULT) if key in record}
    name = record["Model"]
    checksum = record["Checksum"]
    shown = record["BeatsChance"]
    training = TrainingRecord.read(record)
    if version == 2 and training.features:
        study["ConnectivityAdds"] = shown and _ADDS_NOTHING not in record["Statement"]
    return SavedModel(name, checksum, target, shown, training, parts, study, folder.resolve())


def _parts_of_version_1(parts: Mapping[str, Any], arrays: Mapping[str, Array]) -> Parts:
    template = parts["template"]
    usual = parts["typical"]
    limits = tuple(usual["similarity"]), usual["fewest_volumes"], usual["most_missing"]
    fitted = VersionOne.read(parts["scorer"], arrays)
    return Parts(
        fitted,
        Template(arrays[template["norms"]], arrays[template["penalties"]]),
        Typical(arrays[usual["pattern"]], *limits),
        PhenotypeEncoder.of_terms(fitted.terms),
    )


def _checksum(record: Mapping[str, Any], arrays: bytes) -> str:
    """Of the record's values, so that other line endings or indentation do no harm."""
    values = {key: value for key, value in record.items() if key != "Checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode() + arrays).hexdigest()
