"""`participant --model`: score each person with a saved model, from their own data alone."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.cohort.scoring import (
    InputSchema,
    check_atlases,
    check_kind,
    check_settings,
    flags_of,
    for_data_set,
    lacking_columns,
    models_headers,
    new_inputs,
    positions,
)
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import blank_missing, pool_scans
from bids_ecgcn.core.data import Array, Atlas, Edges, Scan, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.inputs.atlases.headers import may_be_counted, only_lacks_regions
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.phenotypes.columns import bad_rows, name_key
from bids_ecgcn.inputs.phenotypes.encoder import OF_SCANS
from bids_ecgcn.inputs.phenotypes.participants import NoParticipants, read_participants
from bids_ecgcn.inputs.readers.regional import read_parcellated
from bids_ecgcn.participant.run import ParticipantCall, kept_result
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.runs import RunRecord, write_prediction
from bids_ecgcn.store.saved_model import PEOPLE_CHECKED, SavedModel, read_model

TOP_EDGES = 20
GROUP_SEM = {
    "RelationshipMeasure": "Group-constrained sparse SEM (Jun et al. 2020, Eq. 1)",
    "MeasureDescription": "This run's weights on the edges that the model's training cohort kept, "
    "under that cohort's penalty. A weight's direction is not causal evidence.",
    "Directed": True,
    "NonNegative": False,
    "ValidDiagonal": False,
}

Headers = Mapping[str, Mapping[str, str]]  # By atlas: the model's header for each of the input's

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scorer:
    """A saved model that was checked against this call, with everyone's phenotypes."""

    model: SavedModel
    stated: pd.DataFrame  # By participant id: the model's phenotypes and measures, where given
    strategy: str  # The model's denoising strategy, as in `RunRecord.strategy`
    lacking: str | None  # A warning that names the model's phenotypes that the table lacks
    unreadable: Mapping[str, str]  # By participant id: what is wrong with a cell of their row
    headers: Headers

    @classmethod
    def prepare(
        cls, input_dir: Path, call: ParticipantCall, runs: Sequence[Run], atlases: Sequence[Atlas]
    ) -> Self:
        """Load `--model`, and refuse it unless the `runs` are, or will be, like its own.

        `atlases` are those of parcellated input.
        """
        settings = call.settings
        assert settings.model is not None
        model = read_model(settings.model)
        model = for_data_set(model, input_dir, call.output_dir, settings.same_sites)
        table = pd.DataFrame()
        needed = Strategy.recorded(model.training.settings)
        call = next((c for c in call.under_each_strategy() if c.settings.strategy == needed), call)
        headers = {
            atlas.name: dict(zip(atlas.columns, models_headers(model, atlas), strict=True))
            for atlas in atlases
        }
        _check_runs(model, call, runs, headers)
        if model.parts.fitted.terms or model.training.features:
            scanned: dict[str, set[str]] = {name: set() for name in call.dataset.subjects()}
            for run in runs:
                if "ses" in run.entities:
                    scanned[f"sub-{run.entities['sub']}"].add(run.entities["ses"])
            try:
                table = read_participants(
                    input_dir, settings.participants_file, scanned, settings.key_columns
                )
            except NoParticipants:
                log.info("There is no participants table, so people are scored without phenotypes.")
        schema = InputSchema.of(model)
        unreadable = bad_rows(table, schema.stated)
        table = table.drop(index=list(unreadable))
        lacking = lacking_columns(model, table, OF_SCANS)
        if lacking:
            log.warning("%s", lacking)
        stated = schema.read(table)
        return cls(model, stated, call.strategy, lacking, unreadable, headers)

    def check_same_question(self, output_dir: Path, subjects: Sequence[str]) -> None:
        """Refuse to replace the scores of a model that predicted something else."""
        asked = _question(self.model.study)
        for subject in subjects:
            try:
                earlier = _question(read_json(output_dir / subject / f"{subject}_prediction.json"))
            except (OSError, ValueError):
                continue
            if earlier and asked and name_key(earlier) != name_key(asked):
                raise InputError(
                    f"{subject} has a score of {earlier}, and --model predicts {asked}. A person's "
                    "folder holds one score. Use another output folder, or score everyone with "
                    "group --model and a --name, or give --overwrite to replace the scores."
                )

    def predict(self, output_dir: Path, subject: str, runs: Sequence[RunRecord]) -> dict[str, str]:
        """Write a person's files from their finished runs, pooled. Returns their flags.

        `runs` has a record of each run under each atlas of the call.
        """
        if subject in self.unreadable:
            raise InputError(self.unreadable[subject])
        model = self.model
        facts = {"Model": model.name, "ModelChecksum": model.checksum}
        by_atlas = [[run for run in runs if run.atlas == name] for name in model.training.regions]
        first = by_atlas[0]
        scans = [[self._scan(output_dir, r) for r in own] for own in by_atlas]
        for run, scan in zip(first, scans[0], strict=True):
            self._write_ec(output_dir, run, scan.series, facts)
        series = [[pool_scans(own)] for own in scans]
        stated = self.stated.reindex([subject])
        person = new_inputs(InputSchema.of(model), series, stated, [scans[0]])
        fitted = model.parts.fitted
        scores, (gradients,), (shares,) = fitted.explain(person)
        flags = flags_of(model, person, stated, scans[0], all(run.simulated for run in first))
        edges = _top_edges(gradients, shares, fitted.edges(person), model.training.names)
        about = {**facts, **model.study, "Runs": [run.name for run in first]}
        if self.lacking:
            about["NoPhenotypeColumn"] = self.lacking
        write_prediction(output_dir / subject, model.table(scores), flags, edges, about)
        return flags

    def _scan(self, output_dir: Path, run: RunRecord) -> Scan:
        """Read a finished run, in the model's order of regions."""
        quality = run.quality
        regions = self.model.training.regions[run.atlas]
        check_kind(self.model, run.name, quality.input_matrix)
        series, names = run.read_data(output_dir)
        if run.parcellated:
            order = _positions(self.model, self.headers, run, names, quality.regions_known)
        else:
            order = positions(regions, names, run.name, quality.regions_known)
        return run.scan(take_regions(series, order, bool(quality.input_matrix)))

    def _write_ec(
        self, output_dir: Path, run: RunRecord, series: Array, facts: Mapping[str, Any]
    ) -> None:
        training = self.model.training
        own = Connectomes([series], precomputed=bool(run.quality.input_matrix)).correlations
        weights = blank_missing(self.model.parts.template.weights(own.matrices), own.present)[0]
        files = RunFiles(output_dir, run.entities, run.atlas, run.strategy)
        sidecar = {**GROUP_SEM, "Alpha": training.ec_alpha, **facts}
        files.write_matrix("groupsem", weights, training.regions[run.atlas], sidecar)


