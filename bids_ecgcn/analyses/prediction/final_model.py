"""Fit the primary model on everyone, and save it for `participant --model`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.study import Study
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus.scorer import Scorer
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.plus.typical import Typical
from bids_ecgcn.store.saved_model import FOLDER, Parts, write_model
from bids_ecgcn.store.scans import ParticipantOutputs


@dataclass(frozen=True, eq=False)
class FinalModel:
    """A model that cannot be saved has no `fitted` parts, and leaves a record that says why."""

    about: dict[str, Any]
    fitted: tuple[Scorer, Typical] | None = None

    @classmethod
    def fit(
        cls, primary: Evaluation, inputs: Inputs, outputs: ParticipantOutputs, study: Study
    ) -> Self:
        model, settings = primary.model, inputs.settings
        about = {"Model": primary.name, **_training(outputs, study)}
        if not isinstance(model, Plus):
            why = "only scores people who were there when it was trained"
            reason = (
                f"{primary.name} {why if model.transductive else 'is a baseline that is not saved'}"
                ". To score new people, rerun the group level with ecgcn-plus first in --models."
            )
            return cls({"Reason": reason} | about)
        everyone = Split(np.arange(len(inputs)), primary.labels, settings.random_seed)
        fitted = model.scorer(inputs, everyone), Typical.of(inputs.cohort.series, inputs.windowed)
        del inputs.windowed  # Other kinds of model have no use for it
        return cls(about | {"Alpha": settings.ec_alpha}, fitted)

    def save(self, folder: Path, inputs: Inputs, verdict: pd.Series) -> None:
        """Write `folder`/model, with its row of verdicts.tsv for those who get nothing else."""
        area = verdict[["auc", "ci_low", "ci_high"]].astype(float).round(3)
        tested: dict[str, Any] = {"AUC": None if area.hasnans else area.tolist()}
        tested["BeatsChance"] = bool(verdict["beats_chance"])
        parts = self.fitted and Parts(self.fitted[0], inputs.ec.template, self.fitted[1])
        write_model(folder / FOLDER, self.about | tested, parts)


def _training(outputs: ParticipantOutputs, study: Study) -> dict[str, Any]:
    """What a new person's input is checked against."""
    return {
        "Case": study.diagnoses.case,
        "Control": study.diagnoses.control,
        "Cases": int(study.labels.sum()),
        "Controls": int((1 - study.labels).sum()),
        "Simulated": outputs.simulated,
        "Participant": outputs.settings,
        "Tasks": study.tasks,
        "RepetitionTimeRange": study.repetition_times[:1] + study.repetition_times[-1:],
        "Regions": outputs.atlas.names,
    }
