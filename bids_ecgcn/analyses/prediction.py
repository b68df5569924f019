"""`group --analysis classify`: cross-validate the models, and write what they found."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn import __version__
from bids_ecgcn.analyses.baselines import baselines_of
from bids_ecgcn.analyses.borrowing import borrowed_table, with_loans
from bids_ecgcn.analyses.denoising import compare_strategies
from bids_ecgcn.analyses.findings import findings_of
from bids_ecgcn.analyses.overall_change import run_overall_change
from bids_ecgcn.analyses.robustness import Robustness, strategies
from bids_ecgcn.analyses.study import Analysis, Study
from bids_ecgcn.analyses.summaries import tables_of
from bids_ecgcn.cohort.enrolment import (
    EnrolmentSettings,
    announce_left_out,
    enrol,
    outcome_record,
    with_session_ids,
    within_people,
)
from bids_ecgcn.cohort.lenders import Lender, read_borrowed
from bids_ecgcn.cohort.phenotypes import encoder_of
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Scan, Visit
from bids_ecgcn.core.tables import Write, write_matrix
from bids_ecgcn.core.target import OneGroup
from bids_ecgcn.evaluation.direction import FDR, directions_of, orientations
from bids_ecgcn.evaluation.explanation import activation_pattern
from bids_ecgcn.evaluation.wording import gaps, statement
from bids_ecgcn.models.adjustment import MIN_MEMBERS
from bids_ecgcn.models.base import Inputs, Split
from bids_ecgcn.models.baselines import Demographics
from bids_ecgcn.models.plus.borrowing import Borrowing
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical, extremes
from bids_ecgcn.models.registry import LINEAR_BASELINE, models_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import RelevanceSettings
from bids_ecgcn.store.findings import Findings
from bids_ecgcn.store.group import (
    cache_for,
    check_same_question,
    staged,
    write_or_link,
    write_settings,
)
from bids_ecgcn.store.record import GroupEcRecord, OrientationRecord, PredictionRecord
from bids_ecgcn.store.saved_model import FOLDER, ModelParts, TrainingRecord, write_model
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.schema import sections, write_result

log = logging.getLogger(__name__)


def run_classify(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    """Read the participant outputs in `output_dir`, and write `group/<name>` there."""
    models = models_named(settings.models)
    borrowed = read_borrowed(settings.borrow)
    enrolment = settings.only(EnrolmentSettings)
    cache = cache_for(output_dir, settings)
    cohort, target, outputs = enrol(input_dir, output_dir, enrolment, cache.work)
    check_same_question(output_dir, settings, target)
    if isinstance(target, OneGroup):
        run_overall_change(cohort, target, outputs, output_dir, settings)
        return
    study = Study.of(cohort, target, models, settings, Compute.from_settings(settings), cache)
    here = _training_record(study, outputs)
    lenders = [
        Lender.of(model, study.cohort, study.target, study.inputs, here, output_dir)
        for model in borrowed
    ]
    study = with_loans(study, lenders)
    _announce(study)
    if settings.dry_run:
        return
    analysis = Analysis.run(study, settings.permutations)
    record = record_of(analysis)
    with staged(output_dir, settings.name) as folder:
        if settings.robustness:
            denoised = strategies(input_dir, output_dir, outputs, enrolment)
            robustness = Robustness.run(analysis, denoised)
            write_result(folder, "robustness", robustness.table)
            record = replace(record, robustness_skipped=robustness.skipped)
        tables = tables_of(analysis, settings.only(RelevanceSettings), settings.post_hoc_power)
        if lenders:
            tables["borrowed"] = borrowed_table(analysis, lenders)
        for name, table in tables.items():
            write_result(folder, name, with_session_ids(table, study.cohort.visits))
        if outputs.strategies:
            compared = compare_strategies(output_dir, outputs, set(study.cohort.participants))
            write_result(folder, "strategies", compared)
        for gap in gaps(tables.get("subgroups", pd.DataFrame()), type(study.target)):
            log.warning("%s", gap)
        if study.uses_ec:
            write = write_or_link(output_dir, settings.name, folder)
            record = replace(
                record,
                group_ec=_write_group_ec(folder, study.inputs, settings.change, write),
                orientation=_write_orientation(folder, study.inputs, study.seed),
            )
        findings = None if study.cohort.of_change else findings_of(study, tables)
        _save_final_model(folder, analysis, outputs, findings)
        write_settings(folder, settings, outputs, record, study.inputs.compute.device)


def _announce(study: Study) -> None:
    last = study.folds[-1]
    log.info("%s; %d left out.", study.target.summary, len(study.cohort.left_out))
    announce_left_out(study.cohort)
    if study.cohort.precomputed:
        log.info("Matrices have no series, so neither directions nor scan lengths are tested.")
    if study.cohort.kinship.columns:
        log.info("People with the same %s share a fold.", " or ".join(study.cohort.kinship.columns))
    log.info("%d folds x %d repeats of %s.", last.number, last.repeat, ", ".join(study.models))


def _write_group_ec(
    folder: Path, inputs: Inputs, sessions: Sequence[str], write: Write
) -> GroupEcRecord:
    """Write each person's matrix of the whole cohort's group SEM (Jun et al. 2020, Eq. 1)."""
    solution = inputs.connectomes.ec
    atlas = inputs.cohort.atlas
    regions = len(atlas.names)
    record = GroupEcRecord(
        alpha=inputs.settings.ec_alpha,
        duality_gap=float(f"{solution.duality_gap:.3g}"),
        converged=solution.duality_gap <= inputs.settings.ec_tolerance,
        density=float(np.count_nonzero(solution.template.norms) / (regions * (regions - 1))),
    )
    sidecar = sections()["groupsem"] | {"Software": f"bids_ecgcn {__version__}"} | record.as_json()
    ids = [Visit(row, session).id for session in sessions or [""] for row in inputs.cohort.ids]
    people = zip(ids, solution.weights, inputs.connectomes.present, strict=True)
    for subject, weights, present in people:
        path = folder / "connectivity" / f"{subject}_atlas-{atlas.name}_meas-groupsem_relmat.tsv"
        write_matrix(path, blank_missing(weights, present), atlas.names, sidecar, write)
    return record


def _write_orientation(folder: Path, inputs: Inputs, seed: int) -> OrientationRecord | None:
    """Test and write the directions of the whole cohort's group EC."""
    if inputs.cohort.precomputed:  # Directions are told from the series.
        return None
    people = inputs.connectomes
    support = people.ec.template.norms > 0
    joined = support | support.T
    key = ("orientations", checksum(joined), people.checksum)
    rows = inputs.cache.work.get(key, lambda: orientations(people.series, joined, inputs.compute))
    families = np.resize(inputs.groups, len(rows))  # A person's two visits count as one.
    directions = directions_of(rows, joined, families, seed)
    atlas = inputs.cohort.atlas
    names = np.array(atlas.names, object)
    columns = {"source": names[directions.sources], "target": names[directions.targets]}
    columns |= {name: getattr(directions, name) for name in ("evidence", "q", "oriented", "t", "p")}
    figures = {
        "FalseDiscoveryRate": FDR,
        "Pairs": len(directions.q),
        "Oriented": directions.oriented.sum(),
        "InputSkew": directions.skew,
        "InputSkewP": directions.skew_p,
        "SplitHalfAgreement": directions.halves_agree,
        "SplitHalfAgreementWhereOriented": directions.halves_agree_oriented,
    }
    facts = {name: value for name, value in figures.items() if np.isfinite(value)}
    table = pd.DataFrame(columns).sort_values("t", ascending=False, kind="stable")
    write_result(folder, "orientation", table, **facts)
    return OrientationRecord.from_json(facts)


