"""Choices made inside a training set: inner folds, and feature selection by LASSO.

The penalty is chosen by nested cross-validation. scikit-learn's coordinate descent solves each
regression on a working set of features, which grows until no other feature breaks the
Karush-Kuhn-Tucker conditions (Friedman et al. 2010).
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from sklearn.linear_model import lasso_path
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.core.target import Target
from bids_ecgcn.models.base import Explanation, Fit, Inputs, Split
from bids_ecgcn.models.features import FeatureModel, Features, Learnt, nothing_selected

# The penalties to try, as shares of the smallest one that selects nothing.
SHARES = np.geomspace(0.5, 0.05, 8)
PATIENCE = 2  # The search ends when this many smaller, and so slower, penalties have done worse
PATH_TOLERANCE = 1e-3
MAX_ITERATIONS = 20_000
LEAST_GROWTH = 100  # Of the working set, in features


def stratified_folds(target: Target, groups: Array, folds: int, seed: int) -> Array:
    """Each subject's fold, with each group in one fold."""
    grouped = len(np.unique(groups)) < len(groups)
    strata = target.strata(folds)
    kind = StratifiedGroupKFold if grouped else StratifiedKFold
    splitter = kind(folds, shuffle=True, random_state=seed)
    result = np.empty(len(target), int)
    for fold, (_, test) in enumerate(splitter.split(strata, strata, groups if grouped else None)):
        result[test] = fold
    return result


def inner_folds(inputs: Inputs, split: Split) -> list[tuple[Array, Array]]:
    """(fit, check) positions within the training set. Empty if a class is too small to divide."""
    groups = inputs.groups[split.train]
    target = split.target
    most = inputs.settings.inner_folds
    strata = target.strata(most)
    folds = min(most, *(len(np.unique(groups[strata == each])) for each in np.unique(strata)))
    if folds < 2:
        return []
    fold = stratified_folds(target, groups, folds, split.seed)
    pairs = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(folds)]
    return [(fit, check) for fit, check in pairs if len(check) and target[fit].learnable]


def best_candidate(
    scores: Sequence[Sequence[Array]], truths: Sequence[Target], default: int = 0
) -> int:
    """The first candidate with the best mean performance. `scores` are by fold, then candidate."""
    performances = [
        [truth.performance(each) for each in fold]
        for fold, truth in zip(scores, truths, strict=True)
    ]
    defined = [fold for fold in performances if not np.isnan(fold[0])]
    return int(np.argmax(np.mean(defined, axis=0).round(9))) if defined else default


@dataclass(frozen=True, eq=False)
class LassoSelection:
    """Which features a model may use, for a split and for each of its inner folds."""

    columns: Array  # Positions in `Features.values`
    coefficients: Array | None = None
    alpha: float | None = None
    # (fit, check, columns): each inner fold's own selection, made without its `check` subjects.
    inner: tuple[tuple[Array, Array, Array], ...] = ()

    @property
    def chosen(self) -> dict[str, float]:
        penalty = {} if self.alpha is None else {"lasso_alpha": self.alpha}
        return {"features": len(self.columns), **penalty}

    def explain(self, gradients: Array, features: Features, split: Split) -> Explanation | None:
        """Summarise (subject, selected column) gradients, per training SD of each edge.

        Per raw unit, an edge that hardly varies, and so moves nobody's score, could rank first.
        """
        # The user's own measures come after the edges.
        edges = np.searchsorted(features.columns[self.columns], features.edges.count)
        if not edges:
            return None
        columns = self.columns[:edges]
        spread = _spreads(features.values, split.train, columns)
        lasso = None if self.coefficients is None else self.coefficients[:edges]
        used = features.columns[columns]
        return Explanation.of([gradients[:, :edges] * spread], features.edges, used, split, lasso)