def _question(study: Mapping[str, Any]) -> str:
    """What a model predicts, from its record. Empty if an earlier release did not say."""
    groups = study.get("Groups") or [study.get("Control"), study.get("Case")]
    names = sorted(filter(None, groups), key=name_key)
    return listing(names) if names else study.get("LabelColumn", "")


def _check_runs(
    model: SavedModel, call: ParticipantCall, runs: Sequence[Run], headers: Headers
) -> None:
    """Refuse runs with other settings, atlases or regions than the model's."""
    trained = model.training
    first = next(iter(model.training.regions))
    for run in [run for run in runs if run.atlas == first] or runs:
        if not run.problem:
            check_settings(trained.settings, call.series_settings(run))
            continue
        kept = kept_result(call, run)
        if kept:
            check_settings(trained.settings, kept.record.settings)
    check_atlases(model, {run.atlas for run in runs})
    for name in trained.regions:
        table = next((run for run in runs if run.parcellated and run.atlas == name), None)
        if table:
            _read_checked(model, table, call, headers)
    tables = [run for run in runs if run.parcellated and run.atlas == first]
    some = tables[:: max(1, len(tables) // PEOPLE_CHECKED)][:PEOPLE_CHECKED]
    series = []
    for run in some:
        with suppress(InputError):  # A fault of one run fails only that person.
            series.append(_read_checked(model, run, call, headers))
    model.check_order(
        [each for each in series if each is not None], "input_matrix" in trained.settings
    )


def _read_checked(
    model: SavedModel, run: Run, call: ParticipantCall, headers: Headers
) -> Array | None:
    """Read parcellated input in the model's order of regions, and refuse other columns."""
    try:
        table = read_parcellated(run, call.dataset.generator, call.settings)
    except (InputError, OSError):
        return None  # That run will fail on its own; the others are checked as they are scored.
    check_kind(model, run.name, table.matrix)
    order = _positions(model, headers, run, table.names, table.regions_known)
    return take_regions(table.series, order, bool(table.matrix))


def _positions(
    model: SavedModel, headers: Headers, run: Run | RunRecord, names: list[str], known: bool
) -> Array:
    """The column of each of the model's regions in parcellated input; -1 where it has none."""
    regions = model.training.regions[run.atlas]
    renamed = [headers.get(run.atlas, {}).get(name, name) for name in names]
    if known and not may_be_counted(names) and only_lacks_regions(renamed, regions):
        return pd.Index(renamed).get_indexer(regions)
    return positions(regions, renamed, run.name, known)


def _top_edges(
    gradients: Array, contributions: Array, edges: Edges, regions: Sequence[str]
) -> pd.DataFrame:
    """The connections with the largest gradients or contributions, in order of gradient."""
    sizes = np.abs(gradients)
    names = np.array(regions, object)
    chosen = np.union1d(_largest(sizes), _largest(np.abs(contributions)))
    top = chosen[np.argsort(-sizes[chosen], kind="stable")][: np.count_nonzero(sizes[chosen])]
    sources, targets = (names[cells[top]] for cells in edges.cells)
    columns = {"relevance": sizes[top] / sizes.max(), "gradient": gradients[top]}
    columns["contribution"] = contributions[top]
    return pd.DataFrame({"source": sources, "target": targets, **columns})


def _largest(values: Array) -> Array:
    """The indices of the `TOP_EDGES` largest values. Of equal ones, the earlier come first."""
    return np.argsort(-values, kind="stable")[:TOP_EDGES]
