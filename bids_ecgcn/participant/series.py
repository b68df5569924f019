"""From one run's files to its denoised (volume, region) series, or to the rule that excludes it.

An image is parcellated first. Its regional means are then censored, filtered and freed of confounds
(`from_images`; see `signal.denoise`). The means come from a `MeansSource`: the image itself, or
the QC file that an earlier strategy stored. Parcellated input is only checked (`from_table`).
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import Parcellation
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.confounds import ConfoundRegressors
from bids_ecgcn.inputs.readers.images import SharedImage, timing
from bids_ecgcn.inputs.readers.regional import read_parcellated
from bids_ecgcn.settings.participant import (
    Denoising,
    ImageSettings,
    ParticipantSettings,
    QualityRules,
)
from bids_ecgcn.signal import denoise
from bids_ecgcn.signal import quality as motion
from bids_ecgcn.signal.means import Means
from bids_ecgcn.signal.quality import Quality, Rule, RunExcluded, region_rules, volume_rules
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import QUALITY, listed_atlas, read_quality
from bids_ecgcn.store.runs import RunRecord, Status

# Fields of `Quality` that no strategy changes
_OF_TIMING = ("space", "repetition_time", "repetition_time_source", "slice_timing_corrected")
_OF_MEANS = ("atlas_space", "template_correction", "surface_labels", "voxel_size")

# As a share of a raw series' standard deviation. A smaller residual is rounding error.
MIN_RESIDUAL = 1e-9


@dataclass(frozen=True)
class ImageSource:
    """A run's image under one atlas."""

    image: SharedImage
    parcellation: Parcellation

    @property
    def names(self) -> list[str]:
        return self.parcellation.atlas.names

    @property
    def volumes(self) -> int:
        return self.image.bold.volumes

    def timing(self, needed: bool) -> dict[str, Any]:
        return {"space": self.image.run.space, **timing(self.image.run, self.image.bold, needed)}

    def confounds(self, needed: bool) -> ConfoundRegressors:
        if self.image.confounds:
            return self.image.confounds
        if needed:
            raise InputError(
                f"{self.image.run.name}_desc-confounds_timeseries.tsv is missing; copy it from "
                "fMRIPrep's output, or rerun fMRIPrep."
            )
        return ConfoundRegressors("", {})

    def means(self, kept: Array, raw: bool) -> Means:
        return self.image.means(self.parcellation, kept)


@dataclass(frozen=True)
class StoredSource:
    """The raw means in a finished run's QC file.

    Strategies that denoise all keep the same volumes, so they can share them without the image.
    """

    record: RunRecord
    output_dir: Path
    input_root: Path
    image: ImageSource | None  # For what the stored means cannot give

    @staticmethod
    def can_serve(record: RunRecord) -> bool:
        """Whether the record's strategy denoises, and has stored a QC file."""
        stored = any(name.endswith(QUALITY) for name in record.outputs)
        return stored and record.denoising is not None and not record.denoising.raw

    @cached_property
    def names(self) -> list[str]:
        if self.record.status is Status.DONE:
            return self.record.read_data(self.output_dir)[1]
        if self.image:
            return self.image.names
        listed = listed_atlas(self.output_dir, self.record.atlas)
        if listed is None:
            raise InputError(f"atlas-{self.record.atlas}_dseg.tsv is missing; restore it.")
        return listed.names

    @property
    def volumes(self) -> int:
        return self.record.quality.volumes or 0

    def timing(self, needed: bool) -> dict[str, Any]:
        return {name: getattr(self.record.quality, name) for name in _OF_TIMING}

    def confounds(self, needed: bool) -> ConfoundRegressors:
        read = [self.input_root / name for name in self.record.quality.source_files or ()]
        own = {path.suffix: path for path in read if "_desc-confounds" in path.name}
        if not own[".tsv"].exists():
            raise InputError(
                f"{own['.tsv'].name} is gone, and another strategy needs it; restore it. The "
                "images are not needed."
            )
        return ConfoundRegressors.read(own[".tsv"], self.volumes, own.get(".json"))

    def means(self, kept: Array, raw: bool) -> Means:
        """The stored means if they serve, or else the image's. `raw` means need every volume."""
        arrays = self._arrays
        if "raw" in arrays and (not raw or arrays["of_all_volumes"].all()):
            facts = {name: getattr(self.record.quality, name) for name in _OF_MEANS}
            return Means(arrays["raw"].astype(float), arrays["coverage"], arrays["filled"], facts)
        if self.image is None:
            raise InputError(
                "Its stored means do not serve this strategy, and its image is gone; restore that."
            )
        return self.image.means(kept, raw)

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        path = self.record.output(self.output_dir, QUALITY)
        return migrate.stored_means(read_quality(path), self.record.quality) if path else {}


