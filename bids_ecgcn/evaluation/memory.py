"""What an analysis will take in memory, so that one which cannot fit is refused at once.

Sizes are counted in stacks, a float32 (subject, region, region) array, and in squares, a float64
(subject, subject) one. `benchmarks.scale` prints the estimate beside the measured peak.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.connectivity.group_sem import TARGETS_PER_TASK
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.repeats import Repeats
from bids_ecgcn.models.base import Classifier
from bids_ecgcn.models.brainnetcnn import BrainNetCNN
from bids_ecgcn.models.cgcn import CGCN
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.identifiers.registry import Method
from bids_ecgcn.models.inputs import DIRECTED, Inputs
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.views import TEMPLATE_SUBJECTS
from bids_ecgcn.parallel.compute import Compute, memory_limit
from bids_ecgcn.settings import GroupSettings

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
    return _fitting(list(_stages(inputs, models, folds)), inputs.compute, inputs.settings)


def identifying_within_memory(
    repeats: Repeats, methods: Sequence[Method], compute: Compute, settings: GroupSettings
) -> Compute:
    """The same for identification. Each person has a covariance, and its inverse."""
    regions, series = repeats.regions.sum(), sum(scan.series.nbytes for scan in repeats.scans) / MB
    stack = 4 * len(repeats.people) * regions**2 / MB
    stage = Stage(LIBRARIES_MB / 3 + 2 * series + 2 * stack, LEAST_WORKER_MB + series + 3 * stack)
    if any(method.is_network for method in methods):
        worker = max(stage.worker, _frames_mb(regions, settings))
        stage = Stage(stage.shared + LIBRARIES_MB * 2 / 3, worker)
    return _fitting([stage], compute, settings)


def _fitting(stages: Sequence[Stage], compute: Compute, settings: GroupSettings) -> Compute:
    def need(workers: int) -> int:
        return round(max(stage.shared + workers * stage.worker for stage in stages))

    if need(1) > (limit := memory_limit(settings)):
        remedy = "Raise --mem-mb" if settings.mem_mb else "Use a larger machine"
        fewer = ", or take fewer --models, --repeats, subjects or regions"
        raise InputError(
            f"This analysis needs about {need(1):,} MB, and {limit:,} MB may be used. "
            f"{remedy}{fewer if limit > 2 * LIBRARIES_MB else ''}."
        )
    room, cores = settings.mem_mb or min(limit, UNASKED_MB), compute.workers
    workers = max((n for n in range(1, cores + 1) if need(n) <= room), default=1)
    advice = "" if workers == cores else " A higher --mem-mb allows more."
    log.info("Local workers: %d, in about %s MB.%s", workers, f"{need(workers):,}", advice)
    return replace(compute, workers=workers)


def _frames_mb(regions: int, settings: GroupSettings) -> float:
    """A training step of cGCN, which has 400 frames or one clip."""
    return regions * max(400, settings.clip_frames) * 5000 / MB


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
            worker += isinstance(model, BrainNetCNN) * 2000 * regions**2 / MB  # A training step
        else:
            worker = 2 * series + isinstance(model, CGCN) * _frames_mb(regions, inputs.settings)
        yield Stage(shared, LEAST_WORKER_MB + worker)


def _kept(model: Classifier, folds: Sequence[Fold]) -> float:
    """Stacks of held-out subjects' gradients and, for a GCN on all edges, every fold's features."""
    if not model.measure or getattr(model, "lasso", False):
        return 0
    copies = folds[-1].repeat + len(folds) * isinstance(model, GCN)
    return copies * (1 if model.measure in DIRECTED else 0.5)
