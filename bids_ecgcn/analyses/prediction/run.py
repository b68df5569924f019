"""`group --analysis classify`: cross-validate the models, and write what they found."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction import summaries
from bids_ecgcn.analyses.prediction.final_model import FinalModel
from bids_ecgcn.analyses.prediction.phenotypes import check_harmonizable
from bids_ecgcn.analyses.prediction.study import Study, assemble
from bids_ecgcn.analyses.prediction.table_one import table_one
from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.evaluation.comparisons import judge
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.direction import group_orientation
from bids_ecgcn.evaluation.folds import Fold, plan_folds
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.evaluation.permutation import Null, permutation_tests
from bids_ecgcn.models.base import Classifier
from bids_ecgcn.models.demographics import Demographics
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import classifiers, needs_adjacency
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store import results
from bids_ecgcn.store.checkpoints import Checkpoints
from bids_ecgcn.store.group import recorded, staged, write_settings
from bids_ecgcn.store.scans import load_outputs

log = logging.getLogger(__name__)


def run_classify(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    models = classifiers(settings.models)
    outputs = load_outputs(output_dir, settings, input_dir)
    study = assemble(input_dir, outputs, settings)
    folds = plan_folds(study.labels, study.groups, study.fold_values, settings)
    check_harmonizable(study.cohort.phenotypes, folds, settings)
    compute = Compute.from_settings(settings)
    inputs = Inputs(study.cohort, settings, compute, study.groups, study.terms)
    for name in filter(needs_adjacency, models):
        inputs.require_adjacency(name)
    inputs.compute = within_memory(inputs, list(models.values()), folds)
    _announce(study, folds, models)
    if settings.dry_run:
        return
    inputs.compute = inputs.compute.with_device_resolved()

    store = Checkpoints(output_dir, settings.name, _basis(inputs, study, folds))
    turns = (
        _announced(evaluate(name, model, inputs, folds, study.labels, store))
        for name, model in models.items()
    )
    # Fitting on everyone takes the most memory, so it comes before the other models' measures.
    final = FinalModel.fit(primary := next(turns), inputs, outputs, study)
    evaluations = [primary, *turns]
    nulls = permutation_tests(evaluations, inputs, store)
    tables = _tables(evaluations, nulls, inputs, study, outputs.atlas)
    resolved = _resolved(study, inputs, evaluations, outputs.atlas)
    with staged(output_dir, settings.name) as folder:
        for name, table in tables.items():
            results.write_result(folder, name, table)
        if any(model.measure == "ec" for model in models.values()):
            resolved |= _write_connectivity(folder, inputs, outputs.atlas)
        final.save(folder, inputs, tables["verdicts"].iloc[0])
        write_settings(folder, settings, outputs, resolved)
    store.clear()


def _basis(inputs: Inputs, study: Study, folds: Sequence[Fold]) -> list[Array | str]:
    """All that a fold's result depends on."""
    described = f"{recorded(inputs.settings)} {inputs.compute.device} {study.terms}"
    splits = [part for fold in folds for part in (fold.train, fold.test)]
    cohort = study.cohort
    return [
        described,
        cohort.phenotypes.to_csv(),
        study.labels,
        study.groups,
        *splits,
        *cohort.series,
    ]


def _announce(study: Study, folds: Sequence[Fold], models: Mapping[str, Classifier]) -> None:
    cases, diagnoses = study.labels.sum(), study.diagnoses
    log.info(
        "%d %s (cases) and %d %s (controls); %d left out.",
        *(cases, diagnoses.case, len(study.labels) - cases, diagnoses.control),
        (~study.ledger["included"]).sum(),
    )
    for reason, count in Counter(study.ledger["reason"].dropna()).most_common(5):
        log.info("  %d left out: %s", count, reason)
    log.info(
        "%d folds x %d repeats of %s. Graph terms: %s.",
        *(folds[-1].number, folds[-1].repeat, ", ".join(models)),
        ", ".join(study.terms) or "none",
    )


def _announced(evaluation: Evaluation) -> Evaluation:
    name, folds = evaluation.name, evaluation.folds
    area = evaluation.metrics.set_index("metric").loc["auc", ["mean", "ci_low", "ci_high"]]
    if area.isna().any():
        log.warning("%s has no AUC to rely on: under 2 folds hold both cases and controls.", name)
    else:
        log.info("%s: AUC %.3f (95%% interval %.3f to %.3f), %s", name, *area, evaluation.inference)
    notes = Counter(note for fit in evaluation.fits for note in fit.notes)
    for note, count in notes.most_common(3):
        log.warning("  In %d of %d folds: %s", count, len(folds), note)
    return evaluation


def _tables(
    evaluations: Sequence[Evaluation],
    nulls: Mapping[str, Null],
    inputs: Inputs,
    study: Study,
    atlas: Atlas,
) -> dict[str, pd.DataFrame]:
    return {
        "cohort": study.ledger,
        "regions": atlas.regions,
        "demographics": table_one(study.described, study.labels),
        **judge(evaluations, nulls, inputs),
        **summaries.performance(evaluations, inputs.cohort),
        **summaries.relevance(evaluations, inputs, atlas),
        **summaries.permutations(nulls),
        **summaries.graph(evaluations, inputs.cohort.ids),
        **summaries.motion(inputs, atlas),
    }


def _write_connectivity(folder: Path, inputs: Inputs, atlas: Atlas) -> dict[str, Any]:
    """Write the whole cohort's group EC and its directions; returns figures for the record."""
    solution, settings = inputs.ec, inputs.settings
    support = solution.template.norms > 0
    directions = group_orientation(
        inputs.cohort.series, support, inputs.groups, settings.random_seed, inputs.compute
    )
    return {
        "GroupEC": results.write_group_ec(folder, inputs, atlas),
        "Orientation": results.write_orientation(folder, directions, atlas),
    }


def _resolved(
    study: Study, inputs: Inputs, evaluations: Sequence[Evaluation], atlas: Atlas
) -> dict[str, Any]:
    folds = evaluations[0].folds
    return {
        "LabelColumn": study.diagnoses.column,
        "Case": study.diagnoses.case,
        "Control": study.diagnoses.control,
        "Cases": study.labels.sum(),
        "Controls": (1 - study.labels).sum(),
        "Models": {each.name: each.inference for each in evaluations},
        "Phenotypes": study.terms,
        "Demographics": Demographics.columns(inputs),
        "Folds": folds[-1].number,
        "Repeats": folds[-1].repeat,
        "Atlas": atlas.name,
        "Regions": len(atlas.names),
    }
