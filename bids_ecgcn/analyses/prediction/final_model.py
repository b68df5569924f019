"""Fit the primary model on everyone, and save it for `participant --model`."""

from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical
from bids_ecgcn.store.saved_model import FOLDER, Parts, write_model
from bids_ecgcn.store.scans import ParticipantOutputs


def save_final_model(
    folder: Path, analysis: Analysis, outputs: ParticipantOutputs, seed: int
) -> None:
    """A model that cannot be saved leaves a record that says why."""
    primary, sample = analysis.evaluations[0], analysis.study.sample
    model, inputs, verdict = primary.model, sample.inputs, analysis.verdicts[primary.name]
    area = np.round([verdict.headline.mean, verdict.headline.low, verdict.headline.high], 3)
    times = sorted(set(inputs.cohort.phenotypes.get("repetition_time", [])) - {np.nan})
    times = [each for each in times if np.isfinite(each)]
    about: dict[str, Any] = {
        "Model": primary.name,
        **sample.target.record,
        "Simulated": outputs.simulated,
        "Participant": outputs.settings,
        "Tasks": outputs.runs["Tasks"],
        "RepetitionTimeRange": times[:1] + times[-1:],
        "Regions": outputs.atlas.columns,
        "RegionNames": outputs.atlas.names,
        "AUC": None if np.isnan(area).any() else area.tolist(),
        "Verdict": str(verdict.finding),
        "BeatsChance": verdict.shown,
    }
    if not isinstance(model, Plus):
        why = "only scores people who were there when it was trained"
        reason = (
            f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}"
            ". To score new people, rerun the group level with ecgcn-plus first in --models."
        )
        write_model(folder / FOLDER, {"Reason": reason} | about, None)
        return
    scorer = model.fit(inputs, Split(np.arange(len(inputs)), sample.target, seed))
    typical = Typical.of(inputs.cohort.series, inputs.connectomes.windowed)
    parts = Parts(scorer, inputs.connectomes.ec.template, typical)
    write_model(folder / FOLDER, about | {"Alpha": inputs.settings.ec_alpha}, parts)
