"""The baselines: any scikit-learn estimator, CPM, and demographics alone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.linear_model import LogisticRegression, RidgeCV

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Link, Number, SeveralGroups, Target, TwoGroups, correlate
from bids_ecgcn.models.adjustment import (
    AT_BASELINE,
    BETWEEN_VISITS,
    CHANGES,
    MIN_MEMBERS,
)
from bids_ecgcn.models.base import Fit, Inputs, Model, Split
from bids_ecgcn.models.features import (
    Constant,
    FeatureModel,
    Features,
    Learnt,
    Rule,
    nothing_selected,
)
from bids_ecgcn.models.linear import LinearRule
from bids_ecgcn.models.selection import LassoSelection, OnSelection
from bids_ecgcn.settings.model import DEMOGRAPHICS

P_THRESHOLD = 0.01

# The phenotypes that describe the scans. The demographics baseline takes them too.
ACQUISITION = (
    *("repetition_time", "volumes", "runs", "missing_regions"),
    *("protocol", "preprocessing", "scanner"),
    *(*CHANGES.values(), BETWEEN_VISITS),
)
NOTHING_KNOWN = "Nothing but the imaging is known or varies, so everyone got the training mean."


@dataclass(frozen=True, eq=False)
class EstimatorRule:
    """The scores of a fitted estimator. One that has no probabilities needs a `link`."""

    estimator: BaseEstimator
    columns: Array | None = None
    link: Link | None = None

    def __call__(self, values: Array) -> Array:
        values = values if self.columns is None else values[:, self.columns]
        if self.link:
            return self.link(decisions_of(self.estimator, values))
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
        return targets_of(self.estimator)

    @property
    def explains(self) -> None:
        return None

    @property
    def methods(self) -> str:
        name = " ".join(repr(self.estimator).split())
        return f"scikit-learn's {name} was fitted to the centred features of each training set."

    def learn_one(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> Learnt:
        start = time.perf_counter()
        values = features.values[split.train]
        estimator = self._fitted(values[:, selection.columns], split.target.values, split.seed)
        link = None
        if is_classifier(estimator) and not hasattr(estimator, "predict_proba"):
            link = self._calibrated(estimator, values, selection, split)
        rule = EstimatorRule(estimator, selection.columns, link)
        seconds = time.perf_counter() - start
        return Fit(rule(features.values), selection.chosen, train_seconds=seconds), rule

    def _fitted(self, values: Array, truth: Array, seed: int) -> BaseEstimator:
        return seeded(self.estimator, seed).fit(values, truth)

    def _calibrated(
        self, estimator: BaseEstimator, values: Array, selection: LassoSelection, split: Split
    ) -> Link:
        target = split.target
        checks = []
        decisions = []
        for fit, check, columns in selection.inner:
            if len(columns):
                inner = self._fitted(values[np.ix_(fit, columns)], target.values[fit], split.seed)
                decisions.append(decisions_of(inner, values[np.ix_(check, columns)]))
                checks.append(check)
        if not checks:
            return target.calibrate(decisions_of(estimator, values[:, selection.columns]))
        return target[np.concat(checks)].calibrate(np.concat(decisions))


def targets_of(estimator: BaseEstimator) -> tuple[type[Target], ...]:
    return (TwoGroups, SeveralGroups) if is_classifier(estimator) else (Number,)


def seeded(estimator: BaseEstimator, seed: int) -> BaseEstimator:
    """An unfitted copy, with the fold's seed wherever the estimator was given none."""
    estimator = clone(estimator)
    for key, value in estimator.get_params().items():
        if key.endswith("random_state") and value is None:
            estimator.set_params(**{key: seed})
        elif key.endswith("decision_function_shape"):  # A column for each group, not each pair
            estimator.set_params(**{key: "ovr"})
    return estimator


def decisions_of(classifier: BaseEstimator, values: Array) -> Array:
    """(subject, column of the target)."""
    if hasattr(classifier, "decision_function"):
        return classifier.decision_function(values).reshape(len(values), -1)
    votes = (classifier.predict(values)[:, None] == classifier.classes_).astype(float)
    return votes[:, 1:] if votes.shape[1] == 2 else votes


@dataclass(frozen=True)
class Cpm(FeatureModel):
    """A regression on two sums: of the edges that rise with the outcome, and of those that fall."""

    measure: str | None = "pearson"

    part = "cpm"
    targets = (Number,)
    takes_features = False

    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        return [_learn(features, split) for split in splits]


