"""Who is held out when. Every model of an analysis gets the same folds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_ecgcn.data import Array
from bids_ecgcn.errors import InputError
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
