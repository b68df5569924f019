"""`participant --dry-run`: say what would be read. Nothing is computed, fetched or written."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import MATRICES, VOLUMES
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.phenotypes.diagnoses import read_outcomes
from bids_ecgcn.inputs.phenotypes.participants import read_participants
from bids_ecgcn.inputs.readers.confounds import ConfoundRegressors
from bids_ecgcn.inputs.readers.images import open_bold, timing
from bids_ecgcn.inputs.readers.regional import read_parcellated
from bids_ecgcn.inputs.sources import read_sidecars, require, sidecar_repetition_time
from bids_ecgcn.participant.plan import ParticipantPlan
from bids_ecgcn.participant.run import ParticipantCall, kept_result
from bids_ecgcn.settings.participant import ParticipantSettings

log = logging.getLogger(__name__)


def show_plan(input_dir: Path, plan: ParticipantPlan) -> None:
    """Log a line for each run, then totals of the sources, TRs and labels."""
    call = plan.call
    atlases = plan.atlases
    if plan.predictor:
        log.info("Model: %s, for %s.", plan.predictor.model.name, plan.predictor.model.target.kind)
    ready = []
    failing = 0
    kept = 0
    for job in plan.jobs:
        if not job.runs:
            log.info("%s: %s", job.subject.name, job.subject.reason)
        for record in job.withdrawn:
            dropped = any(run.name == record.name for run in job.runs)
            what = f"strategy {record.strategy}" if record.strategy else f"atlas {record.atlas}"
            why = f"{what} is not named" if dropped else "no longer in the input"
            log.info("%s: %s, so it would be withdrawn.", record.name, why)
        for run in job.runs:
            try:
                source, seconds, length = _describe(run, call)
            except InputError as error:
                if kept_result(call, run):
                    kept += 1
                    log.info("%s: would be kept as finished, though inputs are absent.", run.name)
                else:
                    failing += 1
                    log.info("%s: would fail. %s", run.name, error)
            else:
                ready.append((source, f"{seconds:g} s" if seconds else "unknown"))
                name = f"{run.name}_atlas-{run.atlas}" if len(atlases) > 1 else run.name
                log.info("%s: %s, TR %s%s", name, *ready[-1], length)
    also_kept = f"{kept} kept, " if kept else ""
    counts = f"{len(ready)} ready, {also_kept}{failing} would fail"
    log.info("Subjects: %d. Runs: %s.", len(plan.jobs), counts)
    log.info("Read from: %s.", _tally(source for source, _ in ready))
    if len(call.settings.strategies) > 1:
        log.info("Strategies: %s.", ", ".join(each.name for each in call.settings.strategies))
    log.info("TRs: %s.", _tally(seconds for _, seconds in ready))
    scanned = {
        job.subject.name: {run.entities.get("ses", "") for run in job.runs} - {""}
        for job in plan.jobs
        if job.runs
    }
    log.info("Labels: %s", _labels(input_dir, call.settings, scanned))


def _describe(run: Run, call: ParticipantCall) -> tuple[str, float | None, str]:
    """What would be read, its TR, and its size in words. Raises if the run would fail."""
    if run.problem:
        raise InputError(run.problem)
    for path in run.paths:
        require(path)
    file = run.data[0]
    settings = call.settings
    if file.matched or file.suffix in MATRICES:  # Only the content shows what such a file is.
        read = read_parcellated(run, call.dataset.generator, settings)
        rows, regions = read.series.shape
        held = read.matrix or f"{rows} volumes"
        size = f", {held} of {regions} regions"
        kind = "matrix" if read.matrix else "series"
        return f"{kind} of atlas {run.atlas}", read.repetition_time, size
    if run.parcellated:
        seconds = sidecar_repetition_time(read_sidecars(run.sidecars), file.path.name)
        return f"series of atlas {run.atlas}", seconds or settings.tr, ""
    needs = {
        "confounds": not all(each.raw for each in settings.strategies),
        "mask": file.extension in VOLUMES,
    }
    absent = [role for role, needed in needs.items() if needed and role not in run.companions]
    if absent:
        raise InputError(f"Missing beside {file.path.name}: {listing(absent)}.")
    bold = open_bold(run)
    table = run.companions.get("confounds")
    if table:
        ConfoundRegressors.read(table, bold.volumes, run.companions.get("confounds sidecar"))
    seconds = timing(run, bold, needs["confounds"])["repetition_time"]
    resolution = f":res-{file.entities['res']}" if "res" in file.entities else ""
    return run.space + resolution, seconds, f", {bold.volumes} volumes"


def _labels(input_dir: Path, settings: ParticipantSettings, subjects: dict[str, set[str]]) -> str:
    """The participant level needs no labels, so what is wrong with them is only reported."""
    try:
        table = read_participants(
            input_dir, settings.participants_file, subjects, settings.key_columns
        )
        diagnoses = read_outcomes(table)
    except InputError as error:
        return str(error)
    labels = (diagnoses.labels[s] if s in diagnoses.values else "no label" for s in subjects)
    return f"{diagnoses.column}: {_tally(labels)}."


def _tally(values: Iterable[str]) -> str:
    counts = Counter(values).most_common()
    return listing((f"{value} ({count})" for value, count in counts), 20) or "none"
