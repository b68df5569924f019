"""How far site, scan and demographics predict an outcome, and whether a score knows more.

The outcome is regressed on those variables, with a smooth curve for each number and with their
interactions. Each part is shrunk by as much as its marginal likelihood asks for. The same parts are
taken out of a score, and what is left of the two is compared, as in Rao's score test.

Shrinking is what keeps the test unbiased. Holding a case out tips the training set of their site
towards the controls, so a plain comparison within small sites is biased against any model. A
residual under the fitted prior is uncorrelated with everybody else's outcome.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Number, Target

KNOTS = 7
STEPS = 40
LARGEST_STEP = 4  # In anyone's log odds
# A part's prior variance, in squared log odds or squared SDs of the outcome.
FIRST_PRIOR = 0.3
LEAST_PRIOR = 1e-3
MOST_PRIOR = 1e3
HYPERPRIOR = 0.3  # Of a parameter. It keeps many parts from fitting a few people by chance.
MOST_CROSSED = 30  # Categories of a variable that may each have their own slopes
# A design cannot tell when the variables leave under this share of the outcome's variance, or
# under half of it and no more than this many people's worth.
LEAST_OVERLAP = 0.1
FEWEST_COMPARABLE = 8
PEOPLE_PER_LEVEL = 4  # With fewer, levels are nearly ids, and each is of one class by chance
LEAST_WITHIN = 0.01  # Of a number's variance, that must lie within the diagnoses
PILE_UP = 0.2  # A value that this share of people have, such as a dose of 0, is a category too
# Effective parameters, for a curve or an interaction to enter the tests of connections
SUPPORTED = 0.85
# Two people in different folds each train the other's model, so every pair counts twice.
CROSS_VALIDATION_INFLATION = 2


@dataclass(frozen=True)
class Adjusted:
    """A score's performance among people who are alike."""

    performance: float = np.nan  # The target's headline metric
    p: float = np.nan  # One-sided


@dataclass(frozen=True, eq=False)
class Confounds:
    """The one set of a study's confounds."""

    target: Target
    table: pd.DataFrame  # (subject, variable). A variable may have several columns of one name.
    groups: Array  # (subject,): those with one value are not independent
    diagnoses: tuple[str, ...] = ()  # The variables that a number is judged within
    batch: pd.Series | None = None  # Permutations exchange labels within its values
    reasons: pd.DataFrame = field(default_factory=pd.DataFrame)  # confounds.tsv

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.table.columns)))

    @cached_property
    def _regressions(self) -> list["_Regression"]:
        return _regress(self.target, self.table)

    @cached_property
    def culprits(self) -> list[str]:
        """The variables that leave no way to tell. Empty if people can be compared."""
        dividing = [
            str(name) for name, column in self.table.items() if divides(column, self.target)
        ]
        if dividing:
            return list(dict.fromkeys(dividing))
        # A symptom score varies far less within diagnoses than between, and can still be tested.
        within = self._overlap(list(self.diagnoses)) if self.diagnoses else 1.0
        if within < LEAST_WITHIN:
            return list(self.diagnoses)
        overlap = min(each.overlap for each in self._regressions) / within
        few = overlap < 0.5 and overlap * len(self.target) <= FEWEST_COMPARABLE
        if overlap >= LEAST_OVERLAP and not few:
            return []
        others = [name for name in self.names if name not in self.diagnoses]
        alone = {name: self._overlap([*self.diagnoses, name]) / within for name in others}
        ranked = sorted(alone, key=alone.__getitem__)
        # If none does it alone, it takes at least two together.
        return [name for name in ranked if alone[name] < 0.5] or ranked[:2]

    def _overlap(self, names: list[str]) -> float:
        return min(each.overlap for each in _regress(self.target, self.table[names]))

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """(subject, column): the same confounds, for a linear model that shrinks nothing.

        Every variable is there. So are the curves and interactions that the outcome follows, best
        supported first, up to a column for every two people. Leaving out the others biases no test.
        """
        parts = _parts(self.table)
        fits = [_Regression.fit(each, parts, binary=False) for each in self.target.columns.T]
        support = np.max([each.parameters for each in fits], axis=0)
        plain = sum(_width(column) for _, column in self.table.items())
        room = len(self.table) // 2 - plain
        columns = [self.table]
        for number in np.argsort(-support, kind="stable"):
            part = parts[number]
            if not part.main_effect and support[number] >= SUPPORTED and part.width <= room:
                columns.append(pd.DataFrame(part.columns, self.table.index))
                room -= part.width
        return pd.concat(columns, axis=1)

    def performance(self, scores: Array, subjects: Array) -> float:
        """The headline metric of some subjects' scores, among those of them who are alike."""
        if np.isnan(self.target[subjects].performance(scores)):
            return np.nan
        columns = scores.reshape(len(subjects), -1).T
        pairs = zip(self._regressions, columns, strict=True)
        return float(np.nanmean([each.performance_among(score, subjects) for each, score in pairs]))

    def test(self, scores: Array, inflation: float = CROSS_VALIDATION_INFLATION) -> Adjusted:
        """Whether held-out scores go with the target among people who are alike."""
        ranks = stats.rankdata(scores.reshape(len(scores), -1), axis=0)
        if not np.ptp(ranks, axis=0).all():
            return Adjusted(self.target.chance_level, 1.0)
        expected = 0.0
        shares = np.zeros(len(ranks))
        performances = []
        for regression, score in zip(self._regressions, stats.zscore(ranks).T, strict=True):
            own = regression.apart(score)
            expected += regression.weights @ own**2
            shares += own * regression.residuals
            performances.append(regression.performance(score))
        if len(performances) > 1:  # Being in one group is not being in the others
            expected *= len(performances) / (len(performances) - 1)
        # Relatives and unequal variances show in the observed spread; small samples hide in it.
        observed = np.square(np.bincount(self.groups, shares)).sum()
        z = shares.sum() / np.sqrt(inflation * max(expected, observed))
        return Adjusted(float(np.mean(performances)), float(stats.norm.sf(z)))


