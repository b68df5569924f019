"""What became of each run of a subject, and how that is written in JSON.

What became of each run of a subject.

A hidden receipt beside each run's outputs is updated as the run starts and ends, so a rerun keeps
finished runs even of a job that was killed. The status file sums up a session's receipts. It is
removed before any output changes and written last, so it exists only when the job has finished.
Until a new result is complete, the receipt also holds the last one, which a later call can restore.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, read_matrix, read_series, write_json
from bids_ecgcn.inputs.bids.names import stem
from bids_ecgcn.inputs.processing import Processing
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.participant import QualityRules
from bids_ecgcn.signal.quality import Quality, Rule, region_rules, volume_rules
from bids_ecgcn.store.derivatives import (
    PEARSON,
    SERIES,
    RunFiles,
    check_format,
    desc_of,
    ending_under,
    func_folder,
)
from bids_ecgcn.store.manifest import Writer, checksum, is_unchanged, keep_copy, remove_page
from bids_ecgcn.store.schema import write_described

# Raise these when the same input and settings give other numbers, so that earlier runs are redone.
REVISION = 1
CIFTI_REVISION = 2
TOOLS_REVISION = 2  # Of XCP-D's and giga_connectome's series
_KEYS = {each.name: each.name.title().replace("_", "") for each in fields(Quality)}  # In JSON

GROUP_SEM = {
    "RelationshipMeasure": "Group-constrained sparse SEM (Jun et al. 2020, Eq. 1)",
    "MeasureDescription": "This run's weights on the edges that the model's training cohort kept, "
    "under that cohort's penalty. A weight's direction is not causal evidence.",
    "Directed": True,
    "NonNegative": False,
    "ValidDiagonal": False,
}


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
        settings = run.get("Settings", {})
        known = run.get("Facts", {})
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


@dataclass(frozen=True)
class SubjectStatus:
    runs: list[RunRecord]  # Under the first denoising strategy
    finished: bool  # False when a job has not begun, is running or was killed
    reason: str  # Why a subject has no runs at all
    further: list[RunRecord] = field(default_factory=list)  # The runs under the other strategies


@dataclass(frozen=True)
class Receipt:
    current: RunRecord | None = None  # None once the run is withdrawn
    result: RunRecord | None = None  # The last record that is no failure


def read_status(output_dir: Path | str, subject: str) -> SubjectStatus:
    """All that the status files of `sub-X` say, as one."""
    folder = Path(output_dir) / subject
    finished = set()
    reason = ""
    runs: dict[RunKey, RunRecord] = {}
    for path in _named(folder, f"{subject}_", "status.json"):
        content = _read(path)
        if "Runs" in content:
            check_format(content, path.name)
            finished.add(f"ses-{content['Session']}" if "Session" in content else subject)
            for run in map(RunRecord.from_json, content["Runs"]):
                runs[run.key] = under_current_rules(run, folder.parent)
            reason = reason or content.get("Reason", "")
    unlisted = [path for path in _receipt_paths(folder) if path.parents[1].name not in finished]
    complete = bool(finished) and not any(_read_receipt(path).current for path in unlisted)
    first = [run for run in runs.values() if not run.strategy]
    further = [run for run in runs.values() if run.strategy]
    return SubjectStatus(first, complete, "" if runs else reason, further)


def receipts(output_dir: Path, subject: str) -> list[Receipt]:
    return [_read_receipt(path) for path in _receipt_paths(output_dir / subject)]


def current_records(output_dir: Path, subject: str) -> list[RunRecord]:
    return [receipt.current for receipt in receipts(output_dir, subject) if receipt.current]


def results(output_dir: Path, subject: str) -> list[RunRecord]:
    """The last result of each run that is not withdrawn, with what it was made from."""
    return [each.result for each in receipts(output_dir, subject) if each.current and each.result]


def recorded_outputs(
    output_dir: Path, entities: Mapping[str, str], atlas: str, strategy: str = ""
) -> dict[str, str]:
    last = _read_receipt(_receipt_path(output_dir, entities, atlas, strategy)).result
    return last.outputs if last else {}


def last_result(
    output_dir: Path, entities: Mapping[str, str], atlas: str, strategy: str = ""
) -> RunRecord | None:
    """The run's last record that is no failure, if its outputs are intact."""
    path = _receipt_path(output_dir, entities, atlas, strategy)
    last = _read_receipt(path).result
    if last and all(last.is_intact(path.parent / name) for name in last.outputs):
        return last
    return None


