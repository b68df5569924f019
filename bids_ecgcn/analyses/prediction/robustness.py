"""`--robustness`: the primary model under each variant, as one table."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.variants import PLANS, Kind, Plan, Variant, inputs_among
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation import influence
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import Estimate, estimate, summarise
from bids_ecgcn.models.base import Fit
from bids_ecgcn.report import formats
from bids_ecgcn.settings import GroupSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Robustness:
    table: pd.DataFrame
    skipped: dict[str, str]  # Why, by the kind of variant

    @classmethod
    def run(
        cls, analysis: Analysis, settings: GroupSettings, strategies: Mapping[str, Plan]
    ) -> Self:
        study, primary = analysis.study, analysis.evaluations[0]
        first = Variant(Kind.PRIMARY, "primary", study.sample.inputs, study.folds)
        rows, sharing = [_rows(first, primary, primary)], []
        skipped: dict[str, str] = {}
        log.info("Repeating %s under other choices.", primary.name)
        for name, plan in {**PLANS, **strategies}.items():
            with _or_skipped(name, skipped):
                for variant in plan(study, settings):
                    if variant.inputs is first.inputs:
                        sharing.append(variant)
                    else:  # At once, so that its series and features need not be kept
                        rows += _tested([variant], analysis, settings)
        with _or_skipped(formats.joined(dict.fromkeys(each.kind for each in sharing)), skipped):
            rows += _tested(sharing, analysis, settings) if sharing else []
        rows.sort(key=lambda own: list(Kind).index(own.at[0, "kind"]))
        return cls(pd.concat(rows, ignore_index=True), skipped)


@contextmanager
def _or_skipped(name: str, skipped: dict[str, str]) -> Iterator[None]:
    """A variant that cannot be done must not cost the primary analysis."""
    try:
        yield
    except InputError as error:
        skipped[str(name)] = str(error)
        log.info("There is no variant for %s. %s", name, error)


def _tested(
    variants: Sequence[Variant], analysis: Analysis, settings: GroupSettings
) -> list[pd.DataFrame]:
    """Variants of the same inputs are fitted in one call, so that the model can share its work."""
    primary = analysis.evaluations[0]
    inputs = variants[0].inputs
    target = variants[0].target or primary.target
    together = [each for each in variants if not _needs_own_inputs(each, primary)]
    splits = [fold.split(target, explain=False) for each in together for fold in each.folds]
    fits = iter(primary.model.fit_many(inputs, splits) if splits else ())
    rows = []
    for variant in variants:
        if variant in together:
            own = list(islice(fits, len(variant.folds)))
        else:
            own = [_fit_without_the_rest(fold, analysis, settings) for fold in variant.folds]
        evaluation = Evaluation(primary.name, primary.model, variant.folds, own, target)
        if analysis.study.adaptation and variant.kind is not Kind.SITES:  # Which mixes them
            evaluation = analysis.study.adaptation.of_folds(evaluation, inputs.groups)
        rows.append(_rows(variant, evaluation, primary))
    return rows


def _needs_own_inputs(variant: Variant, primary: Evaluation) -> bool:
    """A transductive model learns from everyone in its inputs, even if no fold has them."""
    return primary.model.transductive and variant.kind is Kind.LEARNING_CURVE


def _fit_without_the_rest(fold: Fold, analysis: Analysis, settings: GroupSettings) -> Fit:
    """Fit on the inputs of the fold's people alone. Everyone else's score is NaN."""
    sample = analysis.study.sample
    rows = np.union1d(fold.train, fold.test)
    own = fold.among(np.searchsorted(rows, fold.train), np.searchsorted(rows, fold.test))
    split = own.split(sample.target[rows], explain=False)
    (fit,) = analysis.evaluations[0].model.fit_many(inputs_among(sample, rows, settings), [split])
    scores = np.full((len(sample.target), *fit.scores.shape[1:]), np.nan)
    scores[rows] = fit.scores
    return replace(fit, scores=scores)


def _estimates(variant: Variant, evaluation: Evaluation) -> dict[str, Estimate]:
    """Over the folds. A single fold is a fixed model on new people, so they give the interval."""
    people = np.unique(evaluation.tested)
    target = evaluation.target[people]
    if len(variant.folds) > 1:
        return summarise(evaluation.by_fold, variant.folds, target)
    return influence.estimates(
        evaluation.fits[0].scores[people], target, variant.inputs.groups[people]
    )


def _rows(variant: Variant, evaluation: Evaluation, primary: Evaluation) -> pd.DataFrame:
    folds = variant.folds
    people = np.unique(evaluation.tested)
    paired = evaluation is not primary and np.array_equal(evaluation.tested, primary.tested)
    rows = []
    for metric, found in _estimates(variant, evaluation).items():
        change = Estimate()
        if paired:
            change = estimate(evaluation.by_fold[metric] - primary.by_fold[metric], primary.folds)
        figures = found.mean, found.low, found.high, change.mean, change.low, change.high
        rows.append((variant.name, len(people), metric, *figures))
    columns = ["variant", "people", "metric", "mean", "ci_low", "ci_high"]
    return pd.DataFrame(rows, columns=[*columns, "change", "change_low", "change_high"]).assign(
        kind=str(variant.kind),
        trained_on=round(np.mean([len(fold.train) for fold in folds])),
        inference=evaluation.inference,
        note=variant.note,
    )
