"""Whether a model's scores go with the outcome among people who are alike in the confounds.

The null model regresses the outcome on the confounds: logistic for a group, linear for a number.
Its terms are each variable's main effect, a linear spline of each number, and the interactions of
pairs. Each term has a Gaussian prior of its own variance, found by MacKay's (1992) evidence updates
(empirical Bayes). A model's scores are then tested as one more regressor, by Rao's score test.

Shrinking is what keeps the test unbiased. Holding a case out tips the training set of their site
towards the controls, so a plain comparison within small sites is biased against any model. A
residual under the fitted prior is uncorrelated with everybody else's outcome.

Where the null model all but predicts the outcome, groups do not overlap and no test is possible.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Number, Target
from bids_ecgcn.evaluation.metrics import (
    CROSS_VALIDATION_INFLATION,
    sandwich_variance,
    weighted_auc,
)

KNOTS = 7
STEPS = 40
LARGEST_STEP = 4  # In anyone's log odds
# A term's prior variance, in squared log odds or squared SDs of the outcome.
FIRST_PRIOR = 0.3
LEAST_PRIOR = 1e-3
MOST_PRIOR = 1e3
# Added to a term's effective number of parameters in the update of its prior. It keeps many terms
# from fitting a few people by chance.
HYPERPRIOR = 0.3
MOST_CROSSED = 30  # Categories of a variable that may each have their own slopes
# No test is possible when the variables leave under this share of the outcome's variance, or
# under half of it and no more than this many people's worth.
LEAST_OVERLAP = 0.1
FEWEST_COMPARABLE = 8
PEOPLE_PER_LEVEL = 4  # With fewer, levels are nearly ids, and each is of one class by chance
LEAST_WITHIN = 0.01  # Of a number's variance, that must lie within the diagnoses
PILE_UP = 0.2  # A value that this share of people have, such as a dose of 0, is a category too
# Effective parameters, for a curve or an interaction to enter the tests of connections
SUPPORTED = 0.85
PEOPLE_PER_COLUMN = 6  # Of those tests, for a curve to enter whole


@dataclass(frozen=True)
class Adjusted:
    """The score test's result: how a model does among people who are alike in the confounds."""

    performance: float = np.nan  # The target's headline metric
    p: float = np.nan  # One-sided


