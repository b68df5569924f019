"""Group effective connectivity, and its solvers.

Everyone's symmetric (region, region) matrices, as the solver of Eq. 1 multiplies by them.

Their arrays are numpy's or torch's, so only operations that the two share are used.

One subject's LASSO for every target at once, solved exactly by finding its sources.

Given a target's sources and their signs, its weights solve a small linear system. As a rule, a
rough guess shows nearly all of them, and a few rounds of exchanges the rest (Hintermüller et al.
2002). But a band-passed run has fewer degrees of freedom than a fine atlas has regions. Guesses
fail on such a matrix, so there the sources are found one by one (Lee et al. 2007).

Group-constrained sparse SEM: Eq. 1 of Jun et al. (2020).

For each target r, minimise over every subject's weights w_n

    sum_n (1 - 2 w_n . G_n[r] + w_n' G_n w_n) / 2 + lambda_r sum_j |w[:, j]|

where G_n is subject n's correlation matrix, and |w[:, j]| is the Euclidean norm of the edge
j -> r across subjects. Working on correlations weighs every subject equally, however long the scan.

The solver is over-relaxed ADMM in Douglas-Rachford form. Inside it, arrays are laid out as
(subject, target, source), and use only operations that numpy and torch share.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.series import blank_missing, compact
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.pieces import empty_table, pieces
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE

# Each step solves for all of a target's sources. With a higher rank, a guess is the faster.
MAX_RANK = 70
REGIONS_PER_RANK = 3
STEPS_PER_RANK = 4
RANK_TOLERANCE = 1e-10
SLACK = 1e-9  # Of the penalty, so that the twin of a source is not taken too
RIDGE = 1e-12  # Keeps a system solvable when a new source is a sum of the others
GUESSING_STEPS = (16, 64, 256, 1024)  # A target that does not settle gets the next, better guess.
EXCHANGES_PER_GUESS = 4
TARGETS_AT_ONCE = 32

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
class Whole:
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
class Factored:
    """diagonal x I + scale x F'F. With far fewer volumes than regions, it saves time and room."""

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


Grams = Whole | Factored


def worth_factoring(volumes: int, regions: int) -> bool:
    return 2 * volumes < regions


def exact_lasso(gram: Array, penalties: Array) -> Array | None:
    """(source, target) weights, or None where neither method finds them."""
    corner = int(_highest_rank(gram)) + 1  # Its rank is cheap, and is at most that of the whole.
    if not _is_real(np.linalg.eigvalsh(gram[:corner, :corner])).all():
        weights = low_rank_lasso(gram, penalties)
        if weights is not None:
            return weights
    with suppress(np.linalg.LinAlgError):
        return _by_exchanges(gram, penalties)
    return None


def _highest_rank(gram: Array) -> float:
    return min(MAX_RANK, len(gram) / REGIONS_PER_RANK)


def _is_real(eigenvalues: Array) -> Array:
    return eigenvalues > RANK_TOLERANCE * eigenvalues[-1]


def _by_exchanges(gram: Array, penalties: Array) -> Array | None:
    """Drop every source whose sign turns, and take every one that pulls by over the penalty."""
    weights = np.zeros(gram.shape)
    targets = np.flatnonzero(penalties > 0)
    if not len(targets):
        return weights
    guess = _Guess(gram, penalties)
    for steps in GUESSING_STEPS:
        signs = guess.signs(targets, steps)
        for _ in range(EXCHANGES_PER_GUESS):
            values = _weights_for(gram, penalties, targets, signs)
            weights[:, targets] = values.T
            pull = gram[targets] - values @ gram
            pull[np.arange(len(targets)), targets] = 0
            wrong = values * signs < 0
            wanted = (signs == 0) & (np.abs(pull) > penalties[targets, None] * (1 + SLACK))
            signs[wrong] = 0
            signs[wanted] = np.sign(pull[wanted])
            unsettled = (wrong | wanted).any(axis=1)
            if not unsettled.any():
                return weights
            targets = targets[unsettled]
            signs = signs[unsettled]
    return None


