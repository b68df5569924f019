"""The flow of people from enrolled to analysed, as STROBE asks for it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import NO_OUTPUTS
from bids_ecgcn.report.results import OutcomeResults

MOST_CAUSES = 6  # The rarest beyond these are counted together
BY_OPTION = "Excluded by "
_LIMITS = {
    "max-mean-fd": "mean FD above {} mm",
    "min-seconds": "under {} s of usable data",
    "min-dof": "under {} degrees of freedom",
    "min-regions": "too few regions with signal",
    "include": "did not meet {}",
    "exclude:": "{}",
}


class FlowStage(NamedTuple):
    text: str
    losses: list[str]  # On the way to the next stage, each cause with its count


@dataclass(frozen=True)
class Flow:
    stages: list[FlowStage]
    scanned: str  # Such as "871 people"
    left_out: int  # Of those

    @classmethod
    def of(cls, results: OutcomeResults) -> Self:
        cohort = results.table("cohort")
        causes = cohort.get("cause", cohort["reason"])  # The first release wrote no cause
        unscanned = causes == NO_OUTPUTS
        lost = causes[~cohort["included"] & ~unscanned]
        units = ("session", "sessions") if "session_id" in cohort else ("person", "people")
        scanned = formats.counted((~unscanned).sum(), *units)
        sizes = results.record.groups or {}
        groups = [f"{sizes[name]} {name}" for name in results.groups.values() if name in sizes]
        analysed = f"{results.sample} analysed"
        stages = [
            FlowStage(f"{scanned} scanned", _counted(lost)),
            FlowStage("\n".join([analysed, *groups]) if len(groups) > 1 else analysed, []),
        ]
        if unscanned.any():
            listed = formats.counted(len(cohort), *units)
            stages.insert(0, FlowStage(f"{listed} listed", [f"{unscanned.sum()}: no scan"]))
        return cls(stages, scanned, len(lost))


def _counted(causes: pd.Series) -> list[str]:
    counts = causes.value_counts()
    lines = [f"{count}: {_in_words(str(cause))}" for cause, count in counts.items()]
    if len(lines) > MOST_CAUSES:
        lines[MOST_CAUSES - 1 :] = [f"{counts.iloc[MOST_CAUSES - 1 :].sum()}: other causes"]
    return lines


def _in_words(cause: str) -> str:
    """A cause of cohort.tsv, for a reader who does not know the options."""
    if not cause.startswith(BY_OPTION):
        return cause.rstrip(".")
    limits = []
    for part in cause.removeprefix(BY_OPTION).split(" and --"):
        option, _, value = part.removeprefix("--").partition(" ")
        limits.append(_LIMITS[option].format(value) if option in _LIMITS and value else part)
    return " and ".join(limits)
