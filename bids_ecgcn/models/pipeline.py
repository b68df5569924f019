"""A user's own scikit-learn pipeline that reads series, such as one that starts with nilearn's."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing, get_tags

from bids_ecgcn.connectivity.series import valid
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Link, Target
from bids_ecgcn.models.base import Fit, Inputs, Model, Split, map_training_sets
from bids_ecgcn.models.baselines import EstimatorRule, decisions_of, seeded, targets_of
from bids_ecgcn.models.selection import inner_folds

PEOPLE_TRIED = 4


@dataclass(frozen=True)
class SeriesPipeline(Model):
    """Every step is fitted again on each training set. It gets the first atlas's series."""

    estimator: BaseEstimator

    adjusts = False
    reads_series = True

    @property
    def targets(self) -> tuple[type[Target], ...]:  # type: ignore[override]
        return targets_of(self.estimator)

    @property
    def parts(self) -> tuple[str, ...]:
        return ("pipeline",)

    @property
    def methods(self) -> str:
        name = " ".join(repr(self.estimator).split())
        return f"{name} was fitted to the series of each training set."

    def fit(self, inputs: Inputs, split: Split) -> "FittedPipeline":
        first, rest = _first_and_rest(seeded(self.estimator, split.seed))
        series = _series_for(first, inputs, split.train)
        values = first.fit_transform(series, split.target.values)
        link = None
        if is_classifier(rest) and not hasattr(rest, "predict_proba"):
            link = _calibrated(rest, values, inputs, split)
        return FittedPipeline(
            first, EstimatorRule(rest.fit(values, split.target.values), link=link)
        )

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        def held_out(split: Split) -> Fit:
            start = time.perf_counter()
            fitted = self.fit(inputs, split)
            seconds = time.perf_counter() - start
            rows = split.held_out(len(inputs))
            scores = split.target.guess(len(inputs))
            scores[rows] = fitted.scores(inputs, rows)
            return Fit(scores, train_seconds=seconds)

        return map_training_sets(inputs, splits, lambda own: list(map(held_out, own)), "Fitting")


@dataclass(frozen=True, eq=False)
class FittedPipeline:
    first: Any  # From series to whatever the rest reads
    rest: EstimatorRule

    def predict(self, inputs: Inputs) -> Array:
        return self.scores(inputs, np.arange(len(inputs)))

    def scores(self, inputs: Inputs, rows: Array) -> Array:
        return self.rest(self.first.transform(_series_for(self.first, inputs, rows)))


def reads_series(estimator: BaseEstimator, series: Sequence[Array]) -> bool:
    """Whether it starts from series, and not from a table of features.

    Few estimators declare that. So the first step is tried on a few people, with made-up labels: it
    reads series if it turns each into a row of features, or into a matrix of regions.
    """
    first = _first_step(estimator)
    if _takes_gaps(first):
        return True
    if not hasattr(first, "transform"):
        return False
    some = list(map(without_gaps, series[:PEOPLE_TRIED]))
    regions = some[0].shape[1]
    with warnings.catch_warnings(action="ignore"):
        try:
            shape = np.shape(clone(first).fit_transform(some, np.arange(len(some)) % 2))
        except Exception:  # Whatever a step raises for input that it does not take
            return False
    return shape[:1] == (len(some),) and (len(shape) == 2 or shape[1:] == (regions, regions))


def without_gaps(series: Array) -> Array:
    """A copy with the complete volumes alone, and with zeros for a missing region."""
    return np.nan_to_num(series[valid(series)[0]])


def _first_step(estimator: Any) -> Any:
    """Also of a pipeline inside another, or inside a grid search."""
    if isinstance(estimator, Pipeline):
        return _first_step(estimator[0])
    inner = getattr(estimator, "estimator", None)
    return _first_step(inner) if isinstance(inner, Pipeline) else estimator


def _takes_gaps(step: Any) -> bool:
    """Whether it declares that it reads series with NaN, as `Connectivity` does."""
    tags = get_tags(step).input_tags if hasattr(step, "__sklearn_tags__") else None
    return bool(tags and tags.three_d_array and tags.allow_nan)


def _first_and_rest(estimator: BaseEstimator) -> tuple[Any, BaseEstimator]:
    if isinstance(estimator, Pipeline) and len(estimator) > 1:
        return estimator[0], estimator[1:]
    return FunctionTransformer(), estimator


def _series_for(first: Any, inputs: Inputs, rows: Array) -> list[Array]:
    atlas = inputs.cohort.atlases[0]
    series = atlas.as_given or atlas.series
    prepared = np.copy if _takes_gaps(_first_step(first)) else without_gaps
    return [prepared(series[row]) for row in rows]


def _calibrated(rest: BaseEstimator, values: Any, inputs: Inputs, split: Split) -> Link:
    """Probabilities from the decisions in inner folds. The first step is not fitted again."""
    target = split.target
    everyone = np.arange(len(target))
    folds = inner_folds(inputs, split) or [(everyone, everyone)]
    decisions = []
    for fit, check in folds:
        inner = clone(rest).fit(_safe_indexing(values, fit), target.values[fit])
        decisions.append(decisions_of(inner, _safe_indexing(values, check)))
    return target[np.concat([check for _, check in folds])].calibrate(np.concat(decisions))
