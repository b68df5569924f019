"""One model's cross-validation, from which every table, test and figure derives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import THRESHOLD, score_fold, summarise
from bids_ecgcn.evaluation.resume import Store, fit_in_rounds
from bids_ecgcn.models.base import Classifier, Fit
from bids_ecgcn.models.inputs import Inputs


@dataclass(frozen=True, eq=False)
class Evaluation:
    name: str
    model: Classifier
    folds: Sequence[Fold]
    fits: Sequence[Fit]
    labels: Array

    @property
    def inference(self) -> str:
        return "transductive" if self.model.transductive else "inductive"

    @cached_property
    def by_fold(self) -> pd.DataFrame:
        """A row per fold and a column per metric; NaN where a fold lacks a class."""
        pairs = zip(self.folds, self.fits, strict=True)
        return pd.DataFrame(score_fold(fit.scores[f.test], self.labels[f.test]) for f, fit in pairs)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row per metric, with its mean over folds and 95% interval."""
        return summarise(self.by_fold, self.folds, self.labels)

    @cached_property
    def subject_scores(self) -> Array:
        """Each subject's held-out score, averaged over repeats."""
        total = np.zeros(len(self.labels))
        for fold, fit in zip(self.folds, self.fits, strict=True):
            total[fold.test] += fit.scores[fold.test]
        return total / self.folds[-1].repeat

    def predictions(self, ids: Sequence[str]) -> pd.DataFrame:
        """A row per subject and repeat."""
        names = np.array(ids, object)
        table = pd.concat(
            pd.DataFrame(
                {
                    "repeat": fold.repeat,
                    "fold": fold.number,
                    "participant_id": names[fold.test],
                    "truth": self.labels[fold.test],
                    "score": fit.scores[fold.test],
                }
            )
            for fold, fit in zip(self.folds, self.fits, strict=True)
        )
        predicted = (table["score"] > THRESHOLD).astype(int)
        return table.assign(predicted=predicted, inference=self.inference)


def evaluate(
    name: str,
    model: Classifier,
    inputs: Inputs,
    folds: Sequence[Fold],
    labels: Array,
    store: Store | None = None,
) -> Evaluation:
    splits, fit = [fold.split(labels) for fold in folds], partial(model.fit, inputs)
    at_once = len(splits) if inputs.compute.scheduler else inputs.compute.workers
    fits = fit_in_rounds(fit, splits, store, name, at_once) if store else fit(splits)
    if not all(np.isfinite(each.scores).all() for each in fits):
        raise InputError(f"Training {name} diverged. Lower its learning rate.")
    return Evaluation(name, model, folds, fits, labels)
