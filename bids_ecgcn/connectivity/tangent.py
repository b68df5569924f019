"""Tangent-space connectivity (Varoquaux et al. 2010): log(M^-1/2 C M^-1/2) at a group mean M.

M is the geometric (Frechet) mean of the matrices C, found by Riemannian gradient descent. A fold's
mean is close to the whole cohort's, so its tangents follow from the cohort's by a first-order
perturbation of the matrix logarithm (the Daleckii-Krein formula), without new eigendecompositions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.core.data import Array
from bids_ecgcn.parallel.compute import Compute

TOLERANCE = 2e-4  # On the mean tangent matrix, which is zero at the geometric mean
FOLD_TOLERANCE = 1e-3  # A fold's features are centred, which removes most of what is left
MAX_ITERATIONS = 50
NEAR = 0.12  # A reference this close is reached to first order, with errors of about 5e-4 at most
SUBJECTS_PER_TASK = 32


@dataclass(frozen=True, eq=False)
class Spectra:
    """Each subject's tangent matrix at `reference`, by its eigenvalues and eigenvectors."""

    reference: Array
    logs: Array  # (subject, component), float32
    vectors: Array  # (subject, region, component), float32

    @classmethod
    def of(cls, subjects: Correlations, reference: Array, compute: Compute) -> Self:
        whitener = spectral(reference, lambda values: values**-0.5)
        shape = subjects.matrices.shape
        result = cls(reference, np.empty(shape[:2], np.float32), np.empty(shape, np.float32))

        def fill(chunk: slice) -> None:
            values, vectors = np.linalg.eigh(whitener @ subjects[chunk].shrunk() @ whitener)
            result.logs[chunk] = np.log(values)
            result.vectors[chunk] = vectors

        compute.map(fill, _chunks(len(subjects)))
        return result

    def geodesic_to(self, reference: Array) -> tuple[Array, Array] | None:
        """The tangent vector to another reference, and the parallel transport; None unless near."""
        whitener = spectral(self.reference, lambda values: values**-0.5)
        values, vectors = np.linalg.eigh(whitener @ reference @ whitener)
        if np.abs(np.log(values)).max() >= NEAR:
            return None
        step = (vectors * np.log(values)) @ vectors.T
        back = (vectors * values**-0.5) @ vectors.T
        rotation = spectral(reference, np.sqrt) @ whitener @ back
        return step.astype("f4"), rotation.astype("f4")


@dataclass(frozen=True, eq=False)
class Embedding:
    """Subjects in the tangent space at `reference`."""

    reference: Array  # (region, region)
    tangents: Array  # (subject, region, region), float32
    spectra: Spectra  # At this reference, or near it

    @property
    def curvature(self) -> float:
        """The mean second derivative of half the squared distance to a subject."""
        return float(_curvatures(self.spectra.logs[::SUBJECTS_PER_TASK]).mean())


def embed(
    subjects: Correlations,
    reference: Array,
    compute: Compute | None = None,
    known: Spectra | None = None,
) -> Embedding:
    """Map the subjects' shrunk matrices to the tangent space.

    From `known` spectra at a nearby reference, a few products take the place of an eigenproblem.
    """
    compute = compute or Compute()
    geodesic = known.geodesic_to(reference) if known else None
    spectra = known if known and geodesic else Spectra.of(subjects, reference, compute)
    tangents = np.empty_like(spectra.vectors)

    def fill(chunk: slice) -> None:
        for logs, vectors, out in zip(
            spectra.logs[chunk], spectra.vectors[chunk], tangents[chunk], strict=True
        ):
            if geodesic:
                step, rotation = geodesic
                moved = np.diag(logs) - vectors.T @ step @ vectors * _curvatures(logs)
                turned = rotation @ vectors
                np.matmul(turned @ moved, turned.T, out=out)
            else:
                np.matmul(vectors * logs, vectors.T, out=out)

    compute.map(fill, _chunks(len(subjects)))
    return Embedding(reference, tangents, spectra)


def embed_at_mean(
    subjects: Correlations,
    members: Array | slice = slice(None),
    start: Embedding | None = None,
    compute: Compute | None = None,
) -> Embedding:
    """Embed all `subjects` at the geometric mean of `members`.

    That mean is unique, so `start`, an embedding of the same subjects, only saves work: from a
    whole cohort's, a fold seldom needs an eigenproblem. Without it, the tangents are exact.
    """
    shares = np.zeros(len(subjects), np.float32)
    shares[members] = 1
    shares /= shares.sum()
    current = start or embed(subjects, subjects[members].shrunk().mean(axis=0), compute)
    damping = 1.0
    previous = np.inf
    for _ in range(MAX_ITERATIONS):
        gradient = np.tensordot(shares, current.tangents, 1).astype(float)
        if np.abs(gradient).max() < (FOLD_TOLERANCE if start else TOLERANCE):
            break
        size = float(np.linalg.norm(gradient))
        if size > previous:
            damping /= 2
        previous = size
        root = spectral(current.reference, np.sqrt)
        step = spectral(gradient * damping / current.curvature, np.exp)
        current = embed(subjects, root @ step @ root, compute, current.spectra)
    return current if start else embed(subjects, current.reference, compute)


def spectral(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function to the eigenvalues of a symmetric matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def _curvatures(logs: Array) -> Array:
    """How much a tangent matrix moves with its reference, for each pair of its eigenvectors."""
    half_gaps = np.abs(logs[..., :, None] - logs[..., None, :]) / 2 + 1e-6
    return half_gaps / np.tanh(half_gaps)


def _chunks(subjects: int) -> list[slice]:
    return [slice(n, n + SUBJECTS_PER_TASK) for n in range(0, subjects, SUBJECTS_PER_TASK)]
