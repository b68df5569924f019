"""The folder of one group analysis, group/<name>, which appears whole or not at all.

A call locks the name (`reserved`), checks that it may replace what is there, and writes into a
hidden folder that is renamed at the end (`staged`). Files that a user has added or edited are
carried over. A large file that another analysis has too is stored once (`write_or_link`).
"""

import logging
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

import pandas as pd
from filelock import Timeout

from bids_ecgcn import __version__
from bids_ecgcn.core.cache import FeatureCache
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import FORMAT_VERSION, Write, read_json, sweep, write_bytes, write_json
from bids_ecgcn.core.target import OneGroup, Target
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.inputs.phenotypes.columns import label_key
from bids_ecgcn.inputs.phenotypes.user_tables import is_table_file, name_key
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store import migrate
from bids_ecgcn.store.lock import locked
from bids_ecgcn.store.manifest import WRITTEN, Manifest, in_the_way, sealed
from bids_ecgcn.store.record import AnalysisRecord
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.schema import write_result

LIBRARIES = ("numpy", "scipy", "scikit-learn", "pandas", "torch", "nibabel", "pybids")
# How a run was carried out, which has no bearing on its results.
UNRECORDED = (
    "work_dir",
    "nprocs",
    "mem_mb",
    "scheduler",
    "overwrite",
    "dry_run",
    "no_reports",
    "reports_only",
    "skip_bids_validator",
)
WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

log = logging.getLogger(__name__)


def group_folder(output_dir: Path, name: str) -> Path:
    return output_dir / "group" / name


def page_path(output_dir: Path, name: str) -> Path:
    return output_dir / f"group_{name}.html"


def cache_for(output_dir: Path, settings: GroupSettings) -> FeatureCache:
    """A cache on the work folder. Other tools may have the same --work-dir."""
    if settings.dry_run or not output_dir.is_dir():
        return FeatureCache()
    path = settings.work_dir / "bids_ecgcn_work" if settings.work_dir else output_dir / ".work"
    return FeatureCache(WorkFolder.opened(path))


@contextmanager
def reserved(output_dir: Path, name: str, wait: float = 2) -> Iterator[None]:
    """Lock this name against other calls, and clean up after one that was killed.

    It waits some seconds, because another analysis's job may be correcting a count in the report.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(output_dir / f".group_{name}.lock", wait))
        except Timeout as held:
            raise InputError(
                f"Another call is working on group/{name}, and holds {held.lock_file}. Wait for "
                "it, or give another --name."
            ) from None
        _recover(group_folder(output_dir, name).resolve())
        sweep((output_dir / "group").rglob("*.partial"))
        yield


def check_replaceable(output_dir: Path, settings: GroupSettings) -> None:
    """A rerun replaces an analysis of its own kind, and nothing that others wrote."""
    folder = group_folder(output_dir, settings.name)
    page = page_path(output_dir, settings.name)
    if page.exists() and not Manifest.of_page(page).recorded and not settings.no_reports:
        raise in_the_way(page)
    if settings.reports_only:
        return
    if folder.is_file() or (
        Manifest.read(folder).users_files() and not (folder / WRITTEN).is_file()
    ):
        raise in_the_way(folder)
    if settings.model and settings.model.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"group/{settings.name} holds --model itself, which this test would replace. Give the "
            "test its own --name, such as --name external."
        )
    earlier = earlier_settings(output_dir, settings.name)
    asked = kind_of_analysis(recorded(settings))
    if earlier and kind_of_analysis(earlier) != asked:
        _refuse_unless_overwriting(settings, kind_of_analysis(earlier), asked)


def check_same_question(output_dir: Path, settings: GroupSettings, target: Target) -> None:
    """A rerun must predict the same column and groups, however the options spell them."""
    earlier = _earlier_record(output_dir, settings.name).get("Resolved", {})
    if "LabelColumn" not in earlier or not earlier.get("Tested", True):
        return
    column = earlier["LabelColumn"]
    groups = migrate.groups_analysed(earlier)
    same_column = name_key(column) == name_key(target.column)
    if not same_column or label_sets(groups) != label_sets(target.names):
        _refuse_unless_overwriting(
            settings, _question(column, groups), _question(target.column, target.names)
        )


def kind_of_analysis(settings: Mapping[str, Any]) -> str:
    if settings.get("model"):
        return "a test of a saved --model"
    if settings.get("change"):
        return f"an analysis of --change {' '.join(settings['change'])}"
    return f"a run of --analysis {settings.get('analysis')}"


def label_sets(groups: Iterable[str]) -> set[frozenset[str]]:
    """Each group's labels, in no order. A group's name joins those that it pools."""
    return {frozenset(map(label_key, name.split(" or "))) for name in groups}


def _question(column: str, groups: Iterable[str]) -> str:
    if (column, *groups) == (OneGroup.column, *OneGroup.names):
        return "an analysis without a label"
    return f"an analysis of {column}" + (f" ({listing(groups)})" if groups else "")


def _refuse_unless_overwriting(settings: GroupSettings, earlier: str, asked: str) -> None:
    if not settings.overwrite:
        raise InputError(
            f"group/{settings.name} holds {earlier}, and this is {asked}. Give it its own --name "
            "to keep both, or --overwrite to replace what is there."
        )


def earlier_settings(output_dir: Path, name: str) -> dict[str, Any]:
    """What `recorded` gave for the analysis that is there, if one can be read."""
    return _earlier_record(output_dir, name).get("Group", {})


def _earlier_record(output_dir: Path, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json(group_folder(output_dir, name) / "settings.json"))
    return {}


@contextmanager
def staged(output_dir: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder to write into, which on success replaces `group/<name>`.

    The old page goes with it. Every file that a user has added or edited is kept.
    """
    final = group_folder(output_dir, name).resolve()
    page = page_path(output_dir, name)
    stage = _hidden_beside(final)
    stage.mkdir(parents=True)
    try:
        yield stage
        manifest = Manifest.of_all_files(stage)
        _carry_over(Manifest.read(final), stage)
        manifest.save()
        if Manifest.of_page(page).recorded:
            _remove_page(page)
        if final.exists():
            final.rename(_hidden_beside(final))
        stage.rename(final)
    finally:
        _recover(final)


