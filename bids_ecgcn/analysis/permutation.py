"""A permutation test of the whole pipeline: selection, tuning and training are all redone."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.analysis.evaluation import Evaluation
from bids_ecgcn.data import Array
from bids_ecgcn.models.base import auc
from bids_ecgcn.models.inputs import Inputs

SCORES_PER_ROUND = 2**24  # Bounds the memory that one round of permutations takes
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Null:
    observed: float
    permuted: Array

    @property
    def p(self) -> float:
        if np.isnan(self.observed):
            return np.nan
        return (1 + np.sum(~(self.permuted < self.observed - 1e-12))) / (1 + len(self.permuted))


def permute(labels: Array, strata: Array, groups: Array, count: int, seed: int) -> Array:
    """(permutation, subject) labels, exchanged only within strata.

    A group takes the labels of another group of its size and strata, in a random order, so that
    relatives stay as alike as they were.
    """
    members, exchangeable = defaultdict(list), defaultdict(list)
    for subject in np.argsort(strata, kind="stable"):
        members[groups[subject]].append(subject)
    for subjects in members.values():
        exchangeable[tuple(strata[subjects])].append(subjects)
    generator = np.random.default_rng(seed)
    result = np.empty((count, len(labels)), labels.dtype)
    for key, rows in exchangeable.items():
        block = np.array(rows)
        order = generator.permuted(np.tile(np.arange(len(block)), (count, 1)), axis=1)
        drawn = labels[block][order]
        result[:, block] = generator.permuted(drawn, axis=2) if len(set(key)) == 1 else drawn
    return result


def permutation_tests(evaluations: Sequence[Evaluation], inputs: Inputs) -> dict[str, Null]:
    """Each model's test, if the settings ask for permutations. All get the same ones."""
    count, seed, nulls = inputs.settings.permutations, inputs.settings.random_seed, {}
    for each in evaluations if count else ():
        nulls[each.name] = permutation_test(each, inputs, count, seed)
        log.info("%s: p = %.3g by %d permutations", each.name, nulls[each.name].p, count)
    return nulls


def permutation_test(evaluation: Evaluation, inputs: Inputs, count: int, seed: int) -> Null:
    """Test the first repeat's AUC, on its own folds.

    Labels are exchanged within site where there are several, so an effect of site is part of the
    null. Otherwise they are exchanged within folds, which keeps the folds stratified.
    """
    folds = [fold for fold in evaluation.folds if fold.repeat == 1]
    strata = np.empty(len(inputs), int)
    for fold in folds:
        strata[fold.test] = fold.number
    sites = inputs.cohort.phenotypes.get("site")
    if sites is not None and sites.nunique() > 1:
        # A column that is left out value by value is as much a site as the site itself.
        strata = sites.factorize()[0] + len(inputs) * strata * (folds[0].left_out is not None)

    def mean_auc(scores: list[Array], labels: Array) -> float:
        pairs = zip(scores, folds, strict=True)
        areas = [auc(s[f.test], labels[f.test]) for s, f in pairs if np.ptp(labels[f.test])]
        return float(np.mean(areas)) if areas else np.nan

    drawn = permute(evaluation.labels, strata, inputs.groups, count, seed)
    size = max(1, SCORES_PER_ROUND // (len(folds) * len(inputs)))
    permuted = []
    for start in range(0, count, size):
        batch = drawn[start : start + size]
        splits = [fold.split(labels, explain=False) for labels in batch for fold in folds]
        # A draw that leaves one class to train on keeps its place, with scores that say nothing.
        usable = [split for split in splits if np.ptp(split.labels)]
        fits = dict(zip(usable, evaluation.model.fit(inputs, usable), strict=True))
        scores = [fits[s].scores if s in fits else np.zeros(len(inputs)) for s in splits]
        for n, labels in enumerate(batch):
            permuted.append(mean_auc(scores[n * len(folds) : (n + 1) * len(folds)], labels))
    observed = mean_auc([fit.scores for fit in evaluation.fits[: len(folds)]], evaluation.labels)
    return Null(observed, np.array(permuted))
