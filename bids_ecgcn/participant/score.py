"""`participant --model`: score each person with a saved model, from their own data alone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.connectomes import Connectomes
from bids_ecgcn.connectivity.series import blank_missing, pool
from bids_ecgcn.core.data import Array, Atlas, AtlasSeries, Block, Cohort, Edges, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.phenotypes.participants import (
    NoParticipants,
    read_participants,
)
from bids_ecgcn.inputs.readers.parcellated import read_parcellated
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.participant.reuse import kept_result
from bids_ecgcn.participant.run import Context
from bids_ecgcn.settings.participant import described
from bids_ecgcn.settings.strategy import Strategy
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.new_people import known_to
from bids_ecgcn.store.predictions import GROUP_SEM, write_prediction
from bids_ecgcn.store.records import RunRecord
from bids_ecgcn.store.saved_model import SavedModel, read_model
from bids_ecgcn.store.scans import read_run

TOP_EDGES = 20
TIMING_MARGIN = 1.15
# These decide whether a run is kept, and do not change its series.
_EXCLUSION_RULES = ("max_mean_fd", "min_seconds", "min_regions", "min_dof")
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Predictor:
    model: SavedModel
    known: pd.DataFrame  # By participant id: the model's phenotypes and measures, where given
    strategy: str  # As the records of the model's denoising strategy name it

    @classmethod
    def prepare(cls, input_dir: Path, context: Context, runs: Sequence[Run]) -> Self:
        """Load `--model`, and refuse it unless the `runs` are, or will be, like its own."""
        settings = context.settings
        assert settings.model is not None
        model, table = read_model(settings.model), pd.DataFrame()
        needed = Strategy.recorded(model.training.settings)
        context = next((c for c in context.further() if c.settings.strategy == needed), context)
        _check_runs(model, context, runs)
        if model.parts.fitted.terms or model.training.features:
            scanned: dict[str, set[str]] = {name: set() for name in context.dataset.subjects()}
            for run in (run for run in runs if "ses" in run.entities):
                scanned[f"sub-{run.entities['sub']}"].add(run.entities["ses"])
            file, named = settings.participants_file, settings.key_columns
            try:
                table = read_participants(input_dir, file, scanned, named)
            except NoParticipants:
                log.info("There is no participants table, so people are scored without phenotypes.")
        return cls(model, known_to(model, table), context.strategy)

    def predict(self, output_dir: Path, subject: str, runs: Sequence[RunRecord]) -> dict[str, str]:
        """Write a person's files from their finished runs, pooled. Returns their flags.

        `runs` has a record of each run under each atlas of the call.
        """
        model = self.model
        atlases: list[AtlasSeries] = []
        facts = {"Model": model.name, "ModelChecksum": model.checksum}
        for name, regions in model.training.regions.items():
            own = [run for run in runs if run.atlas == name]
            each_run = [self._series(output_dir, run) for run in own]
            if not atlases:
                first = own
                for run, values in zip(own, each_run, strict=True):
                    self._write_ec(output_dir, run, values, facts)
            atlases.append(AtlasSeries(Atlas.of(name, regions), [pool(each_run)]))
        person = Inputs(self._cohort(subject, first, tuple(atlases)))
        fitted = model.parts.fitted
        (gradients,), (shares,) = fitted.explain(person)
        flags = model.flags(person) | _protocol_flags(model, first)
        edges = _top_edges(gradients, shares, fitted.edges(person), model.training.names)
        about = {**facts, **model.study, "Runs": [run.name for run in first]}
        score = model.table(fitted.predict(person))
        write_prediction(output_dir / subject, score, flags, edges, about)
        return flags

    def _series(self, output_dir: Path, run: RunRecord) -> Array:
        """As the group level reads it, in the model's order of regions."""
        _check_kind(self.model, run.name, run.quality.input_matrix)
        series, names = read_run(output_dir, run)
        regions = self.model.training.regions[run.atlas]
        return take_regions(series, _positions(regions, names, run.name, run.quality.regions_known))

    def _write_ec(
        self, output_dir: Path, run: RunRecord, series: Array, facts: Mapping[str, Any]
    ) -> None:
        training, own = self.model.training, Connectomes([series]).correlations
        weights = blank_missing(self.model.parts.template.weights(own.matrices), own.present)[0]
        files = RunFiles(output_dir, run.entities, run.atlas, run.strategy)
        sidecar = {**GROUP_SEM, "Alpha": training.ec_alpha, **facts}
        files.write_matrix("groupsem", weights, training.regions[run.atlas], sidecar)

    def _cohort(
        self, subject: str, runs: Sequence[RunRecord], atlases: tuple[AtlasSeries, ...]
    ) -> Cohort:
        """What the scans say comes before the table's word, as at the group level."""
        row, names, series = (
            self.known.reindex([subject]),
            self.model.training.features,
            atlases[0].series,
        )
        qualities = [run.quality for run in runs]
        recorded = {
            "mean_fd": [each.mean_framewise_displacement for each in qualities],
            "repetition_time": [each.repetition_time for each in qualities],
            "runs": [len(runs)],
            "volumes": [np.isfinite(series[0]).any(axis=1).sum()],
            "missing_regions": [np.isnan(series[0]).all(axis=0).sum()],
        }
        means = {name: pd.Series(values, dtype=float).mean() for name, values in recorded.items()}
        phenotypes = row.assign(**{name: mean for name, mean in means.items() if pd.notna(mean)})
        features = Block("features", row[names].to_numpy(np.float32)) if names else None
        return Cohort(
            atlases, phenotypes, all(each.censoring_known for each in qualities), features
        )


