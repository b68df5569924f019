"""LASSO feature selection, on training subjects only."""

from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import lasso_path

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Explanation, Split, inner_folds
from bids_ecgcn.models.inputs import Features, Inputs

# The candidates, as shares of the smallest penalty that selects nothing.
SHARES = np.geomspace(0.5, 0.05, 8)
PATH_TOLERANCE = 1e-3
MAX_ITERATIONS = 20_000
NEW_CANDIDATES = 100
NOTHING_SELECTED = "No connection was selected, so everyone got the training share of cases."


@dataclass(frozen=True, eq=False)
class Selection:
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

    def explain(self, gradients: Array, features: Features, split: Split) -> Explanation:
        """Tie (subject, selected column) gradients to their edges, per training SD of each.

        Per raw unit, an edge that hardly varies, and so moves nobody's score, could rank first.
        """
        used, spread = (
            features.columns[self.columns],
            features.values.take(self.columns, 1)[split.train].std(axis=0),
        )
        return Explanation.of(gradients * spread, features.edges, used, split, self.coefficients)


def select_all(inputs: Inputs, features: Features, split: Split) -> Selection:
    """No selection: every feature, in the same form as `select`."""
    columns = np.arange(features.values.shape[1])
    return Selection(columns, inner=tuple((*pair, columns) for pair in inner_folds(inputs, split)))


def select(inputs: Inputs, features: Features, split: Split) -> Selection:
    """Keep the features with a non-zero coefficient in a LASSO regression of the labels.

    Features are not rescaled, so a fixed penalty means what it does in scikit-learn's `Lasso`.
    `auto` takes the penalty with the least squared error over the inner folds.
    """
    values, labels = features.values[split.train], split.labels
    if not values.shape[1]:
        return Selection(np.arange(0))
    fixed = inputs.settings.lasso_alpha
    alphas = None if isinstance(fixed, str) else np.array([fixed])
    folds = inner_folds(inputs, split)
    paths = [_path(values[fit], labels[fit], alphas)[1] for fit, _ in folds]
    errors = [
        (
            (values[check] - values[fit].mean(axis=0)) @ path
            + (labels[fit].mean() - labels[check, None])
        )
        for (fit, check), path in zip(folds, paths, strict=True)
    ]
    middle = len(SHARES) // 2 if alphas is None else 0
    best = int(np.square(np.concat(errors)).sum(axis=0).argmin()) if folds else middle
    penalties, path = _path(values, labels, alphas, best + 1)
    columns = np.flatnonzero(path[:, best])
    inner = tuple(
        (*pair, np.flatnonzero(each[:, best])) for pair, each in zip(folds, paths, strict=True)
    )
    return Selection(columns, path[columns, best], float(penalties[best]), inner)


def narrowed(features: Features, selections: list[Selection]) -> tuple[Features, list[Selection]]:
    """The same selections from only the features that they use, to hold on to less memory."""
    used = np.zeros(len(features.columns), bool)
    for each in selections:
        used[np.concat([each.columns, *(columns for _, _, columns in each.inner)])] = True
    place = used.cumsum() - 1
    moved = [
        replace(
            each,
            columns=place[each.columns],
            inner=tuple((fit, check, place[columns]) for fit, check, columns in each.inner),
        )
        for each in selections
    ]
    return Features(
        features.values.compress(used, 1), features.columns[used], features.edges
    ), moved


def _path(
    values: Array, labels: Array, alphas: Array | None, count: int | None = None
) -> tuple[Array, Array]:
    """The penalties, and the (feature, penalty) coefficients."""
    centred = np.asfortranarray(values - values.mean(axis=0))
    target = (labels - labels.mean()).astype(values.dtype)
    tolerance = PATH_TOLERANCE if alphas is None else PATH_TOLERANCE / 10
    if alphas is None:
        alphas = SHARES[:count] * max(np.abs(target @ centred).max() / len(target), 1e-12)
    path = [np.zeros(centred.shape[1], values.dtype)]
    for alpha in alphas:
        path.append(_lasso(centred, target, alpha, tolerance, path[-1]))
    return alphas, np.column_stack(path[1:])


def _lasso(values: Array, target: Array, alpha: float, tolerance: float, start: Array) -> Array:
    """Solve on a few candidates at a time, until the residual pulls on no other feature."""
    weights = start.copy()
    candidates, solved = weights != 0, False
    while True:
        used = np.flatnonzero(weights)
        pull = np.abs((target - values[:, used] @ weights[used]) @ values) / len(target)
        pull[candidates] = 0
        if solved and pull.max() <= alpha:
            return weights
        more = min(max(NEW_CANDIDATES, len(used)), len(pull))
        candidates |= pull >= np.partition(pull, -more)[-more]
        _, found, _ = lasso_path(
            np.asfortranarray(values[:, candidates]),
            target,
            alphas=[alpha],
            coef_init=weights[candidates],
            tol=tolerance,
            max_iter=MAX_ITERATIONS,
            precompute=False,
            copy_X=False,
            check_input=False,
        )
        weights[candidates], solved = found[:, 0], True
