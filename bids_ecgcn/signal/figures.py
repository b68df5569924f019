"""The figures of quality.tsv: how each is named and written, and when it is flagged."""

from collections.abc import Callable
from dataclasses import dataclass

from bids_ecgcn.core import formats

HIGH = 1
LOW = -1


@dataclass(frozen=True)
class Figure:
    """A column of quality.tsv, and the rule that flags it."""

    title: str
    written: Callable[[float], str]
    bad_side: int
    flag: str = ""  # Empty if it is only shown
    matters: float = 0  # The least distance from the median that is flagged
    advice: str = ""
    skewed: bool = False  # Whether its SDs are counted on a log scale


def _percent(share: float) -> str:
    return formats.percent(share, 1)


FIGURES = {
    "mean_fd": Figure("Mean FD (mm)", formats.fixed, HIGH, "motion", 0.1, skewed=True),
    "volumes": Figure("Volumes kept", formats.count, LOW),
    "kept_share": Figure("Share of volumes kept", formats.percent, LOW, "censored", 0.3),
    "coverage": Figure(
        "Coverage", _percent, LOW, "coverage", 0.05, "Check the field of view and the registration."
    ),
    "missing_regions": Figure("Missing regions", formats.count, HIGH),
    "alignment": Figure(
        "Alignment", formats.fixed, LOW, "misaligned", 0.05, "Check the registration."
    ),
    "dvars_fd": Figure(
        "DVARS with FD", formats.fixed, HIGH, "motion_left", 0.2, "Denoising has left motion in."
    ),
    "spikes": Figure("Share of spikes", _percent, HIGH, "spikes", 0.05, "Look at the carpet plot."),
    "mean_correlation": Figure(
        "Mean correlation", formats.fixed, HIGH, "global_signal", 0.2, "Check the denoising."
    ),
    "likeness": Figure(
        "Likeness to the cohort",
        formats.fixed,
        LOW,
        "unlike_cohort",
        0.1,
        "Check the order of the regions, and the registration.",
    ),
}
