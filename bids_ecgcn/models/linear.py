"""Ridge and the linear SVM, with every choice made inside the training fold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from bids_ecgcn.core.data import Array
from bids_ecgcn.models import kernel as dual
from bids_ecgcn.models.base import Fit, Split, best_by_auc, map_training_sets, prevalence_fit
from bids_ecgcn.models.inputs import Features, Inputs
from bids_ecgcn.models.selection import NOTHING_SELECTED, Selection, select, select_all


@dataclass(frozen=True, eq=False)
class _Line:
    """A fitted direction, and decision values of training subjects that it had not seen."""

    duals: Array  # (training subject,)
    chosen: dict[str, float]
    decisions: Array
    labels: Array


class _Kernel:
    """Products of everyone with the training subjects, scaled so that their own average 1."""

    def __init__(self, values: Array, train: Array) -> None:
        self.values, self.train, self.products = values, train, values @ values[train].T
        self.scale = self.products[train, np.arange(len(train))].mean(dtype=float) or 1.0

    def training(self) -> Array:
        return self.products[self.train] / np.float32(self.scale)

    def decisions(self, duals: Array) -> Array:
        return np.einsum("st,t->s", self.products, duals) / self.scale


@dataclass(frozen=True)
class Linear:
    measure: str
    lasso: bool = False
    svm: bool = False

    @property
    def transductive(self) -> bool:
        return self.measure == "ec"

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        def fit_all(features: Features, splits: Sequence[Split]) -> list[Fit]:
            if self.lasso or not features.values.shape[1]:
                return [self._fit_selected(inputs, features, split) for split in splits]
            # Nothing so far depends on labels, so all permutations share it.
            start = time.perf_counter()
            kernel = _Kernel(features.values, splits[0].train)
            training = kernel.training()
            ridge = None if self.svm else dual.KernelRidge.of(training)
            shared = time.perf_counter() - start
            fits = []
            for split in splits:
                start = time.perf_counter() - shared
                if ridge:
                    selection = Selection(np.arange(features.values.shape[1]))
                    best, duals, decisions = ridge.leave_one_out(split.labels)
                    chosen = {"ridge_penalty": dual.RIDGE_PENALTIES[best]}
                    line = _Line(duals, chosen, decisions, split.labels)
                else:
                    selection = select_all(inputs, features, split)
                    kernels = [training] * len(selection.inner)
                    line = self._nested(training, kernels, selection, split.labels)
                fits.append(_finish(line, kernel, features, selection, split, start))
            return fits

        return map_training_sets(inputs, self.measure, splits, fit_all, "Fitting linear models")

    def _fit_selected(self, inputs: Inputs, features: Features, split: Split) -> Fit:
        selection = select(inputs, features, split)
        if not len(selection.columns):
            fit = prevalence_fit(len(inputs), split, NOTHING_SELECTED)
            return replace(fit, chosen=selection.chosen)
        start = time.perf_counter()
        kernel = _Kernel(features.values[:, selection.columns], split.train)
        everyone = np.arange(len(split.train))
        kernels = [
            _Kernel(features.values[:, columns][split.train], everyone).training()
            for _, _, columns in selection.inner
        ]
        line = self._nested(kernel.training(), kernels, selection, split.labels)
        return _finish(line, kernel, features, selection, split, start)

    def _nested(
        self, kernel: Array, kernels: list[Array], selection: Selection, labels: Array
    ) -> _Line:
        """Choose the penalty on the inner folds, each with its own kernel, then fit on all."""
        solve = dual.svm_duals if self.svm else dual.ridge_duals
        grid = dual.SVM_COSTS if self.svm else dual.RIDGE_PENALTIES
        decisions, truths = [], [labels[check] for _, check, _ in selection.inner]
        for each, (fit, check, _) in zip(kernels, selection.inner, strict=True):
            own = each[np.ix_(fit, fit)]
            decisions.append(each[np.ix_(check, fit)] @ _unit(solve(own, labels[fit]), own))
        best = best_by_auc(decisions, truths, default=len(grid) // 2)
        if self.svm:
            duals = _unit(dual.svm_duals(kernel, labels, grid[[best]]), kernel)[:, 0]
        else:
            duals = _unit(dual.ridge_duals(kernel, labels), kernel)[:, best]
        chosen = {"svm_cost" if self.svm else "ridge_penalty": grid[best]}
        if not decisions:
            return _Line(duals, chosen, kernel @ duals, labels)
        return _Line(duals, chosen, np.concat(decisions)[:, best], np.concat(truths))


def _unit(duals: Array, kernel: Array) -> Array:
    """Scale each direction to length 1, so that decision values of different fits compare."""
    lengths = np.sqrt(np.maximum((duals * (kernel @ duals)).sum(axis=0), 0))
    return duals / np.where(lengths > 0, lengths, np.inf)


def _finish(
    line: _Line,
    kernel: _Kernel,
    features: Features,
    selection: Selection,
    split: Split,
    start: float,
) -> Fit:
    slope, intercept = dual.calibrate(line.decisions, line.labels)
    trained = time.perf_counter()
    scores = expit(slope * kernel.decisions(line.duals) + intercept)
    seconds = {"train_seconds": trained - start, "test_seconds": time.perf_counter() - trained}
    fit = replace(Fit(scores, selection.chosen | line.chosen), **seconds)  # type: ignore[arg-type]
    if not split.explain:
        return fit
    direction = line.duals.astype(np.float32) @ kernel.values[split.train]
    steepness = (slope / kernel.scale * scores * (1 - scores)).astype(np.float32)
    explanation = selection.explain(np.outer(steepness, direction), features, split)
    return replace(fit, explanation=explanation)
