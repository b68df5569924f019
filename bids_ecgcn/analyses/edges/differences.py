"""Every test of one connectivity measure against one design."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd
from scipy import sparse, stats

from bids_ecgcn.analyses.edges import resampling
from bids_ecgcn.analyses.edges.design import Design
from bids_ecgcn.analyses.edges.linear import Fit, Noise, by_missing_subjects, fit_columns
from bids_ecgcn.analyses.edges.results import Component, Differences, Tests
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.parallel.compute import Compute

PERMUTATIONS = 1000
COMPONENT_THRESHOLD = 0.005  # The p below which an edge joins a component
VALUES_PER_BLOCK, MOST_COLUMNS = 2**19, 4096
LARGEST_CORRELATION = 1 - 1e-6


def fisher_z(correlations: Array) -> Array:
    return np.arctanh(np.clip(correlations, -LARGEST_CORRELATION, LARGEST_CORRELATION))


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
    signs = resampling.draw_signs(permutations, design.families.max() + 1, seed)
    tester = _Tester(design, Noise.of(values, design), signs, compute or Compute())
    codes, names = pd.factorize(pd.Series([None] * edges.regions if networks is None else networks))
    pairs, members = _network_pairs(codes, edges)
    everything = sparse.csr_array(np.ones((values.shape[1], 1)))
    outcome = tester.run(values, sparse.hstack([members, everything], format="csr"))
    return Differences(
        outcome.tests(*edges.cells),
        outcome.components(*edges.cells),
        tester.run(outcome.means[:, :-1]).tests(*pairs.T),
        [str(name) for name in names],
        tester.run(outcome.means[:, -1:]).tests(*np.zeros((2, 1), int)),
    )


def _network_pairs(networks: Array, edges: Edges) -> tuple[Array, sparse.csr_array]:
    """The (pair, 2) networks that edges join, and the (edge, pair) matrix of which do."""
    ends = networks[np.column_stack(edges.cells)]
    named = np.flatnonzero((ends >= 0).all(axis=1))
    ends = ends if edges.directed else np.sort(ends)
    pairs, found = np.unique(ends[named], axis=0, return_inverse=True)
    return pairs, sparse.csr_array((np.ones(len(named)), (named, found)), (len(ends), len(pairs)))


@dataclass(frozen=True, eq=False)
class _Outcome:
    fit: Fit
    observed: Array
    null: resampling.Null
    means: Array  # (subject, set of columns)

    @property
    def tested(self) -> Array:
        return np.flatnonzero(~np.isnan(self.fit.p))

    def tests(self, sources: Array, targets: Array) -> Tests:
        coefficients, t, robust_t, p = (each[self.tested] for each in astuple(self.fit))
        spread = coefficients.max(axis=1, initial=0) - coefficients.min(axis=1, initial=0)
        effect = coefficients[:, 0] if coefficients.shape[1] == 1 else spread
        p_fwe = np.maximum(resampling.exceeded(self.observed[self.tested], self.null.largest), p)
        places = sources[self.tested], targets[self.tested]
        q = stats.false_discovery_control(p)
        return Tests(*places, coefficients, effect, t, robust_t, p, q, p_fwe)

    def components(self, sources: Array, targets: Array) -> list[Component]:
        """The network-based statistic of Zalesky et al. (2010), by the number of edges."""
        rows = np.flatnonzero(self.fit.p[self.tested] < COMPONENT_THRESHOLD)
        found = resampling.components(sources[self.tested[rows]], targets[self.tested[rows]])
        numbers, sizes = np.unique(found, return_counts=True)
        null = resampling.largest_components(self.null.passing, sources, targets)
        p = resampling.exceeded(sizes, null)
        order = np.argsort(-sizes, kind="stable")
        return [Component(rows[found == numbers[each]], float(p[each])) for each in order]


@dataclass(frozen=True, eq=False)
class _Tester:
    design: Design
    noise: Noise
    signs: Array
    compute: Compute

    def run(self, values: Array, sets: sparse.csr_array | None = None) -> _Outcome:
        """Test each column, and average the columns of each of the (column, set) `sets`.

        It is residuals that are averaged, so that lacking a strong edge does not lower a mean.
        """
        members = sparse.csr_array((values.shape[1], 0)) if sets is None else sets
        order = np.concat([np.arange(0), *by_missing_subjects(values)])
        size = int(np.clip(VALUES_PER_BLOCK // len(values), 1, MOST_COLUMNS))
        blocks = np.array_split(order, 1 + len(order) // size)

        def test(block: Array) -> tuple[Fit, Array, resampling.Null, Array, Array]:
            fit, scores = fit_columns(values[:, block], self.design, self.noise)
            used = np.unique(members[block].indices)
            present = ~np.isnan(scores.residuals)
            own = members[block][:, used]
            sums = np.array([np.where(present, scores.residuals, 0) @ own, present @ own])
            null = resampling.resample(scores, self.signs, COMPONENT_THRESHOLD)
            return fit, scores.observed, null, used, sums

        fits, observed, nulls, used, sums = zip(*self.compute.map(test, blocks), strict=True)
        totals, counts = both = np.zeros((2, len(values), members.shape[1]))
        for columns, each in zip(used, sums, strict=True):
            both[..., columns] += each
        back = np.argsort(order)
        passing = sparse.hstack([null.passing for null in nulls], format="csr")[:, back]
        return _Outcome(
            Fit(*(np.concat(parts)[back] for parts in zip(*map(astuple, fits), strict=True))),
            np.concat(observed)[back],
            resampling.Null(np.max([null.largest for null in nulls], axis=0), passing),
            totals / np.where(counts > 0, counts, np.nan),
        )
