"""A trained model on disk, in group/<name>/model. Nothing is pickled.

model.safetensors holds the arrays, and model.json all else: the predictor's state, what it was
trained on (`TrainingRecord`), its study's result, and a checksum of both files. `store.migrate`
brings the models of earlier releases to this form.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Cohort
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import Write, read_json, write_bytes, write_json
from bids_ecgcn.core.target import TARGETS, Target
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.models.plus.borrowing import Borrowing
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.typical import Typical, phenotype_flags
from bids_ecgcn.models.predictor import Predictor
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.store import migrate
from bids_ecgcn.store.findings import Findings
from bids_ecgcn.store.members import Member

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
    "For each view of each atlas: every feature's mean, standard deviation and weights, which are "
    "for everyone, for each neighbourhood of at least 10 people, and for each hidden unit.",
    "For group EC: the mean matrix and mean weights of up to 128 people, and each edge's norm.",
    "For the tangent view: the mean matrix of up to 128 people.",
    "For each phenotype in use: the categories of at least 5 people with their shares and shifts, "
    "or two ends that lie whole standard deviations from the mean.",
    "For the flags: the mean connectivity, and means over the 5 shortest or least covered scans.",
    "For pattern_: each connection's correlation with the scores in training.",
    "For each baseline: each feature's mean and weights, and any tangent reference or site shifts.",
    "The findings: each connection's and network pair's effect and test, the counts, means and "
    "standard deviations of Table 1, the confounds' names, and each model's performance.",
    "In a combined model: the mean connectivity and the findings of each of its cohorts.",
    "In a model that borrowed: each borrowed model, and the mean connectivity of its cohorts.",
    "No row for any person, no extreme value, and no mean of fewer than 5 people.",
)
# The keys of model.json that describe its study, and are repeated beside each score
_STUDY = (
    *("Target", "LabelColumn", "Unit", "People", "Scans"),
    *("Groups", "Case", "Control", "Cases", "Controls"),
    *("AUC", "R", "Verdict", "Statement", "ConnectivityAdds", "FittedInPython"),
)


@dataclass(frozen=True)
class TrainingRecord:
    """The data that a model was trained on. New input is checked against this."""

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
        """The value of `--denoise` that selects the model's strategy. Empty for tables."""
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
        made = record["Participant"]
        others = {each["Name"]: each["Regions"] for each in record["OtherAtlases"]}
        return cls(
            made,
            {made["atlas"]: record["Regions"], **others},
            record["RegionNames"],
            record["Features"],
            record["Tasks"],
            record["RepetitionTimeRange"],
            record["Alpha"],
            record["Simulated"],
        )


