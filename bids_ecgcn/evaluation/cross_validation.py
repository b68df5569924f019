"""One model's cross-validation, from which every table, test and figure derives.

`evaluate` trains the model once for each fold. The fits go to the work folder as they come, so that
a run that was killed goes on where it stopped, and no later analysis trains the same fold again.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import Estimate, summarise
from bids_ecgcn.models.base import Fit, Inputs, Model, Split
from bids_ecgcn.parallel.compute import SECONDS_BETWEEN_LINES

ROUND_SECONDS = 60  # About the most work that a kill loses, unless one fold takes longer

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's fit in each fold, and the metrics of its held-out scores."""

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
    explain: bool = True,
) -> Evaluation:
    splits = [fold.split(target, explain) for fold in folds]
    fits = fit_in_rounds(name, model, inputs, splits, announce=explain)
    if not all(np.isfinite(each.scores).all() for each in fits):
        raise InputError(f"Training {name} diverged. Lower its learning rate.")
    return Evaluation(name, model, folds, fits, target)


def fit_in_rounds(
    name: str, model: Model, inputs: Inputs, splits: Sequence[Split], announce: bool = False
) -> list[Fit]:
    """`fit_many`, saved as it goes. No split depends on another, so rounds change no result."""
    work = inputs.cache.work
    if work.path is None:
        return model.fit_many(inputs, splits)
    read = model.checksum(inputs)
    keys = [("fold", read, split.checksum, n == 0) for n, split in enumerate(splits)]
    fits = [work.load(key) for key in keys]
    waiting = [n for n, fit in enumerate(fits) if fit is None]
    total = len(splits)
    if announce and len(waiting) < total:
        log.info("%s: %d of %d folds were trained before.", name, total - len(waiting), total)
    workers = total if inputs.compute.scheduler else inputs.compute.workers
    size = workers
    while waiting:
        current = waiting[:size]
        waiting = waiting[size:]
        start = time.monotonic()
        results = model.fit_many(inputs, [splits[n] for n in current])
        for n, result in zip(current, results, strict=True):
            fits[n] = replace(result, graph=None) if n else result  # Only the first is shown
            work.save(keys[n], fits[n])
        seconds = time.monotonic() - start + 1e-3
        pace = seconds / len(current)
        if waiting and seconds > SECONDS_BETWEEN_LINES:
            left = pace * len(waiting) / 60
            done = total - len(waiting)
            log.info("%s: %d of %d folds, about %.0f min left", name, done, total, left)
        size = workers * max(1, int(ROUND_SECONDS / pace / workers))
    return fits