class OnSelection(FeatureModel):
    """A model that learns each split on its own, from what LASSO keeps or from every feature."""

    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        learnt = []
        for split in splits:
            selection = (select if self.lasso else select_all)(inputs, features, split)
            if len(selection.columns):
                learnt.append(self.learn_one(inputs, features, selection, split))
            else:
                learnt.append(nothing_selected(len(inputs), split))
        return learnt

    @abstractmethod
    def learn_one(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> Learnt: ...


class NetworkOnSelection(OnSelection):
    """Such a model in torch, which gets one thread for each split."""

    is_network = True

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        from bids_ecgcn.models.nets.training import single_threaded

        with single_threaded():
            return super().fit_many(inputs, splits)


def _spreads(values: Array, rows: Array, columns: Array) -> Array:
    """The columns' standard deviations over the rows, without a copy of the whole table."""
    chunks = (
        values.take(columns[some], 1)[rows] for some in column_pieces(len(columns), len(values))
    )
    return np.concat([each.std(axis=0) for each in chunks])


def select_all(inputs: Inputs, features: Features, split: Split) -> LassoSelection:
    """No selection: every feature, in the same form as `select`."""
    columns = np.arange(features.values.shape[1])
    return LassoSelection(
        columns, inner=tuple((*pair, columns) for pair in inner_folds(inputs, split))
    )


def select(inputs: Inputs, features: Features, split: Split) -> LassoSelection:
    """Keep the features with a non-zero coefficient in a LASSO regression of the target.

    Features are not rescaled, so a fixed penalty means what it does in scikit-learn's `Lasso`.
    `auto` takes the penalty with the least squared error over the inner folds. Several groups
    each have their regression, and a feature is kept if any of them keeps it.
    """
    values = features.values
    train = split.train
    truth = split.target.columns
    if not values.shape[1]:
        return LassoSelection(np.arange(0))
    fixed = inputs.settings.lasso_alpha
    alphas = None if isinstance(fixed, str) else np.array([fixed])
    folds = inner_folds(inputs, split)
    errors = []
    kept = []
    paths = [_path(values, train[fit], truth[fit], alphas) for fit, _ in folds]
    for steps in zip(*paths, strict=True):
        pairs = zip(steps, folds, strict=True)
        misses = [step.predict(values, train[check]) - truth[check] for step, (_, check) in pairs]
        errors.append(np.square(np.concat(misses)).sum())
        kept.append([step.columns for step in steps])
        if len(errors) - 1 - np.argmin(errors) >= PATIENCE:
            break
    middle = len(SHARES) // 2 if alphas is None else 0
    best = int(np.argmin(errors)) if folds else middle
    step = next(islice(_path(values, train, truth, alphas), best, None))
    inner = tuple((*pair, kept[best][n]) for n, pair in enumerate(folds))
    coefficients = step.weights[:, 0] if truth.shape[1] == 1 else None
    return LassoSelection(step.columns, coefficients, step.alpha, inner)


@dataclass(frozen=True, eq=False)
class _Step:
    """The regressions at one penalty."""

    alpha: float
    columns: Array
    weights: Array  # (those columns, column of the target)
    intercept: Array

    def predict(self, values: Array, rows: Array) -> Array:
        return values[np.ix_(rows, self.columns)] @ self.weights + self.intercept


def _path(values: Array, rows: Array, truth: Array, alphas: Array | None) -> Iterator[_Step]:
    """The regularisation path on some `rows` of the values, from the largest penalty down."""
    regressions = [_Lasso(values, rows, column) for column in truth.T]
    tolerance = PATH_TOLERANCE if alphas is None else PATH_TOLERANCE / 10
    if alphas is None:
        alphas = SHARES * max(*(each.gradients.max() for each in regressions), 1e-12)
    for alpha in alphas.tolist():
        weights = np.column_stack([each.solve(alpha, tolerance) for each in regressions])
        columns = np.flatnonzero(weights.any(axis=1))
        means = values[np.ix_(rows, columns)].mean(axis=0)
        yield _Step(alpha, columns, weights[columns], truth.mean(axis=0) - means @ weights[columns])


class _Lasso:
    """One regression, solved on a working set so that the values are never copied whole."""

    def __init__(self, values: Array, rows: Array, truth: Array) -> None:
        self.values = values
        self.rows = rows
        self.target = (truth - truth.mean()).astype(values.dtype)
        self.weights = np.zeros(values.shape[1], values.dtype)
        self.gradients = self._gradients(self.target)

    def solve(self, alpha: float, tolerance: float) -> Array:
        """The (feature,) coefficients, from a warm start at the last solution."""
        weights = self.weights
        working = weights != 0
        while True:
            outside = np.where(working, 0, self.gradients)
            growth = min(max(LEAST_GROWTH, int(np.count_nonzero(weights))), len(outside))
            working |= outside >= np.partition(outside, -growth)[-growth]
            design = np.asfortranarray(self.values.compress(working, axis=1)[self.rows])
            design -= design.mean(axis=0)
            _, found, _ = lasso_path(
                design,
                self.target,
                alphas=[alpha],
                coef_init=weights[working],
                tol=tolerance,
                max_iter=MAX_ITERATIONS,
                precompute=False,
                copy_X=False,
                check_input=False,
            )
            weights[working] = found[:, 0]
            self.gradients = self._gradients(self.target - design @ weights[working])
            if self.gradients.max(where=~working, initial=0) <= alpha:
                return weights

    def _gradients(self, residual: Array) -> Array:
        """(feature,): the size of the squared error's gradient by each coefficient.

        The residual sums to zero, so the features need no centring.
        """
        placed = np.zeros(len(self.values), residual.dtype)
        placed[self.rows] = residual
        return np.abs(placed @ self.values) / len(residual)
