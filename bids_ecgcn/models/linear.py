"""Ridge and the linear SVM, with every choice made inside the training fold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Link, Target, TwoGroups
from bids_ecgcn.models.adjustment import each_times
from bids_ecgcn.models.base import Fit, Inputs, Split
from bids_ecgcn.models.features import Features, Learnt
from bids_ecgcn.models.kernel import (
    MOST_FACTORISED,
    RIDGE_PENALTIES,
    SVM_COSTS,
    KernelRidge,
    best_by_descent,
    left_out_decisions,
    svm_duals,
)
from bids_ecgcn.models.selection import LassoSelection, OnSelection, best_candidate, select_all


@dataclass(frozen=True, eq=False)
class LinearRule:
    columns: Array  # Of `Features.values`
    weights: Array  # (those columns, column of the target)
    link: Link

    def __call__(self, values: Array) -> Array:
        return self.link(each_times(values[:, self.columns], self.weights))


@dataclass(frozen=True, eq=False)
class _Line:
    """A fitted direction."""

    duals: Array  # (training subject, column of the target)
    penalty: float
    link: Link  # Calibrated on subjects whom the direction had not seen


class _Kernel:
    """Products of everyone with the training subjects, scaled so that their own average 1."""

    def __init__(self, values: Array, train: Array, groups: Array | None = None) -> None:
        self.values = values
        self.train = train
        self.groups = np.arange(len(train)) if groups is None else pd.factorize(groups)[0]
        # The symmetric product takes half the work, unless most people are held out.
        whole = 2 * len(train) > len(values)
        self.products = (values @ values.T).take(train, 1) if whole else values @ values[train].T
        self.scale = self.products[train, np.arange(len(train))].mean(dtype=float) or 1.0

    @cached_property
    def training(self) -> Array:
        training = self.products[self.train]
        training /= np.float32(self.scale)
        return training

    @cached_property
    def ridge(self) -> KernelRidge:
        return KernelRidge.of(self.training, self.groups)

    def decisions(self, duals: Array) -> Array:
        return np.einsum("st,tc->sc", self.products, duals) / self.scale


class Ridge(OnSelection):
    part = "ridge"
    grid: ClassVar[Array] = RIDGE_PENALTIES
    chosen_name: ClassVar[str] = "ridge_penalty"

    def learn(self, inputs: Inputs, features: Features, splits: Sequence[Split]) -> list[Learnt]:
        if self.lasso or not features.values.shape[1]:
            return super().learn(inputs, features, splits)
        # The kernel does not depend on labels, so all permutations share it.
        start = time.perf_counter()
        train = splits[0].train
        kernel = _Kernel(features.values, train, inputs.groups[train])
        learnt = []
        selection = LassoSelection(np.arange(features.values.shape[1]))
        for split in splits:
            line = self._on_all_features(inputs, features, kernel, split, len(splits) == 1)
            learnt.append(self._finish(line, kernel, features, selection, split, start))
            start = time.perf_counter()
        return learnt

    def _on_all_features(
        self, inputs: Inputs, features: Features, kernel: _Kernel, split: Split, alone: bool
    ) -> _Line:
        """Take the penalty with the least leave-out error, which needs no inner folds."""
        truth = split.target.columns
        if alone and len(truth) > MOST_FACTORISED:
            best, duals, errors = best_by_descent(kernel.training, kernel.groups, truth)
        else:
            best, duals, errors = kernel.ridge.best(truth)
        link = split.target.calibrate(left_out_decisions(truth, errors, kernel.groups))
        return _Line(duals, RIDGE_PENALTIES[best], link)

    def _solve(self, kernel: Array, truth: Array, candidates: slice) -> Array:
        return KernelRidge.of(kernel).duals(truth)[candidates]

    def learn_one(
        self, inputs: Inputs, features: Features, selection: LassoSelection, split: Split
    ) -> Learnt:
        start = time.perf_counter()
        everyone = np.arange(len(split.train))
        kernel = _Kernel(features.values[:, selection.columns], split.train)
        inner = [
            _Kernel(features.values[:, columns][split.train], everyone).training
            for _, _, columns in selection.inner
        ]
        line = self._nested(kernel.training, inner, selection, split.target)
        return self._finish(line, kernel, features, selection, split, start)

    def _nested(
        self, kernel: Array, inner: list[Array], selection: LassoSelection, target: Target
    ) -> _Line:
        """Choose the penalty on the inner folds, each with its own kernel, then fit on all."""
        truth = target.columns
        checks = []
        decisions = []
        for each, (fit, check, _) in zip(inner, selection.inner, strict=True):
            own = each[np.ix_(fit, fit)]
            duals = _unit(self._solve(own, truth[fit], slice(None)), own)
            decisions.append(each[np.ix_(check, fit)] @ duals)
            checks.append(check)
        truths = [target[check] for check in checks]
        best = best_candidate([list(each) for each in decisions], truths, len(self.grid) // 2)
        duals = _unit(self._solve(kernel, truth, slice(best, best + 1)), kernel)[0]
        if not decisions:
            return _Line(duals, self.grid[best], target.calibrate(kernel @ duals))
        unseen = np.concat([each[best] for each in decisions])
        return _Line(duals, self.grid[best], target[np.concat(checks)].calibrate(unseen))

    def _finish(
        self,
        line: _Line,
        kernel: _Kernel,
        features: Features,
        selection: LassoSelection,
        split: Split,
        start: float,
    ) -> Learnt:
        trained = time.perf_counter()
        decisions = kernel.decisions(line.duals)
        fit = Fit(
            line.link(decisions),
            selection.chosen | {self.chosen_name: line.penalty},
            train_seconds=trained - start,
            test_seconds=time.perf_counter() - trained,
        )
        if not split.explain:
            return fit, None
        duals = np.zeros((len(kernel.values), line.duals.shape[1]), np.float32)
        duals[split.train] = line.duals / kernel.scale
        weights = kernel.values.T @ duals
        gradients = line.link.gradient(decisions).astype(np.float32).dot(weights.T)
        fit = replace(fit, explanation=selection.explain(gradients, features, split))
        return fit, LinearRule(selection.columns, weights, line.link)


class Svm(Ridge):
    """The same procedure with the hinge loss, which has no closed form for leaving out."""

    part = "svm"
    grid = SVM_COSTS
    chosen_name = "svm_cost"
    targets = (TwoGroups,)

    def _on_all_features(
        self, inputs: Inputs, features: Features, kernel: _Kernel, split: Split, alone: bool
    ) -> _Line:
        selection = select_all(inputs, features, split)
        inner = [kernel.training] * len(selection.inner)
        return self._nested(kernel.training, inner, selection, split.target)

    def _solve(self, kernel: Array, truth: Array, candidates: slice) -> Array:
        return svm_duals(kernel, truth, SVM_COSTS[candidates])


def _unit(duals: Array, kernel: Array) -> Array:
    """Scale each candidate's direction to length 1, so that different fits' decisions compare."""
    lengths = np.sqrt(np.maximum((duals * (kernel @ duals)).sum(axis=(1, 2), keepdims=True), 0))
    return duals / np.where(lengths > 0, lengths, np.inf)
