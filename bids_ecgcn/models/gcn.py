"""The paper's classifier: a Chebyshev GCN on the population graph; or the same without a graph."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import (
    Fit,
    Split,
    best_by_auc,
    map_training_sets,
    prevalence_fit,
)
from bids_ecgcn.models.graph import phenotype_agreement, population_graph
from bids_ecgcn.models.inputs import Features, Inputs
from bids_ecgcn.models.selection import NOTHING_SELECTED, Selection, narrowed, select, select_all
from bids_ecgcn.settings import GroupSettings

GRID = {"chebyshev_order": (2, 3, 4), "dropout": (0.3, 0.5), "learning_rate": (0.01, 0.05)}
BATCH_VALUES = 2**20  # Networks are trained together while their arrays stay in cache


@dataclass(frozen=True, eq=False)
class _Task:
    """One network to train, on the graph of `subjects`."""

    features: Features
    selection: Selection
    subjects: Array
    split: Split  # Its indices are positions in `subjects`
    settings: GroupSettings

    @property
    def padded(self) -> int:
        """A width that depends on this task alone, so that its company cannot change its sums."""
        width = len(self.selection.columns)
        return -(-width // 32) * 32 if width <= 256 else width


@dataclass(frozen=True)
class GCN:
    """With `graph` false, the same network as a perceptron over each subject's own features."""

    measure: str
    lasso: bool = False
    graph: bool = True

    @property
    def transductive(self) -> bool:
        return self.graph or self.measure == "ec"

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        everyone, choose = np.arange(len(inputs)), select if self.lasso else select_all

        def prepare(features: Features, splits: Sequence[Split]) -> list[_Task]:
            selections = [choose(inputs, features, split) for split in splits]
            if self.lasso:
                features, selections = narrowed(features, selections)
            pairs = zip(selections, splits, strict=True)
            return [
                _Task(features, each, everyone, split, inputs.settings) for each, split in pairs
            ]

        tasks = map_training_sets(inputs, self.measure, splits, prepare, "Selecting features")
        if inputs.settings.grid_search:
            tasks = [self._tuned(inputs, task) for task in tasks]
        return self._train(inputs, tasks)

    def _tuned(self, inputs: Inputs, task: _Task) -> _Task:
        """Search the grid on graphs of training subjects, selecting inside each inner fold."""
        if not (inner := task.selection.inner):
            return task
        grid = {k: v for k, v in GRID.items() if self.graph or k != "chebyshev_order"}
        points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        candidates = [replace(task.settings, **point) for point in points]  # type: ignore[arg-type]
        labels, seed = task.split.labels, task.split.seed
        trials = [
            _Task(
                task.features,
                Selection(columns),
                task.split.train,
                Split(fit, labels[fit], seed, explain=False),
                settings,
            )
            for fit, _, columns in inner
            for settings in candidates
        ]
        scores = np.array([fit.scores for fit in self._train(inputs, trials)])
        by_fold = scores.reshape(len(inner), len(candidates), -1)
        best = best_by_auc(
            [each[:, check].T for each, (_, check, _) in zip(by_fold, inner, strict=True)],
            [labels[check] for _, check, _ in inner],
        )
        return replace(task, settings=candidates[best])

    def _train(self, inputs: Inputs, tasks: list[_Task]) -> list[Fit]:
        from bids_ecgcn.models.nets.runtime import single_threaded

        agreement = None
        if self.graph:
            agreement = phenotype_agreement(inputs.cohort.phenotypes, inputs.terms, inputs.settings)
        device, batches = inputs.compute.device, _batches(tasks)
        with single_threaded():
            results = inputs.compute.map(
                lambda each: _fit_batch(each[1], agreement, device, each[0] == 0),
                list(enumerate(batches)),
                "Training networks",
                portable=True,
            )
        fits = {
            task: fit
            for batch, result in zip(batches, results, strict=True)
            for task, fit in zip(batch, result, strict=True)
        }
        return [fits[task] for task in tasks]


def _batches(tasks: list[_Task]) -> list[list[_Task]]:
    alike = defaultdict(list)
    for task in tasks:
        alike[task.padded, len(task.subjects), task.settings].append(task)
    batches = []
    for (padded, subjects, settings), members in alike.items():
        terms = settings.chebyshev_order + 1
        values = (
            subjects * (padded + subjects + terms * settings.hidden)
            + 4 * padded * terms * settings.hidden
        )
        size = max(1, BATCH_VALUES // values)
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def _among(agreement: Array, subjects: Array) -> Array:
    return agreement if len(subjects) == len(agreement) else agreement[np.ix_(subjects, subjects)]


def _fit_batch(
    tasks: list[_Task], agreement: Array | None, device: str, keep_first_graph: bool
) -> list[Fit]:
    from bids_ecgcn.models.nets import chebyshev

    subjects, padded, settings = len(tasks[0].subjects), tasks[0].padded, tasks[0].settings
    if not padded:
        empty = (prevalence_fit(subjects, task.split, NOTHING_SELECTED) for task in tasks)
        return [replace(fit, chosen={"features": 0}) for fit in empty]
    values = [task.features.values[task.subjects].take(task.selection.columns, 1) for task in tasks]
    # One factor for all features keeps their relative sizes, and so their relevance, comparable.
    scales = [each[task.split.train].std() or 1 for each, task in zip(values, tasks, strict=True)]
    graphs = [
        population_graph(each, _among(agreement, task.subjects), settings)
        for each, task in zip(values, tasks, strict=True)
        if agreement is not None
    ]
    results = chebyshev.train(
        [each / scale for each, scale in zip(values, scales, strict=True)],
        [graph.laplacian() for graph in graphs] or None,
        [task.split for task in tasks],
        padded,
        settings,
        device,
    )
    fits = []
    for n, (task, result) in enumerate(zip(tasks, results, strict=True)):
        chosen = task.selection.chosen | ({"sigma": graphs[n].sigma} if graphs else {})
        chosen |= {name: getattr(settings, name) for name in GRID if settings.grid_search}
        explanation = None
        if task.split.explain and result.gradients is not None:
            explanation = task.selection.explain(
                result.gradients / scales[n], task.features, task.split
            )
        shown = graphs and keep_first_graph and n == 0 and task.split.explain
        fits.append(
            Fit(
                result.scores,
                chosen,
                graphs[n].notes if graphs else (),
                explanation,
                result.losses,
                result.train_seconds,
                result.test_seconds,
                graphs[n].strongest_edges() if shown else None,
            )
        )
    return fits
