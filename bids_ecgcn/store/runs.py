"""What became of each run of a subject: its record, its receipt and the subject's status file.

A `RunRecord` describes one run under one atlas and one denoising strategy. It is stored in a hidden
receipt beside the run's outputs, which is updated as the run starts and ends, so a rerun keeps the
finished runs even of a job that was killed. Until a new result is complete, the receipt also holds
the last one, which a later call can restore.

The status file sums up a session's receipts. It is removed before any output changes and written
last, so it exists only when the job has finished.

A saved model's prediction for a subject has a receipt too, since it holds only while the runs do.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from safetensors import SafetensorError

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, read_matrix, read_series, write_json
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.inputs.bids.names import stem, written_entities
from bids_ecgcn.inputs.processing import SCANNER_FIELDS, Processing
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.participant import QualityRules
from bids_ecgcn.signal.quality import Quality, Rule, rules_in
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import (
    PEARSON,
    QUALITY,
    SERIES,
    RunFiles,
    check_format,
    desc_of,
    func_folder,
    read_quality,
)
from bids_ecgcn.store.manifest import Manifest, checksum, keep_copy, remove_page
from bids_ecgcn.store.schema import write_described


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
    """The settings and files that a result was made from. Paths are relative to the data set."""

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
    """One run under one atlas and strategy: how it ended, what it measured and what it wrote."""

    entities: Mapping[str, str]
    atlas: str
    status: Status
    reason: str = ""
    exclusions: tuple[Rule, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # Those that a study must share
    quality: Quality = field(default_factory=Quality)
    outputs: dict[str, str] = field(default_factory=dict)  # Its manifest: a checksum by file name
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
    def source(self) -> Path:
        """Its data file, relative to the input. Empty for a run that failed."""
        return Path((self.quality.source_files or [""])[0])

    @property
    def parcellated(self) -> bool:
        return self.settings.get("input") == "parcellated"

    @property
    def denoising(self) -> Strategy | None:
        """Unknown for parcellated input, and where the first strategy failed."""
        return Strategy.named(self.strategy) if self.strategy else Strategy.recorded(self.settings)

    @property
    def rules(self) -> QualityRules:
        return rules_in(self.settings)

    def files(self, output_dir: Path) -> RunFiles:
        return RunFiles(output_dir, self.entities, self.atlas, self.strategy, self.outputs)

    def output(self, output_dir: Path, ending: str) -> Path | None:
        """The output whose name ends so, if one was written."""
        path = self.files(output_dir).path(ending)
        return path if path.name in self.outputs else None

    def data_path(self, output_dir: Path) -> Path | None:
        """The file of its series or, for precomputed input, of its matrix."""
        return self.output(output_dir, PEARSON if self.quality.input_matrix else SERIES)

    def read_data(
        self, output_dir: Path, work: WorkFolder | None = None
    ) -> tuple[Array, list[str]]:
        """Its (volume, region) series or (region, region) matrix, and the regions' names."""
        path = self.data_path(output_dir)
        assert path is not None
        if self.quality.input_matrix:
            matrix = read_matrix(path)
            return matrix.to_numpy("float32"), matrix.columns.tolist()
        if work and work.path:
            key = ("series", checksum(path.read_bytes()))
            series, names = work.get(key, lambda: read_series(path))
        else:
            series, names = read_series(path)
        return series, names if self.parcellated else migrate.region_names(self.atlas, names)

    def read_quality(self, output_dir: Path) -> dict[str, Array]:
        """The arrays of its QC file, which the first strategy wrote for all. Empty without one."""
        path = RunFiles(output_dir, self.entities, self.atlas).path(QUALITY)
        if self.strategy or self.is_intact(path):
            with suppress(OSError, SafetensorError):
                return read_quality(path)
        return {}

    def scan(self, series: Array) -> Scan:
        """The run as the group level holds it, given its series."""
        quality = self.quality
        space = quality.space or written_entities(self.source.name).get("space")
        slice_timing = "slice timing corrected" if quality.slice_timing_corrected else None
        return Scan(
            self.entities,
            series,
            quality.repetition_time,
            quality.mean_framewise_displacement,
            quality.censoring_known,
            quality.censored_volumes,
            quality.degrees_of_freedom,
            " ".join(self.scanner[key] for key in SCANNER_FIELDS if key in self.scanner),
            ", ".join(filter(None, [space, slice_timing])),
            precomputed=bool(quality.input_matrix),
        )

    def is_intact(self, path: Path | None) -> bool:
        """Whether that output is there, as it was written."""
        return path is not None and Manifest(path.parent, self.outputs).is_intact(path)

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
            "Facts": self.quality.facts(),
            "Outputs": self.outputs,
        }

    @classmethod
    def from_json(cls, run: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> Self:
        """`inputs` is a receipt's fingerprint. A failed run has only the first few keys."""
        return cls(
            entities=run["Entities"],
            atlas=run["Atlas"],
            strategy=run["Strategy"],
            status=Status(run["Status"]),
            reason=run["Reason"],
            exclusions=tuple(map(Rule, run.get("Exclusions", ()))),
            settings=run.get("Settings", {}),
            quality=Quality.from_facts(run.get("Facts", {})),
            outputs=run.get("Outputs", {}),
            processing=run.get("InputProcessing"),
            simulated=run.get("Simulated", False),
            fingerprint=Fingerprint(**inputs) if inputs else None,
            scanner=run.get("Scanner", {}),
        )


@dataclass(frozen=True)
class SubjectStatus:
    """The content of a subject's status files."""

    runs: list[RunRecord]  # Under the first denoising strategy
    finished: bool  # False when a job has not begun, is running or was killed
    reason: str  # Why a subject has no runs at all
    further: list[RunRecord] = field(default_factory=list)  # The runs under the other strategies


@dataclass(frozen=True)
class Receipt:
    """The content of one run's hidden receipt."""

    current: RunRecord | None  # None once the run is withdrawn
    result: RunRecord | None  # The last record that is no failure


def read_status(output_dir: Path | str, subject: str) -> SubjectStatus:
    """Read and merge the status files of `sub-X`, of which each session has one."""
    folder = Path(output_dir) / subject
    finished = set()
    reason = ""
    runs: dict[RunKey, RunRecord] = {}
    for path in sorted(folder.glob(f"{subject}_*status.json")):
        content = _read(path)
        if "Runs" not in content:
            continue
        check_format(content, path.name)
        finished.add(f"ses-{content['Session']}" if "Session" in content else subject)
        reason = reason or content.get("Reason", "")
        for entry in content["Runs"]:
            outputs = func_folder(folder.parent, entry["Entities"])
            run = RunRecord.from_json(migrate.run_entry(entry, outputs))
            runs[run.key] = run
    # A session that has receipts but no status file belongs to a job that has not finished.
    unlisted = [path for path in _receipt_paths(folder) if path.parents[1].name not in finished]
    complete = bool(finished) and not any(_read_receipt(path).current for path in unlisted)
    first = [run for run in runs.values() if not run.strategy]
    further = [run for run in runs.values() if run.strategy]
    return SubjectStatus(first, complete, "" if runs else reason, further)


def read_receipts(output_dir: Path, subject: str) -> list[Receipt]:
    return [_read_receipt(path) for path in _receipt_paths(output_dir / subject)]


def current_records(output_dir: Path, subject: str) -> list[RunRecord]:
    return [receipt.current for receipt in read_receipts(output_dir, subject) if receipt.current]


def last_results(output_dir: Path, subject: str) -> list[RunRecord]:
    """The last result of each run that is not withdrawn, with what it was made from."""
    return [
        each.result for each in read_receipts(output_dir, subject) if each.current and each.result
    ]


def last_result(files: RunFiles) -> RunRecord | None:
    """The run's last record that is no failure, whatever has become of its outputs since."""
    return _read_receipt(_receipt_path(files)).result


def intact_result(files: RunFiles) -> RunRecord | None:
    """The `last_result`, but only if all of its outputs are as they were written."""
    last = last_result(files)
    if last and all(last.is_intact(files.folder / name) for name in last.outputs):
        return last
    return None


def begin_run(files: RunFiles) -> None:
    """Mark a run as unfinished, before any of its outputs is touched."""
    subject = f"sub-{files.entities['sub']}"
    _remove_status(status_path(files.output_dir, subject, files.entities.get("ses")))
    remove_page(files.output_dir, subject)
    reason = "Its job has not finished; run the participant level again."
    record = RunRecord(files.entities, files.atlas, Status.FAILED, reason, strategy=files.strategy)
    write_receipt(files.output_dir, record)


def write_receipt(output_dir: Path, record: RunRecord) -> None:
    path = _receipt_path(record.files(output_dir))
    content = _entry(record)
    earlier = _read_receipt(path).result
    if record.status is Status.FAILED and earlier:
        content["Earlier"] = _entry(earlier)
    if content != _read(path):
        write_json(path, content)
    if record.atlas:  # It supersedes a failure that came before any atlas was known.
        _receipt_path(RunFiles(output_dir, record.entities, "")).unlink(missing_ok=True)


def withdraw_run(files: RunFiles) -> None:
    """Stop listing a run. Its outputs stay, and so does the record that they are the app's."""
    begin_run(files)
    earlier = last_result(files)
    if earlier:
        write_json(_receipt_path(files), {"Earlier": _entry(earlier)})
    else:
        _receipt_path(files).unlink(missing_ok=True)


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
            _remove_status(path)
        elif _read(path) != content:
            _copy_if_foreign(path)
            write_json(path, content)
        written = runs


def status_path(output_dir: Path, subject: str, session: str | None) -> Path:
    name = f"{subject}_ses-{session}" if session else subject
    return output_dir / subject / f"{name}_status.json"


def _remove_status(path: Path) -> None:
    _copy_if_foreign(path)
    path.unlink(missing_ok=True)


def _copy_if_foreign(status_file: Path) -> None:
    """Jobs of one subject share its status file, so it is known by its content, not a checksum."""
    with suppress(FileNotFoundError):
        if b'"Runs":' not in status_file.read_bytes():
            keep_copy(status_file)


def _receipt_path(files: RunFiles) -> Path:
    run = stem(files.entities)
    name = f".{run}_atlas-{files.atlas}"
    if files.strategy:
        return files.folder / f"{name}_{desc_of(files.strategy)}.json"
    return migrate.receipt_path(files.folder, run, files.atlas) or files.folder / f"{name}.json"


def _receipt_paths(folder: Path) -> list[Path]:
    return sorted([*folder.glob("func/.sub-*.json"), *folder.glob("ses-*/func/.sub-*.json")])


def _entry(record: RunRecord) -> dict[str, Any]:
    return {"Inputs": record.fingerprint and vars(record.fingerprint), "Run": record.to_json()}


def _read_receipt(path: Path) -> Receipt:
    content = migrate.receipt(_read(path), path.parent)
    current = _record(content)
    if current and current.status is not Status.FAILED:
        return Receipt(current, current)
    return Receipt(current, _record(content.get("Earlier", {})))


def _record(entry: Mapping[str, Any]) -> RunRecord | None:
    return RunRecord.from_json(entry["Run"], entry["Inputs"]) if "Run" in entry else None


def _read(path: Path) -> dict[str, Any]:
    """An absent or damaged file reads as empty, so that its runs count as unfinished."""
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
    """`folder` is sub-X. The prediction is written last, so it exists only with the other files."""
    write = Manifest(folder).write
    path = folder / f"{folder.name}_relevance.tsv"
    write_described(path, "subject/relevance", edges, write, **facts)
    scores = {name: column.array for name, column in score.items()}
    row = pd.DataFrame({"participant_id": folder.name, **scores, "flags": " ".join(flags) or None})
    path = folder / f"{folder.name}_prediction.tsv"
    write_described(path, "subject/prediction", row, write, **facts, Flags=flags)


def record_prediction(folder: Path) -> None:
    """Store the manifest of what a model has just written: a checksum by file name."""
    written = {path.name: checksum(path.read_bytes()) for path in _model_files(folder)}
    if written:
        write_json(_prediction_receipt(folder), written)


def withdraw_prediction(folder: Path) -> bool:
    """Remove all that an earlier model made of a subject. Returns whether they had a score."""
    paths = _model_files(folder)
    receipt = _prediction_receipt(folder)
    recorded = _read(receipt)  # Without one, any file may have been edited, and so is copied.
    for path in paths:
        Manifest(path.parent, recorded).remove(path)
    receipt.unlink(missing_ok=True)
    scored = folder / f"{folder.name}_prediction.tsv" in paths
    if scored:  # The page shows the score.
        remove_page(folder.parent, folder.name)
    return scored


def _prediction_receipt(folder: Path) -> Path:
    return folder / f".{folder.name}_prediction.json"


def _model_files(folder: Path) -> list[Path]:
    """A model's tables and sidecars. They are found by name, since a killed job has no receipt."""
    tables = [folder / f"{folder.name}_{name}.tsv" for name in ("prediction", "relevance")]
    for receipt in read_receipts(folder.parent, folder.name):
        if receipt.result:
            tables.append(receipt.result.files(folder.parent).path("meas-groupsem_relmat.tsv"))
    paths: list[Path] = []
    for table in tables:
        sidecar = table.with_suffix(".json")
        if sidecar.is_file() and b'"Model":' in sidecar.read_bytes():
            paths += filter(Path.is_file, (table, sidecar))
    return paths