@dataclass(frozen=True, eq=False)
class Confounds:
    """The one set of a study's confounds."""

    target: Target
    table: pd.DataFrame  # (subject, variable). A variable may have several columns of one name.
    groups: Array  # (subject,): those with one value are not independent
    diagnoses: tuple[str, ...] = ()  # The variables that a number is judged within
    people_checked: bool = False  # Whether any describes the people, and not the acquisition
    batch: pd.Series | None = None  # Permutations exchange labels within its values
    reasons: pd.DataFrame = field(default_factory=pd.DataFrame)  # confounds.tsv

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.table.columns)))

    @cached_property
    def _null_models(self) -> list["_NullModel"]:
        return _fit_null_models(self.target, self.table)

    @cached_property
    def culprits(self) -> list[str]:
        """The variables that leave too little overlap for a test. Empty if there is enough."""
        dividing = [
            str(name) for name, column in self.table.items() if divides(column, self.target)
        ]
        if dividing:
            return list(dict.fromkeys(dividing))
        # A symptom score varies far less within diagnoses than between, and can still be tested.
        within = self._overlap(list(self.diagnoses)) if self.diagnoses else 1.0
        if within < LEAST_WITHIN:
            return list(self.diagnoses)
        overlap = min(each.overlap for each in self._null_models) / within
        few = overlap < 0.5 and overlap * len(self.target) <= FEWEST_COMPARABLE
        if overlap >= LEAST_OVERLAP and not few:
            return []
        others = [name for name in self.names if name not in self.diagnoses]
        alone = {name: self._overlap([*self.diagnoses, name]) / within for name in others}
        ranked = sorted(alone, key=alone.__getitem__)
        # If none does it alone, it takes at least two together.
        return [name for name in ranked if alone[name] < 0.5] or ranked[:2]

    def _overlap(self, names: list[str]) -> float:
        """The share of the outcome's variance that these variables alone leave."""
        return min(each.overlap for each in _fit_null_models(self.target, self.table[names]))

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """(subject, column): the same confounds, for a linear model that shrinks nothing.

        Every variable is there. So are the curves and interactions that the outcome follows, best
        supported first. Leaving out the others biases no test. In a small study chance supports
        many, and their columns would use up its power. So a term for which there are too few people
        enters as one column: its fitted values, as a propensity score would.
        """
        terms = _terms(self.table)
        fits = [_NullModel.fit(each, terms, binary=False) for each in self.target.columns.T]
        support = np.max([each.parameters for each in fits], axis=0)
        width = sum(_width(column) for _, column in self.table.items())
        people = len(self.table)
        columns = [self.table]
        for number in np.argsort(-support, kind="stable"):
            if terms[number].main_effect or support[number] < SUPPORTED:
                continue
            added = terms[number].columns
            if width + added.shape[1] > people / PEOPLE_PER_COLUMN:
                added = max(fits, key=lambda each: each.parameters[number]).by_term[number, :, None]
            if width + added.shape[1] <= people // 2:
                columns.append(pd.DataFrame(added, self.table.index))
                width += added.shape[1]
        return pd.concat(columns, axis=1)

    def performance(self, scores: Array, subjects: Array) -> float:
        """The headline metric of one fold's scores of `subjects`, adjusted for the confounds."""
        if np.isnan(self.target[subjects].performance(scores)):
            return np.nan
        columns = scores.reshape(len(subjects), -1).T
        pairs = zip(self._null_models, columns, strict=True)
        return float(np.nanmean([model.fold_performance(own, subjects) for model, own in pairs]))

    def test(self, scores: Array, inflation: float = CROSS_VALIDATION_INFLATION) -> Adjusted:
        """Rao's score test of everyone's held-out scores, which enter by their ranks.

        The statistic is the sum of the products of the residuals of scores and outcome, over people
        and over the target's columns. `inflation` multiplies its variance.
        """
        ranks = stats.rankdata(scores.reshape(len(scores), -1), axis=0)
        if not np.ptp(ranks, axis=0).all():
            return Adjusted(self.target.chance_level, 1.0)
        model_variance = 0.0
        products = np.zeros(len(ranks))
        by_column = []
        for model, score in zip(self._null_models, stats.zscore(ranks).T, strict=True):
            residuals = model.residualise(score)
            model_variance += model.weights @ residuals**2
            products += residuals * model.residuals
            by_column.append(model.performance(score))
        if len(by_column) > 1:  # Being in one group is not being in the others
            model_variance *= len(by_column) / (len(by_column) - 1)
        # The sandwich allows for relatives and unequal variances, but is too low in small samples.
        variance = max(model_variance, sandwich_variance(products, self.groups))
        z = products.sum() / np.sqrt(inflation * variance)
        return Adjusted(float(np.mean(by_column)), float(stats.norm.sf(z)))


def divides(values: pd.Series, target: Target) -> bool:
    """Complete separation: whether a variable's values, or its gaps, mark out a group exactly.

    For a number, it is whether the variable puts people in the very same order.
    """
    known = values.notna().to_numpy()
    numeric = pd.api.types.is_numeric_dtype(values)
    if not isinstance(target, Groups):
        if not numeric or known.sum() <= 4 or values.nunique() < 2:
            return False
        return np.array_equal(stats.rankdata(values[known]), stats.rankdata(target.values[known]))
    few_levels = values.nunique() <= max(2, known.sum() / PEOPLE_PER_LEVEL)
    for member in target.columns.T.astype(bool):
        if (known == member).all() or (known != member).all():
            return True
        inside = values[known & member]
        outside = values[known & ~member]
        # A variable that few people have can divide those by chance.
        if inside.empty or outside.empty or known.mean() < 0.5:
            continue
        if numeric and (inside.min() > outside.max() or inside.max() < outside.min()):
            return True
        if few_levels and not inside.isin(outside).any():
            return True
    return False


