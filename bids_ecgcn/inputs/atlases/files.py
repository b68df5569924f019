"""Find an atlas file on this machine, or download it once."""

import gzip
import hashlib
import logging
import os
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_dir

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_bytes

FOLDER_VARIABLE, OFFLINE_VARIABLE = "BIDS_ECGCN_ATLASES", "BIDS_ECGCN_OFFLINE"
_YEO = (
    "/stable_projects/brain_parcellation/Yeo2011_fcMRI_clustering/1000subjects_reference"
    "/Yeo_JNeurophysiol11_SplitLabels"
)
CBIG = tuple(
    f"https://raw.githubusercontent.com/ThomasYeoLab/{commit}{_YEO}"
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


class Unavailable(InputError):
    """An atlas file is neither here nor to be had."""


def atlas_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_dir("bids_ecgcn")).expanduser()


def templateflow_home() -> Path:
    return Path(os.environ.get("TEMPLATEFLOW_HOME") or user_cache_dir("templateflow")).expanduser()


@dataclass(frozen=True)
class AtlasFile:
    """A file with its checksum, or one of TemplateFlow, which publishes none.

    TemplateFlow's client writes to its home on import, takes placeholders and cut downloads for
    files, and is not safe in parallel jobs. So its home and archive are read directly.
    """

    upstream: str  # The path under the archive's root
    sha256: str | None = None
    rows: int = 0  # Of a table
    archive: Literal["CBIG", "Tian"] = "CBIG"  # Of a file with a checksum

    @property
    def name(self) -> str:
        return self.upstream.rpartition("/")[2]

    @property
    def urls(self) -> list[str]:
        roots = {"CBIG": CBIG, "Tian": TIAN}[self.archive] if self.sha256 else TEMPLATEFLOW
        return [f"{root}/{self.upstream}" for root in roots]

    def find(self) -> Path | None:
        """A whole copy on this machine."""
        return next((path for path in self._present() if self._whole(path.read_bytes())), None)

    def fetch(self) -> Path:
        """A whole copy, downloaded if need be. Parallel jobs each rename theirs into place."""
        if path := self.find():
            return path
        try:
            content = self._download()
        except OSError as error:
            # Another job may have had more luck in the meantime.
            if path := self.find():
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

    def _whole(self, content: bytes) -> bool:
        if self.sha256:
            return hashlib.sha256(content).hexdigest() == self.sha256
        if self.name.endswith(".gii"):
            return content.rstrip().endswith(b"</GIFTI>")
        if self.name.endswith(".tsv"):
            lines = content.splitlines()
            return (
                len(lines) > self.rows
                and lines[self.rows].count(b"\t") == lines[0].count(b"\t") > 0
            )
        try:
            return bool(gzip.decompress(content))
        except (OSError, EOFError, zlib.error):
            return False

    def _download(self) -> bytes:
        if os.environ.get(OFFLINE_VARIABLE, "0") not in ("", "0"):
            raise OSError(f"{OFFLINE_VARIABLE} is set")
        from pooch import HTTPDownloader

        log.info("Downloading %s", self.name)
        for url in self.urls:
            with tempfile.SpooledTemporaryFile(10**8) as file:
                try:
                    HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, file, None)
                except OSError as error:
                    status = getattr(getattr(error, "response", None), "status_code", None)
                    cause = f"HTTP {status}" if status else "no connection, or it broke"
                    continue
                file.seek(0)
                content = file.read()
                if self._whole(content):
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
