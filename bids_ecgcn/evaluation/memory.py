"""What an analysis will take in memory, so that one which cannot fit is refused at once.

`benchmarks.memory` prints the estimate beside the measured peak.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.pieces import MB
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.repeats import Repeats
from bids_ecgcn.models.base import Inputs, Model, Sizes
from bids_ecgcn.models.identifiers import Method
from bids_ecgcn.models.windowed import network_mb
from bids_ecgcn.parallel.compute import Compute, memory_limit
from bids_ecgcn.settings import CommonSettings, GroupSettings

LIBRARIES_MB = 250
TORCH_MB = 300
LEAST_WORKER_MB = 50
TABLE_BYTES_PER_CELL = 600  # Of the results, for each cell of a (region, region) matrix
UNASKED_MB = 8000  # Without --mem-mb, more workers are not worth more than this
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """In MB."""

    shared: float
    worker: float


def within_memory(
    inputs: Inputs, models: Sequence[Model], folds: Sequence[Fold], settings: GroupSettings
) -> Compute:
    """`inputs.compute` with as many workers as fit. Their number never changes a result."""
    atlases = inputs.cohort.atlases
    series = sum(each.nbytes for atlas in atlases for each in atlas.every_visit) / MB
    regions = tuple(len(each.atlas.names) for each in atlases)
    visits = atlases[0].every_visit  # A change takes the memory of two people.
    volumes = max(map(len, visits))
    sizes = Sizes(len(visits), regions, volumes, series, len(folds), settings.permutations)
    needs = [model.memory(sizes, inputs) for model in models]
    kept = {name: size for need in needs for name, size in need.kept.items()}
    if inputs.compute.device != "cpu" or any(model.is_network for model in models):
        kept["torch"] = TORCH_MB
    # Each model is trained again on halves of the cohort, after all of them have run.
    held = LIBRARIES_MB + series + TABLE_BYTES_PER_CELL * regions[0] ** 2 / MB + sum(kept.values())
    stages = [Stage(held + need.shared, LEAST_WORKER_MB + need.worker) for need in needs]
    # The tests of connections come last, and may need group EC.
    stages.append(Stage(held + sizes.table(), LEAST_WORKER_MB))
    if any(model.uses_ec for model in models):
        solving = sizes.group_ec
        held += 0 if "ec" in kept else solving.kept["ec"]
        stages.append(Stage(held + solving.shared, LEAST_WORKER_MB + solving.worker))
        stages.append(Stage(held + sizes.table(directed=True), LEAST_WORKER_MB))
    return _fitting(stages, inputs.compute, settings)


def identifying_within_memory(
    repeats: Repeats, methods: Sequence[Method], compute: Compute, settings: GroupSettings
) -> Compute:
    """The same for identification. Each person has three Gaussians, of half a matrix each."""
    regions = repeats.regions.sum()
    series = sum(scan.series.nbytes for scan in repeats.scans) / MB
    stack = 4 * len(repeats.people) * regions**2 / MB
    stage = Stage(LIBRARIES_MB + 2 * series + 2 * stack, LEAST_WORKER_MB + series + 3 * stack)
    if any(method.is_network for method in methods):
        volumes = max(len(scan.series) for scan in repeats.scans)
        worker = max(stage.worker, network_mb(regions, len(repeats.people), volumes, settings))
        stage = Stage(stage.shared + TORCH_MB + LEAST_WORKER_MB, worker)
    return _fitting([stage], compute, settings)


def _fitting(stages: Sequence[Stage], compute: Compute, settings: CommonSettings) -> Compute:
    def need(workers: int) -> int:
        return round(max(stage.shared + workers * stage.worker for stage in stages))

    limit = memory_limit(settings)
    if need(1) > limit:
        remedy = "Raise --mem-mb" if settings.mem_mb else "Use a larger machine"
        fewer = ", or take fewer --models, subjects or regions"
        raise InputError(
            f"This analysis needs about {need(1):,} MB, and {limit:,} MB may be used. "
            f"{remedy}{fewer if limit > 2 * (LIBRARIES_MB + TORCH_MB) else ''}."
        )
    room = settings.mem_mb or min(limit, UNASKED_MB)
    cores = compute.workers
    workers = max((n for n in range(1, cores + 1) if need(n) <= room), default=1)
    advice = "" if workers == cores else " A higher --mem-mb allows more."
    log.info("Local workers: %d, in about %s MB.%s", workers, f"{need(workers):,}", advice)
    return replace(compute, workers=workers)
