"""What an analysis will take in memory, so that one which cannot fit is refused at once.

`benchmarks.scale` prints the estimate beside the measured peak.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.connectivity.group_sem import TARGETS_PER_TASK
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.repeats import Repeats
from bids_ecgcn.models.base import MB, Model, Sizes
from bids_ecgcn.models.cgcn import network_mb
from bids_ecgcn.models.identifiers.registry import Method
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.parallel.compute import Compute, memory_limit
from bids_ecgcn.settings import CommonSettings, GroupSettings

LIBRARIES_MB, LEAST_WORKER_MB = 600, 50
TABLE_BYTES_PER_EDGE = 1200
UNASKED_MB = 8000  # Without --mem-mb, more workers are not worth more than this
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """In MB."""

    shared: float
    worker: float


def within_memory(
    inputs: Inputs, models: Sequence[Model], folds: Sequence[Fold], settings: CommonSettings
) -> Compute:
    """`inputs.compute` with as many workers as fit. Their number never changes a result."""
    atlases = inputs.cohort.atlases
    series = sum(each.nbytes for atlas in atlases for each in atlas.series) / MB
    regions = tuple(len(each.atlas.names) for each in atlases)
    sizes = Sizes(len(inputs), regions, series, len(folds), folds[-1].repeat)
    needs = [model.memory(sizes, inputs) for model in models]
    # What a model has cached stays.
    held, stages = LIBRARIES_MB + series, []
    for done in range(1, len(needs) + 1):
        cached = max(need.shared for need in needs[:done])
        kept = sum(need.kept for need in needs[:done])
        stages.append(Stage(held + cached + kept, LEAST_WORKER_MB + needs[done - 1].worker))
    # Then each model is trained again on halves of the cohort, beside the tables of connections.
    tables = TABLE_BYTES_PER_EDGE * regions[0] ** 2 / MB
    stages.append(Stage(held + cached + kept + tables, max(stage.worker for stage in stages)))
    # At the end, group EC is solved for everyone, from correlations in double precision.
    solver = 6 * min(1, TARGETS_PER_TASK / regions[0]) * sizes.stack
    stages.append(Stage(held + max(cached, 4 * sizes.stack) + kept + sizes.stack, solver))
    return _fitting(stages, inputs.compute, settings)


def identifying_within_memory(
    repeats: Repeats, methods: Sequence[Method], compute: Compute, settings: GroupSettings
) -> Compute:
    """The same for identification. Each person has three Gaussians, of half a matrix each."""
    regions, series = repeats.regions.sum(), sum(scan.series.nbytes for scan in repeats.scans) / MB
    stack = 4 * len(repeats.people) * regions**2 / MB
    stage = Stage(LIBRARIES_MB / 3 + 2 * series + 2 * stack, LEAST_WORKER_MB + series + 3 * stack)
    if any(method.is_network for method in methods):
        volumes = max(len(scan.series) for scan in repeats.scans)
        worker = max(stage.worker, network_mb(regions, len(repeats.people), volumes, settings))
        stage = Stage(stage.shared + LIBRARIES_MB * 2 / 3, worker)
    return _fitting([stage], compute, settings)


def _fitting(stages: Sequence[Stage], compute: Compute, settings: CommonSettings) -> Compute:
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
