"""Find an atlas file on this machine, or download it once."""

import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from enum import Enum, auto
from importlib.resources import files
from pathlib import Path
from typing import Self

from platformdirs import user_cache_dir

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_bytes

FOLDER_VARIABLE = "BIDS_ECGCN_ATLASES"
OFFLINE_VARIABLE = "BIDS_ECGCN_OFFLINE"
_YEO = (
    "/stable_projects/brain_parcellation/Yeo2011_fcMRI_clustering/1000subjects_reference"
    "/Yeo_JNeurophysiol11_SplitLabels"
)
_SCHAEFER = "/stable_projects/brain_parcellation/Schaefer2018_LocalGlobal/Parcellations"
CBIG = tuple(
    f"https://raw.githubusercontent.com/ThomasYeoLab/{commit}"
    for commit in (
        "Standalone_CBIG_fMRI_Preproc2016/b8248679dd7f7560b97119b6261c3461ff0d7c2d",
        "CBIG/d1454a611f7de10a3b36665e6fbb3fb6c770d140",
    )
)
TEMPLATEFLOW = ("https://templateflow.s3.amazonaws.com",)
TIAN = (
    "https://raw.githubusercontent.com/yetianmed/subcortex/62751401be0dba587442799748a886d5d87b8364"
    "/Group-Parcellation/3T/Subcortex-Only",
)
TIMEOUT_SECONDS = 15
log = logging.getLogger(__name__)


class Archive(Enum):
    """Where a file is published."""

    YEO = auto()
    SCHAEFER = auto()
    TIAN = auto()
    TEMPLATEFLOW = auto()

    @property
    def roots(self) -> tuple[str, ...]:
        """The addresses to try, in order."""
        return {
            Archive.YEO: tuple(root + _YEO for root in CBIG),
            Archive.SCHAEFER: tuple(root + _SCHAEFER for root in CBIG),
            Archive.TIAN: TIAN,
            Archive.TEMPLATEFLOW: TEMPLATEFLOW,
        }[self]


class Unavailable(InputError):
    """An atlas file is not on this machine, and cannot be downloaded."""


def atlas_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_dir("bids_ecgcn")).expanduser()


def templateflow_home() -> Path:
    return Path(os.environ.get("TEMPLATEFLOW_HOME") or user_cache_dir("templateflow")).expanduser()


@dataclass(frozen=True)
class AtlasFile:
    """A published file, pinned by its checksum."""

    upstream: str  # The path under the archive's root
    checksum: str  # TemplateFlow publishes MD5; the others are SHA-256
    archive: Archive = Archive.YEO

    @classmethod
    def pinned(cls, upstream: str, archive: Archive) -> Self:
        """A file whose checksum is in checksums.json."""
        known = json.loads(files(__package__).joinpath("checksums.json").read_bytes())
        return cls(upstream, known[upstream.rpartition("/")[2]], archive)

    @property
    def name(self) -> str:
        return self.upstream.rpartition("/")[2]

    @property
    def urls(self) -> list[str]:
        return [f"{root}/{self.upstream}" for root in self.archive.roots]

    def find(self) -> Path | None:
        """A copy on this machine that has the right checksum."""
        return next((path for path in self._present() if self._is_intact(path.read_bytes())), None)

    def fetch(self) -> Path:
        """A verified copy, downloaded if need be. It is saved atomically, for parallel jobs."""
        path = self.find()
        if path:
            return path
        try:
            content = self._download()
        except OSError as error:
            # Another job may have had more luck in the meantime.
            path = self.find()
            if path:
                return path
            raise self._unavailable(str(error)) from error
        return self._save(content)

    def keep(self) -> None:
        """Have the file in the atlas folder itself, so that a copy of the folder is complete."""
        path = self.fetch()
        if not path.is_relative_to(atlas_folder()):
            self._save(path.read_bytes())

    def _save(self, content: bytes) -> Path:
        target = atlas_folder() / self.name
        try:
            write_bytes(target, content)
        except OSError as error:
            raise Unavailable(
                f"Cannot save {self.name} in {target.parent}. Set {FOLDER_VARIABLE} to a folder"
                " that you can write to."
            ) from error
        return target

    def _present(self) -> list[Path]:
        folders = (atlas_folder(), templateflow_home())
        paths = [folder / name for folder in folders for name in (self.name, self.upstream)]
        return [path for path in paths if os.access(path, os.R_OK) and path.is_file()]

    def _is_intact(self, content: bytes) -> bool:
        method = "md5" if self.archive is Archive.TEMPLATEFLOW else "sha256"
        return hashlib.new(method, content, usedforsecurity=False).hexdigest() == self.checksum

    def _download(self) -> bytes:
        if os.environ.get(OFFLINE_VARIABLE, "0") not in ("", "0"):
            raise OSError(f"{OFFLINE_VARIABLE} is set")
        log.info("Downloading %s", self.name)
        get = _from_templateflow if self.archive is Archive.TEMPLATEFLOW else _from_web
        for root in self.archive.roots:
            try:
                content = get(root, self.upstream)
            except OSError as error:
                cause = str(error)
                continue
            if self._is_intact(content):
                return content
            cause = "what arrived is not that file"
        raise OSError(cause)

    def _unavailable(self, cause: str) -> Unavailable:
        damaged = [path for path in self._present() if path.stat().st_size]
        state = f"at {damaged[0]} is damaged or another version," if damaged else "is not here"
        return Unavailable(
            f"The atlas file {self.name} {state} and cannot be downloaded ({cause}). Put"
            f" {self.urls[0]} in {atlas_folder()}, or run bids-ecgcn-tools fetch-atlases on a"
            f" connected machine and set {FOLDER_VARIABLE} to the folder that it fills."
        )


def _from_web(root: str, upstream: str) -> bytes:
    from pooch import HTTPDownloader

    with tempfile.SpooledTemporaryFile(10**8) as file:
        try:
            HTTPDownloader(timeout=TIMEOUT_SECONDS)(f"{root}/{upstream}", file, None)
        except OSError as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            raise OSError(f"HTTP {status}" if status else "no connection, or it broke") from error
        file.seek(0)
        return file.read()


def _from_templateflow(root: str, upstream: str) -> bytes:
    """Download in a scratch home, since parallel jobs must not see the client's partial files."""
    program = Path(__file__).with_name("templateflow_get.py")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch, "index")
        folder = Path(scratch, "file")
        own = {"TEMPLATEFLOW_HOME": str(home), "TEMPLATEFLOW_USE_DATALAD": "0"}
        done = subprocess.run(
            [sys.executable, "-P", program, root, upstream, folder],
            env=os.environ | own,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise OSError(f"TemplateFlow's client says: {last[:200]}")
        return (folder / upstream).read_bytes()
