"""Mass-univariate tests of edges, of pairs of networks and of the mean edge.

`edge_model.py` gives each test's own p-value. Here they are corrected for their number: by the
false discovery rate (Benjamini and Hochberg 1995), by the family-wise error of the largest
statistic (Westfall and Young 1993), and by the network-based statistic (Zalesky et al. 2010).

The last two take their null distributions from the sign-flipping score test of Hemerik et al.
(2020): each permutation gives every family's score a random sign. Everybody keeps their own site,
covariates, noise level and missing regions. Exchanging residuals between people would keep neither
of the last two, and finds differences that are not there when a small group is the noisier one.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse, special, stats

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.evaluation.edge_model import (
    ROUNDING,
    Design,
    EdgeFit,
    Noise,
    ScoreContributions,
    by_missing_subjects,
    fit_columns,
)
from bids_ecgcn.parallel.compute import Compute

PERMUTATIONS = 1000
PERMUTATIONS_PER_STEP = 500
COMPONENT_THRESHOLD = 0.005  # The p below which an edge joins a component
VALUES_PER_BLOCK = 2**19
MOST_COLUMNS = 4096


@dataclass(frozen=True, eq=False)
class Tests:
    """One family of tests, with a row for each thing that could be tested.

    With one tested column, `effect` is its coefficient: cases less controls, or the slope. With
    several groups it is the highest adjusted mean less the lowest, and each t is the root of an F.
    """

    sources: Array  # Positions among the regions, or among the networks
    targets: Array
    coefficients: Array  # (row, tested column)
    effect: Array
    t: Array  # Of ordinary least squares
    robust_t: Array  # Allows for unequal variances and for families
    p: Array  # Of `robust_t`, two-sided
    q: Array  # Benjamini and Hochberg's
    p_fwe: Array

    def __len__(self) -> int:
        return len(self.p)

    @property
    def means(self) -> Array:
        """(row, group): each of several groups' adjusted mean, less the first group's."""
        return np.insert(self.coefficients, 0, 0, axis=1)

    def table(self, measure: str, names: list[str]) -> pd.DataFrame:
        """`names` are those of the regions, or of the networks."""
        index = pd.Index(names, dtype=str)
        places = {"measure": measure, "source": index[self.sources], "target": index[self.targets]}
        numbers = {"effect": self.effect, "t": self.t, "p": self.p, "q": self.q}
        return pd.DataFrame({**places, **numbers, "p_fwe": self.p_fwe, "robust_t": self.robust_t})


@dataclass(frozen=True, eq=False)
class Component:
    """Connected edges that each pass a loose threshold. The p is the set's, not any one edge's."""

    rows: Array  # Of `Differences.edges`
    p_fwe: float


@dataclass(frozen=True, eq=False)
class Differences:
    edges: Tests
    components: list[Component]  # The network-based statistic, largest first
    networks: Tests  # Of the mean edge between two networks, or within one
    network_names: list[str]
    mean: Tests  # Of the mean of all edges: one row, or none if no edge could be tested


def find_differences(
    values: Array,
    edges: Edges,
    design: Design,
    networks: Sequence[str | None] | None = None,
    permutations: int = PERMUTATIONS,
    seed: int = 0,
    compute: Compute | None = None,
) -> Differences:
    """Test (subject, edge) values, which are NaN where a region is missing.

    `networks` names each region's network, if it has one. A pair of networks is tested by its mean
    edge, so that a large pair has no more chances than a small one. Edges that do not vary, or
    whose subjects cannot tell the tested columns from the covariates, are left out of everything.
    """
    signs = draw_signs(permutations, design.families.max() + 1, seed)
    codes, names = pd.factorize(pd.Series([None] * edges.regions if networks is None else networks))
    pairs, members = _network_pairs(codes, edges)
    everything = sparse.csr_array(np.ones((values.shape[1], 1)))
    sets = sparse.hstack([members, everything], format="csr")

    def test(given: Design) -> list[_ColumnTests]:
        tester = _Tester(given, Noise.of(values, given), signs, compute or Compute())
        found = tester.run(values, sets)
        return [found, tester.run(found.means[:, :-1]), tester.run(found.means[:, -1:])]

    found = test(design)
    if design.unadjusted:
        found = list(map(_ColumnTests.agreeing_with, found, test(design.unadjusted)))
    by_edge, by_pair, overall = found
    return Differences(
        by_edge.tests(*edges.cells),
        by_edge.components(*edges.cells),
        by_pair.tests(*pairs.T),
        [str(name) for name in names],
        overall.tests(*np.zeros((2, 1), int)),
    )


def _network_pairs(networks: Array, edges: Edges) -> tuple[Array, sparse.csr_array]:
    """The (pair, 2) networks that edges join, and the (edge, pair) matrix of which do."""
    ends = networks[np.column_stack(edges.cells)]
    named = np.flatnonzero((ends >= 0).all(axis=1))
    ends = ends if edges.directed else np.sort(ends)
    pairs, found = np.unique(ends[named], axis=0, return_inverse=True)
    return pairs, sparse.csr_array((np.ones(len(named)), (named, found)), (len(ends), len(pairs)))


@dataclass(frozen=True, eq=False)
class _SignFlips:
    """The null distributions that the corrections need."""

    largest: Array  # (permutation,): the largest statistic of any column
    passing: sparse.csr_array  # (permutation, column): which statistics have a p under the level


@dataclass(frozen=True, eq=False)
class _ColumnTests:
    """The tests of some columns, with the null distributions that correct them."""

    fit: EdgeFit
    observed: Array  # (column,): the score statistic without any flip
    null: _SignFlips
    means: Array  # (subject, set of columns)

    @property
    def tested(self) -> Array:
        return np.flatnonzero(~np.isnan(self.fit.p))

    def agreeing_with(self, other: Self) -> Self:
        """An intersection-union test: the weaker of two results, or none where the signs differ."""
        agree = np.sign(self.fit.robust_t) == np.sign(other.fit.robust_t)
        p = np.maximum(self.fit.p, np.where(agree, other.fit.p, 1))
        return replace(
            self,
            fit=replace(self.fit, p=p),
            observed=np.where(agree, np.minimum(self.observed, other.observed), 0),
            null=replace(self.null, largest=np.maximum(self.null.largest, other.null.largest)),
        )

    def tests(self, sources: Array, targets: Array) -> Tests:
        """`sources` and `targets` have the ends of every column, tested or not."""
        tested = self.tested
        coefficients, t, robust_t, p = (each[tested] for each in astuple(self.fit))
        spread = coefficients.max(axis=1, initial=0) - coefficients.min(axis=1, initial=0)
        effect = coefficients[:, 0] if coefficients.shape[1] == 1 else spread
        p_fwe = np.maximum(_permutation_p(self.observed[tested], self.null.largest), p)
        q = stats.false_discovery_control(p)
        return Tests(
            sources[tested], targets[tested], coefficients, effect, t, robust_t, p, q, p_fwe
        )

    def components(self, sources: Array, targets: Array) -> list[Component]:
        """The network-based statistic of Zalesky et al. (2010), by the number of edges."""
        rows = np.flatnonzero(self.fit.p[self.tested] < COMPONENT_THRESHOLD)
        columns = self.tested[rows]
        found = _component_labels(sources[columns], targets[columns])
        numbers, sizes = np.unique(found, return_counts=True)
        null = largest_components(self.null.passing, sources, targets)
        p = _permutation_p(sizes, null)
        order = np.argsort(-sizes, kind="stable")
        return [Component(rows[found == numbers[each]], float(p[each])) for each in order]


@dataclass(frozen=True, eq=False)
class _Tester:
    design: Design
    noise: Noise
    signs: Array  # (permutation, family) of 1 and -1
    compute: Compute

    def run(self, values: Array, sets: sparse.csr_array | None = None) -> _ColumnTests:
        """Test each column, and average the columns of each of the (column, set) `sets`.

        It is residuals that are averaged, so that lacking a strong edge does not lower a mean.
        """
        members = sparse.csr_array((values.shape[1], 0)) if sets is None else sets
        # Columns that lack the same subjects go into the same blocks, where they share a model.
        order = np.concat([np.arange(0), *by_missing_subjects(values)])
        size = int(np.clip(VALUES_PER_BLOCK // len(values), 1, MOST_COLUMNS))
        blocks = np.array_split(order, 1 + len(order) // size)

        def test(block: Array) -> tuple[EdgeFit, Array, _SignFlips, Array, Array]:
            fit, scores = fit_columns(values[:, block], self.design, self.noise)
            used = np.unique(members[block].indices)  # The sets that this block adds to
            present = ~np.isnan(scores.residuals)
            own = members[block][:, used]
            sums = np.array([np.where(present, scores.residuals, 0) @ own, present @ own])
            null = _flip(scores, self.signs, COMPONENT_THRESHOLD)
            return fit, scores.observed, null, used, sums

        fits, observed, nulls, used, sums = zip(*self.compute.map(test, blocks), strict=True)
        totals, counts = np.zeros((2, len(values), members.shape[1]))
        for columns, (total, count) in zip(used, sums, strict=True):
            totals[:, columns] += total
            counts[:, columns] += count
        back = np.argsort(order)
        by_field = zip(*map(astuple, fits), strict=True)
        passing = sparse.hstack([null.passing for null in nulls], format="csr")[:, back]
        return _ColumnTests(
            EdgeFit(*(np.concat(parts)[back] for parts in by_field)),
            np.concat(observed)[back],
            _SignFlips(np.max([null.largest for null in nulls], axis=0), passing),
            totals / np.where(counts > 0, counts, np.nan),
        )


def draw_signs(permutations: int, families: int, seed: int) -> Array:
    """(permutation, family) of 1 and -1."""
    bits = np.random.default_rng(seed).integers(2, size=(permutations, families), dtype="i1")
    return 2 * bits - 1


def critical_values(by_family: Array, level: float) -> Array:
    """(column,): the statistic that a share `level` of all flips of `by_family` exceed.

    A flipped statistic is bounded, so the quantile of chi-squared is too high for few families.
    This is the quantile of the scaled beta distribution with the flips' exact mean and variance
    (Pitman 1937).
    """
    tested = len(by_family)
    fourth_powers = np.sum(np.sum(by_family.astype(float) ** 2, axis=0) ** 2, axis=0)
    # A column that was not tested has scores of 0, and any threshold will do.
    bound = tested * (tested + 2) / np.where(fourth_powers > 0, fourth_powers, 1) - 2
    rest = np.maximum(bound - tested, ROUNDING)
    return bound * special.betainccinv(tested / 2, rest / 2, level)


def _flip(scores: ScoreContributions, signs: Array, level: float) -> _SignFlips:
    """The score statistic of each column under each row of (permutation, family) `signs`."""
    threshold = critical_values(scores.by_family, level)
    largest = []
    passing = []
    for start in range(0, len(signs), PERMUTATIONS_PER_STEP):
        step = signs[start : start + PERMUTATIONS_PER_STEP].astype(np.float32)
        statistics = np.sum((step @ scores.by_family) ** 2, axis=0)
        largest.append(statistics.max(axis=1, initial=0))
        passing.append(sparse.csr_array(statistics > threshold))
    return _SignFlips(np.concat(largest), sparse.vstack(passing))


def _permutation_p(observed: Array, null: Array) -> Array:
    """The share of permutations, the data's own among them, that reach each observed value."""
    below = np.searchsorted(np.sort(null), observed * (1 - 1e-5))  # Ties, up to float32's rounding
    return (1 + len(null) - below) / (1 + len(null))


def _component_labels(sources: Array, targets: Array) -> Array:
    """A number for each edge, shared by those that are connected, whatever their direction."""
    size = max(sources.max(initial=0), targets.max(initial=0)) + 1
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1][sources]


def largest_components(passing: sparse.csr_array, sources: Array, targets: Array) -> Array:
    """The number of edges in each permutation's largest component."""
    permutations, edges = passing.nonzero()
    # One graph holds them all, with separate nodes for each permutation.
    offsets = permutations * (max(sources.max(), targets.max()) + 1)
    found = _component_labels(offsets + sources[edges], offsets + targets[edges])
    largest = np.zeros(passing.shape[0], int)
    np.maximum.at(largest, permutations, np.bincount(found)[found])
    return largest
