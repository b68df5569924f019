"""What a classification will take in memory, so that one which cannot fit is refused at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bids_ecgcn.data import Cohort
from bids_ecgcn.errors import InputError
from bids_ecgcn.models.base import Classifier
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.plus.training import Plus

MB = 2**20
LIBRARIES = 600 * MB
# Counted in stacks: a float32 (subject, region, region) array. What stays for the whole run:
CORRELATIONS = 2.5
KEPT = {"ec": 2.0, "tangent": 3.5, "partial": 0.5, "granger": 1.0}
EC_SOLVER = 4.5  # While Eq. 1 is solved over everyone


@dataclass(frozen=True)
class Need:
    """Bytes."""

    shared: float
    worker: float

    def mb(self, workers: int) -> int:
        return round((self.shared + workers * self.worker) / MB)

    def workers(self, cores: int, limit_mb: int) -> int:
        """As many as fit. Their number changes the time taken, and never a result."""
        if (fitting := int((limit_mb * MB - self.shared) // self.worker)) < 1:
            raise InputError(
                f"This analysis needs about {self.mb(1):,} MB, and "
                f"{limit_mb:,} MB may be used. Raise --mem-mb on a larger machine, or take fewer "
                "--models, --repeats, subjects or regions."
            )
        return min(cores, fitting)


def estimate(cohort: Cohort, models: Sequence[Classifier], folds: int, repeats: int) -> Need:
    """A rough upper bound. It grows with subjects x regions squared, and subjects squared."""
    subjects, regions = len(cohort), cohort.series[0].shape[1]
    stack, square = 4.0 * subjects * regions**2, 8.0 * subjects**2
    series = sum(each.nbytes for each in cohort.series)
    measures = {model.measure for model in models}
    stacks = CORRELATIONS + sum(KEPT.get(measure or "", 0) for measure in measures)
    # Every model that uses all edges keeps each held-out subject's gradients.
    stacks += repeats * sum(not getattr(m, "lasso", False) for m in models if m.measure)
    stacks += any(isinstance(model, Plus) for model in models)
    dense = any(isinstance(model, GCN) and not model.lasso for model in models)
    stacks += dense * folds * repeats
    working = [a * stack + b * square + c * series for a, b, c in _working(models)]
    worker = max(*working, EC_SOLVER * stack * ("ec" in measures), 50 * MB)
    return Need(LIBRARIES + series + stacks * stack, worker)


def _working(models: Sequence[Classifier]) -> Iterable[tuple[float, float, float]]:
    """One fold's stacks, float64 (subject, subject) arrays and copies of the series."""
    for model in models:
        if isinstance(model, Plus):
            yield 8, 8, 0
        elif model.measure:
            yield 5, 6, 0
        else:
            yield 0, 0, 2
