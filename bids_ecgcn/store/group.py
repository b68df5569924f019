"""The folder of one group analysis, which appears whole or not at all."""

import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock, Timeout

from bids_ecgcn import __version__
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import FORMAT_VERSION, read_json, write_json
from bids_ecgcn.inputs.phenotypes.user_tables import is_table_file
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.ownership import checksum
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.written import (
    WRITTEN,
    files_in,
    in_the_way,
    keep_edits,
    note_written,
    users_files,
)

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


@contextmanager
def reserved(output_dir: Path, name: str) -> Iterator[None]:
    """Keep other calls off this name, and put right what a killed one left."""
    path = output_dir / f".group_{name}.lock"
    try:
        held = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another call is working on group/{name}. Wait for it, or give another --name."
        ) from None
    with held:
        try:
            _recover(group_folder(output_dir, name).resolve())
            yield
        finally:
            path.unlink(missing_ok=True)  # filelock never keeps a lock on a file that has gone


def check_replaceable(output_dir: Path, settings: GroupSettings) -> None:
    """A rerun replaces an analysis of its own kind, and nothing that others wrote."""
    folder, page = group_folder(output_dir, settings.name), page_path(output_dir, settings.name)
    if page.exists() and not _is_our_page(page) and not settings.no_reports:
        raise in_the_way(page)
    if settings.reports_only:
        return
    if folder.is_file() or (users_files(folder) and not (folder / WRITTEN).is_file()):
        raise in_the_way(folder)
    earlier = earlier_settings(output_dir, settings.name)
    holds_model = settings.model and settings.model.resolve().is_relative_to(folder.resolve())
    if holds_model or (settings.model and earlier and not earlier.get("model")):
        raise InputError(
            f"group/{settings.name} holds an analysis with its own models, which testing --model "
            "would replace. Give this test its own --name, such as --name external."
        )
    kind = earlier.get("analysis", settings.analysis)
    if kind != settings.analysis:
        raise InputError(
            f"group/{settings.name} holds the results of --analysis {kind}. Give this analysis "
            f"its own --name, such as --name {settings.analysis}, or delete that folder."
        )


def earlier_settings(output_dir: Path, name: str) -> dict[str, Any]:
    """What `recorded` gave for the analysis that is there, if one can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return read_json(group_folder(output_dir, name) / "settings.json")["Group"]
    return {}


@contextmanager
def staged(output_dir: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder to write into, which on success replaces `group/<name>`.

    The old page goes with it. Every file that a user has put in the old folder is kept.
    """
    final, page = group_folder(output_dir, name).resolve(), page_path(output_dir, name)
    stage, old = (final.with_name(f".{final.name}.{uuid.uuid4().hex}") for _ in range(2))
    stage.mkdir(parents=True)
    try:
        yield stage
        ours = {name: checksum((stage / name).read_bytes()) for name in files_in(stage)}
        keep_edits(final)
        _carry_over(final, stage)
        note_written(stage, ours)
        if page.exists() and _is_our_page(page):
            page.unlink()
        if final.exists():
            final.rename(old)
        stage.rename(final)
    finally:
        _recover(final)


def _recover(final: Path) -> None:
    """Remove the hidden folders beside `final`. If it is missing, a whole one takes its place."""
    hidden = re.compile(rf"\.{re.escape(final.name)}\.[0-9a-f]{{32}}")
    for folder in sorted(final.parent.glob(".*")):
        if not hidden.fullmatch(folder.name):
            continue
        # A stage gets its record last, and an old folder loses it first.
        if not final.exists() and (folder / WRITTEN).is_file():
            folder.rename(final)
        else:
            (folder / WRITTEN).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    """Copies, so that the old folder stays whole until the new one is."""
    for name in sorted(users_files(old)):
        if (new / name).exists():
            raise in_the_way(old / name)
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, new / name, follow_symlinks=False)


def _is_our_page(path: Path) -> bool:
    """By its title, since a page outlives a folder that is deleted, and the record in it."""
    with path.open("rb") as page:
        return " \u00b7 bids_ecgcn</title>".encode() in page.read(4096)


def recorded(settings: GroupSettings) -> dict[str, Any]:
    """The settings that bear on the results, with files by name alone."""
    values = {k: v for k, v in asdict(settings).items() if k not in UNRECORDED}
    values["features"] = tuple(Path(n).name if is_table_file(n) else n for n in settings.features)
    values["regions"] = tuple(path.name for path in settings.regions)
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
        "ParticipantOptions": outputs.options,
        "Resolved": {**resolved, **outputs.runs},
        "Versions": {"bids_ecgcn": __version__} | {name: version(name) for name in LIBRARIES},
    }
    write_json(folder / "settings.json", record)
