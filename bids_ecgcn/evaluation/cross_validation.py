"""One model's cross-validation, from which every table, test and figure derives.

`evaluate` trains the model once for each fold. With a store, the fits are saved as they come, so
that a run that was killed goes on where it stopped.
"""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Edges, Store
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import Estimate, summarise
from bids_ecgcn.models.base import Explanation, Fit, Inputs, Model, Split
from bids_ecgcn.parallel.compute import SECONDS_BETWEEN_LINES

ROUND_SECONDS = 60  # About the most work that a kill loses, unless one fold takes longer
_EXPLANATION_ARRAYS = [field.name for field in fields(Explanation) if field.name != "edges"]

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
    store: Store | None = None,
    explain: bool = True,
) -> Evaluation:
    splits = [fold.split(target, explain) for fold in folds]
    fit = partial(model.fit_many, inputs)
    at_once = len(splits) if inputs.compute.scheduler else inputs.compute.workers
    fits = fit_in_rounds(fit, splits, store, name, at_once) if store else fit(splits)
    if not all(np.isfinite(each.scores).all() for each in fits):
        raise InputError(f"Training {name} diverged. Lower its learning rate.")
    return Evaluation(name, model, folds, fits, target)


def fit_in_rounds(
    fit: Callable[[Sequence[Split]], list[Fit]],
    splits: Sequence[Split],
    store: Store,
    name: str,
    workers: int,
) -> list[Fit]:
    """`fit(splits)`, saved as it goes. No split depends on another, so rounds change no result."""
    fits = {}
    waiting = []
    for n in range(len(splits)):
        arrays = store.load(f"{name}_fold-{n}")
        if arrays:
            fits[n] = _unpacked(arrays)
        else:
            waiting.append(n)
    size = workers
    while waiting:
        current = waiting[:size]
        waiting = waiting[size:]
        start = time.monotonic()
        for n, result in zip(current, fit([splits[n] for n in current]), strict=True):
            fits[n] = replace(result, graph=None) if n else result  # Only the first is shown
            store.save(f"{name}_fold-{n}", _packed(fits[n]))
        seconds = time.monotonic() - start + 1e-3
        pace = seconds / len(current)
        if waiting and seconds > SECONDS_BETWEEN_LINES:
            left = pace * len(waiting) / 60
            log.info("%s: %d of %d folds, about %.0f min left", name, len(fits), len(splits), left)
        size = workers * max(1, int(ROUND_SECONDS / pace / workers))
    return [fits[n] for n in range(len(splits))]


def _packed(fit: Fit) -> dict[str, Array]:
    """A store takes arrays alone, so the other fields go into one array of JSON bytes."""
    arrays = {"scores": fit.scores, "losses": fit.losses, "graph": fit.graph}
    rest = {
        "chosen": dict(fit.chosen),
        "notes": fit.notes,
        "train_seconds": fit.train_seconds,
        "test_seconds": fit.test_seconds,
        "edges": astuple(fit.explanation.edges) if fit.explanation else None,
    }
    if fit.explanation:
        arrays |= {name: getattr(fit.explanation, name) for name in _EXPLANATION_ARRAYS}
    text = json.dumps(rest, default=lambda value: value.item())
    arrays["rest"] = np.frombuffer(text.encode(), np.uint8)
    return {name: values for name, values in arrays.items() if values is not None}


def _unpacked(arrays: Mapping[str, Array]) -> Fit:
    rest = json.loads(arrays["rest"].tobytes())
    edges = rest.pop("edges")
    if edges:
        parts = {name: arrays[name] for name in _EXPLANATION_ARRAYS if name in arrays}
        rest["explanation"] = Explanation(Edges(*edges), **parts)
    rest["notes"] = tuple(rest["notes"])
    return Fit(arrays["scores"], losses=arrays.get("losses"), graph=arrays.get("graph"), **rest)