def asked_with(output_dir: Path, run: RunRecord) -> dict[str, Any]:
    """All the settings and choices that made a run; empty without its receipt. Reads no output."""
    last = _read_receipt(_receipt_path(output_dir, run.entities, run.atlas, run.strategy)).result
    return last.fingerprint.settings | last.fingerprint.choices if last and last.fingerprint else {}


def begin(output_dir: Path, entities: Mapping[str, str], atlas: str, strategy: str = "") -> None:
    """Withdraw a run's earlier result, before any of its outputs is touched."""
    subject = f"sub-{entities['sub']}"
    _clear(status_path(output_dir, subject, entities.get("ses")))
    remove_page(output_dir, subject)
    reason = "Its job has not finished; run the participant level again."
    write_receipt(output_dir, RunRecord(entities, atlas, Status.FAILED, reason, strategy=strategy))


def write_receipt(output_dir: Path, record: RunRecord) -> None:
    path = _receipt_path(output_dir, record.entities, record.atlas, record.strategy)
    content = _entry(record)
    earlier = _read_receipt(path).result
    if record.status is Status.FAILED and earlier:
        content["Earlier"] = _entry(earlier)
    if content != _read(path):
        write_json(path, content)
    if record.atlas:  # It supersedes a failure that came before any atlas was known.
        _receipt_path(output_dir, record.entities, "").unlink(missing_ok=True)


def withdraw(output_dir: Path, record: RunRecord) -> None:
    """Stop listing a run. Its outputs stay, and so does the record that they are the app's."""
    begin(output_dir, record.entities, record.atlas, record.strategy)
    path = _receipt_path(output_dir, record.entities, record.atlas, record.strategy)
    if earlier := _read_receipt(path).result:
        write_json(path, {"Earlier": _entry(earlier)})
    else:
        path.unlink(missing_ok=True)


def write_status(output_dir: Path, subject: str, session: str | None, reason: str = "") -> None:
    """Sum up one session's receipts. With none, the file is written only to give a `reason`."""
    path = status_path(output_dir, subject, session)
    written = None
    while True:
        records = current_records(output_dir, subject)
        runs = [run.to_json() for run in records if run.entities.get("ses") == session]
        if runs == written:  # Else another job has finished a run of this session meanwhile.
            return
        content = {"FormatVersion": FORMAT_VERSION, "Version": __version__, "Subject": subject}
        content |= {"Session": session} if session else {}
        content |= {"Runs": runs} if runs else {"Runs": [], "Reason": reason}
        if not runs and not reason:
            _clear(path)
        elif _read(path) != content:
            _copy_if_foreign(path)
            write_json(path, content)
        written = runs


def status_path(output_dir: Path, subject: str, session: str | None) -> Path:
    return output_dir / subject / f"{subject}{f'_ses-{session}' if session else ''}_status.json"


def _clear(status_file: Path) -> None:
    _copy_if_foreign(status_file)
    status_file.unlink(missing_ok=True)


def _copy_if_foreign(status_file: Path) -> None:
    with suppress(FileNotFoundError):
        if b'"Runs":' not in status_file.read_bytes():
            keep_copy(status_file)


def _receipt_path(
    output_dir: Path, entities: Mapping[str, str], atlas: str, strategy: str = ""
) -> Path:
    plain = func_folder(output_dir, entities) / f".{stem(entities)}.json"
    if strategy:
        return plain.with_stem(f"{plain.stem}_atlas-{atlas}_{desc_of(strategy)}")
    receipt = _read_receipt(
        plain
    )  # Format 1 had one for each run, which goes on serving its atlas.
    record = receipt.result or receipt.current
    if record and record.atlas == atlas:
        return plain
    return plain.with_stem(f"{plain.stem}_atlas-{atlas}")