def _check_runs(model: SavedModel, context: Context, runs: Sequence[Run]) -> None:
    trained, (first, *others) = model.training, model.training.regions
    for run in [run for run in runs if run.atlas == first] or runs:
        if not run.problem:
            _check_settings(trained.settings, context.series_settings(run))
        elif kept := kept_result(context, run):
            _check_settings(trained.settings, kept.record.settings)
    if set(others) - {run.atlas for run in runs}:
        raise InputError(
            f"--model was trained on several atlases; give --atlas {' '.join(trained.regions)}."
        )
    for name in trained.regions:
        if table := next((run for run in runs if run.parcellated and run.atlas == name), None):
            _check_regions(model, table, context)


def _check_settings(trained: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    trained = {"motion_filter": False, **trained}  # It came after version 0.1.0.
    differing = [key for key in trained if key in asked and trained[key] != asked[key]]
    differing = [key for key in differing if key not in _EXCLUSION_RULES]
    if "atlas" in differing:
        differing = [key for key in differing if key != "atlas_fingerprint"]
    if differing:
        texts = described({key: (trained[key], asked[key]) for key in differing})
        raise InputError(
            f"--model was trained on data prepared in another way: there {texts}. "
            "Prepare these runs as the model's were, or train a model on data like them."
        )


def _check_regions(model: SavedModel, run: Run, context: Context) -> None:
    """Parcellated input shows its atlas only in its columns."""
    try:
        table = read_parcellated(run, context.dataset.generator, context.settings)
    except (InputError, OSError):
        return  # That run will fail on its own, and the others are checked as they are scored.
    _check_kind(model, run.name, table.matrix)
    _positions(model.training.regions[run.atlas], table.names, run.name, table.regions_known)


def _check_kind(model: SavedModel, run: str, matrix: str | None) -> None:
    """A model of series has views that a matrix lacks, and the two differ in the others."""
    if bool(matrix) != ("input_matrix" in model.training.settings):
        own, other = ("a matrix", "series") if matrix else ("a series", "correlation matrices")
        raise InputError(f"{run} is {own}, but --model was trained on {other}; give {other}.")


def _positions(regions: Sequence[str], names: Sequence[str], run: str, known: bool) -> Array:
    if odd := sorted(set(names) ^ set(regions)):
        raise InputError(
            f"{run} and --model have different regions: only one of them has {listing(odd)}. "
            "Use the model's atlas, with n/a for a missing region."
        )
    if not known:
        raise InputError(f"{run} has columns numbered by position; give them their regions' names.")
    return pd.Index(names).get_indexer(regions)


def _protocol_flags(model: SavedModel, runs: Sequence[RunRecord]) -> dict[str, str]:
    found, usual = {}, model.training.repetition_times
    for seconds in filter(None, (run.quality.repetition_time for run in runs)):
        if usual and not usual[0] / TIMING_MARGIN <= seconds <= usual[1] * TIMING_MARGIN:
            found["other_repetition_time"] = (
                f"The repetition time is {seconds:g} s; training had {usual[0]:g} to {usual[1]:g}."
            )
    if tasks := {run.entities.get("task", "") for run in runs} - set(model.training.tasks):
        found["other_task"] = f"Training had no run of task {listing(sorted(tasks))}."
    if not model.shown:
        found["model_at_chance"] = (
            "In its own study, the model was not shown to beat chance and the confounds. Neither "
            "this score nor its connections can be interpreted."
        )
    if model.training.simulated and not all(run.simulated for run in runs):
        found["simulated_model"] = "The model was trained on simulated data."
    return found


def _top_edges(
    gradients: Array, contributions: Array, edges: Edges, regions: Sequence[str]
) -> pd.DataFrame:
    """Those with the largest gradients or contributions, in order of gradient."""
    sizes, names = np.abs(gradients), np.array(regions, object)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    moving = np.argsort(-np.abs(contributions), kind="stable")[:TOP_EDGES]
    top = order[np.isin(order, [*order[:TOP_EDGES], *moving])]
    sources, targets = (names[cells[top]] for cells in edges.cells)
    columns = {"relevance": sizes[top] / sizes.max(), "gradient": gradients[top]}
    columns["contribution"] = contributions[top]
    return pd.DataFrame({"source": sources, "target": targets, **columns})
