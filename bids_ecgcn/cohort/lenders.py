"""The saved models that a study borrows (`--borrow`), and the checks that they must pass."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bids_ecgcn.cohort.compatibility import data_mismatch, group_order, target_mismatch
from bids_ecgcn.cohort.overlap import Checked, refuse_lender_of_these_people
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import SeveralGroups, Target, TwoGroups
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.plus.borrowing import Borrowing, Loan
from bids_ecgcn.store.saved_model import SavedModel, TrainingRecord, read_model

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Lender:
    """A saved model that suits the study, and in whose training nobody of the study was found."""

    model: SavedModel
    loan: Loan
    checked: Checked

    @classmethod
    def of(
        cls,
        model: SavedModel,
        cohort: Cohort,
        target: Target,
        inputs: Inputs,
        here: TrainingRecord,
        output_dir: Path,
    ) -> Self:
        try:
            _check_suits(model, cohort, target, here)
            loan = _loan(model, target)
            checked = refuse_lender_of_these_people(model, loan, cohort, target, inputs, output_dir)
        except InputError as error:
            reason = str(error).replace("--model", "it")
            raise InputError(f"--borrow {model.folder}: {reason}") from error
        if not loan.sign:
            log.warning(
                "%s counts as a model of another target, so it needs more evidence to be "
                "trusted: %s.",
                model.folder,
                target_mismatch(model.target, target),
            )
        return cls(model, loan, checked)


def _loan(model: SavedModel, target: Target) -> Loan:
    logistic = isinstance(model.target, TwoGroups)
    sign = -1 if logistic and group_order(model.target, target) == [1, 0] else 1
    if target_mismatch(model.target, target):
        sign = 0
    fitted = model.parts.fitted
    means = [member.pattern for member in getattr(model, "members", ())] or [
        model.parts.typical.pattern
    ]
    if isinstance(fitted, Borrowing):
        means += [mean for loan in fitted.loans for mean in loan.cohort_means]
    return Loan(fitted, model.checksum, logistic, sign, model.shown, np.array(means))


def read_borrowed(folders: Sequence[Path]) -> list[SavedModel]:
    """A model that is given twice counts once."""
    try:
        models = [read_model(folder) for folder in folders]
    except InputError as error:
        raise InputError(str(error).replace("--model", "--borrow", 1)) from error
    return list({model.checksum: model for model in models}.values())


def _check_suits(model: SavedModel, cohort: Cohort, target: Target, here: TrainingRecord) -> None:
    there = model.training
    if isinstance(target, SeveralGroups) or isinstance(model.target, SeveralGroups):
        raise InputError(
            "Both it and this study must tell two groups apart, or predict a number. Compare the "
            "groups in pairs, with --case and --control."
        )
    reason = data_mismatch(there, here)
    if not reason and dict(there.regions) != dict(here.regions):
        reason = "the regions are in another order"
    if reason:
        raise InputError(
            f"It does not suit this study: {reason}. Prepare these data as the model's were."
        )
    if there.features:
        raise InputError(
            f"It needs the measures {listing(there.features)}, and a borrowed model is given only "
            "the scans. Ask for a model that was trained without --features."
        )
    if there.simulated and not here.simulated:
        raise InputError("It was trained on simulated data, and these are real.")
    if not model.parts.fitted.networks:
        raise InputError(
            "Release 0.1.0 saved it, so it cannot be tested for people whom it shares with this "
            "study. Ask for a model from a later release."
        )
    if there.settings["input"] == "parcellated":
        model.check_order(cohort.series, cohort.precomputed)