def record_of(analysis: Analysis) -> PredictionRecord:
    """What the defaults came to, and all else that the page and the methods text are told."""
    study = analysis.study
    cohort = study.cohort
    models = study.models
    verdicts = analysis.verdicts
    baselines = [name for name, model in models.items() if model == LINEAR_BASELINE]
    return PredictionRecord.from_json(
        outcome_record(cohort, study.target),
        by_session=cohort.headcount < len(cohort),
        models={each.name: each.inference for each in analysis.evaluations},
        model_parts={name: model.parts for name, model in models.items()},
        model_methods=[model.methods for model in models.values() if model.methods],
        linear_baseline=baselines[0] if baselines else None,
        explainable=[name for name, verdict in verdicts.items() if verdict.explainable],
        phenotypes=study.inputs.terms,
        neighbours_by=study.inputs.neighbours_by,
        gaps_known=cohort.gaps_known,
        demographics=Demographics.columns(study.inputs),
        confounds=study.confounds.names,
        edges_given=study.confounds.names,
        permuted_within=None if study.confounds.batch is None else study.confounds.batch.name,
        within_people=within_people(study.target, cohort.people),
        confounded_by=study.confounds.culprits,
        take_features=[name for name, model in models.items() if model.takes_features],
        features=cohort.features.columns if cohort.features else (),
        families=cohort.kinship.columns,
        look_alikes=cohort.kinship.look_alikes_joined,
        folds=study.folds[-1].number,
        repeats=study.folds[-1].repeat,
        atlas=cohort.atlas.name,
        atlases=[each.atlas.name for each in cohort.atlases],
        regions=len(cohort.atlas.names),
        pooled_sessions=0 if cohort.of_change else sum(map(_spans_sessions, cohort.scans)),
    )