MeansSource = ImageSource | StoredSource


@dataclass
class Measurements:
    """Collects what each step measures. It outlives an exclusion, so that reports can show why."""

    quality: Quality
    arrays: dict[str, Array] = field(default_factory=dict)  # For the QC file
    names: list[str] = field(default_factory=list)  # Of the regions
    coverage: dict[str, float] | None = None
    empty: Array | None = None  # (volume,): found to hold no image


def from_table(run: Run, generator: str, rules: ParticipantSettings, found: Measurements) -> Array:
    """Read parcellated input and apply the quality rules. It is never denoised again."""
    if run.repeats_others:
        reason = (
            "It joins runs that are also there one by one, and would count twice. The group level "
            "pools those; if each alone is too short, lower --min-seconds."
        )
        raise RunExcluded({Rule.JOINED: reason})
    table = read_parcellated(run, generator, rules)
    quality = found.quality
    found.names = table.names
    quality.repetition_time = table.repetition_time
    quality.mean_framewise_displacement = table.mean_fd
    quality.censoring_known = table.gaps_known
    quality.regions_known = table.regions_known
    if table.displacement is not None:
        found.arrays["framewise_displacement"] = table.displacement.astype(np.float32)
    finite: Any = np.isfinite(table.series)
    quality.input_matrix = table.matrix
    if not table.matrix:
        _check_volumes(finite.any(axis=1), rules, found)
    else:
        _exclude_if(volume_rules(quality, rules))
    _check_regions(finite.any(axis=0), rules, found)
    return table.series


def from_images(source: MeansSource, settings: ImageSettings, found: Measurements) -> Array:
    """Parcellate, then denoise the means: every step is linear, so the order does not matter."""
    raw = settings.strategy.raw
    found.names = source.names
    found.quality = replace(found.quality, **source.timing(needed=not raw))
    confounds = source.confounds(needed=not raw)
    displacement = _displacement(confounds, settings, found.quality)

    def keep(dummies: int) -> Array:
        kept = _keep(source.volumes, 0 if raw else dummies, displacement, settings, found)
        _check_volumes(kept, settings, found)
        return kept

    dummies = confounds.unsteady() if settings.dummy_scans == "auto" else int(settings.dummy_scans)
    kept = keep(dummies)
    means = source.means(kept, raw)
    empty = means.empty(kept)
    if empty.any():
        found.empty = empty
        kept = keep(dummies)
        means = source.means(kept, raw)  # Which voxels are usable depends on `kept`.
    _note_means(means, found)  # Now, since other strategies need them even if this one excludes it.
    present = (means.coverage > 0) & (means.coverage >= settings.min_coverage)
    _check_regions(present, settings, found)
    series = np.where(present, means.series, np.nan)
    if raw:
        return np.where(kept[:, None], series, np.nan)
    if settings.dummy_scans == "auto":
        dummies = denoise.bright_start(series[:, present], kept)
        kept = keep(dummies) if dummies else kept
    cleaner = _cleaner(kept, confounds, settings, found.quality)
    series = cleaner.clean(series)
    present &= series[kept].std(axis=0) > MIN_RESIDUAL * means.series[kept].std(axis=0)
    _check_regions(present, settings, found)
    return np.where(present, series, np.nan)


