"""A permutation test of the whole pipeline (Ojala and Garriga 2010).

Selection, tuning and training are all redone for each shuffle of the outcome. Shuffles respect
exchangeability blocks (Winkler et al. 2015): they stay within sites, and move families whole. The
p-value counts the true labels as one of the permutations (Phipson and Smyth 2010).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.metrics import LEVEL
from bids_ecgcn.models.base import Inputs, Model

# A round shares its label-free work and is saved as one. Its scores bound the memory it takes.
PERMUTATIONS_PER_ROUND = 500
SCORES_PER_ROUND = 2**23
DEFAULT_PERMUTATIONS = 1000
MOST_DRAWS = 200  # For each permutation that is kept
LABELS_DRAWN = 2**22
MOST_SUBJECTS = 2000  # Beyond so many, the default permutations would take most of the time


@dataclass(frozen=True, eq=False)
class PermutationTest:
    model: str  # The name of the one that was tested
    observed: float  # The headline metric, as a mean over folds
    permuted: Array  # (permutation,): the same under each shuffle

    @property
    def contradicts(self) -> bool:
        """The test failed, and not only because too few permutations were asked for."""
        return self.p > max(1 - LEVEL, 1 / (1 + len(self.permuted)))

    @property
    def too_few(self) -> bool:
        """No outcome of so few permutations would be significant."""
        return 1 / (1 + len(self.permuted)) > 1 - LEVEL

    @property
    def p(self) -> float:
        if np.isnan(self.observed):
            return np.nan
        below = self.permuted < self.observed - 1e-12  # Ties and NaN count against the model
        return (1 + np.sum(~below)) / (1 + len(self.permuted))


def permutations_for(model: Model, subjects: int, asked: int | None) -> int:
    """Unless a number was asked for, a model is tested where that costs little."""
    if asked is not None:
        return asked
    return DEFAULT_PERMUTATIONS if model.permutes_cheaply and subjects <= MOST_SUBJECTS else 0


def permute(labels: Array, strata: Array, groups: Array, count: int, seed: int) -> Array:
    """(permutation, subject) labels, exchanged only within strata.

    A group takes the labels of another group of its size and strata, in a random order, so that
    relatives stay as alike as they were.
    """
    members = defaultdict(list)
    exchangeable = defaultdict(list)
    for subject in np.argsort(strata, kind="stable"):
        members[groups[subject]].append(subject)
    for subjects in members.values():
        exchangeable[tuple(strata[subjects])].append(subjects)
    generator = np.random.default_rng(seed)
    result = np.empty((count, len(labels)), labels.dtype)
    for key, rows in exchangeable.items():
        block = np.array(rows)  # (group, member)
        order = generator.permuted(np.tile(np.arange(len(block)), (count, 1)), axis=1)
        drawn = labels[block][order]
        if len(set(key)) == 1:  # Members of one stratum can change places too
            drawn = generator.permuted(drawn, axis=2)
        result[:, block] = drawn
    return result


def permutation_test(
    evaluation: Evaluation,
    inputs: Inputs,
    batch: pd.Series | None,
    count: int,
    seed: int,
) -> PermutationTest:
    """Test the first repeat's headline metric, on its own folds.

    Labels are exchanged within each value of `batch`, such as the site, so that its effect is part
    of the null. Without one they are exchanged within folds, which keeps the folds stratified.
    """
    folds = [fold for fold in evaluation.folds if fold.repeat == 1]
    drawn = _draws(evaluation.target, folds, batch, inputs.groups, count, seed)
    size = int(np.clip(SCORES_PER_ROUND // (len(folds) * len(inputs)), 1, PERMUTATIONS_PER_ROUND))
    if evaluation.model.permutes_cheaply:
        size = DEFAULT_PERMUTATIONS
    work = inputs.cache.work
    splits = checksum(*(fold.split(evaluation.target).checksum for fold in folds))
    tested = checksum(*(fold.test for fold in folds))
    read = evaluation.model.checksum(inputs)
    permuted = []
    for start in range(0, count, size):
        some = drawn[start : start + size]
        key = ("permutations", read, splits, tested, checksum(some))
        permuted.append(work.get(key, partial(_refit, evaluation, inputs, folds, some)))
    observed = evaluation.by_fold[evaluation.target.headline].iloc[: len(folds)].mean()
    # Where sites leave little to exchange, a draw can be the true labelling. It must tie, however
    # a model rounds its permutations.
    unchanged = (drawn == evaluation.target.values).all(axis=1)
    return PermutationTest(
        evaluation.name, float(observed), np.where(unchanged, observed, np.concat(permuted))
    )


def _draws(
    target: Target,
    folds: Sequence[Fold],
    batch: pd.Series | None,
    groups: Array,
    count: int,
    seed: int,
) -> Array:
    """(permutation, subject) labels, under which as many folds can be scored as under the truth.

    The folds were stratified by the true labels. A shuffle across them leaves small folds with one
    group alone, and a mean over the remaining few would vary more than the true one could. So more
    shuffles are drawn than needed, and those that spoil the fewest folds are kept.
    """
    fold_of = np.empty(len(target), int)
    for fold in folds:
        fold_of[fold.test] = fold.number
    if batch is None:
        return permute(target.values, fold_of, groups, count, seed)
    strata = batch.factorize()[0]
    if folds[0].left_out is not None:  # A column that is left out value by value is a batch too.
        return permute(target.values, strata + len(target) * fold_of, groups, count, seed)
    draws = int(np.clip(LABELS_DRAWN // (count * len(target)), 1, MOST_DRAWS))
    drawn = permute(target.values, strata, groups, count * draws, seed)
    labellings = np.vstack([target.values, drawn])
    spoilt = np.sum([np.ptp(labellings[:, fold.test], axis=1) == 0 for fold in folds], axis=0)
    beyond_truth = np.maximum(spoilt[1:] - spoilt[0], 0)
    return drawn[np.argsort(beyond_truth, kind="stable")[:count]]


def _refit(evaluation: Evaluation, inputs: Inputs, folds: Sequence[Fold], drawn: Array) -> Array:
    """The mean over folds of the headline metric, for (permutation, subject) outcomes."""
    target = evaluation.target
    targets = [replace(target, values=values) for values in drawn]
    splits = [[fold.split(each, explain=False) for each in targets] for fold in folds]
    usable = [split for own in splits for split in own if split.target.learnable]
    found = dict(zip(usable, evaluation.model.held_out_scores(inputs, usable), strict=True))
    by_fold = pd.DataFrame()
    for fold, own in zip(folds, splits, strict=True):
        held_out = own[0].held_out(len(inputs))
        # A draw that leaves a group out of training keeps its place, with scores that say nothing.
        blank = target.guess(len(held_out))
        scores = np.array([found.get(split, blank) for split in own])
        tested = scores[:, np.isin(held_out, fold.test)]
        by_fold[fold.number] = target.performances(drawn[:, fold.test], tested)
    return by_fold.mean(axis=1).to_numpy()
