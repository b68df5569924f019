"""What is predicted (two groups, several groups or a number), and how predictions are judged.

A `Target` holds some people's outcomes, and owns all that depends on their kind: the coding for a
linear model, the strata of folds, the metrics and the effect sizes.

A model's raw outputs are its decisions, (subject, column of the target). A `Link` calibrates them
into scores, which are probabilities for groups (Platt 1999) and predictions for a number.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import THRESHOLD, Array

Curve = Literal["logistic", "softmax", "identity"]
MIN_SLOPE = 0.01  # For each SD of the decisions
NEWTON_STEPS = 100
LONGEST_STEP = 1.0
TOLERANCE = 1e-5  # Newton's method ends with a step shorter than this
# Keeps the Hessian invertible: among several groups, adding to all intercepts changes nothing.
DAMPING = 1e-6


@dataclass(frozen=True, eq=False)
class Link:
    """The inverse link function of a GLM: score = curve(slope x decision + intercept)."""

    curve: Curve
    slope: float
    intercept: Array  # (column,)

    @classmethod
    def fit(cls, curve: Curve, decisions: Array, truth: Array) -> Self:
        """Calibrate out-of-sample decisions against `Target.columns`, both (subject, column).

        Groups get Platt scaling, and a number least squares. The slope stays positive, so a model
        that looks useless is flattened but never reversed.
        """
        if curve != "identity":
            return cls.fit_each(curve, decisions[None], truth[None])[0]
        spread = decisions.std() or 1.0
        slope = np.mean((decisions - decisions.mean()) * truth) / spread
        slope = max(slope, MIN_SLOPE * truth.std()) / spread
        return cls(curve, float(slope), (truth - slope * decisions).mean(axis=0))

    @classmethod
    def fit_each(cls, curve: Curve, decisions: Array, truths: Array) -> list[Self]:
        """Platt scaling of many (fit, subject, column) decisions at once, as permutations need."""
        spreads = decisions.std(axis=(1, 2), dtype=float)
        spreads[spreads == 0] = 1
        lines = _platt(decisions / spreads[:, None, None], truths)
        pairs = zip(lines, spreads, strict=True)
        return [cls(curve, float(line[0] / spread), line[1:]) for line, spread in pairs]

    def __call__(self, decisions: Array) -> Array:
        """(subject,) scores, or for several groups (subject, group) probabilities."""
        values = self.slope * decisions + self.intercept
        if self.curve == "softmax":
            return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))
        if self.curve == "logistic":
            return sigmoid(values[:, 0])
        return values[:, 0]

    def gradient(self, decisions: Array) -> Array:
        """(subject, column): the gradient of each person's score by their decisions.

        Among several groups, the score is the probability of the person's likeliest group.
        """
        scores = self(decisions)
        if self.curve == "softmax":
            likeliest = np.eye(scores.shape[1])[scores.argmax(axis=1)]
            return self.slope * scores.max(axis=1, keepdims=True) * (likeliest - scores)
        if self.curve == "logistic":
            return self.slope * (scores * (1 - scores))[:, None]
        return np.full(decisions.shape, self.slope)


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def _platt(decisions: Array, truths: Array) -> Array:
    """(fit, 1 + column): the slope and intercepts of each fit's logistic regression.

    Platt's smoothed labels keep them finite where the decisions separate the groups.
    """
    columns = truths.shape[2]
    if columns == 1:  # Controls are a second group, whose log odds stay at zero
        decisions = np.concat([decisions, 0 * decisions], axis=2)
        truths = np.concat([truths, 1 - truths], axis=2)
    own_group_sizes = truths @ truths.sum(axis=1)[..., None]
    smoothed = (truths * own_group_sizes + 1) / (own_group_sizes + truths.shape[2])
    # Subjects go last, so that sums over the few groups are quick.
    decisions = np.ascontiguousarray(decisions.mT, float)
    smoothed = np.ascontiguousarray(smoothed.mT, float)
    lines = _newton(decisions, smoothed, columns, free_slope=True)
    flat = lines[:, 0] < MIN_SLOPE
    if flat.any():
        lines[flat] = _newton(decisions[flat], smoothed[flat], columns, free_slope=False)
    return lines


def _newton(decisions: Array, labels: Array, columns: int, free_slope: bool) -> Array:
    """Newton's method on the cross-entropy of (fit, group, subject) decisions and labels.

    It starts from the least slope, which it keeps unless the slope is free.
    """
    lines = np.zeros((len(decisions), 1 + columns))
    lines[:, 0] = MIN_SLOPE
    intercepts = np.arange(1, 1 + columns)
    for _ in range(NEWTON_STEPS):
        logits = lines[:, :1, None] * decisions
        logits[:, :columns] += lines[:, 1:, None]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        errors = chances - labels
        by_slope = (errors * decisions).sum(axis=(1, 2))
        gradient = np.column_stack([by_slope, errors[:, :columns].sum(axis=2)])
        # The Hessian is the regressors' covariance over the groups that each subject might be in:
        # their expected products, less the products of their expectations.
        weighted = chances * decisions
        means = np.concat([weighted.sum(axis=1, keepdims=True), chances[:, :columns]], axis=1)
        hessian = -means @ means.mT
        hessian[:, 0, 0] += (weighted * decisions).sum(axis=(1, 2))
        hessian[:, intercepts, intercepts] += chances[:, :columns].sum(axis=2)
        hessian[:, 0, 1:] += weighted[:, :columns].sum(axis=2)
        hessian[:, 1:, 0] = hessian[:, 0, 1:]
        if not free_slope:
            hessian[:, 0] = 0
            hessian[:, :, 0] = 0
            gradient[:, 0] = 0
        step = np.linalg.solve(hessian + DAMPING * np.eye(1 + columns), gradient[..., None])
        longest = np.abs(step).max(axis=1)
        lines -= step[..., 0] * LONGEST_STEP / np.maximum(longest, LONGEST_STEP)
        if longest.max() < TOLERANCE:
            break
    return lines


@dataclass(frozen=True, eq=False)
class Target(ABC):
    """Some people's outcome. Scores are (subject,), or for several groups (subject, group)."""

    values: Array  # (subject,): a number, or a position in `names`
    column: str = "label"  # Of the participants table
    names: tuple[str, ...] = ()  # Of the groups
    people: Array | None = None  # (subject,): each one's person, if people have several sessions
    unit: str = ""  # Of a number, where it is known

    kind: ClassVar[str]
    curve: ClassVar[Curve]
    headline: ClassVar[str]  # The metric that models are judged by
    headline_title: ClassVar[str]
    chance_level: ClassVar[float]  # Of that metric

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, subjects: Array) -> Self:
        people = None if self.people is None else self.people[subjects]
        return replace(self, values=self.values[subjects], people=people)

    @property
    def headcount(self) -> int:
        """How many people these are. Someone with two sessions counts once."""
        return len(self) if self.people is None else len(np.unique(self.people))

    def calibrate(self, decisions: Array) -> Link:
        return Link.fit(self.curve, decisions, self.columns)

    def guess(self, subjects: int) -> Array:
        """The scores of a model that knows nothing but these people's outcomes."""
        mean = self.columns.mean(axis=0)
        return np.full(subjects, mean[0]) if len(mean) == 1 else np.tile(mean, (subjects, 1))

    @property
    def record(self) -> dict[str, Any]:
        """What was predicted, for settings.json and model.json. It holds nobody's value."""
        record = {"Target": self.kind, "LabelColumn": self.column, "People": self.headcount}
        if self.headcount < len(self):
            record["Scans"] = len(self)
        if self.unit:
            record["Unit"] = self.unit
        return record

    @property
    def summary(self) -> str:
        if self.headcount == len(self):
            return self._counts("people")
        return f"{self.headcount} people, in {len(self)} scans: {self._counts('scans')}"

    @abstractmethod
    def _counts(self, units: str) -> str:
        """The sample in words. `units` is "people" or "scans"."""

    @property
    @abstractmethod
    def columns(self) -> Array:
        """(subject, column): the outcome as a linear model takes it."""

    @property
    @abstractmethod
    def learnable(self) -> bool:
        """Whether these people show the whole outcome: every group, or a number that varies."""

    @abstractmethod
    def strata(self, folds: int) -> Array:
        """(subject,) classes that each of `folds` folds should have its share of."""

    def performance(self, scores: Array) -> float:
        """The headline metric of scores or of decisions; NaN where it is not defined."""
        return float(self.performances(self.values[None], scores[None])[0])

    @abstractmethod
    def performances(self, outcomes: Array, scores: Array) -> Array:
        """The headline metric of each row of (permutation, subject) outcomes and scores."""

    @abstractmethod
    def metrics(self, scores: Array) -> dict[str, float]:
        """Every metric by its name, as the tables have them."""

    @abstractmethod
    def information(self) -> dict[str, float]:
        """For each rate or correlation, its effective number of independent observations."""

    @abstractmethod
    def chance(self) -> dict[str, float]:
        """What the best constant guess gives, for the metrics where that is one number."""

    @abstractmethod
    def table(self, scores: Array) -> pd.DataFrame:
        """The truth beside the scores, a row per subject."""

    @abstractmethod
    def effects(self, values: Array) -> dict[str, Array]:
        """How each column of (subject, feature) values goes with the outcome. NaN is skipped."""


