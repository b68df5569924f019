"""Parts of a cohort that reviewers ask about: those who lay still, matched groups, fewer people."""

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation.folds import Fold

USUAL_LIMIT = 0.2  # mm
CALIPERS = (1.0, 0.5, 0.25, 0.1, 0.05)  # In SDs of each number
BALANCED = 0.1  # The standardised difference in means that is usually called negligible


def stricter_limit(motion: pd.Series) -> float:
    """The usual one if it removes from a twentieth to half of the people; else the top quartile."""
    if 0.05 <= (motion.dropna() > USUAL_LIMIT).mean() <= 0.5:
        return USUAL_LIMIT
    return float(f"{motion.quantile(0.75):.2g}")


def matched(target: Groups, known: pd.DataFrame) -> tuple[Array, float]:
    """Who is in equally large groups, with the largest standardised difference that is left.

    Each member of the smallest group gets a partner in every other: the same in each category, and
    near in each number. The caliper narrows until the means are balanced. No score plays a part.
    """
    numbers = known.select_dtypes("number")
    standard = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    cells = np.zeros(len(known), int)
    for _, labels in known.drop(columns=numbers.columns).items():
        cells = cells * (labels.nunique() + 1) + labels.factorize()[0]
    complete = known.notna().all(axis=1).to_numpy()
    members = [np.flatnonzero(complete & (target.values == n)) for n in range(len(target.names))]
    anchors, *others = sorted(members, key=len)
    for caliper in CALIPERS:
        partners = [_partners(anchors, own, standard, cells, caliper) for own in others]
        sets = np.array([anchors, *partners])
        sets = sets[:, (sets >= 0).all(axis=0)]
        left = np.ptp(standard[sets].mean(axis=1), axis=0).max(initial=0) if sets.size else np.nan
        if not left >= BALANCED:
            break
    return np.isin(np.arange(len(target)), sets), float(left)


def _partners(anchors: Array, pool: Array, numbers: Array, cells: Array, caliper: float) -> Array:
    """Each anchor's, or -1: as many pairs as there can be, and then the nearest ones."""
    distances = np.zeros((len(anchors), len(pool)))
    if numbers.size:
        distances = cdist(numbers[anchors], numbers[pool], "chebyshev")
    allowed = (distances <= caliper) & (cells[anchors, None] == cells[pool])
    rows, columns = linear_sum_assignment(np.where(allowed, distances, caliper * len(anchors) + 1))
    partners = np.full(len(anchors), -1)
    partners[rows] = np.where(allowed[rows, columns], pool[columns], -1)
    return partners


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