@dataclass(frozen=True, eq=False)
class ModelParts:
    """The fitted parts that are needed to score a new person."""

    fitted: Predictor
    template: Template  # The whole cohort's group SEM (Jun et al. 2020, Eq. 1); empty from Python
    typical: Typical
    phenotypes: PhenotypeEncoder
    activation: Array | None = None  # `activation_pattern`. Versions 1 and 2 did not save it.


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A model as `read_model` returns it."""

    name: str
    checksum: str
    target: Target  # Without values: it only says what the scores predict
    shown: bool  # Whether its own study showed it to beat chance
    training: TrainingRecord
    parts: ModelParts
    study: Mapping[str, Any]  # Its groups and its result, to be repeated beside each score
    folder: Path  # Where it was read from
    people: int  # How many it was trained on
    findings: Findings | None = None  # Of its own cohort. Versions 1 and 2 did not save them.
    baselines: State | None = None  # For `store.baselines.Baselines.from_state`
    members: Sequence[Member] = ()  # The cohorts of a combined model

    @property
    def connectivity_adds(self) -> bool | None:
        """Whether connectivity added to `--features` in training; None without those."""
        return self.study.get("ConnectivityAdds")

    @property
    def by_cohort(self) -> list[Self]:
        """For the checks of overlap: itself, with each member's checksum, size and mean in turn."""
        found = []
        for member in self.members:
            parts = replace(self.parts, typical=replace(self.parts.typical, pattern=member.pattern))
            study = {"Scans": member.scans}
            found.append(
                replace(self, checksum=member.checksum, study=study, parts=parts, members=())
            )
        return found

    def for_other_data_set(self) -> Self:
        """The model for a data set whose site codes, such as 1 and 2, mean other sites."""
        phenotypes = replace(self.parts.phenotypes, other_data_set=True)
        return replace(self, parts=replace(self.parts, phenotypes=phenotypes))

    def table(self, scores: Array) -> pd.DataFrame:
        """The scores, with the predicted groups where there are any."""
        anyone = type(self.target)(np.zeros(len(scores), int), names=self.target.names)
        return anyone.table(scores).drop(columns="truth")

    def pairs(self, person: Inputs) -> Array:
        """One person's connectivity, of the kind whose training mean the model holds."""
        return self.parts.fitted.pairs(person)

    def check_order(self, series: Sequence[Array], precomputed: bool = False) -> None:
        """Refuse people whose regions, in the first atlas, are not in the model's order.

        Where columns have no names, or only numbers, only their connectivity can show the order.
        """
        some = series[:: max(1, len(series) // PEOPLE_CHECKED)][:PEOPLE_CHECKED]
        cohorts = (
            Cohort.of([pool([each], precomputed)], pd.DataFrame(index=[0]), precomputed)
            for each in some
        )
        self.parts.typical.check_order(np.array([self.pairs(Inputs(each)) for each in cohorts]))

    @property
    def scans(self) -> int:
        """How many rows it was trained on: more than `people` if sessions were scored apart."""
        return self.study.get("Scans", self.people)

    def flags(self, person: Inputs) -> dict[str, str]:
        """Each way in which one person is unlike the training set, as {code: sentence}."""
        fitted = self.parts.fitted
        cohort = person.cohort
        found = phenotype_flags(fitted.terms, cohort.phenotypes) | fitted.flags(person)
        if cohort.features and np.isnan(cohort.features.values).any():
            found["missing_features"] = "Some of the model's own measures count as average."
        return self.parts.typical.flags(cohort.series[0], self.pairs(person)) | found


def write_model(
    folder: Path,
    about: Mapping[str, Any],
    parts: ModelParts | None,
    findings: Findings | None = None,
    baselines: State | None = None,
    members: Sequence[Member] = (),
    write: Write = write_bytes,
) -> None:
    """Without `parts`, only the record is written, and `about` gives the `Reason`."""
    record = {"ModelVersion": MODEL_VERSION, "Software": f"bids_ecgcn {__version__}"}
    record |= {"CanScore": parts is not None, **about}
    if parts:
        state = parts.fitted.state()
        typical = parts.typical
        template = parts.template
        arrays = {"cohort/norms": template.norms, "cohort/penalties": template.penalties}
        arrays |= {"cohort/pattern": typical.pattern, **state.arrays}
        if parts.activation is not None:
            arrays["cohort/activation"] = parts.activation
        if findings:
            found = findings.state()
            record["Findings"] = found.values
            arrays |= found.arrays
        if baselines:
            record["Baselines"] = baselines.values
            arrays |= baselines.arrays
        if members:
            cohorts = State.of_several([each.state() for each in members], "Members")
            record |= cohorts.values
            arrays |= cohorts.arrays
        content = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        write(folder / ARRAYS, content)
        write(folder / NOTICE, f"{SHARING}\n".encode())
        record |= {"Sharing": SHARING, "Holds": HOLDS, "State": state.values}
        record["Phenotypes"] = parts.phenotypes.state()
        record["Typical"] = {
            "Similarity": typical.similarity,
            "FewestVolumes": typical.fewest_volumes,
            "MostMissingRegions": typical.most_missing,
        }
        record["Checksum"] = _checksum(record, content)
    write_json(folder / RECORD, record, write)


def read_model(given: Path) -> SavedModel:
    """A model for the commands, which check new input against how its series were prepared."""
    model = read_any_model(given)
    if model.study.get("FittedInPython"):
        raise InputError(
            f"The model in {given} was fitted in Python, so it has no verdict and does not say how "
            "its series were prepared. Open it with load_model, or train it with the group level."
        )
    return model


def read_any_model(given: Path) -> SavedModel:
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
    stored = read_json(folder / RECORD)
    version = stored["ModelVersion"]
    if version > MODEL_VERSION:
        raise InputError(
            f"The model in {folder} has version {version}, and this bids_ecgcn reads up to version "
            f"{MODEL_VERSION}; upgrade it."
        )
    if not stored["CanScore"]:
        raise InputError(f"--model {folder}: {stored['Reason']}")
    content = (folder / ARRAYS).read_bytes()
    if stored["Checksum"] != _checksum(stored, content):
        raise ValueError("The checksum differs.")
    record, arrays = migrate.model_record(stored, safetensors.numpy.load(content))
    kind = {each.kind: each for each in TARGETS}[record["Target"]]
    study = {key: stored[key] for key in _STUDY if key in stored}
    found = record.get("Findings")
    members = State(record, arrays).several("Members") if "Members" in record else []
    return SavedModel(
        name=record["Model"],
        checksum=record["Checksum"],
        target=kind(
            np.empty(0, int),
            record["LabelColumn"],
            tuple(record["Order"]),
            unit=record.get("Unit", ""),
        ),
        shown=record["BeatsChance"],
        training=TrainingRecord.read(record),
        parts=_read_parts(record, arrays),
        study=study | migrate.unrecorded_findings(record),
        folder=folder.resolve(),
        people=record["People"],
        findings=Findings.from_state(State(found, arrays)) if found else None,
        baselines=State(record["Baselines"], arrays) if "Baselines" in record else None,
        members=list(map(Member.from_state, members)),
    )


def _read_parts(record: Mapping[str, Any], arrays: Mapping[str, Array]) -> ModelParts:
    fitted = read_predictor(State(record["State"], arrays))
    if "Phenotypes" in record:
        phenotypes = PhenotypeEncoder.from_state(record["Phenotypes"])
    else:
        phenotypes = migrate.phenotype_encoder(fitted.terms)
    usual = record["Typical"]
    limits = tuple(usual["Similarity"]), usual["FewestVolumes"], usual["MostMissingRegions"]
    typical = Typical(arrays["cohort/pattern"], *limits)
    template = Template(arrays["cohort/norms"], arrays["cohort/penalties"])
    return ModelParts(fitted, template, typical, phenotypes, arrays.get("cohort/activation"))


def read_predictor(state: State) -> Predictor:
    """Rebuild any predictor from its `state`."""
    readers: dict[str, Callable[[State], Predictor]] = {
        FittedPlus.KIND: FittedPlus.from_state,
        Borrowing.KIND: lambda own: Borrowing.from_state(own, read_predictor),
        migrate.VersionOne.KIND: migrate.VersionOne.from_state,
    }
    return readers[state.values["Kind"]](state)


def _checksum(record: Mapping[str, Any], arrays: bytes) -> str:
    """SHA-256 of the parsed record and the arrays, so that reformatting does not change it."""
    values = {key: value for key, value in record.items() if key != "Checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode() + arrays).hexdigest()
