"""Fit the primary model on everyone, and save it for scoring new people."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.study import Sample
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical, extremes
from bids_ecgcn.models.terms import MIN_MEMBERS
from bids_ecgcn.report.verdict import statement
from bids_ecgcn.store.saved_model import FOLDER, Parts, Training, write_model
from bids_ecgcn.store.scans import ParticipantOutputs


def save_final_model(
    folder: Path, analysis: Analysis, outputs: ParticipantOutputs, seed: int
) -> None:
    """A model that cannot be saved leaves a record that says why."""
    primary, sample = analysis.evaluations[0], analysis.study.sample
    model, target, verdict = primary.model, sample.target, analysis.verdicts[primary.name]
    found = np.round([verdict.headline.mean, verdict.headline.low, verdict.headline.high], 3)
    about: dict[str, Any] = {
        "Model": primary.name,
        **target.record,
        "Order": target.names,
        target.headline.upper(): None if np.isnan(found).any() else found.tolist(),
        "Verdict": str(verdict.finding),
        "Statement": statement(verdict, target),
        "BeatsChance": verdict.shown,
        **_training(sample, outputs).record(),
    }
    if not isinstance(model, Plus):
        why = "only scores people who were there when it was trained"
        about["Reason"] = (
            f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}"
            ". To score new people, rerun the group level with ecgcn-plus first in --models."
        )
        write_model(folder / FOLDER, about, None)
    elif len(set(sample.people.people)) < MIN_MEMBERS:
        about["Reason"] = f"A model of under {MIN_MEMBERS} people would describe each of them."
        write_model(folder / FOLDER, about, None)
    else:
        write_model(folder / FOLDER, about, _parts(model, sample, seed))


def _parts(model: Plus, sample: Sample, seed: int) -> Parts:
    inputs, people = sample.inputs, sample.inputs.connectomes
    fitted = model.fit(inputs, Split(np.arange(len(inputs)), sample.target, seed))
    present, template = people.correlations.present.astype(np.float32), people.ec.template
    # An edge that few people have would have a norm of only their weights.
    shared = present.T @ present >= MIN_MEMBERS
    template = replace(
        template, norms=template.norms * shared, penalties=template.penalties * shared.diagonal()
    )
    pairs = people.views(fitted.encoder.ordered)["pearson"]
    return Parts(fitted, template, Typical.of(inputs.cohort.series, pairs))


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
