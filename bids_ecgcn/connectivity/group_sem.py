"""Group effective connectivity: the group-constrained sparse SEM of Jun et al. (2020), Eq. 1.

For each target r, minimise over every subject's weights w_n

    sum_n (1 - 2 w_n . G_n[r] + w_n' G_n w_n) / 2 + lambda_r sum_j |w[:, j]|

where G_n is subject n's correlation matrix, and |w[:, j]| is the Euclidean norm of the edge
j -> r across subjects: a group LASSO. Working on correlations weighs every subject equally,
however long the scan.

The solver is over-relaxed ADMM in Douglas-Rachford form, and stops on the duality gap. Inside it,
arrays are laid out as (subject, target, source), and use only what numpy and torch share.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.lasso import exact_lasso
from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.pieces import empty_table, pieces
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE

RELAXATION = 1.8
TARGETS_PER_TASK = 64
FEWEST_TARGETS = 16
VALUES_PER_TASK = 2**25  # A task holds several arrays of so many, unless it has the fewest targets
SUBJECTS_PER_TASK = 32
CACHED_VALUES = 2**16  # Subjects are stepped in chunks of this many values, which stay in cache
CHECK_EVERY = 10
MAX_ITERATIONS = 20_000
SINGLE_PRECISION_GAP = 2e-6  # Smaller gaps drown in float32's rounding

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class DenseGrams:
    """Everyone's Gram matrices, with the operations that the solver needs."""

    matrices: Any  # (subject, region, region)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrices), self.matrices.shape[2]

    def moved(self, put: Callable[[Array], Any]) -> Self:
        return replace(self, matrices=put(self.matrices))

    def squares(self) -> Array:
        """(region, region), summed over the subjects."""
        return np.einsum("nij,nij->ij", self.matrices, self.matrices, dtype=float)

    def rows(self, regions: Array) -> Any:
        return self.matrices[:, regions]

    def times(self, values: Any, subjects: slice) -> Any:
        """Of those subjects' (subject, target, region) values."""
        return values @ self.matrices[subjects]

    def resolvent(self, rho: float, scale: float, xp: Any, compute: Compute) -> Self:
        """scale x rho (G + rho I)^-1"""
        result = xp.empty_like(self.matrices)
        diagonal = np.arange(self.shape[1])

        def fill(some: slice) -> None:
            shifted = self.matrices[some] / rho
            shifted[:, diagonal, diagonal] += 1
            result[some] = scale * xp.linalg.inv(shifted)

        compute.map(fill, pieces(len(result), len(diagonal) ** 2))
        return replace(self, matrices=result)


@dataclass(frozen=True, eq=False)
class FactoredGrams:
    """The same as diagonal x I + scale x F'F, for far fewer volumes than regions."""

    factors: Any  # (subject, volume, region)
    scale: float = 1.0
    diagonal: float = 0.0

    @classmethod
    def of(cls, series: Sequence[Array], dtype: type) -> Self:
        """Correlations. A missing region's variance is 0, which changes no solution."""
        factors: Array = np.zeros((len(series), max(map(len, series)), series[0].shape[1]), dtype)
        for own, each in zip(factors, series, strict=True):
            values = compact(each)[0]
            own[: len(values)] = values / np.sqrt(len(values))
        return cls(factors)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factors), self.factors.shape[2]

    def moved(self, put: Callable[[Array], Any]) -> Self:
        return replace(self, factors=put(self.factors))

    def squares(self) -> Array:
        total = np.zeros((self.shape[1],) * 2)
        for own in self.factors:
            total += np.square(own.T @ own)
        return total

    def rows(self, regions: Array) -> Any:
        rows = self.factors[:, :, regions].mT @ self.factors
        rows *= self.scale
        rows[:, np.arange(len(regions)), regions] += self.diagonal
        return rows

    def times(self, values: Any, subjects: slice) -> Any:
        factors = self.factors[subjects]
        result = (self.scale * (values @ factors.mT)) @ factors
        result += self.diagonal * values
        return result

    def resolvent(self, rho: float, scale: float, xp: Any, compute: Compute) -> Self:
        """By Woodbury's identity."""
        result = xp.empty_like(self.factors)
        diagonal = np.arange(self.factors.shape[1])

        def fill(some: slice) -> None:
            inner = self.factors[some] @ self.factors[some].mT
            inner[:, diagonal, diagonal] += rho
            result[some] = xp.linalg.inv(xp.linalg.cholesky(inner)) @ self.factors[some]

        compute.map(fill, pieces(len(result), len(diagonal) * self.shape[1]))
        return type(self)(result, -scale, scale)


Grams = DenseGrams | FactoredGrams


def worth_factoring(volumes: int, regions: int) -> bool:
    return 2 * volumes < regions


