"""Identification by the likelihood of a clip under each person's zero-mean Gaussian.

A person's covariance is shrunk towards the group's, most where it has a low split-half reliability.

There are Gaussians of single frames, and of the sums and the differences of neighbouring frames.
Those two hold the slow and the fast part of the signal. They are nearly uncorrelated, so a pair's
log-likelihood is the sum of theirs. A clip's is half of that of all its pairs and its two end
frames, which counts every frame once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import eigh

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches

# The strength of shrinkage, as a prior's number of frames for each region.
GROUP_PRIORS = np.geomspace(0.01, 100, 17)  # To try for the group, towards uncorrelated regions
OWN_PRIOR = 1  # For a person, towards the group
LEAST_RELIABILITY = 0.02
TINY = 1e-12
# The sizes of blocks whose products stay in the processor's cache
BLOCK_FRAMES = 256
BLOCK_PAIRS = 512
BLOCK_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class Gaussians:
    """A log-likelihood, up to a constant, is linear in the products of pairs of regions."""

    weights: Array  # (pair of regions, person), in the order of `_pairs`
    offsets: Array  # (person,)

    @classmethod
    def of(cls, precisions: Array, log_determinants: Array) -> Self:
        """From (person, region, region) precisions, and the covariances' log-determinants."""
        cells, shares = _pairs(precisions.shape[1])
        weights = precisions.reshape(len(precisions), -1).take(cells, axis=1) * (-0.5 * shares)
        # What everyone has in common would only cost single precision its digits.
        return cls(
            np.ascontiguousarray((weights - weights.mean(axis=0)).T), -0.5 * log_determinants
        )

    def frames(self, values: Array) -> Array:
        """(frame, region) to (frame, person) log-likelihoods."""
        regions = values.shape[1]
        scores = np.zeros((len(values), len(self.offsets)), np.float32)
        wrapped = np.concatenate([values, values[:, : regions // 2]], axis=1)
        partners = sliding_window_view(wrapped, regions, axis=1)
        weights = self.weights.reshape(-1, regions, len(self.offsets))
        for rows in _slices(len(values), BLOCK_FRAMES):
            for steps in _slices(len(weights), BLOCK_PAIRS // regions):
                products = partners[rows, steps] * values[rows, None]
                own = weights[steps].reshape(-1, len(self.offsets))
                scores[rows] += products.reshape(len(products), -1) @ own
        return scores + self.offsets

    def totals(self, clips: Array) -> Array:
        """(clip, frame, region) to (clip, person) sums of `frames`, with one row for each clip."""
        count, frames, regions = clips.shape
        cells = _pairs(regions)[0]
        scores = np.empty((count, len(self.offsets)))
        for batch in _slices(count, BLOCK_FRAMES // 4):
            some = clips[batch]
            products = np.empty((len(some), len(cells)), np.float32)
            for rows in _slices(len(some), BLOCK_VALUES // regions**2):
                # The copy keeps NumPy from its routine for symmetric products, which is slower.
                square = (some[rows].mT @ some[rows].copy()).reshape(-1, regions**2)
                square.take(cells, axis=1, out=products[rows], mode="clip")
            scores[batch] = products @ self.weights
        return scores + frames * self.offsets


def _slices(count: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, count, size)]


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """A matcher whose score is a mean log-likelihood per frame, up to a constant of the clip."""

    single: Gaussians
    paired: tuple[Gaussians, Gaussians] | None  # Of sums, and of differences

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        starts = [scan.tiled(frames) for frames in lengths]
        if sum(map(len, starts)) < len(scan.values) / 2:
            return [self._of_clips(scan, *each) for each in zip(starts, lengths, strict=True)]
        # With so many clips it is less work to score each frame and pair once, for all lengths.
        frames = self.single.frames(scan.values)
        links = self._links(scan.values, max(lengths))
        if links is None:
            links = frames[:-1] + frames[1:]
        before = np.pad(links.cumsum(axis=0), ((1, 0), (0, 0)))
        lasts = [first + n - 1 for first, n in zip(starts, lengths, strict=True)]
        return [
            (frames[first] + frames[last] + before[last] - before[first]) / (2 * n)
            for first, last, n in zip(starts, lasts, lengths, strict=True)
        ]

    def whole(self, scan: Stretches) -> Array:
        totals = [
            n * self._of_clips(scan, scan.starts[scan.lengths == n], n).sum(axis=0)
            for n in np.unique(scan.lengths).tolist()
        ]
        return np.sum(totals, axis=0) / scan.lengths.sum()

    def _links(self, values: Array, longest: int) -> Array | None:
        """(row, person): the log-likelihood of each row and the next as a pair.

        No clip reads a pair that spans a gap.
        """
        if self.paired is None or longest == 1:
            return None
        sums, differences = self.paired
        return sums.frames(values[1:] + values[:-1]) + differences.frames(np.diff(values, axis=0))

    def _of_clips(self, scan: Stretches, starts: Array, frames: int) -> Array:
        if not len(starts):
            return np.empty((0, len(self.single.offsets)))
        clips = scan.values[starts[:, None] + np.arange(frames)]
        if self.paired is None or frames == 1:
            return self.single.totals(clips) / frames
        sums, differences = self.paired
        links = sums.totals(clips[:, 1:] + clips[:, :-1])
        links += differences.totals(np.diff(clips, axis=1))
        return (self.single.totals(clips[:, [0, -1]]) + links) / (2 * frames)


def fit(people: Sequence[Array]) -> tuple[Gaussians, float]:
    """From each person's (frame, region) values, in order. Also gives the mean own weight.

    In the group's principal axes, scaled to unit variance, a person's log covariance is their
    departure from the group. Each entry of it is weighted by how well its two axes repeat.
    """
    variances, directions = np.linalg.eigh(group_covariance(people))
    axes = (directions / np.sqrt(variances)).astype(np.float32)
    whitened = [each @ axes for each in people]
    weights = _own_weights(whitened)
    logs = _departures(whitened)
    logs *= weights
    log_determinants = np.trace(logs, axis1=1, axis2=2, dtype=float)
    for each in logs:  # In place, to hold one matrix a person
        sizes, vectors = _eigen(each)
        root = axes @ (vectors * np.exp(-sizes / 2))
        each[:] = root @ root.T
    return Gaussians.of(logs, log_determinants), float(weights.mean())


def group_covariance(people: Sequence[Array]) -> Array:
    """The mean of people's covariances, shrunk towards its diagonal.

    The shrinkage is cross-validated: one half of the people is to give the other half the highest
    likelihood.
    """
    some = _mean_covariance(people[::2])
    others = _mean_covariance(people[1::2])
    share = len(people[::2]) / len(people)
    mean = share * some + (1 - share) * others
    frames = sum(map(len, people))
    variances = np.maximum(mean.diagonal(), TINY)
    priors = GROUP_PRIORS * len(mean)
    scales = np.sqrt(np.outer(variances, variances))
    sizes, axes = np.linalg.eigh(some / scales)
    seen = np.vecdot(axes.T, axes.T @ (others / scales))
    expected = (share * frames * sizes + priors[:, None]) / (share * frames + priors[:, None])
    prior = priors[(np.log(expected) + seen / expected).sum(axis=1).argmin()]
    return (frames * mean + prior * np.diag(variances)) / (frames + prior)


def _mean_covariance(people: Sequence[Array]) -> Array:
    mean = np.zeros((people[0].shape[1],) * 2)
    for each in people:
        mean += each.T @ each / (len(each) * len(people))
    return mean


def _departures(whitened: Sequence[Array]) -> Array:
    """(person, axis, axis): log covariances, less their mean."""
    regions = whitened[0].shape[1]
    logs = np.empty((len(whitened), regions, regions), np.float32)
    prior = OWN_PRIOR * regions
    for log, values in zip(logs, whitened, strict=True):
        log[:] = _log_of_one_plus(values / prior**0.5)
        log[np.diag_indices(regions)] -= np.log1p(len(values) / prior)
    logs -= logs.mean(axis=0)
    return logs


def _log_of_one_plus(values: Array) -> Array:
    """log(I + X'X), from whichever of X'X and XX' is smaller."""
    if len(values) >= values.shape[1]:
        sizes, vectors = _eigen(values.T @ values)
        return (vectors * np.log1p(sizes)) @ vectors.T
    sizes, vectors = _eigen(values @ values.T)
    sizes = np.maximum(sizes, TINY)
    directions = vectors.T @ values
    return (directions.T * (np.log1p(sizes) / sizes)) @ directions


def _eigen(matrix: Array) -> tuple[Array, Array]:
    """SciPy's routine stays in single precision, where NumPy's would convert to double."""
    return eigh(matrix, driver="evd", check_finite=False)


def _own_weights(whitened: Sequence[Array]) -> Array:
    """(axis, axis): how much of a person's departure to keep, by its split-half reliability."""
    first = _departures([each[: len(each) // 2] for each in whitened])
    second = _departures([each[len(each) // 2 :] for each in whitened])
    product = partial(np.einsum, "pab,pab->b")
    scales = np.sqrt(product(first, first) * product(second, second) + TINY)
    halves = np.maximum(product(first, second) / scales, LEAST_RELIABILITY)
    whole = 2 * halves / (1 + halves)  # Spearman and Brown's formula
    return np.minimum(np.outer(whole, whole) / whole.mean(), 1)


@cache
def _pairs(regions: int) -> tuple[Array, Array]:
    """Cells of a flat symmetric matrix, and how many cells each stands for.

    Each region is paired with itself and the next half of the list, wrapping round. That covers
    every pair, and a frame's products are then one multiplication of contiguous rows.
    """
    steps, own = np.mgrid[: regions // 2 + 1, :regions].reshape(2, -1)
    shares = np.where((steps == 0) | (2 * steps == regions), 1, 2).astype(np.float32)
    return own * regions + (own + steps) % regions, shares