def _learn(features: Features, split: Split) -> Learnt:
    values = features.values[split.train]
    outcome = split.target.values
    r = np.nan_to_num(correlate(values, outcome))
    columns = np.flatnonzero(np.abs(r) > _critical_r(len(outcome)))
    if not len(columns):
        return nothing_selected(len(features.values), split)
    networks: Array = np.column_stack([r[columns] > 0, r[columns] < 0]).astype(float)
    # The features are centred on these subjects, so the intercept is their mean.
    slopes = np.linalg.lstsq(values[:, columns] @ networks, outcome - outcome.mean())[0]
    link = Link("identity", 1.0, outcome.mean(keepdims=True))
    rule = LinearRule(columns, networks @ slopes[:, None], link)
    selection = LassoSelection(columns)
    fit = Fit(rule(features.values), selection.chosen)
    if split.explain:
        gradients = np.tile(rule.weights.T, (len(features.values), 1))
        fit = replace(fit, explanation=selection.explain(gradients, features, split))
    return fit, rule


def _critical_r(subjects: int) -> float:
    freedom = max(subjects - 2, 1)
    t = stats.t.isf(P_THRESHOLD / 2, freedom)
    return t / np.sqrt(freedom + t**2)


@dataclass(frozen=True)
class Demographics(Model):
    uses_imaging = adjusts = False

    @property
    def parts(self) -> tuple[str, ...]:
        return ("demographics",)

    @staticmethod
    def columns(inputs: Inputs) -> list[str]:
        """The graph's terms count too: a gain from them is no gain from imaging."""
        table = inputs.cohort.phenotypes
        names = dict.fromkeys([*DEMOGRAPHICS, *AT_BASELINE, *ACQUISITION, *inputs.terms])
        return [name for name in names if name in table and table[name].nunique(dropna=False) > 1]

    def fit(self, inputs: Inputs, split: Split) -> "FittedDemographics":
        names = self.columns(inputs)
        design = _design(inputs.cohort.phenotypes[names].iloc[split.train])
        mean = pd.Series(mean_of_present(design.to_numpy(float)), design.columns)
        centred = (design - mean).fillna(0)
        spread = centred.std(ddof=0).loc[lambda each: each > 1e-12]
        rule: Rule = Constant(split.target.guess(1))
        if len(spread):
            estimator: BaseEstimator = LogisticRegression(solver="newton-cholesky")
            if isinstance(split.target, Number):
                estimator = RidgeCV(np.logspace(-1, 4, 11))
            values = (centred[spread.index] / spread).to_numpy()
            rule = EstimatorRule(estimator.fit(values, split.target.values))
        return FittedDemographics(names, mean[spread.index], spread, rule)

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        fitted = [self.fit(inputs, split) for split in splits]
        return [
            Fit(each.predict(inputs), notes=() if len(each.mean) else (NOTHING_KNOWN,))
            for each in fitted
        ]


@dataclass(frozen=True, eq=False)
class FittedDemographics:
    names: list[str]
    mean: pd.Series  # By column of the design
    spread: pd.Series
    rule: Rule

    def predict(self, inputs: Inputs) -> Array:
        design = _design(inputs.cohort.phenotypes.reindex(columns=self.names))
        centred = (design.reindex(columns=self.mean.index, fill_value=0) - self.mean).fillna(0)
        return self.rule((centred / self.spread).to_numpy(float))

    def shareable(self, inputs: Inputs, target: Target) -> Self:
        """As plain weights, less the columns that set apart only a few of its training `inputs`."""
        if not isinstance(self.rule, EstimatorRule):
            return self
        design = _design(inputs.cohort.phenotypes[self.names])[self.mean.index]
        apart = design.count() - design.apply(lambda column: column.value_counts().max())
        kept = (apart >= MIN_MEMBERS).to_numpy()
        estimator = self.rule.estimator
        link = Link(target.curve, 1.0, np.atleast_1d(estimator.intercept_))
        rule = LinearRule(np.arange(kept.sum()), np.atleast_2d(estimator.coef_).T[kept], link)
        return replace(self, mean=self.mean[kept], spread=self.spread[kept], rule=rule)


def _design(known: pd.DataFrame) -> pd.DataFrame:
    """A graph can tell who lacks a value, so this model must be able to."""
    values = pd.get_dummies(known, prefix_sep="=") if known.shape[1] else known
    return pd.concat([values, known.isna().add_suffix(" missing")], axis=1).astype(float)
