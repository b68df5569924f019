"""What is measured of a run, head motion above all, and the rules that exclude it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.settings.participant import LONGEST_TR, QualityRules

HEAD_RADIUS_MM = 50
# Hz. Real movements dominate below the first (Gratton et al. 2020); 36 breaths a minute is fast.
SLOWEST_BREATH = 0.1
FASTEST_BREATH = 0.6
# Hz; a person's rate wanders during a run
PEAK_WIDTH = 0.04
HALF_STOP_BAND = 0.08
SHORT_TR = 1.5  # Seconds. Slower sampling folds breathing over the real movements.
PROMINENCE = 6  # Times the median power
MIN_FILTERED_VOLUMES = 32

SPIKE = 3

MIN_VOLUMES = 3
MIN_REGIONS = 2


def framewise_displacement(parameters: Array) -> Array:
    """Framewise displacement in mm (Power et al. 2012), which is NaN at volume 0.

    `parameters` is (volume, 6): translations in mm, then rotations in radians.
    """
    return np.abs(np.diff(_in_mm(parameters), axis=0, prepend=np.nan)).sum(axis=1)


def breathing_rate(parameters: Array, seconds: float) -> float | None:
    """The respiratory peak of the motion spectrum in Hz, if it is clear and the TR is short."""
    if seconds > SHORT_TR or len(parameters) < MIN_FILTERED_VOLUMES:
        return None
    frequency, prominence = _peak(parameters, seconds)
    clear = prominence > PROMINENCE and frequency > SLOWEST_BREATH + PEAK_WIDTH
    return round(frequency, 3) if clear else None


def without_breathing(parameters: Array, seconds: float) -> tuple[Array, tuple[float, float]]:
    """The parameters through a zero-phase Butterworth filter, and the band in Hz that it stops.

    The band lies around the run's own peak, so that a jerk keeps most of its size and is still
    censored. A low-pass at 0.1 Hz would leave a fifth of it at a TR of 0.8 s.
    """
    from scipy.signal import butter, sosfiltfilt

    nyquist = 0.5 / seconds
    if nyquist <= SLOWEST_BREATH + PEAK_WIDTH or len(parameters) < MIN_FILTERED_VOLUMES:
        return parameters, (nyquist, nyquist)
    centre = _peak(parameters, seconds)[0]
    low = max(centre - HALF_STOP_BAND, SLOWEST_BREATH)
    high = centre + HALF_STOP_BAND
    if high < nyquist:
        sections = butter(2, (low, high), "bandstop", fs=2 * nyquist, output="sos")
    else:
        sections = butter(2, low, "lowpass", fs=2 * nyquist, output="sos")
        high = nyquist
    smooth = sosfiltfilt(sections, _filled(parameters), 0, "even", len(parameters) - 1)
    return np.where(np.isfinite(parameters), smooth, np.nan), (round(low, 3), round(high, 3))


def dvars(series: Array, used: Array) -> Array:
    """DVARS: the root mean square over regions of the change between `used` neighbours in time."""
    values = series[:, np.isfinite(series[used]).all(axis=0)].astype(float)
    if not values.size:
        return np.full(len(series), np.nan)
    steps = np.diff(np.where(used[:, None], values, np.nan), axis=0, prepend=np.nan)
    return np.sqrt((steps**2).mean(axis=1))


def signal_measures(series: Array, used: Array, displacement: Array) -> dict[str, float]:
    """Mean DVARS, its correlation with displacement, and the regions' mean correlation."""
    changes = pd.DataFrame({"dvars": dvars(series, used), "moved": displacement})
    measures = {"dvars": changes["dvars"].mean(), "with_motion": changes.corr().iloc[0, 1]}
    values = series[used][:, np.isfinite(series[used]).all(axis=0)].astype(float)
    values = values[:, np.ptp(values, axis=0) > 0] if len(values) else values
    regions = values.shape[1]
    if regions > 1 and len(values):
        # The variance of the summed z-scores is the sum of all correlations.
        total = ((values - values.mean(axis=0)) / values.std(axis=0)).sum(axis=1).var()
        measures["connectivity"] = (total - regions) / (regions * (regions - 1))
    return measures


def spike_share(series: Array, used: Array) -> float:
    """The share of volumes whose DVARS is `SPIKE` times its lower quartile, with regions z-scored.

    A spike raises two steps, so the median would give way once a quarter of the volumes had one.
    """
    spread = series[used].std(axis=0)
    steps = dvars(series / np.where(spread > 0, spread, np.nan), used)
    steps = steps[np.isfinite(steps)]
    return float(np.mean(steps > SPIKE * np.quantile(steps, 0.25))) if len(steps) else np.nan


def _in_mm(parameters: Array) -> Array:
    return parameters * np.repeat([1, HEAD_RADIUS_MM], 3)


def _filled(parameters: Array) -> Array:
    """With missing values interpolated linearly."""
    times = np.arange(len(parameters))
    known = np.isfinite(parameters)
    columns = zip(parameters.T, known.T, strict=True)
    return np.column_stack([np.interp(times, times[at], values[at]) for values, at in columns])


