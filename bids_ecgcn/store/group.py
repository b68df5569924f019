"""The folder of one group analysis, which appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from bids_ecgcn import __version__
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, write_json
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.scans import ParticipantOutputs

WRITTEN = ".written.json"
LIBRARIES = ("numpy", "scipy", "scikit-learn", "pandas", "torch", "nibabel", "pybids")
# How a run was carried out, which has no bearing on its results.
UNRECORDED = (
    "nprocs",
    "mem_mb",
    "scheduler",
    "dry_run",
    "no_reports",
    "reports_only",
    "skip_bids_validator",
)


def group_folder(output_dir: Path, name: str) -> Path:
    return output_dir / "group" / name


def page_path(output_dir: Path, name: str) -> Path:
    return output_dir / f"group_{name}.html"


def check_replaceable(output_dir: Path, settings: GroupSettings) -> None:
    """A rerun replaces an analysis, but one kind of analysis never replaces the other."""
    record = group_folder(output_dir, settings.name) / "settings.json"
    if record.is_file() and (kind := read_json(record)["Group"]["analysis"]) != settings.analysis:
        raise InputError(
            f"group/{settings.name} holds the results of --analysis {kind}. Give this analysis "
            f"its own --name, such as --name {settings.analysis}, or delete that folder."
        )


@contextmanager
def staged(output_dir: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder to write into, which on success replaces `group/<name>`.

    The old page goes with it. Files that a user has put beside the results or figures are kept.
    """
    final = group_folder(output_dir, name)
    stage, old = (final.with_name(f".{name}.{uuid.uuid4().hex}") for _ in range(2))
    stage.mkdir(parents=True)
    try:
        yield stage
        note_written(stage, ["methods.md", *(entry.name for entry in stage.iterdir())])
        if final.exists():
            _carry_over(final, stage)
            page_path(output_dir, name).unlink(missing_ok=True)
            final.rename(old)
        stage.rename(final)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def note_written(folder: Path, names: Iterable[str]) -> None:
    """Record which entries of a folder are this app's, and so may be replaced."""
    write_json(folder / WRITTEN, {"Entries": sorted({*_written(folder), *names})})


def _written(folder: Path) -> list[str]:
    return read_json(folder / WRITTEN)["Entries"] if (folder / WRITTEN).is_file() else []


def _carry_over(old: Path, new: Path) -> None:
    ours = {WRITTEN, *_written(old)}
    for entry in old.iterdir():
        if entry.name in ours or (new / entry.name).exists():
            continue
        new.mkdir(parents=True, exist_ok=True)
        if entry.is_dir() and not entry.is_symlink():
            _carry_over(entry, new / entry.name)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def recorded(settings: GroupSettings) -> dict[str, Any]:
    """The settings that bear on the results, with files by name alone."""
    values = {k: v for k, v in asdict(settings).items() if k not in UNRECORDED}
    return {k: v.name if isinstance(v, PurePath) else v for k, v in values.items()}


def write_settings(
    folder: Path,
    settings: GroupSettings,
    outputs: ParticipantOutputs,
    resolved: Mapping[str, Any],
) -> None:
    """Record both levels' settings, and in `resolved` what the defaults came to for this cohort."""
    record = {
        "FormatVersion": FORMAT_VERSION,
        "Simulated": outputs.simulated,
        "Group": recorded(settings),
        "Participant": outputs.settings,
        "Resolved": {**resolved, **outputs.runs},
        "Versions": {"bids_ecgcn": __version__} | {name: version(name) for name in LIBRARIES},
    }
    write_json(folder / "settings.json", record)