class Groups(Target):
    """A classification. Each value is a position in `names`."""

    headline = "auc"
    headline_title = "AUC"
    chance_level = 0.5

    @property
    def sizes(self) -> Array:
        return np.bincount(self.values, minlength=len(self.names))

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"Groups": dict(zip(self.names, self.sizes.tolist(), strict=True))}

    def _counts(self, units: str) -> str:
        return ", ".join(f"{n} {name}" for n, name in zip(self.sizes, self.names, strict=True))

    @property
    def pairs(self) -> int:
        """How many pairs of people are from different groups. An AUC rests on those."""
        return (len(self) ** 2 - self.sizes @ self.sizes) // 2

    @property
    def learnable(self) -> bool:
        return bool(self.sizes.all())

    def strata(self, folds: int) -> Array:
        return self.values

    def performances(self, outcomes: Array, scores: Array) -> Array:
        """The AUC, from the Mann-Whitney U.

        Among several groups it is the mean AUC of one against the rest, over those present.
        """
        from scipy.stats import rankdata  # Scoring new people must start without scipy

        members = replace(self, values=outcomes.ravel()).columns.reshape(*outcomes.shape, -1)
        ranks = rankdata(scores.reshape(members.shape), axis=1)
        inside = members.sum(axis=1)
        pairs = inside * (outcomes.shape[1] - inside)
        wins = (ranks * members).sum(axis=1) - inside * (inside + 1) / 2
        return _ratio((wins / np.maximum(pairs, 1)).sum(axis=1), (pairs > 0).sum(axis=1))

    @abstractmethod
    def predicted(self, scores: Array) -> Array:
        """Each subject's likeliest group."""

    def recalls(self, scores: Array) -> Array:
        """(group,): the share of its people who were put in it; NaN for a group with nobody."""
        right = np.bincount(self.values, self.predicted(scores) == self.values, len(self.names))
        return _ratio(right, self.sizes)

    def metrics(self, scores: Array) -> dict[str, float]:
        errors = scores.reshape(len(self), -1) - self.columns
        return {
            "accuracy": np.mean(self.predicted(scores) == self.values),
            "balanced_accuracy": self.recalls(scores).mean(),
            "auc": self.performance(scores),
            "brier": np.square(errors).sum(axis=1).mean(),
        }

    def information(self) -> dict[str, float]:
        """The size of a binomial sample that has each rate's variance at chance."""
        return {
            "accuracy": len(self),
            "balanced_accuracy": len(self.names) ** 2 / np.sum(1 / self.sizes),
            "auc": 3 * self.pairs / (len(self) + 1),
        }

    def chance(self) -> dict[str, float]:
        return {
            "accuracy": self.sizes.max() / len(self),
            "balanced_accuracy": 1 / len(self.names),
            "auc": self.chance_level,
            "brier": self.columns.var(axis=0).sum(),
        }

    def _moments(self, values: Array) -> tuple[Array, Array, Array]:
        """Each group's (group, feature) means and counts, and the sum of squares within groups."""
        means = []
        counts = []
        squares = np.zeros(values.shape[1])
        for group in range(len(self.names)):
            own = values[self.values == group]
            counts.append(np.isfinite(own).sum(axis=0))
            means.append(_ratio(np.nansum(own, axis=0, dtype=float), counts[-1]))
            squares += np.nansum((own - means[-1].astype(own.dtype)) ** 2, axis=0)
        return np.array(means), np.array(counts), squares


