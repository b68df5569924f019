"""What became of each run, and whether its outputs are still the ones that were written.

A hidden receipt beside each run's outputs is updated as the run starts and ends, so a rerun keeps
finished runs even of a job that was killed. The status file sums up a session's receipts. It is
removed before any output changes and written last, so it exists only when the job has finished.
Until a new result is complete, the receipt also holds the last one, which a later call can restore.
"""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bids_ecgcn import __version__
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, write_json
from bids_ecgcn.inputs.bids.names import stem
from bids_ecgcn.inputs.sources import require
from bids_ecgcn.store.derivatives import check_format, func_folder, subject_page

DONE, EXCLUDED, FAILED = "done", "excluded", "failed"
HASHED_BYTES = 2**22
ABANDONED_SECONDS = 60
_ANNEX_KEY_MARK = "--"  # As in MD5E-s123--ab12.nii.gz

Record = dict[str, Any]
Inputs = dict[str, Any]  # `Files` has a digest of each, and `Settings` all else that counts


def read_status(output_dir: Path | str, subject: str) -> dict[str, Any]:
    """All that the status files of `sub-X` say, as one.

    `Runs` has a record for each run, with `Name`, `Entities`, `Status` and `Reason`, and for runs
    that were read `Settings`, `Facts` and `Outputs`. `Finished` is false when a job has not begun,
    is running or was killed; `Unfinished` then lists the sessions begun (None for no session).
    `Reason` says why a subject has no runs at all.
    """
    folder = Path(output_dir) / subject
    runs: dict[str, Record] = {}
    reasons, finished = [], set()
    for path in sorted(folder.glob(f"{subject}_*status.json")):
        if "Runs" not in (content := _read(path)):
            continue
        check_format(content, path.name)
        finished.add(content.get("Session"))
        runs |= {record["Name"]: record for record in content["Runs"]}
        reasons.append(content.get("Reason"))
    begun = {_session_of(path) for path in _receipt_paths(folder)}
    unfinished = sorted(begun - finished, key=str)
    return {
        "Subject": subject,
        "Finished": bool(finished) and not unfinished,
        "Unfinished": unfinished,
        "Reason": "" if runs else next(filter(None, reasons), ""),
        "Runs": list(runs.values()),
    }


def output_path(output_dir: Path, record: Record, ending: str) -> Path | None:
    """The run's output whose name ends so, if one was written."""
    name = next((name for name in record.get("Outputs", {}) if name.endswith(ending)), None)
    return func_folder(output_dir, record["Entities"]) / name if name else None


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def is_intact(path: Path, record: Record) -> bool:
    try:
        return checksum(path) == record["Outputs"][path.name]
    except FileNotFoundError:
        return False


def file_digest(path: Path) -> str | None:
    """None when the content is out of reach. A large file is known by its size, date and end."""
    # An annexed file's link names its content, so `datalad drop` leaves its results standing.
    with suppress(OSError):
        if "annex/objects/" in (target := path.readlink()).as_posix():
            return target.name
    with suppress(OSError, InputError), require(path).open("rb") as file:
        digest = hashlib.sha256()
        if (stat := path.stat()).st_size > HASHED_BYTES:
            digest.update(f"{stat.st_size} {stat.st_mtime_ns}".encode())
            file.seek(-4096, 2)
        digest.update(file.read())
        return digest.hexdigest()[:32]
    return None


def is_changed(path: Path, before: str | None, now: str | None) -> bool:
    """Whether a file's two digests show that it has changed.

    A file that was annexed and dropped since has only a key, which says nothing of a digest.
    """
    return now not in (None, before) and (path.exists() or _ANNEX_KEY_MARK in str(before))


def last_result(output_dir: Path, entities: Mapping[str, str]) -> tuple[Record, Inputs] | None:
    """The run's last record that is no failure, if its outputs are intact, and what made it."""
    path = _receipt_path(output_dir, entities)
    last = _last(_read(path))
    if last and all(is_intact(path.parent / name, last["Run"]) for name in last["Run"]["Outputs"]):
        return last["Run"], last["Inputs"]
    return None


def begin(output_dir: Path, entities: Mapping[str, str]) -> None:
    """Withdraw a run's earlier result, before any of its outputs is touched."""
    subject = f"sub-{entities['sub']}"
    status_path(output_dir, subject, entities.get("ses")).unlink(missing_ok=True)
    subject_page(output_dir, subject).unlink(missing_ok=True)
    reason = "Its job has not finished; run the participant level again."
    write_receipt(output_dir, new_record(entities, FAILED, reason), {})


def new_record(entities: Mapping[str, str], status: str, reason: str = "") -> Record:
    return {"Name": stem(entities), "Entities": dict(entities), "Status": status, "Reason": reason}


def write_receipt(output_dir: Path, record: Record, inputs: Inputs) -> None:
    path = _receipt_path(output_dir, record["Entities"])
    before, content = _read(path), {"Inputs": inputs, "Run": record}
    if record["Status"] == FAILED and (last := _last(before)):
        content["Earlier"] = last
    if content != before:
        write_json(path, content)


def _last(receipt: dict[str, Any]) -> dict[str, Any] | None:
    if "Run" in receipt and receipt["Run"]["Status"] != FAILED and "Files" in receipt["Inputs"]:
        return receipt
    return receipt.get("Earlier")


def receipts(output_dir: Path, subject: str) -> list[Record]:
    contents = map(_read, _receipt_paths(output_dir / subject))
    return [content["Run"] for content in contents if "Run" in content]


def forget(output_dir: Path, record: Record) -> None:
    _receipt_path(output_dir, record["Entities"]).unlink(missing_ok=True)


def write_status(output_dir: Path, subject: str, session: str | None, reason: str = "") -> None:
    """Sum up one session's receipts. With none, the file is written only to give a `reason`."""
    path, written = status_path(output_dir, subject, session), None
    # Another job may finish a run of the same session meanwhile, so look again after writing.
    while written != (
        runs := [r for r in receipts(output_dir, subject) if r["Entities"].get("ses") == session]
    ):
        content = {"FormatVersion": FORMAT_VERSION, "Version": __version__, "Subject": subject}
        content |= {"Session": session} if session else {}
        content |= {"Runs": runs} if runs else {"Runs": [], "Reason": reason}
        if not runs and not reason:
            path.unlink(missing_ok=True)
        elif _read(path) != content:
            write_json(path, content)
        written = runs


def sweep(folder: Path) -> None:
    """Remove what killed jobs left half-written under hidden names."""
    for path in folder.rglob(".*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()


def status_path(output_dir: Path, subject: str, session: str | None) -> Path:
    return output_dir / subject / f"{subject}{f'_ses-{session}' if session else ''}_status.json"


def _receipt_path(output_dir: Path, entities: Mapping[str, str]) -> Path:
    return func_folder(output_dir, entities) / f".{stem(entities)}.json"


def _receipt_paths(folder: Path) -> list[Path]:
    return sorted([*folder.glob("func/.sub-*.json"), *folder.glob("ses-*/func/.sub-*.json")])


def _session_of(receipt: Path) -> str | None:
    level = receipt.parents[1].name
    return level.removeprefix("ses-") if level.startswith("ses-") else None


def _read(path: Path) -> dict[str, Any]:
    """A file that is absent or damaged says nothing, so its runs count as unfinished."""
    try:
        content = read_json(path)
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path.name} was not written by this app; remove it.")
    return content
