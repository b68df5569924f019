"""Which columns of a table are confounds, whatever they are called.

A confound goes with the outcome, and the scans give it away among people of the same outcome. A
site does both. A symptom score that only reflects the diagnosis does the first alone.

Columns are taken by forward selection, each given the outcome and the columns before it, because a
questionnaire that two sites score differently gives nothing away once the site is known. There are
three tests, with Bonferroni's correction:

- a kernel test (the Hilbert-Schmidt independence criterion; Gretton et al. 2008), for a column
  that changes many connections in any way;
- a partial correlation with the pattern that tells the outcomes apart, over all views of a scan;
- the same over the few strongest connections alone.

A column that all but restates the outcome would leave nobody to compare, and is most often a
measure of the illness itself. It counts only if the kernel test leaves no doubt.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.linalg import orth

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.confounds import are_bands, divides
from bids_ecgcn.evaluation.edge_model import residualise

LEVEL = 0.05
STRICT_LEVEL = 0.005
ASSOCIATION_LEVEL = 0.2  # Lenient, because allowing for a harmless column costs little
RESTATING_AUC = 0.9
RESTATING_CORRELATION = 0.7
STRONGEST_CONNECTIONS = 10
LARGEST_Z = 4  # Of one person's connection, so that no outlier decides a test
MOST_TAKEN = 20
MOST_RETESTED = 50  # After the first round, of the columns that came nearest
FEWEST_DEGREES_OF_FREEDOM = 10
ROUNDING = 1e-6


class Screened(StrEnum):
    """What the tests made of a column, as confounds.tsv words it."""

    CONFOUND = "It goes with the outcome, and the scans give it away."
    UNRELATED = "It does not go with the outcome."
    NOT_IN_SCANS = "The scans do not give it away among people of the same outcome."
    REDUNDANT = "It says nothing beyond the outcome and the other confounds."
    UNTESTED = "Too few people are left to test it."


def screen(
    columns: Sequence[pd.Series],
    target: Target,
    given: pd.DataFrame,
    views: Mapping[str, Array],
    suspected: Collection[str] = (),
) -> list[Screened]:
    """A result for each of the (subject,) `columns`, whose subjects must be unrelated.

    `given` holds the (subject, variable) confounds that are known already, and `views` the
    (subject, feature) descriptions of the scans, of which `pearson` is one. A `suspected` column
    gets all the tests, however closely it follows the outcome.
    """
    candidates = [_Candidate.of(each, target, each.name in suspected) for each in columns]
    tests = max(sum(each.associated for each in candidates), 1)
    found = dict.fromkeys(candidates, Screened.UNTESTED)
    taken = [np.ones((len(target), 1)), *(_coded(each) for _, each in given.items())]
    scans = _Scans.of(views)
    waiting = candidates
    for _ in range(MOST_TAKEN):
        comparison = _Comparison.of(scans, target, np.hstack(taken))
        if comparison.freedom < FEWEST_DEGREES_OF_FREEDOM:
            break
        margins = {each: comparison.margin(each) * tests for each in waiting}
        for each, margin in margins.items():
            found[each] = Screened.REDUNDANT if np.isnan(margin) else Screened.NOT_IN_SCANS
        waiting = [each for each in waiting if not np.isnan(margins[each])]
        waiting = sorted(waiting, key=margins.__getitem__)[:MOST_RETESTED]
        passing = [each for each in waiting if margins[each] < 1]
        if not passing:
            break
        best = min(passing, key=lambda each: each.restates)
        found[best] = Screened.CONFOUND
        taken.append(best.coded)
        waiting.remove(best)
    return [found[each] if each.associated else Screened.UNRELATED for each in candidates]


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A column that may be a confound."""

    coded: Array  # (subject, column), as `_coded` gives it
    known: Array  # (subject,): who has a value
    associated: bool  # With the outcome
    restates: bool  # It all but restates the outcome

    @classmethod
    def of(cls, column: pd.Series, target: Target, suspected: bool) -> Self:
        coded = _coded(column)
        # A blank among categories is one more, as where a column is ticked or left empty.
        known = column.notna().to_numpy() | (not pd.api.types.is_numeric_dtype(column))
        associated = _association(coded, target) < ASSOCIATION_LEVEL
        return cls(coded, known, associated, not suspected and _restates(column, target))


@dataclass(frozen=True, eq=False)
class _Scans:
    """What the tests need of everyone's scans."""

    kernel: Array  # (subject, subject)
    connections: Array  # (subject, connection), z-scored

    @classmethod
    def of(cls, views: Mapping[str, Array]) -> Self:
        return cls(kernel_of(views), _standardised(views["pearson"]))


def kernel_of(views: Mapping[str, Array]) -> Array:
    """(subject, subject): the sum of the views' linear kernels, each with the same weight."""
    subjects = len(views["pearson"])
    kernel = np.zeros((subjects, subjects))
    for values in views.values():
        features = _standardised(values)
        products = features @ features.T
        between_people = np.linalg.norm(products - np.diag(products.diagonal()))
        kernel += products / (between_people or np.inf)
    return kernel