def divides(values: pd.Series, target: Target) -> bool:
    """Whether a variable's values, or who has one, mark out a group exactly or are the number."""
    known = values.notna().to_numpy()
    numeric = pd.api.types.is_numeric_dtype(values)
    if not isinstance(target, Groups):
        varies = numeric and known.sum() > 4 and values.nunique() > 1
        ranks = stats.rankdata([values[known], target.values[known]], axis=1) if varies else None
        return ranks is not None and bool(np.array_equal(ranks[0], ranks[1]))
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
    ranges = ranges.sort_values("min")
    return len(ranges) > 1 and (ranges["min"].to_numpy()[1:] >= ranges["max"].to_numpy()[:-1]).all()


@dataclass(frozen=True, eq=False)
class _Part:
    """Regressors that share one prior variance."""

    columns: Array  # (subject, column)
    main_effect: bool = False  # A plain linear model of the variables has it too

    @property
    def width(self) -> int:
        return self.columns.shape[1]


@dataclass(frozen=True, eq=False)
class _Regression:
    """One column of the target on the variables: logistic for a group, linear for a number."""

    outcome: Array
    binary: bool
    design: Array  # (subject, column)
    penalties: Array  # (column,)
    weights: Array  # (subject,): the log-likelihood's curvature
    residuals: Array  # (subject,): its slope
    overlap: float  # The share of the outcome's variance that is left among people who are alike
    parameters: Array  # (part,): each one's effective number of them

    @classmethod
    def fit(cls, outcome: Array, parts: list[_Part], binary: bool) -> Self:
        design = np.column_stack([np.ones(len(outcome)), *(part.columns for part in parts)])
        owner = np.repeat(np.arange(len(parts) + 1), [1, *(part.width for part in parts)])
        outcome = outcome if binary else stats.zscore(outcome)
        slopes = np.zeros(len(owner))
        priors = np.full(len(parts) + 1, FIRST_PRIOR)
        noise = 1.0
        for _ in range(STEPS):
            priors[0] = MOST_PRIOR  # The intercept's
            penalties = 1 / priors[owner]
            fitted = expit(design @ slopes) if binary else design @ slopes
            variances = fitted * (1 - fitted) if binary else np.full(len(outcome), noise)
            weights = variances / noise**2
            residuals = (outcome - fitted) / noise
            inverse = np.linalg.inv(design.T * weights @ design + np.diag(penalties))
            step = inverse @ (design.T @ residuals - penalties * slopes)
            slopes = slopes + step / max(1, np.abs(design @ step).max() / LARGEST_STEP)
            # MacKay's update, from how many parameters the data settle in each part.
            settled = np.bincount(owner, 1 - penalties * inverse.diagonal())
            priors = np.bincount(owner, slopes**2) / (settled + HYPERPRIOR)
            priors = priors.clip(LEAST_PRIOR, MOST_PRIOR)
            if not binary:
                squares = np.square(outcome - design @ slopes).sum()
                noise = max(squares / max(len(outcome) - settled.sum(), 1), LEAST_PRIOR)
        overlap = float(variances.mean() / outcome.var())
        return cls(outcome, binary, design, penalties, weights, residuals, overlap, settled[1:])

    def apart(self, score: Array) -> Array:
        """What the variables leave of a score."""
        curvature = self.design.T * self.weights @ self.design + np.diag(self.penalties)
        slopes = np.linalg.solve(curvature, self.design.T @ (self.weights * score))
        return score - self.design @ slopes

    def performance(self, score: Array) -> float:
        """The partial correlation; for a group, the AUC under weights that balance the variables.

        Each person weighs as much as the chance that someone like them is in the other group.
        """
        if self.binary:
            return roc_auc_score(self.outcome, score, sample_weight=np.abs(self.residuals))
        return np.corrcoef(self.apart(score), self.residuals)[0, 1]

    def performance_among(self, score: Array, subjects: Array) -> float:
        """The same for a fold. Too few to regress on, it takes the semipartial correlation."""
        outcome = self.outcome[subjects]
        residuals = self.residuals[subjects]
        if not np.ptp(outcome):
            return np.nan
        if self.binary:
            return roc_auc_score(outcome, score, sample_weight=np.abs(residuals))
        return Number(residuals).performance(score)


