"""What a classification will take in memory, so that one which cannot fit is refused at once.

Sizes are counted in stacks, a float32 (subject, region, region) array, and in squares, a float64
(subject, subject) one. `benchmarks.scale` prints the estimate beside the measured peak.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.analysis.folds import Fold
from bids_ecgcn.compute import Compute, memory_limit
from bids_ecgcn.connectivity.group_sem import TARGETS_PER_TASK
from bids_ecgcn.errors import InputError
from bids_ecgcn.models.base import Classifier
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.inputs import DIRECTED, Inputs
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.views import TEMPLATE_SUBJECTS

MB = 2**20
LIBRARIES_MB, LEAST_WORKER_MB = 600, 50
UNASKED_MB = 8000  # Without --mem-mb, more workers are not worth more than this
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """In MB."""

    shared: float
    worker: float


def within_memory(inputs: Inputs, models: Sequence[Classifier], folds: Sequence[Fold]) -> Compute:
    """`inputs.compute` with as many workers as fit. Their number never changes a result."""
    stages, limit = list(_stages(inputs, models, folds)), memory_limit(inputs.settings)

    def need(workers: int) -> int:
        return round(max(stage.shared + workers * stage.worker for stage in stages))

    if need(1) > limit:
        raise InputError(
            f"This analysis needs about {need(1):,} MB, and {limit:,} MB may be used. Raise "
            "--mem-mb on a larger machine, or take fewer --models, --repeats, subjects or regions."
        )
    room, cores = inputs.settings.mem_mb or min(limit, UNASKED_MB), inputs.compute.workers
    workers = max((n for n in range(1, cores + 1) if need(n) <= room), default=1)
    advice = "" if workers == cores else " A higher --mem-mb allows more."
    log.info("Local workers: %d, in about %s MB.%s", workers, f"{need(workers):,}", advice)
    return replace(inputs.compute, workers=workers)


def _stages(inputs: Inputs, models: Sequence[Classifier], folds: Sequence[Fold]) -> Iterator[Stage]:
    subjects, regions = len(inputs), inputs.edges("ec").regions
    stack, square = 4 * subjects * regions**2 / MB, 8 * subjects**2 / MB
    series = sum(each.nbytes for each in inputs.cohort.series) / MB
    always = LIBRARIES_MB + series + stack * sum(_kept(model, folds) for model in models)
    measures = {model.measure for model in models}
    late_plus = any(isinstance(m, Plus) for m in models[not inputs.settings.permutations :])
    # Correlations take two stacks, and the current model's features one, which tangents share.
    cached = stack * (3 + ("ec" in measures) + ("tangent" in measures) + late_plus)
    solver = 6 * min(1, TARGETS_PER_TASK / regions)
    yield Stage(always + cached + 2 * stack, LEAST_WORKER_MB + solver * stack * ("ec" in measures))
    for model in models:
        shared = always + cached
        if isinstance(model, Plus):
            template = (6 + solver) * min(1, TEMPLATE_SUBJECTS / subjects)
            worker = max(max(7, 1 + template) * stack + 3 * square, 3.5 * stack + 6 * square)
            shared = shared if late_plus else always + stack
        elif model.measure:
            dense = isinstance(model, GCN) and not model.lasso
            worker = max((8 if dense else 5) * stack + square, dense * 6 * stack + 5.5 * square)
        else:
            worker = 2 * series
        yield Stage(shared, LEAST_WORKER_MB + worker)


def _kept(model: Classifier, folds: Sequence[Fold]) -> float:
    """Stacks of held-out subjects' gradients and, for a GCN on all edges, every fold's features."""
    if not model.measure or getattr(model, "lasso", False):
        return 0
    copies = folds[-1].repeat + len(folds) * isinstance(model, GCN)
    return copies * (1 if model.measure in DIRECTED else 0.5)
