"""The connectivity measures that are written for every run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bids_ecgcn.connectivity.correlation import partial, pearson
from bids_ecgcn.connectivity.granger import granger
from bids_ecgcn.connectivity.group_sem import sparse_sem
from bids_ecgcn.connectivity.orientation import orientation
from bids_ecgcn.core.data import Array
from bids_ecgcn.settings import CommonSettings

Estimate = Callable[[Array, CommonSettings], tuple[Array, dict[str, Any]]]
NOT_CAUSAL = "A weight's direction is not causal evidence."


@dataclass(frozen=True)
class Measure:
    title: str
    description: str
    estimate: Estimate  # The (source, target) matrix, and what its sidecar must add
    directed: bool = False
    non_negative: bool = False
    lagged: bool = False  # Needs to know which volumes are neighbours in time

    @property
    def sidecar(self) -> dict[str, Any]:
        return {
            "RelationshipMeasure": self.title,
            "MeasureDescription": self.description,
            "Directed": self.directed,
            "NonNegative": self.non_negative,
            "ValidDiagonal": False,
        }


def _plain(function: Callable[[Array], Array]) -> Estimate:
    return lambda series, _: (function(series), {})


def _sem(series: Array, settings: CommonSettings) -> tuple[Array, dict[str, Any]]:
    weights, gap = sparse_sem(series, settings.ec_alpha, settings.ec_tolerance)
    converged = bool(gap <= settings.ec_tolerance)
    return weights, {"Alpha": settings.ec_alpha, "DualityGap": float(gap), "Converged": converged}


MEASURES: Mapping[str, Measure] = {
    "pearson": Measure(
        "Pearson correlation", "Over the kept volumes, with no shrinkage.", _plain(pearson)
    ),
    "partial": Measure(
        "Partial correlation",
        "From the correlation matrix with Ledoit-Wolf shrinkage.",
        _plain(partial),
    ),
    "sem": Measure(
        "Sparse structural equation model",
        "The source's weight when the z-scored target is regressed on all other regions with an "
        f"L1 penalty: Eq. 1 of Jun et al. (2020) for one run. {NOT_CAUSAL}",
        _sem,
        directed=True,
    ),
    "granger": Measure(
        "Pairwise Granger causality",
        "The log ratio of the target's residual variance without and with the source's previous "
        f"volume, over kept volumes that are neighbours in time. {NOT_CAUSAL}",
        _plain(granger),
        directed=True,
        non_negative=True,
        lagged=True,
    ),
    "orientation": Measure(
        "Skewness-based orientation",
        "Positive values are evidence for source to target, if signals are positively skewed.",
        _plain(orientation),
        directed=True,
    ),
}
