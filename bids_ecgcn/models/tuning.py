"""Folds that are balanced in the target, and choices made on them inside a training set."""

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Target
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.inputs import Inputs


def stratified_folds(target: Target, groups: Array, folds: int, seed: int) -> Array:
    """Each subject's fold, with each group in one fold."""
    grouped, strata = len(np.unique(groups)) < len(groups), target.strata(folds)
    kind = StratifiedGroupKFold if grouped else StratifiedKFold
    splitter = kind(folds, shuffle=True, random_state=seed)
    result = np.empty(len(target), int)
    for fold, (_, test) in enumerate(splitter.split(strata, strata, groups if grouped else None)):
        result[test] = fold
    return result


def inner_folds(inputs: Inputs, split: Split) -> list[tuple[Array, Array]]:
    """(fit, check) positions within the training set. Empty if a class is too small to divide."""
    groups, target, most = inputs.groups[split.train], split.target, inputs.settings.inner_folds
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
    """The first with the best mean skill, from each fold's scores by each candidate."""
    skills = [
        [truth.skill(each) for each in fold] for fold, truth in zip(scores, truths, strict=True)
    ]
    defined = [fold for fold in skills if not np.isnan(fold[0])]
    return int(np.argmax(np.mean(defined, axis=0).round(9))) if defined else default