def are_bands(values: pd.Series, target: Target) -> bool:
    """Whether categories only cut a number into ranges, as mild, moderate and severe do."""
    ranges = pd.Series(target.values, values.index).groupby(values).agg(["min", "max"])
    lows, highs = ranges.sort_values("min").to_numpy().T
    return len(lows) > 1 and (lows[1:] >= highs[:-1]).all()


@dataclass(frozen=True, eq=False)
class _Term:
    """Regressors that share one prior variance."""

    columns: Array  # (subject, column)
    main_effect: bool = False  # A plain linear model of the variables has it too

    @property
    def width(self) -> int:
        return self.columns.shape[1]


@dataclass(frozen=True, eq=False)
class _NullModel:
    """One column of the target on the variables: logistic for a group, linear for a number."""

    outcome: Array
    binary: bool
    design: Array  # (subject, column)
    penalties: Array  # (column,): the prior precisions
    weights: Array  # (subject,): the working weights, or minus the log-likelihood's 2nd derivative
    residuals: Array  # (subject,): the log-likelihood's gradient by the linear predictor
    overlap: float  # The share of the outcome's variance that is left among people who are alike
    parameters: Array  # (term,): each one's effective number of parameters
    by_term: Array  # (term, subject): each one's part of the linear predictor

    @classmethod
    def fit(cls, outcome: Array, terms: list[_Term], binary: bool) -> Self:
        """Alternate a Newton step on the coefficients with MacKay's update of the priors."""
        design = np.column_stack([np.ones(len(outcome)), *(term.columns for term in terms)])
        term_of_column = np.repeat(np.arange(len(terms) + 1), [1, *(term.width for term in terms)])
        outcome = outcome if binary else stats.zscore(outcome)
        coefficients = np.zeros(len(term_of_column))
        priors = np.full(len(terms) + 1, FIRST_PRIOR)
        noise = 1.0
        for _ in range(STEPS):
            priors[0] = MOST_PRIOR  # The intercept's
            penalties = 1 / priors[term_of_column]
            fitted = expit(design @ coefficients) if binary else design @ coefficients
            variances = fitted * (1 - fitted) if binary else np.full(len(outcome), noise)
            weights = variances / noise**2
            residuals = (outcome - fitted) / noise
            covariance = np.linalg.inv(design.T * weights @ design + np.diag(penalties))
            step = covariance @ (design.T @ residuals - penalties * coefficients)
            coefficients = coefficients + step / max(1, np.abs(design @ step).max() / LARGEST_STEP)
            # A term's prior variance is its squared coefficients for each effective parameter.
            effective = np.bincount(term_of_column, 1 - penalties * covariance.diagonal())
            priors = np.bincount(term_of_column, coefficients**2) / (effective + HYPERPRIOR)
            priors = priors.clip(LEAST_PRIOR, MOST_PRIOR)
            if not binary:
                squares = np.square(outcome - design @ coefficients).sum()
                noise = max(squares / max(len(outcome) - effective.sum(), 1), LEAST_PRIOR)
        overlap = float(variances.mean() / outcome.var())
        by_term = np.eye(len(priors))[1:, term_of_column] @ (design * coefficients).T
        fit = weights, residuals, overlap, effective[1:], by_term
        return cls(outcome, binary, design, penalties, *fit)

    def residualise(self, score: Array) -> Array:
        """The residuals of a (subject,) score, under the same weights and penalties."""
        hessian = self.design.T * self.weights @ self.design + np.diag(self.penalties)
        coefficients = np.linalg.solve(hessian, self.design.T @ (self.weights * score))
        return score - self.design @ coefficients

    def performance(self, score: Array) -> float:
        """The partial correlation; for a group, the AUC under weights that balance the variables.

        These are overlap weights (Li et al. 2018): each person weighs as much as the chance that
        someone like them is in the other group.
        """
        if self.binary:
            return weighted_auc(self.outcome, score, np.abs(self.residuals))
        return np.corrcoef(self.residualise(score), self.residuals)[0, 1]

    def fold_performance(self, score: Array, subjects: Array) -> float:
        """A fold has too few people to regress on, so a number gets the semipartial correlation."""
        outcome = self.outcome[subjects]
        residuals = self.residuals[subjects]
        if not np.ptp(outcome):
            return np.nan
        if self.binary:
            return weighted_auc(outcome, score, np.abs(residuals))
        return Number(residuals).performance(score)


