"""Fit the primary model on everyone, and save it for `participant --model`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.analysis.evaluation import Evaluation
from bids_ecgcn.io.outputs import ParticipantOutputs
from bids_ecgcn.io.saved_model import FOLDER, Parts, write_model
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical
from bids_ecgcn.workflows.cohort import Study


def describe_training(outputs: ParticipantOutputs, study: Study) -> dict[str, Any]:
    """What a new person's input is checked against."""
    scans = [scan for person in study.cohort.ids for scan in outputs.scans[person]]
    times = sorted(scan.repetition_time for scan in scans if scan.repetition_time)
    return {
        "Case": study.diagnoses.case,
        "Control": study.diagnoses.control,
        "Cases": int(study.labels.sum()),
        "Controls": int((1 - study.labels).sum()),
        "Simulated": outputs.simulated,
        "Participant": outputs.settings,
        "Tasks": sorted({scan.entities.get("task", "") for scan in scans}),
        "RepetitionTimeRange": times[:1] + times[-1:],
        "Regions": outputs.atlas.names,
    }


def save_final_model(
    folder: Path, primary: Evaluation, inputs: Inputs, training: Mapping[str, Any]
) -> None:
    """Write `folder`/model. A model that cannot be saved leaves a record that says why."""
    model, settings = primary.model, inputs.settings
    about = {"Model": primary.name, **training}
    if not isinstance(model, Plus):
        why = "only scores people who were there when it was trained"
        reason = (
            f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}. "
            "To score new people, rerun the group level with ecgcn-plus first in --models."
        )
        write_model(folder / FOLDER, {"Reason": reason} | about, None)
        return
    everyone = Split(np.arange(len(inputs)), primary.labels, settings.random_seed)
    typical = Typical.of(inputs.cohort.series, inputs.windowed)
    parts = Parts(model.scorer(inputs, everyone), inputs.ec.template, typical)
    write_model(folder / FOLDER, about | {"Alpha": settings.ec_alpha}, parts)
