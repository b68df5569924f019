"""`group --analysis quality`: every run's quality figures, and which runs stand out.

It is blind. It reads the participant outputs and never the participants table, so no label can
steer who is left out. `evaluation/outliers.py` has the rules.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.formats import counted
from bids_ecgcn.evaluation.outliers import (
    FEWEST_RUNS,
    RunFigures,
    alignment,
    fragile_regions,
    judge,
)
from bids_ecgcn.inputs.readers.images import PICTURE_SLICES
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.signal.figures import FIGURES
from bids_ecgcn.store.group import staged, write_settings
from bids_ecgcn.store.record import QualityRecord
from bids_ecgcn.store.runs import RunRecord
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs
from bids_ecgcn.store.schema import write_result

SIDE = 32  # Pixels; about 5 mm each, so that the grid that a run came on does not matter
COLUMNS = ("participant_id", "run", "usable", *FIGURES, "deviation", "flags", "reason")

log = logging.getLogger(__name__)


class Measured(NamedTuple):
    of_series: RunFigures
    coverage: float
    slices: Array | None


def run_quality(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    """Read the participant outputs in `output_dir`, and write `group/<name>` there."""
    if settings.participants_file:
        log.info("--participants-file is not read, since the check of quality is blind.")
    outputs = load_outputs(output_dir, settings, input_dir)
    count = sum(map(len, outputs.scans.values()))
    people = len(outputs.scans)
    log.info("Checking %s of %s.", counted(count, "run"), counted(people, "person", "people"))
    if count < FEWEST_RUNS:
        log.warning("With under %d runs, only copies are flagged.", FEWEST_RUNS)
    if settings.dry_run:
        return
    checked, fragile = _checked(output_dir, outputs, Compute.from_settings(settings))
    table = pd.DataFrame([*checked.to_dict("records"), *_unusable(outputs)], columns=COLUMNS)
    flags = checked["flags"].dropna()
    record = QualityRecord(
        people=people,
        runs_checked=count,
        flagged=len(flags),
        compared=count >= FEWEST_RUNS,
        fragile_regions=list(compress(outputs.atlas.names, fragile)),
        atlas=outputs.atlas.name,
        regions=len(outputs.atlas.regions),
    )
    with staged(output_dir, settings.name) as folder:
        write_result(folder, "quality", table)
        write_settings(folder, settings, outputs, record)
    log.info("%d flagged.", len(flags))
    for word, runs in Counter(" ".join(flags).split()).most_common():
        log.info("  %d %s", runs, word)


def _checked(
    output_dir: Path, outputs: ParticipantOutputs, compute: Compute
) -> tuple[pd.DataFrame, Array]:
    """The rows of the usable runs, the worst first; and which regions are fragile."""
    scans = [scan for own in outputs.scans.values() for scan in own]
    runs = [run for person in outputs.scans for run in outputs.people[person].runs]
    records = [next(iter(by_atlas.values())) for by_atlas in runs]
    tasks = list(zip(records, scans, strict=True))
    measured = compute.map(partial(_measure, output_dir), tasks, "Runs")
    rows = pd.DataFrame(map(_recorded, records)).assign(
        usable=True,
        coverage=[each.coverage for each in measured],
        alignment=alignment([each.slices for each in measured]),
    )
    of_series = [each.of_series for each in measured]
    judged = judge(scans, of_series, rows.filter(FIGURES), outputs.atlas.names, compute)
    table = rows.drop(columns=list(FIGURES), errors="ignore").join(judged)
    worst_first = table.sort_values("deviation", ascending=False, kind="stable")
    return worst_first, fragile_regions(of_series)


def _measure(output_dir: Path, task: tuple[RunRecord, Scan]) -> Measured:
    record, scan = task
    arrays = record.read_quality(output_dir)
    figures = RunFigures.of(scan, arrays.get("raw"), arrays.get("framewise_displacement"))
    coverage = float(arrays["coverage"].mean()) if "coverage" in arrays else np.nan
    return Measured(figures, coverage, _framed_slices(arrays))


def _framed_slices(arrays: Mapping[str, Array]) -> Array | None:
    """(pixel,): the mean image's slices, each cut to the atlas's extent and resampled."""
    pixels = []
    for view in PICTURE_SLICES:
        if f"{view}_mean" not in arrays:
            return None
        for mean, labels in zip(arrays[f"{view}_mean"], arrays[f"{view}_labels"], strict=True):
            frame = Image.fromarray(labels >= 0).getbbox()
            image = Image.fromarray(mean).resize((SIDE, SIDE), Image.Resampling.BILINEAR, frame)
            pixels.append(np.asarray(image))
    return np.ravel(pixels)


def _recorded(record: RunRecord) -> dict[str, Any]:
    """The cells that the participant level recorded, even of a run that it excluded."""
    quality = record.quality
    row: dict[str, Any] = {"participant_id": f"sub-{record.entities['sub']}", "run": record.name}
    row["mean_fd"] = quality.mean_framewise_displacement
    row["volumes"] = quality.kept_volumes
    steady = (quality.volumes or 0) - (quality.dummy_volumes or 0)
    if steady and quality.kept_volumes is not None and quality.censoring_known:
        row["kept_share"] = quality.kept_volumes / steady
    if quality.missing_regions is not None:
        row["missing_regions"] = len(quality.missing_regions)
    return row


def _unusable(outputs: ParticipantOutputs) -> list[dict[str, Any]]:
    """The rows of the other runs, and of the people who have none."""
    rows = []
    for subject, person in outputs.people.items():
        for record, problem in person.unused:
            rows.append(_recorded(record) | {"usable": False, "reason": problem.reason})
        if not person.runs and not person.unused:
            rows.append({"participant_id": subject, "usable": False, "reason": person.reason})
    return rows