@dataclass(frozen=True, eq=False)
class TwoGroups(Groups):
    """Controls are 0 and cases 1. A score is the probability of being a case."""

    names: tuple[str, ...] = ("control", "case")

    kind = "two groups"
    curve = "logistic"

    @property
    def record(self) -> dict[str, Any]:
        control, case = self.names
        controls, cases = self.sizes.tolist()
        return super().record | {
            "Case": case,
            "Control": control,
            "Cases": cases,
            "Controls": controls,
        }

    def _counts(self, units: str) -> str:
        return "{Cases} cases ({Case}) and {Controls} controls ({Control})".format(**self.record)

    @property
    def columns(self) -> Array:
        return self.values[:, None].astype(float)

    def predicted(self, scores: Array) -> Array:
        return (scores > THRESHOLD).astype(int)

    def metrics(self, scores: Array) -> dict[str, float]:
        specificity, sensitivity = self.recalls(scores)
        shared = super().metrics(scores)
        rates = {"sensitivity": sensitivity, "specificity": specificity}
        return {"accuracy": shared["accuracy"], **rates, **shared}

    def information(self) -> dict[str, float]:
        controls, cases = self.sizes
        return {"sensitivity": cases, "specificity": controls, **super().information()}

    def table(self, scores: Array) -> pd.DataFrame:
        return pd.DataFrame(
            {"truth": self.values, "score": scores, "predicted": self.predicted(scores)}
        )

    def effects(self, values: Array) -> dict[str, Array]:
        means, counts, squares = self._moments(values)
        pooled_sd = np.sqrt(squares / np.maximum(counts.sum(axis=0) - 2, 1))
        difference = means[1] - means[0]
        return {"group_difference": difference, "cohens_d": _ratio(difference, pooled_sd)}