def _weights_for(gram: Array, penalties: Array, targets: Array, signs: Array) -> Array:
    """(target, source). Targets with about as many sources are solved together."""
    values = np.zeros(signs.shape)
    by_size = np.argsort(np.count_nonzero(signs, axis=1))
    for rows in np.array_split(by_size, -(-len(targets) // TARGETS_AT_ONCE)):
        used = signs[rows] != 0
        sources = np.argsort(~used, axis=1, kind="stable")[:, : used[-1].sum()]
        slots = rows[:, None], sources
        values[slots] = _best_weights(gram, penalties, targets[rows], sources, signs[slots])
    return values


class _Guess:
    """Some steps of over-relaxed ADMM, in single precision."""

    RELAXATION = 1.8

    def __init__(self, gram: Array, penalties: Array) -> None:
        rho = 5 * np.median(penalties[penalties > 0]) ** 0.8
        inverse = np.linalg.inv(gram + rho * np.eye(len(gram)))
        self.step = (self.RELAXATION * rho * inverse).astype(np.float32)
        self.thresholds = (penalties / rho).astype(np.float32)

    def signs(self, targets: Array, steps: int) -> Array:
        """(target, source)"""
        own = (np.arange(len(targets)), targets)
        own_rows = self.step[targets]
        state = np.zeros_like(own_rows)
        weights = np.zeros_like(own_rows)
        upper = state + self.thresholds[targets, None]
        for _ in range(steps):
            moved = (2 * weights - state) @ self.step
            # Each target enters with the weight -1, which leaves its residual to be minimised.
            moved -= ((self.RELAXATION + moved[own]) / own_rows[own])[:, None] * own_rows
            state += moved - self.RELAXATION * weights
            state[own] = 0
            weights = state - np.minimum(np.maximum(state, -upper), upper)
        return np.sign(weights).astype(float)


def low_rank_lasso(gram: Array, penalties: Array) -> Array | None:
    """(source, target) weights, or None where the matrix does not suit the method."""
    sizes, vectors = np.linalg.eigh(gram)
    real = _is_real(sizes)
    if real.sum() > _highest_rank(gram):
        return None
    factor = vectors[:, real] * np.sqrt(sizes[real])
    weights = np.zeros(gram.shape)
    # Each open target has a row of slots, and a slot with sign 0 is free.
    targets = np.flatnonzero(penalties > 0)
    sources = np.zeros((len(targets), 1), int)
    signs = np.zeros(sources.shape)
    values = np.zeros(sources.shape)
    settled = np.ones(len(targets), bool)  # The best weights for the present sources
    for _ in range(STEPS_PER_RANK * real.sum()):
        residuals = factor[targets] - (values[:, None] @ factor[sources])[:, 0]
        pull = residuals @ factor.T
        rows = np.arange(len(targets))
        pull[rows, targets] = 0
        # A source that is in use pulls by its penalty, and rounding would have it taken again.
        pull[rows[:, None], np.where(signs != 0, sources, targets[:, None])] = 0
        best = np.abs(pull).argmax(axis=1)
        strongest = pull[rows, best]
        done = settled & (np.abs(strongest) <= penalties[targets] * (1 + SLACK))
        np.add.at(weights, (sources[done], targets[done, None]), values[done])
        if done.all():
            return weights
        if signs[settled].all(axis=1).any():
            if signs.shape[1] > real.sum():
                return None
            sources, signs, values = (np.pad(e, ((0, 0), (0, 1))) for e in (sources, signs, values))
        free = np.abs(signs[settled]).argmin(axis=1)
        sources[settled, free] = best[settled]
        signs[settled, free] = np.sign(strongest[settled])
        targets, sources, signs, values = (e[~done] for e in (targets, sources, signs, values))
        settled = _advance(gram, penalties, targets, sources, signs, values)
    return None


def _advance(
    gram: Array, penalties: Array, targets: Array, sources: Array, signs: Array, values: Array
) -> Array:
    """Move `values` towards the best for their `signs`, and free the first that reaches zero.

    Returns which targets went all the way.
    """
    goal = _best_weights(gram, penalties, targets, sources, signs)
    crossing = goal * signs < 0
    shares = np.divide(values, values - goal, out=np.ones(values.shape), where=crossing)
    share = shares.min(axis=1, keepdims=True)
    values += share * (goal - values)
    freed = crossing & (shares == share)
    values[freed] = signs[freed] = 0
    return np.logical_not(crossing.any(axis=1))


def _best_weights(
    gram: Array, penalties: Array, targets: Array, sources: Array, signs: Array
) -> Array:
    """Of each target's row of `sources`, if they keep their `signs`. Those of sign 0 get none."""
    used = signs != 0
    system = gram.take(sources[:, :, None] * len(gram) + sources[:, None])
    system *= used[:, :, None] & used[:, None]
    np.einsum("tii->ti", system)[:] += np.where(used, RIDGE, 1)
    wanted = used * gram[targets[:, None], sources] - penalties[targets, None] * signs
    return np.linalg.solve(system, wanted[..., None])[..., 0]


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
    penalties = alpha * _largest_penalties(Whole(gram))
    weights = exact_lasso(gram[0], penalties)
    targets = np.flatnonzero(penalties)
    if weights is None or not len(targets):
        return None, np.inf
    problem = _Problem(Whole(gram), penalties, 0, Compute(device="cpu"))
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
    grams = Whole(gram) if isinstance(gram, np.ndarray) else gram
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
    pull = xp.empty_like(weights)  # Each source's covariance with the residual
    for chunk in problem.chunks(weights):
        pull[chunk] = to_target[chunk] - problem.gram.times(weights[chunk], chunk)
    pull[:, rows, targets] = 0

    def over_subjects(left: Any, right: Any) -> Array:
        return problem.get(xp.einsum("ntr,ntr->tr", left, right)).astype(float)

    subjects = len(weights)
    penalties = problem.get(problem.penalties)[targets]
    aligned = over_subjects(weights, pull).sum(axis=1)
    residual = subjects - over_subjects(weights, to_target).sum(axis=1) - aligned
    scale = penalties / np.maximum(np.sqrt(over_subjects(pull, pull).max(axis=1)), penalties)
    penalty = penalties * np.sqrt(over_subjects(weights, weights)).sum(axis=1)
    gaps = (1 - scale) ** 2 * residual / 2 + penalty - scale * aligned
    return np.maximum(gaps, 0) / (subjects / 2)