def _peak(parameters: Array, seconds: float) -> tuple[float, float]:
    """The frequency with the most displacement, and its power as a multiple of the median."""
    steps = np.diff(_in_mm(_filled(parameters)), axis=0)
    limits = np.percentile(np.abs(steps), 95, axis=0)  # A few jerks would drown any rhythm.
    power = (np.abs(np.fft.rfft(steps.clip(-limits, limits), axis=0)) ** 2).sum(axis=1)
    frequencies = np.fft.rfftfreq(len(steps), seconds)
    window = np.ones(2 * int(PEAK_WIDTH / 2 / frequencies[1]) + 1)
    power = np.convolve(power, window, "same")
    fast = frequencies >= SLOWEST_BREATH
    best = np.argmax(np.where(fast & (frequencies <= FASTEST_BREATH), power, -1))
    usual = np.median(power[fast])
    return float(frequencies[best]), float(power[best] / usual) if usual > 0 else 0.0


class Rule(StrEnum):
    """Why a run is excluded. A rule that an option sets has that option's name."""

    MOTION = "max_mean_fd"
    DURATION = "min_seconds"
    DEGREES_OF_FREEDOM = "min_dof"
    NYQUIST = "band_pass"
    VOLUMES = "too_few_volumes"
    REGIONS = "min_regions"
    JOINED = "joins_other_runs"


class RunExcluded(Exception):
    """A readable run that is left out, with a sentence for each rule that it breaks."""

    def __init__(self, broken: Mapping[Rule, str]) -> None:
        super().__init__(" ".join(broken.values()))
        self.rules = tuple(broken)


@dataclass
class Quality:
    """The facts and quality measures of one run. None is unknown."""

    source_files: list[str] | None = None
    space: str | None = None
    repetition_time: float | None = None
    repetition_time_source: str | None = None
    slice_timing_corrected: bool | None = None
    censoring_known: bool = True
    regions_known: bool = True
    input_matrix: str | None = None  # The kind of precomputed matrix, if the input is one
    mean_framewise_displacement: float | None = None
    breathing_frequency: float | None = None  # Hz, where the motion traces show it
    motion_filter_band: list[float] | None = None  # What --motion-filter stopped, in Hz
    dummy_volumes: int | None = None
    censored_volumes: int | None = None
    empty_volumes: int | None = None
    volumes: int | None = None
    kept_volumes: int | None = None
    constant_confounds: list[str] | None = None
    confound_columns: list[str] | None = None
    degrees_of_freedom: int | None = None
    atlas_space: str | None = None
    template_correction: str | None = None
    surface_labels: str | None = None
    voxel_size: list[float] | None = None
    missing_regions: list[str] | None = None
    skipped_measures: dict[str, str] = field(default_factory=dict)
    unconverged_measures: list[str] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        """What is known, under the keys of the status file and the sidecar."""
        return {_KEYS[name]: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        return cls(**{name: facts[key] for name, key in _KEYS.items() if key in facts})


_KEYS = {each.name: each.name.title().replace("_", "") for each in fields(Quality)}


def rules_in(settings: Mapping[str, Any]) -> QualityRules:
    """The quality rules among a run's recorded settings."""
    names = [each.name for each in fields(QualityRules) if each.name in settings]
    return QualityRules(**{name: settings[name] for name in names})


def volume_rules(quality: Quality, rules: QualityRules) -> dict[Rule, str]:
    """The rules on motion and duration that a run breaks, with reasons. Unknown motion passes."""
    broken = {}
    motion = quality.mean_framewise_displacement
    count = quality.kept_volumes or 0
    if motion is not None and 0 < rules.max_mean_fd < motion:
        broken[Rule.MOTION] = (
            f"Mean framewise displacement is {motion:.3g} mm, "
            f"above --max-mean-fd {rules.max_mean_fd:g}."
        )
    if quality.input_matrix:  # Its volumes are unknown.
        return broken
    kept = f"{count} of {quality.volumes} volumes are kept"
    if quality.empty_volumes:
        kept += (
            f" ({quality.empty_volumes} volumes of the image are empty; check fMRIPrep's output)"
        )
    seconds = count * (quality.repetition_time or LONGEST_TR)
    if round(seconds, 3) < rules.min_seconds:
        guess = (
            "" if quality.repetition_time else f" if the unknown TR is as long as {LONGEST_TR} s"
        )
        broken[Rule.DURATION] = (
            f"{kept}: {seconds:g} s{guess}, under --min-seconds {rules.min_seconds:g}."
        )
    elif count < MIN_VOLUMES:
        broken[Rule.VOLUMES] = f"{kept}; {MIN_VOLUMES} are needed."
    return broken


def region_rules(present: int, regions: int, rules: QualityRules) -> dict[Rule, str]:
    """The rule on usable regions, with its reason, if a run breaks it."""
    needed = max(MIN_REGIONS, math.ceil(round(rules.min_regions * regions, 6)))
    if present >= needed:
        return {}
    usable = f"{present} of {regions} regions have enough coverage and a signal that varies"
    return {Rule.REGIONS: f"{usable}; {needed} are needed (--min-regions {rules.min_regions:g})."}