def _note_means(means: Means, found: Measurements) -> None:
    """Keep the raw means and their coverage for the QC file and the sidecar."""
    found.quality = replace(found.quality, **means.quality)
    found.coverage = dict(zip(found.names, means.coverage.round(4).tolist(), strict=True))
    found.arrays |= {**means.pictures, "raw": means.series, "coverage": means.coverage}
    found.arrays |= {"filled": means.filled, "of_all_volumes": np.array([means.of_all_volumes])}


def _displacement(
    confounds: ConfoundRegressors, settings: Denoising, quality: Quality
) -> Array | None:
    """Framewise displacement in mm, without breathing if --motion-filter is given."""
    parameters = confounds.motion()
    seconds = quality.repetition_time
    if settings.strategy.raw or seconds is None:
        return confounds.displacement()
    if parameters is not None:
        quality.breathing_frequency = motion.breathing_rate(parameters, seconds)
    if not settings.motion_filter:
        return confounds.displacement()
    if parameters is None:
        raise InputError(
            f"{confounds.name} lacks the motion parameters that --motion-filter needs."
        )
    filtered, band = motion.without_breathing(parameters, seconds)
    quality.motion_filter_band = list(band)
    return motion.framewise_displacement(filtered)


def _keep(
    volumes: int, dummies: int, displacement: Array | None, settings: Denoising, found: Measurements
) -> Array:
    """Which volumes are neither dummies, censored nor empty."""
    steady = np.arange(volumes) >= dummies
    kept = steady.copy()
    quality = found.quality
    if displacement is not None:
        known = displacement[steady & np.isfinite(displacement)]
        quality.mean_framewise_displacement = float(known.mean()) if len(known) else None
        found.arrays["framewise_displacement"] = np.minimum(displacement, 1e30).astype(np.float32)
        if settings.fd_threshold > 0 and not settings.strategy.raw:
            # Unknown motion is censored too, except in the first volume, which never has any.
            kept[1:] &= displacement[1:] <= settings.fd_threshold
            kept[0] &= not displacement[0] > settings.fd_threshold
    quality.dummy_volumes = int((~steady).sum())
    quality.censored_volumes = int((steady & ~kept).sum())
    if found.empty is not None:
        quality.empty_volumes = int((kept & found.empty).sum())
        kept &= ~found.empty
    return kept


def _cleaner(
    kept: Array, confounds: ConfoundRegressors, settings: Denoising, quality: Quality
) -> denoise.Cleaner:
    """The strategy's projection. Excludes a run that it would leave too few degrees of freedom."""
    assert quality.repetition_time is not None
    nyquist = 0.5 / quality.repetition_time
    if settings.band_pass[0] >= nyquist:
        reason = f"--band-pass starts above its Nyquist frequency, {nyquist:.3g} Hz."
        raise RunExcluded({Rule.NYQUIST: reason})
    columns = confounds.names(*settings.strategy, settings.band_pass[0])
    matrix = confounds.matrix(columns, kept)
    varies = np.ptp(matrix[kept], axis=0) > 0
    cleaner = denoise.design(kept, matrix[:, varies], quality.repetition_time, settings.band_pass)
    quality.constant_confounds = list(compress(columns, ~varies)) or None
    quality.confound_columns = list(compress(columns, varies))
    quality.degrees_of_freedom = cleaner.dof
    if cleaner.dof < settings.min_dof:
        reason = (
            f"The band leaves {cleaner.available} degrees of freedom in the {kept.sum()} kept "
            f"volumes, and {varies.sum()} regressors leave {cleaner.dof}, "
            f"under --min-dof {settings.min_dof}."
        )
        raise RunExcluded({Rule.DEGREES_OF_FREEDOM: reason})
    return cleaner


def _check_volumes(kept: Array, rules: QualityRules, found: Measurements) -> None:
    found.arrays["kept"] = kept
    found.quality.volumes = len(kept)
    found.quality.kept_volumes = int(kept.sum())
    _exclude_if(volume_rules(found.quality, rules))


def _check_regions(present: Array, rules: QualityRules, found: Measurements) -> None:
    found.quality.missing_regions = list(compress(found.names, ~present))
    _exclude_if(region_rules(int(present.sum()), len(present), rules))


def _exclude_if(broken: dict[Rule, str]) -> None:
    if broken:
        raise RunExcluded(broken)
