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
from bids_ecgcn.connectivity.windows import log_correlation
from bids_ecgcn.core.data import Array, Edges, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.participants import (
    NoParticipants,
    column,
    has_column,
    read_participants,
)
from bids_ecgcn.inputs.readers.parcellated import read_parcellated
from bids_ecgcn.models.plus.typical import model_flags
from bids_ecgcn.models.terms import Term
from bids_ecgcn.participant.reuse import kept_result
from bids_ecgcn.participant.run import Context
from bids_ecgcn.settings.participant import described
from bids_ecgcn.store.derivatives import RunFiles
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
    phenotypes: pd.DataFrame  # By participant id: those of the model's terms that are known

    @classmethod
    def prepare(cls, input_dir: Path, context: Context, runs: Sequence[Run]) -> Self:
        """Load `--model`, and refuse it unless the `runs` are, or will be, like its own."""
        settings, dataset = context.settings, context.dataset
        assert settings.model is not None
        model = read_model(settings.model)
        runs = [run for run in runs if run.atlas == model.about["Participant"]["atlas"]] or runs
        for run in runs:
            if not run.problem:
                _check_settings(model.about["Participant"], context.series_settings(run))
            elif kept := kept_result(context, run):
                _check_settings(model.about["Participant"], kept.record.settings)
        if first := next((run for run in runs if run.parcellated), None):
            _check_first_regions(model, first, context)
        terms, table = model.parts.scorer.encoder.all_terms, pd.DataFrame()
        if terms:
            scanned: dict[str, set[str]] = {n: set() for n in dataset.subjects()}
            for run in (run for run in runs if "ses" in run.entities):
                scanned[f"sub-{run.entities['sub']}"].add(run.entities["ses"])
            try:
                table = read_participants(
                    input_dir, settings.participants_file, scanned, settings.key_columns
                )
            except NoParticipants:
                log.info("There is no participants table, so people are scored without phenotypes.")
            else:
                table = _phenotypes(table, terms)
        return cls(model, table)

    def predict(self, output_dir: Path, subject: str, runs: Sequence[RunRecord]) -> dict[str, str]:
        """Write a person's files from their finished runs, pooled. Returns their flags.

        `runs` has a record of each run under each atlas of the call.
        """
        parts, about = self.model.parts, self.model.about
        runs = [run for run in runs if run.atlas == about["Participant"]["atlas"]]
        facts = {"Model": about["Model"], "ModelChecksum": about["Checksum"]}
        each_run = [self._series(output_dir, run) for run in runs]
        for run, values in zip(runs, each_run, strict=True):
            self._write_ec(output_dir, run, values, facts)
        series, encoder = pool(each_run), parts.scorer.encoder
        logs, phenotypes = log_correlation(series), self._phenotypes_of(subject, runs)
        person = encoder(encoder.views(logs[None]), phenotypes)
        (score,), (gradients,) = parts.scorer.explain(person)
        flags = parts.typical.flags(series, logs) | model_flags(parts.scorer, person, phenotypes)
        flags |= _protocol_flags(about, runs)
        facts |= {name: about[name] for name in ("Case", "Control", "Cases", "Controls", "AUC")}
        facts["Runs"] = [run.name for run in runs]
        (shares,) = parts.scorer.contributions(person)
        edges = _top_edges(gradients, shares, encoder.views.edges, self.model.names)
        write_prediction(output_dir / subject, score, flags, edges, facts)
        return flags

    def _series(self, output_dir: Path, run: RunRecord) -> Array:
        """As the group level reads it, in the model's order of regions."""
        _check_kind(self.model, run.name, run.quality.input_matrix)
        series, names = read_run(output_dir, run)
        order = _positions(self.model, names, run.name, run.quality.regions_known)
        return take_regions(series, order)

    def _write_ec(
        self, output_dir: Path, run: RunRecord, series: Array, facts: Mapping[str, Any]
    ) -> None:
        about, own = self.model.about, Connectomes([series]).correlations
        weights = blank_missing(self.model.parts.template.weights(own.matrices), own.present)[0]
        files = RunFiles(output_dir, run.entities, run.atlas)
        sidecar = {**GROUP_SEM, "Alpha": about["Alpha"], **facts}
        files.write_matrix("groupsem", weights, self.model.columns, sidecar)

    def _phenotypes_of(self, subject: str, runs: Sequence[RunRecord]) -> pd.DataFrame:
        """Motion that was measured comes before the table's, as at the group level."""
        row = self.phenotypes.reindex([subject])
        motion = pd.Series([run.quality.mean_framewise_displacement for run in runs], None, float)
        return row.assign(mean_fd=motion.mean()) if motion.notna().any() else row


def _check_settings(trained: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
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


def _check_first_regions(model: SavedModel, run: Run, context: Context) -> None:
    """Parcellated input shows its atlas only in its columns."""
    try:
        table = read_parcellated(run, context.dataset.generator, context.settings)
    except (InputError, OSError):
        return  # That run will fail on its own, and the others are checked as they are scored.
    _check_kind(model, run.name, table.matrix)
    _positions(model, table.names, run.name, table.regions_known)


def _check_kind(model: SavedModel, run: str, matrix: str | None) -> None:
    """A model of series has views that a matrix lacks, and the two differ in the others."""
    if bool(matrix) != ("input_matrix" in model.about["Participant"]):
        own, other = ("a matrix", "series") if matrix else ("a series", "correlation matrices")
        raise InputError(f"{run} is {own}, but --model was trained on {other}; give {other}.")


def _positions(model: SavedModel, names: Sequence[str], run: str, known: bool) -> Array:
    if odd := sorted(set(names) ^ set(model.columns)):
        raise InputError(
            f"{run} and --model have different regions: only one of them has {listing(odd)}. "
            "Use the model's atlas, with n/a for a missing region."
        )
    if not known:
        raise InputError(f"{run} has columns numbered by position; give them their regions' names.")
    return pd.Index(names).get_indexer(model.columns)


def _phenotypes(table: pd.DataFrame, terms: Sequence[Term]) -> pd.DataFrame:
    """The terms' columns, with each category in the spelling that training had."""
    columns = {}
    for term in (term for term in terms if has_column(table, term.name)):
        values = column(table, term.name, categorical=not term.knots)
        if not term.knots:
            spellings = {label_key(level): level for level in term.levels}
            values = values.map(label_key, na_action="ignore").map(spellings)
        elif values.notna().any() and not pd.api.types.is_numeric_dtype(values):
            raise InputError(
                f"--model takes {term.name} as a number, but the participants table has "
                f"{listing(values.dropna().unique(), 3)}. Give numbers, or n/a."
            )
        columns[term.name] = values
    return pd.DataFrame(columns, table.index)


def _protocol_flags(about: Mapping[str, Any], runs: Sequence[RunRecord]) -> dict[str, str]:
    found, usual = {}, about["RepetitionTimeRange"]
    for seconds in filter(None, (run.quality.repetition_time for run in runs)):
        if usual and not usual[0] / TIMING_MARGIN <= seconds <= usual[1] * TIMING_MARGIN:
            found["other_repetition_time"] = (
                f"The repetition time is {seconds:g} s; training had {usual[0]:g} to {usual[1]:g}."
            )
    if tasks := {run.entities.get("task", "") for run in runs} - set(about["Tasks"]):
        found["other_task"] = f"Training had no run of task {listing(sorted(tasks))}."
    if not about["BeatsChance"]:
        found["model_at_chance"] = (
            "In its own study, the model was not shown to beat chance. Neither this score nor its "
            "connections can be interpreted."
        )
    if about["Simulated"] and not all(run.simulated for run in runs):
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