@dataclass(frozen=True, eq=False)
class Template:
    """What a group's solution holds for a further subject. It has no subject's own weights."""

    norms: Array  # (source, target): each edge's norm across the group, zero where dropped
    penalties: Array  # (target,): lambda

    def weights(self, gram: Array, compute: Compute | None = None) -> Array:
        """Each subject's (source, target) weights under the group's constraint.

        At the optimum, w = (G[S, S] + lambda diag(1 / d))^-1 G[S, r], where S are the kept sources
        of target r and d their norms. For a member of the group this is the joint solution.
        """
        chunks = np.array_split(gram, -(-len(gram) // SUBJECTS_PER_TASK))
        return np.concat((compute or Compute()).map(self._weights, chunks))

    def _weights(self, gram: Array) -> Array:
        result = np.zeros(gram.shape, np.float32)
        flat = gram.reshape(len(gram), -1)
        for target, penalty in enumerate(self.penalties):
            kept = np.flatnonzero(self.norms[:, target])
            system = flat.take(kept[:, None] * len(self.norms) + kept, axis=1)
            np.einsum("nii->ni", system)[:] += penalty / self.norms[kept, target]
            result[:, kept, target] = np.linalg.solve(system, gram[:, target, kept, None])[..., 0]
        return result


@dataclass(frozen=True, eq=False)
class SemSolution:
    weights: Array  # (subject, source, target)
    template: Template
    duality_gap: float  # The worst target's, relative to the objective at zero
    iterations: int


def sparse_sem(
    series: Array, alpha: float = EC_ALPHA, tol: float = EC_TOLERANCE
) -> tuple[Array, float]:
    """One subject's own (source, target) weights, a LASSO per target, and their duality gap."""
    correlations = Correlations.of([series])
    weights, gap = _by_active_set(correlations.matrices, alpha) if alpha > 0 else (None, np.inf)
    if weights is None or gap > tol or tol <= 0:
        solution = solve(correlations.matrices, alpha, tol)
        weights = solution.weights
        gap = solution.duality_gap
    return blank_missing(weights, correlations.present)[0], gap


def _by_active_set(gram: Array, alpha: float) -> tuple[Array | None, float]:
    penalties = alpha * _largest_penalties(DenseGrams(gram))
    weights = exact_lasso(gram[0], penalties)
    targets = np.flatnonzero(penalties)
    if weights is None or not len(targets):
        return None, np.inf
    problem = _Problem(DenseGrams(gram), penalties, 0, Compute(device="cpu"))
    gaps = _duality_gaps(problem, weights.T[None, targets], targets, gram[:, targets])
    return weights[None], float(gaps.max())


def _largest_penalties(gram: Grams) -> Array:
    """For each target, the smallest that leaves it no source."""
    return (np.sqrt(gram.squares()) * ~np.eye(gram.shape[1], dtype=bool)).max(axis=0)


def precision(tol: float) -> type:
    return np.float32 if tol >= SINGLE_PRECISION_GAP else np.float64


def targets_per_task(subjects: int, regions: int) -> int:
    return int(np.clip(VALUES_PER_TASK // (subjects * regions), FEWEST_TARGETS, TARGETS_PER_TASK))


def solve(
    gram: Array | Grams,
    alpha: float = EC_ALPHA,
    tol: float = EC_TOLERANCE,
    compute: Compute | None = None,
    max_iter: int = MAX_ITERATIONS,
) -> SemSolution:
    """Solve Eq. 1 from (subject, region, region) correlations.

    `alpha` is the share of the smallest penalty that would leave a target without sources.
    """
    if not (alpha > 0 and tol > 0 and max_iter > 0):
        raise InputError(f"alpha, tol and max_iter must be above 0: {alpha}, {tol}, {max_iter}.")
    compute = (compute or Compute()).with_device_resolved()
    grams = DenseGrams(gram) if isinstance(gram, np.ndarray) else gram
    subjects, regions = grams.shape
    largest = _largest_penalties(grams)
    penalties = alpha * largest
    problem = _Problem(grams, penalties, tol, compute)
    step = problem.gram.resolvent(problem.rho, RELAXATION, problem.xp, compute)
    weights = empty_table(subjects, regions, regions, dtype=problem.dtype)
    norms = np.zeros((regions, regions))

    def fill(targets: Array) -> tuple[float, int]:
        block, gap, iterations = _solve_targets(problem, step, targets, max_iter)
        weights[:, :, targets] = block.transpose(0, 2, 1)
        norms[:, targets] = np.sqrt(np.einsum("ntr,ntr->rt", block, block, dtype=float))
        return gap, iterations

    # Zero is already the answer for a target that is missing in everyone, and for alpha >= 1.
    open_targets = np.flatnonzero(penalties < largest)
    tasks = -(-len(open_targets) // targets_per_task(subjects, regions))
    blocks = np.array_split(open_targets, tasks) if tasks else []
    outcomes = compute.map(fill, blocks, "Estimating group EC")
    gap = max((gap for gap, _ in outcomes), default=0.0)
    if gap > tol:
        stopped = "Eq. 1 stopped at a duality gap of %.2g, above the %.2g asked for."
        log.warning(stopped, gap, tol, extra={"unconverged": True})
    iterations = max((count for _, count in outcomes), default=0)
    return SemSolution(weights, Template(norms, penalties), gap, iterations)


class _Problem:
    """The arrays that all targets share, on the device."""

    def __init__(self, gram: Grams, penalties: Array, tol: float, compute: Compute) -> None:
        self.device = compute.device
        self.tol = tol
        self.xp: Any = np
        if self.device != "cpu":
            import torch

            self.xp = torch
        self.dtype = precision(tol)
        self.gram = gram.moved(self.put)
        self.penalties = self.put(penalties)
        self.rho = _step_size(gram.shape[0], penalties)

    def put(self, values: Array) -> Any:
        return self.xp.asarray(values.astype(self.dtype, copy=False), device=self.device)

    def get(self, values: Any) -> Array:
        return values if self.xp is np else values.cpu().numpy()

    def chunks(self, state: Any) -> list[slice]:
        subjects, targets, regions = state.shape
        size = max(1, CACHED_VALUES // (targets * regions)) if self.xp is np else subjects
        return [slice(start, start + size) for start in range(0, subjects, size)]


def _step_size(subjects: int, penalties: Array) -> float:
    """ADMM's rho. It changes the time taken, never the solution.

    The fastest rho follows the penalty per subject. This power law comes within a factor of two of
    it on real, white and strongly correlated series, for alpha from 0.02 to 0.3.
    """
    typical = np.median(penalties[penalties > 0]) if penalties.any() else 1.0
    return float(9 * subjects / (subjects + 1) * (typical / np.sqrt(subjects)) ** 0.8)


def _solve_targets(
    problem: _Problem, step: Grams, targets: Array, max_iter: int
) -> tuple[Array, float, int]:
    """Iterate on some targets, retiring each as its gap closes."""
    subjects, regions = problem.gram.shape
    weights: Array = np.zeros((subjects, len(targets), regions), problem.dtype)
    gaps = np.full(len(targets), np.inf)
    state = problem.put(np.zeros_like(weights))
    rows = problem.gram.rows(targets)
    own_rows = step.rows(targets)
    active = np.arange(len(targets))
    done = 0
    while len(active):
        steps = min(max(CHECK_EVERY, done // 8), max_iter - done)
        current = state * _iterate(problem, step, state, targets[active], own_rows, steps)
        done += steps
        gaps[active] = _duality_gaps(problem, current, targets[active], rows)
        finished = (gaps[active] <= problem.tol) | (done >= max_iter)
        if finished.any():
            weights[:, active[finished]] = problem.get(current[:, finished])
            state, rows, own_rows = (
                problem.put(problem.get(each).compress(~finished, axis=1))
                for each in (state, rows, own_rows)
            )
            active = active[~finished]
    return weights, float(gaps.max()), done


def _iterate(
    problem: _Problem, step: Grams, state: Any, targets: Array, own_rows: Any, steps: int
) -> Any:
    """Advance `state` in place. Returns the (target, source) factors that turn it into weights."""
    xp = problem.xp
    rows = np.arange(len(targets))
    thresholds = problem.penalties[targets][:, None] / problem.rho
    others = problem.put(np.arange(state.shape[2]) != targets[:, None])
    own = own_rows[:, rows, targets]
    chunks = problem.chunks(state)

    def shrinkage(squares: Any) -> Any:
        return others * (1 - thresholds / xp.maximum(xp.sqrt(squares), thresholds))

    shrink = shrinkage(xp.einsum("ntr,ntr->tr", state, state))
    for _ in range(steps):
        reflect = others * (2 * shrink - 1)
        keep = others - RELAXATION * shrink
        squares = 0
        for chunk in chunks:
            part = state[chunk]
            reflected = part * reflect
            # The target's own entry is chosen so that its weight on itself comes out as zero.
            reach = xp.einsum("ntr,ntr->nt", reflected, own_rows[chunk])
            reflected[:, rows, targets] = -(RELAXATION + reach) / own[chunk]
            part *= keep
            part += step.times(reflected, chunk)
            squares = squares + xp.einsum("ntr,ntr->tr", part, part)
        shrink = shrinkage(squares)
    return shrink


def _duality_gaps(problem: _Problem, weights: Any, targets: Array, to_target: Any) -> Array:
    """Each target's gap, with the scaled residual as the dual point."""
    xp = problem.xp
    rows = np.arange(len(targets))
    covariance = xp.empty_like(weights)  # Each source's covariance with the residual
    for chunk in problem.chunks(weights):
        covariance[chunk] = to_target[chunk] - problem.gram.times(weights[chunk], chunk)
    covariance[:, rows, targets] = 0

    def over_subjects(left: Any, right: Any) -> Array:
        return problem.get(xp.einsum("ntr,ntr->tr", left, right)).astype(float)

    subjects = len(weights)
    penalties = problem.get(problem.penalties)[targets]
    aligned = over_subjects(weights, covariance).sum(axis=1)
    residual = subjects - over_subjects(weights, to_target).sum(axis=1) - aligned
    scale = penalties / np.maximum(
        np.sqrt(over_subjects(covariance, covariance).max(axis=1)), penalties
    )
    penalty = penalties * np.sqrt(over_subjects(weights, weights)).sum(axis=1)
    gaps = (1 - scale) ** 2 * residual / 2 + penalty - scale * aligned
    return np.maximum(gaps, 0) / (subjects / 2)
