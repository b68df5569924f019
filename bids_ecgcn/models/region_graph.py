"""cGCN's graph: each region's k neighbours, as a (region, k) array."""

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.models.clips import Stretches


def nearest_neighbours(data: Stretches, k: int) -> Array:
    """The other regions with the highest signed correlation over all of `data`'s volumes."""
    values = data.values[data.tiled(1)]
    products = values.T @ values
    return _top(products / np.sqrt(np.maximum(products.diagonal(), 1e-12)), k)


def random_neighbours(regions: int, k: int, seed: int) -> Array:
    return _top(np.random.default_rng(seed).random((regions, regions)), k)


def _top(affinity: Array, k: int) -> Array:
    np.fill_diagonal(affinity, -np.inf)
    return np.sort(np.argsort(-affinity, axis=1, kind="stable")[:, : min(k, len(affinity) - 1)])