class SeveralGroups(Groups):
    """Scores are (subject, group) probabilities."""

    kind = "several groups"
    curve = "softmax"

    @property
    def columns(self) -> Array:
        return np.eye(len(self.names))[self.values]

    def predicted(self, scores: Array) -> Array:
        return scores.argmax(axis=1)

    def table(self, scores: Array) -> pd.DataFrame:
        names = np.array(self.names, object)
        columns: dict[str, Any] = {"truth": names[self.values], "score": scores.max(axis=1)}
        columns["predicted"] = names[self.predicted(scores)]
        by_group = {f"score_{name}": each for name, each in zip(names, scores.T, strict=True)}
        return pd.DataFrame(columns | by_group)

    def effects(self, values: Array) -> dict[str, Array]:
        means, counts, within = self._moments(values)
        overall = _ratio(np.nansum(means * counts, axis=0), counts.sum(axis=0))
        between = np.nansum(counts * (means - overall) ** 2, axis=0)
        return {"eta_squared": _ratio(between, between + within)}


@dataclass(frozen=True, eq=False)
class OneGroup(Groups):
    """People without a label, whose change is tested. No model can learn it."""

    column: str = "cohort"
    names: tuple[str, ...] = ("All",)

    kind = "one group"

    def _counts(self, units: str) -> str:
        return f"{len(self)} {units}"

    @property
    def columns(self) -> Array:
        return np.ones((len(self), 1))

    def predicted(self, scores: Array) -> Array:
        return self.values

    def table(self, scores: Array) -> pd.DataFrame:
        return pd.DataFrame({"truth": self.names * len(self)})

    def effects(self, values: Array) -> dict[str, Array]:
        return {"mean": self._moments(values)[0][0]}