def _regress(target: Target, table: pd.DataFrame) -> list[_Regression]:
    parts = _parts(table)
    binary = isinstance(target, Groups)
    regressions = [_Regression.fit(each, parts, binary) for each in target.columns.T]
    if len(regressions) == 1:
        return regressions
    # A group can lie between two others, on a scale that only their regressions have found.
    # Unrounded, the last bit of equal fitted values would give each person's outcome away.
    scales = [stats.rankdata((each.outcome - each.residuals).round(9)) for each in regressions]
    parts += _scaled([_Part(linear_spline(scale)) for scale in scales])
    return [_Regression.fit(each, parts, binary) for each in target.columns.T]


def _parts(table: pd.DataFrame) -> list[_Part]:
    """Each variable's main effect, each number's curve, and the interactions."""
    parts = []
    lines = []
    factors = []
    for _, column in table.items():
        if column.nunique(dropna=False) < 2:
            continue
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            values = column.to_numpy(float)
            line = np.nan_to_num(values - np.nanmean(values))[:, None]
            lines.append(line)
            parts.append(_Part(line, main_effect=True))
            parts.append(_Part(linear_spline(values)))
            parts.append(_Part(np.isnan(values)[:, None], main_effect=True))
            commonest = values == column.mode().iloc[0]
            if commonest.mean() >= PILE_UP:
                parts.append(_Part(commonest[:, None]))
            continue
        members = pd.get_dummies(column.factorize()[0]).to_numpy(float)
        parts.append(_Part(members, main_effect=True))
        if members.shape[1] == 2:
            lines.append(members[:, :1] - members[:, 0].mean())
        elif members.shape[1] <= MOST_CROSSED:
            factors.append(members)
    parts += [_Part(members * line) for members in factors for line in lines]
    parts += [_Part(one * other) for one, other in combinations(lines, 2)]
    return _scaled(parts)


def _width(column: pd.Series) -> int:
    """The degrees of freedom of a variable's main effect."""
    return 1 if pd.api.types.is_numeric_dtype(column) else column.nunique(dropna=False) - 1


def linear_spline(values: Array) -> Array:
    """A basis of the curves that are straight between the values' quantiles."""
    knots = np.unique(np.nanquantile(values, np.linspace(0, 1, KNOTS)))
    return np.nan_to_num([np.interp(values, knots, heights) for heights in np.eye(len(knots))]).T


def _scaled(parts: list[_Part]) -> list[_Part]:
    """Centred, and with a total variance of 1. Parts that do not vary are dropped."""
    scaled = []
    for part in parts:
        size = np.sqrt(part.columns.var(axis=0).sum())
        if size > 1e-9:
            scaled.append(
                _Part((part.columns - part.columns.mean(axis=0)) / size, part.main_effect)
            )
    return scaled
