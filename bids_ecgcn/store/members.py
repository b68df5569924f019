"""What a combined model keeps of each cohort in it.

That is enough to combine it with further cohorts, and to tell that one is in it already.
"""

from dataclasses import dataclass
from typing import Self

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import State
from bids_ecgcn.store.findings import Findings


@dataclass(frozen=True, eq=False)
class Member:
    """One cohort of a consortium. Its groups are in the consortium's order."""

    name: str
    checksum: str  # Of its own model
    people: int
    scans: int
    sizes: list[int]  # The scans of each group; empty for a number
    headline: list[float] | None  # Its cross-validated AUC or r, and the ends of the interval
    verdict: str
    slope: float  # Of its own model's link
    pattern: Array  # (pair,): its mean connectivity
    findings: Findings

    def state(self) -> State:
        """The form in which it is saved. docs/formats.md describes it."""
        found = self.findings.state()
        values = {name.title(): value for name, value in vars(self).items() if name != "pattern"}
        return State(values | {"Findings": found.values}, {"pattern": self.pattern, **found.arrays})

    @classmethod
    def from_state(cls, state: State) -> Self:
        values = {name.lower(): value for name, value in state.values.items()}
        values["findings"] = Findings.from_state(State(values["findings"], state.arrays))
        return cls(**values, pattern=state.arrays["pattern"])
