"""What became of one run under one atlas, and how that is written in JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import read_matrix, read_series
from bids_ecgcn.inputs.bids.names import stem
from bids_ecgcn.inputs.processing import Processing
from bids_ecgcn.settings.participant import QualityRules
from bids_ecgcn.settings.strategy import Strategy
from bids_ecgcn.signal.quality import Quality, Rule, region_rules, volume_rules
from bids_ecgcn.store.derivatives import PEARSON, SERIES, ending_under, func_folder
from bids_ecgcn.store.ownership import is_unchanged

# Raise these when the same input and settings give other numbers, so that earlier runs are redone.
REVISION, CIFTI_REVISION = 1, 2
TOOLS_REVISION = 2  # Of XCP-D's and giga_connectome's series
_KEYS = {each.name: each.name.title().replace("_", "") for each in fields(Quality)}  # In JSON


class Status(StrEnum):
    DONE = "done"
    EXCLUDED = "excluded"
    FAILED = "failed"


class RunKey(NamedTuple):
    run: str
    atlas: str  # Empty for a run that failed before its atlas was known
    strategy: str = ""  # Empty for the first denoising strategy


@dataclass(frozen=True)
class Fingerprint:
    """All that a result was made from. Paths are relative to the data set."""

    settings: dict[str, Any]  # `ParticipantSettings.rerun_key`, the atlas and the kind of input
    choices: dict[str, Any]  # The options that choose among a run's files
    circumstances: list[Any]  # The revision, and what the data set says of itself and of the run
    files: dict[str, str | None]  # A digest of each file that was read, the data first
    alternatives: list[str]  # The data files that there were to choose from

    @property
    def data_digest(self) -> str | None:
        return next(iter(self.files.values()))


@dataclass(frozen=True)
class RunRecord:
    entities: Mapping[str, str]
    atlas: str
    status: Status
    reason: str = ""
    exclusions: tuple[Rule, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # Those that a study must share
    quality: Quality = field(default_factory=Quality)
    outputs: dict[str, str] = field(default_factory=dict)  # A checksum by file name
    processing: Processing | None = None  # Of the input; None where it was not recorded
    simulated: bool = False
    strategy: str = ""  # Its name, unless it is the first
    fingerprint: Fingerprint | None = field(default=None, compare=False)  # Only in receipts
    scanner: Mapping[str, str] = field(default_factory=dict)  # The sidecars' fields for it

    @property
    def name(self) -> str:
        return stem(self.entities)

    @property
    def key(self) -> RunKey:
        return RunKey(self.name, self.atlas, self.strategy)

    @property
    def parcellated(self) -> bool:
        return self.settings.get("input") == "parcellated"

    @property
    def denoising(self) -> Strategy | None:
        """Unknown for parcellated input, and where the first strategy failed."""
        return Strategy.named(self.strategy) if self.strategy else Strategy.recorded(self.settings)

    @property
    def rules(self) -> QualityRules:
        names = [each.name for each in fields(QualityRules) if each.name in self.settings]
        return QualityRules(**{name: self.settings[name] for name in names})

    def output(self, output_dir: Path, ending: str) -> Path | None:
        """The output whose name ends so, if one was written."""
        ending = ending_under(self.strategy, ending)
        name = next((name for name in self.outputs if name.endswith(ending)), None)
        return func_folder(output_dir, self.entities) / name if name else None

    def data_path(self, output_dir: Path) -> Path | None:
        """Of its series or, where the input was a ready-made matrix, of that."""
        return self.output(output_dir, PEARSON if self.quality.input_matrix else SERIES)

    def read_data(self, output_dir: Path) -> tuple[Array, list[str]]:
        """With the regions' names."""
        path = self.data_path(output_dir)
        assert path is not None
        if not self.quality.input_matrix:
            return read_series(path)
        matrix = read_matrix(path)
        return matrix.to_numpy("float32"), matrix.columns.tolist()

    def is_intact(self, path: Path) -> bool:
        return is_unchanged(path, self.outputs)

    def count_regions(self, output_dir: Path) -> int:
        """From the header of its series; 0 if that is gone."""
        path = self.data_path(output_dir)
        if path is None or not path.is_file():
            return 0
        with path.open("rb") as file:
            tabs = file.readline().count(b"\t")
        return tabs if self.quality.input_matrix else tabs + 1

    def to_json(self) -> dict[str, Any]:
        content = {"Name": self.name, "Entities": dict(self.entities), "Atlas": self.atlas}
        content |= {"Strategy": self.strategy, "Status": self.status, "Reason": self.reason}
        if self.status is Status.FAILED:
            return content
        if self.scanner:
            content["Scanner"] = dict(self.scanner)
        return content | {
            "Exclusions": list(self.exclusions),
            "Simulated": self.simulated,
            "Settings": self.settings,
            "InputProcessing": self.processing,
            "Facts": facts(self.quality),
            "Outputs": self.outputs,
        }

    @classmethod
    def from_json(cls, run: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> Self:
        """`inputs` is a receipt's fingerprint. What format 1 did not record is left empty."""
        settings, known = run.get("Settings", {}), run.get("Facts", {})
        return cls(
            run["Entities"],
            run.get("Atlas", settings.get("atlas", "")),
            Status(run["Status"]),
            run["Reason"],
            tuple(map(Rule, run.get("Exclusions", ()))),
            settings,
            Quality(**{name: known[key] for name, key in _KEYS.items() if key in known}),
            run.get("Outputs", {}),
            run.get("InputProcessing"),
            run.get("Simulated", False),
            run.get("Strategy", ""),
            _fingerprint(inputs) if inputs else None,
            run.get("Scanner", {}),
        )


def facts(quality: Quality) -> dict[str, Any]:
    """What is known, under the keys of the status file and the sidecar."""
    return {_KEYS[name]: value for name, value in vars(quality).items() if value is not None}


def under_current_rules(record: RunRecord, output_dir: Path) -> RunRecord:
    """Format 1 gave exclusions no codes, and let very short or very partial series pass."""
    if record.status is Status.FAILED or record.exclusions or "min_regions" in record.settings:
        return record
    quality = record.quality
    broken = volume_rules(quality, record.rules) if quality.volumes is not None else {}
    if record.status is Status.EXCLUDED:
        freedom = quality.degrees_of_freedom
        if freedom is not None and freedom < record.settings["min_dof"]:
            return replace(record, exclusions=(Rule.DEGREES_OF_FREEDOM,))
        return replace(record, exclusions=tuple(broken))
    regions = record.count_regions(output_dir) if quality.missing_regions else 0
    if regions:
        broken |= region_rules(regions - len(quality.missing_regions or ()), regions, record.rules)
    if not broken:
        return record
    reason = " ".join(broken.values())
    return replace(record, status=Status.EXCLUDED, reason=reason, exclusions=tuple(broken))


def _fingerprint(inputs: Mapping[str, Any]) -> Fingerprint:
    if "Renderings" not in inputs:
        return Fingerprint(**inputs)
    _format, series, _version, *circumstances, solver = inputs["Settings"]  # Format 1
    choices = {"space": inputs["Choices"][-1]["space"]}
    return Fingerprint(
        series | solver, choices, [1, *circumstances], inputs["Files"], inputs["Renderings"]
    )
