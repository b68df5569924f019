"""`group --analysis classify`: cross-validate the models, and write what they found."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.final_model import save_final_model, train_final_model
from bids_ecgcn.analyses.prediction.people import enrol, split_ids
from bids_ecgcn.analyses.prediction.robustness import Robustness
from bids_ecgcn.analyses.prediction.strategies import compare_strategies
from bids_ecgcn.analyses.prediction.study import Sample, Study
from bids_ecgcn.analyses.prediction.summaries import tables_of
from bids_ecgcn.analyses.prediction.variants import strategies
from bids_ecgcn.core.data import Array
from bids_ecgcn.evaluation.direction import group_orientation
from bids_ecgcn.models.demographics import Demographics
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import LINEAR_BASELINE, models_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.report.supplement import gaps
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store import results
from bids_ecgcn.store.checkpoints import Checkpoints
from bids_ecgcn.store.group import check_same_question, recorded, staged, write_settings
from bids_ecgcn.store.scans import load_outputs
from bids_ecgcn.store.schema import write_result

log = logging.getLogger(__name__)


def run_classify(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    models = models_named(settings.models)
    outputs = load_outputs(output_dir, settings, input_dir)
    compute, sessions = Compute.from_settings(settings), outputs.sessions
    sample = Sample.of(enrol(input_dir, outputs, settings), settings, compute)
    check_same_question(output_dir, settings, sample.target)
    study = Study.of(sample, models, settings)
    _announce(study)
    if settings.dry_run:
        return
    store = Checkpoints(output_dir, settings.name, _basis(study, settings))
    analysis = Analysis.run(study, settings.permutations, settings.random_seed, store)
    resolved = _resolved(analysis)
    resolved["PooledSessions"] = sum(len(sessions.get(n, ())) > 1 for n in sample.inputs.cohort.ids)
    with staged(output_dir, settings.name) as folder:
        if settings.robustness:
            robustness = Robustness.run(
                analysis, settings, strategies(input_dir, output_dir, outputs)
            )
            write_result(folder, "robustness", robustness.table)
            resolved["RobustnessSkipped"] = robustness.skipped
        trained = train_final_model(analysis, settings.random_seed)  # While the views are at hand
        for name, table in (tables := tables_of(analysis, settings)).items():
            write_result(folder, name, split_ids(table))
        if outputs.strategies:
            compared = compare_strategies(output_dir, outputs, sample.inputs.cohort.ids)
            write_result(folder, "strategies", compared)
        for gap in gaps(tables.get("subgroups", pd.DataFrame()), type(sample.target)):
            log.warning("%s", gap)
        if any(model.uses_ec for model in study.models.values()):
            resolved |= _write_connectivity(folder, sample.inputs, settings.random_seed)
        save_final_model(folder, analysis, outputs, trained)
        write_settings(folder, settings, outputs, resolved)
    store.clear()


def _basis(study: Study, settings: GroupSettings) -> list[Array | str]:
    """All that a fold's result depends on."""
    inputs = study.sample.inputs
    cohort, device = inputs.cohort, inputs.compute.with_device_resolved().device
    return [
        f"{recorded(settings)} {device} {inputs.terms}",
        cohort.phenotypes.to_csv(),
        study.sample.target.values,
        inputs.groups,
        *(part for fold in study.folds for part in (fold.train, fold.test)),
        *(series for each in cohort.atlases for series in each.series),
        *([cohort.features.values] if cohort.features else []),
    ]


def _announce(study: Study) -> None:
    sample, last = study.sample, study.folds[-1]
    left_out = sample.people.left_out
    log.info("%s; %d left out.", sample.target.summary, len(left_out))
    for cause, count in Counter(each.cause for each in left_out.values()).most_common(5):
        log.info("  %d left out: %s", count, cause)
    if sample.inputs.cohort.ready_made:
        log.info("Matrices have no series, so neither directions nor scan lengths are tested.")
    if sample.family_columns:
        log.info("People with the same %s share a fold.", " or ".join(sample.family_columns))
    log.info("%d folds x %d repeats of %s.", last.number, last.repeat, ", ".join(study.models))


def _write_connectivity(folder: Path, inputs: Inputs, seed: int) -> dict[str, Any]:
    """Write the whole cohort's group EC and its directions; returns figures for the record."""
    if inputs.cohort.ready_made:  # Directions are told from the series.
        return {"GroupEC": results.write_group_ec(folder, inputs, inputs.cohort.atlas)}
    support, atlas = inputs.connectomes.ec.template.norms > 0, inputs.cohort.atlas
    directions = group_orientation(
        inputs.cohort.series, support, inputs.groups, seed, inputs.compute
    )
    return {
        "GroupEC": results.write_group_ec(folder, inputs, atlas),
        "Orientation": results.write_orientation(folder, directions, atlas),
    }


def _resolved(analysis: Analysis) -> dict[str, Any]:
    """What the defaults came to, and all else that the page and the methods text are told."""
    study, sample = analysis.study, analysis.study.sample
    cohort, models = sample.inputs.cohort, study.models
    verdicts = analysis.verdicts
    return {
        **sample.target.record,
        "BySession": len(pd.unique(sample.people.people)) < len(cohort),
        "Models": {each.name: each.inference for each in analysis.evaluations},
        "ModelParts": {name: model.parts for name, model in models.items()},
        "ModelMethods": [model.methods for model in models.values() if model.methods],
        "LinearBaseline": next((n for n, each in models.items() if each == LINEAR_BASELINE), None),
        "Explainable": [name for name, verdict in verdicts.items() if verdict.explainable],
        "Phenotypes": sample.inputs.terms,
        "NeighboursBy": sample.inputs.neighbours_by,
        "GapsKnown": cohort.gaps_known,
        "Demographics": Demographics.columns(sample.inputs),
        "Confounds": study.confounds.names,
        "EdgesGiven": study.confounds.names,
        "PermutedWithin": None if study.confounds.batch is None else study.confounds.batch.name,
        "WithinPeople": sample.people.within_people,
        "ConfoundedBy": study.confounds.culprits,
        "TakeFeatures": [name for name, model in models.items() if model.takes_features],
        "Features": cohort.features.columns if cohort.features else (),
        "Families": sample.family_columns,
        "LookAlikes": sample.look_alikes_joined,
        "Folds": study.folds[-1].number,
        "Repeats": study.folds[-1].repeat,
        "Atlas": cohort.atlas.name,
        "Atlases": [each.atlas.name for each in cohort.atlases],
        "Regions": len(cohort.atlas.names),
    }