class Number(Target):
    """A score is a prediction in the outcome's units."""

    kind = "a number"
    curve = "identity"
    headline = "r"
    headline_title = "r"
    chance_level = 0.0
    FEWEST = 3  # People for a correlation

    def _counts(self, units: str) -> str:
        mean = f"{self.values.mean():.4g} {self.unit}".strip()
        spread = f"mean {mean}, SD {self.values.std(ddof=1):.3g}"
        return f"{len(self)} {units} with {self.column} ({spread})"

    @property
    def columns(self) -> Array:
        return self.values[:, None]

    @property
    def learnable(self) -> bool:
        return len(self) > 1 and bool(np.ptp(self.values))

    def strata(self, folds: int) -> Array:
        """Bands of the outcome's ranks, so that every fold spans its range."""
        bands = np.clip(len(self) // folds, 1, 10)
        ranks = np.argsort(np.argsort(self.values, stable=True))
        return ranks * bands // len(self)

    def performances(self, outcomes: Array, scores: Array) -> Array:
        """Pearson's r. Scores that are all alike say nothing, which counts as 0."""
        if outcomes.shape[1] < self.FEWEST:
            return np.full(len(outcomes), np.nan)
        both = np.array([outcomes, scores.reshape(outcomes.shape)], float)
        outcomes_vary, scores_vary = np.ptp(both, axis=2) > 0
        both -= both.mean(axis=2, keepdims=True)
        r = _ratio(np.vecdot(*both), np.linalg.norm(both, axis=2).prod(axis=0)).clip(-1, 1)
        r[~scores_vary] = 0
        r[~outcomes_vary] = np.nan
        return r

    def metrics(self, scores: Array) -> dict[str, float]:
        errors = scores - self.values
        r = self.performance(scores)
        r2 = np.nan if np.isnan(r) else 1 - np.mean(errors**2) / self.values.var()
        return {"r": r, "r2": r2, "mae": np.abs(errors).mean()}

    def information(self) -> dict[str, float]:
        return {"r": max(len(self) - 3, 1)}

    def chance(self) -> dict[str, float]:
        return {"r": 0.0, "r2": 0.0, "mae": np.abs(self.values - np.median(self.values)).mean()}

    def table(self, scores: Array) -> pd.DataFrame:
        return pd.DataFrame({"truth": self.values, "score": scores})

    def effects(self, values: Array) -> dict[str, Array]:
        return {"correlation": correlate(values, self.values)}


TARGETS: tuple[type[Target], ...] = (TwoGroups, SeveralGroups, Number)


def correlate(values: Array, other: Array) -> Array:
    """Pearson's r of each column of (subject, feature) values with `other`, skipping NaN."""
    known = np.isfinite(values) & np.isfinite(other)[:, None]
    counts = np.maximum(known.sum(axis=0), 1)
    x = np.where(known, values, 0)
    x -= known * (x.sum(axis=0, dtype=float) / counts).astype(x.dtype)
    y = np.nan_to_num(other - np.nanmean(other)).astype(x.dtype)
    # Each column lacks other subjects, so y has a sum of squares for each.
    counted = known.astype(x.dtype)
    y_squares = y**2 @ counted - (y @ counted) ** 2 / counts
    return _ratio(y @ x, np.sqrt(np.einsum("nf,nf->f", x, x) * y_squares.clip(0)))


def _ratio(part: Array, whole: Array) -> Array:
    """NaN where the whole is zero."""
    return part / np.where(whole > 0, whole, np.nan)
