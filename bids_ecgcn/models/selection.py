"""LASSO feature selection, on training subjects only."""

from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import lasso_path

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Explanation, Split
from bids_ecgcn.models.features import Features
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.tuning import inner_folds

# The candidates, as shares of the smallest penalty that selects nothing.
SHARES = np.geomspace(0.5, 0.05, 8)
PATH_TOLERANCE = 1e-3
MAX_ITERATIONS = 20_000
NEW_CANDIDATES = 100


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

    def explain(self, gradients: Array, features: Features, split: Split) -> Explanation | None:
        """Tie (subject, selected column) gradients to their edges, per training SD of each.

        Per raw unit, an edge that hardly varies, and so moves nobody's score, could rank first.
        """
        # The user's own measures come after the edges.
        edges = np.searchsorted(features.columns[self.columns], len(features.edges.cells[0]))
        if not edges:
            return None
        columns = self.columns[:edges]
        spread = features.values.take(columns, 1)[split.train].std(axis=0)
        lasso = None if self.coefficients is None else self.coefficients[:edges]
        used = features.columns[columns]
        return Explanation.of(gradients[:, :edges] * spread, features.edges, used, split, lasso)


def select_all(inputs: Inputs, features: Features, split: Split) -> Selection:
    """No selection: every feature, in the same form as `select`."""
    columns = np.arange(features.values.shape[1])
    return Selection(columns, inner=tuple((*pair, columns) for pair in inner_folds(inputs, split)))


def select(inputs: Inputs, features: Features, split: Split) -> Selection:
    """Keep the features with a non-zero coefficient in a LASSO regression of the target.

    Features are not rescaled, so a fixed penalty means what it does in scikit-learn's `Lasso`.
    `auto` takes the penalty with the least squared error over the inner folds. Several groups
    each have their regression, and a feature is kept if any of them keeps it.
    """
    values, truth = features.values[split.train], split.target.columns
    if not values.shape[1]:
        return Selection(np.arange(0))
    fixed = inputs.settings.lasso_alpha
    alphas = None if isinstance(fixed, str) else np.array([fixed])
    folds = inner_folds(inputs, split)
    paths = [_path(values[fit], truth[fit], alphas)[1] for fit, _ in folds]
    squares = sum(
        np.square(
            (values[check] - values[fit].mean(axis=0)) @ path
            + truth[fit].mean(axis=0)
            - truth[check]
        ).sum(axis=(1, 2))
        for (fit, check), path in zip(folds, paths, strict=True)
    )
    middle = len(SHARES) // 2 if alphas is None else 0
    best = int(np.argmin(squares)) if folds else middle
    penalties, path = _path(values, truth, alphas, best + 1)
    columns = np.flatnonzero(path[best].any(axis=1))
    inner = tuple(
        (*pair, np.flatnonzero(each[best].any(axis=1)))
        for pair, each in zip(folds, paths, strict=True)
    )
    coefficients = path[best, columns, 0] if truth.shape[1] == 1 else None
    return Selection(columns, coefficients, float(penalties[best]), inner)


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
    values, columns = features.values.compress(used, 1), features.columns[used]
    return replace(features, values=values, columns=columns), moved


def _path(
    values: Array, truth: Array, alphas: Array | None, count: int | None = None
) -> tuple[Array, Array]:
    """The penalties, and the (penalty, feature, column of the target) coefficients."""
    centred = np.asfortranarray(values - values.mean(axis=0))
    targets = np.ascontiguousarray((truth - truth.mean(axis=0)).T, values.dtype)
    tolerance = PATH_TOLERANCE if alphas is None else PATH_TOLERANCE / 10
    if alphas is None:
        pull = max(np.abs(target @ centred).max() for target in targets)
        alphas = SHARES[:count] * max(pull / len(values), 1e-12)
    path = np.zeros((len(alphas) + 1, centred.shape[1], len(targets)), values.dtype)
    for column, target in enumerate(targets):
        for step, alpha in enumerate(alphas):
            start = path[step, :, column]
            path[step + 1, :, column] = _lasso(centred, target, alpha, tolerance, start)
    return alphas, path[1:]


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
