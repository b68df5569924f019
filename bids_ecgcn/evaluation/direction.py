"""Which way the group's edges point, where the subjects agree on it.

Each subject gives each pair of regions a signed measure of direction from the skew of its signals
(`connectivity/directed.py`), whose meaning depends on the sign of the inputs' skew. One-sample
t-tests across subjects test both. An arrow needs the two together (an intersection-union test),
and Benjamini and Hochberg's procedure controls the false discovery rate over pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.connectivity.directed import input_skew, unbiased_orientation
from bids_ecgcn.connectivity.series import check_series, mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.parallel.compute import Compute

FDR = 0.05


@dataclass(frozen=True, eq=False)
class Directions:
    """An entry per pair of regions, turned so that the evidence favours source -> target."""

    sources: Array
    targets: Array
    evidence: Array
    t: Array
    p: Array
    q: Array
    skew: float  # The subjects' mean `input_skew`
    skew_p: float
    halves_agree: float  # The share of pairs that two halves of the cohort turn the same way
    halves_agree_oriented: float  # The same for the pairs that one half orients on its own

    @property
    def oriented(self) -> Array:
        return self.q <= FDR


def group_orientation(
    series: Sequence[Array],
    support: Array | None = None,
    groups: Array | None = None,
    seed: int = 0,
    compute: Compute | None = None,
) -> Directions:
    """Test `orientation` across subjects, for each pair that `support` joins either way.

    An arrow needs both a consistent asymmetry and a skew whose sign is known, so a pair's p-value
    is the larger of the two. Subjects of one group count as one.

    Parameters
    ----------
    series : list of (volume, region) arrays
    support : (source, target) array of bool, optional
        The pairs to test, such as `GroupSparseEC.support_`; by default all.
    groups : (subject,) array, optional
        Families or people.
    seed : int
        Divides the cohort into the two halves whose agreement is reported.

    Returns
    -------
    Directions
        For each pair, `sources`, `targets`, `evidence`, `q`, and whether it is `oriented`.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import group_orientation
    >>> series = np.random.default_rng(0).exponential(size=(30, 200, 2))
    >>> series[:, :, 1] += series[:, :, 0]
    >>> found = group_orientation(series)
    >>> found.sources[found.oriented].tolist(), found.targets[found.oriented].tolist()
    ([0], [1])
    """
    check_series(series)
    regions = np.shape(series[0])[1]
    joined = np.ones((regions, regions), bool)
    if support is not None:
        if np.shape(support) != joined.shape or np.asarray(support).dtype != bool:
            raise InputError(f"support must be {regions} x {regions} booleans, as `support_` is.")
        joined = support | support.T
    return directions_of(orientations(series, joined, compute or Compute()), joined, groups, seed)


def orientations(series: Sequence[Array], joined: Array, compute: Compute) -> Array:
    """(subject, pair): the measure for each `joined` pair, and in a last column the skew."""
    first, second = np.nonzero(np.triu(joined, 1))
    rows = np.empty((len(series), len(first) + 1), np.float32)

    def measure(subject: int) -> None:
        rows[subject, :-1] = unbiased_orientation(series[subject])[first, second]
        rows[subject, -1] = input_skew(series[subject])

    compute.map(measure, range(len(series)))
    return rows


def directions_of(rows: Array, joined: Array, groups: Array | None, seed: int) -> Directions:
    """Test everyone's `orientations`."""
    first, second = np.nonzero(np.triu(joined, 1))
    if groups is not None and len(np.unique(groups)) < len(groups):
        rows = np.array([_mean_or_nan(rows[groups == group]) for group in np.unique(groups)])
    evidence, t, p, q = _test(rows)
    forward = evidence >= 0
    skew = rows[:, -1:].astype(float)
    _, _, skew_p = _t_test(skew)
    return Directions(
        np.where(forward, first, second),
        np.where(forward, second, first),
        np.abs(evidence),
        np.abs(t),
        p,
        q,
        float(skew.mean()),
        float(skew_p[0]),
        *_split_half(rows, seed),
    )


def _test(rows: Array) -> tuple[Array, Array, Array, Array]:
    """Evidence, t, p and q per pair, from (subject, pair) rows that end in the subject's skew."""
    columns = column_pieces(rows.shape[1], len(rows))
    mean, t, p = np.hstack([_t_test(rows[:, some].astype(float)) for some in columns])
    polarity = -1 if mean[-1] < 0 else 1
    p = np.maximum(p[:-1], p[-1])
    return polarity * mean[:-1], t[:-1], p, stats.false_discovery_control(p)


def _t_test(rows: Array) -> tuple[Array, Array, Array]:
    """The mean, t and two-sided p of each column against zero, skipping NaN."""
    count = np.isfinite(rows).sum(axis=0)
    mean = mean_of_present(rows)
    freedom = np.maximum(count - 1, 1)
    error = np.sqrt(np.nansum((rows - mean) ** 2, axis=0) / freedom / np.maximum(count, 1))
    t = mean / np.where(error > 0, error, np.inf)
    return mean, t, 2 * stats.t.sf(np.abs(t), freedom)


def _split_half(rows: Array, seed: int) -> tuple[float, float]:
    """Split-half reliability: the share of all pairs, and of oriented ones, that keep their way."""
    halves = np.array_split(np.random.default_rng(seed).permutation(len(rows)), 2)
    one, _, _, one_q = _test(rows[halves[0]])
    other, _, _, other_q = _test(rows[halves[1]])
    agree = one * other > 0
    oriented = np.concat([agree[one_q <= FDR], agree[other_q <= FDR]])
    return pd.Series(agree).mean(), pd.Series(oriented).mean()  # NaN where there are none


def _mean_or_nan(rows: Array) -> Array:
    return np.where(np.isnan(rows).all(axis=0), np.nan, mean_of_present(rows))
