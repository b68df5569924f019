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
from bids_ecgcn.analyses.prediction.variants import PLANS, Kind, Plan, Variant
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import Estimate, estimate, summarise
from bids_ecgcn.models.base import Split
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
                        rows += _tested([variant], analysis)
        with _or_skipped(formats.joined(dict.fromkeys(each.kind for each in sharing)), skipped):
            rows += _tested(sharing, analysis) if sharing else []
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


def _tested(variants: Sequence[Variant], analysis: Analysis) -> list[pd.DataFrame]:
    """Variants of the same inputs are fitted in one call, so that the model can share its work."""
    primary, inputs, people = analysis.evaluations[0], variants[0].inputs, variants[0].rows
    target = primary.target if people is None else primary.target[people]
    splits = [_split(fold, each.kind, target, primary) for each in variants for fold in each.folds]
    fits, rows = iter(primary.model.fit_many(inputs, splits)), []
    for variant in variants:
        own = list(islice(fits, len(variant.folds)))
        evaluation = Evaluation(primary.name, primary.model, variant.folds, own, target)
        if analysis.study.adaptation and variant.kind is not Kind.SITES:  # Which mixes them
            evaluation = analysis.study.adaptation.of_folds(evaluation, inputs.groups)
        rows.append(_rows(variant, evaluation, primary))
    return rows


def _split(fold: Fold, kind: Kind, target: Target, primary: Evaluation) -> Split:
    split = fold.split(target, explain=False)
    if kind not in (Kind.MOTION, Kind.MATCHING, Kind.LEARNING_CURVE):
        return split
    place = fold.repeat, fold.number
    whole = next(each for each in primary.folds if (each.repeat, each.number) == place)
    return replace(split, part_of=whole.train)


def _rows(variant: Variant, evaluation: Evaluation, primary: Evaluation) -> pd.DataFrame:
    folds, people = variant.folds, np.unique(evaluation.tested)
    estimates = summarise(evaluation.by_fold, folds, evaluation.target[people])
    paired = evaluation is not primary and np.array_equal(evaluation.tested, primary.tested)
    rows = []
    for metric, found in estimates.items():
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
