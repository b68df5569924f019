"""The finished folds or epochs of a group run that has not ended yet."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import write_bytes
from bids_ecgcn.store.group import group_folder

log = logging.getLogger(__name__)


class Checkpoints:
    """A hidden folder beside the analysis. Work done on other data or settings is never taken."""

    def __init__(self, output_dir: Path, name: str, basis: Iterable[Array | str]) -> None:
        digest = hashlib.sha256(__version__.encode())
        for part in basis:
            text = part if isinstance(part, str) else f"{part.shape}"
            digest.update(text.encode() + b"\0")
            digest.update(b"" if isinstance(part, str) else np.ascontiguousarray(part).data)
        self.root = group_folder(output_dir, f".{name}.unfinished")
        self.folder = self.root / digest.hexdigest()[:16]
        if self.folder.is_dir():
            log.info("Resuming from the work that an earlier run finished.")

    def load(self, name: str) -> Mapping[str, Array] | None:
        try:
            return safetensors.numpy.load((self.folder / f"{name}.safetensors").read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        packed = {key: np.asarray(values, order="C") for key, values in arrays.items()}
        write_bytes(self.folder / f"{name}.safetensors", safetensors.numpy.save(packed))

    def clear(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
