"""Tangent-space connectivity (Varoquaux et al. 2010): log(M^-1/2 C M^-1/2) at a group mean M."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.compute import Compute
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.data import Array

TOLERANCE = 2e-4  # On the mean tangent matrix, which is zero at the geometric mean
MAX_ITERATIONS = 50
SUBJECTS_PER_TASK = 32


@dataclass(frozen=True, eq=False)
class Embedding:
    """Subjects in the tangent space at `reference`."""

    reference: Array  # (region, region)
    tangents: Array  # (subject, region, region), float32
    curvature: float  # Mean second derivative of half the squared distance to a subject


def embed(subjects: Correlations, reference: Array, compute: Compute | None = None) -> Embedding:
    """Map the subjects' shrunk matrices to the tangent space."""
    whitener = spectral(reference, lambda values: values**-0.5)
    tangents = np.empty(subjects.matrices.shape, np.float32)

    def fill(start: int) -> Array:
        chunk = slice(start, start + SUBJECTS_PER_TASK)
        values, vectors = np.linalg.eigh(whitener @ subjects[chunk].shrunk() @ whitener)
        logs, vectors = np.log(values).astype(np.float32), vectors.astype(np.float32)
        tangents[chunk] = (vectors * logs[:, None, :]) @ vectors.transpose(0, 2, 1)
        return logs[0]

    logs = np.array((compute or Compute()).map(fill, range(0, len(subjects), SUBJECTS_PER_TASK)))
    half_gaps = np.abs(logs[:, :, None] - logs[:, None, :]) / 2 + 1e-6
    return Embedding(reference, tangents, float(np.mean(half_gaps / np.tanh(half_gaps))))


def embed_at_mean(
    subjects: Correlations,
    members: Array | slice = slice(None),
    start: Embedding | None = None,
    compute: Compute | None = None,
) -> Embedding:
    """Embed all `subjects` at the geometric mean of `members`.

    That mean is unique, so `start`, an embedding of the same subjects, only saves steps: from a
    whole cohort's, a fold usually needs one.
    """
    current = start or embed(subjects, subjects[members].shrunk().mean(axis=0), compute)
    damping, previous = 1.0, np.inf
    for _ in range(MAX_ITERATIONS):
        gradient = current.tangents[members].mean(axis=0, dtype=float)
        if np.abs(gradient).max() < TOLERANCE:
            break
        if (size := float(np.linalg.norm(gradient))) > previous:
            damping /= 2
        previous = size
        root = spectral(current.reference, np.sqrt)
        step = spectral(gradient * damping / current.curvature, np.exp)
        current = embed(subjects, root @ step @ root, compute)
    return current


def spectral(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function to the eigenvalues of a symmetric matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T