@dataclass(frozen=True, eq=False)
class _Comparison:
    """The scans among people who are alike in the outcome and in the columns taken so far."""

    basis: Array  # (subject, column): orthonormal, spanning the outcome and those columns
    kernel: Array  # (subject, subject), with the basis projected out and a zero diagonal
    outcome: Array  # (subject, column of the target), given those columns
    patterns: Array  # (pattern, subject, column of the target): each scan's likeness to each

    @classmethod
    def of(cls, scans: _Scans, target: Target, taken: Array) -> Self:
        curve = target.columns
        if not isinstance(target, Groups):  # A freer curve could follow the sites' own means.
            curve = np.vander(stats.zscore(target.values), 3)
        basis = orth(np.hstack([taken, curve]), ROUNDING)
        outcome = residualise(orth(taken, ROUNDING), target.columns)
        effects = scans.connections.T @ outcome.astype(np.float32)
        sizes = np.abs(effects)
        threshold = np.sort(sizes, axis=0)[-min(STRONGEST_CONNECTIONS, len(sizes))]
        strongest = effects * (sizes >= threshold)
        patterns = np.array([scans.kernel @ outcome, scans.connections @ strongest])
        return cls(basis, _hollow_kernel(scans.kernel, basis), outcome, patterns)

    @property
    def freedom(self) -> int:
        return len(self.basis) - self.basis.shape[1]

    def margin(self, candidate: _Candidate) -> float:
        """The p-value over its level, so that under 1 passes. NaN if nothing of it is left."""
        basis = self.basis
        if not candidate.known.all():
            basis = orth(basis * candidate.known[:, None], ROUNDING)
        residuals = residualise(basis, candidate.coded * candidate.known[:, None])
        if np.abs(residuals).max() < ROUNDING:
            return np.nan
        p_kernel = _kernel_test(self.kernel, residuals)
        if candidate.restates or not candidate.associated:
            return p_kernel / STRICT_LEVEL
        # The outcome that the column predicts. A confound moves the scans the same way.
        slopes = np.linalg.lstsq(candidate.coded, self.outcome, ROUNDING)[0]
        predicted = residuals @ slopes
        p_patterns = [self._partial_correlation(predicted, each) for each in self.patterns]
        return 3 * min(p_kernel, *p_patterns) / LEVEL

    def _partial_correlation(self, predicted: Array, pattern: Array) -> float:
        """The one-sided p-value, from two (subject, column of the target) arrays."""
        pattern = residualise(self.basis, pattern)
        lengths = np.linalg.norm(predicted) * np.linalg.norm(pattern)
        r = np.vdot(predicted, pattern) / (lengths or np.inf)
        t = r * np.sqrt((self.freedom - 1) / max(1 - r**2, ROUNDING))
        return float(stats.t.sf(t, self.freedom - 1))


def _kernel_test(kernel: Array, residuals: Array) -> float:
    """The p-value of HSIC: the sum over pairs of people of their likeness in scans and residuals.

    Its null distribution is that of random sign flips of the residuals. Their first three moments
    are exact, and a Pearson type III curve gives the tail.
    """
    pairs = kernel * (residuals @ residuals.T)
    spread = np.sqrt(2 * np.vdot(pairs, pairs))
    z = pairs.sum() / (spread or np.inf)
    if z < 2:  # Far from any level, so the costly third moment can change nothing
        return float(stats.norm.sf(z))
    skewness = 8 * np.vdot(pairs @ pairs, pairs) / spread**3
    return float(stats.pearson3.sf(z, max(skewness, 0)))


def _hollow_kernel(kernel: Array, basis: Array) -> Array:
    """The kernel given the basis, without each scan's likeness to itself.

    Projecting spreads that likeness over the other cells, where it would bias the test. So it is
    estimated from the projected diagonal, and its projection is taken away too.
    """
    projected = residualise(basis, residualise(basis, kernel).T)
    leverage = np.vecdot(basis, basis)
    own = np.diag(projected.diagonal() / np.maximum(1 - leverage, ROUNDING))
    hollow = projected - residualise(basis, residualise(basis, own).T)
    np.fill_diagonal(hollow, 0)
    return hollow


def _association(coded: Array, target: Target) -> float:
    """The p-value of Pillai's trace, which is Pearson's chi-square for two categories."""
    column = orth(coded - coded.mean(axis=0), ROUNDING)
    ranks = stats.rankdata(target.columns, axis=0)
    outcome = orth(ranks - ranks.mean(axis=0), ROUNDING)
    trace = np.square(column.T @ outcome).sum()
    return float(stats.chi2.sf(len(coded) * trace, max(column.shape[1] * outcome.shape[1], 1)))


def _restates(column: pd.Series, target: Target) -> bool:
    if divides(column, target):
        return True
    if not isinstance(target, Groups) and are_bands(column, target):
        return True
    numbers = pd.to_numeric(column, errors="coerce")
    known = numbers.notna().to_numpy()
    if numbers.nunique() < 3 or not target[known].learnable:
        return False
    values = numbers[known].to_numpy(float)
    outcome = target[known]
    if not isinstance(outcome, Groups):
        return abs(stats.spearmanr(values, outcome.values).statistic) >= RESTATING_CORRELATION
    for member in outcome.columns.T.astype(int):
        auc = TwoGroups(member).performance(values)
        if max(auc, 1 - auc) >= RESTATING_AUC:
            return True
    return False


def _coded(column: pd.Series) -> Array:
    """(subject, column): a category's indicators, or a number's ranks and who lacks it."""
    if not pd.api.types.is_numeric_dtype(column):
        return pd.get_dummies(column.factorize()[0]).to_numpy(float)
    ranks = column.rank(pct=True)
    return np.column_stack([(ranks - ranks.mean()).fillna(0), column.isna()])


def _standardised(values: Array) -> Array:
    centred = np.nan_to_num(values.astype(np.float32) - mean_of_present(values))
    spreads = centred.std(axis=0)
    return np.clip(centred / np.where(spreads > 0, spreads, np.inf), -LARGEST_Z, LARGEST_Z)