def _spans_sessions(runs: Sequence[Scan]) -> bool:
    return len({scan.entities["ses"] for scan in runs if "ses" in scan.entities}) > 1


def _save_final_model(
    folder: Path, analysis: Analysis, outputs: ParticipantOutputs, findings: Findings | None
) -> None:
    """Write `model/`: the primary model trained on everyone, or why that cannot be saved."""
    primary = analysis.evaluations[0]
    study = analysis.study
    model = primary.model
    target = study.target
    verdict = analysis.verdicts[primary.name]
    found = np.round([verdict.headline.mean, verdict.headline.low, verdict.headline.high], 6)
    about: dict[str, Any] = {
        "Model": primary.name,
        **target.record,
        "Order": target.names,
        target.headline.upper(): None if np.isnan(found).any() else found.tolist(),
        "Verdict": str(verdict.finding),
        "Statement": statement(verdict, target),
        "BeatsChance": verdict.shown,
        "ConnectivityAdds": verdict.explainable if verdict.over_features else None,
        **_training_record(study, outputs).record(),
    }
    parts = None
    if study.cohort.of_change:
        about["Reason"] = (
            "It was trained with --change, and a saved model scores one scan. To test the result "
            "in another cohort, run --change there."
        )
    elif not isinstance(model, Plus):
        why = "only scores people who were there when it was trained"
        about["Reason"] = (
            f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}"
            ". To score new people, rerun the group level with ecgcn-plus first in --models."
        )
    elif study.cohort.headcount < MIN_MEMBERS:
        about["Reason"] = f"A model of under {MIN_MEMBERS} people would describe each of them."
    else:
        trains = [fold.train for fold in primary.folds]
        activation = activation_pattern(study.inputs, trains, primary.fits)
        parts = replace(_trained_on_everyone(model, study), activation=activation)
    baselines = baselines_of(study).state() if parts else None
    write_model(folder / FOLDER, about, parts, findings, baselines)


def _trained_on_everyone(model: Plus, study: Study) -> ModelParts:
    inputs = study.inputs
    cohort = study.cohort
    fitted = model.fit_once(inputs, Split(np.arange(len(inputs)), study.target, study.seed))
    assert isinstance(fitted, FittedPlus | Borrowing)
    pairs = inputs.connectomes.views(fitted.networks[0].encoder.ordered)["pearson"]
    typical = Typical.of(cohort.series, pairs, cohort.precomputed)
    encoder = encoder_of(cohort, study.design, study.target.column).only(fitted.terms)
    return ModelParts(fitted, _template(study), typical, encoder)


def _template(study: Study) -> Template:
    """The cohort's group EC, which gives new people theirs, less the edges of too few people."""
    people = study.inputs.connectomes
    present = people.present.astype(np.float32)
    template = people.ec.template
    # An edge that few people have would have a norm of only their weights.
    shared = present.T @ present >= MIN_MEMBERS
    return replace(
        template, norms=template.norms * shared, penalties=template.penalties * shared.diagonal()
    )


def _training_record(study: Study, outputs: ParticipantOutputs) -> TrainingRecord:
    cohort = study.cohort
    times = cohort.phenotypes.reindex(columns=["repetition_time"]).iloc[:, 0].dropna().to_numpy()
    return TrainingRecord(
        outputs.settings,
        {each.atlas.name: each.atlas.columns for each in cohort.atlases},
        cohort.atlas.names,
        list(cohort.features.columns) if cohort.features else [],
        outputs.runs["Tasks"],
        [round(each, 3) for each in extremes(times)] if len(times) >= MIN_MEMBERS else [],
        study.inputs.settings.ec_alpha,
        outputs.simulated,
    )