def write_or_link(output_dir: Path, name: str, stage: Path) -> Write:
    """A way to write into `stage`, by which a table that another analysis has is a hard link to it.

    Either can then be deleted. The table becomes read-only, since an edit would show in both.
    """
    own = group_folder(output_dir, name)
    others = [path.parent for path in sorted(own.parent.glob(f"[!.]*/{WRITTEN}"))]
    others = [folder for folder in others if folder.resolve() != own.resolve()]

    def write(path: Path, content: bytes) -> None:
        if path.suffix == ".tsv" and sys.platform != "win32":  # It deletes no read-only file.
            for folder in others:
                if _linked(folder / path.relative_to(stage), path, content):
                    return
        write_bytes(path, content)

    return write


def _linked(source: Path, path: Path, content: bytes) -> bool:
    """Link `path` to `source`, if that has the content and the file system allows it."""
    try:
        found = source.lstat()
        if not stat.S_ISREG(found.st_mode) or found.st_size != len(content):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(source)
        if path.read_bytes() == content:  # Only now, as another job may be replacing `source`
            path.chmod(found.st_mode & ~WRITABLE)
            return True
    except OSError:
        pass
    path.unlink(missing_ok=True)
    return False


def _hidden_beside(final: Path) -> Path:
    return final.with_name(f".{final.name}.{uuid.uuid4().hex}")


def _recover(final: Path) -> None:
    """Remove the hidden folders beside `final`. If it is missing, a whole one takes its place."""
    hidden = re.compile(rf"\.{re.escape(final.name)}\.[0-9a-f]{{32}}")
    for folder in sorted(final.parent.glob(".*")):
        if not hidden.fullmatch(folder.name):
            continue
        # A stage gets its manifest last, and an old folder loses it first.
        if not final.exists() and (folder / WRITTEN).is_file():
            folder.rename(final)
        else:
            (folder / WRITTEN).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _carry_over(old: Manifest, stage: Path) -> None:
    """Copy the user's files and edited results. The old folder stays whole until the new one is."""
    for name in old.recorded:
        old.keep_users_work(old.folder / name)
    for name in sorted(old.users_files()):
        if (stage / name).exists():
            raise in_the_way(old.folder / name)
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old.folder / name, stage / name, follow_symlinks=False)


def save_group_page(path: Path, text: str) -> None:
    _remove_page(path)
    write_bytes(path, sealed(text.encode()))


def _remove_page(path: Path) -> None:
    copy = Manifest.of_page(path).remove(path)
    if copy:
        log.info("%s may hold your edits, and is kept as %s.", path.name, copy.name)


def recorded(settings: GroupSettings) -> dict[str, Any]:
    """The settings that bear on the results, with files by name alone."""
    values = {k: v for k, v in asdict(settings).items() if k not in UNRECORDED}
    values["features"] = tuple(Path(n).name if is_table_file(n) else n for n in settings.features)
    values["regions"] = tuple(path.name for path in settings.regions)
    values["borrow"] = tuple(path.name for path in settings.borrow)
    return {k: v.name if isinstance(v, PurePath) else v for k, v in values.items()}


def write_settings(
    folder: Path,
    settings: GroupSettings,
    outputs: ParticipantOutputs,
    resolved: AnalysisRecord,
    device: str = "cpu",
) -> None:
    """Record both levels' settings, and in `resolved` what the defaults came to for this cohort.

    The rows of --exclude are kept too, since the settings hold only that file's name.
    """
    if outputs.excluded:
        write_result(folder, "exclusions", pd.DataFrame(outputs.excluded))
    record = {
        "FormatVersion": FORMAT_VERSION,
        "Date": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "Simulated": outputs.simulated,
        "Group": recorded(settings),
        "Participant": outputs.settings,
        "ParticipantOptions": outputs.options,
        "Resolved": resolved.as_json() | outputs.runs | {"Device": device},
        "Versions": {"bids_ecgcn": __version__} | {name: version(name) for name in LIBRARIES},
    }
    write_json(folder / "settings.json", record)
