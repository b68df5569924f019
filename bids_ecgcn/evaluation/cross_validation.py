"""One model's cross-validation, from which every table, test and figure derives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.resumable import Store
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import Estimate, summarise
from bids_ecgcn.evaluation.resume import fit_in_rounds
from bids_ecgcn.models.base import Fit, Model
from bids_ecgcn.models.inputs import Inputs


@dataclass(frozen=True, eq=False)
class Evaluation:
    name: str
    model: Model
    folds: Sequence[Fold]
    fits: Sequence[Fit]
    target: Target
    adapted: bool = False  # Whether each left-out site's shift was taken from its scores

    @property
    def inference(self) -> str:
        return "transductive" if self.model.transductive or self.adapted else "inductive"

    @cached_property
    def held_out(self) -> list[Array]:
        """Each fold's scores of its test subjects."""
        return [fit.scores[fold.test] for fold, fit in zip(self.folds, self.fits, strict=True)]

    @cached_property
    def by_fold(self) -> pd.DataFrame:
        """A row per fold and a column per metric; NaN where a fold cannot give it."""
        pairs = zip(self.folds, self.held_out, strict=True)
        return pd.DataFrame(self.target[fold.test].metrics(scores) for fold, scores in pairs)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return summarise(self.by_fold, self.folds, self.target)

    @property
    def headline(self) -> Estimate:
        return self.estimates[self.target.headline]

    @cached_property
    def tested(self) -> Array:
        """The test subjects of all folds, end to end."""
        return np.concat([fold.test for fold in self.folds])

    @property
    def pooled(self) -> dict[str, float]:
        """The metrics with every person, not every fold, counted alike."""
        pooled = self.target[self.tested].metrics(np.concat(self.held_out))
        if isinstance(self.target, Groups):  # Ranks compare only within a fold
            pairs = pd.Series([self.target[fold.test].pairs for fold in self.folds])
            pooled["auc"] = (self.by_fold["auc"] * pairs).sum() / (pairs.sum() or np.nan)
        return pooled

    @cached_property
    def subject_scores(self) -> Array:
        """Each subject's held-out score, averaged over repeats."""
        total = np.zeros(self.fits[0].scores.shape)
        np.add.at(total, self.tested, np.concat(self.held_out))
        return total / self.folds[-1].repeat


def evaluate(
    name: str,
    model: Model,
    inputs: Inputs,
    folds: Sequence[Fold],
    target: Target,
    store: Store | None = None,
) -> Evaluation:
    splits, fit = [fold.split(target) for fold in folds], partial(model.fit_many, inputs)
    at_once = len(splits) if inputs.compute.scheduler else inputs.compute.workers
    fits = fit_in_rounds(fit, splits, store, name, at_once) if store else fit(splits)
    if not all(np.isfinite(each.scores).all() for each in fits):
        raise InputError(f"Training {name} diverged. Lower its learning rate.")
    return Evaluation(name, model, folds, fits, target)
