"""From one run's files to its denoised regional series, with the rules that exclude a run."""

from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn.connectivity.series import MIN_VOLUMES
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, RunExcluded
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.confounds import Confounds
from bids_ecgcn.inputs.readers.parcellated import read_parcellated
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.signal import denoise
from bids_ecgcn.signal.means import Means

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation

MIN_REGIONS = 2
# Of a raw series' spread. Less is rounding error: the confounds explained all of it.
MIN_RESIDUAL = 1e-9


@dataclass
class Findings:
    """What is known of a run so far. It outlives an exclusion, so that reports can show why."""

    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    empty: Array | None = None  # (volume,): found to hold no image


def from_table(run: Run, generator: str, settings: ParticipantSettings, found: Findings) -> Array:
    """Parcellated input is judged, but never denoised again."""
    if run.repeats_others:
        raise RunExcluded(
            "It joins runs that are also there one by one, and would count twice. The group level "
            "pools those; if each alone is too short, lower --min-seconds."
        )
    table = read_parcellated(run, generator)
    found.names = table.names
    found.facts |= {
        "RepetitionTime": table.repetition_time,
        "MeanFramewiseDisplacement": table.mean_fd,
        "CensoringKnown": table.gaps_known,
        "RegionsKnown": table.regions_known,
    }
    if table.displacement is not None:
        found.arrays["framewise_displacement"] = table.displacement.astype(np.float32)
    finite: Any = np.isfinite(table.series)
    _judge_volumes(finite.any(axis=1), settings, found)
    _judge_regions(finite.any(axis=0), found)
    return table.series


def from_images(
    run: Run, parcellation: "Parcellation", settings: ParticipantSettings, found: Findings
) -> Array:
    """Parcellate, then denoise the means: every step is linear, so the order does not matter."""
    from bids_ecgcn.inputs.readers.bold import open_bold, timing

    bold, raw = open_bold(run), settings.denoise == "none"
    found.names = parcellation.atlas.names
    found.facts |= {"Space": run.space, **timing(run, bold, needed=not raw)}
    found.facts |= {"CensoringKnown": True, "RegionsKnown": True}
    confounds = _confounds(run, bold.volumes, needed=not raw)
    dummies = confounds.unsteady() if settings.dummy_scans == "auto" else settings.dummy_scans
    dummies = 0 if raw else int(dummies)
    kept = _keep(bold.volumes, dummies, confounds, settings, found)
    cleaner = None if raw else _cleaner(kept, confounds, settings, found)

    means = bold.means(parcellation, kept)
    if (empty := means.empty(kept)).any():
        found.empty = empty
        kept = _keep(bold.volumes, dummies, confounds, settings, found)
        cleaner = None if raw else _cleaner(kept, confounds, settings, found)
        means = bold.means(parcellation, kept)  # Which voxels are usable depends on `kept`.
    _note_means(means, found)
    present = (means.coverage > 0) & (means.coverage >= settings.min_coverage)
    _judge_regions(present, found)
    series = np.where(present, means.series, np.nan)
    if cleaner is None:
        return np.where(kept[:, None], series, np.nan)
    if settings.dummy_scans == "auto" and (more := denoise.bright_start(series[:, present], kept)):
        kept = _keep(bold.volumes, more, confounds, settings, found)
        cleaner = _cleaner(kept, confounds, settings, found)
    series = cleaner.clean(series)
    present &= series[kept].std(axis=0) > MIN_RESIDUAL * means.series[kept].std(axis=0)
    _judge_regions(present, found)
    return np.where(present, series, np.nan)


def _note_means(means: Means, found: Findings) -> None:
    found.facts |= means.sidecar
    found.facts["RegionCoverage"] = dict(
        zip(found.names, means.coverage.round(4).tolist(), strict=True)
    )
    with np.errstate(over="ignore"):
        found.arrays |= {**means.pictures, "raw": means.series.astype(np.float32)}
    found.arrays["coverage"] = means.coverage.astype(np.float32)


def _confounds(run: Run, volumes: int, needed: bool) -> Confounds:
    if path := run.companions.get("confounds"):
        return Confounds.read(path, volumes, run.companions.get("confounds sidecar"))
    if needed:
        raise InputError(
            f"{run.name}_desc-confounds_timeseries.tsv is missing; copy it from fMRIPrep's output, "
            "or rerun fMRIPrep."
        )
    return Confounds("", {})


