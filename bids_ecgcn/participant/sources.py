"""Where a run's regional means come from: its image, or what the first strategy stored of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.readers.confounds import Confounds
from bids_ecgcn.signal.means import Means
from bids_ecgcn.store.derivatives import QUALITY, read_quality
from bids_ecgcn.store.records import RunRecord, Status
from bids_ecgcn.store.regions import listed_atlas
from bids_ecgcn.store.scans import read_run

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation
    from bids_ecgcn.inputs.readers.bold import SharedImage

# Fields of `Quality` that no strategy changes
_OF_TIMING = ("space", "repetition_time", "repetition_time_source", "slice_timing_corrected")
_OF_MEANS = ("atlas_space", "template_correction", "surface_labels", "voxel_size")


@dataclass(frozen=True)
class ImageSource:
    image: "SharedImage"
    parcellation: "Parcellation"

    @property
    def names(self) -> list[str]:
        return self.parcellation.atlas.names

    @property
    def volumes(self) -> int:
        return self.image.bold.volumes

    def timing(self, needed: bool) -> dict[str, Any]:
        from bids_ecgcn.inputs.readers.bold import timing

        return {"space": self.image.run.space, **timing(self.image.run, self.image.bold, needed)}

    def confounds(self, needed: bool) -> Confounds:
        if self.image.confounds:
            return self.image.confounds
        if needed:
            raise InputError(
                f"{self.image.run.name}_desc-confounds_timeseries.tsv is missing; copy it from "
                "fMRIPrep's output, or rerun fMRIPrep."
            )
        return Confounds("", {})

    def means(self, kept: Array, raw: bool) -> Means:
        return self.image.means(self.parcellation, kept)


@dataclass(frozen=True)
class StoredSource:
    """Strategies that denoise all keep the same volumes, and so share the `first` one's means."""

    first: RunRecord
    output_dir: Path
    input_root: Path
    image: ImageSource | None  # For what the stored means cannot give
    read_confounds: Callable[[Path, int, Path | None], Confounds]  # Cached among a run's atlases

    @staticmethod
    def can_serve(first: RunRecord) -> bool:
        denoising = first.denoising
        return bool(denoising and not denoising.raw and first.quality.volumes)

    @cached_property
    def names(self) -> list[str]:
        if self.first.status is Status.DONE:
            return read_run(self.output_dir, self.first)[1]
        if self.image:
            return self.image.names
        listed = listed_atlas(self.output_dir, self.first.atlas)
        if listed is None:
            raise InputError(f"atlas-{self.first.atlas}_dseg.tsv is missing; restore it.")
        return listed.names

    @property
    def volumes(self) -> int:
        return self.first.quality.volumes or 0

    def timing(self, needed: bool) -> dict[str, Any]:
        return {name: getattr(self.first.quality, name) for name in _OF_TIMING}

    def confounds(self, needed: bool) -> Confounds:
        read = [self.input_root / name for name in self.first.quality.source_files or ()]
        own = {path.suffix: path for path in read if "_desc-confounds" in path.name}
        if not own[".tsv"].exists():
            raise InputError(
                f"{own['.tsv'].name} is gone, and another strategy needs it; restore it. The "
                "images are not needed."
            )
        return self.read_confounds(own[".tsv"], self.volumes, own.get(".json"))

    def means(self, kept: Array, raw: bool) -> Means:
        arrays, quality = self._arrays, self.first.quality
        # Format 1 did not store which volumes were empty.
        whole = "raw" in arrays and ("filled" in arrays or not quality.empty_volumes)
        if whole and (not raw or arrays.get("of_all_volumes", arrays["kept"]).all()):
            facts = {name: getattr(quality, name) for name in _OF_MEANS}
            filled = arrays.get("filled", np.ones(self.volumes))
            return Means(arrays["raw"].astype(float), self._coverage, filled, facts)
        if self.image is None:
            raise InputError(
                "Its stored means do not serve this strategy, and its image is gone; restore that."
            )
        return self.image.means(kept, raw)

    @property
    def _coverage(self) -> Array:
        stored = self._arrays["coverage"]  # In format 1, 0.7 was stored as 0.69999999.
        return stored if stored.dtype == float else stored.astype(float).round(6)

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        path = self.first.output(self.output_dir, QUALITY)
        return read_quality(path) if path else {}


Source = ImageSource | StoredSource
