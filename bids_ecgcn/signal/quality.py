"""What is measured of a run, and the rules that exclude it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from bids_ecgcn.settings.participant import LONGEST_TR, QualityRules

MIN_VOLUMES, MIN_REGIONS = 3, 2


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
    """What is known of a run so far; None is unknown. It outlives an exclusion, to show why."""

    source_files: list[str] | None = None
    space: str | None = None
    repetition_time: float | None = None
    repetition_time_source: str | None = None
    slice_timing_corrected: bool | None = None
    censoring_known: bool = True
    regions_known: bool = True
    input_matrix: str | None = None  # What the input held in place of a series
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


def volume_rules(quality: Quality, rules: QualityRules) -> dict[Rule, str]:
    """Those that the run breaks. Unknown motion breaks none."""
    broken = {}
    motion, count = quality.mean_framewise_displacement, quality.kept_volumes or 0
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
    needed = max(MIN_REGIONS, math.ceil(round(rules.min_regions * regions, 6)))
    if present >= needed:
        return {}
    usable = f"{present} of {regions} regions have enough coverage and a signal that varies"
    return {Rule.REGIONS: f"{usable}; {needed} are needed (--min-regions {rules.min_regions:g})."}