def _keep(
    volumes: int, dummies: int, confounds: Confounds, settings: ParticipantSettings, found: Findings
) -> Array:
    """Which volumes are neither dummies, censored nor empty."""
    steady = np.arange(volumes) >= dummies
    kept = steady.copy()
    censoring = settings.fd_threshold > 0 and settings.denoise != "none"
    if (displacement := confounds.displacement()) is not None:
        known = displacement[steady & np.isfinite(displacement)]
        found.facts["MeanFramewiseDisplacement"] = float(known.mean()) if len(known) else None
        found.arrays["framewise_displacement"] = np.minimum(displacement, 1e30).astype(np.float32)
        if censoring:
            # Unknown motion is censored too, except in the first volume, which never has any.
            kept[1:] &= displacement[1:] <= settings.fd_threshold
            kept[0] &= not displacement[0] > settings.fd_threshold
    found.facts["DummyVolumes"] = int((~steady).sum())
    found.facts["CensoredVolumes"] = int((steady & ~kept).sum())
    if found.empty is not None:
        found.facts["EmptyVolumes"] = int((kept & found.empty).sum())
        kept &= ~found.empty
    _judge_volumes(kept, settings, found)
    return kept


def _cleaner(
    kept: Array, confounds: Confounds, settings: ParticipantSettings, found: Findings
) -> denoise.Cleaner:
    if settings.band_pass[0] >= (nyquist := 0.5 / found.facts["RepetitionTime"]):
        raise RunExcluded(f"--band-pass starts above its Nyquist frequency, {nyquist:.3g} Hz.")
    columns = confounds.names(settings.denoise, settings.gsr, settings.band_pass[0])
    matrix = confounds.matrix(columns, kept)
    varies = np.ptp(matrix[kept], axis=0) > 0
    found.facts["ConstantConfounds"] = list(compress(columns, ~varies)) or None
    columns, matrix = list(compress(columns, varies)), matrix[:, varies]
    cleaner = denoise.design(kept, matrix, found.facts["RepetitionTime"], settings.band_pass)
    found.facts |= {"ConfoundColumns": columns, "DegreesOfFreedom": cleaner.dof}
    if cleaner.dof < settings.min_dof:
        raise RunExcluded(
            f"The band leaves {cleaner.available} degrees of freedom in the {kept.sum()} kept "
            f"volumes, and {len(columns)} regressors leave {cleaner.dof}, "
            f"under --min-dof {settings.min_dof}."
        )
    return cleaner


def _judge_volumes(kept: Array, settings: ParticipantSettings, found: Findings) -> None:
    """A rule whose figure is unknown does not apply."""
    count, seconds = int(kept.sum()), found.facts["RepetitionTime"]
    found.arrays["kept"] = kept
    found.facts |= {"Volumes": len(kept), "KeptVolumes": count}
    broken = []
    motion = found.facts.get("MeanFramewiseDisplacement")
    if motion is not None and 0 < settings.max_mean_fd < motion:
        broken.append(
            f"Mean framewise displacement is {motion:.3g} mm, "
            f"above --max-mean-fd {settings.max_mean_fd:g}."
        )
    if seconds and round(count * seconds, 3) < settings.min_seconds:
        broken.append(
            f"{count} of {len(kept)} volumes are kept: {count * seconds:g} s, "
            f"under --min-seconds {settings.min_seconds:g}."
        )
    elif count < MIN_VOLUMES:
        broken.append(f"{count} of {len(kept)} volumes are kept; {MIN_VOLUMES} are needed.")
    if broken and (empty := found.facts.get("EmptyVolumes")):
        broken.append(f"{empty} volumes of the image are empty; check fMRIPrep's output.")
    if broken:
        raise RunExcluded(" ".join(broken))


def _judge_regions(present: Array, found: Findings) -> None:
    found.facts["MissingRegions"] = [found.names[row] for row in np.flatnonzero(~present)]
    if present.sum() < MIN_REGIONS:
        raise RunExcluded(
            f"{present.sum()} of {len(present)} regions have enough coverage and a signal that "
            f"varies; {MIN_REGIONS} are needed."
        )
