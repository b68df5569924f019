"""Who is held out when, and the subsamples on which a result is tried again.

Cross-validation is repeated stratified k-fold, or leaves out one value of a column (such as a site)
at a time. Either way it is grouped: relatives, and one person's scans, stay on one side of every
split. Every model of an analysis gets the same folds.

The checks of robustness take subsamples: people who moved little, groups matched within calipers
by optimal assignment (Rosenbaum 1989), and nested shares of a training set for a learning curve.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Number, Target
from bids_ecgcn.evaluation.copies import Match
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.selection import stratified_folds
from bids_ecgcn.settings.group import FoldSettings

SMALLEST_BASIS = 20  # For `Split.basis` to be of use

USUAL_LIMIT = 0.2  # Of mean framewise displacement, in mm
CALIPERS = (1.0, 0.5, 0.25, 0.1, 0.05)  # In SDs of each number
BALANCED = 0.1  # The standardised difference in means that is usually called negligible


@dataclass(frozen=True, eq=False)
class Fold:
    """One division into training and test subjects, both given by their positions."""

    repeat: int  # From 1
    number: int  # From 1
    train: Array
    test: Array
    seed: int
    left_out: str | None = None  # The value of --fold-column that is tested
    basis: Array | None = None  # As in a `Split`

    def split(self, target: Target, explain: bool = True) -> Split:
        """What a model is given: of everyone's outcomes, the training subjects' alone."""
        return Split(self.train, target[self.train], self.seed, explain, basis=self.basis)

    def among(self, train: Array, test: Array) -> "Fold":
        """The fold with the same number and seed, but other subjects."""
        return replace(self, train=train, test=test, basis=None)


def independent_units(
    subjects: int, shared: Sequence[Array | pd.Series] = (), pairs: Sequence[Match] = ()
) -> Array:
    """A number per subject, shared by those who must stay on one side of every split.

    They are the `pairs`, and those with the same known value in any of the `shared` columns.
    """
    together = DisjointSet(range(subjects))
    for match in pairs:
        together.merge(match.first, match.second)
    for values in map(np.asarray, shared):
        for members in pd.Series(values).groupby(values).indices.values():
            for one, other in pairwise(members):
                together.merge(one, other)
    return pd.factorize(np.array([together[subject] for subject in range(subjects)]))[0]


def plan_folds(
    target: Target, groups: Array, values: pd.Series | None, settings: FoldSettings, seed: int
) -> list[Fold]:
    """The folds that the settings ask for; `values` are those of the fold column, if any."""
    if values is not None:
        return leave_out_folds(values, target, groups, seed)
    repeats = settings.repeats or default_repeats(len(target))
    return repeated_folds(target, groups, settings.folds, repeats, seed)


def default_repeats(subjects: int) -> int:
    """The luck of one division into folds matters most in small cohorts."""
    if subjects < 100:
        return 5
    return 3 if subjects < 300 else 1


def repeated_folds(
    target: Target, groups: Array, folds: int, repeats: int, seed: int
) -> list[Fold]:
    """Stratified folds that keep each group together."""
    _check_fillable(target, groups, folds)
    result = []
    for repeat in range(1, repeats + 1):
        place = stratified_folds(target, groups, folds, _seed(seed, repeat, 0))
        own = []
        for number, fold in enumerate(np.unique(place), 1):
            train = np.flatnonzero(place != fold)
            test = np.flatnonzero(place == fold)
            own.append(Fold(repeat, number, train, test, _seed(seed, repeat, number)))
        result += _with_basis(own)
    return _trainable(result, target)


def leave_out_folds(values: pd.Series, target: Target, groups: Array, seed: int) -> list[Fold]:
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
    return _trainable(_with_basis(result), target)


def stricter_limit(motion: pd.Series) -> float:
    """A limit on (subject,) mean FD, for the subsample of people who moved little.

    It is the usual one if that removes from a twentieth to half of them, or else the top quartile.
    """
    if 0.05 <= (motion.dropna() > USUAL_LIMIT).mean() <= 0.5:
        return USUAL_LIMIT
    return float(f"{motion.quantile(0.75):.2g}")


def matched(target: Groups, known: pd.DataFrame) -> tuple[Array, float]:
    """A (subject,) mask of matched groups, and the largest standardised difference that is left.

    Each member of the smallest group gets a partner in every other: the same in each category, and
    near in each number. The caliper narrows until the means are balanced. No score plays a part.
    """
    numbers = known.select_dtypes("number")
    standard = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    cells = np.zeros(len(known), int)  # One number for each combination of categories
    for _, labels in known.drop(columns=numbers.columns).items():
        cells = cells * (labels.nunique() + 1) + labels.factorize()[0]
    complete = known.notna().all(axis=1).to_numpy()
    members = [np.flatnonzero(complete & (target.values == n)) for n in range(len(target.names))]
    anchors, *others = sorted(members, key=len)
    for caliper in CALIPERS:
        partners = [_partners(anchors, own, standard, cells, caliper) for own in others]
        sets = np.array([anchors, *partners])  # (group, matched set)
        sets = sets[:, (sets >= 0).all(axis=0)]
        if not sets.size:
            return np.zeros(len(target), bool), np.nan
        imbalance = np.ptp(standard[sets].mean(axis=1), axis=0).max(initial=0)
        if np.isnan(imbalance) or imbalance < BALANCED:
            break
    return np.isin(np.arange(len(target)), sets), float(imbalance)


def thinned(fold: Fold, share: float, target: Target, families: Array) -> Fold:
    """The same test people, and a random share of each stratum's training families.

    A smaller share is part of a larger one, so that a learning curve differs only in size.
    """
    shuffled = np.random.default_rng(fold.seed).permutation(fold.train)
    strata = pd.Series(target[shuffled].strata(10)).groupby(families[shuffled], sort=False).first()
    by_stratum = strata.groupby(strata)
    places = (by_stratum.cumcount() + 0.5) / by_stratum.transform("size")
    chosen = np.isin(families[fold.train], places.index[places < share])
    return fold.among(fold.train[chosen], fold.test)


def _with_basis(folds: list[Fold]) -> list[Fold]:
    """Give each half of a repeat's folds the people whom all of that half train on."""
    result = []
    for half in (folds[: len(folds) // 2], folds[len(folds) // 2 :]):
        if len(half) > 1:
            basis = reduce(np.intersect1d, [fold.train for fold in half])
            if len(basis) >= SMALLEST_BASIS:
                half = [replace(fold, basis=basis) for fold in half]
        result += half
    return result


def _check_fillable(target: Target, groups: Array, folds: int) -> None:
    if isinstance(target, Groups):
        counts = [len(np.unique(groups[target.values == n])) for n in range(len(target.names))]
        count = min(counts)
        who = f"people labelled {target.names[np.argmin(counts)]}"
        most = count
        least = 2
    else:
        count = len(np.unique(groups))
        who = "people"
        most = count // Number.FEWEST
        least = 2 * Number.FEWEST
    if most < folds:
        remedy = f"use --folds {most} or fewer" if most >= 2 else f"at least {least} are needed"
        raise InputError(f"{count} independent {who} cannot fill {folds} folds; {remedy}.")


def _trainable(folds: list[Fold], target: Target) -> list[Fold]:
    lacking = "a whole group" if isinstance(target, Groups) else "all variation"
    for fold in folds:
        if not target[fold.train].learnable:
            raise InputError(
                f"Leaving out {fold.left_out or f'fold {fold.number}'} takes {lacking} from the "
                f"training set: {target.column} cannot be told apart from that grouping."
            )
    return folds


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _partners(anchors: Array, pool: Array, numbers: Array, cells: Array, caliper: float) -> Array:
    """Each anchor's partner in the `pool`, or -1: the most pairs, at the least distance."""
    distances = np.zeros((len(anchors), len(pool)))
    if numbers.size:
        distances = cdist(numbers[anchors], numbers[pool], "chebyshev")
    allowed = (distances <= caliper) & (cells[anchors, None] == cells[pool])
    forbidden = caliper * len(anchors) + 1  # Costs more than all allowed pairs together
    rows, columns = linear_sum_assignment(np.where(allowed, distances, forbidden))
    partners = np.full(len(anchors), -1)
    partners[rows] = np.where(allowed[rows, columns], pool[columns], -1)
    return partners
