"""The two views of a person: windowed log correlation, and group EC estimated from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.core.data import Array, Edges

SHRINKAGE = 0.5  # Towards the identity, before Eq. 1
TEMPLATE_SUBJECTS = 128  # Each edge's norm is a root mean square, which this many settle
TEMPLATE_GAP = 1e-3
STEPS = 12
CACHED_VALUES = 2**15
TINY = 1e-20


@dataclass(frozen=True, eq=False)
class Views:
    """Turns (subject, region, region) log correlations into features; NaN where missing.

    The features are each pair's log correlation and then, with a template, each directed edge's EC.
    """

    regions: int
    template: group_sem.Template | None

    @classmethod
    def fit(cls, logs: Array, alpha: float | None) -> Self:
        """Solve Eq. 1 for training subjects. With no `alpha` there is no EC."""
        if alpha is None:
            return cls(logs.shape[1], None)
        spaced = np.linspace(0, len(logs) - 1, min(len(logs), TEMPLATE_SUBJECTS)).round()
        gram = gram_matrices(logs[spaced.astype(int)]).astype(float)
        return cls(logs.shape[1], group_sem.solve(gram, alpha, TEMPLATE_GAP).template)

    @property
    def edges(self) -> Edges:
        """The edges that explanations refer to."""
        return Edges(self.regions, directed=self.template is not None)

    @property
    def blocks(self) -> list[slice]:
        """Each view's columns."""
        pairs = self.regions * (self.regions - 1) // 2
        return [slice(0, pairs), slice(pairs, 3 * pairs)][: 2 if self.template else 1]

    def __call__(self, logs: Array) -> Array:
        features = np.empty((len(logs), self.blocks[-1].stop), np.float32)
        features[:, self.blocks[0]] = Edges(self.regions, directed=False).vectorize(logs)
        if self.template:
            present = ~np.isnan(np.einsum("nii->ni", logs))
            weights = blank_missing(ec_weights(logs, self.template), present)
            features[:, self.blocks[1]] = self.edges.vectorize(weights)
        return features

    def by_edge(self, gradients: Array) -> Array:
        """Add up (row, feature) gradients over the features that describe each of `edges`."""
        if not self.template:
            return gradients
        undirected = Edges(self.regions, directed=False)
        pair_of = self.edges.vectorize(undirected.matrices(np.arange(self.blocks[0].stop)))
        return gradients[:, self.blocks[1]] + gradients.take(pair_of, axis=1)


def gram_matrices(logs: Array) -> Array:
    """What stands for correlation in Eq. 1. A missing region is uncorrelated with every other."""
    factors = np.maximum(np.einsum("nii->ni", logs), TINY) ** -0.5
    gram = (1 - SHRINKAGE) * logs * factors[:, :, None] * factors[:, None, :]
    gram[np.isnan(gram)] = 0
    np.einsum("nii->ni", gram)[:] = 1
    return gram


def ec_weights(logs: Array, template: group_sem.Template) -> Array:
    """`template.weights` of the Gram matrices, by conjugate gradients on all targets at once.

    Shrinkage makes the systems so well conditioned that a fixed number of steps solves them, at a
    cost that grows with the cube of the regions where the direct solution takes the fourth power.
    """
    # Scaling by these (target, source) factors gives each system a unit diagonal.
    kept = template.norms / np.maximum(template.norms + template.penalties, TINY)
    factors = np.ascontiguousarray(np.sqrt(kept).T, np.float32)
    weights, size = np.empty_like(logs), max(1, CACHED_VALUES // factors.size)
    for start in range(0, len(logs), size):
        others = gram_matrices(logs[start : start + size])
        np.einsum("nii->ni", others)[:] = 0
        weights[start : start + size] = _conjugate_gradients(others, factors).mT
    return weights


def _conjugate_gradients(others: Array, factors: Array) -> Array:
    residual = others * factors
    solution, direction = np.zeros_like(residual), residual.copy()
    size = np.vecdot(residual, residual)[..., None]
    for _ in range(STEPS):
        image = (direction * factors) @ others
        image *= factors
        image += direction
        step = size / (np.vecdot(direction, image)[..., None] + TINY)
        solution += step * direction
        image *= step
        residual -= image
        size, previous = np.vecdot(residual, residual)[..., None], size
        direction *= size / (previous + TINY)
        direction += residual
    return solution * factors
