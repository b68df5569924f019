"""Fit the primary model on everyone, and save it for scoring new people."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.study import Sample
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical, extremes
from bids_ecgcn.models.terms import MIN_MEMBERS
from bids_ecgcn.report.verdict import statement
from bids_ecgcn.store.saved_model import FOLDER, Parts, Training, write_model
from bids_ecgcn.store.scans import ParticipantOutputs


def train_final_model(analysis: Analysis, seed: int) -> tuple[FittedPlus, Typical] | None:
    """None for a model that is not saved."""
    model, sample = analysis.evaluations[0].model, analysis.study.sample
    if not isinstance(model, Plus) or len(set(sample.people.people)) < MIN_MEMBERS:
        return None
    inputs = sample.inputs
    fitted = model.fit(inputs, Split(np.arange(len(inputs)), sample.target, seed))
    pairs = inputs.connectomes.views(fitted.encoder.ordered)["pearson"]
    return fitted, Typical.of(inputs.cohort.series, pairs)


def save_final_model(
    folder: Path,
    analysis: Analysis,
    outputs: ParticipantOutputs,
    trained: tuple[FittedPlus, Typical] | None,
) -> None:
    """A model that cannot be saved leaves a record that says why."""
    primary, sample = analysis.evaluations[0], analysis.study.sample
    model, target, verdict = primary.model, sample.target, analysis.verdicts[primary.name]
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
        **_training(sample, outputs).record(),
    }
    if not isinstance(model, Plus):
        why = "only scores people who were there when it was trained"
        about["Reason"] = (
            f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}"
            ". To score new people, rerun the group level with ecgcn-plus first in --models."
        )
        write_model(folder / FOLDER, about, None)
    elif trained is None:
        about["Reason"] = f"A model of under {MIN_MEMBERS} people would describe each of them."
        write_model(folder / FOLDER, about, None)
    else:
        fitted, typical = trained
        parts = Parts(fitted, _template(sample), typical, sample.encoder.only(fitted.terms))
        write_model(folder / FOLDER, about, parts)


def _template(sample: Sample) -> Template:
    people = sample.inputs.connectomes
    present, template = people.present.astype(np.float32), people.ec.template
    # An edge that few people have would have a norm of only their weights.
    shared = present.T @ present >= MIN_MEMBERS
    return replace(
        template, norms=template.norms * shared, penalties=template.penalties * shared.diagonal()
    )


def _training(sample: Sample, outputs: ParticipantOutputs) -> Training:
    cohort = sample.inputs.cohort
    times = cohort.phenotypes.reindex(columns=["repetition_time"]).iloc[:, 0].dropna().to_numpy()
    return Training(
        outputs.settings,
        {each.atlas.name: each.atlas.columns for each in cohort.atlases},
        cohort.atlas.names,
        list(cohort.features.columns) if cohort.features else [],
        outputs.runs["Tasks"],
        [round(each, 3) for each in extremes(times)] if len(times) >= MIN_MEMBERS else [],
        sample.inputs.settings.ec_alpha,
        outputs.simulated,
    )
