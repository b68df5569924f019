"""What became of each run of a subject.

A hidden receipt beside each run's outputs is updated as the run starts and ends, so a rerun keeps
finished runs even of a job that was killed. The status file sums up a session's receipts. It is
removed before any output changes and written last, so it exists only when the job has finished.
Until a new result is complete, the receipt also holds the last one, which a later call can restore.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bids_ecgcn import __version__
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, write_json
from bids_ecgcn.inputs.bids.names import stem
from bids_ecgcn.store.derivatives import check_format, desc_of, func_folder
from bids_ecgcn.store.ownership import keep_copy
from bids_ecgcn.store.pages import remove_page
from bids_ecgcn.store.records import RunKey, RunRecord, Status, under_current_rules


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
    folder, finished, reason = Path(output_dir) / subject, set(), ""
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
    content, earlier = _entry(record), _read_receipt(path).result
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
    path, written = status_path(output_dir, subject, session), None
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
