"""Any scikit-learn estimator as a model of a measure's edges."""

import time
from dataclasses import dataclass, field

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.link import Link
from bids_ecgcn.core.target import Number, SeveralGroups, Target, TwoGroups
from bids_ecgcn.models.base import Fit, Split
from bids_ecgcn.models.features import Features, Learnt
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.selection import OnSelection, Selection


@dataclass(frozen=True, eq=False)
class EstimatorRule:
    """The scores of a fitted estimator. One that has no probabilities needs a `link`."""

    estimator: BaseEstimator
    columns: Array | None = None
    link: Link | None = None

    def __call__(self, values: Array) -> Array:
        values = values if self.columns is None else values[:, self.columns]
        if self.link:
            return self.link(_decisions(self.estimator, values))
        if not is_classifier(self.estimator):
            return np.ravel(self.estimator.predict(values)).astype(float)
        shares = self.estimator.predict_proba(values).astype(float)
        return shares[:, 1] if shares.shape[1] == 2 else shares


@dataclass(frozen=True)
class Scikit(OnSelection):
    """It gets centred features in their own units, and has no gradients to explain it by."""

    estimator: BaseEstimator = field(kw_only=True)

    part = "scikit-learn"

    @property
    def targets(self) -> tuple[type[Target], ...]:  # type: ignore[override]
        return (TwoGroups, SeveralGroups) if is_classifier(self.estimator) else (Number,)

    @property
    def explains(self) -> None:
        return None

    @property
    def methods(self) -> str:
        name = " ".join(repr(self.estimator).split())
        return f"scikit-learn's {name} was fitted to the centred features of each training set."

    def learn_one(
        self, inputs: Inputs, features: Features, selection: Selection, split: Split
    ) -> Learnt:
        start, values = time.perf_counter(), features.values[split.train]
        estimator = self._fitted(values[:, selection.columns], split.target.values, split.seed)
        link = None
        if is_classifier(estimator) and not hasattr(estimator, "predict_proba"):
            link = self._calibrated(estimator, values, selection, split)
        rule = EstimatorRule(estimator, selection.columns, link)
        seconds = time.perf_counter() - start
        return Fit(rule(features.values), selection.chosen, train_seconds=seconds), rule

    def _fitted(self, values: Array, truth: Array, seed: int) -> BaseEstimator:
        """The fold's seed stands in wherever the estimator was given none."""
        estimator = clone(self.estimator)
        for key, value in estimator.get_params().items():
            if key.endswith("random_state") and value is None:
                estimator.set_params(**{key: seed})
            elif key.endswith("decision_function_shape"):  # A column for each group, not each pair
                estimator.set_params(**{key: "ovr"})
        return estimator.fit(values, truth)

    def _calibrated(
        self, estimator: BaseEstimator, values: Array, selection: Selection, split: Split
    ) -> Link:
        target, checks, decisions = split.target, [], []
        for fit, check, columns in selection.inner:
            if len(columns):
                inner = self._fitted(values[np.ix_(fit, columns)], target.values[fit], split.seed)
                decisions.append(_decisions(inner, values[np.ix_(check, columns)]))
                checks.append(check)
        if not checks:
            return target.calibrate(_decisions(estimator, values[:, selection.columns]))
        return target[np.concat(checks)].calibrate(np.concat(decisions))


def _decisions(classifier: BaseEstimator, values: Array) -> Array:
    """(subject, column of the target)."""
    if hasattr(classifier, "decision_function"):
        return classifier.decision_function(values).reshape(len(values), -1)
    votes = (classifier.predict(values)[:, None] == classifier.classes_).astype(float)
    return votes[:, 1:] if votes.shape[1] == 2 else votes
