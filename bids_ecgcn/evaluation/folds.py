"""Who is held out when. Every model of an analysis gets the same folds."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.base import Split, stratified_folds
from bids_ecgcn.settings import GroupSettings


@dataclass(frozen=True, eq=False)
class Fold:
    repeat: int  # From 1
    number: int  # From 1
    train: Array
    test: Array
    seed: int
    left_out: str | None = None  # The value of --fold-column that is tested

    def split(self, labels: Array, explain: bool = True) -> Split:
        """What a classifier is given: of everyone's labels, the training subjects' alone."""
        return Split(self.train, labels[self.train], self.seed, explain)


def identical(runs: Sequence[Sequence[Array]]) -> list[list[int]]:
    """The sets of subjects who share a run with the very same values, from each subject's runs."""
    owners = defaultdict(set)
    for subject, own in enumerate(runs):
        for series in own:
            owners[hashlib.sha256(series[np.isfinite(series)].data).digest()].add(subject)
    return [sorted(subjects) for subjects in owners.values() if len(subjects) > 1]


def independent_units(twins: list[list[int]], families: pd.Series | None, subjects: int) -> Array:
    """A number per subject, shared by those who must stay on one side of every split."""
    related = [] if families is None else families.groupby(families.to_numpy()).indices.values()
    together = DisjointSet(range(subjects))
    for members in (*twins, *related):
        for one, other in pairwise(members):
            together.merge(one, other)
    return pd.factorize(np.array([together[subject] for subject in range(subjects)]))[0]


def plan_folds(
    labels: Array, groups: Array, values: pd.Series | None, settings: GroupSettings
) -> list[Fold]:
    """The folds that the settings ask for; `values` are those of the fold column, if any."""
    if values is not None:
        return leave_out_folds(values, labels, groups, settings.random_seed)
    repeats = settings.repeats or default_repeats(len(labels))
    return repeated_folds(labels, groups, settings.folds, repeats, settings.random_seed)


def default_repeats(subjects: int) -> int:
    """The luck of one division into folds matters most in small cohorts."""
    return 5 if subjects < 100 else 3 if subjects < 300 else 1


def repeated_folds(labels: Array, groups: Array, folds: int, repeats: int, seed: int) -> list[Fold]:
    """Stratified folds that keep each group together."""
    for label, name in ((1, "cases"), (0, "controls")):
        if (count := len(np.unique(groups[labels == label]))) < folds:
            remedy = f"use --folds {count} or fewer" if count >= 2 else "at least 2 are needed"
            raise InputError(f"{count} independent {name} cannot fill {folds} folds; {remedy}.")
    result = []
    for repeat in range(1, repeats + 1):
        place = stratified_folds(labels, groups, folds, _seed(seed, repeat, 0))
        for number, fold in enumerate(np.unique(place), 1):
            train, test = np.flatnonzero(place != fold), np.flatnonzero(place == fold)
            result.append(Fold(repeat, number, train, test, _seed(seed, repeat, number)))
    return _trainable(result, labels)


def leave_out_folds(values: pd.Series, labels: Array, groups: Array, seed: int) -> list[Fold]:
    """One fold per value. Relatives of its subjects under other values sit that fold out."""
    if values.isna().any():
        raise InputError(f"Some subjects have no {values.name}; leave them out or fill it in.")
    if values.nunique() < 2:
        raise InputError(f"--fold-column {values.name} needs at least 2 different values.")
    result = []
    for number, value in enumerate(sorted(values.unique()), 1):
        test = np.flatnonzero(values == value)
        train = np.flatnonzero(~np.isin(groups, groups[test]))
        result.append(Fold(1, number, train, test, _seed(seed, 1, number), str(value)))
    return _trainable(result, labels)


def _trainable(folds: list[Fold], labels: Array) -> list[Fold]:
    for fold in folds:
        if len(np.unique(labels[fold.train])) < 2:
            raise InputError(
                f"Leaving out {fold.left_out or f'fold {fold.number}'} leaves no cases or no "
                "controls to train on: diagnosis cannot be told apart from that grouping."
            )
    return folds


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