def _fit_null_models(target: Target, table: pd.DataFrame) -> list[_NullModel]:
    """One for each column of the target."""
    terms = _terms(table)
    binary = isinstance(target, Groups)
    models = [_NullModel.fit(each, terms, binary) for each in target.columns.T]
    if len(models) == 1:
        return models
    # A group can lie between two others, on a scale that only their regressions have found.
    # Unrounded, the last bit of equal fitted values would give each person's outcome away.
    scales = [stats.rankdata((each.outcome - each.residuals).round(9)) for each in models]
    terms += _scaled([_Term(_linear_spline(scale)) for scale in scales])
    return [_NullModel.fit(each, terms, binary) for each in target.columns.T]


def _terms(table: pd.DataFrame) -> list[_Term]:
    """Each variable's main effect, each number's curve, and the interactions."""
    terms = []
    lines = []  # (subject, 1): centred numbers, and variables of two values
    factors = []  # (subject, category): the indicators of other variables
    for _, column in table.items():
        if column.nunique(dropna=False) < 2:
            continue
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            values = column.to_numpy(float)
            line = np.nan_to_num(values - np.nanmean(values))[:, None]
            lines.append(line)
            terms.append(_Term(line, main_effect=True))
            terms.append(_Term(_linear_spline(values)))
            terms.append(_Term(np.isnan(values)[:, None], main_effect=True))
            commonest = values == column.mode().iloc[0]
            if commonest.mean() >= PILE_UP:
                terms.append(_Term(commonest[:, None]))
            continue
        members = pd.get_dummies(column.factorize()[0]).to_numpy(float)
        terms.append(_Term(members, main_effect=True))
        if members.shape[1] == 2:
            lines.append(members[:, :1] - members[:, 0].mean())
        elif members.shape[1] <= MOST_CROSSED:
            factors.append(members)
    terms += [_Term(members * line) for members in factors for line in lines]
    terms += [_Term(one * other) for one, other in combinations(lines, 2)]
    return _scaled(terms)


def _width(column: pd.Series) -> int:
    """The degrees of freedom of a variable's main effect."""
    return 1 if pd.api.types.is_numeric_dtype(column) else column.nunique(dropna=False) - 1


def _linear_spline(values: Array) -> Array:
    """(subject, knot): B-splines of degree 1, with knots at quantiles. NaN gets zeros."""
    knots = np.unique(np.nanquantile(values, np.linspace(0, 1, KNOTS)))
    return np.nan_to_num([np.interp(values, knots, heights) for heights in np.eye(len(knots))]).T


def _scaled(terms: list[_Term]) -> list[_Term]:
    """Centred, and with a total variance of 1. Parts that do not vary are dropped."""
    scaled = []
    for term in terms:
        size = np.sqrt(term.columns.var(axis=0).sum())
        if size > 1e-9:
            centred = term.columns - term.columns.mean(axis=0)
            scaled.append(_Term(centred / size, term.main_effect))
    return scaled