def _receipt_paths(folder: Path) -> list[Path]:
    levels = [folder, *_named(folder, "ses-", "")]
    return sorted(path for level in levels for path in _named(level / "func", ".sub-", ".json"))


def _named(folder: Path, start: str, end: str) -> list[Path]:
    """Several times as fast as `glob`, and each subject's folder is listed many times."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return sorted(folder / name for name in names if name.startswith(start) and name.endswith(end))


def _entry(record: RunRecord) -> dict[str, Any]:
    return {"Inputs": record.fingerprint and vars(record.fingerprint), "Run": record.to_json()}


def _read_receipt(path: Path) -> Receipt:
    content = _read(path)
    current, earlier = (
        RunRecord.from_json(entry["Run"], entry["Inputs"]) if "Run" in entry else None
        for entry in (content, content.get("Earlier", {}))
    )
    result = current if current and current.status is not Status.FAILED else earlier
    if result is None:
        return Receipt(current)
    output_dir = path.parents[3 if "ses" in result.entities else 2]
    judged = under_current_rules(result, output_dir)
    if current is result:
        return Receipt(judged, judged)
    # In format 1, a failure named no atlas.
    return Receipt(current and replace(current, atlas=result.atlas), judged)


def _read(path: Path) -> dict[str, Any]:
    """A file that is absent or damaged says nothing, so its runs count as unfinished."""
    try:
        content = read_json(path)
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path.name} was not written by this app; remove it.")
    return content


def write_prediction(
    folder: Path,
    score: pd.DataFrame,
    flags: Mapping[str, str],
    edges: pd.DataFrame,
    facts: Mapping[str, Any],
) -> None:
    """`folder` is sub-X. The prediction is written last, so it vouches for the other files."""
    write_described(
        folder / f"{folder.name}_relevance.tsv", "subject/relevance", edges, Writer(), **facts
    )
    scores = {name: column.array for name, column in score.items()}
    row = pd.DataFrame({"participant_id": folder.name, **scores, "flags": " ".join(flags) or None})
    path = folder / f"{folder.name}_prediction.tsv"
    write_described(path, "subject/prediction", row, Writer(), **facts, Flags=flags)


def record_prediction(folder: Path) -> None:
    """Note what a model has just written, so that later edits can be told from it."""
    if written := {path.name: checksum(path.read_bytes()) for path in _model_files(folder)}:
        write_json(_receipt(folder), written)


def withdraw_prediction(folder: Path) -> bool:
    """Remove all that an earlier model made of a subject. Returns whether they had a score."""
    paths = _model_files(folder)
    receipt = _receipt(folder)
    recorded = read_json(receipt) if receipt.exists() else None  # Format 1 kept no receipt.
    for path in paths:
        if recorded is not None and not is_unchanged(path, recorded):
            keep_copy(path)
        path.unlink(missing_ok=True)
    receipt.unlink(missing_ok=True)
    scored = folder / f"{folder.name}_prediction.tsv" in paths
    if scored:  # The page shows it
        remove_page(folder.parent, folder.name)
    return scored


def _receipt(folder: Path) -> Path:
    return folder / f".{folder.name}_prediction.json"


def _model_files(folder: Path) -> list[Path]:
    """Those that have the names which the app gives, and a sidecar that names a model."""
    tables = [folder / f"{folder.name}_{name}.tsv" for name in ("prediction", "relevance")]
    for run in filter(None, (each.result for each in receipts(folder.parent, folder.name))):
        files = RunFiles(folder.parent, run.entities, run.atlas, run.strategy)
        tables.append(files.path("meas-groupsem_relmat.tsv"))
    pairs = [(table, table.with_suffix(".json")) for table in tables]
    ours = [pair for pair in pairs if pair[1].is_file() and b'"Model":' in pair[1].read_bytes()]
    return [path for pair in ours for path in pair if path.is_file()]
